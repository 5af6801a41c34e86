import io
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

import earlyvote as ev
from earlyvote.compiler.lower import CompiledModel
from earlyvote.tools.tables import decoding

SAVERS = {
    "rows.csv": lambda frame, name: frame.to_csv(name, index=False),
    "rows.tsv.gz": lambda frame, name: frame.to_csv(name, sep="\t"),
    "excel.csv": lambda frame, name: frame.to_csv(name, sep=";", decimal=",", encoding="utf-16"),
    "rows.parquet": pd.DataFrame.to_parquet,
    "rows.xlsx": lambda frame, name: frame.to_excel(name),
}


def as_frame(text):
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_gives_the_originals_labels(run, files, people, pipeline, name, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE", 3000)
    SAVERS[name](people.iloc[:, ::-1], name)
    code, out, err = done = run(f"predict model.ev {name} --id id --members")
    assert (code, err) == (0, "")
    X = people.drop(columns="label")
    assert as_frame(out).to_dict("list") == {
        "id": people["id"].tolist(),
        "prediction": pipeline.predict(X).tolist(),
        "members": files.decide(X).n_members.astype(str).tolist(),
    }
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
    assert run("predict model.ev - --id id --members -o -") == done


def test_a_file_of_predictions_and_its_summary(run, files, people, pipeline):
    people.drop(columns="id").to_parquet("rows.parquet")  # The model does not use that column.
    summary = json.loads(run("predict model.ev rows.parquet --id floor -o out.parquet --json").out)
    labels = pd.Series(pipeline.predict(people))
    assert pd.read_parquet("out.parquet").to_dict("list") == {
        "floor": people["floor"].tolist(),
        "prediction": labels.tolist(),
    }
    assert (summary["rows"], summary["predictions"]) == (400, labels.value_counts().to_dict())


def test_probabilities_are_the_originals_to_the_last_bit(run, files, people, pipeline):
    names = [f"probability_{label}" for label in pipeline.classes_]
    printed = as_frame(run("predict model.ev rows.csv --id id --proba --members").out)
    assert list(printed) == ["id", "prediction", *names, "members"]
    assert run("predict model.ev rows.csv --proba -o out.parquet").code == 0
    for written in (printed, pd.read_parquet("out.parquet")):
        shares = written[names].map(float).to_numpy()
        np.testing.assert_array_equal(shares, pipeline.predict_proba(people))
    people[:0].to_csv("none.csv", index=False)
    assert run("predict model.ev none.csv --proba").out == ",".join(["prediction", *names]) + "\n"


@pytest.mark.parametrize(("confidence", "n_passes"), [(1.0, 1), (0.6, 2)])
def test_labels_share_the_probabilities_pass_if_the_rule_is_exact(
    run, people, pipeline, monkeypatch, confidence, n_passes
):
    noisy = clone(pipeline).fit(people, np.random.default_rng(0).permutation(people["label"]))
    (fast := ev.accelerate(noisy, confidence=confidence)).save("model.ev")
    people.assign(region="EU").to_parquet("rows.parquet")
    expected = fast.predict(rows := pd.read_parquet("rows.parquet"))
    assert (expected == noisy.predict(rows)).all() == (confidence == 1)
    passes, plain = [], CompiledModel.run
    monkeypatch.setattr(CompiledModel, "run", lambda *given: passes.append(1) or plain(*given))
    printed = as_frame(run("predict model.ev rows.parquet --proba").out)
    assert (printed["prediction"].tolist(), len(passes)) == (expected.tolist(), n_passes)


def test_formulas_are_escaped_unless_raw(run, files):
    Path("rows.csv").write_text("id,height cm,region,floor\n=1+1,170,EU,1\n")
    assert run("predict model.ev rows.csv --id id").out == "id,prediction\n'=1+1,-1\n"
    assert run("predict model.ev rows.csv --id id --raw").out == "id,prediction\n=1+1,-1\n"


def test_an_id_may_not_take_the_name_of_our_column(run, files):
    Path("rows.csv").write_text("prediction,height cm,region,floor\nold,170,EU,1\n")
    code, _, err = run("predict model.ev rows.csv --id prediction")
    assert (code, "'prediction' twice" in err) == (2, True)


def test_no_rows_give_only_a_header(run, files):
    Path("rows.csv").write_text("id,height cm,region,floor\n")
    assert run("predict model.ev rows.csv --id id") == (0, "id,prediction\n", "")
    assert run("predict model.ev rows.csv -o out.parquet").code == 0
    assert pd.read_parquet("out.parquet").shape == (0, 1)


@pytest.mark.parametrize(
    ("row", "named"), [("inf,EU,1", "'height cm'"), ("170,Mars,1", "Mars"), ("170,EU,", "'floor'")]
)
def test_a_row_that_the_model_refuses_has_its_number_in_the_file(run, files, row, named):
    good = "170,EU,1\n\n" * 20
    Path("rows.csv").write_text(f"Title\nheight cm,region,floor\n{good}{row}\n{good}")
    code, out, err = run("predict model.ev rows.csv")
    error = err.splitlines()[-1]
    assert (code, out) == (1, "")
    assert error.startswith("earlyvote: error: rows.csv: the model refuses row 43: ")
    assert named in error
    assert "row 0" not in error


def test_a_refused_cell_has_the_files_name_for_its_column(run):
    ev.accelerate(GradientBoostingClassifier(n_estimators=2).fit(np.eye(2), [0, 1])).save("m.ev")
    Path("rows.csv").write_text("id,p,q\na,1,0\nb,1,NA\n")
    assert "row 3: it has no value in column 'q'" in run("predict m.ev rows.csv --id id").err


def test_a_model_without_names(run, digits):
    forest, X = digits
    ev.accelerate(forest, confidence=1.0).save("model.ev")
    np.savetxt("rows.csv", X[:50], delimiter=",")
    assert "--no-header" in run("predict model.ev rows.csv").err
    out = run("predict model.ev rows.csv --no-header --jobs 2").out
    assert out.split()[1:] == forest.predict(X[:50]).astype(str).tolist()


def test_memory_does_not_follow_the_rows(run, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE", 1 << 16)
    X = pd.DataFrame({"a": [0.5, 1.5], "b": [1, 2]})
    ev.accelerate(RandomForestClassifier(3, random_state=0).fit(X, [0, 1])).save("model.ev")
    peaks = []
    for n_rows in (200_000, 20_000, 200_000):  # The first run also loads the kernels.
        Path("rows.csv").write_text("a,b\n" + "0.5,1\n" * n_rows)
        tracemalloc.start()
        code = run("predict model.ev rows.csv -o out.csv").code
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (code, Path("out.csv").read_text().count("\n")) == (0, n_rows + 1)
    assert peaks[2] < 1.5 * peaks[1]
