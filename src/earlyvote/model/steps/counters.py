"""The step before CatBoost's trees, which converts categorical features to numbers."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.catboost_frames import refuse_unreadable
from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import is_on_gpu, is_sparse
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.hashing import hash_column
from earlyvote.inputs.layouts import in_plain_layout
from earlyvote.inputs.names import match_names
from earlyvote.inputs.numbers import locator, to_floats
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import NUMBER, UNUSED, ColumnSpec
from earlyvote.model.steps.base import Step, are_places
from earlyvote.model.steps.counter_keys import (
    ABOVE_OR_NAN,
    CATEGORY,
    EQUALS,
    Projection,
    Term,
    lone_hashes,
    look_up_plainly,
)
from earlyvote.model.steps.formulas import Formula, NotFusableError, Trace
from earlyvote.support.aliases import Record

Gathered = NDArray[np.float32]
"""(n_slots, n_rows), as `counter_keys` describes."""


@dataclass(frozen=True, eq=False, repr=False)
class Counters(Step):
    """Outputs float32 columns: the numbers, a flag per one-hot value, and each counter's rank."""

    kind = "counters"
    numbers: NDArray[np.int64]
    """The input column of each numeric slot."""
    hashed: NDArray[np.int64]
    """The input column of each categorical slot. These slots follow the numeric ones."""
    idle: NDArray[np.int64]
    """The categorical columns that the model never reads."""
    flags: Sequence[Term]
    projections: Sequence[Projection]

    def fits(self) -> bool:
        columns = np.concatenate([self.numbers, self.hashed, self.idle])
        terms = [*self.flags, *(term for p in self.projections for term in p.terms)]
        return (
            are_places(columns, self.schema.n_columns)
            and len(set(columns.tolist())) == len(columns)
            and all(map(self._can_read, terms))
            and all(flag.kind == EQUALS for flag in self.flags)
            and all(len(p.ranks) == len(p.keys) + 1 and p.ranks.size for p in self.projections)
            and self.width > 0
            and self.output is None
        )

    def _can_read(self, term: Term) -> bool:
        if term.kind in (CATEGORY, EQUALS):
            return 0 <= term.slot - len(self.numbers) < len(self.hashed)
        return EQUALS < term.kind <= ABOVE_OR_NAN and 0 <= term.slot < len(self.numbers)

    @property
    def width(self) -> int:
        n_counters = sum(projection.ranks.shape[1] for projection in self.projections)
        return len(self.numbers) + len(self.flags) + n_counters

    def source(self, column: int) -> int | None:
        return int(self.numbers[column]) if column < len(self.numbers) else None

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted = [UNUSED if spec.kind == "unused" else NUMBER for spec in self.schema.columns]
        for slot, column in enumerate([*self.hashed, *self.idle], len(self.numbers)):
            is_counted = any(list(p.terms) == [Term(CATEGORY, slot)] for p in self.projections)
            wanted[column] = ColumnSpec(
                None, "category", known_hashes=self._known_hashes(slot), has_all_hashes=is_counted
            )
        return wanted

    def _known_hashes(self, slot: int) -> frozenset[int]:
        known = [int(flag.operand) for flag in self.flags if flag.slot == slot]
        for terms, keys, _ in self.projections:
            if list(terms) == [Term(CATEGORY, slot)]:
                known += lone_hashes(keys).tolist()
        return frozenset(known)

    def known_hashes(self) -> frozenset[int]:
        """Return the hashes of all the categories that the model has learned, in any column."""
        slots = range(len(self.numbers), len(self.numbers) + len(self.hashed))
        return frozenset().union(*map(self._known_hashes, slots))

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        raise NotFusableError  # Counters have their own program: see `compiler.counters`.

    def _transform(self, X: Any) -> NDArray[np.float32]:
        return look_up_plainly(self.gather(X), len(self.numbers), self.flags, self.projections)

    def check_for_original(self, X: Any) -> None:
        """Raise for a Polars frame that could crash CatBoost's own ``predict``."""
        refuse_unreadable(X, {*self.hashed.tolist(), *self.idle.tolist()})

    def gather(self, X: Any) -> Gathered:
        """Check the names and the shape, and read the columns into slots."""
        schema, places = self.schema, None
        if (frame := as_frame(X)) is None:
            X = self._as_array(X)
        elif frame.library == "polars" and not frame.has_plain_layout:
            return self.gather(in_plain_layout(X))
        else:
            places = match_names(frame.names, schema, frame.library)
        n_rows, n_columns = X.shape
        schema.check_shape((n_rows, n_columns if places is None else len(places)))

        def column_at(place: int) -> Column:
            if frame is not None:
                return frame.columns[place if places is None else places[place]]
            return Column(X[:, [place]].toarray()[:, 0] if is_sparse(X) else X[:, place])

        names = None if frame is None else frame.names if places is None else schema.names
        return self._gather_columns(column_at, n_rows, names)

    def _as_array(self, X: Any) -> Any:
        """Return a 2-D array whose cells have kept their own types, or a CSC matrix."""
        if is_on_gpu(X):
            raise ValueError(
                "CatBoost's categorical features are read on the host. Copy the rows, with X.cpu() "
                'or X.get(), and pass device="cuda" to run the trees on the GPU.'
            )
        rows = read_rows(X, self.schema)
        if is_sparse(X):
            return rows.X.tocsc()
        is_list = isinstance(X, list | tuple) and len(X) > 0
        return np.asarray(X, object)[:, : self.schema.n_columns] if is_list else rows.X

    @np.errstate(all="ignore")  # What overflows becomes infinity.
    def _gather_columns(
        self, column_at: Callable[[int], Column], n_rows: int, names: Sequence[Hashable] | None
    ) -> Gathered:
        gathered = np.empty((len(self.numbers) + len(self.hashed), n_rows), np.float32)
        for slot, place in zip(gathered, self.numbers.tolist(), strict=False):
            cells = column_at(place).numbers(np.float32)
            if cells.dtype.kind not in "fiub":
                cells = to_floats(cells[:, None], np.float32, locator(names, 0, place))[:, 0]
            slot[:] = cells
        hashes = gathered[len(self.numbers) :].view(np.int32)
        for out, place in zip(hashes, self.hashed.tolist(), strict=True):
            hash_column(column_at(place), locator(names, 0, place), out)
        return gathered

    def to_record(self) -> Record:
        projections = [p._asdict() | {"terms": _plain(p.terms)} for p in self.projections]
        return super().to_record() | {"flags": _plain(self.flags), "projections": projections}

    @classmethod
    def from_record(cls, record: Record, read_step: Callable[[Record], Step]) -> Step:
        flags = [Term(**term) for term in record["flags"]]
        projections = [
            Projection([Term(**term) for term in p["terms"]], p["keys"], p["ranks"])
            for p in record["projections"]
        ]
        return super().from_record(record | {"flags": flags, "projections": projections}, read_step)


def _plain(terms: Iterable[Term]) -> list[Record]:
    return [term._asdict() for term in terms]
