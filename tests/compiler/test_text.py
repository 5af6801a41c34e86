"""Text vectorizers, by NumPy and by the kernel, against scikit-learn's own output."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from random import Random
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import earlyvote as ev
from earlyvote.compiler.plan import Scoring
from earlyvote.compiler.term_counter import TermCounter, TermUse
from earlyvote.importers.sklearn.transformers import read_pipeline
from earlyvote.model.steps.base import run_steps
from earlyvote.model.steps.tokens import Analyzer
from earlyvote.predictor import compiled_of, model_of
from earlyvote.runtime.outputs import response
from earlyvote.support.jit.background import without_kernels
from earlyvote.tools.cli.main import main
from earlyvote.tools.facts import describe
from tests.differential import texts as drawn
from tests.helpers import run_python

FRAME, NEW_FRAME = (drawn.draw_frame(Random(seed), 80) for seed in (0, 1))
TEXTS, NEW = FRAME["note"].tolist(), NEW_FRAME["note"].tolist()
LABELS = np.array(["card" in text.lower() for text in TEXTS], int)
PLAIN = "cats dogs mice rats bats owls ants bees eels elks cows pigs hens"
AWKWARD = st.sampled_from([*drawn.WORDS, *drawn.GAPS, "\ud800", "\udfff "])
ANY_TEXT = st.lists(AWKWARD | st.characters(exclude_categories=()), max_size=12).map("".join)


def lightgbm():
    return LGBMClassifier(n_estimators=4, min_child_samples=2, n_jobs=1, verbose=-1)


def assert_same_entries(found, expected):
    starts, columns, values = found
    assert_array_equal(starts, expected.indptr)
    assert_array_equal(columns, expected.indices)
    assert_array_equal(values, expected.data)


def assert_both_routes_match(vectorizer, texts):
    """Compare every entry bit for bit, including the explicit zeros."""
    expected, steps = vectorizer.transform(texts), read_pipeline([vectorizer], None)
    by_numpy = run_steps(steps, texts)
    assert by_numpy.dtype == expected.dtype
    assert_same_entries((by_numpy.indptr, by_numpy.indices, by_numpy.data), expected)
    every = TermUse(np.arange(steps[0].width, dtype=np.int32))
    counter = TermCounter(steps[0], (*steps, None)[1], every)
    assert_same_entries(counter.count(texts), expected)
    assert_same_entries(counter.count(texts[-1:]), expected[-1:])


@settings(max_examples=120)
@given(st.integers(0, 2**32), st.lists(ANY_TEXT, min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore::UserWarning")  # Some of the drawn options have no effect.
def test_any_options_on_any_unicode(seed, texts):
    random = Random(seed)
    vectorizer = random.choice([drawn.COUNTS, drawn.HASHES, drawn.TF_IDF]).draw(random)
    # A vocabulary may hold lone surrogates, but no pair of them. Hashing takes neither.
    errors = "ignore" if isinstance(vectorizer, HashingVectorizer) else "surrogatepass"
    texts = [t.encode("utf-16", errors).decode("utf-16", "surrogatepass") for t in texts]
    if vectorizer.strip_accents == "unicode":  # Removing an accent could join two of them.
        texts = [text.encode(errors="ignore").decode() for text in texts]
    vectorizer.fit([*texts, *[PLAIN] * 3])
    assert_both_routes_match(vectorizer, texts)


@pytest.mark.parametrize("analyzer", ["word", "char", "char_wb"])
def test_every_code_point_and_a_very_long_text(analyzer):
    points = [*range(0x3100), *range(0x3100, 0xD800, 97), *range(0xE000, 0x110000, 389)]
    texts = ["", "a" + "a".join(map(chr, points)), "ab " * 5000, "z" * 9000, " \n "]
    vectorizer = TfidfVectorizer(analyzer=analyzer, sublinear_tf=True).fit(texts)
    assert_both_routes_match(vectorizer, texts)


def beside_columns(vectorizer, **options):
    return make_column_transformer(
        (StandardScaler(), ["age"]),
        (vectorizer, "note"),
        (OneHotEncoder(), ["job"]),
        (CountVectorizer(), "title"),
        **options,
    )


FIRST_STEPS = {
    "words": [TfidfVectorizer(ngram_range=(1, 2))],
    "float32": [TfidfVectorizer(dtype=np.float32), MaxAbsScaler()],
    "hashed": [HashingVectorizer(n_features=512, alternate_sign=False), TfidfTransformer()],
    "topics": [TfidfVectorizer(), TruncatedSVD(3, random_state=0)],
    "union": [make_union(CountVectorizer(), TfidfVectorizer(analyzer="char")), SelectKBest(chi2)],
    "columns": [beside_columns(TfidfVectorizer(), sparse_threshold=1)],
    "dense": [beside_columns(TfidfVectorizer(), sparse_threshold=0)],
}


@pytest.mark.parametrize(
    ("steps", "last"),
    [
        *((steps, LogisticRegression) for steps in FIRST_STEPS),
        *((steps, lightgbm) for steps in ("words", "union", "columns")),
        ("columns", lambda: XGBClassifier(n_estimators=3, min_child_weight=0, n_jobs=1)),
    ],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_saved_pipeline_answers_every_container_without_the_reference(steps, last, tmp_path):
    is_table = steps in ("columns", "dense")
    train, new = (FRAME, NEW_FRAME) if is_table else (TEXTS, NEW)
    model = make_pipeline(*FIRST_STEPS[steps], last()).fit(train, LABELS)
    ev.accelerate(model).save(tmp_path / "model.ev")
    fast = ev.load(tmp_path / "model.ev")
    assert "not verified" not in repr(fast)
    first = fast.predict_proba(new)
    is_narrow = steps == "float32" or isinstance(model[-1], XGBClassifier)
    assert_allclose(first, model.predict_proba(new), atol=1e-6 if is_narrow else 1e-14, rtol=0)
    with mock.patch.object(Scoring, "run", side_effect=AssertionError("The reference ran.")):
        for name, make in (drawn.TABLES if is_table else drawn.COLUMNS).items():
            assert_array_equal(fast.predict_proba(make(new)), first, name)
            assert_array_equal(fast.predict_proba(make(new[:1])), first[:1], name)
    probabilities = response(model_of(fast), "predict_proba")
    assert_array_equal(compiled_of(fast).run_reference(new, probabilities, 1), first)


@pytest.fixture(scope="module")
def linear():
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS, LABELS)
    return model, ev.accelerate(model)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_blocks_threads_and_top_k(linear):
    trees, many = make_pipeline(TfidfVectorizer(), lightgbm()).fit(TEXTS, LABELS), NEW[:60] * 80
    for model in (linear[0], trees):
        fast = pickle.loads(pickle.dumps(ev.accelerate(model, n_jobs=2)))
        expected = np.tile(fast.predict_proba(NEW[:60]), (80, 1))
        assert_array_equal(fast.predict_proba(many), expected)
        assert_array_equal(fast.predict(iter(NEW)), model.predict(NEW))
        assert_array_equal(fast.top_k(many, 5).scores, np.sort(expected[:, 1])[::-1][:5])
        with ThreadPoolExecutor(4) as pool:
            singly = list(pool.map(lambda text, f=fast: f.predict_proba([text])[0], many[:240]))
        assert_array_equal(singly, expected[:240])
        assert not fast.audit(NEW, original=model).misread_rows


@pytest.mark.parametrize("cell", [None, np.nan, pd.NA, 7, ["a", "b"], b"\xff"], ids=repr)
def test_a_cell_that_is_not_text_is_refused_with_its_place(linear, cell):
    with pytest.raises(ValueError, match="TfidfVectorizer takes text, but row 1, column 0 holds"):
        linear[1].predict(["fine", cell])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_list_of_texts_is_explained_by_its_terms():
    model = make_pipeline(TfidfVectorizer(), lightgbm()).fit(TEXTS, LABELS)
    with without_kernels():
        why = ev.accelerate(model).explain(NEW[:3])
    assert why.feature_names == tuple(model[0].get_feature_names_out())
    assert_allclose(
        why.values.sum(axis=1) + why.base_values, model.predict(NEW[:3], raw_score=True)
    )


def test_other_bad_input_is_refused(linear):
    assert linear[1].predict([]).shape == (0,)
    with pytest.raises(ValueError, match=r"single text. Pass \[text\]"):
        linear[1].predict("a card")
    with pytest.raises(ValueError, match="one column of text"):
        linear[1].predict(FRAME)
    hashed = make_pipeline(HashingVectorizer(analyzer="char", n_features=32), LogisticRegression())
    with pytest.raises(ValueError, match="row 1, column 0: it holds a lone surrogate"):
        ev.accelerate(hashed.fit(TEXTS, LABELS)).predict(["fine", "a\ud800"])
    model = make_pipeline(beside_columns(TfidfVectorizer()), LogisticRegression())
    fast, request = ev.accelerate(model.fit(FRAME, LABELS)), FRAME.iloc[0].to_dict()
    assert_array_equal(fast.predict(request), model.predict(FRAME[:1]))
    with pytest.raises(ValueError, match="row 0, column 'title' holds nan. Write a missing text"):
        fast.predict(request | {"title": None})
    with pytest.raises(ValueError, match="lacks the key 'note'"):
        fast.predict({key: cell for key, cell in request.items() if key != "note"})


def test_hashes_that_cancel_are_not_missing_for_xgboost():
    vectorizer = HashingVectorizer(n_features=2, norm=None)
    assert (vectorizer.transform(TEXTS).data == 0).any()
    y = [(row.data == 0).any() for row in sparse.csr_matrix(vectorizer.transform(TEXTS))]
    model = make_pipeline(vectorizer, XGBClassifier(n_estimators=3, min_child_weight=0, n_jobs=1))
    fast = ev.accelerate(model.fit(TEXTS, y))
    singly = [fast.predict_proba([text])[0] for text in TEXTS]
    assert_allclose(singly, model.predict_proba(TEXTS), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer": str.split, "token_pattern": None},
        {"preprocessor": str.upper},
        {"analyzer": str.split},
        {"strip_accents": str.title},
        {"analyzer": "char", "vocabulary": ["a", "\ud83d\ude00"]},
        {"input": "filename"},
    ],
    ids=lambda options: list(options)[-1],
)
def test_what_calls_other_code_keeps_running_its_own(options, tmp_path):
    texts = TEXTS[:20]
    if "input" in options:
        for row, text in enumerate(texts):
            (tmp_path / str(row)).write_bytes(text.encode())
        texts = [str(tmp_path / str(row)) for row in range(20)]
    model = make_pipeline(CountVectorizer(**options), LogisticRegression()).fit(texts, LABELS[:20])
    fast = ev.accelerate(model)
    assert describe(fast)["uncompiled_steps"] == ["CountVectorizer"]
    assert_allclose(fast.predict_proba(texts), model.predict_proba(texts))


def test_the_kernel_counts_what_a_custom_step_returns():
    model = make_pipeline(
        FunctionTransformer(lambda texts: [text[::-1] for text in texts]),
        TfidfVectorizer(),
        LogisticRegression(),
    ).fit(TEXTS, LABELS)
    fast = ev.accelerate(model)
    with mock.patch.object(Scoring, "run", side_effect=AssertionError("The reference ran.")):
        assert_allclose(fast.predict_proba(NEW), model.predict_proba(NEW))


@pytest.mark.parametrize(
    "filler",
    [
        FunctionTransformer(lambda X: X.assign(note=X["note"].fillna("card"))),
        SimpleImputer(strategy="constant", fill_value="card").set_output(transform="pandas"),
    ],
    ids=["traced", "imputer"],
)
def test_gaps_are_filled_on_the_way_to_the_kernel(filler):
    gappy = FRAME[["note", "job"]].assign(note=FRAME["note"].mask(FRAME.index % 5 == 0))
    columns = make_column_transformer((TfidfVectorizer(), "note"), (OneHotEncoder(), ["job"]))
    model = make_pipeline(filler, columns, LogisticRegression()).fit(gappy, LABELS)
    fast, expected = ev.accelerate(model, example=gappy), model.predict_proba(gappy)
    requests = gappy.astype(object).where(gappy.notna(), None).to_dict("records")
    with mock.patch.object(Scoring, "run", side_effect=AssertionError("The reference ran.")):
        for rows in (gappy, requests):
            assert_allclose(fast.predict_proba(rows), expected)


def test_a_vectorizer_that_differs_runs_its_own_code(linear, monkeypatch):
    monkeypatch.setattr(Analyzer, "prepare", lambda self, text: text.casefold())
    with pytest.warns(UserWarning, match="TfidfVectorizer.*differs"):
        fast = ev.accelerate(linear[0])
    assert_allclose(fast.predict_proba(NEW), linear[0].predict_proba(NEW))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("texts", [["007", "1e3", "7.0"], [" a", "NA", "a "]], ids=repr)
def test_the_command_line_reads_text_as_it_is_written(texts, suffix, tmp_path):
    model = make_pipeline(
        CountVectorizer(analyzer="char", ngram_range=(1, 2)), LogisticRegression()
    )
    ev.accelerate(model.fit(texts, [0, 1, 2])).save(path := tmp_path / "model.ev")
    rows, out = tmp_path / f"rows.{suffix}", tmp_path / "out.csv"
    getattr(pd.DataFrame({"note": texts}), f"to_{suffix}")(rows, index=False)
    assert main(["predict", str(path), str(rows), "--proba", "-o", str(out)]) == 0
    assert_allclose(pd.read_csv(out).iloc[:, -3:], model.predict_proba(texts), atol=1e-5)


def test_a_file_is_warmed_and_answers_without_scikit_learn(linear, tmp_path):
    linear[1].save(path := tmp_path / "model.ev")
    assert main(["warm", str(path)]) == 0
    program = (
        "import sys; sys.modules['sklearn'] = None; import earlyvote; "
        f"print(earlyvote.load({str(path)!r}).predict_proba(['my card'])[0, 1])"
    )
    assert float(run_python("-c", program)) == linear[1].predict_proba(["my card"])[0, 1]
