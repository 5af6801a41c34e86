"""Steps whose arithmetic fails, or changes its meaning, in some types of column."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor

import earlyvote

FLOATS = pd.DataFrame({"a": [0.0, 1, 2, 3], "b": [0.0, 1, 2, 3]})


def accelerated(step, X=FLOATS):
    return earlyvote.accelerate(make_pipeline(step, DecisionTreeRegressor()).fit(X, range(4)))


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sparse.csr_matrix])
def test_a_fill_that_the_integers_cannot_hold_is_refused(container):
    imputer = SimpleImputer(missing_values=-1, strategy="constant", fill_value=1000)
    fast = accelerated(imputer, FLOATS.to_numpy())
    X = np.array([[2, 2], [3, -1]], np.int8)
    assert fast.predict(container(X[:1])).tolist() == [2]
    with pytest.raises(ValueError, match=r"row 1, column 1 is missing.*int8 cannot hold"):
        fast.predict(container(X))


def test_weighted_categories_are_read_by_value():
    step = ColumnTransformer([("w", "passthrough", ["a", "b"])], transformer_weights={"w": 0.1})
    assert accelerated(step).predict(FLOATS[1:].astype("category")).tolist() == [1, 2, 3]


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_negated_booleans_are_refused(container):
    fast = accelerated(FunctionTransformer(np.negative))
    with pytest.raises(TypeError, match="Boolean column 'b'"):
        fast.predict(container({"a": [0.0, 1.0], "b": [False, True]}))
