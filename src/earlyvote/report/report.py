"""`Report`: a model's speed and risk on a user's own rows."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from earlyvote.aliases import PathLike, RowsLike
from earlyvote.arguments import check_integer
from earlyvote.atomic import replacing
from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.predictor import Predictor
from earlyvote.report import plots
from earlyvote.report.advice import advise
from earlyvote.report.comparison import Comparison
from earlyvote.report.ensembles import compare_ensemble
from earlyvote.report.findings import Findings, measure
from earlyvote.report.page import render
from earlyvote.report.plain import to_plain
from earlyvote.report.truth import read_truth

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from sklearn.base import BaseEstimator


class Report:
    """Measure what a model gains in speed and risks in labels, beside its other settings.

    The baseline is every member, or a cascade's last stage, so the original model is not needed.

    Parameters
    ----------
    model : Predictor, EarlyVoteClassifier, TwoStageKNNClassifier or CascadeClassifier
        Fitted. It is not changed.
    X : array-like or data frame
        Rows, as for the model's ``predict``. They must not have trained or calibrated it.
    y : array-like of shape (n_rows,), optional
        The true labels, to measure accuracy too.
    title : str, optional
        The page's heading.
    max_rows : int or None, default=20_000
        From more rows than this, one seeded sample is taken.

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
        title: str | None = None,
        max_rows: int | None = 20_000,
    ) -> None:
        if not (title is None or isinstance(title, str)):
            raise TypeError(f"title must be text or None; got {title!r}.")
        compare, X = _choose_comparison(model), read_items(X)
        if (n_rows := count_items(X)) == 0:
            raise ValueError("X has no rows, so there is nothing to report on.")
        truth, notes = (None, []) if y is None else read_truth(y, n_rows, model.classes_)
        if max_rows is not None and check_integer("max_rows", max_rows, 1, "None") < n_rows:
            sample = np.sort(np.random.default_rng(0).choice(n_rows, max_rows, replace=False))
            X, truth = pick_items(X, sample), None if truth is None else truth[sample]
            notes.append(f"The rows are a random sample of the {n_rows:,} that were given.")
        try:
            comparison = compare(X)
        except ValueError as error:
            if count_items(X) == n_rows or "row " not in str(error):
                raise
            raise ValueError(
                f"{error} (Rows are counted within a sample of {max_rows:,}. The model's predict "
                "on all of X gives the true place.)"
            ) from error
        self._title = title or "earlyvote report"
        self._findings = measure(comparison, truth, notes, model)
        self._advice = advise(self._findings)

    @property
    def recommendation(self) -> str:
        """What to do, and why, in a few plain sentences."""
        return self._advice.text

    def to_dict(self) -> dict[str, Any]:
        """Give everything that the page shows, as values that ``json.dumps`` takes."""
        return to_plain(self._findings, self._advice, self._title)

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page. It needs Matplotlib.

        Parameters
        ----------
        path : str or path-like
            The file to write. A failure leaves any old one whole.
        """
        page = render(self._findings, self._advice, self._title)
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
        if self._findings.own.accuracy is None:
            raise ValueError(
                "Accuracy needs true labels. Make the report with Report(model, X, y)."
            )
        return self._plot(plots.draw_accuracy, ax)

    def plot_work(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the members that rows asked, or the stages that answered.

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
        """Draw the share of changed labels in the most changed classes.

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
        if self._findings.curve is None:
            raise ValueError(
                "There is no curve. It needs a cascade with an early stage, and either true "
                "labels or a fit that compared thresholds."
            )
        return self._plot(plots.draw_curve, ax)

    def _plot(self, draw: Callable[[Findings, "Axes"], None], ax: "Axes | None") -> "Axes":
        if ax is None:
            ax = plots.import_matplotlib("pyplot").subplots(layout="constrained")[1]
        draw(self._findings, ax)
        return ax

    def __repr__(self) -> str:
        return f"<earlyvote.Report: {self.recommendation}>"


def _choose_comparison(model: "Predictor | BaseEstimator") -> Callable[[RowsLike], Comparison]:
    """Import scikit-learn only for a model that has brought it in already."""
    if isinstance(model, Predictor):
        return partial(compare_ensemble, model)
    if is_instance(model, "earlyvote.estimator", "EarlyVoteClassifier"):
        return partial(compare_ensemble, model._fitted())
    if is_instance(model, "earlyvote.cascade.knn", "TwoStageKNNClassifier") or is_instance(
        model, "earlyvote.cascade.classifier", "CascadeClassifier"
    ):
        from sklearn.utils.validation import check_is_fitted

        from earlyvote.report.cascades import compare_cascade

        check_is_fitted(model, "thresholds_" if hasattr(model, "stages") else "summary_")
        return partial(compare_cascade, model)
    raise TypeError(
        f"Cannot report on a {type(model).__name__}. Pass the result of earlyvote.accelerate or "
        "earlyvote.load, an EarlyVoteClassifier, a TwoStageKNNClassifier or a CascadeClassifier."
    )
