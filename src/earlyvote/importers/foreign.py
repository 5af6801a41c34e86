"""Classifiers that no importer can convert. They run their own code, after a distilled stage."""

import copy
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags

from earlyvote.importers.columns import read_steps
from earlyvote.importers.dispatch import ListOptions, learned_columns
from earlyvote.importers.members import check_classes
from earlyvote.importers.wrappers import as_members, unwrap
from earlyvote.model.cascade.stages import OpaqueClassifier
from earlyvote.model.cascade.text_originals import adapt, find_encoder
from earlyvote.model.heads.classes import Threshold
from earlyvote.model.members.member import is_module
from earlyvote.model.model import Model

_PRODUCT_MICROSECONDS = 2e-4  # For each weight in a matrix product, with the input checks.
# For each support vector, LIBSVM takes 1 ns a column, plus an overhead worth 30 columns.
_KERNEL_MICROSECONDS, _KERNEL_COLUMNS = 1e-3, 30


def may_classify(model: object) -> bool:
    """Whether the object could be a classifier that returns one class for each row."""
    if isinstance(model, type | str | os.PathLike) or as_members(model) is not None:
        return False
    if isinstance(inner := unwrap(model)[0], BaseEstimator):
        is_other = get_tags(inner).estimator_type not in ("classifier", None)
        if is_other or any(np.ndim(label) for label in getattr(inner, "classes_", ())[:1]):
            return False
    return hasattr(model, "predict") or callable(model)


def holds_transformer(model: object) -> bool:
    """Whether it is a classifier of texts whose cost lies in a transformer or another encoder."""
    return adapt(model) is not None or (may_classify(model) and find_encoder(model) is not None)


def read_foreign(
    model: Any, options: ListOptions, batch_size: int | None, decision_threshold: float | None
) -> OpaqueClassifier:
    """Check the options, and return the model as the last stage of a cascade."""
    for option in ("outputs", "weights", "voting"):
        if (value := getattr(options, option)) is not None and not (
            option == "voting" and value == "hard"
        ):
            raise ValueError(f"{option} is for a list of members. Leave it out.")
    if decision_threshold is not None and (labeller := unwrap(model)[2]) is not None:
        name = type(labeller).__name__
        raise ValueError(f"A {name} has its own threshold. Leave decision_threshold out.")
    threshold = None if decision_threshold is None else Threshold(float(decision_threshold))
    # An estimator is copied, since the user may fit it again.
    kept = copy.deepcopy(model) if isinstance(model, BaseEstimator) else model
    classes, learned = _read_classes(model, options.classes), learned_columns([kept])
    return OpaqueClassifier(kept, classes, threshold, batch_size, learned)


def _read_classes(model: Any, given: object) -> NDArray[Any]:
    name, own = type(model).__name__, getattr(adapt(model) or model, "classes_", None)
    if own is None and given is None and hasattr(model, "model_head"):  # As in SetFit.
        own = getattr(model, "labels", None) or getattr(model.model_head, "classes_", None)
    if own is not None and given is not None:
        raise ValueError(f"A {name} has its own classes. Leave classes out.")
    if own is not None or given is not None:
        return check_classes(given if own is None else own)
    if isinstance(model, BaseEstimator) and hasattr(model, "fit"):
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
    raise ValueError(
        f"This {'module' if is_module(model) else name} does not say what its classes are. Pass "
        "classes=[...], in the order of its scores."
    )


def estimate_cost(model: object) -> float | None:
    """Estimate the microseconds per row from the model's structure. Return None if it cannot."""
    if isinstance(model, Model):  # A converted model gets here only if it has linear parts.
        if model.scorer.kind != "linear" or any(step.is_foreign for step in model.steps):
            return None
        return len(model.scorer.columns) * _PRODUCT_MICROSECONDS
    inner, steps = unwrap(model)[0], read_steps(model)
    module, n_inputs = type(inner).__module__, getattr(inner, "n_features_in_", 0)
    if not module.startswith("sklearn.") or any(step.is_foreign for step in steps):
        return None
    if hasattr(inner, "support_vectors_"):
        return float(len(inner.support_) * (n_inputs + _KERNEL_COLUMNS) * _KERNEL_MICROSECONDS)
    if hasattr(inner, "coefs_"):
        return float(sum(layer.size for layer in inner.coefs_) * _PRODUCT_MICROSECONDS)
    is_linear = hasattr(inner, "coef_") or hasattr(inner, "centroids_")
    if is_linear or module in ("sklearn.naive_bayes", "sklearn.dummy"):
        return n_inputs * _PRODUCT_MICROSECONDS
    return None
