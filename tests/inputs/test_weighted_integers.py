"""An integer column times an integer in `transformer_weights` wraps around in some containers."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.tree import DecisionTreeRegressor

import earlyvote

WEIGHTS = {"w": 3}
STEPS = {
    "by column": lambda: ColumnTransformer(
        [("w", "passthrough", [1])], remainder="passthrough", transformer_weights=WEIGHTS
    ),
    "union": lambda: FeatureUnion([("w", "passthrough")], transformer_weights=WEIGHTS),
}
WRAPPING = {
    "array": np.asarray,
    "NumPy's integers in tuples": lambda X: list(map(tuple, X)),
    "pandas": pd.DataFrame,
    "nullable pandas": lambda X: pd.DataFrame(X).convert_dtypes(),
    "Arrow": lambda X: pa.table({"a": X[:, 0], "b": X[:, 1]}),
    "CSR": sparse.csr_matrix,
    "CSC": sparse.csc_matrix,
}


@pytest.fixture(scope="module", params=STEPS)
def pair(request):
    X = np.column_stack([np.zeros(256), np.arange(-128.0, 128)])
    model = make_pipeline(STEPS[request.param](), DecisionTreeRegressor()).fit(X, X[:, 1])
    return model, earlyvote.accelerate(model)


@pytest.mark.parametrize("container", WRAPPING)
def test_a_product_that_fits_is_answered(pair, container):
    X = np.array([[0, 42], [1, -42], [0, 0]], np.int8)
    assert pair[1].predict(WRAPPING[container](X)).tolist() == [42, -42, 0]


@pytest.mark.parametrize("container", WRAPPING)
@pytest.mark.parametrize(
    ("dtype", "value"), [(np.int8, 43), (np.int8, -128), (np.uint8, 86), (np.int64, 2**62)]
)
def test_a_product_that_wraps_around_is_refused(pair, container, dtype, value):
    X = np.array([[0, 1], [0, value]], dtype)
    if container.endswith("tuples") and (X[1, 1] * 1).dtype != dtype:
        pytest.skip("NumPy 1 widens the product of two scalars.")
    with pytest.raises(ValueError, match=r"row 1, column (1|'b') overflows.*transformer_weights"):
        pair[1].predict(WRAPPING[container](X))


def test_polars_does_not_wrap_around(pair):
    X = np.array([[0, 1], [0, -128]], np.int8)
    model, fast = pair
    assert fast.predict(pl.DataFrame(X)).tolist() == model.predict(X.astype(float)).tolist()
