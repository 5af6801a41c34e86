"""Symbolic pandas frames and series. `symbols` says what a symbol is."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas

from earlyvote.importers.graphs.dates import SECOND, DateParts, as_count
from earlyvote.importers.graphs.graph import Graph, Value
from earlyvote.importers.tracing import columns
from earlyvote.importers.tracing.symbols import (
    COMPARISONS,
    EVERY_ROW,
    OPERATORS,
    Array,
    Symbol,
    Table,
    each,
)
from earlyvote.inputs.cell_types import as_python
from earlyvote.inputs.dates import DAY

_METHODS = OPERATORS | COMPARISONS | {"subtract": "subtract", "multiply": "multiply"}
_METHODS |= {"div": "divide", "divide": "divide"}
_ABOUT_COLUMNS = "drop", "rename", "filter", "add_prefix", "add_suffix", "set_axis", "reindex"
"""Methods that only select or rename columns. pandas itself runs them, on a row of positions."""
_REDUCTIONS = {
    "sum": "add",
    "mean": "add",
    "min": "fmin",
    "max": "fmax",
    "any": "logical_or",
    "all": "logical_and",
}
_NOTHING: Any = object()


def _borrowed(table: Any) -> Any:
    """Mark a table as a view. Without copy-on-write, a write to it also changes its source."""
    has_views = (
        pandas.__version__.startswith("2.") and pandas.options.mode.copy_on_write is not True
    )
    for slot in table._slots:
        slot.is_borrowed = has_views
    return table


class RowIndex(Symbol):
    """The rows' index. It may only be handed to a new frame or series."""

    real_type = pandas.Index


class _Pandas(Table):
    """What frames and series have in common."""

    @property
    def index(self) -> RowIndex:
        return RowIndex(self._graph)

    @property
    def values(self) -> Any:
        return _borrowed(Array.joined(self._graph, self._values, self._ndim))

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        array = self.values if dtype is None else self.astype(dtype).values
        return array.copy() if copy else array

    def _operate(self, op: str, *operands: Any) -> Any:
        return super()._operate(op, *map(as_python, operands))  # As pandas does.

    def _result(self, result: "_Pandas", inplace: bool) -> Any:
        if not inplace:
            return result
        self._check_writable()
        vars(self).update(vars(result))
        return None

    def _by_column(self, record: Callable[..., Value], argument: Any) -> Any:
        """Like `each`, for a method whose argument may be a dict with an entry for some columns."""
        return each(record, self, argument)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS and hasattr(self.real_type, name):
            return partial(self._call_operator, _METHODS[name])
        return super().__getattr__(name)

    def _call_operator(self, op: str, other: Any, axis: Any = None) -> Any:
        if axis in (0, "index") and self._ndim == 2:
            if not isinstance(other, Table):
                self._refuse_operand()
            other = Array(self._graph, other._values, 2)
        return self._operate(op, self, other)

    def abs(self) -> Any:
        return self._operate("absolute", self)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if isinstance(dtype, Mapping):
            return self._by_column(columns.astype, dtype)
        return each(partial(columns.astype, dtype=dtype), self)

    def isna(self) -> Any:
        return each(columns.isna, self)

    def notna(self) -> Any:
        return ~self.isna()

    isnull, notnull = isna, notna

    def fillna(self, value: Any, inplace: bool = False) -> Any:
        return self._result(self._by_column(columns.fillna, as_python(value)), inplace)

    def clip(
        self, lower: Any = None, upper: Any = None, axis: Any = None, inplace: bool = False
    ) -> Any:
        if axis in (0, "index") and self._ndim == 2:
            self._graph.refuse("clips a frame row by row")
        return self._result(each(columns.clip, self, as_python(lower), as_python(upper)), inplace)

    def where(self, cond: Any, other: Any = np.nan, inplace: bool = False) -> Any:
        return self._result(each(columns.where, cond, self, as_python(other)), inplace)

    def mask(self, cond: Any, other: Any = np.nan, inplace: bool = False) -> Any:
        return self._result(each(columns.where, cond, as_python(other), self), inplace)

    def isin(self, values: Any) -> Any:
        if isinstance(values, Mapping) and self._ndim == 2:
            self._graph.refuse("calls isin with a dict")
        return each(partial(columns.isin, keys=list(values)), self)

    def replace(self, to_replace: Any, value: Any = _NOTHING, inplace: bool = False) -> Any:
        new = () if value is _NOTHING else (value,)

        def record(graph: Graph, column: Value, old: Any = to_replace) -> Value:
            return columns.replace(graph, column, old, *new)

        names_columns = (
            isinstance(to_replace, Mapping)
            and self._ndim == 2
            and (bool(new) or any(isinstance(own, Mapping) for own in to_replace.values()))
        )
        result = self._by_column(record, to_replace) if names_columns else each(record, self)
        return self._result(result, inplace)

    def pipe(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return function(self, *arguments, **options)

    def reset_index(self, drop: bool = False, inplace: bool = False) -> Any:
        if not drop:
            self._graph.refuse("reads the rows' index")
        return self._result(self.copy(), inplace)


class Series(_Pandas):
    real_type = pandas.Series

    def __init__(self, graph: Graph, value: Value, name: Hashable = None) -> None:
        super().__init__(graph, [value], 1)
        self.name = name

    def _like(self, values: Sequence[Value]) -> "Series":
        return Series(self._graph, values[0], self.name)

    @property
    def dtype(self) -> Any:
        return self._values[0].pandas_dtype

    def __setitem__(self, mask: Any, new: Any) -> None:
        if not isinstance(mask, Table):
            self._graph.refuse("picks rows")
        self.mask(mask, new, inplace=True)

    def __getitem__(self, key: Any) -> Any:
        self._graph.refuse("picks rows")

    def rename(self, name: Hashable) -> "Series":
        if callable(name) or isinstance(name, Mapping):
            self._graph.refuse("changes the rows' index")
        return Series(self._graph, self._values[0], name)

    def to_frame(self, name: Hashable = None) -> "Frame":
        name = next((own for own in (name, self.name) if own is not None), 0)
        return Frame(self._graph, self._values, [name])

    def between(self, left: Any, right: Any, inclusive: str = "both") -> Any:
        above = self >= left if inclusive in ("both", "left") else self > left
        return above & (self <= right if inclusive in ("both", "right") else self < right)

    def map(self, arg: Any, na_action: str | None = None) -> Any:
        if isinstance(arg, np.ufunc):
            return arg(self)
        return each(partial(columns.map_by, table=arg, na_action=na_action), self)

    def apply(self, func: Any) -> Any:
        return self.map(func)

    @property
    def dt(self) -> "_Times":
        return _Times(self)

    @property
    def cat(self) -> "_Categories":
        return _Categories(self)


class _Categories(Symbol):
    """Stands for ``Series.cat``."""

    real_type = type(pandas.Series(dtype="category").cat)

    def __init__(self, series: Series) -> None:
        super().__init__(series._graph)
        self._series = series

    @property
    def codes(self) -> Any:
        if self._series._values[0].categorical is None:
            self._graph.refuse("reads category codes, which depend on the batch")
        return each(lambda graph, v: graph.tabulate(v, [], lambda s: s.cat.codes), self._series)


class _Times(Symbol):
    """Stands for ``Series.dt``."""

    real_type = type(pandas.Series(dtype="M8[ns]").dt)

    def __init__(self, series: Series) -> None:
        super().__init__(series._graph)
        self._series, self._value = series, series._values[0]
        if self._value.kind not in ("date", "duration"):
            self._graph.refuse("takes parts of dates in a time zone other than UTC")
        self._parts = DateParts(self._graph, self._value)

    def __getattr__(self, name: str) -> Any:
        if self._value.kind == "duration" and name == "days":
            days = self._graph.compute("floor_divide", as_count(self._value), DAY)
            return self._series._like([days._replace(dtype=np.dtype(np.int64))])
        if self._value.kind != "date" or (part := self._parts.get(name)) is None:
            self._graph.refuse(f"uses Series.dt.{name}")
        return self._series._like([part])

    def total_seconds(self) -> Series:
        return self._series._like([self._graph.compute("divide", as_count(self._value), SECOND)])

    def normalize(self) -> Series:
        return self._series._like([self._parts.floor(DAY)])

    def isocalendar(self) -> "Frame":
        names = ["year", "week", "day"]
        return Frame(
            self._graph, [getattr(self, f"ISO {name}")._values[0] for name in names], names
        )

    def day_name(self) -> Any:
        week = pandas.date_range("2024-01-01", periods=7)  # It starts on a Monday.
        return self.dayofweek.map(dict(enumerate(week.day_name())))

    def month_name(self) -> Any:
        year = pandas.date_range("2024-01-01", periods=12, freq="MS")
        return self.month.map(dict(enumerate(year.month_name(), 1)))


class Frame(_Pandas):
    real_type = pandas.DataFrame

    def __init__(self, graph: Graph, values: Sequence[Value], names: Sequence[Hashable]) -> None:
        super().__init__(graph, values, 2)
        self.columns = names

    @property
    def columns(self) -> Any:
        return self._names

    @columns.setter
    def columns(self, names: Sequence[Hashable]) -> None:
        self._names = pandas.Index(list(names))
        if len(self._names) != len(self._slots) or not self._names.is_unique:
            self._graph.refuse("makes a frame whose columns do not each have a name of their own")

    def _like(self, values: Sequence[Value]) -> "Frame":
        return Frame(self._graph, values, self._names)

    def _spread(self, operand: Any) -> list[Any]:
        """pandas matches a frame's columns, or a series's index, by name."""
        if isinstance(operand, Frame | pandas.Series) and not isinstance(operand, Series):
            if set(operand.keys()) != set(self._names):
                self._graph.refuse("combines frames whose columns differ")
            if isinstance(operand, Frame):
                return operand[list(self._names)]._values  # type: ignore[no-any-return]
            return [as_python(operand[name]) for name in self._names]
        return super()._spread(operand)

    def _by_column(self, record: Callable[..., Value], argument: Any) -> Any:
        if isinstance(argument, Symbol) or not isinstance(argument, Mapping | pandas.Series):
            return each(record, self, argument)
        result = self.copy()
        for name in (name for name in argument.keys() if name in self._names):  # noqa: SIM118
            given = argument[name]
            given = given._values[0] if isinstance(given, Table) else as_python(given)
            result[name] = Series(self._graph, record(self._graph, self[name]._values[0], given))
        return result

    def _select(self, choose: Callable[[Any], Any]) -> Any:
        """Return the columns that ``choose`` takes from a real frame of their positions."""
        positions = pandas.DataFrame([range(len(self._slots))], ["the row"], self._names)
        chosen, values = choose(positions), self._values
        if list(getattr(chosen, "index", ())) != ["the row"] or chosen.isna().any(axis=None):
            self._graph.refuse("picks rows, or columns that do not exist")
        if chosen.ndim == 1:
            return _borrowed(Series(self._graph, values[chosen.iloc[0]], chosen.name))
        return Frame(self._graph, [values[place] for place in chosen.iloc[0]], chosen.columns)

    def __getattr__(self, name: str) -> Any:
        if name in _ABOUT_COLUMNS:
            return partial(self._call_about_columns, name)
        if name in _REDUCTIONS:
            return partial(self._reduce, name)
        if not name.startswith("_") and name in self._names and not hasattr(self.real_type, name):
            return self[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "columns":
            super().__setattr__(name, value)
        elif name in self._names:
            self[name] = value
        elif not (name == "index" and isinstance(value, RowIndex)):
            self._graph.refuse(f"sets DataFrame.{name}")

    def _call_about_columns(
        self, name: str, /, *arguments: Any, inplace: bool = False, **options: Any
    ) -> Any:
        on_rows = options.get("axis") not in (1, "columns") and "columns" not in options
        if (
            "index" in options
            or "fill_value" in options
            or (on_rows and name in ("drop", "reindex"))
        ):
            self._graph.refuse(f"calls {name} on rows, or to make new columns")
        chosen = self._select(lambda frame: getattr(frame, name)(*arguments, **options))
        return self._result(chosen, inplace)

    def __getitem__(self, key: Any) -> Any:
        is_mask = (
            np.ndim(key) == 1 and np.asarray(key).dtype == bool
            if not isinstance(key, Symbol)
            else True
        )
        if is_mask or isinstance(key, slice):
            self._graph.refuse("picks rows")
        return self._select(lambda frame: frame[key])

    def __setitem__(self, key: Any, new: Any) -> None:
        if isinstance(key, Frame):
            self.mask(key, new, inplace=True)
        elif isinstance(key, Symbol | slice):
            self._graph.refuse("picks rows")
        elif isinstance(key, list | np.ndarray | pandas.Index):
            given = new._values if isinstance(new, Table) else [new] * len(key)
            for name, value in zip(key, given, strict=True):
                self._put(name, value)
        else:
            self._put(key, self._as_column(new))

    def _as_column(self, new: Any) -> Any:
        is_one = len(new._slots) == 1 if isinstance(new, Table) else np.ndim(new) == 0
        if not is_one:
            self._graph.refuse("assigns something that is not one value for each row")
        return new._values[0] if isinstance(new, Table) else new

    def _put(self, name: Hashable, new: Any) -> None:
        named = dict(zip(self._names, self._values, strict=True)) | {
            name: self._graph.constant(new)
        }
        self._result(Frame(self._graph, list(named.values()), list(named)), inplace=True)

    def __delitem__(self, name: Hashable) -> None:
        self.drop(columns=[name], inplace=True)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._names))

    def __contains__(self, name: Hashable) -> bool:
        return name in self._names

    def keys(self) -> Any:
        return self._names

    def items(self) -> Iterator[tuple[Hashable, Series]]:
        return ((name, self[name]) for name in self._names)

    def get(self, name: Hashable, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def pop(self, name: Hashable) -> Any:
        series = self[name]
        del self[name]
        return series

    def insert(self, loc: int, column: Hashable, value: Any) -> None:
        names = self._names.insert(loc, column)
        self[column] = value
        self._result(self[list(names)], inplace=True)

    def assign(self, **new: Any) -> Any:
        result = self.copy()
        for name, value in new.items():
            result[name] = value(result) if callable(value) else value
        return result

    def apply(self, func: Callable[..., Any], axis: Any = 0) -> Any:
        if axis not in (0, "index") and not isinstance(func, np.ufunc):
            self._graph.refuse("applies a Python function to each row")
        return self._like(
            [self._graph.constant(self._as_table(func(own))._values[0]) for _, own in self.items()]
        )

    def _as_table(self, result: Any) -> Table:
        if not isinstance(result, Table):
            self._graph.refuse("applies a function that gives one value for a whole column")
        return result

    @property
    def dtypes(self) -> Any:
        return pandas.Series([value.pandas_dtype for value in self._values], self._names, object)

    def select_dtypes(self, include: Any = None, exclude: Any = None) -> Any:
        empty = pandas.DataFrame({name: pandas.Series(dtype=d) for name, d in self.dtypes.items()})
        chosen = list(empty.select_dtypes(include, exclude))
        # One missing value turns a batch's integers into floats.
        widened = {name: float for name, dtype in empty.dtypes.items() if dtype == np.int64}
        if list(empty.astype(widened).select_dtypes(include, exclude)) != chosen:
            self._graph.refuse("tells integers from floats, which depends on the batch")
        return self[chosen]

    @property
    def loc(self) -> "_Indexer":
        return _Indexer(self, "loc")

    @property
    def iloc(self) -> "_Indexer":
        return _Indexer(self, "iloc")

    def _reduce(self, name: str, axis: Any = 0) -> Series:
        """Reduce each row. pandas skips missing values."""
        self._check_axis(name, axis)
        graph, filled = self._graph, self
        if name not in ("min", "max"):
            are_flags = {own: np.int64 for own, dtype in self.dtypes.items() if dtype == np.bool_}
            filled = self.astype(are_flags).fillna(int(name == "all"))
        values = Array.joined(graph, filled._values)._values
        start: list[Any] = {"any": [False], "all": [True]}.get(name, [])
        total = Series(graph, reduce(partial(graph.compute, _REDUCTIONS[name]), [*values, *start]))
        return total / self.notna().sum(axis=1) if name == "mean" else total


class _Indexer:
    """Stands for ``loc`` and ``iloc``. Rows may be chosen only by a mask, and only to assign."""

    def __init__(self, frame: Frame, name: str) -> None:
        self._frame, self._name = frame, name

    def _split(self, key: Any) -> tuple[Any, Any]:
        """Return the mask, or None for all rows, and the choice of columns."""
        rows, chosen = key if isinstance(key, tuple) else (key, EVERY_ROW)
        if not isinstance(rows, Table) and not (type(rows) is slice and rows == EVERY_ROW):
            self._frame._graph.refuse("picks rows")
        return rows if isinstance(rows, Table) else None, chosen

    def __getitem__(self, key: Any) -> Any:
        mask, chosen = self._split(key)
        if mask is not None:
            self._frame._graph.refuse("picks rows")
        return self._frame._select(lambda frame: getattr(frame, self._name)[:, chosen])

    def __setitem__(self, key: Any, new: Any) -> None:
        frame, (mask, chosen) = self._frame, self._split(key)
        if self._name == "loc" and isinstance(chosen, str) and chosen not in frame:
            frame[chosen] = np.nan
        old = self[EVERY_ROW, chosen]
        if mask is not None:
            if mask._values[0].numpy_dtype.kind != "b" or type(new) is Array:
                frame._graph.refuse("picks rows")
            new = old.mask(Array(frame._graph, mask._values, old.ndim), new)
        frame[old.name if old.ndim == 1 else list(old.columns)] = new
