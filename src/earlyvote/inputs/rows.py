"""`Rows`, which reads a container one block at a time, and its subclass for arrays and lists."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.coding import Lookups, encode
from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import as_array, is_instance
from earlyvote.inputs.frames import split_columns
from earlyvote.inputs.in_place import find_memory
from earlyvote.inputs.names import match_names
from earlyvote.inputs.numbers import locator, refuse_non_finite, to_floats
from earlyvote.inputs.schema import Schema

NO_NAN = "The original model does not take missing values: impute them first."


class Rows(ABC):
    """Rows whose shape and names fit a schema. Values are converted one block at a time.

    Attributes
    ----------
    X : array, frame or CSR matrix
        The same values, not yet converted.
    n_rows : int
    precision : numpy.float32 or numpy.float64
        The dtype in which the model receives the values.
    names : list or None
        The user's column names, for error messages.
    places : list of int, or None
        The positions of the model's columns among the user's. None if they are the same.
    lookups : dict
        The columns that are read as categories.
    may_hold_infinity : bool
        Whether a block may still hold infinity after `check_values`.
    """

    names: Sequence[Hashable] | None = None
    places: Sequence[int] | None = None
    lookups: Lookups
    block_bytes: ClassVar[int] = 1 << 23
    """The preferred size of a block for this container."""

    def __init__(self, X: Any, schema: Schema, precision: type) -> None:
        schema.check_shape(X.shape)
        self.X, self.schema, self.precision, self.n_rows = X, schema, precision, int(X.shape[0])
        self.lookups, self.may_hold_infinity = {}, schema.conventions.allow_infinity

    @abstractmethod
    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        """Return (stop - start, n_columns) cells of any dtype, with codes for categories."""

    def block(self, start: int, stop: int) -> NDArray[Any]:
        """Return C-contiguous, read-only floats, with NaN for every missing value.

        The block may hold values that the model refuses. Kernels detect those as they run, so the
        caller needs `check_values` only when a kernel reports one.
        """
        block = to_floats(self._cells(start, stop), self.precision, locator(self.names, start))
        if len(self.schema.missing_columns):
            low, high = self.schema.missing_range
            is_missing = (low <= block) & (block <= high) & self.schema.has_missing_range
            block = np.where(is_missing, self.precision(np.nan), block)
            block.flags.writeable = False
        return block

    def check_values(self, block: NDArray[Any], start: int) -> None:
        """Raise if the original model would refuse this block, which begins at row ``start``."""
        conventions = self.schema.conventions
        if not self.may_hold_infinity:
            nan_refusal = None if conventions.allow_nan else NO_NAN
            refuse_non_finite(block, nan_refusal, locator(self.names, start))

    def checked_block(self, start: int, stop: int) -> NDArray[Any]:
        self.check_values(block := self.block(start, stop), start)
        return block

    @np.errstate(all="ignore")  # What overflows becomes infinity.
    def _by_column(self, columns: Sequence[Column], start: int, stop: int) -> NDArray[Any]:
        lookups = self.lookups
        table: NDArray[Any] = np.empty((len(columns), stop - start), self.precision)
        for place, whole in enumerate(columns):
            column, locate = whole.part(start, stop), locator(self.names, start, place)
            if place in lookups:
                table[place] = encode(column, lookups[place], self.schema, locate)
            elif (cells := column.numbers(self.precision)).dtype.kind in "fiub":
                table[place] = cells
            else:
                table[place] = to_floats(cells[:, None], self.precision, locate)[:, 0]
        return table.T


class ComputedRows(Rows):
    """Rows whose cells take work to compute, so that it pays to ask for fewer of them."""

    @abstractmethod
    def take(self, rows: slice | NDArray[np.intp]) -> "ComputedRows":
        """Return some of the rows."""

    @abstractmethod
    def on_columns(self, columns: NDArray[np.int32]) -> "ComputedRows":
        """Return the rows with only the ascending ``columns``."""


class ArrayRows(Rows):
    """An array, a list of rows, or any other container that NumPy can read."""

    def __init__(self, X: NDArray[Any], schema: Schema, is_array: bool = True) -> None:
        if schema.has_spare_columns(X.shape):
            X = X[:, : schema.n_columns]
        if not X.dtype.isnative:
            X = X.astype(X.dtype.newbyteorder("="))
        super().__init__(X, schema, schema.precision_of(X.dtype, is_array))
        if schema.conventions.categories == "by value":
            self.lookups = schema.lookups
        self._memory = None if X.flags.c_contiguous else find_memory(X)

    @classmethod
    def from_any(cls, X: Any, schema: Schema) -> Self:
        if type(X) is np.ndarray:
            return cls(X, schema)
        if hasattr(X, "columns") and not is_instance(X, "polars", "LazyFrame"):
            match_names(list(X.columns), schema.with_conventions(names="exact"), None)
        array, is_array = as_array(X, schema.n_columns), hasattr(X, "dtype")
        conventions = schema.conventions
        if not is_array and conventions.frames == "as one array" and array.size:
            # Use objects: a ColumnTransformer keeps each cell's type, and a category must not be
            # rounded.
            if conventions.names == "any order" or schema.categories:
                array = np.asarray(X, object)
            elif conventions.to_float32 == "everything" and array.dtype.kind in "fiu":
                # Round each cell directly, not through a common dtype.
                with np.errstate(all="ignore"):
                    array = np.asarray(X, np.float32)
        return cls(array, schema, is_array)

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        if self.lookups:
            return self._by_column(split_columns(self.X), start, stop)
        cells = self._memory and self._memory.block(start, stop, self.precision)
        return self.X[start:stop] if cells is None else cells
