"""Reading XGBoost's saved model, with the meaning that it had in the release that saved it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.importers.importer import OtherFileError
from earlyvote.importers.xgboost.ubjson import parse_ubjson
from earlyvote.model.heads.links import expectile_margins, log_odds, logarithm
from earlyvote.support.aliases import Record

Release: TypeAlias = tuple[int, int]
"""A major and a minor version."""

NUMBER_LINKS = {
    **dict.fromkeys(("rank:pairwise", "rank:ndcg", "rank:map", "binary:logitraw"), "identity"),
    **dict.fromkeys(("reg:squarederror", "reg:linear", "reg:squaredlogerror"), "identity"),
    **dict.fromkeys(("reg:pseudohubererror", "reg:absoluteerror", "reg:quantileerror"), "identity"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), "exp"),
    **dict.fromkeys(("survival:cox", "survival:aft"), "exp"),
    **dict.fromkeys(("reg:logistic", "binary:logistic"), "logistic"),
    "reg:expectileerror": "expectiles",
    "binary:hinge": "step",
    "multi:softprob": "softmax",
    "multi:softmax": "largest",
}
"""The link that ``predict`` applies, for every supported objective."""
CLASS_LINKS = {
    "binary:logistic": ("logistic", "probability"),
    "reg:logistic": ("logistic", "probability"),
    "binary:logitraw": ("identity", "probability"),
    "binary:hinge": ("step", "probability"),
    "multi:softprob": ("softmax", "probability"),
    "multi:softmax": ("softmax", "margin"),
}
"""For each objective that can give classes, its link and what its labels are chosen by."""
RAW_LOGIT_CUT = 0.5
"""Under ``binary:logitraw``, a margin above this gives the second class."""
_WRAPPERS = "classifier", "regressor", "ranker"
_LEAST_MARGIN = np.float32(-1e29)


class Wrapper(NamedTuple):
    """What a scikit-learn estimator adds to its Booster. The defaults describe a bare Booster."""

    kind: str | None = None
    """One of `_WRAPPERS`, or "other". If it is not a known one, the objective decides the task."""
    missing: float | None = None
    classes: NDArray[Any] | None = None
    n_trees: int | None = None
    """The number of trees that it uses after early stopping."""


def parse_file(content: bytes) -> Record:
    saved = parse(content)
    if "Model" in saved and "Config" in saved:  # The layout of a pickle or a checkpoint.
        saved = {**saved["Model"], "Config": saved["Config"]}
    learner = saved.get("learner")
    if not isinstance(learner, dict) or "gradient_booster" not in learner:
        raise OtherFileError
    if "learner_train_param" in learner:  # The configuration alone.
        raise OtherFileError
    return saved


def is_ubjson(content: bytes | bytearray) -> bool:
    # The integer type of the first key's length.
    return content[1:2] in (b"L", b"l", b"I", b"U", b"i")


def parse(content: bytes | bytearray) -> Record:
    try:
        if is_ubjson(content):
            saved = parse_ubjson(bytes(content))
        else:  # Like XGBoost, allow any bytes in a name, and anything after the end.
            saved, _ = json.JSONDecoder(strict=False).raw_decode(content.decode(errors="replace"))
    except json.JSONDecodeError as error:
        if b'"learner' not in content and b'"gradient_booster"' not in content:
            raise OtherFileError from error
        raise ValueError(f"The XGBoost model is damaged or cut short: {error}.") from error
    if not isinstance(saved, dict):
        raise OtherFileError
    return saved


def model_of(learner: Record) -> Record:
    booster = learner["gradient_booster"]
    model: Record = booster.get("gbtree", booster)["model"]  # Before 3.3, dart wraps a gbtree.
    return model


def tree_weights(learner: Record) -> Sequence[float]:
    """Return dart's weight for each tree, if any. XGBoost 3.4 moved them into the model."""
    weights = learner["gradient_booster"].get("weight_drop", model_of(learner).get("weight_drop"))
    return () if weights is None else list(weights)


def count_parallel(model: Record) -> int:
    """Return ``num_parallel_tree``. Files from before 1.6 omit it, and XGBoost then assumes 1."""
    return int(model["gbtree_model_param"].get("num_parallel_tree", 1))


def release_of(saved: Record) -> Release:
    major, minor, *_ = saved.get("version", (1, 0))
    return int(major), int(minor)


def count_margins(learner: Record) -> int:
    return max(int(learner["learner_model_param"]["num_class"]), count_targets(learner))


def count_targets(learner: Record) -> int:
    return max(int(learner["learner_model_param"].get("num_target", 1)), 1)


def gives_one_class(learner: Record) -> bool:
    return learner["objective"]["name"] in CLASS_LINKS and count_targets(learner) == 1


def has_vector_leaves(model: Record) -> bool:
    return any(int(tree["tree_param"].get("size_leaf_vector", 0)) > 1 for tree in model["trees"])


def gives_flags(learner: Record, wrapper_kind: str | None) -> bool:
    """Whether the model is a multilabel classifier."""
    is_binary = learner["objective"]["name"] in CLASS_LINKS
    return wrapper_kind == "classifier" and is_binary and count_targets(learner) > 1


def converts_raw_logits(learner: Record, release: Release, wrapper_kind: str | None) -> bool:
    """Whether ``predict_proba`` applies the logistic function to ``binary:logitraw``'s margins.

    The classifier does since 3.5. Its ``predict`` still compares the margin with `RAW_LOGIT_CUT`.
    """
    is_raw = learner["objective"]["name"] == "binary:logitraw"
    return is_raw and wrapper_kind == "classifier" and release >= (3, 5)


def number_link(objective: str, release: Release) -> str:
    """Return the kind of `Link` that a Booster's ``predict`` applies to the margins."""
    is_sorted = objective == "reg:quantileerror" and release >= (3, 4)
    return "sorted" if is_sorted else NUMBER_LINKS[objective]


def read_intercept(learner: Record, release: Release) -> NDArray[np.float32]:
    """Return the intercept, (n_margins,). ``base_score`` stores it on the scale of predictions."""
    stored = learner["learner_model_param"]["base_score"].strip("[]").split(",")
    scores = np.resize(np.array(stored, np.float32), count_margins(learner))
    objective = learner["objective"]["name"]
    link = NUMBER_LINKS[objective]
    if objective in ("count:poisson", "reg:tweedie", "survival:cox") and release >= (3, 5):
        return logarithm(scores.clip(1e-6))
    if link == "exp":
        return logarithm(scores).clip(_LEAST_MARGIN)  # Targets that are all 0 give -inf.
    if link == "expectiles":
        return expectile_margins(scores)
    if link == "logistic" and release >= (3, 2):
        return log_odds(scores.clip(1e-6, np.float32(1) - np.float32(1e-6)))
    if link == "logistic" or (objective == "binary:logitraw" and release < (1, 3)):
        return log_odds(scores)
    return scores


def count_best_trees(learner: Record) -> int | None:
    """Count the trees up to the best round, if early stopping recorded one."""
    if (best := learner["attributes"].get("best_iteration")) is None:
        return None
    model, n_rounds = model_of(learner), int(best) + 1
    if len(ends := model.get("iteration_indptr", ())):  # Since 2.0, this lists each round's end.
        return int(ends[min(n_rounds, len(ends) - 1)])
    return min(n_rounds * count_margins(learner) * count_parallel(model), len(model["trees"]))


def saved_wrapper(learner: Record) -> Wrapper:
    """Return the estimator that saved a file. Before 2.0, files hold its settings and labels."""
    attributes = learner["attributes"]
    if "scikit_learn" not in attributes:
        return Wrapper()
    try:
        settings = dict(json.loads(attributes["scikit_learn"]))
    except (ValueError, TypeError):  # Users may set any attribute.
        settings = {}
    name = str(settings.get("_estimator_type") or settings.get("type")).lower()
    kind = next((kind for kind in _WRAPPERS if name.endswith(kind)), "other")

    classes = np.arange(2) if gives_flags(learner, kind) else None
    if gives_one_class(learner) and settings.get("classes_"):
        classes = np.array(settings["classes_"])

    model, n_trees = model_of(learner), count_best_trees(learner)
    limit = settings.get("best_ntree_limit") or attributes.get("best_ntree_limit")
    if limit and "num_parallel_tree" not in model["gbtree_model_param"]:
        # Before 1.6, only this limit shows how many trees a round has for each margin.
        n_trees = min(int(limit) * count_margins(learner), len(model["trees"]))
    return Wrapper(kind, settings.get("missing"), classes, n_trees)
