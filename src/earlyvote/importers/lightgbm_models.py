"""LightGBM's text model. Its JSON dump loses infinite thresholds."""

import json
import re
from collections.abc import Hashable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from earlyvote.heads.links import Link
from earlyvote.importers.importer import (
    MOST_IDLE_TREES,
    Answers,
    Ask,
    FileFormat,
    Imported,
    Importer,
    Library,
    check_fitted,
    idle_tree,
    import_margins,
)
from earlyvote.importers.wrappers import loaded_classes
from earlyvote.inputs.schema import Conventions, Schema
from earlyvote.trees.builder import LinkedTree, build_ensemble, set_bits

if TYPE_CHECKING:
    from lightgbm import Booster, LGBMClassifier

_ZERO = float(np.float32(1e-35))  # LightGBM takes any dense value of this size or less for zero.
_CONVENTIONS = Conventions(
    to_float32="odd and object arrays",
    allow_infinity=True,
    names="by position",
    frames="by column",
    repeats="by format",
    dense_zero=_ZERO,
    categories="typed in order",
)
_LINKS = {
    "binary": "logistic",
    "cross_entropy": "logistic",
    "multiclass": "softmax",
    "multiclassova": "one_vs_all",
}
_OLD_NAMES = {"xentropy": "cross_entropy", "xentlambda": "cross_entropy_lambda"}
_NOTHING_MISSING, _ZERO_MISSING = 0, 1
_LOOKALIKES = {
    rb'"max_feature_idx"': (
        "LightGBM's JSON dump, which LightGBM itself cannot load. Write the model with "
        "save_model, not dump_model."
    )
}
# Before 2.2, nothing marks the end of the trees but the next section.
_AFTER_TREES = re.compile(r"\n(?:end of trees|feature importances:)")


def _read(model: "Booster | LGBMClassifier") -> Imported:
    owner = type(model).__name__
    if not hasattr(model, "fit"):  # A Booster.
        return _read_text(model.model_to_string(), owner)._replace(n_jobs=-1, n_training_rows=None)
    wrapper = cast("LGBMClassifier", model)
    check_fitted(wrapper, wrapper.__sklearn_is_fitted__())
    _check_predict_options(wrapper)
    imported = _read_text(wrapper.booster_.model_to_string(), owner, wrapper.classes_)
    # It gives the raw scores, which in the mode "rf" are not yet averaged.
    divisor = 1.0 if hasattr(wrapper, "decision_function") else None
    head = replace(imported.head, decision_divisor=divisor)
    return imported._replace(head=head, n_jobs=wrapper.n_jobs or -1)


def _read_file(content: bytes) -> Imported:
    text = _decode(content)
    version = re.search(r"^version=v(\d+)", text, re.MULTILINE)  # It follows the major release.
    imported = _read_text(text, "the LightGBM model")
    return imported._replace(n_training_rows=None, file_major=int(version[1]) if version else 2)


def _decode(content: bytes) -> str:
    lines = (line.rstrip(b" \t") for line in content.splitlines())
    return b"\n".join(lines).decode(errors="replace").rstrip() + "\n"


def _open_original(booster: "Booster") -> Ask:
    return lambda X: Answers.from_probabilities(np.asarray(booster.predict(X)))


def _open_original_file(content: bytes) -> Ask:
    # The sizes only let threads share the reading. If an editor changed them, LightGBM aborts.
    text = re.sub(r"\ntree_sizes=.*", "", _decode(content))
    return _open_original(import_module("lightgbm").Booster(model_str=text))


IMPORTER = Importer(
    lambda: loaded_classes("lightgbm", "LGBMClassifier", "Booster"),
    _read,
    Library("LightGBM", "lightgbm", tested_major=4),
    _open_original,
    FileFormat(rb"tree[ \t]*[\r\n]+\w+=", _read_file, _open_original_file, _LOOKALIKES),
)


def _check_predict_options(model: "LGBMClassifier") -> None:
    """The wrapper hands its own parameters to every ``predict``."""
    if str(model.get_params().get("pred_early_stop")).lower() in ("true", "1", "+"):
        raise ValueError(
            "This LGBMClassifier has pred_early_stop on, which changes its labels. Turn it off "
            "with set_params, and pass max_disagreement to stop early with a bound."
        )


def _read_text(text: str, owner: str, classes: NDArray[Any] | None = None) -> Imported:
    """``classes`` are those of the scikit-learn wrapper, if the model is one."""
    header, trees, tail = _split(text)
    objective, *settings = header.get("objective", "").split() or ["custom"]
    objective = _OLD_NAMES.get(objective, objective)
    _check_supported(objective, trees)
    n_margins = int(header.get("num_tree_per_iteration") or header["num_class"])
    n_features = int(header["max_feature_idx"]) + 1
    names = tuple(header["feature_names"].split(" "))
    # Old releases kept no tree that found no split, so there may be none at all.
    fits = 0 < n_margins <= (len(trees) or MOST_IDLE_TREES) and len(trees) % n_margins == 0
    if not fits or len(names) != n_features:
        raise ValueError("The LightGBM model is damaged: its header does not fit its trees.")

    modes: dict[int, set[bool]] = {}
    scored = [
        _read_tree(tree, modes) for margin in range(n_margins) for tree in trees[margin::n_margins]
    ] or [idle_tree()] * n_margins
    if any(len(seen) > 1 for seen in modes.values()):
        raise ValueError(
            "LightGBM's zero_as_missing was changed between rounds, which is not supported."
        )
    n_rounds = len(scored) // n_margins
    sigmoid = float(dict(setting.split(":") for setting in settings).get("sigmoid", 1))
    kind = (
        "certain"
        if (classes is not None and len(classes) == 1) or (n_margins == 1 and objective[0] == "m")
        else _LINKS[objective]
    )
    link = Link(kind, sigmoid, n_rounds if "average_output" in header else 1.0)
    is_named = names != tuple(f"Column_{place}" for place in range(n_features))
    in_order, placed = _read_categories(tail, header)
    schema = Schema(
        n_columns=n_features,
        names=names if is_named else None,
        owner=owner,
        conventions=_CONVENTIONS,
        categories=placed,
        ordered_categories=in_order,
        missing_columns=sorted(feature for feature, seen in modes.items() if True in seen),
        missing_range=(-_ZERO, _ZERO),
    )
    if classes is not None:  # The wrapper turns objects into float64 first.
        schema = schema.with_conventions(to_float32="odd arrays")
    ensemble = build_ensemble(scored, n_features, n_rounds, np.zeros(n_margins))
    n_rows = sum(map(int, trees[0].get("leaf_count", "").split())) if trees else 0
    imported = import_margins(schema, ensemble, link, "probability", classes)
    return imported._replace(n_training_rows=n_rows or None)


def _split(text: str) -> tuple[dict[str, str], list[dict[str, str]], str]:
    """Give the header's fields, each tree's, and the text after them."""
    body, *tail = _AFTER_TREES.split(text, maxsplit=1)
    header, *trees = map(_fields, body.split("\nTree="))
    # People trim what follows the trees, which LightGBM does not need.
    is_whole = trees and len(header.get("tree_sizes", "").split()) == len(trees)
    if not (tail or (is_whole and "shrinkage" in trees[-1])):
        raise ValueError("The LightGBM model is cut short: its trees have no end.")
    return header, trees, tail[0] if tail else body.rpartition("\nTree=")[2]


def _check_supported(objective: str, trees: list[dict[str, str]]) -> None:
    if objective not in _LINKS:
        kind = "ranker" if "rank" in objective else "regressor"
        is_plain = objective not in ("custom", "cross_entropy_lambda")
        role = f"is that of a {kind}, and " if is_plain else ""
        raise ValueError(
            f"LightGBM's objective {objective!r} {role}gives no class probabilities. The "
            f"supported ones are {', '.join(_LINKS)}."
        )
    if any(tree.get("is_linear", "0") != "0" for tree in trees):
        raise ValueError("LightGBM's linear_tree is not supported: its leaves are not constants.")


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _read_tree(fields: dict[str, str], modes: dict[int, set[bool]]) -> LinkedTree:
    """Splits come first, then leaves. ``modes`` notes for each column whether zero is missing."""

    def numbers(name: str, dtype: type = int) -> NDArray[Any]:
        return np.array(fields.get(name, "").split(), dtype)

    values, kinds, feature = (
        numbers("leaf_value", float),
        numbers("decision_type"),
        numbers("split_feature"),
    )
    cut, is_categorical, mode = numbers("threshold", float), kinds & 1 > 0, kinds >> 2 & 3
    for column, node_mode in set(
        zip(feature[~is_categorical].tolist(), mode[~is_categorical].tolist(), strict=True)
    ):
        modes.setdefault(column, set()).add(node_mode == _ZERO_MISSING)
    missing_right = np.where(mode == _NOTHING_MISSING, cut < 0, kinds & 2 == 0) | is_categorical
    # Tiny values count as zero, so no threshold may pass between them.
    outside = np.where(cut < 0, np.nextafter(-_ZERO, -1), _ZERO)
    threshold = np.where(np.abs(cut) <= _ZERO, outside, cut)

    def with_leaves(per_split: NDArray[Any], filler: float) -> NDArray[Any]:
        return np.append(per_split, np.full(len(values), filler))

    left, right = (
        with_leaves(np.where(child < 0, len(kinds) + ~child, child), -1)
        for child in (numbers("left_child"), numbers("right_child"))
    )
    per_node = (
        with_leaves(feature, 0),
        with_leaves(threshold, 0.0),
        with_leaves(missing_right, False),
    )
    tree = LinkedTree(left, right, *per_node, values)
    ends, words = numbers("cat_boundaries"), numbers("cat_threshold", np.uint32)
    for node in np.flatnonzero(is_categorical).tolist():
        listed = set_bits(words[ends[int(cut[node])] : ends[int(cut[node]) + 1]])
        tree.split_on_categories(node, listed, go_left=True)
    return tree


def _read_categories(
    tail: str, header: dict[str, str]
) -> tuple[list[list[Hashable]] | None, dict[int, list[Hashable]]]:
    """Give the training frame's categories: in order, and by column if that shows."""
    stored = re.search(r"^pandas_categorical:(.*)$", tail, re.MULTILINE)
    if not stored or (listed := json.loads(stored[1])) is None:
        return None, {}
    categories = [list(values) for values in listed]
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]$", tail, re.MULTILINE)
    if declared:
        places = sorted(set(map(int, declared[1].split(","))))
        if places[-1] > int(header["max_feature_idx"]):  # It takes integer names for positions.
            return categories, {}
    else:
        infos = header.get("feature_infos", "").split()
        places = [place for place, info in enumerate(infos) if info[0] != "[" and info != "none"]
    is_placed = len(places) == len(categories)
    return categories, dict(zip(places, categories, strict=True)) if is_placed else {}
