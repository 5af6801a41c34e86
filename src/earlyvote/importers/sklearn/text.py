"""Converting scikit-learn's text vectorizers to steps."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)

from earlyvote.importers.importer import read_schema
from earlyvote.inputs.schema import Schema
from earlyvote.model.steps.base import Step
from earlyvote.model.steps.text import CountTerms, TfIdf
from earlyvote.model.steps.tokens import Analyzer

_MOST_HASHED_COLUMNS = 1 << 24


def _read_analyzer(vectorizer: Any) -> Analyzer:
    """Raise `TypeError` if the vectorizer calls the user's code, or opens files."""
    unit, accents = vectorizer.analyzer, vectorizer.strip_accents or None
    has_words = unit == "word"
    is_plain = (
        vectorizer.input == "content"
        and unit in ("word", "char", "char_wb")
        and accents in (None, "ascii", "unicode")
        and vectorizer.preprocessor is None
        and not (has_words and vectorizer.tokenizer is not None)
        and not (has_words and not isinstance(vectorizer.token_pattern, str))
        and vectorizer.decode_error in ("strict", "ignore", "replace")
    )
    if not is_plain:
        raise TypeError("It reads files, or calls a function of yours.")
    given = (vectorizer.get_stop_words() or ()) if has_words else ()
    stop_words = sorted(str(word) for word in given if isinstance(word, str))
    pattern = vectorizer.token_pattern if has_words else ""
    _refuse_surrogate_pairs([pattern, *stop_words])
    shortest, longest = map(int, vectorizer.ngram_range)
    return Analyzer(
        unit,
        shortest,
        longest,
        bool(vectorizer.lowercase),
        accents,
        pattern,
        stop_words,
        vectorizer.encoding,
        vectorizer.decode_error,
    )


def _refuse_surrogate_pairs(texts: list[str]) -> None:
    """A saved file holds JSON, which would read two such surrogates back as one character."""
    if re.search("[\ud800-\udbff][\udc00-\udfff]", " ".join(texts)):
        raise TypeError("It learned text that is not valid Unicode.")


def _read_counts(vectorizer: Any) -> list[Step]:
    schema, analyzer = Schema(1, None, type(vectorizer).__name__), _read_analyzer(vectorizer)
    columns = vectorizer.vocabulary_
    terms = sorted(columns, key=columns.__getitem__)
    if not all(isinstance(term, str) and columns[term] == p for p, term in enumerate(terms)):
        raise TypeError("Its vocabulary is not a numbered list of strings.")
    _refuse_surrogate_pairs(terms)
    binary, dtype = bool(vectorizer.binary), np.dtype(vectorizer.dtype).name
    terms = list(map(str, terms))
    return [CountTerms(schema, analyzer, terms, len(terms), False, binary, None, dtype)]


def _read_hashing(vectorizer: HashingVectorizer) -> list[Step]:
    schema, analyzer = Schema(1, None, type(vectorizer).__name__), _read_analyzer(vectorizer)
    if vectorizer.n_features > _MOST_HASHED_COLUMNS or vectorizer.norm not in ("l1", "l2", None):
        raise TypeError("It has too many columns, or an unknown norm.")
    is_signed, binary = bool(vectorizer.alternate_sign), bool(vectorizer.binary)
    width, dtype = int(vectorizer.n_features), np.dtype(vectorizer.dtype).name
    return [CountTerms(schema, analyzer, None, width, is_signed, binary, vectorizer.norm, dtype)]


def _read_weights(transformer: TfidfTransformer) -> list[Step]:
    idf = np.array(transformer.idf_) if hasattr(transformer, "idf_") else None
    if transformer.norm not in ("l1", "l2", None) or (idf is not None and idf.dtype.kind != "f"):
        raise TypeError("It has an unknown norm, or weights that are not floats.")
    return [TfIdf(read_schema(transformer), bool(transformer.sublinear_tf), idf, transformer.norm)]


def _read_tfidf(vectorizer: TfidfVectorizer) -> list[Step]:
    (weights,) = _read_weights(vectorizer._tfidf)
    schema = replace(weights.schema, owner=type(vectorizer).__name__)
    return [*_read_counts(vectorizer), replace(weights, schema=schema)]


TEXT_READERS: dict[type, Callable[[Any], list[Step]]] = {
    CountVectorizer: _read_counts,
    HashingVectorizer: _read_hashing,
    TfidfTransformer: _read_weights,
    TfidfVectorizer: _read_tfidf,
}
