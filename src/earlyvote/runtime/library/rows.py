"""Reading a block of rows from a matrix of numbers, or from an array of values."""

from typing import Any

import numpy as np

from earlyvote.runtime.library.cells import refuse, write_cell
from earlyvote.runtime.library.records import (
    AS_FLOAT32,
    COLUMN,
    HAS_NO_TYPE,
    IS_ABSENT,
    IS_REPEATED,
    MESSAGE_BYTES,
    NULL,
    NUMBER,
    SLOT,
    TEXT,
    VALUE,
    WRONG_NAMES,
    WRONG_WIDTH,
)
from earlyvote.runtime.library.texts import NOT_FOUND, are_same, find_text, measure
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import read_at

_SPACE, _UNDERSCORE = b" _"


@helper
def read_matrix(context: Any, matrix: int, n_rows: int) -> bool:
    """Write (n_rows, n_columns) float64 cells to their slots. Return False if one is refused."""
    n_columns = context.n_columns
    if context.whole_rows and _copy_rows(context.whole_rows, matrix, n_rows * n_columns):
        return True
    for row in range(n_rows):
        for place in range(n_columns):
            number = read_at(matrix, row * n_columns + place, np.float64)
            if not write_cell(context, row, place, NUMBER, number, 0, 0):
                return False
    return True


@helper
def _copy_rows(first_slot: int, matrix: int, n_cells: int) -> bool:
    """Copy a matrix whose columns are all read alike. Return False if some cell is refused."""
    slot = record_at(first_slot, 0, SLOT)
    narrow, wide = memory_at(slot.address, np.float32), memory_at(slot.address, np.float64)
    has_nan = has_infinity = False
    if slot.kind == AS_FLOAT32:
        for index in range(n_cells):
            narrow[index] = rounded = np.float32(read_at(matrix, index, np.float64))
            has_nan |= rounded != rounded
            has_infinity |= abs(rounded) == np.inf
    else:
        for index in range(n_cells):
            wide[index] = number = read_at(matrix, index, np.float64)
            has_nan |= number != number
            has_infinity |= abs(number) == np.inf
    return (slot.takes_nan != 0 or not has_nan) and (slot.takes_infinity != 0 or not has_infinity)


@helper
def read_values(context: Any, values: int, n_rows: int, n_values: int) -> bool:
    """Write (n_rows, n_values) `VALUE` records to their slots. Return False if one is refused."""
    sources = memory_at(context.sources, np.int64)
    for row in range(n_rows):
        first = row * n_values
        is_in_order = _are_in_order(context, values, first, n_values)
        if not (is_in_order or _find_sources(context, values, row, n_values)):
            return False
        for place in range(context.n_columns):
            source = place if is_in_order else sources[place]
            if source < 0:
                continue
            value = record_at(values, first + source, VALUE)
            kind, length = value.type, 0
            if not NULL <= kind <= TEXT or (kind == TEXT and not value.text):
                return refuse(context, row, place, HAS_NO_TYPE)
            if kind == TEXT:
                length = measure(value.text) if value.length < 0 else value.length
            number = value.number if kind == NUMBER else np.nan
            if not write_cell(context, row, place, kind, number, value.text, length):
                return False
    return True


@inlined
def _are_in_order(context: Any, values: int, first: int, n_values: int) -> bool:
    """Whether a row names just the model's columns, in their order, as most requests do."""
    if n_values != context.n_columns or not context.names:
        return False
    for place in range(n_values):
        name = record_at(values, first + place, VALUE).name
        if not (name and are_same(name, record_at(context.columns, place, COLUMN).name)):
            return False
    return True


@helper
def _find_sources(context: Any, values: int, row: int, n_values: int) -> bool:
    first = row * n_values
    is_named = n_values > 0 and record_at(values, first, VALUE).name != 0
    if not is_named and n_values != context.n_columns:
        return refuse(context, -1, -1, WRONG_WIDTH)
    forget_sources(context)
    for index in range(n_values):
        name = record_at(values, first + index, VALUE).name
        if (name != 0) != is_named or (is_named and not context.names):
            return refuse(context, -1, -1, WRONG_NAMES)
        if not note_source(context, row, name, index):
            return False
    return has_every_column(context, row)


@helper
def forget_sources(context: Any) -> None:
    for place in range(context.n_columns):
        memory_at(context.sources, np.int64)[place] = -1


@helper
def note_source(context: Any, row: int, name: int, index: int) -> bool:
    """Note that the request has the column ``name`` at ``index``. Other names are ignored.

    Without a name, it is the model's column at that index. Return False if it was noted before.
    """
    place, sources = index, memory_at(context.sources, np.int64)
    if name and not (
        index < context.n_columns and are_same(name, record_at(context.columns, index, COLUMN).name)
    ):
        place = find_text(context.names, name, measure(name))
        if place == NOT_FOUND and context.respells:
            place = _find_respelled(context, name)
    if place == NOT_FOUND:
        return True
    is_new, sources[place] = sources[place] < 0, index
    return bool(is_new) or refuse(context, row, place, IS_REPEATED)


@helper
def _find_respelled(context: Any, name: int) -> int:
    """Look a name up with underscores for its spaces. The message is not in use yet."""
    length = measure(name)
    if length >= MESSAGE_BYTES:
        return NOT_FOUND
    given, copy = memory_at(name, np.uint8), memory_at(context.message + 1, np.uint8)
    for index in range(length):
        copy[index] = _UNDERSCORE if given[index] == _SPACE else given[index]
    return find_text(context.names, context.message + 1, length)


@helper
def has_every_column(context: Any, row: int) -> bool:
    for place in range(context.n_columns):
        is_absent = memory_at(context.sources, np.int64)[place] < 0
        if is_absent and record_at(context.columns, place, COLUMN).is_needed:
            return refuse(context, row, place, IS_ABSENT)
    return True
