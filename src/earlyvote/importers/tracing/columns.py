"""Recording what pandas and NumPy do to one column."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from earlyvote.importers.graphs.dates import as_count, as_time, count_of, read_dates, with_times
from earlyvote.importers.graphs.graph import BOOLEAN, FLOAT, OBJECT, Graph, Value, is_time
from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.dates import DateReader
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.spelled import pandas_reads_numbers_exactly


def input_value(graph: Graph, place: int, column: Column) -> Value:
    """Return the symbol for an input column, of which ``column`` is an example."""
    dtype, cells = column.native.dtype, []
    if column.kind in ("object", "category", "text"):
        cells = column.factorise().values[:-1]
    present = [cell for cell in cells if not is_missing(cell)]
    are_numbers = bool(present) and all(isinstance(c, int | float | np.number) for c in present)
    if column.kind == "category":
        dtype = getattr(getattr(dtype, "categories", None), "dtype", OBJECT)
    if column.kind in NUMBER_KINDS or are_numbers:
        op = "flag" if dtype == BOOLEAN else "number"
        value = Value(graph.add(op, values=[place]), "number", dtype)
    elif column.type_name in ("datetime", "datetime64") and _zone_of(dtype) in ("None", "UTC"):
        reader = DateReader(zones="required" if _zone_of(dtype) == "UTC" else "refused")
        value = read_dates(graph, place, reader)._replace(dtype=dtype)
    else:
        missing = None if any(cell is None for cell in cells) else np.nan
        value = Value(graph.add("cells", values=[place]), "label", dtype, missing=missing)
    return value._replace(column=place, is_category=column.kind == "category")


def _zone_of(dtype: Any) -> str:
    return str(getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None))


def elementwise(graph: Graph, op: str, *operands: Any) -> Value:
    """Record a NumPy ufunc, by its name."""
    if any(map(is_time, operands)):
        return with_times(graph, op, *operands)
    columns = [operand for operand in operands if isinstance(operand, Value)]
    if op in ("equal", "not_equal") and len(columns) == 1 and columns[0].kind == "label":
        (key,) = (operand for operand in operands if operand is not columns[0])
        compare = operator.eq if op == "equal" else operator.ne
        return _tabulate(graph, columns[0], [key], lambda series: compare(series, key))
    return graph.compute(op, *operands)


def power(graph: Graph, base: Any, exponent: Any) -> Value:
    """Record the operator ``**``, for which NumPy has its own way with some exponents."""
    if isinstance(exponent, int | float) and exponent == 2:
        floats = isinstance(exponent, float) and base.numpy_dtype.kind != "f"
        return graph.compute("square", astype(graph, base, float) if floats else base)
    if isinstance(exponent, float) and exponent == 0.5 and base.numpy_dtype.kind == "f":
        return graph.compute("sqrt", base)
    return graph.compute("power", base, exponent)


def isna(graph: Graph, value: Value) -> Value:
    if value.kind == "label":
        is_gap = graph.add("map", value.node, values=[False, True], dtype="bool")
        return Value(is_gap, "number", BOOLEAN)
    return graph.compute("isnan", as_count(value) if is_time(value) else value)


def where(graph: Graph, condition: Any, first: Any, second: Any) -> Value:
    if not (is_time(first) or is_time(second)):
        return graph.where(condition, first, second)
    (kind, first), (other_kind, second) = count_of(graph, first), count_of(graph, second)
    if kind != other_kind:
        graph.refuse(f"mixes a {kind} and a {other_kind} in one column")
    return as_time(graph.where(condition, first, second), kind)


def fillna(graph: Graph, value: Value, fill: Any) -> Value:
    if value.kind == "label" and not isinstance(fill, Value):
        return _tabulate(graph, value, [], lambda series: series.fillna(fill))
    filled = where(graph, isna(graph, value), fill, value)
    return filled._replace(is_category=value.is_category, categorical=value.categorical)


def clip(graph: Graph, value: Value, lower: Any, upper: Any) -> Value:
    """Record pandas's ``clip``, which ignores a missing limit, and sorts two constant ones."""
    if (
        all(isinstance(limit, int | float | np.number) for limit in (lower, upper))
        and lower > upper
    ):
        lower, upper = upper, lower
    clipped = value
    for op, limit in (("less", lower), ("greater", upper)):
        if limit is not None:
            clipped = where(graph, elementwise(graph, op, value, limit), limit, clipped)
    return clipped


def isin(graph: Graph, value: Value, keys: Any) -> Value:
    return _tabulate(graph, value, keys, lambda series: series.isin(keys))


def map_by(graph: Graph, value: Value, table: Any, na_action: str | None = None) -> Value:
    # A subclass of dict may make up a value for each key that it lacks.
    if type(table) is not dict and not hasattr(table, "iloc"):
        graph.refuse("maps or applies a Python function to each cell")
    return _tabulate(graph, value, table.keys(), lambda series: series.map(table, na_action))


def replace(graph: Graph, value: Value, old: Any, *new: Any) -> Value:
    keys = list(old) if isinstance(old, Mapping | list | tuple) else [old]
    if isinstance(old, Mapping) and any(isinstance(own, Mapping) for own in old.values()):
        graph.refuse("calls replace with a nested dict")
    if value.kind == "number":  # Text is not among numbers, so it is not replaced there.
        if not (keys := [key for key in keys if not isinstance(key, str)]):
            return value
        if not all(is_missing(key) or np.isfinite(key) for key in keys):
            return _replace_numbers(graph, value, keys, old, new)
    return _tabulate(graph, value, keys, lambda series: series.replace(old, *new))


def _replace_numbers(graph: Graph, value: Value, keys: list[Any], old: Any, new: Any) -> Value:
    """Compare with each key in turn, since a table of the fused program cannot hold infinity."""
    import pandas

    replaced = value
    for key, result in zip(keys, pandas.Series(keys, dtype=float).replace(old, *new), strict=True):
        is_key = isna(graph, value) if is_missing(key) else graph.compute("equal", value, key)
        replaced = graph.where(is_key, result, replaced)
    return replaced


def _tabulate(graph: Graph, value: Value, keys: Any, function: Any) -> Value:
    keys = list(keys)
    if not all(
        is_missing(k) or isinstance(k, str | int | float | np.number | np.bool_) for k in keys
    ):
        graph.refuse("looks up values that are neither text nor numbers")
    found = graph.tabulate(value, keys, function)
    # pandas keeps a categorical column categorical, if its values stay distinct.
    stays = value.is_category and value.categorical is None and found.kind == "label"
    return found._replace(is_category=True) if stays else found


def astype(graph: Graph, value: Value, dtype: Any) -> Value:
    plain = value._replace(is_category=False, categorical=None)
    if (isinstance(dtype, str) and dtype == "category") or hasattr(dtype, "categories"):
        if (known := getattr(dtype, "categories", None)) is not None:
            return _tabulate(
                graph, plain, known, lambda series: series.where(series.isin(known)).astype(dtype)
            )
        if is_time(value):
            graph.refuse("takes dates for categories")
        return value._replace(is_category=True)
    if dtype is object or dtype in ("object", "O", OBJECT):
        return graph.tabulate(plain, [], lambda series: series) if value.is_category else plain
    if dtype is str or str(dtype) in ("str", "string"):
        return _as_text(graph, value, dtype)
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        graph.refuse(f"converts a column to the dtype {dtype}")
    if dtype.kind == "M" and np.datetime_data(dtype)[0] in ("us", "ns"):
        return to_datetime(graph, value)
    if dtype.kind == "f" and value.kind == "label":
        value = _from_text(graph, value, "python", coerces=False)
    if dtype.kind not in "fiub" or value.kind != "number":
        graph.refuse(f"converts a column of {value.kind}s to {dtype}")
    return graph.compute("astype", value, dtype=dtype)


def to_numeric(graph: Graph, value: Value, errors: str = "raise") -> Value:
    if value.kind == "number":
        return value
    if errors not in ("raise", "coerce") or not pandas_reads_numbers_exactly():
        graph.refuse("reads numbers from text")
    return _from_text(graph, value, "pandas", errors == "coerce")


def _from_text(graph: Graph, value: Value, library: str, coerces: bool) -> Value:
    if value.column is None or value.kind != "label":
        graph.refuse("reads numbers from text that is not an unchanged input column")
    nulls = [""] * (library == "pandas")
    node = graph.add("parse", values=[value.column, library, coerces, False, *nulls])
    return Value(node, "number", FLOAT)


def _as_text(graph: Graph, value: Value, dtype: Any) -> Value:
    if value.kind == "label" or value.labels is not None or value.dtype == BOOLEAN:
        if value.labels is None and value.dtype.kind not in "OUTb":
            graph.refuse(f"converts a column of dtype {value.dtype} to text")
        if value.kind == "number" and value.dtype.kind in "iu" and not value.is_category:
            return Value(graph.add("text", value.node), "label", OBJECT)
        return graph.tabulate(value, [], lambda series: series.astype(dtype))
    if value.kind != "number" or value.dtype.kind not in "iu":
        graph.refuse(f"converts a column of dtype {value.dtype} to text")
    return Value(graph.add("text", value.node), "label", OBJECT)


def to_datetime(
    graph: Graph, value: Value, errors: str = "raise", format: str | None = None, utc: bool = False
) -> Value:
    if value.column is not None and (value.kind == "label" or (value.kind == "date" and utc)):
        if format == "mixed" or errors not in ("raise", "coerce"):
            graph.refuse("guesses the form of each date")
        form = None if format == "ISO8601" else format
        reader = DateReader(form, "optional" if utc else "refused", errors == "coerce")
        return read_dates(graph, value.column, reader)
    if value.kind != "date":
        graph.refuse("makes dates from something other than an input column of text")
    return value
