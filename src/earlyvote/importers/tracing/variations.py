"""Verifying a traced step against its transformer, on the example and on awkward variants of it."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from earlyvote.importers.graphs.graph import UntraceableError
from earlyvote.importers.verification.record import RefusedRowsError, asking_original
from earlyvote.importers.verification.steps import are_equal
from earlyvote.inputs.column import Column
from earlyvote.inputs.frames import split_columns
from earlyvote.inputs.numbers import CellError, is_missing
from earlyvote.model.steps.base import Step
from earlyvote.model.steps.expressions import Expressions
from earlyvote.model.steps.nodes import READERS

_ROWS, _MOST_TRIED_ALONE = 200, 24
_DATES = [
    "2024-02-29T23:59:59",
    "2021-01-03",
    "2020-12-31T12:00:00",
    "1969-12-31T06:30:00",
    "2023-04-01",
]


def check_trace(step: Expressions, original: Step, X: Any) -> None:
    """Raise `UntraceableError` unless both steps give the same output, bit for bit."""
    try:
        _compare(step, original, X, checks_dtypes=True)
    except CellError as error:
        raise UntraceableError(f"would refuse a row of the example if traced ({error})") from None
    random = np.random.default_rng(0)
    X = _take(X, np.resize(np.arange(len(X)), max(len(X), _ROWS)))
    for changes in _variations(step, split_columns(X), random):
        if changes and not _is_comparable(step, original, _changed(X, changes, random)):
            # One column's values may be refused, which must not hide the other columns.
            for place in random.permutation(list(changes))[:_MOST_TRIED_ALONE].tolist():
                _is_comparable(step, original, _changed(X, {place: changes[place]}, random))


def _is_comparable(step: Step, original: Step, X: Any) -> bool:
    try:
        _compare(step, original, X, checks_dtypes=False)
    except (RefusedRowsError, CellError):
        return False
    return True


def _compare(step: Step, original: Step, X: Any, checks_dtypes: bool) -> None:
    with asking_original():
        theirs = original.transform(copy.deepcopy(X))  # It may modify X.
    ours = step.transform(X)
    names = [list(getattr(table, "columns", ())) for table in (ours, theirs)]
    if ours.shape != getattr(theirs, "shape", None) or names[0] != names[1]:
        raise UntraceableError("returns other rows or columns for other values")
    for place, pair in enumerate(zip(split_columns(ours), split_columns(theirs), strict=True)):
        cells = (column.cells().astype(object) for column in pair)
        if not are_equal(*cells) or (checks_dtypes and len(set(map(_precision_of, pair))) > 1):
            name = names[0][place] if names[0] else place
            raise UntraceableError(f"computes the column {name!r} in a way that tracing misses")


def _precision_of(column: Column) -> str:
    """Return what later steps can tell of a column's dtype, if its values are the same."""
    is_narrow = column.type_name in ("float16", "float32")
    return column.type_name if is_narrow else "category" if column.kind == "category" else ""


def _variations(
    step: Expressions, columns: list[Column], random: Generator
) -> Iterator[dict[int, list[Any]]]:
    """Yield sets of changes. Each has some new values for the columns that the step computes on."""
    used = {place for node in step.nodes for place in node.inputs}
    used |= {result.node for result in step.results if step.nodes[result.node].op != "cells"}
    read = {
        n.values[0]: n.op for place, n in enumerate(step.nodes) if n.op in READERS and place in used
    }
    constants = [value for node in step.nodes if node.op not in READERS for value in node.values]
    texts = [value for value in constants if isinstance(value, str)]
    numbers = [v for v in constants if isinstance(v, int | float) and abs(v) < 1e15]
    ordinary, odd, missing = (dict[int, list[Any]]() for _ in range(3))
    for place, op in read.items():
        if op == "number":
            seen = random.choice(columns[place].numbers(np.float64), 8).astype(float)
            ordinary[place], odd[place] = [*numbers, 0, 1], [*-seen, *seen * 7.3, -1, np.inf]
        elif op == "cells":
            ordinary[place], odd[place] = texts, ["(unknown)"]
        elif op == "date" and columns[place].kind == "other":
            ordinary[place] = list(np.array(_DATES, "M8[s]"))
        if op != "flag":
            missing[place] = [np.nan]
    for changes in (ordinary, odd, missing):
        yield {place: values for place, values in changes.items() if values}


def _take(X: Any, rows: Any) -> Any:
    return X[rows] if isinstance(X, np.ndarray) else X.take(rows).reset_index(drop=True)


def _changed(X: Any, changes: dict[int, list[Any]], random: Generator) -> Any:
    """Return a copy of ``X`` in which a third of each changed column's cells have a new value."""
    has_gaps = any(is_missing(values[0]) for values in changes.values())
    if isinstance(X, np.ndarray):
        X = X.astype(np.float64 if has_gaps and X.dtype.kind in "iu" else X.dtype)
    else:
        X = X.copy()
    for place, values in changes.items():
        rows = np.flatnonzero(random.random(len(X)) < 1 / 3)
        new = np.fromiter(values, object)[random.integers(len(values), size=len(rows))]
        if isinstance(X, np.ndarray):
            X[rows, place] = _fitted(new, X.dtype)
        else:
            X.isetitem(place, _with_cells(X.iloc[:, place], rows, new))
    return X


def _fitted(values: Any, dtype: Any) -> Any:
    """Bring numbers into the range of an integer dtype."""
    if dtype.kind not in "iu":
        return values
    limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    whole = np.nan_to_num(values.astype(float), posinf=0).clip(
        max(limits.min, -1e9), min(limits.max, 1e9)
    )
    return whole.astype(np.int64)


def _with_cells(series: Any, rows: Any, new: Any) -> Any:
    import pandas

    cells, dtype = series.to_numpy(object, copy=True), series.dtype
    if len(new) and is_missing(new[0]):
        gaps = [cell for cell in cells if is_missing(cell)]
        cells[rows] = gaps[0] if gaps else np.nan  # As the example spells it.
        dtype = np.float64 if isinstance(dtype, np.dtype) and dtype.kind in "iu" else dtype
    elif (zone := getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)) is not None:
        cells[rows] = [pandas.Timestamp(time, tz=zone) for time in new]
    else:
        cells[rows] = _fitted(new, dtype)
    if hasattr(dtype, "categories"):
        known = dict.fromkeys(c for c in (*dtype.categories, *cells) if not is_missing(c))
        dtype = pandas.CategoricalDtype(list(known), dtype.ordered)
    return pandas.Series(cells.tolist(), series.index, dtype)
