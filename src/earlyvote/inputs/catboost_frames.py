"""The Polars frames that CatBoost's own ``predict`` cannot read.

It converts a frame's columns in other threads. If a later column makes it raise, it frees what
those threads still use, and the process may crash.
"""

from collections.abc import Collection
from typing import Any

from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.frames import as_frame


def refuse_unreadable(X: Any, categories: Collection[int]) -> None:
    """Raise `ValueError` for such a frame. CatBoost finds its ``categories`` by position."""
    if (frame := as_frame(X)) is None or frame.library != "polars":
        return
    for place, column in enumerate(frame.columns):
        is_category = place in categories
        if fault := _as_categories(column) if is_category else _as_numbers(column):
            raise ValueError(
                f"Cannot compare with the original: it takes column {place} for "
                f"{'categories' if is_category else 'numbers'}, but {frame.names[place]!r} there "
                f"{fault}. Give X just the columns of the fit, in their order and with their types."
            )


def _as_categories(column: Column) -> str | None:
    if column.kind in ("float", "other") or column.type_name == "categorical":
        return f"is {column.type_name}"
    return "has nulls" if column.has_nulls else None


def _as_numbers(column: Column) -> str | None:
    if column.kind in NUMBER_KINDS or column.type_name == "decimal":
        return None
    is_readable = column.type_name == "object" and all(map(_is_number, column.cells()))
    return None if is_readable else f"is {column.type_name}"


def _is_number(cell: Any) -> bool:
    try:
        float(0 if cell is None else cell)
    except (TypeError, ValueError):
        return False
    return True
