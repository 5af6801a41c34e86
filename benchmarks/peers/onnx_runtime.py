from collections.abc import Callable

import numpy as np
import onnxmltools
import onnxruntime
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx


def convert(model) -> bytes:
    # The default output, a dictionary per row, would be far slower.
    inputs = [("X", FloatTensorType([None, model.n_features_in_]))]
    if hasattr(model, "get_booster"):
        return onnxmltools.convert_xgboost(model, initial_types=inputs).SerializeToString()
    if hasattr(model, "booster_"):
        graph = onnxmltools.convert_lightgbm(model, initial_types=inputs, zipmap=False)
        return graph.SerializeToString()
    row = np.zeros((1, model.n_features_in_), np.float32)
    return to_onnx(model, row, options={"zipmap": False}).SerializeToString()


def open_session(converted: bytes, n_threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = n_threads, 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(converted, options, providers=["CPUExecutionProvider"])


def predictor(converted: bytes, n_threads: int) -> Callable:
    session = open_session(converted, n_threads)
    return lambda X: session.run(["label"], {"X": X})[0]
