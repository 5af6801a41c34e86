"""Bands of a score, beside np.digitize of the original's."""

import pickle
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import binom
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import earlyvote as ev
from tests.helpers import SUM_KERNELS, forced_kernel
from tests.importers.numbers.support import reloaded
from tests.runtime.scores.models import NAMES, draw, fitted, score

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
X, y = draw(3000, 1)
POOL, _ = draw(60_000, 2)


@pytest.mark.parametrize("name", NAMES)
def test_exact_bands_are_the_originals_even_on_an_edge(name):
    scores = score(model := fitted(name), X)
    seen = np.sort(scores)[[300, 1500, 2900]].astype(float)
    edges = np.unique([-np.inf, *seen, np.nextafter(seen[1], np.inf), 1e30])
    fast = ev.accelerate(model, bands=edges)
    for each in (fast, reloaded(fast), pickle.loads(pickle.dumps(fast))):
        assert_array_equal(each.predict(X), np.digitize(scores, edges))
        assert_array_equal(each.predict(X[:3]), np.digitize(scores[:3], edges))
    assert_array_equal(fast.decision_function(X), scores, strict=True)
    assert fast.classes_.tolist() == list(range(len(edges) + 1))
    assert not hasattr(fast, "predict_proba")
    assert fast.audit(X, original=model).misread_rows == ()


def test_the_exact_rule_stops_where_the_rest_cannot_change_the_band():
    fast = ev.accelerate(fitted("votes"), bands=[0.4, 0.6], check_every=1)
    unanimous = score(fitted("votes"), X) == 1
    assert set(fast.decide(X).n_members[unanimous]) == {13}  # The first count above 0.6 of 20.


@pytest.mark.parametrize("n_edges", [1, 2, 9])
@pytest.mark.parametrize("name", ["forest", "votes", "poisson", "isolation", "pipeline"])
def test_a_calibrated_rule_stops_early_within_its_budget(name, n_edges):
    scores = score(model := fitted(name), POOL)
    edges = np.unique(np.quantile(scores, np.linspace(0.6, 0.95, n_edges))) - 1e-9
    calibrate = partial(ev.accelerate, model, bands=edges, max_disagreement=0.02)
    fast = calibrate(calibration=X)
    decision = reloaded(fast).decide(POOL)
    changed = np.mean(decision.labels != np.digitize(scores, edges))
    assert changed <= 0.025  # One calibration in twenty may exceed the budget, by a little.
    asked = [decision.n_members.mean()]
    # Narrow bands reach their own limits before the budget is spent, so their saving varies widely.
    for seed in (3, 4) if n_edges == 9 else ():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No early exit")  # The exact rule then counts.
            asked.append(calibrate(calibration=draw(3000, seed)[0]).decide(X).n_members.mean())
    assert np.median(asked) < (0.7 if n_edges < 9 else 0.9) * fast.rule_.n_members
    assert fast.audit(POOL, max_rows=None).disagreement == changed
    assert "how many of the edges" in repr(fast.rule_)
    # The testing rows are four fifths of the calibration's, and the kernels change just as many.
    assert fast.rule_.disagreement * 0.8 <= fast.audit(X).disagreement + 1e-12


def test_the_budget_is_seldom_exceeded():
    scores, over = score(model := fitted("lightgbm"), POOL), 0
    for seed in range(30):
        rows = POOL[np.random.default_rng(seed).choice(len(POOL), 800)]
        fast = ev.accelerate(model, bands=[1, 2], max_disagreement=0.03, calibration=rows)
        over += np.mean(fast.predict(POOL) != np.digitize(scores, [1, 2])) > 0.03
    assert over <= binom.ppf(0.99, 30, 0.05)


@pytest.mark.parametrize("kernel", ["walk", "treetops", *SUM_KERNELS])
def test_every_kernel_stops_each_row_alike(kernel):
    fast = ev.accelerate(fitted("forest"), bands=[1, 2], max_disagreement=0.02, calibration=X)
    expected = [fast.decide(row[None]) for row in X[:600:7]]
    with forced_kernel(kernel):
        found = fast.decide(X[:600])
    assert found.labels[::7].tolist() == [one.labels[0] for one in expected]
    assert found.n_members[::7].tolist() == [one.n_members[0] for one in expected]


def test_a_budget_for_each_band_protects_a_rare_one():
    model, edges = fitted("lightgbm"), [1.0, 2.5]
    options = {"bands": edges, "max_disagreement": 0.02, "per_class": True}
    audit = ev.accelerate(model, calibration=POOL[:20_000], **options).audit(POOL[20_000:], None)
    assert audit.by_class[2].n_rows < 0.05 * audit.n_rows
    assert max(band.disagreement for band in audit.by_class.values()) <= 0.02
    with pytest.raises(
        ValueError, match="at least 149 calibration rows that the full model labels 2"
    ):
        ev.accelerate(model, calibration=X, **options)


@pytest.mark.parametrize("name", ["forest", "lightgbm"])
def test_the_fewest_rows_that_can_calibrate_do(name):
    fast = ev.accelerate(fitted(name), bands=[1, 2], max_disagreement=0.01, calibration=X[:299])
    assert fast.rule_.kind == "calibrated"
    assert fast.decide(X).n_members.mean() < 40


@pytest.mark.parametrize("option", [{"bands": [1]}, {"top_k": 0.1}], ids=str)
def test_a_model_that_cannot_stop_says_so(option):
    with pytest.warns(UserWarning, match="cannot stop early") as caught:
        ev.accelerate(fitted("falling"), **option, max_disagreement=0.01, calibration=X)
    assert caught[0].filename == __file__


def test_a_request_and_no_rows_at_all():
    frame = pd.DataFrame(X, columns=list("abcde"))
    fast = ev.accelerate(model := RandomForestRegressor(5).fit(frame, y), bands=[1])
    assert fast.predict(frame.iloc[5].to_dict()) == (model.predict(frame[5:6]) >= 1)
    assert fast.predict(frame[:0]).shape == (0,)


def test_requests_calibrate_as_their_frame_does():
    frame = pd.DataFrame(X[:900], columns=list("abcde"))
    model = RandomForestRegressor(9, random_state=0).fit(frame[:300], y[:300])
    by_frame, by_requests = (
        ev.accelerate(model, bands=[1], max_disagreement=0.1, calibration=rows).rule_
        for rows in (frame, frame.to_dict("records"))
    )
    assert_array_equal(by_requests.boundary.cuts, by_frame.boundary.cuts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bands": [0.1, np.nan]}, "edge 1 is NaN"),
        ({"bands": [0.8, 0.1]}, "ascending order"),
        ({"bands": [0.5, 0.5]}, "without repeats"),
        *(({"bands": odd}, "must list the edges") for odd in ([], 0.5, ["0.5"], [[1], [2, 3]])),
        ({"bands": range(1001)}, "the limit is 1,000"),
        ({"bands": [0.5], "top_k": 3}, "cannot go with top_k"),
        ({"bands": [0.5], "decision_threshold": 0.3}, "cannot go with decision_threshold"),
        ({"bands": [0.5], "confidence": 0.99}, "pass max_disagreement and calibration"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ev.accelerate(fitted("votes"), **options)


@pytest.mark.parametrize("options", [{"bands": [0.5]}, {"top_k": 3}])
def test_a_model_with_several_scores_is_refused(options):
    model = RandomForestClassifier(2).fit(X, np.digitize(y, [1, 2]))
    with pytest.raises(ValueError, match="needs a model with one score"):
        ev.accelerate(model, **options)
    fast = ev.accelerate(model)
    assert not hasattr(fast, "top_k")
    with pytest.raises(ValueError, match="top_k needs a model with one score"):
        fast.top_k(X)
