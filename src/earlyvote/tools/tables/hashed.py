"""Reading cells as CatBoost categories, which a model stores only as hashes."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from earlyvote.inputs.hashing import hash_cell
from earlyvote.tools.tables.categories import distinct_cells, loose_key
from earlyvote.tools.tables.table import FileColumn, TableError

_LARGEST = 2**64


class HashedReader:
    """Reads one column. A cell's spelling is changed only to one whose hash the model knows."""

    def __init__(self, known_hashes: frozenset[int], has_all: bool, decimal: str | None) -> None:
        self._known, self._has_all, self._decimal = known_hashes, has_all, decimal

    def read(self, column: FileColumn) -> Any:
        """Return a pandas Categorical of text. Nulls stay missing, and the model refuses them."""
        distinct, picks = distinct_cells(column)
        if distinct.is_text:
            values = list(map(self._as_learned, distinct.cells.to_pylist()))
        else:
            values = [self._digits(text) or text for text in distinct.text().to_pylist()]
        if "" in values and self._has_all and hash_cell("") not in self._known:
            row = column.rows[np.argmax(picks == values.index(""))]
            raise TableError(
                f"row {row}, column {column.name!r} is empty, but CatBoost has no missing "
                'category. Fill it as in training, for example with "nan" or "missing".'
            )
        return pd.Categorical(np.array([*values, np.nan], object)).take(picks)

    def _as_learned(self, text: str) -> str:
        if hash_cell(text) in self._known:
            return text
        others = text.strip(), self._digits(text.strip())
        return next((s for s in others if s is not None and hash_cell(s) in self._known), text)

    def _digits(self, text: str) -> str | None:
        """Return CatBoost's spelling of an integer such as 7.0, 007 or True, or else None."""
        key = loose_key(text, self._decimal)
        is_whole = isinstance(key, Decimal) and key.is_finite() and key == key.to_integral_value()
        return str(int(key)) if is_whole and key.copy_abs() < _LARGEST else None
