"""Every engine that takes a tree model: its own library, and seven others.

Each peer is a function that converts a model, or returns None if it does not support the model.
The result is called with a kind of answer and a number of threads, and returns a predictor.
"""

import copy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import joblib
import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier

from benchmarks.peers import compilers, onnx_runtime
from benchmarks.peers.libraries import booster_of, library_of, to_labels

PEERS = ["own library", "ONNX Runtime", "oneDAL", "TL2cgen", "lleaves", "lignum", "Timber", "YDF"]
Answer = Literal["numbers", "labels", "probabilities"]
Converted = Callable[[Answer, int], Callable]


def add_options(parser, compile_up_to: int) -> None:
    about = "YDF takes minutes to convert a large forest"
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS, help=about)
    about = "the most nodes for TL2cgen and lleaves to compile; a million take half an hour or more"
    parser.add_argument(
        "--compile-up-to", type=int, default=compile_up_to, metavar="NODES", help=about
    )
    about = "the Python of an environment with lleaves, which needs an older llvmlite than ours"
    parser.add_argument("--lleaves", type=Path, metavar="PYTHON", help=about)


class TreePeers:
    """A model converted for every peer that accepts it. Peers that refuse it are reported.

    ``training`` holds the float32 rows and the targets that the model was fitted on.
    """

    def __init__(self, model, training: tuple, given) -> None:
        self._converted: dict[str, Converted] = {}
        answer = "labels" if is_classifier(model) else "numbers"
        compiled = compilers.tl2cgen, compilers.lleaves, compilers.lignum, compilers.timber
        makers = _own, _onnx, _onedal, *compiled, _ydf
        for name, convert in zip(PEERS, makers, strict=True):
            if name not in given.peers:
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    if (converted := convert(model, training, given)) is not None:
                        self._converted[name] = converted
                        self._predictor(name, answer, 1)(training[0][:2])
            except Exception as error:
                self._converted.pop(name, None)
                print(f"{name} refuses {type(model).__name__}: {error!r:.120}", file=sys.stderr)

    def giving(self, answer: Answer, n_threads: int = 1) -> dict[str, Callable]:
        """Return each peer's predictor for one kind of answer.

        Labels are class indices. For two classes, a peer may return only the second probability.
        """
        return {name: self._predictor(name, answer, n_threads) for name in self._converted}

    def _predictor(self, name: str, answer: Answer, n_threads: int) -> Callable:
        predict = self._converted[name](answer, n_threads)
        return _densely(predict) if name in ("ONNX Runtime", "TL2cgen", "YDF") else predict


def _densely(predict: Callable) -> Callable:
    """Make rows dense: ONNX Runtime needs that, and TL2cgen reads absent zeros as missing."""

    def convert_and_predict(X):
        if isinstance(X, np.ndarray):
            return predict(X.astype(np.float32, copy=False))
        if hasattr(X, "to_numpy"):
            return predict(X.to_numpy(np.float32))
        return np.concatenate([predict(X[i : i + 64].toarray()) for i in range(0, X.shape[0], 64)])

    return convert_and_predict


def _method(model, answer: Answer) -> Callable:
    if answer == "numbers":
        return getattr(model, "decision_function", model.predict)
    return model.predict if answer == "labels" else model.predict_proba


def _with_threads(model, answer: Answer, n_threads: int) -> Callable:
    model = copy.copy(model)
    model.n_jobs = n_threads
    return _method(model, answer)


def _own(model, training, given) -> Converted:
    """Use the model's own library. XGBoost's and LightGBM's wrappers only add checks: skip them."""

    def predictor(answer: Answer, n_threads: int) -> Callable:
        by_margin, booster = answer == "labels", booster_of(model)
        finish = to_labels if by_margin else np.asarray
        if library_of(model) == "xgboost":
            booster, kind = booster.copy(), "margin" if by_margin else "value"
            booster.set_param({"nthread": n_threads})
            return lambda X: finish(booster.inplace_predict(X, predict_type=kind))
        if library_of(model) == "lightgbm":
            return lambda X: finish(booster.predict(X, raw_score=by_margin, num_threads=n_threads))
        if library_of(model) == "catboost":
            return lambda X: _method(model, answer)(X, thread_count=n_threads)
        return _with_threads(model, answer, n_threads)

    return predictor


def _kept(name: str, model, given) -> Path:
    """Return the path where a slow conversion is cached for later runs."""
    (folder := given.out / "converted").mkdir(parents=True, exist_ok=True)
    return folder / f"{name}-{joblib.hash(model)}"


def _onnx(model, training, given) -> Converted:
    if not (path := _kept("onnx", model, given)).exists():
        path.write_bytes(onnx_runtime.convert(model, training[0].shape[1]))
    return lambda answer, n_threads: onnx_runtime.predictor(path.read_bytes(), n_threads, answer)


def _onedal(model, training, given) -> Converted | None:
    import daal4py
    import treelite
    from sklearnex import ensemble

    kind = type(model).__name__
    if kind == "IsolationForest" or issparse(training[0]):
        return None
    # oneDAL cannot load a multi-class forest, and the forests that it fits itself are faster.
    if kind.startswith("RandomForest"):
        names = "n_estimators", "max_depth", "min_samples_leaf", "random_state"
        own = getattr(ensemble, kind)(**{name: getattr(model, name) for name in names})
        if not hasattr(own.fit(*training), "_onedal_estimator"):
            raise RuntimeError("It fell back to scikit-learn.")
        return lambda answer, n_threads: _with_threads(own, answer, n_threads)
    daal4py.daalinit(1)
    is_sklearn = library_of(model) == "sklearn"
    source = treelite.sklearn.import_model(model) if is_sklearn else booster_of(model)
    loaded = daal4py.mb.convert_model(source)
    return lambda answer, _: _method(loaded, answer)


def _ydf(model, training, given) -> Converted | None:
    """Convert for YDF, which imports scikit-learn's forests and no other library's models."""
    import ydf

    is_forest = "Forest" in type(model).__name__
    if not is_forest or issparse(training[0]):
        return None
    if not (path := _kept("ydf", model, given)).exists():
        path.write_bytes(ydf.from_sklearn(model).serialize())
    loaded, offset = ydf.deserialize_model(path.read_bytes()), getattr(model, "offset_", None)

    def predictor(answer: Answer, n_threads: int) -> Callable:
        def predict(X):
            found = loaded.predict({"features": X}, num_threads=n_threads)
            if answer == "labels":
                return to_labels(found, 0.5)
            return found if offset is None else -found - offset

        return predict

    return predictor
