"""Measuring how often a rule changes labels."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.aliases import RowsLike
from earlyvote.calibration.bounds import interval
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.groups import read_groups
from earlyvote.model import Model
from earlyvote.pickling import public
from earlyvote.ranking import TopK, best_by_scores, find_best
from earlyvote.routes import Router
from earlyvote.rules.choose import RuleOptions, choose_rule
from earlyvote.rules.ranking import Ranking, count_best
from earlyvote.rules.rule import Rule


@public
@dataclass(frozen=True)
class Audit:
    """A predictor's labels beside the full model's, or the original's, on the same rows.

    Attributes
    ----------
    disagreement : float
        The share of rows whose labels differ. Numbers differ if rounding cannot explain it. For
        ``top_k``: the share of a group's best rows that is missed, on average over the groups.
    interval : tuple of float
        A 95% interval for it: exact for rows, and cautious for groups.
    n_rows : int
        The rows that were compared.
    by_class : dict
        An `Audit` for each label that the full model gave, over the rows that it gave it to.
    misread_rows : tuple of int, or None
        The positions in ``X`` where even the exact rule differs from the original. Stopping early
        explains none of them, so there should be none. None if no original was given.
    """

    disagreement: float
    interval: tuple[float, float]
    n_rows: int
    by_class: dict[Hashable, "Audit"] = field(default_factory=dict)
    misread_rows: tuple[int, ...] | None = None


def summarise(changed: NDArray[np.bool_]) -> tuple[float, tuple[float, float], int]:
    return float(changed.mean()), interval(int(changed.sum()), len(changed)), len(changed)


def differing_rows(ours: Any, theirs: Any) -> NDArray[np.bool_]:
    """Compare two results of ``predict``, allowing numbers the last few bits."""
    ours, theirs = (a.toarray() if is_sparse(a) else np.asarray(a) for a in (ours, theirs))
    if ours.shape != theirs.shape:
        raise ValueError(
            f"Cannot compare with the original: its answers have the shape {theirs.shape}, and the "
            f"predictor's {ours.shape}."
        )
    if ours.dtype.kind == theirs.dtype.kind == "f":
        # A forest's own threads add in any order, which can cancel down to small numbers.
        error, finite = 16 * np.finfo(ours.dtype).eps, np.abs(theirs[np.isfinite(theirs)])
        typical = np.median(finite) if len(finite) else 0.0
        same = np.isclose(ours, theirs, error, error * typical, equal_nan=True)
    else:
        same = ours == theirs
    return np.asarray(~same.reshape(len(same), -1).all(axis=1))


def compare(early: NDArray[np.intp], full: NDArray[np.intp], classes: NDArray[Any]) -> Audit:
    changed, labels = early != full, classes.tolist()
    by_class = {
        labels[index]: Audit(*summarise(changed[full == index])) for index in np.unique(full)
    }
    return Audit(*summarise(changed), by_class)


def audit_rows(
    router: Router, X: RowsLike, rule: Rule, theirs: Any, n_jobs: int | None
) -> tuple[Audit, NDArray[np.bool_]]:
    """Compare with ``theirs``, the original's answers, or if that is None with the full model's.

    Give the audit, and which rows differ even with no early stop.
    """
    whole = router.model
    if not whole.gives_one_class:
        ours = router.run(X, lambda model, rows: model.respond("predict", rows, n_jobs))
        misread = differing_rows(ours, ours if theirs is None else theirs)
        return Audit(*summarise(misread)), misread
    exact = choose_rule(whole.info, RuleOptions.checked(1.0)) if whole.can_stop else rule

    def work(model: Model, rows: RowsLike) -> list[NDArray[np.intp]]:
        return [model.decide(rows, each.boundary, n_jobs).verdicts for each in (rule, exact)]

    early, full = router.run(X, work)
    theirs = full if theirs is None else theirs
    misread = (early if rule.kind == "exact" else full) != theirs
    return compare(early, theirs, whole.class_head.classes), misread


def audit_ranking(
    router: Router,
    X: RowsLike,
    groups: ArrayLike | None,
    ranking: Ranking,
    theirs: NDArray[Any] | None,
    n_jobs: int | None,
) -> Audit:
    """Measure the share of each group's best that is missed. ``theirs`` are scores."""

    def work(model: Model, rows: RowsLike) -> tuple[TopK, NDArray[Any]]:
        found = find_best(model, rows, groups, ranking, ranking, n_jobs)
        return found, model.head.score(model.scores(rows, n_jobs))

    found, ours = router.run(X, work)
    grouped = read_groups(groups, len(ours))
    best = best_by_scores(ours if theirs is None else theirs, grouped, ranking)
    is_missed, counts = ~np.isin(best, found.indices), count_best(ranking.k, grouped.sizes)
    misread = (
        None if theirs is None else tuple(np.flatnonzero(differing_rows(ours, theirs)).tolist())
    )
    if len(counts) == 1:  # Then its best rows are the units.
        return Audit(*summarise(is_missed)[:2], len(ours), misread_rows=misread)
    losses = np.add.reduceat(is_missed, np.cumsum(counts) - counts, dtype=float) / counts
    # Of all losses with one mean, those of 0 or 1 vary most, so their interval is a safe one.
    low = interval(int(losses.sum()), len(losses))[0]
    high = interval(int(np.ceil(losses.sum())), len(losses))[1]
    return Audit(float(losses.mean()), (low, high), len(ours), misread_rows=misread)
