"""An early-exit rule as plain arrays, and the compiled function that tests one row against it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.agreement import overturn_risk, risk_workspace
from earlyvote.model.rules.pairwise import NEVER
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.types import Pointer

# A row's *verdict* is the index of its leading score or, for a rule with cuts, the number of edges
# below its score. The constants below are the other verdicts.
OPEN = -1
"""The row needs more members."""
NEAR_TIE = -2
"""Every member was asked, but the scores are so close that the original's rounding decides."""
SCORED = 0
"""There is no rule, and the row's scores are complete."""

_MEMO_SIZE = 1 << 18
_NO_CUTS, _NO_DEFICITS = np.empty((0, 2)), np.empty((0, 1))


class RuleArrays(NamedTuple):
    """A `StopRule` in the form that kernels take. With no rule, it only lists the members."""

    order: NDArray[np.int32]
    checks: NDArray[np.int32]
    margins: NDArray[np.float64] = np.empty(0)
    """Empty where there is no rule."""
    enough: NDArray[np.int32] = np.empty((0, 1), np.int32)
    max_voted: int = NEVER
    cuts: NDArray[np.float64] = _NO_CUTS
    max_deficits: NDArray[np.float64] = _NO_DEFICITS
    """Empty unless the rule drops classes. It is then tested by `contenders.verdict_among`."""

    @classmethod
    def asking(cls, first: int, end: int) -> "RuleArrays":
        """Ask members ``first`` to ``end`` with no early exit.

        They keep the original's order, so that the sums round as the original's do.
        """
        return cls(np.arange(first, end, dtype=np.int32), np.array([end - first], np.int32))


class Refinement(NamedTuple):
    """What one thread needs to compute Eq. 2 exactly, for votes where its two bounds disagree."""

    too_few_below: NDArray[np.int32]
    budget: float
    memo: NDArray[np.uint64]
    ranked: NDArray[np.int64]
    workspace: Any


@dataclass(frozen=True, eq=False)
class StopRule:
    """Ask the members in ``order``, and test the unfinished rows at each of the ``checks``.

    A check is a number of members asked. At check ``k``, a row whose two largest tallies are
    ``top`` and ``second`` stops if

    - ``top - second > margins[k]``, or
    - ``floor(top) >= enough[k, ceil(second)]``, or
    - ``top >= too_few_below[k, second]`` and the exact risk (see `agreement`) is within ``budget``,

    unless more than ``max_voted`` classes have votes. An index beyond a table's last column reads
    that column.

    The last check comes after the last member, and every row stops there. Its margin is the
    rounding error: a row with no larger lead is decided by the original's own arithmetic. That
    margin is negative if the sums are exact.

    A rule may have ``cuts`` in place of those three tests: a lower and an upper cut for each edge
    between classes or bands. A row then stops if, for every edge ``e``, its last score is below
    ``cuts[k, 2e]`` or above ``cuts[k, 2e + 1]``.

    A rule for boosted trees may have ``max_deficits`` (n_checks, n_classes). A row that does not
    stop then drops each class ``c`` that is more than ``max_deficits[k, c]`` behind ``top``. Later
    checks ignore that class.

    The rule of a distilled first stage may also have ``ceilings``, one for each class. The stage
    passes on any row where its probability for some class reaches that class's ceiling.
    """

    order: NDArray[np.int32]
    checks: NDArray[np.int32]
    margins: NDArray[np.float64]
    enough: NDArray[np.int32]
    max_voted: int = NEVER
    too_few_below: NDArray[np.int32] | None = None
    budget: float = 0.0
    cuts: NDArray[np.float64] | None = None
    ceilings: NDArray[np.float64] | None = None
    max_deficits: NDArray[np.float64] | None = None
    _memo: list[NDArray[np.uint64]] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        n_members, n_checks = len(self.order), len(self.checks)
        tables = [table for table in (self.enough, self.too_few_below) if table is not None]
        if not (
            np.array_equal(np.sort(self.order), np.arange(n_members))
            and n_checks > 0
            and (np.diff(self.checks, prepend=0) > 0).all()
            and self.checks[-1] == n_members
            and self.margins.shape == (n_checks,)
            and all(table.shape == (n_checks, max(self.enough.shape[-1], 1)) for table in tables)
            and (self.cuts is None or self.cuts.shape == (n_checks, 2 * max(self.n_edges, 1)))
            and (self.max_deficits is None or self._keeps_two_classes(self.max_deficits))
        ):
            raise ValueError("The stopping rule is damaged: its arrays do not fit together.")

    def _keeps_two_classes(self, max_deficits: NDArray[np.float64]) -> bool:
        """Whether a row always stops before it would drop its runner-up."""
        fits = max_deficits.ndim == 2 and len(max_deficits) == len(self.checks)
        return fits and bool((max_deficits >= self.margins[:, None]).all())

    @property
    def n_edges(self) -> int:
        return 0 if self.cuts is None else self.cuts.shape[-1] // 2

    @classmethod
    def never_stopping(cls, n_members: int) -> "StopRule":
        order, checks = np.arange(n_members, dtype=np.int32), np.array([n_members], np.int32)
        return cls(order, checks, np.zeros(1), np.full((1, 1), NEVER, np.int32))

    @cached_property
    def arrays(self) -> RuleArrays:
        """The rule's arrays, with the dtypes and the memory layout that kernels assume."""
        cuts = _NO_CUTS if self.cuts is None else self.cuts
        order, checks, enough = (
            np.ascontiguousarray(array, np.int32)
            for array in (self.order, self.checks, self.enough)
        )
        deficits = _NO_DEFICITS if self.max_deficits is None else self.max_deficits
        margins, cuts, deficits = (
            np.ascontiguousarray(array, np.float64) for array in (self.margins, cuts, deficits)
        )
        return RuleArrays(order, checks, margins, enough, self.max_voted, cuts, deficits)

    def refinement(self, n_classes: int) -> Refinement | None:
        """Return a new `Refinement`, which serves one thread, or None if the rule needs none.

        Given None, Numba compiles the kernels without the code for Eq. 2.
        """
        if self.too_few_below is None:
            return None
        if not self._memo:
            self._memo.append(np.zeros(_MEMO_SIZE, np.uint64))
        work = np.empty(n_classes, np.int64), risk_workspace(len(self.order))
        return Refinement(self.too_few_below, self.budget, self._memo[0], *work)

    def with_checks(self, kept: NDArray[np.intp]) -> "StopRule":
        """Return the rule with only the ``kept`` checks, and the members up to the last of them.

        The rule must not have ``too_few_below``.
        """
        return replace(
            self,
            order=self.order[: self.checks[kept[-1]]],
            checks=self.checks[kept],
            margins=self.margins[kept],
            enough=self.enough[kept],
            cuts=None if self.cuts is None else self.cuts[kept],
            max_deficits=None if self.max_deficits is None else self.max_deficits[kept],
        )

    def is_a_table(self, n_classes: int) -> bool:
        """Return whether `whole_votes_needed` describes the whole rule."""
        return self.too_few_below is None and self.max_voted >= n_classes

    @cached_property
    def whole_votes_needed(self) -> NDArray[np.int32]:
        """The votes that the leader needs, by check and by the runner-up's votes.

        This merges ``margins`` and ``enough``, for whole votes. For a rule with cuts, it holds the
        cuts rounded to whole numbers.
        """
        if self.cuts is not None:
            cuts = self.cuts.clip(-1, len(self.order) + 1)
            return np.column_stack([np.ceil(cuts[:, 0]), np.floor(cuts[:, 1])]).astype(np.int32)
        second = np.arange(len(self.order) // 2 + 1)
        by_margin = second + np.floor(self.margins)[:, None] + 1
        by_table = self.enough[:, np.minimum(second, self.enough.shape[1] - 1)]
        needed: NDArray[np.int32] = np.minimum(by_margin, by_table).astype(np.int32, order="C")
        needed[-1] = 0
        return needed


@inlined
def verdict(
    scores: Pointer[Any], n_scores: int, check: int, rule: RuleArrays, refinement: Refinement | None
) -> int:
    """Test one row's ``scores`` (n_scores,) at a check, and return its verdict.

    The code avoids branching on the scores, and is also compiled for the GPU.
    """
    if len(rule.margins) == 0:
        return SCORED
    is_last = check == len(rule.checks) - 1
    if len(rule.cuts):
        score, above, stops = scores[n_scores - 1], 0, True
        for low in range(0, rule.cuts.shape[1], 2):
            is_above = score > rule.cuts[check, low + 1]
            above += is_above
            stops &= is_above | (score < rule.cuts[check, low])
        if is_last:
            return int(above) if stops else NEAR_TIE
        stops &= (rule.max_voted > 1) | (scores[0] == 0) | (score == 0)
        return int((above - OPEN) * stops + OPEN)
    top, second, leader = float(scores[0]), -np.inf if n_scores > 1 else 0.0, 0
    for index in range(1, n_scores):
        votes = float(scores[index])
        leader += (index - leader) * (votes > top)
        lesser = votes if votes < top else top
        second = lesser if lesser > second else second
        top = votes if votes > top else top
    ahead = top - second > rule.margins[check]
    if is_last:
        return leader if ahead else NEAR_TIE
    if rule.max_voted < n_scores:
        voted = 0
        for index in range(n_scores):
            voted += scores[index] > 0
        if voted > rule.max_voted:
            return OPEN
    column = min(max(int(second) + (int(second) < second), 0), rule.enough.shape[1] - 1)
    stops = ahead | ((top >= rule.enough[check, column]) & (rule.enough[check, column] != NEVER))
    if refinement is not None and not stops and top >= refinement.too_few_below[check, column]:
        stops = _meets_eq2(scores, n_scores, len(rule.order), refinement)
    return int((leader - OPEN) * stops + OPEN)


@helper
def _meets_eq2(tally: Pointer[Any], n_classes: int, n_members: int, refinement: Refinement) -> bool:
    """Return whether the risk of whole votes ``tally`` (n_classes,) is within the budget.

    Results are cached in a hash table.
    """
    _, budget, memo, ranked, work = refinement
    for index in range(n_classes):
        votes, place = int(tally[index]), index
        while place > 0 and ranked[place - 1] < votes:
            ranked[place] = ranked[place - 1]
            place -= 1
        ranked[place] = votes
    key = np.uint64(0)
    for votes in ranked:
        if votes > 0:
            key = (key + np.uint64(votes)) * np.uint64(0x9E3779B97F4A7C15)
            key ^= key >> np.uint64(29)
    # An entry is one word (63 bits of the key, and the result), so threads can share the cache
    # without a lock.
    slot, one = key & np.uint64(_MEMO_SIZE - 1), np.uint64(1)
    entry = memo[slot]
    if entry | one != key | one:
        meets = overturn_risk(ranked, n_classes, n_members, budget, work) <= budget
        memo[slot] = entry = key | one if meets else key & ~one
    return bool(entry & one)
