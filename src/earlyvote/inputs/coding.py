"""Which of a table's columns a model reads as categories, and the codes that they become."""

import datetime
import itertools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import MISSING, UNKNOWN, WRONG_TYPE, Categories
from earlyvote.inputs.column import NUMBER_KINDS, Column, Factors
from earlyvote.inputs.frames import Frame
from earlyvote.inputs.numbers import CellError, Locate, is_missing
from earlyvote.inputs.schema import Schema

Lookups = dict[int, Categories | None]
"""By a column's position. None takes the column's own codes."""


def find_coded_columns(frame: Frame, schema: Schema) -> Lookups:
    rule, placed = schema.conventions.categories, schema.lookups
    if rule == "by value":
        return placed
    kinds = [] if frame.plain_types else [column.kind for column in frame.columns]
    typed = [place for place, kind in enumerate(kinds) if kind == "category"]
    # The libraries refuse text. We take it for categories, where it is plain which it stands for.
    worded = [place for place, kind in enumerate(kinds) if kind in ("category", "text", "object")]
    if rule == "typed in order":
        ordered = schema.ordered_lookups
        if schema.ordered_categories is None and (frame.library == "pandas" or not typed):
            return dict.fromkeys(typed)
        if len(typed) == len(ordered):
            return dict(zip(typed, ordered, strict=True))
        if not worded and frame.library in ("polars", "pyarrow"):  # These are never recoded.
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
        marked = schema.missing_range[0] if schema.marks_own_codes else -1
        return np.where((factors.codes < 0) | (factors.codes == marked), np.nan, factors.codes)
    values, is_number = factors.values, column.kind in (*NUMBER_KINDS, "category")
    if conventions.joins_columns and column.becomes_float:
        values = [float(value) for value in values]
    codes = lookup.look_up(values, as_floats=is_number)
    is_recoded = conventions.categories == "typed in order" and column.kind == "category"
    if is_recoded and {_kind_of(values[:-1]), _kind_of(lookup.values)} == {bool, float}:
        # LightGBM takes True for 1 if the whole lists are equal. Else it asks pandas, which won't.
        if values[:-1] != list(lookup.values):
            codes[:-1] = UNKNOWN
    elif is_recoded and lookup.has_huge_numbers and column.has_pandas_codes:
        codes[:-1] = _recode_as_pandas(column.native.array, lookup.values)
    if conventions.categories == "by value" and (column.is_pandas or column.is_numpy):
        _part_dates_from_times(values, codes, lookup, schema.owner)
    if conventions.cuts_names and column.kind != "category":
        codes = codes if lookup.is_ascii else _find_true_names(values, codes, lookup)
    elif conventions.cuts_names and not all(_is_ascii(value) for value in values):
        codes = _recode_garbled(values, codes, lookup, column.is_pandas)
    if conventions.joins_columns and column.kind == "object":  # Such a column may mix any types.
        codes[codes == WRONG_TYPE] = UNKNOWN
    if schema.marks_own_codes:
        own_codes = np.arange(len(codes)) if column.kind == "category" else codes
        codes = np.where((own_codes == schema.missing_range[0]) & (own_codes >= 0), MISSING, codes)

    if codes[codes.argmin()] == WRONG_TYPE:
        known, advice = (
            lookup.values[0],
            "Text never equals a number: give it the type that it had.",
        )
        cause = f"but was fitted on values such as {known!r}. {advice}"
        _refuse(codes == WRONG_TYPE, factors, locate, cause)
    if conventions.unknown_category is None:
        cause = (
            f"which {schema.owner} does not know. Make it a missing value, as a frame's column "
            "does if it is given the categories that it had in training."
        )
        _refuse(codes == UNKNOWN, factors, locate, cause)
    numbers = codes.astype(np.float64)
    numbers[codes == MISSING] = conventions.missing_category
    numbers[codes == UNKNOWN] = conventions.unknown_category
    return numbers.take(factors.codes)


def _recode_as_pandas(categorical: Any, known: Sequence[Hashable]) -> NDArray[np.integer]:
    """Of several integers that round to one float, only pandas knows which it would take."""
    own = np.arange(len(categorical.categories))
    if list(categorical.categories) == list(known):
        return own
    each = categorical.from_codes(own, dtype=categorical.dtype)
    return np.asarray(each.set_categories(list(known)).codes)


def _part_dates_from_times(
    values: Sequence[Hashable], codes: NDArray[np.intp], lookup: Categories, owner: str
) -> None:
    """Among objects, Python's date equals no other type of date. Make such ``codes`` unknown."""
    if not lookup.has_times:
        return
    for place in np.flatnonzero(codes >= 0).tolist():
        given, known = values[place], lookup.values[codes[place]]
        if (type(given) is datetime.date) != (type(known) is datetime.date):
            codes[place] = UNKNOWN
            warnings.warn(
                f"X holds dates as {type(given).__name__}, but {owner} was fitted on "
                f"{type(known).__name__}. It takes them for unknown categories, and so do we. "
                "Give the column the type that it had in training.",
                stacklevel=2,
            )


def _kind_of(values: Sequence[Hashable]) -> type:
    """Give bool or float if all are booleans, or all other numbers."""
    if not (values and isinstance(values[0], int | float)):
        return object
    types = set(map(type, values))
    return bool if types == {bool} else float if types <= {int, float} else object


def _refuse(is_refused: NDArray[np.bool_], factors: Factors, locate: Locate, cause: str) -> None:
    """Raise for the first cell that holds one of the refused values, if any does."""
    if is_refused.any() and len(rows := np.flatnonzero(is_refused[factors.codes])):
        value = factors.values[factors.codes[rows[0]]]
        raise CellError("In X,", locate(int(rows[0]), 0), f" holds the category {value!r}, {cause}")


def _is_ascii(value: Hashable) -> bool:
    return not isinstance(value, str) or value.isascii()


def _find_true_names(
    values: list[Any], codes: NDArray[np.intp], lookup: Categories
) -> NDArray[np.intp]:
    """Code plain text, where the stored names may be garbled. What is in doubt stays unknown."""
    for place, value in enumerate(values):
        if isinstance(value, str) and (stored := lookup.garbled_from(value)):
            found = {*lookup.next_in_order(stored).tolist(), codes[place]} - {UNKNOWN}
            codes[place] = found.pop() if len(found) == 1 else UNKNOWN
    return codes


def _recode_garbled(
    values: list[Any], codes: NDArray[np.intp], lookup: Categories, is_garbled: bool
) -> NDArray[np.intp]:
    """Follow XGBoost for each name that it knows in either spelling. Others stay unknown."""
    names = values[:-1]
    if not all(isinstance(name, str) for name in names):
        return codes
    joined, ends = "".join(names).encode(), itertools.accumulate(map(len, names), initial=0)
    garbled = [joined[a:b].decode(errors="surrogateescape") for a, b in itertools.pairwise(ends)]
    is_known = (codes[:-1] >= 0) | (lookup.look_up(garbled) >= 0)
    followed = lookup.next_in_order(garbled if is_garbled else names)
    return np.append(np.where(is_known, followed, codes[:-1]), codes[-1])
