"""Choosing a rule for an ensemble, and saying what it promises."""

import math
import warnings
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.arguments import (
    check_confidence,
    check_integer,
    check_max_voted_classes,
    check_random_state,
    is_auto,
)
from earlyvote.rules.agreement import risk_budget
from earlyvote.rules.boundary import Boundary
from earlyvote.rules.pairwise import NEVER, is_affordable, leader_bounds

_MAX_EQ2_WORK = 1e9  # Past this, one evaluation of Eq. 2 takes over 10 ms.


@dataclass(frozen=True, eq=False)
class Electorate:
    """What a rule needs to know about an ensemble."""

    n_members: int
    n_classes: int
    whole_votes: bool
    """Whether each member gives all of its vote to one class."""
    weights: NDArray[np.float64] | None = None
    precision: type = np.float64
    """The coarsest in which the original may add up fractional votes."""
    dear: bool = False
    """Whether asking a member costs far more than a check."""

    @cached_property
    def rule_weights(self) -> NDArray[np.float64] | None:
        """What each vote is multiplied by in a tally. Equal weights change no outcome."""
        return None if self.weights is None or not np.ptp(self.weights) else self.weights

    @property
    def vote_sizes(self) -> NDArray[np.float64]:
        return np.ones(self.n_members) if self.rule_weights is None else self.rule_weights


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """When a predictor stops asking members. Its ``repr`` states the promise.

    Attributes
    ----------
    kind : {"bayesian", "exact", "calibrated"}
    confidence : float
        1.0 for the exact rule. For a calibrated one, the probability that its budget holds.
    n_members : int
    checks : tuple of int
        The numbers of members after which a row can stop.
    order : tuple of int
        The members' positions in the original, in the order in which they are asked.
    max_disagreement, n_rows, disagreement, bound : float, int, float, float, or None
        For a calibrated rule: its budget, the calibration rows, and the disagreement and its upper
        bound on those of them that tested it (in the worst class, for a budget per class).
    """

    kind: Literal["bayesian", "exact", "calibrated"]
    confidence: float
    notes: tuple[str, ...]
    boundary: Boundary
    max_disagreement: float | None = None
    n_rows: int | None = None
    disagreement: float | None = None
    bound: float | None = None

    @property
    def n_members(self) -> int:
        return len(self.boundary.order)

    @property
    def checks(self) -> tuple[int, ...]:
        return tuple(self.boundary.checks.tolist())

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(self.boundary.order.tolist())

    def __repr__(self) -> str:
        if self.kind == "exact":
            promise = (
                f"exact rule: a row stops once the rest of the {self.n_members} members cannot "
                "change its label, so every label equals the original's."
            )
        elif self.kind == "calibrated":
            promise = "calibrated rule:"
        else:
            promise = (
                f"bayesian rule: a row stops once its label has probability {self.confidence} or "
                f"more of being that of all {self.n_members} members. That is a belief under a "
                "uniform prior, not a bound: noisy data and rare classes change more often."
            )
        return f"<{' '.join([promise, *self.notes])}>"

    def to_plain(self) -> dict[str, Any]:
        """Give the whole rule as built-in values and arrays, so that any release can replay it."""
        boundary = {f.name: getattr(self.boundary, f.name) for f in fields(Boundary) if f.init}
        return {**vars(self), "boundary": boundary}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Rule":
        return cls(**{**plain, "boundary": Boundary(**plain["boundary"])})

    def __reduce__(self) -> tuple[Any, ...]:
        return Rule.from_plain, (self.to_plain(),)


class RuleOptions(NamedTuple):
    """The user's wishes. None stands for ``"auto"``."""

    confidence: float | None
    check_every: int | None
    max_voted_classes: int | None
    random: np.random.RandomState | np.random.Generator
    exchangeable: bool | None

    @classmethod
    def checked(
        cls, confidence: Any, every: Any, max_voted: Any, seed: Any, exchangeable: Any = "auto"
    ) -> "RuleOptions":
        if not (is_auto(exchangeable) or isinstance(exchangeable, bool | np.bool_)):
            raise ValueError(f'exchangeable must be True, False or "auto"; got {exchangeable!r}.')
        return cls(
            None if is_auto(confidence) else check_confidence(confidence),
            None if is_auto(every) else check_integer("check_every", every, 1, '"auto"'),
            check_max_voted_classes(max_voted),
            check_random_state(seed),
            None if is_auto(exchangeable) else bool(exchangeable),
        )


def choose_rule(
    voters: Electorate, options: RuleOptions, unlike: str | None = None, assumed_alike: bool = False
) -> Rule:
    """Build the rule. ``unlike`` says why the members do not look exchangeable, if they do not."""
    confidence, notes = _valid_confidence(voters, options, unlike, assumed_alike)
    order = options.random.permutation(voters.n_members).astype(np.int32)
    order = order[
        np.argsort(-voters.vote_sizes[order], kind="stable")
    ]  # Heavy members settle most.
    boundary = exact_boundary(voters, options, order)
    if confidence < 1 and voters.n_classes > 1:
        boundary, more = _add_eq2(boundary, voters, confidence, options.check_every is not None)
        notes += more
    if options.check_every is None:
        first = _first_useful_check(boundary, voters)
        boundary = boundary.with_checks(spaced_checks(boundary, voters, first, least_step=3))
    if boundary.max_voted < voters.n_classes:
        notes.append(f"Rows with votes in over {boundary.max_voted} classes ask every member.")
    return Rule("bayesian" if confidence < 1 else "exact", confidence, tuple(notes), boundary)


def why_not_exchangeable(
    voters: Electorate, options: RuleOptions, unlike: str | None
) -> str | None:
    """Give the reason, with the way out if there is one, or None for exchangeable members."""
    if voters.rule_weights is not None:
        return "the members are weighted."
    if options.exchangeable is False:
        return "exchangeable=False was given."
    if unlike and not options.exchangeable:
        return f"{unlike}. If they are in fact alike, pass exchangeable=True."
    return None


def _valid_confidence(
    voters: Electorate, options: RuleOptions, unlike: str | None, assumed_alike: bool
) -> tuple[float, list[str]]:
    """Eq. 2 takes votes for draws from one urn. Where they are not, only the exact rule is safe."""
    confidence = 0.99 if options.confidence is None else options.confidence
    if confidence == 1:
        return confidence, []
    if (reason := why_not_exchangeable(voters, options, unlike)) is None:
        assumption = "The members are assumed to be alike (exchangeable)."
        return confidence, [assumption] if assumed_alike else []
    note = f"The statistical rule needs exchangeable members, but {reason}"
    if options.confidence is not None:
        warnings.warn(
            f"confidence={confidence} cannot apply, so the exact rule runs. {note}", stacklevel=4
        )
    return 1.0, [note]


def exact_boundary(voters: Electorate, options: RuleOptions, order: NDArray[np.int32]) -> Boundary:
    n_members, check_every, weights = voters.n_members, options.check_every, voters.vote_sizes
    checks = np.arange(1, n_members + 1, dtype=np.int32)
    if check_every is not None:
        checks = checks[(checks % min(check_every, n_members) == 0) | (checks == n_members)]
    elif n_members > 128:
        # The bounds for each check cost time, and a late one saves a small share of the members.
        checks = np.unique(np.geomspace(1, n_members, 256).round().astype(np.int32))

    no_rounding = (
        voters.whole_votes and (weights == weights.round()).all() and weights.sum() < 2**24
    )
    # Two sums of n terms, taken in two orders, then divided: this covers all of their error.
    rounding = (
        0.0 if no_rounding else 4 * n_members * weights.sum() * np.finfo(voters.precision).eps
    )
    to_come = np.append(np.cumsum(weights[order][::-1])[::-1], 0.0)
    margins = to_come[checks] + rounding
    margins[-1] = -1.0 if no_rounding else rounding
    never = np.full((len(checks), 1), NEVER, np.int32)
    return Boundary(order, checks, margins, never, min(options.max_voted_classes or NEVER, NEVER))


def _add_eq2(
    boundary: Boundary, voters: Electorate, confidence: float, refine: bool
) -> tuple[Boundary, list[str]]:
    n_members, n_classes, budget = voters.n_members, voters.n_classes, risk_budget(confidence)
    enough, too_few_below = leader_bounds(n_members, n_classes, budget, boundary.checks)
    boundary = replace(boundary, enough=enough)
    if not voters.whole_votes:
        return boundary, [
            "Votes are fractional (soft), so the probability is a heuristic, not Eq. 2: the "
            "leader's votes are rounded down and the runner-up's up."
        ]
    if is_affordable(n_members, n_classes):
        if n_classes == 2:  # With one rival, the bound is Eq. 2.
            return boundary, []
        if refine and (min(n_classes, 20) - 3) * n_members**3 <= _MAX_EQ2_WORK:
            return replace(boundary, too_few_below=too_few_below, budget=budget), []
    return boundary, ["It uses a bound that may stop later than Eq. 2 allows, never sooner."]


def _first_useful_check(boundary: Boundary, voters: Electorate) -> int:
    """The first at which a unanimous row stops."""
    unanimous = np.cumsum(voters.vote_sizes[boundary.order])[boundary.checks - 1]
    return int(
        ((unanimous > boundary.margins) | (boundary.enough[:, 0] <= boundary.checks)).argmax()
    )


def spaced_checks(
    boundary: Boundary, voters: Electorate, first: int, least_step: int
) -> NDArray[np.intp]:
    """Pick checks from ``first`` on, in ever wider steps, or all of them for dear members."""
    checks, n_members, chosen = boundary.checks, len(boundary.order), [first]
    while (asked := int(checks[chosen[-1]])) < n_members:
        step = 1 if voters.dear else max(least_step, min(math.ceil(asked * 0.3), n_members // 10))
        chosen.append(min(int(np.searchsorted(checks, asked + step)), len(checks) - 1))
    return np.array(chosen)
