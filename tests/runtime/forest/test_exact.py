"""With the exact rule, every kernel must give scikit-learn's own labels and probabilities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

import earlyvote as ev
from tests.helpers import KERNELS, blobs, forced_kernel, replay

BIGGEST = np.finfo(np.float32).max
COLUMNS = {
    "normal": lambda r, n: r.normal(size=n),
    "counts": lambda r, n: r.integers(-20, 300, n),
    "flags": lambda r, n: r.integers(0, 2, n),
    "signs": lambda r, n: r.choice([-1.0, 1.0], n),
    "tails": lambda r, n: r.standard_cauchy(n) ** 3,
    "huge": lambda r, n: r.uniform(-1, 1, n) * 1e33,
    "offset": lambda r, n: 2**24 + r.integers(-40, 40, n),
    "constant": lambda r, n: np.zeros(n),
}


def assert_exact(forest, X, kernels=KERNELS):
    fast = ev.accelerate(forest, confidence=1.0)
    with np.errstate(all="ignore"):  # scikit-learn sums the rows to look for NaN.
        labels, probabilities = forest.predict(X), forest.predict_proba(X)
    for kernel in kernels:
        with forced_kernel(kernel):
            assert_array_equal(fast.predict(X), labels, kernel, strict=True)
            assert_array_equal(fast.predict_proba(X), probabilities, kernel)


def rows_beside_thresholds(forest, X, random):
    """Put cells on thresholds, one float32 or float64 step beside them, and at the extremes."""
    X = X.astype(np.float64)
    features = np.concatenate([tree.tree_.feature for tree in forest.estimators_])
    thresholds = np.concatenate([tree.tree_.threshold for tree in forest.estimators_])
    for column in range(X.shape[1]):
        on = thresholds[(features == column) & np.isfinite(thresholds)]
        near = [
            np.nextafter(on.astype(t), t(d))
            for t in (np.float32, float)
            for d in (-BIGGEST, BIGGEST)
        ]
        choices = np.concatenate([on, *near, [0.0, -0.0, 1e-45, -1e-45, BIGGEST, -BIGGEST]])
        changed = random.random(len(X)) < 0.6
        X[changed, column] = random.choice(choices, changed.sum())
    return X


@given(
    kind=st.sampled_from([RandomForestClassifier, ExtraTreesClassifier]),
    columns=st.lists(st.sampled_from(sorted(COLUMNS)), min_size=1, max_size=19),
    n_trees=st.integers(1, 34),
    n_classes=st.integers(1, 19),
    n_rows=st.sampled_from([1, 7, 63, 64, 65, 512, 700, 1100]),
    options=st.sampled_from(
        [{}, {}, {}, {"max_depth": 3}, {"min_samples_leaf": 4}, {"class_weight": "balanced"}]
    ),
    nan_in=st.sampled_from(["", "", "fit", "rows", "fit rows"]),
    seed=st.integers(0, 999),
)
def test_any_forest_on_any_kernel(kind, columns, n_trees, n_classes, n_rows, options, nan_in, seed):
    random = np.random.default_rng(seed)
    X = np.column_stack([COLUMNS[name](random, 200 + n_rows) for name in columns]).astype(float)
    y = np.where(random.random(200) < 0.6, X[:200, 0].argsort().argsort() // 40, range(200))
    X, rows = X[:200], X[200:]
    if "fit" in nan_in:
        X[random.random(X.shape) < 0.15] = np.nan
    forest = kind(n_trees, random_state=seed, **options).fit(X, y % n_classes)
    rows = rows_beside_thresholds(forest, rows, random)
    if "rows" in nan_in:
        rows[random.random(rows.shape) < 0.05] = np.nan

    assert_exact(forest, rows)
    fast = ev.accelerate(forest, confidence=0.9)
    with np.errstate(all="ignore"):
        asked, votes = replay(forest, rows, fast.rule_)
    for kernel in KERNELS:
        with forced_kernel(kernel):
            decision = fast.decide(rows)
        assert_array_equal(decision.n_members, asked)
        assert_array_equal(decision.votes, votes)


@pytest.mark.parametrize("options", [{}, {"max_depth": 2}, {"min_samples_leaf": 3}])
def test_ties_go_as_in_the_original(options):
    random = np.random.default_rng(0)
    X, y = random.integers(0, 6, (3150, 4)), np.arange(150) % 3
    forest = RandomForestClassifier(10, random_state=0, **options).fit(X[:150], y)
    assert_exact(forest, X[150:])


def test_a_tie_that_only_rounding_breaks(kernel):
    forest = RandomForestClassifier(6, bootstrap=False).fit([[0], [0]], [0, 1])
    for shares in ([0.1, 0.2, 0.3, 0.9, 0.8, 0.7], [0.7, 0.1, 0.6, 0.9, 0.3, 0.4]):
        for tree, share in zip(forest.estimators_, shares, strict=True):
            tree.tree_.value[0, 0] = share, 1 - share
        for seed in range(12):
            fast = ev.accelerate(forest, confidence=1.0, random_state=seed)
            assert fast.predict([[0]]) == forest.predict([[0]])


def test_lone_leaves_among_other_trees():
    X = np.arange(4.0)[:, None]
    forest = RandomForestClassifier(40, random_state=0).fit(X, [0, 0, 0, 1])
    assert {tree.tree_.node_count for tree in forest.estimators_} == {1, 3}
    assert_exact(forest, np.linspace(-1, 5, 600)[:, None])


def test_very_deep_trees():
    X = np.arange(1500.0)[:, None]
    forest = RandomForestClassifier(3, bootstrap=False).fit(X, np.arange(1500) % 2)
    assert forest.estimators_[0].get_depth() > 1000
    assert_exact(forest, X + 0.25)


def test_many_trees_and_classes():
    X, y = blobs(1500, 12, 40)
    assert_exact(ExtraTreesClassifier(300, random_state=0).fit(X[:400], y[:400]), X[400:])


def test_more_columns_than_a_narrow_node_can_name():
    random = np.random.default_rng(0)
    X = random.random((60, 70_000), np.float32)
    forest = ExtraTreesClassifier(20, random_state=0).fit(X[:30], np.arange(30) % 3)
    assert max(tree.tree_.feature.max() for tree in forest.estimators_) > 2**16
    assert_exact(forest, X)
    X[random.random(X.shape) < 0.2] = np.nan
    assert_exact(forest, X)


def test_monotonic_constraints_and_weights():
    X, y = blobs(n_classes=2)
    forest = RandomForestClassifier(20, monotonic_cst=[1, -1] + [0] * 6, random_state=0)
    forest.fit(X[:300], y[:300], sample_weight=np.random.default_rng(0).random(300))
    assert_exact(forest, X[300:])


def test_sorted_rows_of_noise_whose_tiles_part_into_a_branch_for_each_row():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(12_000, 3)), random.integers(3, size=12_000)
    forest = ExtraTreesClassifier(16, random_state=0).fit(X[:9000], y[:9000])
    assert_exact(forest, X[9000:], ["sorted-bits"])
