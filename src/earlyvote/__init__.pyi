# The public names. `__init__.py` reads this file, and imports each name on first use.
from .acceleration import accelerate
from .calibration.audit import Audit
from .calibration.online_status import OnlineStatus
from .estimators.cascade import CascadeClassifier
from .estimators.early_vote import EarlyVoteClassifier, EarlyVoteRegressor
from .estimators.knn import TwoStageKNNClassifier
from .loading import load
from .model.explanation import Explanation, Reasons
from .model.rules.agreement import agreement_probability
from .model.rules.rule import ClassChanges, Rule
from .model.rules.table import StoppingTable
from .online_predictor import OnlinePredictor, online
from .predictor import Predictor
from .runtime.members.polls import PollResult, apoll, poll
from .runtime.ranking import TopK
from .runtime.runner import Decision
from .tools.report.report import Report
from .training.cascades.display import TradeOffDisplay
from .training.cascades.indices import (
    accuracy_index,
    complexity_index,
    efficiency_ratio,
    performance_index,
)
from .training.cascades.trade_off import CascadeDecision, TradeOff
from .training.selection.ifn import InfoFuzzyNetwork
from .training.selection.ifn_relief import IFNRelief
from .training.selection.relief import Relief

__version__: str
__all__ = [
    "Audit",
    "CascadeClassifier",
    "CascadeDecision",
    "ClassChanges",
    "Decision",
    "EarlyVoteClassifier",
    "EarlyVoteRegressor",
    "Explanation",
    "IFNRelief",
    "InfoFuzzyNetwork",
    "OnlinePredictor",
    "OnlineStatus",
    "PollResult",
    "Predictor",
    "Reasons",
    "Relief",
    "Report",
    "Rule",
    "StoppingTable",
    "TopK",
    "TradeOff",
    "TradeOffDisplay",
    "TwoStageKNNClassifier",
    "accelerate",
    "accuracy_index",
    "agreement_probability",
    "apoll",
    "complexity_index",
    "efficiency_ratio",
    "load",
    "online",
    "performance_index",
    "poll",
]
