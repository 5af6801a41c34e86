"""Lowering text columns: the calls that count terms, and that pass them on, one row at a time."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler import term_kernel
from earlyvote.compiler.embedding import Embedder
from earlyvote.compiler.export.image import Address, Image, PerRow, Word, routine_for
from earlyvote.compiler.export.letters import spaces_that, spelling_of, words_of_pattern
from earlyvote.compiler.export.routines import N_ROWS
from earlyvote.compiler.export.slots import SlotTable
from earlyvote.compiler.term_counter import CounterParts, TermCounter, classes_below
from earlyvote.compiler.terms import TermColumns, compress_rows, merge_rows, spread_rows
from earlyvote.inputs.numbers import CellError, is_missing
from earlyvote.inputs.sparse import Compressed
from earlyvote.model.steps.row_sums import add_sparse_products
from earlyvote.runtime.library.control import COPY
from earlyvote.runtime.library.terms import (
    GAPS,
    ROW_CALL,
    prepare_text,
    run_each_row,
    start_projection,
)

_MOST_BYTES = 1 << 20  # Of one text. Memory that is never touched costs nothing.


class RowByRow:
    """Collects calls on buffers of one row. `call` runs them on each row of a block."""

    def __init__(self, image: Image, slots: SlotTable, fault: Address) -> None:
        self._image, self._slots, self._fault = image, slots, fault
        self._calls: list[dict[str, Word]] = []
        self._inputs: list[dict[str, Word]] = []
        self._results: list[dict[str, Word]] = []

    def add(self, kernel: Any, *arguments: Any, column: int = -1) -> None:
        self._calls.append({"call": self._image.call(kernel, *arguments), "column": column})

    def result(self, whole: PerRow) -> NDArray[Any]:
        """Return a buffer of one row, which is copied to ``whole`` after the calls."""
        return self._row_of(whole, self._results)

    def _row_of(self, whole: PerRow, copies: list[dict[str, Word]]) -> NDArray[Any]:
        address, part = self._image.address, self._image.buffer((1, *whole.shape[1:]), whole.dtype)
        copies.append(
            {"whole": address(whole), "part": address(part), "row_words": part.nbytes // 4}
        )
        return part

    def call(self) -> Address:
        image, copies = self._image, [*self._inputs, *self._results]
        calls = image.records(ROW_CALL, *self._calls), len(self._calls)
        listed = image.records(COPY, *copies), len(self._inputs), len(copies)
        return image.call(run_each_row, *calls, *listed, self._fault, N_ROWS)

    def join(self, terms: TermColumns, block: PerRow | None) -> Compressed:
        """Do what `TermColumns.join` does."""
        pairs = zip(terms.texts, terms.counters, strict=True)
        rows, *others = (self._count(source.column, counter) for source, counter in pairs)
        if block is not None and block.shape[1]:
            others.append(own := self._empty_row(block.shape[1]))
            cells = self._row_of(block, self._inputs)
            self.add(compress_rows, own.starts, cells, terms.other_places, *own[1:])
        for own in others:
            both = self._empty_row(len(rows.values) + len(own.values))
            self.add(merge_rows, *rows, *own, *both)
            rows = both
        return rows

    def spread(self, terms: TermColumns, rows: Compressed) -> PerRow:
        """Do what `TermColumns.dense` does."""
        X = self._image.per_row(terms.absent.dtype, len(terms.absent))
        self.add(spread_rows, *rows, terms.absent, self.result(X))
        return X

    def embed(self, embedder: Embedder) -> PerRow:
        """Do what `Embedder.embed` does."""
        starts, columns, values = self._count(
            embedder.source.column, embedder.counter, embedder.reader
        )
        weights, image = embedder.weights, self._image
        vectors = image.per_row(weights.dtype, embedder.width)
        cast, sums = image.buffer(len(values), weights.dtype), self.result(vectors)
        self.add(start_projection, starts, values, cast, sums)
        self.add(add_sparse_products, cast, columns, starts, weights, sums)
        return vectors

    def _empty_row(self, size: int) -> Compressed:
        buffer = self._image.buffer
        return Compressed(buffer(2, np.intp), buffer(size, np.int32), buffer(size, np.float64))

    def _count(
        self, column: int, counter: TermCounter, reader: Callable[[Any], Any] | None = None
    ) -> Compressed:
        """Do what `TermCounter.count` does."""
        image, spare, parts = self._image, self._slots.spare, counter.parts()
        analyzer = parts.counting.analyzer
        settings, *tables, idf, places, factors = parts.constants
        self._slots.add_texts(column, cells := image.per_row(np.int64, 2))
        ends, data = image.buffer(1, np.int64), spare("text", _MOST_BYTES, np.uint8)
        given = self._row_of(cells, self._inputs)[0], self._gaps(parts, reader)
        self.add(prepare_text, *given, spelling_of(analyzer), ends, data, column=column)

        classes = classes_below(sys.maxunicode + 1)
        if settings["cutting"] == term_kernel.TOKENS:  # Python uses its regular expressions.
            settings = settings.copy()
            classes, settings["shortest_word"] = words_of_pattern(analyzer.token_pattern)
            settings["cutting"] = term_kernel.WORDS
        classes = classes[: 0x80 if analyzer.strip_accents == "ascii" else None]
        size, (logarithms, *tally) = _MOST_BYTES + term_kernel.SPARE, parts.memory
        line = spare("line", size, np.uint8), spare("cuts", size, np.int64)
        counts = (spare(f"tally {n}", len(own), own.dtype) for n, own in enumerate(tally))
        (text := data.view()).flags.writeable = False  # Python's kernel is compiled for that.
        rows = self._empty_row(parts.counting.width)
        before = ends, text, classes, logarithms, *line, *counts, settings
        after = idf, places, factors, *rows
        # A hash table's characters follow it, so the image cannot take it as a plain array.
        pairs = zip(parts.tables, tables, strict=True)
        placed = tuple((image.constant(table.to_bytes()), len(own)) for table, own in pairs)
        routine = routine_for(term_kernel.count_terms, *before, *tables, *after)
        call = image.words([image.function(routine), *image.flatten((before, placed, after))])
        self._calls.append({"call": call, "column": column})
        return rows

    def _gaps(self, parts: CounterParts, reader: Any) -> Address:
        """``reader`` is None, or a `LabelReader` bound to the function that calls it."""
        image = self._image
        try:
            fill = parts.as_text(math.nan)
            gaps: dict[str, Word] = {"fill": image.text(fill), "fill_length": len(fill.encode())}
        except (CellError, UnicodeError):
            gaps = {"fill_length": -1}
        if reader is not None:
            gaps["nulls"] = image.text_table(dict.fromkeys(sorted(reader.args[0].nulls), 0))
            gaps["spaces"] = image.text_table(spaces_that(lambda own: is_missing(reader(own * 99))))
        return image.records(GAPS, gaps)
