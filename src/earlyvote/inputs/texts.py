"""Reading one column of text: a list, an array, a series, or a table with a single column."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import is_instance, is_sparse, refuse_masked
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.readers.base import Reader

_TEXT_TYPES = str, bytes


def _is_series(X: object) -> bool:
    kinds = ("pandas", "Series"), ("polars", "Series"), ("pyarrow", "ChunkedArray")
    return any(is_instance(X, *kind) for kind in (*kinds, ("pyarrow", "Array")))


def holds_texts(X: Any) -> bool:
    """Whether ``X`` is a list, a 1-D array or a series with a string among its first cells."""
    is_flat = isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.kind in "OUT"
    if not (is_flat or isinstance(X, list | tuple) or _is_series(X)):
        return False
    return any(isinstance(cell, str) for cell in cells_between(X, 0, min(len(X), 8)))


def cells_between(texts: Any, start: int, stop: int) -> list[Any]:
    """Return some cells of a list, a tuple, a 1-D array or a series, as Python's values."""
    if isinstance(texts, list | tuple):
        return list(texts[start:stop])
    if isinstance(texts, np.ndarray):
        return texts[start:stop].tolist()  # type: ignore[no-any-return]
    if hasattr(texts, "iloc"):
        return np.asarray(texts.array[start:stop], object).tolist()  # type: ignore[no-any-return]
    return Column(texts).part(start, stop).cells().tolist()  # type: ignore[no-any-return]


def read_texts(X: Any, owner: str) -> list[Any]:
    """Return the cells of a column, unchecked. ``owner`` names the step in error messages."""
    if isinstance(X, str | bytes):
        raise ValueError(f"{owner} takes a list of texts, but X is a single text. Pass [text].")
    if isinstance(X, Mapping) or is_sparse(X) or not (isinstance(X, Iterable) or as_frame(X)):
        raise TypeError(f"{owner} takes a list of texts, but X is a {type(X).__name__}.")
    refuse_masked(X)
    frame, shape = as_frame(X), getattr(X, "shape", (0,))
    if len(shape) != 1 and shape[1:] != (1,):
        raise ValueError(
            f"{owner} takes one column of text, but X has the shape {shape}. Pass that column."
        )
    if frame is not None:
        X = frame.columns[0].native
    elif isinstance(X, np.ndarray):
        X = np.asarray(X).reshape(-1)
    is_column = isinstance(X, np.ndarray) or _is_series(X)
    return cells_between(X, 0, len(X)) if is_column else list(X)


def as_column(cells: list[Any]) -> NDArray[np.object_]:
    """Return the cells as a table of shape (n_rows, 1)."""
    return np.fromiter(cells, object, len(cells))[:, None]


class TextReader(Reader):
    """Takes a sequence of strings, for a model whose first step is a text vectorizer."""

    name, by_type = "texts", False

    def accepts(self, X: Any) -> bool:
        if type(X) is list or type(X) is tuple:
            return len(X) > 0 and isinstance(X[0], _TEXT_TYPES)
        if type(X) is np.ndarray:
            return X.ndim == 1 and X.dtype.kind in "OUT" and len(X) > 0
        return _is_series(X) and len(X) > 0

    def signature(self, X: Any) -> Hashable:
        return self.name

    def as_table(self, X: Any) -> Any:
        return as_column(cells_between(X, 0, len(X)))

    def example(self, X: Any) -> Any:
        """Return the first text as a table of one cell, which is how a program sees the column."""
        return as_column(cells_between(X, 0, 1))


TEXTS = TextReader()
