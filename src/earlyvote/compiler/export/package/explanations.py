"""SHAP values from an exported model's shared library."""

import sys
from collections.abc import Mapping
from typing import Any

from .library import Library


class Explanation:
    """Exact SHAP values. A row's values and its base value sum to its score.

    Attributes
    ----------
    values : (n_rows, n_features), or (n_rows, n_features, n_scores)
        What each feature adds to each row's score, as lists or as a NumPy array.
    base_values : (n_rows,), or (n_rows, n_scores)
        The mean score over the training data. It is the same in every row.
    feature_names : tuple of str
        The columns that the model was fitted on, then any that a pipeline makes from several.
    class_indices : (n_rows,), or None
        Where each class has a score: the place in ``classes`` of each row's predicted label.
    """

    def __init__(
        self, values: Any, base_values: Any, feature_names: tuple[str, ...], class_indices: Any
    ) -> None:
        self.values, self.base_values = values, base_values
        self.feature_names, self.class_indices = feature_names, class_indices

    def top(
        self, k: int = 3, *, largest: bool = True, output: int | None = None
    ) -> list[list[tuple[str, float]]]:
        """Return, for each row, up to k ``(name, value)`` pairs that push its score up most.

        With ``largest=False``, they push it down most. ``output`` is the index of one of several
        scores. By default, it is each row's predicted class.
        """
        if isinstance(k, bool) or not hasattr(k, "__index__") or k < 1:
            raise ValueError(f"k must be an integer of at least 1; got {k!r}.")
        rows = self.values if isinstance(self.values, list) else self.values.tolist()
        sign, reasons = 1 if largest else -1, []
        for place, row in enumerate(rows):
            pairs = zip(self.feature_names, self._one_score(row, place, output), strict=True)
            pushing = [pair for pair in pairs if sign * pair[1] > 0]
            reasons.append(sorted(pushing, key=lambda pair: -sign * pair[1])[:k])
        return reasons

    def _one_score(self, row: list[Any], place: int, output: int | None) -> list[float]:
        n_scores = len(row[0]) if isinstance(row[0], list) else 1
        if output is not None and output not in range(n_scores):
            raise ValueError(
                f"output must be the index of a score, and this explanation has {n_scores}; got "
                f"{output!r}."
            )
        if n_scores == 1:
            return row
        if output is None and self.class_indices is None:
            raise ValueError(
                f"This model has {n_scores} scores, and predicts no single class. Say which score "
                "to give reasons for, as in top(3, output=0)."
            )
        score = self.class_indices[place] if output is None else output
        return [values[score] for values in row]

    def __repr__(self) -> str:
        return f"<Explanation: {len(self.values)} rows, {len(self.feature_names)} features>"


def explain(library: Library, X: Any) -> Explanation:
    about = library.description["explanation"]
    names, base = tuple(about["feature_names"]), about["base_values"]
    values, *predicted = library.run_each(["explain", *["predict"] * about["has_classes"]], X)
    if type(values) is list:
        values = _split(values if len(base) == 1 else _split(values, len(base)), len(names))
        base_values: Any = [base[0] if len(base) == 1 else list(base) for _ in values]
        classes = list(map(int, predicted[0])) if predicted else None
    else:
        last_axis = (len(base),) * (len(base) > 1)
        values = values.reshape(-1, len(names), *last_axis)
        base_values = sys.modules["numpy"].full((len(values), *last_axis), base)
        classes = predicted[0].astype(int) if predicted else None
    names = _as_spelled_in(X, names) if library.description["respells"] else names
    return Explanation(values, base_values, names, classes)


def _split(items: list[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _as_spelled_in(X: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Restore the spaces that LightGBM stored as underscores, from the names that ``X`` has."""
    given = X[0] if isinstance(X, list | tuple) and X else X
    if not isinstance(given, Mapping):
        is_pyarrow = type(X).__module__.startswith("pyarrow") and hasattr(X, "schema")
        given = X.schema.names if is_pyarrow else getattr(X, "columns", ())
    texts = {own for own in given if isinstance(own, str)}
    spaced = {own.replace(" ", "_"): own for own in texts if " " in own}
    return tuple(name if name in texts else spaced.get(name, name) for name in names)
