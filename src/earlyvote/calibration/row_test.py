"""Test candidate exit thresholds on the test rows, and describe the result in a `Rule`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.bounds import ratio_upper_bound, upper_bound
from earlyvote.calibration.budget import Budget
from earlyvote.calibration.gates import Replay, Traces
from earlyvote.calibration.guards import ClassCounts, allowed_changes, allowed_stand_ins
from earlyvote.calibration.stand_ins import StandIns
from earlyvote.model.rules.rule import BOUNDED_ROWS, ClassChanges, Rule

Limits: TypeAlias = NDArray[np.float64]


def last_to_pass(family: Iterable[Limits], passes: Callable[[Limits], bool]) -> Limits | None:
    """Return the last candidate before the first that fails (fixed-sequence testing), or None."""
    return next(reversed(list(takewhile(passes, family))), None)


def promise(
    exact: Rule, budget: Budget, n_rows: int, seen: float, bound: float, *notes: str
) -> Rule:
    """Return ``exact`` marked as calibrated. The caller still has to set its thresholds."""
    return replace(
        exact,
        kind="calibrated",
        confidence=budget.confidence,
        notes=notes,
        max_disagreement=budget.disagreement,
        n_rows=n_rows,
        disagreement=seen,
        bound=bound,
    )


class RowTest:
    """Tests a candidate against the overall bound and the limits on classes.

    A candidate must pass every part of the test. So one that breaks any promise passes with no more
    than the error rate of that part, and the parts need no correction for multiple testing.

    ``full`` (n_rows,) holds the full model's class indices. ``exempt`` lists small classes that the
    caller protects in another way. The bounds count each changed label ``change_weight`` times.
    ``replay`` takes the place of ``traces.pick``: see `Gates.replay`.
    """

    def __init__(
        self,
        traces: Traces,
        full: NDArray[np.intp],
        classes: NDArray[Any],
        budget: Budget,
        stand_ins: StandIns | None = None,
        exempt: Iterable[int] = (),
        change_weight: float = 1.0,
        replay: Callable[[NDArray[np.bool_]], Replay] | None = None,
    ) -> None:
        self._classes, self._budget, self._stand_ins = classes, budget, stand_ins
        self._sizes, self._weight = np.bincount(full, minlength=len(classes)), change_weight
        may_change = (traces.answers != full).any(axis=0)
        self._replay, self._full = (replay or traces.pick)(may_change), full[may_change]
        self._allowed = allowed_changes(self._sizes, budget)
        for counts in self._allowed:
            counts[list(exempt)] = len(full)

    def count(self, limits: Limits) -> ClassCounts:
        early = self._replay.early_labels(limits, self._full)
        return ClassCounts.between(early, self._full, len(self._classes))

    def _weighted(self, counts: ClassCounts) -> ClassCounts:
        if self._weight == 1:
            return counts
        # Round the running total, so that rounding errors do not add up over many small counts.
        lost, gained = (
            np.diff(np.round(each.cumsum() * self._weight), prepend=0).astype(np.intp)
            for each in counts
        )
        return ClassCounts(np.minimum(lost, self._sizes), gained)

    def passes(self, limits: Limits) -> bool:
        counts, budget = self.count(limits), self._budget
        if self._disagreement(counts)[1] > budget.disagreement:
            return False
        if not budget.guards_classes:
            return True
        return self._weighted(counts).are_within(self._allowed) and self._keeps_stand_ins(limits)

    def _disagreement(self, counts: ClassCounts) -> tuple[float, float]:
        """Return the observed disagreement and its bound, overall or in the worst class."""
        lost, sizes = counts.lost, self._sizes
        if not self._budget.is_per_class:
            lost, sizes = lost.sum(keepdims=True), sizes.sum(keepdims=True)
        pairs = zip(lost.tolist(), sizes.tolist(), strict=True)
        bound = max(upper_bound(*pair, self._budget.confidence) for pair in pairs)
        return float((lost / sizes).max()), min(bound * self._weight, 1.0)

    def _keeps_stand_ins(self, limits: Limits) -> bool:
        if self._stand_ins is None:
            return True
        traces, labels = self._stand_ins
        is_lost = traces.early_labels(limits, labels) != labels
        return all(
            n_lost <= allowed_stand_ins(self._sizes[label], np.sum(labels == label), self._budget)
            for label, n_lost in zip(*np.unique(labels[is_lost], return_counts=True), strict=True)
        )

    def describe(
        self, exact: Rule, limits: Limits, n_rows: int, seen: ClassCounts | None = None
    ) -> Rule:
        """Return a rule that states the promise of ``limits``, which have passed the test.

        ``n_rows`` is the number of calibration rows. If the caller has made the rule stricter since
        the test, ``seen`` counts the changes that remain.
        """
        budget, tested = self._budget, self.count(limits)
        seen, weighted = seen or tested, self._weighted(tested)
        share, bound = self._disagreement(seen)[0], self._disagreement(tested)[1]
        scope, worst = (
            (" of each class", " in the worst class") if budget.is_per_class else ("", "")
        )
        note = (
            f"with probability {budget.confidence}, at most {100 * budget.disagreement:g}% of the "
            f"labels{scope} differ from the original's, on data like the {n_rows:,} calibration "
            f"rows. On the {self._sizes.sum():,} test rows, {share:.3%} differed{worst}, for a "
            f"bound of {bound:.3%}."
        )
        by_class = {
            label: ClassChanges(
                int(self._sizes[index]),
                int(seen.lost[index]),
                int(seen.gained[index]),
                *self._class_bounds(index, weighted),
            )
            for index, label in enumerate(self._classes.tolist())
        }
        rule = promise(exact, budget, n_rows, share, bound, note, *self._describe_guard())
        return replace(rule, per_class=budget.per_class, by_class=by_class)

    def _class_bounds(self, index: int, counts: ClassCounts) -> tuple[float | None, float | None]:
        """Return the bounds on a class's loss and gain, or None for one that was not tested."""
        budget, size = self._budget, int(self._sizes[index])
        lost = upper_bound(int(counts.lost[index]), size, budget.confidence)
        if budget.guards_classes and size >= BOUNDED_ROWS:
            return lost, ratio_upper_bound(int(counts.gained[index]), size, budget.confidence)
        return (lost if budget.is_per_class else None), None

    def _describe_guard(self) -> list[str]:
        budget, n_small = self._budget, int(np.count_nonzero(self._sizes < BOUNDED_ROWS))
        if not budget.guards_classes:
            return [] if budget.is_per_class else ["No class is guarded: a rare one may be lost."]
        notes = []
        if n_small < len(self._sizes):
            notes.append(
                f"With the same probability, no class with {BOUNDED_ROWS} test rows or more "
                f"loses or gains over {100 * budget.class_limit:g}% of its rows."
            )
        if n_small:
            which = "One class has" if n_small == 1 else f"{n_small:,} classes have"
            notes.append(
                f"{which} fewer than {BOUNDED_ROWS} test rows, and "
                f"{'is' if n_small == 1 else 'are'} guarded without a bound."
            )
        return notes
