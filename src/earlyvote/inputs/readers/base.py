"""The base classes of readers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from earlyvote.inputs.rows import ArrayRows, Rows
from earlyvote.inputs.schema import Schema

ReadFew = Callable[[Any, int], NDArray[Any] | None]
"""Takes a container and a limit on its rows, and returns an aligned, C-contiguous block of floats.

Returns None if there are too many rows or anything is unusual. `Reader.rows` then reads them, or
raises the error.
"""


class Reader(ABC):
    """Reads one kind of container, for every model and every route. The defaults suit anything
    that NumPy can convert."""

    name: ClassVar[str]
    by_type: ClassVar[bool] = True
    """Whether a container's Python type alone decides `accepts`."""

    @abstractmethod
    def accepts(self, X: object) -> bool:
        """Whether ``X`` is its kind of container."""

    def rows(self, X: Any, schema: Schema) -> Rows:
        """Check the shape and the names, and return rows that are converted a block at a time."""
        return ArrayRows.from_any(X, schema)

    def few_numbers(self, schema: Schema) -> ReadFew | None:
        """Return a quicker way to read a small request that needs no more than a cast."""
        return None

    def signature(self, X: Any) -> Hashable:
        """Return the columns' names and dtypes, on which a compiled program depends.

        None means that no program can read ``X``. The methods below are called only otherwise.
        """
        return None

    def outline(self, X: Any) -> Hashable:
        """Like `signature`, but a frame's dtypes may be left out."""
        return self.signature(X)

    def cells(self, X: Any, keeps_integers: bool = False) -> Sequence[Sequence[Any]] | None:
        """Return a few rows as Python values, with nulls as their columns spell them, or None.

        Without ``keeps_integers``, integers in a row with floats may become floats.
        """
        return None

    def take(self, X: Any, rows: list[int]) -> Any:
        """Return the rows at some positions, in the same kind of container."""
        return X[rows]

    def example(self, X: Any) -> Any:
        """Return as few rows as have the signature of ``X``, with no null in `nullable_columns`."""
        return self.take(X, [0])

    def as_table(self, X: Any) -> Any:
        """Return ``X`` with rows and columns, as a program's gatherer takes it."""
        return X

    def nullable_columns(self, X: Any) -> list[int]:
        """Return the columns whose dtype a null changes when they are converted to NumPy."""
        return []

    def first_null(self, X: Any, column: int) -> int | None:
        """Return the first row in which one of `nullable_columns` is null, or None."""
        return None


class Converter(Reader):
    """A reader that turns its container into one that another reader takes.

    This is all that a new container needs, in order to work with every model.
    """

    @abstractmethod
    def convert(self, X: Any) -> Any:
        """Return the same values as an array, a sparse matrix, a frame or `Columns`."""
