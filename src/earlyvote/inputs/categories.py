"""The categories that a model knows for one column, and looking up the code of a value."""

import datetime
import decimal
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.blanks import ALL_NAN, Blanks, spelling_of
from earlyvote.inputs.cut_names import unsure_codes
from earlyvote.inputs.numbers import is_missing, is_nat

UNKNOWN, MISSING, WRONG_TYPE = -1, -2, -3
"""Returned in place of a code.

`WRONG_TYPE` means that the categories are all text, all times or all something else (such as
numbers), and that the value is not.
"""


class Categories:
    """Maps values to category codes.

    Values are matched as Python compares them, so 1, 1.0 and True are one category. A date equals
    the datetime of its midnight. A missing cell is first respelled by ``blanks``.
    """

    def __init__(self, values: Sequence[Hashable], blanks: Blanks = ALL_NAN) -> None:
        self.values, self.blanks = values, blanks
        self._codes = {_key(v): code for code, v in enumerate(values) if not is_missing(v)}
        self._codes.update(unsure_codes(values).items())
        self._blank_codes = {spelling_of(v): code for code, v in enumerate(values) if is_missing(v)}
        self._families = {_family(value) for value in values if not is_missing(value)}
        # NumPy compares integers with floats as floats, which matters beyond 2**53.
        self._rounded = {
            (type(value) is int, float(value)): code
            for code, value in reversed(list(enumerate(values)))
            if isinstance(value, int | float) and 2**53 <= abs(value) <= 2**64
        }

    def look_up(self, values: Sequence[Hashable], kind: str = "object") -> NDArray[np.intp]:
        """Return each value's code, or `UNKNOWN`, `MISSING` or `WRONG_TYPE`.

        ``kind`` is the kind of the `Column` that holds the values.
        """
        return np.array([self._find(value, kind) for value in values], np.intp)

    def code_of(self, value: Hashable, kind: str) -> int:
        """Like `look_up`, for one value."""
        return self._find(value, kind)

    def _find(self, value: Hashable, kind: str) -> int:
        if (code := self._codes.get(value)) is not None:
            return code
        if is_missing(value):
            return self._blank_codes.get(spelling_of(self.blanks.spell(value, kind)), MISSING)
        if (code := self._codes.get(_key(value))) is not None:
            return code
        if len(self._families) == 1 and _family(value) not in self._families:
            return WRONG_TYPE
        # Training may have rounded decimals and large integers to floats. That happens when the
        # table also has a float column.
        if isinstance(value, decimal.Decimal):
            return self._codes.get(float(value), UNKNOWN)
        if isinstance(value, int | float) and abs(value) <= 2**64:
            return self._rounded.get((type(value) is not int, float(value)), UNKNOWN)
        return UNKNOWN


def _family(value: Hashable) -> str:
    """Return "text", "time" or "other". Values of different families are never equal."""
    if isinstance(value, str):
        return "text"
    return "time" if isinstance(value, datetime.date | np.datetime64) else "other"


def _key(value: Any) -> Hashable:
    """Return a dict key that is the same for equal times or durations of different types."""
    if getattr(value, "tzinfo", None) is not None:
        return value  # type: ignore[no-any-return]
    exact: Any = getattr(value, "asm8", value)  # pandas's own types hold nanoseconds.
    if isinstance(value, datetime.date | np.datetime64):
        return "time", int(np.datetime64(exact, "ns").astype(np.int64))
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return "span", int(np.timedelta64(exact, "ns").astype(np.int64))
    return value  # type: ignore[no-any-return]


def listed(values: NDArray[Any]) -> list[Any]:
    """Return an array's values as Python objects.

    Times keep their NumPy type, since ``tolist`` would turn them into bare integers.
    """
    return list(values) if values.dtype.kind in "mM" else list(values.tolist())


def learned_values(categories: NDArray[Any]) -> list[Any]:
    """List one column of an encoder's ``categories_``. A missing value is None, NaN or NaT.

    An encoder matches NaT only in an array of objects. In any other array, NaT is listed as NaN.
    """

    def is_kept(value: object) -> bool:
        is_category = value is None or (categories.dtype == object and is_nat(value))
        return is_category or not is_missing(value)

    return [value if is_kept(value) else np.nan for value in listed(categories)]
