from collections.abc import Callable

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier


def convert(model: RandomForestClassifier) -> bytes:
    row = np.zeros((1, model.n_features_in_), np.float32)
    # The default output, a dictionary per row, would be far slower.
    return to_onnx(model, row, options={"zipmap": False}).SerializeToString()


def forest(converted: bytes, n_threads: int) -> Callable:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = n_threads, 1
    session = onnxruntime.InferenceSession(converted, options, providers=["CPUExecutionProvider"])
    return lambda X: session.run(["label"], {"X": X})[0]
