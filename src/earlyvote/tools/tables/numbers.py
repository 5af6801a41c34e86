"""Reading cells as numbers, with one decimal mark for the whole file."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from earlyvote.tools.tables.spelling import ANY_NUMBER, BOOLEANS, MISSING, number_pattern
from earlyvote.tools.tables.table import FileColumn, TableError, as_mask

_MARK_NAMES = {".": "point", ",": "comma"}
OR_EMPTY = "Correct it, or leave the cell empty if it is missing."


class NumberReader:
    """Reads one file's chunks. The first number that fits only one decimal mark sets the mark."""

    def __init__(self, decimal: str | None, points_may_group: bool) -> None:
        self._mark, self._points_may_group = decimal, points_may_group
        self._reason = f"--decimal says that the mark is {decimal!r}"

    def find_decimal_mark(self, columns: Iterable[FileColumn]) -> None:
        """Look for the decimal mark in these columns. Call this before reading any of them."""
        if self._mark is not None:
            return
        doubtful: dict[str, str] = {}
        for column in columns:
            if not (column.is_text and _has_any(column.cells, b".,")):
                continue
            text = _tidy(column)
            fits = {mark: _matches(text, number_pattern(mark)) for mark in _MARK_NAMES}
            if (telling := fits["."] != fits[","]).any():
                index = int(telling.argmax())
                self._mark, self._reason = "." if fits["."][index] else ",", column.cite(index)
                return
            for mark in _MARK_NAMES:
                if (either := fits[mark] & as_mask(pc.match_substring(text, mark))).any():
                    doubtful.setdefault(mark, column.cite(int(either.argmax())))
        if "," in doubtful or (doubtful and self._points_may_group):
            raise TableError(
                f"{doubtful.get(',') or doubtful['.']}, whose separator could mark decimals or "
                "thousands. Give the decimal mark: --decimal point or --decimal comma."
            )
        if doubtful:
            self._mark, self._reason = ".", doubtful["."]

    def read(self, column: FileColumn, way_out: str = OR_EMPTY) -> NDArray[np.floating]:
        """Return floats, with NaN for missing values."""
        if not column.is_text:
            return _read_typed(column)
        self.find_decimal_mark([column])
        numbers = None if column.stored is not None else self._cast(column.cells)
        if numbers is None:
            numbers = self._cast(text := _tidy(column))
        if numbers is None:
            numbers = self._read_grouped(column, text, way_out)
        if column.stored is not None:
            numbers = pc.coalesce(column.stored, numbers)
        return np.asarray(numbers)

    def read_amounts(self, column: FileColumn, way_out: str = "") -> NDArray[np.float64]:
        """Read a column that needs a finite number in every row, such as a target or an offset."""
        if not (column.is_text or holds_numbers(column.cells.type)):
            column = replace(column, cells=column.text())  # So that the error cites a cell.
        floats = self.read(column, f"Correct it, or delete the row.{way_out}").astype(np.float64)
        if (wrong := ~np.isfinite(floats)).any():
            index = int(wrong.argmax())
            place = f"row {column.rows[index]}, column {column.name!r}"
            raise TableError(
                f"{f'{place} has no value' if np.isnan(floats[index]) else column.cite(index)}, "
                "but every row needs a finite number there. Correct it, or delete the row."
            )
        return floats

    def _cast(self, text: pa.Array) -> pa.Array | None:
        """Return the cells as floats, or None if any is not a plain number."""
        if self._mark == ",":
            if _has_any(text, b"."):
                return None
            text = pc.replace_substring(text, ",", ".")
        try:
            text[:64].cast(pa.float64())  # A cast that fails is slow, so try a few cells first.
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            return None

    def _read_grouped(self, column: FileColumn, text: pa.Array, way_out: str) -> pa.Array:
        """Read numbers that may have thousands separators, and refuse any other text."""
        mark = self._mark or "."
        if (wrong := ~_matches(text, number_pattern(mark)) & as_mask(text.is_valid())).any():
            index = int(wrong.argmax())
            if _matches(text[index : index + 1], ANY_NUMBER)[0]:
                raise TableError(
                    f"{column.cite(index)}, which is not a number with a decimal "
                    f"{_MARK_NAMES[mark]}, and {self._reason}. Write all numbers one way, or give "
                    "the right --decimal."
                )
            raise TableError(f"{column.cite(index)}, which is not a number. {way_out}")
        bare = pc.replace_substring_regex(text, f"[^0-9A-Za-z+{mark}-]", "")
        return pc.replace_substring(bare, ",", ".").cast(pa.float64())


def find_numbers(column: FileColumn) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return two masks: the cells that are numbers, with either mark, and those of other text."""
    text = _tidy(column)
    numbers = _matches(text, ANY_NUMBER)
    words = as_mask(text.is_valid()) & ~numbers
    return numbers if column.stored is None else numbers | as_mask(column.stored.is_valid()), words


def holds_numbers(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


def in_own_type(column: FileColumn, floats: NDArray[np.floating]) -> NDArray[Any]:
    """Return the column's own integers or booleans if it has no nulls, and else ``floats``."""
    kind = column.cells.type
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return np.asarray(column.cells) if is_whole and not column.cells.null_count else floats


def as_written(column: FileColumn, floats: NDArray[np.floating]) -> NDArray[Any]:
    """Like `in_own_type`, but text also becomes integers or booleans, as pandas would read it."""
    if column.is_text and not np.isnan(floats).any():
        for pattern, dtype in ((r"^[+-]?\d{1,15}$", np.int64), ("(?i)^(true|false)$", np.bool_)):
            if pc.all(pc.match_substring_regex(column.text(), pattern)).as_py():
                return floats.astype(dtype)
    return in_own_type(column, floats)


def _read_typed(column: FileColumn) -> NDArray[np.floating]:
    cells = column.cells
    if not holds_numbers(cells.type):
        raise TableError(f"column {column.name!r} holds {cells.type}, but must hold numbers.")
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string())  # Arrow's direct cast can miss the nearest float.
    # A model's steps compute in the precision that they are given, so float32 stays as it is.
    return np.asarray(cells if cells.type == pa.float32() else cells.cast(pa.float64(), safe=False))


def _tidy(column: FileColumn) -> pa.Array:
    """Normalise text for parsing. Missing values and cells stored as numbers become null."""
    text = column.text()
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    lower = pc.ascii_lower(text)
    skipped = pc.is_in(lower, pa.array(sorted(MISSING), text.type))
    if column.stored is not None:
        skipped = pc.or_(skipped, column.stored.is_valid())
    if _has_any(lower, b"us"):
        for word, value in BOOLEANS.items():
            text = pc.if_else(pc.equal(lower, word), pa.scalar(str(value), text.type), text)
    return pc.if_else(skipped, pa.scalar(None, text.type), text)


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return as_mask(pc.match_substring_regex(text, pattern))


def _has_any(text: pa.Array, wanted: bytes) -> bool:
    """Search the array's whole buffer for any of these bytes. Sliced-off cells may match too."""
    content = bytes(text.buffers()[2] or b"")
    return any(byte in content for byte in wanted)
