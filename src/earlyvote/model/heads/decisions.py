"""The head of linear classifiers that have no probabilities, or that normalise them by a sum."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.heads.classes import ClassHead
from earlyvote.model.heads.head import Methods
from earlyvote.model.heads.links import Floats, sigmoid


@dataclass(frozen=True, eq=False)
class DecisionHead(ClassHead):
    """The raw scores are ``decision_function``: one for each class, or one for two classes."""

    kind = "decisions"
    curve: Literal["logistic", "modified_huber"] | None
    """Turns each score into its class's probability against the rest. None if there are none."""

    def __post_init__(self) -> None:
        if len(self.classes) < 2:
            raise ValueError("The model is damaged: it has only one class.")
        if self.curve is None and self.threshold is not None and not self.threshold.on_margin:
            raise ValueError(
                "decision_threshold is a probability, and this model has no predict_proba. Leave "
                "it out, or wrap the model in a CalibratedClassifierCV."
            )

    @property
    def n_scores(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def can_stop(self) -> bool:
        return False

    @property
    def has_score(self) -> bool:
        return self.has_lone_margin and self.curve is not None

    @property
    def methods(self) -> Methods:
        shares = {} if self.curve is None else {"predict_proba": self.probabilities}
        return {"predict": self.answers, "decision_function": self._margins, **shares}

    def _margins(self, scores: Floats) -> Floats:
        return scores[:, 0] if self.has_lone_margin else scores

    def winners(self, scores: Floats) -> NDArray[np.intp]:
        if (threshold := self.threshold) is not None:
            is_margin = threshold.on_margin
            return threshold.pick(scores * [-1, 1] if is_margin else self.probabilities(scores))
        if self.has_lone_margin:
            return (scores[:, 0] > 0).astype(np.intp)
        return np.asarray(scores.argmax(axis=1))

    def probabilities(self, scores: Floats) -> Floats:
        if self.curve is None:
            raise TypeError("This linear classifier has no probabilities.")
        shares = sigmoid(scores, 1.0) if self.curve == "logistic" else (scores.clip(-1, 1) + 1) / 2
        if self.has_lone_margin:
            return np.hstack([1 - shares, shares])
        shares[~shares.any(axis=1)] = 1  # If no class claims a row, all are equally likely.
        # Unlike NumPy's sum, a running sum adds in the same order for every shape.
        return np.asarray(shares / shares.cumsum(axis=1)[:, -1:])

    def votes(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.hstack([np.zeros_like(scores), scores]) if self.has_lone_margin else scores
