"""Testing a tile's whole votes at a check, for the bit-parallel and sorted-bits kernels.

``counters`` (n_bits, n_tallies, WORDS) holds the tallies as bit planes, lowest bit first. The best
two are found in that form, for 512 rows at once, so only they have to be turned into numbers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.program import WORDS
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import (
    convert,
    from_bits,
    full,
    load,
    lowest_bit,
    pointer,
    select,
    store,
    to_bits,
)
from earlyvote.support.jit.types import Lanes, Pointer

_MOST_BITS = 16
_LEADER, _TOP, _SECOND = range(3)
BEST_WORDS, N_NUMBERS = 3 * _MOST_BITS * WORDS, 3 * 64
"""The sizes of the working arrays ``best`` and ``numbers``."""


class WholeVoteRule(NamedTuple):
    order: NDArray[np.int32]
    checks: NDArray[np.int32]
    needed: NDArray[np.int32]
    """(n_checks, n_members // 2 + 1) The leader's votes needed to exit, by the runner-up's."""
    are_cuts: bool
    """If true, ``needed`` is (n_checks, 2) instead: lower and upper cuts on the second score."""


class Counts(NamedTuple):
    """The shape of ``counters``. A tally after the scores counts impure leaves."""

    n_bits: int
    n_tallies: int
    n_scores: int


@helper
def bit_length(number: int) -> int:
    """`int.bit_length` for a positive number."""
    n_bits = 1
    while number >> n_bits:
        n_bits += 1
    return n_bits


@helper
def find_best_two(counters: Pointer[np.uint64], counts: Counts, best: Pointer[np.uint64]) -> None:
    """Fill ``best`` (16, 3, WORDS) with the planes of the leader, its votes and the runner-up's."""
    (n_bits, n_tallies, n_scores), nobody = counts, full(WORDS, 0, np.uint64)
    n_leader_bits = bit_length(n_scores - 1)
    for plane in range(3 * max(n_bits, n_leader_bits)):
        store(best, plane * WORDS, nobody)
    for tally in range(n_scores):
        beats_top = beats_second = nobody
        for bit in range(n_bits):  # The highest bit that differs decides.
            own, held = load(counters, (bit * n_tallies + tally) * WORDS, WORDS), _planes(best, bit)
            beats_top = _where(own ^ load(held, _TOP * WORDS, WORDS), own, beats_top)
            beats_second = _where(own ^ load(held, _SECOND * WORDS, WORDS), own, beats_second)
        for bit in range(n_bits):
            own, held = load(counters, (bit * n_tallies + tally) * WORDS, WORDS), _planes(best, bit)
            top, second = load(held, _TOP * WORDS, WORDS), load(held, _SECOND * WORDS, WORDS)
            store(held, _SECOND * WORDS, _where(beats_top, top, _where(beats_second, own, second)))
            store(held, _TOP * WORDS, _where(beats_top, own, top))
        for bit in range(n_leader_bits):
            held = pointer(_planes(best, bit), _LEADER * WORDS)
            store(held, 0, _where(beats_top, nobody - (tally >> bit & 1), load(held, 0, WORDS)))


@inlined
def _planes(best: Pointer[np.uint64], bit: int) -> Pointer[np.uint64]:
    planes: Pointer[np.uint64] = pointer(best, 3 * bit * WORDS)
    return planes


@inlined
def _where(rows: Lanes, chosen: Lanes, otherwise: Lanes) -> Lanes:
    return otherwise ^ (otherwise ^ chosen) & rows


@helper
def settle_word(
    counters: Pointer[np.uint64],
    counts: Counts,
    best: Pointer[np.uint64],
    rule: WholeVoteRule,
    check: int,
    rows: Pointer[np.int32],
    n_rows: int,
    numbers: Pointer[np.int16],
    out: Outcome,
) -> np.uint64:
    """Test up to 64 ``rows`` (n_rows,), record those that exit, and return a mask of the others.

    ``counters`` and ``best`` point at these rows' word. A row that has reached an impure leaf
    neither exits nor continues, and is left to the walk.
    """
    n_bits, n_tallies, n_scores = counts
    needed = pointer(rule.needed, check * rule.needed.shape[1])
    if rule.are_cuts:
        votes = _decode(counters, 1, n_tallies, n_bits)
        leaders = convert(votes > needed[1], np.int16)
        stops = np.uint64(to_bits((votes > needed[1]) | (votes < needed[0])))
    else:
        leaders, stops = _decode(best, _LEADER, 3, bit_length(n_scores - 1)), np.uint64(0)
        store(numbers, 64, _decode(best, _TOP, 3, n_bits))
        store(numbers, 128, _decode(best, _SECOND, 3, n_bits))
        for lane in range(n_rows - 1, -1, -1):
            stops = stops + stops + np.uint64(numbers[64 + lane] >= needed[numbers[128 + lane]])
    present = ~np.uint64(0) >> np.uint64(64 - n_rows)
    for bit in range(n_bits if n_tallies > n_scores else 0):
        present &= ~counters[(bit * n_tallies + n_scores) * WORDS]

    verdicts, n_members, asked = (
        pointer(out.verdicts, 0),
        pointer(out.n_members, 0),
        rule.checks[check],
    )
    store(numbers, 0, leaders)
    waiting = stops & present
    while waiting:
        lane, waiting = lowest_bit(waiting), waiting & waiting - np.uint64(1)
        verdicts[rows[lane]], n_members[rows[lane]] = numbers[lane], asked
    for tally in range(n_scores if len(out.scores) else 0):
        store(numbers, 0, _decode(counters, tally, n_tallies, n_bits))
        scores, waiting = pointer(out.scores, tally), stops & present
        while waiting:
            lane, waiting = lowest_bit(waiting), waiting & waiting - np.uint64(1)
            scores[np.int64(rows[lane]) * n_scores] = numbers[lane]
    return present & ~stops


@inlined
def _decode(planes: Pointer[np.uint64], index: int, stride: int, n_bits: int) -> Lanes:
    """Return 64 rows' numbers, from the first word of ``planes[:, index]`` (n_bits, stride)."""
    number: Lanes = full(64, 0, np.int16)
    for bit in range(n_bits - 1, -1, -1):
        digit = from_bits(planes[(bit * stride + index) * WORDS])
        number = number + number + select(digit, full(64, 1, np.int16), 0)
    return number
