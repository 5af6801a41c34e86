"""The fused program gives the pipeline's own answers, and really runs."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import IncrementalPCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline, make_union

import earlyvote as ev
from earlyvote.tools.facts import describe
from tests.compiler.data import (
    CONTAINERS,
    MODELS,
    NUMBERS,
    TEXTS,
    by_column,
    only_compiled,
    people,
    reloaded,
)

X, y = people()
NEW = people(seed=1)[0].replace({"town": {"town 3": "a new town"}})


def assert_same(fast, model, rows, frame=None):
    expected = model.predict_proba(rows if frame is None else frame)
    assert_allclose(fast.predict_proba(rows), expected, rtol=0, atol=1e-7)
    assert_array_equal(fast.predict(rows), expected.argmax(axis=1))


@pytest.mark.parametrize("library", MODELS)
def test_every_container_is_folded_before_and_after_saving(library, tmp_path):
    sparse = by_column(sparse_threshold=0 if library == "histogram" else 1)
    model = make_pipeline(sparse, MODELS[library]()).fit(X, y)
    fast = ev.accelerate(model, confidence=1.0)
    with only_compiled():
        for form in (fast, reloaded(fast, tmp_path), pickle.loads(pickle.dumps(fast))):
            for make in CONTAINERS.values():
                for rows in (NEW, NEW[:1], NEW[7:12]):
                    assert_same(form, model, make(rows), rows)


@pytest.mark.parametrize("library", MODELS)
def test_folding_changes_no_vote(library):
    """The trees alone, on the original's own matrix, must stop each row at the same member."""
    model = make_pipeline(by_column(sparse_threshold=0), MODELS[library]()).fit(X, y)
    ours = ev.accelerate(model, check_every=1).decide(NEW)
    bare = ev.accelerate(model[-1], check_every=1).decide(model[:-1].transform(NEW))
    assert_array_equal(ours.n_members, bare.n_members)
    assert_array_equal(ours.votes, bare.votes)


def after_imputing(*steps):
    return make_pipeline(SimpleImputer(), *steps)


STEPS = {
    "bins": after_imputing(pre.KBinsDiscretizer(strategy="uniform")),
    "numbered bins": after_imputing(pre.KBinsDiscretizer(encode="ordinal", strategy="uniform")),
    "Yeo-Johnson": pre.PowerTransformer(),
    "Box-Cox": pre.PowerTransformer("box-cox", standardize=False),
    "union": make_union(after_imputing(pre.RobustScaler()), MissingIndicator()),
    "log": make_pipeline(pre.FunctionTransformer(np.log1p), pre.StandardScaler()),
    "two calls": after_imputing(
        pre.FunctionTransformer(np.sqrt),
        pre.FunctionTransformer(np.clip, kw_args={"a_min": 1, "a_max": 7.5}),
    ),
}


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("name", STEPS)
def test_more_steps_are_folded_and_saved(name, precision, tmp_path):
    fitted, rows = (table.astype(dict.fromkeys(NUMBERS, precision)) for table in (X, NEW))
    steps = by_column(pre.OrdinalEncoder(), STEPS[name])
    model = make_pipeline(steps, MODELS["LightGBM"]()).fit(fitted, y)
    rows = rows[rows["town"] != "a new town"]
    with only_compiled():
        loaded = reloaded(ev.accelerate(model), tmp_path)
        for part in (rows, fitted, rows[:1]):
            assert_same(loaded, model, part)


class Doubler(TransformerMixin, BaseEstimator):
    calls = None

    def fit(self, X, y=None):
        self.is_fitted_ = True
        return self

    def transform(self, X):
        if self.calls is not None:
            self.calls.append(X)
        return np.hstack([X, np.asarray(X) * 2])


def test_a_foreign_step_runs_once_and_alone(monkeypatch):
    numbers = make_pipeline(SimpleImputer(), Doubler(), pre.MinMaxScaler())
    model = make_pipeline(by_column(numbers=numbers), MODELS["XGBoost"]()).fit(X, y)
    expected, fast = model.predict_proba(NEW), ev.accelerate(model)
    for kind in (SimpleImputer, pre.MinMaxScaler, pre.OneHotEncoder):
        monkeypatch.setattr(kind, "transform", None)
    monkeypatch.setattr(Doubler, "calls", [])
    with only_compiled():
        assert_allclose(fast.predict_proba(NEW), expected, atol=1e-7)
        assert [given.shape for given in Doubler.calls] == [(len(NEW), 2)]
        assert_allclose(fast.predict_proba(NEW.iloc[0].to_dict()), expected[:1], atol=1e-7)
    facts = describe(fast)
    assert facts["uncompiled_steps"] == ["Doubler"]
    assert "MinMaxScaler" in facts["compiled_steps"]
    assert repr(fast).endswith("OneHotEncoder; uncompiled: Doubler>")


def by_index(frame):
    return frame.assign(odd=frame.index % 2)


@pytest.mark.parametrize(
    "steps",
    [
        [by_column(sparse_threshold=0), IncrementalPCA(4), pre.StandardScaler()],
        [pre.FunctionTransformer(by_index), by_column(remainder="passthrough")],
        [
            by_column(pre.TargetEncoder()).set_output(transform="pandas"),
            pre.FunctionTransformer(by_index),
        ],
        [
            make_column_transformer(
                (CountVectorizer(analyzer=str.split), "job"), (SimpleImputer(), NUMBERS)
            )
        ],
        [by_column(numbers=after_imputing(make_union(IncrementalPCA(1), pre.StandardScaler())))],
    ],
    ids=["between", "first", "needs the index", "takes a series", "in a union"],
)
def test_foreign_steps_anywhere(steps):
    model = make_pipeline(*steps, MODELS["forest"]()).fit(X, (y + X.index) % 2)
    fast = ev.accelerate(model, confidence=1.0)
    assert len(describe(fast)["uncompiled_steps"]) == 1
    for form in (fast, pickle.loads(pickle.dumps(fast))):
        assert_same(form, model, NEW[1::3])
        assert_same(form, model, NEW.to_dict("records"), NEW)


@pytest.mark.parametrize("is_saved", [False, True])
def test_what_the_program_declines_takes_the_reference(is_saved, tmp_path):
    model = make_pipeline(by_column(), MODELS["forest"]()).fit(X, y)
    fast = reloaded(ev.accelerate(model), tmp_path) if is_saved else ev.accelerate(model)
    assert_same(fast, model, NEW)
    assert_same(fast, model, NEW.astype({"age": str}))
    assert_same(fast, model, NEW.assign(age=np.where(NEW.index == 1400, 2**60, NEW["age"])))


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=list(CONTAINERS))
def test_a_column_that_no_tree_uses_is_still_checked(make):
    model = make_pipeline(by_column(pre.OneHotEncoder()), MODELS["forest"]())
    fast = ev.accelerate(model.fit(X.assign(**{"net pay": 1.0, "town": "one"}), y))
    rows = X.assign(town="one")
    fast.predict(make(rows))
    for name, value in (("net pay", np.inf), ("town", "two")):
        spoilt = rows.copy()
        spoilt.loc[1234, name] = value
        with pytest.raises(ValueError, match=f"row 1234, column '{name}'"):
            fast.predict(make(spoilt))


@pytest.mark.parametrize("library", ["forest", "LightGBM"])
def test_no_wide_matrix_is_made(library):
    rows = pd.DataFrame({"code": [f"c{number % 3000}" for number in range(30_000)]})
    encoder = pre.OneHotEncoder(sparse_output=False, dtype=np.float32)
    last = MODELS[library]().set_params(max_depth=6)
    model = make_pipeline(
        encoder.fit(rows), last.fit(encoder.transform(rows[:3000]), y.tolist() * 2)
    )
    fast = ev.accelerate(model, n_jobs=1)
    assert_allclose(fast.predict_proba(rows)[:300], model.predict_proba(rows[:300]))
    tracemalloc.start()
    fast.predict_proba(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30_000 * 3000 * 4 / 20


def test_codes_for_a_model_s_own_categories():
    steps = make_column_transformer((pre.OrdinalEncoder(), TEXTS), remainder="passthrough")
    last = MODELS["histogram"]().set_params(categorical_features=[0, 1])
    model = make_pipeline(steps, last).fit(X, y)
    with only_compiled():
        assert_same(ev.accelerate(model), model, X)
