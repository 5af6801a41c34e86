"""Random expressions give pandas's own values, bit for bit, in NumPy and in the fused program."""

import numpy as np
import pandas as pd
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.preprocessing import FunctionTransformer

from earlyvote.compiler.columns import compile_columns
from earlyvote.compiler.gather import ColumnGatherer
from earlyvote.importers.graphs.graph import UntraceableError
from earlyvote.importers.tracing.trace import own_code_of, trace
from earlyvote.importers.tracing.variations import check_trace
from earlyvote.importers.verification.record import quietly
from earlyvote.inputs.numbers import CellError
from earlyvote.inputs.schema import NUMBER
from earlyvote.model.steps.base import fuse_steps
from earlyvote.model.steps.formulas import NotFusableError, Source, Trace, column_kinds
from earlyvote.runtime.errors import DeclinedError
from earlyvote.support.jit.background import waiting_for_kernels


def make_rows(seed, scale):
    random = np.random.default_rng(seed)
    awkward = [0.0, -0.0, 0.5, -1.0, 2.0, 0.1, np.nan]
    floats = np.where(
        random.random((2, 40)) < 0.4,
        random.choice(awkward, (2, 40)),
        random.normal(size=(2, 40)) * scale,
    )
    return pd.DataFrame(
        {
            "a": floats[0],
            "b": floats[1].astype(np.float32),
            "c": random.integers(-scale, scale, 40),
            "d": random.integers(-3, 100, 40).astype(np.int16),
            "e": random.random(40) < 0.5,
        }
    )


EXAMPLE, UNSEEN = make_rows(0, 3), make_rows(1, 1000)
UNARY = {
    "neg": lambda x: -x,
    "abs": lambda x: x.abs(),
    "log": lambda x: np.log1p(x),
    "sqrt": lambda x: np.sqrt(x),
    "ceil": lambda x: np.ceil(x),
    "finite": lambda x: np.isfinite(x),
    "round": lambda x: x.round(1),
    "square": lambda x: x**2,
    "isna": lambda x: x.isna(),
    "fill": lambda x: x.fillna(2),
    "clip": lambda x: x.clip(-1, 2),
    "int": lambda x: x.fillna(0).astype(int),
    "float32": lambda x: x.astype("float32"),
    "isin": lambda x: x.isin([0, 2, 0.5]),
    "map": lambda x: x.map({0: 1.5, -1: 4}),
    "cut": lambda x: pd.cut(x, [-1, 0, 0.5, 7], labels=False),
}
BINARY = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: y - x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "floordiv": lambda x, y: x // y,
    "mod": lambda x, y: x % y,
    "less": lambda x, y: x < y,
    "equal": lambda x, y: x != y,
    "maximum": lambda x, y: np.maximum(x, y),
    "where": lambda x, y: x.where(x > 0, y),
    "and": lambda x, y: (x > 0) & (x >= y),
}
EXPRESSIONS = st.recursive(
    st.sampled_from("abcde"),
    lambda inner: (
        st.tuples(st.sampled_from(list(UNARY)), inner)
        | st.tuples(
            st.sampled_from(list(BINARY)), inner, inner | st.sampled_from([0, 3, 0.1, -2.5])
        )
    ),
    max_leaves=4,
)


def evaluate(X, expression):
    if not isinstance(expression, tuple):
        return X[expression] if isinstance(expression, str) else expression
    name, *operands = expression
    return (UNARY | BINARY)[name](*(evaluate(X, own) for own in operands))


def fused_values(step, X):
    """Return the program's output for each row, or None where it declines the row."""
    found = Trace([[Source(0, place, kind) for place, kind in enumerate(column_kinds(X))]])
    columns, _ = fuse_steps([step], found.columns_of(0), X[:1], found)
    slots, program, _ = compile_columns(
        columns, found, np.float64, np.ones(1, bool), np.zeros(1, bool)
    )
    gather = ColumnGatherer(slots, program.n_slots).open([X])
    for row in range(len(X)):
        try:
            yield program.run(*gather(row, row + 1))[0, 0]
        except DeclinedError:
            yield None


@settings(max_examples=60)
@given(EXPRESSIONS)
def test_a_verified_trace_holds_for_unseen_rows(expression):
    original = FunctionTransformer(lambda X: evaluate(X, expression).to_frame("out"))
    with quietly():
        try:
            output, expected = (original.transform(X) for X in (EXAMPLE, UNSEEN))
        except (TypeError, ValueError, NotImplementedError, ZeroDivisionError):
            assume(False)
        try:
            step = trace(own_code_of(original), "a function", EXAMPLE, output)
            check_trace(step, original, EXAMPLE)
            found = (step := step.with_blanks([], [NUMBER])).transform(UNSEEN)
        except (UntraceableError, CellError):
            assume(False)
    expected = expected.to_numpy(np.float64)[:, 0]
    assert_array_equal(found.to_numpy(np.float64)[:, 0], expected)
    try:
        with waiting_for_kernels(True):
            values = list(fused_values(step, UNSEEN))
    except NotFusableError:  # NumPy computes a function of booleans in float16.
        assume(False)
    is_answered = [value is not None for value in values]
    assert_array_equal([value for value in values if value is not None], expected[is_answered])
