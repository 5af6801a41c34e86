"""Storing a stage of a `CascadeClassifier`, unless the stage is itself a cascade."""

from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier

from earlyvote.acceleration import accelerate
from earlyvote.estimators.early_vote import EarlyVoteClassifier
from earlyvote.importers.dispatch import with_transformers
from earlyvote.importers.own_code import predicts_like
from earlyvote.importers.verification.record import Findings
from earlyvote.importers.wrappers import unwrap
from earlyvote.model.model import Model
from earlyvote.predictor import Predictor, model_of, provenance_of, write_predictor
from earlyvote.storage import skops_parts
from earlyvote.support.aliases import Record


def write_estimator(stage: object, allow_skops: bool) -> Record:
    """Return the record of an exact predictor if the stage converts to one. If not, use skops."""
    try:
        fast = _as_predictor(stage)
    except (TypeError, ValueError, NotFittedError):
        name = f"the stage {type(unwrap(stage)[0]).__name__}"
        return {"kind": "skops", "skops": skops_parts.pack(stage, name, allow_skops)}
    return write_predictor(fast, allow_skops)


def _is_exact(model: Model) -> bool:
    """A cascade runs a linear stage's own code, whose last bits a converted model may not match."""
    return model.scorer.has_exact_scores and all(p.scorer.kind != "linear" for p in model.walk())


def _as_predictor(stage: object) -> Predictor:
    """Return a predictor with the stage's labels and probabilities, or raise."""
    if isinstance(stage, Predictor):
        return stage
    inner, transformers, labeller = unwrap(stage)
    if labeller is None and isinstance(inner, EarlyVoteClassifier):
        fast = inner.predictor_
    elif labeller is None and predicts_like(inner, DecisionTreeClassifier):
        fast = accelerate([inner], voting="soft", confidence=1.0)
    elif _is_exact(model_of(fast := accelerate(stage, confidence=1.0))):
        return fast
    else:
        raise TypeError("A predictor's probabilities would not exactly equal the stage's.")
    return Predictor(
        with_transformers(model_of(fast), transformers, Findings()),
        fast.rule_,
        fast.n_jobs,
        provenance_of(fast),
    )
