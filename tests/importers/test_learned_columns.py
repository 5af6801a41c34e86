"""Reading which columns an estimator expects, where the estimator then runs its own code."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import SelectorMixin, VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

import earlyvote as ev
from earlyvote.importers.dispatch import learned_columns
from earlyvote.model.trees import builder
from tests.helpers import blobs

ROWS, y = blobs(200, n_classes=2)
X = pd.DataFrame(ROWS).add_prefix("x")
N_TREES = 20


def forest():
    return ensemble.RandomForestClassifier(N_TREES, random_state=0)


def counting_trees():
    return mock.patch.object(builder, "_read_nodes", wraps=builder._read_nodes)


@pytest.mark.parametrize(
    "model",
    [
        forest(),
        make_pipeline(VarianceThreshold(), forest()),
        CalibratedClassifierCV(forest(), cv=2, ensemble=False),
        ensemble.BaggingClassifier(n_estimators=N_TREES, max_features=2),
        ensemble.AdaBoostClassifier(n_estimators=N_TREES),
        ensemble.GradientBoostingClassifier(n_estimators=N_TREES),
    ],
    ids=lambda model: type(model).__name__,
)
def test_one_tree_shows_an_ensembles_columns(model):
    model.fit(X, y)
    with counting_trees() as read_tree:
        columns = learned_columns([model])
    assert read_tree.call_count == 1
    assert [(spec.name, spec.kind) for spec in columns] == [(name, "number") for name in X]


@pytest.mark.parametrize("voting", ["hard", "soft"])
def test_a_forest_that_runs_its_own_code_is_not_converted(voting):
    bayes = make_pipeline(SimpleImputer(), GaussianNB())
    model = ensemble.VotingClassifier([("forest", forest()), ("bayes", bayes)], voting=voting)
    model.fit(X, y)
    with counting_trees() as read_tree:
        fast = ev.accelerate(model)
    assert read_tree.call_count == 1
    assert len(model.estimators_[0].estimators_) == N_TREES
    gappy = X.mask(X > 1)
    assert_array_equal(fast.predict(gappy.astype(object).mask(X > 1, pd.NA)), model.predict(gappy))


class Secretive:
    """A wrapper whose attributes fail with an error of its own."""

    def __init__(self):
        self.model, self.classes_ = LogisticRegression().fit(ROWS, y), np.arange(2)

    def fit(self, X, y):
        return self

    def predict(self, X):
        return self.model.predict(X)

    @property
    def n_features_in_(self):
        raise NotImplementedError("ask the server")


def test_a_member_whose_columns_cannot_be_read_still_votes():
    with pytest.warns(UserWarning, match="which columns this Secretive expects.*ask the server"):
        fast = ev.accelerate([member := Secretive()] * 3)
    assert_array_equal(fast.predict(ROWS), member.predict(ROWS))


class FailingSupport(VarianceThreshold):
    def get_support(self, indices=False):
        if indices:
            raise NotImplementedError("masks only")
        return SelectorMixin.get_support(self)


def test_a_transformer_that_cannot_be_read_runs_its_own_code():
    model = make_pipeline(FailingSupport(), forest()).fit(ROWS, y)
    with pytest.warns(UserWarning, match="FailingSupport: converting it raised.*masks only"):
        fast = ev.accelerate(model)
    assert_allclose(fast.predict_proba(ROWS), model.predict_proba(ROWS))
