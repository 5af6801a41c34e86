"""An index of training rows, which chooses the fastest of the three exact searches."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.neighbours.bits import BitSearch
from earlyvote.runtime.neighbours.boxes import BoxSearch
from earlyvote.runtime.neighbours.products import ProductSearch
from earlyvote.runtime.neighbours.shortlist import LONGEST_SORTED

LARGEST_VALUE = 1e9
"""Searches assume that no value is much larger than this, so that squared distances are finite."""

_QUERY_NANOSECONDS = 500.0  # The cost of maintaining a query's list of nearest rows.
_SAMPLE = 64


class _FloatSearch(NamedTuple):
    method: BoxSearch | ProductSearch
    cost: float
    """Estimated nanoseconds per query."""


class NeighbourIndex:
    """Search by Euclidean distance. A nominal column (coded from 0) adds 1 for a mismatch."""

    def __init__(self, X: NDArray[np.float32], nominal: NDArray[np.bool_], k: int) -> None:
        if not (1 <= k <= len(X) < 2**31 - 1 and nominal.shape == X.shape[1:] and X.size):
            raise ValueError("The neighbours are damaged: their arrays do not fit together.")
        self.X, self.nominal, self.k = np.array(X, np.float32, order="C"), nominal, k
        self._caps = np.where(nominal, 1, np.inf).astype(np.float32)
        self._bits = BitSearch.if_possible(self.X, self._caps)

    def __reduce__(self) -> tuple[Any, ...]:
        return NeighbourIndex, (self.X, self.nominal, self.k)  # Layouts may change in a release.

    @cached_property
    def _floats(self) -> _FloatSearch:
        boxes = BoxSearch(self.X, self._caps)
        sample = self.X[:: -(-len(self.X) // _SAMPLE)].copy()
        by_boxes = boxes.cost(sample, min(self.k + 1, len(self.X)))
        by_products = ProductSearch.cost(len(self.X), self.X.shape[1], self.k)
        if by_boxes <= by_products or self.nominal.any():
            return _FloatSearch(boxes, by_boxes)
        return _FloatSearch(ProductSearch(self.X), by_products)

    @cached_property
    def _uses_bits(self) -> bool:
        # With few columns, or very many rows, boxes may still be faster.
        bits = self._bits
        return bits is not None and (self.X.shape[1] > 100 or bits.cost() < self._floats.cost)

    @property
    def cost(self) -> float:
        """Estimated nanoseconds per query."""
        bits = self._bits if self._uses_bits else None
        return _QUERY_NANOSECONDS + (bits.cost() if bits else self._floats.cost)

    def nearest(self, queries: NDArray[np.float32], k: int | None = None) -> NDArray[np.int64]:
        """Return the row numbers (n_queries, k) of each query's nearest rows, the nearest first."""
        k = min(k or self.k, len(self.X))
        if queries.shape[1:] != self.X.shape[1:]:
            raise ValueError("The neighbours are damaged: they have other columns than the rows.")
        queries, best = (
            np.require(queries, np.float32, ["C", "W"]),
            np.empty((len(queries), k), np.int64),
        )
        if self._bits and self._uses_bits:
            packed, fits = self._bits.pack(queries)
            self._bits.search(packed, best)
            if not fits.all():
                rest = best[~fits]
                self._floats.method.search(queries[~fits], rest)
                best[~fits] = rest
        elif len(queries):
            self._floats.method.search(queries, best)
        if k > LONGEST_SORTED:
            best.sort(axis=1)
        best &= 0xFFFFFFFF
        return best

    def nearest_others(self, rows: NDArray[np.intp]) -> NDArray[np.int64]:
        """Return the neighbours of some training rows, leaving each row out of its own list."""
        found = self.nearest(self.X[rows], self.k + 1)
        others = found != rows[:, None]
        # If earlier duplicates kept a row off its own list, drop the last neighbour instead.
        others[others.all(axis=1), -1] = False
        return np.reshape(found[others], (len(rows), -1))
