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
from earlyvote.compiled.simd import I32, I64, Emitter, emit, pointer

FIRST_LEAF_KEY = 0xFF800000
"""Above the key of every finite value. A leaf's threshold is this plus its row of values."""
SPARE_SLOTS = 8
"""The room that ``moving`` needs past its last entry."""

_LANES = 8  # Enough to hide the loads' latency, and few enough to stay in registers.
_LATER_STEPS = 4


@helper
def descend(
    nodes: Any, keys: Any, at: Any, row: Any, moving: Any, n_slots: int, steps: int
) -> None:
    """Turn each slot's node into its leaf's row of values.

    All go down ``steps`` levels at first, and the deeper ones go on in rounds.
    """
    n_moving = n_slots
    for slot in range(n_slots):
        moving[slot] = slot
    while n_moving > 0:
        for spare in range(_LANES):  # Fill the last group. A slot may safely move twice.
            moving[n_moving + spare] = moving[n_moving - 1]
        kept = 0
        for first in range(0, n_moving, _LANES):
            kept = _step(nodes, keys, at, row, moving, first, kept, steps)
        while kept > 1 and moving[kept - 1] == moving[kept - 2]:
            kept -= 1
        n_moving, steps = kept, _LATER_STEPS
    for slot in range(n_slots):
        at[slot] = pointer(nodes, 0)[2 * np.int64(at[slot])] - FIRST_LEAF_KEY


@intrinsic
def _step(
    _: Any, nodes: Any, keys: Any, at: Any, row: Any, moving: Any, first: Any, kept: Any, steps: Any
) -> Any:
    """Move one group of slots, and list those still short of a leaf from ``moving[kept]`` on."""
    half = nodes.dtype.bitwidth // 2

    def body(e: Emitter) -> Any:
        b, group, n_kept = e.builder, e.address(4, e.scalar(5)), e.scalar(6)

        def read(memory: Any, index: Any) -> Any:
            return b.zext(b.load(b.gep(memory, [index])), I64)

        slots = [read(group, I64(lane)) for lane in range(_LANES)]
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
