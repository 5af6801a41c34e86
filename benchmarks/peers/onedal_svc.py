"""oneDAL cannot load a support vector machine, so it fits its own with the same settings."""

from collections.abc import Callable

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearnex.svm import SVC


def predictor(like: Pipeline, X: np.ndarray, y: np.ndarray) -> Callable:
    svc = SVC(**like[-1].get_params())
    svc.n_jobs = 1
    model = Pipeline([*clone(like[:-1]).steps, ("svc", svc)]).fit(X, y)
    if not hasattr(svc, "_onedal_estimator"):
        raise RuntimeError("scikit-learn-intelex fell back to scikit-learn, so this is not oneDAL.")
    return model.predict
