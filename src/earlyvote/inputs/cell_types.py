"""Choosing the dtype in which a dict's cell is passed to foreign code.

Foreign code, such as a custom transformer, may treat 2 and 2.0 differently. So a cell's dtype
depends only on that cell and on its column's dtype in the example, never on the other rows. Dtypes
are given by their pandas names.
"""

import datetime
from collections.abc import Collection, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.numbers import is_nat, is_null
from earlyvote.support.extras import has_pandas

FLOAT, INTEGER, OBJECT = "float64", "int64", "object"
OBJECT_OR_NONE = "object or None"
"""The object dtype, with None instead of NaN for a missing cell."""
_TIME_PREFIXES = "datetime64", "timedelta64", "period"
_time_types: dict[tuple[Any, ...], str] = {}
_MOST_TIME_TYPES = 256


def types_in(X: object) -> dict[str, str]:
    """Return each column's dtype by name, or nothing unless ``X`` is a frame with text names.

    The result holds none of the frame's values, so it is safe to store with the model.
    """
    if (frame := as_frame(X)) is None or not all(isinstance(name, str) for name in frame.names):
        return {}
    return dict(zip(map(str, frame.names), map(_type_of_column, frame.columns), strict=True))


def _type_of_column(column: Column) -> str:
    if column.has_pandas_codes:  # The categories are user data, so keep only their dtype.
        return _type_of_column(Column(column.native.cat.categories.to_series()))
    if column.is_pandas and not hasattr(column.native.dtype, "pyarrow_dtype"):
        name = str(column.native.dtype.name)
        if name in ("str", "string") or name.startswith(_TIME_PREFIXES):
            return name
        if name.startswith("Sparse"):
            return _type_of_column(Column(column.native.sparse.to_dense()))
        if column.kind in NUMBER_KINDS:
            return name
    elif column.kind == "boolean":
        return "bool"
    elif column.kind in NUMBER_KINDS:
        return column.type_name if column.type_name in np.sctypeDict else INTEGER
    elif column.type_name in ("datetime", "duration"):
        return shared_type({type_of(cell) for cell in column.part(0, 400).cells()} - {FLOAT})
    blanks = [cell for cell in column.part(0, 10_000).cells() if is_blank(cell)]
    return OBJECT_OR_NONE if blanks and all(cell is None for cell in blanks) else OBJECT


def is_blank(cell: object) -> bool:
    """Whether a cell is None, pandas's NA, a float NaN or NaT.

    Unlike `numbers.is_missing`, this accepts any object, even an array, and does not count other
    values that differ from themselves, such as ``Decimal("NaN")``. Foreign code gets those as they
    are.
    """
    if isinstance(cell, float | np.floating):
        return bool(cell != cell)
    return is_null(cell) or is_nat(cell)


def is_time(name: str) -> bool:
    return name.startswith(_TIME_PREFIXES)


def type_of(cell: Any, fitted: str | None = None) -> str:
    """Return the example's dtype, ``fitted``, if it can hold the cell, or else the cell's own."""
    if fitted is not None and _can_hold(fitted, cell):
        return fitted
    if isinstance(cell, float | np.floating) or is_null(cell):
        return FLOAT
    if isinstance(cell, bool | np.bool_):
        return "bool"
    if _is_datetime(cell) or _is_duration(cell) or is_instance(cell, "pandas", "Period"):
        return _type_of_time(cell)
    return INTEGER if isinstance(cell, int | np.integer) and abs(int(cell)) < 2**63 else OBJECT


def _can_hold(fitted: str, cell: Any) -> bool:
    if fitted in (OBJECT, OBJECT_OR_NONE):
        return True
    if is_blank(cell):
        return fitted != "bool" and not fitted.startswith(("int", "uint"))
    if fitted in ("str", "string"):
        return isinstance(cell, str)
    if fitted.startswith("datetime64"):
        has_zone = getattr(cell, "tzinfo", None) is not None
        return (_is_datetime(cell) or type(cell) is datetime.date) and has_zone == ("," in fitted)
    if is_time(fitted):
        return _is_duration(cell) if fitted.startswith("timedelta64") else type_of(cell) == fitted
    if not isinstance(cell, int | float | Decimal | np.number | np.bool_) or _is_duration(cell):
        return False
    number = cell.item() if isinstance(cell, np.generic) else cell
    least, most, is_whole = _range_of(fitted)
    return bool(number == number and least <= number <= most and not (is_whole and number % 1))


@lru_cache(64)
def _range_of(name: str) -> tuple[float, float, bool]:
    """Return a numeric dtype's minimum and maximum, and whether it holds only whole numbers."""
    if name in ("bool", "boolean"):
        return 0, 1, True
    dtype = np.dtype(name.lower())  # pandas's nullable dtypes begin with a capital.
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max), False
    return np.iinfo(dtype).min, np.iinfo(dtype).max, True


def _is_datetime(cell: object) -> bool:
    return isinstance(cell, datetime.datetime | np.datetime64)


def _is_duration(cell: object) -> bool:
    return isinstance(cell, datetime.timedelta | np.timedelta64)


def _type_of_time(cell: Any) -> str:
    """Return the dtype that pandas infers for a time. Asking pandas is slow, so this is cached."""
    details = (str(getattr(cell, name, "")) for name in ("tzinfo", "unit", "dtype", "freqstr"))
    if (name := _time_types.get(key := (type(cell), *details))) is not None:
        return name
    if not has_pandas():
        return OBJECT
    import pandas

    name = str(pandas.Series([cell]).dtype)
    if len(_time_types) < _MOST_TIME_TYPES:
        _time_types[key] = name
    return name


def shared_type(types: Collection[str]) -> str:
    """Return one dtype that can hold cells of all ``types``. A missing cell's type is `FLOAT`."""
    if len(types) == 1:
        return next(iter(types))
    if types and all(name.lower().startswith(("int", "uint", "float", "bool")) for name in types):
        return FLOAT
    return OBJECT


def make_column(cells: Sequence[Any], name: str) -> Any:
    """Return the cells as a NumPy array, or as a pandas array if only pandas has the dtype."""
    blank = None if name == OBJECT_OR_NONE else np.nan
    plain = (blank if is_blank(cell) else as_python(cell) for cell in cells)
    objects = np.fromiter(plain, object, len(cells))
    if name in (OBJECT, OBJECT_OR_NONE):
        return objects
    if name.startswith(("int", "uint", "float")) or name == "bool":
        return objects.astype(name)
    if not has_pandas():
        return objects
    import pandas

    if is_time(name):
        # Let pandas infer the dtype first, since it cannot parse every time zone's name.
        times = pandas.Series([pandas.NaT if is_blank(cell) else cell for cell in cells])
        return times.array if str(times.dtype) == name else _as_times(times, name)
    convert = str if name in ("str", "string") else float if name.startswith("Float") else int
    return pandas.array([None if is_blank(cell) else convert(cell) for cell in cells], name)


def _as_times(times: Any, name: str) -> Any:
    import pandas

    if name.startswith("datetime64"):
        return pandas.to_datetime(times, utc="," in name).astype(name).array
    return pandas.array(times.tolist(), name)


def as_python(cell: Any) -> Any:
    """Convert a NumPy number or string to Python's. Times stay, or they would become integers."""
    is_plain = isinstance(cell, np.number | np.bool_ | np.str_) and not _is_duration(cell)
    return cell.item() if is_plain else cell
