"""Small requests in a fresh process with an empty cache, where NumPy stands in for the kernels."""

import contextlib
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import earlyvote as ev
from tests.support import run_python

# `passes` stays empty unless this process compiles.
PRELUDE = """
import os, pickle, signal, sys, time, numpy, earlyvote
from numba.core import event
from earlyvote.compiled import background
from earlyvote.compiled.errors import StillCompilingError
from earlyvote.heads.links import _exp

passes = []

class Counter(event.Listener):
    def on_start(self, _):
        passes.append(None)
    def on_end(self, _):
        pass

event.register("numba:run_pass", Counter())

def is_ready():
    try:
        _exp(values := numpy.zeros((1, 1)))
    except StillCompilingError:
        return False
    return values.item() == 1

def until(condition):
    end = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)
"""
ANSWER = """
def answer(model, X):
    fast = earlyvote.accelerate(model)
    found = [fast.predict(X[:1]), fast.predict(X)]
    if hasattr(fast, "predict_proba"):
        found += [fast.predict_proba(X), fast.decide(X).n_members]
    return found
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="It needs fork.")


def run_script(code, cache):
    return run_python("-c", PRELUDE + code, NUMBA_CACHE_DIR=str(cache)).split()


def make_cases():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 4))
    y = (X[:, 0] > 0) + (X[:, 1] + rng.normal(size=1000) > 0).astype(int)
    frame = pd.DataFrame({"size": X[:, 0], "kind": np.array(list("abc"))[y]})
    gappy, typed = np.where(X > 1.5, np.nan, X), frame.astype({"kind": "category"})
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), (StandardScaler(), ["size"]))
    forest = RandomForestClassifier(31, random_state=0)
    fits = [
        (forest.fit(X, y), X),
        (RandomForestClassifier(31, max_depth=3, random_state=0).fit(gappy, y > 0), gappy),
        (XGBClassifier(n_estimators=30).fit(gappy, y), gappy.astype(np.float32)),
        (LGBMClassifier(n_estimators=30, verbose=-1).fit(typed, X[:, 1] > 0), typed),
        (XGBRegressor(n_estimators=9, objective="count:poisson").fit(X, y), X),
        (LGBMRegressor(n_estimators=9, linear_tree=True, verbose=-1).fit(gappy, y), gappy),
        (IsolationForest(n_estimators=9, random_state=0).fit(X), X),
    ]
    piped = make_pipeline(encode, XGBClassifier(n_estimators=9)).fit(frame, X[:, 1] > 0)
    fits += [(piped, frame), (piped, frame.to_dict("records"))]
    return fits


def test_small_requests_compile_nothing_and_get_the_kernels_answers(tmp_path):
    cases, path = make_cases(), tmp_path / "cases"
    path.write_bytes(pickle.dumps(cases))
    code = f"""
with open({str(path)!r}, "r+b") as file:
    found = [answer(*case) for case in pickle.load(file)]
    file.seek(0)
    pickle.dump(found, file)
print(len(passes))
"""
    assert run_script(ANSWER + code, tmp_path / "cache") == ["0"]
    exec(ANSWER, names := {"earlyvote": ev})
    for case, plainly in zip(cases, pickle.loads(path.read_bytes()), strict=True):
        for wanted, found in zip(names["answer"](*case), plainly, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("is_writable", [True, False])
def test_the_kernel_takes_over_without_being_compiled_here(tmp_path, is_writable):
    if not is_writable:
        (tmp_path / "cache").touch()
    code = "print(is_ready()); until(is_ready); print(len(passes))"
    assert run_script(code, tmp_path / "cache") == ["False", "0"]
    assert len(list(tmp_path.rglob("*.kernel"))) == is_writable


def test_if_the_compiling_process_fails_this_one_compiles(tmp_path):
    code = "background._START = 'raise SystemExit(1)'; until(is_ready); print(len(passes) > 0)"
    assert run_script(code, tmp_path) == ["True"]


@posix_only
def test_neither_a_fork_nor_an_exit_waits_for_a_compile_that_never_ends(tmp_path):
    code = """
start, background._START = background._START, "import time; time.sleep(900)"
is_ready()
until(lambda: background._compiler.child)
if os.fork() == 0:
    background._START = start
    until(is_ready)
    os._exit(len(passes))
print(os.wait()[1], background._compiler.child.pid)
"""
    status, compiler = run_script(code, tmp_path)
    assert status == "0"
    with contextlib.suppress(FileNotFoundError):  # It is gone, or dead and not yet collected.
        assert "sleeping" not in Path(f"/proc/{compiler}/status").read_text()
