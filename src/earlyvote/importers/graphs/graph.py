"""The record of a trace: a list of nodes, and the symbolic columns that refer to them."""

import datetime
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from earlyvote.inputs.cell_types import as_python
from earlyvote.inputs.numbers import is_missing
from earlyvote.model.steps.nodes import UFUNCS, Node, compute

FLOAT, BOOLEAN, OBJECT = np.dtype(np.float64), np.dtype(bool), np.dtype(object)
_OTHER_TEXT = "\x01 any other text"
_OTHER_NUMBER = -7.000000000000003e17
_BOOLEAN_ONLY = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_MOST_NODES = 20_000


class UntraceableError(BaseException):
    """A step cannot be traced. The message completes "it ...".

    It is not an `Exception`, so that the step's own ``except Exception`` does not hide it.
    """


class Value(NamedTuple):
    """One symbolic column."""

    node: int
    kind: Literal["number", "label", "date", "duration"]
    dtype: Any
    """The dtype that NumPy or pandas would give it, for rows like the example's."""
    labels: tuple[Any, ...] | None = None
    """Every value that it can hold, but for a missing one, if those are known."""
    column: int | None = None
    """The position of the input column, if this is that column unchanged."""
    is_category: bool = False
    """Whether pandas holds it as a categorical. ``dtype`` is then that of its categories."""
    categorical: Any = None
    """The categorical dtype, if its categories do not depend on the batch."""
    missing: Any = np.nan
    """How the example spells a missing label."""

    @property
    def pandas_dtype(self) -> Any:
        if not self.is_category:
            return self.dtype
        import pandas

        return pandas.CategoricalDtype() if self.categorical is None else self.categorical

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """For numbers, the plain dtype. pandas's nullable dtypes each stand for one."""
        dtype = getattr(self.dtype, "numpy_dtype", self.dtype)
        return dtype if isinstance(dtype, np.dtype) and dtype.kind in "fiub" else FLOAT


class Graph:
    """The nodes that a trace has recorded. Operands are `Value` objects or constants.

    Attributes
    ----------
    nodes : list of Node
    refusal : str or None
        Why the step cannot be traced. It is kept here, since a bare ``except`` may hide the error.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.refusal: str | None = None
        self._places: dict[str, int] = {}

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise UntraceableError(reason)

    def add(
        self, op: str, *inputs: int, values: Iterable[Any] = (), dtype: str | None = None
    ) -> int:
        """Return the position of this node, which is added unless it is there already."""
        node = Node(op, inputs, tuple(map(as_python, values)), dtype)
        if len(self.nodes) == _MOST_NODES:
            self.refuse(f"makes more than {_MOST_NODES:,} operations")
        # The text tells apart 0, 0.0, -0.0 and False, which are equal.
        place = self._places.setdefault(repr(node), len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
        return place

    def constant(self, value: Any) -> Value:
        """Return a column that holds one value."""
        if isinstance(value, Value):
            return value
        if isinstance(value, str):
            node = self.add("constant", values=[value], dtype="object")
            return Value(node, "label", OBJECT, (value,))
        dtype = np.asarray(value := self._number(value)).dtype
        return Value(self.add("constant", values=[value], dtype=dtype.name), "number", dtype)

    def _number(self, value: Any) -> Any:
        if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
            if np.ndim(value) or not is_missing(value):
                self.refuse(f"combines numbers with {value!r:.40}")
            return np.nan
        if isinstance(value, int) and abs(value) >= 2**63:
            self.refuse("uses an integer of more than 64 bits")
        return value

    def _operand(self, operand: Any) -> tuple[int, Any]:
        """Return a numeric operand's node, and a sample of it, from which NumPy finds dtypes."""
        if isinstance(operand, Value):
            if operand.kind != "number":
                self.refuse(f"computes with a column of {operand.kind}s as if it held numbers")
            return operand.node, np.ones(1, operand.numpy_dtype)
        value = self._number(operand)
        # Before NumPy 2, its own scalars adapt to an array's dtype, as Python's do.
        if isinstance(value, np.generic) and not np.__version__.startswith("1."):
            return self.add("constant", values=[value], dtype=value.dtype.name), value
        return self.add("constant", values=[value]), as_python(value)

    def compute(
        self, op: str, *operands: Any, values: Sequence[Any] = (), dtype: Any = None
    ) -> Value:
        """Record an operation on numbers."""
        nodes, samples = zip(*map(self._operand, operands), strict=True)
        if op in _BOOLEAN_ONLY:
            if any(np.asarray(sample).dtype != bool for sample in samples):
                self.refuse("works on the bits of integers")
            op = _BOOLEAN_ONLY[op]
        place = self.add(op, *nodes, values=values, dtype=dtype and np.dtype(dtype).name)
        if not self.nodes[place].fits(place, 0):
            self.refuse(f"calls {op}" if op not in UFUNCS else f"calls {op} in an unusual way")
        with np.errstate(all="ignore"):
            found = np.asarray(compute(self.nodes[place], samples)).dtype
        if found.kind in "iu" and op in ("multiply", "negative", "floor_divide", "remainder"):
            # The integers may arrive as floats, which would give -0.0, and then -inf for 1 / 0.
            place = self.add("add", place, self.add("constant", values=[0]))
        return Value(place, "number", found)

    def where(self, condition: Any, first: Any, second: Any) -> Value:
        """Record ``numpy.where``, for numbers or for labels."""
        if not isinstance(condition, Value):
            return self.constant(first if condition else second)
        sides = first, second
        if not any(isinstance(s, str) or getattr(s, "kind", None) == "label" for s in sides):
            return self.compute("where", condition, first, second)
        first, second = map(self._as_labels, sides)
        node = self.add("where", self._operand(condition)[0], first.node, second.node)
        are_known = first.labels is not None and second.labels is not None
        labels = tuple(dict.fromkeys((*first.labels, *second.labels))) if are_known else None
        model = next((s for s in (second, first) if s.labels is None), None)
        if model is None:
            return Value(node, "label", OBJECT, labels)
        return Value(node, "label", model.dtype, missing=model.missing)

    def _as_labels(self, operand: Any) -> Value:
        if not isinstance(operand, Value | str) and np.ndim(operand) == 0 and is_missing(operand):
            return Value(self.add("constant", values=[np.nan], dtype="object"), "label", OBJECT, ())
        if (value := self.constant(operand)).kind != "label":
            self.refuse("mixes text and numbers in one column")
        return value

    def tabulate(self, value: Value, keys: Iterable[Any], function: Callable[[Any], Any]) -> Value:
        """Record a function of a pandas series, by calling it on every case that it tells apart.

        ``function`` must treat alike all values that are not among ``keys``, and may keep those.
        """
        import pandas

        keys = [as_python(key) for key in keys if not is_missing(key)]
        if value.kind == "number" and any(not isinstance(key, int | float) for key in keys):
            self.refuse("compares a column of numbers with text")
        if value.kind in ("date", "duration"):
            self.refuse("looks dates up in a table")
        labels = (False, True) if value.dtype == BOOLEAN else value.labels
        if labels is not None:  # Any other value is impossible, so one of these stands in for it.
            keys = list(labels)
            cases = [*keys, *(keys[:1] or [np.nan]), keys[0] if value.dtype == BOOLEAN else np.nan]
        else:
            keys = list(dict.fromkeys(keys))
            cases = [*keys, _OTHER_NUMBER if value.kind == "number" else _OTHER_TEXT, value.missing]
        if value.categorical is not None or value.dtype == BOOLEAN:
            dtype = value.pandas_dtype
        elif value.kind == "number":
            dtype = FLOAT
        else:
            dtype = value.dtype if all(isinstance(key, str) for key in keys) else OBJECT
        with warnings.catch_warnings(action="ignore"):
            found = pandas.Series(function(pandas.Series(cases, dtype=dtype)))
        keeps_others = labels is None and _is_same(found.iloc[-2], cases[-2])
        return self.look_up(value, keys, found, keeps_others)

    def look_up(
        self, value: Value, keys: Sequence[Any], found: Any, keeps_others: bool = False
    ) -> Value:
        """Record a table. The series ``found`` has the results, as in `Node.results`."""
        results = [np.nan if is_missing(cell) else as_python(cell) for cell in found.tolist()]
        if keeps_others:
            results[-2] = np.nan
        if not keeps_others and (inner := self.nodes[value.node]).op == "map":
            # One table serves for two in a row. The labels in between may be intervals, which
            # cannot be saved.
            case_of = Node("map", values=(*keys, *results)).case_finder()
            keys, results = inner.keys, [results[case_of(label)] for label in inner.results]
            value = value._replace(node=inner.inputs[0])
        known = tuple(dict.fromkeys(cell for cell in results if cell == cell))
        are_numbers = all(isinstance(cell, int | float) for cell in known)
        categorical = found.dtype if hasattr(found.dtype, "categories") else None
        dtype = found.dtype if categorical is None else categorical.categories.dtype
        if are_numbers and (value.kind == "number" or not keeps_others):
            is_plain = isinstance(found.dtype, np.dtype) and found.dtype.kind in "fiub"
            stored = found.dtype if is_plain else FLOAT
            node = self.add("map", value.node, values=[*keys, *results], dtype=stored.name)
            dtype = stored if categorical is None else dtype
            mapped = Value(node, "number", dtype, None if keeps_others else known)
            if keeps_others:
                is_listed = [*keys, *[True] * len(keys), False, True]
                listed = self.add("map", value.node, values=is_listed, dtype="bool")
                return self.where(Value(listed, "number", BOOLEAN), mapped, value)
        else:
            has_numbers = any(isinstance(cell, int | float) for cell in known)
            if has_numbers or (keeps_others and value.kind == "number"):
                self.refuse("mixes text and numbers in one column")
            op = "replace" if keeps_others else "map"
            node = self.add(op, value.node, values=[*keys, *results], dtype="object")
            mapped = Value(node, "label", dtype, None if keeps_others else known)
        return mapped._replace(is_category=categorical is not None, categorical=categorical)

    def bin(self, value: Value, edges: Any, function: Callable[[Any], Any]) -> Value:
        """Record a function of an array of numbers that is constant between ``edges``."""
        import pandas

        edges = np.asarray(edges, np.float64)
        if edges.ndim != 1 or len(edges) == 0 or np.isnan(edges).any():
            self.refuse("cuts a column into bins that depend on the batch")
        edges = np.unique([*edges, *np.nextafter(edges, np.inf)])  # An edge gets its own bin.
        bins = self.compute("bin", value, values=edges.tolist())
        cases = np.array([np.nextafter(edges[0], -np.inf), *edges, np.nan, np.nan, np.nan])
        return self.look_up(bins, range(len(edges) + 2), pandas.Series(function(cases)))


def is_time(value: Any) -> bool:
    if isinstance(value, Value):
        return value.kind in ("date", "duration")
    return isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64)


def _is_same(cell: Any, case: Any) -> bool:
    return not is_missing(cell) and bool(cell == case)
