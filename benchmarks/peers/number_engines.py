"""Every engine that takes a model of numbers: its own library, and five others."""

import ctypes
import hashlib
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

PEERS = ["own library", "ONNX Runtime", "oneDAL", "TL2cgen", "lleaves", "YDF"]
_COMPILE_LLEAVES = "import lleaves, sys; lleaves.Model(sys.argv[1]).compile(cache=sys.argv[2])"


def add_options(parser) -> None:
    about = "YDF takes minutes to convert a large forest"
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS, help=about)
    about = "the most nodes for TL2cgen to compile; a million take it half an hour or more"
    parser.add_argument("--compile-up-to", type=int, default=100_000, metavar="NODES", help=about)
    about = "the Python of an environment with lleaves, which needs an older llvmlite than ours"
    parser.add_argument("--lleaves", type=Path, metavar="PYTHON", help=about)


def engines(model, training: tuple, given) -> dict[str, Callable]:
    """Each gives the model's score for float32 rows, on one thread. Those that refuse are named."""
    makers = _own, _onnx, _onedal, _tl2cgen, _lleaves, _ydf
    found = {}
    for name, make in zip(PEERS, makers, strict=True):
        if name not in given.peers:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                if (predict := make(model, training, given)) is not None:
                    predict(training[0][:2])
                    found[name] = predict
        except Exception as error:
            print(f"{name} refuses {type(model).__name__}: {error!r:.120}", file=sys.stderr)
    return found


def _library(model) -> str:
    return type(model).__module__.partition(".")[0]


def _own(model, training, given) -> Callable:
    if _library(model) == "xgboost":
        return model.get_booster().inplace_predict
    if _library(model) == "lightgbm":
        return lambda X: model.booster_.predict(X, num_threads=1)
    if _library(model) == "catboost":
        return lambda X: model.predict(X, thread_count=1)
    return getattr(model, "decision_function", model.predict)


def _onnx(model, training, given) -> Callable:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx

    from benchmarks.peers.onnx_runtime import open_session

    inputs = [("X", FloatTensorType([None, training[0].shape[1]]))]
    if _library(model) == "xgboost":
        graph = onnxmltools.convert_xgboost(model.get_booster(), initial_types=inputs)
    elif _library(model) == "lightgbm":
        graph = onnxmltools.convert_lightgbm(model, initial_types=inputs)
    elif _library(model) == "catboost":
        from catboost.utils import convert_to_onnx_object

        graph = convert_to_onnx_object(model)
    else:
        graph = to_onnx(model, training[0][:1], target_opset={"": 17, "ai.onnx.ml": 3})
    session = open_session(graph.SerializeToString(), 1)
    given_as, wanted = session.get_inputs()[0].name, [session.get_outputs()[-1].name]
    return lambda X: session.run(wanted, {given_as: X})[0].ravel()


def _onedal(model, training, given) -> Callable | None:
    import daal4py
    import treelite
    from sklearnex.ensemble import RandomForestRegressor

    daal4py.daalinit(1)
    if type(model).__name__ == "RandomForestRegressor":  # It is quickest on a forest of its own.
        names = "n_estimators", "min_samples_leaf", "random_state"
        settings = {name: getattr(model, name) for name in names}
        return RandomForestRegressor(**settings, n_jobs=1).fit(*training).predict
    if type(model).__name__ == "IsolationForest":
        return None
    if _library(model) == "sklearn":
        model = treelite.sklearn.import_model(model)
    booster = model.get_booster() if _library(model) == "xgboost" else model
    return daal4py.mb.convert_model(getattr(model, "booster_", booster)).predict


def _tl2cgen(model, training, given) -> Callable | None:
    import tl2cgen

    from benchmarks.peers.tl2cgen_library import compile_model

    n_nodes = sum(tree.tree_.node_count for tree in getattr(model, "estimators_", ()))
    if _library(model) == "catboost" or n_nodes > given.compile_up_to:
        return None
    compiled = tl2cgen.Predictor(compile_model(model, given.out / "compiled")[0], nthread=1)
    offset, sign = getattr(model, "offset_", 0.0), -1 if hasattr(model, "offset_") else 1

    def predict(X):
        found = compiled.predict(tl2cgen.DMatrix(X.astype(compiled.threshold_type, copy=False)))
        return found.ravel() if sign == 1 else -found.ravel() - offset

    return predict


def _lleaves(model, training, given) -> Callable | None:
    """It compiles in its own environment, and we call its code here, without its Python."""
    if _library(model) != "lightgbm" or given.lleaves is None:
        return None
    text, folder = model.booster_.model_to_string(), given.out / "compiled"
    library = folder / f"lleaves-{hashlib.sha256(text.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as work:
            (saved := Path(work, "model.txt")).write_text(text)
            code = Path(work, "model.o")
            subprocess.run([given.lleaves, "-I", "-c", _COMPILE_LLEAVES, saved, code], check=True)
            subprocess.run(["cc", "-shared", "-o", library, code, "-lm"], check=True)
    run = ctypes.CDLL(str(library.resolve())).forest_root
    run.argtypes, run.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int32] * 2, None

    def predict(X):
        rows, found = np.ascontiguousarray(X, np.float64), np.zeros(len(X))
        run(rows.ctypes.data, found.ctypes.data, 0, len(X))
        return found

    return predict


def _ydf(model, training, given) -> Callable | None:
    import ydf

    if type(model).__name__ not in ("RandomForestRegressor", "IsolationForest"):
        return None
    converted, offset = ydf.from_sklearn(model), getattr(model, "offset_", None)

    def predict(X):
        found = converted.predict({"features": X}, num_threads=1)
        return found if offset is None else -found - offset

    return predict
