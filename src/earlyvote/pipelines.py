"""A model's transformers as our own steps, for whatever must see inside them."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from earlyvote.aliases import RowsLike
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.numbers import Cell, CellError
from earlyvote.inputs.schema import UNKNOWN, ColumnSpec, estimator_columns, with_names
from earlyvote.model import Model
from earlyvote.transforms.base import (
    NotPlainError,
    Step,
    run_steps,
    traced,
    wants_of,
    with_names_for,
)


def plain_steps(model: Model, keep_foreign: bool = False) -> list[Step]:
    """Raise `NotPlainError` if one has no plain form, unless it may stay as it is."""
    if all(isinstance(step, Step) for step in model.transformers):
        return list(model.transformers)
    from earlyvote.importers.sklearn_transformers import read_chain  # It imports scikit-learn.

    schema = model.engine.schema
    steps = read_chain(model.transformers, schema.n_columns if schema and keep_foreign else None)
    return [*steps[:-1], *(with_names_for(last, schema) for last in steps[-1:])]


def input_columns(model: Model) -> list[ColumnSpec]:
    """Give one entry for each of the user's columns, or none if even their number is unknown."""
    try:
        steps = plain_steps(model)
    except NotPlainError:
        return estimator_columns(model.transformers[0])
    if not steps:
        return model.engine.columns
    later = model.engine.columns or [UNKNOWN] * steps[-1].width
    unnamed = [spec._replace(name=None) for spec in later]
    return with_names(wants_of(steps, unnamed), steps[0].schema.names)


@contextlib.contextmanager
def naming_cells(
    model: Model, X: RowsLike, sample: NDArray[np.intp] | None = None
) -> Iterator[None]:
    """Have an error about a value, raised inside, name the user's own row and column.

    ``sample`` gives the places of X's rows among the user's, if X is not all of them.
    """
    try:
        try:
            yield
        except ValueError as error:
            raise_for_user(error, model, X)
            raise
    except CellError as error:
        if sample is None:
            raise
        raise error.at(replace(error.cell, row=int(sample[error.cell.row]))) from None


def raise_for_user(error: ValueError, model: Model, X: RowsLike) -> None:
    """If a pipeline refused a value, raise an error that names the user's own row and column.

    The place that a later step names is in a table that the user has never seen, and
    scikit-learn's steps name none. So the rows go once more through ours, which keep track.
    """
    if not model.transformers:
        return
    steps: Sequence[Step] = ()
    located = None
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        try:
            run_steps(steps := plain_steps(model, keep_foreign=True), X)
        except CellError as refusal:
            located = refusal
        else:
            located = traced(error, steps) if isinstance(error, CellError) else None
    if located is None or not steps:
        return
    if located.cell.made_by is None and (frame := as_frame(X)):
        row, column, names = located.cell.row, located.cell.column, steps[0].schema.names
        located = located.at(Cell(row, column, (names or frame.names)[column]))
    raise located from (None if isinstance(error, CellError) else error)
