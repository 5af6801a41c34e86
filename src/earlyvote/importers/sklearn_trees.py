"""scikit-learn's trees, read into the neutral forest."""

from typing import Any

import numpy as np
from sklearn.utils import get_tags

from earlyvote.forest.assemble import LinkedTree, assemble
from earlyvote.forest.engine import ForestEngine
from earlyvote.forest.model import are_shares
from earlyvote.inputs.columns import Columns


def read_forest(model: Any) -> ForestEngine:
    trees = (_read_tree(member.tree_) for member in model.estimators_)
    forest = assemble(trees, int(model.n_features_in_), len(model.classes_))
    return ForestEngine(forest, read_columns(model, _takes_nan(model.estimators_[0])))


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
