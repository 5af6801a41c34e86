import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import (
    BaggingClassifier,
    ExtraTreesClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev
from tests.helpers import blobs, passed_checks
from tests.importers.numbers.support import assert_same

X, y = blobs(300)
FOREST = RandomForestClassifier(15, random_state=0)


@pytest.mark.parametrize(
    "ensemble",
    [
        RandomForestClassifier(9, random_state=0),
        ExtraTreesClassifier(9, random_state=0),
        BaggingClassifier(LogisticRegression(), 3, random_state=0),
    ],
    ids=lambda ensemble: type(ensemble).__name__,
)
def test_check_estimator(ensemble):
    assert passed_checks(ev.EarlyVoteClassifier(ensemble)) > 45


def test_cross_validation_scores_as_the_original():
    exact = ev.EarlyVoteClassifier(FOREST, confidence=1.0)
    assert_array_equal(cross_val_score(exact, X, y), cross_val_score(FOREST, X, y))


def test_a_search_reaches_both_sets_of_parameters():
    grid = {"confidence": [0.9], "estimator__n_estimators": [7]}
    best = GridSearchCV(ev.EarlyVoteClassifier(FOREST), grid, cv=2).fit(X, y).best_estimator_
    assert (best.rule_.confidence, best.rule_.n_members) == (0.9, 7)


def test_a_frozen_fit_survives_a_search_a_clone_and_a_pickle():
    fitted = clone(FOREST).fit(X, y)
    model = ev.EarlyVoteClassifier(FrozenEstimator(fitted))
    search = GridSearchCV(model, {"confidence": [1.0]}, cv=2).fit(X, y[::-1])
    again = pickle.loads(pickle.dumps(clone(search.best_estimator_).fit(X[:9], y[:9])))
    for result in (search, again):
        assert_array_equal(result.predict(X), fitted.predict(X))


def test_a_fitted_one_can_be_accelerated_again_by_its_estimator():
    model = ev.EarlyVoteClassifier(FOREST).fit(X, y)
    assert_array_equal(ev.accelerate(model.estimator_).decide(X).votes, model.decide(X).votes)


@pytest.mark.parametrize("routing", [False, True])
def test_sample_weights_reach_the_estimator(routing):
    weights = np.where(y == 0, 1e-3, 1.0)
    with sklearn.config_context(enable_metadata_routing=routing):
        forest = clone(FOREST).set_fit_request(sample_weight=True) if routing else clone(FOREST)
        model = ev.EarlyVoteClassifier(forest).fit(X, y, sample_weight=weights)
    assert_array_equal(model.predict_proba(X), forest.fit(X, y, weights).predict_proba(X))


def test_column_names_are_kept():
    model = ev.EarlyVoteClassifier(FOREST).fit(pd.DataFrame(X, columns=list("abcdefgh")), y)
    assert (list(model.feature_names_in_), model.n_features_in_) == (list("abcdefgh"), 8)


def test_mistakes_show_before_training():
    with pytest.raises(ValueError, match="confidence"):
        ev.EarlyVoteClassifier(FOREST, confidence=95).fit(None, None)
    with pytest.raises(NotFittedError):
        ev.EarlyVoteClassifier(FOREST).decide(X)


@pytest.mark.parametrize(
    "regressor",
    [RandomForestRegressor(5, random_state=0), HistGradientBoostingRegressor(max_iter=20)],
    ids=lambda regressor: type(regressor).__name__,
)
def test_check_estimator_for_numbers(regressor):
    assert passed_checks(ev.EarlyVoteRegressor(regressor)) > 40


def test_a_regressor_gives_the_originals_numbers_in_a_search_and_from_a_file(tmp_path):
    forest, amounts = RandomForestRegressor(5, random_state=0), X[:, :2] ** 2
    grid = {"estimator__max_depth": [1, 6]}
    search = GridSearchCV(ev.EarlyVoteRegressor(forest), grid, cv=2).fit(X, amounts)
    search.best_estimator_.save(tmp_path / "model.ev")
    expected = forest.set_params(max_depth=6).fit(X, amounts).predict(X)
    for model in (pickle.loads(pickle.dumps(search)), ev.load(tmp_path / "model.ev")):
        assert_array_equal(model.predict(X), expected)
    assert not hasattr(search, "predict_proba")


def test_a_frozen_regressor_takes_an_offset():
    fitted = HistGradientBoostingRegressor(max_iter=5).fit(X, X[:, 0])
    model = ev.EarlyVoteRegressor(FrozenEstimator(fitted)).fit(X[:5], y[:5])
    assert_array_equal(model.predict(X, base_margin=X[:, 1]), fitted.predict(X) + X[:, 1])


def test_each_wrapper_names_the_right_one_for_another_kind():
    for model, way_in in [
        (ev.EarlyVoteClassifier(RandomForestRegressor(2), confidence=0.9), "EarlyVoteRegressor"),
        (ev.EarlyVoteRegressor(FOREST), "EarlyVoteClassifier"),
        (ev.EarlyVoteRegressor(IsolationForest(n_estimators=2)), "earlyvote.accelerate"),
    ]:
        with pytest.raises(TypeError, match=f"Use {way_in}"):
            model.fit(X, y)
        assert not hasattr(model, "predictor_")


@pytest.mark.parametrize(
    ("classifier", "labels"),
    [
        (DecisionTreeClassifier(random_state=0), y),
        (OneVsRestClassifier(FOREST), y),
        (OneVsRestClassifier(FOREST), X[:, :3] > 0),
        (FOREST, np.c_[y, y % 2]),
    ],
    ids=["tree", "one-vs-rest", "multi-label", "multi-output"],
)
def test_other_kinds_of_classifier(classifier, labels):
    model, original = ev.EarlyVoteClassifier(classifier), clone(classifier)
    for each in (model, original):
        each.fit(X[::2], labels[::2])
    for method in ("predict", "predict_proba"):
        assert_same(getattr(model, method)(X), getattr(original, method)(X), ulps=2)
    assert_same(model.classes_, original.classes_)


@pytest.mark.filterwarnings("ignore")  # Some releases of LightGBM deprecate eval_set.
def test_holding_out_rows_cuts_the_weights_and_keeps_a_validation_set():
    booster = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)
    model = ev.EarlyVoteClassifier(booster, max_disagreement=0.2)
    model.fit(X, y, sample_weight=[1.0] * len(y), eval_set=[(X[:50], y[:50])])
    assert list(model.estimator_.evals_result_) == ["valid_0"]


def test_n_jobs_takes_effect_without_another_fit():
    fitted = ev.EarlyVoteClassifier(FOREST, n_jobs=1).fit(X, y)
    assert fitted.set_params(n_jobs=2).predictor_.n_jobs == 2
    assert fitted.set_params(confidence=0.9).predictor_.n_jobs == 2
