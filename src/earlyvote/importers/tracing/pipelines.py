"""Replacing a model's foreign steps with traced ones, wherever that can be done."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.pipeline import FeatureUnion

from earlyvote.compiler.engines import NUMPY
from earlyvote.compiler.lower import CompiledModel
from earlyvote.importers.foreign_steps import has_foreign_steps, is_users_own
from earlyvote.importers.graphs.graph import UntraceableError
from earlyvote.importers.own_code import keeps_own_code
from earlyvote.importers.sklearn.transformers import read_union_on, union_parts
from earlyvote.importers.tracing.trace import own_code_of, schema_of, trace
from earlyvote.importers.tracing.variations import check_trace
from earlyvote.importers.verification.models import MOST_ROWS, Example, example_rows
from earlyvote.importers.verification.record import (
    Findings,
    RefusedRowsError,
    asking_original,
    quietly,
)
from earlyvote.importers.verification.steps import verified_steps
from earlyvote.model.model import Model
from earlyvote.model.steps.base import Step, run_steps, split_counters
from earlyvote.model.steps.compose import ByColumn
from earlyvote.model.steps.foreign import Foreign
from earlyvote.runtime.outputs import RAW_SCORES

Relink = Callable[[Model, Sequence[Step]], Model]
"""Returns a model with other steps in place of its pipeline's."""


def with_tracing(model: Model, example: Example, findings: Findings, relink: Relink) -> Model:
    """Return a verified model with its foreign steps traced, as far as they can be."""
    found = Findings()
    try:
        with quietly(), example_rows(model, example, MOST_ROWS) as X:
            traced = _trace_model(model, X, found, relink)
            if not _have_same_scores(model, traced, X):
                return _with_reason(model, "it gives the model something else if traced")
    except (RefusedRowsError, ValueError, TypeError) as error:
        return _with_reason(model, f"tracing it on the example raised {error!r:.200}")
    findings.parts |= found.parts
    findings.note(*found.notes)
    return traced


def _trace_model(model: Model, X: Any, findings: Findings, relink: Relink) -> Model:
    pipeline = split_counters(model.steps)[0]
    if model.scorer.schema is None and any(map(has_foreign_steps, model.scorer.children)):
        given = run_steps(pipeline, copy.deepcopy(X))
        scorer = model.scorer.with_children(lambda own: _trace_model(own, given, findings, relink))
        model = replace(model, scorer=scorer)
    if not any(step.is_foreign for step in pipeline):
        return model
    return relink(model, _trace_steps(pipeline, X, findings))


def _have_same_scores(model: Model, traced: Model, X: Any) -> bool:
    plans = (CompiledModel(own, NUMPY).reference for own in (model, traced))
    with model.scorer.repeatable():
        first, second = (plan.run(copy.deepcopy(X), RAW_SCORES, 1) for plan in plans)
    # Matrix products round by the memory order, which tracing may change.
    return np.allclose(first, second, rtol=1e-6, atol=1e-12, equal_nan=True)


def _with_reason(model: Model, reason: str) -> Model:
    def explain(steps: Sequence[Step]) -> list[Step]:
        explained = list(steps)
        for place, step in enumerate(steps):
            if isinstance(step, ByColumn):
                branches = [own._replace(steps=explain(own.steps)) for own in step.branches]
                explained[place] = replace(step, branches=branches)
            elif isinstance(step, Foreign) and _may_be_traced(step):
                explained[place] = replace(step, reason=reason)
        return explained

    scorer = model.scorer.with_children(lambda child: _with_reason(child, reason))
    return replace(model, scorer=scorer, steps=explain(model.steps))


def _trace_steps(steps: Sequence[Step], X: Any, findings: Findings) -> list[Step]:
    """Trace the foreign steps on the rows ``X``, as they arrive at each.

    A step that cannot be traced is kept, and given the reason.
    """
    traced = list(steps)
    for place, step in enumerate(steps):
        if not any(later.is_foreign for later in steps[place:]):
            break
        if isinstance(step, Foreign) and _is_plain_union(step.transformer, X):
            step = traced[place] = _opened_union(step.transformer, X, findings)
        if isinstance(step, ByColumn) and step.is_foreign:
            branches = [
                branch._replace(steps=_trace_steps(branch.steps, part, findings))
                for branch, _, part in step.inputs(X)
            ]
            traced[place] = replace(step, branches=branches)
        with asking_original():
            output = step.transform(copy.deepcopy(X))  # It may modify X.
        if isinstance(step, Foreign) and _may_be_traced(step):
            traced[place] = _traced(step, X, output, findings)
        X = output
    return traced


def _is_plain_union(transformer: Any, X: Any) -> bool:
    is_table = len(getattr(X, "shape", ())) == 2
    return type(transformer) is FeatureUnion and is_table and not keeps_own_code(transformer)


def _opened_union(union: FeatureUnion, X: Any, findings: Findings) -> Step:
    """Convert a union that ran its own code because the widths of its parts were unknown."""
    for _, part in union_parts(union):
        verified_steps(part, findings)
    with asking_original():
        return read_union_on(union, schema_of(X, "FeatureUnion"), X)


def _may_be_traced(step: Foreign) -> bool:
    return is_users_own(step.transformer) and not step.reason


def _traced(step: Foreign, X: Any, output: Any, findings: Findings) -> Step:
    record, owner = own_code_of(step.transformer), step.schema.owner
    try:
        first, second = (trace(record, owner, X, output, step.takes_series) for _ in range(2))
        if repr((first.nodes, first.results)) != repr((second.nodes, second.results)):
            raise UntraceableError("computes something else on each call")
        check_trace(first, step, X)
    except UntraceableError as error:
        return replace(step, reason=f"it {error}")
    findings.parts[owner] = None
    return first
