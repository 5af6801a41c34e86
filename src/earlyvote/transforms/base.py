"""What all steps share, and the forms in which rows pass between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.aliases import Record
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.numbers import locator, refuse_non_finite, to_floats
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import ColumnSpec, Schema


class NotPlainError(TypeError):
    """It holds the name of a part that has no plain form."""


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """It takes and gives an array, a frame or a sparse matrix, as its original does."""

    kind: ClassVar[str]
    schema: Schema

    def __post_init__(self) -> None:
        if not self.fits():
            raise ValueError(f"The {self.schema.owner} is damaged: its arrays do not fit together.")

    def fits(self) -> bool:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of columns that it gives."""
        raise NotImplementedError

    def transform(self, X: Any) -> Any:
        raise NotImplementedError

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        """Say what each input column must be, given what is wanted of the output."""
        raise NotImplementedError

    def to_record(self) -> Record:
        record = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**record, "kind": self.kind, "schema": self.schema.to_record()}

    @classmethod
    def from_record(cls, record: Record, read_step: Callable[[Record], "Step"]) -> "Step":
        """``read_step`` makes the steps that this one holds."""
        return cls(**{**record, "schema": Schema.from_record(record["schema"])})


def is_chain(steps: Sequence[Step], n_inputs: int, n_outputs: int | None = None) -> bool:
    """Whether each step takes as many columns as it is given."""
    given = [n_inputs, *(step.width for step in steps)]
    return given == [*(step.schema.n_columns for step in steps), n_outputs or given[-1]]


def wants_of(steps: Sequence[Step], later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
    for step in reversed(steps):
        later = step.wants(later)
    return list(later)


def are_places(places: NDArray[np.int64], count: int) -> bool:
    return bool(((places >= 0) & (places < count)).all())


def pick_columns(X: Any, places: NDArray[np.int64]) -> Any:
    return X[:, places] if (frame := as_frame(X)) is None else frame.select(places.tolist())


def as_matrix(X: Any) -> Any:
    """Give a frame as one array: of numbers if all columns hold them, and otherwise of objects."""
    if (frame := as_frame(X)) is None:
        return X
    parts = [
        column.cells()
        if column.kind == "boolean" and not column.is_pandas
        else column.numbers(float)
        for column in frame.columns
    ]
    return np.array(parts, np.result_type(*{cells.dtype for cells in parts})).T


def read_floats(X: Any, schema: Schema) -> Any:
    """Give a copy in the precision that scikit-learn would choose. It may hold NaN."""
    rows = read_rows(X, schema)
    if is_sparse(X):
        floats = rows.X.astype(np.float32 if X.dtype == np.float32 else np.float64)
        if np.isinf(floats.data).any():
            raise ValueError("X contains infinity. Clip it, or treat it as missing.")
        return floats
    matrix, frame = as_matrix(rows.X), as_frame(rows.X)
    # Of all frames, only pandas's keep a narrow type.
    keeps = (frame is None or frame.library == "pandas") and matrix.dtype.char in "ef"
    floats = to_floats(matrix, matrix.dtype.type if keeps else np.float64, locator(rows.names))
    refuse_non_finite(floats, None, locator(rows.names))
    return floats.copy()
