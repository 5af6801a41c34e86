"""The readers of data frames: pandas, Polars, Arrow, and the `Columns` that requests become."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import frame_library
from earlyvote.inputs.frame_rows import FrameRows
from earlyvote.inputs.frames import Frame
from earlyvote.inputs.layouts import in_plain_layout
from earlyvote.inputs.readers.arrays import array_caster
from earlyvote.inputs.readers.base import Reader, ReadFew
from earlyvote.inputs.rows import Rows
from earlyvote.inputs.schema import Schema

_PLAIN_DTYPES = {type(np.dtype(char)) for char in "?efd" + np.typecodes["AllInteger"]}


class FrameReader(Reader):
    library: ClassVar[str]
    """As `frame_library` names it."""

    def accepts(self, X: object) -> bool:
        return frame_library(X) == self.library

    def rows(self, X: Any, schema: Schema) -> Rows:
        if not (frame := Frame(X, self.library)).has_plain_layout:
            frame = Frame(in_plain_layout(X), self.library)
        return FrameRows(frame, schema)

    def take(self, X: Any, rows: list[int]) -> Any:
        return in_plain_layout(X).take(rows)


def _frame_caster(schema: Schema) -> ReadFew | None:
    """Like `array_caster`, but None if a frame's dtypes or names may change what a column means."""
    has_categories = schema.categories or schema.ordered_categories
    may_drop_a_column = schema.conventions.ignored_name is not None and not schema.names
    return None if has_categories or may_drop_a_column else array_caster(schema)


class PandasReader(FrameReader):
    name, library = "pandas frame", "pandas"

    def few_numbers(self, schema: Schema) -> ReadFew | None:
        if (cast := _frame_caster(schema)) is None:
            return None
        names, joins_columns = schema.names and list(schema.names), schema.conventions.joins_columns
        is_narrow = schema.conventions.to_float32 == "everything"
        dtype = np.float32 if is_narrow and not joins_columns else None

        def read(X: Any, most_rows: int) -> NDArray[Any] | None:
            if len(X.index) > most_rows or (names and X.columns.tolist() != names):
                return None
            # Libraries that read column by column take a "category" column's codes, not its values.
            if not (joins_columns or _has_plain_dtypes(X)):
                return None
            try:
                values = _to_numpy(X, dtype)
            except NotImplementedError:  # pandas cannot decode an Arrow dictionary of decimals.
                return None
            if values.dtype.kind in "iub":
                # In an array of integers, pandas turns a missing category into some integer.
                if joins_columns and not _has_plain_dtypes(X):
                    return None
                # LightGBM rounds an array's integers to float32, but not a frame's.
                values = values if is_narrow else values.astype(np.float64)
            return cast(values, most_rows)

        return read

    def signature(self, X: Any) -> Any:
        if len(X.index) == 0:
            return None
        dtypes = [d if isinstance(d, np.dtype) else _dtype_key(d) for d in X.dtypes.values]
        return type(X), tuple(X.columns.tolist()), tuple(dtypes)

    def outline(self, X: Any) -> Any:
        return tuple(X.columns.tolist()) if len(X.index) else None

    def cells(self, X: Any, keeps_integers: bool = False) -> Sequence[Sequence[Any]] | None:
        try:
            # Taking one row is far quicker, unless its common dtype, not NumPy's, respells nulls.
            is_lone = len(X) == 1 and isinstance(row := X.iloc[0].values, np.ndarray)
            # In a row of integers or booleans, pandas 2 turns a missing category into a value.
            if is_lone and row.dtype.kind not in ("iubf" if keeps_integers else "iub"):
                return [[c.item() if isinstance(c, np.number) else c for c in row.tolist()]]
            return X.to_numpy(object).tolist()  # type: ignore[no-any-return]
        except (ValueError, TypeError, NotImplementedError):
            # Some values do not fit the columns' common dtype, or pandas cannot decode them.
            return None

    def example(self, X: Any) -> Any:
        X = X.take([0])
        for place in self.nullable_columns(X):
            if (column := X.iloc[:, place]).hasnans:
                known = getattr(column.dtype, "categories", [column.dtype.kind == "b" or 1])
                X.isetitem(place, column.fillna(known[0]) if len(known) else column)
        return X

    def nullable_columns(self, X: Any) -> list[int]:
        return [place for place, dtype in enumerate(X.dtypes.values) if _is_nullable_number(dtype)]

    def first_null(self, X: Any, column: int) -> int | None:
        is_null = np.asarray(X.iloc[:, column].array.isna())
        return int(is_null.argmax()) if is_null.any() else None


def _has_plain_dtypes(X: Any) -> bool:
    """Call this only where it matters: listing the dtypes takes longer than predicting a row."""
    return _PLAIN_DTYPES.issuperset(map(type, X.dtypes.values))


@np.errstate(all="ignore")
def _to_numpy(X: Any, dtype: type | None) -> NDArray[Any]:
    return np.asarray(X.to_numpy(dtype))


def _dtype_key(dtype: Any) -> Hashable:
    """Hashing the dtype "category" itself would read all its categories."""
    categories = getattr(dtype, "categories", None)
    return dtype if categories is None else ("category", categories.dtype)


def _is_nullable_number(dtype: Any) -> bool:
    categories = getattr(dtype, "categories", None)
    kind = dtype.kind if categories is None else categories.dtype.kind
    return not isinstance(dtype, np.dtype) and kind in "fiub"


class _ArrowMemoryReader(FrameReader):
    """Polars and Arrow, in which any column may hold nulls."""

    def nullable_columns(self, X: Any) -> list[int]:
        columns = enumerate(Frame(X, self.library).columns)
        return [place for place, column in columns if column.kind in ("integer", "boolean")]


class PolarsReader(_ArrowMemoryReader):
    name, library = "Polars frame", "polars"

    def few_numbers(self, schema: Schema) -> ReadFew | None:
        if (cast := _frame_caster(schema)) is None:
            return None
        names = schema.names and list(schema.names)

        def read(X: Any, most_rows: int) -> NDArray[Any] | None:
            if len(X) > most_rows or (names and X.columns != names):
                return None
            is_floats = Frame(X, "polars").plain_types in ({"float32"}, {"float64"})
            return cast(X.to_numpy(), most_rows) if is_floats else None

        return read

    def signature(self, X: Any) -> Any:
        return (type(X), tuple(X.columns), tuple(map(type, X.dtypes))) if len(X) else None

    def cells(self, X: Any, keeps_integers: bool = False) -> Sequence[Sequence[Any]]:
        return X.rows()  # type: ignore[no-any-return]

    def take(self, X: Any, rows: list[int]) -> Any:
        return X[rows]

    def example(self, X: Any) -> Any:
        columns = map((X := X[[0]]).to_series, self.nullable_columns(X))
        return X.with_columns(*(column.fill_null(strategy="one") for column in columns))

    def first_null(self, X: Any, column: int) -> int | None:
        series = X.to_series(column)
        return int(series.is_null().arg_max()) if series.null_count() else None


class ArrowReader(_ArrowMemoryReader):
    name, library = "Arrow table", "pyarrow"

    def signature(self, X: Any) -> Any:
        return (type(X), tuple(X.column_names), tuple(X.schema.types)) if len(X) else None

    def cells(self, X: Any, keeps_integers: bool = False) -> Sequence[Sequence[Any]]:
        return list(zip(*(column.to_pylist() for column in X.columns), strict=True))

    def example(self, X: Any) -> Any:
        import pyarrow

        columns = (X := X.take([0])).columns
        for place in self.nullable_columns(X):
            columns[place] = columns[place].fill_null(pyarrow.scalar(1).cast(columns[place].type))
        return type(X).from_arrays(columns, names=X.column_names)

    def first_null(self, X: Any, column: int) -> int | None:
        array = X.column(column)
        return int(np.asarray(array.is_null()).argmax()) if array.null_count else None


class ColumnsReader(FrameReader):
    name, library = "named NumPy columns", "numpy"
