"""What both kernels on sets of rows share: planes for the open rows, and sets made from them."""

from typing import Any

import numpy as np

from earlyvote.compiled.jit import helper, inlined
from earlyvote.compiled.simd import load, lowest_bit, pointer, store, transpose
from earlyvote.rules.stop_rule import OPEN
from earlyvote.trees.kernels.binning import bin_word
from earlyvote.trees.kernels.kernel import Job
from earlyvote.trees.kernels.packing import pack_word
from earlyvote.trees.kernels.program import TILE, WORDS, Program

BIN_COLUMN_COST = 0.6
_SEARCH_COST, _SET_COST = 4.0, 1.5


def tile_trees(n_trees: int, n_rows: int, job: Job) -> float:
    """The trees that are run on a tile, for each row. Late checks leave tiles half empty."""
    return job.typical_members / TILE + n_trees / 4 / n_rows


def coding_cost(program: Program, n_rows: int, job: Job) -> float:
    """For so many rows to be searched, and for their sets to be made at each check."""
    tile_checks = n_rows * job.typical_checks / TILE + len(job.arrays.checks) / 2
    return n_rows * _SEARCH_COST * program.n_searches + _SET_COST * tile_checks * program.n_sets


@helper
def bin_block(
    X: Any, tables: Any, state: Any, stride: int, n_planes: int, rows: Any, winners: Any, work: Any
) -> int:
    """Mark every row as open. List and count those that are finite, and fill their planes."""
    n_open = 0
    for first in range(0, len(X), 64):
        word = first >> 6
        finite = bin_word(X, first, tables, pointer(state, word * stride), work)
        for lane in range(min(64, len(X) - first)):
            rows[first + lane] = first + lane
            pointer(winners, first)[lane] = OPEN
        n_open = keep_rows(state, stride, n_planes, rows, word, finite, n_open)
    return n_open


@helper
def load_planes(tile: Any, stride: int, n_planes: int, planes: Any) -> None:
    for plane in range(0, n_planes, WORDS):
        transpose(pointer(tile, plane), stride, pointer(planes, plane * WORDS), WORDS, WORDS)


@helper
def make_digit_sets(sets: Any, recipes: Any) -> None:
    for index in range(len(recipes)):
        recipe = pointer(recipes, 4 * index)
        store(sets, recipe[0], at_least(sets, pointer(recipe, 1)))


@inlined
def at_least(sets: Any, test: Any) -> Any:
    return load(sets, test[0], WORDS) | (load(sets, test[1], WORDS) & load(sets, test[2], WORDS))


@helper
def keep_rows(
    state: Any, stride: int, n_planes: int, rows: Any, word: int, keep: Any, n_kept: int
) -> int:
    if n_kept == 64 * word and not ~keep:
        return n_kept + 64
    place, waiting = n_kept, keep
    while waiting:
        rows[place] = rows[64 * word + lowest_bit(waiting)]
        waiting &= waiting - np.uint64(1)
        place += 1
    return pack_word(state, stride, n_planes, word, keep, n_kept)
