import gzip
import json
from pathlib import Path

import pandas as pd
import pytest
from catboost import CatBoostClassifier
from numpy.testing import assert_allclose
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev
from earlyvote.tools.tables import decoding

QUIET = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}


def as_lines(frame):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in frame.to_dict("records"))


SAVED = {
    "plain": str.encode,
    "a mark, CRLF and blank lines": lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last line end": lambda text: text.strip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=list(SAVED))
def test_lines_go_in_and_come_out(run, files, people, pipeline, save, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE", 5000)
    Path("rows.jsonl").write_bytes(save(as_lines(people)))
    assert run("predict model.ev rows.jsonl --id id --id floor --proba -o out.jsonl").code == 0
    answers = list(map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines()))
    assert [(a["id"], a["floor"]) for a in answers] == list(
        zip(people.id, people.floor, strict=True)
    )
    assert [answer["prediction"] for answer in answers] == pipeline.predict(people).tolist()
    assert_allclose([a["probability_007"] for a in answers], pipeline.predict_proba(people)[:, 1])


def test_a_null_is_not_an_empty_text(run):
    rows = pd.DataFrame({"note": ["", "late", "missing"] * 20})
    filler = SimpleImputer(missing_values=None, strategy="constant", fill_value="missing")
    model = make_pipeline(filler, OneHotEncoder(), DecisionTreeClassifier())
    ev.accelerate(model.fit(rows.astype(object), [0, 1, 2] * 20)).save("filled.ev")
    ev.accelerate(CatBoostClassifier(3, **QUIET).fit(rows, [0, 1, 2] * 20, ["note"])).save("cat.ev")
    Path("rows.jsonl").write_text('{"note": "late"}\n{"note": null}\n')
    assert run("predict filled.ev rows.jsonl").out.split()[1:] == ["1", "2"]
    done = run("predict cat.ev rows.jsonl")
    assert (done.code, done.out) == (1, "")
    assert "is missing" in done.err


def test_fit_takes_keys_that_are_absent_and_numbers_that_change_their_type(run, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE", 300)
    rows = [{"x": n if n < 50 else n + 0.5, "y": int(n > 30)} for n in range(100)] + [{"y": 1}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run("fit rows.jsonl --target y -o model.ev").code == 0
    assert run("predict model.ev rows.jsonl").out.split()[1:101:99] == ["0", "1"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"height cm": 1', "line 3 is not valid JSON"),
        ("[1, 2]", "line 3 is not an object"),
        ("[" * 100_000, "line 3 is not valid JSON"),
        ('{"height cm": [1], "region": "EU", "floor": 1}', "row 3, column 'height cm' holds '[1]'"),
    ],
    ids=["cut short", "a list", "too deep", "nested"],
)
def test_a_bad_line_is_named(run, files, people, line, cause):
    Path("rows.jsonl").write_text(as_lines(people[:2]) + line, "utf-8")
    done = run("predict model.ev rows.jsonl")
    assert (done.code, done.out) == (1, "")
    assert cause in done.err


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_array_is_refused_as_such(run, files, indent):
    Path("rows.json").write_text(json.dumps([{"floor": 1}, {"floor": 2}], indent=indent))
    done = run("predict model.ev rows.json")
    assert done.code == 1
    assert "JSON Lines" in done.err
