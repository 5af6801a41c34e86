"""What a forest costs beside predicting: accelerating, memory, start-up, growth and AVX2 alone."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import joblib
import numpy as np
from sklearn.ensemble import RandomForestClassifier

import earlyvote as ev
from benchmarks import data, report
from benchmarks.forests import SETS, TREES
from benchmarks.timing import FIRST_LABEL, median_seconds

HASWELL = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+popcnt,+sse4.2",
}
TIME_ROWS = """
import timeit, statistics, earlyvote, numpy
fast, X = earlyvote.load('model.ev'), numpy.load('rows.npy')
print(statistics.median(timeit.repeat(lambda: fast.predict(X), number=1, repeat=10)[1:]))
"""


def run(code: str, folder: Path, **environment: str) -> tuple[float, bytes]:
    began, command = time.perf_counter(), [sys.executable, "-c", code]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | environment)
    return time.perf_counter() - began, output


def memory(call) -> tuple[object, int, int]:
    """Give the result, the bytes that stay allocated and the most that were."""
    tracemalloc.start()
    result, (kept, peak) = call(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return result, kept, peak


def measure(name: str, split: data.Split, folder: Path) -> dict[str, str]:
    forest = RandomForestClassifier(TREES, random_state=0, n_jobs=-1).fit(*split[::2])
    forest.n_jobs, X = 1, data.draw_rows(split, 100_000)[0]
    ev.accelerate(forest).predict(X)

    def use() -> ev.Predictor:
        fast = ev.accelerate(forest)
        fast.predict(X), fast.predict(X[:1])  # So that its layouts count too.
        return fast

    accelerating = median_seconds({0: partial(ev.accelerate, forest)}, 3, name)[0]
    fast, size, _ = memory(use)
    fast.save(folder / "model.ev")
    joblib.dump(forest, folder / "model.joblib")
    np.save(folder / "rows.npy", X)
    ours = FIRST_LABEL.format("earlyvote", "model.ev", X.shape[1])
    theirs = FIRST_LABEL.format("joblib", "model.joblib", X.shape[1])
    starts = [[run(code, folder)[0] for code in (ours, theirs)] for _ in range(5)]
    warm, original = map(statistics.median, zip(*starts, strict=True))
    cold = run(ours, folder, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder))[0]
    native, narrow = (float(run(TIME_ROWS, folder, **own)[1]) for own in ({}, HASWELL))
    return {
        "thousand nodes": f"{sum(t.tree_.node_count for t in forest.estimators_) / 1000:,.0f}",
        "seconds to accelerate": f"{accelerating:.2f}",
        "MB, original / ours": f"{len(pickle.dumps(forest)) / 1e6:.1f} / {size / 1e6:.1f}",
        "seconds to the first label, joblib / ours": f"{original:.2f} / {warm:.2f}",
        "the same with an empty cache": f"{cold:.1f}",
        "speed on AVX2 alone": f"{native / narrow:.0%}",
    }


def growth(split: data.Split) -> str:
    rows = []
    for n_trees, n_rows in ((TREES, 100_000), (TREES, 1_000_000), (10 * TREES, 100_000)):
        forest = RandomForestClassifier(n_trees, random_state=0, n_jobs=-1).fit(*split[::2])
        X, cells = data.draw_rows(split, n_rows)[0], []
        for confidence in ("auto", 1.0):
            predict = partial(ev.accelerate(forest, confidence=confidence, n_jobs=1).predict, X)
            predict()
            seconds = median_seconds({0: predict}, 3, "growth")[0]
            cells.append(f"{seconds * 1000:.0f} ms, {memory(predict)[2] / 1e6:.1f} MB")
        rows.append([f"{n_trees:,} trees, {n_rows:,} rows", *cells])
    return report.table(["satellite", "default rule", "exact rule"], rows)


def main() -> None:
    given = data.make_parser(__doc__, SETS).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = [
            measure(n, data.split_numbers(n, given.data_dir), Path(folder)) for n in given.sets
        ]
    table = report.table(
        ["", *given.sets], [[key, *(r[key] for r in results)] for key in results[0]]
    )
    sections = [table, growth(data.split_numbers("satellite", given.data_dir))]
    report.publish(given.out, "costs", [f"Measured on {report.describe_machine()}.", *sections])


if __name__ == "__main__":
    main()
