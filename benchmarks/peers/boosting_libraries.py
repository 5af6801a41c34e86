"""XGBoost and LightGBM themselves, below their scikit-learn wrappers, which only add checks."""

from collections.abc import Callable

import numpy as np
from xgboost import XGBClassifier


def to_labels(scores: np.ndarray, cut: float = 0.0) -> np.ndarray:
    scores = scores.reshape(len(scores), -1)
    return scores[:, 0] > cut if scores.shape[1] == 1 else scores.argmax(axis=1)


def own(model, **options) -> Callable:
    if isinstance(model, XGBClassifier):
        booster = model.get_booster().copy()
        booster.set_param({"nthread": 1})
        return lambda X: to_labels(booster.inplace_predict(X, predict_type="margin"))
    return lambda X: to_labels(model.booster_.predict(X, raw_score=True, num_threads=1, **options))


def early_stopping(model, X: np.ndarray, disagreement: float) -> Callable:
    """Give LightGBM's `pred_early_stop` its boldest margin, in hindsight, for that disagreement."""
    full, low, high = own(model)(X), 0.0, 30.0

    def stopping_at(margin: float) -> Callable:
        return own(
            model, pred_early_stop=True, pred_early_stop_freq=1, pred_early_stop_margin=margin
        )

    for _ in range(10):
        middle = (low + high) / 2
        is_safe = np.mean(stopping_at(middle)(X) != full) <= disagreement
        low, high = (low, middle) if is_safe else (middle, high)
    return stopping_at(high)
