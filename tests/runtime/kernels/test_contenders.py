"""Rules that drop classes, on drawn trees, beside a replay of one row at a time."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from earlyvote.model.rules.pairwise import NEVER
from earlyvote.model.rules.stop_rule import NEAR_TIE, StopRule
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.byte_parallel import ByteParallel
from earlyvote.runtime.trees.kernels.float_walk import FloatWalk
from earlyvote.runtime.trees.kernels.kernel import Job, Values
from earlyvote.runtime.trees.kernels.plain import Plain
from earlyvote.runtime.trees.kernels.sorted_bytes import SortedBytes
from earlyvote.runtime.trees.kernels.tree_parallel import TreeParallel
from tests.helpers import replay_with_drops
from tests.runtime.kernels.test_rounded import N_MEMBERS, draw_model

CHECKS = np.array([2, 5, 14, 20, N_MEMBERS], np.int32)


def dropping_rule(random, at_checks):
    """Return a bold rule, whose limits lie exactly on some rows' leads and deficits."""
    deficits = at_checks.max(axis=2, keepdims=True) - at_checks
    leads = np.sort(deficits, axis=2)[:, :, 1]
    margins = np.quantile(leads, random.choice([0.5, 0.9, 1]), axis=1, method="lower")
    margins[-1] = 0
    limits = np.quantile(deficits, random.choice([0.2, 0.7]), axis=1, method="lower")
    limits[:, random.random(limits.shape[1]) < 0.2] = np.inf
    return replace(
        StopRule.never_stopping(N_MEMBERS),
        checks=CHECKS,
        margins=margins,
        enough=np.full((len(CHECKS), 1), NEVER, np.int32),
        max_deficits=np.maximum(limits, margins[:, None]),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 999),
    st.sampled_from([(3, 1, 150), (7, 1, 20), (1, 5, 40), (32, 1, 3), (1, 32, 8)]),
    st.sampled_from([70, 600, 5000]),
)
def test_every_kernel_ignores_a_dropped_class(dtype, seed, shape, n_rows):
    random, (n_groups, width, most_leaves) = np.random.default_rng(seed), shape
    trees, X, sums = draw_model(random, most_leaves, n_groups, width, dtype, n_rows)
    rule = dropping_rule(random, sums[CHECKS])
    verdicts, n_members = replay_with_drops(rule, sums[CHECKS], NEAR_TIE)
    job, X.flags.writeable = Job(rule.arrays, rule, dtype, Values.NAN), False
    for kind in (ByteParallel, SortedBytes, TreeParallel, FloatWalk, Plain):
        if (kernel := kind(trees)).binning_cost(n_rows, job) == np.inf:
            continue
        for with_scores in (False, True):
            out = Outcome.empty(n_rows, trees.n_scores, with_scores)
            assert kernel.run(X, job, out)
            assert_array_equal(out.verdicts, verdicts, kind.__name__)
            assert_array_equal(out.n_members, n_members, kind.__name__)
        assert_array_equal(out.scores, sums[n_members, np.arange(n_rows)], kind.__name__)


def test_sorted_tiles_where_drops_change_many_verdicts():
    random = np.random.default_rng(0)
    trees, X, sums = draw_model(random, 60, 6, 1, np.float64, 8000)
    rule = dropping_rule(random, sums[CHECKS])
    rule = replace(rule, max_deficits=np.tile(rule.margins[:, None], 6))
    kernel, job = ByteParallel(trees), Job(rule.arrays, rule, np.float64, Values.NAN)
    X.flags.writeable = False
    verdicts, _ = replay_with_drops(rule, sums[CHECKS], NEAR_TIE)
    kept, _ = replay_with_drops(replace(rule, max_deficits=None), sums[CHECKS], NEAR_TIE)
    out = Outcome.empty(len(X), 6, with_scores=False)
    assert kernel.run(X, job, out)
    assert_array_equal(out.verdicts, verdicts)
    assert np.mean(verdicts != kept) > 0.02


def test_a_rule_cannot_drop_the_runner_up_of_an_open_row():
    rule = StopRule.never_stopping(3)
    with pytest.raises(ValueError, match="damaged"):
        replace(rule, margins=np.ones(1), max_deficits=np.array([[1.0, 0.5, 1.0]]))
