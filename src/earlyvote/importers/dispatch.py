"""Reading any model that we support, and saying why another is refused."""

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

from earlyvote.importers.panels import kind_of, read_bagging, read_list, read_voting
from earlyvote.importers.sklearn_networks import stack_networks
from earlyvote.importers.sklearn_trees import gather_trees, read_forest
from earlyvote.importers.wrappers import predicts_like, unwrap
from earlyvote.inputs.rows import is_instance
from earlyvote.members.engine import MembersEngine, is_module
from earlyvote.members.panel import Panel
from earlyvote.rules.engine import Engine

_FORESTS = (RandomForestClassifier, ExtraTreesClassifier)
_ENSEMBLES = (*_FORESTS, BaggingClassifier, VotingClassifier)
_RELABELLERS = {
    "CalibratedClassifierCV",
    "FixedThresholdClassifier",
    "OneVsOneClassifier",
    "OneVsRestClassifier",
    "OutputCodeClassifier",
    "TunedThresholdClassifierCV",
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
    transformers: list[Any]
    n_jobs: int | None
    unlike: str | None
    """Why the members do not look exchangeable, if they do not."""
    assumed_alike: bool
    """Whether nothing shows how they were trained."""
    n_training_rows: int | None = None


def import_model(model: Any, options: ListOptions, batch_size: int | None) -> Imported:
    if isinstance(model, list | tuple) or is_instance(model, "torch.nn", "ModuleList"):
        return _import_list(list(model), options, batch_size)
    ensemble, transformers = unwrap(model)
    name = type(ensemble).__name__
    if not any(predicts_like(ensemble, kind) for kind in _ENSEMBLES):
        raise TypeError(_why_refused(ensemble))
    for option, value in options._asdict().items():
        if value is not None and not (option == "voting" and value == "hard"):
            raise ValueError(f"{option} is for a list of members. A {name} has its own.")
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
    return Imported(
        engine,
        np.array(ensemble.classes_),
        transformers,
        ensemble.n_jobs,
        unlike,
        votes,
        getattr(ensemble, "_n_samples", None),
    )


def _import_list(models: list[Any], options: ListOptions, batch_size: int | None) -> Imported:
    classes, voting, outputs, weights = options
    if voting not in ("hard", "soft"):
        raise ValueError(f'voting must be "hard" or "soft"; got {voting!r}.')
    if outputs not in (None, "logits", "probabilities"):
        raise ValueError(f'outputs must be "logits", "probabilities" or None; got {outputs!r}.')
    panel = read_list(models, classes, voting == "soft", outputs, weights)
    unlike = "the members are of different types" if len(set(map(kind_of, models))) > 1 else None
    return Imported(_choose_engine(panel, batch_size), panel.labels, [], None, unlike, True)


def _choose_engine(panel: Panel, batch_size: int | None) -> Engine:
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
    if isinstance(model, _ENSEMBLES):
        return (
            f"{name} has its own predict or predict_proba, which cannot be reproduced. "
            "Pass the plain scikit-learn model."
        )
    return (
        f"Cannot accelerate a {name}. Pass a fitted ensemble that votes (a random forest, extra "
        "trees, BaggingClassifier or VotingClassifier, alone or inside a Pipeline or a search), "
        "or a list of members."
    )
