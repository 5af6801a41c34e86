"""The inner loop of the walk: moving many (row, tree) pairs down their trees without a branch.

A pair sits in a *slot*. ``at[slot]`` is its node, and ``row[slot]`` is where its keys begin. A node
is two words: the threshold's key, then a link. The link's lower half is the column to read, and its
upper half the distance to the left child. A leaf links to itself, and no key exceeds its threshold.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from earlyvote.compiled.jit import helper
from earlyvote.compiled.simd import I32, I64, Emitter, convert, emit, gather, load, pointer, store

FIRST_LEAF_KEY = 0xFF800000
"""Above the key of every finite value. A leaf's threshold is this plus its row of values."""
SPARE_SLOTS = 32
"""The room that the slots' arrays need past their last entry."""

_SCALAR_LANES = 12  # Enough to hide the loads' latency, and few enough to stay in registers.
_VECTOR_LANES = 32
_LATER_STEPS = 5


@helper
def descend(nodes: Any, keys: Any, slots: Any, n_slots: int, steps: int, gathers: bool) -> None:
    """Bring every slot to its leaf: ``steps`` levels at first, then the deeper ones in rounds."""
    at, row, moving = pointer(slots[0], 0), pointer(slots[1], 0), pointer(slots[2], 0)
    for slot in range(n_slots):
        moving[slot] = slot
    while n_slots > 0:
        for spare in range(SPARE_SLOTS):  # Fill the last group with copies, which are not kept.
            moving[n_slots + spare] = moving[n_slots - 1]
        if gathers:
            for first in range(0, n_slots, _VECTOR_LANES):
                _step_vector(nodes, keys, at, row, pointer(moving, first), steps, slots[3])
        else:
            for first in range(0, n_slots, _SCALAR_LANES):
                _step_scalars(nodes, keys, at, row, pointer(moving, first), steps)
        kept, words = 0, pointer(nodes, 0)
        for index in range(n_slots):
            moving[kept] = slot = moving[index]
            kept += words[2 * np.int64(at[slot])] < FIRST_LEAF_KEY
        n_slots, steps = kept, _LATER_STEPS


@helper
def _step_vector(
    nodes: Any, keys: Any, at: Any, row: Any, group: Any, steps: int, landed: Any
) -> None:
    slots, links, half = load(group, 0, _VECTOR_LANES), pointer(nodes, 1), 4 * nodes.itemsize
    node, first_key = gather(at, slots), gather(row, slots)
    for _ in range(steps):
        link, threshold = gather(links, node + node), gather(nodes, node + node)
        key = gather(keys, first_key + convert(link & ((1 << half) - 1), np.uint32))
        right = key > convert(threshold, np.uint32)
        node = node + convert(link >> half, np.uint32) + convert(right & (link > 0), np.uint32)
    store(landed, 0, node)
    for lane in range(_VECTOR_LANES):
        at[group[lane]] = landed[lane]


@intrinsic
def _step_scalars(_: Any, nodes: Any, keys: Any, at: Any, row: Any, group: Any, steps: Any) -> Any:
    half = nodes.dtype.bitwidth // 2

    def body(e: Emitter) -> None:
        b = e.builder

        def read(memory: Any, index: Any) -> Any:
            return b.zext(b.load(b.gep(memory, [index])), I64)

        slots = [read(e.base(4), I64(lane)) for lane in range(_SCALAR_LANES)]
        lanes = [cgutils.alloca_once_value(b, read(e.base(2), slot)) for slot in slots]
        rows = [e.address(1, read(e.base(3), slot)) for slot in slots]
        with cgutils.for_range(b, e.scalar(5)):
            for lane, row_keys in zip(lanes, rows, strict=True):
                node = b.load(lane)
                words = e.address(0, b.add(node, node))
                link = read(words, I64(1))
                key = read(row_keys, b.and_(link, I64(2**half - 1)))
                # An add with carry. LLVM would turn a select here into a branch.
                right = b.zext(b.icmp_unsigned("<", read(words, I64(0)), key), I64)
                b.store(b.add(b.add(node, b.lshr(link, I64(half))), right), lane)
        for lane, slot in zip(lanes, slots, strict=True):
            b.store(b.trunc(b.load(lane), I32), e.address(2, slot))

    return types.void(nodes, keys, at, row, group, steps), emit(body)
