"""Counting one block's votes: the plan of stages, and what only the host can decide."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import kernel
from earlyvote.compiled.simd import pointer
from earlyvote.rules.ensemble_info import pick_winners
from earlyvote.rules.stop_rule import OPEN, StopRule, verdict
from earlyvote.trees.cuda.device import THREADS, Device
from earlyvote.trees.cuda.ensemble import Ensemble
from earlyvote.trees.cuda.moves import put, take_rows
from earlyvote.trees.cuda.nodes import Nodes, pack_nodes
from earlyvote.trees.cuda.stage import (
    Ballot,
    Stage,
    Standing,
    Tile,
    vote_from_shared,
    vote_in_place,
)

_SHARED_BYTES = 48 << 10  # What a block may have on every GPU without asking.
_FEW_ROWS = 1 << 14  # These do not fill a GPU, so packing them would only add launches.
_FEWEST_TREES = 3  # A stage must ask enough trees to pay for loading its rows.


class Counter:
    """A model and its rule on one GPU, for rows of one precision. It is never changed."""

    def __init__(self, ensemble: Ensemble, boundary: StopRule, dtype: type, device: Device) -> None:
        self._ensemble, self._boundary = ensemble, boundary
        self._every_member = StopRule.every_member(len(ensemble.members))
        self._nodes: Nodes = pack_nodes(ensemble, dtype, device.keep)
        roots = ensemble.trees.starts[ensemble.members]
        first_classes, values, initial = map(
            device.keep, (ensemble.first_classes, ensemble.values, ensemble.initial)
        )
        self._ballots = {
            rule: Ballot(
                device.keep(roots[rule.order] if ensemble.link is None else roots),
                first_classes,
                values,
                ensemble.n_whole,
                initial,
                tuple(device.keep(a) if isinstance(a, np.ndarray) else a for a in rule.arrays),
            )
            for rule in (boundary, self._every_member)
        }

        cell_bytes, tally_stride = np.dtype(dtype).itemsize, ensemble.n_classes | 1
        first_cell = THREADS * tally_stride * ensemble.initial.itemsize // cell_bytes
        self._tile = Tile(tally_stride, first_cell, len(ensemble.used) | 1)
        self._tile_bytes = (first_cell + THREADS * self._tile.cell_stride) * cell_bytes

    def decide(self, device: Device, X: Any) -> Standing:
        standing, tied = self._count(device, X, self._boundary)
        if len(tied):
            # Rounding decides these, so repeat the original's own sums, and its last steps.
            link, threshold = self._ensemble.link, self._boundary.threshold
            if link is None:
                sums = device.download(self.sum_all(device, take_rows(device, X, tied)))
                winners = pick_winners(sums.astype(float) / len(self._ensemble.members), threshold)
            else:  # Rounds are added in the original's order already.
                sums = device.download(take_rows(device, standing.tallies, tied))
                winners = link.winners(sums, threshold)
            put(device, standing.winners, tied, device.upload(winners.astype(np.int64)))
        return standing

    def sum_all(self, device: Device, X: Any) -> Any:
        """Give the tallies from every member, added in the original's order."""
        return self._count(device, X, self._every_member)[0].tallies

    def _count(self, device: Device, X: Any, boundary: StopRule) -> tuple[Standing, Any]:
        """Run all stages. Give the standing, and the rows that end in a near tie."""
        n_rows, ensemble = len(X), self._ensemble
        stages = plan_stages(boundary, n_rows, ensemble.members.shape[1])
        standing = Standing(
            device.empty((n_rows,), np.int64),
            device.empty((n_rows,), np.int64),
            device.empty((n_rows, ensemble.n_classes), ensemble.initial.dtype),
            device.empty((2, n_rows), np.int32),
            device.upload(np.array([n_rows] + [0] * len(stages), np.int32)),
        )
        for stage in stages:
            given = n_rows, X, self._nodes, self._ballots[boundary], standing, stage
            if self._tile_bytes <= _SHARED_BYTES:
                device.launch(vote_from_shared, *given, self._tile, shared_bytes=self._tile_bytes)
            else:
                device.launch(vote_in_place, *given)
            needs_host = boundary.too_few_below is not None and stage is not stages[-1]
            if needs_host and _apply_eq2(device, boundary, standing, stage) == 0:
                break
        return standing, _left_open(device, standing, stages[-1])


def plan_stages(boundary: StopRule, n_rows: int, trees_per_member: int) -> list[Stage]:
    """Share the checks among launches. Where the rows are packed changes no result."""
    checks, ends = boundary.checks.tolist(), [0]
    if boundary.too_few_below is not None:
        # The host must see each check at which Eq. 2 itself could stop a row.
        could_stop = boundary.too_few_below.min(axis=1) <= boundary.checks
        ends += (np.flatnonzero(could_stop[:-1]) + 1).tolist()
    elif n_rows > _FEW_ROWS:
        asked = 0
        for end, check in enumerate(checks[:-1], 1):
            if (check - asked) * trees_per_member >= _FEWEST_TREES and 10 * check >= 11 * asked:
                ends.append(end)
                asked = check
    return [Stage(number, *span) for number, span in enumerate(pairwise([*ends, len(checks)]))]


def _left_open(device: Device, standing: Standing, stage: Stage) -> Any:
    n_open = int(device.download(standing.n_open)[stage.number + 1])
    return standing.open_rows[(stage.number + 1) % 2][:n_open] if n_open else ()


def _apply_eq2(device: Device, boundary: StopRule, standing: Standing, stage: Stage) -> int:
    """Stop the open rows that meet Eq. 2 itself, and give the number that are left.

    That takes logarithms and powers, whose last bits differ on a GPU. So the host does it.
    """
    if len(listed := _left_open(device, standing, stage)) == 0:
        return 0
    tallies = device.download(take_rows(device, standing.tallies, listed)).astype(np.float64)
    winners, refinement = np.empty(len(tallies), np.int64), boundary.refinement(tallies.shape[1])
    _judge(tallies, stage.end_check - 1, boundary.arrays, refinement, winners)
    put(device, standing.winners, listed, device.upload(winners))
    still = device.download(listed)[winners == OPEN]
    if len(still):
        listed[: len(still)].copy_to_device(still, stream=device.stream)
    count = standing.n_open[stage.number + 1 : stage.number + 2]
    count.copy_to_device(np.array([len(still)], np.int32), stream=device.stream)
    return len(still)


@kernel
def _judge(
    tallies: NDArray[np.float64], check: int, boundary: Any, refinement: Any, winners: Any
) -> None:
    n_rows, n_classes = tallies.shape
    for row in range(n_rows):
        tally = pointer(tallies, row * n_classes)
        winners[row] = verdict(tally, n_classes, check, boundary, refinement)
