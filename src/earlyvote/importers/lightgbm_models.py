"""LightGBM's text model. Its JSON dump loses infinite thresholds."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.heads.links import Link
from earlyvote.importers.importer import Imported, Importer, check_fitted, import_margins
from earlyvote.importers.wrappers import loaded_classes
from earlyvote.inputs.schema import Conventions, Schema
from earlyvote.trees.builder import LinkedTree, build_ensemble, set_bits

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
_NOTHING_MISSING, _ZERO_MISSING = 0, 1


def _read(model: Any) -> Imported:
    owner = type(model).__name__
    if not hasattr(model, "fit"):  # A Booster.
        return _read_text(model.model_to_string(), owner)._replace(n_jobs=-1, n_training_rows=None)
    check_fitted(model, model.__sklearn_is_fitted__())
    _check_predict_options(model)
    imported = _read_text(model.booster_.model_to_string(), owner, model.classes_)
    return imported._replace(n_jobs=model.n_jobs or -1)


def _read_file(content: bytes) -> Imported:
    return _read_text(content.decode(), "the LightGBM model")._replace(n_training_rows=None)


IMPORTER = Importer(
    lambda: loaded_classes("lightgbm", "LGBMClassifier", "Booster"), _read, (b"tree",), _read_file
)


def _check_predict_options(model: Any) -> None:
    """The wrapper hands its own parameters to every ``predict``."""
    if str(model.get_params().get("pred_early_stop")).lower() in ("true", "1", "+"):
        raise ValueError(
            "This LGBMClassifier has pred_early_stop on, which changes its labels. Turn it off "
            "with set_params, and pass max_disagreement to stop early with a bound."
        )


def _read_text(text: str, owner: str, classes: NDArray[Any] | None = None) -> Imported:
    """``classes`` are those of the scikit-learn wrapper, if the model is one."""
    body, found, tail = text.replace("\r\n", "\n").partition("\nend of trees\n")
    if not found:
        raise ValueError("The LightGBM model is cut short: its trees have no end.")
    header, *trees = map(_fields, body.split("\nTree="))
    objective, *settings = header.get("objective", "custom").split()
    if objective not in _LINKS:
        raise ValueError(
            f"LightGBM's objective {objective!r} gives no class probabilities. The supported ones "
            f"are {', '.join(_LINKS)}."
        )
    if any(tree.get("is_linear", "0") != "0" for tree in trees):
        raise ValueError("LightGBM's linear_tree is not supported: its leaves are not constants.")
    n_margins, n_features = (
        int(header["num_tree_per_iteration"]),
        int(header["max_feature_idx"]) + 1,
    )
    names = tuple(header["feature_names"].split(" "))
    if not 0 < n_margins <= len(trees) or len(trees) % n_margins or len(names) != n_features:
        raise ValueError(
            "The LightGBM model is damaged or empty: its header does not fit its trees."
        )

    modes: dict[int, set[bool]] = {}
    scored = [
        _read_tree(tree, modes) for margin in range(n_margins) for tree in trees[margin::n_margins]
    ]
    if any(len(own) > 1 for own in modes.values()):
        raise ValueError(
            "LightGBM's zero_as_missing was changed between rounds, which is not supported."
        )
    n_rounds = len(trees) // n_margins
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
        missing_columns=sorted(feature for feature, own in modes.items() if True in own),
        missing_range=(-_ZERO, _ZERO),
    )
    if classes is not None:  # The wrapper turns objects into float64 first.
        schema = schema.with_conventions(to_float32="odd arrays")
    ensemble = build_ensemble(scored, n_features, n_rounds, np.zeros(n_margins))
    n_rows = sum(map(int, trees[0].get("leaf_count", "").split()))
    imported = import_margins(schema, ensemble, link, "probability", classes)
    return imported._replace(n_training_rows=n_rows or None)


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
    for column, own in set(
        zip(feature[~is_categorical].tolist(), mode[~is_categorical].tolist(), strict=True)
    ):
        modes.setdefault(column, set()).add(own == _ZERO_MISSING)
    missing_right = np.where(mode == _NOTHING_MISSING, cut < 0, kinds & 2 == 0) | is_categorical
    # Tiny values count as zero, so no threshold may pass between them.
    outside = np.where(cut < 0, np.nextafter(-_ZERO, -1), _ZERO)
    threshold = np.where(np.abs(cut) <= _ZERO, outside, cut)

    def with_leaves(per_split: NDArray[Any], filler: Any) -> NDArray[Any]:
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
) -> tuple[list[list[Any]] | None, dict[int, list[Any]]]:
    """Give the training frame's categories: in order, and by column if that shows."""
    stored = re.search(r"^pandas_categorical:(.*)$", tail, re.MULTILINE)
    if not stored or (listed := json.loads(stored[1])) is None:
        return None, {}
    categories = [list(values) for values in listed]
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]$", tail, re.MULTILINE)
    if declared:
        places = sorted(set(map(int, declared[1].split(","))))
    else:
        infos = header.get("feature_infos", "").split()
        places = [place for place, info in enumerate(infos) if info[0] != "[" and info != "none"]
    return categories, dict(zip(places, categories, strict=True)) if len(places) == len(
        categories
    ) else {}
