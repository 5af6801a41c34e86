"""Symbolic arrays: they hold no data, and record in a `Graph` what is done to them.

Anything that needs the data, or another row, is refused. So a trace cannot freeze a batch's
statistics, or one side of a branch. `frames` has the same for pandas.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, ClassVar, NoReturn

import numpy as np

from earlyvote.importers.graphs.graph import OBJECT, Graph, Value
from earlyvote.importers.tracing import columns
from earlyvote.inputs.cell_types import as_python

OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "**",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
_NEEDS_DATA = "bool", "len", "iter", "contains", "int", "float", "index", "array", "hash"
_REDUCTIONS = {
    "sum": "add",
    "min": "minimum",
    "max": "maximum",
    "any": "logical_or",
    "all": "logical_and",
}
EVERY_ROW = slice(None)


class Symbol:
    """Stands for something that depends on the rows. Every use is refused, unless overridden."""

    real_type: ClassVar[type] = object
    __array_priority__ = __pandas_priority__ = 1e6  # So that constants leave operators to symbols.

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make ``isinstance`` answer as it does for the real thing."""
        return self.real_type

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.real_type, name) and not name.startswith("__"):
            self._graph.refuse(f"uses {self.real_type.__name__}.{name}")
        raise AttributeError(f"{self.real_type.__name__} has no attribute {name!r}")

    def _refuse_data(self, *_: object, **__: object) -> NoReturn:
        self._graph.refuse("branches or loops on the rows' values, or on their number")

    __repr__ = __format__ = _refuse_data


for _name in (*_NEEDS_DATA, *COMPARISONS):
    setattr(Symbol, f"__{_name}__", Symbol._refuse_data)


class RowCount(Symbol):
    """The number of rows. It may only size a new column."""

    real_type = int


class Slot:
    """Holds one column. An array's views share its slots, and so see each other's writes."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.is_borrowed = False
        """Whether pandas may share the column with the frame or series that it was taken from."""


class Table(Symbol):
    """Symbolic columns. With ``ndim`` 1 there is one column."""

    def __init__(self, graph: Graph, values: Sequence[Value | Slot], ndim: int) -> None:
        super().__init__(graph)
        self._slots = [own if isinstance(own, Slot) else Slot(own) for own in values]
        self._ndim = ndim

    @property
    def _values(self) -> list[Value]:
        return [slot.value for slot in self._slots]

    @property
    def ndim(self) -> int:
        return self._ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return (RowCount(self._graph), len(self._slots))[: self._ndim]

    def _like(self, values: Sequence[Value]) -> Any:
        """Return a new table of the same kind and labels."""
        raise NotImplementedError

    def _spread(self, operand: Any) -> list[Any]:
        """Return an operand's value for each of this table's columns, as broadcasting does."""
        width = len(self._slots)
        if isinstance(operand, Table):
            if operand._ndim == self._ndim and len(operand._slots) in (1, width):
                return operand._values * (width // len(operand._slots))
        elif isinstance(operand, Symbol):
            operand._refuse_data()
        elif np.ndim(operand) == 0:
            return [operand[()] if isinstance(operand, np.ndarray) else operand] * width
        elif self._ndim == 2 and np.shape(operand) in ((width,), (1, width)):
            return list(map(self._graph.constant, np.asarray(operand).ravel()))
        return self._refuse_operand()

    def _refuse_operand(self) -> NoReturn:
        self._graph.refuse("combines columns with something that is not one value for each row")

    def _operate(self, op: str, *operands: Any) -> Any:
        if op == "**":
            return each(columns.power, *operands)
        return each(lambda graph, *own: columns.elementwise(graph, op, *own), *operands)

    def _update(self, op: str, other: Any) -> Any:
        for slot, value in zip(self._slots, self._operate(op, self, other)._values, strict=True):
            slot.value = self._fitted(slot.value, value)
        return self

    def _check_writable(self) -> None:
        if any(slot.is_borrowed for slot in self._slots):
            self._graph.refuse("changes a column through a view, as chained assignment does")

    def _fitted(self, old: Value, new: Value) -> Value:
        """Return what a column holds once ``new`` has been written into it."""
        return new

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or getattr(np, ufunc.__name__, None) is not ufunc:
            self._graph.refuse(f"calls {ufunc.__name__}, or calls it in an unusual way")
        name = "divide" if ufunc is np.divide else ufunc.__name__
        return each(lambda graph, *own: columns.elementwise(graph, name, *own), *operands)

    def copy(self, *_: object, **__: object) -> Any:
        return self._like(self._values)

    __copy__ = __deepcopy__ = copy

    def round(self, decimals: int = 0) -> Any:
        def rounded(graph: Graph, value: Value) -> Value:
            is_number = value.kind == "number"
            return graph.compute("round", value, values=[decimals]) if is_number else value

        return each(rounded, self)

    def _check_axis(self, name: str, axis: Any) -> None:
        if self._ndim != 2 or axis not in (1, -1, "columns"):
            self._graph.refuse(f"takes the {name} of a batch")


def _add_operators() -> None:
    for name, op in (OPERATORS | COMPARISONS).items():
        setattr(Table, f"__{name}__", lambda self, other, op=op: self._operate(op, self, other))
    for name, op in OPERATORS.items():
        setattr(Table, f"__r{name}__", lambda self, other, op=op: self._operate(op, other, self))
        setattr(Table, f"__i{name}__", lambda self, other, op=op: self._update(op, other))
    for name, op in _UNARY.items():
        setattr(Table, f"__{name}__", lambda self, op=op: self._operate(op, self))


_add_operators()


def each(record: Callable[..., Value], *operands: Any) -> Any:
    """Call ``record`` with the graph and each column's operands, and return a table of results."""
    tables = [operand for operand in operands if isinstance(operand, Table)]
    widest = max(tables, key=lambda t: (t._ndim, len(t._slots), type(t) is not Array))
    by_column = zip(*map(widest._spread, operands), strict=True)
    return widest._like([record(widest._graph, *own) for own in by_column])


class Array(Table):
    """Stands for a NumPy array, with a row for each row of the input."""

    real_type = np.ndarray

    @classmethod
    def joined(cls, graph: Graph, values: Sequence[Value], ndim: int = 2) -> "Array":
        """Return an array of these columns, which NumPy converts to one dtype."""
        values = [value._replace(is_category=False, categorical=None) for value in values]
        if all(value.kind == "number" and value.dtype != OBJECT for value in values):
            common = np.result_type(*(value.numpy_dtype for value in values))
            values = [v if v.dtype == common else columns.astype(graph, v, common) for v in values]
        return cls(graph, values, ndim)

    def _like(self, values: Sequence[Value]) -> "Array":
        return Array(self._graph, values, self._ndim)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtypes = {v.dtype if isinstance(v.dtype, np.dtype) else OBJECT for v in self._values}
        return dtypes.pop() if len(dtypes) == 1 else OBJECT

    def _view(self, key: Any) -> "Array":
        """Return the columns that ``X[key]`` selects, without copying them."""
        parts = key if isinstance(key, tuple) else (key,)
        if type(parts[0]) not in (slice, type(...)) or parts[0] not in (EVERY_ROW, ...):
            self._graph.refuse("picks rows")
        places = np.arange(len(self._slots)).reshape((1, -1)[: self._ndim])[key]
        if places.ndim not in (1, 2) or len(places) != 1:
            self._graph.refuse("reshapes the rows")
        return Array(self._graph, [self._slots[place] for place in places.flat], places.ndim)

    def __getitem__(self, key: Any) -> "Array":
        if isinstance(key, Table):
            self._graph.refuse("picks rows")
        is_copy = isinstance(key, tuple) and any(isinstance(k, list | np.ndarray) for k in key)
        return self._view(key).copy() if is_copy else self._view(key)

    def __setitem__(self, key: Any, new: Any) -> None:
        self._check_writable()
        first, *rest = key if isinstance(key, tuple) else (key,)
        is_masked = isinstance(first, Table)
        view = self._view((EVERY_ROW, *rest) if is_masked else key)
        if is_masked and (isinstance(new, Table) or first._values[0].numpy_dtype.kind != "b"):
            self._graph.refuse("picks rows")
        masks = view._spread(Array(self._graph, first._values, view._ndim) if is_masked else True)
        for slot, mask, value in zip(view._slots, masks, view._spread(new), strict=True):
            written = columns.where(self._graph, mask, as_python(value), slot.value)
            slot.value = self._fitted(slot.value, written)

    def _fitted(self, old: Value, new: Value) -> Value:
        is_typed = old.kind == "number" and self.dtype != OBJECT
        return (
            columns.astype(self._graph, new, old.dtype)
            if is_typed and new.dtype != old.dtype
            else new
        )

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return each(partial(columns.astype, dtype=dtype), self)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        low = self if min is None else np.maximum(self, min)
        return low if max is None else np.minimum(low, max)

    def reshape(self, *shape: Any) -> "Array":
        first, *rest = shape[0] if isinstance(shape[0], tuple) else shape
        has_rows = isinstance(first, RowCount)
        widths = [[len(self._slots)], *[[-1]] * has_rows, *[[]] * (len(self._slots) == 1)]
        if not (has_rows or first == -1) or rest not in widths:
            self._graph.refuse("reshapes the rows")
        return Array(self._graph, self._slots, 1 + len(rest))

    def ravel(self) -> "Array":
        return self.reshape(-1)

    def flatten(self) -> Any:
        return self.ravel().copy()

    def _reduce(self, name: str, axis: Any = None, keepdims: bool = False) -> "Array":
        self._check_axis(name, axis)
        graph, values = self._graph, self._values
        if name in ("sum", "mean"):
            dtype = np.ones(1, values[0].numpy_dtype).sum().dtype
            values = [v if v.dtype == dtype else columns.astype(graph, v, dtype) for v in values]
        total = reduce(partial(graph.compute, _REDUCTIONS.get(name, "add")), values)
        total = graph.compute("divide", total, len(values)) if name == "mean" else total
        return Array(graph, [total], 1 + keepdims)

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS or name == "mean":
            return partial(self._reduce, name)
        return super().__getattr__(name)
