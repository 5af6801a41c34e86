"""Preparing one text for the kernel that counts terms, and running kernels on one row at a time.

A text has any number of terms, and a library allocates no memory. So each row goes through the
kernels for terms alone, in buffers that hold one row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.library.control import COPY, run_call
from earlyvote.runtime.library.records import (
    FAULT,
    HAS_ODD_COUNTS,
    IS_NOT_TEXT,
    IS_NOT_UTF8,
    IS_TOO_LONG,
    words,
)
from earlyvote.runtime.library.texts import NOT_FOUND, find_text, is_made_of
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper, kernel

ROW_CALL = words("call", "column")
"""A call for one row, and the column to blame if it returns -1 or the negative of a problem."""
GAPS = words("nulls", "spaces", "fill", "fill_length")
"""A text is missing if it is in the `TEXT_TABLE` ``nulls``, or has only characters in ``spaces``.
Either may be 0. ``fill`` replaces a missing text, which is refused if ``fill_length`` is -1."""
UNCASED, CASED, IGNORED = range(3)
"""What a character is to Unicode's rule for the final sigma."""
_SIGMA, _FINAL_SIGMA = 0x3A3, 0x3C2


class Spelling(NamedTuple):
    """What changing the case and removing accents makes of each character."""

    of_ascii: NDArray[np.uint8]
    points: NDArray[np.int32]
    """Other code points, ascending. Number i becomes ``letters[ends[i] : ends[i + 1]]``."""
    ends: NDArray[np.int32]
    letters: NDArray[np.uint8]
    keeps_others: bool
    """Whether a character that is not listed stays as it is. If not, it is dropped."""
    run_starts: NDArray[np.int32]
    """Each run of code points with one of ``run_cases`` starts here. Empty if the case is kept."""
    run_cases: NDArray[np.uint8]


@kernel
def run_each_row(
    calls: int, n_calls: int, copies: int, n_inputs: int, n_copies: int, fault: int, n_rows: int
) -> int:
    """Run each `ROW_CALL` on each row. The first `COPY` records are inputs, the rest results."""
    for row in range(n_rows):
        _copy(copies, 0, n_inputs, row, True)
        for index in range(n_calls):
            own = record_at(calls, index, ROW_CALL)
            result = run_call(own.call, 1)
            if result < 0:
                found = record_at(fault, 0, FAULT)
                found.row, found.column = row, own.column
                found.problem = HAS_ODD_COUNTS if result == -1 else -result
                return -1
        _copy(copies, n_inputs, n_copies, row, False)
    return 0


@helper
def _copy(copies: int, first: int, end: int, row: int, is_input: bool) -> None:
    for index in range(first, end):
        copy = record_at(copies, index, COPY)
        whole = memory_at(copy.whole + 4 * row * copy.row_words, np.int32)
        part = memory_at(copy.part, np.int32)
        source, target = (whole, part) if is_input else (part, whole)
        for word in range(copy.row_words):
            target[word] = source[word]


@kernel
def prepare_text(
    cell: NDArray[np.int64],
    gaps: int,
    spelling: Spelling,
    ends: NDArray[np.int64],
    data: NDArray[np.uint8],
) -> int:
    """Write what `Analyzer.prepare` makes of a text to ``data``, and its size to ``ends[0]``.

    ``cell`` has the text's address, and its length or -1 if it is missing. Return 0, or the
    negative of a problem. What is written is always valid UTF-8.
    """
    text, length, own = cell[0], cell[1], record_at(gaps, 0, GAPS)
    if (
        length < 0
        or (own.nulls and find_text(own.nulls, text, length) != NOT_FOUND)
        or (own.spaces and is_made_of(own.spaces, text, length))
    ):
        text, length = own.fill, own.fill_length
    if length < 0:
        return -IS_NOT_TEXT
    given, out = memory_at(text, np.uint8), memory_at(data.ctypes.data, np.uint8)
    at = filled = 0
    while at < length:
        if given[at] < 0x80 and filled < len(data):
            out[filled] = spelling.of_ascii[given[at]]
            at, filled = at + 1, filled + 1
            continue
        point, size = _decode(text, at, length)
        if point < 0:
            return -IS_NOT_UTF8
        is_final = point == _SIGMA and len(spelling.run_starts) > 0
        if is_final and _ends_word(spelling, text, at, length):
            point = _FINAL_SIGMA
        place = _count_up_to(spelling.points, point) - 1
        source, n_bytes = text + at, size if spelling.keeps_others else 0
        if place >= 0 and spelling.points[place] == point:
            source = np.int64(spelling.letters.ctypes.data) + spelling.ends[place]
            n_bytes = spelling.ends[place + 1] - spelling.ends[place]
        if filled + max(n_bytes, 1) > len(data):
            return -IS_TOO_LONG
        for index in range(n_bytes):
            out[filled + index] = memory_at(source, np.uint8)[index]
        at, filled = at + size, filled + n_bytes
    ends[0] = filled
    return 0


@helper
def _decode(text: int, at: int, length: int) -> tuple[int, int]:
    """Return the code point that starts at ``at``, or -1 if it is not valid, and its size."""
    given = memory_at(text, np.uint8)
    point = int(np.int64(given[at]))
    if point < 0x80:
        return point, 1
    size = 2 + (point >= 0xE0) + (point >= 0xF0)
    if not 0xC0 <= point < 0xF8 or at + size > length:
        return -1, 1
    point &= 0x7F >> size
    for later in range(at + 1, at + size):
        if given[later] & 0xC0 != 0x80:
            return -1, 1
        point = point << 6 | int(np.int64(given[later])) & 0x3F
    least = 0x80 if size == 2 else 0x800 if size == 3 else 0x10000
    return point if least <= point <= 0x10FFFF and not 0xD800 <= point <= 0xDFFF else -1, size


@helper
def _count_up_to(ascending: NDArray[np.int32], point: int) -> int:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] <= point else (low, middle)
    return low


@helper
def _case_of(spelling: Spelling, point: int) -> int:
    return int(spelling.run_cases[_count_up_to(spelling.run_starts, max(point, 0)) - 1])


@helper
def _ends_word(spelling: Spelling, text: int, at: int, length: int) -> bool:
    """Whether the sigma at ``at`` follows a cased letter, and has none after it."""
    before, after, case = at, at + 2, IGNORED
    while case == IGNORED and before > 0:
        before -= 1
        if memory_at(text, np.uint8)[before] & 0xC0 != 0x80:
            case = _case_of(spelling, _decode(text, before, length)[0])
    if case != CASED:
        return False
    case = IGNORED
    while case == IGNORED and after < length:
        point, size = _decode(text, after, length)
        case, after = _case_of(spelling, point), after + size
    return case != CASED


@kernel
def start_projection(
    starts: NDArray[np.intp],
    values: NDArray[np.float64],
    cast: NDArray[np.floating],
    sums: NDArray[np.floating],
) -> None:
    """Copy one row's ``values`` to ``cast``, and clear its ``sums`` (1, width)."""
    for entry in range(starts[1]):
        cast[entry] = values[entry]
    for place in range(sums.shape[1]):
        sums[0, place] = 0
