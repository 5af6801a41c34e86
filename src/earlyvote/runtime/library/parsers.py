"""Turning text into a number. Only a library whose model needs one of these kernels holds it."""

import numpy as np

from earlyvote.inputs.city_hash import city_hash
from earlyvote.runtime.arithmetic import first_day_of
from earlyvote.runtime.library.records import NOT_A_DATE
from earlyvote.support.jit.addresses import memory_at
from earlyvote.support.jit.decorators import helper, kernel

_ZERO, _MINUS, _PLUS, _COLON, _POINT, _SPACE, _T, _Z = b"0-+:. TZ"
_MOST_DIGITS = 20
SHORT = 0x10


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
def parse_formatted(text: int, length: int, form: int) -> int:
    """Like `parse_time`, for a format of numbers alone.

    ``form`` ends with a zero byte. In it, 1 to 6 stand for the year, the month and so on to the
    second, and any other byte stands for itself. Without `SHORT`, a field must have two digits.
    """
    year = month = day = hour = minute = second = at = 0
    while memory_at(form, np.uint8)[0]:
        piece = _letter(form, 1, 0)
        field, form = piece & ~SHORT, form + 1
        if not 1 <= field <= 6:
            if _letter(text, length, at) != piece:
                return NOT_A_DATE
            at += 1
            continue
        is_short = piece & SHORT and _digits(text, length, at + 1, 1, 9) < 0
        count = 4 if field == 1 else 1 if is_short else 2
        number = _digits(text, length, at, count, 9999)
        if number < 0:
            return NOT_A_DATE
        at += count
        year, month = number if field == 1 else year, number if field == 2 else month
        day, hour = number if field == 3 else day, number if field == 4 else hour
        minute, second = number if field == 5 else minute, number if field == 6 else second
    days = _days(year, month, day)
    if days == NOT_A_DATE or at != length or hour > 23 or max(minute, second) > 59:
        return NOT_A_DATE
    return 2_000_000 * (((24 * days + hour) * 60 + minute) * 60 + second)


@helper
def _days(year: int, month: int, day: int) -> int:
    """Count the days since the start of 1970, or return `NOT_A_DATE`."""
    months = float(12 * (year - 1970) + month - 1)
    days = int(first_day_of(months)) + day - 1
    is_valid = min(year, month, day) >= 1 and month <= 12 and days < first_day_of(months + 1)
    return days if is_valid else NOT_A_DATE


@kernel
def parse_time(text: int, length: int, _: int) -> int:
    """Read the ISO 8601 forms that `DateReader` reads. Return `NOT_A_DATE` for anything else.

    The result is twice the microseconds since the start of 1970, plus 1 if the text has a zone.
    """
    year, month = _digits(text, length, 0, 4, 9999), _digits(text, length, 5, 2, 12)
    days = _days(year, month, _digits(text, length, 8, 2, 31))
    if days == NOT_A_DATE or not _letter(text, length, 4) == _letter(text, length, 7) == _MINUS:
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
