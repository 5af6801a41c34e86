"""Time boosted classifiers with large trees, thousands of categories, and small batches."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import earlyvote as ev
from benchmarks import data, generated, report
from benchmarks.boosting import LIBRARIES, model_for
from benchmarks.peers.trees import TreePeers, add_options
from benchmarks.timing import median_seconds, one_by_one

ANSWERS = {"labels": "predict", "probabilities": "predict_proba"}
_LEAFY = {"n_estimators": 100, "min_child_samples": 5}
LARGE = [
    *(("XGBoost", {"n_estimators": 500, "max_depth": depth}) for depth in (8, 10, 12)),
    *(("LightGBM", {**_LEAFY, "num_leaves": leaves}) for leaves in (256, 1024)),
]
CATEGORIES = [100, 10_000]
BATCHES = [1, 4, 16, 64, 256, 1024]
SMALL = list(itertools.product(["adult", "satellite"], LIBRARIES))


def describe(library: str, settings: dict) -> str:
    if "num_leaves" in settings:
        return f"{library}, {settings['num_leaves']:,} leaves"
    return f"{library}, depth {settings['max_depth']}"


def on_batch(name: str, model, peers: TreePeers, X, codes, y, given) -> list[str]:
    """Time one batch. earlyvote and the model's own library get X; other peers get ``codes``.

    A peer that changes 1% of the labels or more has misread the model, and is left out.
    """
    fast, cells = ev.accelerate(model, n_jobs=1), []
    wanted = model.predict(X)
    trials = {
        key: partial(predict, (X if key == "own library" else codes)[:2000])
        for key, predict in peers.giving("labels").items()
    }
    agreeing = {key: run for key, run in trials.items() if np.mean(run() != wanted[:2000]) < 0.01}
    # With thousands of categories, a peer that is far behind takes minutes on all the rows.
    tried = median_seconds(agreeing, 1, name, turn=0.05, rest=0)
    rivals = [key for key in tried if key == "own library" or tried[key] < 5 * min(tried.values())]
    for answer, method in ANSWERS.items():
        engines = peers.giving(answer)
        calls = {k: partial(engines[k], X if k == "own library" else codes) for k in rivals}
        calls["ours"] = partial(getattr(fast, method), X)
        calls["ours"]()
        seconds = median_seconds(calls, given.rounds, name, turn=0.05, rest=0)
        ours, peer = seconds.pop("ours"), min(seconds, key=seconds.get)
        cells += [f"{seconds[peer] / ours:.1f}x", f"{ours * 1e9 / len(y):.0f}"]
    rival, changed = f"{peer}: {seconds[peer] * 1e9 / len(y):.0f}", fast.predict(X) != wanted
    return [name, *cells, rival, f"{changed.mean():.2%}", f"{np.mean(wanted == y):.1%}"]


def large_trees(given) -> Iterator[list[str]]:
    split = data.split_numbers("adult", given.data_dir)
    X, y = data.draw_rows(split, 20_000)
    for library, settings in LARGE:
        model = model_for(library, split, given, **settings)
        peers = TreePeers(model, split[::2], given)
        yield on_batch(describe(library, settings), model, peers, X, X, y, given)


def many_categories(given) -> Iterator[list[str]]:
    for library, make in LIBRARIES.items():
        for count in CATEGORIES:
            frame, y = generated.shops(200_000, count, np.random.default_rng(0))
            codes = data.as_numbers(frame)
            options = {"enable_categorical": True} if library == "XGBoost" else {}
            model = data.fitted(make(n_jobs=1, **options), frame[::2], y[::2], given.out)
            peers = TreePeers(model, (codes[::2], y[::2]), given)
            name, rows = f"{library}, {count:,} categories", frame[1::2].copy()
            yield on_batch(name, model, peers, rows, codes[1::2].copy(), y[1::2], given)


def small_batches(given) -> Iterator[list[str]]:
    for name, library in SMALL:
        split = data.split_numbers(name, given.data_dir)
        model, X = model_for(library, split, given), data.draw_rows(split, 8192)[0]
        peers, fast = TreePeers(model, split[::2], given), ev.accelerate(model, n_jobs=1)
        for answer, method in ANSWERS.items():
            engines, cells = {**peers.giving(answer), "ours": getattr(fast, method)}, []
            for size in BATCHES:
                calls = {k: one_by_one(engines[k], np.split(X, len(X) // size)) for k in engines}
                calls["ours"]()
                seconds = median_seconds(calls, given.rounds, name, turn=0.015, rest=0)
                ours = seconds.pop("ours")
                cells.append(f"{min(seconds.values()) / ours:.1f}x ({ours * 1e6:.1f})")
            yield [f"{name}, {library}: {answer}", *cells]


def main() -> None:
    header = ["labels", "ns a row", "probabilities", "ns a row", "their fastest peer"]
    header += ["changed", "accuracy"]
    parts = {
        "trees": (large_trees, ["adult", *header]),
        "categories": (many_categories, ["shops", *header]),
        "batches": (small_batches, ["rows: speed-up (µs)", *(f"{n:,}" for n in BATCHES)]),
    }
    parser = data.make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    add_options(parser, 300_000)
    given = parser.parse_args()
    tables = [report.table(parts[part][1], parts[part][0](given)) for part in given.parts]
    report.publish(given.out, "sizes", [f"Measured on {report.describe_machine()}.", *tables])


if __name__ == "__main__":
    main()
