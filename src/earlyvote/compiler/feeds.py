"""The feeds that run a fused program: one for requests, and one for tables."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.gather import CellGatherer, ColumnGatherer, Gather
from earlyvote.compiler.plan import Feed
from earlyvote.inputs.readers.base import Reader, ReadFew
from earlyvote.inputs.readers.requests import RequestReader
from earlyvote.inputs.rows import Rows
from earlyvote.inputs.schema import Schema
from earlyvote.model.steps.operations import Floats
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.program import MEMORY_SIZE, Program
from earlyvote.runtime.runner import Runner

FEW_ROWS = 16
"""Up to this many rows, reading a table cell by cell is quicker than column by column."""
_GATHERED_CELLS = 1 << 19


class FusedRows(Rows):
    """Rows that go through a program a block at a time, as the engine asks for them."""

    def __init__(self, gather: Gather, n_rows: int, program: Program, schema: Schema) -> None:
        super().__init__(np.broadcast_to(0, (n_rows, program.width)), schema, program.precision)
        self._gather, self._program = gather, program

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        size = max(_GATHERED_CELLS // self._program.n_slots, 64)
        spans = ((first, min(first + size, stop)) for first in range(start, stop, size))
        parts = [self._program.run(*self._gather(*span)) for span in spans]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def check_values(self, block: NDArray[Any], start: int) -> None:
        """The program has checked them."""


class _CellProgram:
    """Runs a program on a few rows of Python values. A single row reuses its working memory."""

    def __init__(self, cells: CellGatherer, program: Program) -> None:
        self._cells, self._program = cells, program
        self._idle: list[tuple[Floats, memoryview, Floats]] = []  # One for each concurrent thread.

    def run(self, rows: Sequence[Any]) -> NDArray[Any]:
        if len(rows) != 1:
            return self._program.run(self._cells.gather(rows), True)
        try:
            gathered, memory, values = buffers = self._idle.pop()
        except IndexError:
            gathered = np.empty((1, self._program.n_slots))
            gathered, memory, values = buffers = gathered, gathered.data, np.empty(MEMORY_SIZE)
        self._cells.write(rows[0], memory, 0)
        block = self._program.run(gathered, True, values)
        self._idle.append(buffers)
        return block


class _FusedFeed(Feed):
    def __init__(self, container: str, program: Program, runner: Runner) -> None:
        self.name = f"{container} -> a program for {program.width} columns"
        self._program, self.runner = program, runner

    def few_reader(self) -> ReadFew:
        return self._few

    @abstractmethod
    def _few(self, X: Any, most_rows: int) -> NDArray[Any] | None: ...

    def _in_blocks(self, gather: Gather, n_rows: int) -> FusedRows:
        schema = self.runner.model.scorer.schema
        assert schema is not None
        if schema.n_columns != self._program.width:  # The others hold the terms of texts.
            schema = replace(schema, n_columns=self._program.width)
        return FusedRows(gather, n_rows, self._program, schema)


class RequestFeed(_FusedFeed):
    def __init__(
        self, reader: RequestReader, cells: CellGatherer, program: Program, runner: Runner
    ) -> None:
        super().__init__(reader.name, program, runner)
        self._rows_of, self._gather = reader.cells, cells.gather
        self._run = _CellProgram(cells, program).run

    def _few(self, X: Any, most_rows: int) -> NDArray[Any] | None:
        rows = self._rows_of(X)
        return self._run(rows) if len(rows) <= most_rows else None

    def rows(self, X: Any) -> Rows:
        rows = self._rows_of(X)
        return self._in_blocks(lambda a, b: (self._gather(rows[a:b]), True), len(rows))


class NullGuard:
    """Makes sure that a program suits the nulls in a batch.

    A null can change the dtype in which steps pass a column on, and with it their rounding. A
    program is compiled on rows without nulls, and again the first time that a column has one. It
    nearly always comes out the same, and that column is not looked at any more.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        tables: Sequence[Any],
        is_same_for: Callable[[Sequence[Any]], bool],
    ) -> None:
        self._readers, self._is_same_for, self._has_differed = readers, is_same_for, False
        self._untried = {
            (place, column)
            for place, (reader, table) in enumerate(zip(readers, tables, strict=True))
            for column in reader.nullable_columns(table)
        }

    def check(self, tables: Sequence[Any]) -> None:
        """Raise `DeclinedError` unless the program is known to suit these tables."""
        readers = self._readers
        firsts = {(t, c): readers[t].first_null(tables[t], c) for t, c in self._untried}
        if not (firsts := {column: row for column, row in firsts.items() if row is not None}):
            return
        rows = sorted({row for row in firsts.values() if row is not None})
        examples = [reader.take(X, rows) for reader, X in zip(readers, tables, strict=True)]
        if self._has_differed or not self._is_same_for(examples):
            self._has_differed = True
            raise DeclinedError
        self._untried = self._untried - firsts.keys()  # A new set, as other threads may be reading.


class TableFeed(_FusedFeed):
    """Takes a list of tables if ``is_several``, and otherwise a single one."""

    def __init__(
        self,
        readers: Sequence[Reader],
        is_several: bool,
        gatherers: tuple[CellGatherer | None, ColumnGatherer],
        nulls: NullGuard,
        program: Program,
        runner: Runner,
    ) -> None:
        super().__init__(" and ".join(reader.name for reader in readers), program, runner)
        self._cells_of, self._is_several, self._nulls = readers[0].cells, is_several, nulls
        self._as_table, (cells, self._columns) = readers[0].as_table, gatherers
        self._cells = None if cells is None else _CellProgram(cells, program)

    def _tables(self, X: Any) -> Sequence[Any]:
        return X if self._is_several else (self._as_table(X),)

    def _few(self, X: Any, most_rows: int) -> NDArray[Any] | None:
        if (n_rows := len(X[0] if self._is_several else X)) > most_rows:
            return None
        tables = self._tables(X)
        if self._cells and n_rows <= FEW_ROWS and (rows := self._cells_of(tables[0])) is not None:
            try:
                return self._cells.run(rows)
            except DeclinedError:
                pass  # A cell cannot say what its null stands for, but its column can.
        self._nulls.check(tables)
        return self._program.run(*self._columns.open(tables)(0, n_rows))

    def rows(self, X: Any) -> Rows | NDArray[Any]:
        if (block := self._few(X, FEW_ROWS)) is not None:
            return block
        self._nulls.check(tables := self._tables(X))
        return self._in_blocks(self._columns.open(tables), len(tables[0]))
