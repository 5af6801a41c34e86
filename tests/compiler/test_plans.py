"""A plan depends on names and dtypes alone, and the reference takes whatever it declines."""

import contextlib
import gc
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import IncrementalPCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import earlyvote as ev
from earlyvote.compiler import fusion
from earlyvote.compiler.reference import Stepwise
from earlyvote.predictor import compiled_of
from tests.compiler.data import only_compiled

RANDOM = np.random.default_rng(0)
WHOLE = pd.DataFrame(RANDOM.integers(0, 50, (1200, 8))).add_prefix("c")
GAPPY = WHOLE.astype("Int64").mask(RANDOM.random(WHOLE.shape) < 0.03)
TARGET = WHOLE.sum(axis=1)
CONTAINERS = {"pandas": lambda X: X, "Polars": pl.from_pandas, "Arrow": pa.Table.from_pandas}


class FrameOnly(TransformerMixin, BaseEstimator):
    """It records no column names, so it is offered the dicts themselves first."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        if not isinstance(X, pd.DataFrame):
            raise RuntimeError("This step needs a data frame.")
        return X


def boosting():
    return LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1)


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=list(CONTAINERS))
@pytest.mark.parametrize("size", [1, 40])
def test_scattered_nulls_share_one_plan(make, size):
    model = make_pipeline(SimpleImputer(), StandardScaler(), boosting()).fit(GAPPY, TARGET)
    fast, expected = ev.accelerate(model), model.predict(GAPPY)
    batches = {start: make(GAPPY[start : start + size]) for start in range(0, 1200, max(size, 4))}
    counting = mock.patch.object(fusion, "compile_steps", side_effect=fusion.compile_steps)
    with only_compiled(), counting as compiles:
        for start, batch in batches.items():
            assert_array_equal(fast.predict(batch), expected[start : start + size])
    assert len({compiled_of(fast).plan_for(batch) for batch in batches.values()}) == 1
    assert compiles.call_count <= 1 + GAPPY.shape[1]


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=list(CONTAINERS))
def test_a_first_request_of_nothing_but_nulls_gets_a_program(make):
    frame = GAPPY.assign(c0=(GAPPY["c0"] > 20), c1=GAPPY["c1"].astype("Int8"))
    model = make_pipeline(SimpleImputer(), boosting()).fit(frame, TARGET)
    blank = frame[:1].mask(np.ones((1, 8), bool))
    with only_compiled():
        assert_array_equal(ev.accelerate(model).predict(make(blank)), model.predict(blank))


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=list(CONTAINERS))
def test_a_refused_null_leaves_the_plan_working(make):
    model = make_pipeline(StandardScaler(), GradientBoostingRegressor(n_estimators=5))
    fast, clean = ev.accelerate(model.fit(WHOLE, TARGET)), WHOLE.astype("Int64")
    spoilt = clean.copy()
    spoilt.loc[700, "c3"] = pd.NA
    for _ in range(2):
        with pytest.raises(ValueError, match="NaN at row 700, column 'c3'"):
            fast.predict(make(spoilt))
        assert_array_equal(fast.predict(make(clean)), model.predict(WHOLE))


def test_a_null_that_changes_the_rounding_is_left_to_the_reference():
    """LightGBM rounds an array of integers to float32, but a null makes that array float64."""
    narrow = pl.from_pandas(WHOLE + 2**25)
    first = make_column_transformer(("passthrough", ["c0", "c1"]))
    model = make_pipeline(first, boosting()).fit(narrow.cast(pl.Float64), TARGET)
    fast, gappy = ev.accelerate(model), narrow.with_columns(pl.col("c1").replace(2**25, None))
    for rows in (gappy, narrow, gappy, narrow):
        with mock.patch.object(Stepwise, "run", autospec=True, side_effect=Stepwise.run) as steps:
            assert_array_equal(fast.predict(rows), model.predict(rows))
        assert steps.called == (rows is gappy)


def test_an_error_that_is_not_about_the_form_is_not_retried():
    calls = []

    def unreachable(X):
        calls.append(X)
        if len(X) == 1:
            raise ConnectionError("The feature store is down.")
        return X

    model = make_pipeline(FunctionTransformer(unreachable), RandomForestRegressor(3))
    fast = ev.accelerate(model.fit(WHOLE, TARGET))
    calls.clear()
    with pytest.raises(ConnectionError, match="feature store"):
        fast.predict(WHOLE.iloc[0].to_dict())
    assert len(calls) == 1


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_step_that_works_in_place_does_not_hide_a_refused_value(as_dict):
    """Run twice, this step turns the infinity that is refused into NaN, which is accepted."""

    def take_logarithm(X):
        with np.errstate(all="ignore"):
            X["c0"] = np.log(X["c0"])
        return X

    steps = FunctionTransformer(take_logarithm), StandardScaler(), RandomForestRegressor(3)
    fast = ev.accelerate(make_pipeline(*steps).fit(WHOLE + 1.0, TARGET))
    rows = (WHOLE[:1] + 1.0).assign(c0=0.0)
    with pytest.raises(ValueError, match="infinity.* at row 0, column"):
        fast.predict(rows.iloc[0].to_dict() if as_dict else rows)


def test_a_plan_keeps_working_if_two_threads_made_its_parts():
    """From Python 3.12, each thread may compute a `cached_property`, and the last one is kept."""
    model = make_pipeline(IncrementalPCA(2), RandomForestRegressor(3)).fit(WHOLE, TARGET)
    fast = ev.accelerate(model)
    expected = fast.predict(WHOLE)
    del compiled_of(fast)._tail
    gc.collect()
    assert_array_equal(fast.predict(WHOLE), expected)


def test_a_step_that_raises_a_runtime_error_for_dicts_gets_a_frame():
    model = make_pipeline(FrameOnly(), RandomForestRegressor(3)).fit(WHOLE, TARGET)
    rows = WHOLE[:3]
    assert_array_equal(ev.accelerate(model).predict(rows.to_dict("records")), model.predict(rows))


def test_a_column_of_none_does_not_decide_how_later_frames_are_read():
    """LightGBM does not record which column had ordered categories, so their values decide."""
    ordered = pd.CategoricalDtype(range(49, -1, -1), ordered=True)
    fast = ev.accelerate(boosting().fit(WHOLE.astype({"c0": ordered}), TARGET))
    rows = WHOLE[:3].astype({"c1": object})
    with contextlib.suppress(ValueError):
        fast.predict(rows.assign(c1=None))
    with pytest.raises(ValueError, match="do not match the 1 categorical"):
        fast.predict(rows)


def test_signatures_that_requests_make_up_are_not_kept_for_ever():
    model = make_pipeline(make_column_transformer((StandardScaler(), ["c0"])), boosting())
    fast, row = ev.accelerate(model.fit(WHOLE, TARGET)), WHOLE[:1]
    first = weakref.ref(compiled_of(fast).plan_for(row))
    for extra in range(70):
        assert_array_equal(fast.predict(row.assign(**{f"x{extra}": 0})), model.predict(row))
    gc.collect()
    assert first() is None


@pytest.mark.parametrize(
    "steps", [[], [StandardScaler()], [IncrementalPCA()], [IncrementalPCA(), StandardScaler()]]
)
def test_a_predictor_is_freed_as_soon_as_it_is_dropped(steps):
    model = make_pipeline(*steps, boosting()).fit(WHOLE, TARGET)
    fast = ev.accelerate(model)
    for rows in (WHOLE, WHOLE[:1], WHOLE.iloc[0].to_dict()):
        fast.predict(rows)
    fast.predict(pa.Table.from_pandas(WHOLE).to_reader())
    gc.collect()
    gc.disable()
    try:
        trees = weakref.ref(compiled_of(fast).model.scorer.trees)
        del fast
        assert trees() is None
    finally:
        gc.enable()
