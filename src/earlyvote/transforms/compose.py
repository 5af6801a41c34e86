"""Giving each group of columns its own steps. With no steps, this is a selection of features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.aliases import Record
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.frames import Frame, as_frame, split_columns
from earlyvote.inputs.numbers import locator, to_floats
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import NUMBER, UNUSED, ColumnSpec, most_particular
from earlyvote.transforms.base import Step, are_places, as_matrix, is_chain, pick_columns, wants_of


class Branch(NamedTuple):
    places: NDArray[np.int64]
    steps: Sequence[Step] = ()
    weight: float | None = None

    @property
    def width(self) -> int:
        return self.steps[-1].width if self.steps else len(self.places)

    def run(self, X: Any) -> Any:
        for step in self.steps:
            X = step.transform(X)
        return X if self.weight is None else _as_numbers(X) * self.weight


@dataclass(frozen=True, eq=False, repr=False)
class ByColumn(Step):
    kind = "by_column"
    branches: Sequence[Branch]
    selects: bool
    """A selector takes the fitted columns alone, and keeps them sparse. Others match by name."""
    sparse: bool
    names: tuple[str, ...] | None
    """Where the original gives a frame: its names. Columns then keep their own types."""

    def fits(self) -> bool:
        return (
            len(self.branches) > 0
            and all(
                len(b.places) and are_places(b.places, self.schema.n_columns) for b in self.branches
            )
            and all(is_chain(branch.steps, len(branch.places)) for branch in self.branches)
            and (self.names is None or len(self.names) == self.width)
        )

    @property
    def width(self) -> int:
        return sum(branch.width for branch in self.branches)

    def transform(self, X: Any) -> Any:
        if (frame := as_frame(X)) and self.schema.names and not self.selects:
            X, places = frame, self._find_columns(frame.names)
        else:
            X, places = read_rows(X, self.schema).X, np.arange(self.schema.n_columns)
        if self.selects and self.names is None:
            return pick_columns(as_matrix(X), self.branches[0].places)
        parts = [branch.run(pick_columns(X, places[branch.places])) for branch in self.branches]
        if self.sparse:
            from scipy import sparse

            return sparse.hstack([sparse.csr_matrix(_as_numbers(part)) for part in parts], "csr")
        parts = [part.toarray() if is_sparse(part) else part for part in parts]
        if self.names is None:
            return np.hstack([as_matrix(part) for part in parts])
        return Frame([c for p in parts for c in split_columns(p)], self.names, X.shape[0], "pandas")

    def _find_columns(self, given: list[Any]) -> NDArray[np.int64]:
        names, found = self.schema.names or (), {name: p for p, name in enumerate(given)}
        used = [names[place] for branch in self.branches for place in branch.places]
        if absent := [name for name in dict.fromkeys(used) if name not in found]:
            raise ValueError(f"X lacks the columns {absent}, which the model was fitted on.")
        if len(found) < len(given) and (twice := [name for name in used if given.count(name) > 1]):
            raise ValueError(f"X has several columns named {twice[0]!r}. Keep one of them.")
        return np.array([found.get(name, 0) for name in names])

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted, first = [UNUSED] * self.schema.n_columns, 0
        for branch in self.branches:
            own = wants_of(branch.steps, later[first : first + branch.width])
            for place, new in zip(branch.places, own, strict=True):
                wanted[place] = most_particular(wanted[place], new)
            first += branch.width
        # A selector turns a frame into one array, whose type depends on every column.
        return [
            NUMBER if self.selects and own is UNUSED and not self.names else own for own in wanted
        ]

    def to_record(self) -> Record:
        branches = [
            {**branch._asdict(), "steps": [step.to_record() for step in branch.steps]}
            for branch in self.branches
        ]
        return {**super().to_record(), "branches": branches}

    @classmethod
    def from_record(cls, record: Record, read_step: Callable[[Record], Step]) -> Step:
        branches = [
            Branch(**{**branch, "steps": list(map(read_step, branch["steps"]))})
            for branch in record["branches"]
        ]
        return super().from_record({**record, "branches": branches}, read_step)


def _as_numbers(part: Any) -> Any:
    part = as_matrix(part)
    if is_sparse(part) or part.dtype.kind in "fiub":
        return part
    return to_floats(part, np.float64, locator(None))
