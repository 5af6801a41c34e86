"""The CUDA kernels that run trees. One launch runs one or more consecutive segments.

A segment is the trees between two checks of the early-exit rule, and a row is *open* until a check
settles its answer. Each thread handles one row, and all threads run the trees in the same order.
Rows that stay open are compacted into a list, so that the next launch has full warps again. The
list's length stays on the GPU, so launches follow one another without waiting for the host.

Scores are added in the same order as on the CPU. No float is multiplied, so the compiler cannot
change a sum's rounding with a fused multiply-add.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from earlyvote.model.rules.contenders import EVERY_CLASS, verdict_among
from earlyvote.model.rules.stop_rule import OPEN, RuleArrays, verdict
from earlyvote.runtime.trees.cuda.arrays import DeviceArray
from earlyvote.runtime.trees.cuda.indexing import split_cell
from earlyvote.runtime.trees.cuda.nodes import Nodes, find_leaf

# The early-exit tests are the same functions as on the CPU, compiled for the GPU.
_verdict = cuda.jit(device=True)(verdict.py_func)  # type: ignore[attr-defined]
_verdict_among = cuda.jit(device=True)(verdict_among.py_func)  # type: ignore[attr-defined]


class OrderedTrees(NamedTuple):
    """The trees in the rule's order, with their leaf values."""

    roots: DeviceArray
    """(n_members, trees per member) Indices into `Nodes`."""
    first_scores: DeviceArray
    """(trees per member,) The first score that each of a member's trees adds to."""
    values: DeviceArray
    """(n_values, width)"""
    n_hard_votes: int
    """Each row ``i < n_hard_votes`` of ``values`` is a single vote for class ``i``."""
    intercept: DeviceArray
    """(n_scores,)"""
    rule: RuleArrays
    """The early-exit rule, with its arrays on the GPU."""


class DeviceOutcome(NamedTuple):
    """An `Outcome` on the GPU, with the lists of the rows that are still open."""

    verdicts: DeviceArray
    """(n_rows,)"""
    n_members: DeviceArray
    """(n_rows,)"""
    scores: DeviceArray
    """(n_rows, n_scores) In the dtype that the scores are added in."""
    contenders: DeviceArray
    """(n_rows,) If the rule drops classes, those that each open row still has. Otherwise (1,)."""
    open_rows: DeviceArray
    """(2, n_rows) Launch ``k`` reads list ``k % 2``, and writes the other list.

    The first launch reads all rows instead. The last launch lists the rows that end in a near tie.
    """
    n_open: DeviceArray
    """(n_launches + 1,) The number of open rows before each launch, and after the last."""


class Launch(NamedTuple):
    """One kernel launch. It runs the segments up to each check in ``first_check:end_check``."""

    number: int
    first_check: int
    end_check: int


class Tile(NamedTuple):
    """The layout of a thread block's shared memory: each thread's scores, then each thread's row.

    The strides are odd, to avoid bank conflicts.
    """

    score_stride: int
    first_cell: int
    """The offset at which the rows begin, in elements of the rows' dtype."""
    cell_stride: int


@cuda.jit
def run_in_shared_memory(
    X: DeviceArray,
    nodes: Nodes,
    trees: OrderedTrees,
    out: DeviceOutcome,
    launch: Launch,
    tile: Tile,
) -> None:
    """Run a launch's segments on the open rows of X (n_rows, n_used), and update ``out``.

    Rows are first gathered into shared memory, where a warp's scattered reads are fast.
    """
    scores = cuda.shared.array(0, out.scores.dtype)
    cells = cuda.shared.array(0, X.dtype)
    thread, size, n_open = cuda.threadIdx.x, cuda.blockDim.x, out.n_open[launch.number]
    width, n_scores = X.shape[1], len(trees.intercept)
    for first in range(cuda.blockIdx.x * size, n_open, cuda.gridDim.x * size):
        n_rows = min(size, n_open - first)
        for cell in range(thread, n_rows * width, size):
            position, column = split_cell(cell, width)
            row = _open_row(out, launch, first + position)
            cells[tile.first_cell + position * tile.cell_stride + column] = X[row, column]
        cuda.syncthreads()
        if thread < n_rows:
            row = _open_row(out, launch, first + thread)
            row_cells = cells[tile.first_cell + thread * tile.cell_stride :]
            row_scores = scores[thread * tile.score_stride :]
            for index in range(n_scores):
                row_scores[index] = (
                    out.scores[row, index] if launch.number else trees.intercept[index]
                )
            _follow_rule(row, row_cells, row_scores, nodes, trees, out, launch)
            for index in range(n_scores):
                out.scores[row, index] = row_scores[index]
        cuda.syncthreads()


@cuda.jit
def run_in_global_memory(
    X: DeviceArray, nodes: Nodes, trees: OrderedTrees, out: DeviceOutcome, launch: Launch
) -> None:
    """Do the same as `run_in_shared_memory`, for rows or scores that are too wide to fit there."""
    for position in range(cuda.grid(1), out.n_open[launch.number], cuda.gridsize(1)):
        row = _open_row(out, launch, position)
        row_scores = out.scores[row]
        if launch.number == 0:
            for index in range(len(row_scores)):
                row_scores[index] = trees.intercept[index]
        _follow_rule(row, X[row], row_scores, nodes, trees, out, launch)


@cuda.jit(device=True)
def _open_row(out: DeviceOutcome, launch: Launch, position: int) -> np.int64:
    """Return the index of the row at a position in this launch's list of open rows."""
    return np.int64(out.open_rows[launch.number & 1, position] if launch.number else position)


@cuda.jit(device=True)
def _follow_rule(
    row: np.int64,
    cells: DeviceArray,
    row_scores: DeviceArray,
    nodes: Nodes,
    trees: OrderedTrees,
    out: DeviceOutcome,
    launch: Launch,
) -> None:
    """Run a launch's trees on one row's ``cells`` (n_used,), adding to ``row_scores`` (n_scores,).

    Record the row's verdict. If the row is still open or in a near tie, add it to the next list.
    """
    checks, found = trees.rule.checks, OPEN
    asked = np.int64(checks[launch.first_check - 1] if launch.first_check else 0)
    drops_classes, n_scores = len(trees.rule.max_deficits) > 0, len(trees.intercept)
    contenders = np.int64(out.contenders[row] if drops_classes and launch.number else EVERY_CLASS)
    for check in range(launch.first_check, launch.end_check):
        while asked < checks[check]:
            for tree in range(trees.roots.shape[1]):
                leaf = find_leaf(nodes, trees.roots[asked, tree], cells)
                if leaf < trees.n_hard_votes:
                    row_scores[leaf] += np.float32(1)
                else:
                    for index in range(trees.values.shape[1]):
                        row_scores[trees.first_scores[tree] + index] += trees.values[leaf, index]
            asked += 1
        if drops_classes:
            found, contenders = _verdict_among(row_scores, n_scores, check, trees.rule, contenders)
            out.contenders[row] = contenders
        else:
            found = _verdict(row_scores, n_scores, check, trees.rule, None)
        if found != OPEN:
            break
    out.verdicts[row], out.n_members[row] = found, asked
    if found < 0:
        position = cuda.atomic.add(out.n_open, launch.number + 1, 1)
        out.open_rows[(launch.number + 1) & 1, position] = row
