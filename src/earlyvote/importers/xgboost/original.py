"""Running a Booster or a file in XGBoost itself, to verify its conversion."""

import contextlib
import json
import re
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from earlyvote.importers.importer import Answers, Ask
from earlyvote.importers.xgboost.saved import (
    RAW_LOGIT_CUT,
    Release,
    converts_raw_logits,
    count_margins,
    count_parallel,
    gives_flags,
    gives_one_class,
    has_vector_leaves,
    is_ubjson,
    model_of,
    number_link,
    parse_file,
    read_intercept,
    release_of,
    saved_wrapper,
    tree_weights,
)
from earlyvote.support.aliases import Record, RowsLike

if TYPE_CHECKING:
    from xgboost import Booster

_NEWEST_KNOWN = 3, 5
"""The newest release whose changes to the format are known here."""


class _PredictOptions(NamedTuple):
    """The options for a Booster's prediction. The defaults are those of its own ``predict``."""

    n_rounds: int = 0
    """0 means all rounds."""
    missing: float = np.nan
    intercept: NDArray[np.float32] | None = None
    """(n_margins,) Replaces the intercept that the installed release derives from ``base_score``.
    """
    as_margins: bool = False


def open_booster(booster: "Booster") -> Ask:
    return _open(booster, json.loads(booster.save_config())["learner"], None, _PredictOptions())


def open_file(content: bytes) -> Ask:
    """Return a function that predicts as the file's release did. Raise if that is impossible."""
    xgboost, saved = import_module("xgboost"), parse_file(content)
    major, minor = map(int, re.findall(r"\d+", xgboost.__version__)[:2])
    learner, release, installed = saved["learner"], release_of(saved), (major, minor)
    if obstacle := _find_obstacle(learner, release, installed):
        raise ValueError(
            f"XGBoost {xgboost.__version__} {obstacle} of a file from {release[0]}.{release[1]}. "
            "To compare with that file, install the release that wrote it."
        )
    booster = _load(xgboost, content, is_snapshot="Config" in saved)
    wrapper, intercept = saved_wrapper(learner), read_intercept(learner, release)
    options = _PredictOptions(
        n_rounds=0 if wrapper.n_trees is None else _count_rounds(learner, wrapper.n_trees),
        missing=np.nan if wrapper.missing is None else wrapper.missing,
        intercept=None if (intercept == read_intercept(learner, installed)).all() else intercept,
    )
    if converts_raw_logits(learner, release, wrapper.kind):
        return lambda X: _from_raw_logits(_predict(booster, options, X))
    objective = learner["objective"]["name"]
    link, installed_link = number_link(objective, release), number_link(objective, installed)
    if link == installed_link or count_margins(learner) == 1:
        return _open(booster, learner, wrapper.kind, options)
    # Only one of the two releases sorts each row's quantiles.
    margins = partial(_predict, booster, options._replace(as_margins=True))
    return (lambda X: np.sort(margins(X), axis=1)) if link == "sorted" else margins


def _from_raw_logits(margins: NDArray[Any]) -> Answers:
    second = expit(margins)
    return Answers((margins > RAW_LOGIT_CUT).astype(np.intp), np.column_stack([1 - second, second]))


def _find_obstacle(learner: Record, release: Release, installed: Release) -> str | None:
    """Return why the installed release cannot predict as the file's release did, or None."""
    has_vectors = has_vector_leaves(model_of(learner))
    if release > max(installed, _NEWEST_KNOWN):
        return "may not know the meaning"
    if has_vectors and release < (3, 2) <= installed:
        return "crashes on the vector leaves"
    if has_vectors and installed < release:
        return "may misread the vector leaves"
    if tree_weights(learner) and installed < release >= (3, 3):
        return "does not find the dart weights"
    return None


def _load(xgboost: ModuleType, content: bytes, is_snapshot: bool) -> "Booster":
    booster: Booster = xgboost.Booster()
    if is_snapshot:
        booster.__setstate__({"handle": bytearray(content)})
        return booster
    with tempfile.TemporaryDirectory() as folder:  # XGBoost tells the format by the suffix.
        path = Path(folder, "model.ubj" if is_ubjson(content) else "model.json")
        path.write_bytes(content)
        booster.load_model(path)
    return booster


def _count_rounds(learner: Record, n_trees: int) -> int:
    """Count rounds as the installed release does. It reads a forest from before 1.6 as many."""
    model = model_of(learner)
    if len(ends := model.get("iteration_indptr", ())):
        return int(np.searchsorted(ends, n_trees))
    return n_trees // (count_margins(learner) * count_parallel(model))


def _open(
    booster: "Booster", learner: Record, wrapper_kind: str | None, options: _PredictOptions
) -> Ask:
    predict = partial(_predict, booster, options)
    if gives_flags(learner, wrapper_kind):
        return lambda X: (predict(X) > 0.5).astype(np.float64)
    if not gives_one_class(learner) or wrapper_kind in ("regressor", "ranker"):
        return predict
    if learner["objective"]["name"] != "multi:softmax":
        return lambda X: Answers.from_probabilities(predict(X))

    def by_margins(X: RowsLike) -> Answers:
        """multi:softmax returns no probabilities, so compute them from the margins."""
        margins = _predict(booster, options._replace(as_margins=True), X)
        return Answers(margins.argmax(axis=1), softmax(margins, axis=1))

    return by_margins


def _predict(booster: "Booster", options: _PredictOptions, X: RowsLike) -> NDArray[Any]:
    n_rounds, missing, intercept, as_margins = options
    if intercept is None:  # Before 3.3, dart's inplace_predict adds base_margin once for each tree.
        with contextlib.suppress(TypeError):  # Some containers cannot be read in place.
            kind = "margin" if as_margins else "value"
            found = booster.inplace_predict(
                X, iteration_range=(0, n_rounds), predict_type=kind, missing=missing
            )
            return np.asarray(found)
    matrix = import_module("xgboost").DMatrix(X, missing=missing, enable_categorical=True)
    if intercept is not None:
        matrix.set_base_margin(np.tile(intercept, (matrix.num_row(), 1)))
    return booster.predict(
        matrix,
        output_margin=as_margins,
        iteration_range=(0, n_rounds),
        validate_features=matrix.feature_names is not None,
    )
