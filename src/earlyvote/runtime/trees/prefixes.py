"""Reading less: a boosted model's first members settle most rows, and use few of its columns.

A *prefix* is the members up to one of the rule's checks. Only the columns that it uses are computed
and binned, such as CatBoost's counters. The rows that it leaves open start again with a longer
prefix, and at last with all the members. A prefix has the rule's own checks, so no verdict or
member count changes.

Rows that are already in memory take no prefixes: reading them again costs more than binning them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.trees.ensemble import LEAF, TreeEnsemble
from earlyvote.runtime.trees.kernels.choice import KernelSet, MakeKernels
from earlyvote.runtime.trees.kernels.kernel import Job

FEWEST_ROWS = 2048
"""A smaller batch would leave too few open rows to fill a tile."""

_COLUMN_COST = 3.7  # In nanoseconds, for computing and binning one cell.
# A prefix must cost at most this share of reading the next one's columns. Even if no row exits, all
# the prefixes together then cost less than that reading does.
_LARGEST_SHARE = 0.5
_PASS_COST = 10.0  # For listing the open rows, and putting their results back.


class Prefix(NamedTuple):
    kernels: KernelSet
    rule: StopRule
    """The rule up to the prefix's last check, where a row that stays open gets `NEAR_TIE`."""
    columns: NDArray[np.int32]
    """The columns that the kernels take."""


def choose_prefixes(whole: KernelSet, make_kernels: MakeKernels, rule: StopRule) -> list[Prefix]:
    """Return the prefixes that are worth running before the ``whole`` ensemble, shortest first."""
    trees, job = whole.trees, Job(rule.arrays, rule, np.float32)
    if trees.are_alike or trees.has_slopes:
        return []
    reading = _COLUMN_COST * _count_columns(trees, rule.checks)
    member_cost = whole.estimate(FEWEST_ROWS, job)[0] / FEWEST_ROWS / job.middle_check
    cost = reading + member_cost * rule.checks + _PASS_COST

    prefixes, following = [], len(rule.checks) - 1
    for check in reversed(range(following)):
        if cost[check] > _LARGEST_SHARE * reading[following]:
            continue
        narrow, columns = trees.segment(0, int(rule.checks[check])).on_used_columns()
        own_rule, following = rule.with_checks(np.arange(check + 1)), check
        prefixes.append(Prefix(KernelSet(narrow, make_kernels), own_rule, columns))
    return prefixes[::-1]


def _count_columns(trees: TreeEnsemble, checks: NDArray[np.int32]) -> NDArray[np.intp]:
    """Return the number of columns that the members up to each check use."""
    member, is_split = trees.tree_members.repeat(np.diff(trees.starts)), trees.feature != LEAF
    first_use = np.full(trees.n_features, trees.n_members)
    np.minimum.at(first_use, trees.feature[is_split], member[is_split])
    return np.sort(first_use).searchsorted(checks)
