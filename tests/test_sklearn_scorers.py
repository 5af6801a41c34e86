"""A predictor where scikit-learn expects a fitted classifier."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA, IncrementalPCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import earlyvote as ev

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["b c", "a", "d"])
Y = (FRAME["a"] * FRAME["d"] > 0).to_numpy(int)


def forest():
    return RandomForestClassifier(9, random_state=0)


@pytest.mark.parametrize("name", ["accuracy", "f1", "roc_auc", "neg_log_loss", "average_precision"])
def test_scorers_give_the_originals_score(name):
    model, scorer = forest().fit(FRAME[:100], Y[:100]), get_scorer(name)
    fast = ev.accelerate(model, confidence=1.0)
    assert scorer(fast, FRAME[100:], Y[100:]) == scorer(model, FRAME[100:], Y[100:])


@pytest.mark.parametrize("steps", [[], [StandardScaler()], [PCA(2)], [IncrementalPCA(2)]], ids=str)
def test_the_columns_are_the_users_own(steps):
    fast = ev.accelerate(make_pipeline(*steps, forest()).fit(FRAME, Y), confidence=1.0)
    for predictor in (fast, pickle.loads(pickle.dumps(fast))):
        assert predictor.n_features_in_ == 3
        np.testing.assert_array_equal(predictor.feature_names_in_, np.array(FRAME.columns, object))


def test_what_the_model_does_not_know_is_absent():
    unnamed = ev.accelerate(forest().fit(FRAME.to_numpy(), Y), confidence=1.0)
    assert (unnamed.n_features_in_, hasattr(unnamed, "feature_names_in_")) == (3, False)
    functions = ev.accelerate([len, len], classes=[0, 1], confidence=1.0)
    assert not hasattr(functions, "n_features_in_")
