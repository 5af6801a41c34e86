"""Reading any model that we support, and saying why another is refused."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_regressor
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.exceptions import NotFittedError

from earlyvote.forest.engine import ForestEngine
from earlyvote.importers.sklearn_trees import read_forest
from earlyvote.importers.wrappers import predicts_like, unwrap

_FORESTS = (RandomForestClassifier, ExtraTreesClassifier)
_RELABELLERS = {
    "CalibratedClassifierCV",
    "FixedThresholdClassifier",
    "OneVsOneClassifier",
    "OneVsRestClassifier",
    "OutputCodeClassifier",
    "TunedThresholdClassifierCV",
}


class Imported(NamedTuple):
    engine: ForestEngine
    classes: NDArray[Any]
    transformers: list[Any]
    n_jobs: int | None


def import_model(model: Any) -> Imported:
    ensemble, transformers = unwrap(model)
    if not any(predicts_like(ensemble, forest) for forest in _FORESTS):
        raise TypeError(_why_refused(ensemble))
    name = type(ensemble).__name__
    if not getattr(ensemble, "estimators_", None):
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
    if ensemble.n_outputs_ != 1:
        raise ValueError(
            f"This {name} has several outputs ({ensemble.n_outputs_}), and multi-output models are "
            "not supported. Fit and accelerate one model for each output."
        )
    return Imported(
        read_forest(ensemble), np.array(ensemble.classes_), transformers, ensemble.n_jobs
    )


def _why_refused(model: Any) -> str:
    name = type(model).__name__
    if isinstance(model, type):
        return f"{model.__name__} is a class, not a model. Make one, fit it, and pass that."
    if isinstance(model, BaseEstimator) and is_regressor(model):
        return f"{name} is a regressor. Only classifiers have a vote that can stop early."
    if name in _RELABELLERS:
        return (
            f"{name} changes the labels of the model inside it, so an early vote would not give "
            "its labels. Accelerate the inner model if its own labels will do."
        )
    if isinstance(model, _FORESTS):
        return (
            f"{name} has its own predict or predict_proba, which cannot be reproduced. "
            "Pass the plain scikit-learn model."
        )
    return (
        f"Cannot accelerate a {name}. Pass a fitted RandomForestClassifier or "
        "ExtraTreesClassifier, alone or inside a Pipeline or a search such as GridSearchCV."
    )
