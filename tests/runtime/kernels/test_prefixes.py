"""Large batches go through prefixes of the trees, and get the answers of small batches."""

import functools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_array_equal
from sklearn.ensemble import GradientBoostingClassifier

import earlyvote as ev
from earlyvote.runtime.counters import CounterTables
from earlyvote.runtime.trees.prefixes import FEWEST_ROWS
from tests.helpers import engine_of

N_ROWS = 3 * FEWEST_ROWS


def calibrated(model, X, **options):
    budget = {"max_disagreement": 0.02, "per_class": False, "random_state": 0}
    return ev.accelerate(model, calibration=X, **budget, **options)


def prefixes_of(fast):
    return [prefix for own in engine_of(fast)._chosen_prefixes.values() for prefix in own]


def assert_as_in_small_batches(fast, X):
    whole = fast.decide(X)
    parts = [fast.decide(X[first : first + 1000]) for first in range(0, len(X), 1000)]
    for field in ("labels", "n_members", "votes"):
        assert_array_equal(
            getattr(whole, field), np.concatenate([getattr(p, field) for p in parts])
        )
    assert_array_equal(fast.predict(X), whole.labels)
    # Some rows exit within a prefix, and some outlast them all.
    ends = [prefix.rule.checks[-1] for prefix in prefixes_of(fast)]
    assert whole.n_members.min() <= ends[-1] < whole.n_members.max()


@functools.cache
def wide_rows(n_classes):
    """Two columns decide the class, so the others are used only by late trees, to fit the noise."""
    random = np.random.default_rng(0)
    X = random.normal(size=(N_ROWS, 300))
    score = X[:, 7] + X[:, 250] + 0.4 * random.normal(size=len(X))
    return X, np.digitize(score, np.quantile(score, np.arange(1, n_classes) / n_classes))


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_wide_rows(n_classes, n_jobs):
    X, y = wide_rows(n_classes)
    model = LGBMClassifier(n_estimators=100, num_leaves=6, max_bin=15, verbose=-1, n_jobs=1)
    fast = calibrated(model.fit(X[:1000], y[:1000]), X[1000:4000], n_jobs=n_jobs)
    X = X.copy()
    X[5::97, 7], X[-1, 3] = np.nan, np.inf
    assert_as_in_small_batches(fast, X)


def test_a_refused_value_is_found_in_a_column_that_no_prefix_uses():
    X, y = wide_rows(2)
    model = GradientBoostingClassifier(n_estimators=120, subsample=0.5, random_state=0)
    fast = calibrated(model.fit(X[:300], y[:300]), X[1000:4000], n_jobs=2)
    assert_as_in_small_batches(fast, X)
    used = prefixes_of(fast)[-1].kernels.trees.feature
    row = N_ROWS // 2 + fast.decide(X).n_members[N_ROWS // 2 :].argmin()
    X, column = X.copy(), np.setdiff1d(np.arange(300), used)[0]
    X[row, column] = np.inf
    with pytest.raises(ValueError, match=f"row {row}, column {column}"):
        fast.predict(X)


def test_counters_are_looked_up_only_for_rows_that_need_them():
    random = np.random.default_rng(0)
    codes = random.integers([2, 9, 9, 9, 9, 9, 9, 9], size=(N_ROWS, 8))
    X = pd.DataFrame(codes).add_prefix("c").map("v{}".format)
    names, X["noise"], X["x"] = list(X), random.normal(size=N_ROWS), random.normal(size=N_ROWS)
    y = 2 * X["x"] + codes[:, 0] + np.sin(codes[:, 1] * codes[:, 2]) > random.normal(size=N_ROWS)
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostClassifier(250, learning_rate=0.15, cat_features=names, **quiet)
    fast = calibrated(model.fit(X[:1500], y[:1500]), X[1500:])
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
