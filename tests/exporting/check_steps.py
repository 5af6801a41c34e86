"""Linear models, text, and every kind of compiled step. `.ci/export` runs these."""

import functools
import unicodedata
from random import Random

import catboost
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skrub
from category_encoders import TargetEncoder
from sklearn import linear_model, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import LinearSVC

import earlyvote as ev
from earlyvote.compiler.export.heads import respond
from earlyvote.model.steps.nodes import UFUNCS
from earlyvote.predictor import model_of
from earlyvote.storage.layout_heads import HEADS
from earlyvote.storage.layout_steps import STEPS
from tests.differential.texts import draw_texts
from tests.exporting.check_models import ROWS, SCORE, THREE, X, assert_same, boosted, forest
from tests.exporting.helpers import ODD_NAME, customers, exported

TEXTS, NEW_TEXTS = (draw_texts(Random(seed), len(X)) for seed in range(2))
TOPICS = np.array([("card" in text) + ("the" in text) for text in TEXTS])


def logistic():
    return linear_model.LogisticRegression(max_iter=1000)


def table(n_rows, seed):
    """Return `customers`, with gaps in its text, free text, and numbers that are spelled."""
    frame, labels = customers(n_rows, seed)
    frame = frame.rename(columns={ODD_NAME: "hours"}).astype({"job": object})
    frame.loc[::9, "job"] = np.nan
    notes = draw_texts(Random(seed), n_rows)
    frame["note"] = [f"{note} {row % 50}" if row % 11 else " " for row, note in enumerate(notes)]
    frame["pay"] = [repr(hours * 7) if hours > 2 else "N/A" for hours in frame["hours"]]
    return frame, labels


def by_column(*branches, **options):
    return make_column_transformer(*branches, **options)


def filled(value="none"):
    return SimpleImputer(strategy="constant", fill_value=value)


def counting(*categories):
    options = {"allow_writing_files": False, "verbose": 0, "thread_count": 1}
    return catboost.CatBoostClassifier(20, cat_features=list(categories), **options)


NUMBERS, WORDS, TABLES = (
    (X, THREE, ROWS),
    (TEXTS, TOPICS, NEW_TEXTS),
    (*table(600, 0), table(300, 1)[0]),
)
CASES = {
    "logistic": (NUMBERS, logistic()),
    "ridge": ((X, np.c_[SCORE, THREE], ROWS), linear_model.Ridge()),
    "huber": (NUMBERS, linear_model.SGDClassifier("modified_huber", random_state=0)),
    "folds": (NUMBERS, preprocessing.StandardScaler(), CalibratedClassifierCV(LinearSVC(), cv=3)),
    "trees_vs_rest": (NUMBERS, PCA(3, whiten=True), OneVsRestClassifier(boosted())),
    "columnwise": (
        NUMBERS,
        make_union(
            preprocessing.PowerTransformer(),
            preprocessing.QuantileTransformer(n_quantiles=50, output_distribution="normal"),
            preprocessing.KBinsDiscretizer(encode="ordinal"),
            preprocessing.Binarizer(),
            FunctionTransformer(np.tanh),
        ),
        preprocessing.PolynomialFeatures(1),
        make_union(preprocessing.Normalizer("l1"), preprocessing.Normalizer("l2")),
        logistic(),
    ),
    "tf_idf": (
        WORDS,
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        OneVsRestClassifier(logistic()),
    ),
    "hashes": (
        WORDS,
        HashingVectorizer(analyzer="char_wb", n_features=512, strip_accents="unicode"),
        forest(),
    ),
    "pattern": (
        WORDS,
        CountVectorizer(token_pattern=r"\S{2,}", stop_words=["the"]),
        linear_model.RidgeClassifier(),
    ),
    "topics": (
        WORDS,
        TfidfVectorizer(strip_accents="ascii"),
        TruncatedSVD(4, random_state=0),
        boosted(),
    ),
    "mixed": (
        TABLES,
        by_column(
            (TfidfVectorizer(), "note"),
            (make_pipeline(filled(), preprocessing.OrdinalEncoder()), ["job"]),
            (make_pipeline(OneHotEncoder(), TruncatedSVD(2, random_state=0)), ["floor"]),
            (MissingIndicator(), ["age"]),
        ),
        boosted(),
    ),
    "cases": (
        TABLES,
        by_column((TargetEncoder(), ["job"]), ("passthrough", ["hours"])),
        logistic(),
    ),
    "skrub": (TABLES, skrub.TableVectorizer(high_cardinality=skrub.StringEncoder(3)), boosted()),
    "counters": (
        TABLES,
        by_column(
            (filled(), ["job"]),
            (preprocessing.OrdinalEncoder(dtype=int), ["floor"]),
            (preprocessing.StandardScaler(), ["age", "hours"]),
        ),
        counting(0, 1),
    ),
}


@functools.cache
def fitted(name):
    (rows, y, new_rows), *steps = CASES[name]
    model = make_pipeline(*steps).fit(rows, y)
    return model, ev.accelerate(model, example=rows), new_rows


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize("name", CASES)
def test_the_library_gives_the_originals_answers(name, tmp_path):
    model, fast, rows = fitted(name)
    package, forms = exported(fast, tmp_path / name), [rows]
    if isinstance(rows, pd.DataFrame):
        rows = rows.assign(
            job=rows["job"].where(rows.index % 13 != 1, "vet" if name != "mixed" else "cook")
        )
        coded = pa.table(rows.astype({"job": "category", "note": "category", "pay": "category"}))
        forms = [rows, rows.to_dict("records"), pa.table(rows), coded]
    for given in forms:
        assert_same(package, model, rows, given)
    if hasattr(package, "decide"):
        np.testing.assert_array_equal(package.decide(rows)[1], fast.decide(rows).n_members)


def test_the_cases_have_every_kind_of_step():
    parts = (part for name in CASES for part in model_of(fitted(name)[1]).walk())
    found = {type(own) for part in parts for step in part.steps for own in step.parts()}
    assert {kind.cls for kind in STEPS if kind.cls.kind != "foreign"} - found == set()


def test_every_head_has_its_arithmetic():
    assert [kind.cls.kind for kind in HEADS if kind.cls not in respond.registry] == []


@pytest.mark.parametrize("accents", [None, "ascii", "unicode"])
def test_every_character_is_read_as_python_reads_it(accents, tmp_path):
    known = [own for own in map(chr, range(0x110000)) if unicodedata.category(own)[0] != "C"]
    rare = [own for own in known if unicodedata.category(own) != "Lo" or not ord(own) % 16]
    # The case of a sigma depends on the characters on both sides of it.
    texts = [
        "".join(f"a\u03a3{own} {own}\u03a3 " for own in rare[at : at + 200])
        for at in range(0, len(rare), 200)
    ]
    counts = HashingVectorizer(token_pattern=r"\w+", n_features=997, strip_accents=accents)
    model = make_pipeline(counts, linear_model.Ridge()).fit(texts, np.arange(len(texts)))
    fast = ev.accelerate(model)
    found = exported(fast, tmp_path / f"letters_{accents}").predict(texts)
    assert found == fast.predict(texts).tolist()


def test_text_that_cannot_be_read_is_refused(tmp_path):
    package = exported(fitted("tf_idf")[1], tmp_path / "refusing")
    messages = {
        "must hold text": None,
        "not valid UTF-8": "\ud800",
        "mebibyte": "ab" * 600_000,
        "too frequent": "card " * 9000,
    }
    for message, text in messages.items():
        with pytest.raises(ValueError, match=f"Row 1: column 0 .*{message}"):
            package.predict(["card", text])
    assert package.predict(pa.array(TEXTS)).tolist() == fitted("tf_idf")[0].predict(TEXTS).tolist()
    model = make_pipeline(CountVectorizer(token_pattern=r"(\w)\w"), logistic()).fit(TEXTS, TOPICS)
    with pytest.raises(ValueError, match="because of its token_pattern"):
        exported(ev.accelerate(model), tmp_path / "refused")


def identity_after(function, frame):
    """Return a predictor whose outputs are the columns that a traced function makes."""
    step = FunctionTransformer(function)
    ridge = linear_model.LinearRegression().fit(made := step.fit_transform(frame), made)
    ridge.coef_, ridge.intercept_ = np.eye(made.shape[1]), np.zeros(made.shape[1])
    return ev.accelerate(make_pipeline(step, ridge), example=frame)


def test_spelled_numbers_and_dates_are_read_exactly(tmp_path):
    def read(frame):
        day = pd.to_datetime(frame["day"], format="%d/%m/%Y %H:%M").dt
        pay = pd.to_numeric(frame["pay"], errors="coerce").fillna(-7)
        return pd.DataFrame(
            {"pay": pay, "day": day.day_of_year, "year": day.year, "minute": day.minute}
        )

    random = np.random.default_rng(0)
    numbers = random.uniform(-10, 10, 3000) * 10.0 ** random.integers(-3, 12, 3000)
    pays = [*map(repr, numbers.tolist()), "-1", " 2.50 ", "1e-3", ".5E2", "+7", "$3", "", None]
    days = pd.Series(random.integers(2 * 10**9, size=len(pays)).astype("M8[s]"))
    frame = pd.DataFrame({"pay": pays, "day": days.dt.strftime("%d/%m/%Y %H:%M")})
    frame.loc[0, "day"] = "1/2/2024 3:04"
    package = exported(fast := identity_after(read, frame), tmp_path / "spelled")
    np.testing.assert_array_equal(package.predict(frame), fast.predict(frame))
    for cell in ({"pay": "1" * 30}, {"pay": "9007199254740993.0"}, {"day": "30/02/2024 10:00"}):
        with pytest.raises(ValueError, match=f"column {next(iter(cell))!r}"):
            package.predict({"pay": "1", "day": "01/02/2024 10:00"} | cell)


@pytest.mark.parametrize(
    ("dtype", "names"), [(np.float64, sorted(UFUNCS)), (np.float32, ["floor_divide", "remainder"])]
)
def test_every_function_that_can_be_traced(dtype, names, tmp_path):
    def apply_all(X):
        a, b = X[:, 0].astype(dtype), X[:, 1].astype(dtype)
        functions = (getattr(np, name) for name in names)
        made = [f(*(a + (f is np.arccosh), b)[: f.nin]) for f in functions]
        return np.column_stack([*made, b // a, b % a, (a > 0.5) + (b > 0)])

    rows = np.random.default_rng(0).uniform([0.01, -3], [0.99, 3], (500, 2))
    fast = identity_after(apply_all, rows)
    found = exported(fast, tmp_path / f"all_{dtype.__name__}").predict(rows)
    np.testing.assert_allclose(found, apply_all(rows), rtol=8 * np.finfo(dtype).eps)


def test_lightgbm_never_gets_a_large_integer_in_another_precision(tmp_path):
    """LightGBM rounds an array of integers to float32, but not a frame of int64."""
    ids = 2**24 + np.arange(600) % 8
    frame = pd.DataFrame({"id": ids, "other": ids % 1})
    model = boosted(min_child_samples=1).fit(frame, ids % 2)
    package = exported(fast := ev.accelerate(model), tmp_path / "large")
    assert (model.predict(frame) == ids % 2).all()
    for given in (frame, pa.table(frame), frame.to_dict("records"), frame.to_numpy(float)):
        np.testing.assert_array_equal(package.predict(given), fast.predict(given))
    assert (fast.predict(frame.to_numpy()) != ids % 2).any()
    for given in (frame.to_numpy(), frame.to_numpy().tolist()):
        with pytest.raises(ValueError, match="LightGBM would round it to float32"):
            package.predict(given)
