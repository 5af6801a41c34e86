"""``earlyvote predict --reasons``: the columns that give each row's strongest reasons."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from earlyvote.predictor import explainer_of
from earlyvote.tools.cli.parser import UsageError
from earlyvote.tools.explaining import FeatureNames, why_no_explanations

_BLOCK_VALUES = 1 << 20
"""The most SHAP values that are held at once."""


class ReasonColumns:
    """Computes a name and a value for each reason. Both are null where a row has too few."""

    def __init__(self, model: Any, given: Namespace) -> None:
        if given.base_margin:
            raise UsageError("--reasons cannot be combined with --base-margin.")
        if cause := why_no_explanations(model):
            raise UsageError(f"{cause} Or leave --reasons out.")
        explainer = explainer_of(model)
        n_features, n_scores = len(explainer.feature_names), explainer.n_scores
        self._model, self._largest = model, given.largest is not False
        self._k = min(given.reasons, n_features)
        self._block_rows = max(_BLOCK_VALUES // (n_features * n_scores), 1)
        self._features = FeatureNames(model)
        # Several outputs each have their own reasons. Several classes have the predicted class's.
        self._outputs: Sequence[int | None] = (
            [None] if n_scores == 1 or explainer.has_classes else range(n_scores)
        )
        self.no_rows: dict[str, Any] = {}
        for output in self._outputs:
            for rank in range(1, self._k + 1):
                name = f"reason_{rank}" if output is None else f"reason_{output}_{rank}"
                self.no_rows[name] = pa.array([], pa.string())
                self.no_rows[f"{name}_value"] = pa.array([], pa.float64())

    def columns(self, call: Callable[[Callable[..., Any]], Any], names: list[str]) -> list[Any]:
        """Return one chunk's columns. ``call`` runs a function on its rows, of these ``names``."""
        features = pa.array(self._features.in_table(names), pa.string())
        columns: list[Any] = []
        for indices, values in zip(*call(self._find), strict=True):
            absent = indices < 0
            columns += features.take(pa.array(indices, mask=absent)), pa.array(values, mask=absent)
        return columns

    def _find(self, X: Any) -> tuple[Any, Any]:
        """Return the reasons' feature indices and values, each of shape (n_reasons, n_rows)."""
        shape = len(self._outputs), self._k, X.shape[0]
        indices, values = np.empty(shape, np.intp), np.empty(shape)
        for start in range(0, shape[2], self._block_rows):
            block = slice(start, start + self._block_rows)
            why = self._model.explain(getattr(X, "iloc", X)[block])
            for place, output in enumerate(self._outputs):
                top = why.top(self._k, largest=self._largest, output=output)
                indices[place, :, block], values[place, :, block] = top.indices.T, top.values.T
        return np.concatenate(indices), np.concatenate(values)
