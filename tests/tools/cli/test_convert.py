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
from sklearn.base import clone
from sklearn.decomposition import IncrementalPCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.pipeline import make_pipeline

import earlyvote as ev
from earlyvote.tools.cli import convert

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
    assert json.loads(run("convert original -o m.ev --json").out)["rule"] == "exact"
    assert labels(run("predict m.ev rows.csv")) == ev.accelerate(pipeline).predict(people).tolist()


def test_a_decision_threshold_is_saved_and_verified(run, files, people, pipeline):
    model = clone(pipeline).fit(people.drop(columns="label"), people["floor"] * people.index > 400)
    joblib.dump(model, "original")
    options = "--decision-threshold 0.2 --confidence 1 --verify rows.csv"
    assert run(f"convert original -o m.ev {options}").code == 0
    expected = model.predict_proba(people)[:, 1] >= 0.2
    assert (expected != model.predict(people)).any()
    assert labels(run("predict m.ev rows.csv")) == list(map(str, expected))
    joblib.dump(pipeline, "three")
    assert "two classes" in run("convert three -o m.ev --decision-threshold 0.2").err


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
    assert "exact rule" in run(f"convert {name} --verify rows.csv -o m.ev").out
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
    model = make_pipeline(IncrementalPCA(), RandomForestClassifier(5, random_state=0)).fit(
        X, people["label"]
    )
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
        (lambda: pickle.dumps(RandomForestRegressor()), 1, "not fitted"),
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


@pytest.mark.parametrize("confidence", [1.0, 0.6])
def test_verify_counts_what_stopping_early_changes(run, people, confidence):
    X, noise = people[["height cm", "floor"]], np.random.default_rng(0).integers(2, size=200)
    joblib.dump(model := RandomForestClassifier(31, random_state=0).fit(X[:200], noise), "original")
    people.to_csv("rows.csv")
    line = f"convert original --confidence {confidence} --verify rows.csv -o m.ev"
    assert "All 400 rows get the original's label" in run(line).out
    n_changed = np.sum(ev.load("m.ev").predict(X) != model.predict(X))
    assert (n_changed > 0) == (confidence < 1)
    expected = {"n_rows": 400, "n_changed": n_changed, "n_misread": 0, "misread_rows": []}
    assert json.loads(run(line, "--json").out)["verify"] == expected


def test_verify_finds_what_saving_broke(run, files, people, pipeline, monkeypatch):
    other = clone(pipeline).fit(people.drop(columns="label"), np.roll(people["label"], 1))
    rows = (np.flatnonzero(other.predict(people) != pipeline.predict(people)) + 2).tolist()
    monkeypatch.setattr(convert, "load", lambda *_, **__: ev.accelerate(other))
    joblib.dump(pipeline, "original")
    done = run("convert original --verify rows.csv -o m.ev --json")
    assert (done.code, Path("m.ev").exists(), json.loads(done.out)["output"]) == (1, False, None)
    assert json.loads(done.out)["verify"]["misread_rows"] == rows[:10]
    assert f"on {len(rows)} of 400 rows" in done.err
    assert f"Rows: {rows[0]}, {rows[1]}," in done.err


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("original --verify absent.csv -o m.ev", 3, "absent.csv"),
        ("original --verify rows.csv -o rows.csv", 2, "overwrite"),
        ("original --verify empty.csv -o m.ev", 1, "no rows"),
        ("accelerated --verify rows.csv -o m.ev", 1, "no original"),
        ("dump.json -o m.ev", 1, "a dump of XGBoost"),
    ],
)
def test_what_cannot_be_verified_says_why(run, files, people, pipeline, line, code, message):
    joblib.dump(pipeline, "original")
    joblib.dump(files, "accelerated")
    people[:0].to_csv("empty.csv", index=False)
    Path("dump.json").write_text('[\n  { "nodeid": 0, "leaf": 0.5 }\n]')
    done = run(f"convert {line}")
    assert (done.code, Path("m.ev").exists()) == (code, False)
    assert message in done.err
