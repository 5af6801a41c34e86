"""The MLflow flavour, through MLflow's own loader and server. The oracle is the original model."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.decomposition import IncrementalPCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import earlyvote as ev
from earlyvote.tools.cli.main import main

mlflow = pytest.importorskip("mlflow")
flavour = pytest.importorskip("earlyvote.mlflow")
pytestmark = pytest.mark.filterwarnings(r"ignore:::(mlflow|sqlalchemy|alembic|pydantic)(\..*)?")

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": RANDOM.integers(18, 80, 300),
        "net pay": np.where(RANDOM.random(300) < 0.1, np.nan, RANDOM.normal(size=300)),
        "job": RANDOM.choice(["clerk", "nurse", "pilot"], 300),
        "zone": RANDOM.choice([10, 20, 30], 300),
    }
)
FLAGS = (FRAME["age"] > 45) ^ (FRAME["job"] == "pilot") ^ (FRAME["zone"] == 20)
LABELS, NUMBERS = np.where(FLAGS, "yes", "no"), FRAME[["age", "zone"]].astype(float)
TYPED = FRAME.astype({"job": "category", "zone": "category"})


def pipeline():
    steps = make_column_transformer((OneHotEncoder(), ["job"]), remainder=StandardScaler())
    return make_pipeline(steps, LGBMClassifier(n_estimators=9, verbose=-1)).fit(FRAME, LABELS)


@pytest.fixture(autouse=True)
def own_folder_and_path(tmp_path, monkeypatch):
    """MLflow puts a model's code on the path, and may write where it runs."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("make", "X"),
    [
        (pipeline, FRAME),
        (lambda: LGBMClassifier(n_estimators=9, verbose=-1).fit(TYPED, LABELS), TYPED),
        (lambda: XGBClassifier(n_estimators=9, enable_categorical=True).fit(TYPED, FLAGS), TYPED),
        (lambda: RandomForestClassifier(5).fit(NUMBERS.to_numpy(), FLAGS), NUMBERS.to_numpy()),
        (lambda: LGBMRegressor(n_estimators=9, verbose=-1).fit(NUMBERS, FLAGS), NUMBERS),
    ],
    ids=["pipeline", "LightGBM", "XGBoost", "no names", "regressor"],
)
def test_pyfunc_gives_the_originals_answers(make, X):
    flavour.save_model(ev.accelerate(model := make()), "model")
    served = mlflow.pyfunc.load_model("model")
    assert_array_equal(served.predict(X), model.predict(X))
    assert_array_equal(flavour.load_model("model").predict(X), model.predict(X))
    if hasattr(model, "predict_proba"):
        assert_allclose(served.predict(X, {"method": "predict_proba"}), model.predict_proba(X))
    with pytest.raises(mlflow.MlflowException, match="method must be one of predict"):
        served.predict(X, {"method": "save"})


def test_requirements_are_pinned_and_name_no_package_that_a_stranger_could_own():
    flavour.save_model(ev.accelerate(pipeline()), "model", extra_pip_requirements=["rich==13"])
    pinned = dict(line.split("==") for line in Path("model/requirements.txt").read_text().split())
    assert pinned["numpy"] == np.__version__
    assert pinned["rich"] == "13"
    assert not {"earlyvote", "lightgbm"} & set(pinned)
    assert Path("model/code/earlyvote/__init__.pyi").is_file()


def test_a_failure_leaves_nothing_and_overwrites_nothing(tmp_path):
    opaque = make_pipeline(IncrementalPCA(), RandomForestClassifier(3)).fit(NUMBERS, FLAGS)
    with pytest.raises(TypeError, match="allow_skops"):
        flavour.save_model(ev.accelerate(opaque), "model")
    with pytest.raises(TypeError, match="Pass the result of earlyvote.accelerate"):
        flavour.save_model(opaque, "model")
    assert list(tmp_path.iterdir()) == []
    flavour.save_model(ev.accelerate(opaque), "model", allow_skops=True)
    with pytest.raises(FileExistsError, match="Choose a new folder"):
        flavour.save_model(ev.accelerate(pipeline()), "model")
    assert_array_equal(mlflow.pyfunc.load_model("model").predict(NUMBERS), opaque.predict(NUMBERS))
    with pytest.raises(ValueError, match="earlyvote.mlflow.load_model"):
        ev.accelerate("model")


def test_a_text_stage_without_its_original_is_refused(tmp_path):
    def by_length(texts):
        return [len(text) % 2 for text in texts]

    texts = [f"the number {n}" for n in range(400)]
    with warnings.catch_warnings(action="ignore"):  # Whether a stage is worthwhile does not matter.
        fast = ev.accelerate(by_length, max_disagreement=0.1, calibration=texts, classes=[0, 1])
    with pytest.raises(TypeError, match="without its original"):
        flavour.save_model(fast, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_logged_model_loads_by_its_address(tmp_path):
    model = pipeline()
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    try:
        with mlflow.start_run():
            address = flavour.log_model(ev.accelerate(model), "churn").model_uri
        assert_array_equal(flavour.load_model(address).predict(FRAME), model.predict(FRAME))
    finally:
        mlflow.set_tracking_uri(None)


@pytest.mark.parametrize(
    ("library", "model"),
    [
        ("sklearn", make_pipeline(StandardScaler(), RandomForestClassifier(5))),
        ("xgboost", XGBClassifier(n_estimators=5)),
        ("lightgbm", LGBMClassifier(n_estimators=5, verbose=-1)),
        ("catboost", CatBoostClassifier(5, verbose=False, allow_writing_files=False)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_librarys_folder_is_converted(library, model):
    model.fit(NUMBERS, FLAGS.astype(int))
    options = {"serialization_format": "cloudpickle"} if library in ("sklearn", "lightgbm") else {}
    getattr(mlflow, library).save_model(model, "theirs", pip_requirements=[], **options)
    assert main(["convert", "theirs", "-o", "model.ev"]) == 0
    for fast in (ev.accelerate("theirs"), ev.load("model.ev")):
        assert_allclose(fast.predict_proba(NUMBERS), model.predict_proba(NUMBERS), atol=1e-7)
        assert fast.audit(NUMBERS, original=Path("theirs")).disagreement == 0
    with pytest.raises(ValueError, match="pass its folder to earlyvote.accelerate"):
        flavour.load_model("theirs")


@pytest.mark.skipif(os.name != "posix", reason="It ends the server by its process group.")
def test_mlflows_server_answers_requests_with_nulls():
    flavour.save_model(ev.accelerate(model := pipeline()), "model")
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(body):
        address, headers = (
            f"http://127.0.0.1:{port}/invocations",
            {"Content-Type": "application/json"},
        )
        with opener.open(
            urllib.request.Request(address, json.dumps(body).encode(), headers)
        ) as reply:
            return json.load(reply)["predictions"]

    command = f"-m mlflow models serve -m model --env-manager local -h 127.0.0.1 -p {port}"
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    server = subprocess.Popen(
        [sys.executable, *command.split()], env=os.environ | {"PATH": path}, start_new_session=True
    )
    try:
        while True:
            assert server.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        rows = json.loads(FRAME.to_json(orient="records", double_precision=15))
        blank = next(place for place, row in enumerate(rows) if row["net pay"] is None)
        assert post({"dataframe_records": rows}) == model.predict(FRAME).tolist()
        found = post({"dataframe_records": [rows[blank]], "params": {"method": "predict_proba"}})
        assert_allclose(found, model.predict_proba(FRAME[blank : blank + 1]))
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post({"dataframe_records": [rows[0] | {"age": "old"}]})
        with refusal.value as reply:
            assert "row 0, column 'age'" in reply.read().decode()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
