"""What a model expects in a column, so that a file's text can be read without guessing types."""

from typing import Any, Literal, NamedTuple


class ColumnSpec(NamedTuple):
    name: str | None
    """None for a model that was fitted without names, and so reads by position."""
    kind: Literal["number", "category", "unused", "unknown"]
    """A step that is not ours may take anything, so its columns are "unknown"."""
    values: tuple[Any, ...] = ()
    """The categories that the model knows, in its order: text, numbers or booleans."""
    typed: bool = False
    """Whether a frame's column must have the type "category", as for XGBoost and LightGBM."""
    blank_is_none: bool = False
    """Whether a missing cell must be None and not NaN, as for an encoder fitted on Polars."""


def most_particular(*uses: ColumnSpec) -> ColumnSpec:
    """What a column must be, where several parts of a model read it."""
    return min(uses, key=lambda use: ("category", "number", "unknown", "unused").index(use.kind))
