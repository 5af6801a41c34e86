"""Time calibrated boosted trees with and without dropping classes."""

from functools import partial
from unittest.mock import patch

import numpy as np

import earlyvote as ev
from benchmarks import data, report
from benchmarks.boosting import BUDGET, model_for
from benchmarks.timing import median_seconds
from earlyvote.model.rules.rounds import RoundInfo

SETS = ["covertype-sample", "letter", "satellite"]
LARGER = {"n_estimators": 500, "learning_rate": 0.05, "reg_lambda": 1}


def compare(name: str, model, split: data.Split, given) -> list[str]:
    size = min(len(split.y_test) // 2, 10_000)
    unseen = split._replace(X_test=split.X_test[size:], y_test=split.y_test[size:])
    X, y = data.draw_rows(unseen, given.rows)

    def calibrated() -> ev.Predictor:
        budget = {"max_disagreement": BUDGET, "calibration": split.X_test[:size]}
        fast = ev.accelerate(model, n_jobs=1, per_class=False, random_state=0, **budget)
        fast.predict(X)
        return fast

    with patch.object(RoundInfo, "can_drop_classes", False):
        without = calibrated()
    both, full = [without, calibrated()], model.predict(X)
    seconds = median_seconds({fast: partial(fast.predict, X) for fast in both}, given.rounds, name)
    return [
        name,
        f"{seconds[without] / seconds[both[1]]:.2f}x",
        " / ".join(f"{seconds[fast] * 1e9 / len(X):.0f}" for fast in both),
        " / ".join(f"{np.mean(fast.predict(X) != full):.2%}" for fast in both),
        " / ".join(f"{np.mean(fast.predict(X) == y):.2%}" for fast in both),
    ]


def main() -> None:
    parser = data.make_parser(__doc__, SETS)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=7)
    given, rows = parser.parse_args(), []
    for name in given.sets:
        split = data.split_numbers(name, given.data_dir)
        for library in ("LightGBM", "XGBoost"):
            for settings in ({}, LARGER):
                model = model_for(library, split, given, **settings)
                title = f"{name}, {library}, {model.n_estimators} rounds"
                rows.append(compare(title, model, split, given))
    columns = ["model", "speed-up", "ns a row", "disagreement", "accuracy"]
    table = report.table(columns, rows)
    report.publish(given.out, "dropping", ["Pairs are without / with dropping:", table])


if __name__ == "__main__":
    main()
