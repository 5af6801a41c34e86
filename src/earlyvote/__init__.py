"""Make trained classifiers predict many times faster: ``fast = earlyvote.accelerate(model)``."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from earlyvote.cascade.classifier import CascadeClassifier
    from earlyvote.cascade.display import TradeOffDisplay
    from earlyvote.cascade.indices import (
        accuracy_index,
        complexity_index,
        efficiency_ratio,
        performance_index,
    )
    from earlyvote.cascade.knn import TwoStageKNNClassifier
    from earlyvote.estimator import EarlyVoteClassifier
    from earlyvote.members.polls import apoll, poll
    from earlyvote.predictor import Predictor, accelerate
    from earlyvote.report.report import Report
    from earlyvote.rules.agreement import agreement_probability
    from earlyvote.rules.table import StoppingTable
    from earlyvote.saving.files import load
    from earlyvote.selection.ifn import InfoFuzzyNetwork
    from earlyvote.selection.ifn_relief import IFNRelief
    from earlyvote.selection.relief import Relief

__version__ = "0.1.0"
__all__ = [
    "CascadeClassifier",
    "EarlyVoteClassifier",
    "IFNRelief",
    "InfoFuzzyNetwork",
    "Predictor",
    "Relief",
    "Report",
    "StoppingTable",
    "TradeOffDisplay",
    "TwoStageKNNClassifier",
    "accelerate",
    "accuracy_index",
    "agreement_probability",
    "apoll",
    "complexity_index",
    "efficiency_ratio",
    "load",
    "performance_index",
    "poll",
]

# Numba and scikit-learn are slow to import, so each name is fetched when first touched.
_HOMES = {
    "CascadeClassifier": "cascade.classifier",
    "EarlyVoteClassifier": "estimator",
    "IFNRelief": "selection.ifn_relief",
    "InfoFuzzyNetwork": "selection.ifn",
    "Predictor": "predictor",
    "Relief": "selection.relief",
    "Report": "report.report",
    "StoppingTable": "rules.table",
    "TradeOffDisplay": "cascade.display",
    "TwoStageKNNClassifier": "cascade.knn",
    "accelerate": "predictor",
    "accuracy_index": "cascade.indices",
    "agreement_probability": "rules.agreement",
    "apoll": "members.polls",
    "complexity_index": "cascade.indices",
    "efficiency_ratio": "cascade.indices",
    "load": "saving.files",
    "performance_index": "cascade.indices",
    "poll": "members.polls",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'earlyvote' has no attribute {name!r}")
    globals()[name] = value = getattr(_import_module(f"earlyvote.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
