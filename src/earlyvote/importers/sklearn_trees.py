"""scikit-learn's forests, and lists of its trees."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import get_tags

from earlyvote.heads.classes import VoteHead
from earlyvote.importers.importer import Imported, Importer, check_fitted, read_schema
from earlyvote.importers.wrappers import bare, predicts_like
from earlyvote.inputs.schema import Conventions
from earlyvote.members.ensemble import MemberEnsemble
from earlyvote.members.member import Member
from earlyvote.trees.builder import LinkedTree, build_ensemble
from earlyvote.trees.engine import TreeEngine
from earlyvote.trees.ensemble import are_shares


def _read_forest(model: RandomForestClassifier) -> Imported:
    check_voters(model)
    members, classes = model.estimators_, np.array(model.classes_)
    schema = read_schema(model, Conventions("everything", allow_nan=_takes_nan(members[0])))
    linked, zeros = map(_read_votes, members), np.zeros(len(classes))
    trees = build_ensemble(linked, schema.n_columns, len(members), zeros, are_votes=True)
    head, n_rows = VoteHead(classes, len(members)), getattr(model, "_n_samples", None)
    return Imported(TreeEngine(schema, trees), head, model.n_jobs, n_rows)


IMPORTER = Importer(lambda: (RandomForestClassifier, ExtraTreesClassifier), _read_forest)


def check_voters(model: Any) -> None:
    check_fitted(model, len(getattr(model, "estimators_", ())) > 0)
    if getattr(model, "n_outputs_", 1) != 1:
        raise ValueError(
            f"This {type(model).__name__} has several outputs ({model.n_outputs_}), and "
            "multi-output models are not supported. Fit and accelerate one model for each output."
        )


def gather_trees(ensemble: MemberEnsemble) -> TreeEngine | None:
    """Give None unless all members are trees on the same table."""
    models = [bare(member.model) for member in ensemble.members]
    if ensemble.schema is None or not all(predicts_like(m, DecisionTreeClassifier) for m in models):
        return None
    places = [class_places(member, ensemble) for member in ensemble.members]
    if any(indices is None for indices in places):
        return None

    def read_trees() -> Iterator[LinkedTree]:
        for member, model, indices in zip(ensemble.members, models, places, strict=True):
            tree = _read_votes(model)
            votes = tree.leaf_values
            if not ensemble.soft:
                votes = votes.argmax(axis=1)[:, None] == np.arange(votes.shape[1])
            values = np.zeros((len(votes), len(ensemble.labels)))
            values[:, indices] = votes
            if member.features is not None:
                tree.feature = member.features[np.maximum(tree.feature, 0)]
            tree.leaf_values = values
            yield tree

    allow_nan, zeros = all(map(_takes_nan, models)), np.zeros(len(ensemble.labels))
    schema = ensemble.schema.with_conventions(to_float32="everything", allow_nan=allow_nan)
    trees = build_ensemble(read_trees(), schema.n_columns, len(models), zeros, are_votes=True)
    return TreeEngine(schema, trees)


def class_places(member: Member, ensemble: MemberEnsemble) -> NDArray[np.intp] | None:
    """Give the class index of each of an estimator's own classes, if all have one."""
    if member.places is not None:
        return member.places
    known, labels = member.model.classes_.tolist(), ensemble.labels.tolist()
    if ensemble.soft:
        return np.arange(len(known)) if len(known) == len(labels) else None
    index = {label: place for place, label in enumerate(labels)}
    return np.array([index[label] for label in known]) if set(known) <= set(index) else None


def _takes_nan(member: DecisionTreeClassifier) -> bool:
    ask = getattr(member, "_support_missing_values", None)
    return bool(ask(np.empty((1, 1))) if ask else get_tags(member).input_tags.allow_nan)


def _read_votes(member: DecisionTreeClassifier) -> LinkedTree:
    tree = member.tree_
    leaf_values = tree.value[:, 0].compress(tree.children_left < 0, axis=0)
    if not are_shares(leaf_values):
        raise ValueError(
            "A tree has leaf values outside [0, 1], as negative sample weights give. No lead is "
            "safe against such votes: fit the model with weights of zero or more."
        )
    linked = link_tree(member, leaf_values)
    linked.weight = tree.weighted_n_node_samples
    return linked


def link_tree(member: DecisionTreeClassifier, leaf_values: NDArray[np.float64]) -> LinkedTree:
    tree = member.tree_
    return LinkedTree(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=tree.threshold,
        missing_right=tree.missing_go_to_left == 0,
        leaf_values=leaf_values,
    )
