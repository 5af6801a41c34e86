"""Fusing a model's steps, and its scorer's own reading, into one program in front of it.

Steps pass on other dtypes for other input, and round accordingly. So each signature gets its own
program, which is traced on a few example rows and checked against the steps themselves.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.columns import compile_columns
from earlyvote.compiler.feeds import NullGuard, RequestFeed, TableFeed
from earlyvote.compiler.fused_trees import Layout, fold_trees
from earlyvote.compiler.gather import CellGatherer, ColumnGatherer
from earlyvote.compiler.inputs import InputSpec
from earlyvote.compiler.plan import Feed
from earlyvote.compiler.tables import TABLES
from earlyvote.compiler.tasks import Slots
from earlyvote.inputs.column import NUMBER_KINDS
from earlyvote.inputs.containers import frame_library
from earlyvote.inputs.frames import as_frame, split_columns
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.read import read_rows, reader_for
from earlyvote.inputs.readers.base import Reader
from earlyvote.inputs.readers.requests import RequestReader
from earlyvote.inputs.requests import Requests, find_keys
from earlyvote.inputs.rows import Rows
from earlyvote.inputs.schema import Conventions, Schema
from earlyvote.inputs.sparse import SparseRows, UsedColumns
from earlyvote.model.model import Model
from earlyvote.model.scorers.linear import LinearScorer
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import Step, fuse_steps
from earlyvote.model.steps.foreign import remaining
from earlyvote.model.steps.formulas import Formula, NotFusableError, Source, Trace, column_kinds
from earlyvote.model.steps.operations import NO_INFINITY, NO_NAN, ROUND, Floats, Op, Operation
from earlyvote.runtime.engine import Engine
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.program import Program
from earlyvote.runtime.runner import Runner
from earlyvote.runtime.trees.engine import TreeEngine
from earlyvote.support.jit.background import waiting_for_kernels
from earlyvote.support.jit.decorators import SMALL_REQUEST

if TYPE_CHECKING:
    from earlyvote.compiler.terms import TermColumns

_MOST_RUNNERS = 8  # Each holds a copy of the trees.
_MOST_CELL_COLUMNS = 64


class Fused(NamedTuple):
    slots: Slots
    program: Program
    layout: Layout
    terms: "TermColumns | None" = None
    """If there are text columns, the program computes only the others."""


class Fuser:
    """Makes the feeds of one model, for which `can_fuse` holds."""

    def __init__(self, inputs: InputSpec) -> None:
        assert isinstance(inputs.model.scorer, TreeScorer | LinearScorer)
        self._inputs, self._scorer, self._lock = inputs, inputs.model.scorer, threading.Lock()
        self._runners: WeakValueDictionary[bytes, Runner] = WeakValueDictionary()

    def feed(self, reader: Reader, X: Any) -> Feed | None:
        """Return None if the steps have no formulas for this signature.

        Raises `DeclinedError` if the steps refuse these very rows, or `StillCompilingError`.
        """
        tables = X if reader is TABLES else [X]
        n_rows = len(reader.cells(X) if isinstance(reader, RequestReader) else tables[0])
        try:
            # The examples are always few, but a large batch is worth waiting for the kernels.
            with waiting_for_kernels(n_rows > SMALL_REQUEST):
                if isinstance(reader, RequestReader):
                    return self._request_feed(reader, X)
                return self._table_feed(reader, tables)
        except NotFusableError:
            return None
        except (ValueError, TypeError):
            raise DeclinedError from None

    def _table_feed(self, reader: Reader, tables: Sequence[Any]) -> Feed:
        if not all(frame.has_plain_layout for frame in map(as_frame, tables) if frame):
            raise NotFusableError
        readers = list(map(reader_for, tables)) if reader is TABLES else [reader]
        examples = [own.example(X) for own, X in zip(readers, tables, strict=True)]
        if len(set(map(len, examples))) > 1:  # A list among several tables needed more rows.
            raise NotFusableError
        slots, program, layout, terms = self._compile_for_tables(examples)

        def is_same_for(with_nulls: Sequence[Any]) -> bool:
            try:
                return self._compile_for_tables(with_nulls).program.is_like(program)
            except NotFusableError:
                return False
            except (ValueError, TypeError):
                raise DeclinedError from None

        X, cells = examples[0], None
        # With many columns of plain numbers, converting them all at once is quicker than by cell.
        is_narrow = len(slots.numbers) <= _MOST_CELL_COLUMNS
        if len(tables) == 1 and (type(X) is list or slots.coded or is_narrow):
            cells = CellGatherer(slots, program.n_slots, range(len(column_kinds(X))))
        gatherers = cells, ColumnGatherer(slots, program.n_slots)
        nulls = NullGuard(readers, examples, is_same_for)
        feed = TableFeed(
            readers, reader is TABLES, gatherers, nulls, program, self._runner_for(layout)
        )
        return _with_terms(feed, reader, (), program, terms)

    def _compile_for_tables(self, examples: Sequence[Any]) -> Fused:
        def gather(slots: Slots, n_slots: int) -> tuple[Floats, bool]:
            _refuse_doubtful_nulls(slots, examples)
            return ColumnGatherer(slots, n_slots).open(examples)(0, len(examples[0]))

        return compile_steps(self._inputs.steps, self._scorer, examples, gather)

    def _request_feed(self, reader: RequestReader, X: Any) -> Feed:
        inputs, specs, first = self._inputs, self._inputs.columns, reader.cells(X)[0]
        keys = find_keys(first, reader.by_name, specs, inputs.respells)

        def gatherer_for(slots: Slots, n_slots: int) -> CellGatherer:
            for source, coder in slots.coded:
                if not specs[source.column].knows_none:
                    coder[None] = coder[np.nan]
            texts = (own.source for own in slots.embedded)
            if any(specs[source.column].knows_none for source in (*slots.numbers, *texts)):
                raise NotFusableError
            return CellGatherer(slots, n_slots, keys, is_request=True)

        slots, program, layout, terms = compile_steps(
            inputs.steps,
            self._scorer,
            [inputs.tabulate(Requests([first], reader.by_name))],
            lambda slots, n_slots: (gatherer_for(slots, n_slots).gather([first]), True),
        )
        if terms and any(specs[source.column].knows_none for source in terms.texts):
            raise NotFusableError
        cells = gatherer_for(slots, program.n_slots)
        feed = RequestFeed(reader, cells, program, self._runner_for(layout))
        return _with_terms(feed, reader, keys, program, terms)

    def _runner_for(self, layout: Layout) -> Runner:
        """Plans with the same columns share a runner, as kernels' layouts take time and memory."""
        key = b"".join(array.tobytes() for array in layout[1:])
        with self._lock:
            if (runner := self._runners.get(key)) is None:
                if len(self._runners) >= _MOST_RUNNERS:
                    raise NotFusableError
                engine = _engine_for(self._scorer, layout)
                runner = Runner(Model(engine.scorer, self._inputs.model.head), engine)
                self._runners[key] = runner
            return runner


def trace_steps(
    steps: Sequence[Step], examples: Sequence[Any], new_trace: type[Trace] = Trace
) -> tuple[Trace, list[Formula], Any]:
    """Take a formula for each column through the steps, beside example rows.

    Return the trace, the final formulas and the transformed rows.
    """
    trace = new_trace([_sources_of(X, place) for place, X in enumerate(examples)])
    return trace, *fuse_steps(remaining(steps, examples), trace.columns_of(0), examples[0], trace)


def compile_steps(
    steps: Sequence[Step],
    scorer: TreeScorer | LinearScorer,
    examples: Sequence[Any],
    gather: Callable[[Slots, int], tuple[Floats, bool]],
    new_trace: type[Trace] = Trace,
) -> Fused:
    """Compile the steps and the scorer's reading. ``gather`` gives a program the ``examples``."""
    trace, columns, X = trace_steps(steps, examples, new_trace)
    rows, (is_used, may_merge) = read_rows(X, scorer.schema), uses_of(scorer)
    tables = {getattr(getattr(own, "source", None), "table", None) for own in columns}
    if not tables.isdisjoint(trace.term_tables):
        return _compile_with_terms(examples, rows, columns, trace, is_used, gather)
    expected, columns = _dense(rows), _as_model_reads(rows, columns, trace)

    # Check: a program for every column must give what the steps gave.
    every = np.ones(len(columns), bool)
    slots, program, _ = compile_columns(columns, trace, rows.precision, every, ~every)
    found = program.run(*gather(slots, program.n_slots))
    if not np.array_equal(found, expected, equal_nan=True):
        raise NotFusableError

    # Optimise: drop the columns that are not used, and merge one-hot ones into categories.
    return Fused(*compile_columns(columns, trace, rows.precision, is_used, may_merge))


def uses_of(scorer: TreeScorer | LinearScorer) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return for each column whether the scorer reads it, and whether it may be merged."""
    width = scorer.schema.n_columns
    if isinstance(scorer, LinearScorer):
        is_used, may_merge = np.asarray(scorer.weights.any(axis=1)), np.zeros(width, bool)
    elif (trees := scorer.trees).has_slopes:  # Linear leaves read columns that no split does.
        is_used, may_merge = np.ones(width, bool), np.zeros(width, bool)
    else:
        # The forests' kernels know only thresholds, and a column of 0 and 1 costs them little.
        is_used = np.isin(np.arange(width), trees.feature)
        may_merge = np.full(width, not trees.is_forest)
        may_merge[trees.feature[trees.is_categorical]] = False
    is_used[0] |= not is_used.any()
    return is_used, may_merge


def _engine_for(scorer: TreeScorer | LinearScorer, layout: Layout) -> Engine:
    """Return an engine that runs the scorer on the columns of ``layout``."""
    conventions = Conventions(allow_infinity=scorer.schema.conventions.allow_infinity)
    schema = Schema(layout.width, None, scorer.schema.owner, conventions)
    if isinstance(scorer, TreeScorer):
        return TreeEngine(TreeScorer(schema, fold_trees(scorer.trees, layout)))
    from earlyvote.runtime.linear import LinearEngine  # Trees start without it.

    weights = scorer.weights[uses_of(scorer)[0]]
    return LinearEngine(LinearScorer(schema, weights, scorer.intercepts))


def _compile_with_terms(
    examples: Sequence[Any],
    rows: Rows,
    columns: list[Formula],
    trace: Trace,
    is_used: NDArray[np.bool_],
    gather: Callable[[Slots, int], tuple[Floats, bool]],
) -> Fused:
    """Compile and check only the columns that are used, since there may be a million terms."""
    from earlyvote.compiler.terms import compile_with_terms, without_unread_terms

    if rows.places is not None:
        raise NotFusableError
    read = _as_model_reads(rows, without_unread_terms(columns, trace, is_used), trace)
    (slots, program, layout), terms = compile_with_terms(read, trace, rows.precision, is_used)
    block = program.run(*gather(slots, program.n_slots)) if program.n_slots else None
    tables = [np.array(X, object) if type(X) is list else X for X in examples]
    texts = [split_columns(tables[s.table])[s.column].cells().tolist() for s in terms.texts]
    found = terms.dense(terms.join(texts, block))
    if not np.array_equal(found, _dense(rows)[:, is_used], equal_nan=True):
        raise NotFusableError
    return Fused(slots, program, layout, terms)


def _with_terms(
    feed: Feed, reader: Reader, keys: Sequence[Any], program: Program, terms: "TermColumns | None"
) -> Feed:
    if terms is None:
        return feed
    from earlyvote.compiler.text_feeds import TextFeed  # Only models of text need its kernels.

    return TextFeed(reader, keys, terms, feed if program.n_slots else None, feed.runner)


def _sources_of(X: Any, table: int) -> list[Source]:
    return [Source(table, place, kind) for place, kind in enumerate(column_kinds(X))]


def _refuse_doubtful_nulls(slots: Slots, tables: Sequence[Any]) -> None:
    """Decline nulls among categories that are not text: other columns decide what they become."""
    for source, coder in slots.coded:
        is_polars = frame_library(tables[source.table]) == "polars"
        if source.kind not in ("text", "object") and not (is_polars and source.kind == "category"):
            coder.refuse_nulls()


def _dense(rows: Rows) -> NDArray[Any]:
    if not isinstance(rows, SparseRows):
        return rows.checked_block(0, rows.n_rows)
    every = UsedColumns(np.arange(rows.schema.n_columns, dtype=np.int32))
    return rows.entries(0, rows.n_rows, every).dense(0, rows.n_rows)


def _is_taken_for_its_values(rows: Rows, place: int, kind: str) -> bool:
    """Whether this column was accepted because of its values, which a signature does not hold.

    `find_coded_columns` reads pandas's plain numbers as categories only if all are missing. It
    reads a column in an unexpected position only if that lists the training categories.
    """
    if rows.schema.conventions.categories == "by value":
        return False
    is_stray = bool(rows.schema.categories) and place not in rows.schema.categories
    return is_stray or (kind in NUMBER_KINDS and frame_library(rows.X) == "pandas")


def _is_guessed_from_nulls(rows: Rows, place: int) -> bool:
    """Whether this column of objects was taken for text only because all its cells are missing.

    That happens if the model does not say which columns hold categories. Other rows of the same
    signature may have numbers there.
    """
    if rows.schema.categories or (frame := as_frame(rows.X)) is None:
        return False
    return all(map(is_missing, frame.columns[place].cells()))


def _as_model_reads(rows: Rows, columns: list[Formula], trace: Trace) -> list[Formula]:
    """Extend the formulas with what `Rows.block` does: look-ups, rounding and checks."""
    schema, conventions = rows.schema, rows.schema.conventions
    columns = [columns[place] for place in rows.places or range(len(columns))]
    kinds = column_kinds(rows.X) if rows.lookups else []
    for place, categories in rows.lookups.items():
        if categories is None or _is_taken_for_its_values(rows, place, kinds[place]):
            raise NotFusableError
        if kinds[place] == "object" and _is_guessed_from_nulls(rows, place):
            raise DeclinedError
        known = categories.values
        unknown = conventions.unknown_category
        is_taken = [True] * (len(known) + 1) + [unknown is not None]
        codes = np.array([*range(len(known)), conventions.missing_category, unknown], float)
        indexed = trace.categorise(columns[place], categories, kinds[place], is_taken)
        columns[place] = indexed.look_up(codes)

    is_sparse, first = isinstance(rows, SparseRows), []
    if is_sparse and conventions.absent == "missing":
        first.append(Operation(Op.BLANK))
    if rows.precision is np.float32:
        first.append(ROUND)
    if not conventions.allow_infinity:
        first += [NO_INFINITY] + [NO_NAN] * (not conventions.allow_nan)
    blank = Operation(Op.BLANK, *map(float, map(rows.precision, schema.missing_range)))
    pairs = zip(columns, schema.has_missing_range.tolist(), strict=True)
    return [formula.then(*first, *[blank] * has_range) for formula, has_range in pairs]
