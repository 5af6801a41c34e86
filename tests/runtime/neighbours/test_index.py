import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from earlyvote.runtime.neighbours.bits import BitSearch
from earlyvote.runtime.neighbours.boxes import BoxSearch
from earlyvote.runtime.neighbours.index import NeighbourIndex
from earlyvote.runtime.neighbours.products import ProductSearch
from tests.helpers import brute_neighbours

VALUES = {
    "normal": lambda r, shape: r.normal(size=shape),
    "ties": lambda r, shape: r.integers(0, 3, shape),
    "sevenths": lambda r, shape: r.integers(0, 7, shape) / 7,
    "offset": lambda r, shape: 1e6 + r.integers(0, 40, shape) / 8,
    "far clusters": lambda r, shape: r.normal(size=shape) + 1e5 * r.integers(0, 2, (shape[0], 1)),
    "tails": lambda r, shape: r.standard_cauchy(shape).clip(-1e4, 1e4) ** 2,
    "copies": lambda r, shape: np.ones(shape),
}
sizes = st.sampled_from([1, 5, 32, 33, 65, 300, 2500])


def found_by(search, queries, k):
    best = np.empty((len(queries), k), np.int64)
    search.search(queries, best)
    return np.sort(best, axis=1) & 0xFFFFFFFF


@settings(max_examples=80)
@given(
    st.sampled_from(sorted(VALUES)),
    sizes,
    st.integers(1, 70),
    st.integers(1, 40),
    st.integers(0, 99),
)
def test_boxes_and_products_equal_brute_force(kind, n_rows, width, k, seed):
    rows = VALUES[kind](np.random.default_rng(seed), (n_rows + 40, width)).astype(np.float32)
    X, queries, k = rows[:n_rows], rows[-45:], min(k, n_rows)
    expected = brute_neighbours(X, queries, k)
    boxes = BoxSearch(X, np.full(width, np.inf, np.float32))
    assert_array_equal(found_by(boxes, queries, k), expected)
    assert_array_equal(found_by(ProductSearch(X), queries, k), expected)


@given(sizes, st.integers(1, 600), st.sampled_from([2, 5]), st.integers(1, 40), st.integers(0, 99))
def test_bit_counts_equal_brute_force(n_rows, width, n_values, k, seed):
    random, k = np.random.default_rng(seed), min(k, n_rows)
    X = random.integers(0, n_values, (n_rows, width)).astype(np.float32)
    queries = np.where(random.random((9, width)) < 0.5, X[0], X[-1])
    queries[0] = X[0] == 0  # As far as can be.
    bits = BitSearch.if_possible(X, np.ones(width, np.float32))
    packed, fits = bits.pack(queries)
    assert fits.all()
    assert_array_equal(found_by(bits, packed, k), brute_neighbours(X, queries, k, [True] * width))


@given(
    sizes,
    st.sampled_from([3, 12, 120]),
    st.sampled_from(["none", "flags", "normal"]),
    st.integers(0, 99),
)
def test_the_index_with_nominal_columns_and_new_values(n_rows, width, numbers, seed):
    random = np.random.default_rng(seed)
    nominal = random.random(width) < (1 if numbers == "none" else 0.5)
    shape = n_rows + 30, width
    others = random.normal(size=shape) if numbers == "normal" else random.integers(0, 2, shape)
    rows = np.where(nominal, random.integers(0, 4, shape), others).astype(np.float32)
    X, queries, k = rows[:n_rows], rows[n_rows:], min(5, n_rows)
    queries[:10, 0], queries[5:15, -1] = -1, 7
    index = pickle.loads(pickle.dumps(NeighbourIndex(X, nominal, k)))
    assert_array_equal(index.nearest(queries), brute_neighbours(X, queries, k, nominal))


def test_a_long_list_comes_back_nearest_first():
    X = np.random.default_rng(0).integers(0, 9, (2000, 3)).astype(np.float32)
    found = NeighbourIndex(X, np.zeros(3, bool), 500).nearest(X[:20])
    assert_array_equal(found, brute_neighbours(X, X[:20], 500))


def test_distances_agree_with_double_precision():
    rows = np.random.default_rng(0).normal(size=(40_100, 3)).astype(np.float32)
    distances = cdist(rows[:100], rows[100:])
    found = NeighbourIndex(rows[100:], np.zeros(3, bool), 10).nearest(rows[:100])
    assert_allclose(np.take_along_axis(distances, found, 1), np.sort(distances)[:, :10], rtol=1e-6)


def test_a_row_leaves_itself_out_even_among_copies():
    index = NeighbourIndex(np.float32([[0], [0], [0], [0], [5]]), np.zeros(1, bool), 2)
    assert index.nearest_others(np.arange(5)).tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]


@pytest.mark.parametrize(("width", "kind"), [(3, BoxSearch), (200, ProductSearch)])
def test_products_run_where_boxes_rule_nothing_out(width, kind):
    X = np.random.default_rng(0).random((3000, width), np.float32)
    assert isinstance(NeighbourIndex(X, np.zeros(width, bool), 10)._floats.method, kind)
