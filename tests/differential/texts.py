"""Drawing pipelines that read text, and awkward texts for them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import text
from sklearn.feature_selection import VarianceThreshold
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, OneHotEncoder, StandardScaler

from tests.differential.models import BOTH, LINEAR, MODELS, Recipe

WORDS = [
    *("the", "and", "a", "I", "card", "Card", "CARDS", "x_1", "42", "don't", "e-mail", "ab", "abc"),
    *("internationalisation", "caf\xe9", "CAFE\u0301", "Stra\xdfe", "\u0130z", "\u01c5ur"),
    *("\u039f\u0394\u039f\u03a3", "\u03a3", "\ufb01n\u2122", "\u4e2d\u6587\u5b57", "\ud55c\uae00"),
    *("\u0939\u093f\u0902\u0926\u0940", "\u0661\u0662", "\xb2\xbd", "\U0001f600", "a\0b"),
    "\U00010400\U00010401",
]
GAPS = " ", " ", " ", "  ", ", ", "\n", "\t ", "\xa0", "\x1f", "\u2003\u3000", "\x85", "\u200b", ""
PATTERNS = (
    r"(?u)\b\w+\b",
    r"\w{3,}",
    r"\S+",
    r"[a-z]*",
    r"(\w)\w",
    r"\w+ \w+",
    r"(?s)..",
    r"(?a)\w+",
)
ANALYZER = {
    "analyzer": ("word", "word", "char", "char_wb"),
    "ngram_range": ((1, 1), (1, 2), (2, 3), (1, 4), (5, 6)),
    "lowercase": (True, True, False),
    "strip_accents": (None, None, "ascii", "unicode"),
    "stop_words": (None, "english", ["the", "caf\xe9", "42", ""]),
    "token_pattern": (r"(?u)\b\w\w+\b",) * len(PATTERNS) + PATTERNS,
    "binary": (False, False, True),
}
NORMS, FLOATS = ("l2", "l2", "l1", None), (np.float64, np.float32)
WEIGHTS = {"norm": NORMS, "use_idf": (True, True, False), "smooth_idf": BOTH, "sublinear_tf": BOTH}
COUNTS = Recipe(text.CountVectorizer, ANALYZER | {"dtype": (np.int64, np.int32, *FLOATS)})
HASHES = Recipe(
    text.HashingVectorizer,
    ANALYZER
    | {"n_features": (7, 64, 5000), "alternate_sign": BOTH, "norm": NORMS, "dtype": FLOATS},
)
TF_IDF = Recipe(text.TfidfVectorizer, ANALYZER | WEIGHTS | {"dtype": FLOATS, "min_df": (1, 3)})
LAST = {name: MODELS[name] for name in ("random forest", "XGBoost", "LightGBM")} | LINEAR


def as_categories(texts):
    """pandas 2 would take texts for equal if they differ only after a NUL."""
    known = list(dict.fromkeys(texts))
    return pd.Series(pd.Categorical.from_codes(list(map(known.index, texts)), known))


COLUMNS = {
    "list": list,
    "tuple": tuple,
    "array of objects": lambda texts: np.array(texts, object),
    "array of strings": np.array,
    "list of bytes": lambda texts: [text.encode() for text in texts],
    "pandas series": lambda texts: pd.Series(texts, index=range(len(texts), 0, -1)),
    "pandas categories": as_categories,
    "Polars series": pl.Series,
    "Arrow array": pa.array,
    "Arrow chunks": lambda texts: pa.chunked_array([texts[:1], texts[1:]], pa.string()),
}
TABLES = {
    "pandas": lambda frame: frame,
    "pandas objects": lambda frame: frame.astype({"note": object, "title": object}),
    "pandas Arrow": lambda frame: frame.astype({"note": "string[pyarrow]"}).assign(
        title=as_categories(frame["title"].tolist())
    ),
    "Polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "Arrow": lambda frame: pa.table(frame.to_dict("list")),
    "dicts": lambda frame: frame.to_dict("records"),
}


def draw_texts(random, n_rows):
    words = WORDS[:14] if random.random() < 0.3 else WORDS  # ASCII takes another route.
    gaps = GAPS if words is WORDS else GAPS[:7]
    sizes = random.choices([0, 1, 3, 8, 20, 900], [5, 10, 30, 40, 14, 1], k=n_rows)
    return ["".join(random.choice(words) + random.choice(gaps) for _ in range(n)) for n in sizes]


def draw_frame(random, n_rows):
    return pd.DataFrame(
        {
            "age": [random.choice([0, 1.5, 30, -7]) * 1.0 for _ in range(n_rows)],
            "note": draw_texts(random, n_rows),
            "job": random.choices(["clerk", "cook", "vet"], k=n_rows),
            "title": draw_texts(random, n_rows),
        }
    )


def stripped(texts):
    return [text.strip() for text in texts]


def _draw_vectorizer(random):
    steps = [random.choice([COUNTS, HASHES, TF_IDF, TF_IDF]).draw(random)]
    if not isinstance(steps[0], text.TfidfVectorizer) and random.random() < 0.5:
        steps.append(Recipe(text.TfidfTransformer, WEIGHTS).draw(random))
    if random.random() < 0.25:
        steps.append(random.choice([MaxAbsScaler, VarianceThreshold])())
    if random.random() < 0.05:
        steps.insert(0, FunctionTransformer(stripped))
    return make_pipeline(*steps)


def draw_pipeline(random, library, is_table):
    """Return an unfitted pipeline, for `draw_frame` if ``is_table`` and else for `draw_texts`."""
    weights = random.choice([None, None, {"a": 0.3}])
    if is_table:
        branches = [
            ("a", _draw_vectorizer(random), "note"),
            ("b", _draw_vectorizer(random), "title"),
            ("c", StandardScaler(), ["age"]),
            ("d", OneHotEncoder(), ["job"]),
        ]
        branches = [branches[0], *random.sample(branches[1:], random.randint(0, 3))]
        random.shuffle(branches)
        threshold = random.choice([0, 1, 1])
        first = ColumnTransformer(branches, sparse_threshold=threshold, transformer_weights=weights)
    elif random.random() < 0.3:
        branches = [(name, _draw_vectorizer(random)) for name in "ab"]
        first = FeatureUnion(branches, transformer_weights=weights)
    else:
        first = _draw_vectorizer(random)
    return make_pipeline(first, clone(LAST[library].draw(random)))
