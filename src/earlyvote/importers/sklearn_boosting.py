"""scikit-learn's boosted trees, read into the neutral model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    AdaBoostClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
)
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import get_tags

from earlyvote.boosting.engine import BoostedEngine
from earlyvote.boosting.intake import Intake
from earlyvote.boosting.links import Link
from earlyvote.boosting.model import ScoredTree, assemble_boosted
from earlyvote.importers.sklearn_trees import read_columns
from earlyvote.importers.wrappers import predicts_like
from earlyvote.inputs.categories import is_missing

Read = tuple[BoostedEngine, int | None]
"""The engine, and the number of rows that trained the model, where that shows."""


def _read_histogram(model: Any) -> Read:
    # It moves the columns of categories to the front, after coding their values.
    flags, categories = np.zeros(model.n_features_in_, bool), []
    if model.is_categorical_ is not None:
        flags, encoder = model.is_categorical_, model._preprocessor.named_transformers_["encoder"]
        categories = [[v for v in own.tolist() if not is_missing(v)] for own in encoder.categories_]
    places = np.argsort(~flags, kind="stable")

    def read_tree(predictor: Any) -> ScoredTree:
        nodes = predictor.nodes
        tree = ScoredTree(
            np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)),
            nodes["right"].astype(int),
            places[nodes["feature_idx"]],
            nodes["num_threshold"].copy(),
            nodes["missing_go_to_left"] == 0,
            nodes["value"],
            {},
        )
        for node in np.flatnonzero(nodes["is_categorical"] & (nodes["is_leaf"] == 0)).tolist():
            words = predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]]
            tree.with_categories(node, set_bits(words), go_left=True)
        return tree

    rounds, n_classes = model._predictors, len(model.classes_)
    trees = (read_tree(own[margin]) for margin in range(len(rounds[0])) for own in rounds)
    intercept = model._baseline_prediction.ravel()
    intake = Intake(
        read_columns(model, True), "histogram", list(categories), np.flatnonzero(flags).tolist()
    )
    link = Link(
        "certain" if n_classes == 1 else "logistic" if n_classes == 2 else "softmax", "margin"
    )
    boosted = assemble_boosted(trees, len(flags), len(rounds), intercept)
    return BoostedEngine(boosted, link, intake), int(rounds[0][0].nodes["count"][0])


def set_bits(words: NDArray[Any]) -> NDArray[np.intp]:
    """The members of a set that is kept in 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def _read_gradient(model: Any) -> Read:
    is_constant = type(model.init_) is DummyClassifier and model.init_.strategy != "stratified"
    if not (isinstance(model.init_, str) or is_constant):
        raise TypeError(
            f"This GradientBoostingClassifier starts from init={type(model.init_).__name__}, "
            'which differs from row to row. Fit it with init=None or "zero".'
        )
    members = model.estimators_
    trees = (_scored(m.tree_, model.learning_rate * m.tree_.value[:, 0]) for m in members.T.flat)
    intercept = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    kind = "logistic" if members.shape[1] == 1 else "softmax"
    link = Link(kind, "margin_from_zero", 2.0 if model.loss == "exponential" else 1.0)
    return _finish(model, trees, len(members), intercept, link, members[0, 0])


def _read_adaboost(model: Any) -> Read:
    members, n_classes = model.estimators_, len(model.classes_)
    if not all(predicts_like(member, DecisionTreeClassifier) for member in members):
        raise TypeError(
            f"AdaBoostClassifier is supported over decision trees, not {type(members[0]).__name__}."
        )

    def read_tree(member: Any, weight: float) -> ScoredTree:
        chosen = member.classes_[member.tree_.value[:, 0].argmax(axis=1)]
        against = -1 / max(n_classes - 1, 1) * weight
        values = np.where(chosen[:, None] == model.classes_, weight, against)
        return _scored(member.tree_, values[:, 1:] if n_classes == 2 else values)

    # With two classes the margins are opposite, and it takes their difference.
    total = float(model.estimator_weights_.sum()) / (2 if n_classes == 2 else 1)
    link = Link("certain" if n_classes == 1 else "adaboost", "margin", divisor=total)
    trees = map(read_tree, members, model.estimator_weights_)
    intercept = np.zeros(1 if n_classes == 2 else n_classes)
    return _finish(model, trees, len(members), intercept, link, members[0])


def _scored(tree: Any, values: NDArray[np.float64]) -> ScoredTree:
    links = tree.children_left, tree.children_right
    return ScoredTree(
        *links, tree.feature, tree.threshold, tree.missing_go_to_left == 0, values, {}
    )


def _finish(model: Any, trees: Any, n_rounds: int, intercept: Any, link: Link, first: Any) -> Read:
    columns = read_columns(model, get_tags(model).input_tags.allow_nan)
    boosted = assemble_boosted(trees, columns.count, n_rounds, intercept)
    return BoostedEngine(boosted, link, Intake(columns, "sklearn")), int(
        first.tree_.n_node_samples[0]
    )


SKLEARN_READERS: dict[type, Callable[[Any], Read]] = {
    HistGradientBoostingClassifier: _read_histogram,
    GradientBoostingClassifier: _read_gradient,
    AdaBoostClassifier: _read_adaboost,
}
