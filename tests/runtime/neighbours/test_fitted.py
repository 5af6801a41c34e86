"""A fitted KNeighborsClassifier, against its own answers on one thread."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

import earlyvote as ev
from earlyvote.model.scorers.neighbours import FittedNeighbours
from earlyvote.predictor import write_predictor
from earlyvote.runtime.neighbours.measured import MeasuredSearch
from earlyvote.storage.files import write_file

ALGORITHMS, WEIGHTS = ["brute", "kd_tree", "ball_tree"], ["uniform", "distance"]
SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "grid": lambda random, size: random.integers(0, 4, size).astype(float),
    "tenths": lambda random, size: random.integers(0, 4, size) * 0.1 + 0.7,
    "bits": lambda random, size: random.integers(0, 2, size).astype(float),
    "offset": lambda random, size: random.normal(size=size) + 10.0 ** random.integers(3, 10),
    "near ties": lambda random, size: random.integers(0, 3, size) + 1e-8 * random.random(size),
    "far clusters": lambda random, size: (
        random.normal(size=size) + 1e7 * random.integers(0, 3, (size[0], 1))
    ),
    "any scale": lambda random, size: random.normal(size=size) * 10.0 ** random.integers(-30, 30),
    "heavy tails": lambda random, size: random.normal(size=size) ** 21,
}
CONTAINERS = [np.asarray, np.asfortranarray, np.ndarray.tolist, pd.DataFrame]


def draw(shape, n_rows=600, width=4, n_classes=3, seed=0):
    """Give training rows, their labels, and queries, of which some are training rows."""
    random = np.random.default_rng(seed)
    rows = SHAPES[shape](random, (n_rows + 150, width))
    labels = np.array(list("cabfed"))[random.integers(0, n_classes, n_rows)]
    return rows[:n_rows], labels, rows[max(n_rows - 30, 0) :]


def assert_same(fast, model, X, tolerance=1e-6):
    with threadpool_limits(1, "openmp"):
        labels, shares = model.predict(X), model.predict_proba(X)
    np.testing.assert_array_equal(fast.predict(X), labels)
    tolerance *= getattr(model, "weights", "distance") == "distance"
    np.testing.assert_allclose(fast.predict_proba(X), shares, rtol=0, atol=tolerance)


@contextmanager
def noting_asked():
    """Give a list of the rows that reach the original."""
    rows, ask = [], FittedNeighbours.ask

    def spy(self, method, X, picked):
        rows.extend(picked)
        return ask(self, method, X, picked)

    with patch.object(FittedNeighbours, "ask", spy):
        yield rows


@pytest.fixture
def asked():
    with noting_asked() as rows:
        yield rows


@settings(max_examples=140, derandomize=True, deadline=None)
@given(
    shape=st.sampled_from(list(SHAPES)),
    n_rows=st.sampled_from([1, 7, 60, 600]),
    width=st.sampled_from([1, 3, 8, 40]),
    n_classes=st.sampled_from([1, 2, 3, 6]),
    k=st.sampled_from([1, 2, 5, 12, 60]),
    weights=st.sampled_from(WEIGHTS),
    algorithm=st.sampled_from(ALGORITHMS),
    dtypes=st.sampled_from(["dd", "dd", "ff", "df", "fd"]),
    container=st.sampled_from(CONTAINERS),
    seed=st.integers(0, 10**6),
)
def test_answers_are_the_originals(
    shape, n_rows, width, n_classes, k, weights, algorithm, dtypes, container, seed
):
    X, y, queries = draw(shape, n_rows, width, n_classes, seed)
    model = KNeighborsClassifier(min(k, n_rows), weights=weights, algorithm=algorithm)
    if dtypes != "dd":  # Past this the original overflows.
        X, queries = X.clip(-1e17, 1e17), queries.clip(-1e17, 1e17)
    model.fit(X.astype(dtypes[0]), y)
    fast, rows = ev.accelerate(model), container(queries.astype(dtypes[1]))
    for method in ("predict", "predict_proba"):
        with noting_asked() as asked, threadpool_limits(1, "openmp"):
            ours, theirs = getattr(fast, method)(rows), getattr(model, method)(rows)
        if algorithm == "brute" and shape not in ("grid", "bits"):
            # Where a product's last bit decides, the original's own answer moves with its batch.
            ours, theirs = np.delete(ours, asked, axis=0), np.delete(theirs, asked, axis=0)
        if method == "predict_proba" and weights == "distance":
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)
        else:
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("n_queries", [1, 9, 128])
def test_ties_that_the_products_rounding_settles(asked, n_queries, weights):
    X, y, queries = draw("tenths", n_rows=256, width=40)
    model = KNeighborsClassifier(weights=weights, algorithm="brute").fit(X, y)
    fast = ev.accelerate(model)
    for rows in queries[30:][: 18 if n_queries < 18 else n_queries].reshape(-1, n_queries, 40):
        assert_same(fast, model, rows)
    assert asked


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("width", [2, 150])
def test_no_row_left_off_a_shortlist_is_under_its_floor(shape, width):
    X, _, queries = draw(shape, width=width)
    queries = np.vstack([queries, queries[:20] * 1e5, queries[:5] * 1e40])
    found = MeasuredSearch(X, 6).shortlist(queries, 6)
    squares = np.array([((X - query) ** 2).sum(axis=1) for query in queries])
    np.testing.assert_allclose(np.take_along_axis(squares, found.rows, 1), found.squares, 1e-13)
    assert (np.diff(found.squares) >= 0).all()
    np.put_along_axis(squares, found.rows, np.inf, 1)
    assert (squares.min(axis=1) >= found.floors).all()


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float16"])
def test_other_types_of_rows(dtype, weights):
    X, y, queries = draw("grid", width=6)
    model = KNeighborsClassifier(weights=weights, algorithm="brute").fit(X.astype(dtype), y)
    fast = ev.accelerate(model)
    for rows in (queries, queries.astype(dtype), pd.DataFrame(queries.astype(int))):
        assert_same(fast, model, rows)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(
    "spelling",
    [
        {"metric": "euclidean", "p": 1},
        {"metric": "l2", "algorithm": "brute"},
        {"metric": "p"},
        {"metric": "sqeuclidean"},
        {"p": 2.0, "algorithm": "brute"},
        {"p": None, "metric_params": {"p": 2, "w": None}},
    ],
    ids=str,
)
def test_spellings_of_the_metric(spelling, weights):
    X, y, queries = draw("grid")
    model = KNeighborsClassifier(weights=weights, **deepcopy(spelling)).fit(X, y)
    assert_same(ev.accelerate(model), model, queries)
    assert_same(ev.accelerate(model), model, pd.DataFrame(queries))


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("scale", [1e-170, 1e-60, 1e60, 1e149, 1e152])
def test_huge_and_tiny_values(scale, weights):
    X, y, queries = draw("normal")
    model = KNeighborsClassifier(weights=weights, algorithm="brute").fit(X * scale, y)
    assert_same(ev.accelerate(model), model, queries * scale)
    assert_same(ev.accelerate(model), model, queries)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(
    ("offset", "scale", "algorithm"),
    [(0, 1, "brute"), (0, 1e60, "ball_tree"), (0, 1e-60, "kd_tree"), (1e10, 1, "kd_tree")],
)
def test_rows_without_ties_never_reach_the_original(asked, offset, scale, algorithm, weights):
    X, y, queries = draw("normal")
    model = KNeighborsClassifier(weights=weights, algorithm=algorithm).fit(X * scale + offset, y)
    assert_same(ev.accelerate(model), model, queries[30:] * scale + offset)
    ev.accelerate(model).predict(X * scale + offset)
    assert not asked


def test_a_tie_reaches_the_original_only_if_it_could_change_the_answer(asked):
    # Each query has two sure neighbours, and two that tie for the last seat.
    X = np.add.outer([0, 100, 200], [0, 1, -2, 2]).reshape(-1, 1)
    fast = ev.accelerate(KNeighborsClassifier(3).fit(X, list("abaaaaababab")))
    fast.predict([[0], [100], [200]])
    assert asked == [2]
    fast.predict_proba([[0], [100], [200]])
    assert asked == [2, 1, 2]


def test_a_tie_beyond_the_first_shortlist_is_settled_by_a_longer_one(asked):
    X, y = np.repeat([[0.0], [1.0]], 40, axis=0), np.repeat(["a", "b"], 40)
    shares = ev.accelerate(KNeighborsClassifier().fit(X, y)).predict_proba([[0.1], [0.9]])
    assert shares.tolist() == [[1, 0], [0, 1]]
    assert not asked


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_equal_rows_reach_the_original_once(monkeypatch, algorithm):
    random = np.random.default_rng(0)
    X, y = random.integers(0, 3, (900, 2)).astype(float), random.integers(0, 2, 900)
    model = KNeighborsClassifier(algorithm=algorithm).fit(X, y)
    owner, name = FittedNeighbours, "_count_votes"  # It asks scikit-learn's tree.
    if algorithm == "brute":
        owner, name = KNeighborsClassifier, "predict_proba"
    fast, sizes, real = ev.accelerate(model), [], getattr(owner, name)
    with threadpool_limits(1):
        expected = model.predict_proba(X)
    monkeypatch.setattr(owner, name, lambda own, X: sizes.append(len(X)) or real(own, X))
    assert_array_equal(fast.predict_proba(X), expected)
    assert sizes == [9]


def test_drawn_weights_get_the_label_of_the_originals_predict():
    random = np.random.default_rng(0)
    gaps = random.integers(1, 40, (300, 4))  # And 1/2 is 1/3 + 1/6, but for rounding.
    centres = 1000 * np.arange(300)[:, None]
    X = (centres + np.hstack([2 * gaps, 3 * gaps, 6 * gaps])).reshape(-1, 1)
    y = np.tile(np.repeat([0, 1, 1], 4), 300)
    model = KNeighborsClassifier(12, weights="distance").fit(X, y)
    assert (model.predict(centres) != model.predict_proba(centres).argmax(axis=1)).any()
    assert_same(ev.accelerate(model), model, centres)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("threshold", [0.2, 0.5, 1.0])
def test_thresholds(threshold, weights):
    X, y, queries = draw("grid", width=5, n_classes=2)
    model = KNeighborsClassifier(weights=weights).fit(X, y)
    wanted = model.classes_[(model.predict_proba(queries)[:, 1] >= threshold).astype(int)]
    fast = ev.accelerate(model, decision_threshold=threshold)
    np.testing.assert_array_equal(fast.predict(queries), wanted)
    wrapped = FixedThresholdClassifier(model, threshold=threshold, pos_label="a").fit(X, y)
    assert_same(ev.accelerate(wrapped), wrapped, queries)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_bands(weights):
    X, y, queries = draw("grid", width=5, n_classes=2)
    model, edges = KNeighborsClassifier(weights=weights).fit(X, y), [0.2, 0.5, 0.6]
    wanted = np.digitize(model.predict_proba(queries)[:, 1], edges)
    np.testing.assert_array_equal(ev.accelerate(model, bands=edges).predict(queries), wanted)


def test_sparse_queries_go_where_the_original_takes_them():
    X, y, queries = draw("grid")
    model = KNeighborsClassifier(algorithm="brute").fit(X, y)
    for form in (sp.csr_matrix, sp.csc_array):
        assert_same(ev.accelerate(model), model, form(queries))
    with pytest.raises(TypeError, match="no sparse input"):
        ev.accelerate(KNeighborsClassifier().fit(X, y)).predict(sp.csr_matrix(queries))


def test_a_search_over_a_pipeline_takes_frames_and_dicts(tmp_path):
    X, y, queries = draw("grid", width=3)
    train, test = (
        pd.DataFrame(rows, columns=list("pqr")).assign(r=lambda f: "job " + f.r.astype(str))
        for rows in (X, queries)
    )
    steps = make_column_transformer(
        (StandardScaler(), ["p", "q"]), (OneHotEncoder(sparse_output=False), ["r"])
    )
    grid = {"kneighborsclassifier__n_neighbors": [3, 9]}
    model = GridSearchCV(make_pipeline(steps, KNeighborsClassifier()), grid, cv=2).fit(train, y)
    ev.accelerate(model).save(tmp_path / "model.ev")
    for fast in (ev.accelerate(model), ev.load(tmp_path / "model.ev")):
        assert_same(fast, model, test)
        np.testing.assert_array_equal(fast.predict(test.to_dict("records")), model.predict(test))
        assert fast.audit(test, original=model).misread_rows == ()


def test_named_columns():
    X, y, queries = draw("grid")
    train, test = (pd.DataFrame(rows, columns=list("pqrs")) for rows in (X, queries))
    model = KNeighborsClassifier(algorithm="brute").fit(train, y)
    fast = ev.accelerate(model)
    for frame in (pl.from_pandas(test), test.astype("category"), test.astype("Int64")):
        assert_same(fast, model, frame)
    np.testing.assert_array_equal(fast.predict(test.to_dict("records")), fast.predict(test))
    assert fast.predict(dict(test.iloc[0])).tolist() == fast.predict(test[:1]).tolist()
    assert fast.predict(test[:0]).shape == (0,)
    with pytest.raises(ValueError, match="NaN at row 2, column 'q'"):
        fast.predict(test.assign(q=test.q.mask(test.index == 2)))


def test_threads_and_batches_change_nothing(monkeypatch):
    X, y, queries = draw("grid", n_rows=1500, width=7)
    model = KNeighborsClassifier(algorithm="brute").fit(X, y)
    fast, queries = ev.accelerate(model, n_jobs=2), np.vstack([queries, queries[::-1]])
    monkeypatch.setenv("OMP_NUM_THREADS", "4")  # Without it, scikit-learn stops at the cores.
    with threadpool_limits(4, "openmp"):
        assert_same(fast, model, queries)
        assert fast.audit(queries, original=model).misread_rows == ()
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(fast.predict, np.array_split(queries, 40)))
    np.testing.assert_array_equal(np.concatenate(parts), fast.decide(queries).labels)
    assert fast.rule_.kind == "full"


def test_audit_notices_another_model():
    X, y, queries = draw("normal")
    fast = ev.accelerate(KNeighborsClassifier().fit(X, y))
    assert fast.audit(queries, original=KNeighborsClassifier(1).fit(X, y)).misread_rows


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_pickles_and_files_keep_the_originals_ties(tmp_path, algorithm, dtype):
    X, y, queries = draw("grid")
    model = KNeighborsClassifier(algorithm=algorithm, leaf_size=3).fit(X.astype(dtype), y)
    fast = ev.accelerate(model.set_params(leaf_size=50, n_neighbors=4))
    fast.save(tmp_path / "model.ev")
    for copy in (fast, pickle.loads(pickle.dumps(fast)), ev.load(tmp_path / "model.ev")):
        assert_same(copy, model, queries.astype(dtype))


def test_later_changes_to_the_original_do_not_reach_it():
    X, y, queries = draw("grid")
    model = KNeighborsClassifier().fit(X, y)
    fast, wanted = ev.accelerate(model), model.predict(queries)
    queries, X[:] = queries.copy(), 0
    model.fit(X, y[::-1])
    np.testing.assert_array_equal(fast.predict(queries), wanted)


def test_a_file_needs_scikit_learn_only_for_a_tie(tmp_path):
    X, y, _ = draw("normal")
    ev.accelerate(KNeighborsClassifier().fit(X, y)).save(tmp_path / "model.ev")
    program = "import sys, earlyvote; earlyvote.load(sys.argv[1]).predict([[0.5] * 4]); "
    program += "assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.ev"], check=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda f, _: f.update(k=601),
        lambda f, _: f.update(labels=f["labels"][1:]),
        lambda f, _: f.update(labels=f["labels"] - 1),
        lambda f, _: f.update(labels=f["labels"] * 2),
        lambda f, _: f.update(labels=f["labels"] % 2),
        lambda f, _: f.update(X=f["X"][:, 1:]),
        lambda f, _: f.update(X=f["X"] * np.nan),
        lambda f, _: f.update(metric="sqeuclidean"),
        lambda _, schema: schema["conventions"].update(allow_nan=True),
        lambda _, schema: schema["conventions"].update(allow_infinity=True),
    ],
)
def test_damaged_files_are_refused(tmp_path, damage):
    X, y, _ = draw("normal")
    record = write_predictor(ev.accelerate(KNeighborsClassifier().fit(X, y)), False)
    damage(record["engine"]["fitted"], record["engine"]["schema"])
    write_file(tmp_path / "model.ev", record, lambda _: None)
    with pytest.raises(ValueError, match="damaged"):
        ev.load(tmp_path / "model.ev")


class OwnSearch(KNeighborsClassifier):
    def kneighbors(self, X=None, n_neighbors=None, return_distance=True):
        return super().kneighbors(X, 1, return_distance)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (KNeighborsClassifier(metric="cosine"), "metric 'cosine'"),
        (KNeighborsClassifier(p=1), "metric 'manhattan'"),
        (KNeighborsClassifier(p=3), "p=3"),
        (KNeighborsClassifier(metric_params={"w": np.arange(1.0, 5)}), "parameter w="),
        (KNeighborsClassifier(metric=lambda a, b: abs(a - b).sum()), "metric is a function"),
        (KNeighborsClassifier(weights=np.exp), "weights are a function"),
        (OwnSearch(), "its own kneighbors"),
        (CalibratedClassifierCV(KNeighborsClassifier()), "reads its probabilities"),
        (OneVsRestClassifier(KNeighborsClassifier()), "reads its probabilities"),
    ],
)
def test_refusals_name_their_cause(model, cause):
    with pytest.raises(TypeError, match=cause):
        ev.accelerate(model.fit(*draw("normal", 60)[:2]))


def test_refusals_of_what_it_was_fitted_on():
    X, y, _ = draw("normal", 60)
    with pytest.raises(TypeError, match="sparse rows"):
        ev.accelerate(KNeighborsClassifier().fit(sp.csr_matrix(X), y))
    with pytest.raises(TypeError, match="several outputs"):
        ev.accelerate(KNeighborsClassifier().fit(X, np.c_[y, y]))
    with pytest.raises(ValueError, match="n_neighbors=61 and 60 training rows"):
        ev.accelerate(KNeighborsClassifier(61).fit(X, y))
    with pytest.raises(NotFittedError):
        ev.accelerate(KNeighborsClassifier())


def test_a_saved_cascade_keeps_its_stages_own_probabilities(tmp_path):
    X, y, queries = draw("normal", width=20)
    stages = [GaussianNB(), KNeighborsClassifier(weights="distance")]
    cascade = ev.CascadeClassifier(stages, costs=[1, 9]).fit(X, y)
    cascade.save(tmp_path / "cascade.ev", allow_skops=True)
    loaded = ev.load(tmp_path / "cascade.ev", allow_skops=True)
    ours, theirs = (model.stages_[-1].predict_proba(queries) for model in (loaded, cascade))
    np.testing.assert_array_equal(ours, theirs)
