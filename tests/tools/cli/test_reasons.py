"""``predict --reasons``, and the report's picture of which columns matter."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier

import earlyvote as ev
from earlyvote.tools.cli import reasons
from earlyvote.tools.report import importance
from tests import query_models as models

READERS = {
    "out.csv": lambda name: pd.read_csv(name, dtype=str),
    "out.jsonl": lambda name: pd.DataFrame(map(json.loads, Path(name).read_text().splitlines())),
    "out.parquet": pd.read_parquet,
}


def assert_written(written, top, prefix="reason"):
    for rank, (names, values) in enumerate(zip(top.names.T, top.values.T, strict=True), 1):
        assert [None if pd.isna(n) else n for n in written[f"{prefix}_{rank}"]] == names.tolist()
        np.testing.assert_array_equal(written[f"{prefix}_{rank}_value"].astype(float), values)


@pytest.mark.parametrize("name", READERS)
def test_each_format_has_the_predictors_reasons(run, files, people, name, monkeypatch):
    monkeypatch.setattr(reasons, "_BLOCK_VALUES", 2000)
    top = files.explain(people.drop(columns="label")).top(3)
    assert (top.indices < 0).any()
    assert run(f"predict model.ev rows.csv --reasons 3 -o {name}").code == 0
    assert_written(READERS[name](name), top)


def test_several_outputs_downwards_and_no_rows(run):
    fast, frame = models.fitted("two numbers")
    fast.save("m.ev")
    frame.to_parquet("rows.pq")
    frame[:0].to_parquet("none.pq")
    assert run("predict m.ev rows.pq --reasons 99 --smallest -o out.pq").code == 0
    written = pd.read_parquet("out.pq")
    for output in 0, 1:
        top = fast.explain(frame).top(3, largest=False, output=output)
        assert_written(written, top, f"reason_{output}")
    assert run("predict m.ev none.pq --reasons 3").out == ",".join(written) + "\n"


def test_names_stay_text_in_a_spreadsheet_and_in_the_report(run, monkeypatch):
    frame = models.FRAME[models.NUMBERS].set_axis(["=A1", "<b>", "c"], axis=1)
    (fast := ev.accelerate(models.forest().fit(frame, models.Y))).save("m.ev")
    frame.to_parquet("rows.pq")
    assert ",'=A1," in (out := run("predict m.ev rows.pq --reasons 1").out)
    assert ",=A1," not in out
    found = json.loads(run("report m.ev rows.pq -o r.html --json").out)["importance"]
    sizes = dict(zip(frame, np.abs(fast.explain(frame).values).mean(axis=(0, 2)), strict=True))
    assert [column["name"] for column in found["columns"]] == sorted(sizes, key=sizes.get)[::-1]
    assert {c["name"]: c["mean_abs_shap"] for c in found["columns"]} == pytest.approx(sizes)
    page = Path("r.html").read_text()
    assert ("&lt;b&gt;" in page, "<b>" in page) == (True, False)
    monkeypatch.setattr(importance, "_MOST_ROWS", 30)
    report = pickle.loads(pickle.dumps(ev.Report(fast, frame)))
    assert report.to_dict()["importance"]["n_rows"] == 30


def test_the_report_keeps_the_spaces_that_lightgbm_replaces(run):
    frame = models.FRAME[models.NUMBERS].set_axis(["a b", "c_d", "e"], axis=1)
    ev.accelerate(LGBMClassifier(n_estimators=2, verbose=-1).fit(frame, models.Y)).save("m.ev")
    frame.to_parquet("rows.pq")
    found = json.loads(run("report m.ev rows.pq -o r.html --json").out)["importance"]
    assert {column["name"] for column in found["columns"]} == set(frame)


def test_a_model_that_cannot_be_explained(run):
    model, frame = models.fitted("neighbours")
    assert importance.measure_importance(model, frame) is None
    model.save("m.ev")
    Path("rows.parquet").write_text("not a table")  # The refusal comes before the file is read.
    code, out, err = run("predict m.ev rows.parquet --reasons 3")
    assert (code, out, "Cannot explain" in err) == (2, "", True)


@pytest.mark.parametrize("options", ["0", "1 --top-k 3", "1 --group id"])
def test_bad_options(run, files, options):
    assert run(f"predict model.ev rows.csv --reasons {options}").code == 2
