"""skrub's TableVectorizer and Cleaner, against the original pipelines' answers."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from threadpoolctl import threadpool_limits

import earlyvote as ev
from earlyvote.compiler.reference import Stepwise
from earlyvote.predictor import compiled_of, model_of
from earlyvote.runtime import outputs
from earlyvote.support.jit.background import waiting_for_kernels

skrub = pytest.importorskip("skrub")

JOBS = ["clerk", "nurse", "pilot", "?", " ", None]


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    with threadpool_limits(1, "openmp"):
        yield


def make_rows(n_rows, seed):
    random = np.random.default_rng(seed)
    times = pd.Series(random.integers(-(10**14), 2 * 10**15, n_rows).astype("M8[us]"))
    amounts = random.normal(0, 3, n_rows).round(1).astype(str)

    def with_gaps(cells, gap):
        return pd.Series(cells).mask(random.random(n_rows) < 0.1, gap)

    return pd.DataFrame(
        {
            "income": with_gaps(random.lognormal(3, 1, n_rows), np.nan),
            "age": random.integers(18, 70, n_rows),
            "owner": random.random(n_rows) < 0.4,
            "job": random.choice(np.array(JOBS, object), n_rows),
            "amount": with_gaps(amounts, "N/A"),
            "empty": np.nan,
            "sex": random.choice(["f", "m"], n_rows),
            "opened": with_gaps(times, pd.NaT),
            "signed": with_gaps(times[::-1].dt.strftime("%d/%m/%Y").to_numpy(), "?"),
        }
    )


TRAIN, TEST = make_rows(300, 0), make_rows(200, 1)
TEST.loc[1::7, ["job", "sex", "amount", "signed"]] = "astronaut"
TEST.loc[2::9, ["job", "sex", "amount", "signed"]] = " \t "
TEST.loc[3::11, ["job", "sex", "amount", "signed"]] = None
TEST.loc[4::13, "amount"] = "-1"


def trees():
    return LGBMRegressor(n_estimators=25, min_child_samples=2, verbose=-1, n_jobs=1)


def fit(model, X=TRAIN):
    """Fit on noise, so that the trees read every column."""
    with warnings.catch_warnings(action="ignore"):
        return model.fit(X, np.random.default_rng(0).normal(size=len(X)))


def answers(model, X):
    with warnings.catch_warnings(action="ignore"):
        return model.predict(X)


def own_code_in(fast):
    parts = (part for step in model_of(fast).steps for part in step.parts())
    return [part.schema.owner for part in parts if part.kind == "foreign"]


def check_fused(fast, X, expected, monkeypatch):
    """Each container gives the expected answers from the fused program alone."""
    records, table = X.to_dict("records"), pa.Table.from_pandas(X)
    with waiting_for_kernels(True), monkeypatch.context() as patch:
        patch.setattr(Stepwise, "run", None)
        for rows in (X, table, pl.from_arrow(table), records):
            assert_array_equal(fast.predict(rows), expected)
        assert_array_equal([fast.predict(row)[0] for row in records[:16]], expected[:16])
        assert_array_equal(fast.predict(X[:3]), expected[:3])


def vectorized(**options):
    return make_pipeline(skrub.TableVectorizer(**options), trees())


def every_part(**options):
    return skrub.DatetimeEncoder("microsecond", add_weekday=True, add_day_of_year=True, **options)


MODELS = {
    "one-hot": lambda: vectorized(datetime=every_part(), null_strings=["0.5", "pilot"]),
    "categorical": lambda: skrub.tabular_pipeline(
        HistGradientBoostingRegressor(max_iter=20, min_samples_leaf=2)
    ),
    "ordinal": lambda: skrub.tabular_pipeline(RandomForestRegressor(5, random_state=0)),
    "scaled": lambda: make_pipeline(
        skrub.TableVectorizer(
            low_cardinality=TargetEncoder(),
            datetime=skrub.DatetimeEncoder(periodic_encoding="circular"),
            specific_transformers=[("drop", ["owner"]), (StandardScaler(), ["age"])],
        ),
        StandardScaler(),
        trees(),
    ),
}


@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("one-hot", "pandas"),
        ("ordinal", "pandas"),
        ("categorical", "pandas"),
        ("categorical", "polars"),
        ("scaled", "polars"),
    ],
)
def test_a_vectorizer_is_verified_saved_and_fused(name, library, tmp_path, monkeypatch):
    convert = pl.from_pandas if library == "polars" else pd.DataFrame
    model = fit(MODELS[name](), convert(TRAIN))
    fast, expected = ev.accelerate(model), answers(model, convert(TEST))
    assert not own_code_in(fast)
    assert "not verified" not in str(fast)
    numbers = outputs.response(model_of(fast), "predict")
    assert_array_equal(compiled_of(fast).run_reference(TEST, numbers, 1), expected)
    fast.save(tmp_path / "model.ev")
    check_fused(ev.load(tmp_path / "model.ev"), TEST, expected, monkeypatch)


def test_other_dtypes_are_read_as_skrub_reads_them(monkeypatch):
    def retyped(X):
        columns = {
            "grade": pd.Categorical(X.age % 5),
            "utc": X.opened.dt.tz_localize("UTC"),
            "day": X.opened.dt.date,
            "flag": X.owner.astype(object).mask(X.age < 25, None),
            "kids": X.age.astype("Int64").mask(X.age > 60),
        }
        return pd.DataFrame(columns)

    model, X = fit(vectorized(), retyped(TRAIN[TRAIN.age % 5 < 4])), retyped(TEST)
    check_fused(ev.accelerate(model), X, answers(model, X), monkeypatch)


def test_categories_are_told_apart_by_their_spelling():
    X = pd.DataFrame({"code": pd.Series([1, 1.0, True, "x"] * 20, dtype=object)})
    model = fit(vectorized(), X)
    fast, expected = ev.accelerate(model), answers(model, X)
    assert len(set(expected)) == 4
    with waiting_for_kernels(True):
        assert_array_equal(fast.predict(X), expected)
        assert_array_equal([fast.predict({"code": cell})[0] for cell in X.code[:4]], expected[:4])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_a_column_runs_its_own_code_beside_compiled_ones(convert):
    def with_others(X):
        local = X.opened.dt.tz_localize("UTC").dt.tz_convert("America/New_York")
        word = X.age.astype(str).radd("w").mask(X.age < 22)
        return X[["amount", "job"]].assign(word=word, local=local)

    model = vectorized(high_cardinality=skrub.MinHashEncoder(n_components=2))
    model, X = fit(model, convert(with_others(TRAIN))), with_others(TEST)
    with pytest.warns(UserWarning, match="(?s)MinHashEncoder.*'word'.*New_York") as caught:
        fast = ev.accelerate(model)
    assert len(caught) == 1
    assert own_code_in(fast) == ["MinHashEncoder", "ToDatetime"]
    assert "TableVectorizer" in str(fast).partition("verified: the part")[2].partition(";")[0]
    expected = answers(model, convert(X))
    for rows in (X, pl.from_pandas(X), pa.Table.from_pandas(X), X[:4].to_dict("records")):
        assert_array_equal(fast.predict(rows), expected[: len(rows)])
    assert_array_equal(pickle.loads(pickle.dumps(fast)).predict(X), expected)


def test_a_column_that_runs_its_own_code_keeps_its_time_zone():
    X = TRAIN[["opened"]].apply(lambda own: own.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    model = fit(vectorized(specific_transformers=[(skrub.DatetimeEncoder(), ["opened"])]), X)
    assert_array_equal(ev.accelerate(model).predict(pl.from_pandas(X)), answers(model, X))


def test_a_cleaner_is_saved_and_loads_without_skrub(tmp_path):
    columns = ["job", "amount", "empty", "signed"]
    model = fit(make_pipeline(skrub.Cleaner(), *vectorized()), pl.from_pandas(TRAIN[columns]))
    ev.accelerate(model).save(tmp_path / "model.ev")
    records = TEST[columns].to_dict("records")
    expected = answers(model, pl.from_pandas(TEST[columns]))
    (tmp_path / "rows").write_bytes(pickle.dumps((records, expected)))
    program = """
import pickle, sys
sys.modules.update(skrub=None, skops=None, sklearn=None)
import earlyvote as ev
rows, expected = pickle.load(open("rows", "rb"))
assert (ev.load("model.ev").predict(rows[:16]) == expected[:16]).all()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_release_that_computes_something_else_runs_its_own_code(monkeypatch):
    model = fit(vectorized(), X := pl.from_pandas(TRAIN[["age", "signed"]]))
    extract = skrub._datetime_encoder._get_dt_feature
    monkeypatch.setattr(skrub._datetime_encoder, "_get_dt_feature", lambda *a: extract(*a) - 1)
    fast = ev.accelerate(model)
    assert own_code_in(fast) == ["TableVectorizer"]
    assert_array_equal(fast.predict(X), answers(model, X))


def test_what_is_not_known_runs_its_own_code(monkeypatch):
    X = TRAIN[["age", "signed"]]
    assert own_code_in(ev.accelerate(fit(vectorized(null_strings="01/01/1900"), X))) == [
        "ToDatetime"
    ]
    monkeypatch.setattr(skrub, "__version__", "0.10.0")
    assert own_code_in(ev.accelerate(fit(vectorized(), X))) == ["TableVectorizer"]


def test_a_refused_cell_is_named():
    strict = OneHotEncoder(sparse_output=False)
    fast = ev.accelerate(fit(vectorized(low_cardinality=strict), TRAIN[["age", "sex", "signed"]]))
    row = {"age": 30, "sex": "f", "signed": "31/01/2024"}
    for name, cell in (("age", "old"), ("sex", "x"), ("signed", "today")):
        with pytest.raises(ValueError, match=f"row 1, column '{name}'"):
            fast.predict([row, row | {name: cell}])


@pytest.mark.parametrize(
    ("convert", "n_words"), [(pd.DataFrame, 90), (pl.from_pandas, 90), (pd.DataFrame, 3)]
)
def test_a_column_of_many_strings_is_embedded(convert, n_words, tmp_path, monkeypatch):
    """Three words have too few terms to project."""

    def with_words(X, more=()):
        words = [*(f"Wörd {n * n}" if n_words > 3 else "abc"[n] for n in range(n_words)), *more]
        picks = np.random.default_rng(0).integers(len(words), size=len(X))
        return X[["income", "job"]].assign(word=[words[pick] for pick in picks])

    train, X = with_words(TRAIN, [None]), with_words(TEST, [None, "?", "", "unseen 49"] * 5)
    model = fit(vectorized(cardinality_threshold=2), convert(train))
    fast = ev.accelerate(model)
    assert own_code_in(fast) == []
    assert "StringEncoder" in str(fast).partition("verified: the part")[2].partition(";")[0]
    fast.save(tmp_path / "model.ev")
    check_fused(ev.load(tmp_path / "model.ev"), X, answers(model, convert(X)), monkeypatch)
