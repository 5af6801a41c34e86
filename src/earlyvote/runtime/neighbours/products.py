"""Brute-force search by matrix products, for wide rows on which bounding boxes prune little.

Squared distances are expanded as ``|x|^2 + |y|^2 - 2 x.y``, as in the exact search of Faiss
(Johnson, Douze and Jégou, "Billion-Scale Similarity Search with GPUs", 2017). That is fast, but
loses precision by cancellation. So here the rows are centred first, and the products only make a
shortlist: every row that the error could put among the nearest is measured again directly.

BLAS uses its own threads for the products.
"""

import math

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.neighbours.shortlist import LANES, LONGEST_SORTED, NOBODY, candidate, offer
from earlyvote.support.jit.decorators import inlined, kernel
from earlyvote.support.jit.simd import load, lowest_bit, pointer, to_bits
from earlyvote.support.jit.types import Pointer

_SCORE_CELLS = 1 << 21
_OFFER_NANOSECONDS = 30.0
_ROW_NANOSECONDS, _COLUMN_NANOSECONDS = 0.45, 0.028  # Per training row, and per column of a row.


class ProductSearch:
    def __init__(self, X: NDArray[np.float32]) -> None:
        self._X, self._centre = X, X.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = np.pad(X - self._centre, [(0, -len(X) % LANES), (0, 0)])
        self._norms = np.einsum("ij,ij->i", centred, centred)
        self._largest_norm = float(self._norms.max())
        self._norms[len(X) :] = np.inf
        self._minus_twice = -2 * centred

    def search(self, queries: NDArray[np.float32], best: NDArray[np.int64]) -> None:
        size = min(max(_SCORE_CELLS // len(self._norms), 32), len(queries))
        scores = np.empty((size, len(self._norms)), np.float32)
        # The product's and the direct distance's errors are below this share of the squared norms.
        share = 4 * (queries.shape[1] + 8) * float(np.finfo(np.float32).eps)
        for start in range(0, len(queries), size):
            part = queries[start : start + size]
            centred = part - self._centre
            np.matmul(centred, self._minus_twice.T, out=scores[: len(part)])
            errors = share * (np.einsum("ij,ij->i", centred, centred) + self._largest_norm)
            lowest = np.full((len(part), k := best.shape[1]), np.inf)
            if k > LONGEST_SORTED:  # A partition is quicker than a long heap.
                lowest = np.partition(scores[: len(part)] + self._norms, k - 1)[:, :k].astype(float)
            _rank(scores, self._norms, errors, part, self._X, best[start:], lowest)

    @staticmethod
    def cost(n_rows: int, n_columns: int, k: int) -> float:
        # Rows come in no useful order, so many enter the list and leave it again.
        listing = k * (1.2 * n_columns + _OFFER_NANOSECONDS * math.log(max(n_rows / k, 1)))
        return n_rows * (_ROW_NANOSECONDS + _COLUMN_NANOSECONDS * n_columns) + listing


@kernel
def _rank(
    scores: NDArray[np.float32],
    norms: NDArray[np.float32],
    errors: NDArray[np.float32],
    queries: NDArray[np.float32],
    X: NDArray[np.float32],
    best: NDArray[np.int64],
    all_lowest: NDArray[np.float64],
) -> None:
    """Shortlist rows by their approximate distances, and rank the shortlist by exact distances.

    The first pass finds the k-th smallest approximate distance. The second measures every row whose
    approximate distance exceeds that by no more than twice the error.

    Parameters
    ----------
    scores : ndarray of shape (n_queries or more, n_padded_rows)
        Minus twice the product of each query with each training row.
    norms : ndarray of shape (n_padded_rows,)
        The rows' squared norms, with infinity for padding.
    errors : ndarray of shape (n_queries,)
        The largest possible error of an approximate distance.
    queries : ndarray of shape (n_queries, n_features)
    X : ndarray of shape (n_rows, n_features)
    best : ndarray of shape (n_queries or more, k)
        Receives candidates, as `offer` keeps them.
    all_lowest : ndarray of shape (n_queries, k)
        The smallest approximate distances, the k-th last. If infinite, the first pass runs.
    """
    width, k = X.shape[1], best.shape[1]
    for query in range(len(queries)):
        products, found = pointer(scores, query * len(norms)), pointer(best, query * k)
        for place in range(k):
            found[place] = NOBODY
        lowest = all_lowest[query]
        for exactly in range(int(lowest[k - 1] < np.inf), 2):
            slack = 2 * errors[query] * exactly
            for first in range(0, len(norms), LANES):
                rough = load(products, first, LANES) + load(norms, first, LANES)
                near = to_bits(rough <= lowest[k - 1] + slack)
                while near:
                    row = first + lowest_bit(near)
                    near &= near - np.uint64(1)
                    if not exactly:
                        offer(lowest, k, products[row] + norms[row])
                    elif row < len(X):
                        point, other = pointer(queries, query * width), pointer(X, row * width)
                        offer(found, k, candidate(_distance(point, other, width), row))


@inlined
def _distance(query: Pointer[np.float32], row: Pointer[np.float32], width: int) -> np.int32:
    """Return the squared distance as int32 bits, summed column by column as in `boxes`."""
    total = np.float32(0)
    for column in range(width):
        gap = row[column] - query[column]
        total += gap * gap
    return np.float32(total).view(np.int32)
