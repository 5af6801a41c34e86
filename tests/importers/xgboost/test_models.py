import json
import platform

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost as xgb
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import earlyvote as ev
from tests.helpers import assert_same, edge_rows, run_python
from tests.importers.boosting.data import ODD, recoded, shop, table

X, y = table(3, missing=True)

# Since 3.3 and 3.4, it says so of gblinear, of booster="dart" and of its random forests.
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*is deprecated")


def classifier(n=8, **settings):
    return xgb.XGBClassifier(n_estimators=n, n_jobs=1, **settings)


@given(
    st.sampled_from([2, 4]),
    st.booleans(),
    st.fixed_dictionaries(
        {},
        optional={
            "max_depth": st.sampled_from([1, 3, 12]),
            "tree_method": st.sampled_from(["exact", "approx"]),
            "gamma": st.sampled_from([3.0, 1e9]),
            "base_score": st.sampled_from([0.1, 0.5]),
            "num_parallel_tree": st.just(3),
            "subsample": st.just(0.6),
            "max_bin": st.sampled_from([4, 1024]),
            "booster": st.just("dart"),
            "rate_drop": st.just(0.4),
        },
    ),
)
@pytest.mark.filterwarnings("ignore:.*not used", "ignore:(?s).*Parameters")
def test_any_settings_and_values(n_classes, missing, settings):
    X, y = table(n_classes, missing)
    model = classifier(**settings).fit(X, y)
    rows = edge_rows(ev.accelerate(model), X, ODD)
    votes = assert_same(model, rows, check_every=99).decide(rows).votes
    margins = model.predict(rows, output_margin=True)
    # On ARM, XGBoost's compiler fuses dart's weighting with the sum, which moves the last bit.
    is_fused = settings.get("booster") == "dart" and platform.machine() in ("aarch64", "arm64")
    assert_allclose(votes[:, 1] if n_classes == 2 else votes, margins, 0, 1e-6 * is_fused)
    assert_same(model, X.astype(np.float32), check_every=1)


@pytest.mark.parametrize(
    "objective", ["binary:logitraw", "binary:hinge", "reg:logistic", "multi:softmax"]
)
def test_objectives(objective):
    assert_same(classifier(objective=objective).fit(X, y if "multi" in objective else y > 0), X)


@pytest.mark.parametrize("labels", [y > 0, np.arange(len(y)) % 2], ids=["learned", "tied"])
def test_two_classes_under_softprob_give_a_flag_for_each(labels, tmp_path):
    rows = X if labels.dtype == bool else np.zeros_like(X)
    model = classifier(objective="multi:softprob", num_class=2).fit(rows, labels)
    ev.accelerate(model).save(tmp_path / "model.ev")
    fast, shares = ev.load(tmp_path / "model.ev"), model.predict_proba(rows)
    for part in (rows, rows[:1]):
        assert_array_equal(fast.predict(part), model.predict(part), strict=True)
    assert_allclose(fast.predict_proba(rows), shares, rtol=1e-6)
    assert fast.audit(rows, original=model).misread_rows == ()
    cut = ev.accelerate(model, decision_threshold=0.4)
    assert_array_equal(cut.predict(rows), shares[:, 1] > 0.4)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_random_forest_counts_its_trees(n_classes):
    model = xgb.XGBRFClassifier(n_estimators=7, n_jobs=1).fit(X, y % n_classes)
    assert assert_same(model, X).rule_.n_members == 7


@pytest.mark.parametrize("missing", [0, -1.0])
def test_the_wrappers_missing_value(missing):
    filled = np.nan_to_num(X, nan=missing)
    model = classifier(missing=missing).fit(filled, y)
    for rows in (filled, X, sparse.csr_matrix(filled), filled.astype(int)):
        assert_same(model, rows)


def test_absent_sparse_entries_are_missing():
    dense = np.nan_to_num(X)
    model = classifier().fit(sparse.csr_matrix(dense), y)
    assert (model.predict(dense) != model.predict(sparse.csr_matrix(dense))).any()
    for rows in (sparse.csr_matrix(dense), sparse.csc_matrix(dense), sparse.csr_matrix(X), dense):
        assert_same(model, rows)


def test_early_stopping_binds_the_wrapper_and_its_file_but_not_the_booster(tmp_path):
    model = classifier(60, early_stopping_rounds=4, learning_rate=1.0)
    model.fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])], verbose=False)
    booster = model.get_booster()
    model.save_model(tmp_path / "wrapper.ubj")
    for source in (model, tmp_path / "wrapper.ubj"):
        assert assert_same(source, X, model).rule_.n_members == model.best_iteration + 1
    fast = ev.accelerate(booster)
    assert fast.rule_.n_members == model.best_iteration + 5
    assert_array_equal(fast.predict(X), booster.inplace_predict(X).argmax(axis=1))


@pytest.mark.parametrize("settings", [{}, {"max_cat_to_onehot": 99}])
def test_categories_are_recoded_by_name(settings):
    frame, y = shop()
    model = classifier(enable_categorical=True, **settings).fit(frame, y)
    fast = assert_same(model, frame)
    assert_same(model, recoded(frame))
    as_text = frame.assign(town=frame["town"].astype("str").where(frame["town"].notna()))
    assert_array_equal(fast.predict(as_text), model.predict(frame))
    with pytest.raises(ValueError, match="'town' holds the category 'York'"):
        fast.predict(as_text.assign(town="York"))
    with pytest.raises(ValueError, match="type that it had"):
        fast.predict(frame.astype({"code": int}))
    with pytest.raises(ValueError, match="another order"):
        fast.predict(frame.iloc[:, ::-1])


def test_a_polars_frame():
    frame, y = shop()
    towns = pl.Series(
        "town",
        frame["town"].astype(object).replace(np.nan, None).tolist(),
        pl.Enum(frame["town"].cat.categories.tolist()),
    )
    rows = pl.DataFrame({"price": frame["unit price"].to_numpy(), "town": towns})
    assert_same(classifier(enable_categorical=True).fit(rows, y), rows)


def test_negative_and_unlisted_categories_go_left():
    codes = np.random.default_rng(0).integers(20, size=(500, 2)).astype(float)
    model = classifier(enable_categorical=True, feature_types=["c", "c"]).fit(
        codes, codes.sum(1) % 3
    )
    odd = [-1, -0.5, -0.0, 0.5, 3.9, 19, 20, 64, 2.0**24, 2.0**31, 1e20, np.nan, np.inf, -np.inf]
    assert_same(model, np.array([(a, b) for a in odd for b in odd]))


def test_numbered_columns_a_pipeline_and_one_class():
    assert_same(classifier().fit(pd.DataFrame(X), y), pd.DataFrame(X))
    assert_same(make_pipeline(StandardScaler(), classifier()).fit(X, y), X)
    pytest.importorskip("xgboost", minversion="3.2")  # Earlier ones cannot fit one class.
    assert_same(classifier().fit(X, 0 * y), X)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_a_file_is_read_without_xgboost(suffix, tmp_path):
    frame, y = shop()
    model, path = classifier(enable_categorical=True).fit(frame, y), tmp_path / f"model.{suffix}"
    model.get_booster().save_model(path)
    assert_same(path, recoded(frame), model)
    assert ev.accelerate(str(path), classes=["a", "b", "c"]).predict(frame).tolist() == [
        "abc"[i] for i in model.predict(frame)
    ]
    code = (
        "import sys; sys.modules['xgboost'] = None; import earlyvote; "
        "print(earlyvote.accelerate(sys.argv[1]))"
    )
    assert "not verified: XGBoost is not installed" in run_python("-c", code, path)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_damaged_files_never_crash(suffix, tmp_path):
    content = classifier(2, max_depth=2).fit(X, y).get_booster().save_raw(suffix)
    random, path, n_refused = np.random.default_rng(0), tmp_path / "model", 0
    for trial in range(100):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.choice([*b"0189-", 0, 127, 255])
        path.write_bytes(damaged[: random.integers(len(content))] if trial % 5 == 0 else damaged)
        try:
            ev.accelerate(path).predict(X)
        except ValueError:
            n_refused += 1
    assert 20 < n_refused < 100  # 20 are cut short. Some other damage is harmless.


def test_a_cycle_is_refused(tmp_path):
    saved = json.loads(classifier(1).fit(X, y).get_booster().save_raw("json"))
    saved["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][1] = 1
    (tmp_path / "model").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="not trees"):
        ev.accelerate(tmp_path / "model")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (classifier, NotFittedError, "XGBClassifier is not fitted"),
        (lambda: classifier(booster="gblinear").fit(X, y), ValueError, "gblinear"),
        (lambda: classifier(objective="count:poisson").fit(X, y > 0), ValueError, "no classes"),
        (lambda: __file__, ValueError, "not an XGBoost"),
        (lambda: "no-such-model.json", FileNotFoundError, "no-such-model"),
    ],
)
def test_refusals_name_the_cause(make, error, message):
    model = make()
    with pytest.raises(error, match=message):
        ev.accelerate(model)


def test_a_missing_value_that_is_also_a_code():
    X = pd.DataFrame({"word": pd.Categorical(list("abc") * 20)})
    model = xgb.XGBClassifier(n_estimators=3, missing=0, enable_categorical=True)
    assert_same(model.fit(X, [0, 1, 0] * 20), X)
    others = pd.DataFrame({"word": pd.Categorical(["b", "c"])})  # "b" now has code 0.
    assert_array_equal(ev.accelerate(model).predict(others), model.predict(X[1:3]))
