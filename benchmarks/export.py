"""Exported libraries: latency from C beside other engines, throughput, start-up, size and time.

A peer is left out if it is not there. ``--lleaves`` is as for benchmarks.boosting, and
``--onnxruntime`` is a prefix with its C headers, such as that of conda-forge's onnxruntime-cpp.
"""

import importlib
import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import earlyvote as ev
from benchmarks import data, report, timing
from benchmarks.peers import compilers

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


def models(given):
    """Yield each model's name, the fitted model, and rows to predict."""
    n_trees, frame = 300 // given.shrink, data.load_frame("magic", given.data_dir)
    X, y = frame[0].to_numpy(float), frame[1]
    yield "LightGBM", lightgbm.LGBMClassifier(n_estimators=n_trees, verbose=-1).fit(X, y), X
    yield "forest", RandomForestClassifier(n_trees, random_state=0).fit(X[::2], y[::2]), X[1::2]
    X, y = data.load_frame("adult", given.data_dir)
    texts = {name: str for name in X if X[name].dtype.kind not in "fiub"}
    X = X.astype(dict.fromkeys(X, float) | dict.fromkeys(texts, object)).fillna("unknown")
    X.columns = [name.replace("-", "_") for name in X]
    steps = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")(X)),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")(X)),
    )
    boosted = lightgbm.LGBMClassifier(n_estimators=n_trees, verbose=-1)
    yield "pipeline", make_pipeline(steps, boosted).fit(X, y), X


def peer_files(model, X, given, work: Path) -> dict[str, Path]:
    """Return each peer's compiled or converted model, by the harness's name for that peer."""
    found = {}
    if given.onnxruntime:
        from benchmarks.peers import onnx_pipelines, onnx_runtime

        is_pipeline = isinstance(X, pd.DataFrame)
        (path := work / "model.onnx").write_bytes(
            onnx_pipelines.Session(model, X).converted
            if is_pipeline
            else onnx_runtime.convert(model, X.shape[1])
        )
        found["ONNX"] = path
    if isinstance(X, np.ndarray):
        if importlib.util.find_spec("tl2cgen") and (made := compilers.tl2cgen(model, None, given)):
            found["TL2CGEN"] = made.library
        if made := compilers.lleaves(model, None, given):
            found["LLEAVES"] = made.library
    return found


def from_c(engine: str, path: Path, X, given, work: Path) -> float:
    """Return the nanoseconds that an engine takes for one row."""
    is_named = isinstance(X, pd.DataFrame)
    rows = pd.DataFrame(X).sample(2000 // given.shrink, random_state=0)
    rows.to_csv(work / "rows.csv", header=is_named, index=False)
    options = [f"-D{engine}", *["-DNAMED"] * is_named, "-ldl"]
    if engine == "EARLYVOTE":
        options += [f"-I{path}", f"-L{path}", "-lmodel", f"-Wl,-rpath,{path}"]
    elif engine == "ONNX":
        prefix = given.onnxruntime.resolve()
        headers, libraries = next(prefix.rglob("onnxruntime_c_api.h")).parent, prefix / "lib"
        options += [f"-I{headers}", f"-L{libraries}", "-lonnxruntime", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["cc", "-O2", _HARNESS, "-o", work / "from_c", *options], check=True)
    return float(
        subprocess.check_output([work / "from_c", path, work / "rows.csv", str(X.shape[1])])
    )


def measure(name: str, model, X, given, work: Path) -> list[tuple[str, str]]:
    fast, folder = ev.accelerate(model, n_jobs=1), work / "model"
    fast.export(folder)  # This warms the cache.
    began = time.perf_counter()
    fast.export(folder)
    facts = [("seconds to export", f"{time.perf_counter() - began:.1f}")]
    facts.append(("library, MB", f"{(folder / 'libmodel.so').stat().st_size / 1e6:.2f}"))
    for engine, path in {"EARLYVOTE": folder, **peer_files(model, X, given, work)}.items():
        facts.append(
            (f"one row from C, ns: {engine}", f"{from_c(engine, path, X, given, work):.0f}")
        )

    sys.modules.pop("model", None)
    sys.path.insert(0, str(work))
    package, batch = importlib.import_module("model"), X
    if isinstance(X, pd.DataFrame):
        import pyarrow

        requests, batch = X[:500].to_dict("records"), pyarrow.table(X)
    else:
        requests = [[row] for row in X[:500].tolist()]
    assert list(package.predict(batch)) == list(fast.predict(batch))
    calls = {}
    for who, predict in (("package", package.predict), ("predictor", fast.predict)):
        calls[f"one request in Python, µs: {who}"] = timing.one_by_one(predict, requests)
        calls[f"{len(X):,} rows, µs: {who}"] = timing.one_by_one(predict, [batch])
    for call in calls.values():
        call()
    seconds = timing.median_seconds(calls, max(5 // given.shrink, 1), name)
    facts += [(label, f"{1e6 * seconds[label]:.1f}") for label in sorted(calls)]

    start = [sys.executable, "-S", "-c", _START.format(row=requests[0])]
    milliseconds, memory = map(float, subprocess.check_output(start, cwd=work).split())
    return [*facts, ("import to answer, ms", f"{milliseconds:.0f}"), ("peak MiB", f"{memory:.0f}")]


def main() -> None:
    parser = data.make_parser(__doc__)
    parser.add_argument("--lleaves", type=Path, metavar="PYTHON")
    parser.add_argument("--onnxruntime", type=Path, metavar="PREFIX")
    parser.add_argument("--compile-up-to", type=int, default=200_000, metavar="NODES")
    parser.add_argument("--shrink", type=int, default=1, help="divide the work, for a trial run")
    given, sections = parser.parse_args(), [report.describe_machine("lightgbm")]
    for name, model, X in models(given):
        with tempfile.TemporaryDirectory() as work:
            facts = measure(name, model, X, given, Path(work))
        sections += [f"## {name}", report.table(["", "measured"], facts)]
    report.publish(given.out, "export", sections)


if __name__ == "__main__":
    main()
