"""Tracing one transformer into an `Expressions` step."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.preprocessing import FunctionTransformer

from earlyvote.importers.graphs.graph import Graph, UntraceableError, Value
from earlyvote.importers.own_code import is_patched
from earlyvote.importers.tracing.columns import input_value
from earlyvote.importers.tracing.functions import check_array
from earlyvote.importers.tracing.sandbox import Sandbox
from earlyvote.importers.tracing.symbols import Array, Table
from earlyvote.inputs.cell_types import as_python
from earlyvote.inputs.containers import frame_library, is_instance
from earlyvote.inputs.frames import split_columns
from earlyvote.inputs.schema import Schema
from earlyvote.model.steps.base import OutputFrame
from earlyvote.model.steps.expressions import Expressions, Result
from earlyvote.model.steps.nodes import READERS, Node

Recorder = Callable[[Graph, Any], Any]
"""Takes a graph and symbolic input, and returns symbolic output."""


def own_code_of(transformer: Any) -> Recorder:
    """Return a function that runs a transformer's code in a sandbox."""

    def record(graph: Graph, X: Any) -> Any:
        sandbox = Sandbox(graph)
        if type(transformer) is FunctionTransformer and not is_patched(transformer):
            if transformer.validate:
                X = check_array(graph, X)
            function, options = map(sandbox.stand_in, (transformer.func, transformer.kw_args or {}))
            result = function(X, **options)
        else:
            result = sandbox.stand_in(_bare_transform(transformer))(X)
        sandbox.check_state()
        return result

    return record


def _bare_transform(transformer: Any) -> Any:
    """Return the method ``transform`` without the wrapper that ``set_output`` relies on."""
    method = transformer.transform
    function: Any = getattr(method, "__func__", None)
    if getattr(function, "__globals__", {}).get("__name__") == "sklearn.utils._set_output":
        return inspect.unwrap(function, stop=lambda f: f is not function).__get__(transformer)
    return method


def trace(
    record: Recorder, owner: str, X: Any, output: Any, is_vector: bool = False
) -> Expressions:
    """Raise `UntraceableError`, or return the step, which is not verified yet.

    ``output`` is what the transformer gave for the rows ``X``. ``is_vector`` says that it takes
    their one column as a series or a 1-D array.
    """
    graph = Graph()
    symbols = _symbols_for(graph, X, is_vector)
    try:
        result = record(graph, symbols)
    except Exception as error:  # The user's code may raise anything when it meets a symbol.
        cause = f"does something that tracing does not support ({type(error).__name__}: {error})"
        raise UntraceableError(graph.refusal or cause[:200]) from None
    if graph.refusal:
        raise UntraceableError(graph.refusal)
    is_frame = frame_library(output) == "pandas"
    if not (isinstance(result, Table) and (is_frame or type(output) is np.ndarray)):
        raise UntraceableError("returns neither a pandas frame nor an array of its input's rows")
    if output.ndim != 2 or output.shape[1] != len(result._values):
        raise UntraceableError("does not return a table with a fixed set of columns")
    names = list(map(as_python, output.columns)) if is_frame else list(range(output.shape[1]))
    if not {str, int}.issuperset(map(type, names)) or len(set(names)) < len(names):
        raise UntraceableError("returns columns whose names are not distinct strings or integers")
    results = [_result_for(graph, *pair) for pair in zip(names, result._values, strict=True)]
    nodes, results = _without_unused(graph.nodes, results)
    frame = OutputFrame("pandas", tuple(map(str, names))) if is_frame else None
    return Expressions(_schema_for(X, nodes, owner), nodes, results, output=frame)


def _symbols_for(graph: Graph, X: Any, is_vector: bool) -> Table:
    is_pandas = is_instance(X, "pandas", "DataFrame")
    if not (is_pandas or (type(X) is np.ndarray and X.ndim == 2)):
        raise UntraceableError(f"takes a {type(X).__name__}, and not a pandas frame or an array")
    values = [input_value(graph, *pair) for pair in enumerate(split_columns(X))]
    if not is_pandas:
        return Array(graph, values, 1 if is_vector else 2)
    from earlyvote.importers.tracing.frames import Frame, Series

    return Series(graph, values[0], X.columns[0]) if is_vector else Frame(graph, values, X.columns)


def _result_for(graph: Graph, name: Any, value: Value) -> Result:
    if value.column is not None:
        node = graph.add("cells", values=[value.column])
        return Result(name, node, "category" if value.is_category else "plain")
    if value.categorical is not None:
        form: Any = "ordered" if value.categorical.ordered else "category"
        return Result(name, value.node, form, list(map(as_python, value.categorical.categories)))
    if value.is_category or value.kind in ("date", "duration"):
        return Result(name, value.node, "category" if value.is_category else value.kind)  # type: ignore[arg-type]
    is_whole = value.kind == "number" and value.numpy_dtype.kind in "iu"
    return Result(name, value.node, "integer" if is_whole else "plain")


def _without_unused(
    nodes: Sequence[Node], results: Sequence[Result]
) -> tuple[list[Node], list[Result]]:
    used = {result.node for result in results}
    used |= {place for place, node in enumerate(nodes) if node.op == "finite"}
    for place in reversed(range(len(nodes))):
        used.update(nodes[place].inputs if place in used else ())
    places = {old: new for new, old in enumerate(sorted(used))}
    kept = [
        nodes[old]._replace(inputs=tuple(places[i] for i in nodes[old].inputs)) for old in places
    ]
    return kept, [result._replace(node=places[result.node]) for result in results]


def schema_of(X: Any, owner: str) -> Schema:
    names = tuple(getattr(X, "columns", ()))
    has_names = bool(names) and all(isinstance(name, str) for name in names)
    return Schema(X.shape[1], names if has_names else None, owner)


def _schema_for(X: Any, nodes: Sequence[Node], owner: str) -> Schema:
    """Columns are found by name, and a frame may lack those that the step drops."""
    places = list(range(X.shape[1]))
    if (schema := schema_of(X, owner)).names is None:
        if list(getattr(X, "columns", places)) != places:
            raise UntraceableError("takes a frame whose column names are not all strings")
        return schema
    read = {node.values[0] for node in nodes if node.op in READERS}
    optional = [place for place in places if place not in read]
    return replace(schema, optional_columns=optional).with_conventions(names="any order, as text")
