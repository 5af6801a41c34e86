"""Public data sets, from a folder of ``NAME.csv.gz`` files (label in ``class``) or from OpenML."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import fetch_openml
from sklearn.model_selection import train_test_split

from benchmarks import generated

OPENML_IDS = {
    "adult": 1590,
    "chess": 3,
    "covertype-sample": 1596,
    "credit": 40981,
    "dermatology": 35,
    "diabetes": 37,
    "dna": 40670,
    "ecoli": 39,
    "glass": 41,
    "heart": 53,
    "iris": 61,
    "letter": 6,
    "magic": 1120,
    "satellite": 182,
    "segment": 36,
    "vehicle": 54,
    "vowel": 307,
    "wine": 187,
}
_COVERTYPE_ROWS = 92_962
_GENERATED = {"pictures": generated.pictures, "texts": generated.texts}
WIDE = ["optdigits-orig", *_GENERATED]


class Split(NamedTuple):
    X_train: np.ndarray
    X_test: np.ndarray
    y_train: np.ndarray
    y_test: np.ndarray


def make_parser(description: str | None, sets: list[str] | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", type=Path, help="folder of data sets (default: OpenML)")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="for results")
    if sets:
        parser.add_argument("--sets", nargs="+", default=sets, metavar="NAME")
    return parser


def load_frame(name: str, data_dir: Path | None) -> tuple[pd.DataFrame, np.ndarray]:
    """Give the features, and the labels as indices."""
    if data_dir is not None:
        path = data_dir / f"{name}.csv.gz"
        if not path.is_file():
            raise SystemExit(f"There is no {path}. Leave --data-dir out to use OpenML.")
        X = pd.read_csv(path)
        y = X.pop("class")
    elif name in OPENML_IDS:
        X, y = _fetch(name)
    else:
        raise SystemExit(f"OpenML has no known copy of {name}. Pass --data-dir, or other --sets.")
    return X, np.unique(y.to_numpy(), return_inverse=True)[1]


def _fetch(name: str) -> tuple[pd.DataFrame, pd.Series]:
    try:
        X, y = fetch_openml(data_id=OPENML_IDS[name], return_X_y=True, as_frame=True)
    except OSError as error:
        raise SystemExit(
            f"Could not fetch {name} from OpenML ({error}). Pass --data-dir."
        ) from None
    if name == "covertype-sample":
        X, _, y, _ = train_test_split(X, y, train_size=_COVERTYPE_ROWS, stratify=y, random_state=0)
    return (X.iloc[:, -10:] if name == "vowel" else X), y  # Speaker and sex are not features.


def split_numbers(name: str, data_dir: Path | None, seed: int = 0) -> Split:
    """Give float32 rows, with a third held out."""
    if name in _GENERATED:
        X, y = _GENERATED[name](18_000, np.random.default_rng(0))
    else:
        frame, y = load_frame(name, data_dir)
        X = as_numbers(frame)
    return Split(*train_test_split(X.astype(np.float32), y, test_size=1 / 3, random_state=seed))


def as_numbers(frame: pd.DataFrame) -> np.ndarray:
    """Give float32 rows, with text as codes, which every peer can take."""
    text = frame.select_dtypes(exclude="number")
    coded = frame.assign(**{name: text[name].astype("category").cat.codes for name in text})
    return np.ascontiguousarray(coded.astype(np.float32))


def draw_rows(split: Split, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw held-out rows evenly, in shuffled order."""
    drawn = np.random.default_rng(0).permutation(n_rows) % len(split.y_test)
    return split.X_test[drawn], split.y_test[drawn]
