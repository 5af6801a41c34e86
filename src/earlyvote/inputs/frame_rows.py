"""The adapter for frames of pandas, Polars and Arrow."""

import warnings
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.coding import find_coded_columns
from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.frames import Frame, as_frame, as_one_array, is_all_sparse
from earlyvote.inputs.in_place import find_memory
from earlyvote.inputs.names import match_names
from earlyvote.inputs.numbers import locator, refuse_non_finite
from earlyvote.inputs.requests import is_word
from earlyvote.inputs.rows import Rows, keep_tiny
from earlyvote.inputs.schema import Schema


class FrameRows(Rows):
    def __init__(self, frame: Frame, schema: Schema) -> None:
        if (places := match_names(frame.names, schema, frame.library)) is not None:
            frame, self.places = Frame(frame.select(places), frame.library), places
        # No library takes one of these for a frame. Each leaves it to NumPy.
        self._is_batch = is_instance(frame.native, "pyarrow", "RecordBatch")
        self._frame, self.names = frame, frame.names
        super().__init__(frame.native, schema, self._choose_precision(schema))
        self.lookups, conventions = find_coded_columns(frame, schema), schema.conventions
        if self._is_batch and conventions.categories != "by value":
            values = (v for place in self.lookups for v in frame.columns[place].factorise().values)
            if not any(map(is_word, values)):  # As in a list, numbers alone are codes.
                self.lookups = {}
        takes_nan = conventions.sends_sparse_nan_right and not frame.plain_types
        self._sends_nan_right = takes_nan and is_all_sparse(frame.native)
        self._memory = None if self.lookups else find_memory(frame)
        self.may_hold_infinity |= self._sends_nan_right

    @classmethod
    def adapt(cls, X: object, schema: Schema) -> Self | None:
        return None if (frame := as_frame(X)) is None else cls(frame, schema)

    def _choose_precision(self, schema: Schema) -> type:
        frame, narrowed = self._frame, schema.conventions.to_float32
        if narrowed == "everything" or frame.is_float32:
            return np.float32
        if narrowed == "nothing":
            return np.float64
        # These become an array first, which may be an odd one.
        if self._is_batch and frame.holds_numbers:
            return schema.precision_of(np.asarray(frame.native).dtype, is_array=False)
        types = frame.plain_types
        if frame.library == "pandas" and not types:
            types = {dtype.type.__name__ for dtype in frame.dtypes}
        return np.float32 if "longdouble" in types else np.float64

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        frame, zero = self._frame, self.schema.conventions.dense_zero
        cells = self._memory and self._memory.block(start, stop, self.precision)
        if cells is None and not self.lookups and frame.holds_numbers:
            cells = self._at_once(start, stop)
        if cells is None:
            cells = self._by_column(self._columns, start, stop)
        if not zero or frame.library not in ("polars", "pyarrow") or self._is_batch:
            return cells
        cells = cells.astype(self.precision, copy=False)
        if (kept := keep_tiny(cells, zero)) is cells:
            return cells
        return np.where(self.schema.has_missing_range, cells, kept)  # There it is missing.

    @np.errstate(all="ignore")
    def _at_once(self, start: int, stop: int) -> NDArray[Any] | None:
        """Have the frame's library convert its numbers, where it does so as for the original."""
        frame, route, types = self._frame, self.schema.conventions.frames, self._frame.plain_types
        part, is_pandas = frame.part(start, stop), frame.library == "pandas"
        if len(types) == 1 and is_pandas:
            return np.asarray(part.to_numpy())
        if route == "as one array":
            return as_one_array(part, self.precision)
        if route == "as one array, then cast" or self._is_batch:
            return as_one_array(part)
        if types and is_pandas:
            return np.asarray(part.to_numpy(self.precision))
        if types and not types & {"int64", "uint64", "boolean"}:  # A common type rounds no other.
            return np.asarray(part.to_numpy())
        return None

    @cached_property
    def _columns(self) -> list[Column]:
        """The columns as the model's library gets them."""
        frame, schema, coded = self._frame, self.schema, list(self.lookups)
        columns, is_polars = list(frame.columns), frame.library == "polars"
        if frame.library == "pandas":
            return columns
        if schema.conventions.joins_columns:
            # The categories become one array, and the rest another. Its type depends on them all.
            safe = ("text", "category") if is_polars else ("text",)
            others = [place for place in range(len(columns)) if place not in self.lookups]
            groups = [coded] * any(columns[place].kind not in safe for place in coded)
            groups += [others] * any(columns[place].kind == "category" for place in others if coded)
            for group in groups:
                for place, cells in zip(group, np.asarray(frame.select(group)).T, strict=True):
                    columns[place] = Column(cells)
        elif is_polars:
            for place, lookup in self.lookups.items():
                if columns[place].kind == "category" and (lookup is None or schema.marks_own_codes):
                    columns[place] = Column(columns[place].native.to_arrow())  # For its own codes.
        return columns

    def block(self, start: int, stop: int) -> NDArray[Any]:
        block = super().block(start, stop)
        if not self._sends_nan_right:
            return block
        refuse_non_finite(block, None, locator(self.names, start))
        if (is_nan := np.isnan(block)).any():
            warnings.warn(
                "X's columns are all sparse, so scikit-learn's trees send its NaN right at every "
                "split, whatever they learned, and so do we. Pass X.sparse.to_dense().",
                stacklevel=2,
            )
            block = np.where(is_nan, self.precision(np.inf), block)
        return block
