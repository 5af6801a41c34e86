"""Polynomials, quantiles, thresholds, norms and projections, against scikit-learn's own answers."""

import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    KBinsDiscretizer,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
    QuantileTransformer,
    StandardScaler,
)
from threadpoolctl import threadpool_limits

import earlyvote as ev
from earlyvote.compiler.columns import compile_columns
from earlyvote.importers.sklearn import numeric
from earlyvote.importers.sklearn.transformers import read_pipeline
from earlyvote.model.steps import linear
from earlyvote.model.steps.base import fuse_steps, run_steps
from earlyvote.model.steps.formulas import Source, Trace
from earlyvote.model.steps.row_sums import project_table
from earlyvote.predictor import compiled_of
from earlyvote.support.jit.background import without_kernels
from earlyvote.tools.facts import describe
from tests.compiler.data import MODELS, TEXTS, by_column, only_compiled, people, reloaded

pytestmark = pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")


@pytest.fixture(autouse=True)
def on_any_blas(request, monkeypatch):
    """Convert projections however this machine's BLAS rounds, unless that is what is tested."""
    if "than_batches" not in request.node.name:
        monkeypatch.setattr(numeric, "_SAMPLING_ERROR", 1.0)


def numbers(n_rows, seed, n_columns=9):
    """Return rows with repeated values, zeros, a row of zeros, and columns of many sizes."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_columns)) * 3.0 ** (np.arange(n_columns) % 4 - 1)
    X[:, :3] = X[:, :3].round(1)
    X[random.random(X.shape) < 0.3], X[5] = 0, 0
    return X


def named(X):
    return pd.DataFrame(np.asfortranarray(X)).add_prefix("x")


def dense(X):
    return X.toarray() if sparse.issparse(X) else np.asarray(X)


def step_of(transformer):
    (step,) = read_pipeline([transformer], None)
    return step


FITTED, NEW = numbers(240, 0), np.vstack([numbers(240, 0)[:48], numbers(48, 1) * 2])
y = (FITTED[:, :6].sum(axis=1) + FITTED[:, 0] * FITTED[:, 7] > 0).astype(int)
PEOPLE, LABELS = people(480)
EXACT = [
    PolynomialFeatures(),
    PolynomialFeatures(3, include_bias=False, order="F"),
    PolynomialFeatures((2, 3), interaction_only=True),
    PolynomialFeatures((4, 4), include_bias=False),
    PolynomialFeatures(11, interaction_only=True),
    PolynomialFeatures(0),
    QuantileTransformer(n_quantiles=50),
    QuantileTransformer(n_quantiles=1),
    QuantileTransformer(n_quantiles=240, output_distribution="normal"),
    QuantileTransformer(n_quantiles=20, ignore_implicit_zeros=True),
    Binarizer(),
    Binarizer(threshold=0.1),
    Binarizer(threshold=np.float64(0.1)),
    Normalizer("max"),
]
SUMS = [Normalizer(), Normalizer("l1"), PCA(2), PCA(4, whiten=True), PCA(), TruncatedSVD(3)]


def forms_of(X):
    narrow = X.astype(np.float32)
    arrays = X, narrow, X.astype(np.float16), (X * 9).astype(np.int16), X > 0, X.astype(object)
    return *arrays, named(narrow), pl.from_pandas(named(narrow)), X.tolist()


@pytest.fixture
def any_blas(monkeypatch):
    """Convert every projection. Otherwise that depends on how this processor's BLAS rounds."""
    monkeypatch.setattr(numeric, "_if_as_steady", lambda transformer, step: step)


@pytest.mark.filterwarnings("ignore:'ignore_implicit_zeros' takes effect", "ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("transformer", EXACT + SUMS, ids=str)
def test_dense_rows_match(transformer, dtype, any_blas):
    fitted = clone(transformer).fit(FITTED.astype(dtype))
    step = step_of(fitted)
    assert not step.is_foreign
    for X in forms_of(NEW):
        ours, theirs = step.transform(X), fitted.transform(X)
        assert ours.dtype == theirs.dtype
        tolerance = 0 if transformer in EXACT else 100 * np.finfo(theirs.dtype).eps
        assert_allclose(ours, theirs, 0, tolerance * max(1, abs(np.nan_to_num(theirs * 1)).max()))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("transformer", EXACT[:4] + EXACT[5:] + SUMS, ids=str)
def test_sparse_rows_match(transformer, dtype):
    rows = abs(NEW[:, :5]) if isinstance(transformer, QuantileTransformer) else NEW[:, :5]
    fitted = clone(transformer).fit(sparse.csr_matrix(rows[:48].repeat(5, 0).astype(dtype)))
    step, X = step_of(fitted), sparse.csr_matrix(rows.astype(dtype))
    X.data[3] = 0  # XGBoost tells a stored zero from an absent entry.
    for form in X, X.tocsc(), X.tocoo(), sparse.csr_array(X), (X * 9).astype(np.int32):
        ours, theirs = step.transform(form), fitted.transform(form)
        assert (ours.dtype, sparse.issparse(ours)) == (theirs.dtype, sparse.issparse(theirs))
        if sparse.issparse(ours):
            assert (ours.format, ours.nnz) == (theirs.format, theirs.nnz)
        assert_array_equal(dense(ours), dense(theirs))
        with without_kernels():
            assert_array_equal(dense(step.transform(form)), dense(ours))
    assert X.data[3] == 0
    assert_array_equal(X.data[4:], sparse.csr_matrix(rows.astype(dtype)).data[4:])


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_norms_match_on_the_container_of_the_fit(norm, dtype):
    for X in (rows := numbers(60, 0, 40).astype(dtype)), named(rows):
        fitted = Normalizer(norm).fit(X)
        assert_array_equal(step_of(fitted).transform(X), fitted.transform(X))
        chain = imputed(StandardScaler(), Normalizer(norm)).fit(X)
        assert_array_equal(run_steps(read_pipeline([chain], None), X), chain.transform(X))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("fit_on", [np.asarray, named])
@pytest.mark.parametrize("transformer", [*SUMS[:3], PCA(21), TruncatedSVD(9)], ids=str)
def test_a_row_has_one_value(transformer, fit_on, dtype, any_blas):
    X = numbers(61, 0, 70).astype(dtype)
    step = step_of(clone(transformer).fit(fit_on(X)))
    expected = step.transform(X)
    for size in 1, 3, 8:
        parts = [step.transform(X[first : first + size]) for first in range(0, len(X), size)]
        assert_array_equal(np.vstack(parts), expected)
    for form in np.asfortranarray(X), named(X), X.repeat(2, axis=1)[:, ::2]:
        assert_array_equal(step.transform(form), expected)
    with without_kernels():
        assert_array_equal(step.transform(X), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_product_is_added_with_one_rounding(dtype):
    """Each sum lies just beside a tie, where rounding twice goes the wrong way."""
    eps, random = float(np.finfo(dtype).eps), np.random.default_rng(0)
    steps, signs = random.integers(1, 99, 200) * eps, random.choice([-1, 1], 200)
    X = np.column_stack([1 + steps, signs * (1 + eps) * eps / 2]).astype(dtype)
    weights = np.array([[1], [1 - eps]], dtype)
    exact = [Fraction(a) + Fraction(b) * Fraction(1 - eps) for a, b in X.tolist()]
    expected = [1 + round((total - 1) / Fraction(eps)) * eps for total in exact]
    assert (X[:, 0] + X[:, 1] * weights[1] != expected).any()
    columns = np.array([[0, 1]], np.int32)
    assert project_table(X, columns, weights, True)[:, 0].tolist() == expected
    with without_kernels():
        assert project_table(X, columns, weights, True)[:, 0].tolist() == expected


def assert_fused(fast, rows):
    assert "a program for" in str(compiled_of(fast).plan_for(rows))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("transformer", [*EXACT[:7], *EXACT[8:9], *EXACT[10:], *SUMS], ids=str)
def test_the_program_gives_the_step_s_own_bits(transformer, dtype):
    X = np.vstack([NEW, FITTED.min(axis=0), FITTED.max(axis=0) - 5e-8]).astype(dtype)
    if isinstance(transformer, QuantileTransformer):
        X[7, :4] = np.nan
    for fit_on in [np.asarray, named][: 1 + isinstance(transformer, Normalizer)]:
        step = step_of(clone(transformer).fit(fit_on(FITTED.astype(dtype))))
        trace = Trace([[Source(0, place, "float") for place in range(9)]])
        columns, expected = fuse_steps([step], trace.columns_of(0), X, trace)
        every = np.ones(len(columns), bool)
        slots, program, _ = compile_columns(columns, trace, np.float64, every, ~every)
        gathered = np.zeros((len(X), program.n_slots))
        gathered[:, : len(slots.numbers)] = X[:, [source.column for source in slots.numbers]]
        assert_array_equal(program.run(gathered.T.copy(), False), expected)
        assert_array_equal(program.run(gathered, True), expected)


@pytest.mark.parametrize(
    ("transformer", "dtype"),
    [
        (EXACT[0], "float32"),
        (EXACT[8], "float64"),
        (EXACT[11], "float32"),
        (Normalizer(), "float64"),
        (PCA(4, whiten=True), "float32"),
        (TruncatedSVD(3), "float64"),
    ],
    ids=str,
)
def test_every_container_is_fused_before_and_after_saving(transformer, dtype, tmp_path):
    frame = named(NEW.astype(dtype))
    model = make_pipeline(clone(transformer), MODELS["LightGBM"]())
    fast = ev.accelerate(model.fit(named(FITTED.astype(dtype)), y))
    assert describe(fast)["compiled_steps"] == [type(transformer).__name__]
    wide = frame.astype(float)
    forms = (frame, frame), (frame.to_numpy(), frame), (wide.to_dict("records"), wide)
    for form in fast, reloaded(fast, tmp_path):
        for rows, same in (*forms, (polars := pl.from_pandas(frame), polars)):
            assert_fused(form, rows)
            with only_compiled():
                assert_allclose(form.predict_proba(rows), model.predict_proba(same), 0, 1e-12)


def imputed(*steps):
    return make_pipeline(SimpleImputer(), *steps)


def one_hot(is_sparse, numbers=None):
    return by_column(numbers=numbers, sparse_threshold=int(is_sparse))


PIPELINES = {
    "sparse SVD": [one_hot(True), TruncatedSVD(6)],
    "sparse PCA": [one_hot(True), PCA(6, whiten=True)],
    "dense PCA": [one_hot(False), PCA(6)],
    "sparse l2": [one_hot(True), Normalizer()],
    "sparse max": [one_hot(True), Normalizer("max")],
    "dense l1": [one_hot(False), Normalizer("l1")],
    "dense l2": [one_hot(False), Normalizer()],
    "sparse polynomial": [one_hot(True), PolynomialFeatures(interaction_only=True)],
    "sparse threshold": [one_hot(True), Binarizer(threshold=0.5)],
    "quantiles of tables": [
        one_hot(False),
        QuantileTransformer(n_quantiles=30, output_distribution="normal"),
    ],
    "quantiles with gaps": [one_hot(False, QuantileTransformer(n_quantiles=99))],
    "bins of a branch": [
        one_hot(True, imputed(PolynomialFeatures(), PCA(3), KBinsDiscretizer(strategy="uniform")))
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_with_categories(name):
    model = clone(make_pipeline(*PIPELINES[name], MODELS["XGBoost"]())).fit(PEOPLE, LABELS)
    fast, rows = ev.accelerate(model), people(96, 1)[0].replace({"town": {"town 3": "new"}})
    assert not describe(fast).get("uncompiled_steps")
    expected = model.predict_proba(rows)
    with only_compiled():
        assert_allclose(fast.predict_proba(rows), expected, 0, 1e-6)
        copied = pickle.loads(pickle.dumps(fast))
        assert_allclose(copied.predict_proba(rows.iloc[7].to_dict()), expected[7:8], 0, 1e-6)


@pytest.mark.parametrize("transformer", [*EXACT[:3], Normalizer()], ids=str)
def test_outputs_have_scikit_learn_s_names(transformer):
    fitted = clone(transformer).fit(named(FITTED))
    lineage = step_of(fitted).lineage(fitted.feature_names_in_)
    assert [name for _, name in lineage] == fitted.get_feature_names_out().tolist()
    powers = getattr(fitted, "powers_", np.ones((9, 9)))
    assert [list(reads) for reads, _ in lineage] == [np.flatnonzero(p).tolist() for p in powers]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output(library, tmp_path):
    steps = QuantileTransformer(n_quantiles=9), Normalizer(), PCA(3), PolynomialFeatures()
    model = make_pipeline(*steps, Binarizer(), MODELS["forest"]()).set_output(transform=library)
    fast = reloaded(ev.accelerate(model.fit(named(FITTED), y)), tmp_path)
    X = theirs = rows = named(NEW)
    for step, transformer in zip(compiled_of(fast).model.steps, model[:-1], strict=True):
        X, theirs = step.transform(X), transformer.transform(theirs)
        assert (type(X), list(X.columns)) == (type(theirs), list(theirs.columns))
    with only_compiled():
        assert_allclose(fast.predict_proba(rows), model.predict_proba(rows))


@pytest.mark.parametrize(
    ("library", "dtype", "last"),
    [
        ("histogram", "float64", PCA(whiten=True)),
        ("LightGBM", "float64", PCA()),
        ("XGBoost", "float32", PCA()),
        ("XGBoost", "float32", TruncatedSVD(20)),
        ("XGBoost", "float32", PCA(1)),
        ("histogram", "float64", Normalizer()),
    ],
    ids=str,
)
def test_repeated_values_and_noise_change_no_more_answers_than_batches_do(library, dtype, last):
    """The rows repeat, so thresholds lie on training values. A full PCA has noise components."""
    encoder, X = OneHotEncoder(sparse_output=False, dtype=dtype), PEOPLE[TEXTS]
    with threadpool_limits(1, "openmp"):
        model = make_pipeline(encoder, clone(last), MODELS[library]()).fit(X, LABELS)
    fast, expected = ev.accelerate(model, example=X[:101]), model.predict_proba(X)
    singly = np.vstack([model[1].transform(row[None]) for row in encoder.transform(X[:120])])

    def share_changed(found):
        return (abs(found - expected[: len(found)]) > 1e-6).any(axis=1).mean()

    own = share_changed(model[-1].predict_proba(singly))
    assert share_changed(fast.predict_proba(X)[:120]) <= own


@pytest.mark.parametrize("n_components", [4, 1, None])
def test_noise_or_one_component_keeps_its_own_code_if_blas_sums_differently(
    n_components, monkeypatch
):
    flags = OneHotEncoder(sparse_output=False).fit_transform(PEOPLE[TEXTS])
    fitted = PCA(n_components).fit(flags)
    monkeypatch.setattr(
        linear, "project_table", lambda *given: project_table(*given[:3], False) * 3
    )
    assert step_of(fitted).is_foreign == (n_components != 4)
    assert "float32" in step_of(PCA(4).fit(flags.astype(np.float32))).reason


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("transformer", [PCA(2), Normalizer()], ids=str)
def test_verification_allows_only_rounding(transformer, is_nested, monkeypatch):
    kind, original = type(transformer), type(transformer).transform
    monkeypatch.setattr(kind, "transform", lambda self, X: original(self, X) * (1 + 1e-12))
    first = clone(transformer)
    first = make_column_transformer((first, [0, 1, 2])) if is_nested else first
    model = make_pipeline(first, MODELS["forest"]()).fit(FITTED, y)
    with pytest.warns(UserWarning, match=f"{kind.__name__}.* differs"):
        assert describe(ev.accelerate(model))["uncompiled_steps"] == [kind.__name__]


@pytest.mark.parametrize(
    "transformer", [EXACT[2], EXACT[6], EXACT[10], *SUMS[::2], SUMS[5]], ids=str
)
def test_refusals_name_the_cell(transformer):
    X = FITTED.copy()
    X[:, 8] = 0  # No tree reads this column, and it is still checked.
    model = make_pipeline(clone(transformer), MODELS["LightGBM"]()).fit(named(X), y)
    fast, takes_nan = ev.accelerate(model), isinstance(transformer, QuantileTransformer)
    fast.predict(named(X))
    for value, word in [(np.inf, "infinity"), (np.nan, "NaN")][: 2 - takes_nan]:
        X[17, 8] = value
        with pytest.raises(ValueError, match=word):
            model.predict(named(X))
        for rows in named(X), named(X).to_dict("records"), sparse.csc_matrix(abs(X)):
            with pytest.raises(ValueError, match=f"{word}.* row 17, column (8|'x8')"):
                fast.predict(rows)


@pytest.mark.parametrize("transformer", [PolynomialFeatures(), Normalizer(), *SUMS[2::3]], ids=str)
def test_repeated_and_unsorted_entries_are_read_by_value(transformer):
    values = np.array([200, 7, 100, 3, 9], np.uint8)  # In this dtype, 200 + 100 wraps around.
    X = sparse.csr_matrix((values, [4, 1, 4, 8, 0], [0, 3, 5]), (2, 9))
    fitted, tidy = clone(transformer).fit(FITTED), X.astype(float)
    tidy.sum_duplicates()
    assert tidy[0, 4] == 300
    assert_array_equal(dense(step_of(fitted).transform(X)), dense(fitted.transform(tidy)))


def test_sparse_refusals():
    X = sparse.csr_matrix(FITTED)
    for transformer, message in (
        (Binarizer(threshold=-1).fit(X), "threshold"),
        (QuantileTransformer(n_quantiles=9).fit(FITTED), "non-negative sparse"),
    ):
        for either in transformer, step_of(transformer):
            with pytest.raises(ValueError, match=message):
                either.transform(X)


@pytest.mark.parametrize("transformer", [TruncatedSVD(3, n_iter=1), Normalizer()], ids=str)
def test_wide_sparse_rows_stay_sparse(transformer, tmp_path):
    columns = np.random.default_rng(0).integers(50, size=240 * 4) * 1000
    X = sparse.csr_matrix((FITTED[:, 3:7].ravel(), columns, np.arange(241) * 4), (240, 50_000))
    X.sum_duplicates()
    model = make_pipeline(clone(transformer), MODELS["forest"]()).fit(X, y)
    fast = reloaded(ev.accelerate(model, n_jobs=1), tmp_path)
    assert_allclose(fast.predict_proba(X), model.predict_proba(X))
    tracemalloc.start()
    fast.predict_proba(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 240 * 50_000 * 8 / 100


def test_huge_polynomials_are_not_fused():
    X = numbers(20, 0, 50)
    model = make_pipeline(PolynomialFeatures(3), MODELS["forest"]()).fit(X, y[:20])
    fast = ev.accelerate(model)
    assert describe(fast)["compiled_steps"] == ["PolynomialFeatures"]
    assert "a program for" not in str(compiled_of(fast).plan_for(X))
    assert_allclose(fast.predict_proba(X), model.predict_proba(X))
    assert "terms" in step_of(PolynomialFeatures().fit(sparse.eye(2, 50_000))).reason


@pytest.mark.parametrize(
    ("transformer", "damage"),
    [
        (PolynomialFeatures(), {"most_degree": 2**31 - 1}),
        (PolynomialFeatures(), {"most_degree": 40}),
        (PolynomialFeatures(), {"least_degree": 3}),
        (PolynomialFeatures(0), {"has_bias": False}),
        (EXACT[6], {"levels": np.linspace(0, 1, 49)}),
        (EXACT[6], {"levels": np.linspace(1, 0, 50)}),
        (EXACT[6], {"quantiles": np.full((9, 50), np.inf)}),
        (EXACT[6], {"quantiles": np.zeros((9, 0)), "levels": np.zeros(0)}),
        (Binarizer(), {"threshold": np.nan}),
        (Normalizer(), {"norm": "l3"}),
        (PCA(2), {"weights": np.zeros((8, 2))}),
        (PCA(2), {"weights": np.full((9, 2), np.nan)}),
        (PCA(2), {"offsets": np.zeros(3)}),
        (PCA(2), {"scales": np.zeros(2)}),
        (TruncatedSVD(), {"weights": np.zeros((9, 0))}),
    ],
)
def test_damaged_records_are_refused(transformer, damage):
    step = step_of(clone(transformer).fit(FITTED))
    with pytest.raises(ValueError, match="damaged"):
        replace(step, **damage)


def test_a_file_loads_without_scikit_learn(tmp_path):
    steps = clone(EXACT[8]), Normalizer(), PCA(3), PolynomialFeatures(), Binarizer()
    model = make_pipeline(*steps, MODELS["forest"]()).fit(FITTED, y)
    ev.accelerate(model).save(tmp_path / "model.ev")
    script = (
        "import sys; sys.modules['sklearn'] = sys.modules['skops'] = None; import earlyvote as ev; "
        f"print(ev.load(sys.argv[1]).predict_proba({NEW[:9].tolist()}).tolist())"
    )
    command = sys.executable, "-c", script, tmp_path / "model.ev"
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed.strip() == str(model.predict_proba(NEW[:9]).tolist())
