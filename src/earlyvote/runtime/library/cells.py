"""Writing one cell of a request into the slots that the model reads it from."""

from typing import Any

import numpy as np

from earlyvote.model.steps.operations import LARGEST_WHOLE
from earlyvote.runtime.library.records import (
    AS_CODE,
    AS_DATE,
    AS_DECIMAL,
    AS_FLOAT32,
    AS_FLOAT64,
    AS_HASH,
    CODES,
    COLUMN,
    DATES,
    DECIMALS,
    FAULT,
    FLOAT32,
    HAS_WRONG_ZONE,
    HASHES,
    IS_A_DATE,
    IS_FLOAT32,
    IS_MISSING,
    IS_NOT_A_DATE,
    IS_NOT_A_NUMBER,
    IS_NOT_HASHABLE,
    IS_NOT_TEXT,
    IS_OUT_OF_RANGE,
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
    UNCHANGED,
    ZONED_TIME,
)
from earlyvote.runtime.library.texts import NOT_FOUND, find_text, is_made_of
from earlyvote.support.jit.addresses import call_at, memory_at, record_at
from earlyvote.support.jit.decorators import helper, inlined


@helper
def refuse(context: Any, row: int, column: int, problem: int) -> bool:
    """Record a fault, and return False. ``row`` and ``column`` are -1 if they do not apply."""
    fault = record_at(context.fault, 0, FAULT)
    fault.row, fault.column, fault.problem = row, column, problem
    return False


@inlined
def write_cell(
    context: Any, row: int, place: int, kind: int, number: float, text: int, length: int
) -> bool:
    """Write the cell in column ``place`` of a block's ``row``. Return False if it is refused.

    ``kind`` is the cell's type. Unless that is `TEXT`, ``number`` holds it, with NaN for null.
    Finite numbers and known categories are written here, and any other cell by `write_slot`.
    """
    column = record_at(context.columns, place, COLUMN)
    for index in range(column.n_slots):
        slot = record_at(column.slots, index, SLOT)
        if kind == NUMBER and slot.kind == AS_FLOAT64 and abs(number) < np.inf:
            memory_at(slot.address + row * slot.row_bytes, np.float64)[0] = number
            continue
        if kind == TEXT and slot.kind == AS_CODE:
            code = find_text(record_at(slot.detail, 0, CODES).texts, text, length)
            memory_at(slot.address + row * slot.row_bytes, np.float64)[0] = code
            if code >= 0:
                continue
        problem = write_slot(context, slot, row, kind, number, text, length)
        if problem != NO_PROBLEM:
            return refuse(context, row, place, problem)
    return True


@helper
def write_slot(
    context: Any, slot: Any, row: int, kind: int, number: float, text: int, length: int
) -> int:
    """Write a cell to one slot, and return its problem."""
    target = slot.address + row * slot.row_bytes
    if kind == FLOAT32 and not context.takes_float32:
        return IS_FLOAT32
    if slot.kind <= AS_FLOAT32:
        return _write_number(slot, target, kind, number)
    if slot.kind == AS_CODE:
        code = _code_of(slot.detail, kind, number, text, length)
        memory_at(target, np.float64)[0] = code
        return NO_PROBLEM if code >= 0 else _why_uncoded(kind, number)
    if slot.kind == AS_HASH:
        return _write_hash(context, slot, target, kind, number, text, length)
    if slot.kind == AS_DATE:
        return _write_date(context, slot, target, kind, number, text, length)
    if slot.kind == AS_DECIMAL:
        return _write_decimal(context, slot, target, kind, number, text, length)
    cell = memory_at(target, np.int64)
    cell[0], cell[1] = text, length if kind == TEXT else -1
    return NO_PROBLEM if kind == TEXT or (number != number and slot.takes_null) else IS_NOT_TEXT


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


@inlined
def _code_of(address: int, kind: int, number: float, text: int, length: int) -> int:
    """Look a cell up in the `CODES` at an address."""
    codes = record_at(address, 0, CODES)
    if kind == TEXT:
        code = find_text(codes.texts, text, length)
        if code != NOT_FOUND:
            return code
        is_blank = codes.spaces and is_made_of(codes.spaces, text, length)
        return int(codes.blank if is_blank else codes.text)
    if kind >= TIME or abs(number) >= LARGEST_WHOLE:
        return -1
    if number != number:
        return int(codes.null if kind == NULL else codes.nan)
    return code_of_number(codes, number)


@helper
def code_of_number(codes: Any, number: float) -> int:
    """Return the code of a number whose magnitude is below `LARGEST_WHOLE`."""
    known, low, high = memory_at(codes.numbers, np.float64), 0, codes.n_numbers
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if known[middle] < number else (low, middle)
    if low < codes.n_numbers and known[low] == number:
        return int(memory_at(codes.number_codes, np.int64)[low])
    return int(codes.whole if number == int(number) else codes.fraction)


@helper
def _why_uncoded(kind: int, number: float) -> int:
    if kind == TEXT or kind >= TIME:
        return IS_UNKNOWN if kind == TEXT else IS_A_DATE
    if number != number:
        return IS_MISSING
    return IS_TOO_LARGE if abs(number) >= LARGEST_WHOLE else IS_UNKNOWN


@inlined
def _parse(context: Any, parser: int, text: int, length: int, detail: int) -> int:
    arguments = memory_at(context.arguments, np.int64)
    arguments[0], arguments[1], arguments[2] = text, length, detail
    return int(call_at(parser, context.arguments, 0))


@helper
def _write_decimal(
    context: Any, slot: Any, target: int, kind: int, number: float, text: int, length: int
) -> int:
    own = record_at(slot.detail, 0, DECIMALS)
    if kind >= TIME or LARGEST_WHOLE <= abs(number) < np.inf:
        return IS_A_DATE if kind >= TIME else IS_TOO_LARGE
    index = find_text(own.texts, text, length) if kind == TEXT else NOT_FOUND
    if index != NOT_FOUND:
        number = memory_at(own.values, np.float64)[index]
    elif kind == TEXT:
        if not _parse(context, own.parser, text, length, slot.detail):
            return IS_NOT_A_NUMBER
        number = own.number
    stand_in = memory_at(own.minus_one, np.float64)[0]
    memory_at(target, np.float64)[0] = stand_in if number == -1 else number
    return IS_OUT_OF_RANGE if number == stand_in else NO_PROBLEM


@helper
def _write_hash(
    context: Any, slot: Any, target: int, kind: int, number: float, text: int, length: int
) -> int:
    hashes = record_at(slot.detail, 0, HASHES)
    code = _code_of(hashes.codes, kind, number, text, length) if hashes.codes else UNCHANGED
    if code != UNCHANGED:
        memory_at(target, np.uint32)[0] = code
        return NO_PROBLEM if code >= 0 else _why_uncoded(kind, number)
    if kind != TEXT and not (
        kind == NUMBER and abs(number) < LARGEST_WHOLE and number == int(number)
    ):
        return IS_MISSING if kind == NULL else IS_NOT_HASHABLE
    if kind != TEXT:  # The message is not in use yet, so the number is spelled there.
        text, length = context.message + 1, -1
    whole = 0 if kind == TEXT else int(number)
    memory_at(target, np.int32)[0] = _parse(context, hashes.parser, text, length, whole)
    return NO_PROBLEM


@helper
def _write_date(
    context: Any, slot: Any, target: int, kind: int, number: float, text: int, length: int
) -> int:
    dates, has_zone = record_at(slot.detail, 0, DATES), kind == ZONED_TIME
    if kind == TEXT and length == 0:
        number = np.nan
    elif kind == TEXT:
        found = _parse(context, dates.parser, text, length, dates.format)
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
