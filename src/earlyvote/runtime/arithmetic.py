"""The longer operations of a fused program. Each gives what NumPy gives, bit for bit."""

import numpy as np

from earlyvote.model.steps.operations import LARGEST_COUNT, LARGEST_WHOLE, Join
from earlyvote.support.jit.decorators import helper
from earlyvote.support.jit.simd import pointer
from earlyvote.support.jit.types import Pointer

_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _FLOOR_DIVIDE, _REMAINDER = range(Join.MINIMUM)
_MINIMUM, _MAXIMUM, _LESS, _LESS_EQUAL, _EQUAL, _WHERE = range(Join.MINIMUM, Join.COPY)
_DAYS_IN_400_YEARS, _MONTHS_IN_400_YEARS = 146_097, 4_800
_MARCH_2000 = 362
"""In months since the start of 1970. A year that starts in March ends with its leap day."""
_FIRST_OF_MARCH_2000 = 11_017


@helper
def join(
    op: int,
    x: Pointer[np.float64],
    y: Pointer[np.float64],
    z: Pointer[np.float64],
    out: Pointer[np.float64],
    step: int,
    n: int,
) -> None:
    """Apply a `Join` to ``n`` rows, whose values are ``step`` apart."""
    if op == _MULTIPLY and step == 1:  # A polynomial has little else, and this loop is vectorised.
        for row in range(n):
            out[row] = x[row] * y[row]
        return
    for row in range(n):
        at = row * step
        a, b = x[at], y[at]
        if op == _ADD:
            a += b
        elif op == _SUBTRACT:
            a -= b
        elif op == _MULTIPLY:
            a *= b
        elif op == _DIVIDE:
            a /= b
        elif op in (_FLOOR_DIVIDE, _REMAINDER):
            a = _divide_whole(a, b, op == _REMAINDER)
        elif op == _MINIMUM:
            a = a if a < b or a != a else b
        elif op == _MAXIMUM:
            a = a if a > b or a != a else b
        elif op == _LESS:
            a = np.float64(a < b)
        elif op == _LESS_EQUAL:
            a = np.float64(a <= b)
        elif op == _EQUAL:
            a = np.float64(a == b)
        elif op == _WHERE:
            a = b if a != 0 else z[at]
        out[at] = a


@helper
def _divide_whole(a: float, b: float, wants_remainder: bool) -> float:
    """Return ``a // b``, or ``a % b``, which has the sign of ``b``."""
    if 0 < a < LARGEST_WHOLE and 0 < b < LARGEST_WHOLE and a == int(a) and b == int(b):
        return float(int(a) % int(b) if wants_remainder else int(a) // int(b))  # fmod is slow.
    remainder = np.fmod(a, b)
    if b == 0:
        return float(remainder if wants_remainder else a / b)
    quotient = (a - remainder) / b
    if remainder == 0:
        remainder = np.copysign(0.0, b)
    elif (remainder < 0) != (b < 0):
        remainder, quotient = remainder + b, quotient - 1
    if wants_remainder:
        return float(remainder)
    if quotient == 0:
        return float(np.copysign(0.0, a / b))
    whole = np.floor(quotient)
    return float(whole + 1 if quotient - whole > 0.5 else whole)


@helper
def first_day_of(month: float) -> float:
    """Return the first day of a month. Both are counted from the start of 1970."""
    if not abs(month) < LARGEST_COUNT:
        return np.nan
    years, months = divmod(int(month) - _MARCH_2000, 12)
    leap_days = years // 4 - years // 100 + years // 400
    # From March on, every five months have 153 days.
    return float(_FIRST_OF_MARCH_2000 + 365 * years + leap_days + (153 * months + 2) // 5)


@helper
def month_of(day: float) -> float:
    """Return the month in which a day falls. Both are counted from the start of 1970."""
    if not abs(day) < LARGEST_COUNT:
        return np.nan
    # An estimate from the mean length of a month is wrong by at most one.
    month = float(int(day) * _MONTHS_IN_400_YEARS // _DAYS_IN_400_YEARS)
    return month + (first_day_of(month + 1) <= int(day)) - (first_day_of(month) > int(day))


@helper
def count_edges(
    edges: Pointer[np.float64],
    n_edges: int,
    values: Pointer[np.float64],
    counts: Pointer[np.float64],
    n: int,
) -> None:
    """Count the ascending edges that are at most each of ``values`` (n,), into ``counts`` (n,).

    All the binary searches take each step together, so that their loads overlap. The counts are
    floats, since LLVM turns a choice between integers into a branch that is mispredicted.
    """
    for row in range(n):
        counts[row] = 0
    remaining = n_edges + 1
    while remaining > 1:
        half = remaining >> 1
        for row in range(n):
            edge = edges[int(counts[row]) + half - 1]
            counts[row] += np.float64(half) if edge <= values[row] else 0.0
        remaining -= half


@helper
def interpolate(x: float, n_below: int, xs: Pointer[np.float64], n_points: int) -> float:
    """Like ``numpy.interp``, for finite points, of which ``n_below`` are at most ``x``.

    The points' y follow their x in ``xs``.
    """
    ys, last, below = pointer(xs, n_points), n_points - 1, max(n_below - 1, 0)
    if x != x and last > 0:
        return x
    above = min(below + 1, last)
    between = (ys[above] - ys[below]) / (xs[above] - xs[below]) * (x - xs[below]) + ys[below]
    return float(between if (xs[below] < x) & (x < xs[above]) else ys[below])
