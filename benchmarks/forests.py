"""Time a random forest against its peers, in one run."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean, geometric_mean

import numpy as np
from matplotlib.figure import Figure
from sklearn.ensemble import RandomForestClassifier

import earlyvote as ev
from benchmarks import data, report
from benchmarks.peers.trees import TreePeers, add_options
from benchmarks.timing import median_seconds

SETS = ["vowel", "dna", "satellite", "magic", "letter", "covertype-sample"]
TREES = 101
PEERS = ["own library", "ONNX Runtime", "oneDAL", "TL2cgen", "YDF"]
OURS = {
    "every tree": {"confidence": 1.0, "check_every": TREES},
    "exact rule": {},
    "confidence 0.99": {"confidence": 0.99},
}
ENGINES = [*PEERS, *OURS]


@dataclass
class Result:
    nanoseconds: dict[tuple[str, int], float]
    """Per row, by engine and threads."""
    probabilities: dict[str, float]
    """Nanoseconds for a row's, on one thread."""
    on_repeats: float
    """The speed-up at confidence 0.99, on held-out rows that are drawn many times over."""
    disagreement: dict[str, float]
    accuracy: dict[str, float]
    trees: dict[str, float]

    def speed_up(self, engine: str, threads: int) -> float:
        fastest_peer = min(self.nanoseconds.get((peer, threads), np.inf) for peer in PEERS)
        return fastest_peer / self.nanoseconds[engine, threads]

    @property
    def probabilities_speed_up(self) -> float:
        fastest_peer = min(self.probabilities.get(peer, np.inf) for peer in PEERS)
        return fastest_peer / self.probabilities["every tree"]

    @property
    def scaling(self) -> float:
        return self.nanoseconds["confidence 0.99", 1] / self.nanoseconds["confidence 0.99", 2]


def forest_for(split: data.Split, given, **settings) -> RandomForestClassifier:
    forest = RandomForestClassifier(**{"n_estimators": TREES, **settings}, random_state=0)
    return data.fitted(forest, split.X_train, split.y_train, given.out)


def measure(name: str, split: data.Split, given) -> Result:
    n_rows, rounds = given.rows, given.rounds
    forest = forest_for(split, given)
    peers = TreePeers(forest, split[::2], given)
    X, real, y = data.mix_rows(split, n_rows), split.X_test, split.y_test
    engines, trees = {}, dict.fromkeys(PEERS, float(TREES))
    for threads in (1, 2):
        engines |= {
            (peer, threads): predict for peer, predict in peers.giving("labels", threads).items()
        }
        for rule, options in OURS.items():
            fast = ev.accelerate(forest, n_jobs=threads, **options)
            engines[rule, threads], trees[rule] = fast.predict, fast.decide(real).n_members.mean()

    labels = {key: predict(real) for key, predict in engines.items()}
    engines["confidence 0.99", 1](X)
    seconds = {}
    for threads in (1, 2):
        calls = {key: partial(engines[key], X) for key in engines if key[1] == threads}
        seconds |= median_seconds(calls, rounds, name, peers=[(peer, threads) for peer in PEERS])

    shares = {**peers.giving("probabilities"), "every tree": ev.accelerate(forest).predict_proba}
    shares["every tree"](X)
    rivals = sorted(peers.giving("labels"), key=lambda peer: seconds[peer, 1])[:2]
    calls = {key: partial(shares[key], X) for key in [*rivals, "every tree"]}
    taken = median_seconds(calls, rounds, name, peers=PEERS)

    repeats = data.draw_rows(split, n_rows)[0]
    calls = {key: partial(engines[key, 1], repeats) for key in [*rivals, "confidence 0.99"]}
    on_repeats = median_seconds(calls, rounds, name, peers=PEERS)

    ran = [engine for engine in ENGINES if (engine, 1) in engines]
    return Result(
        nanoseconds={key: value * 1e9 / n_rows for key, value in seconds.items()},
        probabilities={key: value * 1e9 / n_rows for key, value in taken.items()},
        on_repeats=min(on_repeats[peer] for peer in rivals) / on_repeats["confidence 0.99"],
        disagreement={e: np.mean(labels[e, 1] != labels["own library", 1]) for e in ran},
        accuracy={engine: np.mean(labels[engine, 1] == y) for engine in ran},
        trees=trees,
    )


def summarise(results: dict[str, Result]) -> list[str]:
    def by_engine(title, cell):
        rows = [
            [name, *(cell(r, e) if e in r.accuracy else "not run" for e in ENGINES)]
            for name, r in results.items()
        ]
        return f"{title}:\n\n" + report.table(["set", *ENGINES], rows)

    def line(title, figure, mean, style):
        values = [figure(result) for result in results.values()]
        return [title, *(style.format(value) for value in [*values, mean(values)])]

    ratio, share = (geometric_mean, "{:.1f}x"), (fmean, "{:.2%}")
    summary = [
        line("confidence 0.99, one thread", lambda r: r.speed_up("confidence 0.99", 1), *ratio),
        line("confidence 0.99, two threads", lambda r: r.speed_up("confidence 0.99", 2), *ratio),
        line("confidence 0.99, on repeated rows", lambda r: r.on_repeats, *ratio),
        line("its disagreement", lambda r: r.disagreement["confidence 0.99"], *share),
        line("its trees asked", lambda r: r.trees["confidence 0.99"], fmean, "{:.1f}"),
        line("exact rule, one thread", lambda r: r.speed_up("exact rule", 1), *ratio),
        line("its trees asked", lambda r: r.trees["exact rule"], fmean, "{:.1f}"),
        line("every tree, one thread", lambda r: r.speed_up("every tree", 1), *ratio),
        line("probabilities, one thread", lambda r: r.probabilities_speed_up, *ratio),
        line(
            "confidence 0.99, two threads against one",
            lambda r: r.scaling,
            geometric_mean,
            "{:.2f}x",
        ),
    ]
    return [
        "Speed-up over each set's fastest peer, on equal threads. Ratios have geometric means:",
        report.table(["", *results, "mean"], summary),
        by_engine(
            "Accuracy / disagreement with scikit-learn",
            lambda r, e: f"{r.accuracy[e]:.2%} / {r.disagreement[e]:.2%}",
        ),
        by_engine(
            "Nanoseconds per row, one thread / two",
            lambda r, e: f"{r.nanoseconds[e, 1]:.0f} / {r.nanoseconds[e, 2]:.0f}",
        ),
    ]


def plot(results: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(results))
    colours = ["0.83", "0.67", "0.52", "0.36", "0.19", "#9ecae1", "#4292c6", "#08519c"]
    for index, (engine, colour) in enumerate(zip(ENGINES, colours, strict=True)):
        speeds = [1000 / result.nanoseconds.get((engine, 1), np.inf) for result in results.values()]
        label = f"earlyvote, {engine}" if engine in OURS else engine
        axes.bar(places + (index - 3.5) * 0.11, speeds, 0.11, label=label, color=colour)
    axes.set(xticks=places, xticklabels=list(results), ylabel="million rows a second, one thread")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = data.make_parser(__doc__, SETS)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    add_options(parser, 300_000)
    given = parser.parse_args()
    results = {
        name: measure(name, data.split_numbers(name, given.data_dir), given) for name in given.sets
    }
    machine = report.describe_machine("onnxruntime", "scikit-learn-intelex", "tl2cgen", "ydf")
    report.publish(given.out, "forests", [f"Measured on {machine}.", *summarise(results)])
    report.save_figure(plot(results), given.out, "forests")


if __name__ == "__main__":
    main()
