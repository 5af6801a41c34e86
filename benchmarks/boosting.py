"""Time LightGBM and XGBoost classifiers against peers, and against retraining with CatBoost."""

import time
from functools import partial
from statistics import geometric_mean

import numpy as np
from catboost import CatBoostClassifier, Pool
from lightgbm import LGBMClassifier
from xgboost import XGBClassifier

import earlyvote as ev
from benchmarks import data, report
from benchmarks.peers.libraries import early_stopping
from benchmarks.peers.trees import PEERS, TreePeers, add_options
from benchmarks.timing import median_seconds

SETS = ["magic", "adult", "satellite", "letter", "covertype-sample"]
LIBRARIES = {"LightGBM": partial(LGBMClassifier, verbose=-1), "XGBoost": XGBClassifier}
EARLY, OURS = "pred_early_stop", ["exact", "calibrated"]
DEPTHS = {"LightGBM": 5, "XGBoost": 6}  # CatBoost depths that match each library's tree size.
BUDGET = 0.005


def model_for(library: str, split: data.Split, given, **settings):
    settings = {"n_estimators": 300 if split.y_train.max() == 1 else 100, **settings}
    return data.fitted(LIBRARIES[library](n_jobs=1, **settings), *split[::2], given.out)


def measure(name: str, library: str, split: data.Split, given) -> dict:
    model, size = model_for(library, split, given), min(len(split.y_test) // 2, 10_000)
    unseen = split._replace(X_test=split.X_test[size:], y_test=split.y_test[size:])
    X, y = data.draw_rows(unseen, given.rows)
    exact = ev.accelerate(model, n_jobs=1)
    exact.predict(X), exact.predict(X[:1])  # Compile first, so that it is not timed.
    began = time.perf_counter()
    fast = ev.accelerate(
        model, n_jobs=1, max_disagreement=BUDGET, calibration=split.X_test[:size], per_class=False
    )
    calibrating = time.perf_counter() - began
    engines = TreePeers(model, split[::2], given).giving("labels")
    engines |= {"exact": exact.predict, "calibrated": fast.predict}
    if library == "LightGBM":
        rows = unseen.X_test[: given.rows]
        ours = np.mean(fast.predict(rows) != exact.predict(rows))
        engines[EARLY] = early_stopping(model, rows, ours)
    labels = {key: predict(X) for key, predict in engines.items()}
    calls = {key: partial(engines[key], X) for key in engines}

    settings = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    rival = CatBoostClassifier(model.n_estimators, depth=DEPTHS[library], **settings)
    rival = data.fitted(rival, *split[::2], given.out)
    calls["CatBoost"] = partial(rival.predict_proba, Pool(X), thread_count=1)
    calls["probabilities"], calls["reading"] = partial(exact.predict_proba, X), X.max
    calls["probabilities"]()
    seconds = median_seconds(calls, given.rounds, name, rest=0, peers=PEERS)
    nanoseconds = {key: value * 1e9 / given.rows for key, value in seconds.items()}
    fastest = min(nanoseconds.get(peer, np.inf) for peer in PEERS)
    return {
        "nanoseconds": nanoseconds,
        "exact": fastest / nanoseconds["exact"],
        "calibrated": min(fastest, nanoseconds.get(EARLY, np.inf)) / nanoseconds["calibrated"],
        "retrained": nanoseconds["CatBoost"] / nanoseconds["probabilities"],
        "disagreement": {key: np.mean(own != labels["own library"]) for key, own in labels.items()},
        "accuracy": {key: np.mean(own == y) for key, own in labels.items()},
        "rival's accuracy": np.mean(rival.predict(X).ravel() == y),
        "rounds": f"{fast.decide(X).n_members.mean():.0f} of {fast.rule_.n_members}",
        "seconds": f"{calibrating:.1f} ({size:,} rows)",
    }


def summarise(results: dict[str, dict]) -> list[str]:
    def mean(key: str) -> str:
        return f"{geometric_mean(r[key] for r in results.values()):.1f}x"

    def cell(result: dict, engine: str) -> str:
        if engine not in result["nanoseconds"]:
            return ""
        changed = result["disagreement"].get(engine, 0) * (engine not in OURS)
        return f"{result['nanoseconds'][engine]:.0f}" + (f" ({changed:.2%})" if changed else "")

    gains = [
        [
            name,
            *(f"{r[rule]:.1f}x" for rule in OURS),
            r["rounds"],
            " / ".join(f"{r['disagreement'][rule]:.2%}" for rule in OURS),
            " / ".join(f"{r['accuracy'][rule]:.2%}" for rule in OURS),
            r["seconds"],
        ]
        for name, r in results.items()
    ]
    gains.append(["geometric mean", *map(mean, OURS), *[""] * 4])
    engines = [*(peer for peer in PEERS if peer != "YDF"), EARLY, *OURS]
    times = [[name, *(cell(r, e) for e in engines)] for name, r in results.items()]
    columns = ["rounds, calibrated", "disagreement", "accuracy", "seconds to calibrate"]
    rivals = [
        [
            name,
            f"{r['retrained']:.1f}x",
            f"{cell(r, 'CatBoost')} / {cell(r, 'probabilities')}",
            " / ".join(f"{a:.2%}" for a in (r["rival's accuracy"], r["accuracy"]["exact"])),
            f"{r['nanoseconds']['reading']:.1f}",
            f"{r['nanoseconds']['calibrated'] / r['nanoseconds']['reading']:.0f}x",
        ]
        for name, r in results.items()
    ]
    rivals.append(["geometric mean", mean("retrained"), *[""] * 4])
    about = "ns a row, CatBoost / ours", "accuracy", "ns to read a row", "calibrated, over that"
    return [
        "Speed-up over the fastest peer. Paired figures are exact / calibrated:",
        report.table(["model", *OURS, *columns], gains),
        "Nanoseconds per row, with a peer's disagreement where it has any:",
        report.table(["model", *engines], times),
        "Our probabilities beside a retrained CatBoost's, and the time to read the rows once:",
        report.table(["model", "speed-up", *about], rivals),
    ]


def main() -> None:
    parser = data.make_parser(__doc__, SETS)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    add_options(parser, 300_000)
    given, results = parser.parse_args(), {}
    for name in given.sets:
        split = data.split_numbers(name, given.data_dir)
        for library in LIBRARIES:
            results[f"{name}, {library}"] = measure(name, library, split, given)
    peers = "catboost", "lightgbm", "onnxruntime", "scikit-learn-intelex", "tl2cgen"
    sections = [f"Measured on {report.describe_machine(*peers)}.", *summarise(results)]
    report.publish(given.out, "boosting", sections)


if __name__ == "__main__":
    main()
