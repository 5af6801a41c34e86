"""`Predictor.explain`: the user's columns, containers, reasons and refusals."""

import gc
import pickle
import sys
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, QuantileTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import DMatrix, XGBRegressor

import earlyvote as ev
from earlyvote.predictor import explainer_of, model_of
from earlyvote.tools.report.importance import measure_importance
from tests.compiler.data import CONTAINERS, MODELS, by_column, only_compiled, people, with_types
from tests.helpers import ROOT, run_python
from tests.importers.test_cover import AMOUNT, CODES, GAPPY, LABELS

X, Y = people(600)
BOOSTED = ensemble.GradientBoostingClassifier(n_estimators=2)


def last_steps_values(pipeline, rows, others=None):
    """Explain the pipeline's last estimator alone, on the transformed rows."""
    others = None if others is None else pipeline[:-1].transform(others)
    return ev.accelerate(pipeline[-1]).explain(pipeline[:-1].transform(rows), others).values


@pytest.fixture(scope="module")
def pipeline():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    return make_pipeline(by_column(numbers=numbers), MODELS["XGBoost"]()).fit(X, Y)


def test_the_values_of_a_columns_parts_are_summed(pipeline):
    """The fused program merges one-hot columns, which must not change their values."""
    names = pipeline[0].get_feature_names_out()
    owners = np.array([[column in name for column in X] for name in names])
    own = pipeline[-1].get_booster().predict(DMatrix(pipeline[0].transform(X)), pred_contribs=True)
    fast, against = ev.accelerate(pipeline), last_steps_values(pipeline, X, X[:20])
    with only_compiled():
        why = fast.explain(X)
        assert why.feature_names == tuple(X)
        assert_allclose(why.values, own[:, :-1] @ owners, rtol=0, atol=1e-5)
        assert_allclose(fast.explain(X, X[:20]).values, against @ owners, rtol=0, atol=1e-12)


@pytest.mark.parametrize("n_others", [0, 20])
def test_a_row_has_one_explanation(pipeline, n_others):
    fast = ev.accelerate(pipeline)
    others = X[:n_others] if n_others else None
    expected = fast.explain(X, others)
    stream = pa.RecordBatchReader.from_batches((t := pa.table(X)).schema, t.to_batches(250))
    found = [fast.explain(stream, others), fast.explain(X.iloc[:, ::-1], others)]
    found.append(fast.explain(X.to_dict("records")[0], others))
    for convert in CONTAINERS.values():
        background = convert(others) if n_others else None
        found += [fast.explain(convert(X[:n_rows]), background) for n_rows in (1, 3, 131)]
    for why in found:
        assert_array_equal(why.values, expected.values[: len(why.values)])
        assert_array_equal(why.base_values, expected.base_values[: len(why.values)])
    assert [len(why.values) for why in found[:6]] == [600, 600, 1, 1, 3, 131]


def test_the_reference_gives_the_same_bits(pipeline, monkeypatch):
    expected = ev.accelerate(pipeline).explain(X).values
    monkeypatch.setattr("earlyvote.compiler.lower.can_fuse", lambda model: False)
    assert_array_equal(ev.accelerate(pipeline).explain(X).values, expected)


@pytest.mark.parametrize("n_others", [0, 5])
def test_threads_blocks_and_memory(n_others):
    fast = ev.accelerate(LGBMRegressor(n_estimators=2, verbose=-1).fit(GAPPY, AMOUNT))
    others, many = GAPPY[:n_others] if n_others else None, np.tile(GAPPY, (500, 1))
    expected, fast.n_jobs = np.tile(fast.explain(GAPPY, others).values, (500, 1)), 2
    tracemalloc.start()
    why = fast.explain(many, others)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(why.values, expected)
    assert peak < why.values.nbytes + why.base_values.nbytes + 4e6


def test_sparse_rows_follow_the_librarys_meaning_of_absent():
    rows = sparse.csr_matrix(CODES * (CODES > 0))
    model = XGBRegressor(n_estimators=3).fit(rows, AMOUNT)
    own = model.get_booster().predict(DMatrix(rows), pred_contribs=True)
    why = ev.accelerate(model).explain(rows)
    assert why.feature_names == ("x0", "x1", "x2", "x3")
    assert_allclose(why.values, own[:, :-1], rtol=0, atol=1e-5)


def test_a_dict_with_native_categories():
    frame = with_types(X, "category")
    model = MODELS["LightGBM"]().fit(frame, Y)
    why = ev.accelerate(model).explain({"age": 30, "net pay": None, "job": "nurse", "town": "new"})
    row = frame[:1].assign(age=30, **{"net pay": np.nan})
    row.loc[0, ["job", "town"]] = "nurse", np.nan
    assert_allclose(why.values, model.predict(row, pred_contrib=True)[:, :-1], atol=1e-12)


def test_a_column_made_from_several_has_an_entry_of_its_own():
    rows = pd.DataFrame(CODES, columns=list("abcd"))
    steps = make_column_transformer(
        (make_pipeline(PCA(2), PCA(2), StandardScaler()), ["a", "b"]),
        (QuantileTransformer(n_quantiles=20), ["c", "a"]),
        (FunctionTransformer(lambda d: np.column_stack([d % 3, d // 3])), ["d"]),
    )
    model = make_pipeline(steps, DecisionTreeRegressor(random_state=0)).fit(rows, AMOUNT)
    fast, own = ev.accelerate(model), last_steps_values(model, rows)
    assert explainer_of(fast).feature_names == ("a", "b", "c", "d", "pca0", "pca1")
    expected = np.column_stack([own[:, 3], 0 * AMOUNT, own[:, 2], own[:, 4:].sum(1), own[:, :2]])
    assert_allclose(fast.explain(rows).values, expected, rtol=0, atol=1e-12)
    assert_allclose(fast.explain(rows[:3].to_dict("records")).values, expected[:3], atol=1e-12)


def test_a_function_of_several_columns_is_not_trusted_to_keep_them_apart():
    rows = pd.DataFrame(CODES[:, :2], columns=["a", "b"])
    mix = FunctionTransformer(lambda frame: frame.assign(a=frame["a"] * frame["b"]))
    model = make_pipeline(mix, DecisionTreeRegressor(random_state=0)).fit(rows, AMOUNT)
    why = ev.accelerate(model).explain(rows)
    assert why.feature_names == ("a", "b", "a (FunctionTransformer)", "b (FunctionTransformer)")
    assert_array_equal(why.values, np.hstack([0 * rows, last_steps_values(model, rows)]))


def test_a_traced_function_keeps_its_columns_apart():
    rows = pd.DataFrame(CODES[:, :2], columns=["a", "b"])
    mix = FunctionTransformer(lambda frame: frame.assign(area=frame.a * frame.b, size=abs(frame.b)))
    model = make_pipeline(mix, DecisionTreeRegressor(random_state=0)).fit(rows, AMOUNT)
    why, own = ev.accelerate(model, example=rows).explain(rows), last_steps_values(model, rows)
    assert why.feature_names == ("a", "b", "area")
    expected = np.column_stack([own[:, 0], own[:, 1] + own[:, 3], own[:, 2]])
    assert_allclose(why.values, expected, rtol=0, atol=1e-12)


def test_text_is_explained_by_the_columns_that_its_step_outputs():
    texts = ["good film", "bad film", "good plot", "bad plot"]
    tree = DecisionTreeClassifier(random_state=0)
    model = make_pipeline(CountVectorizer(stop_words=["bad"]), tree).fit(texts, [1, 0, 1, 0])
    assert ev.accelerate(model).explain(texts[:1]).top()[0] == [("good", pytest.approx(0.5))]


def test_a_saved_model_needs_no_library_and_loads_nothing_until_it_is_asked(pipeline, tmp_path):
    fast, request = ev.accelerate(pipeline), X.dropna().to_dict("records")[0]
    expected = fast.explain(request).top(2)[0]
    assert pickle.loads(pickle.dumps(fast)).explain(request).top(2)[0] == expected
    fast.save(tmp_path / "model.ev")
    code = f"""
import sys, earlyvote
sys.modules.update(dict.fromkeys(["xgboost", "sklearn", "shap"]))
fast = earlyvote.load({str(tmp_path / "model.ev")!r})
fast.predict({request})
print([name for name in sys.modules if name.startswith("earlyvote") and "expla" in name])
print(fast.explain({request}).top(2)[0])
"""
    assert run_python("-c", code).splitlines() == ["[]", str(expected)]


def test_an_explained_model_is_freed_at_once(pipeline):
    fast = ev.accelerate(pipeline)
    fast.explain(X[:3]), fast.explain(X[:3], X[:3])
    gc.collect()
    trees = weakref.ref(model_of(fast).scorer.trees)
    del fast
    assert trees() is None


def test_reasons_push_the_score_in_the_direction_asked_for():
    values = np.array([[1.0, -2, 3, 1], [-1, 0, -4, 0]])
    why = ev.Explanation(values, np.zeros(2), ("a", "b", "c", "d"))
    assert list(why.top(2)) == [[("c", 3), ("a", 1)], []]
    assert list(why.top(largest=False)) == [[("b", -2)], [("c", -4), ("a", -1)]]
    reasons = why.top(5)
    assert reasons.names.tolist() == [["c", "a", "d", None, None], [None] * 5]
    assert_array_equal(reasons.indices[0], [2, 0, 3, -1, -1])
    assert_array_equal(reasons.values[0], [3, 1, 1, np.nan, np.nan])
    assert repr(why.top(1)) == "<earlyvote.Reasons: [('c', 3.0)], []>"
    for bad, cause in (({"k": 0}, "k must be an integer of 1"), ({"output": 1}, "has 1; got 1")):
        with pytest.raises(ValueError, match=cause):
            why.top(**bad)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestClassifier(2, random_state=0),
        LGBMClassifier(n_estimators=2, verbose=-1),
    ],
    ids=["tied votes", "margins"],
)
def test_reasons_are_those_of_the_predicted_class(model):
    fast = ev.EarlyVoteClassifier(model).fit(CODES, LABELS * 10)
    why, predicted = fast.explain(CODES), fast.predict(CODES) // 10
    assert_array_equal(why.class_indices, predicted)
    assert [fast.explain(row[None]).class_indices[0] for row in CODES[:50]] == [*predicted[:50]]
    by_class = [list(why.top(output=place)) for place in range(3)]
    assert list(why.top()) == [by_class[place][row] for row, place in enumerate(predicted)]


def test_several_outputs_need_to_be_told_apart():
    model = DecisionTreeRegressor(max_depth=3).fit(CODES, np.column_stack([AMOUNT, -AMOUNT]))
    why = ev.accelerate(model).explain(CODES)
    assert_array_equal(why.top(output=0).indices, why.top(largest=False, output=1).indices)
    with pytest.raises(ValueError, match="2 scores, and predicts no single class"):
        why.top()


def test_no_rows_and_no_splits():
    fast = ev.accelerate(DecisionTreeRegressor().fit(CODES, np.full(len(CODES), 7.0)))
    for rows, others in ((CODES, None), (CODES[:1], CODES), (sparse.csr_matrix(CODES), None)):
        why = fast.explain(rows, others)
        assert (why.values.any(), set(why.base_values), why.top()[0]) == (False, {7}, [])
    why = ev.accelerate(DecisionTreeClassifier().fit(CODES, LABELS)).explain(CODES[:0])
    assert (why.values.shape, why.base_values.shape, len(why.top())) == ((0, 4, 3), (0, 3), 0)


def test_names_keep_the_spaces_that_lightgbm_replaces():
    names = ("net income", "loan_amount", "years at_job", "age")
    frame = pd.DataFrame(CODES, columns=names)
    fast = ev.accelerate(LGBMRegressor(n_estimators=2, verbose=-1).fit(frame, AMOUNT))
    row = frame.iloc[0].to_dict()
    for rows in (frame, pa.table(frame), row, [row, row]):
        assert fast.explain(rows).feature_names == names
    assert fast.explain(CODES).feature_names == tuple(fast.feature_names_in_)
    assert {column["name"] for column in measure_importance(fast, frame)["columns"]} == set(names)


def test_bad_rows_are_refused_as_predict_refuses_them():
    fast = ev.accelerate(ensemble.GradientBoostingRegressor(n_estimators=2).fit(CODES, AMOUNT))
    for rows in (GAPPY, [[0, np.nan, 0, 0]], np.full((1, 4), np.inf), CODES[:, :3]):
        with pytest.raises(ValueError, match=".") as expected:
            fast.predict(rows)
        for arguments in ([rows], [CODES, rows]):
            with pytest.raises(ValueError, match=".") as found:
                fast.explain(*arguments)
            assert str(found.value) == str(expected.value)
        assert found.value.__notes__ == ["That is about the rows of background=."]
    with pytest.raises(ValueError, match="background has no rows"):
        fast.explain(CODES, CODES[:0])


@pytest.mark.parametrize(
    ("model", "target", "cause"),
    [
        (LGBMRegressor(n_estimators=2, linear_tree=True, verbose=-1), AMOUNT, "linear leaves"),
        (CalibratedClassifierCV(DecisionTreeClassifier(), cv=2), LABELS, "calibrated folds"),
        (MultiOutputRegressor(DecisionTreeRegressor()), CODES[:, :2], "each of its estimators_"),
        (ensemble.BaggingClassifier(KNeighborsClassifier(), 2), LABELS, "not one of trees"),
        (ensemble.BaggingClassifier(BOOSTED, 2), LABELS, "a bagging of whole models"),
        (ensemble.VotingClassifier([("a", BOOSTED)], voting="soft"), LABELS, "a soft vote"),
    ],
)
def test_other_models_are_refused_by_name(model, target, cause):
    with pytest.raises(TypeError, match=f"{cause}.* explain takes one tree model"):
        ev.accelerate(model.fit(CODES, target)).explain(CODES)


def test_a_learned_stage_is_refused_by_name():
    fast = ev.load(ROOT / "tests/fixtures/release-format-3/costly.ev")
    with pytest.raises(TypeError, match="a learned stage .* without max_disagreement"):
        fast.explain(CODES)


def test_a_file_without_covers_says_to_convert_again_and_still_takes_a_background():
    fast = ev.load(ROOT / "tests/fixtures/release-format-3/forest.ev")
    rows = np.random.default_rng(0).normal(size=(20, fast.n_features_in_))
    with pytest.raises(ValueError, match="convert the original again"):
        fast.explain(rows)
    why = fast.explain(rows, background=rows)
    assert_allclose(why.values.sum(axis=1) + why.base_values, fast.predict_proba(rows), atol=1e-12)


def test_to_shap_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ImportError, match="pip install shap"):
        ev.Explanation(np.zeros((1, 1)), np.zeros(1), ("a",)).to_shap()
