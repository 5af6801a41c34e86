import os
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import earlyvote as ev
from earlyvote.support.threads import count_threads, run_blocks, split_rows
from tests.helpers import run_python


@given(st.integers(0, 5000), st.integers(1, 700), st.integers(1, 9))
def test_blocks_cover_every_row_once(n_rows, largest, n_threads):
    blocks = split_rows(n_rows, largest, n_threads)
    assert [row for block in blocks for row in range(*block)] == list(range(n_rows))
    assert all(0 < stop - start <= largest for start, stop in blocks)


def test_blocks_really_run_side_by_side():
    barrier, seen = threading.Barrier(3, timeout=60), set()

    def work(start, stop):
        barrier.wait()
        seen.add(threading.get_ident())

    run_blocks(work, split_rows(3, 1, 3), 3)
    assert len(seen) == 3


def test_n_jobs_means_what_it_does_in_scikit_learn(monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)  # Or else -1 would mean one thread.
    assert [count_threads(n) for n in (None, 3, -1)] == [1, 3, joblib.cpu_count()]
    with joblib.parallel_config(n_jobs=2):
        assert count_threads(None) == 2


@pytest.mark.parametrize("check_every", ["auto", 1])
def test_concurrent_calls_on_a_new_predictor(digits, check_every):
    forest, X = digits
    X = np.tile(X, (8, 1))
    expected = ev.accelerate(forest, check_every=check_every).decide(X).votes
    fast = ev.accelerate(forest, check_every=check_every, n_jobs=2)
    sizes = [len(X), 1, 600, 33] * 6
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda size: fast.decide(X[:size]).votes, sizes)
    assert all(np.array_equal(v, expected[:n]) for v, n in zip(results, sizes, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_after_first_use():
    code = """
import os, pickle, signal, numpy as np
with open("tests/fixtures/forest-format-1.pkl", "rb") as file:
    fast, X, labels, _ = pickle.load(file)
fast.n_jobs, X = 2, np.tile(X, (900, 1))
fast.predict(X)
if os.fork() == 0:
    signal.alarm(120)
    os._exit(int(fast.predict(X).tolist() != labels * 900))
print(os.wait()[1])
"""
    assert run_python("-c", code).strip() == "0"
