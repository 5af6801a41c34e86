"""`explain` against each library's own contributions, and against shap."""

import warnings

import lightgbm
import numpy as np
import pytest
import xgboost
from catboost import Pool
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import earlyvote as ev
from earlyvote.predictor import model_of
from tests.importers.catboost import support as cat
from tests.importers.test_cover import AMOUNT, CODES, GAPPY, LABELS, WEIGHTS, xgboost_matrix


@pytest.fixture(scope="module")
def shap():
    with warnings.catch_warnings(action="ignore"):  # It warns about Matplotlib on import.
        return pytest.importorskip("shap")


def assert_matches(why, contributions, tolerance):
    """``contributions`` has each score's values, and then its base value."""
    n_rows, n_features = why.values.shape[:2]
    expected = contributions.reshape(n_rows, -1, n_features + 1).swapaxes(1, 2)
    expected = expected[..., 0] if expected.shape[2] == 1 else expected
    found = np.concatenate([why.values, why.base_values[:, None]], axis=1)
    assert found.shape == expected.shape
    assert_allclose(found, expected, rtol=0, atol=tolerance)


def assert_sums_to(why, scores, tolerance=1e-12):
    assert_allclose(why.values.sum(axis=1) + why.base_values, scores, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (AMOUNT, {}),
        (AMOUNT, {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0}),
        (AMOUNT, {"zero_as_missing": True}),
        (AMOUNT, {"min_gain_to_split": 1e9}),
        (LABELS == 0, {"objective": "binary", "sigmoid": 2}),
        (LABELS, {"objective": "multiclass", "num_class": 3}),
    ],
)
def test_lightgbm(target, options):
    X = GAPPY * (np.arange(len(GAPPY)) % 7 > 0)[:, None]
    data = lightgbm.Dataset(X, target, weight=WEIGHTS, categorical_feature=[3])
    booster = lightgbm.train({"min_data_per_group": 5, "verbose": -1, **options}, data, 4)
    fast = ev.accelerate(booster)
    assert_matches(fast.explain(X), booster.predict(X, pred_contrib=True), 1e-12)
    why = fast.explain(X, background=X[:30])
    assert_sums_to(why, scores := booster.predict(X, raw_score=True))
    assert_allclose(why.base_values[0], scores[:30].mean(axis=0))


def test_lightgbms_forest_is_explained_on_its_mean():
    options = {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1, "verbose": -1}
    booster = lightgbm.train(options, lightgbm.Dataset(GAPPY, AMOUNT), 4)
    why = ev.accelerate(booster).explain(GAPPY)
    assert_matches(why, booster.predict(GAPPY, pred_contrib=True) / 4, 1e-12)
    assert_sums_to(why, booster.predict(GAPPY))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (LABELS == 0, {"objective": "binary:logistic"}),
        (LABELS, {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2}),
        (AMOUNT, {"booster": "dart", "rate_drop": 0.5}),
        (np.column_stack([AMOUNT, LABELS]), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*dart")
def test_xgboost(target, options):
    booster = xgboost.train(options, xgboost_matrix(target, weight=WEIGHTS), 3)
    expected = booster.predict(xgboost_matrix(), pred_contribs=True)
    assert_matches(ev.accelerate(booster).explain(GAPPY), expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        ("Regressor", AMOUNT, {"depth": 6}),
        ("Regressor", AMOUNT, {"depth": 9, "iterations": 2}),  # Too deep for a table of leaves.
        ("Classifier", LABELS, {}),
    ],
)
def test_catboost(kind, target, options):
    model = cat.make(kind, **options).fit(GAPPY, target, sample_weight=WEIGHTS)
    expected = model.get_feature_importance(Pool(GAPPY), "ShapValues")
    assert_matches(ev.accelerate(model).explain(GAPPY), expected, 1e-6)
    model.set_scale_and_bias(0.5, model.get_scale_and_bias()[1])  # Its own values ignore a scale.
    assert_sums_to(ev.accelerate(model).explain(GAPPY), model.predict(GAPPY, "RawFormulaVal"))


@pytest.mark.parametrize("policy", ["Depthwise", "Lossguide"])
def test_catboosts_unbalanced_trees_sum_to_the_score_though_its_own_values_do_not(policy):
    model = cat.make("Regressor", iterations=3, depth=6, grow_policy=policy).fit(GAPPY, AMOUNT)
    why = ev.accelerate(model).explain(GAPPY)
    assert_sums_to(why, model.predict(GAPPY))
    assert_allclose(why.base_values, model.predict(GAPPY).mean())


@pytest.mark.parametrize("one_hot_max_size", [2, 8])
def test_catboosts_counters_and_their_combinations(one_hot_max_size):
    frame, amount = cat.shop()
    options = {"cat_features": cat.CATEGORIES, "one_hot_max_size": one_hot_max_size}
    model = cat.make("Regressor", iterations=30, max_ctr_complexity=4, **options).fit(frame, amount)
    fast = ev.accelerate(model)
    assert any(len(own.terms) > 1 for own in model_of(fast).steps[0].projections)
    why = fast.explain(frame)
    assert why.feature_names == tuple(frame)
    expected = model.get_feature_importance(Pool(frame, cat_features=cat.CATEGORIES), "ShapValues")
    assert_matches(why, expected, 1e-9)
    assert_array_equal(fast.explain(frame.iloc[0].to_dict()).values, why.values[:1])
    rows, others = (Pool(frame[s], amount[s], cat.CATEGORIES) for s in (slice(9), slice(9, 30)))
    expected = model.get_feature_importance(rows, "ShapValues", reference_data=others)
    assert_matches(fast.explain(frame[:9], frame[9:30]), expected, 1e-9)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (DecisionTreeRegressor(), np.column_stack([AMOUNT, LABELS])),
        (ensemble.RandomForestClassifier(4, class_weight="balanced"), LABELS),
        (ensemble.ExtraTreesClassifier(4), LABELS == 0),
        (ensemble.GradientBoostingClassifier(n_estimators=4, subsample=0.5), LABELS == 0),
        (ensemble.HistGradientBoostingRegressor(max_iter=4), AMOUNT),
        (ensemble.IsolationForest(n_estimators=4, max_features=3), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scikit_learn_against_shap(model, target, shap):
    fast, X = ev.accelerate(model.set_params(random_state=0).fit(CODES, target)), CODES[:40]
    for others in (None, CODES[40:70]):
        why, explainer = fast.explain(X, others), shap.TreeExplainer(model, others)
        values, base = explainer.shap_values(X, check_additivity=False), explainer.expected_value
        if isinstance(model, ensemble.ExtraTreesClassifier):
            values, base = values[..., 1], base[1]
        assert why.values.shape == values.shape
        assert_allclose(why.values, values, rtol=0, atol=1e-6)
        assert_allclose(why.base_values[0], np.squeeze(base), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "target", "score"),
    [
        (ensemble.AdaBoostClassifier(n_estimators=5), LABELS, "decision_function"),
        (ensemble.AdaBoostClassifier(n_estimators=5), LABELS == 0, "decision_function"),
        (
            ensemble.GradientBoostingClassifier(n_estimators=3, max_depth=1),
            LABELS,
            "decision_function",
        ),
        (
            ensemble.HistGradientBoostingClassifier(max_iter=3, categorical_features=[3]),
            LABELS,
            "decision_function",
        ),
        (ensemble.BaggingClassifier(n_estimators=3, max_features=2), LABELS, "predict_proba"),
        (ensemble.BaggingRegressor(n_estimators=3, bootstrap_features=True), AMOUNT, "predict"),
        (
            ensemble.VotingClassifier(
                [(str(d), DecisionTreeClassifier(max_depth=d)) for d in (2, 4)], voting="soft"
            ),
            LABELS,
            "predict_proba",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_models_that_shap_refuses_sum_to_their_score(model, target, score):
    fast, scores = ev.accelerate(model.fit(CODES, target)), getattr(model, score)(CODES)
    assert_sums_to(fast.explain(CODES), scores)
    assert_sums_to(why := fast.explain(CODES, CODES), scores)
    assert_allclose(why.values.mean(axis=0), 0, atol=1e-12)  # Each pair of rows cancels.


def test_a_transformed_target_is_explained_before_its_inverse():
    trees = ensemble.GradientBoostingRegressor(n_estimators=3)
    model = TransformedTargetRegressor(trees, func=np.log, inverse_func=np.exp)
    why = ev.accelerate(model.fit(CODES, np.exp(AMOUNT))).explain(CODES)
    assert_sums_to(why, np.log(model.predict(CODES)))


def test_bands_and_rules_change_no_value():
    forest = ensemble.RandomForestClassifier(9, random_state=0).fit(CODES, LABELS == 0)
    why = ev.accelerate(forest).explain(CODES)
    assert_sums_to(why, forest.predict_proba(CODES)[:, 1])
    for options in ({"bands": [0.2, 0.7]}, {"confidence": 0.9}):
        other = ev.accelerate(forest, **options).explain(CODES)
        assert_array_equal(other.values, why.values)
        assert other.class_indices is None


def test_shap_takes_the_result(shap):
    frame, amount = cat.shop()
    frame = frame.rename(columns={"count": "head count"}).astype({"town": "category"})
    frame = frame.drop(columns="kind")
    model = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1).fit(frame, amount)
    why = ev.accelerate(model).explain(frame[:9])
    assert why.to_shap().data is None
    for rows in (frame[:9], frame[:9].iloc[:, ::-1].to_dict("records"), frame[:9].to_numpy()):
        theirs = why.to_shap(rows)
        assert isinstance(theirs, shap.Explanation)
        assert_array_equal(theirs[:, "town"].values, why.values[:, 1])
        assert_array_equal(theirs.data[:, 1:3], frame[:9][["town", "head count"]])
        assert theirs[3].base_values == why.base_values[3]
    with pytest.raises(ValueError, match="X has 2 rows, but 9 were explained"):
        why.to_shap(frame[:2])
