"""Turning a file's columns into a model's input. The model's schema gives each column's type."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from earlyvote.inputs.schema import ColumnSpec
from earlyvote.tools.tables.categories import CategoryReader
from earlyvote.tools.tables.names import find_columns, listing
from earlyvote.tools.tables.numbers import NumberReader, as_written, in_own_type
from earlyvote.tools.tables.table import FileChunk, FileColumn, TableError, TableFile
from earlyvote.tools.tables.whole import is_numeric, join_chunks, read_words


class Batch(NamedTuple):
    X: Any
    """A pandas frame, or an array of numbers for a model that has no names."""
    carried: list[FileColumn]
    rows: NDArray[np.int64]
    share: float | None


def names_in(wanted: Sequence[ColumnSpec]) -> list[str]:
    return [spec.name for spec in wanted if spec.name is not None and spec.kind != "unused"]


def other_places(table: TableFile, names: Sequence[str]) -> list[int]:
    """Return the indices of the other columns, except unnamed ones, which are an index or empty."""
    taken = {find_columns(table, [name])[0] for name in names}
    return [place for place, name in enumerate(table.names) if name and place not in taken]


class FeatureReader:
    """Yields a file's rows as batches of model input.

    The ``carried`` columns, such as IDs or a target, come with each batch unconverted. With
    ``keeps_types``, columns that go to a step's own code keep the file's integers and booleans.
    """

    def __init__(
        self,
        table: TableFile,
        wanted: Sequence[ColumnSpec],
        decimal: str | None,
        carried: Sequence[str] = (),
        ignored: Sequence[str] = (),
        keeps_types: bool = False,
    ) -> None:
        self._table, self._decimal, self._keeps_types = table, decimal, keeps_types
        self._wanted, self._places = _match(table, wanted, [*carried, *ignored])
        places = iter(self._places)
        self.names = [
            "" if spec.kind == "unused" else table.names[next(places)] for spec in self._wanted
        ]
        self._carried = [find_columns(table, [name])[0] for name in carried]
        # Use the user's spelling, so that the output's header does not depend on the file's.
        own_names = [table.names[place] for place in self._carried]
        self.carried_names = list(carried) if table.has_header else own_names
        self._numbers = NumberReader(decimal, table.points_may_group)
        self._categories: dict[int, CategoryReader] = {}
        self._hashed: dict[int, Callable[[FileColumn], Any]] = {}
        self._has_warned, self.skips_blank_rows = False, not table.has_nulls

    def __iter__(self) -> Iterator[Batch]:
        places = [*self._places, *self._carried]
        # If the model does not give a column's type, infer the type from the whole file.
        if any(map(_is_unlisted, self._wanted)):
            chunks = iter([join_chunks(self._table.chunks(places))])
        else:
            used = zip(self._places, (s for s in self._wanted if s.kind != "unused"), strict=True)
            categories = {place for place, spec in used if spec.kind == "category"}
            self._table.keep_encoded(categories - set(self._carried))
            chunks = self._table.chunks(places)
        for chunk in chunks:
            if len(chunk.rows):
                carried = chunk.columns[len(self._places) :]
                yield Batch(self._read(chunk), carried, chunk.rows, chunk.share)

    def read_numbers(self, column: FileColumn) -> NDArray[np.floating]:
        """Read a carried column with the file's decimal mark, and NaN for missing values."""
        return self._numbers.read(column)

    def read_amounts(self, columns: Sequence[FileColumn]) -> NDArray[np.float64]:
        """Read carried columns that need a number in every row, as (n_rows, n_columns)."""
        return np.column_stack([self._numbers.read_amounts(column) for column in columns])

    def _read(self, chunk: FileChunk) -> Any:
        used = [index for index, spec in enumerate(self._wanted) if spec.kind != "unused"]
        columns = dict(zip(used, chunk.columns, strict=False))
        numeric = [
            index
            for index, column in columns.items()
            if (kind := self._wanted[index].kind) == "number"
            or (kind == "unknown" and not self._wanted[index].is_text and is_numeric(column))
        ]
        self._numbers.find_decimal_mark(columns[index] for index in numeric)
        read: dict[int, Any] = {index: self._numbers.read(columns[index]) for index in numeric}
        read |= {i: pd.Categorical(read[i]) for i in numeric if self._wanted[i].typed}
        read |= {i: self._read_text(i, column) for i, column in columns.items() if i not in read}
        self._warn_of_empty_row(list(read.values()), chunk.rows)
        unused = np.zeros(len(chunk.rows), np.float32)
        parts = [read.get(index, unused) for index in range(len(self._wanted))]
        names = [spec.name for spec in self._wanted] if names_in(self._wanted) else None
        # A step's precision depends on its columns' dtypes. If only some are float32, keep all.
        numeric = [index for index in numeric if not self._wanted[index].typed]
        is_narrow = [read[index].dtype == np.float32 for index in numeric]
        if self._keeps_types and any(self._wanted[index].kind == "unknown" for index in numeric):
            for index in numeric:
                parts[index] = as_written(columns[index], parts[index])
            if names is None and len(numeric) == len(used):
                return np.stack(parts).T
        elif any(is_narrow) and not all(is_narrow):
            for index in numeric:
                parts[index] = in_own_type(columns[index], parts[index])
        elif len(numeric) == len(used):
            matrix = np.stack(parts).T
            return matrix if names is None else pd.DataFrame(matrix, columns=names, copy=False)
        return make_frame(parts, names)

    def _warn_of_empty_row(self, parts: list[Any], rows: NDArray[np.int64]) -> None:
        """Warn once of a row in which every feature is missing. It may be a note or units."""
        empty = np.full(len(rows), len(parts) > 1 and not self._has_warned)
        for part in parts:
            if empty.any():
                empty &= pd.isna(part)
        if empty.any():
            self._has_warned = True
            warnings.warn(
                f"Row {rows[empty][0]} has no value in any of the model's columns, and is read as "
                "data. Delete it if it is a note. Others like it are not reported.",
                stacklevel=1,
            )

    def _read_text(self, index: int, column: FileColumn) -> Any:
        spec = self._wanted[index]
        if spec.is_text:  # Free text keeps its spaces. Without nulls, an empty cell is missing.
            cells = (column.cells if column.is_text else column.text()).to_numpy(False)
            return cells if self._table.has_nulls else np.where(cells == "", np.nan, cells)
        if _is_unlisted(spec):
            words = read_words(column, may_spell_missing=not self._table.has_nulls)
            return pd.Categorical(words) if spec.typed else words
        if spec.known_hashes is not None:
            from earlyvote.tools.tables.hashed import HashedReader  # Few models need its kernel.

            if index not in self._hashed:
                self._hashed[index] = HashedReader(
                    spec.known_hashes, spec.has_all_hashes, self._decimal
                ).read
            return self._hashed[index](column)
        if index not in self._categories:
            blank = None if spec.blank_is_none else np.nan
            self._categories[index] = CategoryReader(spec.values, self._decimal, blank)
        reader = self._categories[index]
        return reader.read_typed(column) if spec.typed else reader.read(column)


def _is_unlisted(spec: ColumnSpec) -> bool:
    """Whether the model does not say which values the column may hold."""
    return (spec.kind == "unknown" and not spec.is_text) or (spec.typed and not spec.values)


def make_frame(parts: Sequence[Any], names: Sequence[Any] | None) -> Any:
    """Build a frame that keeps each column's dtype. By default pandas turns None into NaN."""
    series = {i: pd.Series(part, dtype=part.dtype, copy=False) for i, part in enumerate(parts)}
    frame = pd.DataFrame(series, copy=False)
    return frame if names is None else frame.set_axis(list(names), axis=1)


def _match(
    table: TableFile, wanted: Sequence[ColumnSpec], aside: Sequence[str]
) -> tuple[Sequence[ColumnSpec], list[int]]:
    """Return the model's column specs, and the file's index for each column that the model uses."""
    places = other_places(table, aside)
    if table.has_header and (names := names_in(wanted)):
        return wanted, find_columns(table, names)
    if not wanted:  # The model does not even say how many columns it takes.
        return [ColumnSpec(table.names[place], "unknown") for place in places], places
    if len(places) == len(wanted):
        return wanted, [p for p, spec in zip(places, wanted, strict=True) if spec.kind != "unused"]
    cause = "the model's columns have no names" if table.has_header else "there is no header"
    way_out = " Leave out the others with --ignore." if len(places) > len(wanted) else ""
    raise TableError(
        f"{cause}, so they are read in order. The model takes {len(wanted)}, but there are "
        f"{len(places)}: {listing(table.names[place] for place in places)}.{way_out}"
    )
