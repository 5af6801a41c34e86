"""Reading a number that is spelled as text, as `NumberReader` does.

The value is computed as the sum of two floats, which holds it to about 100 bits. If that does not
settle the nearest float, the text is refused. So is a spelling on which the libraries may differ.
"""

import math

import numpy as np

from earlyvote.runtime.library.records import DECIMALS
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper, kernel

_ZERO, _NINE, _PLUS, _MINUS, _POINT, _SPACE, _E, _CAPITAL_E = b"09+-. eE"
_IN_NUMBERS = np.isin(np.arange(128), list(b"0123456789+-._eEinfatyINFATY"))
_POWERS = np.array([float(10**power) for power in range(23)])  # These are exact.
_MOST_DIGITS = 10**17  # One more digit still fits in 63 bits.


@kernel
def parse_decimal(text: int, length: int, rules: int) -> bool:
    """Write the number to the `DECIMALS` record at ``rules``. Return False to refuse the text."""
    own, given = record_at(rules, 0, DECIMALS), memory_at(text, np.uint8)
    at, end = 0, length
    while own.takes_spaces and at < end and given[at] == _SPACE:
        at += 1
    while own.takes_spaces and at < end and given[end - 1] == _SPACE:
        end -= 1
    own.number = _read(text + at, end - at)
    if own.number == own.number:
        return True
    for index in range(length if own.coerces else 0):
        if _SPACE < given[index] < 127 and not _IN_NUMBERS[given[index]]:
            return True  # No library reads a number there, so the cell is missing.
    return False


@helper
def _read(text: int, length: int) -> float:
    """Return NaN to refuse the text."""
    given = memory_at(text, np.uint8)
    sign = given[0] if length else 0
    at = 1 if sign in (_PLUS, _MINUS) else 0
    whole, exponent, n_digits, has_point = 0, 0, 0, False
    while at < length and (_ZERO <= given[at] <= _NINE or (given[at] == _POINT and not has_point)):
        if given[at] == _POINT:
            has_point = True
        elif whole < _MOST_DIGITS:
            whole = 10 * whole + int(np.int64(given[at])) - _ZERO
            exponent, n_digits = exponent - has_point, n_digits + 1
        elif given[at] != _ZERO or not has_point:
            return np.nan
        at += 1
    has_exponent = at < length and given[at] in (_E, _CAPITAL_E)
    if has_exponent:
        is_negative = at + 1 < length and given[at + 1] == _MINUS
        at += 2 if is_negative or (at + 1 < length and given[at + 1] == _PLUS) else 1
        first, power = at, 0
        while at < min(length, first + 4) and _ZERO <= given[at] <= _NINE:
            power, at = 10 * power + int(np.int64(given[at])) - _ZERO, at + 1
        if at == first:
            return np.nan
        exponent += -power if is_negative else power
    if at < length or n_digits == 0 or abs(exponent) >= len(_POWERS):
        return np.nan
    # pandas reads such text inexactly.
    is_long_whole = whole >= 2**53 and not (has_point or has_exponent)
    if is_long_whole or (sign == _PLUS and (length > 16 or has_exponent)):
        return np.nan
    number = _nearest(whole, exponent)
    return -number if sign == _MINUS else number


@helper
def _nearest(whole: int, exponent: int) -> float:
    """Return the float nearest to ``whole * 10 ** exponent``, or NaN if that is in doubt."""
    high, power = float(whole), _POWERS[abs(exponent)]
    low = float(whole - int(high))
    if exponent >= 0:
        rough = high * power
        rest = _lost_in_product(high, power) + low * power
    else:
        rough = high / power
        rest = (high - rough * power - _lost_in_product(rough, power) + low) / power
    number, margin = rough + rest, math.fabs(rest) * 2.0**-30
    if rough + (rest - margin) != rough + (rest + margin):
        return np.nan
    # Polars rounds text straight to float32, which differs if the float lies halfway between two.
    narrow = float(np.float32(number))
    beyond = 2 * number - narrow
    is_halfway = narrow != number and float(np.float32(beyond)) == beyond
    return np.nan if is_halfway and rough - number + rest != 0 else number


@helper
def _lost_in_product(a: float, b: float) -> float:
    """Return what ``a * b`` loses to rounding, by Dekker's method."""
    scaled_a, scaled_b = a * (2.0**27 + 1), b * (2.0**27 + 1)
    a_high, b_high = scaled_a - (scaled_a - a), scaled_b - (scaled_b - b)
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low
