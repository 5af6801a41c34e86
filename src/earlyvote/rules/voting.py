"""Following a rule from Python, for engines that ask their members outside one kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import kernel
from earlyvote.compiled.simd import pointer
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import OPEN, StopRule, verdict

AddVotes = Callable[[NDArray[np.int32], NDArray[np.intp], NDArray[np.float64]], None]
"""Asks some members about some rows, and adds their votes to those rows of the tallies."""


def run_vote(
    add_votes: AddVotes, n_classes: int, boundary: StopRule, out: Outcome
) -> NDArray[np.float64]:
    """Fill ``out`` for one block, and give the tallies. Near ties are left to the engine."""
    rows, asked = np.arange(len(out.winners)), 0
    tallies = np.zeros((len(rows), n_classes))
    rule = boundary.arrays, boundary.refinement(n_classes)
    for check, end in enumerate(boundary.checks.tolist()):
        add_votes(boundary.order[asked:end], rows, tallies)
        n_open = settle(tallies, rows, check, *rule, out.winners, out.n_members)
        if n_open == 0:
            break
        rows, asked = rows[:n_open], end
    if len(out.votes):
        out.votes[:] = tallies
    return tallies


@kernel
def settle(
    tallies: Any, rows: Any, check: int, boundary: Any, refine: Any, winners: Any, n_members: Any
) -> int:
    """Test ``rows``, move those still open to the front of it, and count them."""
    n_classes, n_open = tallies.shape[1], 0
    for row in rows:
        winner = verdict(pointer(tallies, row * n_classes), n_classes, check, boundary, refine)
        winners[row], n_members[row], rows[n_open] = winner, boundary[0][check], row
        n_open += winner == OPEN
    return n_open
