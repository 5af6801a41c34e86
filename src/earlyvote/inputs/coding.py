"""Finding the columns that a model reads as categories, and converting their cells to codes."""

from collections.abc import Hashable, Sequence
from decimal import Decimal
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import MISSING, UNKNOWN, WRONG_TYPE, Categories
from earlyvote.inputs.column import NUMBER_KINDS, Column, Factors
from earlyvote.inputs.cut_names import ADVICE, is_unsure
from earlyvote.inputs.frames import Frame
from earlyvote.inputs.numbers import CellError, Locate, is_missing
from earlyvote.inputs.schema import Schema

Lookups = dict[int, Categories | None]
"""The categories of each such column, by position. None means to use the column's own codes."""


def find_coded_columns(frame: Frame, schema: Schema) -> Lookups:
    """Match a frame's columns with the model's categorical features, or raise `ValueError`."""
    rule, by_position = schema.conventions.categories, schema.lookups
    if rule == "by value":
        return by_position
    kinds = [] if frame.plain_types else [column.kind for column in frame.columns]
    typed = [place for place, kind in enumerate(kinds) if kind == "category"]
    # XGBoost and LightGBM refuse text columns. Here, text is read as categories if it is clear
    # which categorical feature it belongs to.
    non_numeric = [place for place, kind in enumerate(kinds) if kind not in NUMBER_KINDS]
    non_numeric = [
        p for p in non_numeric if p in by_position or frame.columns[p].type_name != "decimal"
    ]
    if rule == "typed in order":
        ordered = schema.ordered_lookups
        if schema.ordered_categories is None:
            # The model was fitted on plain numbers, so numeric categories are read as numbers.
            coded = (p for p in typed if not _may_be_values(frame.columns[p].factorise()))
            return dict.fromkeys(coded)
        unexpected = [place for place in typed if by_position and place not in by_position]
        is_possible = schema.may_hold_codes is None or set(unexpected) <= set(schema.may_hold_codes)
        if len(typed) == len(ordered) and is_possible:
            paired = dict(zip(typed, ordered, strict=True))
            # The model does not list these positions as categorical. Accept each column only if its
            # categories match those of training.
            if all(_has_categories_of(frame.columns[place], paired[place]) for place in unexpected):
                return dict(paired)
        elif frame.library == "pyarrow":
            # In Arrow, a dictionary may be just a compact way to store numbers.
            numbers = {place for place in unexpected if frame.columns[place].holds_numbers}
            typed, non_numeric = (
                [p for p in own if p not in numbers] for own in (typed, non_numeric)
            )
        if not non_numeric and frame.library in ("polars", "pyarrow") and _takes_codes(ordered):
            return {}
        texts = [p for p in non_numeric if kinds[p] != "object" or _holds_text(frame.columns[p])]
        if not by_position and len(texts) == len(ordered):
            paired = dict(zip(texts, ordered, strict=True))
            # An empty column of objects counts as text, but cannot stand for numeric categories.
            if not any(kinds[p] == "object" and _are_numbers(own) for p, own in paired.items()):
                return dict(paired)
    known = {p: lookup for p, lookup in by_position.items() if lookup is not None or p in typed}
    # pandas has a dtype for numeric categories, so a plain numeric column may hold either values or
    # codes. It is unambiguous only if every cell is missing.
    in_doubt = (p for p in known if frame.library == "pandas" and p not in non_numeric)
    is_clear = all(frame.columns[place].native.isna().all() for place in in_doubt)
    if is_clear and set(typed) <= set(known) and (by_position or not schema.ordered_categories):
        return known
    raise ValueError(
        f"X has categories in the columns {[frame.names[place] for place in non_numeric]}. They do "
        f"not match the {len(by_position or schema.ordered_lookups)} categorical column(s) that "
        f"{schema.owner} was fitted on. Give each column the dtype that it had in training, with "
        "the same categories."
    )


def _has_categories_of(column: Column, lookup: Categories) -> bool:
    """Whether a column of dtype "category" can be the one whose categories are ``lookup``.

    Numeric categories must be exactly those of training, since they might otherwise be plain
    numbers. Text needs only a model whose categories are not all numbers.
    """
    if column.holds_numbers:
        return set(column.factorise().values[:-1]) == set(lookup.values)
    return not _are_numbers(lookup)


def _may_be_values(factors: Factors) -> bool:
    """Whether a column's categories are numbers, decimals included, that a fit read as such.

    `Column.holds_numbers` leaves such decimals out. Its callers let the frame's library convert the
    column to floats, which pandas cannot do for Arrow's decimals with nulls.
    """
    return all(isinstance(value, Decimal | Real | np.bool_) for value in factors.values[:-1])


def _are_numbers(lookup: Categories) -> bool:
    return all(isinstance(value, int | float) for value in lookup.values)


def _takes_codes(lookups: Sequence[Categories]) -> bool:
    """Whether an all-numeric frame must hold codes.

    It must if some category is text, or if every category equals its own code.
    """
    has_text = any(isinstance(value, str) for lookup in lookups for value in lookup.values)
    return has_text or all(_are_own_codes(lookup.values) for lookup in lookups)


def _are_own_codes(values: Sequence[Hashable]) -> bool:
    return list(values) == list(range(len(values)))


def _holds_text(column: Column) -> bool:
    """Whether a column of objects holds text, and not numbers or booleans with missing values."""
    present = (cell for cell in column.cells() if not is_missing(cell))
    return isinstance(next(present, ""), str)


def encode(
    column: Column, lookup: Categories | None, schema: Schema, locate: Locate
) -> NDArray[np.float64]:
    """Return each cell's code. The schema's conventions decide unknown and missing values."""
    factors, conventions = column.factorise(), schema.conventions
    if lookup is None:
        _check_own_codes(column, factors, schema.owner, locate)
        return np.where(factors.codes < 0, np.nan, factors.codes)
    codes = lookup.look_up(factors.values, column.kind)
    if conventions.joins_columns and column.kind == "object":  # Such a column may mix any types.
        codes[codes == WRONG_TYPE] = UNKNOWN

    if codes[codes.argmin()] == WRONG_TYPE:
        known = lookup.values[0]
        advice = "Text never equals a number or a date: convert the column to its training dtype."
        cause = f"but was fitted on values such as {known!r}. {advice}"
        _refuse(codes == WRONG_TYPE, factors, locate, cause)
    if conventions.unknown_category is None:
        cause = (
            f"which {schema.owner} does not know. Make it a missing value, for example by "
            "casting the column to the categories that it had in training."
        )
        if (codes == UNKNOWN).any() and any(map(is_unsure, lookup.values)):
            cause = f"which may be a name that the model has lost. {ADVICE}"
        _refuse(codes == UNKNOWN, factors, locate, cause)
    numbers = codes.astype(np.float64)
    numbers[codes == MISSING] = conventions.missing_category
    numbers[codes == UNKNOWN] = conventions.unknown_category
    return numbers.take(factors.codes)


def _check_own_codes(column: Column, factors: Factors, owner: str, locate: Locate) -> None:
    """Raise unless the user chose the column's codes. For a model that stored no category names."""
    values, cause = factors.values[:-1], f"but {owner} stored only codes, and"
    if column.type_name == "categorical" and hasattr(column.native, "to_physical"):
        cause += " Polars makes up its own. Use an Enum with the categories of the fit, in order."
    elif _may_be_values(factors) and not _are_own_codes(values):
        cause += " this may be a code or a value. Give the codes of the fit as plain numbers."
    else:
        return
    _refuse(np.arange(len(values) + 1) < len(values), factors, locate, cause)


def _refuse(is_refused: NDArray[np.bool_], factors: Factors, locate: Locate, cause: str) -> None:
    """Raise `CellError` for the first cell that holds a refused value, if there is one."""
    if is_refused.any() and len(rows := np.flatnonzero(is_refused[factors.codes])):
        value = factors.values[factors.codes[rows[0]]]
        raise CellError("In X,", locate(int(rows[0]), 0), f" holds the category {value!r}, {cause}")
