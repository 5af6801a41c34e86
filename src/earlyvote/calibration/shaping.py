"""Fit candidate exit thresholds on the learning rows. The test rows are never used here.

The candidates come strictest first, from lowering the price of a changed label against the cost of
a member. The members that most support the final winners are asked first, except in boosting.
Exchangeable members are also replayed in other orders, so that one row stands for many votes. A
change to a rare class costs more.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.budget import Budget
from earlyvote.calibration.dropping import drop_if_it_pays
from earlyvote.calibration.families import learned_family
from earlyvote.calibration.gates import BandGates, Gates, Traces, make_gates
from earlyvote.calibration.guards import find_rare, find_scarce
from earlyvote.calibration.stand_ins import make_stand_ins
from earlyvote.model.rules.choose import RuleOptions
from earlyvote.model.rules.ensemble_info import EnsembleInfo
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.runtime.engine import add_up
from earlyvote.runtime.runner import Runner
from earlyvote.support.aliases import RowsLike

_TRACE_CELLS = 1 << 20
_REPLAY_CELLS = 1 << 26  # Testing drops may hold every class's score at every check.
_ENOUGH_ROWS = 12
"""A rare class with fewer learning rows is topped up with stand-ins. A gate that could only predict
such a class is never used."""
_ROWS_TO_DROP = 2 * _ENOUGH_ROWS
"""A guarded class with fewer learning rows is never dropped: too few test rows would show it."""


class Family(NamedTuple):
    gates: Gates
    leads: list[NDArray[np.float64]]
    """The candidates, strictest first. Each holds the lead needed at each gate."""


def base_boundary(
    info: EnsembleInfo, options: RuleOptions, order: NDArray[np.int32], step: int | None = None
) -> StopRule:
    """Return the exact rule, with a first check after ``step`` members, and none closer."""
    base = info.by_class(options.exact_rule(info, order))
    if options.check_every is None:
        step = step or info.least_calibrated_step
        return base.with_checks(info.spaced_checks(base, first=step - 1, least_step=step))
    return base


def shape_family(
    runner: Runner,
    X: RowsLike,
    full: NDArray[np.intp],
    gates: Gates,
    budget: Budget,
    options: RuleOptions,
    exchangeable: bool,
    n_jobs: int | None,
    n_test_rows: int,
) -> Family:
    """Return the gates and their candidate thresholds, fitted on the learning rows ``X``.

    ``full`` (n_rows,) holds the full model's class indices for those rows.
    """
    info, engine = runner.model.info, runner.engine
    sizes = np.bincount(full, minlength=info.n_classes)
    weights = _weigh_classes(sizes, budget)
    if info.any_order:
        votes = np.array(list(engine.member_scores(X, range(info.n_members), n_jobs)))
        support = votes[:, np.arange(len(full)), full] @ weights[full]
        order = gates.base.order[np.argsort(-support[gates.base.order], kind="stable")]
        gates = make_gates(base_boundary(info, options, order), info)
        traces = _replay(votes, gates, options, exchangeable)
    else:
        tallies = list(engine.running_scores(X, gates.base, n_jobs))
        if isinstance(gates, BandGates):
            gates = gates.fitted(tallies, engine.scores(X, n_jobs))
        traces = gates.trace(tallies)

    labels = np.resize(full, traces.scores.shape[1])
    if budget.guards_classes:  # A change is one class's loss and another's gain.
        changes = np.maximum(weights[labels], weights[traces.answers])
        importance = np.where(traces.answers != labels, changes, 1.0)
    else:
        importance = weights[labels]

    least_leads, scarce = np.zeros(len(gates.asked)), _too_few_to_shape(sizes, budget)
    if len(scarce):
        extra, stood_for = make_stand_ins(runner, X, gates, scarce, options.random, n_jobs)
        is_lost, n_replays = extra.answers != stood_for, len(labels) // len(full)
        # A class's stand-ins together weigh as much as the rows that the class lacks.
        n_each = np.count_nonzero(stood_for == stood_for[0])
        each = (weights * (_ENOUGH_ROWS - sizes) * n_replays / n_each).clip(1)
        importance = np.hstack([importance, np.where(is_lost, each[stood_for], 1.0)])
        traces, labels = Traces.joined([traces, extra]), np.append(labels, stood_for)
        # Boosting on a rare class can produce huge leaves, which the learning rows may never reach.
        # So a lead that one later round could overturn is not enough to rule the class out.
        rules_out = (is_lost & (extra.scores > gates.origins[:, None])).any(axis=1)
        least_leads[rules_out] = info.largest_step(gates.asked)[rules_out]

    leads, wrong = traces.scores - gates.origins[:, None], traces.answers != labels
    gives_scarce_only = (np.isin(traces.answers, scarce) | (leads <= 0)).all(axis=1)
    # Too few rows show what the class would wrongly gain at these gates.
    leads[gives_scarce_only] = -np.inf
    family = learned_family(
        leads, wrong, gates.asked, info.n_members, importance, budget.disagreement
    )
    family = [np.maximum(each, least_leads) for each in family]
    if info.can_drop_classes and n_test_rows * len(gates.asked) * info.n_classes <= _REPLAY_CELLS:
        may_drop = (sizes >= _ROWS_TO_DROP) | (not budget.guards_classes)
        every_check = np.array([*tallies, engine.scores(X, n_jobs)])
        gates = drop_if_it_pays(gates, may_drop, every_check, family, budget.disagreement)
    return Family(gates, family)


def _too_few_to_shape(sizes: NDArray[np.intp], budget: Budget) -> NDArray[np.intp]:
    if not budget.guards_classes:
        return np.empty(0, np.intp)
    scarce = find_scarce(sizes, budget)
    return scarce[sizes[scarce] < _ENOUGH_ROWS]


def _weigh_classes(sizes: NDArray[np.intp], budget: Budget) -> NDArray[np.float64]:
    """Return the cost of a changed label in each class, relative to an unweighted cost of 1."""
    if budget.is_per_class:
        return np.asarray(sizes.sum() / np.maximum(sizes, 1))
    if not budget.guards_classes:
        return np.ones(len(sizes))
    # At this weight, a rare class that is changed up to its limit uses up the whole budget.
    allowed = budget.class_limit * np.maximum(sizes, _ENOUGH_ROWS)
    weights = np.maximum(budget.disagreement * sizes.sum() / allowed, 1)
    return np.where(find_rare(sizes), weights, 1.0)


def _replay(
    votes: NDArray[np.float64], gates: Gates, options: RuleOptions, exchangeable: bool
) -> Traces:
    """Trace ``votes`` (n_members, n_rows, n_classes) in the rule's order, then in random orders.

    Exchangeable members could have come in any order, so each shuffle is another valid example.
    Other members are traced in the rule's order only.
    """
    order, checks = gates.base.order, gates.base.checks
    n_orders = min(_TRACE_CELLS // (votes.shape[1] * len(checks)), 32) if exchangeable else 1
    orders = [order, *(options.random.permutation(order) for _ in range(n_orders - 1))]
    return Traces.joined(gates.trace(add_up((votes[m] for m in o), checks[:-1])) for o in orders)
