"""CatBoost's estimators and files. What ``predict`` returns depends on the class and the loss."""

import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.importers.catboost.binary import MARK, read_binary
from earlyvote.importers.catboost.json_model import read_json
from earlyvote.importers.catboost.parts import Parts, damaged
from earlyvote.importers.importer import (
    Answers,
    Ask,
    FileFormat,
    Imported,
    Importer,
    Library,
    check_fitted,
)
from earlyvote.importers.wrappers import loaded_classes
from earlyvote.inputs.containers import is_instance
from earlyvote.model.heads.classes import MarginHead
from earlyvote.model.heads.head import Head
from earlyvote.model.heads.links import Link
from earlyvote.model.heads.numbers import NumberHead
from earlyvote.model.heads.several import FlagsHead
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.trees.builder import LinkedTree, build_ensemble
from earlyvote.support.aliases import Record, RowsLike

if TYPE_CHECKING:
    from earlyvote.importers.catboost.features import Tests

_Output: TypeAlias = Literal["Class", "RawFormulaVal", "Exponent", "RMSEWithUncertainty"]
"""CatBoost's values of ``prediction_type``."""
_NUMBER_LINKS = {
    "RawFormulaVal": "identity",
    "Exponent": "exp",
    "RMSEWithUncertainty": "mean_and_variance",
}
_FLAG_LOSSES = "MultiLogloss", "MultiCrossEntropy"
_OUTPUTS: dict[str, _Output] = {
    **dict.fromkeys(("Logloss", "CrossEntropy", "Focal", *_FLAG_LOSSES), "Class"),
    **dict.fromkeys(("MultiClass", "MultiClassOneVsAll"), "Class"),
    **dict.fromkeys(("Poisson", "Tweedie"), "Exponent"),
    "RMSEWithUncertainty": "RMSEWithUncertainty",
}
_RANKING_LOSS = re.compile("Pair|Query|Group|Yeti|Stochastic|Lambda")
_LABEL_TYPES = {"Integer": np.int64, "Float": np.float64, "Boolean": np.bool_, "String": object}
_MISREAD_IN_JSON = "BinarizedTargetMeanValue"
_MOST_CLASSES = 1 << 16  # A limit, so that a small file cannot exhaust memory.
_UNDERFLOW = 800.0  # The exponential of a margin this far below zero is 0.
_JSON_KEYS = b"ctr_data|features_info|model_info|oblivious_trees|scale_and_bias"
_LOOKALIKES = {
    rb"class catboost_model\b|struct CatboostModel\b": (
        'a CatBoost model as source code. Save it with format="cbm", or as JSON.'
    ),
}


def _read(model: Any) -> Imported:
    check_fitted(model, model.is_fitted())
    parts, output = read_binary(model._serialize_model()), "RawFormulaVal"
    if is_instance(model, "catboost", "CatBoostClassifier"):
        output = "Class"
    elif is_instance(model, "catboost", "CatBoostRegressor"):
        output = model._get_default_prediction_type()
    parts = parts._replace(n_fitted_columns=getattr(model, "n_features_in_", 0))
    return _import(parts, type(model).__name__, output)


def _read_file(content: bytes) -> Imported:
    parts = _parts_of(content)
    release = re.search(r"tags/v(\d+)\.", str(parts.info.get("catboost_version_info")))
    imported = _import(parts, "the CatBoost model", _output_of(parts.info))
    return imported._replace(file_major=int(release[1]) if release else None)


def _parts_of(content: bytes) -> Parts:
    return read_binary(content) if content.startswith(MARK) else read_json(content)


def _open_original_file(content: bytes) -> Ask:
    model = import_module("catboost").CatBoost()
    parts = _parts_of(content)
    _import(parts, "", output := _output_of(parts.info))  # CatBoost may crash on a damaged file.
    if not content.startswith(MARK) and any(c.kind == _MISREAD_IN_JSON for c in parts.counters):
        raise ValueError(f"it misreads JSON's counters of the type {_MISREAD_IN_JSON}. Use .cbm.")
    with tempfile.TemporaryDirectory() as folder:  # CatBoost reads JSON only from a file.
        (path := Path(folder, "model")).write_bytes(content)
        model.load_model(path, "cbm" if content.startswith(MARK) else "json")
    # This runs after a fork, where CatBoost's threads can wait for ever on an inherited lock.
    predict = partial(model.predict, thread_count=1)
    if output != "Class" or (_loss_of(parts.info) in _FLAG_LOSSES and _width_of(parts) > 1):
        return lambda X: predict(X, output)
    labels = model.classes_.tolist() if _loss_of(parts.info) not in _FLAG_LOSSES else [0, 1]

    def ask(X: RowsLike) -> Answers:
        winners = list(map(labels.index, predict(X, "Class").ravel().tolist()))
        return Answers(np.array(winners, np.intp), predict(X, "Probability"))

    return ask


IMPORTER = Importer(
    lambda: loaded_classes(
        "catboost", "CatBoostClassifier", "CatBoostRegressor", "CatBoostRanker", "CatBoost"
    ),
    _read,
    Library("CatBoost", "catboost", tested_major=1),
    None,
    FileFormat(
        rb'%b|\{\s*"(%b)"\s*:|\{\s*"trees"\s*:\s*\[\s*\{\s*"(left|right|split|value|weight)"'
        % (MARK, _JSON_KEYS),
        _read_file,
        _open_original_file,
        _LOOKALIKES,
    ),
)


def _metadata(info: Mapping[str, Any], name: str) -> Record:
    """Return one of the records in the model's metadata, or an empty one."""
    value = info.get(name) or {}
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except ValueError:
        raise damaged(f"its {name} cannot be read") from None


def _loss_of(info: Mapping[str, Any]) -> str:
    """Return the loss's name, or "" if the metadata was stripped.

    ``sum_models`` stores it apart.
    """
    loss = _metadata(info, "loss_function") or _metadata(info, "params").get("loss_function") or {}
    return str(loss.get("type", ""))


def _class_metadata(info: Mapping[str, Any]) -> Record:
    return _metadata(info, "class_params") or _metadata(info, "multiclass_params")


def _output_of(info: Mapping[str, Any]) -> _Output:
    """Return what a file predicts, which is what the estimator for its loss would predict."""
    output = _OUTPUTS.get(_loss_of(info), "Class" if _class_metadata(info) else "RawFormulaVal")
    # A regressor looks for its loss in the training parameters, which a sum of models lacks.
    has_params = bool(_metadata(info, "params"))
    return output if output == "Class" or has_params else "RawFormulaVal"


def _import(parts: Parts, owner: str, output: str) -> Imported:
    from earlyvote.importers.catboost.features import read_features  # It is slow to import.

    if not parts.trees:
        raise ValueError("The model has no trees. Train it for one round or more.")
    steps, schema, tests = read_features(parts, owner)
    width, loss = _width_of(parts), _loss_of(parts.info)
    bias = list(parts.bias) if any(parts.bias) else []
    if len(bias) not in (0, width) or {t.leaf_values.shape[1] for t in parts.trees} != {width}:
        raise damaged("its trees and its bias differ in their numbers of scores")
    # A link's gain must be positive, so move the sign into the leaves. That changes no rounding.
    sign, gain = float(np.sign(parts.scale)), abs(parts.scale) or 1.0
    link, places, intercept = Link("identity", gain=gain, bias=tuple(bias)), None, np.zeros(width)
    head: Head
    if output != "Class":
        link = replace(link, kind=_NUMBER_LINKS[output])
        head = NumberHead(link, width, ranks="Ranker" in owner or bool(_RANKING_LOSS.match(loss)))
    elif loss in _FLAG_LOSSES and width > 1:
        link, labels = replace(link, kind="logistic"), _read_labels(parts)[0]
        head = FlagsHead(link, width, "float64", labels, "int64", _read_cut(parts.info))
    elif width == 1:
        labels = _read_labels(parts)[0]
        if len(labels) == 1:
            head = MarginHead(labels, replace(link, kind="certain"), "probability", 1, "float64")
        else:
            link, cut = replace(link, kind="logistic"), _read_cut(parts.info)
            head = MarginHead(labels, link, "margin", 1, "float64", cut=cut)
    else:
        labels, places = _read_labels(parts)
        link, intercept = _for_all_classes(parts, link, places, len(labels))
        link = replace(link, kind="one_vs_all" if loss == "MultiClassOneVsAll" else "softmax")
        head = MarginHead(labels, link, "margin", len(labels), "float64", labels_as_column=True)
    trees = _linked_trees(parts, tests, sign, places, len(intercept))
    ensemble = build_ensemble(
        trees, schema.n_columns, len(parts.trees), intercept, aggregation="boosting"
    )
    return Imported(TreeScorer(schema, ensemble), head, n_jobs=-1, steps=steps)


def _width_of(parts: Parts) -> int:
    return int(parts.trees[0].leaf_values.shape[1])


def _linked_trees(
    parts: Parts, tests: "Tests", sign: float, places: NDArray[np.intp] | None, n_scores: int
) -> Iterator[LinkedTree]:
    """Yield the trees.

    ``places`` maps CatBoost's scores to ours, if training missed some classes.
    """
    for left, right, test, values, weights in parts.trees:
        if test.min(initial=0) < 0 or test[left >= 0].max(initial=-1) >= len(tests.feature) - 1:
            raise damaged("a split has no test")
        if sign != 1:
            values = values * sign
        if places is not None and len(places) < n_scores:
            values, own = np.zeros((len(values), n_scores)), values
            values[:, places] = own
        feature, threshold = tests.feature[test], tests.threshold[test]
        yield LinkedTree(
            left, right, feature, threshold, tests.missing_right[test], values, weights
        )


def _read_labels(parts: Parts) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return all labels, and the indices of those that occurred in training."""
    info, n_learned = parts.info, max(_width_of(parts), 2)
    if _loss_of(info) in _FLAG_LOSSES and _width_of(parts) == 1:  # A single label is just 0 or 1.
        return np.arange(2), np.arange(2)
    if not (notes := _class_metadata(info)):  # Old releases kept binary classes in the options.
        names = _metadata(info, "params").get("data_processing_options", {}).get("class_names")
        notes = {"class_names": names, "class_to_label": list(range(n_learned))}
        if (loss := _loss_of(info)) and not names and _OUTPUTS.get(loss) != "Class":
            raise ValueError(
                f"This CatBoostClassifier has no classes, since its model has the loss {loss}. "
                "Load it into a CatBoostRegressor, or pass the file itself."
            )
    names, learned = notes.get("class_names"), np.array(notes["class_to_label"], float)
    if not names and not notes.get("classes_count"):  # The labels are only those seen in training.
        names, learned = learned.tolist(), np.arange(len(learned))
        notes = {"class_label_type": "Float" if np.any(np.mod(names, 1)) else "Integer"} | notes
    names = names or list(range(min(notes["classes_count"], _MOST_CLASSES)))
    kind = notes.get("class_label_type") or ("String" if isinstance(names[0], str) else "Integer")
    labels: NDArray[Any] = np.array(names, _LABEL_TYPES[kind])
    is_sound = labels.tolist() == names and len(set(names)) == len(names)
    fits = np.isin(learned, np.arange(max(len(names), 2))).all() and (np.diff(learned) > 0).all()
    if not (is_sound and fits and learned.shape == (n_learned,)):
        raise damaged("its classes do not fit its trees")
    return labels, learned.astype(np.intp)


def _read_cut(info: Mapping[str, Any]) -> float:
    """Return the margin above which a label is positive, from ``set_probability_threshold``."""
    if not 0 <= (threshold := float(info.get("binclass_probability_threshold", 0.5))) <= 1:
        raise damaged("its probability threshold is not from 0 to 1")
    odds_against = 1 / threshold - 1 if threshold else math.inf
    return 0.0 - math.log(odds_against) if odds_against else math.inf


def _for_all_classes(
    parts: Parts, link: Link, places: NDArray[np.intp], n_classes: int
) -> tuple[Link, NDArray[np.float64]]:
    """Return the link and the intercept. A class unseen in training starts too low ever to win."""
    intercept, bias = np.zeros(n_classes), np.zeros(n_classes)
    if len(places) < n_classes:
        reach = sum(float(np.abs(tree.leaf_values).max()) for tree in parts.trees)
        intercept[:] = -reach - (max(map(abs, link.bias), default=0) + _UNDERFLOW) / link.gain
    intercept[places], bias[places] = 0, link.bias or 0
    return replace(link, bias=tuple(bias.tolist()) if link.bias else ()), intercept
