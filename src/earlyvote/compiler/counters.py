"""The feed of a CatBoost model with categories, whose program looks its counters up."""

import struct
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.feeds import FEW_ROWS
from earlyvote.compiler.plan import Feed
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.hashing import KnownHashes
from earlyvote.inputs.names import match_names
from earlyvote.inputs.readers.base import Reader, ReadFew
from earlyvote.inputs.readers.requests import RequestReader
from earlyvote.inputs.requests import picker
from earlyvote.inputs.rows import ComputedRows, Rows
from earlyvote.inputs.schema import Schema
from earlyvote.model.steps.counters import Counters, Gathered
from earlyvote.runtime.counters import CounterTables
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.runner import Runner

_FLOAT32 = np.dtype(np.float32)
_NUMBERS = {float, int, bool, np.float64, np.float32}


class CounterProgram:
    """The hash tables of one model, which all its plans share."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.step = runner, cast(Counters, runner.model.steps[-1])
        self.tables = CounterTables(
            range(len(self.step.numbers)), self.step.flags, self.step.projections
        )
        self.hashes = KnownHashes(self.step.known_hashes())

    def feed(self, reader: Reader, X: Any, has_signature: bool) -> Feed | None:
        """Return None for requests that must first become a table."""
        schema = self.step.schema
        if isinstance(reader, RequestReader):
            return _RequestFeed(self, reader) if has_signature and schema.names else None
        if not has_signature:
            return _TableFeed(self, reader, None, has_signature)
        try:
            self.step.gather(reader.take(X, [0]))  # It checks the names and the shape.
        except (ValueError, TypeError):
            raise DeclinedError from None
        if isinstance(X, np.ndarray) and X.dtype != object:  # Its columns are quick to take out.
            return _TableFeed(self, reader, None, has_signature)
        places = (frame := as_frame(X)) and match_names(frame.names, schema, frame.library)
        cells = _CellGatherer(self, places or range(schema.n_columns))
        return _TableFeed(self, reader, cells, has_signature)


class _CountedRows(ComputedRows):
    """Rows whose counters are looked up a block at a time, since there may be thousands."""

    block_bytes = 1 << 21  # So that a block is still in the cache when the trees read it.

    def __init__(self, gathered: Gathered, tables: CounterTables, schema: Schema) -> None:
        super().__init__(np.broadcast_to(0, (gathered.shape[1], tables.width)), schema, np.float32)
        self._gathered, self._tables = gathered, tables

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        return self._tables.run(self._gathered, start, stop)

    def take(self, rows: slice | NDArray[np.intp]) -> ComputedRows:
        gathered = self._gathered  # `take` keeps the order of the axes in memory, unlike indexing.
        part = gathered[:, rows].copy() if isinstance(rows, slice) else gathered.take(rows, axis=1)
        return _CountedRows(part, self._tables, self.schema)

    def on_columns(self, columns: NDArray[np.int32]) -> ComputedRows:
        # The step has read the user's cells, so its output needs no names or other conventions.
        schema = Schema(len(columns), None, self.schema.owner, self.schema.conventions)
        return _CountedRows(self._gathered, self._tables.on_columns(columns), schema)


class _CounterFeed(Feed):
    def __init__(self, program: CounterProgram, reader: Reader) -> None:
        self.name = f"{reader.name} -> counters for {program.tables.width} columns"
        self.runner, self._program, self._reader = program.runner, program, reader

    @abstractmethod
    def _count(self, X: Any) -> int: ...

    @abstractmethod
    def _gather(self, X: Any) -> Gathered: ...

    def few_reader(self) -> ReadFew | None:
        return self._few

    def _few(self, X: Any, most_rows: int) -> NDArray[Any] | None:
        n_rows = self._count(X)
        return self._program.tables.run(self._gather(X), 0, n_rows) if n_rows <= most_rows else None

    def rows(self, X: Any) -> Rows:
        schema = self.runner.model.scorer.schema
        assert schema is not None
        return _CountedRows(self._gather(X), self._program.tables, schema)


class _RequestFeed(_CounterFeed):
    _reader: RequestReader

    def __init__(self, program: CounterProgram, reader: RequestReader) -> None:
        super().__init__(program, reader)
        step, schema = program.step, program.step.schema
        names = schema.names or ()
        self._cells = _CellGatherer(program, names)
        # A dict must have the columns that no tree reads too, as the original demands.
        wanted = {place for place, spec in enumerate(schema.columns) if spec.kind != "unused"}
        self._unread = picker([names[place] for place in wanted - {*step.numbers, *step.hashed}])

    def _count(self, X: Any) -> int:
        return len(self._reader.cells(X))

    def _gather(self, X: Any) -> Gathered:
        rows = self._reader.cells(X)
        try:
            for row in rows:
                self._unread(row)
            gathered = self._cells.gather(rows)
        except KeyError:
            raise DeclinedError from None
        if gathered is None:
            raise DeclinedError
        return gathered


class _TableFeed(_CounterFeed):
    def __init__(
        self,
        program: CounterProgram,
        reader: Reader,
        cells: "_CellGatherer | None",
        has_length: bool,
    ) -> None:
        super().__init__(program, reader)
        self._cells, self._has_length = cells, has_length

    def few_reader(self) -> ReadFew | None:
        return self._few if self._has_length else None

    def _count(self, X: Any) -> int:
        return len(X)

    def _gather(self, X: Any) -> Gathered:
        if self._cells and len(X) <= FEW_ROWS:
            rows = self._reader.cells(X, keeps_integers=True)
            is_exact = rows is not None and not self._cells.has_huge_integers(rows)
            if rows and is_exact and (gathered := self._cells.gather(rows)) is not None:
                return gathered
        return self._program.step.gather(X)


class _CellGatherer:
    """Gathers rows of Python values. It returns None for anything unusual, and raises no error."""

    def __init__(self, program: CounterProgram, keys: Sequence[Any]) -> None:
        """``keys`` has each column's key in a row."""
        step = program.step
        self._numbers = picker([keys[column] for column in step.numbers])
        self._categories = picker([keys[column] for column in step.hashed])
        self._hash = program.hashes.of
        self._n_slots = len(step.numbers) + len(step.hashed)
        self._pack = struct.Struct(f"={len(step.numbers)}f{len(step.hashed)}i").pack

    def gather(self, rows: Sequence[Any]) -> Gathered | None:
        packed = bytearray()
        try:
            for row in rows:
                if not _NUMBERS.issuperset(map(type, numbers := self._numbers(row))):
                    if not _NUMBERS.issuperset(type(cell) for cell in numbers if cell is not None):
                        return None
                    numbers = [np.nan if number is None else number for number in numbers]
                packed += self._pack(*numbers, *self._hash(self._categories(row)))
        except (TypeError, OverflowError, struct.error):
            return None
        if len(rows) == 1:  # One row is its own transpose.
            return np.ndarray((self._n_slots, 1), _FLOAT32, packed)
        return np.ascontiguousarray(np.ndarray((len(rows), self._n_slots), np.float32, packed).T)

    def has_huge_integers(self, rows: Sequence[Any]) -> bool:
        """A column rounds such an integer to float32 at once, and `gather` through float64."""
        numbers = (cell for row in rows for cell in self._numbers(row) if type(cell) is int)
        return max(map(abs, numbers), default=0) > 2**53
