"""Run `online` on six streams, beside a rule that was calibrated once, and measure its targets.

For the streams, a first stage is distilled once from a model of late flights, and its guesses are
computed once. Each run replays them through the real account, buffer, schedule and threshold test.
One whole run of each stream, with a boosted model and its real refits, stands beside them.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from lightgbm import LGBMClassifier
from matplotlib.figure import Figure
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

import earlyvote as ev
from benchmarks import data, report, timing
from earlyvote.calibration.budget import Budget
from earlyvote.calibration.gates import Traces
from earlyvote.calibration.row_test import RowTest, last_to_pass
from earlyvote.model.rules.cascade import GAPS
from earlyvote.predictor import compiled_of, model_of
from earlyvote.training.distillation.learn import exact_rule
from earlyvote.training.online.learner import PASSED_ON, Fit, Learner
from earlyvote.training.online.stages import StageLearner
from earlyvote.training.online.stream import Stream

BUDGET = Budget(0.01, 0.95, "auto")
N_ROWS, BATCH_ROWS, CALIBRATION_ROWS = 200_000, 2000, 10_000
STREAMS = ["steady", "time order", "sorted by class", "sudden shift", "burst", "adversary"]
BOOSTING = LGBMClassifier(n_estimators=300, n_jobs=1, verbose=-1)
NETWORK = make_pipeline(StandardScaler(), MLPClassifier((64, 64), max_iter=30, random_state=0))


class Pool(NamedTuple):
    """Held-out rows, in time order."""

    full: np.ndarray
    """The original's class indices."""
    doubt: np.ndarray
    """How near each row is to the original's boundary. The nearest tenth are the hard rows."""


Predict = Callable[[np.ndarray], tuple[np.ndarray, int]]
"""Takes positions in the pool. Returns their labels, and how many rows the original answered."""


class Replay(Learner):
    """A row is a position in the pool. The stage is fixed, and only its threshold is refitted."""

    least_rate = StageLearner.least_rate

    def __init__(self, staged: ev.Predictor, X: np.ndarray, full: np.ndarray) -> None:
        self.model, self._full = model_of(staged), full
        self.rule = exact_rule(self.model.scorer.last)
        self._leaders, self._gaps, _ = compiled_of(staged).runner.engine.guess(X, 1)

    def ask(self, X, n_jobs, with_details):
        return [self._full[X]]

    def adopt(self, model, rule):
        return None

    def fit(self, examples, budget, current, random):
        return self.calibrate(examples.X[examples.lots < 0.5], budget)

    def calibrate(self, rows: np.ndarray, budget: Budget) -> Fit | None:
        traces = Traces(self._gaps[rows][None], self._leaders[rows][None].astype(np.int32))
        test = RowTest(traces, self._full[rows], self.model.class_head.classes, budget)
        if (limits := last_to_pass(GAPS[::8], test.passes)) is None:
            return None

        def guess(X, n_jobs, with_details):
            return [np.where(self._gaps[X] > limits[0], self._leaders[X], PASSED_ON)]

        passed = np.mean(self._gaps[rows] <= limits[0])
        return Fit(self.model, test.describe(self.rule, limits, len(rows)), guess, passed)

    def online(self, seed: int) -> Predict:
        stream = Stream(self, BUDGET, None, np.random.default_rng([1, seed]))

        def predict(rows):
            (labels,), asked = stream.serve(rows, 1, False)
            return labels, sum(map(len, asked))

        return predict

    def calibrated_once(self, rows: np.ndarray) -> Predict:
        fit = self.calibrate(rows, BUDGET)

        def predict(rows):
            early = fit.guess(rows, 1, False)[0] if fit else np.full(len(rows), PASSED_ON)
            return np.where(early == PASSED_ON, self._full[rows], early), np.sum(early == PASSED_ON)

        return predict


def draw(name: str, pool: Pool, random: np.random.Generator) -> np.ndarray:
    """Return the positions of a stream's rows. `run` adds the adversary's."""
    rows = random.integers(len(pool.full), size=N_ROWS)
    if name == "time order":
        return np.sort(rows)
    if name == "sorted by class":
        return rows[np.argsort(pool.full[rows], kind="stable")]
    if name in ("sudden shift", "burst"):
        share, n_hard = (0.1, N_ROWS // 2) if name == "sudden shift" else (0.02, N_ROWS // 20)
        hard = np.argpartition(-pool.doubt, size := int(share * len(pool.full)))[:size]
        rows[N_ROWS // 2 :][:n_hard] = random.choice(hard, n_hard)
    return rows


def run(name: str, rows: np.ndarray, predict: Predict, pool: Pool, seed: int) -> np.ndarray:
    """Return the changed share after each batch, the highest after any row, and the share asked.

    The adversary knows the original's labels. It sends again the rows that were changed lately, as
    2% of each batch, which is hard to detect. In the last quarter it sends nothing else.
    """
    random, changed, n_asked = np.random.default_rng([2, seed]), [], 0
    hostile = np.empty(0, np.intp)
    for start in range(0, N_ROWS, BATCH_ROWS):
        batch = rows[start : start + BATCH_ROWS].copy()
        if name == "adversary" and len(hostile):
            is_replaced = random.random(BATCH_ROWS) < (0.02 if start < 0.75 * N_ROWS else 1)
            batch[is_replaced] = random.choice(hostile, is_replaced.sum())
        labels, asked = predict(batch)
        changed.append(labels != pool.full[batch])
        hostile, n_asked = np.append(hostile, batch[changed[-1]])[-200:], n_asked + asked
    shares = np.concatenate(changed).cumsum() / np.arange(1, N_ROWS + 1)
    # A calibrated rule promises a rate, so its first few rows are not held against it.
    highest = shares.max(), shares[CALIBRATION_ROWS:].max()
    return np.array([*highest, n_asked / N_ROWS, *shares[BATCH_ROWS - 1 :: BATCH_ROWS]])


def replays(name: str, replay: Replay, pool: Pool, n_runs: int) -> tuple[np.ndarray, np.ndarray]:
    """The fixed rule is calibrated on rows like those with which the stream begins."""
    live, fixed = [], []
    for seed in tqdm(range(n_runs), name, leave=False, disable=None):
        rows, like = (draw(name, pool, np.random.default_rng([own, seed])) for own in (3, 4))
        live.append(run(name, rows, replay.online(seed), pool, seed))
        fixed.append(run(name, rows, replay.calibrated_once(like[:CALIBRATION_ROWS]), pool, seed))
    return np.array(live), np.array(fixed)


def whole_run(name: str, exact: ev.Predictor, X: np.ndarray, pool: Pool) -> np.ndarray:
    live = ev.online(exact, max_disagreement=BUDGET.disagreement, random_state=0)

    def predict(rows):
        found = live.decide(X[rows])
        return found.class_indices, found.stage.sum()

    return run(name, draw(name, pool, np.random.default_rng(0)), predict, pool, 0)


def plot(results: dict[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    grid, thousands = figure.subplots(2, 3, sharex=True, sharey=True), np.arange(1, 101) * 2
    for (name, both), axes in zip(results.items(), grid.flat, strict=True):
        for runs, title, colour in zip(
            both, ("online", "calibrated once"), ("C0", "C1"), strict=True
        ):
            low, middle, high = 100 * np.quantile(runs[:, 3:], [0.05, 0.5, 0.95], axis=0)
            axes.fill_between(thousands, low, high, color=colour, alpha=0.25, linewidth=0)
            axes.plot(thousands, middle, color=colour, label=f"{title}: median, and 90% of runs")
        axes.axhline(100 * BUDGET.disagreement, color="0.3", linestyle="--", label="budget")
        axes.set_yscale("symlog", linthresh=1, linscale=1.5)
        axes.set(title=name, ylim=(0, 40))
        axes.set_yticks([0, 0.5, 1, 3, 10, 30], ["0", "0.5", "1", "3", "10", "30"])
    figure.supxlabel("rows so far (thousands)")
    figure.supylabel("answers changed so far (%)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def pool_of(model, X: np.ndarray) -> Pool:
    shares = model.predict_proba(X)[:, 1]
    return Pool(model.predict(X).astype(np.intp), -np.abs(shares - 0.5))


def six_streams(given) -> str:
    task = data.load_amounts("flights", given.data_dir)
    X, y = np.nan_to_num(data.as_numbers(task.frame)), (task.y > 15).astype(int)
    train, held_out = task.split(250_000)
    network, boosted = (data.fitted(m, X[train], y[train], given.out) for m in (NETWORK, BOOSTING))
    options = {"max_disagreement": 0.01, "per_class": False, "cost": 100, "max_queries": 20_000}
    staged = ev.accelerate(network, calibration=X[held_out[:CALIBRATION_ROWS]], **options)
    held_out = np.sort(held_out[CALIBRATION_ROWS:])
    X = X[held_out[np.argsort(task.queries[held_out], kind="stable")]]
    pool, exact = pool_of(network, X), ev.accelerate(boosted)
    replay, boosted_pool, lines = Replay(staged, X, pool.full), pool_of(exact, X), []
    results = {name: replays(name, replay, pool, given.runs) for name in STREAMS}
    for name, (live, fixed) in results.items():
        whole, lines = whole_run(name, exact, X, boosted_pool), [*lines, [name]]
        for runs, highest in ((live, live[:, 0]), (fixed, fixed[:, 1])):
            lines[-1].append(f"{np.sum(highest > BUDGET.disagreement)} of {len(runs)}")
            lines[-1].append(f"{runs[:, -1].mean():.2%} / {runs[:, 2].mean():.0%}")
        lines[-1].append(f"{whole[0]:.2%} / {whole[2]:.0%}")
    report.save_figure(plot(results), given.out, "streams")
    header = ["stream", "online: over the budget", "changed / asked"]
    header += ["calibrated once: over", "changed / asked", "a whole run: highest / asked"]
    return report.table(header, lines)


def stage_targets(given) -> list[list[str]]:
    """A network on magic. The shift turns to the rows on the other side of one column's median."""
    split = data.split_numbers("magic", given.data_dir)
    network = data.fitted(NETWORK, split.X_train, split.y_train, given.out)
    X, options = data.mix_rows(split, 700_000), {"max_disagreement": 0.01, "cost": 100}
    fixed = ev.accelerate(network, calibration=X[-CALIBRATION_ROWS:], **options)
    live = ev.online(network, random_state=0, **options)
    asked = live.decide(X[:300_000]).stage[-100_000:].mean()
    steady = f"{asked:.1%}, against {fixed.decide(X[:100_000]).stage.mean():.1%}"
    is_low = X[:, 6] < np.median(X[:, 6])
    live = ev.online(network, random_state=0, **options)
    before = live.decide(X[is_low][:150_000]).stage[-20_000:].mean()
    after = live.decide(X[~is_low][:70_000]).stage[-20_000:].mean()
    return [
        ["asked, on a steady stream, beside a calibrated stage", steady],
        ["asked, 50,000 rows after a shift", f"{after:.1%}, against {before:.1%} before it"],
    ]


def boosting_target(given) -> list[str]:
    """Time batches of 10,000 rows, after a million rows have lowered the rate of checks."""
    split = data.split_numbers("magic", given.data_dir)
    model, X = data.fitted(BOOSTING, split.X_train, split.y_train, given.out), split.X_test
    fixed = ev.accelerate(model, max_disagreement=0.01, calibration=X)
    live = ev.online(model, max_disagreement=0.01, random_state=0)
    batches = np.split(data.draw_rows(split, 200_000)[0], 20)
    for batch in batches * 5:
        live.predict(batch)
    live._stream._is_seeded = False  # From here on, refit in the background, as by default.
    calls = {each: timing.one_by_one(each.predict, batches) for each in (live, fixed)}
    seconds = timing.median_seconds(calls, given.rounds, "boosting")
    return ["time, beside a calibrated rule", f"{seconds[live] / seconds[fixed]:.2f}x"]


def main() -> None:
    parser = data.make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=200, help="for each stream")
    parser.add_argument("--rounds", type=int, default=7, help="of timing")
    parts = ["streams", "stage", "time"]
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "Stochastic Optimizer|X does not have valid feature names")
    tables = [six_streams(given)] if "streams" in given.parts else []
    targets = stage_targets(given) if "stage" in given.parts else []
    targets += [boosting_target(given)] if "time" in given.parts else []
    report.publish(given.out, "streams", [*tables, report.table(["work", "result"], targets)])


if __name__ == "__main__":
    main()
