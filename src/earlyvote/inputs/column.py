"""One column of an array or of any library's frame. Narwhals identifies its dtype."""

from collections.abc import Hashable
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import listed

if TYPE_CHECKING:
    from narwhals.dtypes import DType

Kind = Literal["float", "integer", "boolean", "category", "text", "object", "other"]
NUMBER_KINDS = "float", "integer", "boolean"
_NUMBERS = int, float, np.integer, np.floating, np.bool_
_NUMPY_KINDS: dict[str, Kind] = {
    **dict.fromkeys("iu", "integer"),
    **dict.fromkeys("UST", "text"),
    "f": "float",
    "b": "boolean",
    "O": "object",
}


class Factors(NamedTuple):
    """A column as its distinct values, and each cell's index into them."""

    values: list[Any]
    """Some may be unused. The last is the column's missing value, and its index is -1."""
    codes: NDArray[np.integer]


class ColumnType(NamedTuple):
    kind: Kind
    name: str
    """The same for every library, such as "float32"."""


_TYPES: dict[tuple[type, object], ColumnType] = {}
"""A cache, keyed by the library's dtype. Asking Narwhals takes longer than predicting one row."""
# A pandas dtype's name can be long: it includes time zones and struct fields.
_MOST_TYPES, _LONGEST_TYPE_NAME = 256, 100


class Column:
    """One column: a NumPy array, or a series of pandas, Polars or Arrow."""

    def __init__(self, native: Any) -> None:
        self.native, self.is_pandas = native, hasattr(native, "iloc")
        dtype = native.dtype if hasattr(native, "dtype") else native.type
        self._numpy_type = dtype if isinstance(dtype, np.dtype) else None
        self.kind, self.type_name = self._read_type(dtype)

    def _read_type(self, dtype: Any) -> ColumnType:
        if self._numpy_type is not None:
            name = dtype.type.__name__ if dtype.isnative else dtype.str
            return ColumnType(_NUMPY_KINDS.get(dtype.kind, "other"), name)
        # Hashing the dtype itself would read all its categories.
        key = type(dtype), dtype.name if self.is_pandas else getattr(dtype, "id", None)
        if (known := _TYPES.get(key)) is None:
            found = self._series.dtype
            known = ColumnType(_kind_of(found), type(found).__name__.lower())
            if len(_TYPES) < _MOST_TYPES and len(str(key[1])) <= _LONGEST_TYPE_NAME:
                _TYPES[key] = known
        return known

    @cached_property
    def _series(self) -> Any:
        import narwhals.stable.v2 as narwhals  # Slow to import, and arrays do not need it.

        if type(self.native).__module__.startswith("pyarrow") and not hasattr(
            self.native, "chunks"
        ):
            import pyarrow

            return narwhals.from_native(pyarrow.chunked_array([self.native]), series_only=True)
        return narwhals.from_native(self.native, series_only=True)

    @property
    def is_numpy(self) -> bool:
        return self._numpy_type is not None

    @property
    def has_pandas_codes(self) -> bool:
        """Whether this is pandas's "category" dtype, and not an Arrow dictionary inside pandas."""
        return self.is_pandas and self.kind == "category" and hasattr(self.native.array, "codes")

    @property
    def has_nulls(self) -> bool:
        """Only for a Polars or Arrow column. Those libraries store a count of nulls."""
        count = self.native.null_count
        return bool(count() if callable(count) else count)

    @property
    def holds_numbers(self) -> bool:
        """Whether the dtype alone shows that every cell is a number or missing."""
        if self.kind == "category":
            kinds = _NUMBERS if self.is_pandas else (_NUMBERS, Decimal)
            return all(isinstance(value, kinds) for value in self.factorise().values[:-1])
        is_decimal = self.type_name == "decimal" and not self.is_pandas
        return self.kind in NUMBER_KINDS or is_decimal

    @property
    def null(self) -> Hashable:
        """The value that scikit-learn receives for a null. It distinguishes None, NaN and NA."""
        # Ask pandas, since its releases differ on such dtypes as decimal.
        if self.is_pandas and self.kind == "other":
            return np.asarray(self.native.array.take([-1], allow_fill=True))[0]  # type: ignore[no-any-return]
        if self.has_pandas_codes and self.native.array.categories.dtype.kind in "mM":
            return np.datetime64("NaT", "s")
        if self.is_pandas:
            is_number = self.kind in NUMBER_KINDS
            return np.nan if is_number else getattr(self.native.dtype, "na_value", np.nan)
        return np.nan if self.kind in ("float", "integer") else None

    def part(self, start: int, stop: int) -> "Column":
        if start == 0 and stop >= len(self.native):
            return self
        return Column((self.native.iloc if self.is_pandas else self.native)[start:stop])

    def cells(self) -> NDArray[Any]:
        """Return a numeric array if the column holds plain numbers, or else an array of objects."""
        if isinstance(self.native, np.ndarray):
            return self.native
        if self.is_pandas:
            is_plain = self._numpy_type is not None and self._numpy_type.kind in "fiub"
            return np.asarray(self.native.values if is_plain else self.native.to_numpy(object))
        if self.kind == "float" or (self.kind in NUMBER_KINDS and not self.has_nulls):
            return np.asarray(self.native)
        return np.fromiter(self._series.to_list(), object, len(self.native))

    def numbers(self, dtype: type) -> NDArray[Any]:
        """Like `cells`, but a numeric column's nulls become NaN, so the array stays numeric."""
        if self._numpy_type is not None or self.kind not in NUMBER_KINDS:
            return self.cells()
        if self.is_pandas:
            # pandas converts Arrow integers with nulls through float64, and so does XGBoost.
            is_rounded = hasattr(self.native.dtype, "pyarrow_dtype") and self.native.hasnans
            with np.errstate(all="ignore"):
                return np.asarray(
                    self.native.to_numpy(float if is_rounded else dtype, na_value=np.nan)
                )
        if self.kind == "float" or not self.has_nulls:
            return np.asarray(self.native)
        filled = self._series.fill_null(False if self.kind == "boolean" else 0).to_numpy()
        is_null = self._series.is_null().to_numpy()
        return np.asarray(np.where(is_null, dtype(np.nan), filled.astype(dtype)))

    def times(self) -> tuple[NDArray[np.datetime64], bool]:
        """For a column of dates or times: return them in UTC, and whether they have a zone."""
        if self._numpy_type is not None:
            return np.asarray(self.native), False
        import narwhals.stable.v2 as narwhals

        series = self._series
        has_zone = getattr(series.dtype, "time_zone", None) is not None
        if has_zone:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        unit = getattr(series.dtype, "time_unit", "ms")
        series = series if self.type_name == "datetime" else series.cast(narwhals.Datetime("ms"))
        return np.asarray(series.to_numpy(), f"M8[{unit}]"), has_zone

    def factorise(self) -> Factors:
        """Return the distinct values and each cell's index. A "category" column keeps its codes."""
        if self.kind not in ("category", "text") or self._numpy_type is not None:
            values, index = _factorise_cells(self.cells())
            if self._numpy_type is None:
                from_pandas = getattr(getattr(self.native, "dtype", None), "na_value", None)
                values = [self.null if v is None or v is from_pandas else v for v in values]
        # Narwhals does not expose category codes, so use each library's own API.
        elif self.is_pandas:
            values, index = _factorise_pandas(self.native)
        elif hasattr(self.native, "dictionary_encode"):
            values, index = _factorise_arrow(self._series.to_native())
        else:
            values, index = _factorise_polars(self.native)
        return Factors([*values, self.null], index)


def _kind_of(dtype: "DType") -> Kind:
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
    if hasattr(array := series.array, "codes"):
        return array.categories.tolist(), array.codes
    if hasattr(getattr(series.dtype, "pyarrow_dtype", None), "index_type"):
        return _factorise_arrow(array.__arrow_array__())
    index, values = array.factorize()
    return values.tolist(), index


def _factorise_arrow(chunks: Any) -> tuple[list[Any], NDArray[np.integer]]:
    if hasattr(chunks.type, "index_type") and any(c.dictionary.null_count for c in chunks.chunks):
        chunks = chunks.cast(chunks.type.value_type)  # Arrow cannot join such dictionaries.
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
        # Small whole numbers are their own indices: no sort is needed.
        index = cells.astype(np.intp)
        if (index == cells).all():
            return list(range(index.max() + 1)), index
    if len(cells) > 256 and (cells.dtype.kind == "O" or cells.dtype in (np.int64, np.float64)):
        from earlyvote.inputs.distinct import distinct_words  # Few models need the kernel.

        # Equal cells mostly have the same bits or are the same object. A kernel finds those, so
        # that only the few that remain are compared by value.
        firsts, by_word = distinct_words(cells)
        values, by_value = _factorise_values(cells[firsts])
        return values, by_value.take(by_word)
    return _factorise_values(cells)


def _factorise_values(cells: NDArray[Any]) -> tuple[list[Any], NDArray[np.integer]]:
    if cells.dtype.kind in "fiubUmM":
        distinct, index = np.unique(cells, return_inverse=True)
        return listed(distinct), index
    places: dict[Any, int] = {}
    try:
        found = [places.setdefault(cell, len(places)) for cell in cells.tolist()]
    except TypeError as error:
        raise TypeError(f"A column holds a value that is not a category: {error}.") from None
    return list(places), np.array(found, np.intp)
