"""What a report measures where ``predict`` asks every member, so there is no setting to choose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote import facts
from earlyvote.aliases import Record, RowsLike
from earlyvote.calibration.audit import differing_rows
from earlyvote.predictor import Predictor, model_of
from earlyvote.report.errors import mean_ndcg, measure_errors
from earlyvote.report.timing import median_seconds
from earlyvote.report.truth import UNKNOWN
from earlyvote.report.wording import promise_of

NDCG_AT = 10


class Asked(NamedTuple):
    """The original: a way to ask it, and its answers to the report's rows."""

    ask: Callable[[RowsLike], NDArray[Any]]
    answers: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Figures:
    """Its fields are built-in values, and the keys of `Report.to_dict`."""

    task: str
    promise: str
    n_members: int
    n_rows: int
    seconds_per_row: float
    speed_up: float | None
    """Over the original. None if that was not run."""
    n_misread: int | None
    """The rows on which the answers differ from the original's. Likewise."""
    errors: dict[str, dict[str, float]]
    """For each output, its measures by name. Empty without true values."""
    notes: list[str]

    def to_record(self) -> Record:
        return dict(vars(self))


def measure_figures(
    fast: Predictor,
    X: RowsLike,
    truth: NDArray[Any] | None,
    groups: NDArray[np.intp] | None,
    original: Asked | None,
    notes: list[str],
) -> Figures:
    """``truth`` is from `read_truth`. ``groups`` are numbered from 0."""
    answers, calls = facts.as_array(fast.predict(X)), [partial(fast.predict, X)]
    n_rows, n_misread = len(answers), None
    if original is not None:
        ask, theirs = original
        ours = fast.decide(X).class_indices if model_of(fast).gives_one_class else answers
        n_misread = int(differing_rows(ours, theirs).sum())
        calls.append(partial(ask, X))
    seconds, *by_original = median_seconds(calls)
    columns = answers.reshape(n_rows, -1).T
    errors = {
        output.name: _judge(fast, output, column, true, groups)
        for output, column, true in zip(
            facts.outputs_of(fast), columns, () if truth is None else truth.T, strict=False
        )
    }
    return Figures(
        task=facts.task_of(fast),
        promise=promise_of(fast.rule_),
        n_members=fast.rule_.n_members,
        n_rows=n_rows,
        seconds_per_row=seconds / n_rows,
        speed_up=by_original[0] / seconds if by_original else None,
        n_misread=n_misread,
        errors=errors,
        notes=notes,
    )


def _judge(
    fast: Predictor,
    output: facts.Output,
    answers: NDArray[Any],
    truth: NDArray[Any],
    groups: NDArray[np.intp] | None,
) -> dict[str, float]:
    if output.labels is not None:
        is_right = (output.labels[truth] == answers) & (truth != UNKNOWN)
        return {"accuracy": float(is_right.mean())}
    if facts.task_of(fast) != "ranker":
        return measure_errors(answers, truth)
    # A ranker's scores have no unit. Only their order within a group can be wrong.
    groups = np.zeros(len(truth), np.intp) if groups is None else groups
    return {f"ndcg@{NDCG_AT}": mean_ndcg(answers, truth, groups, NDCG_AT)}
