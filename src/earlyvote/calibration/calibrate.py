"""Finding the boldest boundary that provably keeps to a budget of disagreement.

Some rows shape a family of boundaries. The others test each in turn, from the most cautious, and
the search ends at the first that fails. So a broken promise needs the first boundary that is truly
over the budget to pass, and its chance is that of one test.
"""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.arguments import check_share
from earlyvote.calibration.bounds import rows_needed, upper_bound
from earlyvote.calibration.families import learned_family, unlearned_family
from earlyvote.calibration.traces import Gates, Traces, add_up, ask_each, trace, with_limits
from earlyvote.inputs.items import pick_items, read_items
from earlyvote.rules.engine import Engine
from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.exact import with_cuts
from earlyvote.rules.rule import (
    Rule,
    RuleOptions,
    choose_rule,
    every_check,
    spaced_checks,
    useful_checks,
)
from earlyvote.rules.stop_rule import StopRule

_LEARNING_SHARE, _FEWEST_LEARNING_ROWS = 0.2, 100
_LEARNING_CELLS, _TRACE_CELLS = 1 << 24, 1 << 20


class Budget(NamedTuple):
    disagreement: float
    confidence: float
    per_class: bool

    @classmethod
    def checked(
        cls, disagreement: Any, confidence: Any, per_class: Any, options: RuleOptions
    ) -> "Budget":
        if options.confidence is not None:
            raise ValueError("max_disagreement replaces confidence: give one or the other.")
        hint = "0.005 for half a percent, or use confidence=1.0 for none"
        if not 0 < check_share("max_disagreement", disagreement, hint) < 1:
            raise ValueError(f"max_disagreement must be above 0 and below 1 ({hint}).")
        if not 0 < check_share("calibration_confidence", confidence, "such as 0.95") < 1:
            raise ValueError("calibration_confidence must be above 0 and below 1, such as 0.95.")
        if not isinstance(per_class, bool | np.bool_):
            raise ValueError(f"per_class must be True or False; got {per_class!r}.")
        return cls(float(disagreement), float(confidence), bool(per_class))


def calibrate(
    engine: Engine,
    X: Any,
    classes: NDArray[Any],
    budget: Budget,
    options: RuleOptions,
    exchangeable: bool,
    n_jobs: int | None,
) -> Rule:
    voters, X = engine.voters, read_items(X)
    exact = choose_rule(voters, options._replace(confidence=1.0))
    full = engine.decide(X, exact.boundary, n_jobs, with_votes=False).winners
    groups = full if budget.per_class else np.zeros_like(full)
    learning, testing = _split(groups, classes, budget, options.random)
    learning = learning[: _LEARNING_CELLS // (voters.n_members * voters.n_classes)]
    base = _base_boundary(voters, options, exact.boundary.order)
    gates = Gates.of(base, voters)
    if voters.n_classes == 1 or not np.isfinite(gates.limits).any():
        return replace(exact, notes=("There is nothing to calibrate.",))

    if len(learning) >= _FEWEST_LEARNING_ROWS:
        learning = np.sort(learning)
        rows, winners = pick_items(X, learning), full[learning]
        if voters.rounds is None:
            base, traces = _replay_votes(engine, rows, winners, base, options, exchangeable, n_jobs)
            gates = Gates.of(base, voters)
        else:
            traces = _follow(engine, rows, winners, base, n_jobs)
        importance = len(learning) / np.bincount(groups[learning])[groups[learning]]
        importance = np.resize(importance, traces.scores.shape[1])
        family = learned_family(traces, gates, voters.n_members, importance, budget.disagreement)
    else:
        testing, family = np.arange(len(full)), unlearned_family(gates, base, voters)

    traces = _follow(engine, pick_items(X, testing), full[testing], base, n_jobs)
    family = [np.minimum(gates.origins + leads, gates.limits) for leads in family]
    found = _last_to_pass(family, traces, groups[testing], budget)
    if found is None:
        note = (
            f"No boundary could be shown to keep within max_disagreement={budget.disagreement} on "
            f"{len(testing):,} testing rows, so the exact rule runs. More rows may help."
        )
        warnings.warn(note, stacklevel=3)
        return replace(exact, notes=(note,))
    limits, seen, bound = found
    boundary = with_limits(base, limits)
    return Rule(
        kind="calibrated",
        confidence=budget.confidence,
        notes=(_describe(budget, len(full), len(testing), seen, bound),),
        boundary=boundary.with_checks(useful_checks(boundary, voters)),
        max_disagreement=budget.disagreement,
        n_rows=len(full),
        disagreement=seen,
        bound=bound,
    )


def _base_boundary(
    voters: EnsembleInfo, options: RuleOptions, order: NDArray[np.int32]
) -> StopRule:
    """The exact rule, with checks from the very first member."""
    base = every_check(voters, options, order)
    # Cuts let each class have its own. A callable's scores need not sum to 1, as they assume.
    if voters.n_classes == 2 and voters.rounds is None and (voters.whole_votes or not voters.dear):
        base = with_cuts(base, voters)
    if options.check_every is None:
        return base.with_checks(spaced_checks(base, voters, first=0, least_step=1))
    return base


def _split(
    groups: NDArray[np.intp], classes: NDArray[Any], budget: Budget, random: Any
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Give the learning rows, shuffled, and the testing rows, of which each group keeps enough."""
    needed, order = (
        rows_needed(budget.disagreement, budget.confidence),
        random.permutation(len(groups)),
    )
    learns = np.zeros(len(groups), bool)
    for group, label in enumerate(classes.tolist() if budget.per_class else [None]):
        rows = order[groups[order] == group]
        if len(rows) < needed:
            which = f" that the full model labels {label!r}" if budget.per_class else ""
            raise ValueError(
                f"max_disagreement={budget.disagreement} needs at least {needed:,} calibration "
                f"rows{which}, but there are {len(rows):,}. Give more rows, or a larger budget."
            )
        learns[rows[: min(int(_LEARNING_SHARE * len(rows)), len(rows) - needed)]] = True
    return order[learns[order]], np.flatnonzero(~learns)


def _follow(engine: Any, X: Any, full: Any, base: StopRule, n_jobs: int | None) -> Traces:
    if engine.voters.rounds is not None:
        return trace(engine.running_margins(X, base.checks[:-1], n_jobs), full, base)
    return trace(add_up(ask_each(engine, X, base.order, n_jobs), base.checks[:-1]), full, base)


def _replay_votes(
    engine: Engine,
    X: Any,
    full: NDArray[np.intp],
    base: StopRule,
    options: RuleOptions,
    exchangeable: bool,
    n_jobs: int | None,
) -> tuple[StopRule, Traces]:
    """Put first the members that add most to the final winners, and trace the votes.

    Exchangeable members could have come in any order, so there a row stands for many votes.
    """
    votes = np.array(list(ask_each(engine, X, range(engine.voters.n_members), n_jobs)))
    support = votes[:, np.arange(len(full)), full].sum(axis=1)
    best_first = base.order[np.argsort(-support[base.order], kind="stable")]
    base = _base_boundary(engine.voters, options, best_first)
    n_orders = min(_TRACE_CELLS // (len(full) * len(base.checks)), 32) if exchangeable else 1
    orders = [base.order, *(options.random.permutation(base.order) for _ in range(n_orders - 1))]
    parts = [trace(add_up((votes[m] for m in o), base.checks[:-1]), full, base) for o in orders]
    return base, Traces(*map(np.hstack, zip(*parts, strict=True)))


def _last_to_pass(
    family: list[NDArray[np.float64]], traces: Traces, groups: NDArray[np.intp], budget: Budget
) -> tuple[NDArray[np.float64], float, float] | None:
    """Give the limits, with the highest disagreement and bound of any group.

    A boundary must pass in every group, so one that is over the budget in any is still one test.
    """
    found, sizes = None, np.bincount(groups)
    for limits in family:
        changed = np.bincount(groups[traces.changes(limits)], minlength=len(sizes))
        bound = max(
            upper_bound(*pair, budget.confidence) for pair in zip(changed, sizes, strict=True)
        )
        if bound > budget.disagreement:
            break
        found = limits, float((changed / sizes).max()), bound
    return found


def _describe(budget: Budget, n_rows: int, n_tested: int, seen: float, bound: float) -> str:
    scope, worst = (" of each class", " in the worst class") if budget.per_class else ("", "")
    return (
        f"with probability {budget.confidence}, at most {100 * budget.disagreement:g}% of the "
        f"labels{scope} differ from the original's, on data like the {n_rows:,} calibration rows. "
        f"On the {n_tested:,} that tested it, {seen:.3%} did{worst}, for a bound of {bound:.3%}. "
        "This does not hold if the model was trained on those rows, which flatter it."
    )
