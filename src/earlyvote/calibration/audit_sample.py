"""Implement `Predictor.audit`: sample the rows, ask the original, and compare the answers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from earlyvote.calibration.audit import Audit, audit_ranking, audit_rows, judged
from earlyvote.compiler.lower import CompiledModel
from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.inputs.numbers import sampled
from earlyvote.model.rules.rule import Rule
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.support.aliases import RowsLike, Seed
from earlyvote.support.arguments import check_integer, check_random_state

if TYPE_CHECKING:
    from earlyvote.model.cascade.columns import CheapRows


def audit_sample(
    compiled: CompiledModel,
    rule: Rule,
    X: RowsLike,
    cheap: "CheapRows | None",
    max_rows: int | None,
    random_state: Seed,
    original: object,
    groups: ArrayLike | None,
    n_jobs: int | None,
) -> Audit:
    """Audit ``rule`` on up to ``max_rows`` rows of ``X``.

    If ``X`` lacks the costly columns, ``cheap`` holds ``X`` and the function that fetches them.
    """
    model, ranking, X = compiled.model, rule.ranking, X if cheap is None else cheap.X
    if isinstance(X, Mapping) and model.columns and model.scorer.schema:
        X = [X]
    items, random = read_items(X), check_random_state(random_state)
    if (n_rows := count_items(items)) == 0:
        raise ValueError("X has no rows, so there is nothing to audit.")
    if groups is not None and ranking is None:
        raise ValueError("groups is for a predictor that accelerate was given top_k for.")
    rows, may_sample = np.arange(n_rows), ranking is None and max_rows is not None
    if may_sample and check_integer("max_rows", max_rows, 1, "None") < n_rows:
        rows = np.sort(random.permutation(n_rows)[:max_rows])
        X = pick_items(items, rows)
    if cheap is not None:
        X = cast(Cascade[Any], model.scorer).layout.complete(cheap, rows)

    expected = None
    # Ask the original first, on a copy, since steps may change the rows in place.
    if original is not None:
        from earlyvote.importers.clean_form import ask_original
        from earlyvote.importers.originals import Original  # It imports scikit-learn.

        opened = original if isinstance(original, Original) else Original(original, model)
        expected = ask_original(compiled, X, opened.answers if ranking is None else opened.scores)
    if ranking is not None:
        return judged(audit_ranking(compiled, X, groups, ranking, expected, n_jobs), rule)
    with sampled(rows):
        found, misread = audit_rows(compiled, X, rule, expected, n_jobs)
    found = judged(found, rule)
    return found if expected is None else replace(found, misread_rows=tuple(rows[misread].tolist()))
