"""Calling an original model's own code, to compare its answers with the converted model's."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import joblib
import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier, is_outlier_detector
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaseEnsemble
from sklearn.pipeline import Pipeline

from earlyvote.compiler.engines import CPU, make_engine
from earlyvote.compiler.lower import CompiledModel
from earlyvote.importers.files import open_original_file
from earlyvote.importers.importer import Answers, Ask
from earlyvote.importers.members import read_list
from earlyvote.importers.mlflow_folders import opened
from earlyvote.importers.own_code import package_of
from earlyvote.importers.registry import IMPORTERS
from earlyvote.importers.sklearn.sparse import reading_sparse_nan
from earlyvote.importers.wrappers import apply_transformers, as_members, unwrap
from earlyvote.importers.xgboost.names import reading_true_names
from earlyvote.model.cascade.stages import ImportedClassifier, OpaqueClassifier
from earlyvote.model.heads.bands import BandHead
from earlyvote.model.heads.classes import ClassHead, Threshold
from earlyvote.model.members.ensemble import MemberEnsemble
from earlyvote.model.members.member import is_module
from earlyvote.model.model import Model
from earlyvote.model.rules.votes import VoteInfo
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.model.scorers.members import MemberScorer, TorchScorer
from earlyvote.runtime.cascade.original import OpaqueEngine
from earlyvote.runtime.members.engine import MembersEngine
from earlyvote.support.aliases import RowsLike

Winners: TypeAlias = NDArray[np.intp]
"""(n_rows,): the index of each predicted label among the converted model's classes."""


class Original:
    """Anything that `accelerate` accepts, paired with its converted model, ``ours``.

    ``ours`` supplies only the options given to `accelerate`: a threshold, labels, or a way of
    voting.
    """

    def __init__(self, original: object, ours: Model) -> None:
        if isinstance(ours.scorer, Cascade) and isinstance(ours.scorer.last, ImportedClassifier):
            ours = ours.scorer.last.model
        original = _corrected(opened(original), ours)
        self._original, self._ours = original, ours
        self._ask: Callable[[RowsLike], NDArray[Any]]
        if isinstance(head := ours.head, BandHead):
            scores = _score_function(original)
            self._ask = lambda X: np.digitize(scores(X), head.edges)
        elif ours.gives_one_class:
            self._ask = _label_function(original, ours)
        else:
            self._ask = _number_function(original, ours)

    def answers(self, X: RowsLike) -> NDArray[Any]:
        """Return `Winners` if the model predicts one class a row, or else its predictions."""
        with self._ours.scorer.repeatable():
            return _guarded(self._ask, X)

    def scores(self, X: RowsLike) -> NDArray[Any]:
        """Return the original's scores, (n_rows,), on which bands and ranks are based."""
        with self._ours.scorer.repeatable():
            return _guarded(_score_function(self._original), X)


def _corrected(original: object, ours: Model) -> Any:
    """Return the original, or a corrected stand-in if it misreads rows in every container."""
    return reading_true_names(reading_sparse_nan(original), ours)


def own_methods(original: Any, ours: Model) -> Callable[[RowsLike], dict[str, Any]]:
    """Return a function that calls each prediction method that both models have.

    That function returns the answers by method name. ``ours`` must have none of the options of
    `accelerate` applied.
    """
    inner, transformers, _ = unwrap(original := _corrected(original, ours))
    if (ask := _open_unlabelled(inner)) is not None:
        return lambda X: _by_method(ask(apply_transformers(transformers, copy.deepcopy(X))), ours)
    methods = sorted(method for method in ours.methods if hasattr(original, method))
    if ours.gives_one_class and len(ours.class_head.classes) == 1:
        methods = ["predict"]  # Boosting libraries return two probabilities even for one class.

    def ask_each(X: RowsLike) -> dict[str, Any]:
        # Each method gets a copy, since a pipeline's steps may modify their input.
        model = _with_cached_proba(original)
        return {method: getattr(model, method)(copy.deepcopy(X)) for method in methods}

    return ask_each


def _with_cached_proba(model: Any) -> Any:
    """Return a shallow copy of a scikit-learn ensemble that caches its ``predict_proba``.

    ``predict`` calls that method too, and each call costs 0.1 ms for each member.
    """
    if type(model) is Pipeline:
        twin, (name, last) = copy.copy(model), model.steps[-1]
        twin.steps = [*model.steps[:-1], (name, _with_cached_proba(last))]
        return twin
    is_ensemble = isinstance(model, BaseEnsemble | CalibratedClassifierCV)
    if not (is_ensemble and package_of(type(model)) == "sklearn" and is_classifier(model)):
        return model
    twin, known = copy.copy(model), {}

    def predict_proba(X: RowsLike, **options: object) -> Any:
        if (key := joblib.hash((X, options))) not in known:
            known[key] = model.predict_proba(X, **options)
        return copy.deepcopy(known[key])

    twin.predict_proba = predict_proba
    return twin


def _by_method(answers: Answers | NDArray[Any], ours: Model) -> dict[str, Any]:
    if not (isinstance(answers, Answers) and ours.gives_one_class):
        return {"predict": answers.winners if isinstance(answers, Answers) else answers}
    if len(classes := ours.class_head.classes) == 1:  # Libraries still return two columns.
        return {"predict": classes.repeat(len(answers.winners))}
    return {"predict": classes[answers.winners], "predict_proba": answers.probabilities}


def members_methods(ensemble: MemberEnsemble) -> Callable[[RowsLike], dict[str, Any]]:
    """Like `own_methods`, for a list of estimators. They run their own code, and we count votes."""
    engine, head = MembersEngine(MemberScorer(ensemble)), ensemble.make_head(ensemble.labels)

    def ask_each(X: RowsLike) -> dict[str, Any]:
        scores = engine.scores(copy.deepcopy(X), 1)
        return {method: respond(scores.copy()) for method, respond in head.methods.items()}

    return ask_each


def _guarded(ask: Callable[[RowsLike], NDArray[Any]], X: RowsLike) -> NDArray[Any]:
    try:
        return ask(copy.deepcopy(X))  # A pipeline's steps may modify their input.
    except MemoryError:
        raise
    except Exception as error:  # Each library has its own kinds of error.
        cause = str(error).partition("\nStack trace")[0]
        raise ValueError(f"Cannot compare with the original: {cause}") from error


def _score_function(original: object) -> Callable[[RowsLike], NDArray[Any]]:
    if as_members(original) is not None:
        raise TypeError("A list of members has no score of its own to compare with.")
    inner, transformers, _ = unwrap(original)
    if (ask := _open_unlabelled(inner)) is None:
        model = _estimator(original)
        method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
        is_outliers = isinstance(inner, BaseEstimator) and is_outlier_detector(inner)
        ask, transformers = getattr(model, "decision_function" if is_outliers else method), []

    def scores(X: RowsLike) -> NDArray[Any]:
        found = ask(apply_transformers(transformers, X))
        table = found.probabilities if isinstance(found, Answers) else np.asarray(found)
        return table.reshape(len(table), -1)[:, -1]

    return scores


def _number_function(original: object, ours: Model) -> Callable[[RowsLike], Any]:
    inner, transformers, _ = unwrap(original)
    if (ask := _open_unlabelled(inner)) is None:
        return _estimator(original).predict  # type: ignore[no-any-return]

    def numbers(X: RowsLike) -> NDArray[Any]:
        if isinstance(answers := ask(apply_transformers(transformers, X)), Answers):
            raise ValueError(f"it gives classes, and the predictor is a {ours.head.task}.")
        return answers

    return numbers


def _estimator(original: object) -> BaseEstimator:
    if isinstance(original, type) or not hasattr(original, "predict"):
        name = type(original).__name__
        raise TypeError(f"original must be the model that was accelerated; got a {name}.")
    return original


def _label_function(original: object, ours: Model) -> Callable[[RowsLike], Winners]:
    if isinstance(ours.scorer, Cascade) and isinstance(last := ours.scorer.last, OpaqueClassifier):
        model = original if callable(original) or last.adapter else _estimator(original)
        stage = OpaqueEngine(replace(last, model=model))
        return lambda X: stage.winners(X, None)
    if (members := as_members(original)) is not None:
        return _poll_members(members, ours)
    inner, transformers, labeller = unwrap(original)
    if (ask := _open_unlabelled(inner)) is not None:
        return partial(_ask_unlabelled, ask, transformers, ours.class_head)
    name, threshold = type(_estimator(original)).__name__, ours.class_head.threshold
    # A threshold that decision_threshold did not set comes from a wrapper, which applies it itself.
    if labeller is not None or threshold is None or threshold != Threshold(threshold.value):
        return partial(_ask_labels, original, ours.class_head.classes)
    if not hasattr(original, "predict_proba"):
        raise TypeError(f"This {name} has no predict_proba to compare with decision_threshold.")
    return lambda X: threshold.pick(np.asarray(original.predict_proba(X)))


def _open_unlabelled(model: object) -> Ask | None:
    """Open a file or a Booster in its library. Return None for a model that has its own labels."""
    if isinstance(model, str | os.PathLike):
        return open_original_file(Path(model))
    for importer in () if hasattr(model, "fit") else IMPORTERS:
        if importer.open_original and isinstance(model, importer.classes()):
            return importer.open_original(model)
    return None


def _ask_unlabelled(
    ask: Ask, transformers: list[BaseEstimator], head: ClassHead, X: RowsLike
) -> Winners:
    if not isinstance(answers := ask(apply_transformers(transformers, X)), Answers):
        raise ValueError("it gives numbers, and the predictor gives classes.")
    winners, probabilities = answers
    if len(head.classes) == 1:  # Libraries still return two columns.
        return np.zeros_like(winners)
    if (n_classes := probabilities.shape[1]) != len(head.classes):
        raise ValueError(f"it has {n_classes} classes, and the predictor has {len(head.classes)}.")
    return winners if head.threshold is None else head.threshold.pick(probabilities)


def _ask_labels(original: BaseEstimator, classes: NDArray[Any], X: RowsLike) -> Winners:
    labels, numbers = np.asarray(original.predict(X)), list(range(len(classes)))
    if labels.shape[1:] == (2,):  # XGBoost's two-class softmax returns one-hot rows.
        labels = labels.argmax(axis=1)
    if labels.shape[1:] == (1,):  # CatBoost's multiclass labels come as a column.
        labels = labels[:, 0]
    places = {label: place for place, label in enumerate(classes.tolist())}
    is_numbered = np.asarray(getattr(original, "classes_", ())).tolist() == numbers
    if is_numbered and set(places) != set(numbers):  # The user named the classes with classes=.
        places = dict(zip(numbers, numbers, strict=True))
    try:
        return np.array([places[label] for label in labels.tolist()], np.intp)
    except KeyError as error:
        raise ValueError(
            f"it gave the label {error.args[0]!r}, which is not among the predictor's classes."
        ) from None


def _poll_members(members: list[object], ours: Model) -> Callable[[RowsLike], Winners]:
    """Return a function that polls every member of a list through the member's own code."""
    scorer, info, head = ours.scorer, ours.info, ours.class_head
    if not isinstance(info, VoteInfo) or len(members) != scorer.n_members:
        raise ValueError(
            f"original is a list of {len(members)}, but the predictor was not made from that many "
            "members."
        )
    if isinstance(scorer, MemberScorer):
        kept = scorer.ensemble
        ensemble = read_list(members, head.classes, kept.soft, kept.outputs, kept.weights)
        ensemble = replace(ensemble, batch_size=kept.batch_size)
    else:  # Converted members have no weights. If all votes are whole, hard and soft voting agree.
        ensemble = read_list(members, head.classes, not info.whole_votes, None, None)
    kind = TorchScorer if all(map(is_module, members)) else MemberScorer
    by_own_code = make_engine(kind(ensemble), CPU, CompiledModel)
    head = replace(ensemble.make_head(head.classes), threshold=head.threshold)
    return lambda X: head.winners(by_own_code.scores(X, None))
