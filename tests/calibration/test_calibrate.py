import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.stats import binomtest
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev
from earlyvote.calibration import bounds, shaping
from earlyvote.model.rules.votes import VoteInfo
from tests.helpers import blobs, replay

ROWS, LABELS = blobs(24_500, noise=0.1)
TRAIN, X, NEW = (ROWS[:500], LABELS[:500]), ROWS[500:4500], ROWS[4500:]
FOREST = RandomForestClassifier(51, random_state=0).fit(*TRAIN)


@given(st.integers(1, 3000), st.floats(0, 1))
def test_bounds_equal_scipys(n_rows, share):
    seen = round(share * n_rows)
    one_sided = binomtest(seen, n_rows, alternative="less").proportion_ci(0.9).high
    assert bounds.upper_bound(seen, n_rows, 0.9) == pytest.approx(one_sided)
    assert bounds.interval(seen, n_rows) == pytest.approx(
        binomtest(seen, n_rows).proportion_ci(), abs=1e-9
    )


@pytest.mark.parametrize("n_rows", [150, 700], ids=["unlearned", "learned"])
@pytest.mark.filterwarnings("ignore:No early exit")
def test_the_promise_holds_on_pure_noise(n_rows, monkeypatch):
    monkeypatch.setattr(shaping, "_TRACE_CELLS", 1)
    random = np.random.default_rng(0)
    rows = random.random((20_000, 4))
    forest = RandomForestClassifier(21, random_state=0).fit(
        random.random((300, 4)), np.arange(300) % 2
    )
    full, rates = forest.predict(rows), []
    for seed in range(60):
        drawn = rows[random.permutation(len(rows))[:n_rows]]
        fast = ev.accelerate(forest, max_disagreement=0.05, calibration=drawn, random_state=seed)
        rates.append(np.mean(fast.predict(rows) != full))
    assert np.sum(np.array(rates) > 0.05) <= 6  # Three at most are expected.
    assert np.mean(rates) > 0.012  # The budget is used.


def test_it_asks_fewer_trees_than_the_papers_rule_and_says_what_it_saw(kernel):
    fast = pickle.loads(pickle.dumps(ev.accelerate(FOREST, max_disagreement=0.01, calibration=X)))
    rule, asked = fast.rule_, fast.decide(NEW).n_members
    papers = ev.accelerate(FOREST, confidence=0.99, check_every=1)
    assert asked.mean() < papers.decide(NEW).n_members.mean()
    assert_array_equal(asked[:600], replay(FOREST, NEW[:600], rule)[0])
    assert (rule.kind, rule.max_disagreement, rule.n_rows) == ("calibrated", 0.01, 4000)
    assert rule.disagreement < rule.bound <= 0.01
    for part in ("0.95", "1%", "4,000", "3,200", f"{rule.bound:.3%}"):
        assert part in repr(rule)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(
            StandardScaler(), RandomForestClassifier(30, min_samples_leaf=5, random_state=0)
        ),
        BaggingClassifier(GaussianNB(), 15, max_features=3, random_state=0),
        BaggingClassifier(MLPClassifier(5, solver="lbfgs", max_iter=9), 12, random_state=0),
        VotingClassifier(
            [
                ("a", GaussianNB()),
                ("b", DecisionTreeClassifier(random_state=0)),
                ("c", LogisticRegression()),
            ],
            voting="soft",
            weights=[1.5, 0.7, 1],
        ),
    ],
    ids=["soft forest", "members", "networks", "weighted"],
)
@pytest.mark.parametrize("options", [{}, {"check_every": 2, "max_voted_classes": 2}], ids=str)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_engine_changes_just_the_labels_that_were_counted(model, options):
    model.fit(*TRAIN)
    few = ev.accelerate(model, max_disagreement=0.05, calibration=X[:300], **options)
    assert few.rule_.disagreement == np.mean(few.predict(X[:300]) != model.predict(X[:300]))
    many = ev.accelerate(model, max_disagreement=0.02, calibration=X, **options)
    assert np.mean(many.predict(NEW) != model.predict(NEW)) < 0.022


def test_unlike_members_are_asked_in_order_of_merit():
    truth = np.arange(3000) % 2
    flips = (
        np.random.default_rng(0).random((7, 3000)) < np.array([[0.5] * 3 + [0.0] + [0.05] * 3]).T
    )
    members = [lambda rows, own=own: (truth ^ own)[rows] for own in flips]
    # The faultless member differs from the full vote on 2% of rows.
    options = {"classes": [0, 1], "exchangeable": False, "max_disagreement": 0.05}
    fast = ev.accelerate(members, calibration=np.arange(3000), **options)
    assert (fast.rule_.order[0], fast.decide(np.arange(3000)).n_members.max()) == (3, 1)


def test_a_budget_per_class_protects_a_rare_one():
    rare = (LABELS == 0) & (ROWS[:, 0] > np.quantile(ROWS[LABELS == 0, 0], 0.85))
    forest = RandomForestClassifier(51, random_state=0).fit(ROWS[:1500], rare[:1500])
    options = {"max_disagreement": 0.03, "calibration": ROWS[1500:14_000]}
    overall, each = (
        ev.accelerate(forest, per_class=p, **options).audit(ROWS[14_000:]) for p in (False, True)
    )
    assert each.by_class[True].disagreement < 0.03 < overall.by_class[True].disagreement
    with pytest.raises(ValueError, match="99 calibration rows that the full model labels True"):
        ev.accelerate(forest, max_disagreement=0.03, calibration=X[:300], per_class=True)


def test_where_nothing_passes_the_exact_rule_runs(monkeypatch):
    monkeypatch.setattr(VoteInfo, "untrained_leads", lambda self, rule, asked, _: [0 * asked])
    with pytest.warns(UserWarning, match="exact rule runs") as caught:
        fast = ev.accelerate(FOREST, max_disagreement=0.01, calibration=X[:299])
    assert caught[0].filename == __file__
    assert (fast.rule_.kind, "No early exit" in repr(fast.rule_)) == ("exact", True)
    assert_array_equal(fast.predict(NEW), FOREST.predict(NEW))


def test_one_member_or_one_class_needs_no_calibration():
    for model in (
        RandomForestClassifier(1).fit(*TRAIN),
        RandomForestClassifier(5).fit(X[:9], [1] * 9),
    ):
        assert ev.accelerate(model, max_disagreement=0.01, calibration=X).rule_.kind == "exact"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": X[:298]}, "at least 299 calibration rows, but there are 298"),
        ({"max_disagreement": 0.001, "calibration": X[:0]}, "at least 2,995"),
        ({"calibration": X[:, :3]}, "3 features"),
        ({"calibration": None}, "needs both"),
        ({"max_disagreement": None}, "needs both"),
        ({"confidence": 0.99}, "one or the other"),
        ({"max_disagreement": 0}, "confidence=1.0"),
        ({"max_disagreement": 5}, "max_disagreement must"),
        ({"calibration_confidence": 1}, "calibration_confidence"),
        ({"per_class": "yes"}, "per_class"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ev.accelerate(FOREST, **{"max_disagreement": 0.01, "calibration": X, **options})


@pytest.mark.parametrize("model", [FOREST, GaussianNB().fit(*TRAIN)], ids=["forest", "stage"])
def test_copied_rows_are_refused(model):
    options = {} if model is FOREST else {"cost": 5, "max_queries": 1200}
    with pytest.raises(ValueError, match="seems to appear 6 times"):
        ev.accelerate(model, max_disagreement=0.01, calibration=np.tile(X[:200], (6, 1)), **options)


def test_the_honest_repeats_of_discrete_data_are_not():
    rows = X[np.random.default_rng(0).integers(40, size=3000)]
    assert ev.accelerate(FOREST, max_disagreement=0.01, calibration=rows).rule_.n_rows == 3000


def test_an_audit_counts_against_the_original():
    fast, full = ev.accelerate(FOREST, confidence=0.7), FOREST.predict(X)
    audit, changed = fast.audit(X), fast.predict(X) != full
    assert (audit.disagreement, audit.n_rows) == (changed.mean(), 4000)
    assert audit.interval == pytest.approx(binomtest(changed.sum(), 4000).proportion_ci())
    assert {c: part.disagreement for c, part in audit.by_class.items()} == {
        c: changed[full == c].mean() for c in range(3)
    }
    assert fast.audit(NEW.tolist(), max_rows=700).n_rows == 700
    with pytest.raises(ValueError, match="no rows"):
        fast.audit([])


def test_the_estimator_holds_rows_out():
    model = ev.EarlyVoteClassifier(FOREST, max_disagreement=0.02)
    model.fit(X, LABELS[500:4500], sample_weight=np.ones(4000))
    assert (model.rule_.n_rows, len(model.estimator_.estimators_samples_[0])) == (1000, 3000)
    assert model.audit(NEW).interval[0] < 0.02
    with pytest.raises(ValueError, match="149 calibration rows.*holds out 125"):
        model.fit(*TRAIN)
    assert (
        model.set_params(estimator=FrozenEstimator(FOREST)).fit(X, LABELS[500:4500]).rule_.n_rows
        == 4000
    )
