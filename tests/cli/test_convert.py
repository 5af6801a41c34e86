import json
import pickle
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.pipeline import make_pipeline

import earlyvote as ev
from earlyvote.cli import convert

SAVERS = {
    "joblib": lambda model, name: joblib.dump(model, name, compress=3),
    "pickle": lambda model, name: Path(name).write_bytes(pickle.dumps(model)),
    "skops": skops.io.dump,
    "accelerated": lambda model, name: joblib.dump(ev.accelerate(model), name),
}


def labels(done):
    assert done.code == 0, done.err
    return done.out.splitlines()[1:]


@pytest.mark.parametrize("kind", SAVERS)
def test_each_kind_of_file_is_converted(run, files, people, pipeline, kind):
    SAVERS[kind](pipeline, "original")
    assert json.loads(run("convert original -o m.ev --json").out)["confidence"] == 0.99
    assert labels(run("predict m.ev rows.csv")) == ev.accelerate(pipeline).predict(people).tolist()


@pytest.mark.parametrize("name", ["model.json", "model.ubj", "model.txt"])
def test_boosters_files_with_categories(run, files, people, name):
    X = people[["height cm", "region", "floor"]].replace("Ås", "AS").astype({"region": "category"})
    y, options = pd.factorize(people["label"])[0], {"n_estimators": 5, "n_jobs": 1}
    if name.endswith("txt"):
        model = lightgbm.LGBMClassifier(**options, verbose=-1).fit(X, y)
        model.booster_.save_model(name)
    else:
        model = xgboost.XGBClassifier(**options, enable_categorical=True).fit(X, y)
        model.save_model(name)
    X.iloc[:, ::-1].to_csv("rows.csv")
    assert "exact rule" in run(f"convert {name} -o m.ev").out
    assert labels(run("predict m.ev rows.csv")) == model.predict(X).astype(str).tolist()


def test_calibration_on_a_files_rows(run, files, people, pipeline, monkeypatch):
    joblib.dump(pipeline, "original")
    line = "convert original --calibration rows.csv --max-disagreement 0.05 -o m.ev"
    assert run(line).code == 0
    expected = ev.accelerate(pipeline, max_disagreement=0.05, calibration=people).rule_
    assert repr(ev.load("m.ev").rule_) == repr(expected)
    monkeypatch.setattr(convert, "MAX_CALIBRATION_ROWS", 150)
    assert (run(line).code, ev.load("m.ev").rule_.n_rows) == (0, 150)


def test_skops_parts_need_leave_on_both_sides(run, files, people):
    X = people[["height cm", "floor"]]
    model = make_pipeline(PCA(), RandomForestClassifier(5, random_state=0)).fit(X, people["label"])
    joblib.dump(model, "original")
    for line in ("convert original --confidence 1 -o m.ev", "predict m.ev rows.csv"):
        code, _, err = run(line)
        assert (code, "--allow-skops" in err, "allow_skops" in err) == (1, True, False)
        assert (done := run(line, "--allow-skops")).code == 0
    assert labels(done) == model.predict(X).tolist()


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        (lambda: b"a,b\n1,2\n", 1, "not a joblib, pickle or skops file"),
        (lambda: b"x,y\n1,2\n", 1, "not a joblib, pickle or skops file"),
        (lambda: Path("model.ev").read_bytes(), 1, "needs no converting"),
        (lambda: pickle.dumps(np.arange(99))[:-30], 1, "damaged"),
        (lambda: b"\x80\x02cabsent_package\nModel\n.", 4, "absent_package"),
        (lambda: pickle.dumps(RandomForestRegressor()), 1, "regressor"),
        (lambda: pickle.dumps(RandomForestClassifier()), 1, "not fitted"),
        (lambda: b'{"learner": 1}', 1, "original"),
    ],
)
def test_what_cannot_be_converted_says_why(run, files, content, code, message):
    Path("original").write_bytes(content())
    done = run("convert original -o m.ev")
    assert (done.code, Path("m.ev").exists()) == (code, False)
    assert message in done.err


def test_the_help_warns_of_pickles(run):
    assert "pickle or joblib file runs code" in " ".join(run("convert --help").out.split())
