"""Predicting inside DuckDB queries, through functions that take Arrow batches."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.support.extras import install_command
from earlyvote.tools.batch_method import unwrapped
from earlyvote.tools.explaining import made_distinct, why_no_explanations
from earlyvote.tools.facts import why_no_probabilities
from earlyvote.tools.query_method import QueryMethod, refuse_nested

try:
    import duckdb
    import pyarrow as pa
except ImportError:
    raise ImportError(
        f"earlyvote.duckdb needs DuckDB and PyArrow: {install_command('duckdb')}"
    ) from None

__all__ = ["register"]


def register(
    connection: "duckdb.DuckDBPyConnection",
    name: str,
    fast: object,
    *,
    columns: Sequence[str] | None = None,
) -> None:
    """Add SQL functions that predict from a row: ``SELECT churn(t), churn_proba(t) FROM rows t``.

    Each takes one struct, such as a table's alias, and finds the model's columns in it by name.
    Other columns are ignored. A NULL is a missing value, and does not make the result NULL.

    Parameters
    ----------
    connection : duckdb.DuckDBPyConnection
        The functions last as long as this connection. They are not stored in the database.
    name : str
        The function that returns a label or a number, or a list of them for several outputs. If
        the model has probabilities, ``name + "_proba"`` returns them, as a list of DOUBLE in the
        order of ``fast.classes_``. If it can be explained, ``name + "_explain"`` returns its SHAP
        values, as a struct like that of `earlyvote.polars.explain`. Nothing is compiled for that
        function until it is called. None of the names may be in use.
    fast : Predictor, EarlyVoteClassifier, EarlyVoteRegressor or a cascade
        The fitted model, which is not changed.
    columns : list of str, optional
        The input columns, in order, for a model that was fitted without column names. By default,
        all the struct's fields.
    """
    if not isinstance(connection, duckdb.DuckDBPyConnection):
        raise TypeError(
            f"connection must be what duckdb.connect() returns; got a {type(connection).__name__}."
        )
    if not isinstance(name, str) or not name:
        raise TypeError(f'name must be a function\'s name, such as "churn"; got {name!r}.')
    methods = {name: QueryMethod(fast, "predict", columns)}
    if why_no_probabilities(unwrapped(fast)) is None:
        methods[f"{name}_proba"] = QueryMethod(fast, "predict_proba", columns)
    if why_no_explanations(unwrapped(fast)) is None:
        methods[f"{name}_explain"] = QueryMethod(fast, "explain", columns)
    _check_unused(connection, list(methods))
    for function_name, method in methods.items():
        kind = _result_type(method)
        connection.create_function(
            function_name,
            _function(function_name, method, kind),
            None,  # Any argument is taken, since a row's type depends on its table.
            connection.from_arrow(pa.table({"answer": pa.array([], kind)})).types[0],
            type="arrow",
            null_handling="special",
        )


def _check_unused(connection: "duckdb.DuckDBPyConnection", names: list[str]) -> None:
    """DuckDB would add an overload to a built-in function, and could then call the wrong one."""
    query = (
        "SELECT wanted FROM unnest(?::VARCHAR[]) names(wanted) "
        "WHERE lower(wanted) IN (SELECT lower(function_name) FROM duckdb_functions()) ORDER BY 1"
    )
    if taken := connection.execute(query, [names]).fetchall():
        name = taken[0][0]
        raise ValueError(
            f"DuckDB already has a function named {name!r}. Choose another name or, if you "
            f"registered that function, call connection.remove_function({name!r}) first."
        )


def _result_type(method: QueryMethod) -> "pa.DataType":
    cell, n_axes = _cell_type(method), method.no_answers.ndim
    if method.method != "explain":
        return cell if n_axes == 1 else pa.list_(cell)
    field = cell if n_axes == 2 else pa.list_(cell)
    return pa.struct([(name, field) for name in made_distinct(method.fields, ignore_case=True)])


def _cell_type(method: QueryMethod) -> "pa.DataType":
    try:
        return pa.array(method.cells).type
    except pa.ArrowException as error:
        raise TypeError(
            f"DuckDB has no type for labels such as {method.cells[0]!r}. Train the model on text, "
            "numbers, booleans or dates."
        ) from error


def _function(name: str, method: QueryMethod, kind: "pa.DataType") -> Callable[..., Any]:
    """Return what DuckDB calls for each batch of rows.

    A batch has at most 2,048 rows, so whatever depends only on the rows' type is done once.
    """
    reader_for = lru_cache(16)(partial(_row_reader, method))

    def answer(*arguments: Any) -> "pa.Array":
        if len(arguments) != 1 or not isinstance(arguments[0].type, pa.StructType):
            given = ", ".join(str(argument.type) for argument in arguments)
            raise TypeError(
                f"{name} takes one whole row, but got ({given[:100]}). Pass a table's alias that "
                f"is not also a column's name, as in SELECT {name}(t) FROM rows t, or "
                "struct_pack(a, b, ...)."
            )
        (rows,) = arguments
        names, read = reader_for(rows.type)
        return _as_result(method.answer(read(rows), names), kind)

    return answer


def _as_result(answers: NDArray[Any], kind: "pa.DataType") -> "pa.Array":
    """Convert the answers to the type that `_result_type` declared."""
    if isinstance(kind, pa.StructType):
        fields = [_as_result(answers[:, place], field.type) for place, field in enumerate(kind)]
        return pa.StructArray.from_arrays(fields, fields=list(kind))
    if answers.ndim == 1:
        return _as_arrow(answers.ravel(), kind)
    cells = _as_arrow(answers.ravel(), kind.value_type)
    return pa.ListArray.from_arrays(_list_offsets(*answers.shape), cells)


def _row_reader(
    method: QueryMethod, row_type: "pa.StructType"
) -> tuple[list[str], Callable[["pa.ChunkedArray"], Any]]:
    """Return the model's column names, and a function that takes those columns from structs."""
    # In some releases, the fields of row(a, b) all have the empty name.
    present = [field.name or f"field {place + 1}" for place, field in enumerate(row_type)]
    present = _as_spelled(present, method.needed or [])
    chosen = method.choose(present)
    names = [column for column, _ in chosen]
    places = [present.index(column) if is_read else None for column, is_read in chosen]
    fields = [row_type[place] for place in places if place is not None]
    for field in fields:
        if pa.types.is_nested(field.type):
            raise refuse_nested(field.name, field.type)
    needs_changes = [field.name for field in fields if field.type != pa.null()] != names

    def read(rows: "pa.ChunkedArray") -> Any:
        # A record batch is the cheaper container, but the user's own code expects a table.
        if not (needs_changes or method.runs_own_code) and rows.num_chunks == 1:
            return pa.RecordBatch.from_struct_array(rows.chunk(0)).select(places)
        columns, zeros = rows.flatten(), _as_arrow(np.zeros(len(rows), np.float32), pa.float32())
        return pa.table([zeros if p is None else _with_type(columns[p]) for p in places], names)

    return names, read


def _as_arrow(cells: NDArray[Any], kind: "pa.DataType") -> "pa.Array":
    if cells.dtype.kind in "fiu":  # Numbers need no conversion.
        return pa.Array.from_buffers(kind, len(cells), [None, pa.py_buffer(cells)])
    return pa.array(cells, kind)


@lru_cache(8)
def _list_offsets(n_rows: int, width: int) -> "pa.Array":
    return pa.array(np.arange(0, n_rows * width + 1, width, dtype=np.int32))


def _as_spelled(present: list[str], needed: list[str]) -> list[str]:
    """Spell a row's names as the model does, since DuckDB's names ignore case."""
    spellings = {name.lower(): name for name in needed if name not in present}
    return [name if name in needed else spellings.get(name.lower(), name) for name in present]


def _with_type(column: "pa.ChunkedArray") -> "pa.ChunkedArray":
    """A bare NULL has no type."""
    return column.cast(pa.float64()) if pa.types.is_null(column.type) else column
