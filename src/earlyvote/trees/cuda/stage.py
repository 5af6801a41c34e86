"""The kernels that vote. One launch is a *stage*: it takes the open rows through some checks.

A thread has one row, and all threads ask the same trees in the same order. Rows that stay open are
packed into a list for the next stage, so its warps are full again. The length of that list stays on
the device, and stages follow one another without waiting for the host.

Sums are plain additions in the CPU's order. Nothing is multiplied, so nothing can be fused.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from earlyvote.rules.stop_rule import OPEN, RuleArrays, verdict
from earlyvote.trees.cuda.indexing import split_cell
from earlyvote.trees.cuda.nodes import Nodes, find_leaf

# The CPU's own test of a tally, compiled anew for the GPU.
_verdict = cuda.jit(device=True)(verdict.py_func)  # type: ignore[attr-defined]


class Ballot(NamedTuple):
    """What to ask, in the rule's order, and what the answers add."""

    roots: Any
    """Each member's trees, as a row."""
    first_classes: Any
    values: Any
    n_whole: int
    initial: Any
    rule: RuleArrays


class Standing(NamedTuple):
    """Where the rows of a block stand."""

    verdicts: Any
    n_members: Any
    tallies: Any
    open_rows: Any
    """Two lists: stage ``k`` reads the one at ``k % 2``, and writes the other. The first stage
    takes all rows instead. What the last one leaves are the near ties."""
    n_open: Any
    """Before each stage, and after the last."""


class Stage(NamedTuple):
    number: int
    first_check: int
    end_check: int


class Tile(NamedTuple):
    """A block's shared memory: its threads' tallies, then their rows. Odd strides spread banks."""

    tally_stride: int
    first_cell: int
    cell_stride: int


@cuda.jit
def vote_from_shared(
    X: Any, nodes: Nodes, ballot: Ballot, standing: Standing, stage: Stage, tile: Tile
) -> None:
    """Copy each row to shared memory first, where a warp reads many different cells at once."""
    tallies = cuda.shared.array(0, standing.tallies.dtype)
    cells = cuda.shared.array(0, X.dtype)
    thread, size, n_open = cuda.threadIdx.x, cuda.blockDim.x, standing.n_open[stage.number]
    width, n_classes = X.shape[1], len(ballot.initial)
    for first in range(cuda.blockIdx.x * size, n_open, cuda.gridDim.x * size):
        n_rows = min(size, n_open - first)
        for cell in range(thread, n_rows * width, size):
            place, column = split_cell(cell, width)
            row = _open_row(standing, stage, first + place)
            cells[tile.first_cell + place * tile.cell_stride + column] = X[row, column]
        cuda.syncthreads()
        if thread < n_rows:
            row = _open_row(standing, stage, first + thread)
            own_cells = cells[tile.first_cell + thread * tile.cell_stride :]
            tally = tallies[thread * tile.tally_stride :]
            for index in range(n_classes):
                tally[index] = (
                    standing.tallies[row, index] if stage.number else ballot.initial[index]
                )
            _vote(row, own_cells, tally, nodes, ballot, standing, stage)
            for index in range(n_classes):
                standing.tallies[row, index] = tally[index]
        cuda.syncthreads()


@cuda.jit
def vote_in_place(X: Any, nodes: Nodes, ballot: Ballot, standing: Standing, stage: Stage) -> None:
    """For rows or tallies too wide for shared memory."""
    for place in range(cuda.grid(1), standing.n_open[stage.number], cuda.gridsize(1)):
        row = _open_row(standing, stage, place)
        tally = standing.tallies[row]
        if stage.number == 0:
            for index in range(len(tally)):
                tally[index] = ballot.initial[index]
        _vote(row, X[row], tally, nodes, ballot, standing, stage)


@cuda.jit(device=True)
def _open_row(standing: Standing, stage: Stage, place: int) -> Any:
    return np.int64(standing.open_rows[stage.number & 1, place] if stage.number else place)


@cuda.jit(device=True)
def _vote(
    row: int, cells: Any, tally: Any, nodes: Nodes, ballot: Ballot, standing: Standing, stage: Stage
) -> None:
    checks, winner = ballot.rule.checks, OPEN
    asked = np.int64(checks[stage.first_check - 1] if stage.first_check else 0)
    for check in range(stage.first_check, stage.end_check):
        while asked < checks[check]:
            for tree in range(ballot.roots.shape[1]):
                leaf = find_leaf(nodes, ballot.roots[asked, tree], cells)
                if leaf < ballot.n_whole:
                    tally[leaf] += np.float32(1)
                else:
                    for index in range(ballot.values.shape[1]):
                        tally[ballot.first_classes[tree] + index] += ballot.values[leaf, index]
            asked += 1
        winner = _verdict(tally, len(ballot.initial), check, ballot.rule, None)
        if winner != OPEN:
            break
    standing.verdicts[row], standing.n_members[row] = winner, asked
    if winner < 0:
        place = cuda.atomic.add(standing.n_open, stage.number + 1, 1)
        standing.open_rows[(stage.number + 1) & 1, place] = row
