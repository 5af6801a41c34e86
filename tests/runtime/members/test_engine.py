import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import earlyvote as ev
from tests.helpers import majority, meets

ROWS = np.arange(300)


def looking_up(answers):
    """Members for which a row is its own index into a table of answers."""
    return [lambda rows, own=own: own[np.asarray(rows)] for own in answers]


def noisy_votes(n_members, n_classes, seed=0):
    random = np.random.default_rng(seed)
    shares = random.dirichlet([0.4] * n_classes, len(ROWS)).cumsum(axis=1)[:, :-1]
    return (random.random((n_members, len(ROWS), 1)) > shares).sum(axis=2)


@given(
    st.integers(1, 14),
    st.integers(1, 4),
    st.sampled_from(["", "whole", "tenths"]),
    st.integers(0, 99),
)
def test_the_exact_rule_is_the_weighted_majority(n_members, n_classes, weighted, seed):
    answers, classes = noisy_votes(n_members, n_classes, seed), list(range(n_classes))[::-1]
    weights = np.random.default_rng(seed).integers(1, 4, n_members) / (
        10 if weighted == "tenths" else 1
    )
    weights = weights if weighted else None
    fast = ev.accelerate(looking_up(answers), classes=classes, confidence=1.0, weights=weights)
    assert_array_equal(fast.predict(ROWS), majority(answers, classes, weights))
    assert_allclose(fast.predict_proba(ROWS).sum(axis=1), 1)


def test_members_see_only_open_rows_in_batches_and_stop_by_eq2():
    answers, seen = noisy_votes(21, 3), [[] for _ in range(21)]

    def member(index):
        return lambda rows: seen[index].append(rows) or answers[index][rows]

    fast = ev.accelerate(
        list(map(member, range(21))),
        classes=[0, 1, 2],
        confidence=0.99,
        check_every=1,
        batch_size=16,
    )
    asked, order = fast.decide(ROWS).n_members, list(fast.rule_.order)
    tallies = np.eye(3)[answers[order]].cumsum(axis=0)
    stops = [next((t + 1 for t in range(21) if meets(tallies[t, r], 21, 0.99)), 21) for r in ROWS]
    assert_array_equal(asked, stops)
    for place, index in enumerate(order):
        assert_array_equal(np.concatenate(seen[index]), ROWS[asked > place])
        assert max(map(len, seen[index])) <= 16


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda r: [f"text {i}" for i in r], lambda X: [int(text[5:]) for text in X]),
        (lambda r: r[:, None, None, None] + np.zeros((3, 4, 4), int), lambda X: X[:, 2, 3, 3]),
        (lambda r: pd.DataFrame({"n": r}, index=r[::-1]), lambda X: X["n"].to_numpy()),
        (lambda r: pl.DataFrame({"n": r}), lambda X: X["n"].to_numpy()),
        (lambda r: sparse.coo_array(r[:, None]), lambda X: X.toarray()[:, 0]),
        (lambda r: {"n": r, "text": list(map(str, r))}, lambda X: X["n"]),
    ],
    ids=["texts", "images", "pandas", "polars", "sparse", "dictionary"],
)
def test_rows_of_any_kind(wrap, unwrap):
    answers = noisy_votes(15, 3)
    members = [lambda X, own=own: own[unwrap(X)] for own in answers]
    fast = ev.accelerate(members, classes=[0, 1, 2], confidence=1.0, batch_size=20, n_jobs=2)
    rows = np.tile(ROWS, 3)
    assert_array_equal(fast.predict(wrap(rows)), majority(answers[:, rows], [0, 1, 2]))
    assert fast.predict(wrap(ROWS[:0])).shape == (0,)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scores_as_hard_votes_logits_or_probabilities(dtype):
    logits = np.random.default_rng(0).normal(size=(9, 300, 3)).astype(dtype) * 3
    classes, shares = ["c", "a", "b"], softmax(logits, axis=2)
    options = {"classes": classes, "confidence": 1.0}
    hard = ev.accelerate(looking_up(logits), **options)
    assert_array_equal(hard.predict(ROWS), majority(np.take(classes, logits.argmax(2)), classes))
    for scores, outputs in [(logits, "logits"), (shares, "probabilities"), (shares, None)]:
        soft = ev.accelerate(looking_up(scores), voting="soft", outputs=outputs, **options)
        assert_allclose(soft.predict_proba(ROWS), shares.mean(axis=0), atol=1e-6)
        assert_array_equal(soft.predict(ROWS), np.take(classes, shares.mean(axis=0).argmax(1)))


def test_soft_ties_fall_as_the_mean_does():
    first = np.random.default_rng(0).integers(0, 11, (6, 300)) / 10
    for dtype in (np.float32, np.float64):
        shares = np.stack([first, 1 - first], axis=2).astype(dtype)
        fast = ev.accelerate(looking_up(shares), classes=[0, 1], voting="soft", confidence=1.0)
        assert_array_equal(fast.predict(ROWS), shares.mean(axis=0).argmax(axis=1))


def test_labels_of_mixed_types_stay_as_they_are():
    fast = ev.accelerate([lambda rows: [[1, "1", None][r] for r in rows]], classes=["1", 1, None])
    assert fast.predict([0, 1, 2]).tolist() == [1, "1", None]


@pytest.mark.parametrize(
    ("broken", "voting", "message"),
    [
        (lambda rows: 1 / 0, "hard", "raised ZeroDivisionError"),
        (lambda rows: rows * 0 + 7, "hard", "unknown label, 7"),
        (lambda rows: rows * 0 + 0.5, "hard", "unknown label, 0.5"),
        (lambda rows: ["0"] * len(rows), "hard", "unknown label, '0'"),
        (lambda rows: [{}] * len(rows), "hard", "not a label"),
        (lambda rows: None, "hard", r"shape \(\)"),
        (lambda rows: rows[1:] * 0, "hard", r"shape \(299,\).*\(300,\) for labels"),
        (lambda rows: np.ones((300, 3)), "hard", r"shape \(300, 3\).*\(300, 2\) for scores"),
        (lambda rows: [[1], [1, 2]], "hard", "not an array"),
        (lambda rows: np.full((300, 2), np.nan), "hard", "NaN"),
        (lambda rows: np.full((300, 2), "a"), "hard", "not numbers"),
        (lambda rows: rows * 0, "soft", "for scores"),
        (lambda rows: np.full((300, 2), -3.0), "soft", 'outputs="logits"'),
        (lambda rows: np.full((300, 2), 0.1), "soft", 'outputs="logits"'),
    ],
)
def test_a_faulty_member_is_named(broken, voting, message):
    members = [lambda rows: np.full((len(rows), 2), 0.5), broken]
    with pytest.raises(RuntimeError, match=rf"Member 1 \(<lambda>\).*{message}"):
        ev.accelerate(members, classes=[0, 1], voting=voting).predict(ROWS)


@pytest.mark.parametrize("rows", ["one text", 3, None, iter([1]), {"a": [1], "b": [1, 2]}])
def test_what_is_not_rows_is_refused(rows):
    with pytest.raises(ValueError, match="one entry per row"):
        ev.accelerate([len], classes=[0, 1]).predict(rows)


def test_values_are_looked_at_once_not_by_each_member(monkeypatch):
    members, skipped = [GaussianNB().fit([[0], [1]], [0, 1]) for _ in range(3)], []
    predict = GaussianNB.predict

    def watching(self, X):
        skipped.append(sklearn.get_config()["assume_finite"])
        return predict(self, X)

    monkeypatch.setattr(GaussianNB, "predict", watching)
    ev.accelerate(members).predict([[0.2]])
    assert skipped == [True, True]
    with pytest.raises(ValueError, match="infinity"):
        ev.accelerate(members).predict([[np.inf]])


def test_members_get_the_names_of_an_arrow_stream():
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"a": np.arange(40.0), "b": np.arange(40) % 3})
    frame, labels = table.to_pandas(), np.arange(40) > 25
    members = [("forest", RandomForestClassifier(3)), ("linear", LogisticRegression())]
    model = VotingClassifier(members, voting="soft").fit(frame, labels)
    found = ev.accelerate(model).predict_proba(table.to_reader())  # A warning would fail the test.
    np.testing.assert_allclose(found, model.predict_proba(frame))
