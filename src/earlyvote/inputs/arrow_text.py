"""Reading a text column directly from Arrow's buffers, without making Python strings."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import Column
from earlyvote.support.jit.decorators import inlined
from earlyvote.support.jit.simd import pointer, read_at

_VIEW_BYTES, _MOST_INLINE = 16, 12
_STRING, _LARGE_STRING, _STRING_VIEW = 13, 34, 39
_LAYOUTS = {_STRING: 4, _LARGE_STRING: 8, _STRING_VIEW: _VIEW_BYTES}
"""The IDs of Arrow's text types, each with the size in bytes of one cell's offset or view."""
# Polars needs PyArrow to expose its buffers. That import is too slow for fewer rows than this.
_FEWEST_FOR_ARROW = 1024


class Chunk(NamedTuple):
    """The buffers of one Arrow array. Addresses are plain integers."""

    layout: int
    first: int
    """The array's offset into its buffers."""
    validity: int
    """The address of the validity bitmap, or 0 if the array has no nulls."""
    cells: int
    """The address of the offsets or views."""
    buffers: NDArray[np.int64]
    """(n_buffers, 2) The address and the size of each buffer of characters."""


def arrow_text(column: Column) -> Callable[[int, int], Any] | None:
    """Return a function from ``(start, stop)`` to those rows as an Arrow array, chunked or not.

    Return None if the column is not text in Arrow's layout, or is a small Polars column.
    """
    native = column.native
    if column.is_numpy or column.type_name not in ("string", "categorical"):
        return None
    if hasattr(native, "to_physical"):
        if len(native) < _FEWEST_FOR_ARROW or importlib.util.find_spec("pyarrow") is None:
            return None
        return partial(_polars_text, native)
    if column.is_pandas:
        is_arrow = getattr(native.dtype, "storage", None) == "pyarrow"
        native = native.array.__arrow_array__() if is_arrow else None
    if native is None or native.type.id not in _LAYOUTS:
        return None
    n_rows = len(native)
    return lambda start, stop: native if stop - start == n_rows else native[start:stop]


def _polars_text(series: Any, start: int, stop: int) -> Any:
    import polars
    import pyarrow

    # The first releases of Polars 1 lack CompatLevel, which exports text without a copy.
    level = getattr(polars, "CompatLevel", None)
    in_place = {"compat_level": level.newest()} if level else {}
    chunks = series.slice(start, stop - start).cast(str).get_chunks()
    return pyarrow.chunked_array([chunk.to_arrow(**in_place) for chunk in chunks])


def each_chunk(chunked: Any) -> Iterator[tuple[Chunk, slice]]:
    """Yield each chunk with the slice of rows that it covers. The caller keeps the array alive."""
    done = 0
    for array in getattr(chunked, "chunks", (chunked,)):
        if (n_rows := len(array)) == 0:
            continue
        validity, cells, *texts = array.buffers()
        buffers = [(0, 0) if text is None else (text.address, text.size) for text in texts]
        chunk = Chunk(
            _LAYOUTS[array.type.id],
            array.offset,
            0 if validity is None else validity.address,
            cells.address,
            np.array(buffers, np.int64).reshape(-1, 2),
        )
        yield chunk, slice(done, done + n_rows)
        done += n_rows


@inlined
def is_null_at(chunk: Chunk, row: int) -> bool:
    index = chunk.first + row
    if chunk.validity == 0:
        return False
    return not read_at(chunk.validity + (index >> 3), 0, np.uint8) >> (index & 7) & 1


@inlined
def find_text(chunk: Chunk, row: int) -> tuple[Any, Any, Any]:
    """Return a cell's address and length, and the address up to which memory can be read.

    The length is negative if the cell lies outside its buffer.
    """
    layout, buffers = chunk.layout, pointer(chunk.buffers, 0)
    cell, buffer = chunk.cells + (chunk.first + row) * layout, np.int64(0)
    if layout == _VIEW_BYTES:
        length = np.int64(read_at(cell, 0, np.int32))
        if length <= _MOST_INLINE:
            return cell + 4, length, cell + _VIEW_BYTES
        buffer = np.int64(read_at(cell + 8, 0, np.int32))
        start = np.int64(read_at(cell + 12, 0, np.int32))
    elif layout == 8:
        start = read_at(cell, 0, np.int64)
        length = read_at(cell + 8, 0, np.int64) - start
    else:
        start = np.int64(read_at(cell, 0, np.int32))
        length = read_at(cell + 4, 0, np.int32) - start
    if 0 <= buffer < len(chunk.buffers) and 0 <= start <= buffers[2 * buffer + 1] - length:
        return buffers[2 * buffer] + start, length, buffers[2 * buffer] + buffers[2 * buffer + 1]
    return cell, np.int64(-1), cell
