import json
import pickle
import re
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import IncrementalPCA
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import earlyvote as ev
from earlyvote.predictor import model_of
from earlyvote.storage import layout
from earlyvote.tools.facts import describe, wanted_columns
from tests.helpers import ROOT, blobs, run_python
from tests.storage.models import NAMES, model_for, rows_for

FIXTURES = ROOT / "tests/fixtures/version-1"
X, y = blobs(200)


def small_forest():
    return RandomForestClassifier(5, random_state=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_model_decides_as_the_saved_one(name, tmp_path):
    model, (rows, _) = model_for(name), rows_for(name)
    model.save(tmp_path / "first.ev")
    loaded = ev.load(tmp_path / "first.ev")
    for own in (loaded, pickle.loads(pickle.dumps(loaded))):
        for field, value in vars(model.decide(rows)).items():
            assert_array_equal(getattr(own.decide(rows), field), value, strict=True)
        assert_array_equal(own.predict_proba(rows), model.predict_proba(rows))
    if name != "cascade":  # Its trees come back as predictors.
        assert json.dumps(describe(loaded)["promise"]) == json.dumps(describe(model)["promise"])
        assert wanted_columns(loaded) == wanted_columns(model)
    loaded.save(tmp_path / "second.ev")
    assert (tmp_path / "first.ev").read_bytes() == (tmp_path / "second.ev").read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_files_of_version_1_open(name):
    assert_as_recorded(ev.load(FIXTURES / f"{name}.ev"), name)


def test_pickles_of_format_2_open():
    models = pickle.loads(FIXTURES.with_name("predictors-format-2.pkl").read_bytes())
    for name in ("soft-forest", "lightgbm", "frames"):
        assert_as_recorded(models[name], name)


def assert_as_recorded(model, name):
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    rows = pd.DataFrame(expected["rows"]).fillna(np.nan)
    rows = rows.astype(dict.fromkeys({"shape", "colour"} & set(rows), "category"))
    rows = rows if "size" in rows else rows.to_numpy()
    decision = model.decide(rows)
    assert decision.labels.tolist() == expected["labels"]
    assert getattr(decision, "stage" if "stage" in expected else "n_members").tolist() == (
        expected.get("stage") or expected["n_members"]
    )
    assert_allclose(model.predict_proba(rows), expected["probabilities"], atol=1e-6)


def test_trees_need_no_library_of_their_own():
    code = f"""
import json, sys, earlyvote, pandas
for name in "forest", "pipeline", "xgboost", "lightgbm", "frames":
    rows = pandas.DataFrame(json.load(open({str(FIXTURES)!r} + f"/{{name}}.json"))["rows"])
    earlyvote.load({str(FIXTURES)!r} + f"/{{name}}.ev").predict(rows)
print({{"sklearn", "xgboost", "lightgbm"}} & set(sys.modules))
"""
    assert run_python("-c", code).strip() == "set()"


def test_a_forest_loads_without_other_libraries_or_the_steps():
    code = f"""
import sys, earlyvote
earlyvote.load({str(FIXTURES.with_name("release-format-5") / "forest.ev")!r})
unused = {{"sklearn", "scipy.sparse", "scipy.special", "pandas", "earlyvote.model.steps.encoders"}}
print(unused & set(sys.modules))
"""
    assert run_python("-c", code).strip() == "set()"


def test_every_field_is_documented():
    """A field has a comment on its own line, or is named in a comment or in the format's page."""
    paths = set(ROOT.glob("src/earlyvote/storage/layout*.py"))
    source = "".join(path.read_text("utf-8") for path in paths if path.stem != "layout_v1")
    documented = {
        *re.findall(r"`(\w+)`", source + (ROOT / "docs/format.md").read_text("utf-8")),
        *re.findall(r'^ +"?(\w+)(?:=|": ).*  # ', source, re.MULTILINE),
    }
    seen, waiting, names = set(), [layout.MODEL], set()
    while waiting:
        if id(field := waiting.pop()) not in seen:
            seen.add(id(field))
            parts = (
                dict(field.records()) if hasattr(field, "records") else getattr(field, "fields", {})
            )
            names |= set(getattr(field, "fields", ()))
            waiting += [*parts.values(), *([field.field] if hasattr(field, "field") else [])]
    assert {"hash_seeds", "last_wins", "lambdas"} < names  # The walk reaches all three registries.
    assert names - documented == set()


def test_wanted_columns_come_from_the_steps():
    wanted = {own.name: (own.kind, own.values) for own in wanted_columns(model_for("pipeline"))}
    assert wanted == {
        "noise": ("unused", ()),
        "size": ("number", ()),
        "shape": ("category", ("flat", "round")),
        "colour": ("category", ("blue", "green", "red")),
        "constant": ("unused", ()),
    }


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["007", "NA", "é\n"]),
        np.array(["a", "b", "c"], object),
        np.array([-1, 0, 2**62]),
        np.array([1, 2, 3], np.uint8),
        np.array([1, 2, 3], np.float32),
        np.array([True, False, True]),
    ],
)
def test_labels_keep_their_type(labels, tmp_path):
    forest = small_forest().fit(X, labels[y])
    ev.accelerate(forest, confidence=1.0).save(tmp_path / "model")
    assert_array_equal(ev.load(tmp_path / "model").predict(X), forest.predict(X), strict=True)


def test_threads_are_kept_unless_given(tmp_path):
    ev.EarlyVoteClassifier(small_forest(), n_jobs=3).fit(X, y).save(tmp_path / "model")
    assert (ev.load(tmp_path / "model").n_jobs, ev.load(tmp_path / "model", 2).n_jobs) == (3, 2)
    with pytest.raises(NotFittedError):
        ev.TwoStageKNNClassifier().save(tmp_path / "model")


def test_a_projection_is_kept(tmp_path):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=3000)
    rows = random.normal(size=(3000, 200)) + labels[:, None]
    knn = ev.TwoStageKNNClassifier(selector="auto").fit(rows, labels)
    knn.save(tmp_path / "model")
    loaded = ev.load(tmp_path / "model")
    assert (loaded.n_stages_, loaded.get_params()) == (2, knn.get_params())
    assert_array_equal(loaded.predict_proba(rows[:200] - 0.5), knn.predict_proba(rows[:200] - 0.5))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (
            lambda: ev.accelerate(
                make_pipeline(StandardScaler(), IncrementalPCA(3), small_forest()).fit(X, y)
            ),
            "IncrementalPCA",
        ),
        (
            lambda: ev.accelerate(
                VotingClassifier([("a", GaussianNB()), ("b", small_forest())]).fit(X, y)
            ),
            "GaussianNB",
        ),
        (
            lambda: ev.CascadeClassifier([LogisticRegression(), small_forest()], [0.8]).fit(X, y),
            "LogisticRegression",
        ),
    ],
)
def test_other_parts_need_consent_at_both_ends(make, name, tmp_path):
    model, path = make(), tmp_path / "model"
    with pytest.raises(TypeError, match=f"{name}.*allow_skops"):
        model.save(path)
    assert not path.exists()
    model.save(path, allow_skops=True)
    with pytest.raises(ValueError, match="allow_skops"):
        ev.load(path)
    assert_array_equal(ev.load(path, allow_skops=True).predict(X), model.predict(X))


def test_code_is_refused_by_name(tmp_path):
    step = FunctionTransformer(np.fliplr), FunctionTransformer(pickle.loads)
    fast = ev.accelerate(make_pipeline(step[0], small_forest()).fit(X, y))
    model_of(fast).originals.append(step[1])
    with pytest.raises(TypeError, match="pickle.loads.* which is not scikit-learn's"):
        fast.save(tmp_path / "model", allow_skops=True)
    with pytest.raises(TypeError, match="member 0.*code"):
        ev.accelerate([lambda rows: rows[:, 0] > 0], classes=[0, 1]).save(tmp_path / "model")


@pytest.mark.parametrize("failure", [OSError("The disk is full."), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(failure, tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    failing = mock.patch("numpy.lib.format.write_array", side_effect=failure)
    with failing, pytest.raises(type(failure)):
        model_for("forest").save(path)
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [b"old"]
