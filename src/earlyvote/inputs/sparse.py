"""`Rows` for SciPy's sparse matrices, and blocks that hold only the columns that a model uses."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.numbers import Cell, refuse_non_finite, to_floats
from earlyvote.inputs.rows import NO_NAN, Rows
from earlyvote.inputs.schema import Schema


class Compressed(NamedTuple):
    """The arrays of a CSR matrix. Row ``r`` has the entries ``starts[r]:starts[r + 1]``."""

    starts: NDArray[np.intp]
    columns: NDArray[np.int32]
    values: NDArray[Any]


class Entries:
    """A block of sparse rows. Where a cell has several entries, the last counts.

    Attributes
    ----------
    arrays : Compressed
    absent : ndarray of shape (n_columns,)
        The value of a cell without an entry: zero or NaN.
    """

    def __init__(self, arrays: Compressed, absent: NDArray[Any]) -> None:
        self.arrays, self.absent, self.width = arrays, absent, len(absent)

    def __len__(self) -> int:
        return len(self.arrays.starts) - 1

    def __getitem__(self, rows: NDArray[np.intp]) -> "Entries":
        old_starts, columns, values = self.arrays
        counts = old_starts[rows + 1] - old_starts[rows]
        starts = np.append(0, np.cumsum(counts)).astype(np.intp)
        index = np.arange(starts[-1]) + np.repeat(old_starts[rows] - starts[:-1], counts)
        return Entries(Compressed(starts, columns[index], values[index]), self.absent)

    def dense(self, start: int, stop: int) -> NDArray[Any]:
        """Return a range of rows as a read-only array of shape (stop - start, n_columns)."""
        starts = self.arrays.starts[start : stop + 1]
        span = slice(starts[0], starts[-1])
        block = np.zeros((stop - start, self.width), self.absent.dtype)
        if self.absent.any():
            block[:] = self.absent
        row_offsets = np.arange(0, block.size, self.width, dtype=np.intp)
        cells = np.repeat(row_offsets, np.diff(starts)) + self.arrays.columns[span]
        block.reshape(-1)[cells] = self.arrays.values[span]
        block.flags.writeable = False
        return block


class UsedColumns:
    """The columns that a model reads, in ascending order, and each one's position among them."""

    def __init__(self, used: NDArray[np.int32]) -> None:
        self.used = used
        self._places = np.full(used[-1] + 2, -1, np.int32)
        self._places[used] = np.arange(len(used))

    def places_of(self, columns: NDArray[np.integer]) -> NDArray[np.int32]:
        """Return each column's position among the used ones, or -1 if it is not used."""
        return self._places.take(columns, mode="clip")


class SparseRows(Rows):
    """A SciPy matrix or array, of any format."""

    def __init__(self, X: Any, schema: Schema) -> None:
        if schema.conventions.absent == "refused":
            raise TypeError(f"{schema.owner} takes no sparse input. Pass X.toarray().")
        if hasattr(X, "indptr") and X.ndim == 2:
            check_compressed(X)
        if schema.has_spare_columns(X.shape):
            X = X.tocsr()[:, : schema.n_columns]
        super().__init__(X, schema, schema.precision_of(X.dtype))
        takes_first = schema.conventions.repeats == "by format" and type(X).__name__ == "csc_matrix"
        self.X = (_first_entries(X) if takes_first else X).tocsr()

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        return np.asarray(self.X[start:stop].toarray())

    @property
    def row_entries(self) -> int:
        """The mean number of entries in a row, for choosing the size of blocks."""
        return int(self.X.nnz // max(self.n_rows, 1))

    def in_order(self, start: int, stop: int) -> Compressed:
        """Return a block as finite float64, with one entry for a cell, and ascending columns.

        This is for a model that refuses NaN, and that sums a cell's repeated entries.
        """
        X, shape = self.X, (stop - start, self.schema.n_columns)
        span = slice(X.indptr[start], X.indptr[stop])
        starts, columns = X.indptr[start : stop + 1] - X.indptr[start], X.indices[span]
        values = to_floats(X.data[None, span], np.float64, lambda *_: Cell(start, 0))[0]
        owners = np.repeat(np.arange(stop - start), np.diff(starts))
        if not ((columns[1:] > columns[:-1]) | (owners[1:] > owners[:-1])).all():
            block = type(X)((values.copy(), columns.copy(), starts), shape)
            block.sum_duplicates()
            starts, columns, values = block.indptr, block.indices, block.data
            owners = np.repeat(np.arange(stop - start), np.diff(starts))
        refuse_non_finite(
            values[None], NO_NAN, lambda _, at: Cell(start + int(owners[at]), int(columns[at]))
        )
        return Compressed(starts.astype(np.intp), np.ascontiguousarray(columns, np.int32), values)

    def entries(self, start: int, stop: int, used: UsedColumns) -> Entries:
        """Return a checked block of only the ``used`` columns, with NaN for every missing value."""
        X, first, schema, conventions = self.X, start, self.schema, self.schema.conventions
        if conventions.repeats == "sum" and X.dtype != np.float32 and X.dtype.kind != "c":
            # SciPy sums duplicate entries when it converts the dtype.
            with np.errstate(all="ignore"):
                X, first = X[start:stop].astype(self.precision), 0
        starts = X.indptr[first : first + stop - start + 1]
        span, starts = slice(starts[0], starts[-1]), starts - starts[0]
        columns = X.indices[span]

        def locate(_: int, entry: int) -> Cell:
            return Cell(
                start + int(np.searchsorted(starts, entry, "right")) - 1, int(columns[entry])
            )

        values = to_floats(X.data[None, span], self.precision, locate)
        if not conventions.allow_infinity:
            refuse_non_finite(values, None if conventions.allow_nan else NO_NAN, locate)
        values, places = values[0], used.places_of(columns)
        is_kept, absent = places >= 0, np.zeros(len(used.used), values.dtype)
        if len(schema.missing_columns):
            low, high = schema.missing_range
            is_missing = (low <= values) & (values <= high) & schema.has_missing_range[columns]
            values = np.where(is_missing, self.precision(np.nan), values)
            absent[schema.has_missing_range[used.used] & (low <= 0 <= high)] = np.nan
        # Skip missing entries, so that an earlier entry for the same cell still counts.
        if conventions.absent == "missing":
            absent[:], is_kept = np.nan, is_kept & ~np.isnan(values)
        kept = np.flatnonzero(is_kept)
        return Entries(
            Compressed(np.searchsorted(kept, starts), places[kept], values[kept]), absent
        )


def sorted_by_columns(X: Any) -> Any:
    """Return a CSC matrix with each column's entries sorted by row. Duplicates keep their order."""
    check_compressed(X)
    cells = _cells_by_columns(X)
    if (cells[1:] >= cells[:-1]).all():
        return X
    order = np.argsort(cells, kind="stable")
    return type(X)((X.data[order], X.indices[order], X.indptr.copy()), X.shape)


def _first_entries(X: Any) -> Any:
    """Keep the first of each cell's entries in a CSC matrix."""
    X = sorted_by_columns(X)
    kept = np.flatnonzero(np.diff(_cells_by_columns(X), prepend=-1))
    if len(kept) == X.indptr[-1]:
        return X
    return type(X)((X.data[kept], X.indices[kept], np.searchsorted(kept, X.indptr)), X.shape)


def _cells_by_columns(X: Any) -> NDArray[np.int64]:
    """Return the column-major index of the cell of each entry in a CSC matrix."""
    columns = np.repeat(np.arange(X.shape[1], dtype=np.int64), np.diff(X.indptr))
    return np.asarray(columns * X.shape[0] + X.indices[: len(columns)])


def check_compressed(X: Any) -> None:
    """Check the index arrays. SciPy uses them unchecked, and crashes on invalid ones."""
    n_minor = X.shape[0] if X.format == "csc" else X.shape[1] // getattr(X, "blocksize", (1, 1))[1]
    indices = X.indices[: X.indptr[-1]]
    if not (
        X.indptr[0] == 0
        and (X.indptr[1:] >= X.indptr[:-1]).all()
        and X.indptr[-1] <= min(len(X.indices), len(X.data))
        and 0 <= indices.min(initial=0) <= indices.max(initial=0) < n_minor
    ):
        raise ValueError("The sparse matrix is damaged: its indices are out of range. Rebuild it.")
