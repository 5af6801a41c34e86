"""scikit-learn's linear models, and naive Bayes for counts, which is linear too.

They differ only in what follows the weighted sum. So one importer reads the weights, calls a copy
of the model on known sums, and picks the head that gives the same answers.
"""

import copy
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.importers.importer import Imported, Importer, check_fitted, read_schema
from earlyvote.importers.own_code import predicts_like
from earlyvote.importers.wrappers import loaded_classes
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.schema import Conventions
from earlyvote.model.heads.classes import MarginHead
from earlyvote.model.heads.decisions import DecisionHead
from earlyvote.model.heads.head import Head
from earlyvote.model.heads.links import Link
from earlyvote.model.heads.numbers import NumberHead
from earlyvote.model.heads.several import OutputsHead
from earlyvote.model.scorers.linear import LinearScorer

_NOT_LINEAR = {"RANSACRegressor", "SGDOneClassSVM"}
_METHODS = "predict", "predict_proba", "decision_function"


def _classes() -> tuple[type, ...]:
    names = getattr(sys.modules.get("sklearn.linear_model"), "__all__", ())
    estimators = [name for name in names if name[0].isupper() and name not in _NOT_LINEAR]
    return (
        *loaded_classes("sklearn.linear_model", *estimators),
        *loaded_classes("sklearn.svm", "LinearSVC", "LinearSVR"),
        *loaded_classes("sklearn.naive_bayes", "MultinomialNB", "ComplementNB"),
    )


def is_linear(model: object) -> bool:
    return any(predicts_like(model, kind) for kind in _classes())


def _read(model: Any) -> Imported:
    name, is_bayes = type(model).__name__, hasattr(model, "feature_log_prob_")
    check_fitted(model, is_bayes or hasattr(model, "coef_"))
    if is_bayes:
        has_prior = not isinstance(model, loaded_classes("sklearn.naive_bayes", "ComplementNB"))
        weights, intercepts = model.feature_log_prob_, model.class_log_prior_ if has_prior else 0.0
    else:
        weights, intercepts = model.coef_, model.intercept_
    # These are copies, so fitting the model again does not change them.
    weights = np.atleast_2d(weights.toarray() if is_sparse(weights) else weights)
    weights = np.array(weights.T, np.float64, order="C")
    intercepts = np.broadcast_to(intercepts, weights.shape[1:]).astype(np.float64)
    if not (np.isfinite(weights).all() and np.isfinite(intercepts).all()):
        raise TypeError(f"This {name} has weights that are NaN or infinite. Fit it again.")
    if not hasattr(model, "n_features_in_"):
        raise TypeError(f"This {name} was not fitted by its fit. Set its n_features_in_.")
    scorer = LinearScorer(read_schema(model, Conventions(allow_nan=False)), weights, intercepts)
    return Imported(scorer, _matching_head(model, scorer.n_scores))


def _matching_head(model: Any, n_scores: int) -> Head:
    sums = np.random.default_rng(0).normal(size=(8, n_scores))
    twin = _with_identity_weights(model, n_scores)
    try:
        with warnings.catch_warnings(action="ignore"):
            theirs = {name: getattr(twin, name)(sums) for name in _METHODS if hasattr(twin, name)}
    except AttributeError as error:
        raise TypeError(
            f"This {type(model).__name__} cannot answer under this scikit-learn ({error}). "
            "Install the release that fitted it."
        ) from error
    for head in _candidates(model, n_scores):
        ours = head.methods
        if ours.keys() == theirs.keys() and all(
            _are_close(ours[name](sums.copy()), answers) for name, answers in theirs.items()
        ):
            return head
    raise TypeError(
        f"This {type(model).__name__} answers in a way that earlyvote does not reproduce, such as "
        "with several labels for a row. For those, fit it inside a OneVsRestClassifier."
    )


def _with_identity_weights(model: Any, n_scores: int) -> Any:
    """Return a copy of the model that takes its weighted sums as its input."""
    twin = copy.copy(model)
    vars(twin).pop("feature_names_in_", None)
    twin.n_features_in_ = n_scores
    if hasattr(model, "feature_log_prob_"):
        twin.feature_log_prob_, twin.class_log_prior_ = np.eye(n_scores), np.zeros(n_scores)
    else:
        twin.coef_ = np.eye(n_scores) if model.coef_.ndim == 2 else np.ones(1)
        twin.intercept_ = np.zeros(np.shape(model.intercept_))
    return twin


def _candidates(model: Any, n_scores: int) -> list[Head]:
    if not hasattr(model, "classes_"):
        plain = [NumberHead(Link(kind), n_scores) for kind in ("identity", "exp")]
        # A model that was fitted on one column of targets returns a column.
        return [*plain, *([OutputsHead((plain[0],))] if n_scores == 1 else [])]
    classes = np.array(model.classes_)
    if len(classes) < 2 or n_scores not in (len(classes), 1 if len(classes) == 2 else None):
        return []
    # Before scikit-learn 1.8, a multinomial model of two classes doubles its one margin.
    links = [Link("softmax")] if n_scores > 1 else [Link("logistic"), Link("logistic", 2.0)]
    divisor = 1.0 if hasattr(model, "decision_function") else None
    return [
        *(
            MarginHead(classes, link, "margin", n_scores, "float64", decision_divisor=divisor)
            for link in links
        ),
        DecisionHead(classes, None),
        DecisionHead(classes, "logistic"),
        DecisionHead(classes, "modified_huber"),
    ]


def _are_close(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if ours.shape != theirs.shape:
        return False
    is_number = ours.dtype.kind == theirs.dtype.kind == "f"
    return bool(np.allclose(ours, theirs, 1e-6, 1e-9) if is_number else (ours == theirs).all())


IMPORTER = Importer(_classes, _read)
