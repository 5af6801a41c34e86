"""The part of the clean form that depends on what first gets the rows in the original."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from earlyvote.inputs.catboost_frames import refuse_unreadable
from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import frame_library, is_sparse
from earlyvote.inputs.sparse import sorted_by_columns
from earlyvote.inputs.spelled import typed_factors
from earlyvote.model.model import Model
from earlyvote.model.steps.base import Step
from earlyvote.model.steps.compose import ByColumn
from earlyvote.model.steps.expressions import Expressions


def for_first_steps(model: Model, X: Any) -> Any:
    """Return ``X`` so that the original's first steps read it as their conversions do."""
    if isinstance(X, np.ma.MaskedArray) and not np.ma.is_masked(X):
        return np.asarray(X)  # A masked array of float32 widens when it is multiplied.
    if is_sparse(X) and X.format == "csr" and _first_steps(model):
        return sorted_by_columns(X.T).T  # PolynomialFeatures needs each row's entries in order.
    if frame_library(X) == "polars":
        X = _for_catboost(model, X)
    if frame_library(X) not in ("pandas", "polars") or not (steps := _first_steps(model)):
        return X
    given, names = list(X.columns), steps[0].schema.names
    is_named = names is not None and len(set(given)) == len(given) and set(given) >= set(names)
    if is_named and all(type(s) is Expressions and s.schema.names == names for s in steps):
        # A traced step finds its columns by name, but its own code may go by position.
        X = X if tuple(given) == names else X[list(names or ())]
        given = list(X.columns)
    if not (is_named or len(given) == steps[0].schema.n_columns):
        return X
    for place, has_nulls in _labels_read(steps[:1]).items():
        X = _with_plain_labels(
            X, given.index(names[place]) if names and is_named else place, has_nulls
        )
    return X


def _for_catboost(model: Model, X: Any) -> Any:
    """Turn each ``Categorical`` into text, and raise for other columns that could crash it."""
    if model.steps:
        if model.steps[0].kind != "counters":
            return X
        return X.with_columns(s.cast(str) for s in X if Column(s).type_name == "categorical")
    if (schema := model.scorer.schema) and schema.conventions.names == "any order, as text":
        refuse_unreadable(X, ())  # No other library's trees match names in that way.
    for child in model.scorer.children:
        X = _for_catboost(child, X)
    return X


def _first_steps(model: Model) -> list[Step]:
    """Return the steps that get the user's rows, or none if anything else gets them too."""
    if model.steps:
        return [model.steps[0]]
    found = [_first_steps(child) for child in model.scorer.children]
    return [step for steps in found for step in steps] if all(found) else []


def _labels_read(steps: Sequence[Step]) -> dict[int, bool]:
    """Return the columns that are read as labels, and whether each has null strings."""
    first = steps[0] if steps else None
    if isinstance(first, Expressions):
        return {node.values[0]: len(node.values) > 3 for node in first.nodes if node.op == "label"}
    return {
        int(branch.places[place]): has_nulls
        for branch in (first.branches if isinstance(first, ByColumn) else ())
        for place, has_nulls in _labels_read(branch.steps).items()
    }


def _with_plain_labels(X: Any, place: int, has_nulls: bool) -> Any:
    """Replace a column whose dtype skrub misreads.

    Among categories it overlooks null strings, and spells integers as floats beside a gap. The
    digits that it gives a float32 depend on the dtype that holds it.
    """
    if frame_library(X) == "polars":
        series = X.to_series(place)
        is_misread = has_nulls and Column(series).kind == "category"
        return X.with_columns(series.cast(str)) if is_misread else X
    column = Column(X.iloc[:, place])
    if has_nulls and column.kind == "category":
        values, index = typed_factors(column)
        cells = np.fromiter([*values[:-1], np.nan], object, len(values))[index]
    elif column.type_name == "float32" and not column.is_numpy:
        cells = column.numbers(np.float32).astype(np.float32)
    else:
        return X
    X = X.copy(deep=False)
    X.isetitem(place, type(column.native)(cells, X.index, cells.dtype))
    return X
