"""XGBoost's saved model."""

import itertools
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.aliases import Record
from earlyvote.heads.links import Link, log_odds
from earlyvote.importers.importer import Imported, Importer, check_fitted, import_margins
from earlyvote.importers.ubjson import parse_ubjson
from earlyvote.importers.wrappers import loaded_classes
from earlyvote.inputs.schema import Conventions, Schema
from earlyvote.trees.builder import LinkedTree, build_ensemble

_CONVENTIONS = Conventions(
    to_float32="everything",
    allow_infinity=True,
    names="as text",
    frames="by column",
    ignores_byte_order=True,
    absent="missing",
    repeats="last",
    categories="typed",
    unknown_category=None,
    cuts_names=True,
)
_LINKS = {
    "binary:logistic": ("logistic", "probability"),
    "reg:logistic": ("logistic", "probability"),
    "binary:logitraw": ("identity", "probability"),
    "binary:hinge": ("step", "probability"),
    "multi:softprob": ("softmax", "probability"),
    "multi:softmax": ("softmax", "margin"),
}
_BELOW_ZERO = -5e-324  # Unlike LightGBM, it gives -0.5 no category.


def _read(model: Any) -> Imported:
    owner = type(model).__name__
    if not hasattr(model, "fit"):  # A Booster.
        return _read_saved(_parse(model.save_raw("ubj")), owner)._replace(n_jobs=-1)
    check_fitted(model, model.__sklearn_is_fitted__())
    saved = _parse(model.get_booster().save_raw("ubj"))
    imported = _read_saved(saved, owner, model.missing, True, model.classes_)
    return imported._replace(n_jobs=model.n_jobs or -1)


def _read_file(content: bytes) -> Imported:
    saved = _parse(content)
    by_wrapper = "scikit_learn" in saved["learner"]["attributes"]
    return _read_saved(saved, "the XGBoost model", stop_at_best=by_wrapper)


IMPORTER = Importer(
    lambda: loaded_classes("xgboost", "XGBClassifier", "Booster"), _read, (b"{",), _read_file
)


def _parse(content: bytes | bytearray) -> Any:
    if content[1:2] in (b"L", b"l", b"I", b"U", b"i"):  # The length of UBJSON's first name.
        return parse_ubjson(bytes(content))
    return json.loads(content)


def _read_saved(
    saved: Record,
    owner: str,
    missing: float | None = None,
    stop_at_best: bool = False,
    classes: NDArray[Any] | None = None,
) -> Imported:
    learner = saved["learner"]
    booster, sizes, objective = (
        learner["gradient_booster"],
        learner["learner_model_param"],
        learner["objective"]["name"],
    )
    _check_supported(booster, sizes, objective)
    model = booster.get("gbtree", booster)["model"]
    n_features, n_margins = int(sizes["num_feature"]), max(int(sizes["num_class"]), 1)
    groups, per_round = (
        np.array(model["tree_info"]),
        int(model["gbtree_model_param"]["num_parallel_tree"]),
    )
    if not 0 < n_margins * per_round <= len(groups) == len(model["trees"]):
        raise ValueError(
            "The XGBoost model is damaged or empty: its header does not fit its trees."
        )
    intercept = np.resize(
        np.array(sizes["base_score"].strip("[]").split(","), np.float32), n_margins
    )
    if _LINKS[objective][0] == "logistic":
        intercept = log_odds(
            intercept.clip(1e-6, np.float32(1) - np.float32(1e-6))
            if saved["version"][:2] >= [3, 2]
            else intercept
        )

    if stop_at_best and "best_iteration" in learner["attributes"]:
        groups = groups[
            : (int(learner["attributes"]["best_iteration"]) + 1) * n_margins * per_round
        ]
    if np.ptp(np.bincount(groups.clip(0, n_margins), minlength=n_margins)) or len(groups) % (
        n_margins * per_round
    ):
        raise ValueError("The XGBoost model has rounds of unequal size, which is not supported.")
    # A forest is one round of many trees, and its n_estimators counts those.
    n_rounds = len(groups) // (n_margins * per_round)
    n_rounds = per_round if n_rounds == 1 and "RF" in owner else n_rounds
    weights = booster.get("weight_drop", model.get("weight_drop", ()))
    trees = []
    for index in np.argsort(groups, kind="stable").tolist():
        tree = _read_tree(model["trees"][index])
        if len(weights):  # dart scores each tree from the intercept, and then takes that off again.
            start = intercept[groups[index]]
            tree.leaf_values = (start + tree.leaf_values - start) * np.float32(weights[index])
        trees.append(tree)

    places = [place for place, kind in enumerate(learner.get("feature_types", ())) if kind == "c"]
    stored = model.get("cats", {}).get("enc", ())
    blank = np.nan if missing is None else float(np.float32(missing))
    schema = Schema(
        n_columns=n_features,
        names=tuple(learner.get("feature_names", ())) or None,
        owner=owner,
        conventions=_CONVENTIONS,
        categories={p: _read_names(stored[p]) if len(stored) else None for p in places},
        missing_columns=[] if np.isnan(blank) else list(range(n_features)),
        missing_range=(0.0, 0.0) if np.isnan(blank) else (blank, blank),
    )
    is_certain = classes is not None and len(classes) == 1
    kind, label_by = ("certain", "margin") if is_certain else _LINKS[objective]
    ensemble = build_ensemble(trees, n_features, n_rounds, intercept, category_floor=_BELOW_ZERO)
    return import_margins(schema, ensemble, Link(kind), label_by, classes)


def _check_supported(booster: Record, sizes: Record, objective: str) -> None:
    if booster["name"] not in ("gbtree", "dart"):
        raise ValueError(
            f"XGBoost's booster {booster['name']!r} has no trees, and is not supported."
        )
    if objective not in _LINKS:
        raise ValueError(
            f"XGBoost's objective {objective!r} gives no classes. The supported ones are "
            f"{', '.join(_LINKS)}."
        )
    if int(sizes.get("num_target", 1)) > 1:
        raise ValueError(
            "This XGBoost model has several outputs, and multi-output models are not supported. "
            "Fit and accelerate one model for each output."
        )
    trees = booster.get("gbtree", booster)["model"]["trees"]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
        raise ValueError(
            'XGBoost\'s multi_strategy="multi_output_tree" is not supported. Fit it with the '
            'default, "one_output_per_tree".'
        )


def _read_tree(saved: Record) -> LinkedTree:
    numbers = np.array(
        saved["split_conditions"], np.float32
    )  # A split's threshold, a leaf's value.
    with np.errstate(all="ignore"):
        below = np.nextafter(numbers, np.float32(-np.inf))  # It sends an equal value right.
    left = np.array(saved["left_children"], int)
    tree = LinkedTree(
        left,
        np.array(saved["right_children"], int),
        np.array(saved["split_indices"], int),
        below,
        ~np.array(saved["default_left"], bool),
        numbers[left < 0],
    )
    spans = (saved.get(f"categories_{part}", ()) for part in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*spans, strict=True):
        if tree.left[node] >= 0:
            tree.split_on_categories(
                int(node), np.array(saved["categories"][start : start + size], int), go_left=False
            )
    return tree


def _read_names(stored: Record) -> list[Any] | None:
    values = np.array(stored["values"])
    if "offsets" not in stored:
        return list(values.tolist())
    text = values.astype(np.uint8).tobytes()
    spans = itertools.pairwise(stored["offsets"])
    return [text[start:end].decode(errors="surrogateescape") for start, end in spans] or None
