"""The results of `Predictor.explain`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.support.arguments import check_integer, is_integer
from earlyvote.support.pickling import public


@public
@dataclass(frozen=True, eq=False)
class Reasons:
    """Each row's strongest reasons, the strongest first. `Explanation.top` returns one.

    ``reasons[i]`` is row i's list of ``(name, value)`` pairs, and iterating gives each row's. A
    feature is a reason only if it pushes the score in the direction that was asked for, so a row
    may have fewer than k. The arrays are then padded with -1, NaN and None.

    Attributes
    ----------
    indices : ndarray of shape (n_rows, k)
        Each reason's place in ``feature_names``.
    values : ndarray of shape (n_rows, k)
        Each reason's SHAP value.
    feature_names : tuple of str
        As in the `Explanation`.
    """

    indices: NDArray[np.intp]
    values: NDArray[np.float64]
    feature_names: tuple[str, ...]

    @property
    def names(self) -> NDArray[np.object_]:
        """Each reason's name, of shape (n_rows, k)."""
        return np.array([*self.feature_names, None], object)[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: int) -> list[tuple[str, float]]:
        if not is_integer(row):
            raise TypeError(f"Reasons takes one row's number; got {row!r}. Slice its arrays.")
        pairs = zip(self.indices[row].tolist(), self.values[row].tolist(), strict=True)
        return [(self.feature_names[index], value) for index, value in pairs if index >= 0]

    def __iter__(self) -> Iterator[list[tuple[str, float]]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        shown = [repr(self[row]) for row in range(min(len(self), 5))]
        rest = [f"and {len(self) - 5:,} more rows"] * (len(self) > 5)
        return f"<earlyvote.Reasons: {', '.join(shown + rest)}>"


@public
@dataclass(frozen=True, eq=False)
class Explanation:
    """Exact SHAP values. A row's values and its base value sum to its score.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_features), or (n_rows, n_features, n_scores)
        What each feature adds to each row's score.
    base_values : ndarray of shape (n_rows,), or (n_rows, n_scores)
        The mean score, over the training data or the background. It is the same in every row.
    feature_names : tuple of str
        The columns that the model was fitted on, then any that a pipeline makes from several.
        Unnamed columns are called "x0", "x1" and so on.
    class_indices : ndarray of shape (n_rows,), or None
        Where each class has a score: the place in ``classes_`` of each row's predicted label.
    """

    values: NDArray[np.float64]
    base_values: NDArray[np.float64]
    feature_names: tuple[str, ...]
    class_indices: NDArray[np.intp] | None = None

    def top(self, k: int = 3, *, largest: bool = True, output: int | None = None) -> Reasons:
        """Return, for each row, the features that push its score up most.

        Parameters
        ----------
        k : int, default=3
            The most reasons for each row. Of two equal values, the earlier feature comes first.
        largest : bool, default=True
            False gives the features that push the score down most.
        output : int, optional
            With several scores, the index of the one to use. By default, each row's predicted
            class. A model with several outputs has no default.

        Returns
        -------
        Reasons
        """
        k, values = check_integer("k", k, 1), self._one_score(output)
        order = (-values if largest else values).argsort(axis=1, kind="stable")[:, :k]
        found = values[np.arange(len(values))[:, None], order]
        indices, is_reason = order.copy(), found > 0 if largest else found < 0
        if np.count_nonzero(is_reason) < is_reason.size:
            indices[~is_reason], found[~is_reason] = -1, np.nan
        if (n_absent := k - values.shape[1]) > 0:
            indices = np.pad(indices, [(0, 0), (0, n_absent)], constant_values=-1)
            found = np.pad(found, [(0, 0), (0, n_absent)], constant_values=np.nan)
        return Reasons(indices, found, self.feature_names)

    def _one_score(self, output: int | None) -> NDArray[np.float64]:
        values = self.values
        n_scores = values.shape[2] if values.ndim == 3 else 1
        if output is not None and not (is_integer(output) and 0 <= output < n_scores):
            raise ValueError(
                f"output must be the index of a score, and this explanation has {n_scores}; got "
                f"{output!r}."
            )
        if values.ndim == 2:
            return values
        if output is not None:
            return values[:, :, output]
        if self.class_indices is None:
            raise ValueError(
                f"This model has {n_scores} scores, and predicts no single class. Say which score "
                "to give reasons for, as in top(3, output=0)."
            )
        return values[np.arange(len(values)), :, self.class_indices]

    def to_shap(self, X: Any = None) -> Any:
        """Return a ``shap.Explanation``, for shap's plots. It needs the package shap.

        Parameters
        ----------
        X : array, data frame, dict or list of rows, optional
            The rows that were explained, so that plots can show their cells and colour by them.

        Returns
        -------
        shap.Explanation
        """
        try:
            import shap
        except ImportError as error:
            raise ImportError("to_shap needs the package shap. Run: pip install shap") from error
        data = None if X is None else self._cells(X)
        return shap.Explanation(
            self.values, self.base_values, data, feature_names=list(self.feature_names)
        )

    def _cells(self, X: Any) -> NDArray[Any]:
        """Return (n_rows, n_features). A feature that ``X`` does not hold is NaN."""
        import pandas  # shap needs it too.

        X = [X] if isinstance(X, dict) else X.toarray() if hasattr(X, "toarray") else X
        frame = X.to_pandas() if hasattr(X, "to_pandas") else pandas.DataFrame(X)
        if len(frame) != len(self.values):
            raise ValueError(f"X has {len(frame)} rows, but {len(self.values)} were explained.")
        names, frame = list(self.feature_names), frame.rename(columns=str)
        # LightGBM turns the spaces in a name into underscores.
        frame.columns = [name if name in names else name.replace(" ", "_") for name in frame]
        if frame.columns.isin(names).any():
            frame = frame.reindex(columns=names)
        else:
            frame = frame.set_axis(range(frame.shape[1]), axis=1).reindex(columns=range(len(names)))
        return np.asarray(frame.to_numpy())
