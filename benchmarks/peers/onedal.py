"""oneDAL cannot load a multi-class forest, so it fits its own with the same settings and rows."""

import copy
from collections.abc import Callable

import daal4py
import numpy as np
from sklearnex.ensemble import RandomForestClassifier

_SETTINGS = "n_estimators", "max_depth", "min_samples_leaf", "random_state"


def fit(like, X: np.ndarray, y: np.ndarray) -> RandomForestClassifier:
    model = RandomForestClassifier(**{name: getattr(like, name) for name in _SETTINGS}).fit(X, y)
    if not hasattr(model, "_onedal_estimator"):
        raise RuntimeError("scikit-learn-intelex fell back to scikit-learn, so this is not oneDAL.")
    return model


def forest(model: RandomForestClassifier, n_threads: int) -> Callable:
    model = copy.copy(model)
    model.n_jobs = n_threads
    return model.predict


def boosted(model) -> Callable:
    """It does load boosted models."""
    daal4py.daalinit(1)
    booster = model.get_booster() if hasattr(model, "get_booster") else model.booster_
    return daal4py.mb.convert_model(booster).predict
