"""Lowering `explain`: the call that computes SHAP values, and the facts that describe them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.explainer import Explainer, find_picks, why_not_explained
from earlyvote.compiler.export.description import Description
from earlyvote.compiler.export.errors import ExportError
from earlyvote.compiler.export.features import Features
from earlyvote.compiler.export.image import Address, Image, Word
from earlyvote.compiler.export.routines import N_ROWS
from earlyvote.compiler.lower import CompiledModel
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.runtime.explain.conditions import padded
from earlyvote.runtime.library.explanations import explain_rows
from earlyvote.runtime.library.records import IN_CONTEXT

_MOST_ROWS, _MOST_CELLS = 112, 1 << 18  # For one call of a method's kernel.


class Explained(NamedTuple):
    output: dict[str, Word]
    """The fields of an `OUTPUT`."""
    description: Description


def explainer_for(compiled: CompiledModel, rule: StopRule) -> Explainer:
    """Return the model's explainer, or raise `ExportError` if a library could not explain it."""
    cause = why_not_explained(compiled.model)
    if cause is None:
        if (explainer := Explainer(compiled, rule)).has_cover:
            return explainer
        cause = (
            "This model does not record how much training weight reached each leaf, which a "
            "library's SHAP values need. If an earlier earlyvote saved it, convert the original "
            "again."
        )
    raise ExportError(f"{cause} To export the predictions alone, leave out the explain option.")


def lower_explainer(image: Image, explainer: Explainer, features: Features) -> Explained:
    """The values go straight to the caller's memory, as a block of them can be very large."""

    def reserve(*request: tuple[int, type]) -> tuple[NDArray[Any], ...]:
        return tuple(image.buffer(*entry) for entry in request)

    engine, method, _, base = explainer.by_cover
    shape, n_used = (engine.ledger.n_scores, engine.ledger.n_accounts), len(engine.used)
    stride = padded(min(_MOST_CELLS // max(n_used, shape[0] * shape[1], 1), _MOST_ROWS))
    columns, totals = image.buffer((n_used, stride), float), image.buffer((*shape, stride), float)
    kernel, arguments = method.bind(columns, N_ROWS, totals, reserve)
    fill_totals = image.call(kernel, *arguments, is_vectorised=True)

    picks, n_features = find_picks(features.trees, engine.used), len(explainer.feature_names)
    work = columns, fill_totals, totals, engine.payees
    call = image.call(explain_rows, features.X, picks, *work, n_features, Address(IN_CONTEXT, 0))
    output: dict[str, Word] = {
        "call": image.in_order(*features.calls, call),
        "width": n_features * explainer.n_scores,
    }
    description = {
        "feature_names": list(explainer.feature_names),
        "base_values": base.astype(np.float64).ravel().tolist(),
        "has_classes": explainer.has_classes,
    }
    return Explained(output, description)
