"""The forms in which dicts can be passed to foreign code, such as a custom transformer.

Foreign code does not say what input it was fitted on, so the forms are tried in turn, most likely
first. It may treat 2 and 2.0 differently, so dicts share a frame only if each would get the same
dtypes on its own.
"""

import datetime
import importlib.util
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.cell_types import (
    FLOAT,
    INTEGER,
    OBJECT,
    is_blank,
    is_time,
    make_column,
    shared_type,
    type_of,
    types_in,
)
from earlyvote.inputs.containers import Columns
from earlyvote.inputs.requests import Requests, as_pandas, read_requests
from earlyvote.inputs.schema import UNKNOWN, ColumnSpec, with_names
from earlyvote.model.model import Model
from earlyvote.model.steps.base import Step, wants_of
from earlyvote.model.steps.foreign import inner_estimators


class Group(NamedTuple):
    """Dicts from one batch that are passed to the foreign code together."""

    given: Any
    """The user's own container, if the group is the whole batch. Otherwise a list."""
    rows: Sequence[Any]
    places: NDArray[np.intp]
    keys: Sequence[Any]
    """The keys of the batch's first dict."""
    seen: Mapping[Any, str]
    """The dtypes of the batch's text and time columns, for a group that has only missing cells."""

    @classmethod
    def whole(cls, X: Any) -> "Group":
        """Make one group of a single dict, or of a sequence of dicts."""
        rows = (X,) if isinstance(X, Mapping) else X
        return cls(X, rows, np.arange(len(rows)), list(rows[0]), {})

    def part(self, places: Sequence[int]) -> "Group":
        rows = [self.rows[place] for place in places]
        return self._replace(given=rows, rows=rows, places=self.places[list(places)])


class Form(NamedTuple):
    rows: Any
    depends_on_batch: bool = False
    """Whether a row might not get these dtypes alone.

    For example, integers become floats if the code fails on them, and one row can cause that.
    """


def split_by_types(whole: Group, names: Collection[Any], fitted: Mapping[str, str]) -> list[Group]:
    """Group the dicts by their cells' dtypes under ``names``.

    ``fitted`` has the example's dtypes.
    """
    if len(whole.rows) == 1 or not all(isinstance(row, Mapping) for row in whole.rows):
        return [whole]
    by_column, seen = [], {}
    for name in names:
        if all(name in row for row in whole.rows):
            types = [type_of(row[name], fitted.get(name)) for row in whole.rows]
            if len(distinct := set(types)) > 1:
                by_column.append(types)
                seen[name] = shared_type(distinct - {FLOAT})
    found: dict[tuple[str, ...], list[int]] = {}
    for place, signature in enumerate(zip(*by_column, strict=True)):
        found.setdefault(signature, []).append(place)
    seen = {name: own for name, own in seen.items() if own == OBJECT or is_time(own)}
    return [whole._replace(seen=seen).part(places) for places in found.values()] or [whole]


def holds_columns(X: object) -> bool:
    """Whether ``X`` is a dict with a whole column for each key, and therefore not a single row."""
    is_column = lambda value: hasattr(value, "__len__") and not isinstance(value, str | bytes)  # noqa: E731
    return isinstance(X, Mapping) and all(map(is_column, X.values()))


def takes_dicts(steps: Sequence[Step]) -> bool:
    """Whether the first step's tags say that it takes dicts, as a ``DictVectorizer``'s do."""
    if not steps:
        return False
    # Already loaded, since the model is a scikit-learn pipeline.
    from sklearn.utils import get_tags

    transformer = getattr(steps[0], "transformer", None)
    return hasattr(transformer, "__sklearn_tags__") and get_tags(transformer).input_tags.dict


def later_columns(steps: Sequence[Step], last: Sequence[ColumnSpec]) -> dict[Any, ColumnSpec]:
    """Return the specs, by name, of the first later step that has column names, or else ``last``.

    The first step is skipped, and ``last`` are the scorer's specs. A custom step mostly passes its
    columns on under the same names. So the result hints at the order of its input columns, and at
    which of them hold categories.
    """
    later = list(last)
    for place, step in enumerate(steps[1:], 1):
        if step.schema.names:
            unnamed = [spec._replace(name=None) for spec in last] or [UNKNOWN] * steps[-1].width
            later = with_names(wants_of(steps[place:], unnamed), step.schema.names)
            break
    return {spec.name: spec for spec in later if spec.name is not None}


def recorded_types(model: Model) -> dict[str, str]:
    """Return the training dtypes that the foreign code stored, as category_encoders does.

    They stand in for those of an example. An earlier step without such a record may have changed
    the dtypes. Only "string" is kept then, since its missing value, pandas's NA, is not NaN.
    """
    parts = (part for step in model.steps for part in step.parts())
    chains: list[Any] = [[getattr(part, "transformer", None) for part in parts]]
    members = getattr(getattr(model.scorer, "ensemble", None), "members", ())
    for owner in (*members, getattr(model.scorer, "last", None)):
        chains.append([*chains[0], getattr(owner, "model", None)])
    found: dict[str, str] = {}
    for chain in chains:
        sees_input = True
        for estimator in _innermost(chain):
            own = _types_stored_by(estimator)
            found = {name: own[name] for name in own if sees_input or own[name] == "string"} | found
            sees_input &= bool(own)
    return found


def _innermost(estimators: Sequence[Any]) -> Iterator[Any]:
    """Yield the estimators in order, with each pipeline or union replaced by its parts."""
    for estimator in estimators:
        is_standard = type(estimator).__module__.startswith(("sklearn.", "imblearn."))
        if is_standard and (inner := inner_estimators(estimator)):
            yield from _innermost(inner)
        elif not (estimator is None or isinstance(estimator, str)):
            yield estimator


def _types_stored_by(estimator: Any) -> dict[str, str]:
    libraries = (kind.__module__.partition(".")[0] for kind in type(estimator).__mro__)
    if "category_encoders" not in libraries or not hasattr(estimator, "feature_dtypes_in_"):
        return {}
    import pandas  # Already loaded, by category_encoders.

    pairs = zip(estimator.feature_names_in_, estimator.feature_dtypes_in_, strict=True)
    return types_in(pandas.DataFrame({name: pandas.Series(dtype=dtype) for name, dtype in pairs}))


def guess_columns(keys: Sequence[Any], later: Collection[Any]) -> Iterator[list[ColumnSpec]]:
    """Yield guesses at the columns that a first step without names was fitted on.

    Keys that are among the ``later`` names are put in that order. The other keys keep their
    positions in the first guess, and are dropped as unknown to the model in the second.
    """
    known = [name for name in later if name in keys]
    in_order = iter(known)
    yield [UNKNOWN._replace(name=next(in_order) if key in later else key) for key in keys]
    if 0 < len(known) < len(keys):
        yield [UNKNOWN._replace(name=name) for name in known]


def frames_for(
    group: Group,
    specs: Sequence[ColumnSpec],
    names: Collection[Any],
    fitted: Mapping[str, str],
    later: Mapping[Any, ColumnSpec],
) -> Iterator[Form]:
    """Yield the frames that a group of dicts may stand for, most likely first.

    ``names`` is `InputSpec.untyped_names`, ``later`` comes from `later_columns`, and ``fitted`` has
    the example's dtypes.
    """
    table = read_requests(Requests(group.rows, by_name=True), specs, respells=False)
    cells = {name: [row[name] for row in group.rows] for name in names}
    # If a converted step learned None in a column, keep that spelling of its missing cells.
    kept = {spec.name for spec in specs if spec.knows_none}
    tables = []
    for types, depends_on_batch in _candidate_types(cells, fitted, group.seen, later):
        columns = [
            make_column(cells[name], types[name]) if name in types and name not in kept else column
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        frame = as_pandas(Columns(table.column_names, columns), specs, infers_times=False)
        yield Form(frame, depends_on_batch)
        if not depends_on_batch:
            tables.append(Columns(table.column_names, columns))
    if importlib.util.find_spec("polars"):
        yield from (Form(_as_polars(table)) for table in tables)


def _candidate_types(
    cells: Mapping[Any, Sequence[Any]],
    fitted: Mapping[str, str],
    seen: Mapping[Any, str],
    later: Mapping[Any, ColumnSpec],
) -> Iterator[tuple[dict[Any, str], bool]]:
    """Yield each guess at the columns' dtypes, with its `Form.depends_on_batch`.

    Dtypes that are known from the example are not varied.
    """
    own: dict[Any, str] = {}
    blank, whole, days = [], [], []
    for name, column in cells.items():
        present = [cell for cell in column if not is_blank(cell)]
        own[name] = shared_type({type_of(cell, fitted.get(name)) for cell in column})
        if own[name] == OBJECT and present:  # A time column can hold missing values too.
            alone = shared_type({type_of(cell, fitted.get(name)) for cell in present})
            own[name] = alone if is_time(alone) else OBJECT
        known = later.get(name, UNKNOWN).values
        if name in fitted:
            continue
        if not present and own[name] == FLOAT:
            blank.append(name)
            own[name] = OBJECT if any(isinstance(value, str) for value in known) else FLOAT
        elif own[name] == INTEGER and not known:
            whole.append(name)
        elif present and all(type(cell) is datetime.date for cell in present):
            days.append(name)
    # A missing cell does not show its column's dtype, and JSON writes 2.0 as 2.
    for_blanks = [{}, dict.fromkeys(blank, OBJECT), {n: seen[n] for n in blank if n in seen}]
    for_days = [{}, dict.fromkeys(days, "datetime64[ns]")]
    for_integers = [{}, dict.fromkeys(whole, FLOAT)]
    tried = []
    for integers, blanks, dates in itertools.product(for_integers, for_blanks, for_days):
        if (types := own | integers | blanks | dates) not in tried:
            tried.append(types)
            yield types, bool(integers)


def _as_polars(table: Columns) -> Any:
    import polars

    series = []
    for name, column in zip(map(str, table.column_names), table.columns, strict=True):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
            numbers = np.asarray(column)
            is_coarse = numbers.dtype.str.endswith("[s]")  # Polars has no unit of seconds.
            numbers = numbers.astype(f"{numbers.dtype.kind}8[us]") if is_coarse else numbers
            series.append(polars.Series(name, numbers, nan_to_null=True))
        else:
            cells = [None if is_blank(cell) else cell for cell in column.tolist()]
            is_empty = all(cell is None for cell in cells) and column.dtype.kind == "O"
            series.append(
                polars.Series(name, cells, polars.String if is_empty else None, strict=False)
            )
    return polars.DataFrame(series)
