"""A bounded buffer of the latest rows that the original has labelled."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import frame_library, is_sparse
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.items import pick_items
from earlyvote.inputs.joining import join_tables

_SMALL_PIECE, _PIECES_TO_MERGE = 16, 32
"""Small pandas frames are merged, since each takes far more memory than its values."""
_MOST_CELLS = 1 << 25
_LEAST_PIECES = 4  # Rows leave a piece at a time, so one piece must not fill the buffer.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Piece(NamedTuple):
    X: Any
    labels: NDArray[np.intp]
    """(n_rows,) The original's class indices."""
    tickets: NDArray[np.int64]
    """(n_rows,) Serial numbers for the rows that form a uniform sample of the stream, else -1."""


class Examples(NamedTuple):
    """Rows to fit early answers on."""

    X: Any
    labels: NDArray[np.intp]
    lots: NDArray[np.float64]
    """(n_rows,) NaN, except in the uniform sample since the data last shifted. There, each row has
    a number from 0 to 1 that never changes, so that no fit trains on another fit's test rows."""


class Buffer:
    """The caller must hold a lock around each method but `room_for`."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows, self.n_rows = most_rows, 0
        self._pieces: deque[Piece] = deque()
        self._n_tickets = self._first_ticket = self._n_small = 0

    def room_for(self, X: Any) -> int:
        """Return the most rows like these that one call of `add` may be given."""
        return max(self._capacity(X) // _LEAST_PIECES, 1)

    def _capacity(self, X: Any) -> int:
        width = 1 if is_sparse(X) else math.prod(getattr(X, "shape", ())[1:])
        return min(self._most_rows, max(_MOST_CELLS // max(width, 1), 1))

    def add(self, X: Any, labels: NDArray[np.intp], is_sample: NDArray[np.bool_]) -> None:
        """Keep some rows, which nothing else may refer to, and drop the oldest if it is full."""
        tickets = np.where(is_sample, self._n_tickets + np.arange(len(labels)), -1)
        self._n_tickets += len(labels)
        self.n_rows += len(labels)
        self._pieces.append(Piece(X, labels, tickets))
        capacity = self._capacity(X)
        while self.n_rows > capacity:
            self.n_rows -= len(self._pieces.popleft().labels)
        self._n_small = self._n_small + 1 if len(labels) < _SMALL_PIECE else 0
        if self._n_small == _PIECES_TO_MERGE:
            self._merge_latest(min(_PIECES_TO_MERGE, len(self._pieces)))

    def _merge_latest(self, n_pieces: int) -> None:
        by_form: dict[Hashable, list[Piece]] = {}
        for piece in [self._pieces.pop() for _ in range(n_pieces)][::-1]:
            by_form.setdefault(_form_of(piece.X), []).append(piece)
        for pieces in by_form.values():
            is_pandas = frame_library(pieces[0].X) == "pandas"
            self._pieces.extend([_join(pieces)] if is_pandas else pieces)
        self._n_small = 0

    def restart_sample(self) -> None:
        """Stop treating the rows so far as a sample of the stream. Their labels remain true."""
        self._first_ticket = self._n_tickets

    def snapshot(self) -> tuple[list[Piece], int]:
        """Return the arguments of `as_examples`, which is too slow to call under the lock."""
        return list(self._pieces), self._first_ticket


def as_examples(pieces: Sequence[Piece], first_ticket: int) -> Examples:
    """Join the rows. If they came in several kinds of container, keep the most common kind."""
    forms, sizes = [_form_of(piece.X) for piece in pieces], Counter[Hashable]()
    for form, piece in zip(forms, pieces, strict=True):
        sizes[form] += len(piece.labels)
    ((common, _),) = sizes.most_common(1)
    X, labels, tickets = _join([p for p, form in zip(pieces, forms, strict=True) if form == common])
    return Examples(
        X, labels, np.where(tickets >= first_ticket, tickets * _GOLDEN_RATIO % 1, np.nan)
    )


def pick_examples(examples: Examples, rows: NDArray[np.intp]) -> tuple[Any, NDArray[np.intp]]:
    return pick_items(examples.X, rows), examples.labels[rows]


def _form_of(X: Any) -> tuple[Any, ...]:
    """Return a key that is equal for containers that can be joined."""
    if isinstance(X, Mapping):
        return tuple((name, _form_of(part)) for name, part in X.items())
    if frame := as_frame(X):
        return type(X), tuple(frame.names)
    if hasattr(X, "shape"):
        return type(X), tuple(X.shape[1:])
    return list, isinstance(X[0], Mapping)


def _join(pieces: Sequence[Piece]) -> Piece:
    tables, labels, tickets = zip(*pieces, strict=True)
    if frame_library(tables[0]) == "pyarrow":
        import pyarrow

        tables = tuple(map(pyarrow.table, tables))  # Record batches cannot be joined.
    places = np.split(np.arange(sum(map(len, labels))), np.cumsum(list(map(len, labels)))[:-1])
    if isinstance(tables[0], Mapping):
        X: Any = {name: join_tables([t[name] for t in tables], places) for name in tables[0]}
    else:
        X = join_tables(tables, places)
    return Piece(X, np.concatenate(labels), np.concatenate(tickets))
