"""A model answers as the release of XGBoost that made it, whichever is installed."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import earlyvote as ev
from tests.importers.boosting.old_libraries import amounts, rows
from tests.importers.boosting.xgboost_releases import ASKED, FOLDER, path_of, rows_for

WRITTEN = json.loads((FOLDER / "answers.json").read_text())
INSTALLED = tuple(map(int, xgb.__version__.split(".")[:2]))
# These need the release that wrote them, or for 3.3's a later one, to be compared.
NEEDS = {
    "xgboost-3.3.0-new-dart.ubj": (3, 3),
    "xgboost-3.3.0-new-expectiles.ubj": (3, 3),
    "xgboost-3.4.1-new-dart.ubj": (3, 4),
    "xgboost-3.4.1-new-unsigned.ubj": (3, 4),
    "xgboost-3.5.0-new-towns.ubj": (3, 5),
}

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*WARNING")  # XGBoost's, about old files.


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("name", WRITTEN)
def test_a_file_answers_as_its_writer_did(name, is_installed, monkeypatch, tmp_path):
    if not is_installed:
        monkeypatch.setitem(sys.modules, "xgboost", None)
    X = rows_for(name, rows())[ASKED]
    ev.accelerate(path_of(name), example=X).save(tmp_path / "model.ev")
    fast = ev.load(tmp_path / "model.ev")
    for method, written in WRITTEN[name].items():
        if method == "predict" and "expectiles" not in name:
            assert fast.predict(X).tolist() == written
        else:  # An exponential's last bit depends on the platform.
            assert_allclose(getattr(fast, method)(X), written, rtol=2e-6)


@pytest.mark.parametrize("name", WRITTEN)
def test_the_installed_release_is_asked_as_the_writer_or_not_at_all(name):
    X = rows_for(name, rows())
    fast = ev.accelerate(path_of(name), example=X)
    if NEEDS.get(name, INSTALLED) <= INSTALLED:
        assert fast.audit(X, original=path_of(name)).misread_rows == ()
    else:
        with pytest.raises(ValueError, match="The installed XGBoost cannot"):
            fast.audit(X, original=path_of(name))


def test_only_the_newer_file_has_sorted_quantiles():
    for release, is_sorted in (("3.2.0", False), ("3.3.0", False), ("3.4.1", True)):
        fast = ev.accelerate(path := FOLDER / f"xgboost-{release}-new-quantiles.ubj")
        assert (np.diff(fast.predict(rows())) >= 0).all() == is_sorted, path


def test_raw_logits_are_labelled_by_their_margin():
    fast = ev.accelerate(FOLDER / "xgboost-3.5.0-raw-logits.ubj")
    second = fast.predict_proba(rows())[:, 1]
    assert ((second > 0.5) & (second < expit(0.5))).any()
    assert_array_equal(fast.predict(rows()), second > expit(0.5))


@pytest.mark.skipif(INSTALLED < (3, 5), reason="Earlier releases give the margins themselves.")
def test_raw_logits_for_several_labels_are_refused():
    X, y = amounts()
    model = xgb.XGBClassifier(n_estimators=2, objective="binary:logitraw")
    with pytest.raises(ValueError, match="flags that do not follow its probabilities"):
        ev.accelerate(model.fit(X, np.c_[y > np.median(y), y > y.mean()]))


def test_an_old_wrappers_labels_can_be_replaced():
    path, X = path_of("xgboost-1.0.2-wrapper-labels.json"), rows()
    assert ev.accelerate(path).classes_.tolist() == ["ash", "elm", "oak"]
    numbers = ev.accelerate(path, classes=[0, 1, 2]).predict(X)
    assert_array_equal(np.take(["ash", "elm", "oak"], numbers), ev.accelerate(path).predict(X))


@pytest.mark.skipif(INSTALLED < (3, 3), reason="Expectiles came with XGBoost 3.3.")
@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
@pytest.mark.parametrize("alpha", [0.8, [0.1, 0.5, 0.9]])
def test_expectiles(alpha, strategy):
    settings = {"expectile_alpha": alpha, "multi_strategy": strategy, "n_estimators": 5}
    model = xgb.XGBRegressor(objective="reg:expectileerror", **settings).fit(*amounts())
    assert_allclose(ev.accelerate(model).predict(rows()), model.predict(rows()), 1e-6, strict=True)


@pytest.mark.skipif(INSTALLED < (3, 4), reason="Earlier releases cannot save these types.")
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "UInt32", "Int64"])
def test_categories_of_any_integer_type(dtype):
    values = pd.Series([0, 1, np.iinfo(dtype.lower()).max] * 20, dtype=dtype)
    X = pd.DataFrame({"code": values.astype("category")})
    model = xgb.XGBRegressor(n_estimators=3).fit(X, np.arange(60) % 3)
    assert_array_equal(ev.accelerate(model).predict(X), model.predict(X))
