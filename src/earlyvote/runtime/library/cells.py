"""Writing one cell of a request into the slots that the model reads it from."""

from typing import Any

import numpy as np

from earlyvote.model.steps.operations import LARGEST_WHOLE
from earlyvote.runtime.library.records import (
    AS_CODE,
    AS_FLOAT32,
    AS_HASH,
    CODES,
    COLUMN,
    DATES,
    FAULT,
    FLOAT32,
    HAS_WRONG_ZONE,
    IS_A_DATE,
    IS_FLOAT32,
    IS_MISSING,
    IS_NOT_A_DATE,
    IS_NOT_HASHABLE,
    IS_TEXT,
    IS_TOO_LARGE,
    IS_UNKNOWN,
    NO_PROBLEM,
    NOT_A_DATE,
    NULL,
    NUMBER,
    SLOT,
    TEXT,
    TIME,
    ZONED_TIME,
)
from earlyvote.runtime.library.texts import NOT_FOUND, find_text
from earlyvote.support.jit.addresses import call_at, memory_at, record_at
from earlyvote.support.jit.decorators import helper


@helper
def refuse(context: Any, row: int, column: int, problem: int) -> bool:
    """Record a fault, and return False. ``row`` and ``column`` are -1 if they do not apply."""
    fault = record_at(context.fault, 0, FAULT)
    fault.row, fault.column, fault.problem = row, column, problem
    return False


@helper
def write_cell(
    context: Any, row: int, place: int, kind: int, number: float, text: int, length: int
) -> bool:
    """Write the cell in column ``place`` of a block's ``row``. Return False if it is refused.

    ``kind`` is the cell's type. Unless that is `TEXT`, ``number`` holds it, with NaN for null.
    """
    column = record_at(context.columns, place, COLUMN)
    for index in range(column.n_slots):
        slot = record_at(column.slots, index, SLOT)
        target = slot.address + row * slot.row_bytes
        if kind == FLOAT32 and not context.takes_float32:
            problem = IS_FLOAT32
        elif slot.kind <= AS_FLOAT32:
            problem = _write_number(slot, target, kind, number)
        elif slot.kind == AS_CODE:
            problem = _write_code(slot, target, kind, number, text, length)
        elif slot.kind == AS_HASH:
            problem = _write_hash(context, slot, target, kind, number, text, length)
        else:
            problem = _write_date(context, slot, target, kind, number, text, length)
        if problem != NO_PROBLEM:
            return refuse(context, row, place, problem)
    return True


@helper
def _write_number(slot: Any, target: int, kind: int, number: float) -> int:
    if kind == TEXT or kind >= TIME:
        return IS_TEXT if kind == TEXT else IS_A_DATE
    if slot.kind == AS_FLOAT32:
        number = float(np.float32(number))
        memory_at(target, np.float32)[0] = number
    else:
        memory_at(target, np.float64)[0] = number
    if number != number and not (slot.takes_nan and (kind != NULL or slot.takes_null)):
        return IS_MISSING
    return IS_TOO_LARGE if abs(number) == np.inf and not slot.takes_infinity else NO_PROBLEM


@helper
def _write_code(slot: Any, target: int, kind: int, number: float, text: int, length: int) -> int:
    codes, problem = record_at(slot.detail, 0, CODES), IS_UNKNOWN
    if kind == TEXT:
        code = find_text(codes.texts, text, length, False)
        code = codes.text if code == NOT_FOUND else code
    elif kind >= TIME:
        return IS_A_DATE
    elif number != number:
        code, problem = codes.null if kind == NULL else codes.nan, IS_MISSING
    elif abs(number) >= LARGEST_WHOLE:
        return IS_TOO_LARGE
    else:
        known, low, high = memory_at(codes.numbers, np.float64), 0, codes.n_numbers
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if known[middle] < number else (low, middle)
        code = codes.whole if number == int(number) else codes.fraction
        if low < codes.n_numbers and known[low] == number:
            code = memory_at(codes.number_codes, np.int64)[low]
    memory_at(target, np.float64)[0] = code
    return problem if code < 0 else NO_PROBLEM


@helper
def _write_hash(
    context: Any, slot: Any, target: int, kind: int, number: float, text: int, length: int
) -> int:
    """``slot.detail`` is the function of `parsers.hash_category`."""
    if kind != TEXT and not (
        kind == NUMBER and abs(number) < LARGEST_WHOLE and number == int(number)
    ):
        return IS_MISSING if kind == NULL else IS_NOT_HASHABLE
    arguments = memory_at(context.arguments, np.int64)
    # The message is not in use yet, so a number is spelled there.
    arguments[0], arguments[1] = (text, length) if kind == TEXT else (context.message + 1, -1)
    arguments[2] = 0 if kind == TEXT else int(number)
    memory_at(target, np.int32)[0] = call_at(slot.detail, context.arguments, 0)
    return NO_PROBLEM


@helper
def _write_date(
    context: Any, slot: Any, target: int, kind: int, number: float, text: int, length: int
) -> int:
    dates, has_zone = record_at(slot.detail, 0, DATES), kind == ZONED_TIME
    if kind == TEXT and length == 0:
        number = np.nan
    elif kind == TEXT:
        arguments = memory_at(context.arguments, np.int64)
        arguments[0], arguments[1] = text, length
        found = call_at(dates.parser, context.arguments, 0)
        if found == NOT_A_DATE:
            return IS_NOT_A_DATE
        number, has_zone = float(found >> 1), found & 1 == 1
        if int(number) != found >> 1:
            return IS_NOT_A_DATE
    elif kind < TIME and number == number:
        return IS_NOT_A_DATE
    memory_at(target, np.float64)[0] = number
    is_taken = dates.takes_zoned if has_zone else dates.takes_local
    return NO_PROBLEM if is_taken or number != number else HAS_WRONG_ZONE
