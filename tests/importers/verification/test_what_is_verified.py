"""The example, model files, and what a predictor says of its verification."""

import pickle
import sys
import zipfile

import catboost
import numpy as np
import polars as pl
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import earlyvote as ev
from earlyvote.importers.verification.isolation import CrashError, isolated
from earlyvote.importers.verification.tree_paths import along_paths
from earlyvote.inputs import city_hash
from earlyvote.support.jit.interpreter import _interpreted
from tests.helpers import ROOT, engine_of, run_python
from tests.importers.verification.support import AMOUNTS, FRAME, FRAME_LABELS, X, change, forest, y


def encoded():
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough"
    )
    return make_pipeline(encode, forest()).fit(FRAME, FRAME_LABELS)


def test_made_rows_reach_most_leaves():
    model = forest(n_trees=5).set_params(max_depth=6).fit(X, y)
    columns, rows = along_paths(
        engine_of(ev.accelerate(model)).trees, 400, np.random.default_rng(0)
    )
    assert columns.tolist() == [0, 1, 2, 3]
    for tree in model.estimators_:
        assert len(set(tree.apply(rows))) > 0.9 * tree.get_n_leaves()


@pytest.mark.parametrize(
    "container",
    [lambda f: f, lambda f: pl.DataFrame(f.to_dict("list")), lambda f: f.to_dict("records")],
)
def test_the_example_is_checked_in_any_container_and_not_stored(container, tmp_path):
    fast = ev.accelerate(encoded(), example=container(FRAME[:30].assign(town="Secretville")))
    assert "on 400 made rows and 30 example rows" in repr(fast)
    assert "the parts ColumnTransformer, OneHotEncoder" in repr(fast)
    fast.save(tmp_path / "model.ev")
    assert b"Secretville" not in (tmp_path / "model.ev").read_bytes() + pickle.dumps(fast)
    assert repr(ev.load(tmp_path / "model.ev")) == repr(pickle.loads(pickle.dumps(fast)))
    assert "30 example rows" in repr(ev.load(tmp_path / "model.ev"))


def test_the_example_finds_what_made_rows_cannot(monkeypatch):
    model, rows = forest().fit(X, y), np.where(X > 1, 12345, X)
    change(monkeypatch, type(model), "predict_proba", rows=lambda X: np.where(X == 12345, -9, X))
    ev.accelerate(model)
    with pytest.raises(TypeError, match="on the example"):
        ev.accelerate(model, example=rows)


def test_calibration_rows_serve_as_the_example():
    fast = ev.accelerate(
        forest().fit(X, y), max_disagreement=0.1, calibration=X[::-1, ::-1], per_class=False
    )
    assert "400 example rows" in repr(fast)


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (FRAME[:0], "example.*has no rows"),
        (FRAME.drop(columns="town"), "example.*town"),
        (7, "example"),
    ],
)
def test_a_bad_example_is_refused(example, cause):
    with pytest.raises(ValueError, match=cause):
        ev.accelerate(encoded(), example=example)


@pytest.mark.parametrize(
    "vectoriser",
    [TfidfVectorizer(analyzer=str.split), HashingVectorizer(analyzer=str.split, n_features=2**13)],
    ids=lambda vectoriser: type(vectoriser).__name__,
)
def test_a_pipeline_of_texts_says_that_it_needs_an_example(vectoriser):
    texts = [f"{town} {year:.0f}" for town, year in zip(FRAME.town, FRAME.year, strict=True)]
    model = make_pipeline(vectoriser, forest(n_trees=2)).fit(texts, FRAME_LABELS)
    said = repr(ev.accelerate(model))
    assert "verified: the part RandomForestClassifier" in said
    assert "not verified: Pipeline" in said
    assert "not verified" not in repr(ev.accelerate(model, example=texts))


class Noise(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X):
        return X + np.random.default_rng().normal(size=X.shape)


def test_a_step_that_draws_lots_is_no_difference():
    model = make_pipeline(Noise(), forest()).fit(X, y)
    assert "differently each time" in repr(ev.accelerate(model, example=X))


def test_catboosts_categories_need_an_example():
    model = catboost.CatBoostClassifier(
        20, cat_features=["town"], verbose=0, allow_writing_files=False, thread_count=1
    ).fit(FRAME, FRAME_LABELS)
    assert "not verified: CatBoost's known categories" in repr(ev.accelerate(model))
    assert "not verified" not in repr(ev.accelerate(model, example=FRAME))


@given(st.binary(max_size=200))
def test_the_interpreted_hash_is_the_kernels(text):
    arguments = np.frombuffer(text, np.uint8), np.array([len(text)])
    compiled, interpreted = np.empty((2, 1), np.int32)
    city_hash.hash_joined(*arguments, compiled)
    with np.errstate(over="ignore"):
        _interpreted(city_hash.hash_joined.__wrapped__)(*arguments, interpreted)
    assert compiled == interpreted


@pytest.fixture
def model_file(tmp_path):
    xgboost.XGBRegressor(n_estimators=4, n_jobs=1).fit(X, AMOUNTS).save_model(tmp_path / "m.json")
    return tmp_path / "m.json"


def test_a_file_is_verified_by_its_library(model_file, monkeypatch):
    said = repr(ev.accelerate(model_file, example=X[:7]))
    assert f"verified: predict of model file (XGBoost {xgboost.__version__})" in said
    assert "7 example rows" in said
    change(monkeypatch, xgboost.Booster, "inplace_predict", lambda found: found * 1.01)
    with pytest.raises(TypeError, match="model file.*its predict differs"):
        ev.accelerate(model_file)


def test_a_file_whose_library_is_absent_says_so(model_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    assert "; not verified: XGBoost is not installed" in repr(ev.accelerate(model_file))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")
def test_a_crash_stays_in_its_own_process():
    import ctypes

    assert isolated(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        isolated(lambda: 1 / 0)
    with pytest.raises(CrashError):
        isolated(lambda: ctypes.string_at(0))


def test_an_earlier_releases_file_says_that_it_was_not_verified():
    path = ROOT / "tests/fixtures/release-2cf38db/forest.ev"
    assert b"provenance" not in zipfile.ZipFile(path).read("model.json")
    assert "not verified: it was converted by an earlier release" in repr(ev.load(path))


def test_verifying_neither_waits_for_a_compiler_nor_starts_one(tmp_path):
    code = """
import catboost, earlyvote, xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from earlyvote.support.jit import background, decorators as jit
from earlyvote.importers.dispatch import ListOptions, import_model
from earlyvote.importers.verification.models import Example
from tests.importers.verification.support import FRAME, X, y
from tests.importers.verification.test_what_is_verified import encoded
import numba.core.compiler, subprocess, warnings
warnings.simplefilter("ignore")
cats = catboost.CatBoostClassifier(5, cat_features=["town"], verbose=0, allow_writing_files=False)
models = [
    (CalibratedClassifierCV(encoded(), cv=2).fit(FRAME, y), FRAME),
    (cats.fit(FRAME, y), FRAME),
    (xgboost.XGBClassifier(n_estimators=3).fit(X, y + (X[:, 0] > 1)), X),
    (KNeighborsClassifier().fit(X, y), X + 0.1),
    (BaggingClassifier(MLPClassifier([3], max_iter=5), 2).fit(X, y), X),
]
started = []
numba.core.compiler.compile_extra = subprocess.Popen = lambda *a, **k: started.append(a)
for model, rows in models:
    said = import_model(model, ListOptions(), Example(rows, True)).provenance.verified
    assert "made rows and 400 example rows" in said or "Bagging" in said, said
import time; time.sleep(0.2)
print(started)
"""
    assert run_python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)).strip() == "[]"
    assert not list(tmp_path.rglob("*.kernel"))
