"""Choosing a rule for an ensemble, and saying what it promises."""

import math
import warnings
from dataclasses import dataclass, fields, replace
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
from earlyvote.rules.ensemble_info import EnsembleInfo, Threshold
from earlyvote.rules.exact import exact_boundary
from earlyvote.rules.pairwise import is_affordable, leader_bounds
from earlyvote.rules.stop_rule import StopRule
from earlyvote.rules.tail import add_tail

_MAX_EQ2_WORK = 1e9  # Past this, one evaluation of Eq. 2 takes over 10 ms.
_LATE_CHECKS = 0.7, 0.8, 0.9, 1.0  # The rounds to come can add so much that few rows stop sooner.
_SOFT = "Votes are fractional (soft), so the probability is a heuristic, not Eq. 2"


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
    decision_threshold : float or None
        The score at which a binary model's label changes, where one was set.
    max_disagreement, n_rows, disagreement, bound : float, int, float, float, or None
        For a calibrated rule: its budget, the calibration rows, and the disagreement and its upper
        bound on those of them that tested it (in the worst class, for a budget per class).
    """

    kind: Literal["bayesian", "exact", "calibrated"]
    confidence: float
    notes: tuple[str, ...]
    boundary: StopRule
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

    @property
    def decision_threshold(self) -> float | None:
        return None if self.boundary.threshold is None else self.boundary.threshold.value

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
        sentences = [promise, *self.notes]
        if (threshold := self.boundary.threshold) is not None:
            sentences.append(
                f"The original's label is the {('first', 'second')[threshold.place]} class where "
                f"that has a {'margin' if threshold.on_margin else 'probability'} of "
                f"{threshold.value:g} or more."
            )
        return f"<{' '.join(sentences)}>"

    def to_plain(self) -> dict[str, Any]:
        """Give the whole rule as built-in values and arrays, so that any release can replay it."""
        boundary = {f.name: getattr(self.boundary, f.name) for f in fields(StopRule) if f.init}
        threshold = self.boundary.threshold
        boundary["threshold"] = None if threshold is None else threshold._asdict()
        return {**vars(self), "boundary": boundary}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Rule":
        threshold = plain["boundary"].get("threshold")
        boundary = {**plain["boundary"], "threshold": threshold and Threshold(**threshold)}
        return cls(**{**plain, "boundary": StopRule(**boundary)})

    def __reduce__(self) -> tuple[Any, ...]:
        return Rule.from_plain, (self.to_plain(),)


class RuleOptions(NamedTuple):
    """The user's wishes. None stands for ``"auto"``."""

    confidence: float | None
    check_every: int | None
    max_voted_classes: int | None
    random: np.random.RandomState | np.random.Generator
    exchangeable: bool | None
    threshold: Threshold | None = None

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
    voters: EnsembleInfo,
    options: RuleOptions,
    unlike: str | None = None,
    assumed_alike: bool = False,
) -> Rule:
    """Build the rule. ``unlike`` says why the members do not look exchangeable, if they do not."""
    confidence, notes = _valid_confidence(voters, options, unlike, assumed_alike)
    if voters.rounds is not None:
        return Rule("exact", 1.0, tuple(notes), _boundary_for_rounds(voters, options))
    order = options.random.permutation(voters.n_members).astype(np.int32)
    heavy_first = np.argsort(-voters.vote_sizes[order], kind="stable")  # They settle most.
    boundary = every_check(voters, options, order[heavy_first])
    if confidence < 1 and voters.n_classes > 1:
        boundary, more = _add_eq2(boundary, voters, confidence, options.check_every is not None)
        notes += more
    if options.check_every is None:
        first = int(useful_checks(boundary, voters)[0])
        boundary = boundary.with_checks(spaced_checks(boundary, voters, first, least_step=3))
    if boundary.max_voted < voters.n_classes:
        notes.append(f"Rows with votes in over {boundary.max_voted} classes ask every member.")
    return Rule("bayesian" if confidence < 1 else "exact", confidence, tuple(notes), boundary)


def _boundary_for_rounds(voters: EnsembleInfo, options: RuleOptions) -> StopRule:
    if options.max_voted_classes is not None:
        raise ValueError("max_voted_classes counts votes, and a boosted model casts none.")
    boundary = every_check(voters, options, np.arange(voters.n_members, dtype=np.int32))
    if options.check_every is not None:
        return boundary
    wanted = np.multiply(_LATE_CHECKS, voters.n_members)
    return boundary.with_checks(np.unique(np.searchsorted(boundary.checks, wanted)))


def why_not_exchangeable(
    voters: EnsembleInfo, options: RuleOptions, unlike: str | None
) -> str | None:
    """Give the reason, with the way out if there is one, or None for exchangeable members."""
    if voters.rounds is not None:
        return (
            "boosted rounds are not. The exact rule saves few of them: to stop much sooner, pass "
            "max_disagreement and calibration."
        )
    if voters.rule_weights is not None:
        return "the members are weighted."
    if options.exchangeable is False:
        return "exchangeable=False was given."
    if unlike and not options.exchangeable:
        return f"{unlike}. If they are in fact alike, pass exchangeable=True."
    return None


def _valid_confidence(
    voters: EnsembleInfo, options: RuleOptions, unlike: str | None, assumed_alike: bool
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


def every_check(voters: EnsembleInfo, options: RuleOptions, order: NDArray[np.int32]) -> StopRule:
    """The exact rule, with all the checks that the options allow."""
    cap = options.max_voted_classes
    return exact_boundary(voters, order, options.check_every, cap, options.threshold)


def _add_eq2(
    boundary: StopRule, voters: EnsembleInfo, confidence: float, refine: bool
) -> tuple[StopRule, list[str]]:
    n_members, n_classes, budget = voters.n_members, voters.n_classes, risk_budget(confidence)
    if boundary.cuts is not None:
        notes = [] if voters.whole_votes else [f"{_SOFT}: they are rounded towards the threshold."]
        return add_tail(boundary, voters, budget), notes
    enough, too_few_below = leader_bounds(n_members, n_classes, budget, boundary.checks)
    boundary = replace(boundary, enough=enough)
    if not voters.whole_votes:
        return boundary, [f"{_SOFT}: the leader's votes are rounded down and the runner-up's up."]
    if is_affordable(n_members, n_classes):
        if n_classes == 2:  # With one rival, the bound is Eq. 2.
            return boundary, []
        if refine and (min(n_classes, 20) - 3) * n_members**3 <= _MAX_EQ2_WORK:
            return replace(boundary, too_few_below=too_few_below, budget=budget), []
    return boundary, ["It uses a bound that may stop later than Eq. 2 allows, never sooner."]


def useful_checks(boundary: StopRule, voters: EnsembleInfo) -> NDArray[np.intp]:
    """Those at which some row could stop, and the last."""
    useful: Any
    unanimous = np.cumsum(voters.vote_sizes[boundary.order])[boundary.checks - 1]
    if voters.rounds is not None:
        useful = np.isfinite(boundary.margins if boundary.cuts is None else boundary.cuts)
        useful = useful.reshape(len(unanimous), -1).any(axis=1)
    elif boundary.cuts is not None:
        useful = (boundary.cuts[:, 0] > 0) | (boundary.cuts[:, 1] < unanimous)
    else:
        useful = (unanimous > boundary.margins) | (boundary.enough[:, 0] <= boundary.checks)
    return np.flatnonzero(np.append(useful[:-1], True))


def spaced_checks(
    boundary: StopRule, voters: EnsembleInfo, first: int, least_step: int
) -> NDArray[np.intp]:
    """Pick checks from ``first`` on, in ever wider steps, or all of them for dear members."""
    checks, n_members, chosen = boundary.checks, len(boundary.order), [first]
    while (asked := int(checks[chosen[-1]])) < n_members:
        step = 1 if voters.dear else max(least_step, min(math.ceil(asked * 0.3), n_members // 10))
        chosen.append(min(int(np.searchsorted(checks, asked + step)), len(checks) - 1))
    return np.array(chosen)
