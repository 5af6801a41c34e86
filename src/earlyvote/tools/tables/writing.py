"""Writing chunks of columns as CSV, JSON Lines or Parquet."""

import contextlib
import gzip
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earlyvote.support.atomic import STANDARD_OUTPUT, naming_errors, replacing
from earlyvote.tools.tables.spelling import ANY_NUMBER

Write = Callable[[list[Any]], None]
"""Takes one Arrow array for each column. Call it at least once: the first call sets the types."""

# Text that a spreadsheet would run as a formula. A lone sign is a common label, and is harmless.
_FORMULA = "^[\t\r]|^\\s*[=+\\-@\uff1d\uff0b\uff0d\uff20](?s:.)"
# A spreadsheet may split a cell at any of these characters, and run what follows as a formula.
_NEEDS_QUOTES = '[",;\t\r\n]'
_UNWRITTEN = {".xlsx", ".xls", ".ods", ".json", ".html", ".feather", ".zip", ".ev"}


def why_unwritable(path: str) -> str | None:
    """Return an error message if the file's extension names a format that cannot be written."""
    if (suffix := _suffix(path)) in _UNWRITTEN:
        return (
            f"Cannot write {suffix} files. End the name in .csv, .tsv, .jsonl, .csv.gz or .parquet."
        )
    return None


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_output(path: str | None, names: list[str], raw: bool) -> Iterator[Write]:
    """Yield a function that writes chunks, to standard output or atomically to a file."""
    suffix = _suffix(path or "")
    with contextlib.ExitStack() as stack:
        file: Any = sys.stdout.buffer if path is None else stack.enter_context(replacing(path))
        if (path or "").lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        if suffix in (".parquet", ".pq"):
            yield _parquet_writer(file, names, stack)
        elif suffix in (".jsonl", ".ndjson"):
            yield partial(_write_json_lines, file, names)
        else:
            write = _text_writer(file, names, "\t" if suffix == ".tsv" else ",", raw)
            yield naming_errors(STANDARD_OUTPUT)(write) if path is None else write


def _parquet_writer(file: Any, names: list[str], stack: contextlib.ExitStack) -> Write:
    import pyarrow.parquet

    writer = None

    def write(columns: list[Any]) -> None:
        nonlocal writer
        plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in columns]
        table = pa.table(plain, names)
        if writer is None:
            coded = [name for name in names if _suits_dictionary(table[name])]
            writer = pyarrow.parquet.ParquetWriter(file, table.schema, use_dictionary=coded)
            stack.enter_context(writer)
        if table.schema != writer.schema:
            table = pa.table(
                list(map(_with_type, table.columns, writer.schema)), writer.schema.names
            )
        writer.write_table(table)

    return write


def _with_type(column: Any, field: Any) -> Any:
    """Convert to the type that the first chunk set. In JSON Lines, an ID's type can change."""
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    are_numbers = {column.type, field.type} <= {pa.int64(), pa.float64()}
    if column.type == field.type or field.type == pa.string() or are_numbers:
        with contextlib.suppress(pa.ArrowInvalid):  # Arrow refuses to change a number's value.
            return column.cast(field.type)
    raise ValueError(
        f"The column {field.name!r} begins as {field.type}, and later holds {column.type}. A "
        "Parquet column has one type: write .jsonl or .csv, or give the column one type."
    )


def _suits_dictionary(column: Any) -> bool:
    """A dictionary of floats only costs time, unless they repeat as a forest's shares do."""
    return column.type != pa.float64() or len(column[:4096].unique()) <= 1024


def _write_json_lines(file: Any, names: list[str], columns: list[Any]) -> None:
    # JSON has no NaN or infinity, so write null.
    finite = [
        pc.if_else(pc.is_finite(c), c, None) if pa.types.is_floating(c.type) else c for c in columns
    ]
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    file.write("".join(encode(row) + "\n" for row in pa.table(finite, names).to_pylist()).encode())


def _text_writer(file: Any, names: list[str], delimiter: str, raw: bool) -> Write:
    # The header is written with the first chunk, so a run that fails at once prints nothing.
    header = [_lines([pa.array([name]) for name in names], delimiter, raw)]

    def write(columns: list[Any]) -> None:
        lines = _lines(columns, delimiter, raw)
        left = memoryview(header.pop() + lines if header else lines)
        while left:  # Under `python -u`, one call may write only some of the bytes.
            left = left[file.write(left) :]
        file.flush()

    return write


def _lines(columns: list[Any], delimiter: str, raw: bool) -> bytes:
    """Format rows as CSV, quoting only the cells that need it.

    Arrow's own writer quotes either all text or none, and needless quotes hinder `cut` and `grep`.
    """
    if len(columns[0]) == 0:
        return b""
    # In a single column, quote empty cells: CSV readers skip blank lines.
    lines = _with_ending(columns[-1], "\n", raw, blank='""' if len(columns) == 1 else "")
    if before := [_cells(column, raw) for column in columns[:-1]]:
        lines = pc.binary_join_element_wise(*before, lines, delimiter)
    # A new Arrow array stores its strings end to end, so its buffer is the finished text.
    ends = np.frombuffer(lines.buffers()[1], np.int32, len(lines) + 1, 4 * lines.offset)
    return bytes(lines.buffers()[2][ends[0] : ends[-1]])


def _with_ending(column: Any, end: str, raw: bool, blank: str = "") -> Any:
    """Format each cell, and append ``end``. Empty cells are written as ``blank``."""
    if pa.types.is_dictionary(column.type):
        return _with_ending(column.dictionary, end, raw, blank).take(column.indices)
    text = _cells(column, raw)
    if blank:
        text = pc.if_else(pc.equal(text, ""), blank, text)
    return pc.binary_join_element_wise(text, "", end)


def _cells(column: Any, raw: bool) -> Any:
    if pa.types.is_dictionary(column.type):
        return _cells(column.dictionary, raw).take(column.indices)
    if pa.types.is_integer(column.type):
        return column.cast(pa.string()).fill_null("")
    if column.type in (pa.float32(), pa.float64()):
        return _float_cells(column.cast(pa.float64()))
    if not (column.type in (pa.string(), pa.large_string()) or pa.types.is_temporal(column.type)):
        # Use Python's spelling. Arrow would write True as true and 1.0 as 1, and fail on a UUID.
        column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()])
    text = column.cast(pa.string()).fill_null("")
    if not raw and (risky := pc.match_substring_regex(text, _FORMULA)).true_count:
        risky = pc.and_not(risky, pc.match_substring_regex(text, ANY_NUMBER))
        text = pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
    if (special := pc.match_substring_regex(text, _NEEDS_QUOTES)).true_count:
        doubled = pc.replace_substring(text, '"', '""')
        text = pc.if_else(special, pc.binary_join_element_wise('"', doubled, '"', ""), text)
    return text


def _float_cells(column: Any) -> Any:
    """Spell floats as Python does. Python itself is called only where Arrow's spelling differs.

    Both write the fewest digits that identify the number. But Arrow drops the ".0" of a whole
    number, and has other limits for switching to an exponent.
    """
    numbers = np.asarray(column)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(numbers)
        differs = ~((sizes >= 1e-4) & (sizes < 1e9)) | (sizes == np.floor(sizes))
    differs &= np.asarray(column.is_valid())
    if not differs.any():
        return column.cast(pa.string()).fill_null("")
    bits, picks = np.unique(numbers[differs].view(np.int64), return_inverse=True)
    spelled = pa.array(list(map(repr, bits.view(np.float64).tolist()))).take(picks)
    text = pc.if_else(differs, None, column).cast(pa.string()).fill_null("")
    return pc.replace_with_mask(text, pa.array(differs), spelled)
