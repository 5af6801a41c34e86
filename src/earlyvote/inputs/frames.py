"""Frames of any library, as columns that keep their own types. Narwhals says what those are."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import listed
from earlyvote.inputs.containers import frame_library

Kind = Literal["float", "integer", "boolean", "category", "text", "object", "other"]
_NUMPY_KINDS: dict[str, Kind] = {
    **dict.fromkeys("iu", "integer"),
    **dict.fromkeys("UST", "text"),
    "f": "float",
    "b": "boolean",
    "O": "object",
}


class Factors(NamedTuple):
    """A column as distinct values, and an index into them for each cell."""

    values: list[Any]
    """Some may be unused. The last is how the column spells "missing", and its index is -1."""
    codes: NDArray[np.integer]


class Column:
    """One column: a NumPy array, or a series of pandas, Polars or Arrow."""

    def __init__(self, native: Any) -> None:
        self.native, self.is_pandas = native, hasattr(native, "iloc")
        dtype = getattr(native, "dtype", None)
        self._numpy_type = dtype if isinstance(dtype, np.dtype) else None

    @cached_property
    def _series(self) -> Any:
        import narwhals.stable.v2 as narwhals  # Slow to import, and arrays do without it.

        if type(self.native).__module__.startswith("pyarrow") and not hasattr(
            self.native, "chunks"
        ):
            import pyarrow

            return narwhals.from_native(pyarrow.chunked_array([self.native]), series_only=True)
        return narwhals.from_native(self.native, series_only=True)

    @cached_property
    def kind(self) -> Kind:
        if self._numpy_type is not None:
            return _NUMPY_KINDS.get(self._numpy_type.kind, "other")
        return _kind_of(self._series.dtype)

    @property
    def is_float32(self) -> bool:
        if self._numpy_type is not None:
            return bool(self._numpy_type == np.float32)
        return str(self._series.dtype) == "Float32"

    @property
    def null(self) -> Hashable:
        """What a null becomes on its way to scikit-learn, which tells None, NaN and NA apart."""
        if self.is_pandas:
            is_number = self.kind in ("float", "integer", "boolean")
            return np.nan if is_number else getattr(self.native.dtype, "na_value", np.nan)
        return np.nan if self.kind in ("float", "integer") else None

    def part(self, start: int, stop: int) -> "Column":
        if stop - start == len(self.native):
            return self
        part = Column((self.native.iloc if self.is_pandas else self.native)[start:stop])
        part.kind = self.kind
        return part

    def cells(self) -> NDArray[Any]:
        """Give an array: of numbers if the column is plainly that, and otherwise of objects."""
        if isinstance(self.native, np.ndarray):
            return self.native
        if self.is_pandas:
            is_plain = self._numpy_type is not None and self._numpy_type.kind in "fiub"
            return np.asarray(self.native.to_numpy(None if is_plain else object))
        is_whole = self.kind in ("integer", "boolean") and not self._series.null_count()
        if self.kind == "float" or is_whole:
            return np.asarray(self._series.to_numpy())
        return np.fromiter(self._series.to_list(), object, len(self.native))

    def numbers(self, dtype: type) -> NDArray[Any]:
        """Give `cells`, with NaN for the nulls among numbers, so that none is an object."""
        if self._numpy_type is not None or self.kind not in ("float", "integer", "boolean"):
            return self.cells()
        if self.is_pandas:
            with np.errstate(all="ignore"):
                return np.asarray(self.native.to_numpy(dtype, na_value=np.nan))
        return np.asarray(self._series.to_numpy())

    def factorise(self) -> Factors:
        """Give the distinct values. For the type "category", the indices are the column's codes."""
        if self.kind not in ("category", "text") or self._numpy_type is not None:
            values, index = _factorise_cells(self.cells())
            if self._numpy_type is None:
                from_pandas = getattr(getattr(self.native, "dtype", None), "na_value", None)
                values = [self.null if v is None or v is from_pandas else v for v in values]
        # Narwhals has no word for codes, so each library is asked in its own.
        elif self.is_pandas:
            values, index = _factorise_pandas(self.native)
        elif hasattr(self.native, "dictionary_encode"):
            values, index = _factorise_arrow(self._series.to_native())
        else:
            values, index = _factorise_polars(self.native)
        return Factors([*values, self.null], index)


def _kind_of(dtype: Any) -> Kind:
    import narwhals.stable.v2 as narwhals

    if dtype.is_float():
        return "float"
    if dtype.is_integer():
        return "integer"
    if dtype in (narwhals.Categorical, narwhals.Enum):
        return "category"
    if dtype == narwhals.Boolean:
        return "boolean"
    return "text" if dtype == narwhals.String else "other"


def _factorise_pandas(series: Any) -> tuple[list[Any], NDArray[np.integer]]:
    if hasattr(series.array, "codes"):
        return series.array.categories.tolist(), series.array.codes
    if hasattr(getattr(series.dtype, "pyarrow_dtype", None), "index_type"):
        return _factorise_arrow(series.array.__arrow_array__())
    index, values = series.factorize()
    return values.tolist(), index


def _factorise_arrow(chunks: Any) -> tuple[list[Any], NDArray[np.integer]]:
    coded = chunks.combine_chunks().dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.cast("int64").fill_null(-1).to_numpy()


def _factorise_polars(series: Any) -> tuple[list[Any], NDArray[np.integer]]:
    import polars

    if series.dtype != polars.Enum:
        text = series.cast(str)
        series = text.cast(polars.Enum(text.drop_nulls().unique().sort()))
    index = series.to_physical().cast(int).fill_null(-1).to_numpy()
    return series.dtype.categories.to_list(), index


def _factorise_cells(cells: NDArray[Any]) -> tuple[list[Any], NDArray[np.integer]]:
    if cells.dtype.kind in "fiu" and len(cells) > 256 and 0 <= cells.min() <= cells.max() < 256:
        index = cells.astype(np.intp)  # Small whole numbers index themselves, with no sorting.
        if (index == cells).all():
            return list(range(index.max() + 1)), index
    if cells.dtype.kind in "fiubUmM":
        distinct, index = np.unique(cells, return_inverse=True)
        return listed(distinct), index
    places: dict[Any, int] = {}
    try:
        found = [places.setdefault(cell, len(places)) for cell in cells.tolist()]
    except TypeError as error:
        raise TypeError(f"A column holds a value that is not a category: {error}.") from None
    return list(places), np.array(found, np.intp)


class Frame:
    """Named columns of one length: a user's frame, or one that a pipeline's step has made.

    Attributes
    ----------
    names : list
    shape : (int, int)
    library : str
        Whose frame it is, or stands for.
    """

    def __init__(
        self, columns: Sequence[Column], names: Sequence[Hashable], n_rows: int, library: str
    ) -> None:
        self._columns, self.names, self.library = list(columns), list(names), library
        self.shape = n_rows, len(self.names)

    @property
    def columns(self) -> list[Column]:
        return self._columns

    @property
    def is_float32(self) -> bool:
        return all(column.is_float32 for column in self.columns)

    @property
    def is_plain(self) -> bool:
        """Whether it is known to hold only numbers, without a look at each column."""
        return False

    def select(self, places: Sequence[int]) -> "Frame":
        columns, names = [self.columns[p] for p in places], [self.names[p] for p in places]
        return Frame(columns, names, self.shape[0], self.library)

    def plain_numbers(self, start: int, stop: int, dtype: type) -> NDArray[Any] | None:
        """Give some rows as one array, if the library can do that quicker than column by column."""
        return None


class _NativeFrame(Frame):
    """A user's frame. Taking it apart is slow, so one of plain numbers is left whole."""

    def __init__(self, X: Any, library: str) -> None:
        self._native, self.library, self.shape = X, library, tuple(X.shape)
        names = X.column_names if library == "pyarrow" else X.columns
        self.names = names.tolist() if library == "pandas" else names

    @cached_property
    def columns(self) -> list[Column]:
        if self.library == "pandas":
            return [Column(series) for _, series in self._native.items()]
        is_polars = self.library == "polars"
        return list(map(Column, self._native.get_columns() if is_polars else self._native.columns))

    @cached_property
    def _plain_types(self) -> set[str]:
        """The names of the columns' types, if all are plain numbers. Otherwise none."""
        if self.library == "pandas":  # Narwhals would take longer than one row's whole prediction.
            dtypes = set(self._native.dtypes.tolist())
            is_plain = all(isinstance(d, np.dtype) and d.kind in "fiub" for d in dtypes)
            return {dtype.type.__name__ for dtype in dtypes if is_plain}
        if self.library == "polars":
            import narwhals.stable.v2 as narwhals

            dtypes = set(narwhals.from_native(self._native).schema.dtypes())
            is_plain = all(_kind_of(dtype) in ("float", "integer", "boolean") for dtype in dtypes)
            return {str(dtype).lower() for dtype in dtypes if is_plain}
        return set()

    @property
    def is_plain(self) -> bool:
        return bool(self._plain_types)

    @property
    def is_float32(self) -> bool:
        return self._plain_types == {"float32"} if self._plain_types else super().is_float32

    def plain_numbers(self, start: int, stop: int, dtype: type) -> NDArray[Any] | None:
        if not self._plain_types:
            return None
        if self.library == "polars":
            return np.asarray(self._native.slice(start, stop - start).to_numpy())
        part = self._native if stop - start == self.shape[0] else self._native.iloc[start:stop]
        if len(self._plain_types) == 1:
            return np.asarray(part.to_numpy())
        with np.errstate(all="ignore"):
            return np.asarray(part.to_numpy(dtype))


def as_frame(X: object) -> Frame | None:
    """Give None for anything but a frame."""
    if isinstance(X, Frame):
        return X
    return None if (library := frame_library(X)) is None else _NativeFrame(X, library)


def split_columns(X: Any) -> list[Column]:
    """Give the columns of a frame or of a 2-D array."""
    return list(map(Column, X.T)) if (frame := as_frame(X)) is None else frame.columns
