"""scikit-learn's common transformers, read into plain steps."""

import contextlib
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.utils._set_output import _get_output_config

from earlyvote.importers.importer import read_schema
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import is_missing, is_null
from earlyvote.transforms.base import NotPlainError, Step
from earlyvote.transforms.compose import Branch, ByColumn
from earlyvote.transforms.encoders import Lookup, OneHot
from earlyvote.transforms.numeric import Impute, Scale

_UNKNOWN = "\0 no such category"


class _NothingKeptError(NotPlainError):
    """A selector kept no column, so its branch gives none."""


def read_steps(transformer: Any) -> list[Step]:
    kind = type(transformer)
    if isinstance(transformer, Step):
        return [transformer]
    if transformer is None or isinstance(transformer, str):
        return []
    if kind is preprocessing.FunctionTransformer and transformer.func is None:
        return []
    if kind is FrozenEstimator:
        return read_steps(transformer.estimator)
    if kind is Pipeline:
        return [step for _, part in transformer.steps for step in read_steps(part)]
    if kind in _READERS:
        return [_READERS[kind](transformer)]
    if isinstance(transformer, SelectorMixin) and not _has_own_transform(kind):
        branch = Branch(transformer.get_support(indices=True).astype(np.int64))
        if len(branch.places) == 0:
            raise _NothingKeptError(kind.__name__)
        return [
            ByColumn(read_schema(transformer), [branch], True, False, _frame_names(transformer))
        ]
    raise NotPlainError(kind.__name__)


def _has_own_transform(kind: type) -> bool:
    subclasses = kind.__mro__[: kind.__mro__.index(SelectorMixin)]
    return any({"transform", "_transform"} & set(vars(own)) for own in subclasses)


def _frame_names(transformer: Any) -> tuple[str, ...] | None:
    if _get_output_config("transform", transformer)["dense"] == "default":
        return None
    return tuple(map(str, transformer.get_feature_names_out()))


def _read_scaler(scaler: Any) -> Step:
    kind, clip = type(scaler), (-1.0, 1.0)
    if kind is preprocessing.MinMaxScaler:
        operations, clip = {"multiply": scaler.scale_, "add": scaler.min_}, scaler.feature_range
    else:
        means = scaler.mean_ if getattr(scaler, "with_mean", False) else None
        operations = {"subtract": getattr(scaler, "center_", means), "divide": scaler.scale_}
    operations = {name: own for name, own in operations.items() if own is not None}
    limits = (float(clip[0]), float(clip[1])) if getattr(scaler, "clip", False) else None
    step = Scale(read_schema(scaler), tuple(operations), tuple(operations.values()), False, limits)
    # Releases differ in when they round, so ask this one.
    n_rows = max(2, 4096 // step.width)
    rows = np.random.default_rng(0).normal(size=(n_rows, step.width)).astype(np.float32)
    expected = _ask(scaler, rows.copy())
    for own in (step, replace(step, narrow=True)):
        if np.array_equal(own.transform(rows), expected, equal_nan=True):
            return own
    raise NotPlainError(kind.__name__)


def _read_imputer(imputer: Any) -> Step:
    statistics, missing = imputer.statistics_, imputer.missing_values
    is_empty = np.array([value != value for value in statistics.tolist()])
    kept = np.flatnonzero(~is_empty | imputer.keep_empty_features).astype(np.int64)
    fills = statistics[kept].astype(getattr(imputer, "_fill_dtype", statistics.dtype))
    reads = "given" if imputer.strategy in ("most_frequent", "constant") else "floats"
    any_null = missing is not None and is_null(missing)
    return Impute(
        read_schema(imputer),
        "objects" if imputer._fit_dtype.kind == "O" else reads,
        any_null,
        np.nan if any_null else missing,
        kept,
        fills.tolist(),
        np.array(imputer.indicator_.features_ if imputer.add_indicator else [], np.int64),
        _get_output_config("transform", imputer)["dense"] == "pandas" and _pandas_loses_none(),
    )


def _pandas_loses_none() -> bool:
    import pandas

    return pandas.DataFrame(np.array([["text"], [None]], object)).iloc[1, 0] is not None


def _read_encoder(encoder: Any) -> Step:
    """Ask it about every category at once, which covers dropped and infrequent ones too."""
    if any(own.dtype.kind in "mMS" for own in encoder.categories_):
        raise NotPlainError(f"{type(encoder).__name__} over dates or bytes")
    lenient = getattr(encoder, "handle_unknown", "ignore") != "error"
    categories, allowed, questions = [], [], []
    for fitted in (own.tolist() for own in encoder.categories_):
        blanks = {value is None for value in fitted if is_missing(value)}
        categories.append([value for value in fitted if not is_missing(value)])
        allowed.append([lenient or False in blanks, lenient or True in blanks, lenient])
        special = zip((np.nan, None, _UNKNOWN), allowed[-1], strict=True)
        questions.append([*categories[-1], *(value if ok else fitted[0] for value, ok in special)])
    rows = np.empty((max(map(len, questions)), len(questions)), object)
    for column, own in enumerate(questions):
        rows[:, column] = own + own[:1] * (len(rows) - len(own))
    answers, known = _ask(encoder, rows), (read_schema(encoder), categories, np.array(allowed))

    if type(encoder) is not preprocessing.OneHotEncoder:
        parts = np.split(answers, len(questions), axis=1)
        return Lookup(*known, tuple(p[: len(q)] for p, q in zip(parts, questions, strict=True)))
    owners = np.repeat(np.arange(len(questions)), encoder._n_features_outs)
    places = np.full(rows.shape, -1, np.int64)
    asked, outputs = answers.nonzero()
    places[asked, owners[outputs]] = outputs
    tables = tuple(places[: len(own), column].copy() for column, own in enumerate(questions))
    return OneHot(*known, tables, len(owners), answers.dtype.name, bool(encoder.sparse_output))


def _read_column_transformer(transformer: Any) -> Step:
    branches, weights = [], transformer.transformer_weights or {}
    for name, part, _ in transformer.transformers_:
        places = np.array(transformer._transformer_to_input_indices[name], np.int64)
        if len(places) and not (isinstance(part, str) and part == "drop"):
            weight = None if weights.get(name) is None else float(weights[name])
            with contextlib.suppress(_NothingKeptError):
                branches.append(Branch(places, read_steps(part), weight))
    sparse, names = bool(transformer.sparse_output_), _frame_names(transformer)
    return ByColumn(read_schema(transformer), branches, False, sparse, names)


def _ask(transformer: Any, rows: NDArray[Any]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The rows have no names, and odd values.
        answers = transformer.transform(rows)
    return answers if is_sparse(answers) else np.asarray(answers)


_READERS = {
    preprocessing.StandardScaler: _read_scaler,
    preprocessing.MinMaxScaler: _read_scaler,
    preprocessing.MaxAbsScaler: _read_scaler,
    preprocessing.RobustScaler: _read_scaler,
    SimpleImputer: _read_imputer,
    preprocessing.OneHotEncoder: _read_encoder,
    preprocessing.OrdinalEncoder: _read_encoder,
    preprocessing.TargetEncoder: _read_encoder,
    ColumnTransformer: _read_column_transformer,
}
