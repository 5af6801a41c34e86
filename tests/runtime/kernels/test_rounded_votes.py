"""Forests' rounded soft votes, beside the sums of the trees' own probabilities."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestClassifier

import earlyvote as ev
from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.kernel import Job
from earlyvote.runtime.trees.kernels.treetops import Treetops
from tests.helpers import engine_of, running_tallies


@pytest.mark.parametrize("n_classes", [9, 20])
def test_a_row_near_a_margin_is_left_open_and_the_others_are_right(n_classes):
    random = np.random.default_rng(0)
    X = random.normal(size=(6000, 4)).astype(np.float32)
    forest = RandomForestClassifier(30, max_depth=3, random_state=0)
    fast = ev.accelerate(forest.fit(X[:600], random.integers(n_classes, size=600)))
    rule = fast.rule_.boundary
    tallies = running_tallies(forest, X, rule.order)[rule.checks - 1]
    leads = np.diff(np.sort(tallies, axis=2)[:, :, -2:], axis=2)[:, :, 0]
    # The labels are noise, so leads are small, and many lie within the rounding of these margins.
    rule = replace(rule, margins=np.append(np.quantile(leads[:-1], 0.8, axis=1), 0.0) + 1e-9)
    stops = leads > rule.margins[:, None]
    check, rows = np.where(stops.any(axis=0), stops.argmax(axis=0), -1), np.arange(len(X))
    verdicts = np.where(stops.any(axis=0), tallies[check, rows].argmax(axis=1), NEAR_TIE)

    kernel, out = Treetops(engine_of(fast).trees), Outcome.empty(len(X), n_classes, False)
    X.flags.writeable = False
    with mock.patch.object(Treetops, "fewest_rows", 0.0):
        kernel.run(X, Job(rule.arrays, rule, np.float32), out)
    is_settled = out.verdicts != OPEN
    assert 0.5 < is_settled.mean() < 1
    assert_array_equal(out.verdicts[is_settled], verdicts[is_settled])
    assert_array_equal(out.n_members[is_settled], rule.checks[check][is_settled])
