"""Find the earliest exit thresholds that keep the disagreement within a budget.

The method is Learn then Test, with fixed-sequence testing. The calibration rows are split in two.
The *learning rows* fit candidate exit thresholds, strictest first. The *test rows* then test each
candidate in turn with a Clopper-Pearson bound, until one fails, and the last to pass is kept.

The promise breaks only if the first candidate that is truly over the budget passes. So the whole
search has the error rate of a single test.
"""

import inspect
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.bounds import rows_needed
from earlyvote.calibration.budget import Budget
from earlyvote.calibration.copies import refuse_copies
from earlyvote.calibration.freshness import Checked, check_freshness
from earlyvote.calibration.gates import Gates, make_gates
from earlyvote.calibration.guards import find_scarce
from earlyvote.calibration.row_test import RowTest, last_to_pass
from earlyvote.calibration.shaping import base_boundary, shape_family
from earlyvote.calibration.stand_ins import make_stand_ins
from earlyvote.inputs.items import pick_items, read_items
from earlyvote.model.rules.choose import RuleOptions, choose_rule
from earlyvote.model.rules.ensemble_info import EnsembleInfo
from earlyvote.model.rules.rule import Rule
from earlyvote.runtime.runner import Runner
from earlyvote.support.aliases import Random, RowsLike

_LEARNING_SHARE, _FEWEST_LEARNING_ROWS, _LEARNING_CELLS = 0.2, 100, 1 << 24


def warn_of_no_boundary(budget: Budget, tested: str) -> str:
    """Warn that no candidate passed the test, and return the warning as a note for the rule."""
    note = (
        f"No early exit could be shown to keep within max_disagreement={budget.disagreement} on "
        f"{tested}, so the exact rule runs. More rows may help."
    )
    # Name the caller's line. How many frames lie between depends on the plan that runs the steps.
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("earlyvote."):
        frame, level = frame.f_back, level + 1
    warnings.warn(note, stacklevel=level)
    return note


def calibrate(
    runner: Runner,
    X: RowsLike,
    budget: Budget,
    options: RuleOptions,
    exchangeable: bool,
    n_jobs: int | None,
) -> Rule:
    """Return the calibrated rule, or the exact rule if no candidate passes.

    ``X`` is the output of the model's steps.
    """
    X, info, classes = read_items(X), runner.model.info, runner.model.class_head.classes
    exact = choose_rule(info, options._replace(confidence=1.0))
    gates = gates_to_calibrate(info, options, exact)
    X, change_weight, notes = Checked(X) if gates is None else check_freshness(runner, X, n_jobs)
    full, _, final_scores = runner.decide(X, exact.boundary, n_jobs, with_scores=True)
    split = split_calibration(full, classes, budget, options.random)
    if gates is None:
        return replace(exact, notes=("There is nothing to calibrate.",))

    refuse_copies(final_scores)
    settings = budget, options, exchangeable, n_jobs, change_weight
    rule, n_tested = fit_and_test(runner, X, full, split, gates, exact, *settings)
    if rule is None:
        tested = f"{n_tested:,} test rows" + ", and to protect each class" * budget.guards_classes
        return replace(exact, notes=(warn_of_no_boundary(budget, tested), *notes))
    return replace(rule, notes=(*rule.notes, *notes))


def gates_to_calibrate(info: EnsembleInfo, options: RuleOptions, exact: Rule) -> Gates | None:
    """Return the points at which a row could exit early, or None if there are none."""
    gates = make_gates(base_boundary(info, options, exact.boundary.order), info)
    has_gates = len(gates.asked) if info.has_bands else np.isfinite(gates.limits).any()
    return gates if info.n_classes > 1 and has_gates else None


def fit_and_test(
    runner: Runner,
    X: RowsLike,
    full: NDArray[np.intp],
    split: tuple[NDArray[np.intp], NDArray[np.intp]],
    gates: Gates,
    exact: Rule,
    budget: Budget,
    options: RuleOptions,
    exchangeable: bool,
    n_jobs: int | None,
    change_weight: float = 1.0,
) -> tuple[Rule | None, int]:
    """Return the last candidate to pass its test, if any, and the number of test rows.

    ``full`` (n_rows,) holds the full model's class indices. ``split`` is as `split_calibration`
    returns it.
    """
    info, classes, (learning, testing) = runner.model.info, runner.model.class_head.classes, split
    n_traced = 2 if info.has_bands else info.n_classes
    learning = np.sort(learning[: _LEARNING_CELLS // (info.n_members * n_traced)])
    if len(learning) >= _FEWEST_LEARNING_ROWS:
        shaping = pick_items(X, learning), full[learning]
        gates, family = shape_family(
            runner, *shaping, gates, budget, options, exchangeable, n_jobs, len(testing)
        )
    else:
        testing, family = np.arange(len(full)), gates.untrained_leads(info)

    rows, labels, stand_ins = pick_items(X, testing), full[testing], None
    scarce = find_scarce(np.bincount(labels, minlength=len(classes)), budget)
    if budget.guards_classes and len(scarce):
        stand_ins = make_stand_ins(runner, rows, gates, scarce, options.random, n_jobs)
    traces = gates.trace(runner.engine.running_scores(rows, gates.base, n_jobs))
    replay = partial(gates.replay, traces, runner.engine, rows, n_jobs)
    test = RowTest(traces, labels, classes, budget, stand_ins, (), change_weight, replay)
    boundaries = (np.minimum(gates.origins + leads, gates.limits) for leads in family)
    if (limits := last_to_pass(boundaries, test.passes)) is None:
        return None, len(testing)
    boundary, rule = gates.rule(limits), test.describe(exact, limits, len(full))
    return replace(rule, boundary=boundary.with_checks(info.useful_checks(boundary))), len(testing)


def split_calibration(
    full: NDArray[np.intp],
    classes: NDArray[Any],
    budget: Budget,
    random: Random,
    learning_share: float = _LEARNING_SHARE,
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the positions of the learning rows, shuffled, and of the test rows.

    Enough test rows are always kept for the bound. ``full`` (n_rows,) holds the full model's class
    indices.
    """
    groups = full if budget.is_per_class else np.zeros_like(full)
    needed, order = (
        rows_needed(budget.disagreement, budget.confidence),
        random.permutation(len(groups)),
    )
    learns = np.zeros(len(groups), bool)
    for group, label in enumerate(classes.tolist() if budget.is_per_class else [None]):
        rows = order[groups[order] == group]
        if len(rows) < needed:
            which = f" that the full model labels {label!r}" if budget.is_per_class else ""
            raise ValueError(
                f"max_disagreement={budget.disagreement} needs at least {needed:,} calibration "
                f"rows{which}, but there are {len(rows):,}. Give more rows, or a larger budget."
            )
        learns[rows[: min(int(learning_share * len(rows)), len(rows) - needed)]] = True
    return order[learns[order]], np.flatnonzero(~learns)
