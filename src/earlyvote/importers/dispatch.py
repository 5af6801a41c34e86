"""Reading any model that we support, and saying why another is refused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_regressor
from sklearn.ensemble import (
    BaggingClassifier,
    ExtraTreesClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.exceptions import NotFittedError

from earlyvote.boosting.engine import BoostedEngine
from earlyvote.importers.boosted import is_boosted, read_boosted
from earlyvote.importers.members import check_classes, kind_of, read_bagging, read_list, read_voting
from earlyvote.importers.sklearn_networks import stack_networks
from earlyvote.importers.sklearn_trees import gather_trees, read_forest
from earlyvote.importers.wrappers import predicts_like, read_threshold, unwrap
from earlyvote.inputs.rows import is_instance
from earlyvote.members.engine import MembersEngine, is_module
from earlyvote.members.ensemble import MemberEnsemble
from earlyvote.rules.engine import Engine
from earlyvote.rules.ensemble_info import Threshold

_FORESTS = (RandomForestClassifier, ExtraTreesClassifier)
_ENSEMBLES = (*_FORESTS, BaggingClassifier, VotingClassifier)
_RELABELLERS = {
    "CalibratedClassifierCV",
    "OneVsOneClassifier",
    "OneVsRestClassifier",
    "OutputCodeClassifier",
}


class ListOptions(NamedTuple):
    """What a list of members cannot say for itself."""

    classes: Any = None
    voting: str = "hard"
    outputs: Any = None
    weights: Any = None


class Imported(NamedTuple):
    engine: Engine
    classes: NDArray[Any]
    n_jobs: int | None = None
    unlike: str | None = None
    """Why the members do not look exchangeable, if they do not."""
    assumed_alike: bool = False
    """Whether nothing shows how they were trained."""
    n_training_rows: int | None = None
    transformers: Sequence[Any] = ()
    threshold: Threshold | None = None


def import_model(
    model: Any, options: ListOptions, batch_size: int | None, decision_threshold: Any = None
) -> Imported:
    if isinstance(model, list | tuple) or is_instance(model, "torch.nn", "ModuleList"):
        read, labeller = _import_list(list(model), options, batch_size), None
    else:
        ensemble, transformers, labeller = unwrap(model)
        read = _import_boosted(ensemble, options) or _import_voters(ensemble, options, batch_size)
        read = read._replace(transformers=transformers)
    return read._replace(threshold=_choose_threshold(read, labeller, decision_threshold))


def _choose_threshold(read: Imported, labeller: Any, value: Any) -> Threshold | None:
    if labeller is None and value is None:
        return None
    rounds, place, on_margin = read.engine.voters.rounds, 1, False
    name = "decision_threshold" if labeller is None else type(labeller).__name__
    if len(read.classes) != 2:
        raise ValueError(f"{name} is for two classes, but the model has {len(read.classes)}.")
    if labeller is not None:
        if value is not None:
            raise ValueError(f"A {name} has its own threshold. Leave decision_threshold out.")
        value, place, on_margin = read_threshold(labeller, read.classes.tolist())
    if on_margin and not (isinstance(read.engine, BoostedEngine) and read.engine.has_lone_margin):
        raise TypeError(
            f'A {name} with response_method="decision_function" is not supported around this '
            'model. Use response_method="predict_proba".'
        )
    # NumPy compares a plain float in the array's precision, and the original leaves it to NumPy.
    precision = np.result_type(rounds.precision if rounds else np.float64, value)
    return Threshold(float(precision.type(value)), place, on_margin)


def _import_boosted(model: Any, options: ListOptions) -> Imported | None:
    if (read := read_boosted(model)) is None:
        return None
    engine, classes, n_jobs, n_training_rows = read
    n_classes = engine.voters.n_classes
    if classes is None:  # A Booster or a file holds no labels.
        classes = (
            np.arange(n_classes) if options.classes is None else check_classes(options.classes)
        )
        options = options._replace(classes=None)
        if len(classes) != n_classes:
            raise ValueError(f"classes has {len(classes)} labels, but the model has {n_classes}.")
    _refuse_list_options(options, engine.columns.owner)
    return Imported(engine, np.array(classes), n_jobs, n_training_rows=n_training_rows)


def _import_voters(ensemble: Any, options: ListOptions, batch_size: int | None) -> Imported:
    name = type(ensemble).__name__
    if not any(predicts_like(ensemble, kind) for kind in _ENSEMBLES):
        raise TypeError(_why_refused(ensemble))
    _refuse_list_options(options, name)
    if len(getattr(ensemble, "estimators_", ())) == 0:
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
    if getattr(ensemble, "n_outputs_", 1) != 1:
        raise ValueError(
            f"This {name} has several outputs ({ensemble.n_outputs_}), and multi-output models are "
            "not supported. Fit and accelerate one model for each output."
        )

    engine: Engine
    votes = isinstance(ensemble, VotingClassifier)
    if isinstance(ensemble, _FORESTS):
        engine = read_forest(ensemble)
    else:
        engine = _choose_engine((read_voting if votes else read_bagging)(ensemble), batch_size)
    unlike = "a VotingClassifier's members are not trained alike" if votes else None
    n_rows = getattr(ensemble, "_n_samples", None)
    return Imported(engine, np.array(ensemble.classes_), ensemble.n_jobs, unlike, votes, n_rows)


def _refuse_list_options(options: ListOptions, name: str) -> None:
    for option, value in options._asdict().items():
        if value is not None and not (option == "voting" and value == "hard"):
            raise ValueError(f"{option} is for a list of members. A {name} has its own.")


def _import_list(models: list[Any], options: ListOptions, batch_size: int | None) -> Imported:
    classes, voting, outputs, weights = options
    if voting not in ("hard", "soft"):
        raise ValueError(f'voting must be "hard" or "soft"; got {voting!r}.')
    if outputs not in (None, "logits", "probabilities"):
        raise ValueError(f'outputs must be "logits", "probabilities" or None; got {outputs!r}.')
    panel = read_list(models, classes, voting == "soft", outputs, weights)
    unlike = "the members are of different types" if len(set(map(kind_of, models))) > 1 else None
    return Imported(_choose_engine(panel, batch_size), panel.labels, None, unlike, True)


def _choose_engine(panel: MemberEnsemble, batch_size: int | None) -> Engine:
    panel = replace(panel, batch_size=batch_size)
    if all(is_module(member.model) for member in panel.members):
        from earlyvote.members.torch_engine import TorchEngine

        return TorchEngine(panel)
    compiled = (gather_trees(panel) or stack_networks(panel)) if panel.weights is None else None
    return compiled or MembersEngine(panel)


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
    if isinstance(model, _ENSEMBLES) or is_boosted(model):
        return (
            f"{name} has its own predict or predict_proba, which cannot be reproduced. "
            "Pass the library's plain model."
        )
    return (
        f"Cannot accelerate a {name}. Pass a fitted ensemble (a random forest, extra trees, "
        "boosted trees, BaggingClassifier or VotingClassifier, alone or inside a Pipeline or a "
        "search), or a list of members."
    )
