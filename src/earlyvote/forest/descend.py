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

from earlyvote.compiled.jit import helper, inlined
from earlyvote.compiled.simd import (
    I32,
    I64,
    Emitter,
    convert,
    emit,
    gather,
    load,
    pointer,
    store,
    to_bits,
)

FIRST_LEAF_KEY = 0xFF800000
"""Above the key of every finite value. A leaf's threshold is this plus its row of values."""
SPARE_SLOTS = 64
"""The room that the slots' arrays need past their last entry."""

_SCALAR_LANES = 8  # Enough to hide the loads' latency, and few enough to stay in registers.
_VECTOR_LANES = 32
_LATER_STEPS = 5


@helper
def descend(nodes: Any, keys: Any, slots: Any, n_slots: int, steps: int, gathers: bool) -> None:
    """Bring every slot to its leaf: ``steps`` levels at first, then the deeper ones in rounds."""
    at, row, moving = pointer(slots[0], 0), pointer(slots[1], 0), pointer(slots[2], 0)
    for slot in range(n_slots):
        moving[slot] = slot
    while n_slots > 0:
        for spare in range(_VECTOR_LANES):  # Fill the last group. A slot may safely move twice.
            moving[n_slots + spare] = moving[n_slots - 1]
        kept = 0
        if gathers:
            for first in range(0, n_slots, _VECTOR_LANES):
                kept = _step_vector(nodes, keys, at, row, moving, first, kept, steps, slots[3])
        else:
            for first in range(0, n_slots, _SCALAR_LANES):
                kept = _step_scalars(nodes, keys, at, row, moving, first, kept, steps)
        while kept > 1 and moving[kept - 1] == moving[kept - 2]:
            kept -= 1
        n_slots, steps = kept, _LATER_STEPS


@inlined
def _step_vector(
    nodes: Any,
    keys: Any,
    at: Any,
    row: Any,
    moving: Any,
    first: int,
    kept: int,
    steps: int,
    landed: Any,
) -> int:
    """Move one group of slots, and list those still short of a leaf from ``moving[kept]`` on."""
    slots, links, half = load(moving, first, _VECTOR_LANES), pointer(nodes, 1), 4 * nodes.itemsize
    node, first_key = gather(at, slots), gather(row, slots)
    link = gather(links, node + node)
    for _ in range(steps):
        key = gather(keys, first_key + convert(link & ((1 << half) - 1), np.uint32))
        right = (key > convert(gather(nodes, node + node), np.uint32)) & (link > 0)
        node = node + convert(link >> half, np.uint32) + convert(right, np.uint32)
        link = gather(links, node + node)
    store(landed, 0, node)
    unfinished: Any = np.int64(to_bits(link > 0))
    for lane in range(_VECTOR_LANES):
        moving[kept] = slot = moving[first + lane]
        at[slot] = landed[lane]
        kept += (unfinished >> lane) & 1
    return kept


@intrinsic
def _step_scalars(
    _: Any, nodes: Any, keys: Any, at: Any, row: Any, moving: Any, first: Any, kept: Any, steps: Any
) -> Any:
    """The same as `_step_vector`, with a register for each lane."""
    half = nodes.dtype.bitwidth // 2

    def body(e: Emitter) -> Any:
        b, group, n_kept = e.builder, e.address(4, e.scalar(5)), e.scalar(6)

        def read(memory: Any, index: Any) -> Any:
            return b.zext(b.load(b.gep(memory, [index])), I64)

        slots = [read(group, I64(lane)) for lane in range(_SCALAR_LANES)]
        lanes = [cgutils.alloca_once_value(b, read(e.base(2), slot)) for slot in slots]
        rows = [e.address(1, read(e.base(3), slot)) for slot in slots]
        with cgutils.for_range(b, e.scalar(7)):
            for lane, row_keys in zip(lanes, rows, strict=True):
                node = b.load(lane)
                words = e.address(0, b.add(node, node))
                link = read(words, I64(1))
                key = read(row_keys, b.and_(link, I64(2**half - 1)))
                # An add with carry. LLVM would turn a select here into a branch.
                right = b.zext(b.icmp_unsigned("<", read(words, I64(0)), key), I64)
                b.store(b.add(b.add(node, b.lshr(link, I64(half))), right), lane)
        for lane, slot in zip(lanes, slots, strict=True):
            node = b.load(lane)
            b.store(b.trunc(node, I32), e.address(2, slot))
            b.store(b.trunc(slot, I32), e.address(4, n_kept))
            is_split = b.icmp_unsigned("<", read(e.base(0), b.add(node, node)), I64(FIRST_LEAF_KEY))
            n_kept = b.add(n_kept, b.zext(is_split, I64))
        return n_kept

    return types.int64(nodes, keys, at, row, moving, first, kept, steps), emit(body)
