"""Taking a tile's sets down only those branches that some of its rows reach.

That pays where a tile's rows are alike, so rows are first sorted by where they go in one tree.
A *link* names a node: a split by its number, or a leaf by `_LEAF_LINK` plus its tally.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, inlined
from earlyvote.compiled.simd import load, pointer, prefetch, store, to_bits
from earlyvote.compiled.types import Lanes, Pointer
from earlyvote.trees.ensemble import LEAF, Splits, TreeEnsemble
from earlyvote.trees.kernels.pieces import leaf_runs
from earlyvote.trees.kernels.program import TILE, WORDS
from earlyvote.trees.kernels.tiles import add_to_counter
from earlyvote.trees.kernels.work import Request

_LEAF_LINK = 1 << 31
_TREES_AT_ONCE = 6  # One tree's level has too few nodes to keep a processor busy.
_LEVEL = _TREES_AT_ONCE * TILE + 21  # The most nodes that hold rows, and some so that lines differ.
_BUCKETS, _MOST_LEVELS = 4096, 14
_GUIDE = np.dtype([("feature", "u4"), ("threshold", "f4"), ("left", "u4"), ("bucket", "u4")])


class Branches(NamedTuple):
    splits: NDArray[np.uint64]
    """(2 * n_splits,) Each one's two links, of 32 bits, and then its test's three sets, of 16."""
    roots: NDArray[np.uint32]
    """(n_trees,) Links."""
    guide: NDArray[np.void]
    """The nodes of the tree that sorts the rows, of `_GUIDE`. A leaf leads to itself."""
    n_levels: int
    """How far rows go down the guide."""


class BranchWork(NamedTuple):
    sets: NDArray[np.uint64]
    """(3 * _LEVEL * WORDS,) The rows at the splits of two levels, and at the leaves of one."""
    links: NDArray[np.uint32]
    """(3 * _LEVEL,) Those nodes."""
    buckets: NDArray[np.uint32]
    """(n_rows,) Each row's node in the guide, and then its bucket."""
    counts: NDArray[np.uint32]
    """(_BUCKETS,)"""


def branch_request(n_rows: int) -> Request:
    """Size a `BranchWork`."""
    levels = (3 * _LEVEL * WORDS, np.uint64), (3 * _LEVEL, np.uint32)
    return *levels, (n_rows, np.uint32), (_BUCKETS, np.uint32)


def link_branches(trees: TreeEnsemble, tests: NDArray[np.uint16]) -> Branches:
    """``tests`` (n_splits, 1 or 3) are from `compile_tests`."""
    splits, left = trees.splits()
    links = np.minimum(trees.value_row, trees.n_scores).astype(np.uint32) + np.uint32(_LEAF_LINK)
    links[splits] = np.arange(len(splits))
    words = np.empty((len(splits), 2), np.uint64)
    words[:, 0] = links[left] | links[left + 1].astype(np.uint64) << np.uint64(32)
    words[:, 1] = np.broadcast_to(tests, (len(tests), 3)).astype(np.uint64) @ np.array(
        [1, 1 << 16, 1 << 32], np.uint64
    )
    n_levels = min(round(trees.mean_depth), _MOST_LEVELS)
    return Branches(words.ravel(), links[trees.starts[:-1]], _guide(trees), n_levels)


def _guide(trees: TreeEnsemble) -> NDArray[np.void]:
    """Number the first tree's nodes from left to right, by the share of rows to their left."""
    own = slice(trees.starts[1])
    tree = Splits(
        trees.n_features,
        trees.starts[:2],
        trees.feature[own],
        trees.threshold[own],
        trees.missing_right[own],
    )
    (splits, left), first_leaf, is_leaf = tree.splits(), leaf_runs(tree).first, tree.feature == LEAF
    shares = np.bincount(first_leaf[is_leaf] + 1, trees.reach[own][is_leaf]).cumsum()
    guide = np.zeros(len(is_leaf), _GUIDE)
    guide["feature"], guide["threshold"] = (
        tree.feature.clip(0),
        np.where(is_leaf, np.inf, tree.threshold),
    )
    guide["left"] = np.arange(len(guide))
    guide["left"][splits] = left
    guide["bucket"] = (_BUCKETS * shares[first_leaf]).clip(0, _BUCKETS - 1)
    return guide


@helper
def sort_rows(
    X: NDArray[np.float32], branches: Branches, rows: Pointer[np.int32], work: BranchWork
) -> None:
    """Fill ``rows`` (n_rows,) with the numbers of the rows of X, so that like ones are near."""
    guide, width, counts = branches.guide, X.shape[1], pointer(work.counts, 0)
    for bucket in range(_BUCKETS):
        counts[bucket] = 0
    for first in range(0, len(X), 64):
        at, cells, n_rows = (
            pointer(work.buckets, first),
            pointer(X, first * width),
            min(64, len(X) - first),
        )
        for line in range(0, 64 * width, 16):
            prefetch(cells, 64 * width + line)
        for row in range(n_rows):
            at[row] = 0
        for _ in range(branches.n_levels):
            for row in range(n_rows):
                node = guide[at[row]]
                at[row] = node.left + (cells[row * width + node.feature] > node.threshold)
        for row in range(n_rows):
            at[row] = guide[at[row]].bucket
            counts[at[row]] += 1
    total, buckets = 0, pointer(work.buckets, 0)
    for bucket in range(_BUCKETS):
        counts[bucket], total = total, total + counts[bucket]
    for row in range(len(X)):
        rows[counts[buckets[row]]] = row
        counts[buckets[row]] += 1


@helper
def follow_branches(
    branches: Branches,
    members: Pointer[np.int32],
    n_trees: int,
    n_rows: int,
    sets: Pointer[np.uint64],
    counters: Pointer[np.uint64],
    n_tallies: int,
    n_bits: int,
    work: BranchWork,
) -> None:
    """Add the votes of ``members`` (n_trees,) on a tile's first ``n_rows`` to their ``counters``.

    Those are (n_bits, n_tallies, WORDS). The trees go down together, a level at a time.
    """
    held, links, splits = pointer(work.sets, 0), pointer(work.links, 0), pointer(branches.splits, 0)
    for first in range(0, n_trees, _TREES_AT_ONCE):
        for word in range(WORDS):
            held[word] = ~np.uint64(0) >> np.uint64(max(64 * word + 64 - n_rows, 0) & 63)
            held[word] *= np.uint64(64 * word < n_rows)
        everyone, level, end, last_leaf = load(held, 0, WORDS), 0, 0, 2 * _LEVEL
        for place in range(first, min(first + _TREES_AT_ONCE, n_trees)):
            root = branches.roots[members[place]]
            end, last_leaf = _hand_on(everyone, root, end, last_leaf, held, links)
        while end > level or last_leaf > 2 * _LEVEL:
            following = _LEVEL - level
            for index in range(level, end):
                split, rows = pointer(splits, 2 * links[index]), load(held, index * WORDS, WORDS)
                both, test = np.int64(split[0]), np.int64(split[1])
                same = load(sets, test >> 16 & 0xFFFF, WORDS) & load(sets, test >> 32, WORDS)
                right = rows & (load(sets, test & 0xFFFF, WORDS) | same)
                following, last_leaf = _hand_on(
                    rows ^ right, both & 0xFFFFFFFF, following, last_leaf, held, links
                )
                following, last_leaf = _hand_on(
                    right, both >> 32 & 0xFFFFFFFF, following, last_leaf, held, links
                )
            for index in range(2 * _LEVEL, last_leaf):
                tally = pointer(counters, (links[index] - _LEAF_LINK) * WORDS)
                add_to_counter(load(held, index * WORDS, WORDS), tally, n_tallies, n_bits)
            level, end, last_leaf = _LEVEL - level, following, 2 * _LEVEL


@inlined
def _hand_on(
    rows: Lanes,
    link: int,
    n_splits: int,
    n_leaves: int,
    held: Pointer[np.uint64],
    links: Pointer[np.uint32],
) -> tuple[int, int]:
    """Put a node at the end of the splits or of the leaves, if it has rows. Give both new ends."""
    is_leaf, has_rows = np.int64(link) >> 31, np.int64(to_bits(rows > 0) != 0)
    place = n_splits + (n_leaves - n_splits & -is_leaf)  # A branch here would be a toss-up.
    store(held, place * WORDS, rows)
    links[place] = link
    return int(n_splits + (has_rows & ~is_leaf)), int(n_leaves + (has_rows & is_leaf))
