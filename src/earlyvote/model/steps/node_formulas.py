"""Fusing the nodes of an `Expressions` step.

The program computes in float64. Each node's result on a few rows shows its real dtype, so float32
is rounded after every operation, and an integer that would overflow is left to the reference.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from earlyvote.inputs.column import Column
from earlyvote.inputs.dates import DateReader
from earlyvote.inputs.numbers import CellError, is_missing, locator
from earlyvote.inputs.spelled import LabelReader, NumberReader, typed_factors
from earlyvote.model.steps.formulas import (
    REFUSED,
    Coder,
    Formula,
    Indexed,
    Labels,
    NotFusableError,
    Number,
    Parsed,
    Source,
    Trace,
    holds_numbers,
    rounded,
)
from earlyvote.model.steps.nodes import Node, compute
from earlyvote.model.steps.numeric import call_as
from earlyvote.model.steps.operations import (
    NO_INFINITY,
    NO_NAN,
    NOT_HUGE,
    ROUND,
    Floats,
    Join,
    Op,
    Operation,
)

_NEGATE, _IS_ZERO = Operation(Op.MULTIPLY, -1.0), Operation(Op.FLAG, 0.0)
_IS_NAN, _ABSOLUTE = Operation(Op.FLAG, np.nan), Operation(Op.ABSOLUTE)
_FLOOR, _RINT = Operation(Op.FLOOR), Operation(Op.RINT)
_NOT_FALSE = Operation(Op.REFUSE_BETWEEN, 0.0, 0.0)
_CHAINS = {
    "absolute": [_ABSOLUTE],
    "fabs": [_ABSOLUTE],
    "negative": [_NEGATE],
    "positive": [],
    "sqrt": [Operation(Op.SQRT)],
    "floor": [_FLOOR],
    "ceil": [_NEGATE, _FLOOR, _NEGATE],
    "rint": [_RINT],
    "isnan": [_IS_NAN],
    "isinf": [_ABSOLUTE, Operation(Op.FLAG, np.inf)],
    "isfinite": [Operation(Op.MULTIPLY, 0.0), _IS_ZERO],  # Infinity times 0 is NaN.
    "logical_not": [_IS_ZERO],
    "finite": [NO_NAN, NO_INFINITY],
    "month_of": [Operation(Op.MONTH_OF)],
    "first_day_of": [Operation(Op.FIRST_DAY_OF)],
}
"""The nodes of one input that the kernel computes itself."""
_SWAPPED = {"greater": Join.LESS, "greater_equal": Join.LESS_EQUAL}
_ARITHMETIC = "add", "subtract", "multiply", "divide"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,15}")
_STAND_IN = -1.2345678901234567e-300
"""A `_Parser` returns this for the number -1, which the program would take for `REFUSED`."""


class Operand(NamedTuple):
    formula: Any
    """A formula. For a constant: a float, or text."""
    example: Any
    """What the node gave for a few rows."""

    @property
    def is_constant(self) -> bool:
        return not hasattr(self.formula, "then")


class NodeFuser:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._calls: dict[Hashable, Operation] = {}

    def read(self, node: Node, formula: Formula) -> Formula:
        """Fuse a node that reads the input column whose formula is given."""
        if node.op == "label":
            reader = LabelReader(*node.values[1:])
            encode = partial(self._encode_labels, formula, reader)
            return Number(Labels(encode, reads=(formula, partial(_read_label, reader))))
        if node.op in ("date", "parse"):
            is_bare = isinstance(formula, Number) and set(map(id, formula.operations)) <= {
                id(NOT_HUGE)
            }
            if not (is_bare and isinstance(formula, Number) and isinstance(formula.source, Source)):
                raise NotFusableError
            if node.op == "date":
                return Number(Parsed(formula.source, _Parser(DateReader(*node.values[1:]))))
            return Number(Parsed(formula.source, _Parser(NumberReader(*node.values[1:])))).then(
                Operation(Op.FILL, _STAND_IN, float(REFUSED))
            )
        if node.op == "flag":
            self._require(formula.then(Operation(Op.SUBTRACT, 0.5), _ABSOLUTE), 0.5)
            return self._trace.join(Join.COPY, formula)
        return formula

    def fuse(self, node: Node, operands: Sequence[Operand], result: Any) -> Any:
        """Fuse any other node. ``result`` is what it gave for the few rows."""
        dtype = np.asarray(result).dtype
        if all(own.is_constant for own in operands):
            value = np.ravel(result)[0]
            return value if isinstance(value, str) else float(value)
        if node.op in ("map", "replace"):
            return self._map(node, operands[0])
        if dtype.kind == "O":
            return Number(Labels(partial(self._encode_text, node, operands)))
        if any(np.asarray(o.example).dtype.char in "egO" for o in (*operands, Operand(0, result))):
            raise NotFusableError
        formula = self._compute(node, operands, dtype)
        if dtype.kind not in "iu":
            return formula.then(ROUND) if dtype == np.float32 else formula
        limits = np.iinfo(dtype)
        below = Operation(Op.REFUSE_BETWEEN, -np.inf, limits.min - 0.5)
        above = Operation(Op.REFUSE_BETWEEN, limits.max + 0.5, np.inf)
        # Adding 0 turns -0.0 into 0.0, as integers have only one zero.
        return formula.then(NO_NAN, NOT_HUGE, below, above, Operation(Op.ADD, 0.0))

    def require_whole(self, formula: Formula) -> None:
        self._require(self._trace.join(Join.SUBTRACT, formula, formula.then(_FLOOR)), 0.0)

    def as_formula(self, operand: Operand) -> Formula:
        if not operand.is_constant:
            return operand.formula  # type: ignore[no-any-return]
        if isinstance(operand.formula, float):
            return self._trace.join(Join.COPY, operand.formula)
        zero = self._trace.count(self._trace.join(Join.COPY, 0.0), 1).look_up(np.zeros(1))
        label = operand.formula
        return Number(Labels(partial(self._encode_through, zero, lambda _: label, [])))

    def _require(self, formula: Formula, value: float) -> None:
        self._trace.check(formula.then(Operation(Op.FLAG, value), _NOT_FALSE))

    def _compute(self, node: Node, operands: Sequence[Operand], dtype: np.dtype[Any]) -> Formula:
        op, join, x = node.op, self._trace.join, self.as_formula(operands[0])
        if op in _CHAINS:
            return x.then(*_CHAINS[op])
        if op == "astype":
            if dtype.kind in "iu":
                up = x.then(*_CHAINS["ceil"])
                return join(Join.WHERE, join(Join.LESS, x, 0.0), up, x.then(_FLOOR))
            return x.then(_IS_ZERO, _IS_ZERO) if dtype.kind == "b" else x
        if op == "bin":
            edges = np.array(node.values)
            counts = x.then(Operation(Op.BIN, detail=edges))
            counts = join(Join.WHERE, x.then(_IS_NAN), len(edges) + 1.0, counts)
            return self._trace.count(counts, len(edges) + 2).look_up(np.arange(len(edges) + 2))
        if op == "round" and dtype == np.float64 and node.values[0] >= 0:
            scale = 10.0 ** node.values[0]
            x = x.then(Operation(Op.MULTIPLY, scale), NO_INFINITY)
            return x.then(_RINT, Operation(Op.DIVIDE, scale))
        if op == "square":
            return join(Join.MULTIPLY, x, x)
        if op == "where":
            return join(Join.WHERE, x, *(_cast(own, dtype) for own in operands[1:]))
        if op in ("logical_and", "logical_or"):
            are_zero = (self.as_formula(own).then(_IS_ZERO) for own in operands)
            either = Join.MAXIMUM if op == "logical_and" else Join.MINIMUM
            return join(either, *are_zero).then(_IS_ZERO)
        if len(operands) == 2 and (joined := self._join_two(op, operands)) is not None:
            return joined
        return self._call(node, operands)

    def _join_two(self, op: str, operands: Sequence[Operand]) -> Formula | None:
        common, join = np.result_type(*(own.example for own in operands)), self._trace.join
        x, y = (_cast(own, common) for own in operands)
        if op in _SWAPPED:
            return join(_SWAPPED[op], y, x)
        if op == "not_equal":
            return join(Join.EQUAL, x, y).then(_IS_ZERO)
        is_divided = op in ("floor_divide", "remainder") and common == np.float32
        if op.upper() not in Join.__members__ or common.kind == "b" or is_divided:
            return None
        if op in _ARITHMETIC and isinstance(y, float) and not isinstance(x, float):
            return x.then(Operation(Op[op.upper()], y))
        return join(Join[op.upper()], x, y)

    def _call(self, node: Node, operands: Sequence[Operand]) -> Formula:
        """Leave the node to NumPy. Neighbouring columns share one call of the same function."""
        given = [own.example if own.is_constant else own.example.dtype for own in operands]
        formulas = [own.formula for own in operands if not own.is_constant]
        if len(formulas) > 1:
            function = partial(call_on_columns, node, given)
            return self._trace.call(function, formulas, 1)[0]
        key = node.op, node.values, repr(given)
        if key not in self._calls:
            self._calls[key] = Operation(Op.CALL, detail=_function_of_one(node, given))
        return formulas[0].then(self._calls[key])  # type: ignore[no-any-return]

    def _map(self, node: Node, operand: Operand) -> Formula:
        x, case_of, results = self.as_formula(operand), node.case_finder(), node.results
        if operand.example.dtype != object and isinstance(x, Number) and holds_numbers(x):
            x = self._trace.join(Join.COPY, x)  # The kernel then finds the keys, and not Python.
        if node.dtype != "object":
            indexed = self._trace.encode(x, case_of, node.keys, len(results))
            return indexed.look_up(np.array(results, node.dtype))

        def label_of(cell: Any) -> Any:
            is_kept = (case := case_of(cell)) == len(node.keys) and node.op == "replace"
            return cell if is_kept else results[case]

        fills = (x, label_of) if node.op == "replace" and not node.keys else None
        return Number(Labels(partial(self._encode_through, x, label_of, node.keys), fills=fills))

    def _encode_through(
        self,
        formula: Formula,
        label_of: Callable[[Any], Any],
        keys: Sequence[Hashable],
        code_of: Callable[[Any], int],
        known: list[Hashable],
        size: int,
    ) -> Indexed:
        return self._trace.encode(formula, lambda c: code_of(label_of(c)), [*keys, *known], size)

    def _encode_labels(
        self,
        formula: Formula,
        reader: LabelReader,
        code_of: Callable[[Any], int],
        known: list[Hashable],
        size: int,
    ) -> Indexed:
        """Encode the text that a "label" gives."""

        def index_of(cell: Any) -> int:
            try:
                return code_of(_read_label(reader, cell))
            except ValueError:
                return REFUSED

        texts = [value for value in known if isinstance(value, str)]
        indexed = self._trace.encode(formula, index_of, [*texts, *reader.nulls], size)
        if (coder := indexed.code.coder) is None:
            raise NotFusableError
        # The table for Arrow text gives one code to all text that it does not list. That is wrong
        # if white space, which cannot all be listed, has another code than an unknown label.
        unknown = "?" * (1 + max(len(text) for text in ("", *coder) if isinstance(text, str)))
        is_typed = indexed.code.number.source.kind in ("text", "category")
        if not is_typed or coder[" " * len(unknown)] != coder[unknown]:
            coder.read_column = partial(_code_labels, coder)
        return indexed

    def _encode_text(
        self,
        node: Node,
        operands: Sequence[Operand],
        code_of: Callable[[Any], int],
        known: list[Hashable],
        size: int,
    ) -> Indexed:
        """Encode the text that a "text" or a "where" gives."""
        trace, (x, *choices) = self._trace, map(self.as_formula, operands)
        if node.op == "text":

            def index_of(cell: Any) -> int:
                is_whole = isinstance(cell, int | float) and float(cell).is_integer()
                return code_of(str(int(cell))) if is_whole else REFUSED

            texts = (own for own in known if isinstance(own, str) and _WHOLE_NUMBER.fullmatch(own))
            return trace.encode(x, index_of, list(map(int, texts)), size)
        if node.op != "where":
            raise NotFusableError

        # Only the chosen side may be refused, so refusal gets a code of its own until then.
        def index_or_last(cell: Any) -> int:
            return code_of(cell) % (size + 1)

        codes = np.arange(size + 1)
        sides = (
            trace.encode(own, index_or_last, known, size + 1).look_up(codes) for own in choices
        )
        indexed = trace.count(trace.join(Join.WHERE, x, *sides), size + 1)
        indexed.code.refused[size] = True
        return indexed._replace(rows=np.append(np.arange(size), 0))


def _read_label(reader: LabelReader, cell: Any) -> Any:
    """Raise `ValueError` for a cell that a fused program must leave to the reference."""
    if isinstance(cell, float) and cell == cell:
        raise ValueError('pandas may have widened an integer, and "1.0" is not "1".')
    return reader.read_cell(cell)


def _cast(operand: Operand, dtype: np.dtype[Any]) -> "Formula | float":
    """NumPy rounds a constant to the dtype of the operation. Columns only ever get wider."""
    return rounded(operand.formula, dtype) if operand.is_constant else operand.formula


def _function_of_one(node: Node, given: Sequence[Any]) -> Callable[[Floats], Any]:
    """``given`` has each operand's dtype, or its value if it is a constant."""
    if node.op != "round" and len(given) == 1:  # This is the usual case, so it has a short route.
        return partial(call_as, getattr(np, node.op), given[0])
    return partial(call_with_constants, node, given)


def call_with_constants(node: Node, given: Sequence[Any], x: Floats) -> Any:
    return compute(
        node, [np.ascontiguousarray(x, g) if isinstance(g, np.dtype) else g for g in given]
    )


def call_on_columns(node: Node, dtypes: Sequence[Any], columns: Floats) -> Any:
    return compute(node, list(map(np.ascontiguousarray, columns, dtypes)))


def _code_labels(coder: Coder, column: Column) -> Floats:
    try:
        values, index = typed_factors(column)
    except TypeError:  # A cell is not hashable.
        return np.full(len(column.native), float(REFUSED))
    return np.array([coder[np.nan if is_missing(v) else v] for v in values], float).take(index)


class _Parser(Coder):
    """Maps a cell to its date or number. Such a cell is seldom seen twice, so none is kept."""

    def __init__(self, reader: DateReader | NumberReader) -> None:
        self.reader, self.read_column = reader, self._read_all
        self._minus_one = _STAND_IN if isinstance(reader, NumberReader) else REFUSED

    def refuse_nulls(self) -> None:
        """Every kind of null is a missing value."""

    def __missing__(self, value: Hashable) -> Any:
        try:
            number = self.reader.read_cell(value)
        except ValueError:
            return REFUSED
        return self._minus_one if number == REFUSED else REFUSED if number == _STAND_IN else number

    def _read_all(self, column: Column) -> Floats:
        try:
            numbers = self.reader.read_column(column, locator(None))
        except (CellError, TypeError):  # The second is for a cell that is not hashable.
            return np.full(len(column.native), float(REFUSED))
        others = np.where(numbers == _STAND_IN, REFUSED, numbers)
        return np.where(numbers == REFUSED, self._minus_one, others)
