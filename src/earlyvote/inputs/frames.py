"""One interface to pandas, Polars and Arrow frames, whose columns keep their own dtypes."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.containers import frame_library
from earlyvote.inputs.layouts import has_plain_layout, has_wide_integers, in_plain_layout


class Frame:
    """A user's frame. Splitting it into columns is slow, so that is avoided for plain numbers.

    Attributes
    ----------
    native : the frame itself
    library : {"pandas", "polars", "pyarrow", "numpy"}
    names : list
    """

    def __init__(self, native: Any, library: str) -> None:
        self.native, self.library = native, library
        names = native.columns if library in ("pandas", "polars") else native.column_names
        self.names: list[Hashable] = names.tolist() if library == "pandas" else names

    @cached_property
    def columns(self) -> list[Column]:
        if self.library == "pandas":
            return [Column(series) for _, series in self.native.items()]
        is_polars = self.library == "polars"
        return list(map(Column, self.native.get_columns() if is_polars else self.native.columns))

    @cached_property
    def dtypes(self) -> list[Any]:
        """The library's own dtypes. pandas is slow to list them, so they are cached."""
        return list(self.native.dtypes.values if self.library == "pandas" else self.native.dtypes)

    @cached_property
    def plain_types(self) -> set[str]:
        """The names of the columns' dtypes if all are plain numbers, or else an empty set."""
        if self.library == "pandas":  # Narwhals would take longer than predicting one row.
            dtypes = self.dtypes
            is_plain = all(isinstance(d, np.dtype) and d.kind in "fiub" for d in dtypes)
            return {dtype.type.__name__ for dtype in set(dtypes)} if is_plain else set()
        if self.library == "polars":
            one_each = {type(dtype): place for place, dtype in enumerate(self.dtypes)}
            columns = [Column(self.native.to_series(place)) for place in one_each.values()]
            is_plain = all(column.kind in NUMBER_KINDS for column in columns)
            return {column.type_name for column in columns if is_plain}
        return set()

    @property
    def has_plain_layout(self) -> bool:
        """Whether `in_plain_layout` would return the frame unchanged."""
        if self.library == "pandas":
            return all(map(has_plain_layout, self.dtypes))
        if self.library == "polars":
            return not has_wide_integers(self.dtypes)
        return self.library != "pyarrow" or in_plain_layout(self.native) is self.native

    @property
    def is_float32(self) -> bool:
        if self.plain_types:
            return self.plain_types == {"float32"}
        return all(column.type_name == "float32" for column in self.columns)

    @cached_property
    def holds_numbers(self) -> bool:
        """Whether the dtypes alone show that every cell is a number or missing."""
        return bool(self.plain_types) or all(column.holds_numbers for column in self.columns)

    def select(self, places: Sequence[int]) -> Any:
        """Return the columns at the positions ``places``, as a frame of the same library."""
        if self.library == "pandas":
            return self.native.take(places, axis=1)
        if self.library != "polars":
            return self.native.select(places)
        if len(set(places)) == len(places):
            return self.native[:, places]
        # Polars does not allow duplicate column names.
        return type(self.native)({str(i): self.native.to_series(p) for i, p in enumerate(places)})

    def part(self, start: int, stop: int) -> Any:
        """Return a range of rows as a frame of the same library."""
        if stop - start == self.native.shape[0]:
            return self.native
        if self.library == "pandas":
            return self.native.iloc[start:stop]
        return self.native.slice(start, stop - start)


def as_frame(X: object) -> Frame | None:
    """Wrap ``X`` in a `Frame`, or return None if it is not a frame."""
    return None if (library := frame_library(X)) is None else Frame(X, library)


def split_columns(X: Any) -> list[Column]:
    """Return the columns of a frame or of a 2-D array."""
    return list(map(Column, X.T)) if (frame := as_frame(X)) is None else frame.columns


@np.errstate(all="ignore")
def as_one_array(X: Any, dtype: type | None = None) -> NDArray[Any]:
    """Convert a frame to an array as scikit-learn's ``check_array`` does, but without its checks.

    The frame's own library does the work, so that numbers are rounded as for the original model.
    """
    if frame_library(X) == "pandas":
        dtypes = X.dtypes.tolist()
        if not all(has_plain_layout(dtype, keeps_dictionaries=False) for dtype in dtypes):
            X = _without_dictionaries(X, dtype)
            dtypes = X.dtypes.tolist()
        is_numpy = [isinstance(d, np.dtype) for d in dtypes]
        is_early = (
            d.kind == "b" or (d.kind in "fiu" and not plain and not hasattr(d, "subtype"))
            for d, plain in zip(dtypes, is_numpy, strict=True)
        )
        if any(is_early):  # Booleans and nullable numbers are first converted column by column.
            if all(is_numpy):
                common = np.result_type(*dtypes)
            else:
                has_objects = any(c.kind in ("text", "object") for c in split_columns(X))
                common = np.dtype(object if has_objects else np.float64)
            X = X.astype(common if dtype is None else dtype)
            return np.asarray(X, dtype)
        if not all(is_numpy):
            X = _without_categories(X)
        return np.asarray(X, dtype)
    X = in_plain_layout(X, keeps_dictionaries=False)
    if dtype is object and frame_library(X) == "polars" and _has_times_among_numbers(X):
        return np.column_stack([column.cells().astype(object) for column in split_columns(X)])
    array = np.asarray(X, dtype)
    return _with_decimals(array, X) if dtype is object and frame_library(X) == "polars" else array


def _without_dictionaries(X: Any, dtype: type | None) -> Any:
    """Decode Arrow dictionaries, whose nulls pandas cannot convert to numbers.

    Integer columns with nulls are converted to floats here, since pandas 2.2.0 cannot do that.
    """
    X = in_plain_layout(X, keeps_dictionaries=False)
    if dtype is None and not any(column.kind in ("text", "object") for column in split_columns(X)):
        dtype = np.float64  # The common dtype of nullable numbers.
    if dtype is np.float32 or dtype is np.float64:
        for place, column in enumerate(split_columns(X)):
            if column.kind == "integer" and column.native.hasnans:
                X.isetitem(place, column.numbers(dtype))
    return X


def _has_times_among_numbers(X: Any) -> bool:
    """Whether Polars would fail to join the columns, or would turn their times into numbers."""
    columns = split_columns(X)
    others = [c for c in columns if c.type_name not in ("date", "datetime", "duration")]
    return 0 < len(others) < len(columns) and all(c.kind in NUMBER_KINDS for c in others)


def _with_decimals(array: NDArray[Any], X: Any) -> NDArray[Any]:
    """Restore the decimals that Polars converted to floats, which an encoder would not match."""
    for place, column in enumerate(split_columns(X)):
        if column.type_name == "decimal":
            is_present = ~np.asarray(column.native.is_null())
            array[is_present, place] = column.cells()[is_present]
    return array


def _without_categories(X: Any) -> Any:
    """Convert integer and boolean categories with missing values to floats.

    If all columns are integers, pandas would turn a missing category into the smallest integer.
    """
    X = X.copy(deep=False)
    for place, dtype in enumerate(X.dtypes.tolist()):
        is_whole = hasattr(dtype, "categories") and dtype.categories.dtype.kind in "iub"
        if is_whole and (column := X.iloc[:, place]).hasnans:
            X.isetitem(place, column.astype(np.float64))
    return X


def is_all_sparse(X: Any) -> bool:
    """Whether ``X`` is a frame that scikit-learn treats as a sparse matrix."""
    if frame_library(X) != "pandas" or X.shape[1] == 0:
        return False
    return all(getattr(dtype, "fill_value", None) == 0 for dtype in X.dtypes.tolist())
