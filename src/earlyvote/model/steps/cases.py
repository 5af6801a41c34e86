"""A step that treats each column of a frame by cases, as learned from another library's step.

A cell falls into one *case*: a category, a range of numbers, or "missing". In each case, an output
column holds either a constant or the cell itself. That covers encoders, imputers, cappers,
discretisers and selectors. Unlike scikit-learn's steps, these keep each column's own dtype.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.blanks import ALL_NAN
from earlyvote.inputs.categories import Categories
from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.numbers import Cell, CellError, is_missing, locator, to_floats
from earlyvote.inputs.schema import NUMBER, UNKNOWN, UNUSED, ColumnSpec, most_particular
from earlyvote.model.steps.base import Step
from earlyvote.model.steps.formulas import (
    REFUSED,
    Formula,
    Indexed,
    NotFusableError,
    Tabled,
    Trace,
    holds_numbers,
)
from earlyvote.model.steps.frames import as_output, passed_on, read_columns, typed_for
from earlyvote.model.steps.operations import NO_INFINITY, NO_NAN, Floats, Op, Operation
from earlyvote.support.aliases import Record

LARGEST = float(np.finfo(np.float64).max)
_ONLY_TEXT = Operation(Op.REFUSE_BETWEEN, -np.inf, np.inf)
"""Ends a formula that gives text. A later encoder can read it, but it must not pass as a number."""


@dataclass(frozen=True, eq=False)
class Cases:
    """The cases of one input column. The last is always "missing".

    With ``edges``, a number's case is the count of edges that are at most that number. The
    first and last edges set the infinities apart. Without edges, there is a case for each of
    ``categories``, and then one for any other value.
    """

    categories: list[Any]
    edges: Floats | None
    accepted: NDArray[np.bool_]
    """For each case, whether a cell in it is accepted without an error."""

    def fits(self) -> bool:
        if self.edges is None:
            return len(self.accepted) == len(self.categories) + 2
        has_ends = self.edges[:1].tolist() + self.edges[-1:].tolist() == [-LARGEST, np.inf]
        are_sorted = bool((self.edges[:-1] < self.edges[1:]).all())
        return has_ends and are_sorted and len(self.accepted) == len(self.edges) + 2

    @cached_property
    def _known(self) -> Categories:
        return Categories(self.categories)

    def case_of(self, cell: Any) -> int:
        """Return the case of one cell, in a column without ``edges``."""
        if is_missing(cell):
            return len(self.categories) + 1
        code = self._known.code_of(cell, "object")
        return code if code >= 0 else len(self.categories)

    def of_numbers(self, numbers: NDArray[Any]) -> NDArray[np.intp]:
        edges = np.empty(0) if self.edges is None else self.edges
        return np.where(np.isnan(numbers), len(edges) + 1, edges.searchsorted(numbers, "right"))

    def checked(self, formula: Formula) -> Formula:
        """Make the fused program decline infinity, and NaN if that is not accepted."""
        return formula.then(NO_INFINITY, *[NO_NAN] * (not self.accepted[-1]))

    def index(self, formula: Formula, trace: Trace) -> Indexed:
        """Index a column by its cases. The program declines those that are not accepted."""
        size = len(self.accepted)
        if self.edges is None and (self.categories or not _is_numeric(formula)):

            def index_of(cell: Any) -> int:
                return case if self.accepted[case := self.case_of(cell)] else REFUSED

            return trace.encode(formula, index_of, self.categories, size)
        edges = np.append([] if self.edges is None else self.edges, np.inf)
        to_last = Operation(Op.FILL, np.nan, np.inf), Operation(Op.BIN, detail=edges)
        indexed = trace.count(formula.then(NO_INFINITY, *to_last), size)
        indexed.code.refused[~self.accepted[indexed.rows]] = True
        return indexed


@dataclass(frozen=True, eq=False)
class Outcome:
    """One output column: what it holds in each case of the input column ``source``."""

    name: str | int
    source: int
    kept: NDArray[np.bool_]
    """For each case, whether the cell is passed on as it is."""
    values: Floats
    """For each other case, the constant. With ``labels``, it is an index into those, or NaN."""
    labels: list[Any] | None
    dtype: str | None
    """The column's dtype, or None if that follows the input's. Integers with gaps become floats."""
    narrow: bool
    """Whether float32 input stays float32, so that the constants are rounded."""

    def fits(self, cases: Cases) -> bool:
        indices = self.values[~np.isnan(self.values)]
        return len(self.kept) == len(self.values) == len(cases.accepted) and (
            self.labels is None or bool(np.isin(indices, np.arange(len(self.labels))).all())
        )

    @cached_property
    def constants(self) -> NDArray[Any]:
        """The constant for each case: floats, or objects if there are ``labels``."""
        if self.labels is None:
            return self.values
        labels = np.array([*self.labels, np.nan], object)
        return labels[np.nan_to_num(self.values, nan=-1).astype(np.intp)]

    @cached_property
    def gives_numbers(self) -> bool:
        return all(isinstance(label, int | float) for label in self.labels or ())

    @cached_property
    def passes_all(self) -> bool:
        return bool(self.kept.all())


class _Relabel(NamedTuple):
    """Gives the outcome for one cell of any type, on its way to a later encoder."""

    cases: Cases
    outcome: Outcome
    missing: None = None

    def __call__(self, cell: Any) -> Any:
        if self.cases.edges is not None and not is_missing(cell):
            return cell  # Numbers are clipped by an operation of their own.
        case = -1 if is_missing(cell) else self.cases.case_of(cell)
        return cell if self.outcome.kept[case] else self.outcome.constants[case]


@dataclass(frozen=True, eq=False, repr=False)
class ByCase(Step):
    """Returns a pandas frame if it has an ``output``, and otherwise one array."""

    kind = "by_case"
    cases: Sequence[Cases]
    outcomes: Sequence[Outcome]
    later: Sequence[ColumnSpec] = field(default=(), kw_only=True, metadata={"stored": False})
    """What the rest of the model expects in each output column. `with_blanks` sets it."""

    def fits(self) -> bool:
        return (
            len(self.cases) == self.schema.n_columns
            and all(cases.fits() for cases in self.cases)
            and len({outcome.name for outcome in self.outcomes}) == len(self.outcomes) > 0
            and all(
                o.source < len(self.cases) and o.fits(self.cases[o.source]) for o in self.outcomes
            )
        )

    @property
    def width(self) -> int:
        return len(self.outcomes)

    def source(self, column: int) -> int:
        return self.outcomes[column].source

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted = [UNUSED if cases.accepted.all() else _spec_for(cases) for cases in self.cases]
        for outcome, after in zip(self.outcomes, later, strict=False):
            cases = self.cases[place := outcome.source]
            spec = _spec_for(cases)
            if cases.categories:
                spec = spec._replace(typed=after.typed and outcome.labels is not None)
            elif outcome.passes_all:
                spec = after._replace(name=None)
            elif outcome.kept.any() and (cases.edges is None or after.known_hashes is not None):
                spec = after._replace(name=None).with_blanks(ALL_NAN)
            wanted[place] = most_particular(spec, wanted[place])
        # Integers stay integers, and a later step's own code may tell 2 from 2.0.
        for outcome, after in zip(self.outcomes, later, strict=False):
            if after.kind == "unknown" and outcome.kept.any() and wanted[outcome.source] == NUMBER:
                wanted[outcome.source] = UNKNOWN
        return wanted

    def with_blanks(self, given: Sequence[ColumnSpec], later: Sequence[ColumnSpec]) -> Step:
        return replace(self, later=later if len(later) == self.width else ())

    def _find_cases(self, column: Column, place: int) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """Return each cell's case, and the cells. Raise `CellError` if one is not accepted."""
        cases, names = self.cases[place], self.schema.names
        if cases.edges is not None or (not cases.categories and column.kind in NUMBER_KINDS):
            cells = column.numbers(np.float64)
            numbers = to_floats(cells[:, None], np.float64, locator(names, 0, place))[:, 0]
            found, cells = cases.of_numbers(numbers), numbers
        else:
            values, index = column.factorise()
            found = np.array(list(map(cases.case_of, values)), np.intp)[index]
            cells = np.fromiter(values, object, len(values))[index]
        if not (accepted := cases.accepted[found]).all():
            row = int(accepted.argmin())
            value = cells[row : row + 1].tolist()[0]
            what = "a missing value" if is_missing(value) else repr(value)
            raise CellError(
                "In X,",
                Cell(row, place, names[place] if names else None),
                f" holds {what}, which {self.schema.owner} does not accept. Correct it, or refit "
                "that step with an option that accepts such values.",
            )
        return found, cells

    def transform(self, X: Any) -> Any:
        return self._transform(X)

    def _transform(self, X: Any) -> Any:
        columns, made = read_columns(X, self.schema)[0], []
        needed = {outcome.source for outcome in self.outcomes if not outcome.passes_all}
        needed |= {place for place, cases in enumerate(self.cases) if not cases.accepted.all()}
        found = {place: self._find_cases(columns[place], place) for place in sorted(needed)}
        for outcome, after in zip(self.outcomes, self.later or [UNKNOWN] * self.width, strict=True):
            column = columns[outcome.source]
            if outcome.passes_all:
                made.append(passed_on(column, after))
                continue
            cells = _new_cells(outcome, column, *found[outcome.source])
            is_label = outcome.labels is not None and not outcome.dtype
            made.append(typed_for(after, cells, column) if is_label else cells)
        return as_output([outcome.name for outcome in self.outcomes], made, X, bool(self.output))

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        columns = [columns[place] for place in read_columns(X, self.schema)[1]]
        indices: dict[int, Indexed] = {}

        def index(place: int) -> Indexed:
            if place not in indices:
                indices[place] = self.cases[place].index(columns[place], trace)
            return indices[place]

        fused = []
        for outcome in self.outcomes:
            cases, formula = self.cases[outcome.source], columns[outcome.source]
            if outcome.passes_all:
                fused.append(formula)
            elif outcome.gives_numbers and not outcome.kept.any():
                fused.append(_look_up(index(outcome.source), outcome.constants, cases))
            elif cases.edges is not None:
                fused.append(_clip_and_fill(cases.checked(formula), cases, outcome))
            else:
                fused.append(_relabel(formula, cases, outcome))
                if not outcome.gives_numbers:  # This keeps the checks if the text is dropped later.
                    index(outcome.source)
        used = {outcome.source for outcome in self.outcomes}
        for place, (cases, formula) in enumerate(zip(self.cases, columns, strict=True)):
            # The outer ranges hold only infinity, which `Cases.checked` declines with NaN.
            if cases.edges is not None and cases.accepted[1:-2].all() and place not in indices:
                trace.check(cases.checked(formula))
            elif not cases.accepted.all():
                index(place)
            elif place not in used and not _is_text(formula):
                trace.check(formula)
        return fused

    def to_record(self) -> Record:
        cases = [{name: getattr(c, name) for name in c.__match_args__} for c in self.cases]
        outcomes = [{name: getattr(o, name) for name in o.__match_args__} for o in self.outcomes]
        return {**super().to_record(), "cases": cases, "outcomes": outcomes}

    @classmethod
    def from_record(cls, record: Record, read_step: Callable[[Record], Step]) -> Step:
        cases = [Cases(**own) for own in record["cases"]]
        outcomes = [Outcome(**own) for own in record["outcomes"]]
        return super().from_record({**record, "cases": cases, "outcomes": outcomes}, read_step)


def _spec_for(cases: Cases) -> ColumnSpec:
    if cases.categories:
        return ColumnSpec(None, "category", tuple(cases.categories))
    return UNKNOWN if cases.edges is None else NUMBER


def _new_cells(
    outcome: Outcome, column: Column, found: NDArray[np.intp], cells: NDArray[Any]
) -> NDArray[Any]:
    kept = outcome.kept[found]
    made: NDArray[Any] = outcome.constants[found]
    if outcome.kept.any():
        made = np.where(kept, cells, made)
    follows_input = outcome.dtype is None
    if outcome.labels is not None:
        if not (follows_input and outcome.gives_numbers and column.kind in NUMBER_KINDS):
            return made.astype(object)
        made = made.astype(np.float64)
    is_whole = follows_input and column.kind == "integer"
    if is_whole and kept.all() and not np.isnan(made).any():
        return column.cells().astype(np.int64)  # Floats would round the largest.
    dtype = np.dtype(outcome.dtype or (np.int64 if is_whole else np.float64))
    if outcome.narrow and column.type_name == "float32":
        dtype = np.dtype(np.float32)
    with np.errstate(all="ignore"):
        cast = made.astype(dtype)
    return cast if dtype.kind == "f" or (cast == made).all() else made


def _is_text(formula: Formula) -> bool:
    return not isinstance(formula, Tabled) and formula.operations[-1:] == (_ONLY_TEXT,)


def _is_numeric(formula: Formula) -> bool:
    return holds_numbers(formula) and not _is_text(formula)


def _look_up(indexed: Indexed, constants: NDArray[Any], cases: Cases) -> Tabled:
    table = np.where(cases.accepted, constants, 0).astype(np.float64)
    if np.isin(table, (0, 1)).all():  # The trees can read such flags as one categorical column.
        return indexed.one_hot(table.astype(np.intp), [1])[0]
    return indexed.look_up(table)


def _clip_and_fill(formula: Formula, cases: Cases, outcome: Outcome) -> Formula:
    """Fuse an outcome that keeps one range of numbers, and moves the others to its ends."""
    assert cases.edges is not None
    kept, values = outcome.kept[1:-2], outcome.values[1:-2]  # The finite numbers.
    if outcome.labels is not None or not kept.any():
        raise NotFusableError
    first, last = np.flatnonzero(kept)[[0, -1]].tolist()
    low, high = float(cases.edges[first]), float(np.nextafter(cases.edges[last + 1], -np.inf))
    are_ends = (values[:first] == low).all() and (values[last + 1 :] == high).all()
    if not (are_ends and kept[first : last + 1].all()):
        raise NotFusableError
    if not kept.all():
        formula = formula.then(Operation(Op.CLIP, low, high))
    return _filled(formula, cases, outcome)


def _filled(formula: Formula, cases: Cases, outcome: Outcome) -> Formula:
    if np.isnan(fill := float(outcome.constants[-1])):
        return formula
    return formula.then(Operation(Op.FILL, np.nan, fill, _Relabel(cases, outcome)))


def _relabel(formula: Formula, cases: Cases, outcome: Outcome) -> Formula:
    """Fuse an outcome that keeps some categories, or that gives text."""
    if outcome.gives_numbers and outcome.kept[:-1].all():
        return _filled(formula, cases, outcome)
    if outcome.gives_numbers or holds_numbers(formula):
        raise NotFusableError
    return formula.then(Operation(Op.FILL, np.nan, np.inf, _Relabel(cases, outcome)), _ONLY_TEXT)
