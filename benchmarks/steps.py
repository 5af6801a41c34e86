"""Time pipelines with users' own steps, other libraries' encoders, and projections."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import category_encoders
import numpy as np
import pandas as pd
import skrub
from feature_engine import encoding, imputation, outliers
from lightgbm import LGBMClassifier
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    QuantileTransformer,
    StandardScaler,
)
from threadpoolctl import threadpool_limits

import earlyvote
from benchmarks import data, report
from benchmarks.pipelines import N_REQUESTS, Task, load_task, text_columns, timed
from benchmarks.timing import one_by_one

PLAIN = "plain one-hot"


def add_ratios(X: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    first, second, third = names
    return X.assign(
        ratio=X[first] / (X[second] + 1),
        logarithm=np.log1p(X[third]),
        flag=np.where((X[first] > 5) & X[third].notna(), X[second], 0),
    )


class Ratios(TransformerMixin, BaseEstimator):
    def fit(self, X: pd.DataFrame, y: object = None) -> "Ratios":
        self.medians_ = X.select_dtypes("number").median()
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        X = X.fillna(self.medians_)
        for name in self.medians_.index[:3]:
            X[f"log {name}"] = np.log1p(X[name] / (self.medians_[name] + 1))
        return X


def one_hot(*after_scaling: object) -> object:
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), *after_scaling)
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )


def recipes(X: pd.DataFrame) -> dict[str, Callable[[], list[object]]]:
    numbers = [name for name in X if name not in text_columns(X)]
    return {
        PLAIN: lambda: [one_hot()],
        "a function": lambda: [
            FunctionTransformer(add_ratios, kw_args={"names": numbers[:3]}),
            one_hot(),
        ],
        "a class": lambda: [Ratios(), one_hot()],
        "category_encoders": lambda: [category_encoders.TargetEncoder()],
        "feature-engine": lambda: [
            imputation.MeanMedianImputer(),
            outliers.Winsorizer(variables=numbers[:2]),
            encoding.RareLabelEncoder(tol=0.01, n_categories=3),
            encoding.MeanEncoder(),
        ],
        "skrub": lambda: [skrub.TableVectorizer()],
        "PCA": lambda: [one_hot(PCA(5))],
        "polynomial": lambda: [one_hot(PolynomialFeatures())],
        "quantile": lambda: [one_hot(QuantileTransformer())],
    }


def measure(task: Task, steps: list[object], rounds: int) -> tuple[dict[object, float], list[str]]:
    """Return the seconds for batches and requests, and the table's cells that are not times."""
    X, rows = task.X, task.X[:N_REQUESTS]
    model = make_pipeline(*steps, LGBMClassifier(n_jobs=1, verbose=-1))
    fast = earlyvote.accelerate(
        model.fit(task.X_train, task.y_train), example=task.X_train[:200], n_jobs=1
    )
    loaded = None
    if "uncompiled" not in repr(fast):
        with tempfile.TemporaryDirectory() as folder:
            fast.save(path := Path(folder, "model.ev"))
            loaded = earlyvote.load(path, n_jobs=1)
    timed_one = loaded or fast
    calls = {
        "original": partial(model.predict_proba, X),
        "ours": partial(timed_one.predict_proba, X),
        "original request": one_by_one(model.predict_proba, [X.iloc[[row]] for row in range(20)]),
        "request": one_by_one(timed_one.predict_proba, rows.to_dict("records")),
    }
    expected = model.predict_proba(X)
    found = [own.predict_proba(X) for own in (fast, timed_one)]
    found.append(
        np.vstack([*map(timed_one.predict_proba, rows.to_dict("records")), expected[len(rows) :]])
    )
    difference = max(abs(own - expected).max() for own in found)
    accuracy = model.score(task.X_test, task.y_test)
    return timed(calls, rounds), ["yes" if loaded else "no", f"{difference:.0e}", f"{accuracy:.1%}"]


def main() -> None:
    parser = data.make_parser(__doc__, ["adult", "flights"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", nargs="+", help="time only these, beside the plain pipeline")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = []
    with threadpool_limits(1):
        for name in arguments.sets:
            task = load_task(name, arguments.data_dir)
            for recipe, steps in recipes(task.X).items():
                if arguments.steps and recipe not in (PLAIN, *arguments.steps):
                    continue
                seconds, facts = measure(task, steps(), arguments.rounds)
                if recipe == PLAIN:
                    plain = seconds["request"]
                table.append(
                    [
                        f"{name}: {recipe}",
                        f"{1e3 * seconds['ours']:.0f}",
                        f"{seconds['original'] / seconds['ours']:.0f}x",
                        f"{1e6 * seconds['request']:.1f}",
                        f"{seconds['request'] / plain:.1f}x",
                        f"{seconds['original request'] / seconds['request']:.0f}x",
                        *facts,
                    ]
                )
    header = ["before LightGBM", "100,000 rows, ms", "gain", "a dict, µs", "against plain", "gain"]
    header += ["saves", "largest difference", "accuracy"]
    machine = report.describe_machine("lightgbm", "pandas", "skrub")
    report.publish(arguments.out, "steps", [machine, report.table(header, table)])


if __name__ == "__main__":
    main()
