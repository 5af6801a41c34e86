"""Users' own steps are traced into formulas that give their answers, or are left as they are."""

import datetime
import functools
import os
import pickle
import random
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy import log1p
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestRegressor, VotingClassifier
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data

import earlyvote as ev
from earlyvote.compiler.reference import Stepwise
from earlyvote.inputs.spelled import pandas_reads_numbers_exactly
from earlyvote.predictor import compiled_of, model_of
from earlyvote.runtime import outputs
from earlyvote.support.jit.background import waiting_for_kernels

JOBS = ["clerk", "nurse", "pilot", "cook", "judge"]
RISK = {"clerk": 1.5, "nurse": 0.25, "pilot": 3}


def make_rows(n_rows, seed):
    random = np.random.default_rng(seed)
    seconds = random.integers(-(10**8), 2 * 10**9, n_rows)
    X = pd.DataFrame(
        {
            "income": random.lognormal(3, 1, n_rows).round(1),
            "debt": np.where(random.random(n_rows) < 0.1, np.nan, random.normal(9, 9, n_rows)),
            "age": random.integers(18, 70, n_rows),
            "kids": random.integers(0, 4, n_rows),
            "owner": random.random(n_rows) < 0.4,
            "job": random.choice(np.array([*JOBS, np.nan], object), n_rows),
            "opened": pd.to_datetime(seconds, unit="s"),
            "closed": pd.to_datetime(seconds + 10**7 * random.random(n_rows) // 1, unit="s"),
        }
    )
    return X.assign(signed=X.closed.dt.strftime("%Y-%m-%d"))


TRAIN, TEST = make_rows(400, 0), make_rows(300, 1)
TEST.loc[::7, "job"] = "astronaut"
NUMBERS = ["income", "debt", "age", "kids"]


def fit(*steps, X=TRAIN):
    """Fit trees on noise, so that they read every column."""
    trees = LGBMRegressor(n_estimators=25, min_child_samples=2, verbose=-1, n_jobs=1)
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(*steps, trees).fit(X, np.random.default_rng(0).normal(size=len(X)))


def encoded():
    hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    text = make_column_selector(dtype_exclude=["number", "bool", "datetime"])
    rest = make_column_selector(dtype_include=["number", "bool"])
    return make_column_transformer((hot, text), ("passthrough", rest))


def answers(model, X):
    with warnings.catch_warnings(action="ignore"):
        return model.predict(X.copy())


def is_traced(fast):
    return not any(step.is_foreign for part in model_of(fast).walk() for step in part.steps)


def in_place(X):
    X = X[NUMBERS].copy()
    X["ratio"] = X["debt"] / X["income"]
    X["age"] += 3
    X.loc[X.ratio > 1, "ratio"] = 1
    X.loc[:, "load"] = X.pop("kids") * 2.5
    X.rename(columns={"debt": "owed"}, inplace=True)
    X.insert(0, "one", 1)
    del X["income"]
    return X


def helper(column, scale=2):
    import numpy

    return log1p(numpy.abs(column)) * scale


def new_frame(X):
    out = pd.DataFrame(index=X.index)
    for name in X.select_dtypes("number").columns:
        out[f"log_{name}"] = helper(X[name])
    return pd.concat([out, X.owner.astype(int)], axis=1) if isinstance(X, pd.DataFrame) else None


def as_array(X):
    X = np.array(X[NUMBERS], dtype=float)
    debt = X[:, 1]
    debt[np.isnan(debt)] = -1
    X[:, 0] /= 7
    return np.c_[X, X[:, [0]] / X[:, 2:3], np.zeros(len(X)), X[:, :2].max(axis=1)]


def date_parts(X):
    names = "year quarter month day hour minute second day_of_week day_of_year days_in_month"
    flags = "month_start month_end quarter_start quarter_end year_start year_end leap_year"
    names = [*names.split(), *(f"is_{flag}" for flag in flags.split())]
    parts = {name: getattr(X.opened.dt, name) for name in names}
    return pd.DataFrame({**parts, "week": X.opened.dt.isocalendar().week.astype(float)})


NUMERIC_STEPS = {
    "ratios": lambda X: X[NUMBERS].assign(a=X.debt / X.income, b=lambda d: 1 - d.a * d.age),
    "whole numbers": lambda X: pd.DataFrame(
        {"a": X.age // X.kids, "b": X.age % X.kids, "c": X.kids * -7, "d": X.income // 2.5}
    ).clip(-99, 99),
    "functions": lambda X: pd.DataFrame(
        {
            "a": np.log(X.income + 1) + np.sqrt(X.debt),
            "b": np.hypot(X.debt, X.age) ** 1.5,
            "c": np.maximum(X.debt, X.kids) ** 2,
            "d": np.ceil(X.debt) + X.income.round(0) + (X.debt / 3).round(2),
            "e": np.tanh(np.exp(-X.kids)) * np.sign(X.debt),
        }
    ),
    "conditions": lambda X: pd.DataFrame(
        {
            "a": np.where((X.age > 40) & ~X.owner | X.debt.isna(), X.income, -1),
            "b": np.select([X.kids == 0, X.debt >= X.income], [1, X.age], 0.5),
            "c": X.debt.where(X.age.between(30, 50)).fillna(X.income),
            "d": X.kids.isin([1, 3]) ^ (X.age != 44),
            "e": X.debt.mask(X.debt < 0, 0).clip(upper=X.income),
        },
        index=X.index,
    ),
    "casts": lambda X: pd.DataFrame(
        {
            "a": (X.debt.fillna(0) - 9).astype(int),
            "b": X.income.astype("float32") / 3 + 0.1,
            "c": X.kids.astype(bool),
        }
    ),
    "look-ups": lambda X: pd.DataFrame(
        {
            "a": X.job.map(RISK) * X.income,
            "b": X.job.isin(["cook", "judge"]).astype(int) + X.job.isna(),
            "c": (X.job == "nurse") & (X.kids > 1),
            "d": X.kids.map({0: 5, 2: 7.5}).fillna(-1),
            "e": X.kids.replace({3: 0}) + (X.age / X.kids).replace([np.inf], np.nan),
        }
    ),
    "cut": lambda X: pd.DataFrame(
        {
            "a": pd.cut(X.age, [20, 30, 45, 60], labels=False),
            "b": pd.cut(X.debt, [-np.inf, 0, 9, np.inf], right=False).cat.codes,
            "c": np.digitize(X.income, [5, 20.1, 50]),
        }
    ),
    "whole frames": lambda X: (
        (
            X.filter(NUMBERS)
            .fillna({"debt": 2})
            .sub(pd.Series(dict.fromkeys(NUMBERS, 1)))
            .div(X.age, axis=0)
        )
        .apply(np.arcsinh)
        .add_prefix("x_")
    ),
    "rows": lambda X: X[NUMBERS].assign(a=X[NUMBERS].sum(axis=1), b=X[["debt", "age"]].min(axis=1)),
    "categories": lambda X: X[["age"]].assign(
        job=X.job.fillna("none").astype("category"),
        band=pd.cut(X.income, [0, 10, 30, 1e9], labels=["low", "mid", "high"], ordered=False),
    ),
    "in place": in_place,
    "a new frame": new_frame,
    "arrays": as_array,
    "parts of dates": date_parts,
    "durations": lambda X: pd.DataFrame(
        {
            "a": (X.closed - X.opened).dt.days,
            "b": (pd.Timestamp("2030-01-01") - X.opened) / pd.Timedelta(days=365),
            "c": (pd.to_datetime(X.signed) - X.opened).dt.total_seconds(),
            "d": X.opened > "2001-09-09",
        }
    ),
}
TEXT_STEPS = {
    "filled": lambda X: X.drop(columns="signed").assign(job=X.job.fillna("none")),
    "grouped": lambda X: X[["age"]].assign(job=X.job.where(X.job.isin(JOBS[:2]), "other")),
    "replaced": lambda X: X[["age", "job"]].replace({"job": {"cook": "clerk"}}),
    "chosen": lambda X: X[["debt"]].assign(a=np.where(X.age > 40, "old", X.job.fillna("young"))),
    "numbers as text": lambda X: X[["debt"]].assign(a=X.kids.astype(str), b=X.opened.dt.day_name()),
    "bands": lambda X: X[["debt"]].assign(a=pd.cut(X.age, [0, 30, 50, 99], labels=["x", "y", "z"])),
    "a date that is dropped later": lambda X: X.assign(
        signed=pd.to_datetime(X.signed, format="%Y-%m-%d"), day=lambda d: d.signed.dt.day
    ),
}


def check_everywhere(model, fast, X, tmp_path, monkeypatch):
    """Each container gives the original's answers from the fused program alone, also when saved."""
    expected, records = answers(model, X), X.to_dict("records")
    assert is_traced(fast)
    numbers = outputs.response(model_of(fast), "predict")
    assert_array_equal(compiled_of(fast).run_reference(X, numbers, 1), expected)
    fast.save(tmp_path / "model.ev")
    for own in (ev.load(tmp_path / "model.ev"), pickle.loads(pickle.dumps(fast))):
        with waiting_for_kernels(True), monkeypatch.context() as patch:
            patch.setattr(Stepwise, "run", None)
            assert_array_equal(own.predict(X), expected)
            assert_array_equal([own.predict(row)[0] for row in records[:40]], expected[:40])
            assert_array_equal(own.predict(records), expected)
            assert_array_equal(own.predict(X[:3]), expected[:3])
            assert_array_equal(own.predict(pl.from_arrow(pa.Table.from_pandas(X))), expected)
            assert_array_equal(own.predict(pa.Table.from_pandas(X)), expected)


@pytest.mark.parametrize("name", [*NUMERIC_STEPS, *TEXT_STEPS])
def test_a_function_is_traced(name, tmp_path, monkeypatch):
    step = FunctionTransformer((NUMERIC_STEPS | TEXT_STEPS)[name])
    model = fit(step, *[encoded()] * (name in TEXT_STEPS))
    with warnings.catch_warnings(action="error"):
        fast = ev.accelerate(model, example=TRAIN[:100])
    check_everywhere(model, fast, TEST, tmp_path, monkeypatch)


class Ratios(TransformerMixin, BaseEstimator):
    OFFSET = 1

    def __init__(self, pairs=(("debt", "income"), ("kids", "age"))):
        self.pairs = pairs

    def fit(self, X, y=None):
        self.medians_, self.shares_ = X[NUMBERS].median(), X.job.value_counts(normalize=True)
        return self

    def transform(self, X):
        check_is_fitted(self)
        out = X[NUMBERS].fillna(self.medians_)
        for top, bottom in self.pairs:
            out[self._name(top, bottom)] = out[top] / (out[bottom] + self.offset)
        return out.assign(share=X["job"].map(self.shares_))

    @property
    def offset(self):
        return self.OFFSET

    @staticmethod
    def _name(*names):
        return "_per_".join(names)


class Capper(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.caps_ = np.quantile(validate_data(self, X), 0.9, axis=0)
        return self

    def transform(self, X):
        X = validate_data(self, X, reset=False)
        return np.hstack([np.minimum(X, self.caps_), self.caps_ < X])


def scaled(X, by):
    return X * by


def by_columns():
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), Capper(), StandardScaler()), NUMBERS),
        (FunctionTransformer(lambda s: s.map(RISK).to_frame()), "job"),
        (FunctionTransformer(date_parts), ["opened"]),
        (FunctionTransformer(functools.partial(scaled, by=3)), ["age"]),
        (FunctionTransformer(scaled, kw_args={"by": 0.1}, validate=True), ["income", "kids"]),
        (OneHotEncoder(handle_unknown="ignore"), ["job"]),
    )


PIPELINES = {
    "a class": lambda: [Ratios()],
    "two in a row": lambda: [Ratios(), FunctionTransformer(lambda X: X.assign(a=X.share * X.age))],
    "in branches": lambda: [by_columns()],
    "in a union": lambda: [
        Ratios(),
        make_union(StandardScaler(), FunctionTransformer(lambda X: X[["age"]].values ** 2)),
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_steps_are_traced_wherever_they_stand(name, tmp_path, monkeypatch):
    model = fit(*PIPELINES[name]())
    check_everywhere(model, ev.accelerate(model, example=TRAIN), TEST, tmp_path, monkeypatch)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_arrays_are_computed_in_their_own_dtype(dtype):
    step = FunctionTransformer(lambda X: np.column_stack([X[:, 0] * X[:, 1] * 700, X[:, 1] / 0.3]))
    train, test = (X[["income", "age"]].to_numpy() for X in (TRAIN, TEST))
    trees = RandomForestRegressor(5, random_state=0)
    model = make_pipeline(step, StandardScaler(), trees).fit(train, TRAIN.kids)
    fast = ev.accelerate(model, example=train)
    assert is_traced(fast)
    with waiting_for_kernels(True):
        assert_array_equal(fast.predict(test.astype(dtype)), model.predict(test.astype(dtype)))


def test_pipelines_inside_and_around_other_models_are_traced():
    def trees():
        return LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1)

    members = [(name, make_pipeline(Ratios(), trees())) for name in "ab"]
    around = make_pipeline(Ratios(), CalibratedClassifierCV(trees(), cv=2))
    for model in (VotingClassifier(members, voting="soft"), around):
        fast = ev.accelerate(model.fit(TRAIN, TRAIN.owner), example=TRAIN)
        assert is_traced(fast)
        np.testing.assert_allclose(fast.predict_proba(TEST), model.predict_proba(TEST), 1e-12)


def test_a_file_holds_no_code_and_needs_no_library(tmp_path):
    model = fit(Ratios(), FunctionTransformer(lambda X: X * 2))
    ev.accelerate(model, example=TRAIN).save(tmp_path / "model.ev")
    row = TEST[[*NUMBERS, "job"]].iloc[1].to_dict()
    script = (
        "import sys; sys.modules.update(pandas=None, sklearn=None, skops=None); "
        "from math import nan; import earlyvote as ev; "
        f"print(ev.load(sys.argv[1]).predict({row!r})[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.ev"])
    assert float(printed) == answers(model, TEST)[1]


CALLS = []
GENERATOR = np.random.default_rng(0)


def counts_calls(X):
    CALLS.append(None)
    return X


def hides_errors(X):
    try:
        return X - X.mean()
    except:  # noqa: E722
        return X


class Remembers(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        self.seen_ = True
        return X


UNTRACEABLE = {
    "takes the mean of a batch": lambda X: X.fillna(X.mean()),
    "uses Series.median": lambda X: X.assign(a=X.age / X.age.median()),
    "uses Series.rank": lambda X: X.assign(a=X.age.rank()),
    "uses DataFrame.shift": lambda X: X.shift(),
    "branches or loops": lambda X: X * 2 if all(X.age > 0) else X,
    "tracing does not support": lambda X: X * (len(X) + 1),
    "bins that depend on the batch": lambda X: X.assign(a=pd.cut(X.age, 3, labels=False)),
    "codes, which depend on the batch": lambda X: X.assign(a=X.age.astype("category").cat.codes),
    "uses time.time": lambda X: X + time.time() // 10**12,
    "uses .*date.today": lambda X: X + datetime.date.today().year,
    "uses .*Timestamp.now": lambda X: X + pd.Timestamp.now().year,
    "may read the clock": lambda X: X + datetime.date(2020, 1, 1).today().year,
    "tells integers from floats": lambda X: X.assign(a=X.select_dtypes("float").sum(axis=1)),
    "reads the clock": lambda X: X + pd.Timestamp("today").year,
    "uses .*random": lambda X: X + (random.random() > 1),
    "uses .*Generator.normal": lambda X: X + 0 * GENERATOR.normal(),
    "uses .*rand": lambda X: X + 0 * np.random.rand(),  # noqa: NPY002
    "uses os._Environ.get|uses collections": lambda X: X + int(os.environ.get("NO_SUCH", 0)),
    "uses .*open": lambda X: X + bool(open(__file__).close()),
    "keeps state": counts_calls,
    "mean of a batch": hides_errors,
    "keeps state from one call": Remembers(),
    "applies a Python function": lambda X: X.assign(a=X.age.apply(lambda age: age > 40)),
    "the column 'a' in a way that tracing misses": lambda X: X.assign(
        a=X.age.values // X.kids.values
    ),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_what_depends_on_more_than_the_row_is_never_frozen(reason):
    step, train = UNTRACEABLE[reason], TRAIN[NUMBERS]
    model = fit(FunctionTransformer(step) if callable(step) else step, X=train)
    with pytest.warns(UserWarning, match=f"(?s)runs its own code.*{reason}") as caught:
        fast = ev.accelerate(model, example=train[train.kids > 0])
    assert len(caught) == 1
    assert not is_traced(fast)
    with np.errstate(all="ignore"):
        assert_array_equal(fast.predict(TEST[NUMBERS]), answers(model, TEST[NUMBERS]))


def test_one_warning_names_each_step_with_its_reason_and_way_out():
    model = fit(Ratios(), KNNImputer())
    with pytest.warns(UserWarning, match="runs its own code") as caught:
        ev.accelerate(model)
    (warning,) = caught
    assert warning.filename == __file__
    _, ratios, imputer = str(warning.message).splitlines()
    assert ratios == "- Ratios: tracing it needs some training rows. Pass them as example=."
    assert imputer.startswith("- KNNImputer: earlyvote has no version of it")

    with pytest.warns(UserWarning, match="^[^-]*- KNNImputer[^-]*$"):
        fast = ev.accelerate(model, example=TRAIN)
    assert [step.kind for step in model_of(fast).steps] == ["expressions", "foreign"]
    assert_array_equal(fast.predict(TEST.to_dict("records")), answers(model, TEST))


def test_a_request_may_spell_its_dates_in_any_way():
    model = fit(FunctionTransformer(date_parts))
    fast, time = ev.accelerate(model, example=TRAIN), datetime.datetime(2024, 2, 29)
    expected = answers(model, pd.DataFrame({"opened": [time, None]}))
    same = time, time.date(), pd.Timestamp(time), np.datetime64("2024-02-29"), "2024-02-29T00:00"
    for cells, answer in ((same, expected[0]), ((None, pd.NaT, np.nan), expected[1])):
        for cell in cells:
            assert fast.predict({"opened": cell})[0] == answer


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"opened": "02/03/2024"}, "row 1, column 'opened' holds '02/03/2024'.*not a date of"),
        ({"opened": 20240203}, "row 1, column 'opened' holds 20240203, which is not a date"),
        ({"opened": "2024-02-03T10:00+02:00"}, "row 1, column 'opened'.*has a time zone"),
        ({"opened": pd.Timestamp(1)}, "row 1, column 'opened'.*too precise"),
        ({"owner": None}, "row 1, column 'owner' holds nan, but the example had booleans"),
        ({"income": None}, "row 1, column 'income' of X, FunctionTransformer cannot convert nan"),
        ({"income": "a lot"}, "text at row 1, column 'income'"),
    ],
)
def test_a_bad_cell_is_named(changes, message):
    step = lambda X: pd.DataFrame({"a": X.opened.dt.day * ~X.owner, "b": X.income.astype(int)})  # noqa: E731
    fast = ev.accelerate(fit(FunctionTransformer(step)), example=TRAIN)
    row = TEST.iloc[0].to_dict()
    with waiting_for_kernels(True), pytest.raises(ValueError, match=message):
        fast.predict([row, row | changes])


def test_times_in_utc_are_traced_and_other_zones_are_not():
    for zone in ("UTC", "Asia/Tokyo"):
        train, test = (X[["opened"]].apply(lambda c: c.dt.tz_localize(zone)) for X in (TRAIN, TEST))  # noqa: B023
        model = fit(FunctionTransformer(date_parts), X=train)
        fast = ev.accelerate(model, example=train)
        assert is_traced(fast) == (zone == "UTC")
        assert_array_equal(fast.predict(test), answers(model, test))


@pytest.mark.parametrize(
    ("read", "odd"),
    [
        (lambda text: text.astype(float), " 1e3"),
        (lambda text: text.astype("float32"), "1_0"),
        (lambda text: pd.to_numeric(text, errors="coerce"), "1_0"),
    ],
)
def test_numbers_are_read_from_text(read, odd, tmp_path, monkeypatch):
    def spelled(X):
        return pd.DataFrame({"debt": X.debt.round(1).map(str, "ignore").mask(X.age < 22, odd)})

    step = FunctionTransformer(lambda X: X.assign(debt=read(X.debt) * 2))
    model, X = fit(step, X=spelled(TRAIN)), spelled(TEST).mask(TEST.age > 65, "-1")
    fast = ev.accelerate(model, example=spelled(TRAIN))
    if "to_numeric" in read.__code__.co_names and not pandas_reads_numbers_exactly():
        assert not is_traced(fast)
    else:
        check_everywhere(model, fast, X, tmp_path, monkeypatch)


def test_explanations_credit_the_users_columns_and_name_the_mixed_ones():
    model = fit(FunctionTransformer(in_place))
    why = ev.accelerate(model, example=TRAIN).explain(TEST)
    assert why.feature_names == (*TRAIN, "ratio")
    with warnings.catch_warnings(action="ignore"):
        made = model[0].transform(TEST)
    theirs = dict(zip(made, model[-1].predict(made, pred_contrib=True).T, strict=False))
    for ours, name in {"debt": "owed", "kids": "load", "ratio": "ratio"}.items():
        found = why.values[:, why.feature_names.index(ours)]
        np.testing.assert_allclose(found, theirs[name], atol=1e-12)


@pytest.mark.skipif(not pd.__version__.startswith("2."), reason="pandas 3 copies on write")
@pytest.mark.filterwarnings("ignore")  # pandas warns about chained assignment.
@pytest.mark.parametrize(
    "write",
    [
        lambda X: X["kids"].replace(9, 0, inplace=True),
        lambda X: X["kids"].__setitem__(X.kids > 8, 0),
        lambda X: X["kids"].values.__setitem__(X.kids.values > 8, 0),
    ],
)
def test_a_write_through_a_view_is_not_lost(write):
    def step(X):
        X = X.copy()
        write(X)
        return X

    model = fit(FunctionTransformer(step), X=TRAIN[NUMBERS])
    with pytest.warns(UserWarning, match="through a view"):
        fast = ev.accelerate(model, example=TRAIN[NUMBERS])
    rows = TEST[NUMBERS].assign(kids=9)
    assert_array_equal(fast.predict(rows), answers(model, rows))


def test_the_clock_is_not_frozen_when_a_list_names_it():
    step = FunctionTransformer(lambda X: X + pd.to_datetime(["today"])[0].year)
    with pytest.warns(UserWarning, match="reads the clock"):
        ev.accelerate(fit(step, X=TRAIN[NUMBERS]), example=TRAIN[NUMBERS])


def test_a_function_of_frames_may_come_before_catboost_categories():
    catboost = pytest.importorskip("catboost")
    step = FunctionTransformer(lambda X: X.assign(job=X.job.fillna("none")))
    trees = catboost.CatBoostRegressor(
        10, cat_features=["job"], verbose=0, thread_count=1, allow_writing_files=False
    )
    train, test = TRAIN[["age", "job"]], TEST[["age", "job"]]
    model = make_pipeline(step, trees).fit(train, train.age + 20 * train.job.isna())
    fast = ev.accelerate(model, example=train)
    assert is_traced(fast)
    assert_array_equal(fast.predict(test.to_dict("records")), answers(model, test))


def test_requests_hold_text_that_a_step_makes_categorical_beside_ordered_bins():
    def step(X):
        return X.assign(
            job=X.job.astype("category"), age=pd.cut(X.age, [0, 30, 50, 99], labels=list("abc"))
        )

    train, test = TRAIN[["age", "job"]], TEST[["age", "job"]]
    model = fit(FunctionTransformer(step), X=train)
    fast = ev.accelerate(model, example=train)
    assert is_traced(fast)
    assert_array_equal(fast.predict(test.to_dict("records")), answers(model, test))
