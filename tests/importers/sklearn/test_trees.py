import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import earlyvote as ev
from tests.helpers import blobs

X, y = blobs(500, n_classes=2)


def forest(**options):
    return RandomForestClassifier(12, random_state=0, **options)


def assert_exact(model, rows):
    fast = ev.accelerate(model, confidence=1.0)
    assert_array_equal(fast.predict(rows), model.predict(rows), strict=True)
    assert_array_equal(fast.predict_proba(rows), model.predict_proba(rows))
    assert_array_equal(fast.classes_, model.classes_)


@pytest.mark.parametrize(
    "labels", [[11, 3], ["yes", "no"], [False, True], [-2.0, 7.0], np.array(["b", "a"], object)]
)
def test_any_labels(labels):
    assert_exact(forest().fit(X[:200], np.asarray(labels)[y[:200]]), X)


def test_a_scaler_runs_its_own_arithmetic():
    wide = X * np.logspace(-9, 9, 8) + 1e9
    assert_exact(make_pipeline(StandardScaler(), forest()).fit(wide[:200], y[:200]), wide)


def test_pipelines_take_frames_with_categories_and_texts():
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "up", "down")})
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    assert_exact(make_pipeline(encode, forest()).fit(frame[:200], y[:200]), frame)
    texts = [" ".join(f"w{i}_{round(value)}" for i, value in enumerate(row)) for row in X]
    assert_exact(make_pipeline(TfidfVectorizer(), forest()).fit(texts[:200], y[:200]), texts)


def test_nested_wrappers():
    inner = Pipeline([("skip", "passthrough"), ("none", None), ("trees", ExtraTreesClassifier())])
    search = GridSearchCV(inner, {"trees__n_estimators": [3, 8]}, cv=2)
    model = make_pipeline(StandardScaler(), search).fit(X[:200], y[:200])
    assert_exact(FrozenEstimator(model), X)


def test_the_model_is_unchanged_and_a_later_fit_does_not_reach_the_predictor():
    model = make_pipeline(StandardScaler(), forest()).fit(X, y)
    before, expected = pickle.dumps(model), model.predict(X)
    fast = ev.accelerate(model, confidence=1.0)
    assert pickle.dumps(model) == before
    model.fit(X * 9 + 4, 1 - y)
    assert_array_equal(fast.predict(X), expected)


def test_a_warm_started_forest_counts_its_real_trees():
    model = forest(warm_start=True).fit(X[:200], y[:200])
    model.set_params(n_estimators=20).fit(X[200:], y[200:]).set_params(n_estimators=30)
    assert ev.accelerate(model).rule_.n_members == 20
    assert_exact(model, X)


def test_threads_are_inherited():
    model = forest(n_jobs=2).fit(X, y)
    assert (ev.accelerate(model).n_jobs, ev.accelerate(model, n_jobs=1).n_jobs) == (2, 1)


class Renamed(RandomForestClassifier):
    pass


class Contrary(RandomForestClassifier):
    def predict(self, X):
        return 1 - super().predict(X)


def test_a_subclass_that_predicts_as_its_parent_is_taken():
    assert_exact(Renamed(5).fit(X, y), X)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (forest, NotFittedError, "RandomForestClassifier is not fitted"),
        (lambda: make_pipeline(StandardScaler(), forest()), NotFittedError, "not fitted"),
        (lambda: GridSearchCV(forest(), {}), NotFittedError, "GridSearchCV is not fitted"),
        (lambda: GridSearchCV(forest(), {}, refit=False).fit(X, y), ValueError, "refit=False"),
        (lambda: CalibratedClassifierCV(forest()), NotFittedError, "CalibratedC.*not fitted"),
        (lambda: Contrary(3).fit(X, y), TypeError, "Contrary has its own predict"),
        (lambda: GaussianNB().fit(X, y), TypeError, "GaussianNB"),
        (lambda: RandomForestClassifier, TypeError, "a class, not a model"),
        (lambda: None, TypeError, "NoneType"),
        (
            lambda: forest(bootstrap=False, max_depth=1).fit(X, y, np.where(y, 3, -1)),
            ValueError,
            "negative sample weights",
        ),
    ],
)
def test_refusals_name_the_cause(make, error, message):
    model = make()
    with pytest.raises(error, match=message):
        ev.accelerate(model)
