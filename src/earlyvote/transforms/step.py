"""What all steps share, and the forms in which rows pass between them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import cells_of, kinds_of_columns, split_columns
from earlyvote.inputs.columns import Columns
from earlyvote.inputs.numbers import to_floats
from earlyvote.inputs.rows import Rows, is_frame, is_sparse, names_of, read_rows
from earlyvote.inputs.table import Table
from earlyvote.inputs.wanted import ColumnSpec

NUMBER, UNUSED = ColumnSpec(None, "number"), ColumnSpec(None, "unused")
_KINDS: dict[str, type["Step"]] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """It takes and gives an array, a frame or a sparse matrix, as its original does."""

    kind: ClassVar[str]
    columns: Columns

    def __init_subclass__(cls) -> None:
        _KINDS[cls.kind] = cls

    def __post_init__(self) -> None:
        if not self.fits():
            raise ValueError(
                f"The {self.columns.owner} is damaged: its arrays do not fit together."
            )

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

    def to_plain(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**plain, "kind": self.kind, "columns": vars(self.columns)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Step":
        return cls(**{**plain, "columns": Columns(**plain["columns"])})

    def __reduce__(self) -> tuple[Any, ...]:
        return make_step, (self.to_plain(),)


def make_step(plain: dict[str, Any]) -> Step:
    from earlyvote.transforms import compose, encoders, numeric  # noqa: F401  They list their kinds.

    return _KINDS[plain["kind"]].from_plain({k: v for k, v in plain.items() if k != "kind"})


def is_chain(steps: Sequence[Step], n_inputs: int, n_outputs: int | None = None) -> bool:
    """Whether each step takes as many columns as it is given."""
    given = [n_inputs, *(step.width for step in steps)]
    return given == [*(step.columns.count for step in steps), n_outputs or given[-1]]


def wants_of(steps: Sequence[Step], later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
    for step in reversed(steps):
        later = step.wants(later)
    return list(later)


def are_places(places: NDArray[np.int64], count: int) -> bool:
    return bool(((places >= 0) & (places < count)).all())


def keeps_none(column: Any, kind: str) -> bool:
    """Whether a null in a frame's column is None to scikit-learn. Otherwise it is NaN."""
    if hasattr(column, "iloc"):
        return bool(column.dtype == object)
    return kind != "number" or "bool" in str(getattr(column, "dtype", None) or column.type).lower()


def pick_columns(X: Any, places: NDArray[np.int64]) -> Any:
    if not is_frame(X):
        return X[:, places]
    columns, names = split_columns(X), names_of(X)
    return Table([columns[p] for p in places], [names[p] for p in places], X.shape[0])


def as_matrix(X: Any) -> Any:
    """Give a frame as one array: of numbers if all columns hold them, and otherwise of objects."""
    if not is_frame(X):
        return X
    parts = []
    for index, (column, kind) in enumerate(zip(split_columns(X), kinds_of_columns(X), strict=True)):
        cells = cells_of(column)
        if kind == "number" and cells.dtype.kind not in "fiub" and not keeps_none(column, kind):
            place = lambda row, _, i=index: f"row {row}, column {names_of(X)[i]!r}"  # noqa: E731
            cells = to_floats(cells[:, None], np.float64, place)[:, 0]
        parts.append(cells)
    return np.array(parts, np.result_type(*{cells.dtype for cells in parts})).T


def read_floats(X: Any, columns: Columns) -> Any:
    """Give a copy in the precision that scikit-learn would choose. It may hold NaN."""
    rows = read_rows(X, columns)
    if is_sparse(X):
        floats = rows.X.astype(np.float32 if X.dtype == np.float32 else np.float64)
        if np.isinf(floats.data).any():
            raise ValueError("X contains infinity. Clip it, or treat it as missing.")
        return floats
    matrix = Rows(as_matrix(rows.X), columns)
    matrix.names, dtype = rows.names, matrix.X.dtype
    # Of all frames, only pandas's keep a narrow type.
    keeps = not is_frame(X) or all(
        isinstance(column, np.ndarray) or hasattr(column, "iloc") for column in split_columns(X)
    )
    floats = matrix.block(0, rows.n_rows, dtype.type if keeps and dtype.char in "ef" else float)
    matrix.check_values(floats, 0)
    return floats.copy()
