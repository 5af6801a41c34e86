"""Time regressors, rankers, isolation forests and CatBoost against peers, with every tree."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import numpy as np
from catboost import CatBoostClassifier, CatBoostRegressor, Pool
from lightgbm import LGBMRanker, LGBMRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, IsolationForest, RandomForestRegressor
from threadpoolctl import threadpool_limits
from xgboost import XGBRanker, XGBRegressor

import earlyvote as ev
from benchmarks import data, report
from benchmarks.peers.trees import PEERS, TreePeers, add_options
from benchmarks.timing import median_seconds, one_by_one
from earlyvote.calibration.audit import differing_rows

N_ROWS, N_REQUESTS, BUDGET = 100_000, 200, 0.005
CLASSIFICATION = ["magic", "adult", "satellite"]
_LIGHTGBM = {"n_estimators": 300, "n_jobs": 1, "verbose": -1}
_XGBOOST = {"n_estimators": 300, "n_jobs": 1, "learning_rate": 0.1}
_CATBOOST = {"iterations": 500, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
_FOREST = partial(RandomForestRegressor, random_state=0)
GROUPS = {
    "boosted": {
        "LightGBM": LGBMRegressor(**_LIGHTGBM),
        "XGBoost": XGBRegressor(**_XGBOOST),
        "histogram": HistGradientBoostingRegressor(max_iter=300, early_stopping=False),
        "LightGBM ranker": LGBMRanker(**_LIGHTGBM),
        "XGBoost ranker": XGBRanker(**_XGBOOST),
    },
    "leaves of 5": {"forest": _FOREST(min_samples_leaf=5)},
    "fully grown": {"forest": _FOREST()},
    "isolation": {"IsolationForest": IsolationForest(random_state=0)},
}


def compare(name: str, batches: dict, requests: dict, truth, given) -> dict:
    """Time the engines. ``batches`` holds calls on all rows, and ``requests`` calls on one row."""
    own, ours = (np.asarray(batches[key]()) for key in ("own library", "earlyvote"))
    for call in requests.values():
        call()
    batch = median_seconds(batches, given.rounds, name, rest=0, peers=PEERS)
    single = median_seconds(requests, given.rounds, name, turn=0.03, rest=0)
    peers = [key for key in batches if key != "earlyvote"]
    is_label = own.dtype.kind != "f"
    return {
        "batch": min(batch[key] for key in peers) / batch["earlyvote"],
        "single": min(single[key] for key in peers) / single["earlyvote"],
        "nanoseconds": {key: seconds * 1e9 / N_ROWS for key, seconds in batch.items()},
        "microseconds": {key: seconds * 1e6 for key, seconds in single.items()},
        "differs": f"{differing_rows(ours, own).mean():.2%}",
        "quality": "" if truth is None else quality(ours, truth, is_label),
    }


def quality(found: np.ndarray, truth: np.ndarray, is_label: bool) -> str:
    if is_label:
        return f"accuracy {np.mean(found.ravel() == truth):.1%}"
    return f"R² {1 - np.mean((found - truth) ** 2) / truth.var():.3f}"


def measure_arrays(group: str, name: str, given) -> Iterator[tuple[str, dict]]:
    task = data.load_amounts(name, given.data_dir)
    X = data.as_numbers(task.frame)
    if group != "boosted":  # Some peers' forests reject missing values.
        X = np.where(np.isnan(X), np.nanmedian(X, axis=0), X)
    train, drawn = task.split(N_ROWS)
    for label, model in GROUPS[group].items():
        if "ranker" in label and task.queries is None:
            continue
        fitted = data.fit_once(model, X[train], task, train, given.out)
        fast, rows = ev.accelerate(fitted, n_jobs=1), X[drawn]
        engines = TreePeers(fitted, (X[train], task.y[train]), given).giving("numbers")
        engines["earlyvote"] = getattr(fast, "decision_function", fast.predict)
        singles = list(rows[:N_REQUESTS, None])
        batches = {key: partial(predict, rows) for key, predict in engines.items()}
        requests = {key: one_by_one(predict, singles) for key, predict in engines.items()}
        truth = None if "ranker" in label or group == "isolation" else task.y[drawn]
        if given.rounds:
            yield f"{name}, {label}", compare(name, batches, requests, truth, given)


def measure_catboost(group: str, name: str, given) -> Iterator[tuple[str, dict]]:
    """Time CatBoost on a ready Pool, against earlyvote on the user's frame or array."""
    task, by_label = data.load_amounts(name, given.data_dir), "labels" in group
    is_classifier = name in CLASSIFICATION
    if by_label and name == "flights":
        task, is_classifier = task._replace(y=(task.y > 15).astype(int)), True
    if by_label and not is_classifier:
        return
    text = list(task.frame.select_dtypes(exclude="number"))
    for categories in [[], text][: 1 + bool(text)]:
        X = data.as_numbers(task.frame)
        if categories:
            X = task.frame.assign(**{c: task.frame[c].fillna("?") for c in text})
        pick = X.iloc.__getitem__ if categories else X.__getitem__
        train, drawn = task.split(N_ROWS)
        kind = CatBoostClassifier if is_classifier else CatBoostRegressor
        model = kind(**_CATBOOST, cat_features=tuple(categories) or None)
        fitted = data.fit_once(model, pick(train), task, train, given.out)
        options, method = {}, "predict_proba" if is_classifier and not by_label else "predict"
        if "calibrated" in group:
            held_out = np.setdiff1d(np.arange(len(task.y)), train)
            held_out = np.random.default_rng(0).permutation(held_out)
            size = min(len(held_out) // 2, 10_000)
            options = {
                "max_disagreement": BUDGET,
                "per_class": False,
                "calibration": pick(held_out[:size]),
            }
            drawn = np.resize(held_out[size:], N_ROWS)
        rows, own = pick(drawn), partial(getattr(fitted, method), thread_count=1)
        ours = getattr(ev.accelerate(fitted, n_jobs=1, **options), method)
        singles = (
            rows[:N_REQUESTS, None] if not categories else rows[:N_REQUESTS].to_dict("records")
        )
        pools = [Pool(pick(drawn[[row]]), cat_features=categories) for row in range(N_REQUESTS)]
        batches = {"own library": partial(own, Pool(rows, cat_features=categories))}
        requests = {"own library": one_by_one(own, pools)}
        others = {"earlyvote": ours}
        if not (categories or is_classifier):
            others = TreePeers(fitted, (pick(train), None), given).giving("numbers") | others
            del others["own library"]
        batches |= {key: partial(predict, rows) for key, predict in others.items()}
        requests |= {key: one_by_one(call, list(singles)) for key, call in others.items()}
        truth = None if method == "predict_proba" else task.y[drawn]
        if given.rounds:
            label = f"{name}, {'categories' if categories else 'numeric'}"
            yield label, compare(name, batches, requests, truth, given)


def summarise(group: str, results: dict[str, dict]) -> str:
    def times(result: dict, engine: str) -> str:
        if engine not in result["nanoseconds"]:
            return ""
        return f"{result['nanoseconds'][engine]:.0f} / {result['microseconds'][engine]:.1f}"

    engines = [*PEERS, "earlyvote"]
    lines = [
        [name, f"{r['batch']:.1f}x", f"{r['single']:.1f}x", r["differs"], r["quality"]]
        + [times(r, engine) for engine in engines]
        for name, r in results.items()
    ]
    means = [
        f"{geometric_mean(r[key] for r in results.values()):.1f}x" for key in ("batch", "single")
    ]
    lines.append(["geometric mean", *means, *[""] * (2 + len(engines))])
    return report.table([group, "batch", "one row", "rows that differ", "fit", *engines], lines)


def main() -> None:
    groups = [
        *GROUPS,
        "CatBoost's scores",
        "CatBoost's exact labels",
        "CatBoost's calibrated labels",
    ]
    parser = data.make_parser(__doc__, ["housing", "flights", *CLASSIFICATION])
    parser.add_argument(
        "--groups", nargs="+", type=int, default=range(len(groups)), help=str(groups)
    )
    parser.add_argument("--rounds", type=int, default=3, help="0 only fits and compiles")
    add_options(parser, 100_000)
    given = parser.parse_args()
    peers = "catboost", "lightgbm", "onnxruntime", "scikit-learn-intelex", "tl2cgen", "ydf"
    sections = [
        f"Measured on {report.describe_machine(*peers)}. Each engine's figures are nanoseconds for "
        f"each of {N_ROWS:,} rows / microseconds for one."
    ]
    with threadpool_limits(1):
        for group in (groups[number] for number in given.groups):
            measure = measure_arrays if group in GROUPS else measure_catboost
            takes_classes = group == "isolation" or group not in GROUPS
            names = [name for name in given.sets if takes_classes or name not in CLASSIFICATION]
            if results := dict(pair for name in names for pair in measure(group, name, given)):
                sections.append(summarise(group, results))
    report.publish(given.out, "regressors", sections)


if __name__ == "__main__":
    main()
