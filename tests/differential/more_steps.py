"""Polynomials, projections, users' own functions, and the steps of other libraries."""

from importlib import import_module

import numpy as np
import pandas as pd
import polars as pl
from sklearn import decomposition, preprocessing
from sklearn.pipeline import make_pipeline

from tests.differential import models
from tests.differential.models import BOTH, Recipe


def _ratios(X):
    X = np.asarray(X, float)
    return np.column_stack([X, X[:, 0] / (abs(X[:, -1]) + 1), np.log1p(abs(X[:, 0]))])


def _choices(X):
    X = np.asarray(X)
    return np.hstack([np.where(X > 0.5, X * 3, -1), X.clip(0, 2) // 0.3])


def _by_pandas(X):
    X = pd.DataFrame(X).astype(float)
    first, last = X.iloc[:, 0], X.iloc[:, -1]
    made = {"a": first.fillna(last).round(1), "b": pd.cut(last, [-1, 0, 1, 9], labels=False)}
    return pd.DataFrame({**made, "c": first.isin([0, 1]) | last.isna(), "d": first * last})


def _grouped(X):
    return X.apply(lambda column: column.astype(object).where(column.isin(["a", "b"]), "other"))


NUMBER_STEPS = [
    Recipe(
        preprocessing.PolynomialFeatures,
        {"degree": (2, 3), "interaction_only": BOTH, "include_bias": BOTH, "order": ("C", "F")},
    ),
    Recipe(
        preprocessing.QuantileTransformer,
        {"n_quantiles": (2, 10, 50), "output_distribution": ("uniform", "normal")},
    ),
    Recipe(preprocessing.Binarizer, {"threshold": (0, 0.1)}),
    Recipe(preprocessing.Normalizer, {"norm": ("l1", "l2", "max")}),
    Recipe(decomposition.PCA, {"n_components": (None, 2), "whiten": BOTH}),
    Recipe(decomposition.TruncatedSVD, {"n_components": 2, "random_state": 0}),
    *[Recipe(preprocessing.FunctionTransformer, {"func": (_ratios, _choices, _by_pandas)})] * 4,
]


def _draw_frame_step(random):
    """Raise `ImportError` where the library is absent, so that another is drawn."""
    module, name = random.choice(
        [
            *(("category_encoders", f"{kind}Encoder") for kind in ("Target", "Count", "Binary")),
            *(("feature_engine.encoding", f"{kind}Encoder") for kind in ("Ordinal", "OneHot")),
            *[("skrub", "TableVectorizer")] * 2,
        ]
    )
    options = {"high_cardinality": "drop"} if module == "skrub" else {}
    return getattr(import_module(module), name)(**options)


def draw_steps(random, shape, columns, by_name):
    if shape == "numbers":
        before = [random.choice(models.NUMBER_STEPS).draw(random)] * (random.random() < 0.4)
        return [*before, random.choice(NUMBER_STEPS).draw(random)]
    if not by_name:
        raise ValueError("These steps are for frames.")
    if shape == "encoder" and random.random() < 0.5:
        encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        return [make_pipeline(preprocessing.FunctionTransformer(_grouped), encoder)]
    return [_draw_frame_step(random)]


def for_first_step(X, given, fitted, predictor):
    """Give the frame ``X``, which stands for ``given``, as the first step reads it rightly."""
    if not isinstance(X, pd.DataFrame | pl.DataFrame) or isinstance(predictor, Exception):
        return X
    first = fitted.estimator
    while inner := getattr(first, "steps", None) or getattr(first, "estimators", None):
        first = inner[0][1]
    first = first.estimator[0] if hasattr(getattr(first, "estimator", None), "steps") else first
    library, names = type(first).__module__.split(".")[0], [c.name for c in fitted.columns]
    is_traced = not any(s.is_foreign for part in predictor._model.walk() for s in part.steps)
    if getattr(first, "func", None) in (_ratios, _choices, _by_pandas, _grouped) and is_traced:
        is_named = isinstance(fitted.X, pd.DataFrame) and all(isinstance(n, str) for n in names)
        return X[names] if is_named and set(X.columns) >= set(names) else X
    if isinstance(given, list | dict) and isinstance(fitted.X, pd.DataFrame) and not is_traced:
        X = _with_cells_as_given(X, [given] if isinstance(given, dict) else given, fitted)
    if library == "sklearn" or not isinstance(fitted.X, pd.DataFrame | pl.DataFrame):
        return X
    given = [given] if isinstance(given, dict) else given
    for column in (c for c in fitted.columns if c.name in X.columns and c.name in fitted.X.columns):
        name, trained = column.name, fitted.X[column.name].dtype
        reads_labels = library == "skrub" and column.is_category
        if isinstance(given, list) and (reads_labels or column.type_name == "decimal"):
            # skrub tells 1 from 1.0 and True, and an encoder tells a decimal from its float.
            cells = [np.nan if row[name] is None else row[name] for row in given]
            X = X.assign(**{name: pd.Series(cells, dtype=object)})
        elif reads_labels and isinstance(X, pl.DataFrame):
            if trained == pl.String and X[name].dtype in (pl.Categorical, pl.Enum):
                X = X.with_columns(X[name].cast(str))
        elif reads_labels and isinstance(fitted.X, pd.DataFrame):
            X = X.copy()
            if X[name].dtype == "category" and pd.api.types.is_string_dtype(trained):
                # skrub overlooks null strings among categories.
                cells = [*X[name].cat.categories.to_numpy(), np.nan]
                if X[name].cat.categories.dtype.kind not in "mM":
                    cells = np.fromiter(cells, object)[X[name].cat.codes]
                    X[name] = pd.Series(cells, X.index, object)
            elif str(X[name].dtype) in ("Float32", "float[pyarrow]"):  # It adds digits to some.
                X[name] = X[name].to_numpy(np.float32, na_value=np.nan)
    return X


def _with_cells_as_given(X, dicts, fitted):
    """Floats would round huge integers, and code that was fitted on objects may tell them apart."""
    for column in fitted.columns:
        trained = fitted.X[column.name].dtype
        is_object = trained == np.dtype(object) and not column.is_category
        is_huge = column.type_name.startswith("huge") and trained.kind != "f"
        cells = [np.nan if row[column.name] is None else row[column.name] for row in dicts]
        if is_object or is_huge:
            is_whole = not is_object and all(isinstance(cell, int) for cell in cells)
            X = X.assign(**{column.name: pd.Series(cells, dtype=None if is_whole else object)})
        elif trained == "boolean" and not column.is_category:
            X = X.assign(**{column.name: pd.Series(cells, dtype="boolean")})
    return X
