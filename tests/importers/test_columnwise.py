"""The steps of category_encoders and feature-engine, against the original pipelines' answers."""

import contextlib
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import earlyvote as ev
from earlyvote.importers.sklearn.transformers import read_pipeline
from earlyvote.inputs.numbers import CellError
from tests.compiler.data import only_compiled

ce = pytest.importorskip("category_encoders")
encoding = pytest.importorskip("feature_engine.encoding")
discretisation = pytest.importorskip("feature_engine.discretisation")
imputation = pytest.importorskip("feature_engine.imputation")
outliers = pytest.importorskip("feature_engine.outliers")
selection = pytest.importorskip("feature_engine.selection")

# The libraries warn about unknown categories, and pandas warns about the libraries.
pytestmark = pytest.mark.filterwarnings("ignore")

JOBS = ["clerk", "cook", "nurse", "pilot", "vet"]
LABELS, NUMBERS = ["job", "zone"], ["age", "debt"]


def make_rows(n_rows=300, gaps=False, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": random.integers(18, 80, n_rows),
            "job": random.choice(JOBS, n_rows, p=[0.4, 0.3, 0.2, 0.06, 0.04]),
            "debt": random.lognormal(size=n_rows),
            "zone": random.choice([1, 2, 30], n_rows),
        }
    )
    score = X.age / 40 + X.job.isin(["cook", "vet"]) - np.log(X.debt) / 2 + (X.zone == 2)
    y = (score + 2 * random.normal(size=n_rows) > 2).astype(int)
    if gaps:
        X[["job", "debt"]] = X[["job", "debt"]].mask(random.random((n_rows, 2)) < 0.15)
    return X, y


def booster():
    return LGBMClassifier(n_estimators=12, min_child_samples=3, n_jobs=1, verbose=-1)


def as_polars(X):
    """Convert through Arrow. Polars has no dtype for numeric categories."""
    X = X.astype({"zone": "int64"})
    return pl.from_arrow(pa.Table.from_pandas(X, preserve_index=False))


def odd_rows(X):
    """Yield frames of two rows. The second has an unknown, missing or extreme cell."""
    odd = {"job": ["new", np.nan], "zone": [7, np.nan], "debt": [np.nan, np.inf, -5.0, 1e9]}
    for name in odd.keys() & set(X.columns):
        for value in odd[name]:
            rows = X.dropna().head(2).reset_index(drop=True)
            yield name, rows.assign(**{name: [rows[name][0], value]})


def assert_same_step(transformer, X):
    """The step is converted, and gives the same frames and the same refusals."""
    (step,) = read_pipeline([transformer], None)
    assert step.kind == "by_case"
    pd.testing.assert_frame_equal(
        *(own.transform(X).astype(object) for own in (step, transformer)), check_exact=True
    )
    for name, rows in odd_rows(X):
        try:
            expected = transformer.transform(rows)
        except ValueError:
            with pytest.raises(CellError, match=f"row 1, column '{name}'"):
                step.transform(rows)
        else:
            found = step.transform(rows)
            pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True)


ENCODERS = sorted(set(ce.__all__) - {"HashingEncoder", "MultiHotEncoder"})


OPTIONS = [("value", "value", True), ("error", "return_nan", True), ("return_nan", "error", False)]


@pytest.mark.parametrize(
    ("name", "unknown", "missing", "gaps"),
    [(name, *OPTIONS[i]) for place, name in enumerate(ENCODERS) for i in (0, 1 + place % 2)],
)
def test_every_category_encoder(name, unknown, missing, gaps):
    if name in ("CatBoostEncoder", "LeaveOneOutEncoder") and pd.__version__.startswith("2."):
        gaps = False  # Once fitted on gaps, they tell None from NaN there, and run their own code.
    X, y = make_rows(80, gaps)
    if (name, unknown) == ("CountEncoder", "error"):  # It cannot be fitted with "return_nan".
        missing = "value"
    encoder = getattr(ce, name)
    assert_same_step(
        encoder(cols=LABELS, handle_unknown=unknown, handle_missing=missing).fit(X, y), X
    )


BINS = {"debt": [0, 0.5, 2, 100]}
TREE = DecisionTreeClassifier(max_depth=2, random_state=0)
ON_LABELS = {"variables": LABELS, "ignore_format": True}
ON_WHOLE_ROWS = [
    ce.OneHotEncoder(handle_unknown="indicator", handle_missing="indicator", use_cat_names=True),
    ce.BinaryEncoder(cols=LABELS, handle_unknown="indicator", drop_invariant=True),
    ce.CountEncoder(min_group_size=0.1, normalize=True),
    ce.TargetEncoder(cols=LABELS, min_group_size=0.1),
    ce.OrdinalEncoder(mapping=[{"col": "job", "mapping": {"cook": 5, "clerk": 2}}]),
    ce.LeaveOneOutEncoder(sigma=0.3),
    ce.WOEEncoder(randomized=True),
    *(encoding.OrdinalEncoder(unseen=own, **ON_LABELS) for own in ("ignore", "raise", "encode")),
    encoding.CountFrequencyEncoder("frequency", missing_values="ignore"),
    encoding.MeanEncoder(unseen="encode", smoothing="auto"),
    encoding.WoEEncoder(variables="zone", ignore_format=True),
    encoding.DecisionTreeEncoder(regression=False, cv=2, param_grid={"max_depth": [2]}),
    encoding.OneHotEncoder(drop_last=True, **ON_LABELS),
    encoding.OneHotEncoder(top_categories=2),
    encoding.RareLabelEncoder(tol=0.1, n_categories=2),
    outliers.Winsorizer("iqr", "both", 0.5, add_indicators=True, variables=NUMBERS),
    outliers.Winsorizer("quantiles", "left", missing_values="ignore"),
    outliers.ArbitraryOutlierCapper({"debt": 2.1, "age": 60}, {"age": 30.5}),
    discretisation.EqualFrequencyDiscretiser(NUMBERS, q=4),
    discretisation.EqualWidthDiscretiser(NUMBERS, return_object=True),
    discretisation.GeometricWidthDiscretiser(NUMBERS, bins=4, return_boundaries=True),
    *(discretisation.ArbitraryDiscretiser(BINS, errors=own) for own in ("ignore", "raise")),
    *(
        discretisation.DecisionTreeDiscretiser(
            "debt", own, 3, cv=2, param_grid={"max_depth": [2]}, regression=False, scoring="roc_auc"
        )
        for own in ("prediction", "bin_number")
    ),
    selection.DropFeatures(["job", "debt"]),
    selection.DropConstantFeatures(tol=0.38),
    selection.DropDuplicateFeatures(),
    selection.DropCorrelatedFeatures(threshold=0.01),
    selection.SmartCorrelatedSelection(threshold=0.01),
    selection.DropHighPSIFeatures(bins=3),
    selection.MRMR(method="FCD", max_features=1, regression=False),
    selection.SelectByInformationValue(["zone"], bins=2),
    selection.SelectByTargetMeanPerformance(NUMBERS, bins=2, cv=2),
    selection.ProbeFeatureSelection(TREE, cv=2),
    selection.RecursiveFeatureAddition(TREE, cv=2),
    selection.RecursiveFeatureElimination(TREE, cv=2),
    selection.SelectByShuffling(TREE, cv=2, random_state=0),
    selection.SelectBySingleFeaturePerformance(TREE, cv=2),
]
ON_GAPS = [
    imputation.MeanMedianImputer(),
    imputation.ArbitraryNumberImputer(-1),
    imputation.EndTailImputer(),
    imputation.AddMissingIndicator(),
    imputation.CategoricalImputer(),
    imputation.CategoricalImputer("frequent", return_object=True),
    imputation.CategoricalImputer(fill_value=0, variables="zone", ignore_format=True),
]


def name_of(value):
    return type(value).__name__


@pytest.mark.parametrize("transformer", ON_WHOLE_ROWS + ON_GAPS, ids=name_of)
def test_each_step_with_its_options(transformer):
    X, y = make_rows(gaps=transformer in ON_GAPS)
    assert_same_step(clone(transformer).fit(X, y), X)


def credit_steps():
    return [
        imputation.AddMissingIndicator(),
        imputation.MeanMedianImputer(),
        imputation.CategoricalImputer(),
        encoding.RareLabelEncoder(tol=0.1, n_categories=2),
        outliers.Winsorizer("iqr", "both", 0.5, add_indicators=True, variables=["debt"]),
        discretisation.EqualFrequencyDiscretiser(["age"], q=5, return_object=True),
        encoding.MeanEncoder(variables=["age", "job"]),
        selection.DropFeatures(["job_na"]),
    ]


PIPELINES = {
    "target": lambda: [ce.TargetEncoder(cols=LABELS), booster()],
    "one-hot": lambda: [ce.OneHotEncoder(cols=LABELS), XGBClassifier(n_estimators=8, n_jobs=1)],
    "array": lambda: [ce.BinaryEncoder(return_df=False), StandardScaler(), booster()],
    "credit": lambda: [*credit_steps(), booster()],
    "branches": lambda: [
        make_column_transformer(
            (make_pipeline(SimpleImputer(strategy="most_frequent"), ce.CountEncoder()), ["job"]),
            (ce.CatBoostEncoder(cols=["zone"]), "zone"),
            (imputation.EndTailImputer(), NUMBERS),
        ),
        booster(),
    ],
    "before scikit-learn": lambda: [
        imputation.CategoricalImputer(),
        encoding.RareLabelEncoder(tol=0.1, n_categories=2),
        make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough"),
        booster(),
    ],
}


def assert_same_everywhere(model, X, tmp_path):
    fast, expected = ev.accelerate(model), model.predict_proba(X)
    fast.save(tmp_path / "model.ev")
    table = pa.Table.from_pandas(X, preserve_index=False)
    for own in (fast, ev.load(tmp_path / "model.ev"), pickle.loads(pickle.dumps(fast))):
        for rows in (X, table, as_polars(X)):
            np.testing.assert_allclose(own.predict_proba(rows), expected, rtol=1e-6)
        with only_compiled():
            np.testing.assert_allclose(own.predict_proba(table.to_pylist()), expected, rtol=1e-6)
            assert own.predict(table.to_pylist()[0]) == expected[0].argmax()
    return fast


def new_rows():
    X = make_rows(gaps=True, seed=1)[0]
    X.loc[5:20, "job"], X.loc[15:30, "zone"] = "new", 7
    return X.set_axis(X.index[::-1])


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_are_fused_and_saved(name, tmp_path):
    model, X = make_pipeline(*PIPELINES[name]()).fit(*make_rows(gaps=True)), new_rows()
    fast = assert_same_everywhere(model, X, tmp_path)
    with only_compiled():
        for rows in (X, as_polars(X)):
            np.testing.assert_allclose(fast.predict_proba(rows), model.predict_proba(X), rtol=1e-6)


@pytest.mark.parametrize(
    "last",
    [booster(), XGBClassifier(n_estimators=8, enable_categorical=True, n_jobs=1)],
    ids=name_of,
)
@pytest.mark.parametrize("relabels", [False, True])
def test_categories_reach_the_booster(last, relabels, tmp_path):
    X, y = make_rows(gaps=True)
    X = X.astype(dict.fromkeys(LABELS, "category"))
    steps = [imputation.MeanMedianImputer()]
    if relabels:
        steps.append(imputation.CategoricalImputer(variables="job"))
        steps.append(encoding.RareLabelEncoder(0.1, 2, variables="job"))
    model = make_pipeline(*steps, clone(last)).fit(X, y)
    assert_same_everywhere(model, X, tmp_path)


@pytest.mark.parametrize("fitted_on", ["float32", "float64"])
def test_float32_is_rounded_as_pandas_does(fitted_on):
    X = make_rows(gaps=True)[0][NUMBERS]
    for transformer in (
        imputation.MeanMedianImputer("mean"),
        imputation.ArbitraryNumberImputer(0.1),
        outliers.ArbitraryOutlierCapper({"debt": 1.1}, missing_values="ignore"),
    ):
        (step,) = read_pipeline([transformer.fit(X.astype(fitted_on))], None)
        found, expected = (own.transform(X.astype("float32")).debt for own in (step, transformer))
        pd.testing.assert_series_equal(found, expected, check_exact=True)


@pytest.fixture(scope="module")
def credit():
    model = make_pipeline(*PIPELINES["credit"]()).fit(*make_rows(gaps=True))
    return model, ev.accelerate(model)


@settings(max_examples=25)
@given(data=st.data())
def test_any_rows_get_the_originals_answer_or_refusal(credit, data):
    model, fast = credit
    points = [*model[4].right_tail_caps_.values(), *model[5].binner_dict_["age"][1:-1]]
    near = [float(np.nextafter(p, p + side)) for p in points for side in (-1, 0, 1)]
    number = st.sampled_from([*near, np.nan]) | st.floats()
    job = st.sampled_from([*JOBS, "Rare", "Missing", "", None])
    row = st.fixed_dictionaries({"age": number, "job": job, "debt": number, "zone": number})
    rows = data.draw(st.lists(row, min_size=1, max_size=4))
    X, expected = pd.DataFrame(rows).astype({"job": object}), None
    with contextlib.suppress(ValueError):
        expected = model.predict_proba(X)
    for given_rows in (rows, X):
        if expected is None:
            with pytest.raises(CellError, match="column '(age|debt)'"):
                fast.predict_proba(given_rows)
        else:
            np.testing.assert_allclose(fast.predict_proba(given_rows), expected, rtol=1e-9)


def test_a_refused_cell_is_named_though_its_column_is_dropped():
    X, y = make_rows()
    steps = encoding.RareLabelEncoder(0.1, 2), outliers.Winsorizer(variables="debt")
    coder = ce.OrdinalEncoder(cols=["zone"], handle_unknown="error")
    model = make_pipeline(*steps, coder, selection.DropFeatures(["job", "debt", "zone"]), booster())
    fast, rows = ev.accelerate(model.fit(X, y)), X.head(2).to_dict("records")
    with only_compiled():
        ev.accelerate(model).predict(rows)
    for name, value in (("job", None), ("debt", None), ("debt", np.inf), ("zone", 7)):
        changed = [rows[0], rows[1] | {name: value}]
        for given_rows in (changed, pd.DataFrame(changed), pl.DataFrame(changed)):
            with pytest.raises(CellError, match=f"row 1, column '{name}'"):
                fast.predict(given_rows)


def test_integers_stay_integers_for_a_later_steps_own_code():
    X, y = make_rows()
    capper = outliers.ArbitraryOutlierCapper({"age": 60})
    hasher = ce.HashingEncoder(cols=["age", "job"], max_process=1)  # It tells 60 from 60.0.
    model = make_pipeline(capper, hasher, booster()).fit(X, y)
    fast, X = ev.accelerate(model), X.head(30)
    for rows in (X, as_polars(X), X.to_dict("records")):
        np.testing.assert_allclose(fast.predict_proba(rows), model.predict_proba(X), rtol=1e-9)


def hasher():
    """It always runs its own code, and tells pandas's NA from NaN, and 2 from 2.0."""
    return ce.HashingEncoder(cols=LABELS, max_process=1)


class OwnBooster(LGBMClassifier):
    def predict_proba(self, X):
        return super().predict_proba(X)


def banded(X):
    return X.assign(job=np.sqrt(X.job).round().astype("string"))


WITH_A_RECORD = {
    "leave one out": lambda: make_pipeline(ce.LeaveOneOutEncoder(cols=LABELS), booster()),
    "ordered target": lambda: make_pipeline(ce.CatBoostEncoder(cols=LABELS), booster()),
    "first": lambda: make_pipeline(hasher(), booster()),
    "in a branch": lambda: make_pipeline(make_column_transformer((hasher(), LABELS)), booster()),
    "after a converted step": lambda: make_pipeline(
        imputation.MeanMedianImputer(), hasher(), booster()
    ),
    "after a function": lambda: make_pipeline(
        FunctionTransformer(lambda X: X.assign(debt=np.log(X.debt))), hasher(), booster()
    ),
    "in a member": lambda: VotingClassifier(
        [("a", make_pipeline(hasher(), OwnBooster(**booster().get_params())))], voting="soft"
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "string[python]") for name in WITH_A_RECORD), ("first", object)]
)
def test_dicts_get_the_dtypes_that_an_encoder_recorded(name, dtype):
    X, y = make_rows(120, gaps=True)
    X = X.astype({"job": dtype})
    model = WITH_A_RECORD[name]().fit(X, y ^ X.job.isna())
    X = X[:30]
    rows = X.astype(object).where(X.notna(), None).to_dict("records")
    fast = ev.accelerate(model, example=rows if name == "after a converted step" else None)
    np.testing.assert_allclose(fast.predict_proba(rows), model.predict_proba(X), rtol=1e-9)


def test_a_later_encoders_dtype_gives_way_if_an_earlier_step_fails_on_it():
    X, y = make_rows(120, gaps=True)
    X = X.assign(job=X.debt)
    model = make_pipeline(FunctionTransformer(banded), hasher(), booster()).fit(X, y)
    found = ev.accelerate(model).predict_proba(X[:20].to_dict("records"))
    np.testing.assert_allclose(found, model.predict_proba(X[:20]), rtol=1e-9)


def test_dates_that_are_dropped_later_are_fused():
    X, y = make_rows(gaps=True)
    X = X.assign(when=pd.Timestamp("2020-01-01"), note="text")
    steps = ce.TargetEncoder(cols=["job"]), selection.DropFeatures(["when", "note"])
    model = make_pipeline(*steps, booster()).fit(X, y)
    fast = ev.accelerate(model)
    with only_compiled():
        for rows in (X, as_polars(X), X.to_dict("records")):
            np.testing.assert_allclose(fast.predict_proba(rows), model.predict_proba(X), rtol=1e-9)


def test_columns_in_another_order(credit):
    (model, fast), X = credit, new_rows().iloc[:, ::-1]
    np.testing.assert_allclose(fast.predict_proba(X), model.predict_proba(X), rtol=1e-9)
    encoded = make_pipeline(*PIPELINES["target"]()).fit(*make_rows())
    with pytest.raises(ValueError, match="another order"):
        ev.accelerate(encoded).predict(X)


def test_a_file_needs_neither_library_nor_pandas(credit, tmp_path):
    absent = ["category_encoders", "feature_engine", "pandas", "sklearn"]
    (model, fast), X = credit, new_rows().head(20)
    fast.save(tmp_path / "model.ev")
    program = f"""if True:
        import sys; from math import nan
        sys.modules.update(dict.fromkeys({absent}))
        import earlyvote
        print(*earlyvote.load(sys.argv[1]).predict_proba({X.to_dict("records")!a})[:, 1])"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.ev"])
    np.testing.assert_allclose(np.array(printed.split(), float), model.predict_proba(X)[:, 1])


class Doubled(ce.OrdinalEncoder):
    def transform(self, X, **options):
        return super().transform(X, **options) * 2


@pytest.mark.parametrize(
    "transformer",
    [
        ce.HashingEncoder(max_process=1),
        ce.MultiHotEncoder(),
        ce.TargetEncoder(composite_cols=[("job", "zone")]),
        ce.OrdinalEncoder(handle_unknown=lambda value, _: -len(value) // 100),
        Doubled(),
        encoding.StringSimilarityEncoder(),
        encoding.RareLabelEncoder(0.1, 2, missing_values="ignore"),
        imputation.RandomSampleImputer(),
        imputation.DropMissingData(),
        outliers.OutlierTrimmer(),
    ],
    ids=name_of,
)
def test_other_steps_run_their_own_code(transformer):
    assert read_pipeline([transformer.fit(*make_rows())], None)[0].is_foreign


def test_an_untested_major_version_runs_its_own_code(monkeypatch):
    encoder = ce.TargetEncoder().fit(*make_rows())
    monkeypatch.setattr(ce, "__version__", "3.0.0")
    assert read_pipeline([encoder], None)[0].is_foreign


def test_verification_catches_a_step_that_depends_on_a_second_column(monkeypatch):
    X, y = make_rows()
    model, plain = (
        make_pipeline(ce.OrdinalEncoder(), booster()).fit(X, y),
        ce.OrdinalEncoder._transform,
    )

    def mixed(self, rows):
        return plain(self, rows).assign(job=lambda own: own.job + (own.age > 0.5))

    monkeypatch.setattr(ce.OrdinalEncoder, "_transform", mixed)
    with pytest.warns(UserWarning, match=r"OrdinalEncoder \(category_encoders .*\) differs"):
        fast = ev.accelerate(model)
    np.testing.assert_allclose(fast.predict_proba(X), model.predict_proba(X))
