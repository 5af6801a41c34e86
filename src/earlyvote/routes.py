"""The route that a user's rows take to a model's engine, and the errors that name their cells.

Where the engine is trees, rows go through one compiled pass. Whatever that declines takes the
steps one after another, and they give the answer or the error. A model's own `LazyStep` has a pass
of its own, which comes after any others.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.aliases import RowsLike
from earlyvote.compiled.errors import StillCompilingError
from earlyvote.inputs.containers import frame_library, is_sparse
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.numbers import Cell, CellError
from earlyvote.inputs.requests import Requests, as_dicts, as_pandas, as_worded_lists, read_requests
from earlyvote.inputs.schema import ColumnSpec, Schema
from earlyvote.model import Model
from earlyvote.rules.engine import Engine
from earlyvote.transforms.base import DeclinedError, run_steps, split_lazy, traced
from earlyvote.trees.engine import TreeEngine

if TYPE_CHECKING:
    from earlyvote.folding.plans import Planner

Result = TypeVar("Result")
Work = Callable[[Model, Any], Result]
"""Asks a model about rows that need no more steps. It may be called twice."""


class Router:
    """Its methods may be called from several threads at once."""

    def __init__(self, model: Model) -> None:
        self.model, steps, schema = model, model.steps, model.engine.schema
        self._folded: dict[Engine, Model] = {}
        self._has_foreign = any(step.is_foreign for step in steps)
        self._pipeline, self._lazy = split_lazy(steps)
        self.can_fold = _can_fold(model)
        has_categories = bool(schema and (schema.categories or schema.ordered_categories))
        self._folds_tables = self.can_fold and (bool(steps) or has_categories)
        is_typed = schema is not None and schema.conventions.categories != "by value"
        self._respells = schema is not None and schema.respells and not steps
        self._takes_worded_lists = has_categories and is_typed and not steps

    @cached_property
    def _planner(self) -> "Planner":
        from earlyvote.folding.plans import Planner  # A model of plain numbers starts without it.

        assert isinstance(self.model.engine, TreeEngine)
        return Planner(self.model.steps, self.model.engine)

    def run(self, X: RowsLike, work: Work[Result], may_fold: bool = True) -> Result:
        """Without ``may_fold``, ``work`` gets the model itself, and all its columns."""
        if (requests := self._as_requests(X)) is not None:
            if self._may_take_dicts:
                with contextlib.suppress(Exception):
                    return work(self.model, self._step_by_step(X))
            elif may_fold and self.can_fold and not self._has_foreign:
                columns = self._columns
                try:
                    engine, rows = self._planner.read_requests(requests, columns, self._tabulate)
                    return work(self._model_of(engine), rows)
                except (DeclinedError, StillCompilingError):
                    pass
            elif may_fold and self._lazy and not self._pipeline:
                streamed = self._lazy[0].stream_requests(requests, self._reader)
                if streamed is not None:
                    return work(self.model, streamed)
            X = self._tabulate(requests)
        try:
            if requests is not None and not self._has_foreign:
                return work(self.model, self._finish(run_steps(self._pipeline, X), may_fold))
            if may_fold and self._folds_tables:
                return self._fold(X, work)
            return work(self.model, self._finish(self._run_pipeline(X), may_fold))
        except ValueError as error:
            self._raise_for_user(error, X)
            raise

    def transform(self, X: RowsLike) -> Any:
        """Give the rows as the model's own engine takes them."""
        return self.run(X, lambda _, rows: rows, may_fold=False)

    def for_original(self, X: RowsLike) -> Any:
        """Give the frame that requests stand for, since the original may take no others."""
        if (requests := self._as_requests(X)) is None or self._may_take_dicts:
            self._check_for_original(X)
            return X
        columns = self._columns
        return as_pandas(read_requests(requests, columns, self._respells), columns)

    def _check_for_original(self, X: RowsLike) -> None:
        parts = getattr(self.model.engine, "models", ())
        if not (self._lazy or any(split_lazy(part.steps)[1] for part in parts)):
            return
        # A pipeline may work in place.
        rows = self._run_pipeline(copy.deepcopy(X)) if self._pipeline else X
        for step in self._lazy:
            step.check_for_original(rows)
        for part in parts:
            Router(part)._check_for_original(rows)

    def _fold(self, X: RowsLike, work: Work[Result]) -> Result:
        steps, tables = self.model.steps, [X]
        if self._has_foreign:
            from earlyvote.transforms.foreign import remaining, run_foreign

            try:
                tables = run_foreign(steps, X)
            except Exception:  # The original's steps may take more than ours.
                return work(self.model, self._step_by_step(X))
            if steps[-1].kind == "foreign":
                return work(self.model, tables[0])
        try:
            engine, rows = self._planner.read_tables(tables)
            return work(self._model_of(engine), rows)
        except (DeclinedError, StillCompilingError):
            rows = None
        if self._has_foreign:  # What it has done is not done again.
            with contextlib.suppress(Exception):
                rows = run_steps(remaining(steps, tables), tables[0])
        return work(self.model, self._step_by_step(X) if rows is None else rows)

    def _model_of(self, engine: Engine) -> Model:
        if (model := self._folded.get(engine)) is None:
            model = self._folded[engine] = Model(engine, self.model.head)
        return model

    def _step_by_step(self, X: RowsLike) -> Any:
        return self._finish(self._run_pipeline(X), False)

    def _finish(self, rows: Any, lazily: bool) -> Any:
        """Take the model's own step, if it has one."""
        for step in self._lazy:
            rows = step.stream(rows, self._reader) if lazily else step.transform(rows)
        return rows

    @cached_property
    def _reader(self) -> Schema:
        if (schema := self.model.engine.schema) is None:
            raise ValueError("The model is damaged: nothing reads what its last step gives.")
        return schema

    def _run_pipeline(self, X: RowsLike) -> Any:
        """Take the original's own steps where we have them, and otherwise ours."""
        model, rows = self.model, X
        if model.originals:
            try:
                for transformer in model.originals:
                    rows = transformer.transform(rows)
            except Exception as error:
                # scikit-learn finds no named column in a list or an array, nor before 1.7 in an
                # Arrow table. Our steps do.
                library = frame_library(X)
                is_unread = library is None or (library, type(error)) == ("pyarrow", TypeError)
                if self._has_foreign or not is_unread or is_sparse(X):
                    raise
                if not (model.steps and model.steps[0].schema.names):
                    raise
            else:
                return rows
        return run_steps(self._pipeline, X)

    def _as_requests(self, X: RowsLike) -> Requests | None:
        if (requests := as_dicts(X)) is None:
            return as_worded_lists(X) if self._takes_worded_lists else None
        return None if self._may_take_dicts and not self._has_names else requests

    @cached_property
    def _columns(self) -> list[ColumnSpec]:
        """LightGBM does not say which columns had ordered categories, so any may hold text."""
        columns, schema = self.model.columns, self.model.engine.schema
        if self._takes_worded_lists and schema is not None and not schema.categories:
            return [spec._replace(kind="unknown") for spec in columns]
        return columns

    @cached_property
    def _has_names(self) -> bool:
        return any(spec.name is not None for spec in self.model.columns[:1])

    @cached_property
    def _may_take_dicts(self) -> bool:
        """Whether the rows first meet code that is not ours, which may want dicts as they are."""
        if not (steps := self.model.steps):
            return self.model.engine.schema is None
        return steps[0].is_foreign and steps[0].kind != "by_column"

    def _tabulate(self, requests: Requests) -> Any:
        model = self.model
        table = read_requests(requests, self._columns, self._respells)
        gives_frames = any(part.output for step in model.steps for part in step.parts())
        is_ours = not self._has_foreign and (self.can_fold or bool(model.steps))
        return table if is_ours and not gives_frames else as_pandas(table, model.columns)

    def _raise_for_user(self, error: ValueError, X: RowsLike) -> None:
        """If a pipeline refused a value, raise an error that names the user's own row and column.

        The place that a later step names is in a table that the user has never seen, and
        scikit-learn's steps name none. So the rows go once more through ours, which keep track.
        """
        if not (steps := self.model.steps):
            return
        located = None
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            try:
                run_steps(steps, X)
            except CellError as refusal:
                located = refusal
            else:
                located = traced(error, steps) if isinstance(error, CellError) else None
        if located is None:
            return
        if located.cell.made_by is None and (frame := as_frame(X)):
            row, column, names = located.cell.row, located.cell.column, steps[0].schema.names
            located = located.at(Cell(row, column, (names or frame.names)[column]))
        raise located from (None if isinstance(error, CellError) else error)


def _can_fold(model: Model) -> bool:
    """Folding renumbers the columns, which a linear leaf reads too."""
    engine = model.engine
    is_plain = isinstance(engine, TreeEngine) and not engine.trees.has_slopes
    return is_plain and not split_lazy(model.steps)[1]


def sort_steps(model: Model) -> dict[str, list[str]]:
    """Name the kinds of step that are "compiled", and those that are "uncompiled"."""
    names: dict[str, dict[str, None]] = {"compiled": {}, "uncompiled": {}}
    for step in (inner for outer in split_lazy(model.steps)[0] for inner in outer.parts()):
        is_compiled = _can_fold(model) and step.kind != "foreign"
        names["compiled" if is_compiled else "uncompiled"][step.schema.owner] = None
    for part in getattr(model.engine, "models", ()):
        for how, found in sort_steps(part).items():
            names[how] |= dict.fromkeys(found)
    return {how: list(found) for how, found in names.items()}


@contextlib.contextmanager
def sampled(rows: NDArray[np.intp]) -> Iterator[None]:
    """Have an error about a cell of a sample name its row among all. ``rows`` are the sample's."""
    try:
        yield
    except CellError as error:
        raise error.at(replace(error.cell, row=int(rows[error.cell.row]))) from None
