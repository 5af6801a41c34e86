"""Which of a table's columns a model reads as categories, and the codes that they become."""

import itertools
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import MISSING, UNKNOWN, WRONG_TYPE, Categories
from earlyvote.inputs.frames import Column, Factors, Frame
from earlyvote.inputs.numbers import CellError, Locate, is_missing
from earlyvote.inputs.schema import Schema

Lookups = dict[int, Categories | None]
"""By a column's position. None takes the column's own codes."""


def find_coded_columns(frame: Frame, schema: Schema) -> Lookups:
    rule, placed = schema.conventions.categories, schema.lookups
    if rule == "by value":
        return placed
    kinds = [] if frame.is_plain else [column.kind for column in frame.columns]
    typed = [place for place, kind in enumerate(kinds) if kind == "category"]
    # The libraries refuse text. We take it for categories, where it is plain which it stands for.
    worded = [place for place, kind in enumerate(kinds) if kind in ("category", "text", "object")]
    if rule == "typed in order":
        ordered = schema.ordered_lookups
        if schema.ordered_categories is None and (frame.library == "pandas" or not typed):
            return dict.fromkeys(typed)
        if len(typed) == len(ordered):
            return dict(zip(typed, ordered, strict=True))
        if not worded and frame.library != "pandas":  # Only pandas's frames are ever recoded.
            return {}
        texts = [p for p in worded if kinds[p] != "object" or _holds_text(frame.columns[p])]
        if not placed and len(texts) == len(ordered):
            return dict(zip(texts, ordered, strict=True))
    known = {p: lookup for p, lookup in placed.items() if lookup is not None or p in typed}
    if set(typed) <= set(known) <= set(worded) and (placed or not schema.ordered_categories):
        return known
    raise ValueError(
        f"X has categories in the columns {[frame.names[place] for place in worded]}, which are "
        f"not the {len(placed or schema.ordered_lookups)} that had them when {schema.owner} was "
        "fitted. Give each column the type that it had then."
    )


def _holds_text(column: Column) -> bool:
    """A column of objects may as well be numbers or booleans with gaps."""
    present = (cell for cell in column.cells() if not is_missing(cell))
    return isinstance(next(present, ""), str)


def encode(
    column: Column, lookup: Categories | None, schema: Schema, locate: Locate
) -> NDArray[np.float64]:
    """Give each cell's code, by the schema's conventions."""
    factors, conventions = column.factorise(), schema.conventions
    if lookup is None:
        return np.where(factors.codes < 0, np.nan, factors.codes)
    codes = lookup.look_up(factors.values)
    if conventions.cuts_names and (codes == UNKNOWN).any():
        garbled = lookup.look_up(_cut_by_characters(factors.values))
        codes = codes if (garbled == UNKNOWN).any() else garbled
    if conventions.categories == "typed" and len(schema.missing_columns):
        _refuse_recoding(codes[:-1], schema, locate)

    known = lookup.values[0] if lookup.values else None
    advice = "Text never equals a number: give it the type that it had."
    _refuse(
        codes == WRONG_TYPE,
        factors,
        locate,
        f"but was fitted on values such as {known!r}. {advice}",
    )
    if conventions.unknown_category is None:
        cause = (
            f"which {schema.owner} does not know. Give the column the categories that "
            "it had in training, so that others become missing."
        )
        _refuse(codes == UNKNOWN, factors, locate, cause)
    numbers = codes.astype(np.float64)
    numbers[codes == MISSING] = conventions.missing_category
    numbers[codes == UNKNOWN] = conventions.unknown_category
    return numbers.take(factors.codes)


def _refuse(is_refused: NDArray[np.bool_], factors: Factors, locate: Locate, cause: str) -> None:
    """Raise for the first cell that holds one of the refused values, if any does."""
    if is_refused.any() and len(rows := np.flatnonzero(is_refused[factors.codes])):
        value = factors.values[factors.codes[rows[0]]]
        raise CellError("In X,", locate(int(rows[0]), 0), f" holds the category {value!r}, {cause}")


def _refuse_recoding(codes: NDArray[np.intp], schema: Schema, locate: Locate) -> None:
    """XGBoost looks for its ``missing`` among a frame's own codes, and only then recodes."""
    missing, cell = schema.missing_range[0], locate(0, 0)
    if ((np.arange(len(codes)) == missing) != ((codes == missing) & (codes >= 0))).any():
        raise ValueError(
            f"{schema.owner} has missing={missing:g}, which is also a category's code. Give column "
            f"{cell.column if cell.name is None else cell.name!r} the categories that it had in "
            "training, in their order."
        )


def _cut_by_characters(values: list[Hashable]) -> list[Hashable]:
    names = [name for name in values[:-1] if isinstance(name, str)]
    if len(names) < len(values) - 1:
        return values
    joined, ends = "".join(names).encode(), itertools.accumulate(map(len, names), initial=0)
    cut = (joined[a:b].decode(errors="surrogateescape") for a, b in itertools.pairwise(ends))
    return [*cut, values[-1]]
