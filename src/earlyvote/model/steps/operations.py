"""The operations that formulas are made of, and what each does in NumPy.

`earlyvote.runtime.program` does the same in a kernel, with the same rounding.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
LARGEST_WHOLE = 2.0**53
"""From this size on, an integer's rounding depends on the dtypes that it passes through."""
LARGEST_COUNT = 2.0**40
"""From this count of days or months on, the calendar gives NaN."""


class Op(IntEnum):
    """What an `Operation` does to a value. ``a`` and ``b`` are its operands."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    CLIP = 4
    ROUND = 5
    """Round to float32. After any of the four operations above, this gives float32's own result."""
    FILL = 6
    """Replace the value ``a``, which may be NaN, with ``b``."""
    FLAG = 7
    """Return 1 for the value ``a``, which may be NaN, and 0 for any other."""
    BLANK = 8
    """Replace the values from ``a`` to ``b`` with NaN."""
    BIN = 9
    """Count the bin edges in ``detail`` that are at most the value."""
    ABSOLUTE = 10
    SQRT = 11
    FLOOR = 12
    RINT = 13
    MONTH_OF = 14
    FIRST_DAY_OF = 15
    INTERPOLATE = 16
    """Like ``numpy.interp``. ``detail`` (2, n_points) has the points' x, ascending, and their y."""
    CALL = 17
    """Call the NumPy function in ``detail``."""
    REFUSE_NAN = 18
    REFUSE_BETWEEN = 19
    REFUSE_BEYOND = 20
    """Refuse a magnitude of ``a`` or more."""


class Operation(NamedTuple):
    op: Op
    a: float = 0.0
    b: float = 0.0
    detail: Any = None
    """For `Op.FILL`, a function that does the same to a cell of any type."""

    @property
    def is_check(self) -> bool:
        return self.op >= Op.REFUSE_NAN

    def refuses(self, x: Floats) -> NDArray[np.bool_]:
        if self.op is Op.REFUSE_NAN:
            return np.isnan(x)
        return abs(x) >= self.a if self.op is Op.REFUSE_BEYOND else (self.a <= x) & (x <= self.b)

    @np.errstate(all="ignore")
    def apply(self, x: Floats) -> Floats:
        """Apply the operation to a table's values in NumPy, as the fused program does to rows."""
        return np.asarray(_BY_NUMPY[self.op](x, self.a, self.b, self.detail), np.float64)


def _equals(x: Floats, value: float) -> NDArray[np.bool_]:
    return np.isnan(x) if value != value else np.asarray(x == value)


_BY_NUMPY: dict[Op, Callable[[Floats, float, float, Any], Any]] = {
    Op.ADD: lambda x, a, *_: x + a,
    Op.SUBTRACT: lambda x, a, *_: x - a,
    Op.MULTIPLY: lambda x, a, *_: x * a,
    Op.DIVIDE: lambda x, a, *_: x / a,
    Op.CLIP: lambda x, a, b, _: x.clip(a, b),
    Op.ROUND: lambda x, *_: x.astype(np.float32),
    Op.FILL: lambda x, a, b, _: np.where(_equals(x, a), b, x),
    Op.FLAG: lambda x, a, *_: _equals(x, a),
    Op.BLANK: lambda x, a, b, _: np.where((a <= x) & (x <= b), np.nan, x),
    Op.BIN: lambda x, a, b, edges: np.searchsorted(edges, x, "right"),
    Op.ABSOLUTE: lambda x, *_: abs(x),
    Op.SQRT: lambda x, *_: np.sqrt(x),
    Op.FLOOR: lambda x, *_: np.floor(x),
    Op.RINT: lambda x, *_: np.rint(x),
    Op.MONTH_OF: lambda x, *_: month_of(x),
    Op.FIRST_DAY_OF: lambda x, *_: first_day_of(x),
    Op.INTERPOLATE: lambda x, a, b, points: np.interp(x, points[0], points[1]),
    Op.CALL: lambda x, a, b, function: function(x),
}
ROUND, NO_NAN = Operation(Op.ROUND), Operation(Op.REFUSE_NAN)
NO_INFINITY = Operation(Op.REFUSE_BEYOND, np.inf)
NOT_HUGE = Operation(Op.REFUSE_BEYOND, LARGEST_WHOLE)


class Join(IntEnum):
    """What a `Joint` does to two values. The names are those of NumPy's functions."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    FLOOR_DIVIDE = 4
    REMAINDER = 5
    MINIMUM = 6
    MAXIMUM = 7
    LESS = 8
    LESS_EQUAL = 9
    EQUAL = 10
    WHERE = 11
    """Takes three values: a condition, and the results where it is and is not 0."""
    COPY = 12
    """Takes one value."""


def month_of(days: NDArray[Any]) -> Floats:
    """Return the month in which each day falls. Both are counted from the start of 1970."""
    return _recount(days, "M8[D]", "M8[M]")


def first_day_of(months: NDArray[Any]) -> Floats:
    """Return the first day of each month. Both are counted from the start of 1970."""
    return _recount(months, "M8[M]", "M8[D]")


def _recount(counts: NDArray[Any], unit: str, new_unit: str) -> Floats:
    is_known = abs(counts) < LARGEST_COUNT
    whole = np.where(is_known, counts, 0).astype(np.int64)
    return np.where(is_known, whole.view(unit).astype(new_unit).view(np.int64), np.nan)
