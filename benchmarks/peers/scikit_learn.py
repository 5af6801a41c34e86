import copy
from collections.abc import Callable

from sklearn.ensemble import RandomForestClassifier


def forest(model: RandomForestClassifier, n_threads: int) -> Callable:
    return copy.copy(model).set_params(n_jobs=n_threads).predict
