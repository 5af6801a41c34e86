"""One-hot splits, counters and their combinations, against CatBoost's own answers."""

import json
import pickle
from functools import cache

import catboost
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer, StandardScaler

import earlyvote as ev
from earlyvote.inputs.column import Column
from earlyvote.inputs.hashing import hash_cell, hash_column
from earlyvote.inputs.numbers import locator
from tests.importers.catboost.support import (
    CATEGORIES,
    POLICIES,
    assert_equal,
    assert_same,
    halves,
    make,
    saved,
    shop,
    thirds,
)

FRAME, AMOUNT = shop()
NEW = shop(1100, seed=1, n_towns=15)[0]  # Three of its towns are unseen.


def fit(kind="Regressor", y=AMOUNT, **options):
    return make(kind, **{"iterations": 30, **options}).fit(FRAME, y, cat_features=CATEGORIES)


@cache
def combining(nan_mode="Min"):
    """CatBoost combines features only in models of 200 trees or more, unless it is told to."""
    return fit(max_ctr_complexity=4, depth=6, model_size_reg=0, nan_mode=nan_mode)


def test_the_hash_is_catboosts_for_every_length(tmp_path):
    random = np.random.default_rng(0)
    texts = ["".join(map(chr, random.integers(1, 128, n))) for n in [*range(200), 256, 257, 1000]]
    texts += ["é", "日本", "🙂" * 20, "a\0b", "-7", str(2**63 - 1)]
    pool = catboost.Pool([[text] for text in texts], np.arange(len(texts)), cat_features=[0])
    make("Regressor", iterations=1).fit(pool).save_model(tmp_path / "m.json", "json", pool=pool)
    listed = json.loads((tmp_path / "m.json").read_bytes())["features_info"]["cat_features_hash"]
    expected = {entry["value"]: entry["hash"] for entry in listed}
    expected = np.array([expected[text] for text in texts], np.uint32).view(np.int32)
    assert [hash_cell(text) for text in texts] == expected.tolist()
    assert [hash_cell(-7), hash_cell(np.int64(2**63 - 1))] == expected[-2:].tolist()
    kinds = pa.string(), pa.large_string(), pa.string_view()
    arrow = [pa.chunked_array([["x", *texts[:9]], [], texts[9:]], kind)[1:] for kind in kinds]
    for native in (np.array(texts, object), pl.Series(texts), pd.Series(texts), *arrow):
        hash_column(Column(native), locator(None), found := np.empty_like(expected))
        assert_equal(found, expected)


@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_combinations_of_every_sort(nan_mode, tmp_path):
    model = combining(nan_mode)
    counters = json.loads(saved(model, tmp_path, "json").read_bytes())["features_info"]["ctrs"]
    elements = [element for counter in counters for element in counter["elements"]]
    assert len({element["combination_element"] for element in elements}) == 3
    assert any(element.get("float_feature_index") == 0 for element in elements)
    for source in (model, saved(model, tmp_path, "cbm"), tmp_path / "model.json"):
        assert_same(model, NEW, ev.accelerate(source))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "counter",
    [
        "Borders:TargetBorderCount=5:Prior=0.3:Prior=-1:Prior=2",
        "Buckets:TargetBorderCount=3",
        "BinarizedTargetMeanValue:TargetBorderCount=7:CtrBorderCount=255",
        "Counter:CtrBorderCount=100:Prior=0.5",
    ],
)
def test_every_type_of_counter(counter, policy, tmp_path):
    options = {"simple_ctr": [counter], "combinations_ctr": [counter], "max_ctr_complexity": 3}
    model = fit(iterations=15, grow_policy=policy, **options)
    assert (
        counter.split(":")[0] in saved(model, tmp_path, "json").read_text().split("model_info")[0]
    )
    for source in (model, tmp_path / "model.json"):
        assert_same(model, NEW, fast := ev.accelerate(source))
    assert ("cannot answer" in repr(fast)) == counter.startswith("Binarized")  # It misreads those.


@pytest.mark.parametrize(
    ("kind", "y", "options"),
    [
        ("Classifier", halves(AMOUNT), {"max_ctr_complexity": 2, "ctr_leaf_count_limit": 5}),
        ("Classifier", thirds(AMOUNT), {"max_ctr_complexity": 2}),
        ("Classifier", thirds(AMOUNT), {"one_hot_max_size": 20}),
        ("Regressor", AMOUNT, {"ignored_features": ["town", "price", "count"]}),
        ("Regressor", AMOUNT, {"ignored_features": CATEGORIES}),
        ("Regressor", AMOUNT, {"depth": 0}),
    ],
)
def test_other_models(kind, y, options, tmp_path):
    model = fit(kind, y, **options)
    for source in (model, saved(model, tmp_path, "json")):
        assert_same(model, NEW, ev.accelerate(source))


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (np.column_stack([AMOUNT, FRAME["code"] % 3000]), {"loss_function": "MultiRMSE"}),
        (AMOUNT, {"simple_ctr": ["Borders:TargetBorderCount=1", "Borders:TargetBorderCount=4"]}),
    ],
)
def test_counts_that_json_loses(y, options, tmp_path):
    model = fit(y=y, **options)
    assert_same(model, NEW)
    reread = catboost.CatBoost().load_model(saved(model, tmp_path, "json"), "json")
    assert abs(reread.predict(NEW) - model.predict(NEW)).max() > 0.01
    with pytest.raises(ValueError, match="keeps only one.*Save the model as .cbm"):
        ev.accelerate(tmp_path / "model.json")


def test_a_sum_of_models():
    assert_same(catboost.sum_models([combining(), fit(max_ctr_complexity=2)]), NEW)


def _polars(frame):
    return pl.from_pandas(frame)


CONTAINERS = {
    "objects": lambda frame: frame.astype(object),
    "categories": lambda frame: frame.astype(dict.fromkeys(CATEGORIES, "category")),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow in pandas": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "python strings": lambda frame: frame.astype({"town": "string[python]", "code": "int16"}),
    "digits": lambda frame: frame.astype({"member": int}).astype({"code": str, "member": str}),
    "bytes": lambda frame: frame.assign(town=frame["town"].astype(object).str.encode("utf-8")),
    "reordered": lambda frame: frame.iloc[:, ::-1].assign(more="words"),
    "polars": _polars,
    "polars categories": lambda f: _polars(f).cast(
        {"town": pl.Categorical, "kind": pl.Enum(["", "new"])}
    ),
    "arrow": pa.table,
    "arrow categories": lambda frame: pa.table(
        frame.astype({"town": "category", "code": "category"})
    ),
    "batch": lambda frame: pa.RecordBatch.from_pandas(frame),
    "array": lambda frame: frame.to_numpy(),
    "lists": lambda frame: frame.to_numpy().tolist(),
    "tuples": lambda frame: tuple(frame.itertuples(index=False)),
    "dicts": lambda frame: frame.to_dict("records"),
    "dicts with None": lambda frame: _polars(frame).to_dicts(),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same(name):
    fast, expected = ev.accelerate(combining()), combining().predict(NEW)
    for n_rows in (len(NEW), 17, 16, 1):
        assert_equal(fast.predict(CONTAINERS[name](NEW[:n_rows])), expected[:n_rows])


def test_no_rows():
    assert ev.accelerate(combining()).predict(NEW[:0]).shape == (0,)


def test_integer_arrays_frames_and_sparse_matrices():
    X = np.random.default_rng(0).integers(-1, 4, (400, 3))
    model = make("Regressor").fit(X, X[:, 0] % 2 + X[:, 1] * X[:, 2], cat_features=[0, 2])
    mixed = pd.DataFrame(X).astype({1: float})
    for rows in (X, X.astype(np.int8), X > 0, scipy.sparse.csr_matrix(X), mixed):
        assert_same(model, rows)
    with pytest.raises(ValueError, match="row 0, column 0 holds the float"):
        ev.accelerate(model).predict(X.astype(float))


@given(
    st.lists(
        st.tuples(
            st.none() | st.floats() | st.integers(-5, 5),
            st.sampled_from(sorted(set(FRAME["town"]))) | st.text() | st.integers(-9, 9),
            st.integers(-(2**62), 2**62) | st.integers(0, 9),
            st.sampled_from(
                [0, "0", False, 1000, "1000", "1000.0", "01000", -2000, np.int16(2000)]
            ),
            st.sampled_from(["new", "", b"new", "New"]),
            st.sampled_from([True, 1, "1", "True", 0, np.False_]),
        ).map(list),
        min_size=1,
        max_size=20,
    )
)
def test_any_cells_in_lists_arrays_and_dicts(rows):
    fast, expected = accelerated(), combining().predict(rows)
    dicts = [dict(zip(FRAME, row, strict=True)) for row in rows]
    for X in (rows, np.array(rows, object), np.array(rows * 17, object), dicts):
        assert_equal(fast.predict(X)[: len(rows)], expected)


@cache
def accelerated():
    return ev.accelerate(combining())


@pytest.mark.parametrize("n_rows", [3, 1100])
@pytest.mark.parametrize(
    ("cell", "message"),
    [(1000.0, "holds the float 1000.0"), (np.nan, "is missing"), (None, "is missing")],
)
def test_floats_and_gaps_are_refused_as_by_catboost(cell, message, n_rows):
    frame = NEW[:n_rows].astype({"code": object})
    frame.loc[:2, "code"] = [1000, 1000, cell]
    with pytest.raises((catboost.CatBoostError, TypeError)):
        combining().predict(frame)
    for X in (frame, frame.to_dict("records"), frame.to_numpy(), frame.to_numpy().tolist()):
        with pytest.raises(
            ValueError, match=f"row 2, column ('code'|3) {message}.*text or integers"
        ):
            accelerated().predict(X)


@pytest.mark.parametrize("n_rows", [3, 1100])
@pytest.mark.parametrize("name", ["categories", "nullable", "polars", "polars categories", "arrow"])
def test_a_null_is_refused_in_its_own_row(name, n_rows):
    frame = NEW[:n_rows].assign(town=NEW["town"].mask(NEW.index == 2))
    with pytest.raises(ValueError, match="row 2, column 'town' is missing"):
        accelerated().predict(CONTAINERS[name](frame))


def test_other_faults_are_named():
    row, fast = NEW.iloc[0].to_dict(), accelerated()
    for X, message in [
        (NEW.drop(columns="town"), "Missing columns: 'town'"),
        (NEW.assign(price="dear"), "has text at row 0, column 'price'"),
        (NEW.to_numpy()[:, :5], "5 features, but CatBoostRegressor is expecting 6"),
        ([list(row.values())[:5]], "5 features"),
        (list(row.values()), "must be 2-D"),
        ({**row, "town": ["a"]}, "column 'town' holds a list"),
        ({**row, "price": "1"}, "has text at row 0, column 'price'"),
        ({name: cell for name, cell in row.items() if name != "kind"}, "lacks the key 'kind'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fast.predict(X)


def test_an_audit_keeps_from_catboost_what_would_crash_it():
    frame, folds = pl.from_pandas(NEW), make("Classifier", cat_features=tuple(CATEGORIES))
    for model in (combining(), CalibratedClassifierCV(folds, cv=2).fit(FRAME, halves(AMOUNT))):
        fast = ev.accelerate(model)
        assert fast.audit(frame, original=model).misread_rows == ()
        for X in (frame.cast({"code": float}), frame[:, ::-1]):
            with pytest.raises(
                ValueError, match="for categories, but '(code|price)' there is float"
            ):
                fast.audit(X, original=model)


def test_catboost_gets_no_polars_column_that_would_make_it_raise():
    frame, model = pl.from_pandas(NEW), combining()
    coded = frame.cast({"town": pl.Categorical})
    assert ev.accelerate(model, example=coded).audit(coded, original=model).misread_rows == ()
    numbers = frame.select("price")
    plain = make("Classifier").fit(numbers.to_pandas(), numbers["price"].to_numpy().argsort() % 2)
    for own, X in [(model, frame), (plain, numbers)]:
        with pytest.raises(ValueError, match="for numbers, but 'note' there is string"):
            ev.accelerate(own).audit(X.with_columns(note=pl.lit("x")), original=own)


def test_classifiers_with_categories_stop_early():
    model = fit("Classifier", halves(AMOUNT), iterations=80, max_ctr_complexity=2)
    fast = ev.accelerate(model, max_disagreement=0.02, calibration=shop(1500, seed=2)[0])
    assert fast.decide(NEW).n_members.mean() < 50
    audit = fast.audit(NEW.to_dict("records"), original=model)
    assert audit.misread_rows == ()
    assert audit.disagreement == (fast.predict(NEW) != model.predict(NEW)).mean() < 0.03


def _pipeline(step):
    front = make_column_transformer(
        (make_pipeline(SimpleImputer(), step), ["price"]),
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    last = make("Classifier", cat_features=tuple(CATEGORIES))
    return make_pipeline(front.set_output(transform="pandas"), last)


@pytest.mark.parametrize(
    "model",
    [
        make("Classifier", cat_features=CATEGORIES, max_ctr_complexity=3),
        _pipeline(StandardScaler()),
        _pipeline(SplineTransformer()),
        CalibratedClassifierCV(_pipeline(StandardScaler()), cv=2),
    ],
    ids=["alone", "pipeline", "foreign step", "calibrated"],
)
def test_pipelines_pickles_and_saved_files(model, tmp_path, request):
    fast = assert_same(model.fit(FRAME, thirds(AMOUNT)), NEW)
    copies = [fast, pickle.loads(pickled := pickle.dumps(fast))]
    assert b"earlyvote." not in pickled
    if "foreign" not in request.node.name:
        fast.save(tmp_path / "model.ev")
        copies.append(ev.load(tmp_path / "model.ev"))
    for copy in copies:
        assert_same(model, NEW, copy)
        assert_equal(copy.predict(NEW[:20].to_dict("records")), model.predict(NEW[:20]))
        with pytest.raises(ValueError, match="row 1, column 'town' is missing"):
            copy.predict(NEW.assign(town=NEW["town"].mask(NEW.index == 1)))
