"""Search by Hamming distance, for rows whose columns are all 0/1 or nominal.

Rows are packed into bits, and a query is compared with 64 rows at once by XOR and a population
count. The count is vectorised, as in Muła, Kurz and Lemire, "Faster Population Counts Using AVX2
Instructions" (2018). They count one long bit string. Here each lane holds a different row, so no
sum across lanes is needed.
"""

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.neighbours.shortlist import NOBODY, candidate, offer
from earlyvote.support.jit.decorators import kernel
from earlyvote.support.jit.scratch import scratch
from earlyvote.support.jit.simd import (
    convert,
    count_lane_bits,
    full,
    load,
    lowest_bit,
    pointer,
    store,
    to_bits,
)

_LANES = 64
_MAX_BITS = 2**15 - 2
_BYTES_PER_SUM = 31  # This many counts of up to 8 still fit in a byte.
_QUERY_GROUP = 16
_TILE_NANOSECONDS, _BYTE_NANOSECONDS = 4.0, 1.7  # Per tile of 64 rows, and per byte of a row.


class BitSearch:
    """The training rows, packed into bits.

    If all columns are 0/1, each takes one bit. Otherwise every column is one-hot encoded, and a
    mismatch counts 2.
    """

    def __init__(self, X: NDArray[np.float32], sizes: NDArray[np.intp]) -> None:
        self._n_rows, self._one_hot = len(X), bool(sizes.max() > 2)
        self._columns = np.repeat(np.arange(len(sizes)), sizes)
        self._values = np.concatenate([np.arange(size, dtype=np.float32) for size in sizes])
        packed = np.pad(self.pack(X)[0], [(0, -len(X) % _LANES), (0, 0)])
        self._tiles = np.ascontiguousarray(
            packed.reshape(-1, _LANES, packed.shape[1]).swapaxes(1, 2)
        )

    @classmethod
    def if_possible(cls, X: NDArray[np.float32], caps: NDArray[np.float32]) -> "BitSearch | None":
        numeric = X[:, np.isinf(caps)]
        if not ((numeric == 0) | (numeric == 1)).all():
            return None
        sizes = np.maximum(X.max(axis=0).astype(np.intp) + 1, 2)
        return cls(X, sizes) if sizes.sum() <= min(_MAX_BITS, 32 * len(sizes)) else None

    def pack(self, X: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """Return the rows as bits, and a mask of the rows whose values could all be encoded."""
        if self._one_hot:
            bits = X.take(self._columns, axis=1) == self._values
            return np.packbits(bits, axis=1), np.count_nonzero(bits, axis=1) == X.shape[1]
        bits = X == 1
        return np.packbits(bits, axis=1), (bits | (X == 0)).all(axis=1)

    def search(self, packed: NDArray[np.uint8], best: NDArray[np.int64]) -> None:
        _search(packed, self._tiles, self._n_rows, best, scratch((_LANES, np.int16))[0])

    def cost(self) -> float:
        n_tiles, n_bytes, _ = self._tiles.shape
        return float(n_tiles * (_TILE_NANOSECONDS + _BYTE_NANOSECONDS * n_bytes))


@kernel
def _search(
    queries: NDArray[np.uint8],
    tiles: NDArray[np.uint8],
    n_rows: int,
    best: NDArray[np.int64],
    spilled: NDArray[np.int16],
) -> None:
    """Fill ``best`` with each query's nearest rows, by the number of bits that differ.

    Parameters
    ----------
    queries : ndarray of shape (n_queries, n_bytes)
    tiles : ndarray of shape (n_tiles, n_bytes, 64)
        The training rows, one per lane.
    n_rows : int
        The number of training rows. Later lanes are padding.
    best : ndarray of shape (n_queries, k)
        Receives candidates, as `offer` keeps them.
    spilled : ndarray of shape (64,)
        Working memory, to read a vector's lanes one at a time.
    """
    n_bytes, k = queries.shape[1], best.shape[1]
    for place in range(best.size):
        pointer(best, 0)[place] = NOBODY
    for group in range(0, len(queries), _QUERY_GROUP):
        for first in range(0, n_rows, _LANES):
            tile = pointer(tiles, first * n_bytes)
            present = ~np.uint64(0) >> np.uint64(max(first + _LANES - n_rows, 0))
            for query in range(group, min(group + _QUERY_GROUP, len(queries))):
                q, found = pointer(queries, query * n_bytes), pointer(best, query * k)
                total = full(_LANES, 0, np.int16)
                for start in range(0, n_bytes, _BYTES_PER_SUM):
                    counts = full(_LANES, 0, np.uint8)
                    for byte in range(start, min(start + _BYTES_PER_SUM, n_bytes)):
                        counts = counts + count_lane_bits(
                            load(tile, byte * _LANES, _LANES) ^ q[byte]
                        )
                    total = total + convert(counts, np.int16)
                # Rows are visited in order, so a row that only ties the k-th best loses.
                near = to_bits(total < min(found[k - 1] >> 32, _MAX_BITS + 1)) & present
                if near:
                    store(spilled, 0, total)
                while near:
                    lane = lowest_bit(near)
                    near &= near - np.uint64(1)
                    offer(found, k, candidate(spilled[lane], first + lane))
