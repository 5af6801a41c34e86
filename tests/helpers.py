"""Oracles that share no code with the product, and ways to steer it."""

import contextlib
import functools
import math
import os
import subprocess
import sys
import warnings
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.utils.estimator_checks import check_estimator

import earlyvote as ev
from earlyvote.compiler.plan import KernelPlan
from earlyvote.importers.clean_form import for_original
from earlyvote.predictor import compiled_of
from earlyvote.runtime.trees.kernels.bit_parallel import BitParallel, SortedBits
from earlyvote.runtime.trees.kernels.byte_parallel import ByteParallel
from earlyvote.runtime.trees.kernels.choice import KernelSet
from earlyvote.runtime.trees.kernels.float_walk import FloatWalk
from earlyvote.runtime.trees.kernels.key_walk import KeyWalk
from earlyvote.runtime.trees.kernels.plain import Plain
from earlyvote.runtime.trees.kernels.program import compile_tops
from earlyvote.runtime.trees.kernels.sorted_bytes import SortedBytes
from earlyvote.runtime.trees.kernels.tree_parallel import TreeParallel
from earlyvote.runtime.trees.kernels.treetops import Treetops

ROOT = Path(__file__).parents[1]
KERNELS = [
    "walk",
    "float-walk",
    "bit-parallel",
    "sorted-bits",
    "treetops",
    "treetops-then-walk",
    "plain",
]
SUM_KERNELS = ["float-walk", "byte-parallel", "sorted-bytes", "tree-parallel", "plain"]


KINDS = {
    "walk": KeyWalk,
    "float-walk": FloatWalk,
    "bit-parallel": BitParallel,
    "sorted-bits": SortedBits,
    "byte-parallel": ByteParallel,
    "sorted-bytes": SortedBytes,
    "tree-parallel": TreeParallel,
    "plain": Plain,
    "treetops": Treetops,
    "treetops-then-walk": Treetops,
}


@contextlib.contextmanager
def forced_kernel(name):
    """Use one kernel wherever it can run, whatever it costs."""

    @functools.cache
    def forced(trees):
        kernel = KINDS[name](trees)
        kernel.fewest_rows = kernel.fewest_splits = 0
        if name.startswith("treetops") and trees.is_forest:
            kernel.tops = compile_tops(trees, 0.1 if name.endswith("walk") else 0.0)
        return kernel

    def choose(self, n_rows, job):
        kernel = forced(self.trees)
        can_run = kernel.supports(job) and kernel.binning_cost(n_rows, job) < np.inf
        return kernel if can_run else self.walk(job)

    no_direct_call = property(lambda plan: None, lambda plan, few: vars(plan).update(_few=few))
    with (
        mock.patch.object(KernelSet, "choose", choose),
        mock.patch.object(KernelPlan, "_few", no_direct_call, create=True),
    ):
        yield


def engine_of(fast):
    return compiled_of(fast).runner.engine


def clean_form(fast, X):
    return for_original(compiled_of(fast), X)


def kernel_of(fast, kind):
    return next(kernel for kernel in engine_of(fast).kernels.kernels if type(kernel) is kind)


@functools.cache
def exact_agreement(votes, n_members):
    """Eq. 2 in fractions, by drawing from the urn one ball at a time. The leader comes first."""
    leader, *rivals = votes
    if leader > max(rivals, default=0) + n_members - sum(votes):
        return Fraction(1)
    if sum(votes) == n_members:
        return Fraction(0)
    total = Fraction(0)
    for drawn, count in enumerate(votes):
        after = [*votes[:drawn], count + 1, *votes[drawn + 1 :]]
        total += (count + 1) * exact_agreement((after[0], *sorted(after[1:])), n_members)
    return total / (sum(votes) + len(votes))


def meets(votes, n_members, confidence):
    ranked = tuple(sorted(map(int, votes), reverse=True))
    return exact_agreement(ranked, n_members) >= Fraction(str(confidence))


def running_tallies(forest, X, order):
    """Each row's tally after each tree, from the trees' own probabilities."""
    return np.cumsum([forest.estimators_[tree].predict_proba(X) for tree in order], axis=0)


def replay(forest, X, rule):
    """Follow a rule's documented arrays row by row. Gives the members asked, and the tallies."""
    b, tallies = rule.boundary, running_tallies(forest, X, rule.order)
    asked = np.full(len(X), rule.n_members)
    for row in range(len(X)):
        for k, count in enumerate(rule.checks[:-1]):
            tally = tallies[count - 1, row]
            top, second, *_ = *sorted(tally, reverse=True), 0
            enough = b.enough[k, min(math.ceil(second), b.enough.shape[1] - 1)]
            stops = top - second > b.margins[k] or top >= enough
            if b.cuts is not None:
                stops = not b.cuts[k, 0] <= tally[1] <= b.cuts[k, 1]
            if stops and (tally > 0).sum() <= b.max_voted:
                asked[row] = count
                break
    return asked, tallies[asked - 1, np.arange(len(X))]


def replay_with_drops(rule, tallies, on_tie):
    """Each row's class and member count, from its ``tallies`` (n_checks, n_rows, n_classes)."""
    limits = np.full(tallies.shape[::2], np.inf) if rule.max_deficits is None else rule.max_deficits
    steps, found = list(zip(rule.checks, rule.margins.tolist(), limits.tolist(), strict=True)), []
    for row in tallies.transpose(1, 0, 2).astype(float).tolist():
        alive, answer = range(tallies.shape[2]), (on_tie, rule.checks[-1])
        for scores, (asked, margin, limit) in zip(row, steps, strict=True):
            leader, second, *_ = sorted(alive, key=scores.__getitem__, reverse=True)
            if scores[leader] - scores[second] > margin:
                answer = leader, asked
                break
            alive = [each for each in alive if scores[leader] - scores[each] <= limit[each]]
        found.append(answer)
    return np.array(found).T


def blobs(n_rows=900, n_features=8, n_classes=3, seed=0, noise=0.05):
    return make_classification(
        n_rows,
        n_features,
        n_informative=n_features - 2,
        n_classes=n_classes,
        n_clusters_per_class=1,
        flip_y=noise,
        random_state=seed,
    )


def run_python(*arguments, **environment):
    """Run a fresh interpreter, and give what it prints."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def majority(answers, classes, weights=None):
    """The label with most votes for each row. A tie goes to the earlier class."""
    weights = np.ones(len(answers)) if weights is None else weights
    votes = [
        sum(w * (np.asarray(a) == c) for a, w in zip(answers, weights, strict=True))
        for c in classes
    ]
    return np.take(classes, np.argmax(votes, axis=0))


def brute_neighbours(X, queries, k, nominal=None):
    """Sum float32 squares column by column, and sort them all. The earlier row wins a tie."""
    total = np.zeros((len(queries), len(X)), np.float32)
    for column in range(X.shape[1]):
        gap = queries[:, column, None] - X[:, column]
        total += gap != 0 if nominal is not None and nominal[column] else gap * gap
    return np.argsort(total, axis=1, kind="stable")[:, :k]


def mixed_table(n_rows=600, seed=0):
    """The class follows ``size`` and ``colour``. Other columns are noise, and cells are missing."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "noise": random.normal(size=n_rows) * 1000,
            "size": random.random(n_rows),
            "shape": pd.Categorical(random.choice(["round", "flat"], n_rows)),
            "colour": random.choice(["red", "green", "blue"], n_rows),
            "constant": 1,
        }
    )
    y = np.where(frame["colour"] == "red", "stop", np.where(frame["size"] > 0.5, "big", "small"))
    return frame.mask(random.random(frame.shape) < 0.03), y


def passed_checks(estimator):
    with warnings.catch_warnings(action="ignore"):
        return sum(result["status"] == "passed" for result in check_estimator(estimator))


def assert_same(model, rows, original=None, **options):
    """On each kernel for sums: the original's labels and, to its own precision, probabilities."""
    original = model if original is None else original
    labels, shares = original.predict(rows), original.predict_proba(rows)
    fast, decisions = ev.accelerate(model, **options), []
    for name in SUM_KERNELS:
        with forced_kernel(name):
            decisions.append(fast.decide(rows))
            own = fast.predict_proba(rows)
        np.testing.assert_array_equal(decisions[-1].labels, labels)
        if len(fast.classes_) > 1:
            assert own.dtype == shares.dtype
            np.testing.assert_allclose(own, shares, rtol=4 * np.finfo(own.dtype).eps, atol=1e-36)
        np.testing.assert_array_equal(decisions[0].n_members, decisions[-1].n_members)
        np.testing.assert_array_equal(decisions[0].votes, decisions[-1].votes)
    return fast


def edge_rows(fast, X, specials=(), seed=0):
    """Rows whose cells sit on thresholds, one float32 or float64 step beside them, or are odd."""
    trees, random = engine_of(fast).trees, np.random.default_rng(seed)
    rows = np.array(X[random.integers(len(X), size=400)], np.float64)
    for column in range(rows.shape[1]):
        cuts = trees.threshold[(trees.feature == column) & np.isfinite(trees.threshold)]
        near = [
            np.nextafter(cuts.astype(t), t(to))
            for t in (np.float32, np.float64)
            for to in (-np.inf, np.inf)
        ]
        for pool, share in (
            (np.concatenate([cuts, cuts.astype(np.float32), *near]), 0.6),
            (specials, 0.15),
        ):
            chosen = np.flatnonzero(random.random(len(rows)) < share * bool(len(pool)))
            rows[chosen, column] = random.choice(pool, len(chosen)) if len(pool) else 0
    return rows


@functools.cache
def confused_pair():
    """A model of five classes, a predictor whose rule drops some, and fresh rows.

    Classes 0 and 1 are common and overlap. The others lie far away, and class 4 is rare.
    """
    from lightgbm import LGBMClassifier

    random = np.random.default_rng(0)
    y = random.choice(5, 16_000, p=[0.4, 0.4, 0.1, 0.09, 0.01])
    centres = np.array([[0, 0, 0], [0, 0.5, 0], [3, 3, 0], [3, -3, 0], [3, 0, 6]])
    X = centres[y] + random.normal(size=(len(y), 3)) * [0.3, 1, 1]
    model = LGBMClassifier(
        n_estimators=40, num_leaves=8, learning_rate=0.2, reg_lambda=1, verbose=-1
    )
    model.fit(X[:4000], y[:4000])
    options = {"max_disagreement": 0.01, "calibration": X[4000:10_000], "random_state": 0}
    return model, ev.accelerate(model, **options), X[10_000:]
