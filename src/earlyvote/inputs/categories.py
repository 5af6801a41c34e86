"""Columns of categories or text, read as codes."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.numbers import is_null, to_floats
from earlyvote.inputs.rows import Rows, is_instance

Coder = Callable[[list[Any], NDArray[np.integer]], NDArray[np.float64]]
"""Takes what `factorise` gives, and gives the code of each of the values."""


def is_missing(value: Any) -> bool:
    return is_null(value) or value != value


def split_columns(X: Any) -> list[Any]:
    """Give the columns of an array, or of a pandas, Polars or Arrow table."""
    if isinstance(X, np.ndarray):
        return list(X.T)
    if hasattr(X, "iloc"):
        return [series for _, series in X.items()]
    return list(X.get_columns() if hasattr(X, "get_columns") else X.columns)


def kinds_of_columns(frame: Any) -> list[str]:
    """Say whether each column's type is "number", "category" or "text"."""
    dtypes = frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types
    kinds = []
    for name in (str(getattr(dtype, "name", dtype)).lower() for dtype in dtypes):
        is_text = name.startswith(("str", "object", "large_string"))
        is_category = name.startswith(("categor", "enum", "dictionary"))
        kinds.append("category" if is_category else "text" if is_text else "number")
    return kinds


def cells_of(column: Any) -> NDArray[Any]:
    """Give a column as an array: of numbers if it is plainly that, and otherwise of objects."""
    if isinstance(column, np.ndarray):
        return column
    if hasattr(column, "iloc"):
        is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub"
        return np.asarray(column.to_numpy(None if is_plain else object))
    kind = str(column.dtype if hasattr(column, "dtype") else column.type).lower()
    has_nulls = column.null_count() if callable(column.null_count) else column.null_count
    if kind.startswith(("float", "double")) or (kind.startswith(("int", "uint")) and not has_nulls):
        return np.asarray(column)
    cells = column.to_list() if hasattr(column, "to_list") else column.to_pylist()
    return np.fromiter(cells, object, len(cells))


def factorise(column: Any) -> tuple[list[Any], NDArray[np.integer]]:
    """Give values, which end with None, and each cell's place among them. Some may be unused."""
    kind = str(getattr(column, "dtype", None) or column.type).lower()
    if hasattr(column, "iloc") and kind == "category":
        return [*column.array.categories.tolist(), None], column.array.codes
    if hasattr(column, "iloc") and kind.startswith("str"):
        picks, values = column.factorize()
        return [*values.tolist(), None], picks
    if is_instance(column, "polars", "Series") and kind.startswith(("str", "categor", "enum")):
        if not kind.startswith("enum"):
            text = column.cast(str)
            column = text.cast(sys.modules["polars"].Enum(text.drop_nulls().unique().sort()))
        picks = column.to_physical().cast(int).fill_null(-1).to_numpy()
        return [*column.dtype.categories.to_list(), None], picks
    if hasattr(column, "dictionary_encode") and kind.startswith(("str", "large_str", "dict")):
        coded = column.combine_chunks() if hasattr(column, "chunks") else column
        coded = coded.dictionary_encode()
        return [*coded.dictionary.to_pylist(), None], coded.indices.cast("int64").fill_null(
            -1
        ).to_numpy()
    return _factorise_cells(cells_of(column))


def _factorise_cells(cells: NDArray[Any]) -> tuple[list[Any], NDArray[np.integer]]:
    if cells.dtype.kind in "fiu" and len(cells) > 256 and 0 <= cells.min() <= cells.max() < 256:
        picks = cells.astype(np.intp)
        if (picks == cells).all():
            return [*range(picks.max() + 1), None], picks
    if cells.dtype.kind in "fiubU":
        distinct, picks = np.unique(cells, return_inverse=True)
        return [*distinct.tolist(), None], picks
    places: dict[Any, int] = {}
    try:
        found = [places.setdefault(cell, len(places)) for cell in cells.tolist()]
    except TypeError as error:
        raise TypeError(f"A column holds a value that is not a category: {error}.") from None
    return [*places, None], np.array(found, np.intp)


def find_codes(
    values: list[Any], known: list[Any], column: Any, unseen: float
) -> NDArray[np.float64]:
    """Give each value's place among ``known``: NaN if it is missing, and else maybe ``unseen``."""
    places = {value: place for place, value in enumerate(known)}
    kinds = {isinstance(value, str) for value in known}
    for value in values:
        if kinds == {not isinstance(value, str)} and not is_missing(value):
            raise ValueError(
                f"Column {column!r} holds {value!r}, but was fitted on values such as "
                f"{known[0]!r}. Text never equals a number: give it the type that it had."
            )
    return np.array([np.nan if is_missing(v) else places.get(v, unseen) for v in values], float)


class CodedRows(Rows):
    """Rows in which some columns become codes."""

    def __init__(self, rows: Rows, coders: Mapping[int, Coder]) -> None:
        super().__init__(rows.X, rows.columns)
        self.names, self._coders, self._columns = rows.names, coders, split_columns(rows.X)

    @property
    def float_type(self) -> type:
        return np.float64

    def _cells(self, start: int, stop: int) -> Any:
        table, place = np.empty((self.columns.count, stop - start)), self._place(start)
        for index, column in enumerate(self._columns):
            if stop - start < self.n_rows:
                column = getattr(column, "iloc", column)[start:stop]
            if index in self._coders:
                values, picks = factorise(column)
                table[index] = self._coders[index](values, picks)[picks]
            else:
                here = lambda row, _, index=index: place(row, index)  # noqa: E731
                table[index] = to_floats(cells_of(column)[:, None], np.float64, here)[:, 0]
        return table.T
