"""XGBoost's estimators, Boosters and files."""

import platform
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from earlyvote.importers.importer import (
    MAX_PADDING_TREES,
    FileFormat,
    Imported,
    Importer,
    Library,
    check_fitted,
    import_flags,
    import_margins,
    import_numbers,
    padding_tree,
)
from earlyvote.importers.own_code import refuse_own_code
from earlyvote.importers.wrappers import loaded_classes
from earlyvote.importers.xgboost.names import read_categories
from earlyvote.importers.xgboost.original import open_booster, open_file
from earlyvote.importers.xgboost.saved import (
    CLASS_LINKS,
    NUMBER_LINKS,
    RAW_LOGIT_CUT,
    Wrapper,
    converts_raw_logits,
    count_best_trees,
    count_margins,
    count_parallel,
    gives_one_class,
    has_vector_leaves,
    model_of,
    number_link,
    parse,
    parse_file,
    read_intercept,
    release_of,
    saved_wrapper,
    tree_weights,
)
from earlyvote.inputs.schema import Conventions, Schema
from earlyvote.model.heads.classes import MarginHead
from earlyvote.model.heads.links import Floats, Link
from earlyvote.model.heads.numbers import NumberHead
from earlyvote.model.trees.builder import LinkedTree, build_ensemble
from earlyvote.support.aliases import Record

if TYPE_CHECKING:
    from xgboost import Booster, XGBModel

_CONVENTIONS = Conventions(
    to_float32="everything",
    allow_infinity=True,
    names="as text",
    frames="by column",
    absent="missing",
    repeats="last",
    categories="typed",
    unknown_category=None,
)
_BELOW_ZERO = -5e-324  # Unlike LightGBM, XGBoost does not truncate -0.5 to category 0.
_LOOKALIKES = {
    # Before 1.3, the format has no signature, but names its booster after a 136-byte header.
    rb"(?s)\A(binf|CONFIG-offset:|.{136,200}\0{7}(gbtree|dart|gblinear))": (
        "in XGBoost's old binary format, which XGBoost itself no longer reads. Load it with "
        'XGBoost 3.0 or earlier, and call save_model("model.json").'
    ),
    rb'\A(booster\[0\]:|0:(\[|leaf=)|[\[{][\s\S]*"nodeid\\?")': (
        "a dump of XGBoost's trees, which lacks the objective and the intercept. Write the model "
        "with save_model, not dump_model."
    ),
    rb'"learner_train_param"': (
        "XGBoost's configuration, which has no trees. Write the model with save_model, not "
        "save_config."
    ),
}


def _read(model: "Booster | XGBModel") -> Imported:
    owner = type(model).__name__
    if not hasattr(model, "fit"):  # A Booster.
        return _read_saved(parse(model.save_raw("ubj")), owner, Wrapper())._replace(n_jobs=-1)
    estimator = cast("XGBModel", model)
    check_fitted(estimator, estimator.__sklearn_is_fitted__())
    refuse_own_code(estimator, estimator.get_booster(), "xgboost", ("predict", "inplace_predict"))
    saved = parse(estimator.get_booster().save_raw("ubj"))
    classes = getattr(estimator, "classes_", None)
    is_ranker = isinstance(estimator, loaded_classes("xgboost", "XGBRanker"))
    kind = "ranker" if is_ranker else "regressor" if classes is None else "classifier"
    wrapper = Wrapper(kind, estimator.missing, classes, count_best_trees(saved["learner"]))
    imported = _read_saved(saved, owner, wrapper)
    head, objective = imported.head, saved["learner"]["objective"]["name"]
    if isinstance(head, MarginHead) and objective == "multi:softprob" and head.n_margins == 2:
        head = replace(head, labels_as_flags=True)
    # A GPU sums in another order, and on ARM dart's weights are applied by fused multiply-add.
    is_on_x86 = estimator.device in (None, "cpu") and platform.machine() in ("x86_64", "AMD64")
    is_raw = isinstance(head, NumberHead) and head.link.kind in ("identity", "sorted")
    return imported._replace(
        head=head, n_jobs=estimator.n_jobs or -1, is_bitwise=is_raw and is_on_x86
    )


def _read_file(content: bytes) -> Imported:
    saved = parse_file(content)
    imported = _read_saved(saved, "the XGBoost model", saved_wrapper(saved["learner"]))
    if isinstance(imported.head, MarginHead):  # classes= may replace any labels that it holds.
        imported = imported._replace(has_labels=False)
    return imported._replace(file_major=release_of(saved)[0])


IMPORTER = Importer(
    lambda: loaded_classes("xgboost", "XGBClassifier", "XGBRanker", "XGBModel", "Booster"),
    _read,
    Library("XGBoost", "xgboost", tested_major=3),
    open_booster,
    FileFormat(rb"\{", _read_file, open_file, _LOOKALIKES),
)


def _read_saved(saved: Record, owner: str, wrapper: Wrapper) -> Imported:
    """Convert a saved model, so that it predicts as the release that saved it did."""
    learner, release, classes = saved["learner"], release_of(saved), wrapper.classes
    _check_supported(learner, classes is not None)
    model, objective = model_of(learner), learner["objective"]["name"]
    n_features = int(learner["learner_model_param"]["num_feature"])
    n_margins = count_margins(learner)
    _check_header(model, n_margins)
    intercept, kind = read_intercept(learner, release), number_link(objective, release)

    n_trees = len(model["trees"]) if wrapper.n_trees is None else wrapper.n_trees
    n_groups = 1 if has_vector_leaves(model) else n_margins
    trees = _read_trees(learner, n_trees, intercept.reshape(n_groups, -1))
    per_margin, per_round = len(trees) // n_groups, count_parallel(model)
    # A random forest is one round of many trees. Count each tree as a member, as n_estimators does.
    is_forest = per_margin == per_round and "RF" in owner
    n_rounds = per_margin if is_forest or per_margin % per_round else per_margin // per_round

    blank = np.nan if wrapper.missing is None else float(np.float32(wrapper.missing))
    schema = Schema(
        n_columns=n_features,
        names=tuple(learner.get("feature_names", ())) or None,
        owner=owner,
        conventions=replace(_CONVENTIONS, ignored_name="qid" if wrapper.kind == "ranker" else None),
        categories=read_categories(saved),
        missing_columns=[] if np.isnan(blank) else list(range(n_features)),
        missing_range=(0.0, 0.0) if np.isnan(blank) else (blank, blank),
    )
    # Before 3.3, a dart estimator adds base_margin once for each tree, so we refuse base_margin.
    is_faulty = learner["gradient_booster"]["name"] == "dart" and wrapper.missing is not None
    ensemble = build_ensemble(
        trees,
        n_features,
        n_rounds,
        intercept,
        aggregation="boosting",
        category_floor=_BELOW_ZERO,
        offsets="refused" if is_faulty else "replace the intercept",
    )
    converts_logits = converts_raw_logits(learner, release, wrapper.kind)
    if gives_one_class(learner) and wrapper.kind not in ("regressor", "ranker"):
        is_certain = classes is not None and len(classes) == 1
        if converts_logits and not is_certain:
            imported = import_margins(schema, ensemble, Link("logistic"), "margin", classes)
            head = replace(cast(MarginHead, imported.head), cut=RAW_LOGIT_CUT)
            return imported._replace(head=head)
        kind, label_by = ("certain", "margin") if is_certain else CLASS_LINKS[objective]
        return import_margins(schema, ensemble, Link(kind), label_by, classes)
    if converts_logits:
        raise ValueError(
            "Since XGBoost 3.5, a multi-label classifier with the objective 'binary:logitraw' has "
            "flags that do not follow its probabilities, which is not supported. Fit it with "
            "'binary:logistic', or pass model.get_booster() for its margins."
        )
    if classes is not None:
        return import_flags(schema, ensemble, Link(kind), classes, "float64")
    if n_trees == 0:  # XGBoost's intercept is then still the untrained one.
        raise ValueError("The model has no trees. Train it for one round or more.")
    return import_numbers(schema, ensemble, Link(kind), ranks=objective.startswith("rank:"))


def _check_supported(learner: Record, is_classifier: bool) -> None:
    booster, objective = learner["gradient_booster"], learner["objective"]["name"]
    if booster["name"] not in ("gbtree", "dart"):
        raise ValueError(
            f"XGBoost's booster {booster['name']!r} has no trees, and is not supported."
        )
    if objective not in NUMBER_LINKS:
        raise ValueError(
            f"XGBoost's objective {objective!r} is not one that earlyvote knows. It takes "
            f"{', '.join(NUMBER_LINKS)}."
        )
    if is_classifier and objective not in CLASS_LINKS:
        raise ValueError(
            f"This classifier has the objective {objective!r}, which gives no classes. For its "
            "numbers, pass model.get_booster()."
        )


def _check_header(model: Record, n_margins: int) -> None:
    margins = np.array(model["tree_info"], int)
    fits = len(margins) == len(model["trees"]) and n_margins <= max(len(margins), MAX_PADDING_TREES)
    if not (fits and count_parallel(model) > 0 and ((margins >= 0) & (margins < n_margins)).all()):
        raise ValueError("The XGBoost model is damaged: its header does not fit its trees.")


def _read_trees(learner: Record, n_trees: int, intercept: NDArray[np.float32]) -> list[LinkedTree]:
    """Return the first ``n_trees``, group by group, padded so that all groups are equally long.

    ``intercept`` has shape (n_groups, width): a tree adds either to one margin or to all of them.
    """
    model = model_of(learner)
    weights = tree_weights(learner)
    # A tree's id gives its place, whatever the order in the file.
    stored = sorted(model["trees"], key=lambda tree: int(tree["id"]))
    by_margin: list[list[LinkedTree]] = [[] for _ in intercept]
    for index, margin in enumerate(model["tree_info"][:n_trees]):
        tree = _read_tree(stored[index])
        if learner["gradient_booster"]["name"] == "dart":
            # Before 3.3, dart adds the intercept to each tree and subtracts it again, which rounds.
            tree.leaf_values = intercept[margin] + tree.leaf_values - intercept[margin]
        if len(weights):
            tree.leaf_values = tree.leaf_values * np.float32(weights[index])
        by_margin[margin].append(tree)
    longest = max(1, *map(len, by_margin))
    if longest * len(by_margin) > len(stored) + MAX_PADDING_TREES:
        raise ValueError(
            "The XGBoost model has rounds of very unequal size, which is not supported."
        )
    return [
        tree for trees in by_margin for tree in trees + [padding_tree()] * (longest - len(trees))
    ]


def _read_tree(saved: Record) -> LinkedTree:
    # A split's threshold, or a leaf's value.
    numbers = np.array(saved["split_conditions"], np.float32)
    with np.errstate(all="ignore"):
        below = np.nextafter(numbers, np.float32(-np.inf))  # XGBoost sends an equal value right.
    left = np.array(saved["left_children"], int)
    tree = LinkedTree(
        left,
        np.array(saved["right_children"], int),
        np.array(saved["split_indices"], int),
        below,
        ~np.array(saved["default_left"], bool),
        _read_leaves(saved, numbers, left < 0),
    )
    if len(hessians := saved.get("sum_hessian", ())) == len(left):  # Older vector leaves have none.
        tree.leaf_cover = np.array(hessians, np.float32)[left < 0]
    spans = (saved.get(f"categories_{part}", ()) for part in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*spans, strict=True):
        if tree.left[node] >= 0:
            tree.split_on_categories(
                int(node), np.array(saved["categories"][start : start + size], int), go_left=False
            )
    return tree


def _read_leaves(saved: Record, numbers: NDArray[np.float32], is_leaf: NDArray[np.bool_]) -> Floats:
    """Return the leaf values, (n_leaves, width)."""
    if (width := int(saved["tree_param"].get("size_leaf_vector", 0))) <= 1:
        return numbers[is_leaf, None]
    if "leaf_weights" not in saved:  # Before 3.2, every node has a vector.
        return np.array(saved["base_weights"], np.float32).reshape(-1, width).compress(is_leaf, 0)
    rows = np.array(saved["right_children"], int)[is_leaf]  # A leaf stores its row there.
    return np.array(saved["leaf_weights"], np.float32).reshape(-1, width).take(rows, 0)
