"""Exports that share one set of kernels, so that they are quick. `.ci/export` runs the others."""

import importlib
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer

import earlyvote as ev
from earlyvote.compiler.export import explanations, linking, links
from earlyvote.runtime.explain.engine import Picks
from earlyvote.tools.cli.main import main
from tests.exporting.helpers import (
    ODD_NAME,
    customers,
    exported,
    import_folder,
    this_processor_only,
)

ROW = {"age": 41, "job": "clerk", "floor": 2, ODD_NAME: 7.5}
X = np.random.default_rng(0).normal(size=(600, 3))


@pytest.fixture(scope="module")
def regressor():
    return lightgbm.LGBMRegressor(n_estimators=20, verbose=-1).fit(X, X[:, 0] + X[:, 1] ** 2)


def with_dictionaries(frame):
    return pa.table(frame.astype({"job": "category", "floor": "category"}))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_numpy().tolist(),
        lambda frame: pa.table(frame).select([3, 1, 0, 2]),
        lambda frame: pa.record_batch(frame.iloc[[0, *range(len(frame))]]).slice(1),
        with_dictionaries,
        pl.from_pandas,
    ],
)
def test_every_container_gets_the_originals_answers(churn, original, fast, convert):
    frame, _ = customers(700, seed=1)
    frame.loc[::9, "job"] = "unseen"
    assert list(churn.predict(convert(frame))) == list(original.predict(frame))
    found = churn.predict_proba(convert(frame))
    np.testing.assert_allclose(found, original.predict_proba(frame), rtol=1e-14)
    n_members = churn.decide(convert(frame))[1]
    assert list(n_members) == list(fast.decide(frame).n_members)
    assert min(n_members) < 40
    why, expected = churn.explain(convert(frame)), fast.explain(frame)
    np.testing.assert_array_equal(why.values, expected.values)
    margins = np.sum(why.values, axis=1) + why.base_values
    np.testing.assert_allclose(margins, original.predict(frame, raw_score=True), atol=1e-12)
    assert why.feature_names == tuple(frame.columns)
    assert why.top(2, largest=False) == list(expected.top(2, largest=False))


def test_explanations_that_a_library_lacks_are_refused_by_name(churn, regressor, tmp_path):
    with pytest.raises(ValueError, match="takes no background"):
        churn.explain(ROW, background=[ROW])
    with pytest.raises(AttributeError, match="again, with explain=True"):
        exported(ev.accelerate(regressor), tmp_path / "plain").explain(X)
    linear = lightgbm.LGBMRegressor(n_estimators=2, linear_tree=True, verbose=-1).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="linear leaves.*leave out the explain option"):
        ev.accelerate(linear).export(tmp_path / "refused", explain=True)


def test_wrong_explanations_are_not_exported(regressor, tmp_path, monkeypatch):
    monkeypatch.setattr(explanations, "find_picks", lambda _, used: Picks(used[::-1].copy()))
    with pytest.raises(ValueError, match="its explain gives .* where the predictor gives"):
        exported(ev.accelerate(regressor), tmp_path / "wrong", explain=True)
    assert not list(tmp_path.iterdir())


def test_a_reloaded_package_has_the_new_model(regressor, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    retrained = lightgbm.LGBMRegressor(n_estimators=20, verbose=-1).fit(X, X[:, 2])
    for model in (regressor, retrained, regressor):
        with this_processor_only():
            ev.accelerate(model).export(tmp_path / "retrained")
        importlib.invalidate_caches()
        package = importlib.reload(importlib.import_module("retrained"))
        np.testing.assert_array_equal(package.predict(X), model.predict(X))
    assert pickle.loads(pickle.dumps(package.predict)) is package.predict  # As a process pool does.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"floor": 9}, "Row 70: column 'floor' holds a value that is not among its categories"),
        ({"age": "old"}, "Row 70: column 'age' holds text"),
        ({"age": np.inf}, "Row 70: column 'age' is infinite"),
        ({"age": [1, 2]}, "Row 70: column 'age' holds a value of type list"),
        ({"age": 10**400}, "Row 70: column 'age' holds a value of type int"),
        ({ODD_NAME: None}, "Row 70: column 'hours .* %s.* is missing"),
    ],
)
def test_a_bad_cell_is_named(churn, change, message):
    with pytest.raises(ValueError, match=message):
        churn.predict([ROW] * 70 + [ROW | change] + [ROW] * 9)
    assert churn.predict(ROW) in (["stays"], ["leaves"])


def test_columns_that_do_not_fit_are_refused(churn):
    frame, _ = customers(5)
    with pytest.raises(ValueError, match="'job' is absent"):
        churn.predict(pa.table(frame.drop(columns="job")))
    with pytest.raises(ValueError, match="'floor' is absent"):
        churn.predict({"age": 1, "job": "cook"})
    with pytest.raises(ValueError, match="'age' is given twice"):
        churn.predict(frame.iloc[:, [0, 1, 2, 3, 0]])
    with pytest.raises(TypeError, match="X is a Series"):
        churn.predict(frame.iloc[0])
    for narrow in (frame.astype({"age": "float32"}), pa.table(frame.astype({"age": "float32"}))):
        with pytest.raises(ValueError, match="'age' is float32"):
            churn.predict(narrow)


def test_rows_without_an_order_of_columns_are_refused(churn):
    with pytest.raises(TypeError, match="Row 0 is a Series"):
        churn.predict([pd.Series(ROW).iloc[[2, 1, 0, 3]]])
    for row in (set(ROW.values()), b"abcd"):
        with pytest.raises(ValueError, match="Row 0 must be a dictionary, or a list of 4"):
            churn.predict([row])


def test_an_open_context_is_freed_quietly_at_exit(churn, folder):
    """What `os` refers to is freed only after the package's modules have been emptied."""
    keep = "os.kept, sys.kept = churn._library._idle.pop(), churn.library"
    program = f"import churn, os, sys; churn.predict({ROW!r}); {keep}"
    run = [sys.executable, "-B", "-c", program]
    assert subprocess.run(run, cwd=folder.parent, capture_output=True, check=True).stderr == b""


def test_threads_have_their_own_contexts(churn, original):
    frames = [customers(3000, seed)[0] for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(churn.predict, map(pa.table, frames)))
    assert [list(own) for own in found] == [list(original.predict(own)) for own in frames]


def test_the_wheel_needs_only_the_standard_library(churn, fast, folder, tmp_path):
    build = f"import _build; _build.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-B", "-c", build], cwd=folder, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("churn-*-linux_*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    program = f"import churn; print(churn.classes, churn.predict({ROW!r}))"
    run = [sys.executable, "-S", "-E", "-c", program]
    printed = subprocess.check_output(run, cwd=tmp_path, text=True)
    assert printed == f"['leaves', 'stays'] {fast.predict(ROW).tolist()}\n"


def test_numbers_and_bands_from_a_matrix_of_several_blocks(regressor, tmp_path):
    rows = np.random.default_rng(1).normal(size=(20_000, 3))
    rows[17_000::7, 0] = np.nan
    numbers = exported(ev.accelerate(regressor), tmp_path / "numbers_of")
    np.testing.assert_array_equal(numbers.predict(rows), regressor.predict(rows))
    with pytest.raises(ValueError, match="number of columns"):
        numbers.predict(rows[:, :2])
    with pytest.raises(TypeError, match="X is a sparse matrix"):
        numbers.predict(sparse.csr_array(X))
    with pytest.raises(ValueError, match="Row 0: column .* of type Interval"):
        numbers.predict(pd.DataFrame({"a": pd.interval_range(0, 2), "b": 1.0, "c": 2.0}))
    for rounded_by_lightgbm in ([[0.7, None, 1.0]], np.array([[2**24 + 1, 0, 0]])):
        with pytest.raises(ValueError, match="LightGBM would round it to float32"):
            numbers.predict(rounded_by_lightgbm)
    assert numbers.predict([[1, None, 2]]) == regressor.predict([[1, np.nan, 2]]).tolist()
    edges = np.sort(regressor.predict(rows[:2]))  # Rows on an edge are near ties.
    bands = exported(ev.accelerate(regressor, bands=edges), tmp_path / "bands")
    np.testing.assert_array_equal(bands.predict(rows), np.digitize(regressor.predict(rows), edges))


def test_a_wrong_library_never_replaces_the_folder(regressor, tmp_path, monkeypatch):
    fast, folder = ev.accelerate(regressor), tmp_path / "kept"
    exported(fast, folder)
    exported(fast, folder)
    before = (folder / "libkept.so").read_bytes()
    monkeypatch.setitem(links._TO_NUMBERS, "identity", lambda values, _: [values[0] + 1e-9])
    with pytest.raises(ValueError, match="its predict gives .* where the predictor gives"):
        exported(fast, folder)
    assert list(tmp_path.iterdir()) == [folder]
    assert (folder / "libkept.so").read_bytes() == before


def test_the_users_files_are_never_replaced(churn, fast, folder, tmp_path):
    (tmp_path / "mine").mkdir()
    for place in (tmp_path / "mine", folder):
        (notes := place / "notes.txt").write_text("mine")
        with pytest.raises(FileExistsError, match="'notes.txt', which export did not make"):
            fast.export(place)
        notes.unlink()


def test_the_current_folder_is_never_replaced(fast, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(FileExistsError, match="is the current folder"):
        exported(fast, tmp_path / "here")


@pytest.mark.parametrize("name", ["my-model", "2024", "json", "class", "é", "features"])
def test_the_name_must_suit_python_and_c(fast, tmp_path, name):
    with pytest.raises(ValueError, match="The folder's name"):
        fast.export(tmp_path / name)


def test_a_missing_linker_and_an_unknown_target_are_explained(fast, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="target must be .*aarch64-linux"):
        fast.export(tmp_path / "churn", target="windows")
    monkeypatch.setattr(linking, "_linkers", lambda target: iter(()))
    with pytest.raises(ValueError, match="pip install ziglang"):
        fast.export(tmp_path / "churn")


def test_other_models_are_refused_by_name(regressor, tmp_path):
    neighbours = ev.accelerate(KNeighborsClassifier().fit(X, X[:, 0] > 0))
    with pytest.raises(ValueError, match="cannot be exported, because of its .*neighbours"):
        neighbours.export(tmp_path / "refused")
    opaque = make_pipeline(FunctionTransformer(lambda X: np.sort(X, axis=1)).fit(X), regressor)
    with pytest.raises(ValueError, match="FunctionTransformer, which runs its own code"):
        ev.accelerate(opaque).export(tmp_path / "refused")
    wide = make_pipeline(Normalizer(), Ridge()).fit(np.eye(2, 1025), [0, 1])  # It does not fuse.
    with pytest.raises(ValueError, match=r"its steps \(Normalizer\)"):
        ev.accelerate(wide).export(tmp_path / "refused")
    assert not list(tmp_path.iterdir())


def test_the_command(fast, tmp_path, capsys):
    fast.save(tmp_path / "model.ev")
    with this_processor_only():
        assert not main(
            ["export", str(tmp_path / "model.ev"), "-o", str(tmp_path / "served"), "--explain"]
        )
        again = ["export", str(tmp_path / "model.ev"), "-o", f"{tmp_path}/served/", "--explain"]
        assert not main(again)
    assert "Wrote" in capsys.readouterr().out
    assert "int served_from_values(" in (tmp_path / "served" / "served.h").read_text()
    assert import_folder(tmp_path / "served").explain(ROW).top(1) == list(fast.explain(ROW).top(1))
