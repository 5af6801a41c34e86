"""A row has one answer, whatever holds it. The oracle is the original, on its training rows."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    IsolationForest,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from xgboost import XGBClassifier

import earlyvote as ev
from earlyvote.predictor import compiled_of, read_predictor, write_predictor
from earlyvote.runtime import outputs
from earlyvote.storage.files import round_trip
from tests.helpers import clean_form

pytestmark = [
    pytest.mark.filterwarnings("ignore:X does not have valid feature names"),
    pytest.mark.filterwarnings("ignore:'force_all_finite' was renamed"),  # By LightGBM 4.5.
    pytest.mark.filterwarnings("ignore:scipy.optimize"),  # By scikit-learn 1.6.
]
JOBS = ["a", "b", "b", "c", "d", "b", None, None] * 15
AGES = np.arange(len(JOBS)) % 3 * 1.0
LABELS = np.array([{"a": 1, None: 2}.get(job, 0) for job in JOBS])


def objects(jobs, blank):
    cells = [blank if job is None else job for job in jobs]
    return pd.DataFrame({"job": pd.Series(cells, dtype=object), "age": AGES[: len(jobs)]})


def arrow(column):
    return pa.table({"job": column, "age": AGES[: len(column)]})


def typed_containers(jobs):
    """Give the same rows in each container that has just one spelling of missing."""
    text, frame = pa.array(jobs, pa.string()), objects(jobs, None)
    coded, views = text.dictionary_encode(), pa.array(jobs, pa.string_view())
    names = coded.dictionary.to_pylist()
    coded_views = pa.DictionaryArray.from_arrays(coded.indices, pa.array(names, pa.string_view()))
    null_among_values = text.dictionary_encode(null_encoding="encode")
    polars = pl.from_arrow(arrow(text))
    return {
        "pandas string": frame.astype({"job": "string"}),
        "pandas category": frame.astype({"job": "category"}),
        "pandas views": frame.assign(job=pd.arrays.ArrowExtensionArray(views)),
        "Polars": polars,
        "Polars category": polars.cast({"job": pl.Categorical}),
        "Polars enum": polars.cast({"job": pl.Enum(["z", *names])}),
        "Arrow": arrow(text),
        "Arrow large": arrow(text.cast(pa.large_string())),
        "Arrow views": arrow(views),
        "Arrow dictionary": arrow(coded),
        "Arrow dictionary of views": arrow(coded_views),
        "Arrow null among values": arrow(
            pa.chunked_array([null_among_values[:3], null_among_values[3:]])
        ),
        "Arrow runs": arrow(pc.run_end_encode(pa.array(["z", *jobs]))[1:]),
        "Arrow chunks": arrow(pa.chunked_array([views[:3], views[3:3], views[3:]])),
        "Arrow batch": arrow(coded).to_batches()[0],
    }


def object_containers(jobs, blank):
    frame = objects(jobs, blank)
    rows = frame.to_numpy().tolist()
    dicts = [{"job": job, "age": age} for job, age in rows]
    return {f"objects, {blank}": frame, f"dicts, {blank}": dicts, f"lists, {blank}": rows}


def every_container(jobs):
    found = typed_containers(jobs)
    for blank in (None, np.nan, pd.NA):
        found |= object_containers(jobs, blank)
    return found


def forest():
    return RandomForestClassifier(5, max_features=None, random_state=0)


def lightgbm(**options):
    small = {"min_child_samples": 1, "min_data_in_bin": 1, "min_data_per_group": 1}
    return LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1, **small, **options)


def xgboost(**options):
    return XGBClassifier(n_estimators=3, n_jobs=1, enable_categorical=True, **options)


def histogram():
    return HistGradientBoostingClassifier(categorical_features=[0], min_samples_leaf=1, max_iter=5)


def behind(*steps, last=None):
    branch = make_column_transformer((make_pipeline(*steps), ["job"]), remainder="passthrough")
    return make_pipeline(branch, forest() if last is None else last)


def one_hot():
    return OneHotEncoder(handle_unknown="ignore", sparse_output=False)


class OwnEncoder(OneHotEncoder):
    """It runs its own code."""


def unchanged(X):
    return X


def saved(fast):
    return round_trip(write_predictor(fast, False), lambda r: read_predictor(r, 1, False))


def assert_one_answer(fast, expected, containers, original=None):
    for name, X in containers.items():
        assert_allclose(fast.predict_proba(X), expected[: len(X)], atol=1e-6, err_msg=name)
        compiled = compiled_of(fast)
        step_by_step = compiled.run_reference(
            X, outputs.response(compiled.model, "predict_proba"), 1
        )
        assert_allclose(step_by_step, expected[: len(X)], atol=1e-6, err_msg=name)
        if original is not None and not name.startswith("lists"):
            theirs = original.predict_proba(clean_form(fast, X))
            assert_allclose(theirs, expected[: len(X)], atol=1e-6, err_msg=name)


MODELS = {
    "one-hot": behind(one_hot()),
    "strict ordinal": behind(OrdinalEncoder(encoded_missing_value=-1)),
    "imputer": behind(SimpleImputer(strategy="constant"), one_hot()),
    "imputer with flags": behind(
        SimpleImputer(strategy="most_frequent", add_indicator=True), OrdinalEncoder()
    ),
    "histogram": histogram(),
}


@pytest.mark.parametrize("blank", [np.nan, None])
@pytest.mark.parametrize("name", MODELS)
def test_every_null_is_the_missing_value_that_was_learned(name, blank):
    X = objects(JOBS, blank) if blank is not None else typed_containers(JOBS)["Polars"]
    model = clone(MODELS[name]).fit(X, LABELS)
    expected, fast = model.predict_proba(X), ev.accelerate(model)
    assert model.predict(X)[6] == 2
    containers = every_container(JOBS[:24])
    if (name, blank) == ("imputer with flags", None):  # Its fit may have filled NaN, unseen.
        containers = {key: rows for key, rows in containers.items() if "nan" not in key}
    assert_one_answer(fast, expected, containers, model)
    assert_one_answer(saved(fast), expected, {k: X[:8] for k, X in containers.items()})


@pytest.mark.parametrize("make", [lightgbm, xgboost])
def test_boosters_read_categories_from_any_container(make):
    X = objects(JOBS, np.nan).astype({"job": "category"})
    model = make().fit(X, LABELS)
    containers = every_container(JOBS[:24])
    assert_one_answer(ev.accelerate(model), model.predict_proba(X), containers, model)
    for library in (pl.DataFrame, pa.table, pd.DataFrame):  # A lone null has no type.
        found = ev.accelerate(model).predict_proba(library({"job": [None], "age": AGES[6:7]}))
        assert_allclose(found, model.predict_proba(X[6:7]), atol=1e-6)


def test_catboost_reads_categories_from_any_container():
    X = objects(jobs := [job or "e" for job in JOBS], None)
    model = CatBoostClassifier(5, cat_features=["job"], verbose=0, allow_writing_files=False)
    expected = model.fit(X, LABELS).predict_proba(X)
    assert_one_answer(ev.accelerate(model), expected, every_container(jobs[:24]))


@pytest.mark.parametrize(
    "model",
    [
        behind(OwnEncoder(handle_unknown="ignore", sparse_output=False)),
        VotingClassifier(
            [(name, behind(one_hot(), last=LogisticRegression())) for name in "ab"], voting="soft"
        ),
    ],
    ids=["step", "members"],
)
def test_code_that_is_not_ours_gets_the_clean_form(model):
    model = clone(model).fit(X := objects(JOBS, np.nan), LABELS)
    frames = {k: X for k, X in every_container(JOBS[:8]).items() if not k.startswith("lists")}
    assert_one_answer(ev.accelerate(model), model.predict_proba(X), frames, model)


@pytest.mark.filterwarnings("ignore::UserWarning")  # No stage pays for so quick a model.
def test_the_original_behind_a_learned_stage_gets_the_clean_form():
    X = pd.concat([objects(JOBS, np.nan)] * 10, ignore_index=True)
    model = behind(one_hot(), last=LogisticRegression()).fit(X[:120], LABELS)
    fast = ev.accelerate(model, max_disagreement=0.05, calibration=X.assign(age=X.index / 400))
    for rows in typed_containers(JOBS[:8]).values():
        assert_allclose(fast.predict_proba(rows), model.predict_proba(X[:8]))


def test_boosters_among_members_get_the_categories_of_their_fit():
    X = objects(JOBS, np.nan).astype({"job": "category"})
    members = [lightgbm().fit(X, LABELS), behind(one_hot()).fit(X, LABELS)]
    fast, expected = ev.accelerate(members), members[0].predict(X)
    for name, rows in typed_containers(JOBS[:8]).items():
        assert_array_equal(fast.predict(rows), expected[:8], err_msg=name)


def test_the_original_takes_the_clean_form_of_its_own_training_rows():
    X = pa.table({"job": JOBS, "floor": LABELS})
    model = make_pipeline(OrdinalEncoder(), forest()).fit(X, LABELS)
    assert ev.accelerate(model, example=X).audit(X, original=model).disagreement == 0


def test_our_steps_respell_what_a_custom_step_hands_on():
    model = make_pipeline(FunctionTransformer(unchanged), clone(MODELS["imputer"]))
    model.fit(X := objects(JOBS, np.nan), LABELS)
    frames = {"None": objects(JOBS, None), "Polars": typed_containers(JOBS)["Polars"]}
    assert_one_answer(ev.accelerate(model), model.predict_proba(X), frames)


@pytest.mark.parametrize(
    "model",
    [
        behind(one_hot()),
        behind(
            OrdinalEncoder(
                handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-1
            )
        ),
        behind(SimpleImputer(strategy="most_frequent"), one_hot()),
        histogram(),
    ],
    ids=["one-hot", "NaN like unknown", "imputer", "histogram"],
)
def test_none_and_nan_stay_apart_where_both_were_learned(model):
    jobs = [np.nan if job == "a" else job for job in JOBS]
    jobs = ["b" if job == "c" else job for job in jobs]  # An imputer then fills with that.
    model = clone(model).fit(X := objects(jobs, None), LABELS)
    expected, fast = model.predict_proba(X), ev.accelerate(model)
    assert abs(expected[0] - expected[6]).max() > 0.1
    assert_one_answer(saved(fast), expected, object_containers(jobs, None), model)
    nulls = pl.DataFrame({"job": ["b", None], "age": AGES[[1, 6]]})
    assert_allclose(fast.predict_proba(nulls), expected[[1, 6]])


def test_a_stored_encoder_shows_its_spelling_by_its_tables():
    X = typed_containers(JOBS)["Polars"]
    model = clone(MODELS["one-hot"]).fit(X, LABELS)
    record = write_predictor(ev.accelerate(model), False)
    schema = record["steps"][0]["branches"][0]["steps"][0]["schema"]
    assert (schema.pop("saw_none"), schema.pop("saw_nan")) == ([0], [])
    stored = round_trip(record, lambda r: read_predictor(r, 1, False))
    assert_one_answer(stored, model.predict_proba(X), object_containers(JOBS, np.nan))


def test_an_audit_compares_with_the_clean_form():
    model = clone(MODELS["one-hot"]).fit(objects(JOBS, np.nan), LABELS)
    for X in typed_containers(JOBS).values():
        assert ev.accelerate(model).audit(X, original=model, max_rows=50).disagreement == 0


DAYS = [datetime.date(2020, 1, day) for day in (1, 3, 9)] * 10
THIRDS = np.array([1, 0, 2] * 10)


@pytest.mark.parametrize("blank", [[], [None]])
@pytest.mark.parametrize("model", [histogram(), make_pipeline(one_hot(), forest())], ids=type)
def test_a_date_is_its_midnight(model, blank):
    days, y = DAYS + blank * 9, np.append(THIRDS, [3] * 9 * len(blank))
    times = pd.DataFrame({"day": pd.to_datetime(days)})
    containers = {
        "dates": pd.DataFrame({"day": days}),
        "times": times,
        "timestamps": times.astype(object),
        "Polars": pl.DataFrame({"day": days}),
        "Arrow": pa.table({"day": days}),
        "dicts": [{"day": day} for day in days],
    }
    for X in (containers["dates"], times):
        fitted = clone(model).fit(X, y)
        assert_one_answer(ev.accelerate(fitted), fitted.predict_proba(X), containers, fitted)


NUMBERS = np.random.default_rng(0).integers(0, 6, (200, 4)).astype(float)


@pytest.mark.parametrize("make", [xgboost, lightgbm, forest])
def test_byte_order_and_the_order_of_sparse_entries_do_not_count(make):
    X = NUMBERS + 1 + 1e-9
    model, tidy = make().fit(X, X[:, 0] > 3), sparse.csc_matrix(X)
    order = np.arange(tidy.nnz).reshape(4, -1)[:, ::-1].ravel()
    swapped = X.astype(X.dtype.newbyteorder())
    containers = {
        "swapped": swapped,
        "swapped frame": pd.DataFrame(swapped),
        "unsorted": sparse.csc_matrix((tidy.data[order], tidy.indices[order], tidy.indptr)),
    }
    fast = ev.accelerate(model)
    for name, rows in containers.items():
        for found in (fast, rows), (model, clean_form(fast, rows)):
            assert_allclose(found[0].predict_proba(found[1]), model.predict_proba(X), 1e-6, 0, name)
    assert_array_equal(containers["unsorted"].indices, tidy.indices[order])


@pytest.mark.parametrize("model", [forest(), IsolationForest(n_estimators=5)], ids=type)
def test_nan_in_sparse_rows_goes_where_it_does_in_dense_ones(model):
    X = np.where(NUMBERS == 1, np.nan, NUMBERS)
    model = clone(model).fit(X, ~(NUMBERS[:, 0] > 2))
    fast, method = ev.accelerate(model), "score_samples" if hasattr(model, "offset_") else "predict"
    for rows in sparse.csr_array(X), pd.DataFrame(X).astype(pd.SparseDtype(float, 0)):
        assert_allclose(getattr(fast, method)(rows), getattr(model, method)(X))
        assert_array_equal(clean_form(fast, rows), X)


@pytest.mark.parametrize("make", [lightgbm, xgboost, lambda: xgboost(missing=1)])
def test_categories_that_are_numbers_are_never_taken_for_codes(make):
    ids = (THIRDS * 2 + 1).tolist()
    model = make().fit(X := pd.DataFrame({"id": pd.Categorical(ids)}), THIRDS)
    containers = {
        "reversed": pd.DataFrame({"id": pd.Categorical(ids, [5, 3, 1])}),
        "Polars": pl.DataFrame({"id": ids}),
        "Arrow": pa.table({"id": pa.array(ids).dictionary_encode()}),
        "batch": pa.record_batch({"id": ids}),
        "dicts": [{"id": value} for value in ids],
    }
    assert_one_answer(ev.accelerate(model), model.predict_proba(X), containers, model)


@pytest.mark.parametrize("values", [[0.0, 1.0], [1, 0], [0, 1, 2]])
def test_true_is_one_to_lightgbm(values):
    flags = pd.DataFrame({"flag": pd.Categorical(THIRDS > 0)})
    numbers = pd.DataFrame({"flag": pd.Categorical((THIRDS > 0).astype(int), values)})
    for X, other in (flags, numbers), (numbers, flags):
        model = lightgbm().fit(X, THIRDS)
        assert_one_answer(ev.accelerate(model), model.predict_proba(X), {"other": other}, model)


def test_a_model_fitted_on_numbers_takes_no_frame_s_codes_for_them():
    X = THIRDS[:, None] * 2.0 + 1
    frame = pd.DataFrame({0: pd.Categorical(X[:, 0])})
    model = lightgbm().fit(X, THIRDS, categorical_feature=[0])
    assert_one_answer(ev.accelerate(model), model.predict_proba(X), {"category": frame}, model)
    decimals = pd.DataFrame({0: pd.Categorical(map(Decimal, X[:, 0]))})
    assert_array_equal(ev.accelerate(model).predict(decimals), model.predict(X))
    for rows in (frame, decimals):
        with pytest.raises(ValueError, match="may be a code or a value"):
            ev.accelerate(xgboost(feature_types=["c"]).fit(X, THIRDS)).predict(rows)
    with pytest.raises(ValueError, match="Polars makes up its own"):
        ev.accelerate(model).predict(pl.DataFrame({"0": ["b", "a"]}).cast(pl.Categorical))


def test_a_pipeline_refuses_masked_cells_that_its_original_would_read():
    model = make_pipeline(SimpleImputer(), forest()).fit(NUMBERS, NUMBERS[:, 0] > 2)
    for fast in (ev.accelerate(model), pickle.loads(pickle.dumps(ev.accelerate(model)))):
        with pytest.raises(ValueError, match="masked cells"):
            fast.predict(np.ma.masked_equal(NUMBERS, 3))
