"""Every kind of tree model against its original. `.ci/export` runs these: each compiles kernels."""

import datetime

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    IsolationForest,
    RandomForestClassifier,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    PowerTransformer,
    QuantileTransformer,
    StandardScaler,
)

import earlyvote as ev
from tests.exporting.helpers import ODD_NAME, customers, exported
from tests.helpers import confused_pair

RANDOM = np.random.default_rng(0)
X, ROWS = RANDOM.normal(size=(600, 4)), RANDOM.normal(size=(5000, 4))
SCORE = X[:, 0] + X[:, 1] ** 2 + RANDOM.normal(size=600)
THREE = np.digitize(SCORE, [0, 2])


def boosted(kind=lightgbm.LGBMClassifier, **options):
    return kind(n_estimators=15, verbose=-1, n_jobs=1, **options)


def forest(**options):
    return RandomForestClassifier(20, random_state=0, **options)


def assert_same(package, original, rows, given=None):
    for method in ("predict", "predict_proba", "decision_function", "score_samples"):
        if hasattr(package, method):
            found = getattr(package, method)(rows if given is None else given)
            expected = getattr(original, method)(rows)
            if isinstance(expected, list):  # One array for each output.
                found, expected = np.hstack(found), np.hstack(expected)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)
            else:
                np.testing.assert_array_equal(found, expected)


MODELS = {
    "forest": (forest(), THREE),
    "impure": (forest(min_samples_leaf=5), THREE),
    "xgboost": (xgboost.XGBClassifier(n_estimators=15), THREE),
    "linear_leaves": (boosted(lightgbm.LGBMRegressor, linear_tree=True), SCORE),
    "isolation": (IsolationForest(n_estimators=15, random_state=0), None),
    "outputs": (MultiOutputClassifier(boosted()), np.c_[THREE, SCORE > 1]),
    "one_vs_rest": (OneVsRestClassifier(boosted()), THREE),
    "mean": (VotingRegressor([(n, boosted(lightgbm.LGBMRegressor)) for n in "ab"]), SCORE),
    "sigmoid": (CalibratedClassifierCV(boosted(), cv=3), SCORE > 1),
    "isotonic": (CalibratedClassifierCV(forest(), method="isotonic", cv=3), THREE),
    "soft": (VotingClassifier([("a", boosted()), ("b", forest())], voting="soft"), THREE),
    "power": (make_pipeline(PowerTransformer(), boosted()), THREE),
    "encoded": (make_pipeline(StandardScaler(), Binarizer(), OneHotEncoder(), boosted()), THREE),
    "quantiles": (make_pipeline(QuantileTransformer(n_quantiles=50), boosted()), THREE),
    "polynomial": (make_pipeline(PolynomialFeatures(), boosted()), THREE),
    "target": (
        TransformedTargetRegressor(
            boosted(lightgbm.LGBMRegressor), func=np.log1p, inverse_func=np.expm1
        ),
        np.abs(SCORE),
    ),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", MODELS)
def test_models_of_numbers(name, tmp_path):
    model, y = MODELS[name]
    fast = ev.accelerate(model.fit(X, y))
    package = exported(fast, tmp_path / name)
    assert_same(package, model, ROWS)
    if hasattr(package, "decide"):
        np.testing.assert_array_equal(package.decide(ROWS)[1], fast.decide(ROWS).n_members)


def test_a_rule_that_drops_classes(tmp_path):
    _, fast, rows = confused_pair()
    package = exported(fast, tmp_path / "dropping")
    for some in (rows[:1], rows[:20], rows):
        labels, n_members = package.decide(some)
        np.testing.assert_array_equal(labels, fast.predict(some))
        np.testing.assert_array_equal(n_members, fast.decide(some).n_members)


def test_a_forest_under_the_bayesian_rule_with_nan(tmp_path):
    fast = ev.accelerate(RandomForestClassifier(100, random_state=0).fit(X, THREE), confidence=0.9)
    rows = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.05, np.nan, ROWS)
    labels, n_members = exported(fast, tmp_path / "early").decide(rows)
    np.testing.assert_array_equal(labels, fast.predict(rows))
    np.testing.assert_array_equal(n_members, fast.decide(rows).n_members)
    assert n_members.mean() < 50


@pytest.mark.parametrize("library", ["catboost", "lightgbm", "xgboost"])
def test_a_librarys_own_categories(library, tmp_path):
    (frame, labels), (rows, _) = customers(1000), customers(500, seed=1)
    frame, rows = (own.rename(columns={ODD_NAME: "hours worked"}) for own in (frame, rows))
    if library == "catboost":
        options = {"cat_features": ["job", "floor"], "allow_writing_files": False, "verbose": 0}
        model = catboost.CatBoostClassifier(30, **options)
        rows.loc[::7, "floor"] = -1234
    else:
        model = boosted() if library == "lightgbm" else xgboost.XGBClassifier(n_estimators=15)
        model.set_params(**{"enable_categorical": True} if library == "xgboost" else {})
        frame, rows = (
            own.astype({"job": "category", "floor": "category"}) for own in (frame, rows)
        )
    model.fit(frame, (labels == "stays").astype(int))
    package = exported(ev.accelerate(model, example=frame), tmp_path / f"own_{library}")
    for given in (rows, rows.to_dict("records"), pa.table(rows)):
        assert_same(package, model, rows, given)


def add_calendar(frame):
    when = pd.to_datetime(frame["when"])
    columns = {"month": when.dt.month, "weekday": when.dt.day_of_week, "hour": when.dt.hour}
    return pd.DataFrame(columns | {"ratio": np.log(frame["a"] ** 2 + 1) / np.hypot(frame["b"], 2)})


def test_a_traced_step_with_dates(tmp_path):
    seconds = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, len(X))
    frame = pd.DataFrame({"when": seconds.astype("M8[s]"), "a": X[:, 0], "b": X[:, 1]})
    y = frame["when"].dt.month + frame["when"].dt.day_of_week + frame["when"].dt.hour / 4 + X[:, 0]
    model = make_pipeline(FunctionTransformer(add_calendar), boosted(lightgbm.LGBMRegressor))
    fast = ev.accelerate(model.fit(frame, y), example=frame)
    package = exported(fast, tmp_path / "dated")
    as_text = frame.astype({"when": str})
    for given in (frame, pa.table(frame), as_text.to_dict("records"), pa.table(as_text)):
        assert_same(package, model, frame, given)
    row = {"when": datetime.date(2024, 2, 29), "a": 1.0, "b": 2.0}
    assert package.predict(row) == fast.predict(row).tolist()
    for text in ("2023-02-29", "2024-01-31 24:00", "2024-01-31T10:00:00.", "2024-1-31", "x" * 99):
        with pytest.raises(ValueError, match="column 'when' must hold a date"):
            package.predict(row | {"when": text})
    with pytest.raises(ValueError, match="column 'when' must have a time zone if"):
        package.predict(row | {"when": "2024-01-31T10:00+01:00"})


def test_numpy_booleans_are_categories_for_catboost(tmp_path):
    frame = pd.DataFrame({"size": X[:, 0], "is_new": X[:, 1] > 0})
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = catboost.CatBoostRegressor(10, cat_features=["is_new"], **options).fit(frame, X[:, 1])
    rows = [{"size": frame.iat[row, 0], "is_new": frame.iat[row, 1]} for row in range(20)]
    found = exported(ev.accelerate(model), tmp_path / "booleans").predict(rows)
    np.testing.assert_allclose(found, model.predict(frame[:20]), rtol=1e-13)


@pytest.mark.parametrize("has_steps", [False, True])
def test_floats_are_not_categories_for_catboost(has_steps, tmp_path):
    frame = pd.DataFrame({"size": X[:, 0], "floor": (X[:, 1] > 0).astype(int) + 1})
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = catboost.CatBoostRegressor(10, cat_features=["floor"], **options)
    if has_steps:
        steps = make_column_transformer(
            (StandardScaler(), ["size"]), remainder="passthrough", verbose_feature_names_out=False
        )
        model = make_pipeline(steps.set_output(transform="pandas"), model)
    fast = ev.accelerate(model.fit(frame, X[:, 1]))
    package, floats = exported(fast, tmp_path / "floors"), frame.astype(float)
    np.testing.assert_array_equal(package.predict(pa.table(frame)), model.predict(frame))
    coded = pa.table(floats.astype({"floor": "category"}))
    for rows in (floats, pa.table(floats), coded, *[floats.to_numpy()] * (not has_steps)):
        for predict in (fast.predict, package.predict):
            with pytest.raises(ValueError, match="'floor'.*text or integers|1.*text or integers"):
                predict(rows)
