"""The list of the nearest rows found so far, which all the searches use.

A *candidate* is one integer, with the bits of its distance in the upper half and its row number in
the lower half. Distances are never negative, so candidates sort by distance, and the earlier row
wins a tie.
"""

import numpy as np
from numpy.typing import NDArray

from earlyvote.support.jit.decorators import inlined
from earlyvote.support.jit.types import Pointer

LANES = 32
LONGEST_SORTED = 24
"""A longer list is kept as a heap, since an insertion would move too many entries."""
NOBODY = 0x7F800000_7FFFFFFF
"""The candidate for an empty place in the list. It sorts after every real row."""


@inlined
def candidate(distance_bits: int | np.int32, row: int) -> int:
    """Pack a float32 distance's bits and a row's position into one sortable integer."""
    return int(np.int64(distance_bits) << 32 | np.int64(row))


@inlined
def offer(best: Pointer[np.int64] | NDArray[np.float64], k: int, new: float) -> None:
    """Put a candidate in ``best[:k]`` if it beats the worst, which is always the last.

    Up to `LONGEST_SORTED` entries are sorted. More are a binary heap, stored backwards.
    """
    place = k - 1
    if not new < best[place]:
        return
    if k <= LONGEST_SORTED:
        while place > 0 and best[place - 1] > new:
            best[place] = best[place - 1]
            place -= 1
    else:
        while 2 * place >= k:
            child = 2 * place - k
            child -= int(best[max(child - 1, 0)] > best[child])
            if best[child] <= new:
                break
            best[place], place = best[child], child
    best[place] = new
