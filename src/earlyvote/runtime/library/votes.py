"""Applying a stopping rule to a vote among whole models, all of which have been asked."""

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, Refinement, RuleArrays, verdict
from earlyvote.support.jit.decorators import kernel
from earlyvote.support.jit.simd import pointer


@kernel
def replay_vote(
    tallies: NDArray[np.float64],
    rule: RuleArrays,
    refinement: Refinement | None,
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
) -> None:
    """Find where each row stops, from its ``tallies`` (n_rows, n_checks * n_classes).

    ``verdicts`` must hold the winners of the full vote, which remain for the near ties.
    """
    n_classes = tallies.shape[1] // len(rule.checks)
    for row in range(len(tallies)):
        for check in range(len(rule.checks)):
            tally = pointer(tallies, row * tallies.shape[1] + check * n_classes)
            found = verdict(tally, n_classes, check, rule, refinement)
            if found != OPEN:
                n_members[row] = rule.checks[check]
                verdicts[row] = verdicts[row] if found == NEAR_TIE else found
                break
