"""Dropping the classes that have fallen too far behind, under a rule with ``max_deficits``.

A row's *contenders* are the classes that it has not dropped. A class's *deficit* is how far its
score is behind the leading contender's. The rule ignores a dropped class for the rest of that row,
so a kernel may skip its trees.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, RuleArrays
from earlyvote.support.jit.decorators import inlined
from earlyvote.support.jit.types import Pointer

MOST_CLASSES = 32
"""Kernels keep a row's contenders as the bits of one int32."""
EVERY_CLASS = -1


@inlined
def verdict_among(
    scores: Pointer[Any], n_scores: int, check: int, rule: RuleArrays, contenders: int
) -> tuple[int, int]:
    """Return the `verdict` on one row's ``contenders``, and those that remain after the check.

    The code is also compiled for the GPU.
    """
    top, second, leader = -np.inf, -np.inf, 0
    for index in range(n_scores):
        score = float(scores[index]) if contenders >> index & 1 else -np.inf
        leader += (index - leader) * (score > top)
        second, top = max(second, min(score, top)), max(score, top)
    if top - second > rule.margins[check]:
        return leader, contenders
    for index in range(n_scores):
        is_behind = top - float(scores[index]) > rule.max_deficits[check, index]
        contenders &= ~(int(is_behind) << index)
    return NEAR_TIE if check == len(rule.checks) - 1 else OPEN, contenders


def too_far_behind(
    contending: NDArray[np.float64], max_deficits: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Mark the classes to drop, by one check's ``max_deficits`` (n_classes,).

    ``contending`` (n_rows, n_classes) holds the scores, with minus infinity for dropped classes.
    """
    return np.asarray(contending.max(axis=1, keepdims=True) - contending > max_deficits)
