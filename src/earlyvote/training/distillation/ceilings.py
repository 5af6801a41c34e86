"""Protecting rare classes under a distilled stage.

A single threshold on the gap would have to be very high to protect a rare class. So such a class
gets a *ceiling*: a row goes to the original if the stage gives the class that probability or more.
Ceilings only pass more rows on, so every bound that holds for the threshold still holds, and they
can be chosen on the same rows.
"""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import pairwise_distances_argmin_min

from earlyvote.calibration.budget import Budget
from earlyvote.calibration.guards import allowed_changes, allowed_stand_ins, find_rare, find_scarce
from earlyvote.calibration.stand_ins import N_NEAREST
from earlyvote.compiler.lower import CompiledModel
from earlyvote.model.cascade.stages import Distilled
from earlyvote.model.rules.rule import BOUNDED_ROWS
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.runtime.cascade.distilled import DistilledEngine
from earlyvote.runtime.cascade.stage import Guesses
from earlyvote.training.distillation.teacher import Targets, Teacher


def classes_with_ceilings(sizes: NDArray[np.intp], budget: Budget) -> NDArray[np.intp]:
    """Return the rare classes that have no bound of their own.

    With two classes the threshold on the gap is enough, unless a class is scarce (`find_scarce`).
    """
    if not budget.guards_classes:
        return np.empty(0, np.intp)
    if len(sizes) == 2:
        return find_scarce(sizes, budget)
    return np.flatnonzero(find_rare(sizes) & (sizes < BOUNDED_ROWS))


def ask_nearness(
    teacher: Teacher, X: Any, labels: NDArray[np.intp], n_classes: int, budget: Budget
) -> Targets | None:
    """Return the original's soft labels for the testing rows, if any class will need stand-ins."""
    sizes = np.bincount(labels, minlength=n_classes)
    if not (budget.guards_classes and len(find_scarce(sizes, budget))):
        return None
    twin = copy.copy(teacher)  # What it learns from testing rows must not influence the stage.
    targets = twin.begin(X, labels)
    teacher.n_left = twin.n_left
    return targets


def choose_ceilings(
    cascade: Cascade[Any],
    X: Any,
    labels: NDArray[np.intp],
    nearness: Targets | None,
    guesses: Guesses,
    gap: float,
    budget: Budget,
) -> NDArray[np.float64] | None:
    """Return the highest ceilings (n_classes,) at which no rare class loses too many rows."""
    sizes = np.bincount(labels, minlength=cascade.n_scores)
    allowed, scarce = allowed_changes(sizes, budget), find_scarce(sizes, budget)
    ceilings, is_answered = np.full(len(sizes), np.inf), guesses.confidence > gap
    for label in classes_with_ceilings(sizes, budget).tolist():
        shares, is_given = guesses.shares[:, label], guesses.leaders == label
        is_ruled_out, is_own = is_answered & ~is_given, labels == label
        n_gained = np.count_nonzero(is_answered & is_given & ~is_own)
        candidates = [_highest_ceiling(shares[is_ruled_out & is_own], allowed.lost[label])]
        if label in scarce or n_gained > allowed.gained[label]:
            # An accepted winner has at least this probability, so the stage never answers with it.
            candidates.append(max(gap, 1 / len(sizes)))
        if label in scarce:
            assert nearness is not None
            rows = _nearest_rows(cascade, X, nearness, label)
            n_allowed = allowed_stand_ins(sizes[label], len(rows), budget)
            candidates.append(_highest_ceiling(shares[rows][is_ruled_out[rows]], n_allowed))
        ceilings[label] = min(candidates)
    return ceilings if np.isfinite(ceilings).any() else None


def _highest_ceiling(shares: NDArray[np.float64], n_allowed: int) -> float:
    """Return the highest ceiling that has at most ``n_allowed`` of the shares below it."""
    return float(np.sort(shares)[n_allowed]) if len(shares) > n_allowed else np.inf


def _nearest_rows(cascade: Cascade[Any], X: Any, targets: Targets, label: int) -> NDArray[np.intp]:
    """Return the rows to which the original gives the most probability of one class.

    If too few rows stand out, as when the original returns only labels, their nearest neighbours
    are added. If none stands out, any row could belong to the class.
    """
    nearness = targets[:, label] / targets.max(axis=1)
    if targets.shape[1] > 2:  # The lowest probability counts as 0, whatever the others are.
        nearness[targets[:, label] <= 1.001 * targets.min(axis=1)] = 0
    is_near, distances = nearness > nearness.min(), np.zeros(len(nearness))
    if 0 < np.count_nonzero(is_near) < N_NEAREST:
        first = cascade.early[0]
        assert isinstance(first, Distilled)
        seen = X if first.features is None else cascade.layout.seen_in_whole(X)
        engine = DistilledEngine(first, CompiledModel(first.model))
        table = np.zeros((len(nearness), first.width), np.float32)
        if encoded := engine.encode(seen, np.arange(len(nearness))):
            table[encoded[0]] = encoded[1]
        distances = pairwise_distances_argmin_min(table, table[is_near])[1]
    return np.lexsort((distances, -nearness))[:N_NEAREST]
