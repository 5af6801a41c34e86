"""The ways in which a rule can stop a row, and how calibration rows stand at each.

A *gate* is one way to stop: a check, or with cuts one side of them at a check. A row stops at the
first gate whose limit its score exceeds. The last check has nothing to decide, so it has no gate.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.stop_rule import StopRule

_SIDES = np.array([1.0, -1.0])  # The gate above the cuts comes first.
_MOST_ZONES = 4


class Traces(NamedTuple):
    """Both of shape (n_gates, n_rows)."""

    scores: NDArray[np.float64]
    """Minus infinity where the row may not stop."""
    wrong: NDArray[np.bool_]
    """Whether stopping here would give another answer than the full model's."""

    def changes(self, limits: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Say which rows would stop on another answer."""
        stops = self.scores > limits[:, None]
        first = stops.argmax(axis=0)[None]
        return np.take_along_axis(stops & self.wrong, first, axis=0).ravel()


@dataclass(frozen=True, eq=False)
class Gates(ABC):
    """Each array has one entry per gate."""

    base: StopRule
    asked: NDArray[np.int32]
    origins: NDArray[np.float64]
    """The score of a row that leans to neither side. What a row has beyond that is its *lead*."""
    limits: NDArray[np.float64]
    """Those of the exact rule. No boundary need be more cautious."""

    @abstractmethod
    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        """Give the rule that has these limits."""

    @abstractmethod
    def _at_check(self, check: int, tally: NDArray[Any], full: NDArray[np.intp]) -> Traces:
        """Trace that check's gates, from each row's ``tally`` (n_rows, n_scores)."""

    def trace(self, tallies: Iterable[NDArray[Any]], full: NDArray[np.intp]) -> Traces:
        """Note how each row stands at each gate, given its tallies at all checks but the last."""
        parts, most_voted = [], self.base.max_voted
        for check, tally in enumerate(tallies):
            scores, wrong = self._at_check(check, tally, full)
            if most_voted < tally.shape[1]:
                scores = np.where(np.count_nonzero(tally, axis=1) <= most_voted, scores, -np.inf)
            parts.append((scores, wrong))
        return Traces(*map(np.vstack, zip(*parts, strict=True)))

    def untrained_leads(self, info: EnsembleInfo) -> list[NDArray[np.float64]]:
        return info.untrained_leads(self.base, self.asked, self.limits - self.origins)


def make_gates(base: StopRule, info: EnsembleInfo) -> Gates:
    asked, cuts = base.checks[:-1], base.cuts
    if cuts is None:
        return MarginGates(base, asked, np.zeros(len(asked)), base.margins[:-1])
    if info.has_bands:
        return BandGates.around(base, info.level_scores(base)[:-1])
    origins = np.outer(info.level_scores(base)[:-1], _SIDES).ravel()
    return CutGates(base, asked.repeat(2), origins, (cuts[:-1, ::-1] * _SIDES).ravel())


class MarginGates(Gates):
    """A row's score is its leader's lead over the runner-up."""

    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        return replace(self.base, margins=np.append(limits, self.base.margins[-1]))

    def _at_check(self, check: int, tally: NDArray[Any], full: NDArray[np.intp]) -> Traces:
        second, top = np.partition(tally, -2, axis=1)[:, -2:].T
        return Traces((top - second)[None], (tally.argmax(axis=1) != full)[None])


class CutGates(Gates):
    """Each of two classes has a gate. A row's score is its last tally, or minus that."""

    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        cuts = (limits.reshape(-1, 2) * _SIDES)[:, ::-1]
        return replace(self.base, cuts=np.vstack([cuts, self.base.arrays.cuts[-1]]))

    def _at_check(self, check: int, tally: NDArray[Any], full: NDArray[np.intp]) -> Traces:
        return Traces(np.outer(_SIDES, tally[:, -1]), np.array([full != 1, full != 0]))


@dataclass(frozen=True, eq=False)
class BandGates(Gates):
    """A row's score is its distance from the nearest *level*, where an edge lies at that check.

    Each side of a level has a gate. Of many edges, neighbours form a *zone* and share theirs.
    """

    levels: NDArray[np.float64]
    """(n_checks - 1, n_edges)"""

    @classmethod
    def around(cls, base: StopRule, levels: NDArray[np.float64]) -> "BandGates":
        asked = base.checks[:-1].repeat(2 * min(levels.shape[1], _MOST_ZONES))
        return cls(base, asked, np.zeros(len(asked)), np.full(len(asked), np.inf), levels)

    def fitted(self, tallies: list[NDArray[Any]], full_scores: NDArray[Any]) -> "BandGates":
        """Put each level where it has as many rows below it as its edge will have."""
        final, edges = np.sort(full_scores[:, 0]), self.base.arrays.cuts[-1].reshape(-1, 2).mean(1)
        beyond = edges - edges.clip(final[0], final[-1])
        levels = [np.interp(edges, final, np.sort(tally[:, 0])) + beyond for tally in tallies]
        return self.around(self.base, np.array(levels))

    @property
    def _zones(self) -> NDArray[np.intp]:
        n_edges = self.levels.shape[1]
        return np.asarray(np.arange(n_edges) * min(n_edges, _MOST_ZONES) // n_edges)

    @property
    def _midpoints(self) -> NDArray[np.float64]:
        """(n_checks - 1, n_edges + 1) Between these, a level is the nearest."""
        between = (self.levels[:, 1:] + self.levels[:, :-1]) / 2
        return np.pad(between, ((0, 0), (1, 1)), constant_values=((0, 0), (-np.inf, np.inf)))

    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        leads, midpoints = limits.reshape(len(self.levels), -1, 2)[:, self._zones], self._midpoints
        # Kernels test every edge. With cuts that end at the midpoints, only the nearest matters.
        lows = np.maximum(self.levels - leads[..., 1], midpoints[:, :-1])
        highs = np.minimum(self.levels + leads[..., 0], midpoints[:, 1:])
        cuts = np.stack([lows, highs], axis=-1).reshape(len(lows), -1)
        return replace(self.base, cuts=np.vstack([cuts, self.base.arrays.cuts[-1]]))

    def _at_check(self, check: int, tally: NDArray[Any], full: NDArray[np.intp]) -> Traces:
        midpoints, score = self._midpoints[check], tally[:, 0]
        nearest = midpoints.searchsorted(score) - 1
        distance = score - self.levels[check, nearest]
        gate, n_gates = 2 * self._zones[nearest] + (distance < 0), 2 * self._zones[-1] + 2
        is_own = gate == np.arange(n_gates)[:, None]
        wrong = np.broadcast_to(nearest + (distance >= 0) != full, is_own.shape)
        return Traces(np.where(is_own, np.abs(distance), -np.inf), wrong)

    def untrained_leads(self, info: EnsembleInfo) -> list[NDArray[np.float64]]:
        lows, highs = self.base.arrays.cuts[:-1, :2].T
        reach = ((highs - lows) / 2).repeat(len(self.asked) // len(lows))
        return info.untrained_leads(self.base, self.asked, reach)
