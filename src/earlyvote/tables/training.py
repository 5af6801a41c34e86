"""A file read for training: the type of each column follows from all of its cells."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from earlyvote.tables.categories import distinct_texts, loose_key
from earlyvote.tables.features import make_frame, other_places
from earlyvote.tables.names import find_columns, listing
from earlyvote.tables.numbers import NumberReader
from earlyvote.tables.table import Chunk, Column, Table, TableError, as_mask
from earlyvote.tables.whole import is_numeric, join_chunks, read_words

MAX_CLASSES = 1000
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,17}")  # Only those that print as they were written.
_OR_CODES = " If the column holds codes, name it with --categorical, or with --ignore."


class Training(NamedTuple):
    X: Any
    """A pandas frame."""
    y: NDArray[Any]
    categorical: list[str]


def training_places(table: Table, target: str, ignored: Sequence[str]) -> list[int]:
    """Give the features' places, and then the target's."""
    places = other_places(table, [target, *ignored])
    find_columns(table, [table.names[place] for place in places])  # It refuses a repeated name.
    unnamed = [place for place, name in enumerate(table.names) if not name]
    return [*places, *unnamed, *find_columns(table, [target])]


def read_training(
    table: Table, chunks: Iterable[Chunk], decimal: str | None, categorical: Sequence[str]
) -> Training:
    """Read the chunks of `training_places`."""
    declared = {table.names[find_columns(table, [name])[0]] for name in categorical}
    *columns, target = join_chunks(chunks).columns
    if any(not column.name and _filled(column).any() for column in columns):
        warnings.warn("A column without a name, such as an index, is left out.", stacklevel=1)
    labelled = _filled(target)  # NA may well be a label.
    if not labelled.any():
        raise TableError(f"column {target.name!r} holds no labels.")
    warn_of_unlabelled(target.name, target.rows[~labelled])
    columns = [c if labelled.all() else c.keep(labelled) for c in columns if c.name]
    if not columns:
        raise TableError(f"it has no column to learn from, besides {target.name!r}.")
    y, numbers = _read_labels(target.keep(labelled)), NumberReader(decimal, table.doubts_points)
    numeric = {c.name: c for c in columns if c.name not in declared and is_numeric(c)}
    numbers.weigh(numeric.values())
    parts = [
        _read_finite(column, numbers)
        if column.name in numeric
        else pd.Categorical(read_words(column))
        for column in columns
    ]
    names = [column.name for column in columns]
    return Training(make_frame(parts, names), y, [name for name in names if name not in numeric])


def warn_of_unlabelled(name: str, rows: NDArray[np.int64]) -> None:
    if len(rows):
        message = f"Rows without a label in column {name!r} are left out: {listing(rows.tolist())}."
        warnings.warn(message, stacklevel=1)


def _filled(column: Column) -> NDArray[np.bool_]:
    present = ~as_mask(column.cells.is_null(nan_is_null=True))
    return present & as_mask(pc.not_equal(column.text(), ""))


def _read_labels(target: Column) -> NDArray[Any]:
    texts, picks = distinct_texts(target)
    if len(texts) == 1:
        raise TableError(f"column {target.name!r} holds one class, {texts[0]!r}, and needs two.")
    if len(texts) > min(MAX_CLASSES, max(20, len(picks) / 2)):
        raise TableError(
            f"column {target.name!r} holds {len(texts):,} different values in {len(picks):,} rows. "
            f"A target needs classes that recur, {MAX_CLASSES:,} at most, and not amounts or IDs."
        )
    counts = Counter(keys := [loose_key(text, None) for text in texts])
    if alike := [text for text, key in zip(texts, keys, strict=True) if counts[key] > 1]:
        warnings.warn(f"The labels {listing(alike)} are kept as different classes.", stacklevel=1)
    if len(lone := np.flatnonzero(np.bincount(picks)[picks] == 1)):
        warnings.warn(
            f"R{target.cite(int(lone[0]))[1:]}, which no other row does. It becomes a class: "
            "correct it if it is a slip, or delete the row if it is a note.",
            stacklevel=1,
        )
    if str(target.cells.type) == "bool":
        return np.asarray(target.cells)
    if all(map(_WHOLE_NUMBER.fullmatch, texts)):
        return np.array(list(map(int, texts))).take(picks)
    return np.array(texts, object).take(picks)


def _read_finite(column: Column, numbers: NumberReader) -> NDArray[np.float64]:
    floats = numbers.read(column, _OR_CODES).astype(np.float64, copy=False)
    if (huge := np.abs(floats) > np.finfo(np.float32).max).any():
        raise TableError(
            f"{column.cite(int(huge.argmax()))}, which is too large to train on. Clip it, or "
            "leave the cell empty if it is missing."
        )
    if np.isnan(floats).all():
        warnings.warn(f"Column {column.name!r} has no values.", stacklevel=1)
    return floats
