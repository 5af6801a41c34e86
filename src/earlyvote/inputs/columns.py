"""The columns that a model was fitted on, and the errors for rows that do not match."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_SHOWN = 5


@dataclass(frozen=True)
class Columns:
    count: int
    names: tuple[str, ...] | None
    allow_nan: bool
    owner: str
    """What errors call the model."""

    def __post_init__(self) -> None:
        if self.names is not None and len(self.names) != self.count:
            raise ValueError("The model is damaged: its names do not match its number of columns.")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2:
            way_out = (
                " Reshape your data: for a single row, pass [row] or row.reshape(1, -1)."
                if len(shape) == 1
                else ""
            )
            raise ValueError(f"X must be 2-D (rows by columns), but its shape is {shape}.{way_out}")
        if shape[1] != self.count:
            raise ValueError(
                f"X has {shape[1]} features, but {self.owner} is expecting {self.count} features "
                "as input. Pass the columns that it was fitted on."
            )

    def check_names(self, given: Sequence[Any]) -> None:
        """Check a frame's columns. One without text names is read by position, as arrays are."""
        expected = self.names
        if expected is None or tuple(given) == expected:
            return
        if not any(isinstance(name, str) for name in given):
            return
        known, present = set(expected), set(given)
        unseen = [name for name in given if name not in known]
        absent = [name for name in expected if name not in present]
        causes = []
        if len(given) != len(expected):
            causes.append(f"X has {len(given)} columns, but {self.owner} expects {len(expected)}.")
        if unseen:
            causes.append(f"Unknown columns: {_listing(unseen)}.")
        if absent:
            causes.append(f"Missing columns: {_listing(absent)}.")
        if not causes:
            place = next(i for i, name in enumerate(given) if name != expected[i])
            causes.append(
                f"They are in another order: column {place} is {given[place]!r}, "
                f"not {expected[place]!r}."
            )
        raise ValueError(
            f"The feature names should match those that were passed during fit. {' '.join(causes)} "
            "Select the right ones, in order, with X[list(model.feature_names_in_)]."
        )


def _listing(names: list[Any]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more
