"""Whole pipelines on ONNX Runtime, which takes each column as a separate input."""

import numpy as np
import onnxruntime
import pandas as pd
from lightgbm import LGBMClassifier
from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm
from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
from skl2onnx import convert_sklearn, update_registered_converter
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
from sklearn.pipeline import Pipeline
from xgboost import XGBClassifier

for _kind, _convert in ((LGBMClassifier, convert_lightgbm), (XGBClassifier, convert_xgboost)):
    update_registered_converter(
        _kind,
        _kind.__name__,
        calculate_linear_classifier_output_shapes,
        _convert,
        options={"nocl": [True, False], "zipmap": [True, False, "columns"]},
    )


class Session:
    def __init__(self, pipeline: Pipeline, X: pd.DataFrame) -> None:
        self._is_text = {name: X[name].dtype.kind not in "fiub" for name in X}
        types = [
            (name, (StringTensorType if is_text else FloatTensorType)([None, 1]))
            for name, is_text in self._is_text.items()
        ]
        opsets, options = {"": 17, "ai.onnx.ml": 3}, {id(pipeline[-1]): {"zipmap": False}}
        graph = convert_sklearn(pipeline, "", types, target_opset=opsets, options=options)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        settings.log_severity_level = 3
        self.converted = graph.SerializeToString()
        self._session = onnxruntime.InferenceSession(
            self.converted, settings, providers=["CPUExecutionProvider"]
        )
        self._inputs = [given.name for given in self._session.get_inputs()]
        self._output = [self._session.get_outputs()[1].name]

    def inputs(self, X: object) -> dict[str, np.ndarray]:
        """Convert a frame of any library to ONNX Runtime's inputs."""
        pairs = zip(self._inputs, self._is_text.items(), strict=True)
        return {
            key: np.asarray(X[name], object if is_text else np.float32)[:, None]
            for key, (name, is_text) in pairs
        }

    def run(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        return self._session.run(self._output, inputs)[0]

    def predict_proba(self, X: object) -> np.ndarray:
        return self.run(self.inputs(X))
