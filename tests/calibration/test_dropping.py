"""Calibrated rules that drop classes, beside LightGBM's own partial scores."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import earlyvote as ev
from earlyvote.calibration.dropping import DroppingGates
from earlyvote.calibration.gates import make_gates
from earlyvote.calibration.shaping import base_boundary
from earlyvote.model.rules.choose import RuleOptions
from earlyvote.predictor import Predictor, compiled_of
from tests.helpers import ROOT, confused_pair, replay_with_drops

pytest.importorskip("lightgbm")


def partial_scores(model, X, checks):
    return np.array([model.predict(X, raw_score=True, num_iteration=int(n)) for n in checks])


def test_a_rule_drops_classes_where_two_stay_confused(tmp_path):
    model, fast, X = confused_pair()
    rule = fast.rule_.boundary
    assert np.isfinite(rule.max_deficits[:-1, :4]).all()
    assert np.isinf(rule.max_deficits[:, 4]).all(), "the rare class is never dropped"
    scores = partial_scores(model, X, rule.checks)
    labels, n_members = replay_with_drops(rule, scores, on_tie=-1)
    assert np.mean(labels != model.predict(X)) <= 0.01

    fast.save(tmp_path / "model.ev")
    for each in (fast, ev.load(tmp_path / "model.ev"), pickle.loads(pickle.dumps(fast))):
        assert_array_equal(each.rule_.boundary.max_deficits, rule.max_deficits)
        decision = each.decide(X)
        assert_array_equal(each.predict(X), labels)
        assert_array_equal([each.predict(row[None])[0] for row in X[:50]], labels[:50])
        assert_array_equal(decision.n_members, n_members)
        at_exit = scores[rule.checks.searchsorted(n_members), np.arange(len(X))]
        assert_array_equal(decision.votes, at_exit)


def test_no_class_is_dropped_where_rows_exit_soon():
    model, _, X = confused_pair()
    easy = X[X[:, 0] > 1.2]
    fast = ev.accelerate(model, max_disagreement=0.01, calibration=easy, per_class=False)
    assert (fast.rule_.kind, fast.rule_.boundary.max_deficits) == ("calibrated", None)


@pytest.mark.parametrize("lead", [0.02, 0.1, 0.4, np.inf])
def test_the_test_rows_get_the_labels_that_the_rule_gives(lead):
    """The bound is only as good as this replay. Bold candidates make drops change many labels."""
    model, fast, X = confused_pair()
    runner, full = compiled_of(fast).runner, model.predict(X)
    info = runner.model.info
    plain = make_gates(base_boundary(info, RuleOptions.checked(1.0), np.arange(40), step=2), info)
    gates = DroppingGates(plain.base, plain.asked, plain.origins, plain.limits, np.arange(5) != 3)
    limits = np.minimum(lead, gates.limits)
    traces = gates.trace(runner.engine.running_scores(X, gates.base, 1))
    may_change = (traces.answers != full).any(axis=0)
    replayed = full.copy()
    replay = gates.replay(traces, runner.engine, X, 1, may_change)
    replayed[may_change] = replay.early_labels(limits, full[may_change])
    assert_array_equal(replayed, runner.decide(X, gates.rule(limits), 1).verdicts)
    if lead == np.inf:
        assert_array_equal(replayed, full)
    elif lead < 0.4:
        assert (replayed != traces.early_labels(limits, full)).any()


def test_drops_that_do_not_fit_the_model_are_refused(tmp_path):
    _, fast, _ = confused_pair()
    rule = fast.rule_
    narrow = replace(rule.boundary, max_deficits=rule.boundary.max_deficits[:, :3])
    damaged = Predictor(fast._model, replace(rule, boundary=narrow))
    with pytest.raises(ValueError, match="would not load: its rule does not fit"):
        damaged.save(tmp_path / "model.ev")


def test_a_stored_rule_still_drops_its_classes():
    """Its limits were made far bolder, so that drops change what these rows get."""
    folder = ROOT / "tests/fixtures/dropping"
    recorded = json.loads((folder / "answers.json").read_text())
    decision = ev.load(folder / "bold.ev").decide(recorded["rows"])
    assert decision.labels.tolist() == recorded["labels"]
    assert decision.n_members.tolist() == recorded["n_members"]
