"""Compiling the formulas of the trees' columns into a fused program, and its output layout.

One-hot columns that come from the same code form a *group*. A group can be *merged* into one
categorical column, which the program writes and the trees read in its place.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.fused_trees import Layout
from earlyvote.compiler.tasks import Slots, TaskList
from earlyvote.model.steps.formulas import (
    Code,
    Computed,
    Embedded,
    Formula,
    Labels,
    Number,
    Parsed,
    Tabled,
    Trace,
)
from earlyvote.model.steps.operations import NOT_HUGE
from earlyvote.runtime.program import SCATTER, STORE, TAKE, Ending, Program

_FEWEST_MERGED = 2


class Compiled(NamedTuple):
    slots: Slots
    program: Program
    layout: Layout


def compile_columns(
    columns: Sequence[Formula],
    trace: Trace,
    precision: type,
    is_used: NDArray[np.bool_],
    may_merge: NDArray[np.bool_],
) -> Compiled:
    """Compile the formulas ``columns``, of which the trees read those marked in ``is_used``.

    In the output, used columns keep their order, and one column for each merged group follows them.
    A group is merged only if ``may_merge`` is true for all its columns.
    """
    groups = _group_indicators(columns, is_used)
    merged = {code: group for code, group in groups.items() if may_merge[group].all()}
    merged = {code: group for code, group in merged.items() if len(group) >= _FEWEST_MERGED}
    layout = _lay_out(columns, is_used, list(merged.values()))
    template: NDArray[Any] = np.zeros(layout.width, precision)
    endings: dict[Code, list[Ending]] = {code: [] for code in trace.codes}
    for code, group in groups.items():
        endings[code].append(_write_group(columns, group, layout, template))

    chains: list[tuple[Number, list[Ending]]] = []
    grouped, checked = {place for group in groups.values() for place in group}, [*trace.checked]
    for place, formula in enumerate(columns):
        new_place = int(layout.place[place])
        if isinstance(formula, Number) and is_used[place]:
            chains.append((formula, [Ending(STORE, new_place)]))
        elif isinstance(formula, Number):
            checked.append(formula)
        elif is_used[place] and place not in grouped:
            endings[formula.code].append(Ending(TAKE, new_place, formula.by_code()))
    chains += [(number, []) for number in _checks_of(checked)]
    tasks = TaskList(trace, chains, endings)
    return Compiled(tasks.slots, Program(tasks.tasks, tasks.n_slots, template), layout)


def _group_indicators(
    columns: Sequence[Formula], is_used: NDArray[np.bool_]
) -> dict[Code, list[int]]:
    """For each code, find its two-valued columns of which at most one is on in any row."""
    groups: dict[Code, list[int]] = defaultdict(list)
    is_taken: dict[Code, NDArray[np.bool_]] = {}
    for place in np.flatnonzero(is_used).tolist():
        formula = columns[place]
        if isinstance(formula, Tabled) and 0 < len(formula.codes) < len(formula.code.refused):
            if (code := formula.code) not in is_taken:
                is_taken[code] = np.zeros_like(code.refused)
            if not is_taken[code][formula.codes].any():
                is_taken[code][formula.codes] = True
                groups[code].append(place)
    return groups


def _lay_out(columns: Sequence[Any], is_used: NDArray[np.bool_], merged: list[list[int]]) -> Layout:
    category, (on, off) = np.zeros(len(columns), np.int32), np.zeros((2, len(columns)))
    for group in merged:
        category[group] = np.arange(1, len(group) + 1)
        on[group] = [columns[place].values[0] for place in group]
        off[group] = [columns[place].default for place in group]
    is_kept = is_used & (category == 0)
    place, n_kept = (np.cumsum(is_kept) - 1).astype(np.int32), int(is_kept.sum())
    for index, group in enumerate(merged):
        place[group] = n_kept + index
    return Layout(n_kept + len(merged), place, category, on, off)


def _write_group(
    columns: Sequence[Any], group: list[int], layout: Layout, template: NDArray[Any]
) -> Ending:
    """Return the `Ending` that writes a group, and put the group's defaults in ``template``.

    A merged group writes its category. Any other group writes the one column that is on.
    """
    pairs = np.tile([-1.0, 0.0], (len(columns[group[0]].code.refused), 1))
    for place in group:
        formula, new_place = columns[place], layout.place[place]
        pairs[formula.codes] = new_place, layout.category[place] or formula.values[0]
        template[new_place] = 0 if layout.category[place] else formula.default
    if layout.category[group[0]]:
        return Ending(TAKE, int(layout.place[group[0]]), pairs[:, 1])
    return Ending(SCATTER, table=pairs)


def _checks_of(unread: Sequence[Number]) -> Iterator[Number]:
    """Cut each formula that no tree reads after its last check. Drop any that has no check."""
    waiting, seen = list(reversed(unread)), set()
    while waiting:
        source, operations = (number := waiting.pop()).source, number.operations
        is_check = [o.is_check and o is not NOT_HUGE for o in operations]
        if isinstance(source, Labels):
            continue  # Text is checked by the encoder that reads it.
        if any(is_check):
            yield Number(source, operations[: len(is_check) - is_check[::-1].index(True)])
        elif isinstance(source, Parsed | Embedded):
            yield Number(source)
        elif isinstance(source, Computed) and source.joint not in seen:
            seen.add(source.joint)
            waiting += (o for o in source.joint.operands if isinstance(o, Number))
