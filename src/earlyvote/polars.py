"""Predicting inside Polars queries: eager, lazy or streaming."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from earlyvote.support.extras import install_command
from earlyvote.tools.query_method import QueryMethod, refuse_nested

try:
    import polars as pl
except ImportError:
    raise ImportError(f"earlyvote.polars needs Polars: {install_command('polars')}") from None

__all__ = ["explain", "predict", "predict_proba"]

_FILLER = "earlyvote filler"


def predict(fast: object, *, columns: Sequence[str] | None = None) -> pl.Expr:
    """Return an expression, named "prediction", for each row's label or number.

    The model finds its columns by name, and a query reads only those. A null is a missing value.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, EarlyVoteRegressor or a cascade
        The fitted model, which is not changed.
    columns : list of str, optional
        The input columns, in order, for a model that was fitted without column names. By default,
        all the frame's columns.

    Returns
    -------
    polars.Expr
        Labels keep their type. Several outputs give a list in each row.
    """
    return _expression(QueryMethod(fast, "predict", columns)).alias("prediction")


def predict_proba(fast: object, *, columns: Sequence[str] | None = None) -> pl.Expr:
    """Return an expression, named "probability", for each row's class probabilities.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, TwoStageKNNClassifier or CascadeClassifier
        The fitted model, which is not changed.
    columns : list of str, optional
        As for `predict`.

    Returns
    -------
    polars.Expr
        A list of Float64 in the order of ``fast.classes_``. For several outputs, the list holds
        each output's probabilities in turn.
    """
    return _expression(QueryMethod(fast, "predict_proba", columns)).alias("probability")


def explain(fast: object, *, columns: Sequence[str] | None = None) -> pl.Expr:
    """Return an expression, named "explanation", for each row's SHAP values.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier or EarlyVoteRegressor
        A tree model, as for `earlyvote.Predictor.explain`.
    columns : list of str, optional
        As for `predict`. They also name the fields, which are otherwise the model's own names.

    Returns
    -------
    polars.Expr
        A struct with a Float64 for each feature, and then "base_value". With several scores, each
        field is a list, in the order of ``fast.classes_`` or of the outputs.
    """
    return _expression(QueryMethod(fast, "explain", columns)).alias("explanation")


def _expression(method: QueryMethod) -> pl.Expr:
    cell = _as_series(method.cells).dtype
    if cell == pl.Object:
        raise TypeError(
            f"Polars has no type for labels such as {method.cells[0]!r}. Train the model on text, "
            "numbers, booleans or dates."
        )
    dtype = cell if method.no_answers.ndim == 1 else pl.List(cell)
    if method.method == "explain":
        field = cell if method.no_answers.ndim == 2 else pl.List(cell)
        dtype = pl.Struct(dict.fromkeys(method.fields, field))
    fields = [pl.all()]
    if method.needed is not None:
        fields = [_column(name, method.respells) for name in method.needed]
        # A pattern may match nothing. The struct then still has a field, and `_answer` can raise.
        if all(field.meta.has_multiple_outputs() for field in fields):
            fields.append(pl.lit(0).alias(_FILLER))
    answer = partial(_answer, method, dtype)
    return pl.struct(fields).map_batches(answer, return_dtype=dtype, is_elementwise=True)


def _column(name: str, respells: bool) -> pl.Expr:
    """Select a column by its name, which Polars might otherwise take for a pattern."""
    has_spellings = respells and "_" in name
    if not (has_spellings or name == "*" or (name.startswith("^") and name.endswith("$"))):
        return pl.col(name)
    pattern = re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", name)
    return pl.col(f"^{pattern.replace('_', '[_ ]') if has_spellings else pattern}$")


def _answer(method: QueryMethod, dtype: pl.DataType, rows: pl.Series) -> pl.Series:
    present = {column.name: column for column in rows.struct.unnest().get_columns()}
    present.pop(_FILLER, None)
    zeros, table = pl.zeros(len(rows), pl.Float32, eager=True), {}
    for name, is_read in method.choose(list(present)):
        column = table[name] = present[name] if is_read else zeros
        if column.dtype.is_nested():
            raise refuse_nested(name, column.dtype)
        if column.dtype == pl.Null:
            table[name] = column.cast(pl.Float64)
    answers = method.answer(pl.DataFrame(table), list(table))
    if not len(answers):
        return pl.Series(dtype=dtype)
    if isinstance(dtype, pl.Struct):
        fields = {field.name: _as_column(answers[:, i]) for i, field in enumerate(dtype.fields)}
        return pl.DataFrame(fields).to_struct()
    return _as_column(answers).cast(dtype)


def _as_column(answers: NDArray[Any]) -> pl.Series:
    """Return a value for each row or, from two dimensions, a list."""
    cells = _as_series(answers.ravel())
    return cells if answers.ndim == 1 else cells.reshape(answers.shape).arr.to_list()


def _as_series(cells: NDArray[Any]) -> pl.Series:
    # Polars infers the type of Python objects only from a list.
    return pl.Series(cells.tolist() if cells.dtype == object else cells)
