"""Search engines, model shapes and batch sizes for the case where earlyvote gains least."""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    BaggingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

import earlyvote as ev
from benchmarks import data, report
from benchmarks.timing import median_seconds, one_by_one
from earlyvote.support.jit.background import waiting_for_kernels

TREES = ["forest", "histogram", "XGBoost", "LightGBM", "CatBoost"]
BATCHES, TRAINING_ROWS = [1, 16, 256, 8192], 4000
_SMALL_FOREST = RandomForestClassifier(10, max_depth=6, random_state=0)
_SMALL_BOOSTED = LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1)
_MEMBERS = [("forest", _SMALL_FOREST), ("boosted", _SMALL_BOOSTED)]
OTHERS = {
    "linear": LogisticRegression(),
    "soft vote": VotingClassifier(_MEMBERS, voting="soft"),
    "hard vote": VotingClassifier([*_MEMBERS, ("Bayes", GaussianNB())]),
    "calibrated folds": CalibratedClassifierCV(_SMALL_BOOSTED, cv=3),
    "one versus rest": OneVsRestClassifier(_SMALL_BOOSTED),
    "bagged networks": BaggingClassifier(MLPClassifier([16], max_iter=10), 11, random_state=0),
    "bagged naive Bayes": BaggingClassifier(GaussianNB(), 11, random_state=0),
    "neighbours": KNeighborsClassifier(),
    "500 neighbours": KNeighborsClassifier(500),
    "tied neighbours": KNeighborsClassifier(),
    "neighbours in time": KNeighborsClassifier(),
    "distilled SVC": SVC(),
}


class Shape(NamedTuple):
    trees: int
    depth: int
    classes: int
    categories: int
    columns: int

    def __str__(self) -> str:
        kinds = f", {self.categories} categories" if self.categories else ""
        size = f"{self.trees} trees of depth {self.depth}"
        return f"{size}, {self.classes} classes, {self.columns} columns{kinds}"


LEVELS = Shape((10, 100), (3, 10), (2, 8), (0, 250), (8, 128))


class Case(NamedTuple):
    description: str
    model: Any
    fast: ev.Predictor
    X: np.ndarray | pd.DataFrame
    """Held-out rows."""


class Cell(NamedTuple):
    speed_up: float
    rows: int
    method: str
    description: str
    changed: float


def shapes() -> Iterator[Shape]:
    """Yield half of all combinations, chosen so that any four settings appear in every way."""
    for picks in itertools.product((0, 1), repeat=len(LEVELS)):
        if sum(picks) % 2:
            yield Shape(*(levels[pick] for levels, pick in zip(LEVELS, picks, strict=True)))


def make_rows(shape: Shape, n_rows: int) -> tuple[np.ndarray | pd.DataFrame, np.ndarray]:
    """Make rows whose class is a noisy sum of the first columns. With categories, use a frame."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, shape.columns))
    scores = X[:, :8] @ rng.normal(size=(8, shape.classes))
    scores += rng.gumbel(size=scores.shape)
    if shape.categories:
        codes = rng.integers(shape.categories, size=n_rows)
        scores += 2 * rng.normal(size=(shape.categories, shape.classes))[codes]
        X = pd.DataFrame(X[:, 1:]).add_prefix("x")
        X["kind"] = pd.Categorical.from_codes(codes, [f"k{n:03}" for n in range(shape.categories)])
    return X, scores.argmax(axis=1)


def make_model(library: str, shape: Shape):
    trees, depth = shape.trees, shape.depth
    if library == "histogram":
        limits = {"max_depth": depth, "max_leaf_nodes": None, "early_stopping": False}
        return HistGradientBoostingClassifier(max_iter=trees, **limits)
    if library == "XGBoost":
        return XGBClassifier(n_estimators=trees, max_depth=depth, enable_categorical=True, n_jobs=1)
    if library == "LightGBM":
        limits = {"max_depth": depth, "num_leaves": 2**depth}
        return LGBMClassifier(n_estimators=trees, **limits, n_jobs=1, verbose=-1)
    if library == "CatBoost":
        quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        named = ("kind",) if shape.categories else None
        return CatBoostClassifier(trees, depth=depth, cat_features=named, border_count=32, **quiet)
    forest = RandomForestClassifier(trees, max_depth=depth, random_state=0)
    if not shape.categories:
        return forest
    coded = OrdinalEncoder(), make_column_selector(dtype_include="category")
    return make_pipeline(make_column_transformer(coded, remainder="passthrough"), forest)


def tree_cases(library: str, given) -> Iterator[Case]:
    for shape in shapes():
        X, y = make_rows(shape, TRAINING_ROWS + BATCHES[-1])
        training = X[:TRAINING_ROWS], y[:TRAINING_ROWS]
        model = data.fitted(make_model(library, shape), *training, given.out)
        fast = ev.accelerate(model, confidence=0.99 if library == "forest" else 1.0, n_jobs=1)
        yield Case(str(shape), model, fast, X[TRAINING_ROWS:])


def other_cases(name: str) -> Iterator[Case]:
    for classes, columns in itertools.product(LEVELS.classes, LEVELS.columns):
        X, y = make_rows(Shape(0, 0, classes, 0, columns), 2 * TRAINING_ROWS + BATCHES[-1])
        if name == "tied neighbours":
            X = (X > 1).astype(float)
        elif name == "neighbours in time":  # One column of timestamps dwarfs the others.
            X[:, -1] = 1.7e9 + np.rint(1e7 * X[:, -1])
        training, calibration, X = np.split(X, [TRAINING_ROWS, 2 * TRAINING_ROWS])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = clone(OTHERS[name]).fit(training, y[:TRAINING_ROWS])
        budget = {"max_disagreement": 0.01, "calibration": calibration}
        fast = ev.accelerate(model, n_jobs=1, **budget if name == "distilled SVC" else {})
        yield Case(f"{classes} classes, {columns} columns", model, fast, X)


def measure(case: Case, rounds: int) -> Iterator[Cell]:
    description, model, fast, X = case
    changed = np.mean(fast.predict(X).ravel() != model.predict(X).ravel())
    options = {"thread_count": 1} if isinstance(model, CatBoostClassifier) else {}
    methods = [name for name in ("predict", "predict_proba") if hasattr(model, name)]
    for size, method in itertools.product(BATCHES, methods):
        batches = [X[first : first + size] for first in range(0, min(len(X), 32 * size), size)]
        calls = {
            "ours": one_by_one(getattr(fast, method), batches),
            "theirs": one_by_one(partial(getattr(model, method), **options), batches),
        }
        with waiting_for_kernels():
            calls["ours"]()
        seconds = median_seconds(calls, rounds, description, turn=0.004, rest=0)
        yield Cell(seconds["theirs"] / seconds["ours"], size, method, description, changed)


def summarise(name: str, given) -> list[str]:
    cases = tree_cases(name, given) if name in TREES else other_cases(name)
    cells = [cell for case in cases for cell in measure(case, given.rounds)]
    by_size = [[cell.speed_up for cell in cells if cell.rows == size] for size in BATCHES]
    worst = min(cells)
    return [
        name,
        *(f"{geometric_mean(gains):.1f}x ({min(gains):.1f}x)" for gains in by_size),
        f"`{worst.method}`; {worst.description}",
        f"{max(cell.changed for cell in cells):.2%}",
    ]


def main() -> None:
    parser, names = data.make_parser(__doc__), [*TREES, *OTHERS]
    parser.add_argument("--models", nargs="+", default=names, choices=names, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with threadpool_limits(1):
        rows = [summarise(name, given) for name in given.models]
    header = ["rows: mean (worst)", *(f"{n:,}" for n in BATCHES), "worst cell", "most changed"]
    table = report.table(header, rows)
    report.publish(given.out, "grid", [f"Measured on {report.describe_machine()}.", table])


if __name__ == "__main__":
    main()
