"""A fused program: a list of instructions, and the kernel that interprets them on a block of rows.

The block's cells are first *gathered* as float64, with one *slot* for each column that is read, and
codes in place of categories. Each instruction then works on one column of a tile of rows, as in a
vectorised query engine, so that interpreting it costs little for each row. A program is data, and a
new pipeline needs no new compiled code.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.steps.operations import (
    NO_INFINITY,
    ROUND,
    Floats,
    Join,
    Op,
    Operation,
)
from earlyvote.runtime.arithmetic import count_edges, first_day_of, interpolate, join, month_of
from earlyvote.runtime.errors import DeclinedError
from earlyvote.support.jit.decorators import (
    deferrable,
    entry_point,
    fills_few_rows,
    inlined,
    kernel,
)
from earlyvote.support.jit.simd import pointer
from earlyvote.support.jit.types import Pointer

TILE = 128
MEMORY_SIZE = 2 * TILE
"""Working memory holds one column of a tile, and the state of a search for each row."""
# The instructions that move values follow those of `Op`, and those of `Join` come last.
LOAD, SAVE, STORE, TAKE, SAVE_ENTRY, SCATTER, CONSTANT, REFUSE_CODES, JOIN = range(
    len(Op), len(Op) + 9
)
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _CLIP, _ROUND, _FILL, _FLAG, _BLANK, _BIN = range(Op.ABSOLUTE)
_ABSOLUTE, _SQRT, _FLOOR, _RINT, _MONTH_OF, _FIRST_DAY_OF, _INTERPOLATE = range(
    Op.ABSOLUTE, Op.CALL
)
_REFUSE_NAN, _REFUSE_BETWEEN, _REFUSE_BEYOND = range(Op.REFUSE_NAN, len(Op))
_INSTRUCTION = np.dtype(
    [("op", "i8"), ("place", "i8"), ("table", "i8"), ("size", "i8"), ("a", "f8"), ("b", "f8")]
)


class Ending(NamedTuple):
    """What is done with a chain's last values.

    `STORE` writes them to the column ``place``, and `SAVE` to that slot. The others take them for
    codes into ``table``. `TAKE` writes the code's entry to the column, and `SAVE_ENTRY` to the
    slot. `REFUSE_CODES` refuses a code whose entry is not 0. `SCATTER` has a pair for each code:
    the column to write, or -1 for none, and the value.
    """

    op: int
    place: int = 0
    table: Floats = np.empty(0)


class Chain(NamedTuple):
    slot: int
    operations: Sequence[Operation]
    endings: Sequence[Ending]


class Constant(NamedTuple):
    slot: int
    value: float


class Merge(NamedTuple):
    """Combines the slots ``operands`` into ``slot``."""

    op: Join
    operands: Sequence[int]
    slot: int


class Call(NamedTuple):
    """Calls a NumPy function on a run of slots, and writes its result to another."""

    function: Callable[[Floats], Any]
    given: slice
    results: slice


Task = Chain | Constant | Merge | Call


class Program:
    """Instructions, cut into phases wherever a NumPy function must be called.

    Attributes
    ----------
    n_slots : int
        One for each column that is read, and then those that hold intermediate results.
    width : int
    precision : numpy.float32 or numpy.float64
    """

    def __init__(self, tasks: Sequence[Task], n_slots: int, template: NDArray[Any]) -> None:
        """``tasks`` use ``n_slots`` slots. Each task comes after those that write its slots.

        ``template`` (width,) has the output's dtype, and what a row holds before `SCATTER`.
        """
        self.n_slots, self.width, self.precision = n_slots, len(template), template.dtype.type
        self._tables, self._n_constants = [np.empty(0)], 0
        self._listed: list[list[tuple[Any, ...]]] = [[]]
        self._calls: list[list[Call]] = []
        self._ready: dict[int, int] = defaultdict(int)  # The first phase that may read each slot.
        for task in tasks:
            self._add(task)
        self._phases = [np.array(phase, _INSTRUCTION) for phase in self._listed]
        self._constants = np.concatenate(self._tables)
        del self._listed, self._tables, self._ready
        endings = (ending for task in tasks if isinstance(task, Chain) for ending in task.endings)
        scatters = any(ending.op == SCATTER for ending in endings)
        self._template = template.copy() if scatters else template[:0].copy()
        self._run: Callable[..., bool] | None = None

    def _add(self, task: Task) -> None:
        if isinstance(task, Chain):
            self._add_chain(task)
        elif isinstance(task, Call):
            self._add_call(task)
        elif isinstance(task, Constant):
            self._listed[0].append(self._instruction(CONSTANT, task.slot, None, task.value))
        else:
            phase = self._ready[task.slot] = max(self._ready[slot] for slot in task.operands)
            first, second, third = (*task.operands, 0, 0)[:3]
            self._listed[phase].append((JOIN + task.op, task.slot, first, second, third, 0.0))

    def _add_chain(self, chain: Chain) -> None:
        phase, own_slot = self._ready[chain.slot], self.n_slots
        self._listed[phase].append(self._instruction(LOAD, chain.slot))
        for operation in _without_repeats(chain.operations):
            if operation.op is not Op.CALL:
                table = operation.detail if operation.op in (Op.BIN, Op.INTERPOLATE) else None
                instruction = self._instruction(operation.op, 0, table, operation.a, operation.b)
                self._listed[phase].append(instruction)
                continue
            self.n_slots, self._ready[own_slot] = own_slot + 1, phase
            self._listed[phase].append(self._instruction(SAVE, own_slot))
            slots, earlier = slice(own_slot, own_slot + 1), self._calls_after(phase)
            last = earlier[-1] if earlier else None
            if last and last.function is operation.detail and last.given.stop == own_slot:
                slots = slice(earlier.pop().given.start, slots.stop)  # One call serves both.
            earlier.append(Call(operation.detail, slots, slots))
            phase += 1
            self._listed[phase].append(self._instruction(LOAD, own_slot))
        for ending in chain.endings:
            self._listed[phase].append(self._instruction(*ending))
            if ending.op in (SAVE, SAVE_ENTRY):
                self._ready[ending.place] = phase

    def _add_call(self, call: Call) -> None:
        phase = max(self._ready[slot] for slot in range(call.given.start, call.given.stop))
        self._calls_after(phase).append(call)
        self._ready.update(dict.fromkeys(range(call.results.start, call.results.stop), phase + 1))

    def _calls_after(self, phase: int) -> list[Call]:
        if phase == len(self._calls):
            self._listed.append([])
            self._calls.append([])
        return self._calls[phase]

    def _instruction(
        self, op: int, place: int, table: Floats | None = None, a: float = 0.0, b: float = 0.0
    ) -> tuple[Any, ...]:
        start, size = self._n_constants, 0 if table is None else table.size
        if table is not None:
            self._tables.append(table.ravel().astype(np.float64))
            self._n_constants += size
        return int(op), place, start, size, a, b

    def parts(self) -> tuple[list[NDArray[np.void]], list[list[Call]], Floats, NDArray[Any]]:
        """Return the phases, the calls between them, the constants and the template."""
        return self._phases, self._calls, self._constants, self._template

    def is_like(self, other: "Program") -> bool:
        """Whether both have the same instructions and constants."""

        def contents(program: Program) -> list[bytes]:
            arrays = *program._phases, program._constants, program._template
            return [array.tobytes() for array in arrays]

        is_same_shape = (self.width, self.precision) == (other.width, other.precision)
        return is_same_shape and contents(self) == contents(other)

    def run(self, gathered: Floats, by_rows: bool, values: Floats | None = None) -> NDArray[Any]:
        """Return (n_rows, width), or raise `DeclinedError`.

        ``gathered`` is C-contiguous: (n_rows, n_slots) if ``by_rows``, and otherwise the reverse.
        ``values`` (MEMORY_SIZE,) is working memory, for a caller that keeps its own.
        """
        out: NDArray[Any] = np.empty((gathered.shape[not by_rows], self.width), self.precision)
        values, constants = np.empty(MEMORY_SIZE) if values is None else values, self._constants
        arguments = gathered, by_rows, self._phases[0], constants, self._template, values, out
        if (run := self._run) is None:
            run = self._run = entry_point(run_phase, *arguments)
        if not run(*arguments):
            raise DeclinedError
        if self._calls:
            by_slots, no_template = gathered.T if by_rows else gathered, self._template[:0]
            for calls, instructions in zip(self._calls, self._phases[1:], strict=True):
                with np.errstate(all="ignore"):
                    for function, given, results in calls:
                        by_slots[results] = function(by_slots[given])
                if not run(gathered, by_rows, instructions, constants, no_template, values, out):
                    raise DeclinedError
        return out


def _without_repeats(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Drop a check for infinity, or a rounding, that an earlier operation has made redundant."""
    is_finite = is_rounded = False
    for operation in operations:
        if not ((operation is NO_INFINITY and is_finite) or (operation is ROUND and is_rounded)):
            yield operation
        if operation.is_check:
            is_finite |= operation.op is Op.REFUSE_BEYOND
        else:
            is_finite &= operation.op is Op.FILL and abs(operation.b) < np.inf
            is_rounded = operation is ROUND


@deferrable(fills_few_rows)
@kernel
def run_phase(
    gathered: Floats,
    by_rows: bool,
    instructions: NDArray[np.void],
    constants: Floats,
    template: NDArray[np.floating],
    memory: Floats,
    out: NDArray[np.floating],
) -> bool:
    """Run ``instructions`` on ``gathered``, into ``out`` (n_rows, width). Return False to refuse.

    Each row starts as ``template`` (width,), unless that is empty. ``memory`` is (MEMORY_SIZE,).
    """
    if len(out) == 1:  # With a constant for the number of rows, the compiler removes every loop.
        return _run_tile(gathered, by_rows, instructions, constants, template, memory, out, 0, 1)
    for first in range(0, len(out), TILE):
        n = min(TILE, len(out) - first)
        if not _run_tile(
            gathered, by_rows, instructions, constants, template, memory, out, first, n
        ):
            return False
    return True


@inlined
def _run_tile(
    gathered: Floats,
    by_rows: bool,
    instructions: NDArray[np.void],
    constants: Floats,
    template: NDArray[np.floating],
    memory: Floats,
    out: NDArray[np.floating],
    first: int,
    n: int,
) -> bool:
    row_step, slot_step = (gathered.shape[1], 1) if by_rows else (1, gathered.shape[1])
    width, values = out.shape[1], pointer(memory, 0)
    rows = pointer(out, first * width)
    for row in range(n if len(template) else 0):
        target, defaults = pointer(rows, row * width), pointer(template, 0)
        for column in range(width):
            target[column] = defaults[column]
    for index in range(len(instructions)):
        instruction = instructions[index]
        op, place = instruction.op, instruction.place
        table = pointer(constants, instruction.table if op < JOIN else 0)
        slot = pointer(gathered, first * row_step + place * slot_step)
        if op == LOAD:
            for row in range(n):
                values[row] = slot[row * row_step]
        elif op == SAVE:
            for row in range(n):
                slot[row * row_step] = values[row]
        elif op == STORE:
            for row in range(n):
                rows[row * width + place] = values[row]
        elif op == TAKE:
            for row in range(n):
                rows[row * width + place] = table[int(values[row])]
        elif op == SAVE_ENTRY:
            for row in range(n):
                slot[row * row_step] = table[int(values[row])]
        elif op == CONSTANT:
            for row in range(n):
                slot[row * row_step] = instruction.a
        elif op >= JOIN:  # These three fields hold the operands' slots.
            x = pointer(gathered, first * row_step + instruction.table * slot_step)
            y = pointer(gathered, first * row_step + instruction.size * slot_step)
            z = pointer(gathered, first * row_step + int(instruction.a) * slot_step)
            join(op - JOIN, x, y, z, slot, row_step, n)
        elif op == SCATTER:
            for row in range(n):
                pair = pointer(table, 2 * int(values[row]))
                if pair[0] >= 0:
                    rows[row * width + int(pair[0])] = pair[1]
        elif op < _REFUSE_NAN:
            _compute(op, instruction.a, instruction.b, table, instruction.size, values, n)
        elif _refuses(op, instruction.a, instruction.b, table, values, n):
            return False
    return True


@inlined
def _compute(
    op: int,
    a: float,
    b: float,
    edges: Pointer[np.float64],
    n_edges: int,
    values: Pointer[np.float64],
    n: int,
) -> None:
    """Apply an `Op` to ``values`` (n,), in place. They start the program's working memory."""
    counts = pointer(values, TILE)
    if op in (_ADD, _SUBTRACT):
        term = a if op == _ADD else -a
        for row in range(n):
            values[row] += term
    elif op == _MULTIPLY:
        for row in range(n):
            values[row] *= a
    elif op == _DIVIDE:
        for row in range(n):
            values[row] /= a
    elif op == _CLIP:
        for row in range(n):
            values[row] = a if values[row] < a else b if values[row] > b else values[row]
    elif op == _ROUND:
        for row in range(n):
            values[row] = np.float32(values[row])
    elif op in (_FILL, _FLAG):
        for row in range(n):
            x = values[row]
            is_gap = (x == a) | ((x != x) & (a != a))
            values[row] = np.float64(is_gap) if op == _FLAG else b if is_gap else x
    elif op == _BLANK:
        for row in range(n):
            values[row] = np.nan if (a <= values[row]) & (values[row] <= b) else values[row]
    elif op == _BIN:
        count_edges(edges, n_edges, values, counts, n)
        for row in range(n):
            values[row] = counts[row]
    elif op == _ABSOLUTE:
        for row in range(n):
            values[row] = abs(values[row])
    elif op == _SQRT:
        for row in range(n):
            values[row] = np.sqrt(values[row])
    elif op == _FLOOR:
        for row in range(n):
            values[row] = np.floor(values[row])
    elif op == _RINT:
        for row in range(n):
            values[row] = np.rint(values[row])
    elif op == _MONTH_OF:
        for row in range(n):
            values[row] = month_of(values[row])
    elif op == _FIRST_DAY_OF:
        for row in range(n):
            values[row] = first_day_of(values[row])
    elif op == _INTERPOLATE:
        count_edges(edges, n_edges // 2, values, counts, n)
        for row in range(n):
            values[row] = interpolate(values[row], int(counts[row]), edges, n_edges // 2)


@inlined
def _refuses(
    op: int, a: float, b: float, table: Pointer[np.float64], values: Pointer[np.float64], n: int
) -> bool:
    """Whether a check fails for any of ``values`` (n,)."""
    n_refused = 0
    if op == _REFUSE_NAN:
        for row in range(n):
            n_refused += values[row] != values[row]
    elif op == _REFUSE_BETWEEN:
        for row in range(n):
            n_refused += (a <= values[row]) & (values[row] <= b)
    elif op == _REFUSE_BEYOND:
        for row in range(n):
            n_refused += abs(values[row]) >= a
    else:
        for row in range(n):
            n_refused += table[int(values[row])] != 0
    return n_refused > 0
