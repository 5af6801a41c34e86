"""Finding the leaves of boosted trees by operations on sets of rows.

A *set* has one bit for each of the 512 rows in a *pair* of tiles, so a split touches an eighth of
the memory that it would in bytes. Number a tree's leaves from left to right, and let ``beyond[k]``
be the set of rows that reach leaf ``k`` or a later one. Take a split whose leaves run from
``first`` to ``end``, and whose right child starts at ``middle``. Then

    beyond[middle] = beyond[end] | (beyond[first] & rows that pass the split's test)

Both sets on the right come from the split's ancestors. Bit ``b`` of a row's leaf number is the
parity of the sets ``beyond[k]`` that hold the row, over the multiples ``k`` of ``2**b``.
Transposing these eight planes gives each row its leaf as a byte.

A test reads a byte as two digits, as `program` explains. Building a column's digit sets costs about
as much as ten splits, so the kernel uses sets only where enough splits share them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.trees.kernels.byte_tests import ByteTests
from earlyvote.runtime.trees.kernels.pieces import MAX_LEAVES, leaf_runs
from earlyvote.runtime.trees.kernels.program import MAX_SETS, WORDS
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import full, load, pointer, store, view
from earlyvote.support.jit.types import Lanes, Pointer

PAIR = 64 * WORDS
ONE_BIT, ONE_DIGIT, TWO_DIGITS, FLAG_BITS = range(4)
"""How a byte column is read: as a code below 2, below 16 or below 256, or as category flags."""

_MIDDLE, _END, _FIRST, _HIGH, _LOW = range(5)  # The positions of the fields within a step.
# The sets ``beyond`` come first, with room to round a tree up to whole groups of eight leaves.
_FULL = MAX_LEAVES + 8
_EMPTY, _PLANES = _FULL + 1, _FULL + 2
_DIGIT = 17  # A digit has a set for "at least n", from 0 to 16.
_N_SETS = np.array([1, _DIGIT, 2 * _DIGIT, 2 * _DIGIT])  # By form.
_SPLITS_TO_REPAY = np.array([2, 7, 11, 11])


class SetTrees(NamedTuple):
    """Trees as operations on sets. An operation refers to a set by the offset of its first word."""

    steps: NDArray[np.uint16]
    """(n_steps, 5) ``(middle, end, first, high, low)``.

    The rows that pass a step's test are ``set after high | (high & low)``.
    """
    starts: NDArray[np.intp]
    """(n_trees + 1,) Each tree's first step."""
    columns: NDArray[np.uint16]
    """(n_byte_columns, 2) Each byte column's form, and its first set."""
    n_words: int
    fewest_steps: int
    """A run of fewer steps than this is quicker in bytes."""


NO_SETS = SetTrees(
    np.empty((0, 5), np.uint16), np.empty(0, np.intp), np.empty((0, 2), np.uint16), WORDS, 1 << 62
)


class SetTests(NamedTuple):
    """The splits' tests as operations on sets, parents first. Each split has at least one."""

    split: NDArray[np.int64]
    high: NDArray[np.int64]
    """The rows that pass a test are ``set after high | (high & low)``."""
    low: NDArray[np.int64]
    columns: NDArray[np.uint16]
    """This and the next are as in `SetTrees`."""
    n_words: int


def compile_set_tests(tests: ByteTests, n_splits: int) -> SetTests | None:
    """Return None if the tests need too many sets."""
    top_codes, has_flags = tests.top_codes, tests.has_flags
    forms = np.where(has_flags, FLAG_BITS, np.searchsorted([2, 16], top_codes, "right"))
    first_sets = _PLANES + 8 + np.append(0, _N_SETS[forms].cumsum())
    if first_sets[-1] > MAX_SETS:
        return None
    form, own, code = forms[tests.column], first_sets[tests.column], tests.cut + 129
    high = np.select(
        [form == TWO_DIGITS, form == FLAG_BITS],
        [own + _DIGIT + (code >> 4), own + _DIGIT + 2 * (tests.mask >> 4)],
        _FULL,
    )
    low = own + np.select([form == ONE_BIT, form == FLAG_BITS], [0, tests.mask & 15], code & 15)
    never_passes = (form != FLAG_BITS) & (code > top_codes[tests.column])
    high[never_passes], low[never_passes] = _FULL, _EMPTY

    # A split without a test sends every row left, but must still write its set.
    untested = np.flatnonzero(np.bincount(tests.split, minlength=n_splits) == 0)
    owner = np.append(tests.split, untested)
    order = np.argsort(owner, kind="stable")  # Nodes are breadth first, so parents come first.
    high = np.append(high, np.full_like(untested, _FULL))[order]
    low = np.append(low, np.full_like(untested, _EMPTY))[order]
    columns = np.column_stack([forms, first_sets[:-1] * WORDS]).astype(np.uint16)
    return SetTests(owner[order], high, low, columns, int(first_sets[-1]) * WORDS)


def compile_sets(trees: TreeEnsemble, tests: ByteTests) -> SetTrees:
    """Compile trees of up to 256 leaves. Return `NO_SETS` if they need too many sets."""
    (splits, left), runs = trees.splits(), leaf_runs(trees)
    if (on_sets := compile_set_tests(tests, len(splits))) is None:
        return NO_SETS
    owner, high, low, columns, n_words = on_sets
    starts = np.searchsorted(splits[owner], trees.starts)
    first_leaf = trees.leaf_starts[:-1].repeat(np.diff(starts))
    first, middle = runs.first[splits[owner]] - first_leaf, runs.first[left[owner] + 1] - first_leaf
    # A split's further tests add to the set that its first test wrote.
    end = np.where(np.diff(owner, prepend=-1) == 0, middle, first + runs.size[splits[owner]])
    return SetTrees(
        (np.column_stack([middle, end, first, high, low]) * WORDS).astype(np.uint16),
        starts,
        columns,
        n_words,
        int(_SPLITS_TO_REPAY[columns[:, 0]].sum()),
    )


@helper
def make_sets(
    columns: NDArray[np.uint16], bins: Pointer[np.int8], sets: Pointer[np.uint64]
) -> None:
    """Build the sets that tests read, from a pair of tiles: ``bins`` (2, n_byte_columns, 256)."""
    empty, planes = full(WORDS, 0, np.uint64), pointer(sets, _PLANES * WORDS)
    everyone = empty - 1
    store(sets, 0, everyone)
    store(sets, _FULL * WORDS, everyone)
    store(sets, _EMPTY * WORDS, empty)
    for column in range(len(columns)):
        form, own = columns[column, 0], pointer(sets, columns[column, 1])
        one = pointer(bins, column * PAIR // 2)
        other = pointer(one, len(columns) * PAIR // 2)
        lines = (
            *(_line(one, 0), _line(one, 1), _line(one, 2), _line(one, 3)),
            *(_line(other, 0), _line(other, 1), _line(other, 2), _line(other, 3)),
        )
        if form == ONE_BIT:
            lowest = empty
            for line in range(8):
                lowest = lowest | (lines[line] & 0x0101010101010101) << line
            store(own, 0, lowest)
            continue
        turned = transpose_bits(lines)
        for bit in range(7):
            store(planes, bit * WORDS, turned[bit])
        store(planes, 7 * WORDS, turned[7] ^ everyone)  # A code is stored less 128.
        if form == FLAG_BITS:
            _make_flag_sets(planes, own)
        else:
            for digit in range(form):
                _make_digit_sets(
                    pointer(planes, 4 * digit * WORDS), pointer(own, digit * _DIGIT * WORDS)
                )


@inlined
def _line(tile: Pointer[np.int8], index: int) -> Lanes:
    words: Lanes = view(load(tile, 64 * index, 64), np.uint64)
    return words


@inlined
def _make_digit_sets(planes: Pointer[np.uint64], at_least: Pointer[np.uint64]) -> None:
    """Fill ``at_least`` (17 sets) from a digit's four ``planes``, lowest first."""
    empty = full(WORDS, 0, np.uint64)
    store(at_least, 0, empty - 1)
    store(at_least, 16 * WORDS, empty)
    for bit in range(3, -1, -1):
        plane, step = load(planes, bit * WORDS, WORDS), WORDS << bit
        for index in range(8 >> bit):
            target = pointer(at_least, (2 * index + 1) * step)
            store(target, 0, load(target, step, WORDS) | load(target, -step, WORDS) & plane)


@inlined
def _make_flag_sets(planes: Pointer[np.uint64], own: Pointer[np.uint64]) -> None:
    """For each mask of the low four flags, and of the high three, gather the rows that have one.

    Each high set follows a full set, so that a step's test is the union of a high and a low set.
    """
    empty, high = full(WORDS, 0, np.uint64), pointer(own, _DIGIT * WORDS)
    store(own, 0, empty)
    store(high, WORDS, empty)
    for bit in range(4):
        plane = load(planes, bit * WORDS, WORDS)
        for mask in range(1 << bit):
            store(own, (mask + (1 << bit)) * WORDS, load(own, mask * WORDS, WORDS) | plane)
    for bit in range(3):
        plane = load(planes, (4 + bit) * WORDS, WORDS)
        for mask in range(1 << bit):
            earlier = pointer(high, (2 * mask + 1) * WORDS)
            store(earlier, 2 * WORDS << bit, load(earlier, 0, WORDS) | plane)
    for mask in range(8):
        store(high, 2 * mask * WORDS, empty - 1)


@helper
def find_leaves_by_sets(
    steps: Pointer[np.uint16],
    starts: Pointer[np.intp],
    leaf_starts: Pointer[np.int64],
    n_trees: int,
    sets: Pointer[np.uint64],
    leaves: Pointer[np.uint8],
) -> None:
    """Fill ``leaves`` (n_trees, PAIR), after `make_sets`. Both ``starts`` are the batch's own."""
    empty = full(WORDS, 0, np.uint64)
    for tree in range(n_trees):
        n_leaves = leaf_starts[tree + 1] - leaf_starts[tree]
        for leaf in range(8):
            store(sets, (n_leaves + leaf) * WORDS, empty)
        for index in range(starts[tree], starts[tree + 1]):
            step = pointer(steps, 5 * index)
            high = pointer(sets, step[_HIGH])
            passes = load(high, WORDS, WORDS) | load(high, 0, WORDS) & load(sets, step[_LOW], WORDS)
            goes_right = load(sets, step[_FIRST], WORDS) & passes
            store(sets, step[_MIDDLE], load(sets, step[_END], WORDS) | goes_right)
        lines = transpose_bits(_leaf_planes(sets, n_leaves))
        for line in range(8):
            store(leaves, tree * PAIR + 64 * line, view(lines[line], np.uint8))


@inlined
def _leaf_planes(beyond: Pointer[np.uint64], n_leaves: int) -> tuple[Lanes, ...]:
    """Return the eight bits of each row's leaf number as sets, lowest first."""
    empty = full(WORDS, 0, np.uint64)
    # Each of these holds the parity over the odd multiples of its number.
    by_1 = by_2 = by_4 = by_16 = by_32 = bit_6 = bit_7 = empty
    bit_3 = empty - 1  # This cancels leaf 0, which every row is at or beyond.
    for first in range(0, n_leaves * WORDS, 8 * WORDS):
        group = pointer(beyond, first)
        by_1 = (
            by_1 ^ load_set(group, 1) ^ load_set(group, 3) ^ load_set(group, 5) ^ load_set(group, 7)
        )
        by_2 = by_2 ^ load_set(group, 2) ^ load_set(group, 6)
        by_4, bit_3 = by_4 ^ load_set(group, 4), bit_3 ^ load_set(group, 0)
    bit_2 = bit_3 ^ by_4
    bit_1 = bit_2 ^ by_2
    by_16 = load_set(beyond, min(16, n_leaves)) ^ load_set(beyond, min(48, n_leaves))
    by_32 = load_set(beyond, min(32, n_leaves))
    for first in range(64, n_leaves, 64):
        by_16 = by_16 ^ load_set(beyond, min(first + 16, n_leaves))
        by_16 = by_16 ^ load_set(beyond, min(first + 48, n_leaves))
        by_32, bit_6 = (
            by_32 ^ load_set(beyond, min(first + 32, n_leaves)),
            bit_6 ^ load_set(beyond, first),
        )
        bit_7 = load_set(beyond, min(128, n_leaves))
    bit_5 = bit_6 ^ by_32
    return bit_1 ^ by_1, bit_1, bit_2, bit_3, bit_5 ^ by_16, bit_5, bit_6, bit_7


@inlined
def load_set(sets: Pointer[np.uint64], number: int) -> Lanes:
    rows: Lanes = load(sets, number * WORDS, WORDS)
    return rows


@inlined
def transpose_bits(lines: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
    """In each byte of eight vectors, exchange bit ``i`` of vector ``j`` with bit ``j`` of ``i``."""
    a, b, c, d, e, f, g, h = lines
    fours, twos, ones = 0x0F0F0F0F0F0F0F0F, 0x3333333333333333, 0x5555555555555555
    (a, e), (b, f) = _exchange(a, e, 4, fours), _exchange(b, f, 4, fours)
    (c, g), (d, h) = _exchange(c, g, 4, fours), _exchange(d, h, 4, fours)
    (a, c), (b, d) = _exchange(a, c, 2, twos), _exchange(b, d, 2, twos)
    (a, b), (c, d) = _exchange(a, b, 1, ones), _exchange(c, d, 1, ones)
    (e, g), (f, h) = _exchange(e, g, 2, twos), _exchange(f, h, 2, twos)
    (e, f), (g, h) = _exchange(e, f, 1, ones), _exchange(g, h, 1, ones)
    return a, b, c, d, e, f, g, h


@inlined
def _exchange(one: Lanes, other: Lanes, distance: int, mask: int) -> tuple[Lanes, Lanes]:
    """Exchange the bits of ``other`` in ``mask`` with those of ``one`` that are ``distance`` up."""
    differing = (one >> distance ^ other) & mask
    return one ^ differing << distance, other ^ differing
