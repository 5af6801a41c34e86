"""A step whose output columns are expressions over its input columns.

It stands for a user's own function or class, which was traced, or for one of skrub's. It holds no
code: only a list of nodes from a fixed set (see `nodes`).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.blanks import Blanks
from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.numbers import Cell, CellError, locator
from earlyvote.inputs.schema import NUMBER, UNKNOWN, UNUSED, ColumnSpec, most_particular
from earlyvote.model.steps.base import Step
from earlyvote.model.steps.formulas import Formula, Number, Trace, column_types, holds_numbers
from earlyvote.model.steps.frames import (
    as_categorical,
    as_output,
    passed_on,
    read_columns,
)
from earlyvote.model.steps.node_formulas import NodeFuser, Operand
from earlyvote.model.steps.nodes import (
    CELL_READERS,
    READERS,
    Node,
    RefusedValueError,
    compute,
    read,
)
from earlyvote.model.steps.operations import Join
from earlyvote.support.aliases import Record
from earlyvote.support.extras import has_pandas


class Result(NamedTuple):
    """One output column."""

    name: str | int
    node: int
    """A "cells" node stands for its input column as it is, in its own dtype."""
    form: Literal["plain", "integer", "date", "duration", "category", "ordered"] = "plain"
    """What pandas holds it as. The last two are its dtype "category"."""
    categories: list[Any] | None = None
    """The categories, if they do not depend on the batch."""


@dataclass(frozen=True, eq=False, repr=False)
class Expressions(Step):
    """Returns a pandas frame if it has an ``output``, and otherwise one array."""

    kind = "expressions"
    nodes: Sequence[Node]
    results: Sequence[Result]
    later: Sequence[ColumnSpec] = field(default=(), kw_only=True, metadata={"stored": False})
    """What the rest of the model expects in each output column. `with_blanks` sets it."""

    def fits(self) -> bool:
        return (
            all(node.fits(place, self.schema.n_columns) for place, node in enumerate(self.nodes))
            and len({result.name for result in self.results}) == len(self.results) > 0
            and all(result.node < len(self.nodes) for result in self.results)
        )

    @property
    def width(self) -> int:
        return len(self.results)

    @cached_property
    def _reads(self) -> list[frozenset[int]]:
        """For each node, the input columns that it depends on."""
        reads: list[frozenset[int]] = []
        for node in self.nodes:
            own = frozenset(node.values[:1] if node.op in READERS else ())
            reads.append(own.union(*(reads[place] for place in node.inputs)))
        return reads

    @cached_property
    def _n_uses(self) -> Counter[int]:
        return Counter(place for node in self.nodes for place in node.inputs)

    def source(self, column: int) -> int | None:
        reads = self._reads[self.results[column].node]
        return min(reads) if len(reads) == 1 else None

    def lineage(self, names: Sequence[str]) -> list[tuple[Sequence[int], str | None]]:
        # No tree splits on a constant, so any column can stand as its source.
        return [
            (sorted(self._reads[result.node]) or [0], str(result.name) if self.output else None)
            for result in self.results
        ]

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted = [UNUSED] * self.schema.n_columns
        told_apart: list[dict[Any, None]] = [{} for _ in self.nodes]  # For each node of text.
        for result, after in zip(self.results, later, strict=False):
            told_apart[result.node] |= dict.fromkeys(after.values)
            if (node := self.nodes[result.node]).op == "cells":
                spec = after._replace(name=None, typed=after.typed and result.form == "plain")
                if result.form == "category" and after.kind == "number":
                    spec = UNKNOWN  # LightGBM does not always record which columns had categories.
                wanted[node.values[0]] = most_particular(spec, wanted[node.values[0]])
        for place, node in reversed(list(enumerate(self.nodes))):
            if node.op in ("map", "replace"):
                told_apart[node.inputs[0]] |= dict.fromkeys(node.keys)
            for kept in node.inputs[-2:] if node.op in ("replace", "where") else ():
                told_apart[kept] |= told_apart[place]
            if node.op == "cells" and self._n_uses[place]:
                values, old = tuple(told_apart[place]), wanted[node.values[0]]
                spec = old if old.kind == "category" else ColumnSpec(None, "category")
                wanted[node.values[0]] = spec._replace(values=spec.values if spec.typed else values)
            elif node.op in READERS and node.op != "cells":
                spec = _spec_for(node, tuple(told_apart[place]))
                wanted[node.values[0]] = most_particular(wanted[node.values[0]], spec)
        return wanted

    def with_blanks(self, given: Sequence[ColumnSpec], later: Sequence[ColumnSpec]) -> Step:
        return replace(self, later=later if len(later) == self.width else ())

    @np.errstate(all="ignore")
    def _evaluate(self, columns: Sequence[Column]) -> list[Any]:
        """Return each node's values. A column that is only passed on is not read."""
        values: list[Any] = []
        columns = self._as_one_array(columns)
        for place, node in enumerate(self.nodes):
            if node.op == "cells" and not self._n_uses[place]:
                values.append(None)
            elif node.op in READERS:
                locate = locator(self.schema.names, 0, column := node.values[0])
                values.append(read(node, columns[column], locate))
            else:
                try:
                    values.append(compute(node, [values[own] for own in node.inputs]))
                except RefusedValueError as error:
                    raise self._refusal(place, error) from None
                except OverflowError as error:
                    raise ValueError(
                        f"{self.schema.owner} cannot compute in X's small integers: {error}. "
                        "Pass floats."
                    ) from None
        return values

    def _as_one_array(self, columns: Sequence[Column]) -> Sequence[Column]:
        """Widen small integers as a frame's conversion does, for code that was traced on an array.

        Otherwise they could overflow where the original's do not.
        """
        is_small = [c.kind == "integer" and not c.type_name.endswith("64") for c in columns]
        if self.schema.names is not None or self.output is not None or not any(is_small):
            return columns
        cells = [c.numbers(np.float64) if c.kind in NUMBER_KINDS else np.empty(0) for c in columns]
        shared = np.result_type(*{own.dtype for own in cells})
        triples = zip(columns, cells, is_small, strict=True)
        return [Column(own.astype(shared)) if small else column for column, own, small in triples]

    def _refusal(self, place: int, error: RefusedValueError) -> CellError:
        column, names = min(self._reads[place], default=0), self.schema.names
        cell = Cell(error.row, column, names[column] if names else None)
        return CellError("At", cell, f" of X, {self.schema.owner} {error}. Correct that row.")

    def transform(self, X: Any) -> Any:
        return self._transform(X)

    def _transform(self, X: Any) -> Any:
        columns = read_columns(X, self.schema)[0]
        values, n_rows, made = self._evaluate(columns), len(columns[0].native), []
        for result, after in zip(self.results, self.later or [UNKNOWN] * self.width, strict=True):
            if (node := self.nodes[result.node]).op == "cells":
                cells = passed_on(columns[node.values[0]], after)
            else:
                cells = _in_form(np.broadcast_to(values[result.node], n_rows).copy(), result, after)
            is_category = result.form in ("category", "ordered") and self.output is not None
            made.append(_as_category(cells, result) if is_category and has_pandas() else cells)
        return as_output([result.name for result in self.results], made, X, bool(self.output))

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        given, places = read_columns(X, self.schema)
        fuser, operands = NodeFuser(trace), list[Operand]()
        for place, (node, example) in enumerate(
            zip(self.nodes, self._evaluate(given), strict=True)
        ):
            if node.op in READERS:
                formula = fuser.read(node, columns[places[node.values[0]]])
            else:
                formula = fuser.fuse(node, [operands[own] for own in node.inputs], example)
                if isinstance(formula, Number) and holds_numbers(formula):
                    # A value that is read twice is computed once. An output also needs a slot of
                    # its own, so that an encoder reads it in the kernel.
                    formula = (
                        formula if self._n_uses[place] == 1 else trace.join(Join.COPY, formula)
                    )
            operands.append(Operand(formula, example))
        for column in set(range(len(given))) - set().union(*self._reads):
            trace.check(columns[places[column]])
        for node, operand in zip(self.nodes, operands, strict=True):
            if node.op == "finite":  # It checks its column, even if no output reads that.
                trace.check(fuser.as_formula(operand))
        fused = [fuser.as_formula(operands[own.node]) for own in self.results]
        for own, formula, dtype in zip(self.results, fused, column_types(result), strict=True):
            if own.form == "integer" and dtype.kind == "i":
                fuser.require_whole(formula)
        return fused

    def to_record(self) -> Record:
        nodes, results = ([own._asdict() for own in part] for part in (self.nodes, self.results))
        return {**super().to_record(), "nodes": nodes, "results": results}

    @classmethod
    def from_record(cls, record: Record, read_step: Callable[[Record], Step]) -> Step:
        nodes = [Node(**own) for own in record["nodes"]]
        results = [Result(**own) for own in record["results"]]
        return super().from_record({**record, "nodes": nodes, "results": results}, read_step)


def _spec_for(reader: Node, told_apart: tuple[Any, ...]) -> ColumnSpec:
    if reader.op == "label" and any(isinstance(value, str) for value in told_apart):
        is_polars = reader.values[1] == "polars"
        blanks = Blanks.learned(saw_none=is_polars, saw_nan=not is_polars)
        return ColumnSpec(None, "category", told_apart).with_blanks(blanks)
    return UNKNOWN if reader.op in CELL_READERS else NUMBER


@np.errstate(all="ignore")
def _in_form(values: NDArray[Any], result: Result, after: ColumnSpec) -> NDArray[Any]:
    """Give a computed column the original's dtype, for a later part that can tell."""
    if result.form in ("date", "duration") and after.kind != "unused":
        counts = np.where(np.isnan(values), np.iinfo(np.int64).min, values).astype(np.int64)
        return counts.view("M8[us]" if result.form == "date" else "m8[us]")
    tells_integers = after.kind == "unknown" or after.known_hashes is not None
    if result.form == "integer" and tells_integers and values.dtype.kind == "f":
        return whole if ((whole := values.astype(np.int64)) == values).all() else values
    return values


def _as_category(cells: Any, result: Result) -> Any:
    import pandas

    if isinstance(cells, pandas.Categorical):
        return cells
    if result.categories is None:
        return as_categorical(np.asarray(cells), Column(np.empty(0)))
    categories = pandas.Index(result.categories, tupleize_cols=False)
    codes = categories.get_indexer(pandas.Index(np.asarray(cells, object), object))
    return pandas.Categorical.from_codes(codes, categories, ordered=result.form == "ordered")
