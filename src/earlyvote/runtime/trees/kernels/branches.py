"""The traversal of the two sorted kernels, which skips the splits that no row of a tile reaches.

In a large tree, most splits receive none of 512 rows, especially if those rows are similar (see
`sorting`). The rows go down several trees at once, a level at a time, and only the splits whose
sets are not empty run. A split then costs about twice as much as where all of them run, so this
pays for large trees and large batches.

A *link* identifies a node: a split by its number, or a leaf by `LEAF_LINK` plus a number that the
kernel gives it. On the way down, three more bits say which of the trees the node is in.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.trees.kernels.program import TILE, WORDS
from earlyvote.runtime.trees.kernels.sorting import Guide, make_guide, sorting_request
from earlyvote.runtime.trees.kernels.tiles import at_least
from earlyvote.runtime.trees.kernels.work import Request
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import (
    any_bit,
    full,
    load,
    lowest_bit,
    pointer,
    prefetch,
    store,
    to_bits,
    view,
)
from earlyvote.support.jit.types import Lanes, Pointer

_TREE_BIT = 28
LEAF_LINK, MAX_NUMBER = 1 << 31, (1 << _TREE_BIT) - 1
# One level of one tree has too few nodes to keep the processor busy. Seven votes fit in three bits.
TREES_AT_ONCE = 7
# The most children in a level, plus padding so that two levels use different cache sets.
_LEVEL = 2 * TREES_AT_ONCE * TILE + 85
FIRST_END = 2 * _LEVEL
"""The first slot after those of the two levels."""


class Branches(NamedTuple):
    splits: NDArray[np.uint16]
    """(n_splits, 8) Two 32-bit links, then the sets ``(more, same, rest)`` of the split's test."""
    roots: NDArray[np.uint32]
    """(n_trees,) The link to each tree's root."""
    guide: Guide


class BranchWork(NamedTuple):
    held: NDArray[np.uint64]
    """(n_slots * WORDS,) The rows at two levels of nodes, and then at each tree's ends."""
    links: NDArray[np.uint32]
    """(n_slots,) Each slot's node."""
    is_reached: NDArray[np.uint8]
    """(FIRST_END,) Whether a slot holds any row."""
    waiting: NDArray[np.uint32]
    """(TREES_AT_ONCE * TILE,) The slots of the splits that run next."""
    next_ends: NDArray[np.int64]
    """(TREES_AT_ONCE,) Each tree's first free slot, or its first sink."""
    buckets: NDArray[np.uint32]
    """This and the next are for `sort_rows`."""
    counts: NDArray[np.uint32]


def branch_request(n_rows: int, n_ends: int) -> Request:
    """Return the sizes of the arrays in a `BranchWork`, with ``n_ends`` slots for each tree."""
    n_slots = FIRST_END + TREES_AT_ONCE * n_ends
    slots = (n_slots * WORDS, np.uint64), (n_slots, np.uint32), (FIRST_END, np.uint8)
    lists = (TREES_AT_ONCE * TILE, np.uint32), (TREES_AT_ONCE, np.int64)
    return *slots, *lists, *sorting_request(n_rows)


def link_branches(
    trees: TreeEnsemble,
    leaf_numbers: NDArray[np.integer],
    owner: NDArray[np.integer],
    tests: NDArray[np.integer],
) -> Branches | None:
    """Build the layout. Return None if there are too many tests or leaves for a link.

    ``tests`` (n_tests, 1 or 3) holds word offsets, and ``owner`` (n_tests,) each test's split, in
    ascending order. Every split has a test. ``leaf_numbers`` has an entry for each node.
    """
    if max(len(tests), leaf_numbers.max()) > MAX_NUMBER:
        return None
    splits, left = trees.splits()
    links = leaf_numbers.astype(np.uint32) + np.uint32(LEAF_LINK)
    links[splits] = np.flatnonzero(np.diff(owner, prepend=-1))
    fields = np.zeros((len(tests), 8), np.uint16)
    fields[:, 4:7], children = tests, fields.view(np.uint32)
    # A row that fails a test tries the split's next one, and goes left only after the last.
    is_last = np.diff(owner, append=-1) != 0
    children[:, 0] = np.where(is_last, links[left[owner]], np.arange(1, len(owner) + 1))
    children[:, 1] = links[left[owner] + 1]
    return Branches(fields, links[trees.starts[:-1]], make_guide(trees))


@inlined
def start_tree(tree: int, root: int, rows: Lanes, first_end: int, work: BranchWork) -> None:
    """Put ``rows`` at the ``root`` of one of the trees that `follow_branches` will run together."""
    store(work.held, tree * WORDS, rows)
    work.links[tree], work.is_reached[tree] = root | tree << _TREE_BIT, 1
    work.next_ends[tree] = first_end


@helper
def follow_branches(
    splits: NDArray[np.uint16],
    sets: Pointer[np.uint64],
    n_trees: int,
    has_sinks: bool,
    work: BranchWork,
) -> None:
    """Take the rows down ``n_trees``, after `start_tree`. The splits' tests read ``sets``.

    With ``has_sinks``, a leaf adds its rows to the sink of its number, counted from its tree's
    ``first_end``. Otherwise, each leaf that is reached takes its tree's next free slot.
    """
    held, links, waiting = pointer(work.held, 0), pointer(work.links, 0), pointer(work.waiting, 0)
    is_reached, level, n_nodes = pointer(work.is_reached, 0), 0, n_trees
    while n_nodes:
        n_waiting = 0
        for first in range(level, level + n_nodes, 64):
            reached = to_bits(load(is_reached, first, 64) > 0)
            reached &= ~np.uint64(0) >> np.uint64(max(first + 64 - level - n_nodes, 0))
            are_leaves = to_bits(load(links, first, 64) >= LEAF_LINK)
            _reach_leaves(first, reached & are_leaves, has_sinks, work)
            reached &= ~are_leaves
            while reached:
                waiting[n_waiting] = slot = first + lowest_bit(reached)
                prefetch(splits, 8 * (links[slot] & MAX_NUMBER))
                reached, n_waiting = reached & reached - np.uint64(1), n_waiting + 1
        level, n_nodes = _LEVEL - level, 2 * n_waiting
        # Every child gets a slot, even if it is empty. If a store's address depended on the rows,
        # each split would wait for the one before.
        for index in range(n_waiting):
            link, child = links[waiting[index]], level + 2 * index
            split = pointer(splits, 8 * (link & MAX_NUMBER))
            rows = load(held, np.int64(waiting[index]) * WORDS, WORDS)
            right = rows & at_least(sets, pointer(split, 4))
            store(links, child, view(load(split, 0, 4), np.uint32) | link & 7 << _TREE_BIT)
            store(held, child * WORDS, rows ^ right)
            store(held, (child + 1) * WORDS, right)
            is_reached[child], is_reached[child + 1] = any_bit(rows ^ right), any_bit(right)


@inlined
def _reach_leaves(first: int, leaves: np.uint64, has_sinks: bool, work: BranchWork) -> None:
    """Pass on the rows of up to 64 slots, from ``first`` on, whose bit is set in ``leaves``."""
    held, links = pointer(work.held, 0), pointer(work.links, 0)
    while leaves:
        slot, leaves = first + lowest_bit(leaves), leaves & leaves - np.uint64(1)
        link = np.int64(links[slot])
        next_end, number = pointer(work.next_ends, link >> _TREE_BIT & 7), link & MAX_NUMBER
        if has_sinks:
            sink = pointer(held, (next_end[0] + number) * WORDS)
            store(sink, 0, load(sink, 0, WORDS) | load(held, slot * WORDS, WORDS))
        else:
            end = next_end[0]
            store(held, end * WORDS, load(held, slot * WORDS, WORDS))
            links[end], next_end[0] = number, end + 1


@helper
def count_branch_votes(
    branches: Branches,
    members: NDArray[np.int32],
    n_rows: int,
    sets: Pointer[np.uint64],
    counters: Pointer[np.uint64],
    n_tallies: int,
    n_bits: int,
    work: BranchWork,
) -> None:
    """Add the votes of ``members`` (n_trees,) to the counters of a tile's first ``n_rows``.

    ``counters`` is (n_bits, n_tallies, WORDS). A leaf's number is its tally.
    """
    held = pointer(work.held, 0)
    for word in range(WORDS):
        held[word] = ~np.uint64(0) >> np.uint64(max(64 * word + 64 - n_rows, 0) & 63)
        held[word] *= np.uint64(64 * word < n_rows)
    all_rows = load(held, 0, WORDS)
    for first in range(0, len(members), TREES_AT_ONCE):
        n_trees = min(TREES_AT_ONCE, len(members) - first)
        for sink in range(FIRST_END, FIRST_END + n_trees * n_tallies):
            store(held, sink * WORDS, full(WORDS, 0, np.uint64))
        for tree in range(n_trees):
            root = branches.roots[members[first + tree]]
            start_tree(tree, root, all_rows, FIRST_END + tree * n_tallies, work)
        follow_branches(branches.splits, sets, n_trees, True, work)
        for tally in range(n_tallies):
            votes = pointer(held, (FIRST_END + tally) * WORDS)
            _count(votes, n_trees, pointer(counters, tally * WORDS), n_tallies * WORDS, n_bits)


@inlined
def _count(
    votes: Pointer[np.uint64], n_trees: int, counter: Pointer[np.uint64], stride: int, n_bits: int
) -> None:
    """Add the ``votes`` of ``n_trees`` to ``counter``. In both, the sets are ``stride`` apart."""
    ones = twos = fours = carry = nothing = full(WORDS, 0, np.uint64)
    for tree in range(n_trees):
        vote = load(votes, tree * stride, WORDS)
        ones, twos, fours = ones ^ vote, twos ^ (ones & vote), fours | (twos & ones & vote)
    for bit in range(n_bits):
        digit = load(counter, bit * stride, WORDS)
        store(counter, bit * stride, digit ^ ones ^ carry)
        carry = (digit & ones) | (carry & (digit ^ ones))
        ones, twos, fours = twos, fours, nothing
