"""How votes unfold on calibration rows.

A *gate* is one way to stop: a check, or with cuts one class at a check. A row stops at the first
gate whose limit its score exceeds. The last check has nothing to decide, so it has no gate.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.rules.engine import Engine
from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.exact import dividing_share
from earlyvote.rules.pairwise import NEVER
from earlyvote.rules.stop_rule import StopRule

_SIDES = np.array([1.0, -1.0])  # The second class's gate comes first, as in `verdict`.


class Gates(NamedTuple):
    """Each array has one entry per gate."""

    asked: NDArray[np.int32]
    origins: NDArray[np.float64]
    """The score of a row that leans to neither side."""
    limits: NDArray[np.float64]

    @classmethod
    def of(cls, boundary: StopRule, voters: EnsembleInfo) -> "Gates":
        asked, cuts = boundary.checks[:-1], boundary.cuts
        if cuts is None:
            return cls(asked, np.zeros(len(asked)), boundary.margins[:-1])
        if voters.rounds is None:
            cast = np.cumsum(voters.vote_sizes[boundary.order])[asked - 1]
            middle = dividing_share(boundary.threshold) * cast
        else:
            middle = np.full(len(asked), cuts[-1].mean())
        return cls(
            asked.repeat(2), np.outer(middle, _SIDES).ravel(), (cuts[:-1, ::-1] * _SIDES).ravel()
        )


def with_limits(boundary: StopRule, limits: NDArray[np.float64]) -> StopRule:
    if boundary.cuts is None:
        return replace(boundary, margins=np.append(limits, boundary.margins[-1]))
    cuts = (limits.reshape(-1, 2) * _SIDES)[:, ::-1]
    return replace(boundary, cuts=np.ascontiguousarray(np.vstack([cuts, boundary.cuts[-1]])))


class Traces(NamedTuple):
    """Both of shape (n_gates, n_rows)."""

    scores: NDArray[np.float64]
    """Minus infinity where the row may not stop."""
    wrong: NDArray[np.bool_]
    """Whether stopping here would give another label than the full vote's."""

    def changes(self, limits: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Say which rows would stop on another label."""
        stops = self.scores > limits[:, None]
        first = stops.argmax(axis=0)[None]
        return np.take_along_axis(stops & self.wrong, first, axis=0).ravel()


def ask_each(
    engine: Engine, X: Any, members: Iterable[int], n_jobs: int | None
) -> Iterator[NDArray[np.float64]]:
    """Yield each member's votes, by a rule that asks it first and then stops every row."""
    n_members = engine.voters.n_members
    checks, never = np.array([1, n_members], np.int32), np.full((2, 1), NEVER, np.int32)
    for member in members:
        order = np.roll(np.arange(n_members, dtype=np.int32), -member)
        boundary = StopRule(order, checks, np.full(2, -1.0), never)
        yield engine.decide(X, boundary, n_jobs, with_votes=True).votes


def add_up(votes: Iterable[NDArray[Any]], checks: NDArray[np.int32]) -> Iterator[NDArray[Any]]:
    """Yield the tallies at each check, summed as an engine sums them."""
    tally: Any = 0.0
    wanted = set(checks.tolist())
    for asked, own in zip(range(1, max(wanted) + 1), votes, strict=False):
        tally = tally + own
        if asked in wanted:
            yield tally


def trace(tallies: Iterable[NDArray[Any]], full: NDArray[np.intp], boundary: StopRule) -> Traces:
    """Note how each row stands at each gate, given its tallies at all checks but the last."""
    scores, wrong = [], []
    for tally in tallies:
        if boundary.cuts is None:
            second, top = np.partition(tally, -2, axis=1)[:, -2:].T
            own = [top - second]
            wrong += [tally.argmax(axis=1) != full]
        else:
            own = [side * tally[:, 1] for side in _SIDES]
            wrong += [full != 1, full != 0]
        if boundary.max_voted < tally.shape[1]:
            may_stop = np.count_nonzero(tally, axis=1) <= boundary.max_voted
            own = [np.where(may_stop, score, -np.inf) for score in own]
        scores += own
    return Traces(np.array(scores), np.array(wrong))
