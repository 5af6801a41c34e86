"""The categories that a model knows for one column, and the look-up of values among them."""

import bisect
import datetime
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.numbers import is_missing

UNKNOWN, MISSING, WRONG_TYPE = -1, -2, -3
"""In place of a code. The last is for text where the model knows numbers alone, or the reverse."""

_NAN = object()


class Categories:
    """Values are matched as Python compares them, so 1, 1.0 and True are one category.

    None and NaN are two, and match only where the model learned that very spelling.
    """

    def __init__(self, values: Sequence[Hashable]) -> None:
        self.values = values
        self._codes = {_key(value): code for code, value in enumerate(values)}
        self._is_text = {isinstance(value, str) for value in values if not is_missing(value)}
        # NumPy compares integers with floats as floats, which matters beyond 2**53.
        self._rounded = {
            (type(value) is int, float(value)): code
            for code, value in reversed(list(enumerate(values)))
            if isinstance(value, int | float) and 2**53 <= abs(value) <= 2**64
        }

    def look_up(self, values: Sequence[Hashable], as_floats: bool = False) -> NDArray[np.intp]:
        """Give each value's code, or `UNKNOWN`, `MISSING` or `WRONG_TYPE`.

        ``as_floats`` lets an integer match a float that it rounds to, as in a column of numbers.
        """
        find = self._codes.get
        codes = [find(value) for value in values]
        return np.array(
            [
                self._other(v, as_floats) if c is None else c
                for v, c in zip(values, codes, strict=True)
            ],
            np.intp,
        )

    def code_of(self, value: Hashable) -> int:
        """Do `look_up` for one value."""
        return self._other(value, False) if (code := self._codes.get(value)) is None else code

    def _other(self, value: Hashable, as_floats: bool) -> int:
        if (code := self._codes.get(_key(value))) is not None:
            return code
        if is_missing(value):
            return MISSING
        if self._is_text == {not isinstance(value, str)}:
            return WRONG_TYPE
        if as_floats and isinstance(value, int | float) and abs(value) <= 2**64:
            return self._rounded.get((type(value) is not int, float(value)), UNKNOWN)
        return UNKNOWN

    def next_in_order(self, names: Sequence[str]) -> NDArray[np.intp]:
        """Give the code of the first category that is not before each name, or `UNKNOWN`."""
        ranked, codes = self._in_byte_order
        return codes.take([bisect.bisect_left(ranked, _signed_bytes(name)) for name in names])

    @property
    def has_huge_numbers(self) -> bool:
        return bool(self._rounded)

    @cached_property
    def has_times(self) -> bool:
        return any(isinstance(value, datetime.date | np.datetime64) for value in self.values)

    @cached_property
    def is_ascii(self) -> bool:
        return all(value.isascii() for value in self.values if isinstance(value, str))

    def garbled_from(self, name: str) -> list[str]:
        """Give the stored names that XGBoost may have made of this one, as `Conventions` says."""
        by_start, cut_short = self._true_starts
        starts = [name, *(start for start in cut_short if name.startswith(start))]
        return [piece for start in starts for piece in by_start.get((start, len(name)), ())]

    @cached_property
    def _true_starts(self) -> tuple[dict[tuple[str, int], list[str]], list[str]]:
        """Undo the garbling. It lost the end of the last names, so only their starts are known."""
        pieces = [str(value).encode(errors="surrogateescape") for value in self.values]
        text, first = b"".join(pieces).decode(errors="ignore"), 0
        by_start: dict[tuple[str, int], list[str]] = {}
        for value, size in zip(self.values, map(len, pieces), strict=True):
            by_start.setdefault((text[first : first + size], size), []).append(str(value))
            first += size
        return by_start, [start for start, size in by_start if len(start) < size]

    @cached_property
    def _in_byte_order(self) -> tuple[list[bytes], NDArray[np.intp]]:
        pairs = sorted((_signed_bytes(str(name)), code) for code, name in enumerate(self.values))
        return [key for key, _ in pairs], np.array([*(code for _, code in pairs), UNKNOWN], np.intp)


def _signed_bytes(name: str) -> bytes:
    """XGBoost orders names by their UTF-8, in which it takes each byte for signed."""
    return bytes(byte ^ 0x80 for byte in name.encode(errors="surrogateescape"))


def _key(value: Any) -> Hashable:
    """Give one key to the spellings of a value that do not hash alike."""
    if isinstance(value, float | np.floating) and value != value:
        return _NAN
    if is_missing(value) or getattr(value, "tzinfo", None) is not None:
        return value  # type: ignore[no-any-return]
    exact: Any = getattr(value, "asm8", value)  # pandas's own types hold nanoseconds.
    if isinstance(value, datetime.date | np.datetime64):
        return "time", int(np.datetime64(exact, "ns").astype(np.int64))
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return "span", int(np.timedelta64(exact, "ns").astype(np.int64))
    return value  # type: ignore[no-any-return]


def listed(values: NDArray[Any]) -> list[Any]:
    """Give an array's values as Python's own, except times, which would become bare integers."""
    return list(values) if values.dtype.kind in "mM" else list(values.tolist())
