"""What a rule needs to know about an ensemble. The two kinds are in `votes` and `rounds`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.heads.classes import Threshold
from earlyvote.model.rules.pairwise import NEVER
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.support.aliases import Random


@dataclass(frozen=True, eq=False)
class EnsembleInfo(ABC):
    n_members: int
    n_classes: int
    threshold: Threshold | None = field(default=None, kw_only=True)
    costly_members: bool = field(default=False, kw_only=True)
    """Whether asking a member costs far more than a check."""

    any_order: ClassVar[bool]
    """Whether the members may be asked in a different order from the original's."""

    @property
    def has_bands(self) -> bool:
        return False

    @property
    def can_drop_classes(self) -> bool:
        """Whether a rule may have ``max_deficits``."""
        return False

    @property
    def least_calibrated_step(self) -> int:
        """The fewest members to ask before each check of a calibrated rule."""
        return 1

    def exact_rule(
        self, order: NDArray[np.int32], check_every: int | None, max_voted: int | None
    ) -> StopRule:
        """Return the rule that stops a row once the remaining members cannot change its label."""
        n_members = self.n_members
        checks = np.arange(1, n_members + 1, dtype=np.int32)
        if check_every is not None:
            checks = checks[(checks % min(check_every, n_members) == 0) | (checks == n_members)]
        elif n_members > 128:
            # Space the checks geometrically: each costs time to build, and a late one saves few
            # members.
            checks = np.unique(np.geomspace(1, n_members, 256).round().astype(np.int32))
        never, cap = np.full((len(checks), 1), NEVER, np.int32), min(max_voted or NEVER, NEVER)
        return self._bound(StopRule(order, checks, np.full(len(checks), np.inf), never, cap))

    def useful_checks(self, rule: StopRule) -> NDArray[np.intp]:
        """Return the indices of the checks at which some row could stop, and of the last check."""
        return np.flatnonzero(np.append(self._could_stop(rule)[:-1], True))

    def spaced_checks(self, rule: StopRule, first: int, least_step: int) -> NDArray[np.intp]:
        """Return indices of ever more widely spaced checks, starting at ``first``.

        For costly members, every check from ``first`` on is kept.
        """
        checks, n_members, chosen = rule.checks, self.n_members, [first]
        while (asked := int(checks[chosen[-1]])) < n_members:
            step = max(least_step, min(int(np.ceil(asked * 0.3)), n_members // 10))
            wanted = asked + (1 if self.costly_members else step)
            chosen.append(min(int(np.searchsorted(checks, wanted)), len(checks) - 1))
        return np.array(chosen)

    @abstractmethod
    def _bound(self, blank: StopRule) -> StopRule:
        """Return ``blank``, a rule that never stops, with the exact rule's margins or cuts."""

    @abstractmethod
    def _could_stop(self, rule: StopRule) -> NDArray[np.bool_]:
        """Mark the checks at which some row could stop."""

    @abstractmethod
    def choose_order(self, random: Random) -> NDArray[np.int32]:
        """Return the order in which to ask the members."""

    @abstractmethod
    def default_checks(self, rule: StopRule) -> NDArray[np.intp]:
        """Return the indices of the checks that are worth their cost."""

    @abstractmethod
    def why_not_exchangeable(self) -> str | None:
        """Return why Eq. 2 cannot apply to this kind of sum, with any remedy, or None."""

    @abstractmethod
    def can_follow(self, rule: StopRule) -> bool:
        """Return whether every kernel can run a stored rule, and all would give the same class."""

    # The methods below are for calibration.

    def by_class(self, exact: StopRule) -> StopRule:
        """Return the exact rule with a separate threshold for each of two classes, if possible."""
        return exact

    def largest_step(self, asked: NDArray[np.int32]) -> NDArray[np.float64]:
        """Return the most that one boosting round after ``asked`` members can move a score.

        It is 0 for members that are not boosted.
        """
        return np.zeros(len(asked))

    @abstractmethod
    def level_scores(self, rule: StopRule) -> NDArray[np.float64]:
        """Return the score of a row that leans to neither side of the cuts, at each check.

        For bands the shape is (n_checks, n_edges).
        """

    @abstractmethod
    def untrained_leads(
        self, rule: StopRule, asked: NDArray[np.int32], exact_leads: NDArray[np.float64]
    ) -> list[NDArray[np.float64]]:
        """Return candidate leads for an exit after ``asked`` members, strictest first.

        These need no learning rows.
        """


def sum_to_come(steps: NDArray[np.float64], checks: NDArray[np.int32]) -> NDArray[np.float64]:
    """Return the sum of the remaining members' ``steps`` after each check."""
    rest = np.cumsum(steps[::-1], axis=0)[::-1]
    return np.concatenate([rest, np.zeros_like(rest[:1])])[checks]
