import datetime
import importlib
import os
import pickle
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import earlyvote as ev
from tests import cluster_models as models
from tests.importers.numbers import kinds

distributed = pytest.importorskip("distributed", reason="needs the dask extra")
import dask  # noqa: E402
import dask.array as da  # noqa: E402
import dask.dataframe as dd  # noqa: E402

from earlyvote.dask import explain, predict, predict_proba  # noqa: E402

FRAME, Y = models.numbers()
X, WORDS = FRAME.to_numpy(), np.array(["007", "NA", "x"])[Y]


@pytest.fixture(scope="module")
def client():
    # Even with no dashboard, the scheduler would take port 8787 for its health checks.
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", memory_limit=None, **quiet
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def original():
    return models.forest().fit(X[:300], WORDS[:300])


@pytest.mark.parametrize("chunks", [(300, 6), (400, 4), ((0, 999, 0, 1, 0), (6,))])
def test_an_array_gets_the_single_process_labels(client, original, chunks):
    fast = ev.accelerate(original, confidence=0.8)
    assert (fast.predict(X) != original.predict(X)).any()  # So the rule must have travelled too.
    labels = predict(fast, da.from_array(X, chunks))
    assert (labels.shape, labels.dtype) == ((len(X),), original.classes_.dtype)
    np.testing.assert_array_equal(labels.compute(), fast.predict(X), strict=True)


@pytest.mark.parametrize("chunks", [(400, 4), ((0, 999, 0, 1, 0), (6,))])
def test_an_array_gets_the_originals_probabilities(client, original, chunks):
    fast, rows = ev.accelerate(original, confidence=0.8), da.from_array(X, chunks)
    shares, labels = predict_proba(fast, rows), predict(fast, rows)
    assert (shares.shape, shares.dtype) == ((len(X), 3), np.float64)
    together = dask.compute(shares, labels, predict_proba(fast, rows[rows[:, 0] > 1]))
    np.testing.assert_array_equal(together[0], original.predict_proba(X))
    np.testing.assert_array_equal(together[1], fast.predict(X))
    np.testing.assert_array_equal(together[2], original.predict_proba(X[X[:, 0] > 1]))


def test_a_frame_gets_a_column_of_probabilities_for_each_class(client, original):
    rows = dd.from_pandas(pd.DataFrame(X).assign(key=range(len(X))), npartitions=4)
    rows = rows[rows["key"] >= 500].drop(columns="key")  # Two partitions are then empty.
    shares = predict_proba(ev.accelerate(original), rows).compute()
    expected = pd.DataFrame(original.predict_proba(X), columns=original.classes_)[500:]
    pd.testing.assert_frame_equal(shares, expected, check_column_type=False, check_index_type=False)


@pytest.mark.parametrize("y", [Y == 1, WORDS])
def test_explain_gives_the_single_process_values(client, y):
    fast = ev.accelerate(models.forest().fit(X[:100], y[:100]))
    why, names = fast.explain(X), [*models.NAMES, "base_value"]
    expected = np.concatenate([why.values, why.base_values[:, None]], axis=1)
    lazy = explain(fast, da.from_array(X, ((600, 0, 400), (4, 2))))
    assert lazy.shape == expected.shape
    np.testing.assert_array_equal(lazy.compute(), expected)
    if expected.ndim == 3:
        names = [f"{name}_{label}" for name in names for label in fast.classes_]
    found = explain(fast, dd.from_pandas(FRAME, npartitions=2)).compute()
    assert list(found) == names
    np.testing.assert_array_equal(found, expected.reshape(len(X), -1))


def test_sparse_blocks_and_blocks_of_unknown_size(client, original):
    fast, rows = ev.accelerate(original, confidence=1.0), da.from_array(X, (250, 6))
    labels = predict(fast, rows[rows[:, 0] > 1]).compute()
    np.testing.assert_array_equal(labels, original.predict(X[X[:, 0] > 1]))
    labels = predict(fast, rows.map_blocks(sparse.csr_matrix)).compute()
    np.testing.assert_array_equal(labels, original.predict(X))


def test_images_reach_functions_whole(client):
    images = np.random.default_rng(0).random((40, 4, 4))
    fast = ev.accelerate([lambda batch: (batch.mean((1, 2)) > 0.5) * 1] * 3, classes=[0, 1])
    labels = predict(fast, da.from_array(images, (15, 2, 3))).compute()
    np.testing.assert_array_equal(labels, images.mean((1, 2)) > 0.5)
    shares = predict_proba(fast, da.from_array(images, (15, 2, 3))).compute()
    np.testing.assert_array_equal(shares, np.eye(2)[labels])


@pytest.mark.parametrize("blank", [np.nan, None])
def test_a_frame_keeps_its_index_with_empty_partitions_and_missing_text(client, blank):
    pipeline, given = models.text_pipeline(blank)
    frame = given.assign(colour=given["colour"].astype("string"), key=range(len(given)))
    rows = dd.from_pandas(frame.set_index(frame["key"] * 2), npartitions=6)
    rows = rows[(rows["key"] < 100) | (rows["key"] >= 350)].drop(columns="key")
    assert 0 in rows.map_partitions(len).compute().tolist()
    labels = predict(ev.accelerate(pipeline, confidence=1.0), rows)
    kept = np.r_[:100, 350 : len(frame)]
    expected = pipeline.predict(given.iloc[kept])
    assert "blank" in expected
    result = labels.compute()
    assert (result.name, result.dtype) == ("prediction", labels.dtype)
    assert (result.index.tolist(), result.tolist()) == ((kept * 2).tolist(), expected.tolist())
    assert rows.assign(label=labels).compute()["label"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "model",
    [
        ev.EarlyVoteClassifier(HistGradientBoostingClassifier(max_iter=10)),
        ev.TwoStageKNNClassifier(selector="relief", threshold=0.8),
        ev.CascadeClassifier([LogisticRegression(), models.forest()], [0.8], [1, 9]),
    ],
    ids=["boosted", "neighbours", "cascade"],
)
def test_estimators(client, model):
    model.fit(FRAME[:300], Y[:300])
    labels = predict(model, dd.from_pandas(FRAME, npartitions=3)).compute()
    pd.testing.assert_series_equal(labels, pd.Series(model.predict(FRAME), name="prediction"))


@pytest.mark.parametrize("spread", [da.from_array, dd.from_array], ids=["array", "frame"])
def test_lazy_sent_once_per_worker_and_on_one_thread(client, tmp_path, spread):
    fast = ev.accelerate(models.witnessed_forest(tmp_path, X, Y))
    rows = np.tile(X, (40, 1))
    labels = predict(fast, spread(rows, 2500))
    assert not list(tmp_path.iterdir())
    graph = pickle.dumps(dict(dask.optimize(predict(fast, spread(X, 50)))[0].dask))
    assert len(graph) < 2 * len(pickle.dumps(fast))
    np.testing.assert_array_equal(labels.compute(), fast.predict(rows))
    batches, unpickled = (models.read_notes(tmp_path, name) for name in ("batches", "unpickled"))
    assert len(batches) == 16
    assert sorted(unpickled) == sorted({(process,) for process, *_ in batches})
    assert {tuple(threads) for _, *threads in batches} == {(1, 0)}
    assert fast.n_jobs == 4


def test_the_stages_of_a_cascade_run_on_one_thread_too(client, tmp_path):
    inner = ev.EarlyVoteClassifier(models.witnessed_forest(tmp_path, X, Y), n_jobs=4).fit(X, Y)
    cascade = ev.CascadeClassifier([FrozenEstimator(inner)], [], [1]).fit(X, Y)
    predict(cascade, da.from_array(np.tile(X, (30, 1)), (5000, 6))).compute()
    assert {tuple(threads) for _, *threads in models.read_notes(tmp_path, "batches")} == {(1, 0)}


def test_a_later_fit_does_not_reach_a_lazy_result():
    model = ev.EarlyVoteClassifier(models.forest()).fit(X, Y)
    expected, labels = model.predict(X), predict(model, da.from_array(X, (500, 6)))
    again = predict(model.fit(X, (Y + 1) % 3), da.from_array(X, (500, 6)))
    both = da.stack([labels, again]).compute(scheduler="threads")
    np.testing.assert_array_equal(both, [expected, model.predict(X)])


def test_mistakes(original):
    fast, rows = ev.accelerate(original), da.from_array(X)
    with pytest.raises(TypeError, match="RandomForestClassifier.*earlyvote.accelerate"):
        predict(original, rows)
    with pytest.raises(ValueError, match="not fitted"):
        predict(ev.TwoStageKNNClassifier(), rows)
    with pytest.raises(TypeError, match="got ndarray.*fast.predict"):
        predict(fast, X)
    with pytest.raises(ValueError, match="rows and columns"):
        predict(fast, rows[0])
    with pytest.raises(ValueError, match="X has 5 features"):
        predict(fast, rows[:, :5]).compute(scheduler="sync")


def test_a_worker_killed_in_mid_run(client, tmp_path):
    pipeline = models.witnessed_forest(tmp_path, X, Y)
    (tmp_path / "hold").touch()
    labels = predict(ev.accelerate(pipeline, confidence=1.0), da.from_array(X, (100, 6)))
    future = client.compute(labels)
    # The first to start holds the first copy of the model, and is inside a task.
    models.wait_until(lambda: models.read_notes(tmp_path, "batches"))
    victim = models.read_notes(tmp_path, "batches")[0][0]
    assert victim in client.run(os.getpid).values()
    os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
    (tmp_path / "hold").unlink()
    np.testing.assert_array_equal(future.result(timeout=120), pipeline.predict(X))
    assert len(models.read_notes(tmp_path, "batches")) > labels.npartitions  # Some ran twice.
    client.wait_for_workers(2, timeout=120)  # Closing during a restart would warn.


def test_unknown_categories_get_the_codes_of_one_process():
    lightgbm = pytest.importorskip("lightgbm")
    codes = np.repeat(np.arange(6), 100)
    model = lightgbm.LGBMClassifier(n_estimators=9, verbose=-1, n_jobs=1)
    model.fit(codes[:, None], codes % 3)  # Fitted on an array, it uses a frame's own codes.
    text = pd.DataFrame({"k": np.take(list("pqrstu"), codes)})
    lazy = dd.from_pandas(text, npartitions=4).astype("category")
    labels = predict(ev.accelerate(model), lazy).compute(scheduler="synchronous")
    assert labels.tolist() == (codes % 3).tolist()


@pytest.mark.parametrize("kind", kinds.KINDS)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_every_kind_of_answer(kind):
    original, _ = kinds.fitted(kind)
    fast, array = ev.accelerate(original), da.from_array(kinds.FRAME.to_numpy(), ((0, 300, 100), 4))
    frame = dd.from_pandas(kinds.FRAME, npartitions=4).query("index >= 100")  # One is empty.
    for apply in (predict, predict_proba):
        if not hasattr(original, apply.__name__):
            with pytest.raises(TypeError, match="gives no probabilities"):
                apply(fast, array)
            continue
        expected = kinds.dense(getattr(fast, apply.__name__)(kinds.FRAME))
        expected = expected if apply is predict else expected.astype(np.float64)
        lazy = apply(fast, array)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected, strict=True)
        lazy = apply(fast, frame)
        result = lazy.compute(scheduler="sync")
        assert result.to_numpy().tolist() == expected[100:].tolist()
        assert pd.DataFrame(result).dtypes.equals(pd.DataFrame(lazy._meta).dtypes)


def test_a_regressor_in_its_wrapper(client):
    model = ev.EarlyVoteRegressor(kinds.fitted("regressor")[0])
    with pytest.raises(ValueError, match="not fitted"):
        predict(model, da.from_array(X))
    numbers = predict(model.fit(FRAME, X[:, :2]), dd.from_pandas(FRAME, npartitions=3)).compute()
    expected = pd.DataFrame(model.estimator_.predict(FRAME)).add_prefix("prediction_")
    pd.testing.assert_frame_equal(numbers, expected, check_column_type=False)


def test_bands():
    original, _ = kinds.fitted("regressor")
    fast = ev.accelerate(original, bands=[1.2, 1.8])
    bands = predict(fast, dd.from_pandas(kinds.FRAME, npartitions=3)).compute(scheduler="sync")
    expected = np.digitize(original.predict(kinds.FRAME), [1.2, 1.8])
    np.testing.assert_array_equal(bands.to_numpy(), expected, strict=True)


# Dask converts object columns to text. The result must be that for the objects, or an error.
DAYS = [datetime.date(2020, 1, day) for day in (1, 2)]
CHANGED = [[True, False, None], [1, 2, None], DAYS, ["a", "b", None, np.nan]]
KEPT = [["a", "b", None], ["a", "b", np.nan], ["1", "2", "True"]]


def fit_on_objects(values, is_opaque):
    codes = np.arange(60) % len(values)
    frame = pd.DataFrame({"c": pd.Series(np.array(values, object)[codes], dtype=object)})
    steps = [FunctionTransformer(lambda rows: rows.copy())] * is_opaque
    steps.append(make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["c"])))
    model = make_pipeline(*steps, RandomForestRegressor(3, random_state=0)).fit(frame, codes)
    return model, frame


def answers(model, lazy):
    return predict(ev.accelerate(model), lazy).compute(scheduler="sync").to_numpy()


@pytest.mark.parametrize("is_opaque", [False, True])
@pytest.mark.parametrize("values", CHANGED + KEPT, ids=str)
def test_objects_are_answered_as_they_were_or_refused(values, is_opaque):
    model, frame = fit_on_objects(values, is_opaque)
    with dask.config.set({"dataframe.convert-string": False}):
        np.testing.assert_allclose(answers(model, dd.from_pandas(frame, 3)), model.predict(frame))
    if any(values is changed for changed in CHANGED):
        with pytest.raises(ValueError, match="Column 'c'.*convert-string"):
            answers(model, dd.from_pandas(frame, 3))
    else:
        np.testing.assert_allclose(answers(model, dd.from_pandas(frame, 3)), model.predict(frame))


@pytest.mark.parametrize(
    ("values", "is_opaque"),
    [*((values, False) for values in CHANGED), (DAYS, True), ([1, 2], True)],
)
def test_objects_that_are_not_in_memory_are_refused_too(values, is_opaque):
    model, frame = fit_on_objects(values, is_opaque)
    with pytest.raises(ValueError, match="Column 'c'"):
        answers(model, dd.from_delayed([dask.delayed(frame)], meta=frame[:0]))


def test_a_step_that_reads_codes_gets_those_of_one_process():
    frame = pd.DataFrame({"k": pd.Categorical(np.repeat(list("pqrs"), 25))})
    to_codes = FunctionTransformer(lambda rows: rows["k"].cat.codes.to_frame())
    forest = RandomForestRegressor(3, random_state=0)
    model = make_pipeline(to_codes, forest).fit(frame, frame["k"].cat.codes)
    lazy = dd.from_pandas(frame.astype(str), 4).astype("category")
    np.testing.assert_allclose(answers(model, lazy), model.predict(frame))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask", None)
    monkeypatch.delitem(sys.modules, "earlyvote.dask")
    with pytest.raises(ImportError, match="pip install .*dask"):
        importlib.import_module("earlyvote.dask")
