"""Lowering a CatBoost model's counters, and any pipeline in front of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.columns import Compiled, compile_columns
from earlyvote.compiler.export.features import (
    Features,
    TraceForTables,
    on_an_example,
    refusal_of_steps,
)
from earlyvote.compiler.export.image import Address
from earlyvote.compiler.export.programs import Shared, lower_program
from earlyvote.compiler.fusion import trace_steps
from earlyvote.compiler.inputs import InputSpec
from earlyvote.inputs.frames import as_frame, split_columns
from earlyvote.inputs.hashing import hash_cell
from earlyvote.inputs.names import match_names
from earlyvote.model.model import Model
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.counters import Counters
from earlyvote.model.steps.formulas import (
    REFUSED,
    Coder,
    Formula,
    Labels,
    NotFusableError,
    Number,
    Source,
    Tabled,
    Trace,
)
from earlyvote.model.steps.operations import Op
from earlyvote.runtime.counters import CounterTables, fill_columns
from earlyvote.runtime.library.tables import rows_to_slots

_MOST_LABELS = 4096  # Of a column whose labels are chosen by a program.
_Hashed = Tabled | tuple[int, Coder]
"""A formula for a column's unsigned hashes, or the user's column and the hash of each cell."""


def lower_counters(shared: Shared, model: Model) -> Features:
    (image, slots, _), step = shared, model.steps[-1]
    assert isinstance(step, Counters)
    assert isinstance(model.scorer, TreeScorer)
    tables = CounterTables(range(len(step.numbers)), step.flags, step.projections)
    gathered = image.buffer((len(step.numbers) + len(step.hashed), image.block_rows), np.float32)
    calls = []
    if len(model.steps) > 1:
        try:
            calls = _lower_pipeline(shared, model, gathered)
        except NotFusableError as error:
            raise refusal_of_steps(slots, model) from error
    else:
        for slot, column in enumerate([*step.numbers, *step.hashed]):
            add = slots.add_numbers if slot < len(step.numbers) else slots.add_hashes
            add(column, gathered[slot])
    X = image.per_row(np.float32, tables.width)
    calls.append(image.call(fill_columns, *tables.arguments(gathered, 0, X, image.buffer)))
    return Features(calls, X, model.scorer.trees)


def _lower_pipeline(shared: Shared, model: Model, gathered: NDArray[np.float32]) -> list[Address]:
    """The program's columns are the numbers, and then the hashes that it looks up."""
    (wanted, program, _), hashed = on_an_example(model, _fuse)
    calls, X = lower_program(shared, wanted, program)
    image, n_numbers = shared.image, len(gathered) - len(hashed)
    calls.append(image.call(rows_to_slots, X, np.arange(n_numbers), gathered[:n_numbers]))
    columns = iter(range(n_numbers, program.width))
    for slot, own in enumerate(hashed, n_numbers):
        if isinstance(own, Tabled):
            hashes = gathered[slot : slot + 1].view(np.uint32)
            calls.append(image.call(rows_to_slots, X, np.array([next(columns)]), hashes))
        else:
            shared.slots.add_hashes(own[0], gathered[slot], own[1])
    return calls


def _fuse(inputs: InputSpec, _: list[Any], table: Any) -> tuple[Compiled, list[_Hashed]]:
    *pipeline, step = inputs.steps
    assert isinstance(step, Counters)
    trace, columns, X = trace_steps(pipeline, [table], TraceForTables)
    step.gather(X)  # It raises unless the categories arrive as text or integers.
    frame, cells = as_frame(X), split_columns(X)
    matched = match_names(frame.names, step.schema, frame.library) if frame else None
    places = matched or range(len(columns))
    hashed = [_hashes(columns[places[c]], cells[places[c]].cells()[0], trace) for c in step.hashed]
    read = [columns[places[column]] for column in step.numbers]
    read += (own for own in hashed if isinstance(own, Tabled))
    every = np.ones(len(read), bool)
    return compile_columns(read, trace, np.float64, every, ~every), hashed


def _hashes(formula: Formula, example: Any, trace: Trace) -> _Hashed:
    hashes: list[int] = []

    def index_of(cell: Any) -> int:
        # A table holds integers as floats.
        if isinstance(formula, Tabled) and not isinstance(example, str) and cell.is_integer():
            cell = int(cell)
        try:
            hashes.append(hash_cell(cell) % 2**32)
        except TypeError:
            return REFUSED
        return len(hashes) - 1

    if isinstance(formula, Number):  # A computed number has no table of the values it may take.
        is_cell = all(own.is_check or own.op is Op.FILL for own in formula.operations)
        if not (is_cell and isinstance(formula.source, Source | Labels)):
            raise NotFusableError
    indexed = trace.encode(formula, index_of, (), _MOST_LABELS)
    if isinstance(formula, Number) and (coder := indexed.code.coder) is not None:
        if not isinstance(source := indexed.code.number.source, Source):
            raise NotFusableError
        trace.codes.remove(indexed.code)

        def hash_of(cell: Any) -> int:
            return REFUSED if (index := coder[cell]) == REFUSED else hashes[index]

        return source.column, Coder(hash_of, coder)
    if isinstance(formula, Number) and len(hashes) > _MOST_LABELS:
        raise NotFusableError
    return indexed.look_up(np.array([*hashes, *[0] * _MOST_LABELS], np.float64))
