"""Linear models against scikit-learn's own answers, and against sums in plain Python."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble, linear_model, naive_bayes, svm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev
from earlyvote.predictor import compiled_of, model_of
from earlyvote.support.jit.background import without_kernels

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.random((2, 90, 6)) * (RANDOM.random((2, 90, 6)) < 0.7)
NUMBERS = X @ np.arange(1, 7) + RANDOM.random(90)
TWO, THREE = np.median(NUMBERS) < NUMBERS, np.array(["a", "b", "c"])[X[:, :3].argmax(axis=1)]
METHODS = "predict", "predict_proba", "decision_function"


def fitted(model, rows, y):
    with warnings.catch_warnings(action="ignore"):
        return clone(model).fit(rows, y)


def assert_same(fast, model, rows, given=None, tolerance=1e-12):
    for method in METHODS:
        is_hard = getattr(model, "voting", None) == "hard"  # Its predictor has shares of votes.
        assert hasattr(fast, method) == hasattr(model, method) or is_hard, method
        if hasattr(model, method):
            ours = getattr(fast, method)(rows if given is None else given)
            theirs = getattr(model, method)(rows)
            assert ours.shape == theirs.shape
            if method == "predict" and is_classifier(model):
                assert_array_equal(ours, theirs)
            else:
                assert_allclose(ours, theirs, tolerance, tolerance)


def reloaded(fast, folder):
    fast.save(folder / "model.ev")
    return ev.load(folder / "model.ev")


BAG = {"n_estimators": 3, "max_features": 4, "bootstrap_features": True, "random_state": 0}
VOTERS = [("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(random_state=0))]
CLASSIFIERS = [
    LogisticRegression(),
    linear_model.LogisticRegressionCV(Cs=2, cv=2),
    *(SGDClassifier(loss, random_state=0) for loss in ("hinge", "log_loss", "modified_huber")),
    linear_model.Perceptron(),
    RidgeClassifier(),
    linear_model.RidgeClassifierCV(),
    svm.LinearSVC(fit_intercept=False),
    naive_bayes.MultinomialNB(),
    naive_bayes.ComplementNB(),
    OneVsRestClassifier(svm.LinearSVC()),
    CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    CalibratedClassifierCV(LogisticRegression(), cv=2, method="isotonic"),
    ensemble.VotingClassifier(VOTERS, voting="soft", weights=[2, 1]),
    ensemble.VotingClassifier([*VOTERS, ("ridge", RidgeClassifier())]),
    ensemble.BaggingClassifier(LogisticRegression(), **BAG),
    ensemble.BaggingClassifier(RidgeClassifier(), **BAG),
]
REGRESSORS = [
    *(linear_model.LinearRegression(), Ridge(), linear_model.RidgeCV(), svm.LinearSVR()),
    *(linear_model.Lasso(0.1), linear_model.ElasticNet(0.1), linear_model.SGDRegressor()),
    *(linear_model.PoissonRegressor(), linear_model.GammaRegressor()),
    *(linear_model.TweedieRegressor(), linear_model.HuberRegressor(), linear_model.BayesianRidge()),
    ensemble.VotingRegressor([("a", Ridge()), ("b", ensemble.ExtraTreesRegressor(2))]),
]


@pytest.mark.parametrize(
    ("model", "y"),
    [
        *((model, y) for model in CLASSIFIERS for y in (TWO, THREE)),
        *((model, NUMBERS) for model in REGRESSORS),
        (linear_model.LinearRegression(), NUMBERS[:, None]),
        (Ridge(), NUMBERS[:, None]),
        (Ridge(), X[:, :2]),
        (linear_model.MultiTaskLasso(0.01), X[:, :2]),
        (FixedThresholdClassifier(svm.LinearSVC(), threshold=0.3), TWO),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.3), TWO),
        (OneVsRestClassifier(LogisticRegression()), X[:, :3] > 0.5),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else "",
)
def test_it_answers_as_the_original_and_saves_without_skops(model, y, tmp_path):
    model = fitted(model, X, y)
    fast = reloaded(ev.accelerate(model), tmp_path)
    assert "not verified" not in repr(fast)
    assert_same(fast, model, NEW)
    assert_same(fast, model, NEW[:1])
    assert_same(fast, model, NEW, sparse.csr_matrix(NEW))


def untidy(rows):
    """Return a CSR matrix whose columns descend, with each entry split in two exact halves."""
    tidy = sparse.csr_matrix(rows[:, ::-1])
    columns, halves = rows.shape[1] - 1 - tidy.indices.repeat(2), tidy.data.repeat(2) / 2
    return sparse.csr_matrix((halves, columns, 2 * tidy.indptr), rows.shape)


@pytest.mark.parametrize("n_scores", [1, 3, 6, 11])
def test_every_route_adds_from_the_first_column_to_the_last(n_scores):
    rows = RANDOM.normal(size=(3001, 23)) * 10.0 ** RANDOM.integers(-4, 4, (3001, 23))
    rows = (rows * (RANDOM.random(rows.shape) < 0.6)).astype(np.float32).astype(float)
    model = Ridge().fit(rows[:99], RANDOM.normal(size=(99, n_scores)).squeeze())
    expected = 0.0
    for column, weights in zip(rows.T, np.atleast_2d(model.coef_).T, strict=True):
        expected = expected + column[:, None] * weights
    expected = (expected + model.intercept_).squeeze()
    fast = pickle.loads(pickle.dumps(ev.accelerate(model, n_jobs=2)))
    forms = np.asarray, np.float32, np.asfortranarray, np.ndarray.tolist, pd.DataFrame
    for form in (*forms, sparse.csr_matrix, sparse.csc_array, untidy):
        for n_rows in (1, 6, len(rows)):
            assert_array_equal(fast.predict(form(rows[:n_rows])), expected[:n_rows])
        with without_kernels():
            assert_array_equal(ev.accelerate(fast).predict(form(rows[:50])), expected[:50])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_bad_cell_is_refused_even_where_its_weight_is_zero(form, value, word):
    model = Ridge().fit(X * [1, 1, 0, 1, 1, 1], NUMBERS)
    assert model.coef_[2] == 0
    rows = NEW.copy()
    rows[4, 2] = value
    with pytest.raises(ValueError, match=f"{word}.* row 4, column 2"):
        ev.accelerate(model).predict(form(rows))


def test_a_pipeline_is_fused_in_front_of_it(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "job": THREE, "b": X[:, 1]})
    steps = make_column_transformer((OneHotEncoder(), ["job"]), (StandardScaler(), ["a", "b"]))
    model = make_pipeline(steps, LogisticRegression()).fit(frame, TWO)
    fast, requests = reloaded(ev.accelerate(model), tmp_path), frame.to_dict("records")
    for given, rows in (frame, frame), (requests, frame), (requests[0], frame[:1]):
        assert "a program for 5 columns -> linear model" in str(compiled_of(fast).plan_for(given))
        assert_same(fast, model, rows, given)


def test_weights_that_cancel_are_verified_within_their_rounding():
    rows = np.hstack([X[:, :3], X[:, :3]] * 4)
    model = Ridge().fit(rows, NUMBERS)
    model.coef_ += np.repeat([1e12, -1e12], 12)
    ours = ev.accelerate(model, example=rows).predict(rows)
    assert_allclose(ours, model.predict(rows), atol=0.1)


def test_float32_weights_are_summed_in_float64():
    model = Ridge().fit(rows := np.float32(X), np.float32(NUMBERS))
    fast = ev.accelerate(model, example=rows)
    assert_same(fast, model, rows, tolerance=1e-6)
    assert_array_equal(fast.predict(rows), fast.predict(rows.astype(float)), strict=True)


def test_a_small_departure_of_the_original_is_noticed(monkeypatch):
    model, plain = Ridge().fit(X, NUMBERS), Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda self, X: plain(self, X) * (1 + 1e-7))
    with pytest.raises(TypeError, match="predict differs"):
        ev.accelerate(model)


def test_refusals_name_the_way_out():
    with pytest.raises(TypeError, match="several labels for a row.*OneVsRestClassifier"):
        ev.accelerate(RidgeClassifier().fit(X, X[:, :3] > 0.5))
    with pytest.raises(ValueError, match="has no predict_proba.*CalibratedClassifierCV"):
        ev.accelerate(RidgeClassifier().fit(X, TWO), decision_threshold=0.3)
    with pytest.raises(ValueError, match="not fitted yet"):
        ev.accelerate(Ridge())


def test_options_for_scores_apply():
    model = fitted(LogisticRegression(), X, TWO).sparsify()
    shares = model.predict_proba(NEW)[:, 1]
    assert_array_equal(ev.accelerate(model, decision_threshold=0.4).predict(NEW), shares >= 0.4)
    banded = ev.accelerate(model, bands=[0.3, 0.6])
    assert_array_equal(banded.predict(NEW), np.digitize(shares, [0.3, 0.6]))
    assert_array_equal(ev.accelerate(model).top_k(NEW, 3).indices, np.argsort(-shares)[:3])


@pytest.mark.parametrize(
    "model",
    [svm.LinearSVC(), OneVsRestClassifier(svm.LinearSVC()), CalibratedClassifierCV(cv=2)],
    ids=lambda model: type(model).__name__,
)
def test_a_budget_still_tries_a_distilled_stage(model):
    model, rows = fitted(model, X, THREE), RANDOM.random((200, 6))
    with pytest.warns(UserWarning, match="The original runs alone"):
        fast = ev.accelerate(model, max_disagreement=0.02, calibration=rows, max_queries=200)
    assert model_of(fast).scorer.kind == "staged"
    assert fast.decide(NEW).stage.all()
    assert_same(fast, model, NEW)
