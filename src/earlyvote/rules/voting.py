"""Following a rule from Python, for engines that ask their members outside one kernel."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import kernel
from earlyvote.compiled.simd import pointer
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import OPEN, Refinement, RuleArrays, verdict

AddVotes = Callable[[NDArray[np.int32], NDArray[np.intp], NDArray[np.float64]], None]
"""Asks some members about some rows, and adds their votes to those rows of the tallies."""


def run_vote(
    add_votes: AddVotes,
    n_classes: int,
    rule: RuleArrays,
    refinement: Refinement | None,
    out: Outcome,
) -> NDArray[np.float64]:
    """Fill ``out`` for one block, and give the tallies. Near ties are left to the engine."""
    rows, asked = np.arange(len(out.verdicts), dtype=np.intp), 0
    tallies = np.zeros((len(rows), n_classes))
    for check, end in enumerate(rule.checks.tolist()):
        add_votes(rule.order[asked:end], rows, tallies)
        n_open = settle(tallies, rows, check, rule, refinement, out.verdicts, out.n_members)
        if n_open == 0:
            break
        rows, asked = rows[:n_open], end
    if len(out.scores):
        out.scores[:] = tallies
    return tallies


@kernel
def settle(
    tallies: NDArray[np.float64],
    rows: NDArray[np.intp],
    check: int,
    rule: RuleArrays,
    refinement: Refinement | None,
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
) -> int:
    """Test ``rows`` of ``tallies`` (n_rows, n_classes), filling their verdicts and member counts.

    Move those still open to the front of ``rows``, and return their number.
    """
    n_classes, n_open = tallies.shape[1], 0
    for row in rows:
        found = verdict(pointer(tallies, row * n_classes), n_classes, check, rule, refinement)
        verdicts[row], n_members[row], rows[n_open] = found, rule.checks[check], row
        n_open += found == OPEN
    return n_open
