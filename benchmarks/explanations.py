"""Time SHAP values against each library's own, shap, FastTreeSHAP, Woodelf and oneDAL.

All run on one thread. A time for a batch includes set-up, which for earlyvote is `accelerate`.
A slow peer is timed on two smaller batches, and the line through those gives its time.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import NamedTuple

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier, XGBRegressor

import earlyvote as ev
from benchmarks import data, report
from benchmarks.peers.explainers import PEERS, own_on_ready_rows
from benchmarks.timing import median_seconds, one_by_one
from earlyvote.support.jit.background import waiting_for_kernels

SETS = ["magic", "adult", "housing", "flights", "satellite"]
LIBRARIES = ["lightgbm", "xgboost", "catboost", "sklearn"]
TABLES = ["batch", "dict", "forest", "background"]
PEER_ROWS = {
    "batch": {"own": 500, "shap": 500, "fasttreeshap": 2000, "woodelf": 20_000, "onedal": 2000},
    "forest": {"shap": 12},
    "background": {"own": 20, "shap": 20, "woodelf": 20_000},
}
"""The most rows that each peer is timed on. CatBoost's own path-dependent values get them all."""
N_REQUESTS, N_COMPARED, MOST_DIFFERENCE = 50, 2, 1e-4
PACKAGES = "lightgbm xgboost xgboost-cpu catboost shap fasttreeshap woodelf-explainer daal"


class Case(NamedTuple):
    name: str
    model: object
    rows: pd.DataFrame
    background: pd.DataFrame


def make_model(library: str, n_classes: int, n_trees: int):
    """``n_classes`` is 0 for a regressor. Where a round has a tree for each class, all count."""
    n_rounds, kind = max(n_trees // (n_classes if n_classes > 2 else 1), 1), int(n_classes > 0)
    if library == "forest":
        forest = (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier)[kind]
        return forest(max(n_trees // 3, 1), min_samples_leaf=5, random_state=0)
    if library == "lightgbm":
        return (LGBMRegressor, LGBMClassifier)[kind](n_estimators=n_rounds, n_jobs=1, verbose=-1)
    if library == "xgboost":
        options = {"n_estimators": n_rounds, "learning_rate": 0.1, "n_jobs": 1}
        return (XGBRegressor, XGBClassifier)[kind](**options)
    if library == "catboost":
        options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        return (CatBoostRegressor, CatBoostClassifier)[kind](iterations=n_trees, **options)
    histogram = ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier
    return histogram[kind](max_iter=n_rounds, early_stopping=False)


def load_case(name: str, library: str, given) -> Case:
    """Categories become numbers, which every peer accepts."""
    task = data.load_amounts(name, given.data_dir)
    X = data.as_numbers(task.frame)
    if library == "forest":
        X = np.where(np.isnan(X), np.nanmedian(X, axis=0), X)
    X = pd.DataFrame(X, columns=[f"column{place}" for place in range(X.shape[1])])
    train, drawn = task.split(given.rows)
    n_classes = 0 if name in ("housing", "flights") else int(task.y.max()) + 1
    model = make_model(library, n_classes, given.trees)
    fitted = data.fit_once(model, X.iloc[train], task, train, given.out / "explanations")
    background = np.random.default_rng(0).permutation(train)[: given.background_rows]
    tables = (X.iloc[rows].reset_index(drop=True) for rows in (drawn, background))
    return Case(f"{name}, {library}", fitted, *tables)


def timed(call: Callable[[], np.ndarray], given) -> tuple[float, np.ndarray]:
    """Return the median seconds of up to ``--rounds`` calls, and the result."""
    taken = []
    while len(taken) < given.rounds and sum(taken) < given.patience:
        began = time.perf_counter()
        result = call()
        taken.append(time.perf_counter() - began)
    return statistics.median(taken), result


def time_peer(explain: Callable, X: pd.DataFrame, n_timed: int, given) -> tuple[float, np.ndarray]:
    seconds, values = timed(partial(explain, X[:n_timed]), given)
    if n_timed < len(X):
        n_few = max(n_timed // 20, 1)
        per_row = (seconds - timed(partial(explain, X[:n_few]), given)[0]) / (n_timed - n_few)
        seconds += max(per_row, 0) * (len(X) - n_timed)
    return seconds, values


def differs(found: np.ndarray, ours: np.ndarray) -> bool:
    found, ours = np.atleast_3d(found[:N_COMPARED]), np.atleast_3d(ours[:N_COMPARED])
    if ours.shape[2] == 1:  # A peer may explain both classes.
        found = found[:, :, -1:]
    return found.shape != ours.shape or abs(found - ours).max() > MOST_DIFFERENCE * np.ptp(ours)


def measure_batch(table: str, case: Case, given, notes: dict[str, None]) -> dict[str, float]:
    """Return the microseconds for each row. A peer that fails or differs is left out, in a note."""
    X = case.rows[: given.forest_rows] if table == "forest" else case.rows
    background = case.background if table == "background" else None

    def ours(rows: pd.DataFrame) -> np.ndarray:
        return ev.accelerate(case.model, n_jobs=1).explain(rows, background).values

    def theirs(peer: str, rows: pd.DataFrame) -> np.ndarray | None:
        explain = PEERS[peer](case.model, background)
        return explain and explain(rows)

    ours(X[:20])  # The kernels are compiled once for a machine.
    seconds, expected = timed(partial(ours, X), given)
    found = {"earlyvote": seconds}
    for peer in (peer for peer in given.peers if peer in PEER_ROWS[table]):
        is_quick = (table, peer) == ("batch", "own") and case.name.endswith("catboost")
        n_timed = max(round(PEER_ROWS[table][peer] * given.peer_rows), N_COMPARED)
        n_timed = len(X) if is_quick else min(n_timed, len(X))
        try:
            if PEERS[peer](case.model, background) is None:  # This also imports it, untimed.
                continue
            seconds, values = time_peer(partial(theirs, peer), X, n_timed, given)
        except Exception as error:  # A peer may be absent, or refuse the model in any way.
            notes[f"{peer} has a blank where it raised {error!r:.100}"] = None
            continue
        if differs(values, expected):
            notes[f"{peer} gave other values for {case.name}, and is left out."] = None
            continue
        found[peer] = seconds
        if n_timed < len(X):
            notes[f"{peer} was timed on {n_timed:,} rows at most, and extrapolated."] = None
    return {key: seconds * 1e6 / len(X) for key, seconds in found.items()}


def measure_dict(case: Case, given) -> dict[str, float]:
    """Return the microseconds for one row. scikit-learn has no contributions, so shap stands in."""
    fast, rows = ev.accelerate(case.model, n_jobs=1), case.rows[:N_REQUESTS]
    calls = {
        "earlyvote": one_by_one(lambda row: fast.explain(row).top(3)[0], rows.to_dict("records"))
    }
    if own := own_on_ready_rows(case.model):
        peer, (prepare, explain) = "own", own
    else:
        peer, prepare, explain = "shap", np.asarray, PEERS["shap"](case.model, None)
    calls[peer] = one_by_one(explain, [prepare(rows[i : i + 1]) for i in range(len(rows))])
    for call in calls.values():
        call()
    times = median_seconds(calls, given.rounds, case.name, turn=0.1, rest=0)
    return {key: seconds * 1e6 for key, seconds in times.items()}


def summarise(title: str, results: dict[str, dict[str, float]]) -> str:
    """Give each case's microseconds and gains, and the gains' geometric means by library."""
    engines = [key for key in ("earlyvote", *PEERS) if any(key in r for r in results.values())]
    gains: dict[str, list[list[float]]] = {}
    lines = []
    for name, result in results.items():
        others = [seconds for key, seconds in result.items() if key != "earlyvote"]
        both = np.array([min(others, default=np.nan), result.get("own", np.nan)])
        gains.setdefault(name.split(", ")[1], []).append(both := both / result["earlyvote"])
        cells = [f"{result[key]:,.1f}" if key in result else "" for key in engines]
        lines.append([name, *_ratios(both), *cells])
    gains |= {"all": [both for own in gains.values() for both in own]} if len(gains) > 1 else {}
    for library, own in gains.items():
        means = _ratios(np.exp(np.log(own).mean(axis=0)))
        lines.append([f"geometric mean, {library}", *means, *[""] * len(engines)])
    return report.table([title, "over the fastest peer", "over its own library", *engines], lines)


def _ratios(gains: np.ndarray) -> list[str]:
    return ["" if np.isnan(gain) else f"{gain:.1f}x" for gain in gains]


def installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def main() -> None:
    parser = data.make_parser(__doc__, SETS)
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument("--libraries", nargs="+", default=LIBRARIES, choices=LIBRARIES)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--trees", type=int, default=300, help="a forest has a third as many")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--forest-rows", type=int, default=2000)
    parser.add_argument("--background-rows", type=int, default=1000)
    parser.add_argument("--peer-rows", type=float, default=1, help=f"a factor on {PEER_ROWS}")
    parser.add_argument("--rounds", type=int, default=3, help="0 only fits the models")
    parser.add_argument(
        "--patience", type=float, default=1.5, help="seconds, after which no round starts"
    )
    given = parser.parse_args()
    titles = {
        "batch": f"{given.rows:,} rows",
        "dict": "one dict to three reasons",
        "forest": f"a forest with leaves of 5, {given.forest_rows:,} rows",
        "background": f"{given.rows:,} rows against {given.background_rows:,}",
    }
    machine = report.describe_machine(*filter(installed, PACKAGES.split()))
    sections = [f"Measured on {machine}. Each engine's figure is microseconds for a row."]
    with threadpool_limits(1), waiting_for_kernels(), warnings.catch_warnings(action="ignore"):
        for table in given.tables:
            results, notes = {}, dict[str, None]()
            for library in ["forest"] if table == "forest" else given.libraries:
                for case in (load_case(name, library, given) for name in given.sets):
                    if given.rounds and table == "dict":
                        results[case.name] = measure_dict(case, given)
                    elif given.rounds:
                        results[case.name] = measure_batch(table, case, given, notes)
                    print(table, case.name, results.get(case.name, "is fitted"), flush=True)
            sections += [summarise(titles[table], results), "\n".join(f"- {n}" for n in notes)]
    report.publish(given.out, "explanations", filter(None, sections))


if __name__ == "__main__":
    main()
