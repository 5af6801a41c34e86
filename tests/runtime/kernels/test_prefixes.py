"""Large batches go through prefixes of the trees, and get the answers of small batches."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from numpy.testing import assert_array_equal

import earlyvote as ev
from earlyvote.runtime.counters import CounterTables
from earlyvote.runtime.trees.prefixes import FEWEST_ROWS
from tests.helpers import engine_of

N_ROWS = 3 * FEWEST_ROWS


def calibrated(model, X, **options):
    budget = {"max_disagreement": 0.02, "per_class": False, "random_state": 0}
    return ev.accelerate(model, calibration=X, **budget, **options)


def prefixes_of(fast):
    return [prefix for own in engine_of(fast)._prefixes.values() for prefix in own]


def assert_as_in_small_batches(fast, X):
    whole = fast.decide(X)
    parts = [fast.decide(X[first : first + 1000]) for first in range(0, len(X), 1000)]
    for field in ("labels", "n_members", "votes"):
        assert_array_equal(
            getattr(whole, field), np.concatenate([getattr(p, field) for p in parts])
        )
    assert_array_equal(fast.predict(X).ravel(), whole.labels)
    # Some rows exit within a prefix, and some outlast them all.
    ends = [prefix.rule.checks[-1] for prefix in prefixes_of(fast)]
    assert whole.n_members.min() <= ends[-1] < whole.n_members.max()


@pytest.mark.parametrize(("n_classes", "n_jobs"), [(2, 1), (3, 2)])
def test_counters_are_looked_up_only_for_rows_that_need_them(n_classes, n_jobs):
    random = np.random.default_rng(0)
    codes = random.integers([2, 9, 9, 9, 9, 9, 9, 9], size=(N_ROWS, 8))
    X = pd.DataFrame(codes).add_prefix("c").map("v{}".format)
    names, X["noise"], X["x"] = list(X), random.normal(size=N_ROWS), random.normal(size=N_ROWS)
    score = (
        2 * X["x"] + codes[:, 0] + np.sin(codes[:, 1] * codes[:, 2]) - random.normal(size=N_ROWS)
    )
    y = np.digitize(score, [0, 3][: n_classes - 1])
    X.loc[5::97, "x"], X.loc[N_ROWS - 1, "noise"] = np.nan, np.inf
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostClassifier(250, learning_rate=0.15, cat_features=names, **quiet)
    fast = calibrated(model.fit(X[:1500], y[:1500]), X[1500:], n_jobs=n_jobs)
    assert_as_in_small_batches(fast, X)
    assert np.mean(fast.predict(X) != model.predict(X)) < 0.03

    with mock.patch.object(
        CounterTables, "run", autospec=True, side_effect=CounterTables.run
    ) as run:
        fast.predict(X)
    n_cells = sum(
        tables.width * (stop - start) for (tables, _, start, stop), _ in run.call_args_list
    )
    assert n_cells < 0.75 * N_ROWS * engine_of(fast).trees.n_features
