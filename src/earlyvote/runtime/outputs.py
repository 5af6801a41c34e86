"""What a caller can ask of a model: labels, probabilities, votes, the best rows and so on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.model.model import Model
from earlyvote.model.rules.ranking import Ranking
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.ranking import TopK, find_best
from earlyvote.runtime.runner import Decision, Runner
from earlyvote.support.aliases import RowsLike

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Output(Generic[Result]):
    compute: Callable[[Runner, Any, int | None], Result]
    """Takes a runner, rows that have been through the steps, and ``n_jobs``.

    It may be called a second time, with the reference's rows, if the compiled program declines.
    """
    by_row: bool = True
    """Whether the result has one entry for each row, so that rows may be computed in groups."""
    finish: Callable[[NDArray[Any]], Result] | None = None
    """Makes the same result from what the `DirectCall` for ``rule`` returns, if that suffices."""
    rule: StopRule | None = None
    few_rows: int = 0
    """Up to this many rows, a plan may give ``compute`` `FewRows`, which are quicker to read."""


class FewRows(NamedTuple):
    """A small request, as the block that a `DirectCall` takes. It may hold refused values."""

    block: NDArray[Any]
    n_rows: int


class Compiled(Protocol):
    """A whole model that is ready to run, steps included. Engines hold child models as these."""

    model: Model

    @property
    def runner(self) -> Runner: ...

    def run(self, X: RowsLike, output: Output[Result], n_jobs: int | None) -> Result: ...


RAW_SCORES: Output[NDArray[np.float64]] = Output(Runner.scores, finish=lambda scores: scores)
FEATURES: Output[Any] = Output(lambda runner, rows, n_jobs: rows, by_row=False)
"""The rows as the scorer takes them. Only the reference keeps every column, so ask it for these."""


def response(model: Model, method: str) -> Output[Any]:
    """One of the original's methods, such as "predict_proba", from every member."""
    return Output(
        lambda runner, rows, n_jobs: runner.respond(method, rows, n_jobs),
        finish=model.head.methods.get(method),
    )


def offset_response(method: str, base_margin: ArrayLike) -> Output[Any]:
    """The same, with an offset added to each row's margins."""
    return Output(
        lambda runner, rows, n_jobs: runner.respond(method, rows, n_jobs, base_margin), by_row=False
    )


def predictions(model: Model, rule: StopRule) -> Output[NDArray[Any]]:
    """The original's ``predict``, with early exit if the model allows it."""
    if not model.can_stop:
        return response(model, "predict")
    return Output(
        lambda runner, rows, n_jobs: runner.labels(rows, rule, n_jobs),
        finish=model.class_head.answer_table.__getitem__,
        rule=rule,
    )


def class_indices(model: Model, rule: StopRule) -> Output[NDArray[np.intp]]:
    """Each row's label under the rule, as its index in the classes."""
    return Output(
        lambda runner, rows, n_jobs: runner.decide(rows, rule, n_jobs).verdicts,
        finish=np.asarray if model.can_stop else None,
        rule=rule,
    )


def outcomes(rule: StopRule) -> Output[Outcome]:
    """Each row's class index under the rule, and the number of members that it asked."""
    return Output(lambda runner, rows, n_jobs: runner.decide(rows, rule, n_jobs), by_row=False)


def votes(rule: StopRule) -> Output[Decision]:
    return Output(lambda runner, rows, n_jobs: runner.votes(rows, rule, n_jobs))


def best_rows(
    groups: ArrayLike | None, wanted: Ranking, calibrated: Ranking | None
) -> Output[TopK]:
    return Output(
        lambda runner, rows, n_jobs: find_best(runner, rows, groups, wanted, calibrated, n_jobs),
        by_row=False,
    )
