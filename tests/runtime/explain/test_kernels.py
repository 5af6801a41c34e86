"""The kernels against brute force over subsets, on trees that no library would grow."""

import hashlib
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from earlyvote.model.trees.builder import LinkedTree, build_ensemble
from earlyvote.model.trees.ensemble import LEAF
from earlyvote.runtime.explain import background, leaf_tables, quadrature
from earlyvote.runtime.explain.engine import Picks, Players, ShapEngine
from earlyvote.runtime.trees.kernels.plain import Plain

CELLS = np.array([np.nan, -np.inf, -1, -0.5, 0, 1, 2, 3, 255, 256, 70_000, 2.0**31, np.inf])


def random_tree(random, n_features, n_splits, width, is_oblivious=False):
    """Cover is often zero, and a split may be on a threshold, a list or a hash."""
    size = 2 * n_splits + 1
    left, leaves = np.full(size, -1), [0]
    for split in range(n_splits):
        left[leaves.pop(0 if is_oblivious else random.randint(len(leaves)))] = 2 * split + 1
        leaves += 2 * split + 1, 2 * split + 2
    like = np.frexp(np.arange(size) + 1)[1] - 1 if is_oblivious else np.arange(size)
    cover = random.randint(4, size=n_splits + 1)
    cover[random.randint(len(cover))] += 1
    tree = LinkedTree(
        left=left,
        right=np.where(left < 0, -1, left + 1),
        feature=random.randint(n_features, size=size)[like],
        threshold=random.choice(CELLS[1:], size)[like],
        missing_right=(random.rand(size) < 0.5)[like],
        leaf_values=random.randint(-8, 9, (n_splits + 1, width)) / 7,
        leaf_cover=cover,
        hash_seeds=np.zeros(size, np.uint32),
    )
    for node in () if is_oblivious else np.flatnonzero(left >= 0):
        if (draw := random.rand()) < 0.25:
            listed = random.choice([0, 1, 3, 255, 256, 300, 70_000], 3)
            tree.split_on_categories(node, listed, go_left=False)
        elif draw < 0.35:
            tree.hash_seeds[node], tree.threshold[node] = random.randint(1, 2**31), np.inf
    return tree


def random_trees(random, n_features, most_splits, width=1, n_groups=1, is_oblivious=False):
    sizes = random.randint(most_splits + 1, size=2 * n_groups)
    sizes = 2 ** random.randint(4, size=len(sizes)) - 1 if is_oblivious else sizes
    linked = [random_tree(random, n_features, size, width, is_oblivious) for size in sizes]
    return build_ensemble(linked, n_features, 2, np.zeros(width * n_groups), aggregation="boosting")


def explain(trees, X, others=None):
    n = trees.n_features
    engine = ShapEngine(trees, trees.values, Players(np.arange(n), [(i,) for i in range(n)], n))
    method = engine.method(None if others is None else others[:, engine.used])
    return engine.explain_block(method, X, Picks(engine.used))


def worths(trees, row, others):
    """Return the scores for each subset of known columns, numbered by their bits."""
    splits, children = trees.splits()
    left_of, subsets = dict(zip(splits, children, strict=True)), np.arange(2**trees.n_features)
    rows, plain = np.vstack([row, *([] if others is None else others)]), Plain(trees)

    def below(node):
        """Return (n_others, n_subsets, width)."""
        if (column := trees.feature[node]) == LEAF:
            return np.tile(trees.values[trees.value_row[node]], (1, len(subsets), 1))
        left = left_of[node]
        is_right = plain._goes_right(rows[:, column], np.full(len(rows), node))
        if others is None:
            shares = trees.cover[left : left + 2] / (trees.cover[node] or 1)
        else:
            shares = ~is_right[1:, None, None], is_right[1:, None, None]
        sides = below(left), below(left + 1)
        unknown = shares[0] * sides[0] + shares[1] * sides[1]
        return np.where((subsets >> column & 1)[:, None], sides[int(is_right[0])], unknown)

    by_tree = np.array([below(root).mean(axis=0) for root in trees.starts[:-1]])
    return np.hstack([own.sum(axis=0) for own in np.split(by_tree, trees.grouping.n_groups)])


def brute_force(trees, row, others=None):
    n, worth = trees.n_features, worths(trees, row, others)
    values = np.zeros((n, trees.n_scores))
    for known, column in itertools.product(range(2**n), range(n)):
        if not known >> column & 1:
            gain = worth[known | 1 << column] - worth[known]
            values[column] += gain / (n * math.comb(n - 1, known.bit_count()))
    return values


@pytest.fixture(autouse=True)
def guarded_memory(monkeypatch):
    """Kernels check no bounds, so put a canary after each working array, and rubbish inside."""
    guards = []

    def scratch(*request):
        sizes = [length * np.dtype(dtype).itemsize for length, dtype in request]
        memory = [np.full(size + 512, 0x7F, np.uint8) for size in sizes]
        guards.extend(own[-512:] for own in memory)
        return [own[:-512].view(dtype) for own, (_, dtype) in zip(memory, request, strict=True)]

    for module in (background, leaf_tables, quadrature):
        monkeypatch.setattr(module, "scratch", scratch)
    yield
    assert guards
    assert all((guard == 0x7F).all() for guard in guards)


@pytest.mark.parametrize("n_others", [0, 7], ids=["path-dependent", "interventional"])
@given(
    seed=st.integers(0, 2**31),
    n_features=st.integers(1, 5),
    shape=st.sampled_from([(1, 1), (1, 3), (2, 1), (2, 2)]),
    is_oblivious=st.booleans(),
)
def test_random_trees(n_others, seed, n_features, shape, is_oblivious):
    random = np.random.RandomState(seed)
    trees = random_trees(random, n_features, 12, *shape, is_oblivious)
    X = random.choice(CELLS, (random.randint(2, 40), n_features))
    others = random.choice(CELLS, (n_others, n_features)) if n_others else None
    values = explain(trees, X, others)
    for place in (0, len(X) - 1):
        assert_allclose(values[place], brute_force(trees, X[place], others), rtol=0, atol=1e-13)
        assert_array_equal(explain(trees, X[[place]], others)[0], values[place])


def chain(depth, n_features=None):
    """A tree in which only left children split. Node 2k + 1 tests column k."""
    splits, size = np.append(0, np.arange(1, 2 * depth - 1, 2)), 2 * depth + 1
    left, feature = np.full(size, -1), np.zeros(size, int)
    left[splits], feature[splits] = (
        2 * np.arange(depth) + 1,
        np.arange(depth) % (n_features or depth),
    )
    random = np.random.RandomState(depth)
    values, cover = random.randint(-9, 10, depth + 1) * 1.0, random.randint(1, 1000, depth + 1)
    flags = np.zeros(size, bool)
    tree = LinkedTree(left, left + (left > 0), feature, np.zeros(size), flags, values, cover)
    return build_ensemble([tree], feature.max() + 1, 1, np.zeros(1), aggregation="boosting")


def rows_for_a_chain(n_rows, n_features, seed=0):
    """Most cells go left, so that rows get far down."""
    return (np.random.RandomState(seed).rand(n_rows, n_features) < 0.1) * 1.0


@pytest.mark.parametrize("n_others", [0, 30])
def test_paths_with_more_players_than_one_vector_serves(n_others):
    trees, X = chain(24, 11), rows_for_a_chain(3, 11)
    others = rows_for_a_chain(n_others, 11, 1) if n_others else None
    expected = [brute_force(trees, row, others) for row in X]
    assert_allclose(explain(trees, X, others), expected, rtol=0, atol=1e-12)


def by_fractions(trees, row, other=None):
    """Return a chain's exact values, from each leaf's polynomial in rational arithmetic."""
    values, path = [Fraction(0)] * trees.n_features, []
    for column, (split, left) in enumerate(zip(*trees.splits(), strict=True)):
        for side in (1, 0):
            absent = Fraction(int(trees.cover[left + side]), int(trees.cover[split]))
            absent = absent if other is None else int(other[column] == side)
            path[column:] = [(int(row[column] == side), absent)]
            if trees.feature[left + side] != LEAF:
                continue
            # The coefficient of y**k sums the reach of the subsets of k players.
            whole = [Fraction(int(trees.values[trees.value_row[left + side], 0]))]
            for o, z in path:
                whole = [z * a + o * b for a, b in zip([*whole, 0], [0, *whole], strict=True)]
            for player, (o, z) in enumerate(path):
                rest, carried = [], 0
                for k in reversed(range(len(path))) if o != z else ():
                    carried = whole[k + 1] - z * carried if o else whole[k] / z
                    rest.append(carried / (len(path) * math.comb(len(path) - 1, k)))
                values[player] += (o - z) * sum(rest)
    return np.array(values, float)


def test_depth_40_is_as_exact_as_fractions():
    trees, X = chain(40), rows_for_a_chain(2, 40) * [[0], [1]]
    expected = [by_fractions(trees, row) for row in X]
    assert_allclose(explain(trees, X)[..., 0], expected, rtol=0, atol=1e-13)


def test_a_background_takes_64_players_and_no_more():
    trees, X, others = chain(64), rows_for_a_chain(2, 64), rows_for_a_chain(1, 64, 1)
    others[0, :60], others[0, 63] = 0, 1
    X[0] = 0
    expected = [by_fractions(trees, row, others[0]) for row in X]
    assert_allclose(explain(trees, X, others)[..., 0], expected, rtol=0, atol=1e-13)
    with pytest.raises(ValueError, match="at most 64 different columns.* tests 65"):
        explain(chain(65), np.zeros((1, 65)), np.zeros((1, 65)))


def test_tables_give_the_same_bits_whether_stored_or_not(monkeypatch):
    random = np.random.RandomState(0)
    trees, X = random_trees(random, 30, 400, width=2), random.choice(CELLS, (300, 30))
    stored = explain(trees, X)
    monkeypatch.setattr(quadrature, "_MOST_STORED_BYTES", 0)
    monkeypatch.setattr(quadrature, "_MOST_SUM_BYTES", 0)
    assert_array_equal(explain(trees, X), stored)
    assert_array_equal(explain(trees, X[-1:]), stored[-1:])


def test_every_processor_gives_the_same_bits():
    """``.ci/kernels`` runs this for other processors too."""
    random, digest = np.random.RandomState(1), hashlib.sha256()
    X = random.choice(CELLS, (300, 30))
    for is_oblivious, others in itertools.product((False, True), (None, X[:50])):
        trees = random_trees(random, 30, 400, n_groups=2, is_oblivious=is_oblivious)
        digest.update(explain(trees, X, others).astype("<f8").tobytes())
    assert digest.hexdigest()[:16] == "56411c0435f7c899"
