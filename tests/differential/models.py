"""Tiny unfitted models and pipelines. A tuple in a table lists the choices for that option."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xgboost
from sklearn import ensemble, feature_selection, linear_model, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier


class Recipe(NamedTuple):
    make: type
    options: dict

    def draw(self, random):
        drawn = {k: random.choice(v) if type(v) is tuple else v for k, v in self.options.items()}
        return self.make(**drawn)


FOREST = {
    "n_estimators": (1, 3, 4),
    "max_depth": (3, 6, None),
    "class_weight": (None, None, "balanced"),
    "random_state": 0,
}
XGBOOST = {
    "n_estimators": (2, 4),
    "max_depth": (3, 6),
    "min_child_weight": 0,
    "missing": (np.nan, np.nan, np.nan, np.nan, 0, -999.0, 1, 0.1),
    "max_cat_to_onehot": (1, 8),
    "base_score": (None, None, 0.3),
    "objective": ("binary:logistic", "binary:logistic", "binary:logistic", "multi:softmax"),
    "tree_method": ("hist", "hist", "approx"),
    "n_jobs": 1,
}
LIGHTGBM = {
    "n_estimators": (2, 4),
    "learning_rate": 0.7,
    "num_leaves": (6, 20),
    "zero_as_missing": (False, False, True),
    "use_missing": (True, True, True, False),
    "max_cat_to_onehot": (1, 8),
    "objective": (None, None, None, "multiclassova"),
    "sigmoid": (1.0, 0.6),
    "min_child_samples": 1,
    "min_data_in_bin": 1,
    "min_data_per_group": 1,
    "cat_smooth": 1,
    "n_jobs": 1,
    "verbose": -1,
}
TREES = DecisionTreeClassifier(max_depth=4), ExtraTreeClassifier(max_depth=6)
MODELS = {
    "random forest": Recipe(ensemble.RandomForestClassifier, FOREST),
    "extra trees": Recipe(ensemble.ExtraTreesClassifier, FOREST),
    "bagging": Recipe(
        ensemble.BaggingClassifier,
        {
            "estimator": TREES,
            "n_estimators": 3,
            "max_features": (1.0, 0.75),
            "bootstrap_features": (False, True),
            "random_state": 0,
        },
    ),
    "gradient boosting": Recipe(
        ensemble.GradientBoostingClassifier,
        {
            "n_estimators": 3,
            "learning_rate": 0.8,
            "init": (None, "zero"),
            "loss": ("log_loss", "exponential"),
            "random_state": 0,
        },
    ),
    "AdaBoost": Recipe(
        ensemble.AdaBoostClassifier, {"estimator": TREES, "n_estimators": 3, "random_state": 0}
    ),
    "histogram": Recipe(
        ensemble.HistGradientBoostingClassifier,
        {"max_iter": 3, "learning_rate": 0.7, "min_samples_leaf": 2, "max_leaf_nodes": (6, 12)},
    ),
    "XGBoost": Recipe(xgboost.XGBClassifier, XGBOOST),
    "XGBoost dart": Recipe(xgboost.XGBClassifier, XGBOOST | {"booster": "dart", "rate_drop": 0.3}),
    "XGBoost forest": Recipe(xgboost.XGBRFClassifier, XGBOOST),
    "LightGBM": Recipe(lightgbm.LGBMClassifier, LIGHTGBM),
    "LightGBM dart": Recipe(lightgbm.LGBMClassifier, LIGHTGBM | {"boosting_type": "dart"}),
    "LightGBM forest": Recipe(
        lightgbm.LGBMClassifier,
        LIGHTGBM | {"boosting_type": "rf", "subsample": 0.8, "subsample_freq": 1},
    ),
}
_SGD = {"loss": ("hinge", "log_loss", "modified_huber"), "max_iter": 5, "random_state": 0}
LINEAR = {
    "linear, logistic": Recipe(
        linear_model.LogisticRegression, {"fit_intercept": (True, True, False), "max_iter": 10}
    ),
    "linear, SGD": Recipe(linear_model.SGDClassifier, _SGD | {"penalty": ("l1", "l2")}),
    "linear, ridge": Recipe(linear_model.RidgeClassifier, {}),
}
READ_CATEGORIES = "histogram", "XGBoost", "LightGBM", "CatBoost"
REFUSE_NAN = "gradient boosting", "AdaBoost", "linear"
LABELS = np.arange(5), np.array([3, 11, 12, 40, 41]), np.array(["no", "yes", "é", "z", "A"])

BOTH = True, False
IMPUTER = {"add_indicator": (False, False, True), "keep_empty_features": BOTH}
NUMBER_STEPS = [
    Recipe(preprocessing.StandardScaler, {"with_mean": BOTH, "with_std": (True, True, False)}),
    Recipe(preprocessing.MinMaxScaler, {"clip": BOTH, "feature_range": ((0, 1), (-1, 0.7))}),
    Recipe(preprocessing.MaxAbsScaler, {}),
    Recipe(preprocessing.RobustScaler, {"with_centering": BOTH, "with_scaling": BOTH}),
    Recipe(
        SimpleImputer,
        IMPUTER | {"strategy": ("mean", "median"), "missing_values": (np.nan, np.nan, pd.NA, -1)},
    ),
    Recipe(
        SimpleImputer,
        IMPUTER
        | {
            "strategy": ("most_frequent", "constant"),
            "missing_values": (np.nan, np.nan, pd.NA, -1, -999, 0, 0.1),
            "fill_value": (None, 7, 0.1, np.nan),
        },
    ),
    Recipe(feature_selection.VarianceThreshold, {}),
    Recipe(feature_selection.SelectKBest, {"k": (2, "all")}),
    Recipe(preprocessing.FunctionTransformer, {}),
]
CATEGORY_IMPUTER = Recipe(
    SimpleImputer,
    {"strategy": ("most_frequent", "constant"), "missing_values": (np.nan, np.nan, None, pd.NA)},
)
RARE = {"min_frequency": (None, None, 20), "max_categories": (None, None, 3)}
ENCODERS = [
    Recipe(
        preprocessing.OneHotEncoder,
        RARE
        | {
            "handle_unknown": ("ignore", "ignore", "infrequent_if_exist", "error"),
            "drop": (None, None, "first", "if_binary"),
            "sparse_output": BOTH,
            "dtype": (np.float64, np.float32, np.int8, bool),
        },
    ),
    Recipe(
        preprocessing.OrdinalEncoder,
        RARE
        | {
            "handle_unknown": "use_encoded_value",
            "unknown_value": (-1, np.nan),
            "encoded_missing_value": (np.nan, -2),
            "dtype": (np.float64, np.float32),
        },
    ),
    Recipe(preprocessing.OrdinalEncoder, {"dtype": (np.float64, np.int64)}),
    Recipe(preprocessing.TargetEncoder, {"smooth": ("auto", 1.0), "cv": 2, "random_state": 0}),
]


def _reversed_columns(X):
    return np.asarray(X)[:, ::-1]


def _as_it_is(X):
    return X


FUNCTIONS = np.log1p, np.abs, np.square, np.sqrt, np.tanh, np.negative, np.isnan, np.nan_to_num
MORE_NUMBER_STEPS = [
    Recipe(
        preprocessing.KBinsDiscretizer,
        {
            "n_bins": (2, 4),
            "encode": ("ordinal", "onehot", "onehot-dense"),
            "strategy": ("uniform", "quantile"),
            "dtype": (None, None, np.float32, np.float64),
        },
    ),
    Recipe(
        preprocessing.PowerTransformer,
        {"standardize": BOTH, "method": ("yeo-johnson", "yeo-johnson", "box-cox")},
    ),
    Recipe(
        MissingIndicator,
        {
            "features": ("all", "missing-only"),
            "missing_values": (np.nan, np.nan, -1),
            "sparse": ("auto", "auto", True, False),
            "error_on_new": BOTH,
        },
    ),
    Recipe(
        preprocessing.FunctionTransformer,
        {
            "func": FUNCTIONS,
            "validate": (False, False, True),
            "feature_names_out": (None, "one-to-one"),
        },
    ),
    Recipe(preprocessing.FunctionTransformer, {"func": np.round, "kw_args": {"decimals": 1}}),
    Recipe(
        preprocessing.FunctionTransformer, {"func": np.clip, "kw_args": {"a_min": 0, "a_max": 0.7}}
    ),
    # These have no plain form.
    Recipe(preprocessing.FunctionTransformer, {"func": (_reversed_columns, _as_it_is)}),
    Recipe(preprocessing.Binarizer, {"threshold": 0.1}),
]


def draw_number_steps(random):
    recipes = NUMBER_STEPS + MORE_NUMBER_STEPS * (2 * random.is_extended)
    steps = [recipe.draw(random) for recipe in random.choices(recipes, k=random.randint(1, 2))]
    if random.is_extended and random.random() < 0.2:
        other = random.choice([random.choice(recipes).draw(random), "passthrough"])
        weights = random.choice([None, None, {"a": 0.3}])
        return [
            FeatureUnion([("a", steps[0]), ("b", other)], transformer_weights=weights),
            *steps[1:],
        ]
    return steps


def draw_combination(random, model):
    """Put a model into a calibrated classifier, or into a soft vote with a forest."""
    if random.random() < 0.6:
        method = random.choice(["sigmoid", "isotonic", "temperature"])
        return CalibratedClassifierCV(model, method=method, cv=2, ensemble=random.choice(BOTH))
    forest = MODELS["random forest"].draw(random)
    if hasattr(model, "steps"):
        forest = make_pipeline(*(step for _, step in model.steps[:-1]), forest)
    voters, weights = [("a", model), ("b", forest)], random.choice([None, [2, 1]])
    return ensemble.VotingClassifier(voters, voting="soft", weights=weights)


def draw_category_steps(random):
    imputers = [CATEGORY_IMPUTER.draw(random)] if random.random() < 0.3 else []
    if random.is_extended and imputers:
        imputers[0].set_params(add_indicator=random.random() < 0.3)
    return [*imputers, random.choice(ENCODERS).draw(random)]


def draw_column_transformer(random, columns, by_name, passes_categories):
    groups = {}
    for place, column in enumerate(columns):
        key = f"category{random.randrange(2)}" if column.is_category else f"n{random.randrange(2)}"
        groups.setdefault(key, []).append(column.name if by_name else place)
    branches = []
    for key, group in groups.items():
        is_category = key.startswith("category")
        steps = (draw_category_steps if is_category else draw_number_steps)(random)
        step = make_pipeline(*steps) if len(steps) > 1 else steps[0]
        if (passes_categories or not is_category) and random.random() < 0.4:
            step = "passthrough"
        branches.append((key, step, group))
    if len(branches) > 1 and not branches[-1][0].startswith("category") and random.random() < 0.4:
        branches.pop()  # Leave these columns to the remainder.
    return ColumnTransformer(
        branches,
        remainder=random.choice(["passthrough", "passthrough", "drop"]),
        sparse_threshold=random.choice([0, 0.3, 1]),
        transformer_weights=random.choice([None, None, {branches[0][0]: random.choice([0.1, 3])}]),
        verbose_feature_names_out=random.choice(BOTH),
    )


def draw_steps(random, shape, columns, by_name, passes_categories):
    """Give the transformers of a pipeline, whose ``shape`` says what comes first."""
    if shape == "numbers":
        steps = draw_number_steps(random)
    elif shape == "encoder":
        steps = draw_category_steps(random)
    else:
        steps = [draw_column_transformer(random, columns, by_name, passes_categories)]
    if random.random() < 0.2:
        steps.append(random.choice(NUMBER_STEPS).draw(random))
    if random.random() < 0.15:
        steps = [make_pipeline(*steps)]
    whole, output = make_pipeline(*steps), random.choice([None, None, None, "pandas", "polars"])
    if output:
        whole.set_params(**{k: False for k in whole.get_params() if k.endswith("sparse_output")})
        whole.set_output(transform=output)
    return steps, output


class BareBooster:
    """A wrapper's Booster, answering by its own code with a classifier's methods."""

    def __init__(self, wrapper):
        self.classes_, self.is_xgboost = wrapper.classes_, hasattr(wrapper, "get_booster")
        self.booster = wrapper.get_booster() if self.is_xgboost else wrapper.booster_
        self.options, self.save = {"classes": self.classes_}, self.booster.save_model

    def predict_proba(self, X):
        if self.is_xgboost:
            answers = self.booster.inplace_predict(X)
        else:
            answers = self.booster.predict(X, num_threads=1)
        return answers if answers.ndim == 2 else np.column_stack([1 - answers, answers])

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


@contextlib.contextmanager
def libraries_raise():
    """Raise where a library would end the process: LightGBM 4.7 at an Arrow column that it cannot
    read, and CatBoost 1.2 at a Polars column of the wrong type."""
    make_pool = catboost.Pool._init

    def guarded_pool(self, data, label, cat_features, *arguments, **options):
        if isinstance(data, pl.DataFrame):
            data = data.with_columns(s.cast(str) for s in data if s.dtype == pl.Categorical)
        for place, column in enumerate(data) if isinstance(data, pl.DataFrame) else ():
            is_text = (kind := column.dtype) in (pl.String, pl.Enum)
            if place not in list(() if cat_features is None else cat_features):
                if not (kind.is_numeric() or kind in (pl.Boolean, pl.Object)):
                    raise TypeError(f"CatBoost cannot read Polars's {kind} as numbers.")
            elif column.null_count() or not (is_text or kind.is_integer()):
                raise TypeError(f"CatBoost cannot read these categories of Polars's {kind}.")
        return make_pool(self, data, label, cat_features, *arguments, **options)

    def guarded(method):
        @functools.wraps(method)
        def call(self, data, *arguments, **options):
            if isinstance(data, pl.DataFrame | pa.Table | pa.RecordBatch):
                for kind in map(str, pa.table(data).schema.types):
                    if not kind.startswith(("int", "uint", "float", "double", "bool")):
                        raise TypeError(f"LightGBM cannot read Arrow's {kind}.")
            return method(self, data, *arguments, **options)

        return call

    with (
        mock.patch.object(lightgbm.Dataset, "__init__", guarded(lightgbm.Dataset.__init__)),
        mock.patch.object(lightgbm.Booster, "predict", guarded(lightgbm.Booster.predict)),
        mock.patch.object(catboost.Pool, "_init", guarded_pool),
    ):
        yield
