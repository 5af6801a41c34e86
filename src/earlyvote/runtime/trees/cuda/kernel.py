"""The host side of the GPU kernel: upload the trees, and divide the segments among launches."""

from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.stop_rule import RuleArrays, StopRule
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.cuda.arrays import DeviceArray
from earlyvote.runtime.trees.cuda.device import THREADS, Device, open_device
from earlyvote.runtime.trees.cuda.moves import put, take_rows
from earlyvote.runtime.trees.cuda.nodes import Nodes, pack_nodes
from earlyvote.runtime.trees.cuda.segments import (
    DeviceOutcome,
    Launch,
    OrderedTrees,
    Tile,
    run_in_global_memory,
    run_in_shared_memory,
)
from earlyvote.runtime.trees.kernels.kernel import Job, Kernel, Values
from earlyvote.runtime.voting import settle

_SHARED_BYTES = 48 << 10  # The shared memory that every GPU allows a thread block by default.
_FEW_ROWS = 1 << 14  # So few rows do not fill a GPU, and compacting them would only add launches.
_MIN_TREES_PER_LAUNCH = 3  # A launch must run enough trees to repay loading its rows.
_HOST_BLOCK_BYTES = 1 << 27  # Converting a batch of host rows can take this much host memory again.


class CudaKernel(Kernel):
    """Run trees on one GPU. `run` takes host rows, and `run_segments` takes rows on the GPU."""

    always_works = True

    def __init__(self, trees: TreeEnsemble, number: int) -> None:
        super().__init__(trees)
        self._number, (self._narrow, self.used) = number, trees.on_used_columns()
        # Counts of hard votes are exact in float32, which is smaller and faster on a GPU.
        is_counted = trees.whole_votes and trees.n_trees <= 2**24
        self._sum_type = np.dtype(np.float32) if is_counted else trees.values.dtype
        self._nodes: dict[type, Nodes] = {}
        self._ordered = WeakKeyDictionary[StopRule, OrderedTrees]()  # Freed with their rule.
        self._no_rule = StopRule.never_stopping(trees.n_members)
        n_rows = max(_HOST_BLOCK_BYTES // (8 * trees.n_features + 16 * trees.n_scores + 32), 1)
        self.block_rows = range(n_rows, n_rows)

    def supports(self, job: Job) -> bool:
        return job.start is None and len(job.arrays.order) == self.trees.n_members

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        return 0.0  # The user chose this kernel, and a zero cost keeps it on one host thread.

    def run(self, X: NDArray[np.floating], job: Job, out: Outcome) -> bool:
        if job.values is Values.FINITE and not np.isfinite(X).all():
            return False
        with open_device(None, f"cuda:{self._number}") as (device, _):
            used = X.take(self.used, axis=1) if len(self.used) < X.shape[1] else X
            found, _ = self.run_segments(device, device.upload(used), job)
            out.verdicts[:] = device.download(found.verdicts)
            out.n_members[:] = device.download(found.n_members)
            if len(out.scores):
                out.scores[:] = device.download(found.scores)
        return True

    def run_segments(
        self, device: Device, X: DeviceArray, job: Job
    ) -> tuple[DeviceOutcome, DeviceArray | None]:
        """Run the job on X (n_rows, n_used).

        Return the outcome, and the indices of the rows in a near tie, or None if there are none.
        """
        n_rows, trees, rule = len(X), self.trees, job.rule
        if job.precision not in self._nodes:
            self._nodes[job.precision] = pack_nodes(self._narrow, job.precision, device.keep)
        if (ordered := self._ordered.get(key := rule or self._no_rule)) is None:
            ordered = self._ordered[key] = self._order_trees(device, job.arrays)
        launches = plan_launches(job, n_rows, trees.n_trees // trees.n_members)
        out = DeviceOutcome(
            verdicts=device.empty((n_rows,), np.int64),
            n_members=device.empty((n_rows,), np.int64),
            scores=device.empty((n_rows, trees.n_scores), self._sum_type),
            contenders=device.empty((n_rows if len(job.arrays.max_deficits) else 1,), np.int64),
            open_rows=device.empty((2, n_rows), np.int32),
            n_open=device.upload(np.array([n_rows] + [0] * len(launches), np.int32)),
        )
        tile, tile_bytes = self._plan_tile(np.dtype(job.precision).itemsize)
        needs_host = rule is not None and rule.too_few_below is not None
        for launch in launches:
            given = X, self._nodes[job.precision], ordered, out, launch
            if tile_bytes <= _SHARED_BYTES:
                device.launch(run_in_shared_memory, n_rows, *given, tile, shared_bytes=tile_bytes)
            else:
                device.launch(run_in_global_memory, n_rows, *given)
            host_checks = needs_host and launch is not launches[-1]
            if host_checks and _check_confidence_on_host(device, job, out, launch) == 0:
                break
        return out, _open_rows_after(device, out, launches[-1])

    def _order_trees(self, device: Device, arrays: RuleArrays) -> OrderedTrees:
        trees, (n_groups, n_members, per_member, width) = self.trees, self.trees.grouping
        roots = trees.starts[:-1].reshape(n_groups, n_members, per_member).swapaxes(0, 1)
        groups = np.repeat(np.arange(n_groups, dtype=np.int64), per_member)
        return OrderedTrees(
            roots=device.keep(roots.reshape(n_members, -1)[arrays.order]),
            first_scores=device.keep(width * groups),
            values=device.keep(trees.values.astype(self._sum_type)),
            n_hard_votes=width if trees.are_votes else 0,
            intercept=device.keep(trees.intercept.astype(self._sum_type)),
            rule=RuleArrays._make(
                device.keep(a) if isinstance(a, np.ndarray) else a for a in arrays
            ),
        )

    def _plan_tile(self, cell_bytes: int) -> tuple[Tile, int]:
        """Return the layout of a thread block's shared memory, and its size in bytes."""
        score_stride = self.trees.n_scores | 1
        first_cell = THREADS * score_stride * self._sum_type.itemsize // cell_bytes
        tile = Tile(score_stride, first_cell, len(self.used) | 1)
        return tile, (first_cell + THREADS * tile.cell_stride) * cell_bytes


def plan_launches(job: Job, n_rows: int, trees_per_member: int) -> list[Launch]:
    """Divide the segments among launches. The division affects the speed, but no result."""
    rule, checks, ends = job.rule, job.arrays.checks.tolist(), [0]
    if rule is not None and rule.too_few_below is not None:
        # End a launch at each check where the exact probability (Eq. 2) could stop a row.
        could_stop = rule.too_few_below.min(axis=1) <= rule.checks
        ends += (np.flatnonzero(could_stop[:-1]) + 1).tolist()
    elif n_rows > _FEW_ROWS:
        asked = 0
        for end, check in enumerate(checks[:-1], 1):
            n_trees = (check - asked) * trees_per_member
            # Each launch asks at least a tenth more members, so that launches stay few.
            if n_trees >= _MIN_TREES_PER_LAUNCH and 10 * check >= 11 * asked:
                ends.append(end)
                asked = check
    return [Launch(number, *span) for number, span in enumerate(pairwise([*ends, len(checks)]))]


def _open_rows_after(device: Device, out: DeviceOutcome, launch: Launch) -> DeviceArray | None:
    """Wait for a launch, and return the indices of the rows that it left open, or None."""
    n_open = int(device.download(out.n_open)[launch.number + 1])
    return out.open_rows[(launch.number + 1) % 2][:n_open] if n_open else None


def _check_confidence_on_host(device: Device, job: Job, out: DeviceOutcome, launch: Launch) -> int:
    """Stop the open rows that reach the confidence level, and return how many stay open.

    This computes the exact probability that the full vote agrees (the first paper's Eq. 2). The
    host does so, because the last bits of logarithms and powers differ on a GPU.
    """
    if (listed := _open_rows_after(device, out, launch)) is None:
        return 0
    scores = device.download(take_rows(device, out.scores, listed)).astype(np.float64)
    on_host, rows = Outcome.empty(len(scores), 0, False), np.arange(len(scores), dtype=np.intp)
    refinement = job.refinement(scores.shape[1])
    check = launch.end_check - 1
    n_open = settle(
        scores, rows, check, job.arrays, refinement, on_host.verdicts, on_host.n_members
    )
    put(device, out.verdicts, listed, device.upload(on_host.verdicts))
    if n_open:
        still_open = device.download(listed)[rows[:n_open]]
        listed[:n_open].copy_to_device(still_open, stream=device.stream)
    count = out.n_open[launch.number + 1 : launch.number + 2]
    count.copy_to_device(np.array([n_open], np.int32), stream=device.stream)
    return n_open
