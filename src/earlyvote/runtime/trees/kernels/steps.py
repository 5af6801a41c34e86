"""Compiling boosted trees to steps on byte columns, for the byte- and tree-parallel kernels.

Number a tree's leaves from left to right, and let each row track the leftmost leaf that it can
still reach. Visit the splits in the order of their own leftmost leaves. If a row is under a split
and goes right, it *jumps* to the leftmost leaf of the right child.

No separate test is needed for whether a row is under the split. Each row's leaf number is kept
relative to the split's leftmost leaf, in a byte that wraps around. Rows under the split then hold
0, and all other rows hold at least the jump, so ``max(leaf, jump)`` moves only the right rows.
Subtracting the step's *shift* then makes the numbers relative to the next split.

In `oblivious` trees, a step is a whole level, and its jump is the bit that the level sets.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import LEAF, Grouping, TreeEnsemble
from earlyvote.runtime.trees.kernels.byte_tests import ByteBinning, compile_byte_tests
from earlyvote.runtime.trees.kernels.lookup import slice_values
from earlyvote.runtime.trees.kernels.oblivious import Levels
from earlyvote.runtime.trees.kernels.pieces import cut_into_pieces, leaf_runs
from earlyvote.runtime.trees.kernels.rounded_leaves import RoundedLeaves, round_leaves
from earlyvote.runtime.trees.kernels.split_sets import (
    NO_SETS,
    PAIR,
    SetTrees,
    compile_sets,
)

TILE = PAIR // 2
COLUMN, CUT, JUMP, SHIFT, MASK = range(5)
"""The positions of the fields within a step."""


class ByteTrees(NamedTuple):
    steps: NDArray[np.uint32]
    """(n_steps, 4 or 5) ``(column, cut, jump, shift)``, and a ``mask`` if there are categories.

    All but ``column`` are one byte repeated four times, which a processor can broadcast as it
    loads.
    """
    starts: NDArray[np.intp]
    """(n_trees + 1,) Each tree's first step. Oblivious trees have two: one per leaf-number byte."""
    values: NDArray[np.floating]
    """(width, n_leaves + 128) The leaf values, from left to right in each tree, then padding."""
    leaf_starts: NDArray[np.int64]
    """(n_trees + 1,) Each tree's first leaf."""
    slices: NDArray[np.uint8]
    """This and the next are the same values, from `slice_values`."""
    slice_starts: NDArray[np.int64]
    first_pieces: NDArray[np.intp]
    """Each whole tree's first piece, then the count. In the arrays above, a "tree" is a piece."""
    grouping: Grouping
    are_oblivious: bool


class Steps(NamedTuple):
    binning: ByteBinning
    trees: ByteTrees
    sets: SetTrees
    rounded: RoundedLeaves

    @property
    def n_byte_columns(self) -> int:
        return len(self.binning.byte_columns)


def compile_steps(
    trees: TreeEnsemble, dtype: type, missing: bool, levels: Levels | None = None
) -> Steps | None:
    """Compile for rows of ``dtype``. Return None if there are too many thresholds or categories."""
    grouping, intercept = trees.grouping, trees.intercept
    first_pieces = np.arange(trees.n_trees + 1, dtype=np.intp)
    if levels is None:
        if (cut_up := cut_into_pieces(trees)) is None:
            return None
        trees, first_pieces = cut_up
    splits = trees.splits()[0] if levels is None else levels.splits
    if (tests := compile_byte_tests(trees, splits, dtype, missing)) is None:
        return None
    owner, column, cut, mask = tests[:4]
    moves = _split_moves(trees, owner) if levels is None else _level_moves(trees, levels, owner)
    order, jumps, shifts, starts, leaves = moves
    fields = [cut[order], jumps, shifts]
    fields += [mask[order]] if len(trees.categories) else []
    repeated = (np.array(fields, np.int64).T & 255) * 0x01010101
    steps = np.ascontiguousarray(np.column_stack([column[order] * TILE, repeated]), np.uint32)

    # An oblivious tree has so few steps that sets would gain nothing.
    sets = compile_sets(trees, tests) if levels is None else NO_SETS

    values = np.zeros((trees.width, trees.leaf_starts[-1] + 128), trees.values.dtype)
    values[:, leaves] = trees.leaf_values().T
    return Steps(
        tests.binning,
        ByteTrees(
            steps,
            starts,
            values,
            trees.leaf_starts,
            *slice_values(values, trees.leaf_starts),
            first_pieces,
            grouping,
            levels is not None,
        ),
        sets,
        round_leaves(values, trees.leaf_starts, first_pieces, grouping, intercept),
    )


class _Moves(NamedTuple):
    """How each step changes a row's leaf number."""

    order: NDArray[np.intp]
    """(n_steps,) The tests, in the order in which they run. The next two are in this order too."""
    jumps: NDArray[np.int64]
    shifts: NDArray[np.int64]
    starts: NDArray[np.intp]
    """As in `ByteTrees`."""
    leaves: NDArray[np.int64]
    """(n_leaves,) Each leaf's left-to-right number, in node order."""


def _split_moves(trees: TreeEnsemble, owner: NDArray[np.int64]) -> _Moves:
    """Return the moves for ordinary trees. ``owner`` (n_tests,) is each test's split."""
    splits, left = trees.splits()
    first_leaf = leaf_runs(trees).first
    order = np.argsort(first_leaf[splits[owner]], kind="stable")
    here, there = first_leaf[splits[owner]][order], first_leaf[left[owner] + 1][order]
    starts = np.searchsorted(here, trees.leaf_starts)
    # Each step rebases the leaf numbers for the next. A tree's last step rebases them to its leaf
    # 0.
    tree = np.repeat(np.arange(trees.n_trees, dtype=np.int64), np.diff(starts))
    following = np.where(np.diff(tree, append=-1) == 0, np.roll(here, -1), trees.leaf_starts[tree])
    return _Moves(order, there - here, following - here, starts, first_leaf[trees.feature == LEAF])


def _level_moves(trees: TreeEnsemble, levels: Levels, owner: NDArray[np.int64]) -> _Moves:
    """Return the moves for oblivious trees. ``owner`` (n_tests,) is each test's level."""
    order = np.argsort(owner, kind="stable")
    tree, bit = levels.tree[owner[order]], levels.bit[owner[order]]
    starts = np.searchsorted(2 * tree + (bit < 8), np.arange(2 * trees.n_trees + 1))
    return _Moves(order, 1 << bit % 8, 0 * bit, starts, np.arange(trees.leaf_starts[-1]))
