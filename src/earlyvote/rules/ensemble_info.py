"""What a rule needs to know about an ensemble."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Threshold(NamedTuple):
    """Of two classes, the one at ``place`` wins where its score is at least ``value``."""

    value: float
    place: int = 1
    on_margin: bool = False
    """Whether the score is a boosted model's ``decision_function``, not a probability."""

    def pick(self, scores: NDArray[np.floating]) -> NDArray[np.intp]:
        reached = scores[:, self.place].astype(np.float64) >= self.value
        return np.where(reached, self.place, 1 - self.place)


def pick_winners(shares: NDArray[np.floating], threshold: Threshold | None) -> NDArray[np.intp]:
    """Give the class indices that the original takes from its full vote."""
    return np.asarray(shares.argmax(axis=1)) if threshold is None else threshold.pick(shares)


class Rounds(NamedTuple):
    """What a boosted model's rounds can do to its margins."""

    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    """The least and the most that each round adds to each class."""
    rounding: float
    """The most that rounding can move one margin."""
    tie: float
    """The final lead within which the original's own arithmetic must decide."""
    band: Callable[[Threshold | None], tuple[float, float] | None]
    """The same for the second class's margin, if that is what decides."""
    precision: type
    """That of the original's probabilities."""


@dataclass(frozen=True, eq=False)
class EnsembleInfo:
    n_members: int
    n_classes: int
    whole_votes: bool
    """Whether each member gives all of its vote to one class."""
    weights: NDArray[np.float64] | None = None
    precision: type = np.float64
    """The coarsest in which the original may add up fractional votes."""
    dear: bool = False
    """Whether asking a member costs far more than a check."""
    rounds: Rounds | None = None
    """Set for boosting, whose members add margins, in their own order."""

    @cached_property
    def rule_weights(self) -> NDArray[np.float64] | None:
        """What each vote is multiplied by in a tally. Equal weights change no outcome."""
        return None if self.weights is None or not np.ptp(self.weights) else self.weights

    @property
    def vote_sizes(self) -> NDArray[np.float64]:
        if self.rounds is not None:
            return np.asarray(self.rounds.highs.max(axis=1) - self.rounds.lows.min(axis=1))
        return np.ones(self.n_members) if self.rule_weights is None else self.rule_weights

    @property
    def rounding(self) -> float:
        """All the error of two sums of the votes, taken in two orders and then divided."""
        return float(4 * self.n_members * self.vote_sizes.sum() * np.finfo(self.precision).eps)
