"""Nearest neighbours of float64 rows: search in float32, then measure the shortlist in float64.

Each shortlist comes with a lower bound on the distance of the rows that it leaves out.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.neighbours.index import LARGEST_VALUE, NeighbourIndex
from earlyvote.support.jit.decorators import inlined, kernel
from earlyvote.support.jit.simd import pointer
from earlyvote.support.jit.types import Pointer

_ROUNDING = 2.0**-24  # The largest relative error of rounding to float32.
_UNDERFLOW = 2.0**-63  # The square of a smaller difference may underflow to zero.
_CENTRE_SAMPLE = 1024


class Shortlist(NamedTuple):
    rows: NDArray[np.int64]
    """(n_queries, length) Training rows, the nearest first."""
    squares: NDArray[np.float64]
    """(n_queries, length) Their squared distances."""
    floors: NDArray[np.float64]
    """(n_queries,) A lower bound on the squared distance of every row that is not listed."""


class MeasuredSearch:
    """A search among rows of any real dtype, offset and scale. Their squares must fit in float64.

    ``length`` is the usual length of a shortlist, which guides the choice of search.
    """

    def __init__(self, X: NDArray[Any], length: int) -> None:
        precision = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
        self._X = np.require(X, precision, ["C", "W"])
        sample = X[:: 1 + len(X) // _CENTRE_SAMPLE].astype(np.float64)
        # Centre on a value from each column, so that integers stay exact. Leave 0/1 columns alone.
        medians = np.sort(sample, axis=0)[len(sample) // 2]
        self._centre = np.where(((sample == 0) | (sample == 1)).all(axis=0), 0.0, medians)
        centred = self._X - self._centre
        exponent = math.frexp(max(centred.max(), -centred.min()))[1]
        # Scale by a power of two, which is exact. Leave room for queries far outside the rows.
        self._scale = 1.0 if -8 <= exponent <= 16 else math.ldexp(1.0, min(16 - exponent, 1000))
        centred *= self._scale
        self._index = NeighbourIndex(centred, np.zeros(X.shape[1], bool), min(length, len(X)))

    def shortlist(self, queries: NDArray[np.float64], length: int) -> Shortlist:
        """List up to ``length`` rows for each of the finite ``queries`` (n_queries, n_features)."""
        narrow, shifts = np.empty(queries.shape, np.float32), np.empty(len(queries))
        _narrow(queries, self._centre, self._scale, narrow, shifts)
        rows = self._index.nearest(narrow, length)
        found = Shortlist(rows, np.empty(rows.shape), np.empty(len(queries)))
        _measure(queries, self._X, shifts, found)
        return found


@kernel
def _narrow(
    queries: NDArray[np.float64],
    centre: NDArray[np.float64],
    scale: float,
    narrow: NDArray[np.float32],
    shifts: NDArray[np.float64],
) -> None:
    """Centre and scale queries as the training rows were, and round them to float32.

    Rounding moves a point by a fraction of its norm. A training row's norm is at most the query's
    norm plus the distance between them. So the error in a distance is at most a fraction of that
    distance, plus a *shift* that depends only on the query.

    Parameters
    ----------
    queries : ndarray of shape (n_queries, n_features)
    centre : ndarray of shape (n_features,)
    scale : float
    narrow : ndarray of shape (n_queries, n_features)
        Receives the rounded queries.
    shifts : ndarray of shape (n_queries,)
        Receives each query's shift, in the original units, or infinity if the query was clipped.
    """
    width = queries.shape[1]
    for query in range(len(queries)):
        square = 0.0
        for column in range(width):
            value = (queries[query, column] - centre[column]) * scale
            narrow[query, column] = min(max(value, -LARGEST_VALUE), LARGEST_VALUE)
            square += value * value
        shift = (3 * _ROUNDING * math.sqrt(square) + 2 * _UNDERFLOW * math.sqrt(width)) / scale
        shifts[query] = shift if square <= LARGEST_VALUE**2 else np.inf


@kernel
def _measure(
    queries: NDArray[np.float64], X: NDArray[Any], shifts: NDArray[np.float64], found: Shortlist
) -> None:
    """Measure the listed rows in float64, sort them, and bound the distance of all other rows.

    In float32, no unlisted row was nearer than any listed row. Each of those two distances is wrong
    by at most a fraction of itself plus the query's shift, which gives the bound.

    Parameters
    ----------
    queries : ndarray of shape (n_queries, n_features)
    X : ndarray of shape (n_rows, n_features)
    shifts : ndarray of shape (n_queries,)
    found : Shortlist
        Its ``rows`` are sorted in place, and its other arrays are filled.
    """
    rows, squares, floors = found
    width, length = X.shape[1], rows.shape[1]
    share = (width + 8) * _ROUNDING
    for query in range(len(queries)):
        for listed in range(length):
            row = rows[query, listed]
            square = _square(pointer(queries, query * width), pointer(X, row * width), width)
            place = listed
            while place > 0 and squares[query, place - 1] > square:
                rows[query, place] = rows[query, place - 1]
                squares[query, place] = squares[query, place - 1]
                place -= 1
            rows[query, place], squares[query, place] = row, square
        least = math.sqrt(squares[query, length - 1]) * (1 - 2 * share) - 2 * shifts[query]
        floors[query] = np.inf if length == len(X) else least * least if least > 0 else 0.0


@inlined
def _square(query: Pointer[np.float64], row: Pointer[np.floating], width: int) -> float:
    """Return the squared distance. Four sums run together, as one would wait for each addition."""
    a = b = c = d = 0.0
    for at in range(0, width & -4, 4):
        a, b = a + (query[at] - row[at]) ** 2, b + (query[at + 1] - row[at + 1]) ** 2
        c, d = c + (query[at + 2] - row[at + 2]) ** 2, d + (query[at + 3] - row[at + 3]) ** 2
    for at in range(width & -4, width):
        a += (query[at] - row[at]) ** 2
    return float(a + b + c + d)
