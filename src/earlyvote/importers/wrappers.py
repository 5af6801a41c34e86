"""Finding the ensemble inside scikit-learn's wrappers."""

import copy
import sys
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline

from earlyvote.arguments import is_auto
from earlyvote.inputs.containers import is_instance

_LABELLERS = FixedThresholdClassifier, TunedThresholdClassifierCV
_CALLED_BY_PREDICT = {
    "IsolationForest": ("decision_function", "score_samples"),
    "GradientBoostingClassifier": ("decision_function",),
    "AdaBoostClassifier": ("decision_function",),
}


def unwrap(model: Any) -> tuple[Any, list[Any], Any]:
    """Give the innermost model, copies of its transformers, and any threshold classifier."""
    transformers: list[Any] = []
    labeller = None
    while True:
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif predicts_like(model, BaseSearchCV):
            model = _best_of(model)
        elif _is_pipeline(model):
            *steps, model = (step for _, step in model.steps)
            transformers += [step for step in steps if not _is_idle(step)]
        elif any(predicts_like(model, kind) for kind in _LABELLERS):
            labeller = model if labeller is None else labeller  # Outer ones read only scores.
            model = getattr(model, "estimator_", model.estimator)
        else:
            return (
                model,
                copy.deepcopy(transformers),
                labeller,
            )  # A later `fit` must not reach ours.


def read_threshold(labeller: Any, classes: list[Any]) -> tuple[Any, int, bool]:
    """Give a wrapper's threshold, its positive class's place, and whether it cuts the margin."""
    on_margin = labeller.response_method == "decision_function"
    if isinstance(labeller, FixedThresholdClassifier):
        positive, value = labeller.pos_label, labeller.threshold
        value = (0.0 if on_margin else 0.5) if is_auto(value) else value
    elif hasattr(labeller, "best_threshold_"):
        positive, value = labeller._curve_scorer._get_pos_label(), labeller.best_threshold_
    else:
        raise NotFittedError("This TunedThresholdClassifierCV is not fitted yet. Call its fit.")
    if positive is not None and positive not in classes:
        raise ValueError(f"pos_label={positive!r} is not one of the classes, {classes}.")
    return value, 1 if positive is None else classes.index(positive), on_margin


def bare(member: Any) -> Any:
    """Take off the wrappers that do nothing when a member predicts."""
    if isinstance(member, FrozenEstimator):
        return bare(member.estimator)
    if _is_pipeline(member) and all(_is_idle(step) for _, step in member.steps[:-1]):
        return bare(member.steps[-1][1])
    return member


def predicts_like(model: object, base: type) -> bool:
    """Whether ``model`` is a ``base`` that has kept that class's way of predicting."""
    return isinstance(model, base) and all(
        name not in vars(model)
        and next((c for c in type(model).__mro__ if name in vars(c)), base) in base.__mro__
        for name in ("predict", "predict_proba", *_CALLED_BY_PREDICT.get(base.__name__, ()))
    )


def loaded_classes(module: str, *names: str) -> tuple[type, ...]:
    """Give classes of an optional library, if the user has imported it."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)


def _is_pipeline(model: object) -> bool:
    return is_instance(model, "imblearn.pipeline", "Pipeline") or predicts_like(model, Pipeline)


def _is_idle(step: object) -> bool:
    """Samplers act in `fit` alone."""
    return step is None or isinstance(step, str) or hasattr(step, "fit_resample")


def _best_of(search: Any) -> Any:
    name = type(search).__name__
    if not search.refit:
        raise ValueError(f"This {name} has refit=False, so it holds no model. Set refit=True.")
    if not hasattr(search, "best_estimator_"):
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
    return search.best_estimator_
