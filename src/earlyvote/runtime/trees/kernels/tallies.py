"""Vote tallies stored as SIMD vectors, for the key walk and the treetop kernel."""

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.pairwise import NEVER
from earlyvote.model.rules.stop_rule import SCORED, Refinement, RuleArrays, StopRule, verdict
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.support.jit.decorators import inlined
from earlyvote.support.jit.scratch import aligned_zeros
from earlyvote.support.jit.simd import (
    convert,
    full,
    greatest_lane,
    load,
    load_like,
    maximum,
    minimum,
    pointer,
    select,
    store,
)
from earlyvote.support.jit.types import Lanes, Pointer

_UNIT = 2.0**-12  # The share of a vote that a rounded leaf counts in. See `rounded_leaves`.
_NEGATED_PLACES = -np.arange(8.0)  # Negated, so that a maximum picks the first tied class.


def tally_width(n_scores: int) -> int:
    """Return a tally's length. With several scores, it is padded with zeros to whole vectors."""
    if n_scores == 1:
        return 1
    return 4 if n_scores <= 4 else 8 if n_scores <= 8 else n_scores + -n_scores % 16


def padded_values(trees: TreeEnsemble) -> NDArray[np.float64]:
    """Return the leaf values, padded, flat and aligned. Whole votes get an empty array."""
    width = tally_width(trees.n_scores)
    values = aligned_zeros((0 if trees.whole_votes else len(trees.values), width), np.float64)
    values[:, : trees.n_scores] = trees.values[: len(values)]
    return values.ravel()


def rounded_votes(trees: TreeEnsemble) -> NDArray[np.uint16]:
    """`padded_values` in whole units. Only votes among many classes are wide enough to gain."""
    width = tally_width(trees.n_scores)
    gains = trees.are_votes and not trees.whole_votes and width >= 16
    units = aligned_zeros((len(trees.values) if gains else 0, width), np.uint16)
    units[:, : trees.n_scores] = np.rint(trees.values[: len(units)] / _UNIT)
    return units.ravel()


def tests_only_leads(rule: StopRule, n_scores: int) -> bool:
    """Whether a verdict depends on the leader's margin alone, as `could_differ` assumes."""
    return rule.is_a_table(n_scores) and rule.cuts is None and bool((rule.enough == NEVER).all())


@inlined
def add_rounded_votes(
    leaves: Pointer[np.uint32],
    stride: int,
    end: int,
    units: NDArray[np.uint16],
    width: int,
    tally: Pointer[np.float64],
) -> None:
    """`add_votes` from `rounded_votes`, for up to 15 trees, whose sum then fits in 16 bits."""
    for lane in range(0, width, 16):
        total = _sum(full(16, 0, np.uint16), leaves, stride, end, pointer(units, lane), width)
        store(tally, lane, load(tally, lane, 16) + convert(total, np.float64) * _UNIT)


@inlined
def could_differ(pair: Pointer[np.float64], check: int, rule: RuleArrays) -> bool:
    """Whether the true votes could get another verdict than `judge` just gave the rounded ones."""
    # Each tree moves each of the two tallies by half a unit at most. The factor covers float64.
    lead, slack = pair[0] - pair[1], 1.001 * _UNIT * rule.checks[check]
    return bool(abs(lead - rule.margins[check]) <= slack or rule.margins[check] < lead <= slack)


@inlined
def start_tally(
    start: NDArray[np.float64], row: int, width: int, tally: Pointer[np.float64]
) -> None:
    """Initialise ``tally`` (width,) from ``start`` (n_rows, n_scores). An empty one means zeros."""
    tally[0] = 0.0
    for lane in range(0, width & -4, 4):
        store(tally, lane, full(4, 0, np.float64))
    for index in range(start.shape[1] if len(start) else 0):
        tally[index] = start[row, index]


@inlined
def add_votes(
    leaves: Pointer[np.uint32],
    stride: int,
    end: int,
    values: NDArray[np.float64],
    width: int,
    tally: Pointer[np.float64],
) -> None:
    """Add one row's votes to its ``tally`` (width,), in tree order.

    ``leaves[:end:stride]`` are the value rows that it reached. ``values`` is from `padded_values`.
    """
    if len(values) == 0:
        for slot in range(0, end, stride):
            tally[leaves[slot]] += 1.0
    elif width == 1:
        total = tally[0]
        for slot in range(0, end, stride):
            total += pointer(values, 0)[leaves[slot]]
        tally[0] = total
    elif width == 4:
        store(tally, 0, _sum(load(tally, 0, 4), leaves, stride, end, pointer(values, 0), 4))
    elif width == 8:
        store(tally, 0, _sum(load(tally, 0, 8), leaves, stride, end, pointer(values, 0), 8))
    else:
        for lane in range(0, width, 16):
            part = pointer(values, lane)
            store(tally, lane, _sum(load(tally, lane, 16), leaves, stride, end, part, width))


@inlined
def _sum(
    total: Lanes,
    leaves: Pointer[np.uint32],
    stride: int,
    end: int,
    values: Pointer[np.number],
    width: int,
) -> Lanes:
    """Return ``total`` plus the leaf values, for as many scores as ``total`` has lanes."""
    slot = 0
    while slot < end:
        total, slot = total + load_like(values, leaves[slot] * width, total), slot + stride
    return total


@inlined
def judge(
    tally: Pointer[np.float64],
    n_scores: int,
    check: int,
    rule: RuleArrays,
    refinement: Refinement | None,
    pair: Pointer[np.float64],
) -> int:
    """Return the `verdict` on a padded ``tally`` (width,). ``pair`` (2,) is working memory.

    Most rules need only the top two scores. With many classes, those are found by SIMD operations.
    """
    if (n_scores <= 8) | (refinement is not None) | (rule.max_voted < n_scores):
        return verdict(tally, n_scores, check, rule, refinement)
    if len(rule.margins) == 0:
        return SCORED
    tops, places = load(tally, 0, 8), load(_NEGATED_PLACES, 0, 8)
    seconds, leaders = tops * 0, places
    for lane in range(8, n_scores, 8):
        votes, places = load(tally, lane, 8), places - 8
        leaders = select(votes > tops, places, leaders)
        seconds, tops = maximum(seconds, minimum(votes, tops)), maximum(votes, tops)
    top = greatest_lane(tops)
    leader = greatest_lane(select(tops == top, leaders, -np.inf))
    pair[0], pair[1] = top, greatest_lane(select(leaders == leader, seconds, tops))
    found = verdict(pair, 2, check, rule, None)
    return found - int(leader) * (found == 0)
