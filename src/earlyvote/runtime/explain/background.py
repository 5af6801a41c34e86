"""Interventional SHAP values, against a set of background rows.

For one leaf, a row's *pattern* is the set of players at whose splits it leaves the leaf's path.
Take a row with the pattern ``a`` and a background row with ``b``. If the two share a player, no
mixture of the rows reaches the leaf. Otherwise a mixture does if it takes all of ``b`` from the row
and all of ``a`` from the background, and the Shapley values of that game have a closed form.

Rows with the same pattern get the same values, so only distinct patterns are paired, as in Woodelf.
A path with ``m`` players has at most ``2**m`` of them. The cost therefore goes with the rows plus
the background rows while ``m`` is small, and approaches their product as ``m`` grows.
"""

from functools import cache
from math import comb
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.explain.conditions import LANES, Conditions, mark_right, padded
from earlyvote.runtime.explain.paths import Ledger, Method, Paths
from earlyvote.support.jit.decorators import helper, inlined, kernel
from earlyvote.support.jit.scratch import scratch
from earlyvote.support.jit.simd import convert, count_bits, full, load, pointer, store
from earlyvote.support.jit.types import Pointer

MOST_PLAYERS = 64
"""A pattern is one word, with a bit for each player on the path."""
_BYTE = 8
_SIZES = MOST_PLAYERS + 1
_BLOCK_ROWS = 4096
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # For Fibonacci hashing.


class Background(NamedTuple):
    """The background rows, stored as `Method.totals` takes rows, and the conditions on them."""

    columns: NDArray[np.float64]
    n_rows: int
    conditions: Conditions


class _Trees(NamedTuple):
    """The arrays of `Paths` and of `Ledger` that have these names, and two tables."""

    starts: NDArray[np.int64]
    children: NDArray[np.int64]
    position: NDArray[np.int64]
    n_players: NDArray[np.int64]
    account: NDArray[np.int64]
    first_score: NDArray[np.int64]
    values: NDArray[np.float64]
    """(n_values, width) Divided by the number of background rows."""
    weights: NDArray[np.float64]
    """(_SIZES, _SIZES, 2) By the sizes of ``a`` and ``b``: what each player of ``b`` gains, and
    what each player of ``a`` loses."""
    bits: NDArray[np.float64]
    """(256, 8) The bits of each byte."""


class _Work(NamedTuple):
    route: NDArray[np.int64]
    """For each depth of the path, its split and the next child to visit."""
    accounts: NDArray[np.int64]
    """The account of each player on the path."""
    rights: NDArray[np.uint8]
    """For each depth, whether each row goes right. The background rows follow the others."""
    patterns: NDArray[np.uint64]
    """For each depth, each row's pattern so far."""
    slots: NDArray[np.int32]
    """A hash table from a pattern to its index in ``distinct``. An empty slot holds -1."""
    taken: NDArray[np.uint32]
    """The slot of each distinct pattern."""
    distinct: NDArray[np.uint64]
    """A leaf's distinct patterns: those of the rows, then those of the background."""
    indices: NDArray[np.uint32]
    """Each row's index among the distinct patterns."""
    counts: NDArray[np.float64]
    """The number of background rows that have each pattern."""
    partners: NDArray[np.uint32]
    """The background's patterns that share no player with one of the rows' patterns."""
    credits: NDArray[np.float64]
    """For each of the rows' distinct patterns, each player's share of the leaf's value."""


@cache
def _tables() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    sizes = range(_SIZES)
    gains = np.array([[1 / (b * comb(a + b, b)) if b else 0.0 for b in sizes] for a in sizes])
    bits = np.arange(256)[:, None] >> np.arange(_BYTE) & 1
    return np.stack([gains, gains.T], axis=2), bits.astype(np.float64)


class Interventional(Method):
    def __init__(
        self,
        conditions: Conditions,
        paths: Paths,
        ledger: Ledger,
        values: NDArray[np.float64],
        background: Background,
    ) -> None:
        self._n_players, self._depth = int(paths.n_players.max()), int(paths.depth.max()) + 1
        if self._n_players > MOST_PLAYERS:
            raise ValueError(
                f"background= takes trees whose paths test at most {MOST_PLAYERS} different "
                f"columns, and a path of this model tests {self._n_players}. Leave background out, "
                "for path-dependent values."
            )
        # Each block goes through the background again, so it should not be the smaller of the two.
        self.block_rows = max(_BLOCK_ROWS, background.n_rows)
        self._conditions, self._background = conditions, background
        self._shape = ledger.n_scores, ledger.n_accounts
        self._trees = _Trees(
            paths.starts,
            paths.children.ravel(),
            paths.position,
            paths.n_players,
            ledger.account,
            ledger.first_score,
            values / background.n_rows,
            *_tables(),
        )

    def totals(self, columns: NDArray[np.float64], n_rows: int) -> NDArray[np.float64]:
        totals, n_others = np.zeros((*self._shape, columns.shape[1])), self._background.n_rows
        both, most = columns.shape[1] + padded(n_others), max(n_rows, n_others)
        slot_bits = most.bit_length() + 1
        work = scratch(
            (2 * self._depth, np.int64),
            (self._n_players, np.int64),
            (self._depth * both, np.uint8),
            ((self._depth + 1) * both, np.uint64),
            (1 << slot_bits, np.int32),
            (most, np.uint32),
            (both, np.uint64),
            (both, np.uint32),
            (n_others, np.float64),
            (n_others, np.uint32),
            (n_rows * -(-self._n_players // _BYTE) * _BYTE, np.float64),
        )
        model = self._conditions, self._background, self._trees
        self._call(_explain, columns, n_rows, *model, _Work(*work), slot_bits, totals)
        return totals


@kernel
def _explain(
    columns: NDArray[np.float64],
    n_rows: int,
    conditions: Conditions,
    background: Background,
    trees: _Trees,
    work: _Work,
    slot_bits: int,
    totals: NDArray[np.float64],
) -> None:
    """Visit the leaves depth first, and add each one's values to ``totals``."""
    stride, other_stride = columns.shape[1], background.columns.shape[1]
    both, route = stride + other_stride, pointer(work.route, 0)
    cells, other_cells = pointer(columns, 0), pointer(background.columns, 0)
    for slot in range(1 << slot_bits):
        pointer(work.slots, 0)[slot] = -1
    for row in range(both):
        pointer(work.patterns, 0)[row] = 0
    for tree in range(len(trees.first_score)):
        route[0], route[1] = trees.starts[tree], 0
        depth = 0 if trees.starts[tree] < trees.starts[tree + 1] else -1
        while depth >= 0:
            split, side = route[2 * depth], route[2 * depth + 1]
            if side == 2:
                depth -= 1
                continue
            route[2 * depth + 1] += 1
            rights, position = pointer(work.rights, depth * both), trees.position[split]
            if side == 0:
                work.accounts[position] = trees.account[split]
                mark_right(conditions, split, cells, stride, stride, rights)
                others = pointer(rights, stride)
                mark_right(
                    background.conditions, split, other_cells, other_stride, other_stride, others
                )
            above = pointer(work.patterns, depth * both)
            below = pointer(above, both)
            for row in range(0, both, LANES):
                has_left = convert(load(rights, row, LANES) ^ side, np.uint64)
                store(below, row, load(above, row, LANES) | has_left << position)
            child = trees.children[2 * split + side]
            if child >= 0:
                depth += 1
                route[2 * depth], route[2 * depth + 1] = child, 0
                continue
            n_players, n_others = trees.n_players[split], background.n_rows
            _weigh_leaf(trees, work, below, n_rows, stride, n_others, n_players, slot_bits)
            for output in range(trees.values.shape[1]):
                value = trees.values[-1 - child, output]
                if value != 0:
                    score = trees.first_score[tree] + output
                    out = pointer(totals, score * totals.shape[1] * stride)
                    _book(work, value, n_rows, n_players, out, stride)


@helper
def _find_distinct(
    work: _Work, patterns: Pointer[np.uint64], first: int, n: int, n_players: int, slot_bits: int
) -> int:
    """Number the distinct ones among ``patterns[first : first + n]``, and return their count."""
    slots, taken = pointer(work.slots, 0), pointer(work.taken, 0)
    distinct, indices = pointer(work.distinct, first), pointer(work.indices, first)
    patterns, n_distinct = pointer(patterns, first), 0
    if n_players <= slot_bits:  # Each pattern has a slot of its own.
        for row in range(n):
            pattern = patterns[row]
            index = slots[pattern]
            if index < 0:
                index = slots[pattern] = n_distinct
                distinct[index], taken[index] = pattern, pattern
                n_distinct += 1
            indices[row] = index
    else:
        for row in range(n):
            pattern = patterns[row]
            slot = np.int64(pattern * _MIXER >> np.uint64(64 - slot_bits))
            while slots[slot] >= 0 and distinct[slots[slot]] != pattern:
                slot = (slot + 1) & ((1 << slot_bits) - 1)
            if slots[slot] < 0:
                slots[slot], distinct[n_distinct], taken[n_distinct] = n_distinct, pattern, slot
                n_distinct += 1
            indices[row] = slots[slot]
    for used in range(n_distinct):
        slots[taken[used]] = -1
    return n_distinct


@inlined
def _weigh_leaf(
    trees: _Trees,
    work: _Work,
    patterns: Pointer[np.uint64],
    n_rows: int,
    stride: int,
    n_others: int,
    n_players: int,
    slot_bits: int,
) -> None:
    """Fill ``work.indices`` and ``work.credits``.

    The background's patterns are summed in order of first appearance, so a pattern's credits do not
    depend on the other rows of the block.
    """
    n_own = _find_distinct(work, patterns, 0, n_rows, n_players, slot_bits)
    n_theirs = _find_distinct(work, patterns, stride, n_others, n_players, slot_bits)
    own, theirs = pointer(work.distinct, 0), pointer(work.distinct, stride)
    counts, partners = pointer(work.counts, 0), pointer(work.partners, 0)
    for index in range(n_theirs):
        counts[index] = 0
    for row in range(n_others):
        counts[pointer(work.indices, stride)[row]] += 1
    width = -(-n_players // _BYTE) * _BYTE
    for index in range(n_own):
        a, n_partners = own[index], 0
        for other in range(n_theirs):
            partners[n_partners] = other
            n_partners += a & theirs[other] == 0
        weights = pointer(trees.weights, 2 * _SIZES * count_bits(a))
        for first in range(0, n_players, _BYTE):
            gains, loss = full(_BYTE, 0, np.float64), 0.0
            for partner in range(n_partners):
                b, count = theirs[partners[partner]], counts[partners[partner]]
                weight = pointer(weights, 2 * count_bits(b))
                members = load(trees.bits, _BYTE * (np.int64(b) >> first & 255), _BYTE)
                gains = gains + members * (count * weight[0])
                loss += count * weight[1]
            losses = load(trees.bits, _BYTE * (np.int64(a) >> first & 255), _BYTE) * loss
            store(work.credits, index * width + first, gains - losses)


@inlined
def _book(
    work: _Work, value: float, n_rows: int, n_players: int, out: Pointer[np.float64], stride: int
) -> None:
    """Add each row's share of a leaf's ``value`` to the accounts of the path's players."""
    indices, width = pointer(work.indices, 0), -(-n_players // _BYTE) * _BYTE
    for player in range(0, n_players - 1, 2):  # Two at a time share the loading of an index.
        first = pointer(out, work.accounts[player] * stride)
        second = pointer(out, work.accounts[player + 1] * stride)
        for row in range(n_rows):
            credits = pointer(work.credits, indices[row] * width + player)
            first[row] += credits[0] * value
            second[row] += credits[1] * value
    if n_players % 2:
        last = pointer(out, work.accounts[n_players - 1] * stride)
        for row in range(n_rows):
            last[row] += pointer(work.credits, n_players - 1)[indices[row] * width] * value
