"""The points at which a row can exit, and the calibration rows' scores at each of them.

A *gate* is one exit threshold of a rule. A rule with margins has one gate at each check. A rule
with cuts has a gate for each side of them. A row exits at the first gate where its score exceeds
the gate's *limit*. Every row stops at the last check, so that check has no gate.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.ensemble_info import EnsembleInfo
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.runtime.engine import Engine
from earlyvote.support.aliases import RowsLike

# At each check, the gate above the cuts comes before the gate below them.
_SIDES = np.array([1.0, -1.0])
_MOST_ZONES = 4


class Replay(Protocol):
    """Some rows, on which any candidate can be tried without running the model again."""

    def early_labels(self, limits: NDArray[np.float64], full: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return each row's class index under ``limits``. ``full`` holds the full model's."""


class Traces(NamedTuple):
    """Each row's score and label at each gate. Both have shape (n_gates, n_rows)."""

    scores: NDArray[np.float64]
    """Compared with the gate's limit. It is minus infinity where the row may not exit."""
    answers: NDArray[np.int32]
    """The class index that the row gets if it exits at this gate."""

    @classmethod
    def joined(cls, parts: Iterable["Traces"]) -> "Traces":
        """Concatenate the rows of several traces."""
        return cls(*map(np.hstack, zip(*parts, strict=True)))

    def pick(self, rows: NDArray[np.bool_]) -> "Traces":
        return Traces(self.scores[:, rows], self.answers[:, rows])

    def early_labels(self, limits: NDArray[np.float64], full: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return each row's class index under ``limits``, or its ``full`` one if it never exits."""
        stops = self.scores > limits[:, None]
        first = stops.argmax(axis=0), np.arange(len(full))
        return np.where(stops[first], self.answers[first], full)


@dataclass(frozen=True, eq=False)
class Gates(ABC):
    """The gates of the exact rule ``base``. Each array has one entry per gate."""

    base: StopRule
    asked: NDArray[np.int32]
    """The number of members asked before the gate."""
    origins: NDArray[np.float64]
    """The score of a row that leans to neither side. A row's *lead* is its score minus this."""
    limits: NDArray[np.float64]
    """The exact rule's limits. No candidate needs to be stricter."""

    @abstractmethod
    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        """Return the rule that has these limits."""

    @abstractmethod
    def _at_check(self, check: int, tally: NDArray[Any]) -> Traces:
        """Return the traces for one check's gates, from the rows' ``tally`` (n_rows, n_scores)."""

    def trace(self, tallies: Iterable[NDArray[Any]]) -> Traces:
        """Return the traces for all gates, from the rows' tallies at every check but the last."""
        parts, most_voted = [], self.base.max_voted
        for check, tally in enumerate(tallies):
            scores, answers = self._at_check(check, tally)
            if most_voted < tally.shape[1]:
                scores = np.where(np.count_nonzero(tally, axis=1) <= most_voted, scores, -np.inf)
            parts.append((scores, answers.astype(np.int32)))
        return Traces(*map(np.vstack, zip(*parts, strict=True)))

    def replay(
        self,
        traces: Traces,
        engine: Engine,
        X: RowsLike,
        n_jobs: int | None,
        rows: NDArray[np.bool_],
    ) -> Replay:
        """Return the replay of some ``rows`` of ``X``, whose ``traces`` are known."""
        return traces.pick(rows)

    @abstractmethod
    def shortfall(self, scores: NDArray[Any], label: int) -> NDArray[np.float64]:
        """Return how far each row's final ``scores`` (n_rows, n_scores) are from winning ``label``.

        The result is negative for a row that has that label.
        """

    @abstractmethod
    def move(self, scores: NDArray[Any], label: int) -> NDArray[np.float64]:
        """Return the smallest change to final ``scores`` that lets each row reach ``label``."""

    def untrained_leads(self, info: EnsembleInfo) -> list[NDArray[np.float64]]:
        """Return fixed candidates, strictest first, for when there are too few learning rows."""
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
    """One gate per check. A row's score is its leading class's margin over the runner-up."""

    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        return replace(self.base, margins=np.append(limits, self.base.margins[-1]))

    def _at_check(self, check: int, tally: NDArray[Any]) -> Traces:
        second, top = np.partition(tally, -2, axis=1)[:, -2:].T
        return Traces((top - second)[None], tally.argmax(axis=1)[None])

    def shortfall(self, scores: NDArray[Any], label: int) -> NDArray[np.float64]:
        return np.asarray(np.delete(scores, label, axis=1).max(axis=1) - scores[:, label])

    def move(self, scores: NDArray[Any], label: int) -> NDArray[np.float64]:
        is_own = np.arange(scores.shape[1]) == label
        return np.outer(self.shortfall(scores, label).clip(0), is_own)


class _EdgeGates(Gates):
    """Gates for classes that are ranges of a row's last score, separated by edges."""

    @property
    def _edges(self) -> NDArray[np.float64]:
        return np.asarray(self.base.arrays.cuts[-1].reshape(-1, 2).mean(axis=1))

    def _range(self, label: int) -> NDArray[np.float64]:
        return np.pad(self._edges, 1, constant_values=(-np.inf, np.inf))[label : label + 2]

    def shortfall(self, scores: NDArray[Any], label: int) -> NDArray[np.float64]:
        low, high = self._range(label)
        return np.asarray(np.maximum(low - scores[:, -1], scores[:, -1] - high))

    def move(self, scores: NDArray[Any], label: int) -> NDArray[np.float64]:
        is_last = np.arange(scores.shape[1]) == scores.shape[1] - 1
        return np.outer(scores[:, -1].clip(*self._range(label)) - scores[:, -1], is_last)


class CutGates(_EdgeGates):
    """A gate for each of two classes. A row's score is its last tally, negated for class 0."""

    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        cuts = (limits.reshape(-1, 2) * _SIDES)[:, ::-1]
        return replace(self.base, cuts=np.vstack([cuts, self.base.arrays.cuts[-1]]))

    def _at_check(self, check: int, tally: NDArray[Any]) -> Traces:
        return Traces(np.outer(_SIDES, tally[:, -1]), np.tile([[1], [0]], len(tally)))


@dataclass(frozen=True, eq=False)
class BandGates(_EdgeGates):
    """Gates for bands. A row's score is its partial sum's distance from the nearest *level*.

    A level is the partial sum that corresponds to a band's edge at one check. Each side of a level
    has a gate. If there are many edges, adjacent ones form a *zone* and share their gates.
    """

    levels: NDArray[np.float64]
    """(n_checks - 1, n_edges)"""

    @classmethod
    def around(cls, base: StopRule, levels: NDArray[np.float64]) -> "BandGates":
        asked = base.checks[:-1].repeat(2 * min(levels.shape[1], _MOST_ZONES))
        return cls(base, asked, np.zeros(len(asked)), np.full(len(asked), np.inf), levels)

    def fitted(self, tallies: list[NDArray[Any]], full_scores: NDArray[Any]) -> "BandGates":
        """Return gates whose levels match the edges' quantiles among these rows' final scores."""
        final, edges = np.sort(full_scores[:, 0]), self._edges
        beyond = edges - edges.clip(final[0], final[-1])
        levels = [np.interp(edges, final, np.sort(tally[:, 0])) + beyond for tally in tallies]
        return self.around(self.base, np.array(levels))

    @property
    def _zones(self) -> NDArray[np.intp]:
        n_edges = self.levels.shape[1]
        return np.asarray(np.arange(n_edges) * min(n_edges, _MOST_ZONES) // n_edges)

    @property
    def _midpoints(self) -> NDArray[np.float64]:
        """The range in which each level is the nearest. Shape (n_checks - 1, n_edges + 1)."""
        between = (self.levels[:, 1:] + self.levels[:, :-1]) / 2
        return np.pad(between, ((0, 0), (1, 1)), constant_values=((0, 0), (-np.inf, np.inf)))

    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        leads, midpoints = limits.reshape(len(self.levels), -1, 2)[:, self._zones], self._midpoints
        # Kernels test every edge. Clip the cuts to the midpoints, so that only the nearest edge can
        # keep a row from exiting.
        lows = np.maximum(self.levels - leads[..., 1], midpoints[:, :-1])
        highs = np.minimum(self.levels + leads[..., 0], midpoints[:, 1:])
        cuts = np.stack([lows, highs], axis=-1).reshape(len(lows), -1)
        return replace(self.base, cuts=np.vstack([cuts, self.base.arrays.cuts[-1]]))

    def _at_check(self, check: int, tally: NDArray[Any]) -> Traces:
        midpoints, score = self._midpoints[check], tally[:, 0]
        nearest = midpoints.searchsorted(score) - 1
        distance = score - self.levels[check, nearest]
        gate, n_gates = 2 * self._zones[nearest] + (distance < 0), 2 * self._zones[-1] + 2
        is_own = gate == np.arange(n_gates)[:, None]
        bands = np.broadcast_to(nearest + (distance >= 0), is_own.shape)
        return Traces(np.where(is_own, np.abs(distance), -np.inf), bands)

    def untrained_leads(self, info: EnsembleInfo) -> list[NDArray[np.float64]]:
        lows, highs = self.base.arrays.cuts[:-1, :2].T
        reach = ((highs - lows) / 2).repeat(len(self.asked) // len(lows))
        return info.untrained_leads(self.base, self.asked, reach)
