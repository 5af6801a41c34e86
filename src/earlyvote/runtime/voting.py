"""Apply a stopping rule from Python, for engines that cannot ask all members in one kernel."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.contenders import too_far_behind
from earlyvote.model.rules.pairwise import NEVER
from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, SCORED, Refinement, RuleArrays, verdict
from earlyvote.runtime.outcome import Outcome
from earlyvote.support.jit.decorators import SMALL_REQUEST, deferrable, kernel
from earlyvote.support.jit.errors import StillCompilingError
from earlyvote.support.jit.simd import pointer

AddVotes = Callable[[NDArray[np.int32], NDArray[np.intp], NDArray[np.float64]], None]
"""``add_votes(members, rows, tallies)`` adds those members' votes to those rows' tallies."""


def run_vote(
    add_votes: AddVotes,
    n_classes: int,
    rule: RuleArrays,
    refinement: Refinement | None,
    out: Outcome,
    start: NDArray[np.float64] | float = 0.0,
) -> NDArray[np.float64]:
    """Run the vote for one block of rows, fill ``out``, and return the tallies.

    The engine must still resolve any row whose verdict is `NEAR_TIE`.
    """
    rows, asked = np.arange(len(out.verdicts), dtype=np.intp), 0
    tallies = np.full((len(rows), n_classes), start)
    contending, is_dropped = tallies, np.zeros(tallies.shape, bool)
    for check, end in enumerate(rule.checks.tolist()):
        add_votes(rule.order[asked:end], rows, tallies)
        if len(rule.max_deficits):
            contending = np.where(is_dropped, -np.inf, tallies)
            is_dropped[rows] |= too_far_behind(contending[rows], rule.max_deficits[check])
        n_open = settle(contending, rows, check, rule, refinement, out.verdicts, out.n_members)
        if n_open == 0:
            break
        rows, asked = rows[:n_open], end
    if len(out.scores):
        out.scores[:] = tallies
    return tallies


def settle(
    tallies: NDArray[np.float64],
    rows: NDArray[np.intp],
    check: int,
    rule: RuleArrays,
    refinement: Refinement | None,
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
) -> int:
    """Test ``rows`` of ``tallies`` (n_rows, n_classes), and write their verdicts and member counts.

    Move the rows that need more members to the front of ``rows``, and return how many there are.
    """
    try:
        return _settle(tallies, rows, check, rule, refinement, verdicts, n_members)
    except StillCompilingError:
        verdicts[rows] = found = plain_verdicts(tallies[rows], check, rule)
        n_members[rows], still_open = rule.checks[check], rows[found == OPEN]
        rows[: len(still_open)] = still_open
        return len(still_open)


def plain_verdicts(scores: NDArray[np.float64], check: int, rule: RuleArrays) -> NDArray[np.intp]:
    """Compute `verdict` in NumPy for ``scores`` (n_rows, n_scores), without a `Refinement`."""
    if len(rule.margins) == 0:
        return np.full(len(scores), SCORED)
    is_last = check == len(rule.checks) - 1
    if len(rule.cuts):
        is_above = scores[:, -1:] > rule.cuts[check, 1::2]
        found = is_above.sum(axis=1)
        stops = (is_above | (scores[:, -1:] < rule.cuts[check, ::2])).all(axis=1)
        if not is_last and rule.max_voted <= 1:
            stops &= (scores[:, 0] == 0) | (scores[:, -1] == 0)
    else:
        found, ranked = scores.argmax(axis=1), np.sort(scores, axis=1)
        top, second = ranked[:, -1], ranked[:, -2] if scores.shape[1] > 1 else np.zeros(len(scores))
        stops = top - second > rule.margins[check]
        if not is_last:
            column = np.ceil(second).clip(0, rule.enough.shape[1] - 1).astype(np.intp)
            stops |= (top >= rule.enough[check, column]) & (rule.enough[check, column] != NEVER)
            stops &= (scores > 0).sum(axis=1) <= rule.max_voted
    return np.where(stops, found, NEAR_TIE if is_last else OPEN)


@deferrable(lambda tallies, *others: len(tallies) <= SMALL_REQUEST and others[3] is None)
@kernel
def _settle(
    tallies: NDArray[np.float64],
    rows: NDArray[np.intp],
    check: int,
    rule: RuleArrays,
    refinement: Refinement | None,
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
) -> int:
    """The kernel of `settle`. With a ``refinement`` it has no NumPy fallback while it compiles."""
    n_classes, n_open = tallies.shape[1], 0
    for row in rows:
        found = verdict(pointer(tallies, row * n_classes), n_classes, check, rule, refinement)
        verdicts[row], n_members[row], rows[n_open] = found, rule.checks[check], row
        n_open += found == OPEN
    return n_open
