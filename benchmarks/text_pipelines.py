"""Time TF-IDF before LightGBM and before a linear model, against the original pipeline."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

import earlyvote
from benchmarks import data, report
from benchmarks.timing import median_seconds, one_by_one
from earlyvote.support.jit.background import waiting_for_kernels

N_REQUESTS = 500
_LIGHTGBM = partial(LGBMClassifier, n_jobs=1, verbose=-1)


def with_other_columns(texts: list[str]) -> pd.DataFrame:
    """The data set has only text, so a number and a category are derived from it."""
    endings = [text[-1] if text[-1] in "?.!" else "none" for text in texts]
    return pd.DataFrame({"length": list(map(len, texts)), "text": texts, "ending": endings})


def fit_models(texts: list[str], intents: np.ndarray) -> Iterator[tuple[str, Pipeline, bool]]:
    """Yield each pipeline with its name, and whether it takes a frame."""
    halves, frame = intents % 2, with_other_columns(texts)
    for name, last in ("LightGBM", _LIGHTGBM), ("logistic", LogisticRegression):
        yield f"words, {name}", make_pipeline(TfidfVectorizer(), last()).fit(texts, halves), False
        columns = make_column_transformer(
            (StandardScaler(), ["length"]),
            (TfidfVectorizer(), "text"),
            (OneHotEncoder(handle_unknown="ignore"), ["ending"]),
        )
        yield f"a text column, {name}", make_pipeline(columns, last()).fit(frame, halves), True
    for name, vectorizer, y in (
        ("word pairs, logistic", TfidfVectorizer(ngram_range=(1, 2)), halves),
        ("characters, logistic", TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4)), halves),
        (f"words, logistic, {intents.max() + 1} classes", TfidfVectorizer(), intents),
    ):
        yield name, make_pipeline(vectorizer, LogisticRegression()).fit(texts, y), False


@waiting_for_kernels()
def compare(model: Pipeline, texts: list[str], takes_frame: bool, rounds: int) -> list[str]:
    """Time the saved and loaded predictor. Beside other columns, its request is a dict."""
    with tempfile.TemporaryDirectory() as folder:
        earlyvote.accelerate(model).save(path := Path(folder, "model.ev"))
        fast = earlyvote.load(path, n_jobs=1)
    X, few = texts, texts[:N_REQUESTS]
    theirs = ours = [[text] for text in few]
    if takes_frame:
        X = with_other_columns(texts)
        theirs, ours = [X.iloc[[row]] for row in range(len(few))], X[: len(few)].to_dict("records")
    calls = {
        "original": partial(model.predict_proba, X),
        "ours": partial(fast.predict_proba, X),
        "original request": one_by_one(model.predict_proba, theirs),
        "our request": one_by_one(fast.predict_proba, ours),
    }
    for call in calls.values():
        call()
    seconds = median_seconds(calls, rounds, "timing", turn=0.1, rest=0.0)
    slow, quick, slow_request, quick_request = seconds.values()
    difference = np.abs(fast.predict_proba(X)[:20_000] - model.predict_proba(X[:20_000])).max()
    return [
        *(f"{1e3 * slow:.0f}", f"{1e3 * quick:.0f}", f"{slow / quick:.1f}x"),
        *(f"{1e6 * slow_request:.0f}", f"{1e6 * quick_request:.1f}"),
        *(f"{slow_request / quick_request:.0f}x", f"{difference:.0e}"),
    ]


def main() -> None:
    parser = data.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=100_000, help="texts in a batch")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    frame, y = data.load_frame("banking77", arguments.data_dir)
    train, held, y, _ = train_test_split(frame["text"].tolist(), y, test_size=1 / 3, random_state=0)
    texts = [held[row] for row in np.random.default_rng(0).integers(len(held), size=arguments.rows)]
    with threadpool_limits(1):
        rows = [
            [name, *compare(model, texts, takes_frame, arguments.rounds)]
            for name, model, takes_frame in fit_models(train, y)
        ]
    batch = f"{arguments.rows:,} texts: original, ms", "earlyvote, ms", "gain"
    request = "a request: original, µs", "earlyvote, µs", "gain"
    table = report.table(["banking77", *batch, *request, "largest difference"], rows)
    report.publish(arguments.out, "text_pipelines", [report.describe_machine("lightgbm"), table])


if __name__ == "__main__":
    main()
