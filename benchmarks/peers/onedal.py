"""oneDAL cannot load a multi-class forest, so it fits its own with the same settings and rows."""

import copy
from collections.abc import Callable

import daal4py
import numpy as np
from sklearnex.ensemble import RandomForestClassifier


def fit(n_trees: int, X: np.ndarray, y: np.ndarray) -> RandomForestClassifier:
    model = RandomForestClassifier(n_trees, random_state=0).fit(X, y)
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
