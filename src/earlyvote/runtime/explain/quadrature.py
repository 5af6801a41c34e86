"""Path-dependent SHAP values by Gauss-Legendre quadrature.

On a leaf's path, let ``z`` be the product of the cover shares of a player's splits, and ``o`` be 1
if the row follows them all. With ``f(t) = t o + (1 - t) z`` for each player, the leaf's value ``v``
gives a player the integral over [0, 1] of ``v (o - z) / f(t)`` times the product of every ``f(t)``.
That is a polynomial, so half as many points as the path has players integrate it exactly.

A tree takes two sweeps. Going down, each edge multiplies the product by the change in its player's
``f``. Coming up, the leaves' products are summed, and each edge credits its player with that sum
times the change in ``(o - z) / f``. Both factors depend on the row only through the split's
*state*: it goes left, it goes right, or it has strayed at an earlier split of the same player. So
they come from a table. This is the traversal of Linear TreeSHAP (Yu and others, 2022), on points in
place of coefficients. No step divides by ``z``, which may be 0.

A vector holds four points, and a tree with more than eight players on a path takes several passes.
Every row goes through the same operations in the same order, whatever the batch.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.explain.conditions import (
    LANES,
    Conditions,
    Runs,
    mark_one_row,
    mark_right,
    sort_into_runs,
)
from earlyvote.runtime.explain.paths import BoundCall, Ledger, Method, Paths, Reserve
from earlyvote.support.jit.decorators import helper, inlined, kernel
from earlyvote.support.jit.scratch import aligned_zeros, scratch
from earlyvote.support.jit.simd import full, load, pointer, select, store
from earlyvote.support.jit.types import Pointer

_POINTS = 4
_PAIR = 2 * _POINTS
_LEFT, _RIGHT, _STRAYED = 0, _PAIR, 2 * _PAIR  # A state is its own offset in a table's entry.
_ENTRY = 3 * _PAIR
_GROUP = 4  # Rows that are swept together, so that one's latency hides behind the others' work.
_TILE = 128  # Rows that share one reading of a tree's table.
_MOST_SUM_BYTES = 1 << 21
_MOST_STORED_BYTES = 1 << 26  # A larger model computes each tree's table again for each tile.


class _Trees(NamedTuple):
    """The trees as the sweeps read them.

    A *twig* is a split whose children are both leaves, and any other is a *fork*. A twig needs one
    entry of the table. A fork needs two: one to go down, and one to come up.
    """

    outline: NDArray[np.int64]
    """(n_trees, 6) Flat. For each tree: its first split, its numbers of splits and of forks, its
    number of passes, its first pass's place in ``points``, and its first score."""
    steps: NDArray[np.uint32]
    """(n_splits, 3) Flat. Each tree's forks, then its twigs: the split and its node, both counted
    within the tree, and its account."""
    gates: NDArray[np.uint32]
    """(n_splits, 3) Flat. The place of `Paths.earlier` among the tree's states, the state there
    that leads to this split, and this split's place among the `Runs`."""
    shares: NDArray[np.float64]
    """(n_splits, 3) Flat. The player's ``z`` above the split, and both children's cover shares."""
    children: NDArray[np.int64]
    """`Paths.children`, flat."""
    values: NDArray[np.float64]
    """(n_values, width)"""
    points: NDArray[np.float64]
    """For each pass, four points and their four weights."""


@cache
def _points(n_passes: int) -> NDArray[np.float64]:
    """Return the Gauss-Legendre points on [0, 1] and their weights, as `_Trees.points` holds them.

    NumPy's ``leggauss`` calls LAPACK, whose last bits depend on the processor. Newton's method from
    a rounded start needs only plain arithmetic.
    """
    n = n_passes * _POINTS
    x = np.cos(np.pi * (np.arange(n) + 0.75) / (n + 0.5)).round(8)
    for _ in range(8):
        lower, legendre = np.ones(n), x
        for k in range(2, n + 1):
            lower, legendre = legendre, ((2 * k - 1) * x * legendre - (k - 1) * lower) / k
        slope = n * (lower - x * legendre) / (1 - x * x)
        x = x - legendre / slope
    points, weights = (1 + x) / 2, 1 / ((1 - x * x) * slope * slope)
    return np.hstack([points.reshape(-1, _POINTS), weights.reshape(-1, _POINTS)]).ravel()


def _cover_shares(paths: Paths, cover: NDArray[np.float64]) -> NDArray[np.float64]:
    shares, whole = np.ones((len(paths.node), 3)), cover[paths.node]
    shares[:, 1:] = cover[paths.child_nodes] / np.where(whole > 0, whole, 1)[:, None]
    for level in paths.levels():
        again = level[paths.earlier[level] >= 0]
        earlier = paths.earlier[again]
        shares[again, 0] = shares[earlier, 0] * shares[earlier, 1 + paths.side[again]]
    return shares


class Quadrature(Method):
    block_rows = 16 * _TILE

    def __init__(
        self,
        conditions: Conditions,
        paths: Paths,
        ledger: Ledger,
        values: NDArray[np.float64],
        cover: NDArray[np.float64],
    ) -> None:
        n_trees, n_splits = len(ledger.first_score), np.diff(paths.starts)
        first, is_fork = paths.starts[paths.tree], (paths.children >= 0).any(axis=1)
        n_forks = np.bincount(paths.tree[is_fork], minlength=n_trees)
        n_passes = np.zeros(n_trees, np.int64)
        np.maximum.at(n_passes, paths.tree, -(-paths.n_players // _PAIR))
        counts, kind = np.unique(n_passes, return_inverse=True)
        first_pass = (np.cumsum(counts) - counts)[kind]
        outline = paths.starts[:-1], n_splits, n_forks, n_passes, first_pass, ledger.first_score
        in_tree = np.arange(len(first)) - first, paths.node - 2 * first - paths.tree
        steps = np.column_stack([*in_tree, ledger.account])[np.lexsort([~is_fork, paths.tree])]
        self._runs, in_runs = sort_into_runs(conditions)
        earlier = np.where(paths.earlier < 0, 0, paths.earlier - first + 1)
        gates = np.column_stack([earlier, paths.side * _RIGHT, in_runs])
        self._conditions = conditions
        self._trees = _Trees(
            np.column_stack(outline).astype(np.int64).ravel(),
            steps.astype(np.uint32).ravel(),
            gates.astype(np.uint32).ravel(),
            _cover_shares(paths, cover).ravel(),
            paths.children.ravel(),
            values,
            np.concatenate([np.empty(0), *map(_points, counts[counts > 0].tolist())]),
        )

        sizes = (n_splits + n_forks) * _ENTRY
        n_stored = int((sizes * n_passes).sum()) * values.shape[1]
        self._stored = aligned_zeros((n_stored * (8 * n_stored <= _MOST_STORED_BYTES),), np.float64)
        self._is_filled = np.zeros(1, np.bool_)
        self._shape = ledger.n_scores, ledger.n_accounts
        n_sums, most_splits = ledger.n_scores * ledger.n_accounts * _POINTS, int(n_splits.max())
        self._tile = min(max(_MOST_SUM_BYTES // (8 * max(n_sums, 1)) // LANES, 1) * LANES, _TILE)
        self._request = (
            (0 if len(self._stored) else int(sizes.max()), np.float64),
            ((2 * most_splits + 1) * _GROUP * _POINTS, np.float64),
            (n_sums * self._tile, np.float64),
            ((most_splits + 1) * self._tile + len(self._runs.thresholds), np.uint8),
        )
        if len(self._stored):  # The first call fills the tables, so no two threads may share it.
            self.totals(np.zeros((int(conditions.column.max()) + 1, LANES)), 1)

    def totals(self, columns: NDArray[np.float64], n_rows: int) -> NDArray[np.float64]:
        totals = np.empty((*self._shape, columns.shape[1]))
        memory = self._stored, self._is_filled, *scratch(*self._request)
        self._call(_explain, *self._arguments(columns, n_rows, memory, totals))
        return totals

    def bind(
        self,
        columns: NDArray[np.float64],
        n_rows: int,
        totals: NDArray[np.float64],
        reserve: Reserve,
    ) -> BoundCall:
        # The tables are several times the size of the trees, so a library computes its own.
        memory = reserve((len(self._stored), np.float64), (1, np.bool_), *self._request)
        return _explain, self._arguments(columns, n_rows, memory, totals)

    def _arguments(
        self, columns: Any, n_rows: int, memory: tuple[NDArray[Any], ...], totals: Any
    ) -> tuple[Any, ...]:
        model = self._conditions, self._runs, self._trees
        return columns, n_rows, self._tile, *model, *memory, totals


@kernel
def _explain(
    columns: NDArray[np.float64],
    n_rows: int,
    tile: int,
    conditions: Conditions,
    runs: Runs,
    trees: _Trees,
    stored: NDArray[np.float64],
    is_filled: NDArray[np.bool_],
    spare_table: NDArray[np.float64],
    products: NDArray[np.float64],
    sums: NDArray[np.float64],
    states: NDArray[np.uint8],
    totals: NDArray[np.float64],
) -> None:
    """Fill ``totals``. ``sums`` is laid out by score, group of rows, account, row and point.

    ``stored`` is empty, or has room for every tree's tables. ``is_filled`` (1,) says whether an
    earlier call has written them.
    """
    n_scores, n_accounts, stride = totals.shape
    group = 1 if n_rows == 1 else _GROUP
    per_group, at_root = n_accounts * group * _POINTS, pointer(products, 0)
    marks = pointer(states, len(states) - len(runs.thresholds))
    if group == 1:
        mark_one_row(conditions, runs, pointer(columns, 0), stride, _RIGHT, marks)
    for first_row in range(0, n_rows, tile):
        n, cells = min(tile, n_rows - first_row), pointer(columns, first_row)
        n_groups, n_padded, n_read = -(-n // group), -(-n // LANES) * LANES, 0
        for place in range(0, n_scores * n_groups * per_group, _POINTS):
            store(sums, place, full(_POINTS, 0, np.float64))
        for tree in range(len(trees.outline) // 6):
            outline = pointer(trees.outline, 6 * tree)
            first, n_splits, n_forks = outline[0], outline[1], outline[2]
            steps = pointer(trees.steps, 3 * first)
            if group == 1:
                _one_rows_states(
                    pointer(trees.gates, 3 * first), n_splits, marks, pointer(states, 0)
                )
            else:
                _tiles_states(conditions, trees, first, n_splits, cells, stride, n_padded, states)
            for output in range(trees.values.shape[1]):
                own_sums = pointer(sums, (outline[5] + output) * n_groups * per_group)
                for one_pass in range(outline[3]):
                    table = pointer(stored, n_read) if len(stored) else pointer(spare_table, 0)
                    n_read += (n_splits + n_forks) * _ENTRY
                    if not is_filled[0]:
                        _fill_table(trees, tree, output, one_pass, table)
                    if group == 1:
                        own = pointer(states, 1)
                        _sweep(1, steps, n_forks, n_splits, table, own, 1, at_root, own_sums)
                        continue
                    for index in range(n_groups):
                        own = pointer(states, n_padded + index * _GROUP)
                        into = pointer(own_sums, index * per_group)
                        _sweep(
                            _GROUP, steps, n_forks, n_splits, table, own, n_padded, at_root, into
                        )
        if len(stored) and not is_filled[0]:
            is_filled[0] = True
        for score in range(n_scores):
            for row in range(n):
                start = (score * n_groups + row // group) * per_group + row % group * _POINTS
                out = pointer(totals, score * n_accounts * stride + first_row + row)
                for account in range(n_accounts):
                    terms = pointer(sums, start + account * group * _POINTS)
                    out[account * stride] = (terms[0] + terms[1]) + (terms[2] + terms[3])


@inlined
def _one_rows_states(
    gates: Pointer[np.uint32], n_splits: int, marks: Pointer[np.uint8], states: Pointer[np.uint8]
) -> None:
    """Write each split's state, after a first one that lets every row through its gate."""
    states[0] = _LEFT
    for split in range(n_splits):
        gate = pointer(gates, 3 * split)
        states[split + 1] = max(marks[gate[2]], (states[gate[0]] != gate[1]) * _STRAYED)


@inlined
def _tiles_states(
    conditions: Conditions,
    trees: _Trees,
    first: int,
    n_splits: int,
    cells: Pointer[np.float64],
    stride: int,
    n_rows: int,
    states: NDArray[np.uint8],
) -> None:
    """Do the same for many rows. ``states`` is laid out by split, and then by row."""
    for row in range(0, n_rows, LANES):
        store(states, row, full(LANES, _LEFT, np.uint8))
    for split in range(n_splits):
        gate = pointer(trees.gates, 3 * (first + split))
        own, earlier = pointer(states, (split + 1) * n_rows), pointer(states, gate[0] * n_rows)
        mark_right(conditions, first + split, cells, stride, n_rows, own)
        for row in range(0, n_rows, LANES):
            is_on_path = load(earlier, row, LANES) == gate[1]
            store(own, row, select(is_on_path, load(own, row, LANES) * _RIGHT, _STRAYED))


@inlined
def _sweep(
    n_rows: int,
    steps: Pointer[np.uint32],
    n_forks: int,
    n_splits: int,
    table: Pointer[np.float64],
    states: Pointer[np.uint8],
    stride: int,
    products: Pointer[np.float64],
    sums: Pointer[np.float64],
) -> None:
    """Add one pass of one tree to ``sums``. ``n_rows`` is a constant, so its loops are unrolled."""
    size = n_rows * _POINTS
    for row in range(n_rows):
        store(products, row * _POINTS, full(_POINTS, 1, np.float64))
    for step in range(n_forks):
        split, entry = steps[3 * step], pointer(table, step * _ENTRY)
        own, state = pointer(products, steps[3 * step + 1] * size), pointer(states, split * stride)
        below = pointer(products, (2 * split + 1) * size)
        for row in range(n_rows):
            product, factors = load(own, row * _POINTS, _POINTS), pointer(entry, state[row])
            store(below, row * _POINTS, product * load(factors, 0, _POINTS))
            store(below, size + row * _POINTS, product * load(factors, _POINTS, _POINTS))
    for step in range(n_forks, n_splits):
        entry, state = pointer(table, step * _ENTRY), pointer(states, steps[3 * step] * stride)
        own = pointer(products, steps[3 * step + 1] * size)
        account = pointer(sums, steps[3 * step + 2] * size)
        for row in range(n_rows):
            product, factors = load(own, row * _POINTS, _POINTS), pointer(entry, state[row])
            store(own, row * _POINTS, product * load(factors, 0, _POINTS))
            credit = product * load(factors, _POINTS, _POINTS)
            store(account, row * _POINTS, load(account, row * _POINTS, _POINTS) + credit)
    for done in range(n_forks):
        step, entry = n_forks - 1 - done, pointer(table, (n_splits + done) * _ENTRY)
        split, account = steps[3 * step], pointer(sums, steps[3 * step + 2] * size)
        own, state = pointer(products, steps[3 * step + 1] * size), pointer(states, split * stride)
        below = pointer(products, (2 * split + 1) * size)
        for row in range(n_rows):
            left, factors = load(below, row * _POINTS, _POINTS), pointer(entry, state[row])
            right = load(below, size + row * _POINTS, _POINTS)
            credit = left * load(factors, 0, _POINTS) + right * load(factors, _POINTS, _POINTS)
            store(own, row * _POINTS, left + right)
            store(account, row * _POINTS, load(account, row * _POINTS, _POINTS) + credit)


@helper
def _fill_table(
    trees: _Trees, tree: int, output: int, one_pass: int, table: Pointer[np.float64]
) -> None:
    """Write one pass's factors, in the order in which `_sweep` reads them.

    For each state, a fork has a factor for each child. A twig has one for the sum of its leaves,
    and one for its player's credit.
    """
    outline = pointer(trees.outline, 6 * tree)
    first, n_splits, n_forks = outline[0], outline[1], outline[2]
    t = load(trees.points, (outline[4] + one_pass) * _PAIR, _POINTS)
    weight = load(trees.points, (outline[4] + one_pass) * _PAIR + _POINTS, _POINTS)
    zero, one = full(_POINTS, 0, np.float64), full(_POINTS, 1, np.float64)
    rest, values, width = one - t, pointer(trees.values, output), trees.values.shape[1]
    slope_of_stray = (zero - one) / rest  # (o - z) / f, where o is 0.
    for step in range(n_splits):
        split = first + pointer(trees.steps, 3 * first)[3 * step]
        shares, children = pointer(trees.shares, 3 * split), pointer(trees.children, 2 * split)
        before = one / (t + rest * shares[0])
        slope_before = before * (1 - shares[0])
        stray_credit = weight * (slope_of_stray - slope_before)
        down, up = pointer(table, step * _ENTRY), pointer(table, 0)
        if step < n_forks:
            up = pointer(table, (n_splits + n_forks - 1 - step) * _ENTRY)
        else:
            for place in range(0, _ENTRY, _POINTS):
                store(down, place, zero)
        for side in range(2):
            z = shares[0] * shares[1 + side]
            value = values[~children[side] * width] if children[side] < 0 else 1.0
            f = t + rest * z
            credit = weight * (one * (1 - z) / f - slope_before)
            for state in range(_LEFT, _ENTRY, _PAIR):
                if state == _STRAYED:
                    factor, own_credit = one * (shares[1 + side] * value), zero
                elif state == side * _RIGHT:
                    factor, own_credit = f * before * value, credit
                else:
                    factor, own_credit = rest * z * before * value, stray_credit
                if step < n_forks:
                    store(down, state + side * _POINTS, factor)
                    store(up, state + side * _POINTS, own_credit)
                else:
                    store(down, state, load(down, state, _POINTS) + factor)
                    so_far = load(down, state + _POINTS, _POINTS)
                    store(down, state + _POINTS, so_far + factor * own_credit)
