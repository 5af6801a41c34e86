"""Rows' tallies as vectors, for the kernels that find each row's leaves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import inlined
from earlyvote.compiled.simd import (
    greatest_lane,
    load,
    load_like,
    maximum,
    minimum,
    pointer,
    select,
    store,
)
from earlyvote.rules.stop_rule import SCORED, verdict
from earlyvote.trees.ensemble import TreeEnsemble

_NEGATED_PLACES = -np.arange(8.0)  # So that the first of equal classes is the greatest.


def tally_width(n_classes: int) -> int:
    """Tallies are padded with zeros to whole vectors."""
    return 4 if n_classes <= 4 else 8 if n_classes <= 8 else n_classes + -n_classes % 16


def padded_values(forest: TreeEnsemble) -> NDArray[np.float64]:
    """Give the rows of values, flat and aligned. Whole votes need none."""
    width = tally_width(forest.n_scores)
    size = 0 if forest.whole_votes else len(forest.values) * width
    memory = np.zeros(size + 8)
    values = memory[-memory.ctypes.data % 64 // 8 :][:size]
    values.reshape(-1, width)[:, : forest.n_scores] = forest.values[: size // width]
    return values


@inlined
def add_votes(leaves: Any, stride: int, end: int, values: Any, width: int, tally: Any) -> None:
    """Add one row's votes, tree after tree. Its leaves' rows of ``values`` lie ``stride`` apart."""
    if len(values) == 0:
        for slot in range(0, end, stride):
            tally[leaves[slot]] += 1.0
    elif width == 4:
        store(tally, 0, _sum(load(tally, 0, 4), leaves, stride, end, pointer(values, 0), 4))
    elif width == 8:
        store(tally, 0, _sum(load(tally, 0, 8), leaves, stride, end, pointer(values, 0), 8))
    else:
        for lane in range(0, width, 16):
            own = pointer(values, lane)
            store(tally, lane, _sum(load(tally, lane, 16), leaves, stride, end, own, width))


@inlined
def _sum(total: Any, leaves: Any, stride: int, end: int, values: Any, width: int) -> Any:
    slot = 0
    while slot < end:
        total, slot = total + load_like(values, leaves[slot] * width, total), slot + stride
    return total


@inlined
def judge(tally: Any, n_classes: int, check: int, boundary: Any, refinement: Any, pair: Any) -> int:
    """Give `verdict`. Of many classes, most rules need only the top two, which vectors find."""
    if (n_classes <= 8) | (refinement is not None) | (boundary.max_voted < n_classes):
        return verdict(tally, n_classes, check, boundary, refinement)
    if len(boundary.margins) == 0:
        return SCORED
    tops, places = load(tally, 0, 8), load(_NEGATED_PLACES, 0, 8)
    seconds, leaders = tops * 0, places
    for lane in range(8, n_classes, 8):
        own, places = load(tally, lane, 8), places - 8
        leaders = select(own > tops, places, leaders)
        seconds, tops = maximum(seconds, minimum(own, tops)), maximum(own, tops)
    top = greatest_lane(tops)
    leader = greatest_lane(select(tops == top, leaders, -np.inf))
    pair[0], pair[1] = top, greatest_lane(select(leaders == leader, seconds, tops))
    outcome = verdict(pair, 2, check, boundary, None)
    return outcome - int(leader) * (outcome == 0)
