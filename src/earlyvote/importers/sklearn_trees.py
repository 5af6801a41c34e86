"""scikit-learn's trees, read into the neutral forest."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import get_tags

from earlyvote.forest.assemble import LinkedTree, assemble
from earlyvote.forest.engine import ForestEngine
from earlyvote.forest.model import are_shares
from earlyvote.importers.wrappers import bare, predicts_like
from earlyvote.inputs.columns import Columns
from earlyvote.members.ensemble import MemberEnsemble
from earlyvote.members.member import Member


def read_forest(model: Any) -> ForestEngine:
    trees = (_read_tree(member.tree_) for member in model.estimators_)
    forest = assemble(trees, int(model.n_features_in_), len(model.classes_))
    return ForestEngine(forest, read_columns(model, _takes_nan(model.estimators_[0])))


def gather_trees(panel: MemberEnsemble) -> ForestEngine | None:
    """Give None unless all members are trees on the same table."""
    models = [bare(member.model) for member in panel.members]
    if panel.columns is None or not all(predicts_like(m, DecisionTreeClassifier) for m in models):
        return None
    places = [class_places(member, panel) for member in panel.members]
    if any(own is None for own in places):
        return None

    def read_trees() -> Iterator[LinkedTree]:
        for member, model, own in zip(panel.members, models, places, strict=True):
            tree = _read_tree(model.tree_)
            votes = tree.leaf_values
            if not panel.soft:
                votes = votes.argmax(axis=1)[:, None] == np.arange(votes.shape[1])
            values = np.zeros((len(votes), len(panel.labels)))
            values[:, own] = votes
            if member.features is not None:
                tree = tree._replace(feature=member.features[np.maximum(tree.feature, 0)])
            yield tree._replace(leaf_values=values)

    forest = assemble(read_trees(), panel.columns.count, len(panel.labels))
    return ForestEngine(forest, replace(panel.columns, allow_nan=all(map(_takes_nan, models))))


def class_places(member: Member, panel: MemberEnsemble) -> NDArray[np.intp] | None:
    """Give the class index of each of an estimator's own classes, if all have one."""
    if member.places is not None:
        return member.places
    own, labels = member.model.classes_.tolist(), panel.labels.tolist()
    if panel.soft:
        return np.arange(len(own)) if len(own) == len(labels) else None
    index = {label: place for place, label in enumerate(labels)}
    return np.array([index[label] for label in own]) if set(own) <= set(index) else None


def read_columns(model: Any, allow_nan: bool) -> Columns:
    names = getattr(model, "feature_names_in_", None)
    names = None if names is None else tuple(map(str, names))
    return Columns(int(model.n_features_in_), names, allow_nan, type(model).__name__)


def _takes_nan(member: Any) -> bool:
    ask = getattr(member, "_support_missing_values", None)
    return bool(ask(np.empty((1, 1))) if ask else get_tags(member).input_tags.allow_nan)


def _read_tree(tree: Any) -> LinkedTree:
    leaf_values = tree.value[tree.children_left < 0, 0]
    if not are_shares(leaf_values):
        raise ValueError(
            "A tree has leaf values outside [0, 1], as negative sample weights give. No lead is "
            "safe against such votes: fit the model with weights of zero or more."
        )
    return LinkedTree(
        tree.children_left,
        tree.children_right,
        tree.feature,
        tree.threshold,
        tree.missing_go_to_left.astype(bool),
        tree.weighted_n_node_samples,
        leaf_values,
    )
