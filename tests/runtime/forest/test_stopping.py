import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestClassifier

import earlyvote as ev
from earlyvote.runtime.trees.kernels.bit_parallel import BitParallel
from tests.helpers import KERNELS, blobs, forced_kernel, kernel_of, meets, replay, running_tallies


@pytest.mark.parametrize("n_classes", [2, 3, 5])
@pytest.mark.parametrize("confidence", [0.8, 0.99])
def test_check_every_1_is_eq2_after_every_member(n_classes, confidence):
    X, y = blobs(600, n_classes=n_classes, noise=0.3)
    forest = RandomForestClassifier(21, random_state=0).fit(X[:300], y[:300])
    fast = ev.accelerate(forest, confidence=confidence, check_every=1)
    tallies = running_tallies(forest, X[300:], fast.rule_.order)
    expected = [
        next((t + 1 for t in range(21) if meets(tallies[t, row], 21, confidence)), 21)
        for row in range(300)
    ]
    for kernel in KERNELS:
        with forced_kernel(kernel):
            decision = fast.decide(X[300:])
        assert_array_equal(decision.n_members, expected, kernel)
        assert_array_equal(decision.labels, decision.votes.argmax(axis=1), kernel)


def test_the_statistical_rule_stops_early_and_never_too_soon(kernel, digits):
    forest, X = digits
    decision = ev.accelerate(forest, confidence=0.99).decide(X)
    assert decision.n_members.mean() < 35
    assert np.mean(decision.labels != forest.predict(X)) < 0.01
    assert_array_equal(decision.votes.sum(axis=1), decision.n_members)
    early = np.unique(np.sort(decision.votes[decision.n_members < 101]), axis=0)
    assert min(ev.agreement_probability(votes, 101) for votes in early) >= 0.99


def test_rows_over_the_cap_ask_every_member(digits):
    forest, X = digits
    fast = ev.accelerate(forest, confidence=0.99, max_voted_classes=3)
    decision = fast.decide(X)
    over = (decision.votes > 0).sum(axis=1) > 3
    assert 0 < over.mean() < 1
    assert (decision.n_members[over] == 101).all()
    assert_array_equal(decision.n_members, replay(forest, X, fast.rule_)[0])


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_row_does_not_depend_on_its_batch(kernel, digits, n_jobs):
    forest, X = digits
    fast = ev.accelerate(forest, confidence=0.99, n_jobs=n_jobs)
    asked, votes = replay(forest, X, fast.rule_)
    for size in (1, 9, 513, 5000, 70_001):
        drawn = np.random.default_rng(size).integers(0, len(X), size)
        decision = fast.decide(X[drawn])
        assert_array_equal(decision.n_members, asked[drawn])
        assert_array_equal(decision.votes, votes[drawn])
        assert_array_equal(decision.labels, votes[drawn].argmax(axis=1))


def test_the_unforced_choice_gives_the_same_and_uses_both_kernels(digits):
    forest, X = digits
    fast = ev.accelerate(forest, confidence=0.99)
    asked, _ = replay(forest, X, fast.rule_)
    assert_array_equal(fast.decide(X[:20]).n_members, asked[:20])
    assert "program" not in vars(kernel_of(fast, BitParallel))
    assert_array_equal(fast.decide(np.tile(X, (9, 1))).n_members, np.tile(asked, 9))
    assert vars(kernel_of(fast, BitParallel))["program"] is not None


def test_the_order_is_one_seeded_permutation(digits):
    first, again, other = (
        ev.accelerate(digits[0], confidence=0.99, random_state=s).rule_.order for s in (1, 1, 2)
    )
    assert first == again != other
    assert sorted(first) == list(range(101)) != list(first)
