import runpy
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import earlyvote as ev
from tests import cluster_models as models
from tests.helpers import ROOT
from tests.importers.numbers import kinds

testclient = pytest.importorskip("fastapi.testclient", reason="needs fastapi and httpx")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    def start(original, confidence=1.0):
        ev.accelerate(original, confidence=confidence).save(tmp_path / "model.ev")
        monkeypatch.setenv("EARLYVOTE_MODEL", str(tmp_path / "model.ev"))
        return testclient.TestClient(runpy.run_path(str(ROOT / "examples/serve.py"))["app"])

    return start


def ask_each(client, frame):
    rows = [[None if pd.isna(cell) else cell for cell in row] for row in frame.to_numpy().tolist()]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda row: client.post("/predict", json={"row": row}).json(), rows))


def test_concurrent_requests_get_the_original_labels(serve):
    frame, y = models.numbers(200)
    original, rows = models.forest().fit(frame, y), frame[:40].mask(frame > 2)
    with serve(original) as client:
        assert ask_each(client, rows) == [{"label": label} for label in original.predict(rows)]


def test_text_and_missing_values(serve):
    pipeline, frame = models.text_pipeline()
    rows = pd.concat([frame[:10], frame[frame.isna().any(axis=1)][:20]])
    with serve(pipeline) as client:
        assert ask_each(client, rows) == [{"label": label} for label in pipeline.predict(rows)]


def test_probabilities_come_with_their_classes(serve):
    frame, y = models.numbers(200)
    with serve(original := models.forest().fit(frame, y)) as client:
        answer = client.post("/predict_proba", json={"row": frame.iloc[0].tolist()}).json()
    shares = original.predict_proba(frame[:1])[0].tolist()
    assert answer == {"classes": original.classes_.tolist(), "probabilities": shares}


def test_a_bad_row_is_refused_with_the_cause(serve):
    with serve(models.forest().fit(*models.numbers(200))) as client:
        for row, cause in (([1, 2], "expecting 6"), ([0] * 5 + ["7"], "has text"), (3, "list")):
            response = client.post("/predict", json={"row": row})
            assert response.status_code == 422
            assert cause in response.text


def test_rows_by_name(serve):
    pipeline, frame = models.text_pipeline()
    with serve(pipeline) as client:
        row = frame.dropna().iloc[:1]
        (request,) = row.to_dict("records")
        assert client.post("/predict", json={"row": request}).json()["label"] == pipeline.predict(
            row
        )
        refusal = client.post("/predict", json={"row": {}})
    assert (refusal.status_code, "lacks the key" in refusal.text) == (422, True)


@pytest.mark.parametrize("kind", ["regressor", "several numbers", "several labels", "sparse flags"])
def test_other_kinds_of_answer(serve, kind):
    original, row = kinds.fitted(kind)[0], kinds.FRAME[:1]
    with serve(original, "auto") as client:
        request = {"row": row.to_dict("records")[0]}
        answer, shares = (client.post(f"/{m}", json=request) for m in ("predict", "predict_proba"))
    key, status = ("label", 200) if hasattr(original, "classes_") else ("value", 404)
    assert answer.json() == {key: kinds.dense(original.predict(row))[0].tolist()}
    assert shares.status_code == status


def test_an_online_model_shows_its_status(serve, tmp_path):
    frame, y = models.numbers(200)
    with serve(original := models.forest().fit(frame, y)) as client:
        assert client.get("/status").status_code == 404
    ev.online(ev.load(tmp_path / "model.ev"), max_disagreement=0.01).save(tmp_path / "model.ev")
    with testclient.TestClient(runpy.run_path(str(ROOT / "examples/serve.py"))["app"]) as client:
        assert ask_each(client, frame[:9]) == [{"label": y} for y in original.predict(frame[:9])]
        status = client.get("/status").json()
    assert (status["n_rows"], status["bound"], status["max_disagreement"]) == (9, 0, 0.01)


def test_reasons(serve):
    frame, y = models.numbers(200)
    why = ev.accelerate(original := models.forest().fit(frame, y)).explain(frame[:1])
    request = {"row": frame.iloc[0].to_dict()}
    with serve(original) as client:
        for query, top in ("", why.top(3)), ("?k=1&largest=false", why.top(1, largest=False)):
            found = client.post(f"/reasons{query}", json=request).json()["reasons"]
            assert [(reason["name"], reason["value"]) for reason in found] == top[0]
        for query in "k=0", "output=9":
            assert client.post(f"/reasons?{query}", json=request).status_code == 422
