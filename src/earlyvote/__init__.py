"""Make trained classifiers predict many times faster: ``fast = earlyvote.accelerate(model)``."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from earlyvote.estimator import EarlyVoteClassifier
    from earlyvote.members.polls import apoll, poll
    from earlyvote.predictor import Predictor, accelerate
    from earlyvote.rules.agreement import agreement_probability
    from earlyvote.rules.table import StoppingTable

__version__ = "0.1.0"
__all__ = [
    "EarlyVoteClassifier",
    "Predictor",
    "StoppingTable",
    "accelerate",
    "agreement_probability",
    "apoll",
    "poll",
]

# Numba and scikit-learn are slow to import, so each name is fetched when first touched.
_HOMES = {
    "EarlyVoteClassifier": "estimator",
    "Predictor": "predictor",
    "StoppingTable": "rules.table",
    "accelerate": "predictor",
    "agreement_probability": "rules.agreement",
    "apoll": "members.polls",
    "poll": "members.polls",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'earlyvote' has no attribute {name!r}")
    globals()[name] = value = getattr(_import_module(f"earlyvote.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
