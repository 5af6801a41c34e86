"""Predicting on Spark frames, through Arrow batches."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.support.extras import install_command
from earlyvote.tools.batch_method import Method, choose_columns
from earlyvote.tools.pickled_model import PickledModel, blank_for, with_blank

try:
    import pandas as pd
    import pyarrow  # noqa: F401  Without it, Spark would fail later with a vaguer message.
    from pyspark import cloudpickle
    from pyspark.sql import DataFrame, functions, types
except ImportError:
    raise ImportError(f"earlyvote.spark needs PySpark: {install_command('spark')}") from None

__all__ = ["explain", "predict", "predict_proba"]

_OUTPUTS = {"predict": "prediction", "predict_proba": "probability", "explain": "explanation"}
_LABEL_TYPES = {str: "string", bool: "boolean", int: "long", float: "double"}


def predict(fast: object, data: DataFrame, *, columns: Sequence[str] | None = None) -> DataFrame:
    """Lazily add a column of labels or numbers, named "prediction", to a Spark frame.

    The model is broadcast or, under Spark Connect, sent with the query. Each task
    predicts on one thread.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, EarlyVoteRegressor or a cascade
        The fitted model, which is not changed.
    data : pyspark.sql.DataFrame
        The rows. A categorical column holds the categories themselves, as text or numbers.
    columns : list of str, optional
        The input columns, in order, for a model that was fitted without column names. By default,
        all the frame's columns. A model that was fitted with names finds its columns by name.

    Returns
    -------
    pyspark.sql.DataFrame
        All columns of ``data``, and the predictions. Several outputs give an array in each row.
    """
    return _apply(fast, data, columns, "predict")


def predict_proba(
    fast: object, data: DataFrame, *, columns: Sequence[str] | None = None
) -> DataFrame:
    """Lazily add a column of class probabilities, named "probability", to a Spark frame.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, TwoStageKNNClassifier or CascadeClassifier
        The fitted model, which is not changed.
    data : pyspark.sql.DataFrame
        As for `predict`.
    columns : list of str, optional
        As for `predict`.

    Returns
    -------
    pyspark.sql.DataFrame
        All columns of ``data``, and an array of doubles in the order of ``fast.classes_``. For
        several outputs, the array holds each output's probabilities in turn.
    """
    return _apply(fast, data, columns, "predict_proba")


def explain(fast: object, data: DataFrame, *, columns: Sequence[str] | None = None) -> DataFrame:
    """Lazily add a column of SHAP values, named "explanation", to a Spark frame.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier or EarlyVoteRegressor
        A tree model, as for `earlyvote.Predictor.explain`.
    data : pyspark.sql.DataFrame
        As for `predict`.
    columns : list of str, optional
        As for `predict`.

    Returns
    -------
    pyspark.sql.DataFrame
        All columns of ``data``, and a struct with a double for each feature, and then "base_value".
        With several scores, each field is an array, in the order of the classes or outputs.
    """
    return _apply(fast, data, columns, "explain")


def _apply(fast: object, data: DataFrame, columns: object, method: Method) -> DataFrame:
    _check_frame(data, method)
    pickled = PickledModel(fast, cloudpickle, method)
    names = choose_columns(pickled.wanted, data.columns, columns)
    results = pickled.field_names(names) if method == "explain" else []
    answer_type = _struct_type(pickled, results) if results else _answer_type(pickled)
    specs = pickled.specs_of(names)
    fields = [_feature(data, name, spec) for name, spec in zip(names, specs, strict=True)]
    features = functions.struct(*(field.alias(f"_{i}") for i, field in enumerate(fields)))
    if _uses_connect(data):  # It has no broadcast variables, so the function carries the model.
        shared = SimpleNamespace(value=pickled)
    else:
        shared = data.sparkSession.sparkContext.broadcast(pickled)

    # Spark reads these annotations to learn how to call the function.
    def answer(batches: Iterator[pd.DataFrame]) -> Iterator[pd.Series]:
        for batch in batches:
            answers = shared.value.answer(_as_fitted(batch.set_axis(names, axis=1), specs))
            if results:  # Spark takes a struct as a frame.
                yield pd.DataFrame({n: _as_column(answers[:, i]) for i, n in enumerate(results)})
            else:
                yield _as_column(answers)

    return data.withColumn(_OUTPUTS[method], functions.pandas_udf(answer, answer_type)(features))


def _as_column(answers: NDArray[Any]) -> pd.Series:
    return pd.Series(answers if answers.ndim == 1 else list(answers))


def _uses_connect(data: object) -> bool:
    """Before Spark 4, a frame of Spark Connect's is not a `DataFrame`."""
    return is_instance(data, "pyspark.sql.connect.dataframe", "DataFrame")


def _check_frame(data: DataFrame, method: Method) -> None:
    if not (isinstance(data, DataFrame) or _uses_connect(data)):
        library = type(data).__module__.partition(".")[0]
        raise TypeError(
            f"data must be a pyspark.sql.DataFrame; got a {type(data).__name__} from {library}. "
            f"For rows in memory, call fast.{method}(data)."
        )
    if (output := _OUTPUTS[method]) in map(str.lower, data.columns):
        raise ValueError(
            f"data already has a column named {output!r}, which would be overwritten. Rename it "
            "with withColumnRenamed, or drop it."
        )


def _struct_type(pickled: PickledModel, names: list[str]) -> types.StructType:
    number = types.DoubleType()
    field = number if pickled.no_answers.ndim == 2 else types.ArrayType(number)
    return types.StructType([types.StructField(name, field) for name in names])


def _answer_type(pickled: PickledModel) -> str:
    empty = pickled.no_answers
    number = "float" if empty.dtype == np.float32 else "double"
    cell = number if pickled.labels is None else _label_type(pickled.labels)
    return cell if empty.ndim == 1 else f"array<{cell}>"


def _label_type(classes: NDArray[Any]) -> str:
    kinds = {type(c.item() if isinstance(c, np.generic) else c) for c in classes}
    if len(kinds) != 1 or not kinds <= _LABEL_TYPES.keys() or classes.dtype.kind in "mM":
        raise TypeError(
            "A Spark column needs labels that are all text, integers, floats or booleans, but "
            f"the model's first labels are {classes[:5]!r}. Train it on labels of one such type."
        )
    return _LABEL_TYPES[kinds.pop()]


def _feature(data: DataFrame, name: str, spec: ColumnSpec) -> Any:
    if spec.kind == "unused":
        return functions.lit(None).cast("double")
    kind = data.schema[name].dataType
    if not isinstance(kind, types.AtomicType | types.NullType):
        raise TypeError(
            f"Column {name!r} has the type {kind.simpleString()[:60]}, but a model reads one value "
            "from each column. Give each of its entries a column of its own."
        )
    column = data[f"`{name.replace('`', '``')}`"]  # Unquoted, a dot would name a field.
    # In a batch with a null, integers would arrive as floats, which round long codes.
    if isinstance(kind, types.LongType) and any(map(_is_long_code, spec.values)):
        return column.cast("decimal(19,0)")
    # Decimals arrive as slow Python objects, so cast them unless they are categories.
    is_exact = any(isinstance(value, Decimal) for value in spec.values)
    is_number = isinstance(kind, types.DecimalType | types.NullType) and not is_exact
    return column.cast("double") if is_number else column


def _is_long_code(value: object) -> bool:
    return isinstance(value, int) and abs(value) > 2**53


def _as_fitted(batch: pd.DataFrame, specs: Sequence[ColumnSpec]) -> pd.DataFrame:
    """Restore each column's missing value and categorical dtype, which Spark does not keep."""
    for place, spec in enumerate(specs):
        column = batch.iloc[:, place]
        if column.dtype.kind in "OU" and column.hasnans:
            column = with_blank(column, blank_for(spec, column))
        if column.dtype == object and any(map(_is_long_code, spec.values)):
            whole = [int(c) if isinstance(c, Decimal) else c for c in column]
            column = pd.Series(whole, column.index, object)
        if spec.typed and spec.own_codes:  # The codes must match those seen in training.
            unknown = column[column.notna() & ~column.isin(spec.values)].unique()
            column = column.astype("category").cat.set_categories([*spec.values, *unknown])
        elif spec.typed and not (spec.values and all(isinstance(v, str) for v in spec.values)):
            column = column.astype("category")
        elif spec.kind == "number" and column.dtype == object and _holds_booleans(column):
            column = column.astype(np.float64)
        batch.isetitem(place, column)
    return batch


def _holds_booleans(column: pd.Series) -> bool:
    """Return whether an object column holds booleans, which arrive so in a batch with nulls."""
    return all(isinstance(cell, bool) for cell in column.dropna())
