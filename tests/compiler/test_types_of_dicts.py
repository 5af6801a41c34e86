"""A dict reaches code that is not ours in the types of the fit, whatever else is in its batch."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.naive_bayes import BernoulliNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import earlyvote as ev
from tests.compiler.test_custom_steps import Custom, forest

RANDOM = np.random.default_rng(0)
CODES, GAPS = RANDOM.integers(1, 5, 60), np.arange(60) % 7 == 3
X = pd.DataFrame({"x": RANDOM.normal(size=60), "c": CODES})
y = CODES % 2
DICTS, GAP = X.to_dict("records"), {"x": 0.5, "c": None}
DAYS = pd.Series(pd.to_datetime("2020-01-01") + pd.to_timedelta(CODES, unit="D"))


def spelled(X):
    """Show each cell's type too."""
    return X.assign(c=[f"{X['c'].dtype} {cell!r}" for cell in X["c"].tolist()])


def day(X):
    return X.assign(c=X["c"].dt.day.fillna(0))


def one_hot(**options):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=not options)
    both = make_column_transformer((encoder, ["c"]), remainder="passthrough", sparse_threshold=1)
    return both.set_output(**options)


def pipeline(step=None, last=None, **options):
    step = step or FunctionTransformer(spelled)
    return make_pipeline(step, one_hot(**options), last or forest())


def in_a_branch():
    own = make_pipeline(FunctionTransformer(spelled), OneHotEncoder(handle_unknown="ignore"))
    return make_pipeline(make_column_transformer((own, ["c"]), (StandardScaler(), ["c"])), forest())


def bayes():
    return pipeline(last=BernoulliNB())


MODELS = {
    "a first step": pipeline,
    "frames between the steps": lambda: pipeline(transform="pandas"),
    "a step without names": lambda: pipeline(Custom(spelled)),
    "a step that makes its own frame": lambda: pipeline(Custom(lambda X: spelled(pd.DataFrame(X)))),
    "a column that our step reads too": in_a_branch,
    "a vote of trees": lambda: VotingClassifier(
        [("a", pipeline()), ("b", pipeline())], voting="soft"
    ),
    "members' own code": lambda: VotingClassifier([("a", bayes()), ("b", bayes())], voting="soft"),
}


@pytest.mark.parametrize("example", [None, X], ids=["no example", "example"])
@pytest.mark.parametrize("name", MODELS)
def test_a_gap_changes_no_other_row(name, example):
    model = MODELS[name]().fit(X, y)
    fast, batch = ev.accelerate(model, example=example), [*DICTS[:9], GAP, *DICTS[9:]]
    expected = np.insert(model.predict_proba(X), 9, fast.predict_proba(GAP), axis=0)
    assert_allclose(fast.predict_proba(batch), expected)
    assert_array_equal(fast.predict(batch), expected.argmax(axis=1))
    assert_array_equal(fast.decide(batch).labels, expected.argmax(axis=1))
    if name == "members' own code":
        with pytest.raises(ValueError, match="must share one frame"):
            fast.top_k(batch, 40)
    else:
        assert fast.audit(batch, original=model).misread_rows == ()
        assert_allclose(fast.top_k(batch, 40).scores.ravel(), np.sort(expected[:, 1])[::-1][:40])


def test_a_learned_stage_and_its_original_get_the_same_types():
    model, many = bayes().fit(X, y), X.sample(1500, replace=True, random_state=0)
    many["x"] = RANDOM.normal(size=len(many))
    fast = ev.accelerate(model, max_disagreement=0.05, calibration=many)
    assert_allclose(fast.predict_proba([*DICTS, GAP])[:-1], model.predict_proba(X))
    assert_array_equal(fast.predict([*DICTS, GAP])[:-1], fast.predict(X))


COLUMNS = {
    "floats": X["c"].mask(GAPS),
    "float32": (X["c"] / 10).astype(np.float32).mask(GAPS),
    "int8": X["c"].astype(np.int8),
    "integers with nulls": X["c"].astype("Int64").mask(GAPS),
    "booleans with nulls": (X["c"] % 2).astype("boolean").mask(GAPS),
    "text": X["c"].astype(str).mask(GAPS),
    "text with nulls": X["c"].astype("string").mask(GAPS),
    "objects with None": pd.Series(np.where(GAPS, None, CODES), dtype=object),
    "times": DAYS.mask(GAPS),
    "times in a zone": DAYS.dt.tz_localize("Europe/Paris").mask(GAPS),
    "durations": (DAYS - DAYS.min()).mask(GAPS),
    "periods": DAYS.dt.to_period("D").mask(GAPS),
}


def as_json(cell):
    """JSON has one word for missing, and writes 2.0 as 2."""
    if pd.isna(cell):
        return None
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


@pytest.mark.parametrize("name", COLUMNS)
def test_the_example_gives_the_types(name):
    frame = X.assign(c=COLUMNS[name])
    model = pipeline(Custom(spelled)).fit(frame, y ^ GAPS)
    fast, expected = ev.accelerate(model, example=frame), model.predict_proba(frame)
    rows = [{"c": as_json(c), "id": 7, "x": x} for x, c in zip(X["x"], frame["c"], strict=True)]
    assert_allclose(fast.predict_proba(rows), expected)
    assert_allclose(np.vstack([fast.predict_proba(row) for row in rows[:5]]), expected[:5])


def test_the_types_are_stored(tmp_path):
    frame, path = X.astype(float), tmp_path / "model.ev"
    model = pipeline(FunctionTransformer(pd.DataFrame.astype, kw_args={"dtype": str})).fit(frame, y)
    fast, expected = ev.accelerate(model, example=frame), model.predict_proba(frame)
    for stored in (pickle.loads(pickle.dumps(fast)), ev.accelerate(fast)):
        assert_allclose(stored.predict_proba(DICTS), expected)
    members = VotingClassifier([("a", make_pipeline(one_hot(), BernoulliNB()))]).fit(X, y)
    ev.accelerate(members, example=frame).save(path, allow_skops=True)
    assert ev.load(path, allow_skops=True)._model.example_types == {"x": "float64", "c": "float64"}


@pytest.mark.parametrize("example", [False, True])
@pytest.mark.parametrize(
    "spell",
    [pd.Timestamp, pd.Timestamp.to_pydatetime, pd.Timestamp.to_datetime64, pd.Timestamp.date],
)
def test_dates_come_as_times(spell, example):
    frame = X.assign(c=DAYS.mask(GAPS))
    model = make_pipeline(FunctionTransformer(day), forest()).fit(frame, y)
    fast = ev.accelerate(model, example=frame if example else None)
    rows = [{"x": x, "c": spell(c)} for x, c in zip(X["x"], DAYS, strict=True)]
    expected = model.predict_proba(X.assign(c=DAYS))
    assert_allclose(fast.predict_proba(rows), expected)
    assert_allclose(fast.predict_proba(rows[0]), expected[:1])
    if example or type(rows[0]["c"]) is not datetime.date:
        gap = model.predict_proba(frame[3:4])
        assert_allclose(fast.predict_proba([rows[0], rows[3] | {"c": None}])[1:], gap)


def test_a_lone_gap_among_times_asks_for_an_example():
    model = make_pipeline(FunctionTransformer(day), forest()).fit(X.assign(c=DAYS), y)
    with pytest.raises(AttributeError) as raised:
        ev.accelerate(model).predict(GAP)
    assert "example=" in raised.value.__notes__[-1]


def test_a_row_that_fails_as_an_integer_changes_no_other():
    def picky(X):
        if X["c"].dtype.kind == "i" and (X["c"] > 50).any():
            raise TypeError("Invalid value for integers.")
        return spelled(X).rename(columns={"c": "text"})

    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["text"]))
    model = make_pipeline(FunctionTransformer(picky), encoder, forest()).fit(X, y)
    found = ev.accelerate(model).predict_proba([*DICTS[:6], {"x": 0.5, "c": 99}])
    assert_allclose(found[:-1], model.predict_proba(X[:6]))


def test_gaps_and_times_reach_a_step_for_polars():
    step = Custom(lambda X: X.select(pl.col("c").dt.day(), pl.col("t").str.len_chars(), "x"))
    rows = [
        {"x": x, "c": c.to_pydatetime(), "t": None if is_gap else "ab"}
        for x, c, is_gap in zip(X["x"], DAYS, GAPS, strict=True)
    ]
    model = make_pipeline(step, forest()).fit(frame := pl.DataFrame(rows), y)
    for fast in (ev.accelerate(model), ev.accelerate(model, example=frame)):
        assert_allclose(fast.predict_proba(rows), model.predict_proba(frame))
        assert fast.audit(rows, original=model).misread_rows == ()


def test_an_error_counts_the_rows_of_the_whole_batch():
    fast = ev.accelerate(pipeline().fit(X, y))
    with pytest.raises(ValueError, match="Row 2 of X lacks the key 'x'"):
        fast.predict([DICTS[0], GAP, {"c": None}])
    with pytest.raises(ValueError, match="infinity.* row 2"):
        fast.predict([DICTS[0], GAP, GAP | {"x": np.inf}])
