"""What every file reader returns: named columns of cells, with the file's row numbers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MAX_COLUMNS = 100_000
CHUNK_CELLS = 1 << 20


class TableError(ValueError):
    """An error in a file's content. `open_table` puts the file's name before the message."""


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a file. None means that the file's content decides."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    sheet: str | None = None


@dataclass(frozen=True, eq=False)
class FileColumn:
    """One column's cells in some rows of a file."""

    name: str
    cells: pa.Array
    """Text, unless the file format has types. See also `TableFile.keep_encoded`."""
    rows: NDArray[np.int64]
    """Each cell's row number, as a spreadsheet would show it."""
    stored: pa.Array | None = None
    """For a workbook: the values of cells stored as numbers, which need no decimal mark."""

    @property
    def is_text(self) -> bool:
        return bool(
            pa.types.is_string(self.cells.type) or pa.types.is_large_string(self.cells.type)
        )

    def text(self) -> pa.Array:
        """Return the cells as text, stripped of surrounding spaces."""
        try:
            cells = self.cells if self.is_text else self.cells.cast(pa.string())
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            raise TableError(
                f"column {self.name!r} holds {self.cells.type}, which is neither numbers nor text."
            ) from None
        return pc.utf8_trim_whitespace(cells)

    def keep(self, mask: NDArray[np.bool_]) -> "FileColumn":
        stored = None if self.stored is None else self.stored.filter(mask)
        return FileColumn(self.name, self.cells.filter(mask), self.rows[mask], stored)

    def cite(self, index: int) -> str:
        """Describe a cell's row, column and content, for a message."""
        cell = str(self.cells[index].as_py()).strip()
        shown = cell if len(cell) <= 40 else f"{cell[:40]}..."
        return f"row {self.rows[index]}, column {self.name!r} holds {shown!r}"


class FileChunk(NamedTuple):
    """The requested columns, for some rows of a file."""

    columns: list[FileColumn]
    rows: NDArray[np.int64]
    share: float | None
    """The fraction of the file that has been read, or None if its size is unknown."""


class TableFile(ABC):
    """An open table file whose header has been found."""

    names: list[str]
    """The column names, with "" for a column that has none."""
    has_header = True
    points_may_group = False
    """Whether the point in 1.234 may be a thousands separator, as in a file with semicolons."""
    has_nulls = False
    """Whether the format has real nulls. If so, "NA" is ordinary text and blank rows are kept."""
    late_names: Collection[str] = ()
    """Columns that are missing from ``names`` because they first appeared in a later chunk."""

    def keep_encoded(self, places: Collection[int]) -> None:  # noqa: B027
        """Allow `chunks` to return the text at these indices as Arrow dictionaries.

        That saves work if the file stores each distinct text only once.
        """

    @abstractmethod
    def chunks(self, places: Sequence[int]) -> Iterator[FileChunk]:
        """Yield the columns at these indices, in that order. Call this only once."""


def check_width(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise TableError(f"it has {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


def as_mask(flags: pa.BooleanArray) -> NDArray[np.bool_]:
    """Convert an Arrow array of booleans to NumPy, with False for null."""
    return np.asarray(flags.fill_null(False))
