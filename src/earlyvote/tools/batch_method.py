"""A model's method as another system calls it: a batch at a time, with a declared result type."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.names import stored_by_position
from earlyvote.inputs.schema import UNKNOWN, UNUSED, ColumnSpec
from earlyvote.predictor import Predictor
from earlyvote.tools import facts
from earlyvote.tools.explaining import FeatureNames, made_distinct, require_explainer

Method = Literal["predict", "predict_proba", "explain"]


class BatchMethod:
    """The columns that a model's method takes, and the form of its result."""

    no_answers: NDArray[Any]
    """The result for zero rows, which gives the dtype and width of every result."""
    names: NDArray[Any]
    """The name of each column of the result. For ``explain``, the name of each score."""
    labels: NDArray[Any] | None
    """Every label that the result can hold, or None if it holds numbers."""

    def __init__(self, model: Any, method: Method) -> None:
        name = type(model).__name__
        if not (hasattr(type(model), "decide") or hasattr(type(model), "audit")):
            raise TypeError(
                f"Cannot predict with a {name}. Pass the result of earlyvote.accelerate or "
                "earlyvote.load, an EarlyVoteClassifier, an EarlyVoteRegressor or a cascade."
            )
        model = unwrapped(model)
        if not (isinstance(model, Predictor) or hasattr(model, "classes_")):
            raise ValueError(f"This {name} is not fitted yet. Call its fit first.")
        if method == "predict":
            names, labels = zip(*facts.outputs_of(model), strict=True)
            self.names, self.no_answers = np.array(names), facts.no_answers(model)
            self.labels = None if labels[0] is None else np.concatenate(labels)
        elif method == "explain":
            explainer = require_explainer(model)
            n_scores, self.labels = explainer.n_scores, None
            self.names = np.asarray(model.classes_ if explainer.has_classes else range(n_scores))
            self._features = FeatureNames(model)
            # The base value follows the features, as in LightGBM's and XGBoost's contributions.
            shape = 0, len(explainer.feature_names) + 1, n_scores
            self.no_answers = np.empty(shape if n_scores > 1 else shape[:2])
        elif cause := facts.why_no_probabilities(model):
            raise TypeError(f"{cause} It has no predict_proba, so use predict.")
        else:
            self.names, self.labels = facts.probability_labels(model), None
            self.no_answers = np.empty((0, len(self.names)))
        self.wanted, self.method = facts.wanted_columns(model), method

    def specs_of(self, names: Sequence[Hashable]) -> list[ColumnSpec]:
        """Return the model's spec for each of a frame's columns."""
        by_name = {spec.name: spec for spec in self.wanted if spec.name is not None}
        if by_name and by_name.keys() <= set(names):
            return [by_name.get(name, UNUSED) for name in names]  # type: ignore[call-overload]
        in_order = self.wanted if len(self.wanted) == len(names) else [UNKNOWN] * len(names)
        return [by_name.get(n, spec) for n, spec in zip(names, in_order, strict=True)]  # type: ignore[call-overload]

    def field_names(self, columns: Sequence[Hashable]) -> list[str]:
        """Name the second axis of ``explain``'s result, for a table with these input columns."""
        return made_distinct([*self._features.in_table(columns), "base_value"])

    def call(self, model: Any, rows: Any) -> NDArray[Any]:
        """Return the model's answers as one array, with the width of `no_answers`."""
        if self.method == "explain":
            why = model.explain(rows)
            return np.concatenate([why.values, why.base_values[:, None]], axis=1)
        answers = facts.as_array(getattr(model, self.method)(rows))
        if self.method == "predict":  # CatBoost's labels may have shape (n_rows, 1).
            return answers.reshape(len(answers), *self.no_answers.shape[1:])
        return answers.astype(np.float64, copy=False)


def unwrapped(model: Any) -> Any:
    """Return an estimator's predictor, without the original beside it, or else the model itself."""
    return getattr(model, "predictor_", model)


def list_columns(given: object) -> list[str]:
    """Check the user's ``columns`` argument, and return it as a list."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of column names; got {given!r}.")
    return names


def choose_columns(
    wanted: list[ColumnSpec], present: list[str], given: object, subject: str = "data"
) -> list[str]:
    """Name the model's input columns, in order, as a table with the columns ``present`` does.

    ``given`` is the user's ``columns`` argument, and ``subject`` is what errors call the table.
    """
    # LightGBM stores a name's spaces as underscores.
    spellings = {stored_by_position(name): name for name in present} | {n: n for n in present}
    known = [spellings.get(spec.name, spec.name) for spec in wanted if spec.name is not None]
    names = known or present
    if given is not None:
        names = list_columns(given)
        if known and names != known:
            raise ValueError(
                f"The model was fitted on named columns, beginning {known[:5]}, and finds them "
                "itself. Leave columns out, and give the frame's columns those names."
            )
    if wanted and len(wanted) != len(names):
        raise ValueError(
            f"The model takes {len(wanted)} columns, but would get {len(names)}. Name its input, "
            "in order, with columns=[...]."
        )
    unused = {column.name for column in wanted if column.kind == "unused"}
    if absent := [name for name in names if name not in present and name not in unused]:
        raise ValueError(
            f"{subject} lacks {len(absent)} of the columns to predict from, such as {absent[:5]}. "
            f"Its first columns are {present[:5]}. Add or rename them."
        )
    return names
