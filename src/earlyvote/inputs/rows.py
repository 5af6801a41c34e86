"""Rows whose shape and names fit a schema, and the adapters for dense containers."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.coding import Lookups, encode, find_coded_columns
from earlyvote.inputs.containers import as_array, is_instance
from earlyvote.inputs.frames import Column, Frame, as_frame, split_columns
from earlyvote.inputs.names import match_names
from earlyvote.inputs.numbers import locator, refuse_non_finite, to_floats
from earlyvote.inputs.schema import Schema

_NO_NAN = "The original model does not take missing values: impute them first."


class Rows(ABC):
    """One kind of container, read against a schema. Values are converted a block at a time.

    Attributes
    ----------
    X : array, Frame or CSR matrix
        The same values, not yet converted.
    n_rows : int
    precision : numpy.float32 or numpy.float64
        That in which the values meet the model.
    names : list or None
        The user's own, for errors.
    """

    names: Sequence[Hashable] | None = None

    def __init__(self, X: Any, schema: Schema, precision: type) -> None:
        schema.check_shape(X.shape)
        self.X, self.schema, self.precision, self.n_rows = X, schema, precision, int(X.shape[0])

    @classmethod
    @abstractmethod
    def adapt(cls, X: object, schema: Schema) -> Self | None:
        """Check the shape and the names. Give None for another kind of container."""

    @abstractmethod
    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        """Give (stop - start, n_columns) cells of any type, with codes for categories."""

    def block(self, start: int, stop: int) -> NDArray[Any]:
        """Give C-contiguous, read-only floats, with NaN for all that is missing.

        They may hold what the model refuses. Kernels notice that in passing, so the caller looks,
        with `check_values`, only if it has cause.
        """
        block = to_floats(self._cells(start, stop), self.precision, locator(self.names, start))
        if len(self.schema.missing_columns):
            low, high = self.schema.missing_range
            is_missing = (low <= block) & (block <= high) & self.schema.has_missing_range
            block = np.where(is_missing, self.precision(np.nan), block)
            block.flags.writeable = False
        return block

    def check_values(self, block: NDArray[Any], start: int) -> None:
        """Raise unless the original would take this block, which begins at row ``start``."""
        conventions = self.schema.conventions
        if not conventions.allow_infinity:
            nan_refusal = None if conventions.allow_nan else _NO_NAN
            refuse_non_finite(block, nan_refusal, locator(self.names, start))

    def checked_block(self, start: int, stop: int) -> NDArray[Any]:
        self.check_values(block := self.block(start, stop), start)
        return block

    def _by_column(
        self, columns: Sequence[Column], lookups: Lookups, start: int, stop: int
    ) -> NDArray[Any]:
        table: NDArray[Any] = np.empty((len(columns), stop - start), self.precision)
        for place, whole in enumerate(columns):
            column, locate = whole.part(start, stop), locator(self.names, start, place)
            if place in lookups:
                table[place] = encode(column, lookups[place], self.schema, locate)
            else:
                cells = column.numbers(self.precision)[:, None]
                table[place] = to_floats(cells, self.precision, locate)[:, 0]
        return table.T


class ArrayRows(Rows):
    """An array, a list of rows, or whatever else NumPy can read. It takes any container."""

    @classmethod
    def adapt(cls, X: Any, schema: Schema) -> Self:
        if type(X) is np.ndarray:
            return cls(X, schema, schema.precision_of(X.dtype))
        if hasattr(X, "columns") and not is_instance(X, "polars", "LazyFrame"):
            match_names(list(X.columns), schema.with_conventions(names="exact"))
        array = as_array(X, schema.n_columns)
        return cls(array, schema, schema.precision_of(array.dtype, hasattr(X, "dtype")))

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        schema = self.schema
        if schema.categories and schema.conventions.categories == "by value":
            return self._by_column(split_columns(self.X), schema.lookups, start, stop)
        return self.X[start:stop]  # type: ignore[no-any-return]


class FrameRows(Rows):
    """A frame of pandas, Polars or Arrow, or one that a pipeline's step has made."""

    def __init__(self, frame: Frame, schema: Schema) -> None:
        if (places := match_names(frame.names, schema)) is not None:
            frame = frame.select(places)
        is_narrow = schema.conventions.to_float32 == "everything" or frame.is_float32
        super().__init__(frame, schema, np.float32 if is_narrow else np.float64)
        self.names, self._lookups = frame.names, find_coded_columns(frame, schema)

    @classmethod
    def adapt(cls, X: object, schema: Schema) -> Self | None:
        return None if (frame := as_frame(X)) is None else cls(frame, schema)

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        frame: Frame = self.X
        plain = None if self._lookups else frame.plain_numbers(start, stop, self.precision)
        return (
            self._by_column(frame.columns, self._lookups, start, stop) if plain is None else plain
        )
