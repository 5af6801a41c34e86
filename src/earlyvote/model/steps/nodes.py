"""The nodes of an `Expressions` step, and what each computes in NumPy.

A node is one operation on whole columns. Columns keep the dtypes in which they arrive, so that
NumPy rounds as it does in the original's own code. Text is an array of objects, with NaN where it
is missing. A date is a float: see `earlyvote.inputs.dates`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.dates import DateReader
from earlyvote.inputs.numbers import CellError, Locate, is_missing, to_floats
from earlyvote.inputs.spelled import LIBRARIES, LabelReader, NumberReader
from earlyvote.model.steps.operations import LARGEST_WHOLE, first_day_of, month_of
from earlyvote.support.aliases import NUMBER_TYPES

CELL_READERS: dict[str, Callable[..., DateReader | LabelReader | NumberReader]] = {
    "date": DateReader,
    "label": LabelReader,
    "parse": NumberReader,
}
"""The operations whose ``values[1:]`` are the arguments of a reader."""
READERS = "cells", "number", "flag", *CELL_READERS
"""The operations that read the input column ``values[0]``."""
UFUNCS = frozenset(
    """absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil copysign cos cosh
    deg2rad degrees divide equal exp exp2 expm1 fabs float_power floor floor_divide fmax fmin fmod
    greater greater_equal heaviside hypot isfinite isinf isnan less less_equal log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply negative
    not_equal positive power rad2deg radians reciprocal remainder rint sign sin sinh sqrt square
    subtract tan tanh trunc""".split()  # noqa: SIM905
)


class Node(NamedTuple):
    op: str
    """One of `READERS`, `UFUNCS` or `_OPERATIONS`."""
    inputs: tuple[int, ...] = ()
    """The positions of the earlier nodes that it reads."""
    values: tuple[Any, ...] = ()
    """Its constants."""
    dtype: str | None = None
    """The result's dtype, if the inputs do not decide it."""

    def fits(self, place: int, n_columns: int) -> bool:
        """Whether this is a valid node at ``place``. A damaged file may hold another."""
        if not (all(0 <= own < place for own in self.inputs) and self.dtype in _DTYPES):
            return False
        types = tuple(map(type, self.values))
        if self.op in UFUNCS:
            return len(self.inputs) == int(getattr(np, self.op).nin)
        if self.op in READERS:
            has_column = types[:1] == (int,) and 0 <= self.values[0] < n_columns
            return has_column and not self.inputs and self._has_arguments(types[1:])
        if self.op not in _OPERATIONS or len(self.inputs) != _OPERATIONS[self.op][0]:
            return False
        if self.op in ("map", "replace"):
            return len(types) % 2 == 0 and len(types) > 0 and self.dtype is not None
        if self.op == "bin":
            return set(types) == {float} and bool((np.diff(self.values) > 0).all())
        if self.op == "round":
            return types == (int,) and abs(self.values[0]) <= 22
        return len(types) == (self.op == "constant") and (self.op != "astype" or bool(self.dtype))

    def _has_arguments(self, types: tuple[type, ...]) -> bool:
        """Whether one of `READERS` has the right values after its column."""
        if self.op not in ("label", "parse"):
            return types in _DATE_TYPES if self.op == "date" else not types
        first = (str, bool) if self.op == "label" else (str, bool, bool)
        are_right = types[: len(first)] == first and set(types[len(first) :]) <= {str}
        return are_right and self.values[1] in (*LIBRARIES, "python")

    @property
    def keys(self) -> tuple[Any, ...]:
        """The values that a "map" or a "replace" tells apart."""
        return self.values[: len(self.values) // 2 - 1]

    @property
    def results(self) -> tuple[Any, ...]:
        """The result for each key, then for any other value, and then for a missing one.

        A "replace" ignores the result for other values, and keeps them.
        """
        return self.values[len(self.values) // 2 - 1 :]

    def case_finder(self) -> Callable[[Any], int]:
        """Return a function that gives a cell's position among the `results`."""
        places = {key: place for place, key in enumerate(self.keys)}
        other = len(self.keys)
        return lambda cell: other + 1 if is_missing(cell) else places.get(cell, other)


_DTYPES = None, "object", *NUMBER_TYPES
_DATE_TYPES = (str, str, bool), (type(None), str, bool)


class RefusedValueError(ValueError):
    """A node refuses its value in ``row``. ``what`` ends a sentence about the step."""

    def __init__(self, is_refused: NDArray[np.bool_], values: NDArray[Any], what: str) -> None:
        self.row = int(is_refused.argmax())
        super().__init__(what.format(values[self.row]))


def read(node: Node, column: Column, locate: Locate) -> NDArray[Any]:
    """Run one of `READERS`. ``locate`` takes a row, and 0."""
    if node.op in CELL_READERS:
        return CELL_READERS[node.op](*node.values[1:]).read_column(column, locate)
    if node.op == "cells":
        values, index = column.factorise()
        return np.fromiter((np.nan if is_missing(v) else v for v in values), object).take(index)
    numbers = column.numbers(np.float64)
    if column.kind not in NUMBER_KINDS or numbers.dtype.kind == "b":
        numbers = to_floats(numbers[:, None], np.float64, locate)[:, 0]
        if column.kind == "object":
            _refuse_double_rounding(column, numbers, locate)
    elif not column.is_numpy and column.type_name == "float32":
        numbers = numbers.astype(np.float32)
    elif (
        column.kind == "integer"
        and numbers.dtype.kind == "f"
        and abs(numbers).max(initial=0) >= LARGEST_WHOLE
    ):
        # A nullable column without nulls. Floats would round its largest integers.
        numbers = column.cells().astype(column.type_name)
    elif column.kind == "integer" and numbers.dtype.kind == "f":
        _refuse_double_rounding(column, numbers, locate)
    if node.op == "number":
        return np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("="))
    if (is_other := (numbers != 0) & (numbers != 1)).any():
        row = int(is_other.argmax())
        what = f" holds {numbers[row]}, but the example had booleans there. Pass True or False."
        raise CellError("In X,", locate(row, 0), what)
    return numbers.astype(bool)


def _refuse_double_rounding(column: Column, numbers: NDArray[Any], locate: Locate) -> None:
    """Refuse an integer that nulls or objects make a float64, if its float32 then changes."""
    rows = np.flatnonzero(abs(numbers) >= LARGEST_WHOLE)
    for row, cell in zip(rows.tolist(), column.cells()[rows] if len(rows) else (), strict=True):
        if not (isinstance(cell, int | np.integer) and -(2**63) <= int(cell) < 2**64):
            continue
        if np.array(int(cell)).astype(np.float32) != numbers[row].astype(np.float32):
            what = f" holds {cell}, which has too many digits in such a column. Pass floats."
            raise CellError("In X,", locate(row, 0), what)


def compute(node: Node, operands: Sequence[Any]) -> Any:
    """Run any other node. A constant gives a scalar, or an array of one if it has a dtype."""
    if node.op in _OPERATIONS:
        return _OPERATIONS[node.op][1](node, *operands)
    if node.op in ("floor_divide", "remainder") and np.result_type(*operands).kind != "f":
        return _divide_integers(node, *operands)
    return getattr(np, node.op)(*operands)


def _divide_integers(node: Node, first: Any, second: Any) -> Any:
    """Where the divisor is 0, pandas gives what floats do, and NumPy gives 0."""
    divide = getattr(np, node.op)
    if np.ndim(second) == 0 and second != 0:
        return divide(first, second)
    return np.where(second == 0, divide(np.asarray(first, float), second), divide(first, second))


def _constant(node: Node) -> Any:
    return np.array(node.values, node.dtype) if node.dtype else node.values[0]


def _cast(node: Node, x: NDArray[Any]) -> NDArray[Any]:
    if np.dtype(node.dtype).kind in "iu" and x.dtype.kind != "b":
        limits = np.iinfo(node.dtype or "")
        if not (fits := (x >= limits.min) & (x < limits.max + 1.0)).all():
            raise RefusedValueError(~fits, x, f"cannot convert {{}} to {node.dtype}")
    return x.astype(node.dtype)


def _finite(node: Node, x: NDArray[Any]) -> NDArray[Any]:
    if not (is_finite := np.isfinite(x)).all():
        raise RefusedValueError(~is_finite, x, "does not accept {}")
    return x


def _bin(node: Node, x: NDArray[Any]) -> NDArray[Any]:
    """Count the edges that are at most the value. NaN comes after all the bins."""
    counts = np.searchsorted(node.values, x.astype(np.float64), "right")
    return np.where(np.isnan(x), len(node.values) + 1, counts)


def _map(node: Node, x: NDArray[Any]) -> Any:
    values, index = Column(x).factorise()
    cases = np.array(list(map(node.case_finder(), values)), np.intp)[index]
    found: NDArray[Any] = np.fromiter(node.results, node.dtype)[cases]
    return np.where(cases == len(node.keys), x, found) if node.op == "replace" else found


def _as_text(node: Node, x: NDArray[Any]) -> NDArray[Any]:
    if not (is_whole := (np.floor(x) == x) & np.isfinite(x)).all():
        raise RefusedValueError(~is_whole, x, "expects a whole number in place of {}")
    return np.fromiter((str(int(value)) for value in x.tolist()), object)


_OPERATIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "constant": (0, _constant),
    "astype": (1, _cast),
    "finite": (1, _finite),
    "round": (1, lambda node, x: np.round(x, node.values[0])),
    "bin": (1, _bin),
    "map": (1, _map),
    "replace": (1, _map),
    "text": (1, _as_text),
    "month_of": (1, lambda node, days: month_of(days)),
    "first_day_of": (1, lambda node, months: first_day_of(months)),
    "where": (3, lambda node, *operands: np.where(*operands)),
}
"""The other operations, each with its number of inputs."""
