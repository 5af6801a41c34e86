"""Finding the model inside scikit-learn's wrappers: pipelines, searches and thresholds."""

import sys
from collections.abc import Sequence
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline

from earlyvote.importers.own_code import predicts_like
from earlyvote.inputs.containers import is_instance
from earlyvote.support.arguments import is_auto

_LABELLERS = FixedThresholdClassifier, TunedThresholdClassifierCV
WRAPPERS = FrozenEstimator, BaseSearchCV, Pipeline, *_LABELLERS


def unwrap(model: Any) -> tuple[Any, list[Any], Any]:
    """Return the innermost model, the transformers before it, and any threshold classifier."""
    transformers: list[Any] = []
    labeller = None
    while True:
        if predicts_like(model, FrozenEstimator):
            model = model.estimator
        elif predicts_like(model, BaseSearchCV):
            model = _best_of(model)
        elif steps := _working_steps(model):
            transformers, model = [*transformers, *steps[:-1]], steps[-1]
        elif any(predicts_like(model, kind) for kind in _LABELLERS):
            labeller = model if labeller is None else labeller  # The outermost one sets the labels.
            model = getattr(model, "estimator_", model.estimator)
        else:
            return model, transformers, labeller


def read_threshold(labeller: Any, classes: list[Any]) -> tuple[Any, int, bool]:
    """Return a wrapper's threshold, its positive class's index, and whether it is on the margin."""
    has_probabilities = hasattr(labeller, "predict_proba")  # Without them, "auto" takes margins.
    on_margin = labeller.response_method == "decision_function" or not has_probabilities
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
    """Remove the wrappers that have no effect on a member's predictions."""
    if predicts_like(member, FrozenEstimator):
        return bare(member.estimator)
    if (steps := _working_steps(member)) and len(steps) == 1:
        return bare(steps[0])
    return member


def as_members(original: Any) -> list[object] | None:
    """Return the members of a list, a tuple or a ModuleList, or None for a single model."""
    is_list = isinstance(original, list | tuple) or is_instance(original, "torch.nn", "ModuleList")
    return list(original) if is_list else None


def loaded_classes(module: str, *names: str) -> tuple[type, ...]:
    """Return classes of an optional library, or none if the user has not imported it."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)


def _working_steps(model: Any) -> list[Any] | None:
    """Return the steps that a pipeline runs when it predicts, or None for any other model."""
    # imbalanced-learn's pipeline skips its samplers when it predicts.
    resamples = any(
        predicts_like(model, kind) for kind in loaded_classes("imblearn.pipeline", "Pipeline")
    )
    if not (resamples or predicts_like(model, Pipeline)):
        return None
    *steps, last = (step for _, step in model.steps)
    steps = [step for step in steps if not (step is None or isinstance(step, str))]
    return [*(step for step in steps if not (resamples and hasattr(step, "fit_resample"))), last]


def _best_of(search: Any) -> Any:
    name = type(search).__name__
    if not search.refit:
        raise ValueError(f"This {name} has refit=False, so it holds no model. Set refit=True.")
    if not hasattr(search, "best_estimator_"):
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
    return search.best_estimator_


def apply_transformers(transformers: Sequence[Any], X: Any) -> Any:
    """Run a pipeline's own transformers, such as `unwrap` returns, one after another."""
    for transformer in transformers:
        X = transformer.transform(X)
    return X
