"""How votes unfold on calibration rows.

A *gate* is one way to stop: a check, or with cuts one class at a check. A row stops at the first
gate whose limit its score exceeds. The last check has nothing to decide, so it has no gate.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.stop_rule import StopRule

_SIDES = np.array([1.0, -1.0])  # The second class's gate comes first, as in `verdict`.


class Gates(NamedTuple):
    """Each array has one entry per gate."""

    asked: NDArray[np.int32]
    origins: NDArray[np.float64]
    """The score of a row that leans to neither side."""
    limits: NDArray[np.float64]

    @classmethod
    def of(cls, boundary: StopRule, info: EnsembleInfo) -> "Gates":
        asked, cuts = boundary.checks[:-1], boundary.cuts
        if cuts is None:
            return cls(asked, np.zeros(len(asked)), boundary.margins[:-1])
        middle = info.level_scores(boundary)[:-1]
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


def trace(tallies: Iterable[NDArray[Any]], full: NDArray[np.intp], boundary: StopRule) -> Traces:
    """Note how each row stands at each gate, given its tallies at all checks but the last."""
    scores, wrong = [], []
    for tally in tallies:
        if boundary.cuts is None:
            second, top = np.partition(tally, -2, axis=1)[:, -2:].T
            at_gates = [top - second]
            wrong += [tally.argmax(axis=1) != full]
        else:
            at_gates = [side * tally[:, -1] for side in _SIDES]
            wrong += [full != 1, full != 0]
        if boundary.max_voted < tally.shape[1]:
            may_stop = np.count_nonzero(tally, axis=1) <= boundary.max_voted
            at_gates = [np.where(may_stop, score, -np.inf) for score in at_gates]
        scores += at_gates
    return Traces(np.array(scores), np.array(wrong))
