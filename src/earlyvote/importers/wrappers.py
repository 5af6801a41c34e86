"""Finding the ensemble inside scikit-learn's wrappers."""

import copy
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline

from earlyvote.inputs.rows import is_instance


def unwrap(model: Any) -> tuple[Any, list[Any]]:
    """Give the innermost model, and copies of the transformers that its rows go through."""
    transformers: list[Any] = []
    while True:
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif predicts_like(model, BaseSearchCV):
            model = _best_of(model)
        elif _is_pipeline(model):
            *steps, model = (step for _, step in model.steps)
            transformers += [step for step in steps if not _is_idle(step)]
        else:
            return model, copy.deepcopy(transformers)  # A later `fit` must not reach ours.


def bare(member: Any) -> Any:
    """Take off the wrappers that do nothing when a member predicts."""
    if isinstance(member, FrozenEstimator):
        return bare(member.estimator)
    if _is_pipeline(member) and all(_is_idle(step) for _, step in member.steps[:-1]):
        return bare(member.steps[-1][1])
    return member


def predicts_like(model: Any, base: type) -> bool:
    """Whether ``model`` is a ``base`` that has kept that class's way of predicting."""
    return isinstance(model, base) and all(
        name not in vars(model)
        and next((c for c in type(model).__mro__ if name in vars(c)), base) in base.__mro__
        for name in ("predict", "predict_proba")
    )


def _is_pipeline(model: Any) -> bool:
    return is_instance(model, "imblearn.pipeline", "Pipeline") or predicts_like(model, Pipeline)


def _is_idle(step: Any) -> bool:
    """Samplers act in `fit` alone."""
    return step is None or isinstance(step, str) or hasattr(step, "fit_resample")


def _best_of(search: Any) -> Any:
    name = type(search).__name__
    if not search.refit:
        raise ValueError(f"This {name} has refit=False, so it holds no model. Set refit=True.")
    if not hasattr(search, "best_estimator_"):
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
    return search.best_estimator_
