"""Numbers in types that NumPy lacks. The oracle is the original, on its training rows."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import earlyvote as ev
from tests.inputs.test_one_answer import (
    assert_one_answer,
    behind,
    forest,
    histogram,
    lightgbm,
    one_hot,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:X does not have valid feature names"),
    pytest.mark.filterwarnings("ignore:'force_all_finite' was renamed"),  # By LightGBM 4.5.
]
CELLS = [5, None, 7] * 20
X = pd.DataFrame({"job": np.array(CELLS, float), "age": np.arange(60) % 2})
MODELS = {
    "forest": forest(),
    "histogram": histogram(),
    "LightGBM": lightgbm(),
    "scaler": make_pipeline(StandardScaler(), forest()),
    "imputer": make_pipeline(SimpleImputer(strategy="most_frequent"), forest()),
    "one-hot": behind(one_hot()),
}


def fitted(name):
    return clone(MODELS[name]).fit(X, np.arange(60) % 3)


@pytest.mark.parametrize("name", MODELS)
def test_an_arrow_dictionary_inside_pandas_is_read_by_its_values(name):
    coded = X.assign(job=pd.arrays.ArrowExtensionArray(pa.array(CELLS).dictionary_encode()))
    model, tables = fitted(name), {"all": coded, "few": coded[:2]}
    if name == "LightGBM":  # Fitted on a frame, it takes no column of categories for numbers.
        with pytest.raises(ValueError, match=r"categories in the columns \['job'\]"):
            ev.accelerate(model).predict(coded)
    else:
        assert_one_answer(ev.accelerate(model), model.predict_proba(X), tables, model)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "LightGBM"])
def test_categories_that_are_decimals_are_read_by_their_values(name):
    decimals = [cell and Decimal(cell) for cell in CELLS]
    coded = pa.array(decimals).dictionary_encode()
    inside = X.assign(job=pd.arrays.ArrowExtensionArray(coded))
    tables = {
        "Arrow": pa.table({"job": coded, "age": X["age"]}),
        "pandas": X.assign(job=pd.Categorical(decimals)),
        "Arrow inside pandas": inside,
        "few": inside[:2],
        "one": inside[:1],
    }
    assert_one_answer(ev.accelerate(model := fitted(name)), model.predict_proba(X), tables)


def test_a_decimal_nan_in_a_list_is_a_missing_category():
    typed = X.assign(job=pd.Categorical(CELLS), age=pd.Categorical(["young", "old"] * 30))
    fast = ev.accelerate(lightgbm().fit(typed, np.arange(60) % 3))
    expected = fast.predict_proba([[np.nan, None]])
    assert (fast.predict_proba([[Decimal("NaN"), None]]) == expected).all()


@pytest.mark.skipif(not hasattr(pl, "Int128"), reason="This Polars has no such type.")
@pytest.mark.parametrize("name", MODELS)
def test_integers_of_128_bits_are_read_by_their_values(name):
    wide = pl.DataFrame({"job": CELLS, "age": X["age"].tolist()}).cast(pl.Int128)
    tables = {"all": wide, "few": wide[:2], "mixed": wide.cast({"age": pl.Boolean})}
    fast = ev.accelerate(model := fitted(name))
    assert_one_answer(fast, model.predict_proba(X), tables, model)
    with pytest.raises(ValueError, match="column 'age' holds integers that do not fit in 64 bits"):
        fast.predict(wide.with_columns(pl.col("age") * 2**62 * 8))
