"""Converting *requests* to a table. A request is one row: a dict, or a list that holds text."""

import datetime
from collections.abc import Callable, Hashable, Mapping, Sequence
from decimal import Decimal
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.cell_types import as_python, is_blank
from earlyvote.inputs.clean import clean
from earlyvote.inputs.containers import Columns, is_sparse
from earlyvote.inputs.names import stored_by_position
from earlyvote.inputs.numbers import Cell, CellError, is_null, locator, to_floats
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.support.extras import has_pandas

_NUMBERS = int, float, Decimal, np.integer, np.floating, np.bool_
_TIMES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64


class Requests(NamedTuple):
    rows: Sequence[Any]
    by_name: bool
    """Whether the rows are dicts. Otherwise they are lists."""


def as_dicts(X: object) -> Requests | None:
    # SciPy's DOK matrix is a Mapping.
    if type(X) is dict or (isinstance(X, Mapping) and not is_sparse(X)):
        return Requests((X,), True)
    is_many = isinstance(X, list | tuple) and len(X) > 0 and isinstance(X[0], Mapping)
    return Requests(X, True) if is_many else None  # type: ignore[arg-type]


class ValueLists:
    """Decides whether list rows hold category values or category codes.

    XGBoost and LightGBM read the numbers in a list as codes. So a row counts as values only if it
    contains text or a time, or has None where its text would be. Each row is classified on its own,
    and a batch that mixes both forms is refused.
    """

    def __init__(self, specs: Sequence[ColumnSpec]) -> None:
        self._specs = specs
        types = [set(map(type, spec.values)) for spec in specs]
        types = [{kind for kind in own if not issubclass(kind, _NUMBERS)} for own in types]
        self._text_columns = [place for place, own in enumerate(types) if own]
        self._number_columns = [p for p, own in enumerate(types) if specs[p].values and not own]
        self._value_types = (str, *_TIMES, *set().union(*types))

    def hold_values(self, X: Any) -> bool:
        """Whether ``X`` is a list of rows that hold category values, and not codes."""
        if not (isinstance(X, list | tuple) and all(isinstance(row, list | tuple) for row in X)):
            return False
        forms = list(map(self._form_of, X))
        if "values" not in forms:
            return False
        if "codes" in forms:
            raise ValueError(
                f"Row {forms.index('values')} of X holds the values of categories, but row "
                f"{forms.index('codes')} holds numbers alone, which are their codes. Give all rows "
                "in one form: write None, and not NaN, for missing text among values, and NaN "
                "among codes. Dictionaries and data frames always hold values."
            )
        return True

    def _form_of(self, row: Sequence[Any]) -> Literal["values", "codes", "either"]:
        for cell in row:
            if isinstance(cell, self._value_types):
                return "values"
        if len(row) != len(self._specs):  # The reader will raise the error.
            return "either"
        texts = [row[place] for place in self._text_columns]
        if not all(map(is_blank, texts)):
            return "codes"
        if all(_is_own_code(row[p], self._specs[p].values) for p in self._number_columns):
            return "either"
        return "values" if any(map(is_null, texts)) else "codes"


def _is_own_code(cell: Any, values: Sequence[Hashable]) -> bool:
    """Whether a cell means the same as a value and as a code."""
    if is_blank(cell):
        return True
    if isinstance(cell, Decimal) and cell.is_nan():  # Comparing it would raise.
        return True
    is_code = isinstance(cell, _NUMBERS) and 0 <= cell < len(values)
    return bool(is_code and values[int(cell)] == cell)


def find_keys(row: Any, by_name: bool, specs: Sequence[ColumnSpec], respells: bool) -> list[Any]:
    """Return the key or index under which a row holds each column.

    ``respells`` says that the model's library changed the names: see `Schema.respells`.
    """
    if not by_name:
        return list(range(len(specs)))
    spelled = {stored_by_position(key): key for key in row} if respells else {}
    return [spec.name if spec.name in row else spelled.get(spec.name, spec.name) for spec in specs]  # type: ignore[arg-type]


def picker(keys: list[Any]) -> Callable[[Any], Sequence[Any]]:
    """Return a function that takes the cells under ``keys`` from a row."""
    return itemgetter(*keys) if len(keys) > 1 else lambda row: [row[key] for key in keys]


def read_requests(requests: Requests, specs: Sequence[ColumnSpec], respells: bool) -> Columns:
    """Return the requests as a table.

    A column's dtype may depend on all its cells, which makes no difference to converted steps. For
    foreign code, `compiler.dicts` first groups the rows by their cells' types.
    """
    if requests.by_name and not (specs and specs[0].name is not None):
        raise ValueError(
            "X holds a dictionary, but this model was fitted without column names. Give each row "
            "as a list, in the order of the training columns."
        )
    table = [
        _read_row(row, place, requests.by_name, specs, respells)
        for place, row in enumerate(requests.rows)
    ]
    names: list[Hashable] = [p if spec.name is None else spec.name for p, spec in enumerate(specs)]
    by_column = enumerate(zip(specs, zip(*table, strict=True), strict=True))
    return Columns(names, [_read_column(cells, spec, p, names) for p, (spec, cells) in by_column])


def _read_row(
    row: Any, place: int, by_name: bool, specs: Sequence[ColumnSpec], respells: bool
) -> list[Any]:
    if by_name and not isinstance(row, Mapping):
        raise ValueError(
            f"Row {place} of X is a {type(row).__name__}, but row 0 is a dictionary. Give all "
            "rows in one form."
        )
    if not by_name and len(row) != len(specs):
        raise ValueError(
            f"Row {place} of X has {len(row)} values, but the model is expecting {len(specs)}. "
            "Pass the columns that it was fitted on."
        )
    pairs = list(zip(find_keys(row, by_name, specs, respells), specs, strict=True))
    # Check the keys first, since a defaultdict would invent the values that it lacks.
    if by_name and (absent := [k for k, spec in pairs if spec.kind != "unused" and k not in row]):
        listed = ", ".join(map(repr, absent[:5])) + ", ..." * (len(absent) > 5)
        raise ValueError(
            f"Row {place} of X lacks the key{'s' * (len(absent) > 1)} {listed}. Give every column "
            "that the model was fitted on, with None where its value is missing."
        )
    return [np.nan if spec.kind == "unused" else row[key] for key, spec in pairs]


def _read_column(
    given: Sequence[Any], spec: ColumnSpec, place: int, names: list[Hashable]
) -> NDArray[Any]:
    cells = np.empty(len(given), object)
    for row, cell in enumerate(given):
        if is_null(cell):
            cell = spec.blanks.spell(cell, "object")
        elif spec.kind != "unknown" and (np.ndim(cell) or not isinstance(cell, Hashable)):
            raise CellError(
                "In X,",
                Cell(row, place, names[place]),
                f" holds a {type(cell).__name__}. A dictionary is one row, with one value for each "
                "key. For several rows, pass a list of dictionaries or a data frame.",
            )
        cells[row] = as_python(cell)
    if spec.knows_none or spec.is_text:  # Only the object dtype keeps None and NaN distinct.
        return cells
    if spec.kind == "number":
        return to_floats(cells[:, None], np.float64, locator(names, 0, place))[:, 0]
    if spec.known_hashes is not None:  # CatBoost accepts an integer as a category, but no float.
        return cells
    if spec.kind == "unknown" and all(isinstance(cell, bool) for cell in cells):
        return cells.astype(bool)
    if spec.kind == "unknown" and all(type(cell) is int and abs(cell) < 2**63 for cell in cells):
        return cells.astype(np.int64)
    is_exact = (isinstance(c, int | float) and not 2**53 <= abs(c) < np.inf for c in cells)
    # pandas does not find 0.0 among the categories False and True.
    are_labels = spec.typed or any(isinstance(value, str | bool) for value in spec.values)
    return cells.astype(np.float64) if not are_labels and all(is_exact) else cells


def as_pandas(table: Columns, specs: Sequence[ColumnSpec], infers_times: bool = True) -> Any:
    """Return the table as a pandas frame, for foreign code. Without pandas, return it unchanged."""
    if not has_pandas():
        return table
    import pandas

    series = []
    for column, spec in zip(table.columns, specs, strict=True):
        is_open = infers_times and spec.kind == "unknown" and column.dtype == object
        if is_open and any(isinstance(cell, _TIMES) for cell in column):
            series.append(pandas.Series(column.tolist()))
        else:  # With an explicit dtype, pandas keeps None and NaN distinct.
            series.append(pandas.Series(column, dtype=column.dtype))
    return clean(pandas.DataFrame(dict(zip(table.column_names, series, strict=True))), specs)
