"""Boosted rounds, which add to margins in the original's own order."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from earlyvote.aliases import Random
from earlyvote.heads.classes import MarginHead
from earlyvote.rules.ensemble_info import EnsembleInfo, sum_to_come
from earlyvote.rules.pairwise import NEVER
from earlyvote.rules.stop_rule import StopRule

_LATE_CHECKS = 0.7, 0.8, 0.9, 1.0  # The rounds to come can add so much that few rows stop sooner.


@dataclass(frozen=True, eq=False)
class RoundInfo(EnsembleInfo):
    head: MarginHead
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    """(n_rounds, n_scores) The least and the most that each round adds to each score."""
    largest: float
    """No score is ever larger in size."""
    rounding: float
    """The most that rounding can move one score."""

    any_order = False

    def _bound(self, blank: StopRule) -> StopRule:
        if blank.max_voted != NEVER:
            raise ValueError("max_voted_classes counts votes, and a boosted model casts none.")
        lows, highs = sum_to_come(self.lows, blank.checks), sum_to_come(self.highs, blank.checks)
        # The last check sees the original's own sums, so only the earlier ones allow for rounding.
        rounding = np.append(np.full(len(lows) - 1, self.rounding), 0.0)
        if (dividing := self.head.dividing_range(self.largest)) is not None:
            low, high = dividing
            cuts = low - highs[:, -1] - rounding, high - lows[:, -1] + rounding
            return replace(blank, cuts=np.column_stack(cuts))
        reach = highs.max(axis=1) - lows.min(axis=1)
        return replace(blank, margins=reach + 2 * rounding + self.head.tie_margin(self.largest))

    def _could_stop(self, rule: StopRule) -> NDArray[np.bool_]:
        limits = rule.margins[:, None] if rule.cuts is None else rule.cuts
        return np.asarray(np.isfinite(limits).any(axis=1))

    def choose_order(self, random: Random) -> NDArray[np.int32]:
        return np.arange(self.n_members, dtype=np.int32)

    def default_checks(self, rule: StopRule) -> NDArray[np.intp]:
        return np.unique(np.searchsorted(rule.checks, np.multiply(_LATE_CHECKS, self.n_members)))

    def why_not_exchangeable(self) -> str:
        return (
            "boosted rounds are not. The exact rule saves few of them: to stop much sooner, pass "
            "max_disagreement and calibration."
        )

    def can_follow(self, rule: StopRule) -> bool:
        counts_votes = (rule.enough != NEVER).any() or rule.too_few_below is not None
        return bool(
            (np.diff(rule.order) == 1).all() and rule.max_voted == NEVER and not counts_votes
        )

    def level_scores(self, rule: StopRule) -> NDArray[np.float64]:
        return np.full(len(rule.checks), rule.arrays.cuts[-1].mean())

    def untrained_leads(
        self, rule: StopRule, asked: NDArray[np.int32], exact_leads: NDArray[np.float64]
    ) -> list[NDArray[np.float64]]:
        """Shares of what the rounds to come can add."""
        return [share * np.maximum(exact_leads, 0) for share in np.geomspace(0.5, 0.001, 60)]
