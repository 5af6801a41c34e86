"""Models of numbers alone, against CatBoost's own answers."""

import catboost
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import earlyvote as ev
from tests.helpers import edge_rows
from tests.importers.boosting.data import ODD
from tests.importers.catboost.support import (
    POLICIES,
    assert_equal,
    assert_same,
    halves,
    make,
    numbers,
    saved,
    thirds,
)

X, AMOUNT = numbers()
NEW = numbers(seed=1)[0]
FRAME = pd.DataFrame(X, columns=["a", "b b", "c", "still", "é"])
TWO, THREE = halves(AMOUNT), thirds(AMOUNT)
PAIR = np.column_stack([AMOUNT, X[:, 0]])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_scores_are_the_same_on_and_beside_every_border(policy, nan_mode, tmp_path):
    model = make("Regressor", grow_policy=policy, nan_mode=nan_mode).fit(X, AMOUNT)
    with np.errstate(over="ignore"):
        rows = edge_rows(ev.accelerate(model), X, ODD)
        for source in (model, saved(model, tmp_path, "cbm"), saved(model, tmp_path, "json")):
            assert_same(model, rows, ev.accelerate(source))


@pytest.mark.parametrize(
    ("loss", "y", "ulps"),
    [
        *((loss, AMOUNT, 0) for loss in ("MAE", "Huber:delta=1", "Quantile:alpha=0.2", "Cox")),
        *((loss, abs(AMOUNT), 4) for loss in ("Poisson", "Tweedie:variance_power=1.5")),
        ("RMSEWithUncertainty", AMOUNT, 4),
        ("MultiQuantile:alpha=0.1,0.5,0.9", AMOUNT, 0),
        ("MultiRMSE", PAIR, 0),
        ("MultiRMSE", PAIR[:, :1], 0),
        ("SurvivalAft", np.column_stack([abs(AMOUNT), abs(AMOUNT) + 1]), 0),
    ],
)
def test_a_regressor_gives_what_its_loss_does(loss, y, ulps, tmp_path):
    model = make("Regressor", loss_function=loss).fit(X, y)
    for source in (model, saved(model, tmp_path, "cbm"), saved(model, tmp_path, "json")):
        assert_same(model, NEW, ev.accelerate(source), ulps)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (TWO.astype(bool), {}),
        (TWO * 5 - 2, {}),
        (TWO / 10, {}),
        (np.take(["1", "0"], TWO), {}),
        (np.take(["no", "yes"], TWO), {"class_names": ["yes", "no"]}),
        (AMOUNT, {"target_border": 0.5}),
        (1 / (1 + np.exp(-AMOUNT)), {"loss_function": "CrossEntropy"}),
        (TWO, {"loss_function": "Focal:focal_alpha=0.3;focal_gamma=2"}),
        (THREE == 0, {"boost_from_average": True}),
        (TWO, {"loss_function": "MultiClass"}),
        (np.take(["b", "c", "a"], THREE), {"grow_policy": "Depthwise"}),
        (THREE * 1.5, {"grow_policy": "Lossguide"}),
        (THREE, {"loss_function": "MultiClassOneVsAll"}),
        (THREE * 2, {"classes_count": 6}),
        (THREE * 2, {"classes_count": 6, "loss_function": "MultiClassOneVsAll"}),
        (THREE * 2, {"class_names": [4, 1, 2, 0]}),
        (PAIR > 0, {"loss_function": "MultiLogloss"}),
        (TWO[:, None], {"loss_function": "MultiLogloss"}),
        ((PAIR > 0) * 0.9, {"loss_function": "MultiCrossEntropy"}),
    ],
)
def test_a_classifier_gives_its_own_labels(y, options, tmp_path):
    model = make("Classifier", **options).fit(X, y)
    for source in (model, saved(model, tmp_path, "cbm"), saved(model, tmp_path, "json")):
        fast = assert_same(model, NEW, ev.accelerate(source))
        if y.shape != (len(y), 1):
            assert_equal(fast.classes_, model.classes_)
        assert not hasattr(fast, "decision_function")
        assert fast.audit(NEW, original=source).misread_rows == ()


def test_a_model_of_one_class():
    model = make("Classifier", allow_const_label=True).fit(X, np.full(len(X), 3))
    assert_equal(ev.accelerate(model).predict(NEW), model.predict(NEW))


@pytest.mark.parametrize("scale", [0.37, -2.5, 0.0])
def test_scale_and_bias_follow_the_sum(scale):
    for kind, loss, y, bias in [
        ("Regressor", "RMSE", AMOUNT, 0.123),
        ("Regressor", "MultiRMSE", PAIR, [0.1, -7.0]),
        ("Classifier", "Logloss", TWO, -0.4),
        ("Classifier", "MultiClass", THREE, [0.3, -0.2, 0.31]),
    ]:
        model = make(kind, loss_function=loss).fit(X, y)
        model.set_scale_and_bias(scale, bias)
        assert_same(model, NEW)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5, 0.987654321, 1.0])
def test_a_probability_threshold_is_followed_to_the_last_bit(threshold, tmp_path):
    for y, loss in [(PAIR > 0, "MultiLogloss"), (TWO, "MultiClass"), (TWO, "Logloss")]:
        model = make("Classifier", loss_function=loss).fit(X, y)
        model.set_probability_threshold(threshold)
        ev.accelerate(saved(model, tmp_path, "json")).save(tmp_path / "model.ev")
        assert_same(model, NEW, ev.load(tmp_path / "model.ev"))
    chosen = ev.accelerate(model, decision_threshold=0.6).predict(NEW)
    assert_equal(chosen, (model.predict_proba(NEW)[:, 1] >= 0.6).astype(np.int64))
    if 0 < threshold < 1:
        model.set_leaf_values(0 * model.get_leaf_values())
        cut = -np.log(1 / threshold - 1)
        for bias in (np.nextafter(cut, -9), cut, np.nextafter(cut, 9)):
            model.set_scale_and_bias(1, float(bias))
            assert_same(model, NEW)


def test_rankers_plain_models_and_sums_give_raw_scores():
    groups = np.arange(len(X)) // 10
    for loss in ("YetiRank", "PairLogit", "QueryRMSE"):
        fast = assert_same(make("Ranker", loss_function=loss).fit(X, THREE, group_id=groups), NEW)
        assert "ranker" in repr(fast)
    assert_same(make("", loss_function="Poisson").fit(X, abs(AMOUNT)), NEW)
    assert_same(make("", loss_function="MultiClass").fit(X, THREE), NEW)
    parts = [make("Classifier", depth=depth).fit(X, TWO) for depth in (2, 5)]
    assert_same(total := catboost.sum_models(parts, [0.3, 0.7]), NEW)
    assert_same(catboost.to_classifier(total), NEW)


def test_only_the_trees_that_were_kept_count():
    model = make("Regressor", iterations=60, learning_rate=1)
    model.fit(X[:60], AMOUNT[:60], eval_set=(X[60:], AMOUNT[60:]), use_best_model=True)
    assert assert_same(model, NEW).rule_.n_members == model.tree_count_ < 60


@pytest.mark.parametrize("y", [TWO, THREE])
def test_classifiers_stop_early(y):
    model = make("Classifier", iterations=100, learning_rate=0.1).fit(X, y)
    rows = numbers(2000, seed=2)[0]
    exact, raw = ev.accelerate(model).decide(rows), model.predict(rows, "RawFormulaVal")
    assert exact.labels.tolist() == model.predict(rows).ravel().tolist()
    asked_all = exact.n_members == 100
    assert 0 < asked_all.mean() < 0.9
    assert_equal(exact.votes[asked_all, -1], raw.reshape(len(rows), -1)[asked_all, -1])
    changed = []
    for seed in range(3, 8):  # One calibration in twenty may exceed the budget.
        fast = ev.accelerate(model, max_disagreement=0.02, calibration=numbers(2000, seed=seed)[0])
        assert fast.decide(rows).n_members.mean() < 40
        changed.append((fast.predict(rows) != model.predict(rows)).mean())
    assert np.median(changed) < 0.02


def test_inside_scikit_learns_wrappers():
    steps = SimpleImputer(), StandardScaler()
    assert_same(make_pipeline(*steps, make("Classifier")).fit(FRAME, THREE), FRAME)
    assert_same(make_pipeline(*steps, make("Regressor")).fit(X, AMOUNT), NEW)
    assert_same(GridSearchCV(make("Regressor"), {"depth": [2, 3]}, cv=2).fit(X, AMOUNT), NEW)
    assert_same(CalibratedClassifierCV(make("Classifier"), cv=2).fit(X, TWO), NEW)
    for loss in ("Logloss", "MultiClass"):
        inner = make("Classifier", loss_function=loss)
        assert_same(FixedThresholdClassifier(inner, threshold=0.8).fit(X, TWO), NEW)


def test_frames_are_matched_by_name():
    model = make("Regressor", ignored_features=["c"]).fit(FRAME, AMOUNT)
    fast, expected = ev.accelerate(model), model.predict(FRAME)
    assert fast.feature_names_in_.tolist() == list(FRAME)
    for frame in (FRAME.iloc[:, ::-1], FRAME.assign(more=1), FRAME.drop(columns=["c", "still"])):
        assert_same(model, frame, fast)
        assert_same(model, pl.from_pandas(frame), fast)
        assert_equal(fast.predict(pa.table(frame)), expected)
    assert_equal(fast.predict(FRAME.to_dict("records")), expected)
    for frame in (FRAME.drop(columns="a"), pd.DataFrame(X)):
        with pytest.raises(catboost.CatBoostError):
            model.predict(frame)
        with pytest.raises(ValueError, match="Missing columns: 'a'"):
            fast.predict(frame)
    with pytest.raises(ValueError, match="several columns named 'a'"):
        fast.predict(FRAME[[*FRAME, "a"]])


def test_integers_are_names_too_but_an_array_gives_none():
    shuffled = pd.DataFrame(NEW)[[4, 2, 0, 1, 3]]
    assert_same(make("Regressor").fit(pd.DataFrame(X), AMOUNT), shuffled)
    assert not hasattr(assert_same(make("Regressor").fit(X, AMOUNT), shuffled), "feature_names_in_")


def test_features_that_were_dropped_need_not_be_given():
    model = make("Regressor").fit(FRAME, AMOUNT)
    expected = model.predict(FRAME)
    model.drop_unused_features()
    fast = assert_same(model, FRAME.drop(columns="still"))
    assert_equal(fast.predict(FRAME.drop(columns="still").to_dict("records")), expected)
    assert_equal(fast.predict(X), expected)


def test_other_containers():
    model = make("Regressor").fit(X, AMOUNT)
    thinned = np.where(abs(NEW) < 0.7, 0, NEW)
    for rows in (scipy.sparse.csr_matrix(thinned), scipy.sparse.csc_matrix(thinned)):
        assert_same(model, rows)
    whole = np.nan_to_num(3 * NEW).astype(np.int16)
    for rows in (NEW.astype(">f8"), NEW.astype("f2"), whole, pd.DataFrame(NEW).astype("Float64")):
        assert_same(model, rows)
    listed = [[None if cell != cell else cell for cell in row] for row in NEW.tolist()]
    assert_equal(ev.accelerate(model).predict(listed), model.predict(listed))


def test_refusals_name_their_cause(tmp_path):
    with pytest.raises(NotFittedError, match="CatBoostRanker is not fitted"):
        ev.accelerate(make("Ranker"))
    model = make("Regressor").fit(X, AMOUNT)
    fast = ev.accelerate(model)
    for call in (fast.predict, fast.audit):
        with pytest.raises(TypeError, match="CatBoost's Pool.*Pass the frame"):
            call(catboost.Pool(X))
    with pytest.raises(ValueError, match="no classes.*CatBoostRegressor"):
        ev.accelerate(catboost.CatBoostClassifier().load_model(saved(model, tmp_path, "cbm")))


@pytest.mark.parametrize("kind", ["text", "embedding"])
def test_text_and_embedding_features_are_refused_by_name(kind, tmp_path):
    cells = np.take(["a b c", "d e f"], TWO) if kind == "text" else list(np.nan_to_num(X))
    model = make("Classifier", iterations=2, **{f"{kind}_features": ["cells"]})
    model.fit(FRAME.assign(cells=cells), TWO)
    for source in (model, saved(model, tmp_path, "cbm")):
        with pytest.raises(ValueError, match=f"{kind} features are not supported"):
            ev.accelerate(source)
