"""Steps that apply other steps to groups of columns, and steps that select features."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import frame_library, is_sparse
from earlyvote.inputs.frames import as_frame, as_one_array, split_columns
from earlyvote.inputs.numbers import Cell, CellError, locator, to_floats
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import NUMBER, UNUSED, ColumnSpec, most_particular
from earlyvote.model.steps.base import (
    Step,
    are_places,
    fuse_steps,
    in_types_of,
    is_chain,
    read_matrix,
    run_steps,
    wants_of,
    with_blanks,
)
from earlyvote.model.steps.formulas import Formula, NotFusableError, Trace, column_types, rounded
from earlyvote.model.steps.numeric import multiply_entries
from earlyvote.model.steps.operations import NO_INFINITY, Op, Operation
from earlyvote.support.aliases import Record


class Branch(NamedTuple):
    """One transformer of a ``ColumnTransformer`` or a ``FeatureUnion``, and its input columns."""

    places: NDArray[np.int64]
    steps: Sequence[Step] = ()
    weight: float | None = None
    """An integer weight stays an integer, since integer columns times an integer stay integers."""

    @property
    def width(self) -> int:
        return self.steps[-1].width if self.steps else len(self.places)

    @property
    def is_foreign(self) -> bool:
        return any(step.is_foreign for step in self.steps)

    def source(self, column: int) -> int | None:
        for step in reversed(self.steps):
            if (earlier := step.source(column)) is None:
                return None
            column = earlier
        return int(self.places[column])


@dataclass(frozen=True, eq=False, repr=False)
class ByColumn(Step):
    """A ``ColumnTransformer``, or a feature selector, which is one branch without steps."""

    kind = "by_column"
    branches: Sequence[Branch]
    selects: bool
    """Whether this is a feature selector.

    A selector needs exactly the fitted columns, and keeps sparse input sparse. A
    ``ColumnTransformer`` finds its columns by name.
    """
    sparse: bool

    def fits(self) -> bool:
        return len(self.branches) > 0 and all(
            len(branch.places)
            and are_places(branch.places, self.schema.n_columns)
            and is_chain(branch.steps, len(branch.places))
            for branch in self.branches
        )

    @property
    def width(self) -> int:
        return sum(branch.width for branch in self.branches)

    def source(self, column: int) -> int | None:
        for branch in self.branches:
            if column < branch.width:
                return branch.source(column)
            column -= branch.width
        return None

    @property
    def is_foreign(self) -> bool:
        return any(branch.is_foreign for branch in self.branches)

    def parts(self) -> Iterator[Step]:
        yield self
        for branch in self.branches:
            for step in branch.steps:
                yield from step.parts()

    def inputs(self, X: Any, only_foreign: bool = False) -> Iterator[tuple[Branch, Any, Any]]:
        """Yield each branch, with the positions of its columns in ``X``, and those columns."""
        frame, places = as_frame(X), np.arange(self.schema.n_columns)
        if frame and self.schema.names:
            places = self._find_columns(frame.names)
        else:
            rows = read_rows(X, self.schema)
            is_list = not hasattr(X, "shape") and rows.n_rows
            X = np.asarray(X, object) if is_list else rows.X
        for branch in self.branches:
            if branch.is_foreign or not only_foreign:
                chosen = places[branch.places]
                yield branch, chosen, frame.select(chosen.tolist()) if frame else X[:, chosen]

    def transform(self, X: Any) -> Any:
        if self.selects:
            return super().transform(X)
        return self._join([self._run(branch, part) for branch, _, part in self.inputs(X)], X)

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        if self.selects:
            columns, kept = [c.then(NO_INFINITY) for c in columns], self.branches[0].places.tolist()
            for place in set(range(len(columns))) - set(kept):
                trace.check(columns[place])
            return [columns[place] for place in kept]
        fused, taken = [], set()
        for branch, places, part in self.inputs(X):
            chosen = columns if places is None else [columns[place] for place in places]
            taken |= set(map(id, chosen))
            chosen, part = fuse_steps(branch.steps, chosen, part, trace)
            if branch.weight is not None:
                chosen = _apply_weight(chosen, branch.weight, self._finish(branch, part))
            fused += chosen
        for formula in columns:
            if id(formula) not in taken:
                trace.check(formula)
        return fused

    def _transform(self, X: Any) -> Any:
        places = self.branches[0].places
        # The columns keep their dtypes.
        if self.output is not None and frame_library(X) == "pandas":
            return read_rows(X, self.schema).X.take(places, axis=1)
        matrix = read_matrix(X, self.schema)
        return (matrix.tocsr() if is_sparse(matrix) else matrix)[:, places]

    def _run(self, branch: Branch, X: Any) -> Any:
        try:
            X = run_steps(branch.steps, X)
        except CellError as error:
            if error.cell.made_by is not None:
                raise
            place = int(branch.places[error.cell.column])
            name = self.schema.names[place] if self.schema.names else None
            raise error.at(Cell(error.cell.row, place, name)) from None
        return self._finish(branch, X)

    def _finish(self, branch: Branch, X: Any) -> Any:
        X = self._wrap(branch, X)
        if branch.weight is None:
            return X
        if frame_library(X) == "pandas":
            X = _with_category_values(X)
        elif not (frame_library(X) == "polars" or is_sparse(X)):
            X = np.asarray(X)
        with np.errstate(all="ignore"):
            product = X * branch.weight
        if isinstance(branch.weight, int) and (found := _find_overflow(X, product, branch.weight)):
            raise self._overflow_error(branch, *found)
        return product

    def _overflow_error(self, branch: Branch, row: int, column: int) -> CellError:
        """Whether a product wraps around depends on the dtype, so the row has no one answer."""
        if (place := branch.source(column)) is None:
            cell = Cell(row, column, made_by=branch.steps[-1].schema.owner)
        else:
            cell = Cell(row, place, self.schema.names[place] if self.schema.names else None)
        return CellError(
            "In X,",
            cell,
            f" overflows its integer type when multiplied by {branch.weight}, its weight in "
            "transformer_weights. Convert the column to floats. If the training rows overflowed "
            f"too, fit the model again with the weight {branch.weight}.0.",
        )

    def _wrap(self, branch: Branch, X: Any) -> Any:
        """Wrap a branch's result in the output frame, unless a function or foreign step made it."""
        own_code = "elementwise", "expressions", "foreign"
        keeps_container = bool(branch.steps) and branch.steps[-1].kind in own_code
        return X if self.output is None or is_sparse(X) or keeps_container else self.output.wrap(X)

    def _gives_sparse(self, parts: list[Any]) -> bool:
        return self.sparse

    def _join(self, parts: list[Any], given: Any) -> Any:
        if self._gives_sparse(parts):
            from scipy import sparse

            blocks = [p if is_sparse(p) else sparse.coo_matrix(_as_numbers(p)) for p in parts]
            return sparse.hstack(blocks).tocsr()
        parts = [part.toarray() if is_sparse(part) else part for part in parts]
        if self.output is None:
            return np.hstack(parts)
        # Columns keep their own dtypes only if every part is a frame of the output's library.
        are_frames = set(map(frame_library, parts)) == {self.output.library}
        return self.output.join(parts if are_frames else [np.hstack(parts)], given)

    def _find_columns(self, given: list[Hashable]) -> NDArray[np.int64]:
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
            specs = wants_of(branch.steps, later[first : first + branch.width])
            for place, spec in zip(branch.places, specs, strict=True):
                wanted[place] = most_particular(wanted[place], spec)
            first += branch.width
        # The selector first makes one array, whose dtype depends on the unused columns too.
        if self.selects and self.output is None:
            return [NUMBER if spec is UNUSED else spec for spec in wanted]
        return wanted

    def with_blanks(self, given: Sequence[ColumnSpec], later: Sequence[ColumnSpec]) -> Step:
        branches, first = [], 0
        for branch in self.branches:
            own = [given[place] for place in branch.places]
            steps = with_blanks(branch.steps, own, later[first : first + branch.width])
            branches.append(branch._replace(steps=steps))
            first += branch.width
        return replace(self, branches=branches)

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


@dataclass(frozen=True, eq=False, repr=False)
class Union(ByColumn):
    """A ``FeatureUnion``. Each branch gets all columns, and one sparse branch makes it sparse."""

    kind = "union"

    @property
    def takes_texts(self) -> bool:
        return all(branch.steps and branch.steps[0].takes_texts for branch in self.branches)

    def inputs(self, X: Any, only_foreign: bool = False) -> Iterator[tuple[Branch, Any, Any]]:
        return ((b, None, X) for b in self.branches if b.is_foreign or not only_foreign)

    def _gives_sparse(self, parts: list[Any]) -> bool:
        return any(map(is_sparse, parts))

    def _wrap(self, branch: Branch, X: Any) -> Any:
        return X


def _apply_weight(columns: list[Formula], weight: float, result: Any) -> list[Formula]:
    """Multiply a branch's formulas by its weight.

    ``result`` is its weighted output on a few rows.
    """
    weighted = []
    for formula, dtype in zip(columns, column_types(result), strict=True):
        if dtype.kind != "f":  # Integers may wrap around.
            raise NotFusableError
        factor = rounded(weight, dtype)
        if is_sparse(result):
            weighted.append(formula.then(*multiply_entries(factor, dtype)))
        else:
            weighted.append(formula.then(Operation(Op.MULTIPLY, factor)))
    return in_types_of(result, weighted)


def _with_category_values(X: Any) -> Any:
    """Replace a pandas frame's categorical columns, which allow no arithmetic, by their values."""
    places = [place for place, dtype in enumerate(X.dtypes) if hasattr(dtype, "categories")]
    X = X.copy(deep=False) if places else X
    for place in places:
        X.isetitem(place, np.asarray(X.iloc[:, place]))
    return X


def _find_overflow(X: Any, product: Any, weight: int) -> tuple[int, int] | None:
    """Return the row and column of an integer that wrapped around in ``product = X * weight``."""
    if len(X.shape) != 2 or (frame_library(X) is None and product.dtype.kind == "f"):
        return None
    if is_sparse(X):
        cells = X.tocoo()
        entries = _wrapped(Column(cells.data), Column(cells.data * weight), weight)
        return (int(cells.row[entries[0]]), int(cells.col[entries[0]])) if len(entries) else None
    for column, pair in enumerate(zip(split_columns(X), split_columns(product), strict=True)):
        if len(rows := _wrapped(*pair, weight)):
            return int(rows[0]), column
    return None


def _wrapped(given: Column, product: Column, weight: int) -> NDArray[np.intp]:
    """Return the rows in which ``product`` is an integer other than ``given * weight``."""
    if product.kind == "integer":
        # Wrapping around changes a product by more than half, and rounding by far less.
        true = given.numbers(np.float64) * float(weight)
        return np.flatnonzero(abs(product.numbers(np.float64) - true) > abs(true) / 2)
    if product.kind in ("object", "other"):  # NumPy's integers wrap around as objects too.
        pairs = zip(given.cells(), product.cells(), strict=True)
        return np.flatnonzero(
            [isinstance(b, int | np.integer) and int(b) != int(a) * weight for a, b in pairs]
        )
    return np.empty(0, np.intp)


def _as_numbers(part: Any) -> NDArray[Any]:
    cells = as_one_array(part)
    if cells.dtype.kind in "fiub":
        # SciPy has no float16.
        return cells.astype(np.float32) if cells.dtype == np.float16 else cells
    frame = as_frame(part)
    return to_floats(cells, np.float64, locator(frame.names if frame else None), parses_text=True)
