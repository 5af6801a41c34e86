"""Compare the GPU with the CPU and the source libraries. `test_on_device` runs this file.

It needs a process of its own, since Numba chooses between a GPU and its simulator on import.
"""

import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.ensemble import (
    AdaBoostClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)

import earlyvote as ev
from earlyvote.runtime.trees.cuda import kernel, nodes, runner
from earlyvote.runtime.trees.cuda.device import Device
from earlyvote.runtime.trees.cuda.toolkit import IS_SIMULATED
from tests.helpers import blobs, confused_pair, edge_rows, engine_of
from tests.importers.boosting.data import ODD, shop, table
from tests.runtime.gpu import libraries

N = 30 if IS_SIMULATED else 400
FIELDS = "labels", "n_members", "votes", "class_indices"


@pytest.fixture(autouse=True)
def compacted_rows(monkeypatch):
    """Compact the open rows between launches, however few rows there are."""
    monkeypatch.setattr(kernel, "_FEW_ROWS", 0)
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # The simulator polls its threads, and holds the lock meanwhile.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "overflow encountered in cast")  # It casts with NumPy.
        yield
    sys.setswitchinterval(before)


@pytest.fixture
def launches(monkeypatch):
    """The name and the arguments of each kernel that is launched."""
    seen, launch = [], Device.launch

    def record(self, function, n_threads, *arguments, **options):
        seen.append((function.py_func.__name__, arguments))
        launch(self, function, n_threads, *arguments, **options)

    monkeypatch.setattr(Device, "launch", record)
    return seen


@cache
def forest(n_classes=3, n_trees=21, missing=False, **settings):
    X, y = table(n_classes, missing)
    model = RandomForestClassifier(n_trees, random_state=0, **settings)
    return model.fit(X[:100], y[:100]), X[100:]


def assert_identical(got, expected):
    got = got if isinstance(got, np.ndarray) else got.copy_to_host()
    assert_array_equal(got, expected, strict=True)


def same_decision(fast, X, on_host=False):
    got = fast.decide(X, device="cuda") if on_host else fast.decide(cuda.to_device(X))
    expected = fast.decide(X)
    for name in FIELDS:
        assert_identical(getattr(got, name), getattr(expected, name))
    return expected


def same_as_original(model, X, **options):
    """For the exact rule."""
    fast = ev.accelerate(model, **options)
    assert_array_equal(same_decision(fast, X).labels, model.predict(X))
    shares, expected = fast.predict_proba(cuda.to_device(X[:8])), model.predict_proba(X[:8])
    assert_identical(shares, fast.predict_proba(X[:8]))
    assert_allclose(shares.copy_to_host(), expected, 4 * np.finfo(expected.dtype).eps, 1e-36)
    return fast


@pytest.mark.parametrize("leaf_size", [1, 2], ids=["hard", "soft"])
@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (3, {}),
        (2, {"check_every": 1}),
        (4, {"max_voted_classes": 3}),
        (2, {"decision_threshold": 0.3}),
    ],
)
def test_rules_for_forests(n_classes, options, leaf_size):
    model, X = forest(n_classes, min_samples_leaf=leaf_size)
    decision = same_decision(ev.accelerate(model, confidence=0.99, **options), X[:N])
    assert len(set(decision.n_members)) > 1


def test_exact_rule_with_missing_values_and_cells_on_thresholds():
    model, X = forest(missing=True, n_trees=9)
    X, tree = X[:N].copy(), model.estimators_[0].tree_
    cuts = tree.threshold[np.isfinite(tree.threshold) & (tree.feature >= 0)].astype(np.float32)
    columns = tree.feature[np.isfinite(tree.threshold) & (tree.feature >= 0)]
    for row, to in enumerate([-np.inf, np.nan, np.inf]):
        X[row, columns] = cuts if np.isnan(to) else np.nextafter(cuts, np.float32(to))
    same_as_original(model, X, confidence=1.0)


def test_calibrated_rules():
    X, y = blobs(1500, n_classes=2)
    for model in RandomForestClassifier(15), lgb.LGBMClassifier(n_estimators=15, verbose=-1):
        model.set_params(random_state=0, n_jobs=1).fit(X[:200], y[:200])
        fast = ev.accelerate(model, max_disagreement=0.05, calibration=X[200:])
        assert same_decision(fast, X[-N:]).n_members.min() < 15


def test_dropped_classes_stay_dropped_from_launch_to_launch(launches):
    _, fast, X = confused_pair()
    rule = fast.rule_.boundary
    margins = np.append(rule.margins[:-1] / 4, rule.margins[-1])
    bold = replace(rule, margins=margins, max_deficits=np.tile(margins[:, None], 5))
    dropping, keeping = (
        ev.Predictor(fast._model, replace(fast.rule_, boundary=each))
        for each in (bold, replace(bold, max_deficits=None))
    )
    differs = dropping.decide(X).n_members != keeping.decide(X).n_members
    assert differs.any()
    same_decision(dropping, X[np.argsort(~differs, kind="stable")[:N]])
    assert len(launches) > 2


def test_eq2_itself_stops_rows_that_its_table_cannot():
    X, y = blobs(1000, n_classes=6, noise=0.2)
    model = RandomForestClassifier(31, random_state=0).fit(X[:100], y[:100])
    fast = ev.accelerate(model, confidence=0.9, check_every=1)
    by_table = pickle.loads(pickle.dumps(fast))
    object.__setattr__(by_table.rule_.boundary, "too_few_below", None)
    sooner = fast.decide(X).n_members < by_table.decide(X).n_members
    assert sooner.sum() >= 4
    same_decision(fast, np.vstack([X[sooner][: N // 4], X[-N // 4 :]]))
    same_decision(fast, X[sooner][:1])


def test_near_ties_follow_the_originals_rounding(launches):
    random = np.random.default_rng(0)
    X, y = random.integers(3, size=(300, 3)).astype(np.float32), random.integers(3, size=300)
    model = RandomForestClassifier(4, max_samples=25, random_state=0).fit(X, y)
    ranked = np.sort(model.predict_proba(X))
    tied = X[ranked[:, -1] - ranked[:, -2] < 1e-15]
    same_as_original(model, np.vstack([X[:5], tied[:N]]), confidence=1.0)
    assert "_put" in dict(launches)


def test_boosted_ties_follow_the_link(launches):
    X, y = table(2)
    model = xgb.XGBClassifier(n_estimators=2, max_depth=1, n_jobs=1).fit(X, y)
    shares = model.predict_proba(X[:N])[:, 1]
    fast = ev.accelerate(model, decision_threshold=float(shares[0]))
    assert_array_equal(same_decision(fast, X[:N]).labels, shares >= shares[0])
    assert "_put" in dict(launches)


BOOSTERS = {
    "xgboost": lambda: xgb.XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1),
    "xgboost-forests": lambda: xgb.XGBClassifier(
        n_estimators=2, num_parallel_tree=2, subsample=0.5, missing=0.0, max_depth=3, n_jobs=1
    ),
    "lightgbm": lambda: lgb.LGBMClassifier(n_estimators=5, num_leaves=6, verbose=-1, n_jobs=1),
    "lightgbm-averaged": lambda: lgb.LGBMClassifier(
        boosting_type="rf",
        n_estimators=3,
        colsample_bytree=0.5,
        zero_as_missing=True,
        verbose=-1,
        n_jobs=1,
    ),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=5, max_leaf_nodes=6),
    "gradient": lambda: GradientBoostingClassifier(n_estimators=5, random_state=0),
    "adaboost": lambda: AdaBoostClassifier(n_estimators=5, random_state=0),
}


@pytest.mark.parametrize("name", BOOSTERS)
@pytest.mark.parametrize(("n_classes", "dtype"), [(2, np.float64), (3, np.float32)])
def test_boosted_trees_at_their_edges(name, n_classes, dtype):
    takes_anything = name not in ("gradient", "adaboost")
    X, y = table(n_classes, missing=takes_anything)
    model = BOOSTERS[name]().fit(X, y)
    rows = edge_rows(ev.accelerate(model), X, ODD if takes_anything else ())
    same_as_original(model, rows[:N].astype(dtype), check_every=2)


NUMBERS = {
    "forest": lambda: RandomForestRegressor(3, max_depth=4, random_state=0),
    "isolation": lambda: IsolationForest(n_estimators=3, max_features=0.5, random_state=0),
    "poisson": lambda: xgb.XGBRegressor(n_estimators=3, objective="count:poisson", n_jobs=1),
    "vectors": lambda: xgb.XGBRegressor(
        n_estimators=2, max_depth=3, multi_strategy="multi_output_tree", n_jobs=1
    ),
    "lightgbm": lambda: lgb.LGBMRegressor(n_estimators=3, num_leaves=6, verbose=-1, n_jobs=1),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_are_the_originals(name):
    X, y = table(3, missing=True)
    model = NUMBERS[name]().fit(X, np.c_[y, y % 2] if name in ("forest", "vectors") else y)
    fast, rows = ev.accelerate(model), X[:N]
    if name != "forest":
        rows = edge_rows(fast, X, ODD)[:N]
    for method in ("predict", "decision_function", "score_samples"):
        if hasattr(model, method):
            ask, expected = getattr(fast, method), getattr(model, method)(rows)
            assert_identical(ask(cuda.to_device(rows)), expected)
            assert_identical(ask(rows, device="cuda"), expected)
            assert_identical(ask(cuda.to_device(rows[:0])), expected[:0])


def test_what_only_the_cpu_runs_is_refused_by_name():
    X, y = table(2)
    linear = ev.accelerate(NUMBERS["lightgbm"]().set_params(linear_tree=True).fit(X, y))
    linear_classes = ev.accelerate(BOOSTERS["lightgbm"]().set_params(linear_tree=True).fit(X, y))
    poisson = ev.accelerate(NUMBERS["poisson"]().fit(X, y))
    mean = ev.accelerate(VotingRegressor([("a", NUMBERS["forest"]())]).fit(X, y))
    for rows, device in (cuda.to_device(X), None), (X, "cuda"):
        for ask in linear.predict, linear_classes.predict, linear_classes.decide:
            with pytest.raises(ValueError, match="Linear trees do not run on a GPU"):
                ask(rows, device=device)
        with pytest.raises(ValueError, match="base_margin is not supported on a GPU"):
            poisson.predict(rows, device=device, base_margin=y)
        with pytest.raises(ValueError, match="on the CPU"):
            mean.predict(rows, device=device)
    outputs = ev.accelerate(RandomForestClassifier(2, max_depth=2).fit(X, np.c_[y, y]))
    with pytest.raises(ValueError, match="predict_proba gives no single array"):
        outputs.predict_proba(cuda.to_device(X))


def coded_table():
    frame, y = shop()
    X = frame.assign(town=frame["town"].cat.codes.replace(-1, np.nan)).astype(float).to_numpy()
    rows = X[:N].copy()
    odd = [-1, -0.5, -0.0, 0.5, 2.9, 77, 2.0**31, 1e30, np.nan, 15.000000001]
    rows[:10, 1], rows[10:20, 3] = odd, odd
    return X, y, rows


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "histogram"])
def test_categories_in_arrays(name):
    X, y, rows = coded_table()
    model = BOOSTERS[name]()
    if name == "xgboost":
        model.set_params(feature_types=["q", "c", "q", "c"], enable_categorical=True)
    elif name == "histogram":
        model.set_params(categorical_features=[1, 3])
    model.fit(X, y, **({"categorical_feature": [1, 3]} if name == "lightgbm" else {}))
    fast = same_as_original(model, rows)
    assert len(engine_of(fast).trees.categories)


@pytest.mark.parametrize("kind", [RandomForestClassifier, ExtraTreesClassifier])
def test_a_forest_s_categories(kind):
    if "categorical_features" not in kind().get_params():
        pytest.skip("It needs scikit-learn 1.10.")
    random = np.random.default_rng(0)
    X = random.choice([np.nan, *np.arange(9) / 10], (200, 2))
    model = kind(5, categorical_features=[0], random_state=0).fit(X, random.integers(2, size=200))
    same_as_original(model, random.choice([np.nan, *np.arange(12) / 10], (N, 2)))


def test_categories_of_text_need_rows_on_the_host():
    frame, y = shop()
    fast = ev.accelerate(BOOSTERS["histogram"]().fit(frame, y))
    same_decision(fast, frame[:N], on_host=True)
    with pytest.raises(ValueError, match="Column 1 was fitted on categories such as 'Avon'"):
        fast.predict(cuda.to_device(np.zeros((2, 4))))


@pytest.mark.parametrize("name", ["forest", "xgboost", "lightgbm"])
def test_host_rows_of_every_kind(name):
    X, y = table(2)
    X[:, 3] = 0  # No tree reads it.
    model = RandomForestClassifier(5, random_state=0) if name == "forest" else BOOSTERS[name]()
    fast = ev.accelerate(model.fit(X, y))
    for rows in X[:6].tolist(), pd.DataFrame(X[:6]), sparse.csr_array(X[:6]), X[:0]:
        same_decision(fast, rows, on_host=True)
    same_decision(fast, X[:6])
    assert type(fast.predict(X[:2], device="cuda:0")) is np.ndarray
    assert_identical(fast.predict_proba(X[:2], device="cuda"), fast.predict_proba(X[:2]))


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.uint8, np.bool_])
def test_other_types_in_column_order(dtype):
    model, X = forest(n_trees=9)
    same_decision(ev.accelerate(model), np.asfortranarray(abs(X[:6]).astype(dtype)))


def test_lightgbm_reads_whole_numbers_as_float32():
    X = 2**24 + np.arange(200)[:, None] % 4
    model = BOOSTERS["lightgbm"]().fit(X.astype(float), X[:, 0] % 2)
    same_as_original(model, X[:8])


def test_lone_leaves_one_row_and_no_rows():
    X = np.zeros((4, 3))
    fast = ev.accelerate(RandomForestClassifier(3).fit(X, [7] * 4))
    for rows in X, X[:1], X[:0]:
        same_decision(fast, rows)
        assert_identical(fast.predict_proba(cuda.to_device(rows)), np.ones((len(rows), 1)))


@pytest.mark.parametrize("labels", [[-5, 2, 9], [1.0, 2.0, 4.0], [False, True, True], list("abc")])
def test_numeric_labels_stay_on_the_device(labels):
    X, y = table(3)
    fast = ev.accelerate(RandomForestClassifier(3, random_state=0).fit(X, np.take(labels, y)))
    got = fast.decide(cuda.to_device(X[:6]))
    assert isinstance(got.labels, np.ndarray) == isinstance(labels[0], str)
    assert not isinstance(got.class_indices, np.ndarray)
    assert_identical(fast.predict(cuda.to_device(X[:6])), fast.predict(X[:6]))


@pytest.mark.parametrize(
    ("module", "name", "value", "launched"),
    [
        (kernel, "_SHARED_BYTES", 0, "run_in_global_memory"),
        (kernel, "_FEW_ROWS", 10**9, "run_in_shared_memory"),
        (nodes, "_LOWER_HALF_BITS", 0, "run_in_shared_memory"),
        (runner, "_BLOCK_BYTES", 1500, "run_in_shared_memory"),
    ],
)
def test_no_result_depends_on_the_path(module, name, value, launched, monkeypatch, launches):
    monkeypatch.setattr(module, name, value)
    model, X = forest(min_samples_leaf=5)
    same_decision(ev.accelerate(model), X[:N])
    same_as_original(BOOSTERS["xgboost"]().fit(*table(3)), X[:12])
    assert {name for name, _ in launches if name.startswith("run_in")} == {launched}


def test_each_launch_takes_only_the_open_rows(launches):
    model, X = forest()
    fast = ev.accelerate(model)
    n_members = same_decision(fast, X[:N]).n_members
    tree_launches = [given[3:5] for name, given in launches if name == "run_in_shared_memory"]
    asked = [fast.rule_.checks[launch.end_check - 1] for _, launch in tree_launches]
    assert len(tree_launches) > 2
    for out, _ in tree_launches:
        assert_array_equal(out.n_open.copy_to_host()[1:], [sum(n_members > a) for a in asked])


def same_error(fast, X):
    with pytest.raises(ValueError, match=r"X |Complex") as expected:
        fast.predict(X)
    for rows, device in (cuda.to_device(X), None), (X, "cuda"):
        with pytest.raises(ValueError, match=r"X |Complex") as got:
            fast.predict(rows, device=device)
        assert str(got.value) == str(expected.value)


def test_bad_rows_get_the_errors_of_the_cpu(monkeypatch):
    monkeypatch.setattr(runner, "_BLOCK_BYTES", 500)
    X, y = table(2)
    X[:, 3] = 0
    strict = ev.accelerate(BOOSTERS["gradient"]().fit(X, y))
    lenient = ev.accelerate(RandomForestClassifier(3, random_state=0).fit(X, y))
    for first, second in (np.nan, -np.inf), (1e300, np.nan):
        rows = X[:8].copy()
        rows[6, 3], rows[6, 5] = first, second
        same_error(strict, rows)
        same_error(lenient, rows)
    for rows in X[0], X[:2, :5].copy(), X[None, :2], X[:2].astype(complex):
        same_error(lenient, rows)


def test_bad_devices():
    model, X = forest(n_trees=9)
    fast = ev.accelerate(model)
    for name in "gpu", "cuda:-1", 0:
        with pytest.raises(ValueError, match='device must be "cpu", "cuda" or one GPU'):
            fast.predict(X, device=name)
    with pytest.raises(ValueError, match="There is no cuda:99"):
        fast.predict(X, device="cuda:99")
    with pytest.raises(ValueError, match="X is on cuda:0, but device is 'cuda:1'"):
        fast.predict(cuda.to_device(X), device="cuda:1")


def test_a_predictor_that_has_run_still_pickles():
    model, X = forest(n_trees=9)
    fast = ev.accelerate(model)
    labels = fast.predict(X[:4], device="cuda")
    assert_identical(pickle.loads(pickle.dumps(fast)).predict(X[:4], device="cuda"), labels)


@pytest.mark.parametrize("library", [libraries.with_torch, libraries.with_cupy])
def test_results_come_back_in_the_same_library(library):
    model, X = forest(n_trees=9)
    fast, X = ev.accelerate(model), np.round(X[:6] * 4).astype(np.float32) / 4  # Exact in 8 bits.
    expected = fast.decide(X)
    with library(X) as (variants, to_host):
        for rows in variants:
            got = fast.decide(rows)
            for name in FIELDS:
                assert type(getattr(got, name)) is type(rows)
                assert_identical(to_host(getattr(got, name)), getattr(expected, name))
        assert_identical(to_host(fast.predict_proba(rows)), model.predict_proba(X))


def test_sparse_tensors_are_refused(monkeypatch):
    torch, (model, X) = pytest.importorskip("torch"), forest(n_trees=9)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with pytest.raises(TypeError, match="to_dense"):
        ev.accelerate(model).predict(torch.tensor(X).to_sparse())


@pytest.mark.skipif(IS_SIMULATED, reason="The simulator has no array interface.")
def test_any_array_with_the_interface():
    model, X = forest(n_trees=9)
    fast, held = ev.accelerate(model), cuda.to_device(X)

    def foreign(**changes):
        interface = {**held.__cuda_array_interface__, **changes}
        return type("Foreign", (), {"__cuda_array_interface__": interface})()

    assert_identical(fast.predict(foreign()), fast.predict(X))
    every_other = foreign(shape=(len(X) // 2, 8), strides=(128, 8))
    assert_identical(fast.predict(every_other), fast.predict(X[::2]))
    for changes, cause in ({"mask": held}, "a mask"), ({"strides": (-64, 8)}, "negative strides"):
        with pytest.raises(ValueError, match=cause):
            fast.predict(foreign(**changes))


@pytest.mark.skipif(IS_SIMULATED, reason="The simulator runs one kernel at a time, and slowly.")
def test_large_batches_from_several_threads():
    model, X = forest(n_trees=101, min_samples_leaf=2)
    fast, X = ev.accelerate(model), np.random.default_rng(0).normal(size=(4, 700_001, 8))
    with ThreadPoolExecutor(4) as pool:
        decisions = list(pool.map(lambda rows: same_decision(fast, rows), X))
    assert all(decision.n_members.min() < 101 for decision in decisions)
