"""Models and rows that the tests of Polars, DuckDB and Arrow readers share."""

import datetime
from decimal import Decimal
from functools import cache

import numpy as np
import pyarrow as pa
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from xgboost import XGBClassifier, XGBRegressor

import earlyvote as ev
from earlyvote.predictor import explainer_of

N_ROWS = 300
NUMBERS = ["a", "b c", "d.e"]
_RANDOM = np.random.default_rng(0)
_X = _RANDOM.normal(size=(N_ROWS, 3))
_PICKS = _RANDOM.integers(3, size=(4, N_ROWS))
_GAPS = _RANDOM.random((3, N_ROWS)) < 0.1
ROWS = pa.table(
    {
        "id": np.arange(N_ROWS),
        **{name: _X[:, place] for place, name in reversed(list(enumerate(NUMBERS)))},
        "count": pa.array(_PICKS[0], mask=_GAPS[0]),
        "colour": pa.array(np.array(["red", "green", "blue"])[_PICKS[1]].tolist(), mask=_GAPS[1]),
        "day": [datetime.date(2024, 1, 1 + int(pick)) for pick in _PICKS[2]],
        "price": pa.array(
            [Decimal(int(pick)) / 10 for pick in _PICKS[3]], pa.decimal128(5, 2), mask=_GAPS[2]
        ),
        "tags": [[1, 2]] * N_ROWS,
    }
)
FRAME = ROWS.to_pandas().astype({"price": float})
Y = (_PICKS.sum(axis=0) + _GAPS.sum(axis=0) + (_X[:, 0] > 0)) % 3
WORDS = np.array(["low", "mid", "high"])[Y]
LABELS = {
    "text": WORDS,
    "objects": WORDS.astype(object),
    "int16": Y.astype(np.int16),
    "booleans": Y == 1,
    "floats": Y.astype(np.float32),
    "dates": np.datetime64("2024-01-01") + Y,
    "times": np.datetime64("2024-01-01T10:00:00") + Y,
}


def forest():
    return RandomForestClassifier(5, random_state=0)


def _pipeline():
    steps = make_column_transformer(
        (OneHotEncoder(), ["colour"]), (OrdinalEncoder(), ["day"]), ("passthrough", ["a", "price"])
    )
    return make_pipeline(steps, forest())


def _with_pandas_step():
    return make_pipeline(FunctionTransformer(lambda X: X.assign(twice=2 * X["a"])), forest())


def _voting():
    return VotingClassifier([("bayes", GaussianNB()), ("forest", forest())], voting="soft")


def _lightgbm():
    return LGBMClassifier(n_estimators=5, min_child_samples=2, min_data_per_group=2, verbose=-1)


def _cascade():
    return ev.CascadeClassifier([LogisticRegression(), forest()], [0.4], [1, 9])


_CATEGORIES = ["b c", "colour", "count"]
_CASES = {
    "forest": (forest, [*NUMBERS, "count", "price"], WORDS),
    "pipeline": (_pipeline, ["a", "id", "colour", "day", "price"], WORDS),
    "own step": (lambda: make_pipeline(FunctionTransformer(lambda X: X), forest()), NUMBERS, Y),
    "pandas step": (_with_pandas_step, NUMBERS, Y),
    "voting": (_voting, NUMBERS, Y),
    "lightgbm": (_lightgbm, _CATEGORIES, WORDS),
    "xgboost": (lambda: XGBClassifier(n_estimators=5, enable_categorical=True), _CATEGORIES, Y),
    "regressor": (lambda: XGBRegressor(n_estimators=5), ["a", "count"], _X[:, 0]),
    "two numbers": (lambda: RandomForestRegressor(5, random_state=0), NUMBERS, _X[:, :2]),
    "two labels": (forest, NUMBERS, np.column_stack([Y, Y == 1])),
    "outliers": (lambda: IsolationForest(n_estimators=5, random_state=0), NUMBERS, None),
    "our classifier": (lambda: ev.EarlyVoteClassifier(forest()), NUMBERS, WORDS),
    "our regressor": (lambda: ev.EarlyVoteRegressor(RandomForestRegressor(5)), NUMBERS, _X[:, 0]),
    "cascade": (_cascade, NUMBERS, WORDS),
    "neighbours": (lambda: ev.TwoStageKNNClassifier(selector="relief", threshold=0.8), NUMBERS, Y),
}
KINDS = list(_CASES)


@cache
def fitted(kind):
    """Return a model that the query functions take, and the frame that it was fitted on."""
    make, names, y = _CASES[kind]
    frame = FRAME[names]
    if names is _CATEGORIES:
        frame = frame.astype({"colour": "category"})
    model = make().fit(frame, y)
    is_ours = type(model).__module__.startswith("earlyvote")
    return model if is_ours else ev.accelerate(model), frame


def expected(kind):
    """Return each method's answers for the training frame, as lists with outputs side by side."""
    model, frame = fitted(kind)
    answers = {"predict": model.predict(frame).tolist()}
    if hasattr(model, "predict_proba"):
        shares = model.predict_proba(frame)
        answers["predict_proba"] = (np.hstack(shares) if type(shares) is list else shares).tolist()
    return answers


EXPLAINED = ["pipeline", "lightgbm", "regressor", "two numbers", "our classifier"]


def explained(model, rows, names=None):
    """Return each row's SHAP values and base value, by name."""
    fast = getattr(model, "predictor_", model)
    # A query declares its fields before it sees a table, so it has the model's own spellings.
    why, names = fast.explain(rows), names or explainer_of(fast).feature_names
    return [
        dict(zip(names, values, strict=True)) | {"base_value": base}
        for values, base in zip(why.values.tolist(), why.base_values.tolist(), strict=True)
    ]


def with_labels(kind):
    frame = FRAME[NUMBERS]
    return ev.accelerate(forest().fit(frame, LABELS[kind])), frame


def nameless(has_own_step=False):
    """Return a predictor that was fitted on an array of `NUMBERS`, and its labels for the rows."""
    steps = [FunctionTransformer(np.tanh, validate=True)] * has_own_step
    model = make_pipeline(*steps, forest()).fit(_X, Y)
    return ev.accelerate(model), model.predict(_X).tolist()


def for_texts():
    """Return a predictor that takes a list of strings, some strings, and their labels."""
    texts = ["good day", "bad day", "good good", "so bad"] * 5
    model = make_pipeline(CountVectorizer(), forest()).fit(texts, ["up", "down"] * 10)
    return ev.accelerate(model), texts, model.predict(texts).tolist()


def with_row(name, value, n_copies=1):
    """Return copies of the rows, of which the very last has another value in one column."""
    table = pa.concat_tables([ROWS] * n_copies)
    cells = pa.array([*table[name].to_pylist()[:-1], value], table[name].type)
    return table.set_column(table.column_names.index(name), name, cells)
