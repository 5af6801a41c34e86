"""Lowering a model's steps: from the user's columns to what its trees or its weights read."""

import datetime
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.image import Address, PerRow
from earlyvote.compiler.export.programs import Shared, lower_program
from earlyvote.compiler.export.slots import SlotTable
from earlyvote.compiler.export.text_columns import RowByRow
from earlyvote.compiler.fused_trees import Layout, fold_trees
from earlyvote.compiler.fusion import Fused, compile_steps
from earlyvote.compiler.gather import CellGatherer
from earlyvote.compiler.inputs import InputSpec
from earlyvote.compiler.tasks import Slots
from earlyvote.compiler.terms import TermColumns
from earlyvote.inputs.numbers import CellError
from earlyvote.inputs.requests import Requests
from earlyvote.inputs.sparse import Compressed
from earlyvote.model.model import Model
from earlyvote.model.scorers.linear import LinearScorer
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import run_steps
from earlyvote.model.steps.expressions import Expressions
from earlyvote.model.steps.formulas import Formula, Indexed, NotFusableError, Number, Source, Trace
from earlyvote.model.steps.operations import Floats, Join, Op
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.errors import DeclinedError

Result = TypeVar("Result")
_SOME_DAY = datetime.datetime(2024, 1, 31, tzinfo=datetime.UTC)


class TermRow(NamedTuple):
    """One sparse row, which the calls in ``each`` fill. The scorer adds its own call to those."""

    each: RowByRow
    entries: Compressed
    terms: TermColumns


class Features(NamedTuple):
    calls: list[Address]
    """They fill ``X`` from the slots."""
    X: PerRow
    trees: TreeEnsemble
    """The model's trees, rewritten for the columns of ``X``."""


class StepOutput(NamedTuple):
    calls: list[Address]
    """They come before anything that reads ``X``."""
    X: PerRow | TermRow
    layout: Layout | None
    """Where the scorer's columns are in ``X``, or None if they are where they were."""


def is_plain(model: Model) -> bool:
    """Whether the scorer reads the user's numbers as they are."""
    schema = model.scorer.schema
    if model.steps or schema is None or len(schema.missing_columns) or schema.ordered_categories:
        return False
    return all(values is None for values in schema.categories.values())


def lower_steps(shared: Shared, model: Model, scorer: TreeScorer | LinearScorer) -> StepOutput:
    """``scorer`` is the model's own, or one that reads the same columns."""
    schema, conventions = scorer.schema, scorer.schema.conventions
    if is_plain(model):
        X = shared.image.per_row(schema.precision_of(np.dtype(np.float64)), schema.n_columns)
        for place in range(schema.n_columns):
            takes = conventions.allow_nan, conventions.allow_infinity
            shared.slots.add_numbers(place, X[:, place], *takes)
        return StepOutput([], X, None)

    def fuse(inputs: InputSpec, row: list[Any], table: Any) -> Fused:
        def gather(slots: Slots, n_slots: int) -> tuple[Floats, bool]:
            return CellGatherer(slots, n_slots, range(len(row)), True).gather([row]), True

        return compile_steps(inputs.steps, scorer, [table], gather, TraceForTables)

    try:
        slots, program, layout, terms = on_an_example(model, fuse)
        has_program = terms is None or program.n_slots > 0
        calls, block = lower_program(shared, slots, program) if has_program else ([], None)
    except NotFusableError as error:
        raise refusal_of_steps(shared.slots, model) from error
    if terms is None:
        assert block is not None
        return StepOutput(calls, block, layout)
    each = RowByRow(*shared)
    return StepOutput(calls, TermRow(each, each.join(terms, block), terms), layout)


def lower_for_trees(shared: Shared, model: Model) -> Features:
    assert isinstance(model.scorer, TreeScorer)
    (calls, X, layout), trees = lower_steps(shared, model, model.scorer), model.scorer.trees
    if isinstance(X, TermRow):
        each, entries, terms = X
        X = each.spread(terms, entries)
        calls.append(each.call())
    return Features(calls, X, trees if layout is None else fold_trees(trees, layout))


def refusal_of_steps(slots: SlotTable, model: Model) -> Exception:
    for column, spec in enumerate(slots.specs):  # A program declines such categories too.
        slots.check_categories(column, spec.values)
    parts = dict.fromkeys(own.schema.owner for step in model.steps for own in step.parts())
    if parts or model.scorer.schema is None:
        return refusal(f"its steps ({', '.join(parts)}), some of which need NumPy")
    owner = model.scorer.schema.owner
    return refusal(f"{owner}'s categories, whose columns or values it did not record")


class TraceForTables(Trace):
    """Encodes a computed number inside the program, so that every `Coder` is a finite table."""

    def encode(
        self, formula: Formula, index_of: Callable[[Any], int], known: Iterable[Hashable], size: int
    ) -> Indexed:
        is_cell = isinstance(formula, Number) and isinstance(formula.source, Source)
        operations = formula.operations if is_cell and isinstance(formula, Number) else ()
        if not all(own.is_check or own.op is Op.FILL for own in operations):
            formula = self.join(Join.COPY, formula)
        return super().encode(formula, index_of, known, size)


def on_an_example(model: Model, fuse: Callable[[InputSpec, list[Any], Any], Result]) -> Result:
    """Call ``fuse`` with a made-up request, and its table, until the steps accept one."""
    inputs, errors = InputSpec(model), []
    for row in _example_rows(inputs):
        try:
            return fuse(inputs, row, inputs.tabulate(Requests([row], by_name=False)))
        except (NotFusableError, DeclinedError, ValueError, TypeError) as error:
            errors.append(error)
    raise NotFusableError from errors[0]


def _example_rows(inputs: InputSpec) -> Iterator[list[Any]]:
    """Yield rows to trace the steps on. Only their types matter."""
    parts = (part for step in inputs.steps for part in step.parts())
    nodes = (node for part in parts if isinstance(part, Expressions) for node in part.nodes)
    formats = [node.values[1] for node in nodes if node.op == "date" and node.values[1]]
    dates = "2024-01-31", "2024-01-31T00:00:00Z", *map(_SOME_DAY.strftime, dict.fromkeys(formats))
    for first in (1.0, *dates, None):
        for turn, number in enumerate((1.0, 0.0, 1000.0, 0.5)):
            others, specs = {"unknown": first, "category": "text"}, inputs.request_columns
            cells = ("text" if spec.is_text else others.get(spec.kind, number) for spec in specs)
            choices = (spec.values or [cell] for spec, cell in zip(specs, cells, strict=True))
            # Each turn tries other categories, since a program declines a huge number among them.
            row = [own[turn * len(own) // 4] for own in choices]
            yield _with_readable_cells(inputs, row, dates)


def _with_readable_cells(inputs: InputSpec, row: list[Any], dates: Sequence[str]) -> list[Any]:
    """Try each kind of date in a column of unknown type, for as long as the steps refuse it."""
    specs = enumerate(inputs.request_columns)
    untried = {place: list(dates) for place, spec in specs if spec.kind == "unknown"}
    while untried:
        try:
            run_steps(inputs.steps, inputs.tabulate(Requests([row], by_name=False)))
        except CellError as error:
            if error.cell.made_by is None and untried.get(error.cell.column):
                row[error.cell.column] = untried[error.cell.column].pop(0)
                continue
        except (ValueError, TypeError):
            pass  # Fusing reports it.
        break
    return row
