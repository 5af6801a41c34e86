import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier, ExtraTreesClassifier, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score

import earlyvote as ev
from tests.support import blobs, passed_checks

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
