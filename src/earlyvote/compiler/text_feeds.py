"""The feed of a model with text columns, which hands its engine sparse rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.plan import Feed
from earlyvote.compiler.tables import TABLES
from earlyvote.compiler.terms import TermColumns
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.readers.base import Reader, ReadFew
from earlyvote.inputs.readers.requests import RequestReader
from earlyvote.inputs.rows import Rows
from earlyvote.inputs.schema import Schema
from earlyvote.inputs.sparse import Compressed, Entries, SparseRows, UsedColumns
from earlyvote.inputs.texts import TEXTS, cells_between
from earlyvote.model.steps.formulas import Source
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.runner import Runner

_ROW_ENTRIES = 256
"""What a text is taken to cost, in entries of a sparse row, when blocks and threads are planned."""
_TEXTS_AT_ONCE = 2048


class TermRows(SparseRows):
    """Sparse rows that are computed from texts a block at a time, as the engine asks for them."""

    def __init__(
        self,
        read: Callable[[int, int], Compressed],
        n_rows: int,
        terms: TermColumns,
        schema: Schema,
    ) -> None:
        shaped = np.broadcast_to(0, (n_rows, schema.n_columns))
        Rows.__init__(self, shaped, schema, terms.absent.dtype.type)
        self._read, self._terms = read, terms

    @property
    def row_entries(self) -> int:
        return _ROW_ENTRIES

    def in_order(self, start: int, stop: int) -> Compressed:
        firsts = range(start, stop, _TEXTS_AT_ONCE)
        parts = [self._read(first, min(first + _TEXTS_AT_ONCE, stop)) for first in firsts]
        if len(parts) == 1:
            return parts[0]
        counts = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        columns = np.concatenate([np.empty(0, np.int32), *(part.columns for part in parts)])
        values = np.concatenate([np.empty(0), *(part.values for part in parts)])
        return Compressed(counts.cumsum(dtype=np.intp), columns, values)

    def entries(self, start: int, stop: int, used: UsedColumns) -> Entries:
        """Fusing has dropped the unused columns already."""
        assert len(used.used) == self.schema.n_columns
        starts, columns, values = self.in_order(start, stop)
        rows = Compressed(starts, columns, values.astype(self.precision, copy=False))
        return Entries(rows, self._terms.absent)

    def _cells(self, start: int, stop: int) -> NDArray[Any]:
        return self._terms.dense(self.in_order(start, stop))


class TextFeed(Feed):
    """Counts the terms of the text columns, and leaves any other columns to the feed ``others``."""

    def __init__(
        self,
        reader: Reader,
        keys: Sequence[Any],
        terms: TermColumns,
        others: Feed | None,
        runner: Runner,
    ) -> None:
        """``keys`` has each column's key in a request. It is not used for tables."""
        counted = f"term counts for {len(terms.absent)} columns"
        self.name = f"{others.name} and {counted}" if others else f"{reader.name} -> {counted}"
        self._reader, self._keys, self._terms, self.runner = reader, keys, terms, runner
        self._others, self._few_others = others, others.few_reader() if others else None
        self._takes_entries = runner.model.scorer.kind == "linear"

    def few_reader(self) -> ReadFew:
        return self._few

    def _few(self, X: Any, most_rows: int) -> Any:
        terms, block = self._terms, None
        # A list of texts is the usual request, so it is read with the fewest calls.
        is_list = self._reader is TEXTS and type(X) is list
        if (n_rows := len(X) if is_list else self._count_rows(X)) > most_rows:
            return None
        if self._few_others is not None:
            block = self._few_others(X, most_rows)
        if is_list:
            texts = [X] * len(terms.texts)
        else:
            texts = [self._open(X, source)(0, n_rows) for source in terms.texts]
        rows = terms.join(texts, block)
        return rows if self._takes_entries else terms.dense(rows)

    def rows(self, X: Any) -> Rows:
        others = self._others.rows(X) if self._others else None
        columns = {source: self._open(X, source) for source in self._terms.texts}

        def read(start: int, stop: int) -> Compressed:
            block = None
            if others is not None:
                block = (
                    others.block(start, stop) if isinstance(others, Rows) else others[start:stop]
                )
            cells = {source: column(start, stop) for source, column in columns.items()}
            return self._terms.join([cells[source] for source in self._terms.texts], block)

        schema = self.runner.model.scorer.schema
        assert schema is not None
        return TermRows(read, self._count_rows(X), self._terms, schema)

    def _count_rows(self, X: Any) -> int:
        if isinstance(self._reader, RequestReader):
            return len(self._reader.cells(X))
        return len(X[0] if self._reader is TABLES else X)

    def _open(self, X: Any, source: Source) -> Callable[[int, int], list[Any]]:
        """Return a function from a start and a stop to those cells of a text column."""
        reader, place = self._reader, source.column
        if reader is TEXTS:
            return partial(cells_between, X)
        if isinstance(reader, RequestReader):
            return partial(_cells_of_requests, reader.cells(X), self._keys[place])
        table = X[source.table] if reader is TABLES else X
        if (frame := as_frame(table)) is None:
            if isinstance(table, np.ndarray):
                return partial(cells_between, table[:, place])
            return lambda start, stop: [row[place] for row in table[start:stop]]
        is_pandas = frame.library == "pandas"  # It is slow to split a frame into all its columns.
        return partial(
            cells_between, table.iloc[:, place] if is_pandas else frame.columns[place].native
        )


def _cells_of_requests(rows: Sequence[Any], key: Any, start: int, stop: int) -> list[Any]:
    """In a request, None means NaN."""
    try:
        return [np.nan if (cell := row[key]) is None else cell for row in rows[start:stop]]
    except LookupError:
        raise DeclinedError from None
