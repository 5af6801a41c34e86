"""Lowering a fused program: its slots, its phases, and the functions between them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.export.functions import apply_call
from earlyvote.compiler.export.image import Address, Image, PerRow
from earlyvote.compiler.export.routines import N_ROWS
from earlyvote.compiler.export.sheets import Sheet
from earlyvote.compiler.export.slots import SlotTable
from earlyvote.compiler.export.text_columns import RowByRow
from earlyvote.compiler.tasks import Slots
from earlyvote.model.steps.linear import project_slots
from earlyvote.model.steps.operations import Floats, Op
from earlyvote.model.steps.row_sums import add_table_products
from earlyvote.runtime import program as instructions
from earlyvote.runtime.library import records
from earlyvote.runtime.library.phases import run_phase_or_blame
from earlyvote.runtime.library.tables import clear, rows_to_slots, slots_to_rows
from earlyvote.runtime.program import Call, Program

_PROBLEMS: dict[int, int] = {
    Op.REFUSE_NAN: records.IS_MISSING,
    Op.REFUSE_BETWEEN: records.IS_OUT_OF_RANGE,
    Op.REFUSE_BEYOND: records.IS_TOO_LARGE,
}
_WRITES_SLOT = instructions.SAVE, instructions.SAVE_ENTRY
_PADDING = 8  # Slots whose distance is a power of two would compete for one set of the cache.


class Shared(NamedTuple):
    """What all the models in one library write to."""

    image: Image
    slots: SlotTable
    fault: Address


def lower_program(shared: Shared, wanted: Slots, program: Program) -> tuple[list[Address], PerRow]:
    """Return the calls that run a program on the user's columns, and the buffer that they fill."""
    (image, slots, fault), (numbers, coded, embedded) = shared, wanted
    gathered = image.buffer((max(program.n_slots, 1), image.block_rows + _PADDING), np.float64)
    X = image.per_row(program.precision, program.width)
    tile, calls = image.buffer(instructions.MEMORY_SIZE, np.float64), []
    for slot, source in enumerate(numbers):
        slots.add_numbers(source.column, gathered[slot])
    for slot, (source, coder) in enumerate(coded, len(numbers)):
        slots.add_coded(source.column, gathered[slot], coder)
    origins = dict(enumerate(source.column for source in (*numbers, *(s for s, _ in coded))))
    for own in embedded:
        vectors, end = (rows := RowByRow(*shared)).embed(own), own.first + own.width
        calls += [rows.call(), _to_slots(image, vectors, gathered[own.first : end])]
        origins |= dict.fromkeys(range(own.first, end), own.source.column)

    phases, between, constants, template = program.parts()
    for phase, functions in zip(phases, [*between, []], strict=True):
        arguments = gathered, False, phase, constants, template, tile, X
        call, template = image.call(instructions.run_phase, *arguments), template[:0]
        length_word = len(list(image.flatten(arguments[:3])))  # The function is word 0.
        blames = _blames(phase, origins)
        calls.append(image.call(run_phase_or_blame, call, length_word, blames, fault, N_ROWS))
        calls += _lower_functions(image, functions, gathered)
        for _, given, results in functions:
            for slot in range(results.start, results.stop):
                origins.setdefault(slot, origins.get(given.start, -1))
    return calls, X


def _lower_functions(image: Image, functions: list[Call], gathered: Floats) -> list[Address]:
    """None of the functions between two phases reads another's results."""
    sheet, calls = Sheet(image), []
    for function, given, results in functions:
        if _is_projection(function):
            calls += _project(image, gathered[given], gathered[results], *function.args)  # type: ignore[attr-defined]
            continue
        values = apply_call(function, [sheet.load(slot)[0] for slot in gathered[given]])
        for value, slot in zip(values, gathered[results], strict=True):
            sheet.store([value], slot)
    return (
        calls if all(_is_projection(own.function) for own in functions) else [*calls, sheet.call()]
    )


def _is_projection(function: Callable[..., Any]) -> bool:
    return isinstance(function, partial) and function.func is project_slots


def _project(
    image: Image,
    given: Floats,
    results: Floats,
    columns: NDArray[np.int32] | None,
    weights: NDArray[Any],
    rounds_once: bool,
) -> list[Address]:
    """Do what `project_slots` does."""
    calls = []
    if columns is None:
        given, places = np.split(given, 2)
        columns = image.per_row(np.int32, len(places))
        calls.append(image.call(slots_to_rows, places, columns))
    values, sums = (image.per_row(weights.dtype, len(own)) for own in (given, results))
    product = values, columns, weights, rounds_once, sums
    return [
        *calls,
        image.call(slots_to_rows, given, values),
        image.call(clear, sums),
        image.call(add_table_products, *product, is_vectorised=True),
        _to_slots(image, sums, results),
    ]


def _to_slots(image: Image, rows: PerRow, slots: Floats) -> Address:
    return image.call(rows_to_slots, rows, np.arange(len(slots)), slots)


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
