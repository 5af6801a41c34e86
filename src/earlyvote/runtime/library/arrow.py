"""Reading a block of rows from a record batch, through Arrow's C data interface.

The interface does not give the sizes of most buffers, so the arrays' lengths must be true. Whatever
the buffers hold is checked: offsets, views and dictionary indices.
"""

from typing import Any

import numpy as np

from earlyvote.runtime.library.cells import refuse, write_slot
from earlyvote.runtime.library.columns import write_numbers
from earlyvote.runtime.library.records import (
    AS_CODE,
    AS_FLOAT32,
    AS_HASH,
    AS_TEXT,
    CODES,
    COLUMN,
    FLOAT32,
    HAS_OTHER_ARROW_TYPE,
    HASHES,
    IS_DAMAGED,
    IS_NOT_A_DATE,
    IS_NOT_HASHABLE,
    NULL,
    NUMBER,
    SLOT,
    TEXT,
    TEXT_TABLE,
    TIME,
    WRONG_BATCH,
    WRONG_WIDTH,
    ZONED_TIME,
    words,
)
from earlyvote.runtime.library.rows import forget_sources, has_every_column, note_source
from earlyvote.runtime.library.texts import find_text_inline
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import read_at

SCHEMA = words(
    "format", "name", "metadata", "flag_bits", "n_children", "children", "dictionary", "release"
)
ARRAY = words(
    *("length", "null_count", "offset", "n_buffers", "n_children"),
    *("buffers", "children", "dictionary", "release"),
)
MOST_ROWS = 2**48


def _code(text: str) -> int:
    return int.from_bytes(text.encode(), "little")


# A format's code is its first four bytes, as one integer.
_STRUCT, _NULLS, _BOOL, _FLOAT, _DOUBLE = map(_code, ["+s", "n", "b", "f", "g"])
_INTEGERS = _INT8, _UINT8, _INT16, _UINT16, _INT32, _UINT32, _INT64, _UINT64 = tuple(b"cCsSiIlL")
_TEXT, _LARGE_TEXT, _TEXT_VIEW, _DAYS, _DAYS_IN_MS = map(_code, ["u", "U", "vu", "tdD", "tdm"])
_TIMESTAMPS = _SECONDS, _MILLIS, _MICROS, _NANOS = tuple(_code(f"ts{unit}:") for unit in "smun")
_OTHERS = _NULLS, _BOOL, _FLOAT, _DOUBLE, _TEXT, _LARGE_TEXT, _TEXT_VIEW, _DAYS, _DAYS_IN_MS
_LONGEST_INLINE = 12


@helper
def open_batch(context: Any, batch_schema: int, batch_array: int) -> bool:
    """Find the model's columns among the batch's. Return False if the batch is refused."""
    schema, batch = record_at(batch_schema, 0, SCHEMA), record_at(batch_array, 0, ARRAY)
    is_sound = schema.release and _format(schema) == _STRUCT and _is_sound(batch, _STRUCT, 0)
    n_children = schema.n_children
    if not (is_sound and 0 < n_children == batch.n_children and schema.children and batch.children):
        return refuse(context, -1, -1, WRONG_BATCH)
    for row in range(batch.offset, batch.offset + batch.length if batch.null_count else 0):
        if _is_null(batch, row):
            return refuse(context, -1, -1, WRONG_BATCH)
    if not context.names and n_children != context.n_columns:
        return refuse(context, -1, -1, WRONG_WIDTH)
    forget_sources(context)
    for index in range(n_children):
        child = read_at(schema.children, index, np.int64)
        if not (child and read_at(batch.children, index, np.int64)):
            return refuse(context, -1, -1, WRONG_BATCH)
        name = record_at(child, 0, SCHEMA).name if context.names else 0
        if (name or not context.names) and not note_source(context, -1, name, index):
            return False
    return has_every_column(context, -1)


@helper
def read_batch(context: Any, batch_schema: int, batch_array: int, first: int, n_rows: int) -> bool:
    """Write ``n_rows`` of a batch that `open_batch` has accepted, from row ``first`` on."""
    batch = record_at(batch_array, 0, ARRAY)
    for place in range(context.n_columns):
        index = memory_at(context.sources, np.int64)[place]
        if index < 0 or record_at(context.columns, place, COLUMN).n_slots == 0:
            continue
        children = record_at(batch_schema, 0, SCHEMA).children
        schema = record_at(read_at(children, index, np.int64), 0, SCHEMA)
        array = record_at(read_at(batch.children, index, np.int64), 0, ARRAY)
        if not _read_column(context, place, schema, array, batch.offset + first, n_rows):
            return False
    return True


@helper
def _read_column(
    context: Any, place: int, schema: Any, array: Any, first: int, n_rows: int
) -> bool:
    index_form, is_coded = _format(schema), schema.dictionary != 0
    values, value_schema = array, schema
    if is_coded:
        if not (array.dictionary and _is_integer(index_form)):
            return refuse(context, -1, place, IS_DAMAGED)
        values = record_at(array.dictionary, 0, ARRAY)
        value_schema = record_at(schema.dictionary, 0, SCHEMA)
    form = _format(value_schema)
    if value_schema.dictionary or not (_is_integer(form) or form in _OTHERS or form in _TIMESTAMPS):
        return refuse(context, -1, place, HAS_OTHER_ARROW_TYPE)
    if not (_is_sound(array, index_form, first + n_rows) and _is_sound(values, form, 0)):
        return refuse(context, -1, place, IS_DAMAGED)
    has_zone = form in _TIMESTAMPS and read_at(value_schema.format, 4, np.uint8) != 0
    column, start = record_at(context.columns, place, COLUMN), array.offset + first
    for index in range(column.n_slots):
        slot, row = record_at(column.slots, index, SLOT), 0
        is_narrowed = form == _FLOAT and not context.takes_float32
        numbers = 0 if is_coded or is_narrowed else _numbers(array, form, start, n_rows, slot.spare)
        if numbers and write_numbers(slot, numbers, n_rows):
            continue
        # For each entry of a small dictionary, note the first row that has it.
        n_noted = values.length if is_coded and values.length <= n_rows else 0
        for entry in range(n_noted):
            memory_at(slot.spare, np.int64)[entry] = -1
        while row < n_rows:
            if n_noted:
                row = _repeat_entries(slot, array, index_form, start, row, n_rows, n_noted)
            elif slot.kind == AS_CODE and index_form in (_TEXT, _LARGE_TEXT, _TEXT_VIEW):
                row = _code_texts(slot, array, form, start, row, n_rows)
            if row < n_rows:
                at, problem = start + row, IS_DAMAGED
                if index_form == _NULLS or _is_null(array, at):
                    problem = write_slot(context, slot, row, NULL, np.nan, 0, 0)
                elif not is_coded:
                    problem = _write_value(context, slot, row, array, form, has_zone, at)
                elif 0 <= _integer(array, index_form, at) < values.length:
                    at = values.offset + _integer(array, index_form, at)
                    problem = _write_value(context, slot, row, values, form, has_zone, at)
                if problem:
                    return refuse(context, row, place, problem)
                row += 1
    return True


@helper
def _numbers(array: Any, form: int, start: int, n_rows: int, spare: int) -> int:
    """Return the address of some cells as float64, with NaN for null, or 0 for another format."""
    if not (form in (_DOUBLE, _FLOAT, _BOOL) or (_is_integer(form) and form != _UINT64)):
        return 0
    cells, out = _buffer(array, 1), memory_at(spare, np.float64)
    validity = _validity(array)
    if form == _DOUBLE and not validity:
        return cells + 8 * start
    if form == _DOUBLE:
        for row in range(n_rows):
            out[row] = read_at(cells, start + row, np.float64)
    elif form == _FLOAT:
        for row in range(n_rows):
            out[row] = read_at(cells, start + row, np.float32)
    elif form == _INT64:
        for row in range(n_rows):
            out[row] = read_at(cells, start + row, np.int64)
    else:
        for row in range(n_rows):
            out[row] = _integer_at(cells, form, start + row)
    for row in range(n_rows if validity else 0):
        out[row] = np.nan if _is_unset(validity, start + row) else out[row]
    return spare


@helper
def _code_texts(slot: Any, array: Any, form: int, start: int, first: int, n_rows: int) -> int:
    """Write the codes of known texts from row ``first`` on. Return the first row with another."""
    codes, validity = record_at(slot.detail, 0, CODES), _validity(array)
    table, cells = record_at(codes.texts, 0, TEXT_TABLE), _buffer(array, 1)
    letters, address, step = _buffer(array, 2), slot.address, slot.row_bytes
    has_offsets = form != _TEXT_VIEW and letters != 0
    size = _integer(array, form, array.offset + array.length) if has_offsets else 0
    for row in range(first, n_rows):
        at = start + row
        if validity and _is_unset(validity, at):
            code = codes.null
        else:
            if has_offsets:
                begin, end = _offset_at(cells, form, at), _offset_at(cells, form, at + 1)
                if not 0 <= begin <= end <= size:
                    return row
                text, length, n_readable = letters + begin, end - begin, size - begin
            else:
                text, length = _find_text(array, form, at)
                if length < 0:
                    return row
                n_readable = max(length, _LONGEST_INLINE if form == _TEXT_VIEW else 0)
            code = find_text_inline(table, text, length, n_readable)
        if code < 0:
            return row
        memory_at(address + row * step, np.float64)[0] = code
    return n_rows


@helper
def _repeat_entries(
    slot: Any, array: Any, form: int, start: int, first: int, n_rows: int, n_entries: int
) -> int:
    """Copy what was written for the same dictionary entries. Return the first row with another."""
    seen, cells, validity = memory_at(slot.spare, np.int64), _buffer(array, 1), _validity(array)
    address, step, kind = slot.address, slot.row_bytes, slot.kind
    for row in range(first, n_rows):
        entry = _integer_at(cells, form, start + row)
        if not 0 <= entry < n_entries or (validity and _is_unset(validity, start + row)):
            return row
        if seen[entry] < 0:
            seen[entry] = row
            return row
        source, target = address + seen[entry] * step, address + row * step
        if kind in (AS_FLOAT32, AS_HASH):
            memory_at(target, np.int32)[0] = memory_at(source, np.int32)[0]
        else:
            memory_at(target, np.int64)[0] = memory_at(source, np.int64)[0]
        if kind == AS_TEXT:
            memory_at(target, np.int64)[1] = memory_at(source, np.int64)[1]
    return n_rows


@helper
def _write_value(
    context: Any, slot: Any, row: int, values: Any, form: int, has_zone: bool, at: int
) -> int:
    """Write a cell of any format to a slot, and return its problem."""
    kind, number, text, length = NUMBER, np.nan, 0, 0
    if form == _NULLS or _is_null(values, at):
        kind = NULL
    elif form == _DOUBLE:
        number = read_at(_buffer(values, 1), at, np.float64)
        is_hashed = slot.kind == AS_HASH and number == number
        if is_hashed and not record_at(slot.detail, 0, HASHES).takes_floats:
            return IS_NOT_HASHABLE  # `write_slot` cannot tell 2.0 from 2.
    elif form == _FLOAT:
        kind, number = FLOAT32, float(read_at(_buffer(values, 1), at, np.float32))
    elif form in (_TEXT, _LARGE_TEXT, _TEXT_VIEW):
        kind, (text, length) = TEXT, _find_text(values, form, at)
        if length < 0:
            return IS_DAMAGED
    elif form == _UINT64:
        number = float(read_at(_buffer(values, 1), at, np.uint64))
    elif form == _BOOL or _is_integer(form):
        number = float(_integer(values, form, at))
    else:
        kind, number = ZONED_TIME if has_zone else TIME, _microseconds(values, form, at)
        if number != number:
            return IS_NOT_A_DATE
    return write_slot(context, slot, row, kind, number, text, length)


@helper
def _format(schema: Any) -> int:
    code = 0
    for index in range(4 if schema.format else 0):
        letter = read_at(schema.format, index, np.uint8)
        if letter == 0:
            break
        code += letter << 8 * index
    return code


@helper
def _is_integer(form: int) -> bool:
    return form in _INTEGERS


@helper
def _buffer(array: Any, index: int) -> int:
    return int(read_at(array.buffers, index, np.int64))


@helper
def _is_sound(array: Any, form: int, least_length: int) -> bool:
    """Whether an array is alive and long enough, and has the buffers that its format needs."""
    if not (array.release and least_length <= array.length < MOST_ROWS):
        return False
    if not 0 <= array.offset < MOST_ROWS or form == _NULLS:
        return form == _NULLS
    n_buffers = 1 if form == _STRUCT else 3 if form in (_TEXT, _LARGE_TEXT, _TEXT_VIEW) else 2
    if array.n_buffers < n_buffers or not array.buffers:
        return False
    return form == _STRUCT or array.length == 0 or _buffer(array, 1) != 0


@helper
def _validity(array: Any) -> int:
    return _buffer(array, 0) if array.null_count else 0


@inlined
def _is_unset(validity: int, at: int) -> bool:
    return bool(read_at(validity, at >> 3, np.uint8) >> (at & 7) & 1 == 0)


@helper
def _is_null(array: Any, at: int) -> bool:
    validity = _validity(array)
    return validity != 0 and _is_unset(validity, at)


@inlined
def _offset_at(cells: int, form: int, at: int) -> int:
    is_narrow = form == _TEXT
    return int(
        np.int64(read_at(cells, at, np.int32)) if is_narrow else read_at(cells, at, np.int64)
    )


@helper
def _integer(array: Any, form: int, at: int) -> int:
    return _integer_at(_buffer(array, 1), form, at)


@inlined
def _integer_at(cells: int, form: int, at: int) -> int:
    if form == _BOOL:
        return int(np.int64(read_at(cells, at >> 3, np.uint8)) >> (at & 7) & 1)
    if form in (_INT8, _UINT8):
        signed, mask = np.int64(read_at(cells, at, np.int8)), 0xFF
    elif form in (_INT16, _UINT16):
        signed, mask = np.int64(read_at(cells, at, np.int16)), 0xFFFF
    elif form in (_INT32, _UINT32, _DAYS, _TEXT):
        signed, mask = np.int64(read_at(cells, at, np.int32)), 0xFFFFFFFF
    else:
        signed, mask = read_at(cells, at, np.int64), -1
    return int(signed & mask if form in (_UINT8, _UINT16, _UINT32) else signed)


@helper
def _microseconds(array: Any, form: int, at: int) -> float:
    """Return NaN for a time that float64 cannot hold exactly."""
    count = _integer(array, form, at)
    if form == _NANOS:
        if count % 1000:
            return np.nan
        count //= 1000
    unit = 86_400_000_000 if form == _DAYS else 1_000_000 if form == _SECONDS else 1
    unit = 1000 if form in (_MILLIS, _DAYS_IN_MS) else unit
    if abs(float(count) * unit) > 2.0**62 or int(float(count * unit)) != count * unit:
        return np.nan
    return float(count * unit)


@helper
def _find_text(array: Any, form: int, at: int) -> tuple[int, int]:
    """Return a cell's address and length. The length is negative if the cell is damaged."""
    if form != _TEXT_VIEW:
        start, end = _integer(array, form, at), _integer(array, form, at + 1)
        size, letters = _integer(array, form, array.offset + array.length), _buffer(array, 2)
        is_inside = 0 <= start <= end <= size and (letters != 0 or start == end)
        return letters + start, end - start if is_inside else -1
    view = _buffer(array, 1) + 16 * at
    length = int(np.int64(read_at(view, 0, np.int32)))
    if length <= _LONGEST_INLINE:
        return view + 4, length
    # The last buffer holds the sizes of the buffers of text.
    index, offset = read_at(view, 2, np.int32), np.int64(read_at(view, 3, np.int32))
    sizes = _buffer(array, array.n_buffers - 1)
    if not (0 <= index < array.n_buffers - 3 and sizes and _buffer(array, 2 + index)):
        return 0, -1
    fits = offset >= 0 and offset + length <= read_at(sizes, index, np.int64)
    return _buffer(array, 2 + index) + int(offset), length if fits else -1
