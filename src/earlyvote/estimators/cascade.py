"""A cascade of any classifiers."""

import contextlib
import warnings
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from earlyvote.compiler.cascades import cascade_engine
from earlyvote.compiler.lower import CompiledModel
from earlyvote.estimators.knn import TwoStageKNNClassifier, read_knn, write_knn
from earlyvote.estimators.stage_records import write_estimator
from earlyvote.importers.own_code import package_of
from earlyvote.importers.wrappers import bare, unwrap
from earlyvote.inputs.items import count_items, read_items
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.model.cascade.layout import RowLayout
from earlyvote.model.cascade.stages import FittedEstimator
from earlyvote.model.rules.cascade import ExitRule
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.predictor import read_predictor
from earlyvote.runtime.cascade.engine import CascadeEngine
from earlyvote.runtime.outcome import Outcome
from earlyvote.storage import skops_parts
from earlyvote.storage.files import write_file
from earlyvote.support.aliases import PathLike, Record, RowsLike, Seed
from earlyvote.support.arguments import is_auto
from earlyvote.support.pickling import Versioned, public
from earlyvote.training.cascades.costs import are_valid_costs, check_costs, measure_costs
from earlyvote.training.cascades.out_of_fold import (
    ask,
    check_stages,
    make_folds,
    predict_out_of_fold,
)
from earlyvote.training.cascades.records import read_parameters, restore_common, write_common
from earlyvote.training.cascades.thresholds import Setting, Trials
from earlyvote.training.cascades.trade_off import NEVER, CascadeDecision, TradeOff, check_criteria
from earlyvote.training.selection.training import read_labels


@public
class CascadeClassifier(Versioned, ClassifierMixin, BaseEstimator):
    """Run classifiers in turn. Each row gets the label of the first one that is sure of it.

    Parameters
    ----------
    stages : list of classifiers or pipelines
        The cheapest first. All but the last need ``predict_proba``. `fit` trains a clone of each.
        A ``FrozenEstimator`` keeps its fit, and must not have seen the rows passed to `fit`.
    thresholds : list of float or "auto", default="auto"
        For each stage but the last, the top probability at which it answers. A stage with an
        infinite threshold is not run. "auto" chooses them together, on out-of-fold predictions.
    costs : list of float, optional
        Each stage's own cost per row, in any one unit. By default the stages are timed, so two
        processes may choose different thresholds.
    alpha, beta : float, default=5 and 1
        As for `performance_index`, which "auto" maximises.
    max_accuracy_loss : float, optional
        If set, "auto" ignores the index. It takes the cheapest thresholds that lose no more
        accuracy than this against the last stage alone.
    cv : int or splitter, default=5
        The folds for the out-of-fold predictions.
    n_jobs : int, optional
        The number of folds fitted at once.
    random_state : int, NumPy generator or None, default=0
        Seeds the folds.

    Attributes
    ----------
    stages_ : list of classifiers
    thresholds_ : ndarray of shape (n_stages - 1,)
    costs_ : ndarray of shape (n_stages,)
        The ``costs`` that were given, or else the measured seconds per row.
    curve_ : TradeOff or None
        The Pareto frontier of cost and error. None if thresholds were given.
    accuracy_loss_ : float or None
    accuracy_loss_interval_ : tuple of float or None
        The loss of accuracy against the last stage alone, and its 95% interval. They are measured
        on the predictions that chose the thresholds.
    classes_ : ndarray of shape (n_classes,)
    """

    curve_: TradeOff | None
    accuracy_loss_: float | None
    accuracy_loss_interval_: tuple[float, float] | None

    def __init__(
        self,
        stages: Sequence[Any],
        thresholds: Sequence[float] | Literal["auto"] = "auto",
        costs: Sequence[float] | None = None,
        *,
        alpha: float = 5,
        beta: float = 1,
        max_accuracy_loss: float | None = None,
        cv: int | BaseCrossValidator = 5,
        n_jobs: int | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.stages = stages
        self.thresholds = thresholds
        self.costs = costs
        self.alpha = alpha
        self.beta = beta
        self.max_accuracy_loss = max_accuracy_loss
        self.cv = cv
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: RowsLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the stages, and choose their thresholds.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The training rows.
        y : array-like of shape (n_rows,)
            Their labels.
        groups : array-like of shape (n_rows,), optional
            Passed to a splitter in ``cv``.
        """
        self.__dict__.pop("thresholds_", None)  # A fit that fails must not leave half a model.
        given = self._check_parameters()
        costs = None if self.costs is None else check_costs(self.costs, len(self.stages))
        X = read_items(_with_shape(X))
        validate_data(self, X, y, skip_check_array=True)
        labels, y = read_labels(y, count_items(X))
        self.stages_ = [clone(stage).fit(X, labels[y]) for stage in self.stages]
        known = [np.asarray(stage.classes_) for stage in self.stages_]
        if len({isinstance(classes.tolist()[0], str) for classes in (labels, *known)}) > 1:
            raise ValueError(
                "A frozen stage's classes are not of the same type as the labels in y."
            )
        if len(unknown := np.setdiff1d(labels, np.concatenate(known))):
            warnings.warn(f"No stage knows the labels {unknown.tolist()} of y.", stacklevel=2)
        self.classes_ = np.unique(np.concatenate([labels, *known]))

        if given is None:
            folds = partial(make_folds, self.cv, X, labels[y], groups, self.random_state)
            answers = predict_out_of_fold(
                self.stages, self.classes_, X, labels[y], folds, self.n_jobs
            )
        if costs is None:
            last = len(self.stages_) - 1
            calls = [partial(ask, s, self.classes_, i < last) for i, s in enumerate(self.stages_)]
            key = repr(self.stages), zlib.crc32(answers.tobytes()) if given is None else object()
            costs = measure_costs(calls, X, key)
        self.costs_ = costs
        self.curve_ = self.accuracy_loss_ = self.accuracy_loss_interval_ = None
        if given is None:
            right = answers[:, 0] == np.searchsorted(self.classes_, labels)[y]
            given = self._choose_thresholds(Trials(answers[:-1, 1], right, costs))
        self._engine = _compile(self.stages_, self.classes_)
        self.thresholds_ = np.array(given, np.float64)
        return self

    def predict(self, X: RowsLike) -> NDArray[Any]:
        """Return each row's label, from the first stage that is sure of it.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the stages take.
        """
        winners = self._run(X, with_shares=False).verdicts
        return np.asarray(self.classes_[winners])

    def decide(self, X: RowsLike) -> CascadeDecision:
        """Return the labels of `predict`, with each row's stage and the cost.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the stages take.
        """
        winners, numbers, _ = self._run(X, with_shares=False)
        stage = numbers - 1
        paid = np.cumsum(self.costs_ * np.append(self.thresholds_ != NEVER, True))
        ratio = paid[stage].mean() / self.costs_[-1] if len(stage) else 1.0
        return CascadeDecision(self.classes_[winners], stage, float(ratio))

    @available_if(lambda self: hasattr(self.stages[-1], "predict_proba"))
    def predict_proba(self, X: RowsLike) -> NDArray[np.float64]:
        """Return the probabilities from the stage that answers each row.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the stages take.
        """
        return self._run(X, with_shares=True).scores

    def save(self, path: PathLike, *, allow_skops: bool = False) -> None:
        """Write one file for `earlyvote.load`. Stages other than trees need ``allow_skops``.

        Parameters
        ----------
        path : str or path
            By convention it ends in ``.ev``.
        allow_skops : bool, default=False
            Whether to use skops for scikit-learn objects that cannot be stored as plain arrays.
        """
        build = partial(read_cascade, n_jobs=None, allow_skops=allow_skops)
        write_file(path, _write_cascade(self, allow_skops), build)

    def _run(self, X: RowsLike, with_shares: bool) -> Outcome:
        check_is_fitted(self, "thresholds_")
        # Both ``stages_`` and ``thresholds_`` may have been changed since the fit.
        stages: list[Any] = self._engine.scorer.stages
        if [stage.estimator for stage in stages] != list(self.stages_):
            self._engine = _compile(self.stages_, self.classes_)
        rules = list(map(ExitRule, self.thresholds_))
        return self._engine.run(_with_shape(X), rules, None, with_shares)

    def _pack(self, attributes: Record) -> Record:
        attributes.pop("_engine", None)
        return attributes

    def _unpack(self, record: Record, version: int) -> Record:
        if "thresholds_" in record:
            record["_engine"] = _compile(record["stages_"], record["classes_"])
        return record

    def _choose_thresholds(self, trials: Trials) -> Setting:
        last_alone = (NEVER,) * (len(self.stages_) - 1)
        settings = trials.frontier() if last_alone else [last_alone]
        ratios, losses = zip(*map(trials.measure, settings), strict=True)
        errors = 1 - trials.right[-1].mean() + np.array([loss.estimate for loss in losses])
        table = np.array(settings)[:, 0] if len(last_alone) == 1 else np.array(settings)
        self.curve_ = TradeOff(table, np.array(ratios), errors.clip(0, 1), self.alpha, self.beta)
        if self.max_accuracy_loss is None:
            chosen = settings[self.curve_.best]
        else:
            points = zip(settings, ratios, losses, strict=True)
            safe = (
                s
                for s, ratio, loss in points
                if loss.cautious <= self.max_accuracy_loss and ratio < 1
            )
            chosen = next(safe, last_alone)
        loss = trials.measure(chosen)[1]
        self.accuracy_loss_ = loss.estimate
        self.accuracy_loss_interval_ = (0.0, 0.0) if chosen == last_alone else loss.interval
        return chosen

    def _check_parameters(self) -> Setting | None:
        """Return the thresholds that the user gave, or None for "auto"."""
        check_criteria(self)
        check_stages(self.stages)
        if is_auto(self.thresholds):
            return None
        if self.max_accuracy_loss is not None:
            raise ValueError("max_accuracy_loss chooses the thresholds: give one or the other.")
        given, n_wanted = np.array([np.nan]), len(self.stages) - 1
        with contextlib.suppress(TypeError, ValueError):
            given = np.array(self.thresholds, np.float64, ndmin=1)
        if (
            given.shape != (n_wanted,)
            or not ((given >= 0) & ((given <= 1) | (given == NEVER))).all()
        ):
            raise ValueError(
                f'thresholds must be "auto", or {n_wanted} probabilities, one for each stage but '
                f"the last (infinity skips a stage); got {self.thresholds!r}."
            )
        return tuple(given.tolist())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. Those of a stage have names like ``stages__0__C``.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include those of the stages.
        """
        params: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.stages, list | tuple):
            for place, stage in enumerate(self.stages):
                inner = stage.get_params() if isinstance(stage, BaseEstimator) else {}
                params |= {f"stages__{place}__{name}": value for name, value in inner.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, including those of the stages.

        Parameters
        ----------
        **params
            Named as by `get_params`.
        """
        nested = {name: params.pop(name) for name in list(params) if name.startswith("stages__")}
        super().set_params(**params)
        for name, value in nested.items():
            place, _, parameter = name.removeprefix("stages__").partition("__")
            if not (place.isdecimal() and int(place) < len(self.stages) and parameter):
                raise ValueError(f"Invalid parameter {name!r}. Name a stage's like stages__0__C.")
            self.stages[int(place)].set_params(**{parameter: value})
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        with contextlib.suppress(AttributeError, TypeError):  # `fit` reports invalid stages.
            inputs = [get_tags(stage).input_tags for stage in self.stages]
            for name in ("allow_nan", "sparse", "string"):
                setattr(
                    tags.input_tags, name, all(getattr(stage_tags, name) for stage_tags in inputs)
                )
            tags.input_tags.positive_only = any(stage_tags.positive_only for stage_tags in inputs)
        return tags


def _compile(estimators: Sequence[Any], classes: NDArray[Any]) -> CascadeEngine:
    *early, last = (FittedEstimator(own, classes, _typed_columns(own)) for own in estimators)
    return cascade_engine(Cascade(RowLayout(), early, last), CompiledModel)


def _typed_columns(estimator: object) -> list[ColumnSpec]:
    """Return the columns of a booster that was fitted on the dtype "category", or else none."""
    if package_of(type(unwrap(estimator)[0])) not in ("lightgbm", "xgboost"):
        return []
    from earlyvote.importers.dispatch import learned_columns  # It is slow to import.

    columns = learned_columns([estimator])
    return columns if any(spec.typed for spec in columns) else []


def _with_shape(X: RowsLike) -> Any:
    """Convert an array-like that has no shape, since rows could not be picked from it."""
    return np.asarray(X) if hasattr(X, "__array__") and not hasattr(X, "shape") else X


def _write_cascade(cascade: CascadeClassifier, allow_skops: bool) -> Record:
    check_is_fitted(cascade, "thresholds_")
    return write_common(cascade) | {
        "kind": "cascade",
        "stages": [_write_stage(bare(stage), allow_skops) for stage in cascade.stages_],
        "thresholds": cascade.thresholds_,
        "costs": cascade.costs_,
        "n_features": getattr(cascade, "n_features_in_", None),
        "names": getattr(cascade, "feature_names_in_", None),
    }


def _write_stage(stage: object, allow_skops: bool) -> Record:
    if type(stage) is CascadeClassifier:
        return _write_cascade(stage, allow_skops)
    if type(stage) is TwoStageKNNClassifier:
        return write_knn(stage)
    if isinstance(inner := unwrap(stage)[0], TwoStageKNNClassifier | CascadeClassifier):
        raise TypeError(
            f"Cannot save a {type(stage).__name__} around a {type(inner).__name__}. Make that a "
            "stage by itself (it scales and encodes its own columns), or use pickle."
        )
    return write_estimator(stage, allow_skops)


def read_cascade(record: Record, n_jobs: int | None, allow_skops: bool) -> Any:
    """Rebuild a `CascadeClassifier` or a `TwoStageKNNClassifier` from its record."""
    if record["kind"] == "knn":
        return read_knn(record, n_jobs)
    stages = [_read_stage(stage, n_jobs, allow_skops) for stage in record["stages"]]
    thresholds, costs, classes = record["thresholds"], record["costs"], record["classes"]
    if not (
        len(stages) == len(costs) == len(thresholds) + 1
        and (thresholds >= 0).all()
        and are_valid_costs(costs)
        and np.array_equal(classes, np.sort(classes))
        and all(set(stage.classes_.tolist()) <= set(classes.tolist()) for stage in stages)
    ):
        raise ValueError("its stages, thresholds and costs do not fit together")
    cascade = CascadeClassifier(stages, **read_parameters(record))
    cascade.stages_, cascade.thresholds_, cascade.costs_ = list(stages), thresholds, costs
    restore_common(cascade, record, record["n_features"], record["names"])
    cascade._engine = _compile(stages, classes)
    return cascade


def _read_stage(record: Record, n_jobs: int | None, allow_skops: bool) -> Any:
    if record["kind"] == "skops":
        return skops_parts.unpack(record["skops"], allow_skops)
    read = read_predictor if record["kind"] == "predictor" else read_cascade
    return read(record, n_jobs, allow_skops)
