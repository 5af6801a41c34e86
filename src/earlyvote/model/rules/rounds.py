"""Rules for boosting rounds and regression forests, which are summed in the original's order."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.heads.bands import BandHead
from earlyvote.model.heads.classes import SumHead
from earlyvote.model.rules.contenders import MOST_CLASSES
from earlyvote.model.rules.ensemble_info import EnsembleInfo, sum_to_come
from earlyvote.model.rules.pairwise import NEVER
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.rules.sums import Sums
from earlyvote.support.aliases import Random

_LATE_CHECKS = 0.7, 0.8, 0.9, 1.0  # The exact bounds are so wide that few rows could stop sooner.
_CHEAP_ROUNDS = 16


@dataclass(frozen=True, eq=False)
class RoundInfo(EnsembleInfo):
    head: SumHead
    sums: Sums

    any_order = False

    @property
    def has_bands(self) -> bool:
        return isinstance(self.head, BandHead)

    @property
    def can_drop_classes(self) -> bool:
        is_boosted = not self.sums.are_alike
        return is_boosted and 2 < self.n_classes == self.sums.lows.shape[1] <= MOST_CLASSES

    @property
    def least_calibrated_step(self) -> int:
        # A boosted tree is so cheap that a check, with the rows that it moves, costs many rounds.
        return 1 if self.sums.are_alike else min(max(self.n_members // 10, 1), _CHEAP_ROUNDS)

    def _bound(self, blank: StopRule) -> StopRule:
        if blank.max_voted != NEVER:
            raise ValueError("max_voted_classes counts votes, and this model casts none.")
        sums, largest = self.sums, self.sums.largest
        lows, highs = sum_to_come(sums.lows, blank.checks), sum_to_come(sums.highs, blank.checks)
        # At the last check the sums equal the original's, so only earlier checks allow for
        # rounding.
        rounding = np.append(np.full(len(lows) - 1, sums.rounding), 0.0)
        if (dividing := self.head.dividing_ranges(largest)) is not None:
            to_come = np.column_stack([highs[:, -1] + rounding, lows[:, -1] - rounding])
            return replace(blank, cuts=(dividing - to_come[:, None]).reshape(len(lows), -1))
        reach = highs.max(axis=1) - lows.min(axis=1)
        return replace(blank, margins=reach + 2 * rounding + self.head.tie_margin(largest))

    def _could_stop(self, rule: StopRule) -> NDArray[np.bool_]:
        if rule.cuts is None:
            return np.isfinite(rule.margins)
        # A row can also stop between two edges.
        has_gap = (rule.cuts[:, 1:-1:2] < rule.cuts[:, 2::2]).any(axis=1)
        return np.asarray(has_gap | np.isfinite(rule.cuts[:, [0, -1]]).any(axis=1))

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

    def largest_step(self, asked: NDArray[np.int32]) -> NDArray[np.float64]:
        if self.sums.are_alike:
            return super().largest_step(asked)
        steps = np.maximum(self.sums.highs, -self.sums.lows).max(axis=1)
        return np.asarray(np.maximum.accumulate(steps[::-1])[::-1][asked])

    def level_scores(self, rule: StopRule) -> NDArray[np.float64]:
        edges = rule.arrays.cuts[-1].reshape(-1, 2).mean(axis=1)
        done = rule.checks / self.n_members if self.sums.are_alike else np.ones(len(rule.checks))
        return np.outer(done, edges)

    def untrained_leads(
        self, rule: StopRule, asked: NDArray[np.int32], exact_leads: NDArray[np.float64]
    ) -> list[NDArray[np.float64]]:
        return self.sums.untrained_leads(asked, exact_leads)
