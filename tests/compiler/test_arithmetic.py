"""The fused program's arithmetic gives NumPy's results, down to the sign of zero."""

import datetime
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from earlyvote.model.steps.operations import Join, Op, Operation
from earlyvote.runtime.program import STORE, Call, Chain, Ending, Merge, Program

AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.1, -7.5, 3.0, 86400e6, 2.0**60, 1e-300, np.inf, -np.inf, np.nan]


def run(tasks, columns, by_rows=False):
    """Run the tasks, and return the first slot after the columns, or the only column."""
    program = Program(tasks, len(columns) + 2, np.zeros(1))
    slots = np.zeros((program.n_slots, len(columns[0])))
    slots[: len(columns)] = columns
    return program.run(np.ascontiguousarray(slots.T) if by_rows else slots, by_rows)[:, 0]


def apply(operation, values):
    return run([Chain(0, [operation], [Ending(STORE)])], [values])


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("op", [op for op in Join if op is not Join.COPY], ids=lambda op: op.name)
def test_joins_are_numpys(op, by_rows):
    random = np.random.default_rng(0)
    values = [*AWKWARD, *random.normal(size=8) * 100, *random.integers(-99, 99, 8)]
    columns = list(np.array(list(itertools.product(values, values))).T)
    columns += [random.normal(size=len(columns[0]))] * (op is Join.WHERE)
    with np.errstate(all="ignore"):
        expected = getattr(np, op.name.lower())(*columns).astype(float)
    n = len(columns)
    found = run([Merge(op, range(n), n), Chain(n, [], [Ending(STORE)])], columns, by_rows)
    assert_array_equal(found, expected)
    if op not in (Join.MINIMUM, Join.MAXIMUM):  # NumPy's choice between 0 and -0 is not fixed.
        assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@pytest.mark.parametrize("op", [Op.ABSOLUTE, Op.SQRT, Op.FLOOR, Op.RINT], ids=lambda op: op.name)
def test_functions_of_one_value_are_numpys(op):
    values = np.array([*AWKWARD, 0.5, 1.5, 2.5, -0.5])
    with np.errstate(all="ignore"):
        assert_array_equal(apply(Operation(op), values), getattr(np, op.name.lower())(values))


def test_the_calendar_is_pythons():
    dates = [datetime.date.fromordinal(day) for day in [*range(1, 3_652_059, 97), 719_163]]
    days = np.array([date.toordinal() - 719_163 for date in dates], float)
    months = np.array([(date.year - 1970) * 12 + date.month - 1 for date in dates], float)
    firsts = days - [date.day - 1 for date in dates]
    for op, values, expected in (
        (Op.MONTH_OF, [*days, *firsts, *firsts - 1], [*months, *months, *months - 1]),
        (Op.FIRST_DAY_OF, [*months, np.nan, np.inf], [*firsts, np.nan, np.nan]),
    ):
        assert_array_equal(apply(Operation(op), values), expected)
        assert_array_equal(Operation(op).apply(np.array(values)), expected)


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=9), st.integers(0, 99))
def test_interpolation_is_numpys(points, seed):
    random = np.random.default_rng(seed)
    table = np.array([np.sort(points) / 3, random.normal(size=len(points))])
    values = np.array([*AWKWARD, *table[0], *random.normal(size=20)])
    found = apply(Operation(Op.INTERPOLATE, detail=table), values)
    np.testing.assert_allclose(found, np.interp(values, *table), rtol=0, atol=1e-14)


def test_a_join_waits_for_the_functions_that_it_reads():
    a, b = np.arange(1.0, 300), np.arange(299.0)
    tasks = [
        Call(lambda both: np.hypot(*both), slice(0, 2), slice(2, 3)),
        Merge(Join.SUBTRACT, [2, 0], 3),
        Chain(3, [Operation(Op.CALL, detail=np.log1p)], [Ending(STORE)]),
    ]
    assert_array_equal(run(tasks, [a, b]), np.log1p(np.hypot(a, b) - a))
