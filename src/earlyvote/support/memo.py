"""A small cache, for objects that are made once for each rule that a predictor runs."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_MOST_KEYS = 8  # A report tries many rules, and each would keep its memory.


class Memo(dict[Key, Value]):
    """Makes each missing key's value, and starts afresh when it is full.

    A hit is a plain dict look-up, so it suits the path of a single row.
    """

    def __init__(self, make: Callable[[Key], Value]) -> None:
        self._make = make

    def __missing__(self, key: Key) -> Value:
        if len(self) >= _MOST_KEYS:
            self.clear()
        value = self[key] = self._make(key)
        return value
