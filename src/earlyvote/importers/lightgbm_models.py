"""LightGBM's text model, read into the neutral one. Its JSON dump loses infinite thresholds."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.boosting.engine import BoostedEngine
from earlyvote.boosting.intake import LIGHTGBM_ZERO, Intake
from earlyvote.boosting.links import Link
from earlyvote.boosting.model import ScoredTree, assemble_boosted
from earlyvote.importers.sklearn_boosting import set_bits
from earlyvote.inputs.columns import Columns

_LINKS = {
    "binary": "logistic",
    "cross_entropy": "logistic",
    "multiclass": "softmax",
    "multiclassova": "one_vs_all",
}
_NOTHING_MISSING, _ZERO_MISSING = 0, 1


def check_predict_options(model: Any) -> None:
    """The wrapper hands its own parameters to every ``predict``."""
    if str(model.get_params().get("pred_early_stop")).lower() in ("true", "1", "+"):
        raise ValueError(
            "This LGBMClassifier has pred_early_stop on, which changes its labels. Turn it off "
            "with set_params, and pass max_disagreement to stop early with a bound."
        )


def read_lightgbm(
    text: str, owner: str, n_labels: int | None = None
) -> tuple[BoostedEngine, int | None]:
    """Give the engine, and the number of rows that trained the first tree."""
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
        if n_labels == 1 or (n_margins == 1 and objective[0] == "m")
        else _LINKS[objective]
    )
    link = Link(kind, "probability", sigmoid, n_rounds if "average_output" in header else 1.0)
    is_named = names != tuple(f"Column_{place}" for place in range(n_features))
    intake = Intake(
        Columns(n_features, names if is_named else None, True, owner),
        "lightgbm",
        *_read_categories(tail, header),
        sorted(feature for feature, own in modes.items() if True in own),
        (-LIGHTGBM_ZERO, LIGHTGBM_ZERO),
    )
    boosted = assemble_boosted(scored, n_features, n_rounds, np.zeros(n_margins))
    n_rows = sum(map(int, trees[0].get("leaf_count", "").split()))
    return BoostedEngine(boosted, link, intake), n_rows or None


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _read_tree(fields: dict[str, str], modes: dict[int, set[bool]]) -> ScoredTree:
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
    outside = np.where(cut < 0, np.nextafter(-LIGHTGBM_ZERO, -1), LIGHTGBM_ZERO)
    threshold = np.where(np.abs(cut) <= LIGHTGBM_ZERO, outside, cut)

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
    tree = ScoredTree(left, right, *per_node, np.append(np.zeros(len(kinds)), values), {})
    ends, words = numbers("cat_boundaries"), numbers("cat_threshold", np.uint32)
    for node in np.flatnonzero(is_categorical).tolist():
        listed = set_bits(words[ends[int(cut[node])] : ends[int(cut[node]) + 1]])
        tree.with_categories(node, listed, go_left=True)
    return tree


def _read_categories(tail: str, header: dict[str, str]) -> tuple[list[Any], list[int] | None]:
    """Give the categories of the frame that trained the model, and their columns if those show."""
    stored = re.search(r"^pandas_categorical:(.*)$", tail, re.MULTILINE)
    categories = [list(own) for own in (json.loads(stored[1]) if stored else None) or []]
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]$", tail, re.MULTILINE)
    if declared:
        places = sorted(set(map(int, declared[1].split(","))))
    else:
        infos = header.get("feature_infos", "").split()
        places = [place for place, info in enumerate(infos) if info[0] != "[" and info != "none"]
    return categories, places if len(places) == len(categories) else None
