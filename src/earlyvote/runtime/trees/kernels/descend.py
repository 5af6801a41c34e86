"""The inner loop of the walks, which moves many (row, tree) pairs down without branching.

Each pair occupies a *slot*. A node is two words: the key of its threshold, then a *link*. The
link's lower half is the column to read, and its upper half is the distance to the left child. So a
step is one comparison and one addition. A leaf links to itself, and no key exceeds its threshold.

Sixteen slots move together in scalar code, so that their loads overlap. SIMD gather instructions
are slower.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic
from numpy.typing import NDArray

from earlyvote.support.jit.decorators import helper
from earlyvote.support.jit.simd import I32, I64, Definition, Emitter, Memory, emit, pointer
from earlyvote.support.jit.types import Pointer

FIRST_LEAF_KEY = 0xFF800000
"""Greater than every finite value's key. A leaf's threshold is this plus its value row."""
FIRST_WIDE_LEAF_KEY = 0xFFF00000 << 32 | FIRST_LEAF_KEY
"""The same for 64-bit keys. It is also greater than the key of infinity."""
SPARE_SLOTS = 16
"""The number of spare entries that ``moving`` needs at its end."""

_LANES = SPARE_SLOTS  # Some of them spill from the registers, but cache misses cost more.
_LATER_LEVELS = 4
# The positions of `_step`'s arguments, by which an `Emitter` refers to them.
_NODES, _KEYS, _AT, _FIRST_KEYS, _MOVING, _FIRST, _KEPT, _N_LEVELS = range(8)


@helper
def descend(
    nodes: NDArray[np.unsignedinteger],
    keys: NDArray[np.unsignedinteger],
    at: Pointer[np.uint32],
    first_keys: Pointer[np.uint32],
    moving: Pointer[np.uint32],
    n_slots: int,
    n_levels: int,
) -> None:
    """Replace each slot's node in ``at`` (n_slots,) with the value row of the leaf that it reaches.

    ``first_keys`` (n_slots,) says where each slot's row begins in ``keys``. ``moving`` (n_slots +
    SPARE_SLOTS,) is working memory. All slots first go down ``n_levels``. Those that have not
    reached a leaf then continue, a few levels per round.
    """
    n_moving = n_slots
    for slot in range(n_slots):
        moving[slot] = slot
    while n_moving > 0:
        for spare in range(_LANES):  # Pad the last group. Moving a slot twice is harmless.
            moving[n_moving + spare] = moving[n_moving - 1]
        kept = 0
        for first in range(0, n_moving, _LANES):
            kept = _step(nodes, keys, at, first_keys, moving, first, kept, n_levels)
        while kept > 1 and moving[kept - 1] == moving[kept - 2]:
            kept -= 1
        n_moving, n_levels = kept, _LATER_LEVELS
    for slot in range(n_slots):
        at[slot] = np.uint32(pointer(nodes, 0)[2 * np.int64(at[slot])]) - FIRST_LEAF_KEY


@intrinsic
def _step(
    _: Context,
    nodes: Memory,
    keys: Memory,
    at: Memory,
    first_keys: Memory,
    moving: Memory,
    first: types.Integer,
    kept: types.Integer,
    n_levels: types.Integer,
) -> Definition:
    """Move the slots ``moving[first : first + _LANES]`` down by ``n_levels``.

    Append the slots that have not reached a leaf to ``moving[:kept]``, and return its new length.
    """
    half = nodes.dtype.bitwidth // 2
    first_leaf = FIRST_LEAF_KEY if keys.dtype.bitwidth == 32 else FIRST_WIDE_LEAF_KEY

    def body(e: Emitter) -> ir.Value:
        b, group, n_kept = e.builder, e.address(_MOVING, e.scalar(_FIRST)), e.scalar(_KEPT)

        def read(memory: ir.Value, index: ir.Value) -> ir.Value:
            return b.zext(b.load(b.gep(memory, [index])), I64)

        slots = [read(group, I64(lane)) for lane in range(_LANES)]
        lanes = [cgutils.alloca_once_value(b, read(e.base(_AT), slot)) for slot in slots]
        rows = [e.address(_KEYS, read(e.base(_FIRST_KEYS), slot)) for slot in slots]
        with cgutils.for_range(b, e.scalar(_N_LEVELS)):
            for lane, row_keys in zip(lanes, rows, strict=True):
                node = b.load(lane)
                words = e.address(_NODES, b.add(node, node))
                link = read(words, I64(1))
                key = read(row_keys, b.and_(link, I64(2**half - 1)))
                # Add the comparison's result, as LLVM would turn a select into a branch.
                right = b.zext(b.icmp_unsigned("<", read(words, I64(0)), key), I64)
                b.store(b.add(b.add(node, b.lshr(link, I64(half))), right), lane)
        for lane, slot in zip(lanes, slots, strict=True):
            node = b.load(lane)
            b.store(b.trunc(node, I32), e.address(_AT, slot))
            b.store(b.trunc(slot, I32), e.address(_MOVING, n_kept))
            threshold = read(e.base(_NODES), b.add(node, node))
            is_split = b.icmp_unsigned("<", threshold, I64(first_leaf))
            n_kept = b.add(n_kept, b.zext(is_split, I64))
        return n_kept

    return types.int64(nodes, keys, at, first_keys, moving, first, kept, n_levels), emit(body)
