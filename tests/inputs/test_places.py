"""An error about a value names the user's own row and column, whatever steps lie between."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import IncrementalPCA
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.feature_selection import VarianceThreshold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import earlyvote as ev

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.random((60, 4)), columns=["age", "pay", "debt", "rent"])
X = X.assign(town=RANDOM.choice(["Ayr", "Bath"], 60), constant=1.0)


def fit(*steps):
    return make_pipeline(*steps, GradientBoostingClassifier(n_estimators=2)).fit(X, X["age"] > 0.5)


def by_column(*more):
    first = (OneHotEncoder(), ["town"]), (StandardScaler(), ["pay"])
    return make_column_transformer(*first, *more, remainder="passthrough")


def spoilt(column, value):
    rows = X.astype({column: object} if isinstance(value, str) else {})
    rows.loc[41, column] = value
    return rows


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("column", "value"),
    [("pay", np.nan), ("pay", np.inf), ("pay", "high"), ("rent", 1e300), ("town", "York")],
)
def test_after_plain_steps(is_loaded, column, value, tmp_path):
    fast = ev.accelerate(fit(by_column(), VarianceThreshold()))
    if is_loaded:
        fast.save(tmp_path / "model.ev")
        fast = ev.load(tmp_path / "model.ev")
    for method in (fast.predict, fast.predict_proba, fast.decide):
        with pytest.raises(ValueError, match=f"row 41, column '{column}'") as raised:
            method(spoilt(column, value).iloc[:, ::-1])
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize(
    ("column", "value"), [("age", np.nan), ("debt", np.nan), ("rent", np.inf), ("town", "York")]
)
def test_beside_and_through_steps_that_are_not_ours(column, value):
    others = (FunctionTransformer(np.sqrt), ["debt"]), (IncrementalPCA(1), ["constant", "rent"])
    with pytest.raises(ValueError, match=f"row 41, column '{column}'"):
        ev.accelerate(fit(by_column(*others))).predict(spoilt(column, value))


def test_a_column_that_mixes_several_says_whose_it_is():
    fast = ev.accelerate(fit(by_column((IncrementalPCA(1), ["debt", "rent"]))))
    with pytest.raises(ValueError, match="row 41, column 3 of the output of ColumnTransformer"):
        fast.predict(spoilt("rent", 1e300))


def test_in_calibration_rows():
    with pytest.raises(ValueError, match="row 41, column 'pay'"):
        ev.accelerate(
            fit(by_column()), max_disagreement=0.1, calibration=spoilt("pay", np.nan)[:50]
        )


def test_in_the_sample_of_an_audit():
    with pytest.raises(ValueError, match="row 41, column 'pay'"):
        ev.accelerate(fit(by_column())).audit(spoilt("pay", np.nan), max_rows=55)
