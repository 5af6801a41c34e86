"""Candidates that also drop classes, for boosted trees. `contenders` defines the terms.

A candidate drops a class whose deficit is a fixed multiple of the lead that would stop the row. So
the drops loosen with the rest of the candidate, and the same test covers both.

A kernel can skip a class only for hundreds of rows at once. That pays if many rows stay open for
long between the same few classes, which the learning rows show. Otherwise no class is dropped.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.gates import Gates, MarginGates, Replay, Traces
from earlyvote.inputs.items import pick_items
from earlyvote.model.rules.contenders import too_far_behind
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.runtime.engine import Engine
from earlyvote.support.aliases import RowsLike

# At 1, drops would change about as many labels as exits do. At 1.5 they change few.
_LEADS_BEHIND = 1.5
_TILE_SHARE = 1 / 40  # Rows with the same contenders fill a tile if they are this share of a block.
_LEAST_SAVING = 0.25  # The share of the trees that repays the longer checks and the sorting.


@dataclass(frozen=True, eq=False)
class DroppingGates(MarginGates):
    may_drop: NDArray[np.bool_]
    """(n_classes,)"""

    def max_deficits(self, limits: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return (n_checks, n_classes). A class beyond the exact rule's limit can never win."""
        by_check = np.append(np.minimum(_LEADS_BEHIND * limits, self.limits), np.inf)
        return np.where(self.may_drop, by_check[:, None], np.inf)

    def rule(self, limits: NDArray[np.float64]) -> StopRule:
        return replace(super().rule(limits), max_deficits=self.max_deficits(limits))

    def follow(
        self, tallies: NDArray[np.float64], limits: NDArray[np.float64]
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float64], NDArray[np.bool_]]]:
        """Run a candidate on ``tallies`` (n_checks, n_rows, n_classes), as a kernel would.

        At each check, yield the open rows, their contenders' scores, and which of the rows stop.
        """
        rows, is_dropped = np.arange(tallies.shape[1]), np.zeros(tallies.shape[1:], bool)
        margins = np.append(limits, self.base.margins[-1])
        for tally, margin, deficits in zip(
            tallies, margins, self.max_deficits(limits), strict=True
        ):
            contending = np.where(is_dropped, -np.inf, tally[rows])
            second, top = np.partition(contending, -2, axis=1)[:, -2:].T
            stops = top - second > margin
            yield rows, contending, stops
            is_dropped |= too_far_behind(contending, deficits)
            rows, is_dropped = rows[~stops], is_dropped[~stops]

    def saving(self, tallies: NDArray[np.float64], limits: NDArray[np.float64]) -> float:
        """Estimate the share of a candidate's trees that kernels could skip."""
        skipped = asked = 0.0
        steps = np.diff(self.base.checks, prepend=0)
        for n_members, (_, contending, _) in zip(steps, self.follow(tallies, limits), strict=True):
            dropped, counts = np.unique(np.isinf(contending), axis=0, return_counts=True)
            counts[counts < _TILE_SHARE * tallies.shape[1]] = 0
            skipped += n_members * (dropped.sum(axis=1) @ counts)
            asked += n_members * contending.size
        return skipped / asked

    def replay(
        self,
        traces: Traces,
        engine: Engine,
        X: RowsLike,
        n_jobs: int | None,
        rows: NDArray[np.bool_],
    ) -> Replay:
        if not rows.any():
            return traces.pick(rows)
        X = pick_items(X, np.flatnonzero(rows))
        tallies = np.array([*engine.running_scores(X, self.base, n_jobs), engine.scores(X, n_jobs)])
        return _WithDrops(self, traces.pick(rows), tallies)


def drop_if_it_pays(
    gates: Gates,
    may_drop: NDArray[np.bool_],
    tallies: NDArray[np.float64],
    family: list[NDArray[np.float64]],
    budget: float,
) -> Gates:
    """Return gates that drop classes, or the same ``gates`` if that would save too little.

    ``tallies`` (n_checks, n_rows, n_classes) are the learning rows'.
    """
    traces, full = gates.trace(tallies[:-1]), tallies[-1].argmax(axis=1)

    def is_too_bold(leads: NDArray[np.float64]) -> bool:
        return bool(np.mean(traces.early_labels(leads, full) != full) > budget / 2)

    # The test tends to end near the candidate that changes half the budget on these rows.
    likely = family[max(bisect_left(family, True, key=is_too_bold) - 1, 0)]
    dropping = DroppingGates(gates.base, gates.asked, gates.origins, gates.limits, may_drop)
    pays = dropping.saving(tallies, np.minimum(likely, gates.limits)) >= _LEAST_SAVING
    return dropping if pays else gates


class _WithDrops:
    """The `Replay` of rows with ``tallies`` (n_checks, n_rows, n_classes)."""

    def __init__(self, gates: DroppingGates, traces: Traces, tallies: NDArray[np.float64]) -> None:
        self._gates, self._traces, self._tallies = gates, traces, tallies
        # A drop matters only if the class would later be one of the best two. Few rows have one.
        is_ahead = tallies >= np.partition(tallies, -2, axis=2)[..., -2:-1]
        comes_back = np.logical_or.accumulate(is_ahead[:0:-1])[::-1] & gates.may_drop
        deficits = tallies[:-1].max(axis=2, keepdims=True) - tallies[:-1]
        self._deepest_comeback = (deficits * comes_back).max(axis=2)

    def early_labels(self, limits: NDArray[np.float64], full: NDArray[np.intp]) -> NDArray[np.intp]:
        labels = self._traces.early_labels(limits, full)
        limit = self._gates.max_deficits(limits)[:-1].min(axis=1, keepdims=True)
        affected = np.flatnonzero((self._deepest_comeback > limit).any(axis=0))
        labels[affected] = full[affected]  # The original's own arithmetic decides a near tie.
        for rows, contending, stops in self._gates.follow(self._tallies[:, affected], limits):
            labels[affected[rows[stops]]] = contending[stops].argmax(axis=1)
        return labels
