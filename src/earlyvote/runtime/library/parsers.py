"""Turning text into a number. Only a library whose model needs one of these kernels holds it."""

import numpy as np

from earlyvote.inputs.city_hash import city_hash
from earlyvote.runtime.arithmetic import first_day_of
from earlyvote.runtime.library.records import NOT_A_DATE
from earlyvote.support.jit.addresses import memory_at
from earlyvote.support.jit.decorators import helper, kernel

_ZERO, _MINUS, _PLUS, _COLON, _POINT, _SPACE, _T, _Z = b"0-+:. TZ"
_MOST_DIGITS = 20


@kernel
def hash_category(text: int, length: int, number: int) -> int:
    """Return CatBoost's hash of some text. If ``length`` is -1, spell ``number`` there first."""
    if length < 0:
        letters, first, rest = memory_at(text, np.uint8), _MOST_DIGITS, abs(number)
        while rest or first == _MOST_DIGITS:
            first -= 1
            letters[first], rest = _ZERO + rest % 10, rest // 10
        if number < 0:
            first -= 1
            letters[first] = _MINUS
        text, length = text + first, _MOST_DIGITS - first
    return int(np.int32(city_hash(text, length)))


@kernel
def parse_day(text: int, length: int) -> int:
    """Like `parse_time`, for the format "%Y-%m-%d" alone."""
    return parse_time(text, length) if length == 10 else NOT_A_DATE


@kernel
def parse_second(text: int, length: int) -> int:
    """Like `parse_time`, for the format "%Y-%m-%d %H:%M:%S" alone."""
    fits = length == 19 and _letter(text, length, 10) == _SPACE
    return parse_time(text, length) if fits and _letter(text, length, 16) == _COLON else NOT_A_DATE


@kernel
def parse_time(text: int, length: int) -> int:
    """Read the ISO 8601 forms that `DateReader` reads. Return `NOT_A_DATE` for anything else.

    The result is twice the microseconds since the start of 1970, plus 1 if the text has a zone.
    """
    year, month = _digits(text, length, 0, 4, 9999), _digits(text, length, 5, 2, 12)
    day = _digits(text, length, 8, 2, 31)
    has_dashes = _letter(text, length, 4) == _letter(text, length, 7) == _MINUS
    if min(year, month, day) < 1 or not has_dashes:
        return NOT_A_DATE
    months = float(12 * (year - 1970) + month - 1)
    days = int(first_day_of(months)) + day - 1
    if days >= first_day_of(months + 1):
        return NOT_A_DATE
    if length == 10:
        return 2 * days * 86_400_000_000

    hour, minute = _digits(text, length, 11, 2, 23), _digits(text, length, 14, 2, 59)
    is_valid = _letter(text, length, 10) in (_SPACE, _T) and _letter(text, length, 13) == _COLON
    second, fraction, at = 0, 0, 16
    if _letter(text, length, at) == _COLON:
        second, at = _digits(text, length, 17, 2, 59), 19
        if _letter(text, length, at) == _POINT:
            unit, at = 100_000, 20
            while unit > 0 and _digits(text, length, at, 1, 9) >= 0:
                fraction += _digits(text, length, at, 1, 9) * unit
                unit, at = unit // 10, at + 1
            is_valid = is_valid and at > 20
    sign, has_zone, ahead = _letter(text, length, at), at < length, 0
    if sign == _Z:
        at += 1
    elif sign in (_PLUS, _MINUS):
        hours = _digits(text, length, at + 1, 2, 23)
        at += 5 + (_letter(text, length, at + 3) == _COLON)
        minutes = _digits(text, length, at - 2, 2, 59)
        is_valid = is_valid and min(hours, minutes) >= 0
        ahead = (60 * hours + minutes) * (1 if sign == _PLUS else -1)
    if not is_valid or at != length or min(hour, minute, second) < 0:
        return NOT_A_DATE
    seconds = ((24 * days + hour) * 60 + minute - ahead) * 60 + second
    return 2 * (seconds * 1_000_000 + fraction) + has_zone


@helper
def _letter(text: int, length: int, at: int) -> int:
    return int(np.int64(memory_at(text, np.uint8)[at])) if at < length else 0


@helper
def _digits(text: int, length: int, at: int, count: int, largest: int) -> int:
    """Return the number that ``count`` digits spell, or -1 if they spell none up to ``largest``."""
    number = 0
    for place in range(at, at + count):
        digit = _letter(text, length, place) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        number = 10 * number + digit
    return number if number <= largest else -1
