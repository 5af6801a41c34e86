"""The kernels on tiles of bytes, on drawn trees and rules, beside a walk in plain Python."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from earlyvote.model.rules.pairwise import NEVER
from earlyvote.model.rules.stop_rule import NEAR_TIE, RuleArrays, StopRule
from earlyvote.model.trees.builder import LinkedTree, build_ensemble
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.byte_parallel import ByteParallel
from earlyvote.runtime.trees.kernels.kernel import Job, Values
from earlyvote.runtime.trees.kernels.sorted_bytes import SortedBytes

N_MEMBERS, CHECKS = 24, np.array([3, 20, 24], np.int32)
# A flag, a small count, a measure with hundreds of thresholds, and two categories.
TOPS = np.array([2, 9, 700, 12, 400])


def draw_tree(random, n_leaves, width, scale):
    """Split a random leaf at a time, as LightGBM does, so that the tree is lopsided."""
    left, right, leaves = np.full(2 * n_leaves - 1, -1), np.full(2 * n_leaves - 1, -1), [0]
    for child in range(1, len(left), 2):
        node = leaves.pop(random.integers(len(leaves)))
        left[node], right[node] = child, child + 1
        leaves += [child, child + 1]
    feature = random.integers(len(TOPS), size=len(left))
    tree = LinkedTree(
        left=left,
        right=right,
        feature=feature,
        threshold=np.floor(random.random(len(left)) * (TOPS[feature] - 1)) + 0.5,
        missing_right=(random.random(len(left)) < 0.3) & (feature > 1),
        leaf_values=scale * random.normal(size=(n_leaves, width)),
    )
    for node in np.flatnonzero((left >= 0) & (feature > 2)):
        listed = np.flatnonzero(random.random(TOPS[feature[node]]) < random.choice([0, 0.5]))
        tree.split_on_categories(node, listed, go_left=False)
    return tree


def leaf_values(tree, X):
    reached, is_leaf = np.zeros(len(X), int), tree.left < 0
    for node in np.flatnonzero(~is_leaf):  # A child comes after its parent.
        values = X[:, tree.feature[node]]
        if node in tree.categories:
            is_right = np.isin(values, tree.categories[node])
        else:
            is_right = values > tree.threshold[node]
        is_right = np.where(np.isnan(values), tree.missing_right[node], is_right)
        reached = np.where(reached == node, tree.left[node] + is_right, reached)
    return tree.leaf_values[np.cumsum(is_leaf)[reached] - 1]


def draw_model(random, most_leaves, n_groups, width, dtype, n_rows):
    """Return the trees, some rows, and the rows' true sums after each member."""
    sizes = random.integers(1, most_leaves + 1, n_groups * N_MEMBERS)
    linked = [draw_tree(random, n, width, 10 ** random.uniform(-2, 0)) for n in sizes]
    intercept = random.normal(size=n_groups * width).astype(dtype)
    trees = build_ensemble(linked, len(TOPS), N_MEMBERS, intercept, aggregation="boosting")
    X = np.floor(random.random((n_rows, len(TOPS))) * TOPS)
    X[random.random(X.shape) < 0.05] = np.nan
    added = np.array([leaf_values(tree, X) for tree in linked], dtype)
    added = added.reshape(n_groups, N_MEMBERS, n_rows, width).transpose(1, 2, 0, 3)
    terms = [np.tile(intercept, (n_rows, 1)), *added.reshape(N_MEMBERS, n_rows, -1)]
    return trees, X.astype(dtype), np.cumsum(terms, axis=0, dtype=dtype).astype(float)


def rule_through_rows(random, sums):
    """Return a rule whose boundaries lie exactly on some rows' sums, and its true outcome."""
    at_checks, n_rows = sums[CHECKS], sums.shape[1]
    rule = StopRule.never_stopping(N_MEMBERS)
    enough, cuts = np.full((len(CHECKS), 1), NEVER, np.int32), None
    if sums.shape[2] == 1:
        scores = at_checks[:, :, 0]
        cuts = np.sort(scores[:, random.integers(n_rows, size=4)], axis=1)
        is_above = scores[:, :, None] > cuts[:, None, 1::2]
        stops = (is_above | (scores[:, :, None] < cuts[:, None, ::2])).all(axis=2)
        leaders, margins = is_above.sum(axis=2), np.zeros(len(CHECKS))
    else:
        ranked = np.sort(at_checks, axis=2)
        leads = ranked[:, :, -1] - ranked[:, :, -2]
        margins = leads[:, random.integers(n_rows)] * [1, 1, random.choice([1, -1])]
        stops, leaders = leads > margins[:, None], at_checks.argmax(axis=2)
    leaders[-1], stops[-1] = np.where(stops[-1], leaders[-1], NEAR_TIE), True
    check = stops.argmax(axis=0)
    rule = replace(rule, checks=CHECKS, margins=margins, enough=enough, cuts=cuts)
    return rule, leaders[check, np.arange(n_rows)], CHECKS[check]


@pytest.mark.parametrize("kind", [ByteParallel, SortedBytes])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 999),
    st.sampled_from([2, 17, 64, 128, 300]),
    st.sampled_from([(1, 1), (3, 1), (1, 2)]),
    st.sampled_from([70, 257, 1300]),
)
def test_verdicts_on_and_beside_a_boundary(kind, dtype, seed, most_leaves, shape, n_rows):
    random = np.random.default_rng(seed)
    trees, X, sums = draw_model(random, most_leaves, *shape, dtype, n_rows)
    rule, verdicts, n_members = rule_through_rows(random, sums)
    kernel, job = kind(trees), Job(rule.arrays, rule, dtype, Values.NAN)
    X.flags.writeable = False
    for with_scores in (False, True):
        out = Outcome.empty(n_rows, trees.n_scores, with_scores)
        assert kernel.run(X, job, out)
        assert_array_equal(out.verdicts, verdicts)
        assert_array_equal(out.n_members, n_members)
    assert_array_equal(out.scores, sums[n_members, np.arange(n_rows)])


def test_more_trees_between_two_checks_than_16_bits_can_add():
    """Each leaf's high byte is near 255, so a total would overflow soon after 256 trees."""
    random = np.random.default_rng(0)
    children, zeros = (np.array([1, -1, -1]), np.array([2, -1, -1])), np.zeros(3, int)
    values = np.column_stack([-random.random(700) / 100, np.ones(700)])
    stumps = [LinkedTree(*children, zeros, zeros, zeros > 0, pair[:, None]) for pair in values]
    trees = build_ensemble(stumps, 1, len(stumps), np.zeros(1), aggregation="boosting")
    X = random.integers(2, size=(600, 1)).astype(np.float64)
    X.flags.writeable = False
    kernel, job = (
        ByteParallel(trees),
        Job(RuleArrays.asking(0, 700), None, np.float64, is_rough=True),
    )
    out = Outcome.empty(len(X), 1, with_scores=True)
    assert kernel.run(X, job, out)
    assert abs(out.scores - values.sum(axis=0)[X.astype(int)]).max() <= kernel.slack(job) + 1e-9


def test_a_tile_whose_rows_all_reach_different_leaves():
    """Each tree is complete, with a level for each bit of a row's number, so every slot is used."""
    depth, n_trees, random = 11, 9, np.random.default_rng(0)
    nodes = np.arange(2 ** (depth + 1) - 1)
    left = np.where(nodes < 2**depth - 1, 2 * nodes + 1, -1)
    level = np.minimum(np.frexp(nodes + 1)[1] - 1, depth - 1)
    linked = [
        LinkedTree(
            left,
            np.where(left < 0, -1, left + 1),
            level,
            np.full(len(nodes), 0.5),
            left < -1,
            values,
        )
        for values in random.normal(size=(n_trees, 2**depth, 1))
    ]
    trees = build_ensemble(linked, depth, n_trees, np.zeros(1), aggregation="boosting")
    numbers = random.permutation(512)
    X = ((numbers[:, None] >> np.arange(depth)) & 1).astype(np.float32)
    X.flags.writeable = False
    out = Outcome.empty(len(X), 1, with_scores=True)
    assert SortedBytes(trees).run(X, Job(RuleArrays.asking(0, n_trees), None, np.float32), out)
    assert_array_equal(out.scores, sum(leaf_values(tree, X) for tree in linked))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_slack_bounds_every_sum_and_is_not_far_above_them(dtype, offset):
    """The offset is large enough for the original's own float32 error to matter most."""
    random = np.random.default_rng(0)
    values = random.normal(size=(200, 2)).astype(dtype)
    stumps = [
        LinkedTree(
            np.array([1, -1, -1]),
            np.array([2, -1, -1]),
            *np.zeros((2, 3), int),
            np.zeros(3, bool),
            pair[:, None],
        )
        for pair in values
    ]
    intercept = np.array([offset], dtype)
    trees = build_ensemble(stumps, 1, len(stumps), intercept, aggregation="boosting")
    rounded = ByteParallel(trees).steps(Job(None, None, dtype)).rounded
    units = rounded.tables[0, :, :2, :2].astype(int).transpose(0, 2, 1) @ [1, 256]
    units += np.diff(rounded.floors[0])[:, None]
    true, total, errors = intercept[0], int(rounded.start[0, 0]), []
    for pair, rounded_pair in zip(values, units.tolist(), strict=True):
        # Take whichever leaf drives the two sums further apart.
        gaps = [
            Fraction(float(true + value)) - (total + n) * Fraction(rounded.unit)
            for value, n in zip(pair, rounded_pair, strict=True)
        ]
        leaf = int(gaps[1] > gaps[0])
        true, total = true + pair[leaf], total + rounded_pair[leaf]
        errors.append(abs(gaps[leaf]))
    assert all(map(Fraction.__le__, errors, map(Fraction, rounded.slack[1:])))
    assert rounded.slack[-1] < 8 * errors[-1]
