"""The best k rows, beside a sort of the original's scores."""

import functools
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMRanker
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix
from scipy.stats import binom
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import earlyvote as ev
from earlyvote.calibration.bounds import mean_upper_bound
from earlyvote.runtime import ranking
from earlyvote.runtime.trees.kernels import rounded_leaves
from earlyvote.support.jit.decorators import compiles_for
from tests.importers.numbers.support import reloaded
from tests.runtime.scores.models import NAMES, best_rows, draw, fitted, score

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
X, y = draw(3000, 1)
POOL, _ = draw(150_000, 2)
HUNDREDS = np.arange(len(POOL)) // 100


@functools.cache
def calibrated(name, largest=True):
    options = {"max_disagreement": 0.02, "calibration_groups": HUNDREDS[:50_000]}
    return ev.accelerate(
        fitted(name), top_k=5, largest=largest, calibration=POOL[:50_000], **options
    )


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_the_exact_search_is_the_originals_sort_with_its_ties(name, largest):
    scores, fast = score(fitted(name), X), ev.accelerate(fitted(name))
    scattered = np.random.default_rng(0).geometric(0.05, len(X))
    for groups in (None, HUNDREDS[: len(X)], scattered):
        best = fast.top_k(X, 7, groups, largest=largest)
        assert best.indices.tolist() == best_rows(scores, 7, groups, largest)
        assert_array_equal(best.scores, scores[best.indices], strict=True)
        assert set(best.n_members[best.indices]) == {fast.rule_.n_members}


@pytest.mark.skipif(not compiles_for("avx2"), reason="Rounded leaves need AVX2.")
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("name", ["lightgbm", "probability"])
def test_rounded_leaves_change_no_row_score_or_count(name, largest, monkeypatch):
    """The leaves are rounded very coarsely here, so that many rows are too near a cut to tell."""
    monkeypatch.setattr(rounded_leaves, "_LARGEST_SPAN", 500)
    monkeypatch.setattr(rounded_leaves, "_LEAST_SPAN", 1)
    fast, rows, groups = reloaded(calibrated(name, largest)), POOL[-20_000:], HUNDREDS[:20_000]
    for k in (5, 4):  # The rule is calibrated for five rows, and exact for any other number.
        monkeypatch.setattr(ranking, "_MOST_REPEATED", 0.0)
        expected = fast.top_k(rows, k, groups)
        monkeypatch.setattr(ranking, "_MOST_REPEATED", 1.0)
        monkeypatch.setattr(ranking, "_ROUGH_MEMBERS", 0)
        with mock.patch.object(
            ranking, "_find_unsure", side_effect=ranking._find_unsure
        ) as finding:
            found = fast.top_k(rows, k, groups)
        assert finding.called
        for field, wanted in vars(expected).items():
            assert_array_equal(getattr(found, field), wanted, strict=True)


def test_the_exact_search_drops_rows_that_cannot_catch_up():
    assert ev.accelerate(fitted("votes")).top_k(X, 5).n_members.mean() < 18


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["a", "b", 1, "1"])), max_size=40),
    st.integers(1, 12),
    st.booleans(),
)
def test_any_groups_of_repeated_rows(pairs, k, largest):
    rows, groups = X[[row for row, _ in pairs]], [group for _, group in pairs]
    best = calibrated("forest").top_k(rows, k, groups, largest=largest)  # All are too small for it.
    scores = score(fitted("forest"), X[:10])[[row for row, _ in pairs]]
    assert best.indices.tolist() == best_rows(scores, k, groups, largest)


@pytest.mark.parametrize("k", [3, 70_000, 10**30])
def test_groups_of_several_pieces_on_two_threads(k):
    model, groups = fitted("poisson"), np.digitize(np.arange(len(POOL)), [5, 140_000])
    best = ev.accelerate(model, n_jobs=2).top_k(POOL, k, groups)
    assert best.indices.tolist() == best_rows(score(model, POOL), k, groups)


@pytest.mark.parametrize("name", ["forest", "lightgbm", "poisson"])
def test_gaps_and_sparse_rows(name):
    gappy = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    for rows in (gappy, csr_matrix(X * (X > 0))):
        best = ev.accelerate(fitted(name)).top_k(rows, 4, groups := np.arange(len(X)) % 7)
        assert best.indices.tolist() == best_rows(score(fitted(name), rows), 4, groups)


def test_a_ranker_in_a_pipeline_takes_a_frame_or_dicts():
    frame = pd.DataFrame(X[:, :3], columns=list("abc")).assign(d=np.where(X[:, 3] > 0, "x", "y"))
    steps = make_column_transformer((OneHotEncoder(), ["d"]), remainder="passthrough")
    model = make_pipeline(steps, LGBMRanker(n_estimators=20, verbose=-1, n_jobs=1))
    model.fit(frame, np.digitize(y, [1, 2]), lgbmranker__group=[100] * 30)
    fast, expected = ev.accelerate(model, top_k=3), best_rows(model.predict(frame), 3, frame["d"])
    for rows in (frame, frame.to_dict("records")):
        assert fast.top_k(rows, groups=frame["d"]).indices.tolist() == expected


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("name", ["forest", "probability", "isolation"])
def test_a_calibrated_search_asks_few_members_within_its_budget(name, largest):
    fast, rows, groups = calibrated(name, largest), POOL[50_000:], HUNDREDS[50_000:]
    scores, best = score(fitted(name), rows), fast.top_k(rows, groups=groups)
    missed = 1 - np.isin(best_rows(scores, 5, groups, largest), best.indices).mean()
    assert missed <= 0.02
    assert best.n_members.mean() < 20
    assert_array_equal(best.scores, scores[best.indices])
    assert fast.audit(rows, groups=groups, original=fitted(name)).disagreement == pytest.approx(
        missed
    )
    assert_array_equal(fast.predict(X), fitted(name).predict(X))
    assert "top_k misses at most 2% of the 5 rows" in repr(fast.rule_)


def test_a_groups_result_depends_on_it_alone_and_survives_storing():
    fast, rows, groups = calibrated("forest"), POOL[-3000:], HUNDREDS[:3000]
    together = fast.top_k(rows, groups=groups)
    for each in (reloaded(fast), pickle.loads(pickle.dumps(fast))):
        alone = each.top_k(rows[700:800])
        assert_array_equal(alone.indices + 700, together.indices[35:40])
        assert_array_equal(alone.n_members, together.n_members[700:800])
    dealt = np.arange(3000).reshape(30, 100).T.ravel()
    assert_array_equal(
        fast.top_k(rows[dealt], groups=groups[dealt]).n_members, together.n_members[dealt]
    )


@pytest.mark.parametrize("other", [{"k": 6}, {"largest": False}, {"groups": HUNDREDS[:3000] // 3}])
def test_any_other_search_is_exact(other):
    search = {"k": 5, "groups": HUNDREDS[:3000], "largest": True} | other
    best = calibrated("forest").top_k(X, **search)
    assert best.indices.tolist() == best_rows(score(fitted("forest"), X), **search)
    assert best.n_members.min() >= 32


def test_the_fewest_groups_that_can_calibrate_do():
    options = {"top_k": 5, "max_disagreement": 0.01, "calibration": POOL[:29_900]}
    fast = ev.accelerate(fitted("lightgbm"), calibration_groups=HUNDREDS[:29_900], **options)
    assert fast.top_k(X, groups=HUNDREDS[:3000]).n_members.mean() < 30
    with pytest.raises(ValueError, match="at least 299 calibration groups, but there are 298"):
        ev.accelerate(fitted("lightgbm"), calibration_groups=HUNDREDS[:29_900].clip(1), **options)


@functools.cache
def for_a_share():
    return ev.accelerate(
        fitted("forest"), top_k=0.01, max_disagreement=0.02, calibration=POOL[:50_000]
    )


def test_a_share_of_one_big_group():
    fast, rows = reloaded(for_a_share()), POOL[50_000:]
    best, expected = fast.top_k(rows), best_rows(score(fitted("forest"), rows), 1000)
    assert len(best.indices) == 1000
    assert np.isin(expected, best.indices).mean() >= 0.98
    assert best.n_members.mean() < 8
    assert_array_equal(fast.top_k(rows, k=1000).n_members, best.n_members)
    with pytest.raises(ValueError, match="needs at least 14,978 calibration rows"):
        ev.accelerate(fitted("forest"), top_k=0.01, max_disagreement=0.02, calibration=X)


def test_a_batch_that_scores_lower_than_the_calibration_is_searched_exactly():
    rows = POOL[POOL[:, 0] < 0.5][:20_000]
    assert for_a_share().top_k(rows).indices.tolist() == best_rows(
        score(fitted("forest"), rows), 200
    )


def test_memory_grows_only_by_the_result():
    peaks, fast = [], for_a_share()
    for copies in (1, 1, 9):
        rows = np.tile(POOL, (copies, 1))
        tracemalloc.start()
        best = fast.top_k(rows)
        peaks.append(tracemalloc.get_traced_memory()[1] - best.n_members.nbytes)
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 6 * 8 * len(POOL)  # Less than one more float for each row.


@pytest.mark.parametrize(("k", "sizes"), [(1, [1]), (10, [0.1]), (10, [1]), (4, [0.25, 1])])
def test_the_bound_on_a_mean_seldom_passes_one_that_is_over_the_budget(k, sizes):
    random, passes = np.random.default_rng(0), 0
    for _ in range(400):
        losses = random.choice(sizes, 800) * (random.random(800) < 0.01 / np.mean(sizes))
        passes += mean_upper_bound(losses, k, 0.01, 0.95) < 0.01
    assert passes <= binom.ppf(0.99, 400, 0.05)
    assert mean_upper_bound(np.zeros(299), k, 0.01, 0.95) <= 0.01


@pytest.mark.parametrize(
    ("search", "message"),
    [
        *(({"k": k}, "k must be a whole number") for k in (0, -1, 2.5, 1.0, True, "3", np.nan)),
        ({"groups": [1, 2]}, r"each of the 3,000 rows, but its shape is \(2,\)"),
        ({"groups": np.where(y == y[8], np.nan, 1)}, "missing in row 8"),
        ({"groups": ["a"] * 2999 + [None]}, "missing in row 2999"),
        ({"largest": "no"}, "largest must be True or False"),
    ],
)
def test_a_bad_search_is_named(search, message):
    with pytest.raises(ValueError, match=message):
        ev.accelerate(fitted("forest")).top_k(X, **search)


def test_a_refused_value_is_found_in_the_users_own_row():
    rows = X.copy()
    rows[1234, 2] = np.inf
    with pytest.raises(ValueError, match="row 1234"):
        ev.accelerate(fitted("forest")).top_k(rows, groups=np.arange(len(X)) % 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5, "max_disagreement": 0.1, "calibration": X}, "pass calibration_groups"),
        ({"top_k": 5, "calibration_groups": y}, "goes with max_disagreement"),
        ({"largest": False}, "are for top_k"),
        ({"top_k": 0}, "top_k must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ev.accelerate(fitted("forest"), **options)
