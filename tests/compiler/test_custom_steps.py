"""Dicts reach a step that is not ours in the form that it was fitted on, and nothing piles up."""

import gc
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import earlyvote as ev
from earlyvote.inputs import column

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "debt": RANDOM.integers(1, 5, 90) * 1.0,
        "income": RANDOM.random(90) * 4 + 1,
        "zip": RANDOM.integers(1, 4, 90),
        "job": pd.Series(["A", "B", np.nan] * 30, dtype=object),
    }
)
y = (FRAME.debt > FRAME.income) ^ (FRAME.zip == 2) ^ FRAME.job.isna()
DICTS = FRAME.replace({np.nan: None}).to_dict("records")


class Custom(TransformerMixin, BaseEstimator):
    """Like most steps that users write, it does not note its columns' names."""

    def __init__(self, function):
        self.function = function

    def fit(self, X, y=None):
        self.is_fitted_ = True
        return self

    def transform(self, X):
        return self.function(X)


def forest():
    return RandomForestClassifier(5, random_state=0)


def encoded():
    text = make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder())
    return make_column_transformer((text, ["zip", "job"]), remainder="passthrough")


def enrich(X):
    X = X.assign(ratio=X["debt"] / X["income"], zip=X["zip"].astype(str), job=X["job"].str.lower())
    X.loc[X["debt"] > 3, "debt"] = 3.5
    return X


def to_numbers(X):
    return X.assign(job=X["job"].isna(), ratio=X["debt"] / X["income"])


PIPELINES = {
    "then by name": lambda: make_pipeline(Custom(enrich), encoded(), forest()),
    "then a model with names": lambda: make_pipeline(Custom(to_numbers), forest()),
    "with names of its own": lambda: make_pipeline(
        FunctionTransformer(enrich), encoded(), forest()
    ),
    "to an array": lambda: make_pipeline(
        Custom(lambda X: np.c_[X["debt"] / X["income"], X["zip"]]), forest()
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_dicts_become_the_frame_of_the_fit(name):
    model = PIPELINES[name]().fit(FRAME, y)
    fast, expected = ev.accelerate(model), model.predict_proba(FRAME)
    # JSON writes whole floats as integers, and a request may have any order and other keys.
    requests = [{"id": 7, **dict(reversed(row.items())), "debt": int(row["debt"])} for row in DICTS]
    assert_allclose(fast.predict_proba(DICTS), expected)
    assert_allclose(fast.predict_proba(requests), expected)
    for row in range(3):
        assert_allclose(fast.predict_proba(requests[row]), expected[[row]])
    assert fast.audit(requests, original=model).disagreement == 0


def test_a_step_that_was_written_for_polars():
    step = Custom(lambda X: X.select(pl.col("debt") / pl.col("income"), pl.col("job").is_null()))
    model = make_pipeline(step, forest()).fit(X := pl.DataFrame(DICTS), y)
    assert_allclose(ev.accelerate(model).predict_proba(DICTS), model.predict_proba(X))


@pytest.mark.parametrize(
    "step",
    [
        DictVectorizer(),
        FeatureHasher(16),
        Custom(lambda rows: [[len(row), row.get("debt", 0)] for row in rows]),
    ],
    ids=type,
)
def test_a_step_that_was_fitted_on_dicts_gets_dicts(step):
    dicts = [{key: value for key, value in row.items() if value is not None} for row in DICTS]
    model = make_pipeline(step, forest()).fit(dicts, y)
    fast, expected = ev.accelerate(model), model.predict_proba(dicts)
    assert_allclose(fast.predict_proba(dicts), expected)
    assert_allclose(fast.predict_proba(dicts[2]), expected[[2]])
    assert fast.audit(dicts, original=model).disagreement == 0


def test_an_absent_key_is_named():
    for name in ("then by name", "with names of its own"):
        fast = ev.accelerate(PIPELINES[name]().fit(FRAME, y))
        with pytest.raises((KeyError, ValueError), match="income"):
            fast.predict({"debt": 1.0, "zip": 1, "job": "A"})


def test_the_names_in_past_requests_do_not_pile_up():
    numbers = make_column_transformer((StandardScaler(), ["debt", "income"]))
    fast = ev.accelerate(make_pipeline(numbers, forest()).fit(FRAME[["debt", "income"]], y))
    row = {"debt": [1.0], "income": [2.0]}
    expected = fast.predict_proba(pd.DataFrame(row))
    tracemalloc.start()
    try:
        for count in range(40):
            frame = pd.DataFrame(row).assign(**{"x": 0})
            frame.columns = pd.Index([*row, f"{count}" + "x" * 10**6], object)
            assert_allclose(fast.predict_proba(frame), expected)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 10**7
    finally:
        tracemalloc.stop()


def test_the_types_in_past_requests_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(column, "_TYPES", {})
    for name in ("x" * 1000, *map(str, range(300))):
        cells = pd.arrays.ArrowExtensionArray(pa.array([{name: 1}]))
        assert column.Column(pd.Series(cells)).kind == "other"
    assert len(repr(column._TYPES)) < 50_000
    assert len(column._TYPES) < 300


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table], ids=["polars", "pyarrow"])
@pytest.mark.parametrize("in_a_branch", [False, True])
def test_pandas_code_that_gets_another_frame_is_named(convert, in_a_branch):
    rows, step = FRAME[["debt", "income"]], Custom(lambda X: X.assign(ratio=X.debt / X.income))
    step = make_column_transformer((step, list(rows))) if in_a_branch else step
    fast = ev.accelerate(make_pipeline(step, forest()).fit(rows, y))
    with pytest.raises(TypeError, match=r"Custom runs its own code.*'assign'.*to_pandas\(\)"):
        fast.predict(convert(rows))


def test_another_attribute_error_is_not_blamed_on_the_frame():
    rows = FRAME[["debt", "income"]]
    step = Custom(lambda X: X if isinstance(X, pd.DataFrame) else np.absent_name)
    fast = ev.accelerate(make_pipeline(step, forest()).fit(rows, y))
    with pytest.raises(AttributeError, match="absent_name"):
        fast.predict(pl.from_pandas(rows))
