"""Models that join the whole answers of others, or transform them."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from scipy.sparse import csr_matrix
from sklearn import preprocessing as p
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import earlyvote as ev
from tests.importers.numbers.support import TRAIN, X, Y, assert_same, check, reloaded, y

FRAME = pd.DataFrame(X[:, :3], columns=["a", "b", "c"]).assign(d=np.where(y > 1.5, "hi", "lo"))
FOREST, BOOSTED = RandomForestRegressor(4, random_state=0), XGBRegressor(n_estimators=4, n_jobs=1)


def encoded(model):
    steps = make_column_transformer((p.OneHotEncoder(), ["d"]), remainder="passthrough")
    return make_pipeline(steps, model)


@pytest.mark.parametrize(
    "inner",
    [
        DecisionTreeClassifier(max_depth=2),  # Its probabilities tie.
        GradientBoostingClassifier(n_estimators=4),
        XGBClassifier(n_estimators=4, n_jobs=1),
        DecisionTreeRegressor(max_depth=2),
    ],
    ids=lambda inner: type(inner).__name__,
)
@pytest.mark.parametrize(
    "labels",
    [np.array(["x", "y", "z"])[Y.argmax(1)], np.where(y > 1.5, 3, 11), (Y > 1).astype(int)],
    ids=["three", "two", "several labels"],
)
def test_one_versus_rest(inner, labels):
    check(OneVsRestClassifier(inner).fit(X[TRAIN], labels[TRAIN]), ulps=2)


@pytest.mark.filterwarnings("ignore:Label .* is present in all training examples")
@pytest.mark.parametrize("place", [0, 2])
def test_one_versus_rest_with_a_label_that_never_varies(place):
    labels = (Y > 1).astype(int)
    labels[:, place] = place > 0
    model = OneVsRestClassifier(GradientBoostingClassifier(n_estimators=4))
    check(model.fit(X, labels))
    found, expected = ev.accelerate(model.fit(X, csr_matrix(labels))).predict(X), model.predict(X)
    assert_same(found, expected)


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("inner", [FOREST, BOOSTED], ids=["forest", "boosted"])
def test_a_regressor_for_each_output(inner, n_outputs):
    model = encoded(MultiOutputRegressor(inner)).fit(FRAME, Y[:, :n_outputs])
    assert_same(check(model, FRAME).predict(FRAME.iloc[4].to_dict()), model.predict(FRAME[4:5]))


def test_a_classifier_for_each_output():
    check(MultiOutputClassifier(RandomForestClassifier(4)).fit(X[TRAIN], Y[TRAIN].round() % 3))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("weights", [None, [1, 5, 2, 0.5]])
def test_a_mean_of_regressors_with_their_own_steps(weights):
    parts = FOREST, "drop", BOOSTED, LGBMRegressor(n_estimators=4, verbose=-1, n_jobs=1)
    named = [(str(i), m if m == "drop" else encoded(m)) for i, m in enumerate(parts)]
    check(VotingRegressor(named, weights=weights).fit(FRAME, y), FRAME)


def test_weights_of_float32_keep_a_mean_of_float32():
    check(VotingRegressor([("a", BOOSTED), ("b", BOOSTED)], weights=np.float32([0.1, 3])).fit(X, y))


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize("inner", [FOREST, BOOSTED], ids=["forest", "boosted"])
@pytest.mark.parametrize("target", [y, y[:, None], np.abs(Y)], ids=["flat", "column", "three"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"func": np.log1p, "inverse_func": np.expm1},
        *({"transformer": kind()} for kind in (p.StandardScaler, p.MinMaxScaler, p.RobustScaler)),
    ],
    ids=str,
)
def test_a_transformed_target(inner, target, options):
    model = TransformedTargetRegressor(encoded(inner), **options)
    check(model.fit(FRAME[TRAIN], target[TRAIN]), FRAME)


def test_another_transformer_of_the_target_runs_as_it_is_and_needs_skops():
    model = TransformedTargetRegressor(FOREST, transformer=p.PowerTransformer()).fit(X, y)
    fast = check(model, allow_skops=True)
    assert fast.predict(X[:0]).shape == (0,)
    with pytest.raises(TypeError, match="Cannot save the target's PowerTransformer"):
        reloaded(fast)


def test_a_part_that_is_refused_is_named_with_its_wrapper():
    model = VotingRegressor([("a", FOREST), ("b", SVR())]).fit(X, y)
    with pytest.raises(TypeError, match="in this VotingRegressor. SVR is not among"):
        ev.accelerate(model)


def test_parts_whose_answers_cannot_be_joined_are_refused_by_name():
    quantiles = XGBRegressor(
        n_estimators=1, objective="reg:quantileerror", quantile_alpha=[0.1, 0.9]
    )
    with pytest.raises(TypeError, match="holds a XGBRegressor that gives each row several answers"):
        ev.accelerate(MultiOutputRegressor(quantiles).fit(X, Y))
    with pytest.raises(TypeError, match="decision_function of a IsolationForest"):
        ev.accelerate(OneVsRestClassifier(IsolationForest(n_estimators=2)).fit(X, y > 1.5))
