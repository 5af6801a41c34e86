"""What an online predictor reports about its stream."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.account import Account
from earlyvote.support.pickling import public


@public
@dataclass(frozen=True)
class OnlineStatus:
    """The answers that an `OnlinePredictor` has returned so far.

    Every value is a built-in one, so ``dataclasses.asdict(status)`` suits JSON or a metrics system.

    Attributes
    ----------
    n_rows : int
        The rows answered. A call that raised an error counts for nothing here.
    early_share : float
        The share of those rows that got an early answer, without a query to the original.
    n_checks, n_caught : int
        How many early answers were checked against the original, and how many of those differed.
        A checked row gets the original's answer.
    disagreement : float
        An unbiased estimate of the share of answers that differ from the original's.
    bound : float
        An upper bound on that share. With probability ``calibration_confidence``, it holds every
        time that it is read. It never exceeds ``max_disagreement``.
    max_disagreement : float
        The budget.
    n_fits : int
        How many refits have finished.
    by_class : dict
        For each label, a dict. ``"n_rows"`` counts the answers with that label. ``"lost"`` and
        ``"gained"`` estimate the rows that the class lost and gained, as shares of the rows that
        the original would have given it. They are noisy while catches are few.
    """

    n_rows: int
    early_share: float
    n_checks: int
    n_caught: int
    disagreement: float
    bound: float
    max_disagreement: float
    n_fits: int
    by_class: dict[Hashable, dict[str, float]]


@dataclass(slots=True)
class Tally:
    """Counts the checks of one call, or of a whole stream."""

    n_checks: int = 0
    n_caught: int = 0
    unseen: dict[tuple[int, int], float] = field(default_factory=dict)
    """The estimated unseen changes, by the original's class index and the early one."""

    def estimate(self, full: int, early: int, rate: float) -> None:
        """Count the unseen changes that one catch stands for (the Horvitz-Thompson estimate)."""
        self.unseen[full, early] = self.unseen.get((full, early), 0.0) + (1 - rate) / rate

    def add(self, other: "Tally") -> None:
        self.n_checks += other.n_checks
        self.n_caught += other.n_caught
        for pair, count in other.unseen.items():
            self.unseen[pair] = self.unseen.get(pair, 0.0) + count

    def status(
        self, account: Account, classes: NDArray[Any], given: NDArray[np.int64], n_fits: int
    ) -> OnlineStatus:
        """``given`` (n_classes,) counts the answers with each label."""
        lost, gained = np.zeros((2, len(classes)))
        for (full, early), count in self.unseen.items():
            lost[full] += count
            gained[early] += count
        sizes = np.maximum(np.maximum(given - gained, 0) + lost, 1)
        columns = (each.tolist() for each in (classes, given, lost / sizes, gained / sizes))
        by_class = {
            label: {"n_rows": n_rows, "lost": loss, "gained": gain}
            for label, n_rows, loss, gain in zip(*columns, strict=True)
        }
        total = max(account.n_rows, 1)
        counts = account.n_rows, account.n_early / total, self.n_checks, self.n_caught
        estimate = float(lost.sum()) / total
        return OnlineStatus(*counts, estimate, account.bound, account.budget, n_fits, by_class)
