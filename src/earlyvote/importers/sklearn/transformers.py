"""Converting scikit-learn's common transformers to steps. Any other runs its own code."""

import copy
import warnings
from collections.abc import Callable, Sequence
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
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.fixes import parse_version

from earlyvote.importers.columnwise.libraries import is_known_step, read_known_step
from earlyvote.importers.importer import read_schema
from earlyvote.importers.own_code import cause_of_keeping, is_patched, keeps_own_code, package_of
from earlyvote.importers.sklearn import numeric
from earlyvote.importers.sklearn.text import TEXT_READERS
from earlyvote.inputs.blanks import Blanks
from earlyvote.inputs.categories import learned_values
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import is_missing, is_nat, is_null
from earlyvote.inputs.schema import Schema
from earlyvote.model.steps.base import OutputFrame, Step, numbered, with_names_for
from earlyvote.model.steps.cases import ByCase
from earlyvote.model.steps.compose import Branch, ByColumn, Union
from earlyvote.model.steps.encoders import Lookup, OneHot
from earlyvote.model.steps.foreign import Foreign
from earlyvote.model.steps.missing import Flags, Impute
from earlyvote.model.steps.numeric import Bins, Elementwise, Power, Scale

_UNKNOWN = "\0 no such category"


class _NotPlainError(TypeError):
    """A transformer cannot be converted."""


def read_pipeline(transformers: Sequence[Any], reader: Schema | None) -> list[Step]:
    """Convert the transformers in front of a model. ``reader`` is that model's schema."""
    steps = _read_chain(transformers, 0, reader.n_columns if reader else 0)
    return [*steps[:-1], *(with_names_for(last, reader) for last in steps[-1:])]


def _read_chain(transformers: Sequence[Any], n_inputs: int, n_outputs: int) -> list[Step]:
    """Convert consecutive transformers. A count of 0 columns means that it is unknown.

    A step that runs its own code takes its numbers of columns from the steps on either side.
    """
    steps = [step for transformer in transformers for step in _read_steps(transformer)]
    for place, step in enumerate(steps):
        following = steps[place + 1].schema if place + 1 < len(steps) else None
        if isinstance(step, Foreign):
            schema = step.schema
            if n_inputs not in (0, schema.n_columns):
                schema = Schema(n_inputs, None, schema.owner)
            width = following.n_columns if following else n_outputs
            step = replace(step, schema=schema, n_outputs=width)
        step = numeric.with_order_of_fit(step, steps[:place])
        steps[place], n_inputs = with_names_for(step, following), step.width
    return steps


def _read_steps(transformer: Any) -> list[Step]:
    if isinstance(transformer, Step):
        return [transformer]
    if transformer is None or isinstance(transformer, str):
        return []
    if type(transformer) is FrozenEstimator and not is_patched(transformer):
        return _read_steps(transformer.estimator)
    if type(transformer) is Pipeline and not is_patched(transformer):
        return [step for _, part in transformer.steps for step in _read_steps(part)]
    try:
        if is_known_step(transformer) and not keeps_own_code(transformer):
            return [read_known_step(transformer)]
        if package_of(type(transformer)) == "skrub":
            from earlyvote.importers import skrub  # Few models need it.

            if skrub.is_table_step(transformer):
                return skrub.read_table_step(transformer, _read_chain)
        steps = _read_plain(transformer)
        output = _read_output(transformer, steps[-1].width) if steps else None
        return [*steps[:-1], *(replace(last, output=output) for last in steps[-1:])]
    except numeric.NotReproducibleError as error:
        return [_as_foreign(transformer, str(error))]
    except (TypeError, ValueError, AttributeError):
        pass  # It cannot be converted, refuses the rows that probe it, or lacks a fitted field.
    except Exception as error:  # The transformer's own code is called, and may raise anything.
        return [_as_foreign(transformer, f"converting it raised {error!r}")]
    return [_as_foreign(transformer, cause_of_keeping(transformer))]


def _as_foreign(transformer: Any, reason: str) -> Foreign:
    schema = Schema(0, None, type(transformer).__name__)
    if isinstance(getattr(transformer, "n_features_in_", None), int | np.integer):
        schema = read_schema(transformer)
    is_one_to_one = isinstance(transformer, OneToOneFeatureMixin | FunctionTransformer)
    return Foreign(schema, 0, transformer, is_one_to_one, reason=reason)


def _read_plain(transformer: BaseEstimator) -> list[Step]:
    kind = type(transformer)
    if keeps_own_code(transformer):
        raise _NotPlainError
    if kind in _READERS:
        return [_READERS[kind](transformer)]
    if kind in TEXT_READERS:
        return TEXT_READERS[kind](transformer)
    if kind is preprocessing.PowerTransformer:
        scaler = [_read_scaler(transformer._scaler)] if transformer.standardize else []
        return [_read_power(transformer), *scaler]
    if kind is FunctionTransformer:
        return _read_function(transformer)
    if isinstance(transformer, SelectorMixin) and not _has_own_transform(kind):
        branch = Branch(transformer.get_support(indices=True).astype(np.int64))
        return [ByColumn(read_schema(transformer), [branch], True, False)]
    raise _NotPlainError


def _read_function(transformer: FunctionTransformer) -> list[Step]:
    function, arguments = transformer.func, transformer.kw_args or {}
    has_columns = hasattr(transformer, "n_features_in_")
    # set_output has no effect on a FunctionTransformer without feature_names_out.
    makes_frames = _output_library(transformer) != "default" and transformer.feature_names_out
    if function is None and not (makes_frames and has_columns):
        return []
    schema = read_schema(transformer)
    if function is None:  # It only turns its input into a frame.
        every = Branch(np.arange(schema.n_columns, dtype=np.int64))
        return [ByColumn(replace(schema, names=None), [every], False, False)]
    is_plain = (
        vars(np).get(function.__name__) is function
        and {type(value) for value in arguments.values()} <= {int, float, type(None)}
        and transformer.feature_names_out in (None, "one-to-one")
        and not (transformer.validate and transformer.accept_sparse)
    )
    if not is_plain:
        raise _NotPlainError
    keywords, values = tuple(arguments), tuple(arguments.values())
    return [Elementwise(schema, function.__name__, keywords, values, bool(transformer.validate))]


def _has_own_transform(kind: type) -> bool:
    subclasses = kind.__mro__[: kind.__mro__.index(SelectorMixin)]
    return any({"transform", "_transform"} & set(vars(subclass)) for subclass in subclasses)


def _output_library(transformer: BaseEstimator) -> Any:
    return _get_output_config("transform", transformer)["dense"]


def _read_output(transformer: BaseEstimator, width: int) -> OutputFrame | None:
    if (library := _output_library(transformer)) == "default":
        return None
    if getattr(transformer, "func", None) and transformer.feature_names_out is None:
        return None  # Such a FunctionTransformer returns whatever its function does.
    try:
        return OutputFrame(library, tuple(map(str, transformer.get_feature_names_out())))
    except AttributeError:  # A FunctionTransformer, here or in a branch, has no names.
        return OutputFrame(library, numbered(width))


def _read_scaler(scaler: BaseEstimator) -> Step:
    # Probe with 0.3 for every fitted value, as the real ones may not reveal rounding to float32.
    probed = copy.copy(scaler)
    for name in ("mean_", "center_", "min_", "scale_"):
        if (fitted := getattr(scaler, name, None)) is not None:
            setattr(probed, name, np.full_like(fitted, 0.3))
    probe = _as_scale(probed)
    found = _matching(probed, [probe, replace(probe, narrow=True)], [np.float32])
    return replace(_as_scale(scaler), narrow=found is not probe)


def _as_scale(scaler: BaseEstimator) -> Scale:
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
    return Scale(read_schema(scaler), names, operands, False, limits, sparse)


def _read_power(transformer: preprocessing.PowerTransformer) -> Step:
    bare = copy.copy(transformer)
    bare.standardize = False
    step = Power(read_schema(transformer), transformer.method, np.array(transformer.lambdas_))
    if step.method == "box-cox":
        return _matching(bare, [step], [np.float32, np.float64], np.exp)
    older = replace(step, method="yeo-johnson by powers")
    return _matching(bare, [step, older], [np.float32, np.float64])


def _matching(
    transformer: BaseEstimator,
    candidates: list[Any],
    precisions: list[type],
    shape: np.ufunc = np.positive,
) -> Step:
    """Return the first candidate that matches the transformer exactly.

    Releases round differently.
    """
    width = candidates[0].width
    rows = shape(np.random.default_rng(0).normal(size=(max(2, 4096 // width), width)))
    for given in map(rows.astype, precisions):
        expected = _ask(transformer, given.copy())
        candidates = [c for c in candidates if np.array_equal(c.transform(given), expected, True)]
    if not candidates:
        raise _NotPlainError
    return candidates[0]  # type: ignore[no-any-return]


def _read_bins(binner: preprocessing.KBinsDiscretizer) -> Step:
    edges = tuple(np.array(edges[1:-1], np.float64) for edges in binner.bin_edges_)
    dtype: Any = None if binner.dtype is None else np.dtype(binner.dtype).name
    return Bins(read_schema(binner), edges, binner.encode, dtype)


def _read_missing(missing: object) -> tuple[bool, Any]:
    """Return whether every kind of null is missing, and otherwise the one value that is."""
    any_null = missing is not None and is_null(missing)
    return any_null, np.nan if any_null else missing


def _read_indicator(indicator: MissingIndicator) -> Step:
    if indicator._precomputed:
        raise _NotPlainError
    return Flags(
        read_schema(indicator),
        *_read_missing(indicator.missing_values),
        np.array(indicator.features_, np.int64),
        refuses_others=bool(indicator.error_on_new),
        sparse=None if indicator.sparse == "auto" else bool(indicator.sparse),
    )


def _read_imputer(imputer: SimpleImputer) -> Step:
    statistics = imputer.statistics_
    is_empty = np.array([value != value for value in statistics.tolist()])
    kept = np.flatnonzero(~is_empty).astype(np.int64)
    if is_empty.any() and _keeps_empty(imputer):
        kept = np.arange(len(statistics), dtype=np.int64)
    fills = statistics[kept].astype(getattr(imputer, "_fill_dtype", statistics.dtype))
    reads = "given" if imputer.strategy in ("most_frequent", "constant") else "floats"
    return Impute(
        read_schema(imputer),
        *_read_missing(imputer.missing_values),
        flagged=np.array(imputer.indicator_.features_ if imputer.add_indicator else [], np.int64),
        reads="objects" if imputer._fit_dtype.kind == "O" else reads,
        kept=kept,
        fills=(fills.astype(np.float64) if fills.dtype.kind == "f" else fills).tolist(),
        loses_none=False,
    )


def _keeps_empty(imputer: SimpleImputer) -> bool:
    """Whether the imputer keeps all-missing columns. Before 1.8, the strategy "constant" does."""
    is_old = parse_version(sklearn.__version__).release < (1, 8)
    return bool(imputer.keep_empty_features or (is_old and imputer.strategy == "constant"))


def _read_encoder(encoder: BaseEstimator) -> Step:
    """Convert an encoder by transforming every category, including dropped and infrequent ones."""
    if any(known.dtype.kind == "m" for known in encoder.categories_):
        raise _NotPlainError
    lenient = getattr(encoder, "handle_unknown", "ignore") != "error"
    categories, allowed, questions = [], [], []
    learned = list(map(learned_values, encoder.categories_))
    for fitted in learned:
        blanks = Blanks.among(fitted)
        categories.append([value for value in fitted if is_nat(value) or not is_missing(value)])
        allowed.append([lenient or blanks.knows_nan, lenient or blanks.knows_none, lenient])
        special = zip((np.nan, None, _UNKNOWN), allowed[-1], strict=True)
        questions.append([*categories[-1], *(value if ok else fitted[0] for value, ok in special)])
    rows = np.empty((max(map(len, questions)), len(questions)), object)
    for column, values in enumerate(questions):
        rows[:, column] = values + values[:1] * (len(rows) - len(values))
    schema = read_schema(encoder).with_blanks(dict(enumerate(learned)))
    known = schema, categories, np.array(allowed)

    if type(encoder) is not preprocessing.OneHotEncoder:
        parts = np.split(_ask(encoder, rows), len(questions), axis=1)
        return Lookup(*known, tuple(p[: len(q)] for p, q in zip(parts, questions, strict=True)))
    sparse = copy.copy(encoder)  # A dense result would grow with the square of the categories.
    sparse.sparse_output, sparse._sklearn_output_config = True, {"transform": "default"}
    answers = _ask(sparse, rows)
    owners = np.repeat(np.arange(len(questions)), encoder._n_features_outs)
    places = np.full(rows.shape, -1, np.int64)
    asked, outputs = answers.nonzero()
    places[asked, owners[outputs]] = outputs
    tables = tuple(places[: len(values), column].copy() for column, values in enumerate(questions))
    return OneHot(*known, tables, len(owners), answers.dtype.name, bool(encoder.sparse_output))


def _read_column_transformer(transformer: ColumnTransformer) -> Step:
    branches = []
    for name, part, columns in transformer.transformers_:
        span = transformer.output_indices_[name]
        if span.start < span.stop:
            places = np.array(transformer._transformer_to_input_indices[name], np.int64)
            branch = _read_branch(transformer, name, part, places, span.stop - span.start)
            # category_encoders reads a series as a frame of one column.
            first: Any = branch.steps[0] if np.isscalar(columns) else None
            if first and not (isinstance(first, ByCase) or first.takes_texts):
                branch = branch._replace(
                    steps=[replace(first, takes_series=True), *branch.steps[1:]]
                )
            branches.append(branch)
    return ByColumn(read_schema(transformer), branches, False, bool(transformer.sparse_output_))


def _read_union(union: FeatureUnion) -> Step:
    fitted = next((part for _, part in union_parts(union) if hasattr(part, "n_features_in_")), None)
    schema = Schema(1, None, "") if fitted is None else read_schema(fitted)
    step = _join_branches(union, schema, lambda part: len(part.get_feature_names_out()))
    if fitted is None and not step.takes_texts:  # Vectorizers take one column, and do not say so.
        raise _NotPlainError
    return step


def read_union_on(union: FeatureUnion, schema: Schema, X: Any) -> Step:
    """Convert a union whose parts do not say how many columns they give, by trying rows ``X``."""
    step = _join_branches(union, schema, lambda part: part.transform(copy.deepcopy(X)).shape[1])
    return replace(step, output=_read_output(union, step.width))


def union_parts(union: FeatureUnion) -> list[tuple[str, Any]]:
    return [(name, part) for name, part in union.transformer_list if not _is_word(part, "drop")]


def _join_branches(union: FeatureUnion, schema: Schema, width_of: Callable[[Any], int]) -> Step:
    branches = []
    for name, part in union_parts(union):
        places = np.arange(schema.n_columns, dtype=np.int64)
        if (branch := _read_branch(union, name, part, places, 0)).width == 0:
            branch = _read_branch(union, name, part, places, width_of(part))
        branches.append(branch)
    return Union(replace(schema, owner="FeatureUnion"), branches, False, False)


def _read_branch(
    owner: BaseEstimator, name: str, part: Any, places: NDArray[np.int64], width: int
) -> Branch:
    weight = (owner.transformer_weights or {}).get(name)
    # Passthrough columns need no step, as joining the branches converts their container.
    is_passed = type(part) is FunctionTransformer and part.func is None and not is_patched(part)
    steps = [] if is_passed else _read_chain([part], len(places), width)
    gives_polars = type(owner) is ColumnTransformer and _output_library(owner) == "polars"
    if is_passed and gives_polars and weight is not None and not part.feature_names_out:
        # Keep its own code: it leaves an array as an array, whereas a Polars frame would be
        # multiplied by the weight in float64.
        steps = [Foreign(Schema(len(places), None, type(part).__name__), len(places), part, True)]
    return Branch(places, steps, weight.item() if isinstance(weight, np.generic) else weight)


def _is_word(part: object, word: str) -> bool:
    return isinstance(part, str) and part == word


def _ask(transformer: BaseEstimator, rows: NDArray[Any]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The probe has no names, and odd values.
        answers = transformer.transform(rows)
    return answers if is_sparse(answers) else np.asarray(answers)


_READERS: dict[type, Callable[[Any], Step]] = {
    ColumnTransformer: _read_column_transformer,
    FeatureUnion: _read_union,
    MissingIndicator: _read_indicator,
    preprocessing.KBinsDiscretizer: _read_bins,
    preprocessing.StandardScaler: _read_scaler,
    preprocessing.MinMaxScaler: _read_scaler,
    preprocessing.MaxAbsScaler: _read_scaler,
    preprocessing.RobustScaler: _read_scaler,
    SimpleImputer: _read_imputer,
    preprocessing.OneHotEncoder: _read_encoder,
    preprocessing.OrdinalEncoder: _read_encoder,
    preprocessing.TargetEncoder: _read_encoder,
    **numeric.READERS,
}
