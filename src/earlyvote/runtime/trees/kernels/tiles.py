"""Tile handling for the kernels on sets of rows: bit-parallel, sorted bits and treetops.

A block's *state* holds the bit planes of its open rows: ``stride`` planes for each word of 64 rows.
``sets`` (n_sets * WORDS,) holds the sets of one tile, numbered as `program` describes.
"""

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.stop_rule import OPEN
from earlyvote.runtime.trees.kernels.binning import (
    BinningWork,
    Codings,
    bin_word,
    picked_rows,
    whole_rows,
)
from earlyvote.runtime.trees.kernels.packing import pack_word
from earlyvote.runtime.trees.kernels.program import WORDS
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import full, load, lowest_bit, pointer, store, transpose
from earlyvote.support.jit.types import Lanes, Pointer


@helper
def bin_block(
    X: NDArray[np.float32],
    codings: Codings,
    state: NDArray[np.uint64],
    stride: int,
    n_planes: int,
    rows: Pointer[np.integer],
    verdicts: NDArray[np.intp],
    work: BinningWork,
    is_listed: bool,
) -> int:
    """Bin the rows of X (n_rows, n_features), and mark them all open in ``verdicts`` (n_rows,).

    List the finite rows in ``rows`` (n_rows,), fill their ``n_planes`` planes in ``state``, and
    return their number. If ``is_listed``, ``rows`` already lists every row, in the order to use.
    """
    n_open = 0
    for first in range(0, len(X), 64):
        word, n_rows = first >> 6, min(64, len(X) - first)
        for lane in range(n_rows):
            pointer(verdicts, first)[lane] = OPEN
        if is_listed:
            cells = picked_rows(X, rows, len(X), first, work.padded)
        else:
            cells = whole_rows(X, first, work.padded)
            for lane in range(n_rows):
                rows[first + lane] = first + lane
        finite = bin_word(cells, X.shape[1], codings, pointer(state, word * stride), work)
        finite &= ~np.uint64(0) >> np.uint64(64 - n_rows)
        n_open = keep_rows(state, stride, n_planes, rows, word, finite, n_open)
    return n_open


@helper
def load_planes(
    tile: Pointer[np.uint64], stride: int, n_planes: int, planes: Pointer[np.uint64]
) -> None:
    """Transpose a tile's part of the state (WORDS, stride) into ``planes`` (n_planes, WORDS)."""
    for plane in range(0, n_planes, WORDS):
        transpose(pointer(tile, plane), stride, pointer(planes, plane * WORDS), WORDS, WORDS)


@helper
def make_digit_sets(sets: Pointer[np.uint64], recipes: NDArray[np.uint16]) -> None:
    """Build the digit sets by a program's ``recipes`` (n_recipes, 4). Call `load_planes` first."""
    for index in range(len(recipes)):
        recipe = pointer(recipes, 4 * index)
        target, test = recipe[0], pointer(recipe, 1)
        store(sets, target, at_least(sets, test))


@inlined
def at_least(sets: Pointer[np.uint64], test: Pointer[np.uint16]) -> Lanes:
    """Return ``more | (same & rest)``, where ``test`` (3,) holds the three sets' offsets."""
    more: Lanes = load(sets, test[0], WORDS)
    same: Lanes = load(sets, test[1], WORDS)
    rest: Lanes = load(sets, test[2], WORDS)
    return more | (same & rest)


@helper
def keep_rows(
    state: NDArray[np.uint64],
    stride: int,
    n_planes: int,
    rows: Pointer[np.integer],
    word: int,
    keep: np.uint64,
    n_kept: int,
) -> int:
    """Call `pack_word` on the state, and compact ``rows`` (n_open,) in the same way."""
    if n_kept == 64 * word and not ~keep:
        return n_kept + 64
    place, waiting = n_kept, keep
    while waiting:
        rows[place] = rows[64 * word + lowest_bit(waiting)]
        waiting &= waiting - np.uint64(1)
        place += 1
    return pack_word(state, stride, n_planes, word, keep, n_kept)


@helper
def number_ends(ends: Pointer[np.uint64], n_ends: int, planes: Pointer[np.uint64]) -> int:
    """Fill ``planes`` (n_bits, WORDS) with the number of each row's end, and return n_bits.

    Each pass finds three bits, and merges every eight of ``ends`` (n_ends + 7, WORDS) in place.
    """
    n_bits, nothing = 0, full(WORDS, 0, np.uint64)
    while n_ends > 1:
        for spare in range(n_ends, n_ends + 7):
            store(ends, spare * WORDS, nothing)
        ones = twos = fours = nothing
        n_ends = n_ends + 7 >> 3
        for eight in range(n_ends):
            sets = pointer(ends, 8 * eight * WORDS)
            second, fourth = load(sets, WORDS, WORDS), load(sets, 3 * WORDS, WORDS)
            sixth, eighth = load(sets, 5 * WORDS, WORDS), load(sets, 7 * WORDS, WORDS)
            early = load(sets, 2 * WORDS, WORDS) | fourth
            late = load(sets, 6 * WORDS, WORDS) | eighth
            upper = load(sets, 4 * WORDS, WORDS) | sixth | late
            ones, twos = ones | (second | fourth | sixth | eighth), twos | (early | late)
            fours = fours | upper
            store(ends, eight * WORDS, load(sets, 0, WORDS) | second | early | upper)
        store(planes, n_bits * WORDS, ones)
        store(planes, (n_bits + 1) * WORDS, twos)
        store(planes, (n_bits + 2) * WORDS, fours)
        n_bits += 3
    return n_bits
