import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

import earlyvote as ev
from tests.differential.clean import lightgbm_reads_as_dense
from tests.helpers import ROOT, assert_same, edge_rows
from tests.importers.boosting.data import ODD, recoded, shop, table

X, y = table(3, missing=True)
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def classifier(n=8, **settings):
    return lgb.LGBMClassifier(
        n_estimators=n, **{"n_jobs": 1, "verbose": -1, "min_child_samples": 3, **settings}
    )


@given(
    st.sampled_from([2, 4]),
    st.booleans(),
    st.fixed_dictionaries(
        {},
        optional={
            "num_leaves": st.sampled_from([2, 300]),
            "zero_as_missing": st.just(True),
            "use_missing": st.just(False),
            "boosting_type": st.sampled_from(["rf", "dart"]),
            "sigmoid": st.just(0.3),
            "max_bin": st.sampled_from([4, 1024]),
            "min_split_gain": st.sampled_from([5.0, 1e9]),
        },
    ),
)
def test_any_settings_and_values(n_classes, missing, settings):
    X, y = table(n_classes, missing)
    model = classifier(subsample=0.7, subsample_freq=1, **settings).fit(
        X, np.take([11, 3, 5, 4], y)
    )
    rows = edge_rows(ev.accelerate(model), X, ODD)
    with np.errstate(all="ignore"):
        narrow = rows.astype(np.float32)
    with lightgbm_reads_as_dense():
        for given_rows in (narrow, sparse.csr_matrix(rows), sparse.csr_matrix(narrow)):
            assert_same(model, given_rows, check_every=1)
    votes = assert_same(model, rows, check_every=99).decide(rows).votes
    if settings.get("boosting_type") != "rf":
        assert_array_equal(
            votes[:, 1] if n_classes == 2 else votes, model.predict(rows, raw_score=True)
        )


def test_integer_arrays_become_float32_and_integer_frames_float64():
    large = 2**24 + np.arange(400)[:, None] % 8
    model = classifier().fit(large.astype(float), large[:, 0] % 2)
    assert (model.predict(large) != model.predict(pd.DataFrame(large))).any()
    assert_same(model, large)
    assert_same(model, pd.DataFrame(large))


@pytest.mark.parametrize("rate", [0.1, 40.0])
def test_one_versus_all_even_where_probabilities_saturate(rate):
    assert_same(classifier(objective="multiclassova", learning_rate=rate, sigmoid=2.0).fit(X, y), X)


def test_other_objectives_and_one_class():
    assert_same(classifier(objective="cross_entropy").fit(X, y > 0), X)
    assert_same(classifier(objective="multiclass", num_class=2).fit(X, y > 0), X)
    assert_same(classifier().fit(X, ["same"] * len(X)), X)


@pytest.mark.parametrize("ordered", [False, True])
def test_frames_are_recoded_and_unseen_categories_go_right(ordered, tmp_path):
    frame, y = shop()
    frame["code"] = frame["code"].cat.as_ordered() if ordered else frame["code"]
    model = classifier(min_data_per_group=5).fit(frame, y)
    model.booster_.save_model(tmp_path / "model.txt")
    unseen = frame.assign(town=frame["town"].cat.rename_categories({"Bath": "York"}))
    for rows in (frame, recoded(frame), unseen, frame.set_axis(list("abcd"), axis=1)):
        assert_same(tmp_path / "model.txt", rows, model)
    fast = ev.accelerate(model)
    assert_array_equal(fast.predict(frame.astype({"town": "str"})), model.predict(frame))
    with pytest.raises(ValueError, match="type that it had"):
        fast.predict(frame.astype({"code": int}))
    # LightGBM would read these by position, and say nothing.
    with pytest.raises(ValueError, match="another order"):
        fast.predict(frame.iloc[:, [2, 1, 0, 3]])


def test_categories_in_arrays_are_truncated():
    codes = np.random.default_rng(0).integers(70, size=(2000, 2)).astype(float)
    model = classifier(min_data_per_group=5).fit(codes, codes[:, 0] % 3, categorical_feature=[0, 1])
    odd = [-1, -0.5, -0.0, 0.5, 3.9, 6, 7, 69, 70, 2.0**31, 1e20, np.nan, np.inf, -np.inf]
    assert_same(model, np.array([*((a, b) for a in odd for b in odd), *codes]))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_early_stopping_and_boosters(n_classes):
    labels = y % n_classes
    model = classifier(80, learning_rate=0.8)
    train, held = lgb.Dataset(X[:300], labels[:300]), lgb.Dataset(X[300:], labels[300:])
    settings = (
        {"objective": "binary"} if n_classes == 2 else {"objective": "multiclass", "num_class": 3}
    )
    stop = [lgb.early_stopping(4, verbose=False)]
    booster = lgb.train(
        {**settings, "verbose": -1, "eta": 0.8},
        train,
        80,
        [held],
        callbacks=stop,
        keep_training_booster=True,
    )
    fast, shares = ev.accelerate(booster), booster.predict(X)
    assert fast.rule_.n_members == booster.best_iteration < booster.current_iteration()
    assert_array_equal(fast.predict(X), shares > 0.5 if n_classes == 2 else shares.argmax(axis=1))
    assert assert_same(model.fit(X, labels), X).rule_.n_members == model.n_estimators_


def test_damaged_files_never_crash(tmp_path):
    frame, y = shop()
    content = classifier(2, num_leaves=4).fit(frame, y).booster_.model_to_string().encode()
    random, path, n_refused = np.random.default_rng(0), tmp_path / "model", 0
    for trial in range(100):
        damaged, place = bytearray(content), random.integers(content.index(b"end of trees"))
        damaged[place] = random.choice([*b"0189- \n", 255])
        path.write_bytes(damaged[:place] if trial % 5 == 0 else damaged)
        try:
            ev.accelerate(path).predict(frame)
        except ValueError:
            n_refused += 1
    assert 20 < n_refused < 100  # 20 are cut short. Some other damage is harmless.


def logistic_loss(truth, margins):
    return 1 / (1 + np.exp(-margins)) - truth, np.full(len(truth), 0.25)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (classifier, NotFittedError, "LGBMClassifier is not fitted"),
        (lambda: classifier(pred_early_stop=True).fit(X, y), ValueError, "pred_early_stop"),
        (lambda: classifier(objective=logistic_loss).fit(X, y > 0), ValueError, "custom"),
    ],
)
def test_refusals_name_the_cause(make, error, message):
    model = make()
    with pytest.raises(error, match=message):
        ev.accelerate(model)


def test_an_early_forest_whose_leaves_hold_probabilities_is_refused():
    with pytest.raises(ValueError, match=r"2\.2\.2 or earlier"):
        ev.accelerate(ROOT / "tests/fixtures/lightgbm-releases/lightgbm-2.2.2-forest.txt")
