"""Getting the user's rows to the stages of a cascade. Each kind of layout has an intake."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.inputs.texts import read_texts
from earlyvote.model.cascade.columns import CheapRows, TableLayout

Positions = NDArray[np.intp]
"""Ascending positions among the rows of one call. A stage is never given an empty array."""
NO_ROWS = object()
"""Stands for an empty table that lacks its costly columns. ``fetch`` is not called for no rows."""


class StageRows:
    """The rows of one call, from which each stage picks those that are still open."""

    def __init__(self, X: Any, n_rows: int) -> None:
        self._X, self.n_rows = X, n_rows

    def whole(self, rows: Positions) -> Any:
        """Return some rows with all their columns, in the user's kind of container."""
        return pick_items(self._X, rows)

    def cheap(self, rows: Positions) -> Any:
        """Return what a distilled stage reads of some rows, or None if it must not answer them."""
        return self.whole(rows)

    def prepared(self, start: int, stop: int) -> "StageRows":
        """Do any work that the stages share on a block of rows. Positions keep their meaning."""
        return self


class Intake:
    """For a plain `RowLayout`: the stages get the rows as they come."""

    def read(self, X: Any) -> StageRows:
        X = read_items(X)
        return StageRows(X, count_items(X))

    def whole(self, X: Any) -> Any:
        """Return every row as the last stage takes it, or `NO_ROWS`."""
        return X


class TextIntake(Intake):
    """For a `TextLayout`: the stages get a list, whatever held the texts."""

    def read(self, X: Any) -> StageRows:
        texts = self.whole(X)
        return StageRows(texts, len(texts))

    def whole(self, X: Any) -> Any:
        return read_texts(X, "The model")


class TableIntake(Intake):
    """For a `TableLayout`. It also takes `CheapRows`, whose costly columns it fetches as needed."""

    def __init__(self, layout: TableLayout) -> None:
        self._layout = layout

    def read(self, X: Any) -> StageRows:
        if isinstance(X, CheapRows):
            return _FetchedRows(X, self._layout)
        X = read_items(X)
        return _TableRows(X, count_items(X), self._layout.seen_in_whole(X))

    def whole(self, X: Any) -> Any:
        if isinstance(X, CheapRows):
            n_rows = count_items(X.X)
            return self._layout.complete(X, np.arange(n_rows)) if n_rows else NO_ROWS
        if self._layout.costly:
            self._layout.seen_in_whole(X)  # It raises if X lacks the costly columns.
        return X


class _TableRows(StageRows):
    def __init__(self, X: Any, n_rows: int, seen: Any) -> None:
        self._X, self.n_rows, self._seen = X, n_rows, seen

    def cheap(self, rows: Positions) -> Any:
        if self._seen is None or len(rows) == self.n_rows:
            return self._seen
        return pick_items(self._seen, rows)


class _FetchedRows(_TableRows):
    def __init__(self, cheap: CheapRows, layout: TableLayout) -> None:
        super().__init__(cheap, count_items(cheap.X), layout.seen_in_cheap(cheap.X))
        self._layout = layout

    def whole(self, rows: Positions) -> Any:
        return self._layout.complete(self._X, rows)
