"""Lowering a tree model's steps: from the user's columns to the matrix that the trees read."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.columns import Compiled, compile_columns
from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.functions import apply_call
from earlyvote.compiler.export.image import Address, Image, PerRow
from earlyvote.compiler.export.routines import N_ROWS
from earlyvote.compiler.export.sheets import Sheet
from earlyvote.compiler.export.slots import SlotTable
from earlyvote.compiler.fused_trees import fold_trees
from earlyvote.compiler.fusion import as_model_reads, sources_of, uses_of
from earlyvote.compiler.inputs import InputSpec
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.requests import Requests
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.model.model import Model
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import fuse_steps, split_counters
from earlyvote.model.steps.counters import Counters
from earlyvote.model.steps.formulas import Formula, Indexed, NotFusableError, Number, Source, Trace
from earlyvote.model.steps.operations import Join, Op
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime import program as instructions
from earlyvote.runtime.counters import CounterTables, fill_columns
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.library import records
from earlyvote.runtime.library.phases import run_phase_or_blame

_PROBLEMS: dict[int, int] = {
    Op.REFUSE_NAN: records.IS_MISSING,
    Op.REFUSE_BETWEEN: records.IS_OUT_OF_RANGE,
    Op.REFUSE_BEYOND: records.IS_TOO_LARGE,
}
_WRITES_SLOT = instructions.SAVE, instructions.SAVE_ENTRY


class Features(NamedTuple):
    calls: list[Address]
    """They fill ``X`` from the slots."""
    X: PerRow
    trees: TreeEnsemble
    """The model's trees, rewritten for the columns of ``X``."""


def is_plain(model: Model) -> bool:
    """Whether the trees read the user's numbers as they are."""
    schema = model.scorer.schema
    if model.steps or schema is None or len(schema.missing_columns) or schema.ordered_categories:
        return False
    return all(values is None for values in schema.categories.values())


def lower_steps(image: Image, slots: SlotTable, fault: Address, model: Model) -> Features:
    scorer, (pipeline, counters) = model.scorer, split_counters(model.steps)
    assert isinstance(scorer, TreeScorer)
    schema, conventions = scorer.schema, scorer.schema.conventions
    if is_plain(model):
        X = image.per_row(schema.precision_of(np.dtype(np.float64)), schema.n_columns)
        for place in range(schema.n_columns):
            slots.add_numbers(place, X[:, place], conventions.allow_nan, conventions.allow_infinity)
        return Features([], X, scorer.trees)
    if counters and pipeline:
        raise refusal("its pipeline in front of a CatBoost model with categories")
    if counters:
        assert isinstance(counters[0], Counters)
        return _lower_counters(image, slots, counters[0], scorer.trees)
    try:
        return _lower_program(image, slots, fault, _fuse(model, scorer), scorer.trees)
    except NotFusableError as error:
        parts = dict.fromkeys(own.schema.owner for step in model.steps for own in step.parts())
        if parts:
            raise refusal(f"its steps ({', '.join(parts)}), some of which need NumPy") from error
        what = f"{schema.owner}'s categories, whose columns or values it did not record"
        raise refusal(what) from error


def _lower_counters(
    image: Image, slots: SlotTable, step: Counters, trees: TreeEnsemble
) -> Features:
    tables, n_numbers = (
        CounterTables(len(step.numbers), step.flags, step.projections),
        len(step.numbers),
    )
    gathered = image.buffer((n_numbers + len(step.hashed), image.block_rows), np.float32)
    for slot, column in enumerate([*step.numbers, *step.hashed]):
        (slots.add_numbers if slot < n_numbers else slots.add_hashes)(column, gathered[slot])
    X = image.per_row(np.float32, tables.width)
    call = image.call(fill_columns, *tables.arguments(gathered, 0, X, image.buffer))
    return Features([call], X, trees)


class _TraceForTables(Trace):
    """Encodes a computed number inside the program, so that every `Coder` is a finite table."""

    def encode(
        self, formula: Formula, index_of: Callable[[Any], int], known: Iterable[Hashable], size: int
    ) -> Indexed:
        is_cell = isinstance(formula, Number) and isinstance(formula.source, Source)
        operations = formula.operations if is_cell and isinstance(formula, Number) else ()
        if not all(own.is_check or own.op is Op.FILL for own in operations):
            formula = self.join(Join.COPY, formula)
        return super().encode(formula, index_of, known, size)


def _fuse(model: Model, scorer: TreeScorer) -> Compiled:
    """Compile the steps as `Fuser` does for a dict. The whole library is verified later."""
    inputs, errors = InputSpec(model), []
    is_used, may_merge = uses_of(scorer)
    if scorer.trees.has_slopes:  # Linear leaves read columns that no split does.
        is_used[:], may_merge[:] = True, False
    for row in _example_rows(inputs.columns):
        try:
            X = inputs.tabulate(Requests([row], by_name=False))
            trace = _TraceForTables([sources_of(X, 0)])
            columns, X = fuse_steps(inputs.steps, trace.columns_of(0), X, trace)
            rows = read_rows(X, scorer.schema)
            columns = as_model_reads(rows, columns, trace)
            return compile_columns(columns, trace, rows.precision, is_used, may_merge)
        except (NotFusableError, DeclinedError, ValueError, TypeError) as error:
            errors.append(error)
    raise NotFusableError from errors[0]


def _example_rows(specs: list[ColumnSpec]) -> Iterator[list[Any]]:
    """Yield rows to trace the steps on, until one is accepted. Only their types matter."""
    for unknown in (1.0, "2024-01-31", "2024-01-31T00:00:00Z", None):
        for number in (1.0, 0.0, 1000.0, 0.5):
            others = {"unknown": unknown, "category": "text"}
            yield [(*spec.values, others.get(spec.kind, number))[0] for spec in specs]


def _lower_program(
    image: Image, slots: SlotTable, fault: Address, compiled: Compiled, trees: TreeEnsemble
) -> Features:
    (numbers, coded, embedded), program = compiled.slots, compiled.program
    if embedded:
        raise NotFusableError
    gathered = image.per_row(np.float64, max(program.n_slots, 1))
    X, tile = (
        image.per_row(program.precision, program.width),
        image.buffer(instructions.MEMORY_SIZE, float),
    )
    for slot, source in enumerate(numbers):
        slots.add_numbers(source.column, gathered[:, slot])
    for slot, (source, coder) in enumerate(coded, len(numbers)):
        slots.add_coded(source.column, gathered[:, slot], coder)

    phases, between, constants, template = program.parts()
    origins = dict(enumerate(source.column for source in (*numbers, *(s for s, _ in coded))))
    calls = []
    for phase, functions in zip(phases, [*between, []], strict=True):
        arguments = gathered, True, phase, constants, template, tile, X
        call, template = image.call(instructions.run_phase, *arguments), template[:0]
        length_word = len(list(image.flatten(arguments[:3])))  # The function is word 0.
        blames = _blames(phase, origins)
        calls.append(image.call(run_phase_or_blame, call, length_word, blames, fault, N_ROWS))
        if functions:
            sheet = Sheet(image)
            for function, given, results in functions:
                sheet.store(
                    apply_call(function, sheet.load(gathered[:, given])), gathered[:, results]
                )
                for slot in range(results.start, results.stop):
                    origins.setdefault(slot, origins.get(given.start, -1))
            calls.append(sheet.call())
    return Features(calls, X, fold_trees(trees, compiled.layout))


def _blames(phase: NDArray[np.void], origins: dict[int, int]) -> NDArray[np.int64]:
    """Return the column and the problem that each instruction would refuse: (n_instructions, 2).

    ``origins`` has the user's column behind each slot, and is extended. A value that is computed
    from several columns is blamed on the first.
    """
    blames, column = np.empty((len(phase), 2), np.int64), -1
    for index, (op, place, first, second, third, _) in enumerate(phase.tolist()):
        if op == instructions.LOAD:
            column = origins.get(place, -1)
        elif op in _WRITES_SLOT:
            origins[place] = column
        elif op >= instructions.JOIN:
            found = (origins.get(int(slot), -1) for slot in (first, second, third))
            origins[place] = next((own for own in found if own >= 0), -1)
        blames[index] = column, _PROBLEMS.get(op, records.IS_UNKNOWN)
    return blames
