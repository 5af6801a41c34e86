"""Exported libraries: latency from C beside other engines, throughput, start-up, size and time.

``--lleaves`` is as for benchmarks.boosting. ``--onnxruntime`` is a prefix that holds its C headers,
such as that of conda-forge's onnxruntime-cpp. Either peer is left out if its option is.
"""

import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import earlyvote as ev
from benchmarks import data, report, timing
from benchmarks.peers import compilers, onnx_pipelines, onnx_runtime

SETS = ["magic", "adult", "satellite"]
PEERS = ["lleaves", "TL2cgen", "Timber", "ONNX"]
_HARNESS = Path(__file__).parent / "peers" / "from_c.c"
_START = """
import time
began = time.perf_counter()
import model
model.predict({row!r})
seconds = time.perf_counter() - began
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(1000 * seconds, int(peak.split()[1]) / 1024)
"""


class Case(NamedTuple):
    name: str
    model: Any
    X: np.ndarray | pd.DataFrame
    """Held-out rows."""
    y: np.ndarray


def cases(given) -> Iterator[Case]:
    def fitted(name: str, model, X_train, X_test, y_train, y_test) -> Case:
        return Case(name, data.fitted(model, X_train, y_train, given.out), X_test, y_test)

    for name in given.sets:
        split = data.split_numbers(name, given.data_dir)
        rounds = 300 if split.y_train.max() == 1 else 100
        boosted = LGBMClassifier(n_estimators=rounds, n_jobs=1, verbose=-1)
        yield fitted(f"{name}, LightGBM", boosted, *split)
        yield fitted(f"{name}, XGBoost", XGBClassifier(n_estimators=rounds, n_jobs=1), *split)
        yield fitted(f"{name}, forest", RandomForestClassifier(101, random_state=0), *split)

    X, y = data.load_frame("adult", given.data_dir)
    texts = [name for name in X if X[name].dtype.kind not in "fiub"]
    X = X.astype(dict.fromkeys(X, float) | dict.fromkeys(texts, object)).fillna("unknown")
    X.columns = [name.replace("-", "_") for name in X]
    parts = train_test_split(X, y, test_size=1 / 3, random_state=0)
    for name, last in (
        ("LightGBM", LGBMClassifier(n_estimators=300, n_jobs=1, verbose=-1)),
        ("forest", RandomForestClassifier(101, random_state=0)),
    ):
        steps = make_column_transformer(
            (StandardScaler(), make_column_selector(dtype_include="number")(X)),
            (
                OneHotEncoder(handle_unknown="ignore"),
                make_column_selector(dtype_exclude="number")(X),
            ),
            sparse_threshold=0,
        )
        yield fitted(f"adult, pipeline with {name}", make_pipeline(steps, last), *parts)


def peer_files(model, X, given, work: Path) -> dict[str, Path]:
    """Return each peer's compiled or converted model."""
    found, is_pipeline = {}, isinstance(X, pd.DataFrame)
    if given.onnxruntime:
        found["ONNX"] = work / "model.onnx"
        found["ONNX"].write_bytes(
            onnx_pipelines.Session(model, X).converted
            if is_pipeline
            else onnx_runtime.convert(model, X.shape[1])
        )
    for name in [] if is_pipeline else PEERS[:-1]:
        if made := getattr(compilers, name.lower())(model, None, given):
            found[name] = made.library
    return found


def build_harness(engine: str, path: Path, is_named: bool, given, work: Path) -> Path:
    options = [f"-D{engine.upper()}", *["-DNAMED"] * is_named, "-ldl"]
    if engine == "earlyvote":
        options += [f"-I{path}", f"-L{path}", "-lmodel", f"-Wl,-rpath,{path}"]
    elif engine == "ONNX":
        prefix = given.onnxruntime.resolve()
        headers, libraries = next(prefix.rglob("onnxruntime_c_api.h")).parent, prefix / "lib"
        options += [f"-I{headers}", f"-L{libraries}", "-lonnxruntime", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["cc", "-O2", _HARNESS, "-o", work / engine, *options], check=True)
    return work / engine


def from_c(case: Case, given, work: Path) -> dict[str, tuple[float, float]]:
    """Return each engine's median nanoseconds for one row, and the share of labels it changes."""
    X, is_named, rows = case.X[:2000], isinstance(case.X, pd.DataFrame), work / "rows.csv"
    # Write float64, so that each cell reads back as the same number.
    table = X if is_named else pd.DataFrame(X.astype(float))
    table.to_csv(rows, header=is_named, index=False, na_rep="nan")
    files = {"earlyvote": work / "model", **peer_files(case.model, case.X, given, work)}
    n_classes, is_forest = len(case.model.classes_), "forest" in case.name
    sizes = str(X.shape[1]), str(n_classes if n_classes > 2 or is_forest else 1)
    commands = {
        engine: [build_harness(engine, path, is_named, given, work), path, rows, *sizes]
        for engine, path in files.items()
    }
    times: dict[str, list[float]] = {engine: [] for engine in commands}
    wanted, changed = case.model.predict(X), {}
    for _ in range(given.rounds):
        for engine, command in commands.items():
            labels, *rounds = subprocess.check_output(command).splitlines()
            times[engine] += map(float, rounds)
            changed[engine] = np.mean(np.array(labels.split(), int) != wanted)
    return {engine: (median(own), changed[engine]) for engine, own in times.items()}


def from_python(case: Case, fast: ev.Predictor, given, work: Path) -> dict[str, float]:
    """Compare the folder's package with the predictor, and time its start in a new process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "model"]:
        del sys.modules[name]
    sys.path.insert(0, str(work))
    package, X = importlib.import_module("model"), case.X
    if isinstance(X, pd.DataFrame):
        requests, batch = X[:500].to_dict("records"), pyarrow.table(X.reset_index(drop=True))
    else:
        requests, batch = [[row] for row in X[:500].tolist()], X
    labels, calls = np.asarray(package.predict(batch)), {}
    for who, predict in (("package", package.predict), ("predictor", fast.predict)):
        calls[f"{who}, one"] = timing.one_by_one(predict, requests)
        calls[f"{who}, batch"] = timing.one_by_one(predict, [batch])
        for request in (batch, *requests):
            predict(request)
    seconds = timing.median_seconds(calls, given.rounds, case.name, rest=0)
    start = [sys.executable, "-c", _START.format(row=requests[0]).replace("nan", "None")]
    starts = [subprocess.check_output(start, cwd=work).split() for _ in range(5)]
    milliseconds, memory = np.median(np.array(starts, float), axis=0)
    return seconds | {
        "start": milliseconds,
        "memory": memory,
        "changed": np.mean(labels != case.model.predict(X)),
        "accuracy": np.mean(labels == case.y),
    }


def measure(case: Case, given, work: Path) -> dict:
    fast, folder = ev.accelerate(case.model, n_jobs=1), work / "model"
    fast.export(folder)  # This warms the cache.
    began = time.perf_counter()
    fast.export(folder)
    return {
        "export": time.perf_counter() - began,
        "size": (folder / "libmodel.so").stat().st_size / 1e6,
        "from C": from_c(case, given, work),
        **from_python(case, fast, given, work),
    }


def large_forest(given, work: Path) -> str:
    split = data.split_numbers("covertype-sample", given.data_dir)
    forest = data.fitted(RandomForestClassifier(60, random_state=0), *split[::2], given.out)
    fast, n_nodes = ev.accelerate(forest), sum(tree.tree_.node_count for tree in forest)
    fast.export(work / "model")
    began = time.perf_counter()
    fast.export(work / "model")
    seconds, size = time.perf_counter() - began, (work / "model" / "libmodel.so").stat().st_size
    return f"A forest of {n_nodes:,} nodes exports in {seconds:.0f} s, to {size / 1e6:.0f} MB."


def summarise(results: dict[str, dict]) -> list[str]:
    from_c_rows, python_rows, gains = [], [], {}
    for name, r in results.items():
        times = {engine: taken for engine, (taken, _) in r["from C"].items()}
        gain = min(times.get(peer, np.inf) for peer in PEERS) / times["earlyvote"]
        gains.setdefault("pipelines" if "pipeline" in name else "trees", []).append(gain)
        shown = {
            engine: f"{taken:,.0f}" + (f" ({changed:.1%})" if changed else "")
            for engine, (taken, changed) in r["from C"].items()
        }
        cells = [shown.get(engine, "") for engine in [*PEERS, "earlyvote"]]
        from_c_rows.append(
            [name, *cells, f"{gain:.1f}x", f"{r['changed']:.2%}", f"{r['accuracy']:.1%}"]
        )
        python_rows.append(
            [
                name,
                f"{r['package, batch'] / r['predictor, batch']:.2f}x",
                f"{1e6 * r['package, one']:.1f} / {1e6 * r['predictor, one']:.1f}",
                *(f"{r[key]:.0f}" for key in ("start", "memory")),
                *(f"{r[key]:.1f}" for key in ("size", "export")),
            ]
        )
    means = ", ".join(f"{geometric_mean(own):.1f}x for {kind}" for kind, own in gains.items())
    header = ["model", "batch, over the predictor's time", "µs a request: package / predictor"]
    return [
        f"Nanoseconds for one label from C, with any disagreement. Geometric means: {means}.",
        report.table(
            ["model", *PEERS, "earlyvote", "speed-up", "changed", "accuracy"], from_c_rows
        ),
        report.table([*header, "ms to answer", "MiB", "library, MB", "s to export"], python_rows),
    ]


def main() -> None:
    parser = data.make_parser(__doc__, SETS)
    parser.add_argument("--lleaves", type=Path, metavar="PYTHON")
    parser.add_argument("--onnxruntime", type=Path, metavar="PREFIX")
    parser.add_argument("--compile-up-to", type=int, default=300_000, metavar="NODES")
    parser.add_argument("--rounds", type=int, default=3)
    given, results = parser.parse_args(), {}
    for case in cases(given):
        with tempfile.TemporaryDirectory() as work:
            results[case.name] = measure(case, given, Path(work))
    with tempfile.TemporaryDirectory() as work:
        large = large_forest(given, Path(work))
    machine = f"Measured on {report.describe_machine('lightgbm', 'tl2cgen', 'timber-compiler')}."
    report.publish(given.out, "export", [machine, *summarise(results), large])


if __name__ == "__main__":
    main()
