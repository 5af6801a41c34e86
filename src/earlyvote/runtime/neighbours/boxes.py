"""Search through a tree of bounding boxes, with 32 boxes per node and 32 rows per leaf.

The search is the depth-first branch and bound of Roussopoulos, Kelley and Vincent, "Nearest
Neighbor Queries" (1995), on a tree like an R-tree. The tree is built by halving along one column at
a time, as a k-d tree is (Friedman, Bentley and Finkel, "An Algorithm for Finding Best Matches in
Logarithmic Expected Time", 1977). Here one SIMD pass measures a whole node or leaf, and boxes are
pruned only by their minimum distance.

A distance is a float32 sum of squares, added column by column without fused multiply-adds, so it is
the same on every processor. The distance to a box is rounded in the same way, so it never exceeds
the distance to a row inside the box.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.neighbours.shortlist import LANES, NOBODY, candidate, offer
from earlyvote.support.jit.decorators import inlined, kernel
from earlyvote.support.jit.scratch import scratch
from earlyvote.support.jit.simd import (
    full,
    least_lane,
    load,
    lowest_bit,
    maximum,
    minimum,
    pointer,
    select,
    store,
    to_bits,
    view,
)
from earlyvote.support.jit.types import Lanes, Pointer

_TAKEN = 0x7FFFFFFF
_EVEN_SPLITS_BELOW = 8 * LANES
_CACHE_BYTES = 1 << 19
_VISIT_NANOSECONDS, _COLUMN_NANOSECONDS = 25.0, 2.2  # Per visit, and per column of a visit.


class BoxTree(NamedTuple):
    """Nested boxes, with a node's children or a leaf's rows in the lanes. Node 0 is the root."""

    children: NDArray[np.int32]
    """Of shape (n_nodes, 32): a node's index, or ``~leaf``."""
    corners: NDArray[np.float32]
    """Of shape (n_nodes, n_features, 2, 32): each child's least and greatest values."""
    first_rows: NDArray[np.int32]
    """Of shape (n_nodes, 32): each child's lowest row number, or `_TAKEN` if there is no child."""
    leaf_rows: NDArray[np.int32]
    """Of shape (n_leaves, 32), padded with `_TAKEN`."""
    points: NDArray[np.float32]
    """Of shape (n_leaves, n_features, 32): the values of the rows in each leaf."""
    caps: NDArray[np.float32]
    """Of shape (n_features,), or empty if no column is nominal."""


class _Part(NamedTuple):
    """Rows that share a box. A heap returns the largest part first, and the earliest on a tie."""

    minus_size: int
    first_row: int
    rows: NDArray[np.intp]


class BoxSearch:
    """``caps`` limits each column's squared difference: 1 for nominal codes, else infinity."""

    def __init__(self, X: NDArray[np.float32], caps: NDArray[np.float32]) -> None:
        leaves: list[NDArray[np.intp]] = []
        nodes, depths, children, corners, earliest = [np.arange(len(X))], [1], [], [], []
        for node, rows in enumerate(nodes):  # The list grows during the loop.
            # Lanes without a child keep `_TAKEN` as their first row.
            links, first_rows = np.zeros(LANES, np.int32), np.full(LANES, _TAKEN, np.int32)
            box = np.zeros((X.shape[1], 2, LANES), np.float32)
            for lane, part in enumerate(_divide(X, rows)):
                inside = X[part]
                box[:, 0, lane], box[:, 1, lane] = inside.min(axis=0), inside.max(axis=0)
                first_rows[lane] = part.min()
                if len(part) <= LANES:
                    links[lane] = ~len(leaves)
                    leaves.append(part)
                else:
                    links[lane] = len(nodes)
                    nodes.append(part)
                    depths.append(depths[node] + 1)
            children.append(links)
            corners.append(box)
            earliest.append(first_rows)
        leaf_rows = np.full((len(leaves), LANES), _TAKEN, np.int32)
        for leaf, part in enumerate(leaves):
            leaf_rows[leaf, : len(part)] = part
        points = np.ascontiguousarray(X.take(leaf_rows, axis=0, mode="clip").swapaxes(1, 2))
        caps = caps if np.isfinite(caps).any() else caps[:0]
        self._tree = BoxTree(
            children=np.array(children),
            corners=np.array(corners),
            first_rows=np.array(earliest),
            leaf_rows=leaf_rows,
            points=points,
            caps=caps,
        )
        self._depth = max(depths)

    def search(self, queries: NDArray[np.float32], best: NDArray[np.int64]) -> int:
        """Fill ``best``, and return the number of nodes and leaves visited."""
        work = scratch((LANES, np.int32), (self._depth * LANES, np.int32), (self._depth, np.int32))
        order, first_leaves = np.arange(len(queries)), np.empty(len(queries), np.int32)
        if self._tree.points.nbytes > _CACHE_BYTES and len(queries) > LANES:
            # Sort the queries by region, so that consecutive ones find their leaves in the cache.
            _search(queries, order, self._tree, best, first_leaves, *work)
            order = np.argsort(first_leaves)
        return _search(queries, order, self._tree, best, first_leaves[:0], *work)

    def cost(self, sample: NDArray[np.float32], k: int) -> float:
        """Estimate nanoseconds per query by counting visits, which unlike timing is repeatable."""
        visits = self.search(sample, np.empty((len(sample), k), np.int64)) / len(sample)
        return float(visits * (_VISIT_NANOSECONDS + _COLUMN_NANOSECONDS * sample.shape[1]))


def _divide(X: NDArray[np.float32], rows: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """Halve the largest part until there are 32 parts, or every part fits in a leaf."""
    parts = [_Part(-len(rows), int(rows[0]), rows)]
    while len(parts) < LANES and len(parts[0].rows) > LANES:
        rows = heapq.heappop(parts).rows
        values = X[rows, X[rows[:: 1 + len(rows) // 256]].var(axis=0).argmax()]
        # Splitting at the mean keeps equal values together. Near the bottom, split evenly instead,
        # because full leaves matter more.
        left = values <= values.mean(dtype=np.float64)
        if len(rows) < _EVEN_SPLITS_BELOW or not 0.02 < left.mean() < 0.98:
            size = LANES * min(max(round(len(rows) / 2 / LANES), 1), (len(rows) - 1) // LANES)
            left[:] = False
            left[np.argsort(values, kind="stable")[:size]] = True
        for part in (rows[left], rows[~left]):
            heapq.heappush(parts, _Part(-len(part), int(part[0]), part))
    return [part.rows for part in parts]


@kernel
def _search(
    queries: NDArray[np.float32],
    order: NDArray[np.intp],
    tree: BoxTree,
    best: NDArray[np.int64],
    first_leaves: NDArray[np.int32],
    spill_memory: NDArray[np.int32],
    waiting_memory: NDArray[np.int32],
    path_memory: NDArray[np.int32],
) -> int:
    """Find each query's nearest rows, depth first and nearest box first. Return the visit count.

    Parameters
    ----------
    queries : ndarray of shape (n_queries, n_features)
    order : ndarray of shape (n_queries,)
        The order in which to process the queries.
    tree : BoxTree
    best : ndarray of shape (n_queries, k)
        Receives candidates, as `offer` keeps them.
    first_leaves : ndarray of shape (n_queries,), or empty
        If not empty, it receives the first leaf that each query reaches, and the search ends there.
    spill_memory : ndarray of shape (32,)
        Working memory, to read a vector's lanes one at a time.
    waiting_memory : ndarray of shape (depth * 32,)
        For each node on the path, the distances to the children not yet opened.
    path_memory : ndarray of shape (depth,)
        The nodes from the root to the current one.
    """
    children, corners, first_rows, leaf_rows, points, caps = tree
    spilled, waiting = pointer(spill_memory, 0), pointer(waiting_memory, 0)
    path = pointer(path_memory, 0)
    width, k, visits = queries.shape[1], best.shape[1], 0
    for query in order:
        q, found = pointer(queries, query * width), pointer(best, query * k)
        for place in range(k):
            found[place] = NOBODY
        depth, target = -1, 0
        while True:
            visits += 1
            if target >= 0:
                depth += 1
                gaps = _box_distances(q, pointer(corners, target * width * 2 * LANES), width, caps)
                gaps = select(load(first_rows, target * LANES, LANES) == _TAKEN, _TAKEN, gaps)
                store(waiting, depth * LANES, gaps)
                path[depth] = target
            elif len(first_leaves):
                first_leaves[query] = ~target
                break
            else:
                distances = _leaf_distances(
                    q, pointer(points, ~target * width * LANES), width, caps
                )
                rows = pointer(leaf_rows, ~target * LANES)
                near = to_bits((distances <= found[k - 1] >> 32) & (load(rows, 0, LANES) < _TAKEN))
                store(spilled, 0, distances)
                while near:
                    lane = lowest_bit(near)
                    near &= near - np.uint64(1)
                    offer(found, k, candidate(spilled[lane], rows[lane]))

            while depth >= 0:
                gaps = load(waiting, depth * LANES, LANES)
                nearest = least_lane(gaps)
                if nearest > found[k - 1] >> 32:
                    depth -= 1
                    continue
                lane = lowest_bit(to_bits(gaps == nearest))
                waiting[depth * LANES + lane] = _TAKEN
                # Skip a box that can only tie the k-th best, if its rows come too late to win.
                if candidate(nearest, first_rows[path[depth], lane]) < found[k - 1]:
                    target = children[path[depth], lane]
                    break
            if depth < 0:
                break
    return visits


@inlined
def _box_distances(
    query: Pointer[np.float32], corners: Pointer[np.float32], width: int, caps: NDArray[np.float32]
) -> Lanes:
    """Return the squared distances to 32 boxes, as int32 bits. ``corners`` is (width, 2, 32)."""
    total = full(LANES, 0, np.float32)
    for column in range(width):
        low, high = (
            load(corners, 2 * column * LANES, LANES),
            load(corners, (2 * column + 1) * LANES, LANES),
        )
        gap = minimum(maximum(low, query[column]), high) - query[column]
        total = total + (minimum(gap * gap, caps[column]) if len(caps) else gap * gap)
    bits: Lanes = view(total, np.int32)
    return bits


@inlined
def _leaf_distances(
    query: Pointer[np.float32], points: Pointer[np.float32], width: int, caps: NDArray[np.float32]
) -> Lanes:
    """Return the squared distances to 32 rows, as int32 bits. ``points`` is (width, 32)."""
    total = full(LANES, 0, np.float32)
    for column in range(width):
        gap = load(points, column * LANES, LANES) - query[column]
        total = total + (minimum(gap * gap, caps[column]) if len(caps) else gap * gap)
    bits: Lanes = view(total, np.int32)
    return bits
