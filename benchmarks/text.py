"""Time a first stage for text beside three transformers, and beside their int8 copies."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from threadpoolctl import threadpool_limits

import earlyvote
from benchmarks import data, report, text_models
from benchmarks.text_models import Original, Texts
from benchmarks.timing import median_seconds
from earlyvote.importers.dispatch import ListOptions
from earlyvote.importers.foreign import read_foreign
from earlyvote.runtime.cascade.original import OpaqueEngine
from earlyvote.training.distillation.answers import ask_once

PARTS = ["time", "function", "online"]
BUDGET, PER_CLASS = 0.02, (False, "auto")
BATCH_SIZES, SWEPT_TEXTS = (8, 32, 128), 256
SENTIMENT_CALIBRATION, SENTIMENT_TIMED = 5000, 500
EMBEDDINGS = {"none": None, "DistilBERT's": text_models.SENTIMENT, "MiniLM's": text_models.MINILM}
STREAM_BATCH, STEADY, BEFORE, AFTER, WINDOW = 100, 150_000, 70_000, 50_000, 10_000


class Case(NamedTuple):
    model: str
    data_set: str
    original: Original
    texts: Texts
    folder: Path

    @property
    def answers(self) -> Path:
        return self.folder / "answers.db"


def make_cases(sets: list[str], data_dir: Path, cache: Path) -> Iterator[Case]:
    makers = {"minilm": text_models.minilm_with_head, "tuned": text_models.fine_tuned}
    for model, make in makers.items():
        for name in sets:
            texts, folder = text_models.split_texts(name, data_dir), cache / f"{model}-{name}"
            yield Case(model, name, make(texts, folder), texts, folder)
    texts, folder = text_models.split_texts(sets[0], data_dir), cache / f"sentiment-{sets[0]}"
    texts = texts._replace(
        calibration=texts.calibration[:SENTIMENT_CALIBRATION],
        held_out=texts.held_out[:SENTIMENT_TIMED],
        held_out_labels=None,  # The texts have no true sentiment.
    )
    folder.mkdir(parents=True, exist_ok=True)
    yield Case("sentiment", sets[0], text_models.sentiment(), texts, folder)


def best_batch_size(predict: Callable, texts: list[str], rounds: int) -> int:
    calls = {size: partial(predict, texts[:SWEPT_TEXTS], size) for size in BATCH_SIZES}
    predict(texts[:8], 8)
    seconds = median_seconds(calls, min(rounds, 1), "batch sizes", rest=0.0)
    return min(seconds, key=seconds.get) if rounds else BATCH_SIZES[1]


def accuracy(labels: np.ndarray, texts: Texts) -> str:
    truth = texts.held_out_labels
    return "" if truth is None else f"{np.mean(labels.astype(int) == truth):.1%}"


def compare(case: Case, rounds: int) -> tuple[list[list[str]], list[float]]:
    """Return the rows of the table, and the speed-ups of int8 and of each stage."""
    X, own = case.texts.held_out, partial(text_models.predict, case.original)
    int8, size = text_models.int8_copy(case.original, case.folder), best_batch_size(own, X, rounds)
    int8_size = best_batch_size(int8, X, rounds)
    calls = {
        f"original, batches of {size}": partial(own, X, size),
        f"int8 ONNX Runtime, batches of {int8_size}": partial(int8, X, int8_size),
    }
    passed = ["", ""]
    for per_class in PER_CLASS:
        fast = earlyvote.accelerate(
            case.original,
            max_disagreement=BUDGET,
            calibration=case.texts.calibration,
            per_class=per_class,
            batch_size=size,
            answers=case.answers,
        )
        calls[f"ours, per_class={per_class!r}"] = partial(fast.predict, X)
        passed.append(f"{fast.decide(X).stage.mean():.1%}")
    labels = [call() for call in calls.values()]
    seconds = [*median_seconds(calls, rounds, "timing", rest=0.0).values()]
    gains = [seconds[0] / each for each in seconds]
    rows = [
        [
            *(f"{case.model}, {case.data_set}", name, f"{1e6 * took / len(X):,.0f}"),
            *(f"{gain:.1f}x", share, f"{np.mean(found != labels[0]):.1%}"),
            accuracy(found, case.texts),
        ]
        for name, took, gain, share, found in zip(
            calls, seconds, gains, passed, labels, strict=True
        )
    ]
    return rows, gains[1:]


def as_function(case: Case) -> tuple[Callable[[list[str]], list[int]], np.ndarray]:
    """Return a function that replays the original's labels, and shows nothing else of it."""
    texts, last = case.texts.calibration + case.texts.held_out, case.original
    engine = OpaqueEngine(read_foreign(last, ListOptions(), None, None))
    labels = engine.stage.classes[ask_once(engine, texts, case.answers, 1, lambda n: None)[0]]
    known = dict(zip(texts, labels.tolist(), strict=True))
    return lambda batch: [known[text] for text in batch], engine.stage.classes


def bare_function(case: Case) -> Iterator[list[str]]:
    (function, classes), X = as_function(case), case.texts.held_out
    for name, embedding in EMBEDDINGS.items():
        row = [case.data_set, name]
        for per_class in PER_CLASS:
            options = {"classes": classes, "per_class": per_class, "embedding": embedding}
            decision = earlyvote.accelerate(
                function, max_disagreement=BUDGET, calibration=case.texts.calibration, **options
            ).decide(X)
            changed = np.mean(decision.labels != function(X))
            row += [f"{decision.stage.mean():.1%}", f"{changed:.1%}"]
            row.append(accuracy(decision.labels, case.texts))
        yield row


def stream(case: Case) -> Iterator[list[str]]:
    """Each text comes once, so the stream is as long as the data set allows."""
    (function, classes), X = as_function(case), case.texts.calibration + case.texts.held_out
    for per_class in PER_CLASS:
        options = {"classes": classes, "per_class": per_class, "embedding": case.original[0]}
        live = earlyvote.online(function, max_disagreement=BUDGET, random_state=0, **options)
        parts = [live.decide(X[at : at + STREAM_BATCH]) for at in range(0, len(X), STREAM_BATCH)]
        asked = np.concatenate([part.stage for part in parts])
        changed = np.concatenate([part.labels for part in parts]) != function(X)
        highest = np.max(np.cumsum(changed) / np.arange(1, len(X) + 1))
        shares = asked.mean(), asked[-len(X) // 4 :].mean(), changed.mean(), highest
        yield [case.data_set, repr(per_class), f"{len(X):,}", *(f"{s:.1%}" for s in shares)]


def long_streams(case: Case) -> list[str]:
    """Draw texts with replacement: from the whole set, and then from each half of its classes."""
    (function, classes), X = as_function(case), case.texts.calibration + case.texts.held_out
    options = {"classes": classes, "per_class": False, "embedding": case.original[0]}
    random, is_first_half = np.random.default_rng(0), np.isin(function(X), classes[::2])

    def draw(n_texts: int, among=True) -> list[str]:
        return [X[row] for row in random.choice(np.flatnonzero(np.ones(len(X)) * among), n_texts)]

    def run(texts: list[str]) -> tuple[np.ndarray, float]:
        live = earlyvote.online(function, max_disagreement=BUDGET, random_state=0, **options)
        parts = [live.decide(texts[at : at + 1000]) for at in range(0, len(texts), 1000)]
        changed = np.concatenate([part.labels for part in parts]) != function(texts)
        highest = np.max(np.cumsum(changed) / np.arange(1, len(texts) + 1))
        return np.concatenate([part.stage for part in parts]), highest

    once = earlyvote.accelerate(
        function, max_disagreement=BUDGET, calibration=draw(10_000), **options
    )
    steady, highest = run(texts := draw(STEADY))
    calibrated = once.decide(texts[-WINDOW:]).stage.mean()
    shifted, highest_shifted = run(
        draw(BEFORE, is_first_half) + draw(AFTER + WINDOW, ~is_first_half)
    )
    asked = (
        steady[-WINDOW:].mean(),
        calibrated,
        shifted[:BEFORE][-WINDOW:].mean(),
        shifted[-WINDOW:].mean(),
    )
    return [case.data_set, *(f"{share:.1%}" for share in (*asked, max(highest, highest_shifted)))]


def main() -> None:
    parser = data.make_parser(__doc__, ["banking77", "clinc150"])
    parser.add_argument("--rounds", type=int, default=2, help="0 only fills the cache")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path("benchmarks/results/text-cache"),
        help="keeps the trained models and their answers",
    )
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    timed, gains, bare, streams, long = [], {}, [], [], []
    with threadpool_limits(1):
        for case in make_cases(arguments.sets, arguments.data_dir, arguments.cache):
            if "time" in arguments.parts:
                rows, own = compare(case, arguments.rounds)
                timed += rows
                gains.setdefault(case.model, []).append(own)
            if case.model == "minilm" and "function" in arguments.parts:
                bare += bare_function(case)
            if case.model == "minilm" and "online" in arguments.parts:
                streams += stream(case)
                long.append(long_streams(case))
    means = [
        [model, *(f"{statistics.geometric_mean(each):.1f}x" for each in zip(*own, strict=True))]
        for model, own in gains.items()
        if arguments.rounds
    ]
    quality = ["passed on", "disagreement", "accuracy"]
    over_time = ["asked", "in the last quarter", "disagreement", "at its highest"]
    sections = [
        report.describe_machine("torch", "transformers", "sentence-transformers", "onnxruntime"),
        report.table(["original", "engine", "µs a text", "speed-up", *quality], timed),
        report.table(["geometric mean", "int8", "per_class=False", "default"], means),
        report.table(
            ["a bare function", "embedding", *quality, *(f"default: {q}" for q in quality)], bare
        ),
        report.table(["online", "per_class", "texts", *over_time], streams),
        report.table(
            [
                "asked",
                "steady",
                "a calibrated stage",
                "before a shift",
                "after it",
                "highest disagreement",
            ],
            long,
        ),
    ]
    report.publish(arguments.out, "text", sections)


if __name__ == "__main__":
    main()
