"""Compiling the columns that hold a text's terms, and joining them with a program's columns.

There may be a million terms, and a text has few of them. So they bypass the program, which works a
column at a time. The kernel that counts them writes sparse rows in the scorer's own columns.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.columns import Compiled, compile_columns
from earlyvote.compiler.fused_trees import Layout
from earlyvote.compiler.term_counter import TermCounter, TermUse
from earlyvote.inputs.sparse import Compressed
from earlyvote.model.steps.formulas import Formula, NotFusableError, Number, Source, Trace
from earlyvote.model.steps.operations import ROUND, Op, Operation
from earlyvote.model.steps.text import TermTable
from earlyvote.support.jit.decorators import deferrable, kernel
from earlyvote.support.jit.simd import pointer

# The kernel's weights lie within its own limits. After a factor within these, they stay clear of
# the checks and the ranges of missing values that are beyond `_TINY` and `_HUGE`.
_LEAST_FACTOR, _MOST_FACTOR, _TINY, _HUGE = 1e-8, 1e8, 1e-29, 1e29


class _Unread(Number):
    """Stands for every term that no later step changes and the scorer does not use."""

    def then(self, *operations: Operation) -> Number:
        return self


_UNREAD = _Unread(Source(-1, 0, "float"))


class _Effect(NamedTuple):
    """What a formula's operations do to a term's weight."""

    factor: float
    rounds: bool
    absent: float
    """What becomes of the 0 of a text that lacks the term."""


class TermColumns:
    """Makes the scorer's rows from texts, and from a program's block for the other columns.

    Attributes
    ----------
    texts : list of Source
        The text columns to read. One may be listed several times.
    counters : list of TermCounter
        One for each of ``texts``.
    other_places : ndarray
        The scorer's column for each column of the program's block.
    absent : ndarray of shape (width,)
        The value of a cell without an entry, in the scorer's precision.
    """

    def __init__(
        self,
        counters: Sequence[tuple[Source, TermCounter]],
        other_places: NDArray[np.int32],
        absent: NDArray[Any],
    ) -> None:
        self.texts, self.counters = [c[0] for c in counters], [c[1] for c in counters]
        self.other_places, self.absent = other_places, absent

    def join(self, texts: Sequence[Sequence[Any]], block: NDArray[Any] | None) -> Compressed:
        """Return rows with ascending columns. ``texts`` has the cells of each of `texts`."""
        rows = self.counters[0].count(texts[0])
        for place in range(1, len(texts)):
            rows = _merged(rows, self.counters[place].count(texts[place]))
        if block is None or block.size == 0:
            return rows
        others = _empty_rows(len(block), block.size)
        compress_rows(others.starts, np.array(block, np.float64), self.other_places, *others[1:])
        return _merged(rows, others)

    def dense(self, rows: Compressed) -> NDArray[Any]:
        block = np.empty((len(rows.starts) - 1, len(self.absent)), self.absent.dtype)
        spread_rows(*rows, self.absent, block)
        return block


def _is_term(formula: Formula, trace: Trace) -> bool:
    source = getattr(formula, "source", None)
    return type(source) is Source and (source.table < 0 or source.table in trace.term_tables)


def without_unread_terms(
    columns: Sequence[Any], trace: Trace, is_used: NDArray[np.bool_]
) -> list[Formula]:
    """Replace unused terms with a formula that ignores operations, which saves time."""
    plain: list[tuple[Operation, ...]] = [(), (ROUND,)]
    return [
        _UNREAD if not used and _is_term(c, trace) and c.operations in plain else c
        for c, used in zip(columns, is_used.tolist(), strict=True)
    ]


def compile_with_terms(
    columns: Sequence[Any], trace: Trace, precision: type, is_used: NDArray[np.bool_]
) -> tuple[Compiled, TermColumns]:
    """Compile the formulas ``columns``. In the output, those that are used keep their order."""
    if any(_is_term(o, trace) for joint in trace.joints for o in joint.operands):  # type: ignore[arg-type]
        raise NotFusableError
    if any(table.reader for table in trace.term_tables.values()):
        raise NotFusableError
    new_places = np.where(is_used, np.cumsum(is_used) - 1, -1).astype(np.int32)
    absent: NDArray[Any] = np.zeros(int(is_used.sum()), precision)
    by_table: dict[int, list[tuple[int, int, _Effect]]] = defaultdict(list)
    others = []
    for place, formula in enumerate(columns):
        if formula is _UNREAD:
            continue
        if not _is_term(formula, trace):
            others.append(place)
            continue
        effect = _effect_of(formula, trace)
        if is_used[place]:
            absent[new_places[place]] = effect.absent
            by_table[formula.source.table].append((formula.source.column, place, effect))

    checked = []
    for formula in trace.checked:
        if _is_term(formula, trace):
            _effect_of(formula, trace)  # It raises unless the checks cannot fail.
        else:
            checked.append(formula)
    rest, own = replace(trace, checked=checked), [columns[place] for place in others]
    slots, program, _ = compile_columns(
        own, rest, precision, is_used[others], np.zeros(len(others), bool)
    )
    read = [*slots.numbers, *(source for source, _ in slots.coded)]
    read += (own.source for own in slots.embedded)
    if any(source.table in trace.term_tables for source in read):
        raise NotFusableError

    # A table of which no term is used still has to refuse cells that are not text.
    weighted = {id(table.counting) for table in trace.term_tables.values() if table.weighting}
    counters = [
        (table.text, _counter_for(table, by_table[number], new_places))
        for number, table in trace.term_tables.items()
        if table.weighting or id(table.counting) not in weighted or by_table[number]
    ]
    other_places = new_places[others][is_used[others]]
    compiled = Compiled(slots, program, Layout.keeping(is_used))
    return compiled, TermColumns(counters, other_places, absent)


def _effect_of(formula: Number, trace: Trace) -> _Effect:
    """Raise `NotFusableError` unless the operations come to one factor, and no check can fail."""
    assert isinstance(formula.source, Source)
    is_narrow = trace.term_tables[formula.source.table].counting.dtype == "float32"
    factor, rounds, absent = 1.0, False, 0.0
    for op, a, b, _ in formula.operations:
        is_tiny = -_TINY < a <= b < _TINY
        if op is Op.ROUND:
            rounds = True
        elif op is Op.MULTIPLY and factor == 1 and (is_narrow or not rounds):
            factor, rounds = a, False
        elif op is Op.BLANK and is_tiny:
            absent = np.nan if a <= 0 <= b else absent
        elif not (
            (op is Op.REFUSE_NAN and absent == 0)
            or (op is Op.REFUSE_BEYOND and a > _HUGE)
            or (op is Op.REFUSE_BETWEEN and is_tiny and not a <= 0 <= b)
        ):
            raise NotFusableError
    if not _LEAST_FACTOR < abs(factor) < _MOST_FACTOR:
        raise NotFusableError
    return _Effect(factor, rounds, absent)


def _counter_for(
    table: TermTable, uses: list[tuple[int, int, _Effect]], new_places: NDArray[np.int32]
) -> TermCounter:
    """``uses`` has each used term's column in the table and in the scorer, and its effect."""
    terms, effects = [use[0] for use in uses], [use[2] for use in uses]
    if (np.diff(terms) <= 0).any() or len({effect.rounds for effect in effects}) > 1:
        raise NotFusableError
    use = TermUse(
        np.full(table.counting.width, -1, np.int32),
        rounds=any(effect.rounds for effect in effects),
        takes_zero=all(effect.absent == 0 for effect in effects),
    )
    use.places[terms] = new_places[[place for _, place, _ in uses]]
    if any(effect.factor != 1 for effect in effects):
        use = use._replace(factors=np.ones(table.counting.width))
        use.factors[terms] = [effect.factor for effect in effects]
    return TermCounter(table.counting, table.weighting, use, table.fills)


def _empty_rows(n_rows: int, n_entries: int) -> Compressed:
    return Compressed(
        np.empty(n_rows + 1, np.intp), np.empty(n_entries, np.int32), np.empty(n_entries)
    )


def _merged(first: Compressed, second: Compressed) -> Compressed:
    both = _empty_rows(len(first.starts) - 1, first.starts[-1] + second.starts[-1])
    merge_rows(*first, *second, *both)
    return both


@deferrable()
@kernel
def compress_rows(
    starts: NDArray[np.intp],
    block: NDArray[np.float64],
    places: NDArray[np.int32],
    columns: NDArray[np.int32],
    values: NDArray[np.float64],
) -> None:
    """List the cells of ``block`` that are not 0. Its column j goes to the column ``places[j]``."""
    starts[0] = n_entries = 0
    for row in range(len(block)):
        for column in range(len(places)):
            columns[n_entries], values[n_entries] = places[column], block[row, column]
            n_entries += block[row, column] != 0
        starts[row + 1] = n_entries


@deferrable()
@kernel
def merge_rows(
    starts_a: NDArray[np.intp],
    columns_a: NDArray[np.int32],
    values_a: NDArray[np.float64],
    starts_b: NDArray[np.intp],
    columns_b: NDArray[np.int32],
    values_b: NDArray[np.float64],
    starts: NDArray[np.intp],
    columns: NDArray[np.int32],
    values: NDArray[np.float64],
) -> None:
    """Merge two sets of sparse rows with ascending columns, of which they have none in common."""
    starts[0] = a = b = 0
    for row in range(1, len(starts)):
        end_a, end_b = starts_a[row], starts_b[row]
        for entry in range(a + b, end_a + end_b):
            if b == end_b or (a < end_a and columns_a[a] < columns_b[b]):
                columns[entry], values[entry] = columns_a[a], values_a[a]
                a += 1
            else:
                columns[entry], values[entry] = columns_b[b], values_b[b]
                b += 1
        starts[row] = a + b


@deferrable()
@kernel
def spread_rows(
    starts: NDArray[np.intp],
    columns: NDArray[np.int32],
    values: NDArray[np.float64],
    absent: NDArray[np.floating],
    out: NDArray[np.floating],
) -> None:
    """Write sparse rows to ``out`` (n_rows, width), with ``absent`` (width,) in the other cells."""
    n_rows, width = out.shape
    for row in range(n_rows):
        cells, defaults = pointer(out, row * width), pointer(absent, 0)
        for column in range(width):
            cells[column] = defaults[column]
        for entry in range(starts[row], starts[row + 1]):
            cells[columns[entry]] = values[entry]
