"""What a predictor needs from an engine."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import StopRule


class Engine(Protocol):
    voters: EnsembleInfo

    def decide(self, X: Any, boundary: StopRule, n_jobs: int | None, with_votes: bool) -> Outcome:
        """Check the rows, and ask members about each until ``boundary`` stops it."""

    def probabilities(self, X: Any, n_jobs: int | None) -> NDArray[np.float64]:
        """Give the mean vote of all members."""

    def to_plain(self) -> dict[str, Any]:
        """Give the state to pickle, with a ``kind``, and without any class of ours."""
