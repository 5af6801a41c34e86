"""Recording what a step does with dates, as arithmetic on microseconds."""

import datetime
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from earlyvote.importers.graphs.graph import FLOAT, Graph, Value, is_time
from earlyvote.inputs.dates import DAY, DateReader

SECOND = 1e6
COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
_THURSDAY = 3
"""The weekday of 1 January 1970, where Monday is 0."""
_RESULTS = {
    ("subtract", "date", "date"): "duration",
    ("subtract", "date", "duration"): "date",
    ("add", "date", "duration"): "date",
    ("add", "duration", "date"): "date",
    ("subtract", "duration", "duration"): "duration",
    ("add", "duration", "duration"): "duration",
    ("absolute", "duration"): "duration",
    ("negative", "duration"): "duration",
    ("divide", "duration", "duration"): "number",
    ("floor_divide", "duration", "duration"): "number",
}
_DTYPES = {"date": np.dtype("M8[us]"), "duration": np.dtype("m8[us]"), "number": FLOAT}


def read_dates(graph: Graph, column: int, reader: DateReader) -> Value:
    return Value(graph.add("date", values=[column, *reader]), "date", _DTYPES["date"])


def as_count(value: Value) -> Value:
    """Return the microseconds of a date or a duration."""
    return Value(value.node, "number", FLOAT)


def as_time(count: Value, kind: Any) -> Value:
    return Value(count.node, kind, _DTYPES[kind])


def with_times(graph: Graph, op: str, *operands: Any) -> Value:
    """Record arithmetic, or a comparison, of which some operand is a date or a duration."""
    kinds, counts = zip(*(count_of(graph, operand) for operand in operands), strict=True)
    if op in COMPARISONS and kinds[0] == kinds[1]:
        return graph.compute(op, *counts)
    if (kind := _RESULTS.get((op, *kinds))) is None:
        graph.refuse(f"calls {op} on a {' and a '.join(kinds)}")
    return as_time(graph.compute(op, *counts), kind)


def count_of(graph: Graph, operand: Any) -> tuple[str, Any]:
    """Return the kind of a column or a constant, and its microseconds."""
    if isinstance(operand, Value):
        return operand.kind, as_count(operand)
    if isinstance(operand, datetime.timedelta | np.timedelta64):
        unit = np.timedelta64(1, "us") if isinstance(operand, np.timedelta64) else None
        return "duration", float(operand / (unit or datetime.timedelta(microseconds=1)))
    if not (is_time(operand) or isinstance(operand, str)):
        return "number", operand
    try:
        return "date", DateReader(zones="optional").read_cell(operand)
    except ValueError:  # It may be "today".
        graph.refuse(f"compares dates with {operand!r:.40}")


class DateParts:
    """The parts of a column of dates, under the names of pandas's ``Series.dt``."""

    def __init__(self, graph: Graph, dates: Value) -> None:
        self._graph, self._compute, self._count = graph, graph.compute, as_count(dates)

    def get(self, name: str) -> Value | None:
        """Return None for an unknown name."""
        name = _SYNONYMS.get(name, name)
        if name in _FLAGS:
            return _FLAGS[name](self)
        # pandas gives int32, or floats in a batch with a missing date.
        return _PARTS[name](self)._replace(dtype=np.dtype(np.int32)) if name in _PARTS else None

    def floor(self, unit: float) -> Value:
        return as_time(self._compute("multiply", self._whole(self._count, unit), unit), "date")

    def _whole(self, count: Value, unit: float) -> Value:
        return self._compute("floor_divide", count, unit)

    def _rest(self, count: Value, unit: float) -> Value:
        return self._compute("remainder", count, unit)

    def _plus(self, count: Value, more: Any) -> Value:
        return self._compute("add", count, more)

    def _minus(self, count: Value, less: Any) -> Value:
        return self._compute("subtract", count, less)

    def _equals(self, name: str, value: Any) -> Value:
        return self._compute("equal", _PARTS[name](self), value)

    def _both(self, first: Value, second: Value) -> Value:
        return self._compute("logical_and", first, second)

    @cached_property
    def _days(self) -> Value:
        return self._whole(self._count, DAY)

    @cached_property
    def _months(self) -> Value:
        return self._compute("month_of", self._days)

    def _first_day(self, months: Value) -> Value:
        return self._compute("first_day_of", months)

    def _days_into_year(self, days: Value) -> Value:
        months = self._compute("month_of", days)
        return self._minus(days, self._first_day(self._minus(months, self._rest(months, 12))))

    def _weekday(self) -> Value:
        return self._rest(self._plus(self._days, _THURSDAY), 7)

    def _thursday(self) -> Value:
        """In ISO 8601, a week belongs to the year of its Thursday."""
        return self._plus(self._minus(self._days, self._weekday()), _THURSDAY)

    def _year_of(self, months: Value) -> Value:
        return self._plus(self._whole(months, 12), 1970)

    def _month_length(self, months: Value) -> Value:
        return self._minus(self._first_day(self._plus(months, 1)), self._first_day(months))

    def _starts_month(self) -> Value:
        return self._equals("day", 1)

    def _ends_month(self) -> Value:
        return self._equals("day", self._month_length(self._months))

    def _is_month_of_quarter(self, place: int) -> Value:
        return self._compute("equal", self._rest(self._months, 3), place)

    def _is_leap_year(self) -> Value:
        february = self._plus(self._minus(self._months, self._rest(self._months, 12)), 1)
        return self._compute("equal", self._month_length(february), 29)


_PARTS: dict[str, Callable[[DateParts], Value]] = {
    "year": lambda d: d._year_of(d._months),
    "quarter": lambda d: d._plus(d._whole(d._rest(d._months, 12), 3), 1),
    "month": lambda d: d._plus(d._rest(d._months, 12), 1),
    "day": lambda d: d._plus(d._minus(d._days, d._first_day(d._months)), 1),
    "hour": lambda d: d._rest(d._whole(d._count, 3600 * SECOND), 24),
    "minute": lambda d: d._rest(d._whole(d._count, 60 * SECOND), 60),
    "second": lambda d: d._rest(d._whole(d._count, SECOND), 60),
    "microsecond": lambda d: d._rest(d._count, SECOND),
    "dayofweek": DateParts._weekday,
    "dayofyear": lambda d: d._plus(d._days_into_year(d._days), 1),
    "days_in_month": lambda d: d._month_length(d._months),
    "ISO year": lambda d: d._year_of(d._compute("month_of", d._thursday())),
    "ISO week": lambda d: d._plus(d._whole(d._days_into_year(d._thursday()), 7), 1),
    "ISO day": lambda d: d._plus(d._weekday(), 1),
}
_FLAGS: dict[str, Callable[[DateParts], Value]] = {
    "is_month_start": DateParts._starts_month,
    "is_month_end": DateParts._ends_month,
    "is_quarter_start": lambda d: d._both(d._starts_month(), d._is_month_of_quarter(0)),
    "is_quarter_end": lambda d: d._both(d._ends_month(), d._is_month_of_quarter(2)),
    "is_year_start": lambda d: d._equals("dayofyear", 1),
    "is_year_end": lambda d: d._both(d._ends_month(), d._equals("month", 12)),
    "is_leap_year": DateParts._is_leap_year,
}
_SYNONYMS = {
    "weekday": "dayofweek",
    "day_of_week": "dayofweek",
    "day_of_year": "dayofyear",
    "daysinmonth": "days_in_month",
}
