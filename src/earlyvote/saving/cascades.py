"""The records of both cascades."""

import math
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.validation import check_is_fitted

from earlyvote.cascade.classifier import CascadeClassifier
from earlyvote.cascade.knn import TwoStageKNNClassifier
from earlyvote.cascade.stages import Scaler, Stage, View
from earlyvote.cascade.trade_off import TradeOff
from earlyvote.estimator import EarlyVoteClassifier
from earlyvote.importers.wrappers import bare, predicts_like, unwrap
from earlyvote.inputs.columns import Columns
from earlyvote.neighbours.index import LARGEST_VALUE
from earlyvote.predictor import Predictor, accelerate
from earlyvote.saving.predictors import read_predictor, write_predictor
from earlyvote.selection.schema import Schema, Training
from earlyvote.storage import skops_parts
from earlyvote.threads import check_n_jobs
from earlyvote.transforms.step import are_places


def write_cascade(model: Any, allow_skops: bool) -> dict[str, Any]:
    is_knn = isinstance(model, TwoStageKNNClassifier)
    check_is_fitted(model, "summary_" if is_knn else "thresholds_")
    options = {k: v for k, v in model.get_params(deep=False).items() if k != "stages"}
    shared = {
        "classes": model.classes_,
        "parameters": [_write_parameter(*pair) for pair in options.items()],
        "accuracy_loss": model.accuracy_loss_,
        "accuracy_loss_interval": model.accuracy_loss_interval_,
        "curve": model.curve_ and vars(model.curve_),
    }
    return shared | (_write_knn(model) if is_knn else _write_stages(model, allow_skops))


def read_cascade(record: dict[str, Any], n_jobs: int | None, allow_skops: bool) -> Any:
    options = {
        p["name"]: p["values"] if p["is_list"] else p["values"][0] for p in record["parameters"]
    }
    if record["kind"] == "knn":
        model = _read_knn(record, TwoStageKNNClassifier(**options))
        model.n_jobs = n_jobs or check_n_jobs(model.n_jobs)
    else:
        stages = [_read_stage(stage, n_jobs, allow_skops) for stage in record["stages"]]
        model = _read_stages(record, CascadeClassifier(stages, **options))
    model.classes_, model.accuracy_loss_ = record["classes"], record["accuracy_loss"]
    model.accuracy_loss_interval_ = record["accuracy_loss_interval"]
    model.curve_ = curve = record["curve"] and TradeOff(**record["curve"])
    if curve and not 0 < len(curve.threshold) == len(curve.complexity_ratio) == len(
        curve.error_rate
    ):
        raise ValueError("its curve's arrays differ in length")
    return model


def _write_parameter(name: str, value: Any) -> dict[str, Any]:
    """Objects, such as a selector or a splitter, have done their work. Their text is kept."""
    is_list = isinstance(value, list | tuple | np.ndarray)
    plain = str | int | float | np.number | np.bool_ | None
    values = [v if isinstance(v, plain) else repr(v) for v in (value if is_list else [value])]
    return {"name": name, "values": values, "is_list": is_list}


def _note_columns(model: Any, count: int | None, names: tuple[str, ...] | None) -> None:
    if count is not None:
        model.n_features_in_ = count
    if names is not None:
        if len(names) != count:
            raise ValueError("its names do not match its number of columns")
        model.feature_names_in_ = np.array(names, object)


def _write_knn(knn: TwoStageKNNClassifier) -> dict[str, Any]:
    schema, last = knn._schema, knn._last
    return {
        "kind": "knn",
        "columns": vars(schema.columns),
        "categories": [{"column": c, "values": own} for c, own in schema.categories.items()],
        **vars(knn._scaler),
        "rows": last.index.X,
        "labels": last._y,
        "k": last.index.k,
        "view": knn._first and vars(knn._first.view),
        "threshold": knn.threshold_,
        "n_stages": knn.n_stages_,
        "summary": knn.summary_,
    }


def _read_knn(record: dict[str, Any], knn: TwoStageKNNClassifier) -> TwoStageKNNClassifier:
    categories = {own["column"]: own["values"] for own in record["categories"]}
    schema, rows, k = Schema(Columns(**record["columns"]), categories), record["rows"], record["k"]
    training = Training(schema, rows, record["labels"].astype(np.intp), record["classes"])
    scaler = Scaler(record["low"], record["span"], record["fill"])
    view = record["view"] and View(**record["view"])
    if not (_rows_fit(training, scaler) and _view_fits(view, record["n_stages"], rows.shape[1])):
        raise ValueError("its neighbours' arrays do not fit together")
    knn._schema, knn._scaler, knn._last = schema, scaler, Stage(rows, training, k)
    knn._first = None if view is None else Stage(rows, training, k, view)
    knn._thresholds = np.arange(math.ceil(k / len(training.classes)), k + 1) / k
    knn.threshold_, knn.n_stages_ = record["threshold"], record["n_stages"]
    knn.selected_features_ = view.columns if knn.n_stages_ == 2 else None
    knn.summary_ = record["summary"]
    _note_columns(knn, schema.columns.count, schema.columns.names)
    return knn


def _rows_fit(training: Training, scaler: Scaler) -> bool:
    rows, schema = training.X, training.schema
    return bool(
        rows.shape == (len(training.y), schema.columns.count)
        and are_places(training.y, len(training.classes))
        and all(own.shape == rows.shape[1:] for own in vars(scaler).values())
        and np.isfinite(scaler.low).all()
        and (scaler.span > 0).all()
        and (np.abs(scaler.fill) <= LARGEST_VALUE).all()
        and -LARGEST_VALUE <= rows.min() <= rows.max() <= LARGEST_VALUE
        and all(
            np.isin(rows[:, column], np.arange(len(known) + 1)).all()
            for column, known in schema.categories.items()
        )
    )


def _view_fits(view: View | None, n_stages: int, n_columns: int) -> bool:
    if view is None:
        return n_stages == 1
    if view.weights is None:
        return (
            view.columns is not None
            and 0 < view.width <= n_columns
            and are_places(view.columns, n_columns)
        )
    # Searches square the weighted sums of values of up to `LARGEST_VALUE`.
    is_small = (np.abs(view.weights).sum(axis=0) < 1e7).all()
    return bool(
        view.columns is None and 0 < view.width <= len(view.weights) == n_columns and is_small
    )


def _write_stages(cascade: CascadeClassifier, allow_skops: bool) -> dict[str, Any]:
    return {
        "kind": "cascade",
        "stages": [_write_stage(bare(stage), allow_skops) for stage in cascade.stages_],
        "thresholds": cascade.thresholds_,
        "costs": cascade.costs_,
        "n_features": getattr(cascade, "n_features_in_", None),
        "names": getattr(cascade, "feature_names_in_", None),
    }


def _read_stages(record: dict[str, Any], cascade: CascadeClassifier) -> CascadeClassifier:
    stages, thresholds, costs = list(cascade.stages), record["thresholds"], record["costs"]
    classes = record["classes"]
    if not (
        len(stages) == len(costs) == len(thresholds) + 1
        and (thresholds >= 0).all()
        and ((costs > 0) & (costs < np.inf)).all()
        and np.array_equal(classes, np.sort(classes))
        and all(set(stage.classes_.tolist()) <= set(classes.tolist()) for stage in stages)
    ):
        raise ValueError("its stages, thresholds and costs do not fit together")
    cascade.stages_, cascade.thresholds_, cascade.costs_ = stages, thresholds, costs
    _note_columns(cascade, record["n_features"], record["names"])
    return cascade


def _write_stage(stage: Any, allow_skops: bool) -> dict[str, Any]:
    if type(stage) in (TwoStageKNNClassifier, CascadeClassifier):
        return write_cascade(stage, allow_skops)
    if isinstance(inner := unwrap(stage)[0], TwoStageKNNClassifier | CascadeClassifier):
        raise TypeError(
            f"Cannot save a {type(stage).__name__} around a {type(inner).__name__}. Make that a "
            "stage by itself (it scales and encodes its own columns), or use pickle."
        )
    try:
        fast = _as_predictor(stage)
    except (TypeError, ValueError, NotFittedError):
        name = f"the stage {type(inner).__name__}"
        return {"kind": "skops", "skops": skops_parts.pack(stage, name, allow_skops)}
    return write_predictor(fast, allow_skops)


def _as_predictor(stage: Any) -> Predictor:
    """Give a predictor with the same labels and probabilities, or raise."""
    if isinstance(stage, Predictor):
        return stage
    inner, transformers, labeller = unwrap(stage)
    if labeller is None and isinstance(inner, EarlyVoteClassifier):
        own = inner.predictor_
    elif labeller is None and predicts_like(inner, DecisionTreeClassifier):
        own = accelerate([inner], voting="soft", confidence=1.0)
    else:
        return accelerate(stage, confidence=1.0)
    fast, transformers = Predictor.__new__(Predictor), [*transformers, *own._transformers]
    fast._set_parts(own._engine, own.rule_, own.classes_, transformers, own.n_jobs)
    return fast


def _read_stage(record: dict[str, Any], n_jobs: int | None, allow_skops: bool) -> Any:
    if record["kind"] == "skops":
        return skops_parts.unpack(record["skops"], allow_skops)
    read = read_predictor if record["kind"] == "predictor" else read_cascade
    return read(record, n_jobs, allow_skops)
