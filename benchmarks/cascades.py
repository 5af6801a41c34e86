"""Put a logistic regression in front of a support vector machine, and time both on one thread."""

from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import earlyvote as ev
from benchmarks import data, report
from benchmarks.timing import median_seconds


def measure(name: str, split: data.Split) -> list[str]:
    stages = [
        make_pipeline(StandardScaler(), m) for m in (LogisticRegression(max_iter=1000), SVC(C=10))
    ]
    cascade = ev.CascadeClassifier(stages, max_accuracy_loss=0.005).fit(*split[::2])
    dear, X, y = cascade.stages_[-1], split.X_test, split.y_test
    decision, expected = cascade.decide(X), dear.predict(X)
    seconds = median_seconds({m: partial(m.predict, X) for m in (dear, cascade)}, 5, name)
    return [
        name,
        f"{np.mean(decision.stage == 0):.0%}",
        f"{seconds[dear] / seconds[cascade]:.1f}x",
        f"{np.mean(decision.labels != expected):.2%}",
        f"{np.mean(expected == y):.2%} / {np.mean(decision.labels == y):.2%}",
    ]


def main() -> None:
    given = data.make_parser(__doc__, ["dna", "satellite", "magic"]).parse_args()
    with threadpool_limits(1):
        rows = [measure(name, data.split_numbers(name, given.data_dir)) for name in given.sets]
    header = ["set", "rows spared", "speed-up", "disagreement", "accuracy, SVC / cascade"]
    report.publish(given.out, "cascades", [report.table(header, rows)])


if __name__ == "__main__":
    main()
