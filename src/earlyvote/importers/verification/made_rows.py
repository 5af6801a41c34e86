"""Putting made values into tables, in the containers that an original may accept."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from earlyvote.importers.verification.cells import Cells, any_numbers, each_in_turn
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.support.aliases import RowsLike
from earlyvote.support.extras import has_pandas

MOST_DENSE_COLUMNS = 4096
_GUESSED_CATEGORIES = [*map(str, range(32)), *"abcdefABCDEF"]
"""CatBoost keeps only hashes of its categories. These common ones may be among them."""


def made_tables(
    specs: Sequence[ColumnSpec], cells: Cells, n_rows: int, random: Generator, has_steps: bool
) -> Iterator[Iterable[RowsLike]]:
    """Yield, for each kind of container, the tables to try. The likeliest container comes first.

    Each table has plainer values than the one before, since the original may refuse awkward ones.
    """
    if len(specs) > MOST_DENSE_COLUMNS and all(v.dtype != object for v in cells.values()):
        yield [_as_sparse(len(specs), cells, n_rows)]
        n_dense = min(n_rows, max(2, 32 * MOST_DENSE_COLUMNS // len(specs)))
        yield [_as_sparse(len(specs), cells, n_dense).toarray()]
        return
    columns = [_complete(spec, cells.get(p), n_rows, random) for p, spec in enumerate(specs)]
    makers: list[Callable[[Sequence[ColumnSpec], list[NDArray[Any]]], RowsLike]] = [_as_array]
    is_named, is_typed = specs[0].name is not None, any(spec.typed for spec in specs)
    if (is_named or is_typed) and has_pandas():
        # Importing pandas takes longer than the whole check, so try an array first if possible.
        is_first = is_typed or has_steps or "pandas" in sys.modules
        makers.insert(0 if is_first else 1, _as_frame)
        if any(spec.values and not spec.typed for spec in specs):
            makers.append(_as_typed_frame)
    if is_named and has_steps and "polars" in sys.modules:  # skrub takes only its fit's library.
        makers.append(_as_polars)
    for make in makers:
        yield map(partial(make, specs), _simplified(specs, columns, random))


def _complete(
    spec: ColumnSpec, values: NDArray[Any] | None, n_rows: int, random: Generator
) -> NDArray[Any]:
    if spec.known_hashes is not None and (values is None or values.dtype != object):
        return each_in_turn(_GUESSED_CATEGORIES, n_rows, random)
    if spec.values and (values is None or values.dtype != object):
        return each_in_turn(spec.values, n_rows, random)
    if values is None:
        return any_numbers(n_rows, random)
    if spec.knows_nat:
        spelled = (spec.blanks.spell(v, "object") if is_missing(v) else v for v in values.tolist())
        return np.fromiter(spelled, object, n_rows)
    return np.where(values != values, None, values) if spec.blank_is_none else values  # type: ignore[call-overload]


def _simplified(
    specs: Sequence[ColumnSpec], columns: list[NDArray[Any]], random: Generator
) -> Iterator[list[NDArray[Any]]]:
    n_rows = len(columns[0])
    known = [
        each_in_turn(spec.values, n_rows, random) if spec.values else values
        for spec, values in zip(specs, columns, strict=True)
    ]
    whole = [own if own.dtype == object else np.nan_to_num(own, nan=0.5) for own in known]
    small = [own if own.dtype == object else random.uniform(0.1, 0.9, n_rows) for own in known]
    for table in (columns, whole, small):
        yield (as_floats := list(map(_typed, table)))
        if any(ours is not theirs for ours, theirs in zip(as_floats, table, strict=True)):
            yield table  # An encoder that was fitted on objects refuses floats.


def _as_sparse(n_columns: int, cells: Cells, n_rows: int) -> Any:
    from scipy.sparse import csr_matrix

    columns = np.array(sorted(cells), np.int32)
    table = np.array([cells[column][:n_rows] for column in columns.tolist()]).reshape(-1, n_rows).T
    # Leave NaN cells out, since releases differ in how they read NaN in a sparse row.
    rows, places = np.nonzero(~np.isnan(table))
    return csr_matrix((table[rows, places], (rows, columns[places])), (n_rows, n_columns))


def _as_array(specs: Sequence[ColumnSpec], columns: list[NDArray[Any]]) -> NDArray[Any]:
    """Return an array. Columns that need a categorical dtype hold their codes instead."""
    pairs = zip(specs, columns, strict=True)
    return np.column_stack([_codes(own, spec) if spec.typed else own for spec, own in pairs])


def _codes(values: NDArray[Any], spec: ColumnSpec) -> NDArray[np.float64]:
    codes = {value: code for code, value in enumerate(spec.values)}
    return np.array([codes.get(value, np.nan) for value in values.tolist()], np.float64)


def _typed(values: NDArray[Any]) -> NDArray[Any]:
    """Return categories that are all small numbers as floats, as an array would hold them."""
    if values.dtype == object and all(
        type(value) is float or (type(value) is int and abs(value) < 2**24) for value in values
    ):
        return values.astype(np.float64)
    return values


def _as_typed_frame(specs: Sequence[ColumnSpec], columns: list[NDArray[Any]]) -> Any:
    """Return a frame with categorical dtypes, which a later model in a combination may need."""
    return _as_frame([spec._replace(typed=bool(spec.values)) for spec in specs], columns)


def _as_polars(specs: Sequence[ColumnSpec], columns: list[NDArray[Any]]) -> Any:
    import polars

    cells = ([None if is_missing(cell) else cell for cell in own.tolist()] for own in columns)
    pairs = zip(specs, cells, strict=True)
    return polars.DataFrame([polars.Series(spec.name, own, strict=False) for spec, own in pairs])


def _as_frame(specs: Sequence[ColumnSpec], columns: list[NDArray[Any]]) -> Any:
    import pandas

    series = {}
    for place, (spec, values) in enumerate(zip(specs, columns, strict=True)):
        if spec.typed:
            codes = np.nan_to_num(_codes(values, spec), nan=-1).astype(np.intp)
            # pandas's string dtype would refuse a name that is not valid UTF-8.
            dtype = object if any(isinstance(value, str) for value in spec.values) else None
            names = pandas.Index(list(spec.values), dtype, tupleize_cols=False)
            series[place] = pandas.Categorical.from_codes(codes, names)
        else:  # With an explicit dtype, pandas keeps None and NaN apart.
            is_object = values.dtype == object
            series[place] = pandas.Series(values, dtype=object) if is_object else values
    frame = pandas.DataFrame(series)
    if specs[0].name is not None:
        frame.columns = [spec.name for spec in specs]
    return frame
