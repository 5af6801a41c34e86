import asyncio
import copy
import dataclasses
import json
import os
import pickle
import threading
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

import earlyvote as ev
from earlyvote.calibration import families
from earlyvote.training.distillation import learn, students
from earlyvote.training.online.buffer import Buffer, as_examples
from earlyvote.training.online.schedule import Schedule

BUDGET, NAMES = 0.05, list("abcd")


@pytest.fixture(autouse=True)
def quick_fits(monkeypatch):
    monkeypatch.setattr(families, "_PRICES", 8)
    monkeypatch.setattr(learn, "GAPS", learn.GAPS[::8])
    monkeypatch.setattr(students, "_LEAST_STEPS", 60)
    monkeypatch.setattr(students, "_MOST_STEPS", 60)
    monkeypatch.setattr(students, "_MOST_ROUNDS", 10)


def rows(n_rows, seed=1):
    return np.random.default_rng(seed).uniform(-1, 1, (n_rows, 4))


def rule_of(X):
    X = np.asarray(X)
    return np.where(X[:, 0] + X[:, 1] * X[:, 2] > 0, "yes", "no")


def fitted(model, as_rows=np.asarray):
    X = rows(600, 0)
    return model.fit(as_rows(X), rule_of(X + np.random.default_rng(0).normal(0, 0.2, X.shape)))


def as_frame(X):
    return pd.DataFrame(X, columns=NAMES)


def start(model, **options):
    if callable(model):
        options["classes"] = ["no", "yes"]
    return ev.online(model, **{"max_disagreement": BUDGET, "random_state": 0} | options)


def worst_share(labels, expected):
    return ((labels != expected).cumsum() / np.arange(1, len(labels) + 1)).max()


def finish_fits():
    for thread in threading.enumerate():
        if thread.name == "earlyvote-refit":
            thread.join()


@pytest.fixture(scope="module")
def forest():
    return fitted(RandomForestClassifier(31, random_state=0))


@pytest.fixture(scope="module")
def exact(forest):
    return ev.accelerate(forest)


@pytest.fixture
def trained(exact):
    live = start(exact)
    live.predict(rows(7000))
    return live


class Flaky:
    """An original that counts its rows, and fails on demand."""

    def __init__(self):
        self.n_rows, self.error = 0, None

    def __call__(self, X):
        if self.error:
            raise self.error
        self.n_rows += len(X)
        return rule_of(X)


@pytest.mark.parametrize("kind", ["forest", "boosting", "threshold", "bands", "knn", "svc"])
def test_it_starts_as_the_original_and_gets_cheaper_within_the_budget(kind, forest):
    X, options = rows(12_000), {}
    model = {
        "boosting": lambda: fitted(HistGradientBoostingClassifier(max_iter=40)),
        "bands": lambda: HistGradientBoostingRegressor(max_iter=40).fit(X[:600], X[:600].sum(1)),
        "knn": lambda: fitted(KNeighborsClassifier()),
        "svc": lambda: fitted(SVC()),
    }.get(kind, lambda: forest)()
    expected = model.predict(X)
    if kind == "bands":
        options, expected = {"bands": [-0.5, 1]}, np.digitize(expected, [-0.5, 1])
    elif kind == "threshold":
        options = {"decision_threshold": 0.7}
        expected = np.where(model.predict_proba(X)[:, 1] >= 0.7, "yes", "no")
    live = start(model, **options)
    found, status = live.decide(X), live.status
    assert found.stage[:600].all()
    assert (found.labels == expected)[found.stage == 1].all()
    assert found.stage[-3000:].mean() < 0.5
    assert found.n_members[-3000:].mean() < 0.8 * found.n_members[:600].mean()
    assert 0 < worst_share(found.labels, expected) <= BUDGET
    assert np.mean(found.labels != expected) <= status.bound <= BUDGET
    assert status.disagreement == pytest.approx(np.mean(found.labels != expected), abs=0.015)
    assert status.early_share == pytest.approx(1 - found.stage.mean())


def test_a_seed_repeats_a_run_and_no_seed_does_not(exact, trained):
    first, second = (start(exact).decide(rows(6000)) for _ in range(2))
    assert np.array_equal(first.stage, second.stage)
    assert np.array_equal(first.labels, start(exact).predict(rows(6000)))
    first, second = (start(trained, random_state=None) for _ in range(2))
    stages = [[live.decide(rows(1500)).stage for _ in range(3)][-1] for live in (first, second)]
    assert not np.array_equal(*stages)


def test_a_stage_asks_nothing_extra_and_recovers_from_a_shift():
    original, X = Flaky(), rows(26_000)
    X[10_000:, 2] = np.abs(X[10_000:, 2]) * np.sign(X[10_000:, 1]) * -1
    X[10_000:, 0] = np.abs(X[10_000:, 0]) * 3
    live = start(original)
    found = live.decide(X)
    assert original.n_rows == found.stage.sum()
    assert worst_share(found.labels, rule_of(X)) <= BUDGET
    assert found.stage[10_000:12_000].mean() > 0.6 > 0.3 > found.stage[-4000:].mean()


def test_an_adversary_who_repeats_every_changed_row(trained, forest):
    X = rows(3000, 2)
    found = trained.predict(X)
    hostile = np.resize(X[found != forest.predict(X)], (500, 4))
    n_changed, n_rows, expected = 0, trained.status.n_rows, forest.predict(hostile)
    for _ in range(20):
        n_changed += np.sum(trained.predict(hostile) != expected)
    assert 0 < n_changed < BUDGET * n_rows


def test_a_rare_class_is_guarded():
    X = rows(34_000)
    model = HistGradientBoostingClassifier(max_iter=40, learning_rate=0.03, l2_regularization=1)
    model = ev.accelerate(model.fit(X[:4000], X[:4000, :2].sum(axis=1) > 1.6))
    X, kept = X[4000:], {}
    for per_class in ("auto", False):
        live = start(model, per_class=per_class)
        kept[per_class] = live.predict(X)[model.predict(X)].mean()
        assert live.status.by_class[True]["lost"] == pytest.approx(1 - kept[per_class], abs=0.2)
    assert kept["auto"] > 0.93 > 0.6 > kept[False]


def test_a_request_does_not_wait_for_a_fit(exact, monkeypatch):
    live, release = start(exact, random_state=None), threading.Event()
    fit = live._stream.learner.fit
    monkeypatch.setattr(live._stream.learner, "fit", lambda *a: release.wait(60) and fit(*a))
    assert all(live.decide(rows(2000)).stage.all() for _ in range(3))
    release.set()
    finish_fits()
    assert live.status.n_fits == 1
    assert live.decide(rows(500)).stage.mean() < 0.5


def test_threads_share_one_account(trained, exact):
    live, batches = start(trained, random_state=None), [rows(200, seed) for seed in range(100)]
    with ThreadPoolExecutor(4) as pool:
        labels = np.concatenate(list(pool.map(live.predict, batches)))
    finish_fits()
    assert live.status.n_rows == 20_000
    assert 0 < np.mean(labels != exact.predict(np.vstack(batches))) <= live.status.bound


def test_a_failed_call_keeps_its_charge_and_earns_nothing():
    live = start(original := Flaky())
    live.predict(rows(6100))
    before, original.error = live.status, TimeoutError("too slow")
    for _ in range(10):
        with pytest.raises(TimeoutError, match="too slow"):
            live.predict(rows(500))
    assert live.status.n_rows == before.n_rows
    original.error = None
    assert live.decide(rows(5)).stage.all()
    assert live.decide(rows(3000)).stage.mean() < 0.9


def test_an_async_original_and_its_cancellation():
    hangs = False

    async def original(X):
        await asyncio.sleep(60 * hangs)
        return rule_of(X)

    async def main():
        nonlocal hangs
        parts = await asyncio.gather(*(live.apredict(X) for X in np.split(rows(4000), 8)))
        assert worst_share(np.concatenate(parts), rule_of(rows(4000))) <= BUDGET
        assert (await live.adecide(rows(2500, 2))).stage.mean() < 0.7
        balance, hangs = live._stream._account.ledgers[0].balance, True
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(live.apredict(rows(400)), 0.01)
        ledger = live._stream._account.ledgers[0]
        assert (live.status.n_rows, ledger.reserved) == (6500, 0)
        assert ledger.balance < balance

    live = start(original, batch_size=300)
    asyncio.run(main())
    with pytest.raises(TypeError, match="apredict"):
        live.predict(rows(1))


def test_a_blocking_original_can_be_awaited(exact):
    assert np.array_equal(asyncio.run(start(exact).apredict(rows(9))), exact.predict(rows(9)))


def is_a_new_account_with_the_old_rule(live):
    if live.status.n_rows or not live.decide(rows(600)).stage.all():
        return False
    live.predict(rows(2000))
    return live.decide(rows(500)).stage.mean() < 0.7 and live.status.n_fits == 0


@pytest.mark.parametrize("kind", ["forest", "svc"])
def test_a_copy_keeps_what_was_learned_but_no_rows_and_no_account(kind, exact, tmp_path):
    live, X = start(exact if kind == "forest" else fitted(SVC())), rows(5000)
    live.save(tmp_path / "new.ev", allow_skops=True)
    assert ev.load(tmp_path / "new.ev", allow_skops=True).decide(X[:9]).stage.all()
    live.predict(X)
    live.save(tmp_path / "live.ev", allow_skops=True)
    with zipfile.ZipFile(tmp_path / "live.ev") as file:
        stored = b"".join(map(file.read, file.namelist())) + pickle.dumps(live)
    assert not any(cell.tobytes() in stored for cell in X[::25, 0])
    for twin in (ev.load(tmp_path / "live.ev", allow_skops=True), copy.deepcopy(live)):
        assert is_a_new_account_with_the_old_rule(twin)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_starts_a_new_account(trained):
    with warnings.catch_warnings(action="ignore"):  # Python warns of forking beside threads.
        child = os.fork()
    if not child:
        try:
            os._exit(0 if is_a_new_account_with_the_old_rule(trained) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert trained.status.n_rows == 7000


@pytest.mark.parametrize("form", ["pandas", "dicts", "lists", "polars", "arrow", "sparse"])
@pytest.mark.parametrize("kind", ["forest", "svc"])
def test_it_learns_from_every_container(form, kind):
    convert = {
        "pandas": as_frame,
        "dicts": lambda X: as_frame(X).to_dict("records"),
        "lists": np.ndarray.tolist,
        "polars": lambda X: pytest.importorskip("polars").DataFrame(X, schema=NAMES),
        "arrow": lambda X: pytest.importorskip("pyarrow").record_batch(list(X.T), names=NAMES),
        "sparse": sparse.csr_matrix,
    }[form]
    plain = {"lists": np.asarray, "sparse": sparse.csr_matrix}.get(form, as_frame)
    model = SVC() if kind == "svc" else RandomForestClassifier(15, random_state=0)
    live, X = start(fitted(model, plain), max_disagreement=0.1), rows(1900)
    found = [live.decide(convert(part)) for part in np.split(X, [1, 400, 1500])]
    assert found[-1].stage.mean() < 0.9
    assert worst_share(np.hstack([f.labels for f in found]), model.predict(plain(X))) <= 0.1
    if form == "dicts":
        assert live.predict(convert(X[:1])[0]).shape == (1,)


def test_the_buffer_is_bounded_and_keeps_rows_with_their_labels():
    buffer = Buffer(100)
    for number in range(250):
        X = pd.DataFrame({"a": [number], "b": pd.Categorical([str(number)])})
        buffer.add(X, np.array([number]), np.array([number % 2 == 0]))
        if number == 229:
            buffer.restart_sample()
    buffer.add(np.zeros((1, 2)), np.array([0]), np.array([True]))
    X, labels, lots = as_examples(*buffer.snapshot())
    assert 60 < len(X) <= 100
    assert X["a"].tolist() == list(map(int, X["b"])) == labels.tolist()
    assert labels[~np.isnan(lots)].tolist() == list(range(230, 250, 2))


def test_one_large_call_does_not_flush_the_buffer(exact):
    live = start(exact, random_state=None)
    for n_rows in (65_000, 10):
        live.predict(rows(n_rows))
    finish_fits()
    assert 10_000 < live._stream._buffer.n_rows <= 60_000
    assert Buffer(60_000).room_for(np.empty((1, 3, 224, 224))) < 100


def test_rows_are_copied_before_the_caller_reuses_them(exact):
    live, X = start(exact), rows(100)
    live.predict(X)
    X[:] = 0
    assert np.array_equal(as_examples(*live._stream._buffer.snapshot()).X, rows(100))


@pytest.mark.parametrize(("n_changed", "n_passed"), [(30, 100), (0, 100), (4, 500), (4, 0)])
def test_refits_thin_out_until_the_data_shift(n_changed, n_passed):
    schedule = Schedule(0.05, 0.04, has_fit=False)
    schedule.expect(0.04, 0.1)

    def review(n_passed, n_changed):
        schedule.observe(1000, n_passed, 100, n_changed)
        return schedule.advance(1000, True, False)

    assert [age for age in range(1, 21) if review(100, 4)] == [1, 2, 4, 8, 16]
    assert "shift" in [review(n_passed, n_changed) for _ in range(3)]


def test_the_status_is_plain(trained):
    status = json.loads(json.dumps(dataclasses.asdict(trained.status)))
    assert sum(each["n_rows"] for each in status["by_class"].values()) == status["n_rows"] == 7000
    assert 0 < status["n_caught"] < status["n_checks"]
    assert "7,000 rows" in repr(trained)


def test_no_rows_and_bad_rows(trained):
    assert trained.predict(rows(0)).shape == trained.decide(rows(0)).stage.shape == (0,)
    X = rows(2500)
    X[2345, 1] = np.inf
    with pytest.raises(ValueError, match="row 2345"):
        trained.predict(X)
    assert trained.status.n_rows == 7000


def test_rows_that_no_stage_can_read_go_to_the_original_with_one_warning():
    live = start(lambda pictures: rule_of(pictures[:, 0]))
    with pytest.warns(UserWarning, match="No early answers could be learned") as caught:
        assert live.decide(rows(9000).reshape(-1, 2, 4)).stage.all()
    assert len(caught) == 1


def test_refusals(exact):
    numbers = HistGradientBoostingRegressor(max_iter=2).fit(rows(50), rows(50)[:, 0])
    for model, options, cause in [
        (exact, {"per_class": True}, "per_class=True"),
        (exact, {"max_disagreement": 0}, "above 0"),
        (exact, {"cost": 5}, "cost is for"),
        (exact, {"classes": [1, 2]}, "classes"),
        (numbers, {}, "pass bands"),
    ]:
        with pytest.raises(ValueError, match=cause):
            start(model, **options)
    with pytest.raises(TypeError, match="made by earlyvote.online"):
        ev.OnlinePredictor()
