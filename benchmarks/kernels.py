"""Time each tree kernel on jobs that it is chosen for, beside every other kernel that can run them.

Each time is that of a whole call of the predictor, on one thread.
"""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

import earlyvote as ev
from benchmarks import data, report
from benchmarks.timing import median_seconds, one_by_one
from earlyvote.runtime.trees.kernels import choice
from earlyvote.runtime.trees.kernels.kernel import Kernel
from earlyvote.support.jit.background import waiting_for_kernels
from earlyvote.support.jit.decorators import SMALL_REQUEST

NAMES = {
    "KeyWalk": "key walk",
    "FloatWalk": "float walk",
    "BitParallel": "bit-parallel",
    "SortedBits": "sorted bits",
    "Treetops": "treetops",
    "Sweep": "sweep",
    "ByteParallel": "byte-parallel",
    "SortedBytes": "sorted bytes",
    "TreeParallel": "tree-parallel",
    "Plain": "plain",
}
MODELS = {
    "forest": RandomForestClassifier(random_state=0),
    "forest of depth 10": RandomForestClassifier(max_depth=10, random_state=0),
    "LightGBM": LGBMClassifier(n_estimators=300, verbose=-1),
    "LightGBM with linear leaves": LGBMClassifier(linear_tree=True, verbose=-1),
    "LightGBM of 1,024 leaves": LGBMClassifier(num_leaves=1024, min_child_samples=5, verbose=-1),
    "XGBoost": XGBClassifier(),
    "XGBoost of depth 16": XGBClassifier(max_depth=16, min_child_weight=0, learning_rate=0.05),
}
TEXTS = "banking77"
_MOST_BATCHES = 200


class Case(NamedTuple):
    data_set: str
    model: str
    n_rows: int
    method: str

    def __str__(self) -> str:
        answers = "labels" if self.method == "predict" else "probabilities"
        rows = "1 row" if self.n_rows == 1 else f"{self.n_rows:,} rows"
        return f"{self.data_set}, {self.model}, {answers} of {rows}"


CASES = [
    Case("letter", "forest", 1, "predict"),
    Case("letter", "forest", 100, "predict"),
    Case("magic", "LightGBM with linear leaves", 1000, "predict_proba"),
    Case("magic", "XGBoost of depth 16", 1, "predict_proba"),
    Case("satellite", "forest", 20_000, "predict"),
    Case("dna", "forest", 20_000, "predict"),
    Case("covertype-sample", "forest", 100_000, "predict"),
    Case("magic", "forest of depth 10", 20_000, "predict"),
    Case("satellite", "forest of depth 10", 20_000, "predict_proba"),
    Case(TEXTS, "forest", 4000, "predict"),
    Case("magic", "LightGBM", 20_000, "predict_proba"),
    Case("satellite", "XGBoost", 20_000, "predict"),
    Case("adult", "LightGBM of 1,024 leaves", 20_000, "predict_proba"),
    Case("magic", "LightGBM", 1, "predict_proba"),
    Case("satellite", "XGBoost", 8, "predict_proba"),
]


def watched(kind: type[Kernel], used: list[str], is_forced: bool) -> type[Kernel]:
    """Return a subclass that notes in ``used`` if it runs first. If forced, it costs nothing."""

    class Watched(kind):
        # The plain kernel finishes every row. Saying so lets it take the smallest requests too.
        always_works = kind.always_works or (is_forced and not kind.is_compiled)

        def cost(self, *arguments):
            return 0.0 if is_forced else super().cost(*arguments)

        def binning_cost(self, *arguments):
            cost = super().binning_cost(*arguments)
            return 0.0 if is_forced and cost < np.inf else cost

        def run(self, *arguments):
            self._note()
            return super().run(*arguments)

        def arguments(self, job):  # A small request calls this once, and never calls `run`.
            self._note()
            return super().arguments(job)

        def _note(self):
            if not used:
                used.append(NAMES[kind.__name__])

    return Watched


@waiting_for_kernels()
def answer(
    model: BaseEstimator, method: str, batches: list, forced: type[Kernel] | None
) -> tuple[str, Callable, np.ndarray]:
    """Return the name of the kernel that ran, the predictor's method, and its answers."""
    used: list[str] = []
    # The walks stay, to take the rows that the forced kernel leaves open.
    kinds = [kind for kind in choice.KERNELS if forced in (None, kind) or kind.always_works]
    options = {"confidence": 0.99} if isinstance(model, RandomForestClassifier) else {}
    with mock.patch.object(choice, "KERNELS", [watched(k, used, k is forced) for k in kinds]):
        call = getattr(ev.accelerate(model, n_jobs=1, **options), method)
        used.clear()
        answers = np.concatenate([call(batch) for batch in batches])
    return used[0], call, answers


def load(case: Case, given) -> tuple[BaseEstimator, list]:
    """Return the fitted model, and batches of held-out rows."""
    n_batches = int(np.clip(10_000 // case.n_rows, 1, _MOST_BATCHES))
    if case.data_set == TEXTS:
        frame, y = data.load_frame(TEXTS, given.data_dir)
        words = TfidfVectorizer(ngram_range=(1, 2), dtype=np.float32).fit_transform(frame["text"])
        split = data.Split(*train_test_split(words, y, test_size=1 / 3, random_state=0))
        X = data.draw_rows(split, n_batches * case.n_rows)[0]
    else:
        split = data.split_numbers(case.data_set, given.data_dir)
        X = data.mix_rows(split, n_batches * case.n_rows)
    model = data.fitted(MODELS[case.model], split.X_train, split.y_train, given.out)
    return model, [X[start : start + case.n_rows] for start in range(0, X.shape[0], case.n_rows)]


def measure(case: Case, given) -> list[str]:
    model, batches = load(case, given)
    chosen, _, expected = answer(model, case.method, batches, None)
    calls = {}
    for kind in choice.KERNELS:
        if not kind.is_compiled and case.n_rows > SMALL_REQUEST:  # It never gets so many rows.
            continue
        name, call, answers = answer(model, case.method, batches, kind)
        if name == NAMES[kind.__name__]:  # Otherwise it cannot run this job, and a walk did.
            np.testing.assert_array_equal(answers, expected, f"{name} and {chosen} differ: {case}")
            calls[name] = one_by_one(call, batches)
    if given.quick:
        return [str(case), chosen, ", ".join(name for name in calls if name != chosen)]
    seconds = median_seconds(calls, given.rounds, case.data_set, turn=0.1, rest=0.0)
    own = seconds.pop(chosen)
    best, *others = (f"{key} {seconds[key] / own:.1f}x" for key in sorted(seconds, key=seconds.get))
    return [str(case), chosen, f"{own * 1e9 / case.n_rows:,.0f}", best, ", ".join(others)]


def main() -> None:
    parser = data.make_parser(__doc__, list(dict.fromkeys(case.data_set for case in CASES)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="compare answers, and time nothing")
    given = parser.parse_args()
    rows = [measure(case, given) for case in CASES if case.data_set in given.sets]
    if given.quick:
        print(report.table(["job", "chosen", "kernels with the same answers"], rows))
        return
    table = report.table(["job", "chosen", "ns per row", "next best", "the others"], rows)
    report.publish(given.out, "kernels", [f"Measured on {report.describe_machine()}.", table])


if __name__ == "__main__":
    main()
