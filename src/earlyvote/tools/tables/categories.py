"""Reading cells as the categories or labels that a model knows."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from earlyvote.inputs.numbers import is_missing
from earlyvote.tools.tables.names import fold, listing
from earlyvote.tools.tables.spelling import BOOLEANS, MISSING, is_number
from earlyvote.tools.tables.table import FileColumn, TableError

_UNKNOWN = object()


class CategoryReader:
    """Reads one column's chunks. Known categories are matched first, so "NA" can be one."""

    def __init__(self, values: Sequence[Any], decimal: str | None, blank: Any = np.nan) -> None:
        self._known = [value for value in values if not is_missing(value)]
        self._missing = blank
        self._is_all_text = all(isinstance(value, str) for value in self._known)
        self._takes_text = self._is_all_text or any(isinstance(v, str) for v in self._known)
        self._decimal, self._has_warned = decimal, False
        self._exact = {str(value).strip(): value for value in self._known}
        # A float32 is written with fewer digits than the float64 that it equals.
        with np.errstate(over="ignore"):
            narrow = [v for v in self._known if isinstance(v, float) and float(np.float32(v)) == v]
        self._exact = {str(np.float32(value)): value for value in narrow} | self._exact
        self._loose: dict[Any, Any] = {}
        for value in self._known:
            key = loose_key(str(value), ".")
            self._loose[key] = _UNKNOWN if key in self._loose else value

    def read(self, column: FileColumn) -> Any:
        """Return the model's own value for each cell. Unknown values are passed to the model."""
        values, picks = self._look_up(column)
        if self._missing is not None and self._is_all_text:  # Models read codes far faster.
            return pd.Categorical(np.array(values, object)).take(picks)
        if self._takes_text or self._missing is None:
            return np.fromiter(values, object, len(values)).take(picks)
        # Keep integers as integers unless a cell is missing, since floats round long codes.
        return np.array(values if (picks < 0).any() else values[:-1]).take(picks)

    def read_typed(self, column: FileColumn) -> Any:
        """Return a pandas Categorical that lists the model's categories, then any unknown ones."""
        values, picks = self._look_up(column)
        listed = dict.fromkeys([*self._known, *(v for v in values if not is_missing(v))])
        places = {value: place for place, value in enumerate(listed)}
        codes = np.array([places.get(value, -1) for value in values])
        return pd.Categorical.from_codes(codes[picks], list(listed))

    def _look_up(self, column: FileColumn) -> tuple[list[Any], NDArray[np.integer]]:
        texts, picks = distinct_texts(column)
        values = [self._find(text) for text in texts]
        for place, (text, value) in enumerate(zip(texts, values, strict=True)):
            if value is _UNKNOWN:
                values[place] = self._read_unknown(text, column, picks, place)
        return [*values, self._missing], picks

    def _find(self, text: str) -> Any:
        if text in self._exact:
            return self._exact[text]
        if text and (key := loose_key(text, self._decimal)) in self._loose:
            return self._loose[key]
        return self._missing if text.lower() in MISSING else _UNKNOWN

    def _read_unknown(
        self, text: str, column: FileColumn, picks: NDArray[np.integer], place: int
    ) -> Any:
        """Return the value to pass for an unknown category. Refuse text where numbers are due."""
        key = text if self._takes_text else loose_key(text, self._decimal)
        is_refused = not (self._takes_text or isinstance(key, Decimal))
        if is_refused or (self._known and not self._has_warned):
            cause = (
                f"{column.cite(int(np.argmax(picks == place)))}, which the model does not know. "
                f"It knows {listing(self._known)}."
            )
            if is_refused:
                raise TableError(cause)
            warnings.warn(
                f"R{cause[1:]} Other unknown values in this column are not reported.", stacklevel=1
            )
            self._has_warned = True
        return text if self._takes_text else float(key)


def distinct_texts(column: FileColumn) -> tuple[list[str], NDArray[np.integer]]:
    """Return the column's distinct texts, and each cell's index among them, or -1 for null."""
    distinct, picks = distinct_cells(column)
    coded = distinct.text().dictionary_encode()
    if len(coded.dictionary) < len(distinct.cells):  # Some differed only in surrounding spaces.
        picks = np.append(coded.indices.fill_null(-1), -1)[picks]
    return coded.dictionary.to_pylist(), picks


def distinct_cells(column: FileColumn) -> tuple[FileColumn, NDArray[np.integer]]:
    """Like `distinct_texts`, but return the cells as they are stored, in order of appearance."""
    cells = column.cells
    if pa.types.is_dictionary(cells.type):  # Its dictionary may list the values of other chunks.
        coded = cells.indices.dictionary_encode()
        distinct = cells.dictionary.take(coded.dictionary)
    else:
        try:
            coded = cells.dictionary_encode()
        except pa.ArrowNotImplementedError:
            coded = column.text().dictionary_encode()
        distinct = coded.dictionary
    return replace(column, cells=distinct, stored=None), np.asarray(coded.indices.fill_null(-1))


def loose_key(text: str, decimal: str | None) -> Any:
    """Return a key under which 7, 7.0 and 007 are equal, as are TRUE and 1, and "Ab" and "aB"."""
    text = fold(text)
    if text in BOOLEANS:
        return Decimal(BOOLEANS[text])
    if not is_number(text):
        return text
    if decimal is None and "," in text:  # Before three digits, a comma may separate thousands.
        decimal = "," if len(text.rpartition(",")[2]) != 3 else None
    if decimal is not None:
        text = text.replace("." if decimal == "," else ",", "").replace(decimal, ".")
    try:
        return Decimal(text)
    except InvalidOperation:
        return text
