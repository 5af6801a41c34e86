"""scikit-learn's common transformers, read into plain steps."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn import preprocessing
from sklearn.base import BaseEstimator, OneToOneFeatureMixin
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.fixes import parse_version

from earlyvote.importers.importer import read_schema
from earlyvote.inputs.categories import listed
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import is_missing, is_null
from earlyvote.transforms.base import NotPlainError, Output, Step, numbered, with_names_for
from earlyvote.transforms.compose import Branch, ByColumn
from earlyvote.transforms.encoders import Lookup, OneHot
from earlyvote.transforms.foreign import Foreign
from earlyvote.transforms.numeric import Impute, Scale

_UNKNOWN = "\0 no such category"


class _NothingKeptError(NotPlainError):
    """A selector kept no column, so its branch gives none."""


def read_steps(transformer: Any, width: int | None = None) -> list[Step]:
    """Raise `NotPlainError` at a part that has no plain form.

    Given ``width``, the number of columns that the transformer gives, such a part is kept as it is.
    """
    if isinstance(transformer, Step):
        return [transformer]
    if transformer is None or isinstance(transformer, str):
        return []
    if type(transformer) is FrozenEstimator:
        return read_steps(transformer.estimator, width)
    if type(transformer) is Pipeline:
        return read_chain([part for _, part in transformer.steps], width)
    try:
        step = _read_plain(transformer, keep_foreign=width is not None)
    except NotPlainError as error:
        is_empty = isinstance(error, _NothingKeptError)
        if width is None or is_empty or not hasattr(transformer, "n_features_in_"):
            raise
        schema, one_to_one = read_schema(transformer), OneToOneFeatureMixin | FunctionTransformer
        keeps_columns = isinstance(transformer, one_to_one) and width == schema.n_columns
        return [Foreign(schema, transformer, width, keeps_columns)]
    return [] if step is None else [replace(step, output=_read_output(transformer, step.width))]


def read_chain(transformers: Sequence[Any], width: int | None) -> list[Step]:
    """Read one transformer after another. ``width`` is as for `read_steps`."""
    steps: list[Step] = []
    for transformer in reversed(transformers):
        earlier = read_steps(transformer, width)
        if earlier and steps:
            earlier[-1] = with_names_for(earlier[-1], steps[0].schema)
        steps = earlier + steps
        width = steps[0].schema.n_columns if steps and width is not None else width
    return steps


def _read_plain(transformer: BaseEstimator, keep_foreign: bool) -> Step | None:
    kind = type(transformer)
    if kind is ColumnTransformer:
        return _read_column_transformer(transformer, keep_foreign)
    if kind in _READERS:
        return _READERS[kind](transformer)
    if kind is FunctionTransformer and transformer.func is None:
        if _output_library(transformer) == "default" or not hasattr(transformer, "n_features_in_"):
            return None
        schema = replace(read_schema(transformer), names=None)  # It only makes a frame.
        return ByColumn(schema, [Branch(np.arange(schema.n_columns, dtype=np.int64))], False, False)
    if isinstance(transformer, SelectorMixin) and not _has_own_transform(kind):
        branch = Branch(transformer.get_support(indices=True).astype(np.int64))
        if len(branch.places) == 0:
            raise _NothingKeptError(kind.__name__)
        return ByColumn(read_schema(transformer), [branch], True, False)
    raise NotPlainError(kind.__name__)


def _has_own_transform(kind: type) -> bool:
    subclasses = kind.__mro__[: kind.__mro__.index(SelectorMixin)]
    return any({"transform", "_transform"} & set(vars(subclass)) for subclass in subclasses)


def _output_library(transformer: BaseEstimator) -> Any:
    return _get_output_config("transform", transformer)["dense"]


def _read_output(transformer: BaseEstimator, width: int) -> Output | None:
    if (library := _output_library(transformer)) == "default":
        return None
    try:
        return Output(library, tuple(map(str, transformer.get_feature_names_out())))
    except AttributeError:  # A FunctionTransformer, alone or in a branch, does not tell.
        return Output(library, numbered(width))


def _read_scaler(scaler: BaseEstimator) -> Step:
    kind, clip = type(scaler), (-1.0, 1.0)
    if kind is preprocessing.MinMaxScaler:
        operations, clip = {"multiply": scaler.scale_, "add": scaler.min_}, scaler.feature_range
    else:
        means = scaler.mean_ if getattr(scaler, "with_mean", False) else None
        operations = {"subtract": getattr(scaler, "center_", means), "divide": scaler.scale_}
    operations = {name: operand for name, operand in operations.items() if operand is not None}
    limits = (float(clip[0]), float(clip[1])) if getattr(scaler, "clip", False) else None
    sparse: Any = "csr" if kind is preprocessing.StandardScaler else "csr or csc"
    if kind is preprocessing.MinMaxScaler or getattr(scaler, "with_mean", False):
        sparse = "refused"
    names, operands = tuple(operations), tuple(operations.values())
    step = Scale(read_schema(scaler), names, operands, False, limits, sparse)
    # Releases differ in when they round, so ask this one.
    n_rows = max(2, 4096 // step.width)
    rows = np.random.default_rng(0).normal(size=(n_rows, step.width)).astype(np.float32)
    expected = _ask(scaler, rows.copy())
    for candidate in (step, replace(step, narrow=True)):
        if np.array_equal(candidate.transform(rows), expected, equal_nan=True):
            return candidate
    raise NotPlainError(kind.__name__)


def _read_imputer(imputer: SimpleImputer) -> Step:
    statistics, missing = imputer.statistics_, imputer.missing_values
    is_empty = np.array([value != value for value in statistics.tolist()])
    kept = np.flatnonzero(~is_empty).astype(np.int64)
    if is_empty.any() and _keeps_empty(imputer):
        kept = np.arange(len(statistics), dtype=np.int64)
    fills = statistics[kept].astype(getattr(imputer, "_fill_dtype", statistics.dtype))
    reads = "given" if imputer.strategy in ("most_frequent", "constant") else "floats"
    any_null = missing is not None and is_null(missing)
    return Impute(
        read_schema(imputer),
        "objects" if imputer._fit_dtype.kind == "O" else reads,
        any_null,
        np.nan if any_null else missing,
        kept,
        (fills.astype(np.float64) if fills.dtype.kind == "f" else fills).tolist(),
        np.array(imputer.indicator_.features_ if imputer.add_indicator else [], np.int64),
        loses_none=False,
    )


def _keeps_empty(imputer: SimpleImputer) -> bool:
    """Releases differ in whether the strategy "constant" drops a column that NaN would fill."""
    is_old = parse_version(sklearn.__version__).release < (1, 8)
    return bool(imputer.keep_empty_features or (is_old and imputer.strategy == "constant"))


def _read_encoder(encoder: BaseEstimator) -> Step:
    """Ask it about every category at once, which covers dropped and infrequent ones too."""
    if any(known.dtype.kind == "m" for known in encoder.categories_):
        raise NotPlainError(f"{type(encoder).__name__} over lengths of time")
    lenient = getattr(encoder, "handle_unknown", "ignore") != "error"
    categories, allowed, questions = [], [], []
    for fitted in map(listed, encoder.categories_):
        blanks = {value is None for value in fitted if is_missing(value)}
        categories.append([value for value in fitted if not is_missing(value)])
        allowed.append([lenient or False in blanks, lenient or True in blanks, lenient])
        special = zip((np.nan, None, _UNKNOWN), allowed[-1], strict=True)
        questions.append([*categories[-1], *(value if ok else fitted[0] for value, ok in special)])
    rows = np.empty((max(map(len, questions)), len(questions)), object)
    for column, values in enumerate(questions):
        rows[:, column] = values + values[:1] * (len(rows) - len(values))
    answers, known = _ask(encoder, rows), (read_schema(encoder), categories, np.array(allowed))

    if type(encoder) is not preprocessing.OneHotEncoder:
        parts = np.split(answers, len(questions), axis=1)
        return Lookup(*known, tuple(p[: len(q)] for p, q in zip(parts, questions, strict=True)))
    owners = np.repeat(np.arange(len(questions)), encoder._n_features_outs)
    places = np.full(rows.shape, -1, np.int64)
    asked, outputs = answers.nonzero()
    places[asked, owners[outputs]] = outputs
    tables = tuple(places[: len(values), column].copy() for column, values in enumerate(questions))
    return OneHot(*known, tables, len(owners), answers.dtype.name, bool(encoder.sparse_output))


def _read_column_transformer(transformer: ColumnTransformer, keep_foreign: bool) -> Step:
    branches, weights = [], transformer.transformer_weights or {}
    for name, part, _ in transformer.transformers_:
        places = np.array(transformer._transformer_to_input_indices[name], np.int64)
        if len(places) and not (isinstance(part, str) and part == "drop"):
            weight, span = weights.get(name), transformer.output_indices_[name]
            weight = weight.item() if isinstance(weight, np.generic) else weight
            with contextlib.suppress(_NothingKeptError):
                # Columns that are passed through become the right frame as they are joined.
                is_passed = type(part) is FunctionTransformer and part.func is None
                width = span.stop - span.start if keep_foreign else None
                branches.append(
                    Branch(places, [] if is_passed else read_steps(part, width), weight)
                )
    return ByColumn(read_schema(transformer), branches, False, bool(transformer.sparse_output_))


def _ask(transformer: BaseEstimator, rows: NDArray[Any]) -> Any:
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
}
