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

from earlyvote.aliases import Random, RowsLike
from earlyvote.arguments import check_share
from earlyvote.calibration.bounds import rows_needed, upper_bound
from earlyvote.calibration.families import learned_family
from earlyvote.calibration.traces import Gates, Traces, trace, with_limits
from earlyvote.inputs.items import pick_items, read_items
from earlyvote.model import Model
from earlyvote.rules.choose import RuleOptions, choose_rule
from earlyvote.rules.engine import add_up
from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.rule import Rule
from earlyvote.rules.stop_rule import StopRule

_LEARNING_SHARE, _FEWEST_LEARNING_ROWS = 0.2, 100
_LEARNING_CELLS, _TRACE_CELLS = 1 << 24, 1 << 20


class Budget(NamedTuple):
    disagreement: float
    confidence: float
    per_class: bool

    @classmethod
    def checked(
        cls, disagreement: object, confidence: object, per_class: object, options: RuleOptions
    ) -> "Budget":
        if options.confidence is not None:
            raise ValueError("max_disagreement replaces confidence: give one or the other.")
        hint = "0.005 for half a percent, or use confidence=1.0 for none"
        if not 0 < (share := check_share("max_disagreement", disagreement, hint)) < 1:
            raise ValueError(f"max_disagreement must be above 0 and below 1 ({hint}).")
        if not 0 < (level := check_share("calibration_confidence", confidence, "such as 0.95")) < 1:
            raise ValueError("calibration_confidence must be above 0 and below 1, such as 0.95.")
        if not isinstance(per_class, bool | np.bool_):
            raise ValueError(f"per_class must be True or False; got {per_class!r}.")
        return cls(share, level, bool(per_class))


def calibrate(
    model: Model,
    X: RowsLike,
    budget: Budget,
    options: RuleOptions,
    exchangeable: bool,
    n_jobs: int | None,
) -> Rule:
    """Give the rule. ``X`` has been through the model's transformers."""
    X, info, engine, classes = read_items(X), model.info, model.engine, model.class_head.classes
    exact = choose_rule(info, options._replace(confidence=1.0))
    full = model.decide(X, exact.boundary, n_jobs).verdicts
    groups = full if budget.per_class else np.zeros_like(full)
    learning, testing = _split(groups, classes, budget, options.random)
    learning = learning[: _LEARNING_CELLS // (info.n_members * info.n_classes)]
    base = _base_boundary(info, options, exact.boundary.order)
    gates = Gates.of(base, info)
    if info.n_classes == 1 or not np.isfinite(gates.limits).any():
        return replace(exact, notes=("There is nothing to calibrate.",))

    if len(learning) >= _FEWEST_LEARNING_ROWS:
        learning = np.sort(learning)
        rows, winners = pick_items(X, learning), full[learning]
        if info.any_order:
            base, traces = _replay_votes(model, rows, winners, base, options, exchangeable, n_jobs)
            gates = Gates.of(base, info)
        else:
            traces = trace(engine.running_scores(rows, base, n_jobs), winners, base)
        importance = len(learning) / np.bincount(groups[learning])[groups[learning]]
        importance = np.resize(importance, traces.scores.shape[1])
        family = learned_family(traces, gates, info.n_members, importance, budget.disagreement)
    else:
        testing = np.arange(len(full))
        family = info.untrained_leads(base, gates.asked, gates.limits - gates.origins)

    traces = trace(engine.running_scores(pick_items(X, testing), base, n_jobs), full[testing], base)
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
        boundary=boundary.with_checks(info.useful_checks(boundary)),
        max_disagreement=budget.disagreement,
        n_rows=len(full),
        disagreement=seen,
        bound=bound,
        threshold=info.threshold,
    )


def _base_boundary(info: EnsembleInfo, options: RuleOptions, order: NDArray[np.int32]) -> StopRule:
    """The exact rule, with checks from the very first member."""
    base = info.by_class(options.exact_rule(info, order))
    if options.check_every is None:
        return base.with_checks(info.spaced_checks(base, first=0, least_step=1))
    return base


def _split(
    groups: NDArray[np.intp], classes: NDArray[Any], budget: Budget, random: Random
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


def _replay_votes(
    model: Model,
    X: RowsLike,
    full: NDArray[np.intp],
    base: StopRule,
    options: RuleOptions,
    exchangeable: bool,
    n_jobs: int | None,
) -> tuple[StopRule, Traces]:
    """Put first the members that add most to the final winners, and trace the votes.

    Exchangeable members could have come in any order, so there a row stands for many votes.
    """
    votes = np.array(list(model.engine.member_scores(X, range(model.info.n_members), n_jobs)))
    support = votes[:, np.arange(len(full)), full].sum(axis=1)
    best_first = base.order[np.argsort(-support[base.order], kind="stable")]
    base = _base_boundary(model.info, options, best_first)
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
