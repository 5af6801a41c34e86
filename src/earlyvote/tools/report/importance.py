"""Which columns matter: each feature's mean absolute SHAP value, on a sample of a report's rows."""

from typing import Any, TypedDict

import numpy as np

from earlyvote.inputs.containers import is_on_gpu
from earlyvote.inputs.items import count_items, pick_items
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.predictor import explainer_of, model_of
from earlyvote.support.aliases import RowsLike
from earlyvote.tools.explaining import why_no_explanations
from earlyvote.tools.report.groups import draw_sample

# A large model gets fewer rows, since time goes with its nodes, and memory with its values.
_FEWEST_ROWS, _MOST_ROWS = 20, 500
_MOST_NODE_VISITS, _MOST_VALUES = 50_000_000, 1 << 22


class ColumnImportance(TypedDict):
    name: str
    mean_abs_shap: float
    """The mean over the rows, and over the scores if there are several."""


class Importance(TypedDict):
    n_rows: int
    columns: list[ColumnImportance]
    """Every feature, the most important first."""


def measure_importance(model: Any, X: RowsLike) -> Importance | None:
    """Return None if the model cannot be explained on these rows."""
    if why_no_explanations(model) or is_on_gpu(X):
        return None
    explainer, scorer, n_rows = explainer_of(model), model_of(model).scorer, count_items(X)
    assert isinstance(scorer, TreeScorer)
    n_features = len(explainer.feature_names)
    affordable = min(
        _MOST_NODE_VISITS // max(len(scorer.trees.feature), 1),
        _MOST_VALUES // (n_features * explainer.n_scores),
    )
    n_kept = min(n_rows, _MOST_ROWS, max(affordable, _FEWEST_ROWS))
    rows = X if n_kept == n_rows else pick_items(X, draw_sample(n_rows, n_kept, None)[0])
    why = model.explain(rows)
    sizes = np.abs(why.values).reshape(n_kept, n_features, -1).mean(axis=(0, 2))
    names = why.feature_names
    columns = [
        ColumnImportance(name=names[place], mean_abs_shap=float(sizes[place]))
        for place in np.argsort(-sizes, kind="stable")
    ]
    return Importance(n_rows=n_kept, columns=columns)
