"""What the functions of NumPy, pandas and scikit-learn do when they are given symbols."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import validation

from earlyvote.importers.graphs.graph import Graph, Value
from earlyvote.importers.tracing import columns
from earlyvote.importers.tracing.symbols import Array, RowCount, Symbol, Table, each
from earlyvote.inputs.cell_types import as_python


def find_graph(given: Any) -> Graph | None:
    """Return the graph of the first symbol in ``given``, which may be a container."""
    if isinstance(given, Symbol):
        return given._graph
    parts = given.values() if type(given) is dict else given if type(given) in (list, tuple) else ()
    return next(filter(None, map(find_graph, parts)), None)


def as_array(graph: Graph, X: Any, dtype: Any = None, copy: Any = None) -> Any:
    if not isinstance(X, Table):
        graph.refuse("makes an array whose rows are not the input's")
    array = X if type(X) is Array else X.values
    return array.astype(dtype) if dtype is not None else array.copy() if copy else array


def _join(graph: Graph, parts: Sequence[Any], ndim: int | None = None) -> Array:
    """Put arrays side by side. Each must have ``ndim`` dimensions, if that is given."""
    arrays = [as_array(graph, part) for part in parts]
    if ndim and any(array.ndim != ndim for array in arrays):
        graph.refuse("stacks rows")
    return Array.joined(graph, [value for array in arrays for value in array._values])


def _join_on(graph: Graph, parts: Sequence[Any], axis: int = 0, *, ndim: int) -> Array:
    if axis not in (1, -1):
        graph.refuse("stacks rows")
    return _join(graph, parts, ndim)


def _where(graph: Graph, condition: Any, first: Any, second: Any) -> Any:
    given = (as_array(graph, o) if isinstance(o, Table) else o for o in (condition, first, second))
    return each(columns.where, *given)


def _select(graph: Graph, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(graph, condition, choice, default)
    return default


def _clip(graph: Graph, a: Any, a_min: Any = None, a_max: Any = None, **limits: Any) -> Any:
    return a.clip(limits.pop("min", a_min), limits.pop("max", a_max), **limits)


def _nan_to_num(
    graph: Graph, x: Any, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    def record(graph: Graph, value: Value) -> Value:
        most = float(np.finfo(value.numpy_dtype if value.numpy_dtype.kind == "f" else float).max)
        found = graph.where(columns.isna(graph, value), as_python(nan), value)
        for sign, new in ((1, posinf), (-1, neginf)):
            is_infinite = graph.compute("equal", value, sign * np.inf)
            found = graph.where(is_infinite, sign * most if new is None else as_python(new), found)
        return found

    return each(record, as_array(graph, x))


def _full(graph: Graph, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    rows, *width = shape if isinstance(shape, tuple) else (shape,)
    if not isinstance(rows, RowCount) or len(width) > 1:
        graph.refuse("makes an array whose rows are not the input's")
    value = graph.constant(np.array(fill_value, dtype)[()])
    return Array(graph, [value] * (width[0] if width else 1), 1 + len(width))


def _full_like(graph: Graph, a: Any, fill_value: Any, dtype: Any = None) -> Array:
    return _full(graph, a.shape, fill_value, dtype or as_array(graph, a).dtype)


def _digitize(graph: Graph, x: Any, bins: Any, right: bool = False) -> Any:
    function = partial(np.digitize, bins=bins, right=right)
    return each(lambda graph, value: graph.bin(value, bins, function), as_array(graph, x))


def _isin(graph: Graph, element: Any, test_elements: Any) -> Any:
    keys = [key for key in np.ravel(test_elements).tolist() if key == key]  # NaN matches nothing.
    return each(partial(columns.isin, keys=keys), as_array(graph, element))


def _method(name: str) -> Callable[..., Any]:
    return lambda graph, X, *arguments, **options: getattr(X, name)(*arguments, **options)


def check_array(
    graph: Graph, X: Any, dtype: Any = "numeric", copy: bool = False, **options: Any
) -> Any:
    finite = options.pop("ensure_all_finite", options.pop("force_all_finite", True))
    if set(options) - {"accept_sparse", "ensure_2d", "input_name", "estimator", "reset"}:
        graph.refuse("validates its input in an unusual way")
    array = as_array(graph, X)
    if dtype is not None and array.dtype == object:
        array = array.astype(np.float64)
    if dtype not in (None, "numeric"):
        allowed = dtype if isinstance(dtype, list | tuple) else [dtype]
        array = array if array.dtype in allowed else array.astype(allowed[0])
    if finite is not True or array.dtype == object:
        return array.copy()
    return each(lambda graph, value: graph.compute("finite", value), array)


def _series(graph: Graph, data: Any, index: Any = None, dtype: Any = None, name: Any = None) -> Any:
    from earlyvote.importers.tracing.frames import Series

    _check_index(graph, index)
    if isinstance(data, Table) and data.ndim == 1:
        series = Series(
            graph, data._values[0], getattr(data, "name", None) if name is None else name
        )
    else:
        series = Series(graph, graph.constant(data), name)
    return series if dtype is None else series.astype(dtype)


def _frame(
    graph: Graph, data: Any = None, index: Any = None, columns: Any = None, copy: Any = None
) -> Any:
    from earlyvote.importers.tracing.frames import Frame

    _check_index(graph, index)
    if type(data) is Array:
        return Frame(graph, data._values, range(len(data._slots)) if columns is None else columns)
    if isinstance(data, Table):
        frame = data.copy() if data.ndim == 2 else data.to_frame()
    else:
        frame = Frame(graph, [], [])
        for name, column in (data or {}).items():
            frame[name] = column
    return frame if columns is None else frame[list(columns)]


def _check_index(graph: Graph, index: Any) -> None:
    if index is not None and not isinstance(index, Symbol):
        graph.refuse("changes the rows' index")


def _concat(graph: Graph, objs: Any, axis: Any = 0) -> Any:
    from earlyvote.importers.tracing.frames import Frame

    if axis not in (1, "columns") or isinstance(objs, Mapping):
        graph.refuse("stacks rows")
    frames = [part if part.ndim == 2 else part.to_frame() for part in objs]
    values = [value for frame in frames for value in frame._values]
    return Frame(graph, values, [name for frame in frames for name in frame])


def _cut(graph: Graph, x: Any, bins: Any, *arguments: Any, **options: Any) -> Any:
    import pandas

    def cut(cases: Any) -> Any:
        return pandas.cut(cases, bins, *arguments, **options)

    if options.get("retbins") or isinstance(bins, pandas.IntervalIndex):
        graph.refuse("calls cut in an unusual way")
    return each(lambda graph, value: graph.bin(value, bins, cut), x)


def _to_numeric(graph: Graph, arg: Any, errors: str = "raise") -> Any:
    return each(partial(columns.to_numeric, errors=errors), arg)


def _to_datetime(graph: Graph, arg: Any, **options: Any) -> Any:
    if getattr(arg, "ndim", 0) != 1:
        graph.refuse("makes dates from something other than an input column of text")
    return each(partial(columns.to_datetime, **options), arg)


def _isna(graph: Graph, X: Any) -> Any:
    return each(columns.isna, X)


class ColumnStacker:
    """Stands for ``numpy.c_``."""

    def __getitem__(self, parts: Any) -> Any:
        parts = parts if isinstance(parts, tuple) else (parts,)
        graph = find_graph(parts)
        return np.c_[parts] if graph is None else _join(graph, parts)


def symbolic_functions() -> dict[Any, Callable[..., Any]]:
    """Map each supported function to its symbolic version, which takes the graph first."""
    functions: dict[Any, Callable[..., Any]] = {
        np.asarray: as_array,
        np.asanyarray: as_array,
        np.array: partial(as_array, copy=True),
        np.copy: partial(as_array, copy=True),
        np.column_stack: _join,
        np.hstack: partial(_join, ndim=2),
        np.concatenate: partial(_join_on, ndim=2),
        np.stack: partial(_join_on, ndim=1),
        np.append: lambda graph, a, b, axis=None: _join_on(graph, [a, b], axis, ndim=2),
        np.where: _where,
        np.select: _select,
        np.clip: _clip,
        np.nan_to_num: _nan_to_num,
        np.digitize: _digitize,
        np.isin: _isin,
        np.full: _full,
        np.zeros: lambda graph, shape, dtype=float: _full(graph, shape, 0, dtype),
        np.ones: lambda graph, shape, dtype=float: _full(graph, shape, 1, dtype),
        np.full_like: _full_like,
        np.zeros_like: lambda graph, a, dtype=None: _full_like(graph, a, 0, dtype),
        np.ones_like: lambda graph, a, dtype=None: _full_like(graph, a, 1, dtype),
        np.around: _method("round"),
        validation.check_array: check_array,
        validation.validate_data: lambda graph, _, X, **options: check_array(graph, X, **options),
        len: lambda graph, X: X.shape[0] if isinstance(X, Table) else RowCount(graph),
    }
    for name in ("round", "sum", "mean", "min", "max", "any", "all", "reshape", "ravel"):
        functions[getattr(np, name)] = _method(name)
    if (pandas := sys.modules.get("pandas")) is not None:
        functions |= {
            pandas.DataFrame: _frame,
            pandas.Series: _series,
            pandas.concat: _concat,
            pandas.cut: _cut,
            pandas.to_numeric: _to_numeric,
            pandas.to_datetime: _to_datetime,
            pandas.isna: _isna,
            pandas.notna: lambda graph, X: ~_isna(graph, X),
        }
    return functions
