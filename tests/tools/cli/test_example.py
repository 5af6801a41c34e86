"""``convert --example``, and what else ``convert`` checks before it trusts a model."""

import json

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn.base
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBClassifier

import earlyvote as ev
from tests.importers.boosting.old_libraries import rows, split
from tests.importers.boosting.xgboost_releases import ASKED, FOLDER, TOWNS, rows_for

WRITTEN = json.loads((FOLDER / "answers.json").read_text())
X, y, *_ = split(2)

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*WARNING")  # XGBoost's, about old files.


@pytest.mark.parametrize(
    ("names", "example", "is_enough"),
    [
        ("towns", "rows.csv", True),
        ("towns", "rows.parquet", True),
        ("cities", "rows.parquet", True),
        ("cities", "rows.csv", False),  # Text does not show the order of the three lost names.
    ],
)
def test_an_example_completes_the_names_that_xgboost_lost(run, names, example, is_enough):
    path = FOLDER / f"xgboost-3.2.0-new-{names}.ubj"
    frame = rows_for(path.name, rows())[ASKED]
    frame.to_csv("rows.csv", index=False)
    frame[:1].to_parquet("rows.parquet")
    refused = run("convert -o model.ev", path)
    assert (refused.code, "with --example, and" in refused.err) == (1, True)
    done = run(f"convert -o model.ev --example {example} --verify rows.csv", path)
    if not is_enough:
        assert (done.code, "Parquet" in done.err) == (1, True)
        return
    assert (done.code, "example rows" in " ".join(done.out.split())) == (0, True)
    assert run("predict model.ev rows.csv -o out.csv").code == 0
    assert_allclose(pd.read_csv("out.csv")["prediction"], WRITTEN[path.name]["predict"], 1e-6)


def test_calibration_rows_serve_as_the_example(run):
    random = np.random.default_rng(0)
    codes = random.integers(5, size=1500)
    frame = pd.DataFrame({"town": pd.Categorical.from_codes(codes, TOWNS)})
    frame["x"] = random.normal(size=len(frame))
    model = XGBClassifier(n_estimators=9, enable_categorical=True).fit(frame[:300], codes[:300] % 2)
    model.save_model("model.json")
    frame[300:].to_csv("rows.csv", index=False)
    done = run("convert model.json -o model.ev --max-disagreement 0.05 --calibration rows.csv")
    assert done.code == 0, done.err
    asked = [{"town": town, "x": 0} for town in TOWNS]
    assert ev.load("model.ev").predict(asked).tolist() == [0, 1, 0, 1, 0]


def test_any_model_is_checked_on_the_example_and_prints_only_json(run):
    joblib.dump(LGBMRegressor(n_estimators=2, min_data_in_leaf=5).fit(X, y), "model.joblib")
    pd.DataFrame(X[:17]).to_csv("rows.csv", index=False)
    run("info none.ev")  # This clears what the fit printed.
    done = run("convert model.joblib -o model.ev --example rows.csv --json")
    assert "17 example rows" in json.loads(done.out)["checked"]
    assert run("convert model.joblib -o model.ev --example absent.csv").code == 3
    assert run("convert model.joblib -o rows.csv --example rows.csv").code == 2
    assert "standard input" in run("convert model.joblib -o model.ev --example - --verify -").err


def test_a_calibrated_classifier_from_across_scikit_learn_1_10_is_refused(run, monkeypatch):
    forest = RandomForestClassifier(3, random_state=0).fit(X, y)
    calibrated = CalibratedClassifierCV(forest, cv=2).fit(X, y)
    is_newer = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 10)
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.9.1" if is_newer else "1.10.0")
        joblib.dump(forest, "forest.joblib")
        joblib.dump(calibrated, "calibrated.joblib")
    done = run("convert calibrated.joblib -o model.ev")
    assert (done.code, "under the release that fitted it" in done.err) == (1, True)
    done = run("convert forest.joblib -o model.ev")
    assert (done.code, "Trying to unpickle" in done.err) == (0, True)


def by_types(X):
    """Floats would be spelled "30.0", and cannot be inverted."""
    return X.assign(age=X.age.astype(str).isin(list(map(str, range(30, 90)))), owner=~X.owner)


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_a_step_is_traced_with_the_integers_and_booleans_of_the_example(run, name):
    ages = np.arange(200)
    train = pd.DataFrame({"age": ages, "income": ages * 37.0 % 101, "owner": ages % 3 == 0})
    model = make_pipeline(FunctionTransformer(by_types), LGBMRegressor(n_estimators=5))
    joblib.dump(model.fit(train, train.sum(axis=1)), "model.joblib")
    (train.to_csv if name.endswith("csv") else train.to_parquet)(name, index=False)
    done = run(f"convert model.joblib -o model.ev --example {name}")
    assert done.code == 0, done.err
    assert_allclose(ev.load("model.ev").predict(train), model.predict(train))
