"""`Report`: a model's speed, and the predictions that early exit changes, on a user's rows."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.predictor import Predictor, model_of
from earlyvote.storage.migrations import report_from_old_pickle
from earlyvote.support.aliases import PathLike, Record, RowsLike
from earlyvote.support.arguments import check_integer
from earlyvote.support.atomic import replacing
from earlyvote.support.jit.background import waiting_for_kernels
from earlyvote.support.pickling import Versioned, public
from earlyvote.tools.facts import bands_of, outputs_of, top_k_of
from earlyvote.tools.report import plots
from earlyvote.tools.report.advice import Advice, advise
from earlyvote.tools.report.ensembles import compare_ensemble
from earlyvote.tools.report.figures import Figures, measure_figures
from earlyvote.tools.report.findings import Findings, measure
from earlyvote.tools.report.groups import draw_sample, number_groups
from earlyvote.tools.report.importance import measure_importance
from earlyvote.tools.report.json_values import to_json_values
from earlyvote.tools.report.page import render
from earlyvote.tools.report.timing import median_seconds
from earlyvote.tools.report.truth import read_truth

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from sklearn.base import BaseEstimator

    from earlyvote.importers.originals import Original


class _OriginalRun(NamedTuple):
    """The original model, and its predictions for the report's rows."""

    original: "Original"
    answers: NDArray[Any]


@public
class Report(Versioned):
    """Measure a model's speed-up and changed labels, and compare them with other settings.

    The baseline runs every member of an ensemble, or only the last stage of a cascade, so the
    original model is not needed. A model without early exit, such as a regressor, has no other
    settings. If the original is given, the report also compares predictions and speed with it.

    Parameters
    ----------
    model : Predictor, EarlyVoteClassifier, EarlyVoteRegressor or a cascade
        The fitted model, which is not changed.
    X : array-like or data frame
        Rows, as for the model's ``predict``, that were not used to train or calibrate the model.
    y : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
        The true labels or numbers, to measure accuracy or error too.
    groups : array-like of shape (n_rows,), optional
        Each row's group, such as its query: for a ranker, or a model made with ``top_k``.
    title : str, optional
        The page's heading.
    max_rows : int or None, default=20_000
        If X has more rows, use a random sample of this size, with a fixed seed. For a model made
        with ``top_k``, all the rows are used.
    original : estimator, Booster, path or list, optional
        The model that was passed to `accelerate`. If its labels differ from the baseline's, or if
        it is faster, the report says so first. An EarlyVoteClassifier or EarlyVoteRegressor uses
        its ``estimator_`` by default.

    Examples
    --------
    >>> import earlyvote as ev
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> forest = RandomForestClassifier(21, random_state=0).fit(X[::2], y[::2])
    >>> report = ev.Report(ev.accelerate(forest, confidence=1.0), X[1::2], y[1::2])
    >>> report.to_dict()["model"]["n_changed"]
    0
    >>> report.save("report.html")  # doctest: +SKIP
    """

    def __init__(
        self,
        model: "Predictor | BaseEstimator",
        X: RowsLike,
        y: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        title: str | None = None,
        max_rows: int | None = 20_000,
        original: object = None,
    ) -> None:
        if not (title is None or isinstance(title, str)):
            raise TypeError(f"title must be text or None; got {title!r}.")
        fitted, X = _fitted(model), read_items(X)
        if (n_rows := count_items(X)) == 0:
            raise ValueError("X has no rows, so there is nothing to report on.")
        if y is not None and bands_of(fitted):
            raise ValueError(
                "Bands have no true labels: they are compared with the original's bands. Leave "
                "out y, or --target."
            )
        truth, notes = (None, []) if y is None else read_truth(y, n_rows, outputs_of(fitted))
        codes = None if groups is None else number_groups(groups, n_rows, fitted)
        limit = n_rows if max_rows is None else check_integer("max_rows", max_rows, 1, "None")
        if limit < n_rows and top_k_of(fitted) is None:
            sample, codes = draw_sample(n_rows, limit, codes)
            X, truth = pick_items(X, sample), None if truth is None else truth[sample]
            whole = "" if codes is None else ", in whole groups,"
            notes.append(f"The rows are a random sample{whole} of the {n_rows:,} that were given.")
        try:
            asked = _ask_original(model, original, X, notes)
            self._findings = _measure(fitted, X, truth, codes, asked, notes)
        except ValueError as error:
            if count_items(X) == n_rows or "row " not in str(error):
                raise
            raise ValueError(
                f"{error} (Rows are counted within a sample of {max_rows:,}. The model's predict "
                "on all of X gives the row's position in X.)"
            ) from error
        self._importance = measure_importance(fitted, X)
        self._title = title or "earlyvote report"
        self._advice = advise(self._findings)

    @property
    def recommendation(self) -> str:
        """The advice on whether to use the model, with its reasons, in a few sentences."""
        return self._advice.text

    def to_dict(self) -> dict[str, Any]:
        """Return everything that the page shows, as values that ``json.dumps`` accepts.

        Returns
        -------
        dict
            Shares run from 0 to 1. Every report has these keys:

            - ``title``, ``kind``, ``promise``, ``n_rows``, and ``n_members`` or ``n_stages``: what
              was measured. ``kind`` is "ensemble", "cascade", "learned stage" or "full".
            - ``verdict``, ``recommendation`` and ``notes``: the advice.
            - ``importance``: the ``n_rows`` sampled (up to 500), and ``columns``, each with
              ``name`` and ``mean_abs_shap``. None if the model cannot be explained.
            - ``n_misread``: the rows whose answers differ from those of ``original``, or None.

            An ensemble, a cascade or a learned stage adds:

            - ``speed_over_original``: the speed-up over ``original``, or None.
            - ``baseline``, ``model`` and ``alternatives``: each setting's ``name``, ``speed_up``,
              ``seconds_per_row``, ``mean_members``, ``complexity_ratio`` or ``passed_on``,
              ``n_rows``, ``n_changed``, ``disagreement``, ``disagreement_interval``, ``accuracy``,
              ``accuracy_loss`` and ``accuracy_loss_interval``.
            - ``work``: the ``n_rows`` for each ``n_members`` or ``stage``.
            - ``by_class``: each ``label``, with ``n_rows``, ``n_changed``, ``disagreement`` and its
              interval, ``n_gained``, ``lost_bound`` and ``gained_bound``.
            - ``curve``: a cascade's curve, whose ``source`` is "rows" or "fit".

            Where ``kind`` is "full", as for regressors and ``top_k``, the report adds instead:

            - ``task``, ``seconds_per_row`` and ``speed_up``: the kind of model, its time, and its
              speed over ``original``.
            - ``errors``: with ``y``, each output's ``rmse`` and ``mae``, ``accuracy``, or a
              ranker's ``ndcg@10``.
            - ``top_k``: ``k``, ``largest``, ``n_groups``, ``max_disagreement``, ``disagreement``,
              ``disagreement_interval``, ``mean_members``, ``seconds_per_row``, and ``speed_up``
              over scoring every row.
        """
        values = to_json_values(self._findings, self._advice, self._title)
        return values | {"importance": deepcopy(self._importance)}

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page. It needs Matplotlib.

        Parameters
        ----------
        path : str or path-like
            The file to write. If writing fails, any existing file is left unchanged.
        """
        page = render(self._findings, self._advice, self._title, self._importance)
        with replacing(path) as file:
            file.write(page.encode("utf-8", "backslashreplace"))

    def plot_disagreement(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each setting's changed labels against its speed.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. By default, on a new figure.

        Returns
        -------
        matplotlib Axes
        """
        return self._plot(plots.draw_disagreement, ax)

    def plot_accuracy(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each setting's change in accuracy against its speed. It needs true labels.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. By default, on a new figure.

        Returns
        -------
        matplotlib Axes
        """
        if self._settings().own.accuracy is None:
            raise ValueError(
                "Accuracy needs true labels. Make the report with Report(model, X, y)."
            )
        return self._plot(plots.draw_accuracy, ax)

    def plot_work(self, ax: "Axes | None" = None) -> "Axes":
        """Draw how many members ran for each row, or which stage of a cascade answered.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. By default, on a new figure.

        Returns
        -------
        matplotlib Axes
        """
        return self._plot(plots.draw_work, ax)

    def plot_classes(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the share of changed labels for the classes where it is highest.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. By default, on a new figure.

        Returns
        -------
        matplotlib Axes
        """
        return self._plot(plots.draw_classes, ax)

    def plot_curve(self, ax: "Axes | None" = None) -> "Axes":
        """Draw a cascade's complexity, accuracy and performance indices.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. By default, on a new figure.

        Returns
        -------
        matplotlib Axes
        """
        if self._settings().curve is None:
            raise ValueError(
                "There is no curve. It needs a cascade with an early stage, and either true "
                "labels or a fit that compared thresholds."
            )
        return self._plot(plots.draw_curve, ax)

    def _settings(self) -> Findings:
        if isinstance(self._findings, Figures):
            raise ValueError(
                f"This {self._findings.task} has no settings to compare, so there is no plot. "
                "to_dict() gives what was measured."
            )
        return self._findings

    def _plot(self, draw: Callable[[Findings, "Axes"], None], ax: "Axes | None") -> "Axes":
        findings = self._settings()
        if ax is None:
            plots.require_matplotlib()
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        draw(findings, ax)
        return ax

    def _pack(self, attributes: Record) -> Record:
        parts = {"_findings": self._findings.to_record(), "_advice": self._advice._asdict()}
        return attributes | parts

    def _unpack(self, record: Record, version: int) -> Record:
        if version == 0:
            record = report_from_old_pickle(record)
        found = record["_findings"]
        findings = Figures(**found) if "task" in found else Findings.from_record(found)
        parts = {"_findings": findings, "_advice": Advice(**record["_advice"])}
        return {"_importance": None} | record | parts  # Older pickles have no importance.

    def __repr__(self) -> str:
        return f"<earlyvote.Report: {self.recommendation}>"


def _fitted(model: "Predictor | BaseEstimator") -> Any:
    """Return the fitted predictor or cascade that ``model`` is or wraps."""
    if isinstance(model, Predictor):
        return model
    # These import scikit-learn, which a report on a predictor does not need.
    from sklearn.utils.validation import check_is_fitted

    from earlyvote.estimators.cascade import CascadeClassifier
    from earlyvote.estimators.early_vote import Wrapper
    from earlyvote.estimators.knn import TwoStageKNNClassifier

    if isinstance(model, Wrapper):
        return model._fitted()
    if isinstance(model, TwoStageKNNClassifier | CascadeClassifier):
        check_is_fitted(model, "thresholds_" if hasattr(model, "stages") else "summary_")
        return model
    raise TypeError(
        f"Cannot report on a {type(model).__name__}. Pass the result of earlyvote.accelerate or "
        "earlyvote.load, an EarlyVoteClassifier, an EarlyVoteRegressor or a cascade."
    )


def _ask_original(
    model: "Predictor | BaseEstimator", original: object, X: RowsLike, notes: list[str]
) -> _OriginalRun | None:
    """Run the original model on X. Return None if there is none to run.

    If a wrapper's own original refuses the rows, add a note to ``notes`` and return None.
    """
    if original is None and not hasattr(model, "estimator_"):
        return None
    from earlyvote.importers.originals import Original  # It imports scikit-learn.

    predictor = getattr(model, "predictor_", model)
    if not isinstance(predictor, Predictor):
        raise TypeError("original is for an accelerated model. A cascade has none.")
    try:
        estimator = cast("BaseEstimator", model).estimator_ if original is None else original
        opened = Original(estimator, model_of(predictor))
        return _OriginalRun(opened, opened.answers(X))
    # earlyvote accepts some rows that the original refuses.
    except (TypeError, ValueError) as error:
        if original is not None:
            raise
        notes.append(
            f"The original refused these rows ({type(error.__cause__ or error).__name__})."
        )
        return None


@waiting_for_kernels()
def _measure(
    model: Any,
    X: RowsLike,
    truth: NDArray[Any] | None,
    groups: NDArray[np.intp] | None,
    asked: _OriginalRun | None,
    notes: list[str],
) -> Findings | Figures:
    if not isinstance(model, Predictor):
        from earlyvote.tools.report.cascades import compare_cascade  # It imports scikit-learn.

        comparison = compare_cascade(model, X)
    elif model_of(model).scorer.kind == "staged":
        from earlyvote.tools.report.stages import compare_stages  # It imports scikit-learn.

        comparison = compare_stages(model, X)
    elif model_of(model).can_stop and top_k_of(model) is None:
        comparison = compare_ensemble(model, X)
    else:
        return measure_figures(model, X, truth, groups, asked and asked.original, notes)
    labels = None if truth is None else truth[:, 0]
    findings = measure(comparison, labels, notes, model, asked and asked.answers)
    if comparison.kind == "learned stage":  # Its baseline is the original.
        speed_up = None if findings.own.is_exact else findings.own.speed_up
    else:
        speed_up = asked and _speed_over(asked.original, model, X)
    return replace(findings, over_original=speed_up)


def _speed_over(original: "Original", model: Predictor, X: RowsLike) -> float:
    model.predict(X)  # Warm up. The original has already run once.
    calls = [partial(model.predict, X), partial(original.answers, X)]
    seconds, original_seconds = median_seconds(calls)
    return original_seconds / seconds
