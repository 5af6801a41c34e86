"""scikit-learn estimators that fit a model and then `accelerate` it."""

import copy
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.ensemble import BaggingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from earlyvote.acceleration import accelerate
from earlyvote.calibration.audit import Audit
from earlyvote.calibration.bounds import rows_needed
from earlyvote.calibration.budget import Budget
from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.model.explanation import Explanation
from earlyvote.model.heads.head import Task
from earlyvote.model.rules.choose import RuleOptions
from earlyvote.model.rules.rule import Rule
from earlyvote.predictor import Predictor, model_of
from earlyvote.runtime.runner import Decision
from earlyvote.support.aliases import PathLike, Random, RowsLike, Seed
from earlyvote.support.arguments import check_batch_size, check_decision_threshold, check_share
from earlyvote.support.pickling import Versioned, public
from earlyvote.support.threads import check_n_jobs

_WRAPPER_NAMES = {"classifier": "EarlyVoteClassifier", "regressor": "EarlyVoteRegressor"}


class Wrapper(Versioned, MetaEstimatorMixin, BaseEstimator):
    """The base class of `EarlyVoteClassifier` and `EarlyVoteRegressor`."""

    estimator: BaseEstimator
    n_jobs: int | None

    def audit(
        self,
        X: RowsLike,
        max_rows: int | None = 10_000,
        random_state: Seed = 0,
        *,
        original: object = None,
    ) -> Audit:
        """Compare the answers with the full model's, or the original's.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the original accepts.
        max_rows, random_state
            As for `Predictor.audit`.
        original : estimator, optional
            Pass ``estimator_`` to compare with the answers that its own code gives.
        """
        return self._fitted().audit(X, max_rows, random_state, original=original)

    def explain(self, X: RowsLike, background: RowsLike | None = None) -> Explanation:
        """Return a tree model's exact SHAP values, as `Predictor.explain` does.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the original accepts.
        background : rows, optional
            Typical rows, for interventional values in place of path-dependent ones.
        """
        return self._fitted().explain(X, background)

    def save(self, path: PathLike, *, allow_skops: bool = False) -> None:
        """Save ``predictor_``, as `Predictor.save` does.

        Parameters
        ----------
        path : str or path
            The file to write. By convention its name ends in ``.ev``.
        allow_skops : bool, default=False
            Whether to use skops for any scikit-learn objects that earlyvote's format cannot hold.
        """
        self._fitted().save(path, allow_skops=allow_skops)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. As in a forest, ``n_jobs`` takes effect without another fit.

        Parameters
        ----------
        **params
            As for any scikit-learn estimator.
        """
        super().set_params(**params)
        if "n_jobs" in params and hasattr(self, "predictor_"):
            self.predictor_.n_jobs = self.n_jobs
        return self

    @property
    def rule_(self) -> Rule:
        """The early-exit rule. Print it to read its promise."""
        return self._fitted().rule_

    @property
    def n_features_in_(self) -> int:
        """The original's number of columns."""
        return int(self.estimator_.n_features_in_)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The original's column names, if it has them."""
        return np.asarray(self.estimator_.feature_names_in_)

    def _prepare_fit(self, fit_params: dict[str, Any]) -> dict[str, Any]:
        """Validate the shared parameters, and return the arguments for the estimator's ``fit``."""
        check_n_jobs(self.n_jobs)
        if not hasattr(self.estimator, "fit"):
            raise TypeError(
                f"estimator must have a fit method; got a {type(self.estimator).__name__}. For a "
                "list of fitted members, use earlyvote.accelerate."
            )
        if get_config()["enable_metadata_routing"]:
            fit_params = process_routing(self, "fit", **fit_params).estimator.fit
        return fit_params

    def _adopt(self, estimator: BaseEstimator, tasks: tuple[Task, ...], **options: Any) -> None:
        """Accelerate a fitted estimator and store it. Raise if its task is not among ``tasks``."""
        # Check the kind first. Otherwise `accelerate` would reject the options, with a less helpful
        # message.
        if (kind := get_tags(estimator).estimator_type) in (None, *tasks):
            predictor = accelerate(estimator, **options)
            kind = model_of(predictor).head.task
        if kind not in tasks:
            raise TypeError(
                f"{type(self).__name__} takes a {tasks[0]}, but this {type(estimator).__name__} is "
                f"of the kind {kind!r}. Use {_WRAPPER_NAMES.get(kind, 'earlyvote.accelerate')}."
            )
        self.estimator_, self.predictor_ = estimator, predictor

    def _fitted(self) -> Predictor:
        # check_is_fitted is slow compared with predicting one row.
        if not hasattr(self, "predictor_"):
            check_is_fitted(self, "predictor_")
        return self.predictor_

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the metadata routing, in which `fit` passes metadata to the estimator."""
        to_fit = MethodMapping().add(caller="fit", callee="fit")
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self.estimator, method_mapping=to_fit)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # Copy only these tags. A frozen estimator's other tags would turn off scikit-learn's
        # checks.
        inner = get_tags(self.estimator)
        tags.input_tags = copy.copy(inner.input_tags)
        tags.target_tags = replace(inner.target_tags, required=True)
        if tags.classifier_tags and inner.classifier_tags:
            tags.classifier_tags.multi_label = inner.classifier_tags.multi_label
        return tags


def _is_by_row(value: Any, n_rows: int) -> bool:
    """Return whether an argument of ``fit`` has an entry for each row, as sample weights do."""
    if isinstance(value, list | tuple):  # It may be ragged, as a booster's ``eval_set`` is.
        return len(value) == n_rows
    return bool(np.shape(value)[:1] == (n_rows,))


def _has_predict_proba(wrapper: "EarlyVoteClassifier") -> bool:
    """Return whether the wrapper has ``predict_proba``.

    A single vote always has vote shares, even if the original has no such method. One-versus-rest
    and multi-output models have it only if the original does.
    """
    if hasattr(wrapper, "predictor_"):
        return hasattr(wrapper.predictor_, "predict_proba")
    is_joined = isinstance(wrapper.estimator, OneVsRestClassifier | MultiOutputClassifier)
    return not is_joined or hasattr(wrapper.estimator, "predict_proba")


def _has_decision_function(wrapper: "EarlyVoteClassifier") -> bool:
    """Return whether the wrapper has ``decision_function``.

    A BaggingClassifier's is hidden. It ranks rows differently from ``predict_proba``, which
    scikit-learn's estimator checks forbid.
    """
    if hasattr(wrapper, "predictor_"):
        return "decision_function" in model_of(wrapper.predictor_).head.methods
    is_bagged = any(isinstance(part, BaggingClassifier) for part in wrapper.get_params().values())
    return hasattr(wrapper.estimator, "decision_function") and not is_bagged


@public
class EarlyVoteClassifier(ClassifierMixin, Wrapper):
    """A classifier that fits an ensemble, and then predicts faster with `accelerate`.

    Parameters
    ----------
    estimator : estimator
        Any classifier that `accelerate` accepts once it is fitted. `fit` trains a clone. To keep an
        existing fit, wrap it in ``sklearn.frozen.FrozenEstimator``.
    confidence, decision_threshold, check_every, max_voted_classes, exchangeable
        As for `accelerate`.
    n_jobs, random_state, batch_size
        As for `accelerate`.
    max_disagreement, calibration_confidence, per_class
        As for `accelerate`. `fit` holds the calibration rows out of the training data.
    calibration_fraction : float, default=0.25
        The share of the rows to hold out. With a frozen estimator, all the rows are used for
        calibration, so none of them may have trained it.

    Attributes
    ----------
    estimator_ : estimator
        The fitted original.
    predictor_ : Predictor
        The accelerated model. It is smaller than this object, and can be deployed alone.
    classes_ : ndarray of shape (n_classes,)
        The labels. With several outputs, a list with an array for each output.
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        confidence: float | Literal["auto"] = "auto",
        max_disagreement: float | None = None,
        calibration_fraction: float = 0.25,
        calibration_confidence: float = 0.95,
        per_class: bool | Literal["auto"] = "auto",
        decision_threshold: float | None = None,
        check_every: int | Literal["auto"] = "auto",
        max_voted_classes: int | None = None,
        n_jobs: int | None = None,
        random_state: Seed = 0,
        exchangeable: bool | Literal["auto"] = "auto",
        batch_size: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.confidence = confidence
        self.max_disagreement = max_disagreement
        self.calibration_fraction = calibration_fraction
        self.calibration_confidence = calibration_confidence
        self.per_class = per_class
        self.decision_threshold = decision_threshold
        self.check_every = check_every
        self.max_voted_classes = max_voted_classes
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.exchangeable = exchangeable
        self.batch_size = batch_size

    def fit(self, X: RowsLike, y: ArrayLike, **fit_params: object) -> Self:
        """Fit the estimator, and accelerate the result.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The training rows.
        y : array-like of shape (n_rows,)
            Their labels.
        **fit_params
            Passed on to the estimator's ``fit``.
        """
        # A mistake should show before the training, not after it.
        checked = RuleOptions.checked(
            self.confidence,
            self.check_every,
            self.max_voted_classes,
            self.random_state,
            self.exchangeable,
        )
        if self.max_disagreement is not None:
            Budget.checked(
                self.max_disagreement, self.calibration_confidence, self.per_class, checked
            )
            check_share("calibration_fraction", self.calibration_fraction, "such as 0.25")
        check_decision_threshold(self.decision_threshold)
        check_batch_size(self.batch_size)
        fit_params = self._prepare_fit(fit_params)
        options = self.get_params(deep=False)
        del options["estimator"], options["calibration_fraction"]
        if self.max_disagreement is not None:
            X, y, fit_params, options["calibration"] = self._hold_out(
                X, y, fit_params, checked.random
            )
        self._adopt(clone(self.estimator).fit(X, y, **fit_params), ("classifier",), **options)
        self.classes_ = self.predictor_.classes_
        return self

    def predict(self, X: RowsLike) -> NDArray[Any]:
        """Return each row's label, asking only as many members as the rule needs.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the original accepts.
        """
        return self._fitted().predict(X)

    @available_if(_has_predict_proba)
    def predict_proba(self, X: RowsLike) -> NDArray[np.float64]:
        """Return the original's probabilities, computed from every member.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the original accepts.
        """
        return self._fitted().predict_proba(X)

    @available_if(_has_decision_function)
    def decision_function(self, X: RowsLike) -> NDArray[np.float64]:
        """Return the original's ``decision_function``, computed from every member.

        This method exists only if the original has it. For a BaggingClassifier, call
        ``predictor_.decision_function`` instead.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the original accepts.
        """
        return self._fitted().decision_function(X)

    def decide(self, X: RowsLike) -> Decision:
        """Return the labels of `predict`, with the number of members asked and their votes.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the original accepts.
        """
        return self._fitted().decide(X)

    def _hold_out(
        self, X: RowsLike, y: ArrayLike, fit_params: dict[str, Any], random: Random
    ) -> tuple[RowsLike, ArrayLike, dict[str, Any], RowsLike]:
        """Return the training part of ``X``, ``y`` and ``fit_params``, and the calibration rows."""
        if isinstance(self.estimator, FrozenEstimator):
            return X, y, fit_params, X
        X = read_items(X)
        check_consistent_length(X, y)
        n_rows = count_items(X)
        n_held = min(round(self.calibration_fraction * n_rows), n_rows - 1)
        needed = rows_needed(float(self.max_disagreement or 0), self.calibration_confidence)
        if n_held < needed:
            raise ValueError(
                f"max_disagreement={self.max_disagreement} needs at least {needed:,} calibration "
                f"rows, but calibration_fraction holds out {n_held:,}. Raise either, or give "
                "more rows."
            )
        held, kept = map(np.sort, np.split(random.permutation(n_rows), [n_held]))
        fit_params = {
            name: np.asarray(value)[kept] if _is_by_row(value, n_rows) else value
            for name, value in fit_params.items()
        }
        return pick_items(X, kept), np.asarray(y)[kept], fit_params, pick_items(X, held)


@public
class EarlyVoteRegressor(RegressorMixin, Wrapper):
    """A regressor that fits a model, and then predicts faster with `accelerate`.

    There is no early exit: every row asks every member.

    Parameters
    ----------
    estimator : estimator
        Any regressor or ranker that `accelerate` accepts once it is fitted. `fit` trains a clone.
        To keep an existing fit, wrap it in ``sklearn.frozen.FrozenEstimator``.
    n_jobs : int, optional
        As for `accelerate`.

    Attributes
    ----------
    estimator_ : estimator
        The fitted original.
    predictor_ : Predictor
        The accelerated model. It is smaller than this object, and can be deployed alone.
    """

    def __init__(self, estimator: BaseEstimator, *, n_jobs: int | None = None) -> None:
        self.estimator = estimator
        self.n_jobs = n_jobs

    def fit(self, X: RowsLike, y: ArrayLike, **fit_params: object) -> Self:
        """Fit the estimator, and accelerate the result.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The training rows.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Their target values.
        **fit_params
            Passed on to the estimator's ``fit``.
        """
        fit_params = self._prepare_fit(fit_params)
        estimator = clone(self.estimator).fit(X, y, **fit_params)
        self._adopt(estimator, ("regressor", "ranker"), n_jobs=self.n_jobs)
        return self

    def predict(self, X: RowsLike, *, base_margin: ArrayLike | None = None) -> NDArray[Any]:
        """Return the original's predictions.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            The rows, in any form that the original accepts.
        base_margin : array of shape (n_rows,) or (n_rows, n_margins), optional
            As for `Predictor.predict`.
        """
        return self._fitted().predict(X, base_margin=base_margin)
