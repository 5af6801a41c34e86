"""One reader for arrays, lists, frames and sparse matrices."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.columns import Columns
from earlyvote.inputs.numbers import Place, refuse_non_finite, to_floats
from earlyvote.inputs.sparse import Entries, UsedColumns
from earlyvote.inputs.table import Table

_NO_NAN = "The original model does not take missing values: impute them first."


class Rows:
    """Dense rows whose shape has been checked. Their values are converted block by block."""

    names: list[Any] | None = None

    def __init__(self, X: Any, columns: Columns) -> None:
        columns.check_shape(X.shape)
        self.X, self.columns, self.n_rows = X, columns, int(X.shape[0])

    @property
    def float_type(self) -> type:
        """The precision in which scikit-learn's arithmetic would take these values."""
        return np.float32 if self.X.dtype == np.float32 else np.float64

    def block(self, start: int, stop: int, dtype: type = np.float32) -> NDArray[Any]:
        """Give C-contiguous floats, which may still hold NaN or infinity."""
        return to_floats(self._cells(start, stop), dtype, self._place(start))

    def check_values(self, block: NDArray[Any], start: int) -> None:
        """Raise unless the original would take these values."""
        refuse_non_finite(block, None if self.columns.allow_nan else _NO_NAN, self._place(start))

    def _cells(self, start: int, stop: int) -> Any:
        return self.X[start:stop]

    def _place(self, start: int) -> Place:
        names = self.names
        return lambda row, column: (
            f"row {start + row}, column {names[column] if names else column!r}"
        )


class _PandasRows(Rows):
    def __init__(self, X: Any, columns: Columns) -> None:
        self.names = X.columns.tolist()
        columns.check_names(self.names)
        super().__init__(X, columns)
        dtypes = set(X.dtypes.tolist())
        self._all_numbers = all(dtype.kind in "fiub" for dtype in dtypes)
        self._one_type = len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)

    @property
    def float_type(self) -> type:
        return np.float32 if (self.X.dtypes == np.float32).all() else np.float64

    def _cells(self, start: int, stop: int) -> Any:
        part = self.X if stop - start == self.n_rows else self.X.iloc[start:stop]
        if not self._all_numbers:
            return part.to_numpy(object)
        return part.to_numpy() if self._one_type else part.to_numpy(np.float64, na_value=np.nan)


class _PolarsRows(Rows):
    def __init__(self, X: Any, columns: Columns) -> None:
        self.names = X.columns
        columns.check_names(X.columns)
        super().__init__(X, columns)

    @property
    def float_type(self) -> type:
        return np.float32 if set(self.X.dtypes) == {sys.modules["polars"].Float32} else np.float64

    def _cells(self, start: int, stop: int) -> Any:
        polars = sys.modules["polars"]
        for name, dtype in zip(self.X.columns, self.X.dtypes, strict=True):
            if not (dtype.is_numeric() or dtype in (polars.Boolean, polars.Null)):
                what = "text" if dtype in (polars.String, polars.Categorical) else dtype
                raise ValueError(
                    f"X must hold numbers, but column {name!r} holds {what}. Encode it as "
                    "numbers, for example with an encoder in the model's Pipeline."
                )
        return self.X.slice(start, stop - start).to_numpy()


class _ArrowRows(Rows):
    def __init__(self, X: Any, columns: Columns) -> None:
        self.names = X.column_names
        columns.check_names(X.column_names)
        super().__init__(X, columns)

    @property
    def float_type(self) -> type:
        return np.float32 if set(map(str, self.X.schema.types)) == {"float"} else np.float64

    def _cells(self, start: int, stop: int) -> Any:
        return _stack(self.X.slice(start, stop - start).columns)


class _TableRows(Rows):
    def __init__(self, X: Table, columns: Columns) -> None:
        self.names = X.column_names
        columns.check_names(X.column_names)
        super().__init__(X, columns)

    @property
    def float_type(self) -> type:
        return np.float64

    def _cells(self, start: int, stop: int) -> Any:
        return _stack([getattr(column, "iloc", column)[start:stop] for column in self.X.columns])


def _stack(columns: list[Any]) -> NDArray[Any]:
    parts = [np.asarray(column) for column in columns]
    is_plain = all(part.dtype.kind in "fiub" for part in parts)
    return np.array(parts if is_plain else [part.astype(object) for part in parts]).T


class SparseRows(Rows):
    """Rows of a SciPy matrix. Only the columns wanted are read, a block at a time."""

    def __init__(self, X: Any, columns: Columns) -> None:
        super().__init__(X, columns)
        if hasattr(X, "indptr"):
            _check_compressed(X)
        self.X = X.tocsr()

    def _cells(self, start: int, stop: int) -> Any:
        return self.X[start:stop].toarray()

    def entries(
        self,
        start: int,
        stop: int,
        used: UsedColumns,
        dtype: type = np.float32,
        finite: bool = True,
    ) -> Entries:
        X, first = self.X, start
        if X.dtype != np.float32:
            X, first = X[start:stop], 0
            X.sum_duplicates()  # As scikit-learn's conversion does. Otherwise the last counts.
        starts = X.indptr[first : first + stop - start + 1]
        own, starts = slice(starts[0], starts[-1]), starts - starts[0]

        def place(_: int, entry: int) -> str:
            row = start + np.searchsorted(starts, entry, "right") - 1
            return f"row {row}, column {X.indices[own][entry]}"

        values = to_floats(X.data[None, own], dtype, place)
        if finite:
            refuse_non_finite(values, "Missing values need dense input.", place)
        return used.select(starts, X.indices[own], values[0])


def _check_compressed(X: Any) -> None:
    """SciPy trusts these arrays without a look, and crashes on wrong ones."""
    n_minor = X.shape[0] if X.format == "csc" else X.shape[1] // getattr(X, "blocksize", (1, 1))[1]
    indices = X.indices[: X.indptr[-1]]
    if not (
        X.indptr[0] == 0
        and (X.indptr[1:] >= X.indptr[:-1]).all()
        and X.indptr[-1] <= min(len(X.indices), len(X.data))
        and 0 <= indices.min(initial=0) <= indices.max(initial=0) < n_minor
    ):
        raise ValueError("The sparse matrix is damaged: its indices are out of range. Rebuild it.")


def is_instance(X: Any, module: str, name: str) -> bool:
    """Test for a class of an optional library, without importing the library."""
    return isinstance(X, getattr(sys.modules.get(module), name, ()))


def is_arrow(X: Any) -> bool:
    return is_instance(X, "pyarrow", "Table") or is_instance(X, "pyarrow", "RecordBatch")


def is_frame(X: Any) -> bool:
    return (
        is_instance(X, "pandas", "DataFrame")
        or is_instance(X, "polars", "DataFrame")
        or is_arrow(X)
        or isinstance(X, Table)
    )


def names_of(frame: Any) -> list[Any]:
    return list(
        frame.column_names if is_arrow(frame) or isinstance(frame, Table) else frame.columns
    )


def is_on_gpu(X: Any) -> bool:
    if is_instance(X, "torch", "Tensor"):  # One that needs gradients raises at the question below.
        return bool(X.is_cuda)
    if type(X) is np.ndarray or is_frame(X):  # A frame answers to its columns' names.
        return False
    return hasattr(X, "__cuda_array_interface__") or bool(getattr(X, "__cuda_ndarray__", False))


def is_sparse(X: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))


def read_rows(X: Any, columns: Columns) -> Rows:
    if type(X) is np.ndarray:
        return Rows(X, columns)
    if is_instance(X, "pandas", "DataFrame"):
        return _PandasRows(X, columns)
    if is_instance(X, "polars", "DataFrame"):
        return _PolarsRows(X, columns)
    if is_sparse(X):
        return SparseRows(X, columns)
    if is_arrow(X):
        return _ArrowRows(X, columns)
    if isinstance(X, Table):
        return _TableRows(X, columns)
    if hasattr(X, "columns") and not is_instance(X, "polars", "LazyFrame"):
        columns.check_names(list(X.columns))
    return Rows(as_array(X, columns.count), columns)


def as_array(X: Any, n_columns: int) -> NDArray[Any]:
    if is_instance(X, "numpy.ma", "MaskedArray") and X.mask.any():
        raise ValueError("X has masked cells. Pass X.filled(numpy.nan) to treat them as missing.")
    if isinstance(X, list | tuple) and X:
        if isinstance(X[0], Mapping):
            raise ValueError("X is a list of dictionaries. Make a data frame of it first.")
    elif isinstance(X, list | tuple):
        return np.empty((0, n_columns))
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError(
            f"X is not a table: each of its rows must be {n_columns} numbers. ({error})"
        ) from None
    if array.ndim == 0:
        raise ValueError(
            "X must be an array, a list of rows, a data frame or a sparse matrix; "
            f"got {type(X).__name__}."
        )
    # One word in a list turns all its numbers to text. Keep them, so that the error finds the word.
    return np.asarray(X, object) if array.dtype.kind in "US" and array is not X else array
