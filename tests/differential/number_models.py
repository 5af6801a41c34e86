"""Tiny unfitted models that predict numbers, or several things, and what each is fitted on."""

from typing import NamedTuple

import catboost
import lightgbm
import numpy as np
import xgboost
from sklearn import ensemble, preprocessing, tree
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline

from tests.differential import models
from tests.differential.models import BOTH, Recipe

# Each makes what a model is fitted on from scores of shape (n_rows, 3).
TARGETS = {
    "amounts": lambda scores: scores[:, 0] * 30,
    "a column of amounts": lambda scores: scores[:, :1],
    "positive amounts": lambda scores: np.exp(scores[:, 0]),
    "censored times": lambda scores: np.exp(scores[:, 0]) * np.where(scores[:, 1] > 1, -1, 1),
    "shares": lambda scores: 1 / (1 + np.exp(scores[:, 0])),
    "several amounts": lambda scores: scores * [1, 1e3, 1e-3],
    "several positive amounts": lambda scores: np.exp(scores[:, :2]),
    "two grades": lambda scores: (scores[:, 0] > 0).astype(int),
    "three grades": lambda scores: scores.argmax(axis=1),
    "two labels": lambda scores: np.where(scores[:, 0] > 0, 11, 3),
    "three labels": lambda scores: np.array(["no", "é", "A"])[scores.argmax(axis=1)],
    "flags": lambda scores: (scores > 0).astype(int),
    "several labels": lambda scores: np.c_[scores[:, 0] > 0, scores.argmax(axis=1)] * 4 + 3,
}
AMOUNTS = "amounts", "amounts", "a column of amounts", "positive amounts"
ANY_AMOUNTS = *AMOUNTS, "several amounts", "several positive amounts"
GRADES, LABELS = ("two grades", "three grades"), ("two labels", "three labels")


class Kind(NamedTuple):
    """A model, and the targets that suit it. Each use adds its options to the recipe's."""

    recipe: Recipe
    uses: list

    def draw(self, random):
        """Give the model, and the name of its target."""
        options, targets = random.choice(self.uses)
        recipe = self.recipe._replace(options=self.recipe.options | options)
        return clone(recipe.draw(random)), random.choice(targets)


def _without(options, *names):
    return {name: value for name, value in options.items() if name not in names}


def _squared_error(truth, guess):
    return guess - truth, np.ones(len(truth))


FOREST = _without(models.FOREST, "class_weight") | {"min_samples_leaf": (1, 5)}
TREE = _without(FOREST, "n_estimators")
CRITERIA = [
    ({"criterion": ("squared_error", "squared_error", "absolute_error")}, ANY_AMOUNTS),
    ({"criterion": "poisson"}, ("positive amounts", "several positive amounts")),
]
TREES = tree.DecisionTreeRegressor(max_depth=4), tree.ExtraTreeRegressor(max_depth=6)

XGBOOST = _without(models.XGBOOST, "objective")
XGBOOST_ERRORS = "reg:squarederror", "reg:pseudohubererror", "reg:absoluteerror"
XGBOOST_LOGS = "count:poisson", "reg:gamma", "reg:tweedie", "reg:squaredlogerror"
XGBOOST_USES = [
    ({"objective": (*XGBOOST_ERRORS, _squared_error)}, ANY_AMOUNTS),
    ({"objective": XGBOOST_LOGS}, ("positive amounts", "several positive amounts")),
    ({"objective": ("reg:logistic", "binary:logistic", "binary:logitraw")}, ("shares", "flags")),
    ({"objective": "binary:hinge"}, ("two grades", "flags")),
    ({"objective": ("multi:softprob", "multi:softmax"), "num_class": 3}, ("three grades",)),
    ({"objective": "reg:quantileerror", "quantile_alpha": (0.3, [0.1, 0.5, 0.9])}, AMOUNTS),
    ({"objective": ("survival:cox", "survival:aft")}, ("censored times",)),
]
VECTORS = {"multi_strategy": "multi_output_tree", "grow_policy": ("depthwise", "lossguide")}

LIGHTGBM = _without(models.LIGHTGBM, "objective")
LIGHTGBM_ERRORS = "l2", "l1", "huber", "fair", "quantile", "mape", _squared_error
LIGHTGBM_USES = [
    ({"objective": LIGHTGBM_ERRORS, "reg_sqrt": (False, False, True)}, AMOUNTS),
    ({"objective": LIGHTGBM_ERRORS}, AMOUNTS),
    ({"objective": ("poisson", "gamma", "tweedie"), "reg_sqrt": BOTH}, ("positive amounts",)),
    ({"objective": ("cross_entropy", "cross_entropy_lambda", "binary")}, ("shares", "two grades")),
    ({"objective": ("multiclass", "multiclassova"), "num_class": 3}, ("three grades",)),
]
BAGGED = {"boosting_type": "rf", "subsample": 0.8, "subsample_freq": 1}
LINEAR = {"linear_tree": True, "linear_lambda": (0, 0.1)}

CATBOOST = {
    "iterations": (2, 5),
    "depth": (1, 3, 5),
    "learning_rate": 0.7,
    "grow_policy": ("SymmetricTree", "SymmetricTree", "Depthwise", "Lossguide"),
    "nan_mode": ("Min", "Max"),
    "one_hot_max_size": (1, 2, 4),
    "max_ctr_complexity": (1, 3),
    "thread_count": 1,
    "allow_writing_files": False,
    "logging_level": "Silent",
}
CATBOOST_ERRORS = "RMSE", "MAE", "MAPE", "Quantile:alpha=0.3", "Huber:delta=1", "Lq:q=3", "LogCosh"
CATBOOST_USES = [
    ({"loss_function": (*CATBOOST_ERRORS, "Expectile:alpha=0.3")}, AMOUNTS),
    ({"loss_function": ("Poisson", "Tweedie:variance_power=1.5")}, ("positive amounts",)),
    ({"loss_function": ("RMSEWithUncertainty", "MultiQuantile:alpha=0.1,0.9")}, ("shares",)),
    ({"loss_function": ("MultiRMSE", "MultiRMSEWithMissingValues")}, ANY_AMOUNTS),
    ({"loss_function": "Cox"}, ("censored times",)),
]


def _classifier(name, *targets):
    return Kind(models.MODELS[name], [({}, targets)])


MODELS = {
    "tree": Kind(Recipe(tree.DecisionTreeRegressor, TREE), CRITERIA),
    "extra tree": Kind(Recipe(tree.ExtraTreeRegressor, TREE), CRITERIA),
    "tree classifier": Kind(
        Recipe(tree.DecisionTreeClassifier, TREE), [({}, (*LABELS, "flags", "several labels"))]
    ),
    "random forest": Kind(Recipe(ensemble.RandomForestRegressor, FOREST), CRITERIA),
    "random forest classifier": _classifier("random forest", *LABELS, "flags", "several labels"),
    "extra trees": Kind(Recipe(ensemble.ExtraTreesRegressor, FOREST), CRITERIA),
    "bagging": Kind(
        Recipe(ensemble.BaggingRegressor, models.MODELS["bagging"].options | {"estimator": TREES}),
        [({}, ANY_AMOUNTS)],
    ),
    "isolation forest": Kind(
        Recipe(
            ensemble.IsolationForest,
            {
                "n_estimators": (1, 4),
                "max_samples": ("auto", "auto", 1, 2, 0.3),
                "max_features": (1.0, 0.75),
                "contamination": ("auto", 0.2),
                "bootstrap": BOTH,
                "random_state": 0,
            },
        ),
        [({}, ("amounts",))],
    ),
    "gradient boosting": Kind(
        Recipe(ensemble.GradientBoostingRegressor, models.MODELS["gradient boosting"].options),
        [({"loss": ("squared_error", "absolute_error", "huber", "quantile")}, AMOUNTS)],
    ),
    "gradient boosting classifier": _classifier("gradient boosting", *LABELS),
    "histogram": Kind(
        Recipe(ensemble.HistGradientBoostingRegressor, models.MODELS["histogram"].options),
        [
            ({"loss": ("squared_error", "absolute_error", "quantile"), "quantile": 0.3}, AMOUNTS),
            ({"loss": ("poisson", "gamma")}, ("positive amounts",)),
        ],
    ),
    "histogram classifier": _classifier("histogram", *LABELS),
    "XGBoost": Kind(Recipe(xgboost.XGBRegressor, XGBOOST), XGBOOST_USES),
    "XGBoost dart": Kind(
        Recipe(xgboost.XGBRegressor, XGBOOST | {"booster": "dart", "rate_drop": 0.3}), XGBOOST_USES
    ),
    "XGBoost forest": Kind(Recipe(xgboost.XGBRFRegressor, XGBOOST), XGBOOST_USES),
    "XGBoost vectors": Kind(Recipe(xgboost.XGBRegressor, XGBOOST | VECTORS), XGBOOST_USES),
    "XGBoost ranker": Kind(
        Recipe(xgboost.XGBRanker, XGBOOST),
        [({"objective": ("rank:ndcg", "rank:pairwise", "rank:map")}, GRADES)],
    ),
    "XGBoost classifier": Kind(
        Recipe(xgboost.XGBClassifier, XGBOOST),
        [
            ({}, (*GRADES, "flags")),
            (VECTORS, ("three grades", "flags")),
            ({"objective": ("binary:logitraw", "binary:hinge")}, ("two grades", "flags")),
        ],
    ),
    "LightGBM": Kind(Recipe(lightgbm.LGBMRegressor, LIGHTGBM), LIGHTGBM_USES),
    "LightGBM dart": Kind(
        Recipe(lightgbm.LGBMRegressor, LIGHTGBM | {"boosting_type": "dart"}), LIGHTGBM_USES
    ),
    "LightGBM forest": Kind(Recipe(lightgbm.LGBMRegressor, LIGHTGBM | BAGGED), LIGHTGBM_USES),
    "LightGBM linear": Kind(Recipe(lightgbm.LGBMRegressor, LIGHTGBM | LINEAR), LIGHTGBM_USES),
    "LightGBM ranker": Kind(
        Recipe(lightgbm.LGBMRanker, LIGHTGBM | {"linear_tree": BOTH}),
        [({"objective": ("lambdarank", "rank_xendcg")}, GRADES)],
    ),
    "LightGBM classifier": Kind(models.MODELS["LightGBM"], [({}, LABELS), (LINEAR, LABELS)]),
    "CatBoost": Kind(Recipe(catboost.CatBoostRegressor, CATBOOST), CATBOOST_USES),
    "CatBoost ranker": Kind(
        Recipe(catboost.CatBoostRanker, CATBOOST),
        [({"loss_function": ("YetiRank", "PairLogit", "QueryRMSE", "QuerySoftMax")}, GRADES)],
    ),
    "CatBoost classifier": Kind(
        Recipe(catboost.CatBoostClassifier, CATBOOST),
        [
            ({}, (*LABELS, *GRADES)),
            ({"loss_function": ("MultiClass", "MultiClassOneVsAll")}, LABELS),
            ({"loss_function": "CrossEntropy"}, ("shares",)),
            ({"loss_function": ("MultiLogloss", "MultiCrossEntropy")}, ("flags",)),
        ],
    ),
}

TARGET_STEPS = [
    {},
    {"func": np.log1p, "inverse_func": np.expm1},
    {"func": np.log, "inverse_func": np.exp},
    {"func": np.sqrt, "inverse_func": np.square},
    {"func": np.arcsinh, "inverse_func": np.sinh},
    {"transformer": preprocessing.StandardScaler()},
    {"transformer": preprocessing.StandardScaler(with_mean=False)},
    {"transformer": preprocessing.StandardScaler(with_std=False)},
    {"transformer": preprocessing.MinMaxScaler((0.1, 0.9))},
    {"transformer": preprocessing.MaxAbsScaler()},
    {"transformer": preprocessing.RobustScaler(with_centering=False)},
    {"transformer": preprocessing.RobustScaler()},
    {"transformer": preprocessing.PowerTransformer()},  # It has no plain form.
]


def draw_wrapper(random, model, target):
    """Put a model into one that joins or transforms its answers. Give that, and its target."""
    if is_classifier(model) or random.random() < 0.1:
        if is_classifier(model) and random.random() < 0.25:
            return MultiOutputClassifier(model), random.choice(["flags", "several labels"])
        return OneVsRestClassifier(model), random.choice([*LABELS, "three labels", "flags"])
    way = random.choice(["outputs", "mean", "target"])
    if way == "outputs":
        target = random.choice(["several amounts", "several positive amounts", *AMOUNTS])
        model = MultiOutputRegressor(model)
    elif way == "mean":
        other, _ = MODELS[random.choice(["random forest", "XGBoost", "histogram"])].draw(random)
        if hasattr(model, "steps"):
            other = make_pipeline(*(step for _, step in model.steps[:-1]), other)
        weights = random.choice([None, [2, 5, 1], [0.1, 1, 0.7]])
        model = ensemble.VotingRegressor(
            [("a", model), ("b", "drop"), ("c", other)], weights=weights
        )
    else:
        model = clone(TransformedTargetRegressor(model, **random.choice(TARGET_STEPS)))
    return draw_wrapper(random, model, target) if random.random() < 0.15 else (model, target)


def ranking_options(model, n_rows):
    """Give what a ranker's ``fit`` needs: queries of ten rows."""
    if isinstance(model, xgboost.XGBRanker | lightgbm.LGBMRanker):
        return {"group": np.full(n_rows // 10, 10)}
    if isinstance(model, catboost.CatBoostRanker):
        return {"group_id": np.arange(n_rows) // 10}
    return {}


def gives_classes(model, target):
    """Whether earlyvote takes the model's Booster for a classifier, as it does by the objective."""
    words = "binary", "logistic", "multiclass", "multi:"
    objective = model.objective if isinstance(model.objective, str) else ""
    is_class_link = objective == "cross_entropy" or any(word in objective for word in words)
    return is_classifier(model) or (is_class_link and target != "flags")


def fit(model, X, y, options):
    if getattr(model, "objective", None) == "survival:aft":
        _fit_intervals(model, X, y)
    else:
        model.fit(X, y, **options)


def _fit_intervals(model, X, times):
    """XGBoost's wrapper cannot fit survival:aft, but it can hold the Booster."""
    options = {k: getattr(model, k) for k in ("missing", "enable_categorical", "feature_types")}
    bounds = {"label_lower_bound": abs(times), "label_upper_bound": np.where(times < 0, 99, times)}
    data = xgboost.DMatrix(X, **bounds, **options)
    model._Booster = xgboost.train(model.get_xgb_params(), data, model.get_num_boosting_rounds())
