"""Time LightGBM and XGBoost models on their own libraries, three other engines and earlyvote."""

import time
from functools import partial
from statistics import geometric_mean

import numpy as np
from lightgbm import LGBMClassifier
from xgboost import XGBClassifier

import earlyvote as ev
from benchmarks import data, report
from benchmarks.peers import boosting_libraries, onedal, onnx_runtime, tl2cgen_library
from benchmarks.timing import median_seconds

SETS = ["magic", "adult", "satellite", "letter", "covertype-sample"]
LIBRARIES = {"LightGBM": partial(LGBMClassifier, verbose=-1), "XGBoost": XGBClassifier}
PEERS = ["own library", "ONNX Runtime", "oneDAL", "TL2cgen"]
EARLY, OURS = "pred_early_stop", ["exact", "calibrated"]
BUDGET = 0.005


def measure(name: str, model, split: data.Split, given) -> dict:
    model.fit(split.X_train, split.y_train)
    size = min(len(split.y_test) // 2, 10_000)
    unseen = split._replace(X_test=split.X_test[size:], y_test=split.y_test[size:])
    X, y = data.draw_rows(unseen, given.rows)
    exact = ev.accelerate(model, n_jobs=1)
    exact.predict(X), exact.predict(X[:1])  # Compiling is no part of calibrating.
    began = time.perf_counter()
    fast = ev.accelerate(model, n_jobs=1, max_disagreement=BUDGET, calibration=split.X_test[:size])
    calibrating = time.perf_counter() - began
    library, compiling = tl2cgen_library.compile_model(model, given.out / "compiled")
    engines = {
        "own library": boosting_libraries.own(model),
        "ONNX Runtime": onnx_runtime.predictor(onnx_runtime.convert(model), 1),
        "oneDAL": onedal.boosted(model),
        "TL2cgen": tl2cgen_library.predictor(library, 1),
        "exact": exact.predict,
        "calibrated": fast.predict,
    }
    if isinstance(model, LGBMClassifier):
        rows = unseen.X_test[: given.rows]
        ours = np.mean(fast.predict(rows) != exact.predict(rows))
        engines[EARLY] = boosting_libraries.early_stopping(model, rows, ours)
    labels = {key: predict(X) for key, predict in engines.items()}
    seconds = median_seconds({key: partial(engines[key], X) for key in engines}, given.rounds, name)
    nanoseconds = {key: value * 1e9 / given.rows for key, value in seconds.items()}
    fastest = min(nanoseconds[peer] for peer in PEERS)
    return {
        "nanoseconds": nanoseconds,
        "exact": fastest / nanoseconds["exact"],
        "calibrated": min(fastest, nanoseconds.get(EARLY, np.inf)) / nanoseconds["calibrated"],
        "disagreement": {key: np.mean(own != labels["own library"]) for key, own in labels.items()},
        "accuracy": {key: np.mean(own == y) for key, own in labels.items()},
        "rounds": f"{fast.decide(X).n_members.mean():.0f} of {fast.rule_.n_members}",
        "seconds": [f"{calibrating:.1f} ({size:,} rows)", f"{compiling:.0f}"],
    }


def summarise(results: dict[str, dict]) -> list[str]:
    gains = [
        [
            name,
            *(f"{r[rule]:.1f}x" for rule in OURS),
            r["rounds"],
            " / ".join(f"{r['disagreement'][rule]:.2%}" for rule in OURS),
            " / ".join(f"{r['accuracy'][rule]:.2%}" for rule in OURS),
            r["seconds"][0],
        ]
        for name, r in results.items()
    ]
    means = (geometric_mean(r[rule] for r in results.values()) for rule in OURS)
    gains.append(["geometric mean", *(f"{mean:.1f}x" for mean in means), *[""] * 4])

    def cell(result: dict, engine: str) -> str:
        if engine not in result["nanoseconds"]:
            return ""
        changed = result["disagreement"][engine] * (engine not in OURS)
        return f"{result['nanoseconds'][engine]:.0f}" + (f" ({changed:.2%})" if changed else "")

    engines = [*PEERS, EARLY, *OURS]
    times = [[name, *(cell(r, e) for e in engines), r["seconds"][1]] for name, r in results.items()]
    columns = ["rounds, calibrated", "disagreement", "accuracy", "seconds to calibrate"]
    return [
        "Speed-up over the fastest peer. Paired figures are exact / calibrated:",
        report.table(["model", *OURS, *columns], gains),
        "Nanoseconds per row, with a peer's disagreement where it has any:",
        report.table(["model", *engines, "TL2cgen's processor seconds to compile"], times),
    ]


def main() -> None:
    parser = data.make_parser(__doc__, SETS)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    given, results = parser.parse_args(), {}
    for name in given.sets:
        split = data.split_numbers(name, given.data_dir)
        for library, make in LIBRARIES.items():
            model = make(n_estimators=300 if split.y_train.max() == 1 else 100, n_jobs=1)
            results[f"{name}, {library}"] = measure(name, model, split, given)
    peers = "lightgbm", "onnxruntime", "scikit-learn-intelex", "tl2cgen"
    sections = [f"Measured on {report.describe_machine(*peers)}.", *summarise(results)]
    report.publish(given.out, "boosting", sections)


if __name__ == "__main__":
    main()
