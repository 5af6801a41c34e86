"""Gathering a text column as a few numbers: a projection of its weighted terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.term_counter import TermCounter, TermUse
from earlyvote.inputs.column import Column
from earlyvote.model.steps.operations import Floats
from earlyvote.model.steps.row_sums import project_entries
from earlyvote.model.steps.text import Embedding
from earlyvote.runtime.errors import DeclinedError


class Embedder:
    """Fills ``width`` slots, from ``first`` on, for the cells of the column ``source``."""

    def __init__(self, embedding: Embedding, first: int) -> None:
        table, self.weights = embedding.table, embedding.weights
        self.source, self.first, self.width = table.text, first, self.weights.shape[1]
        every = TermUse(np.arange(table.counting.width, dtype=np.int32))
        self.counter = TermCounter(table.counting, table.weighting, every, table.fills)
        self.reader = table.reader

    def embed(self, cells: Sequence[Any]) -> NDArray[Any]:
        """Return (n_cells, width), or raise `DeclinedError`."""
        if self.reader is not None:
            try:
                cells = list(map(self.reader, cells))
            except ValueError:
                raise DeclinedError from None
        starts, columns, values = self.counter.count(cells)
        return project_entries(values, columns, starts, self.weights)

    def fill(self, column: Column, start: int, stop: int, gathered: Floats) -> None:
        """Fill the slots of ``gathered`` (n_slots, n_rows). Each distinct text is read once."""
        try:
            values, index = column.part(start, stop).factorise()
        except TypeError:
            raise DeclinedError from None
        is_used = np.zeros(len(values), bool)  # An unused null may be refused.
        is_used[index] = True
        vectors = np.empty((self.width, len(values)))
        vectors[:, is_used] = self.embed([values[place] for place in np.flatnonzero(is_used)]).T
        vectors.take(index, 1, gathered[self.first : self.first + self.width], "wrap")
