"""The plan for dicts whose cells reach code that is not ours: a foreign step, member or stage.

Such code expects the kind of table that it was fitted on, and may tell 2 from 2.0. So the dicts are
grouped by the types of their cells, and each group is offered in the forms of `dict_forms`.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler import dict_forms
from earlyvote.compiler.dict_forms import Form, Group
from earlyvote.compiler.inputs import InputSpec
from earlyvote.compiler.plan import Plan
from earlyvote.inputs.containers import frame_library
from earlyvote.inputs.items import count_items
from earlyvote.inputs.joining import join_results, join_tables
from earlyvote.inputs.numbers import CellError, sampled
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.requests import Requests, read_requests
from earlyvote.inputs.schema import UNKNOWN, ColumnSpec
from earlyvote.runtime.outputs import RAW_SCORES, Output, Result
from earlyvote.runtime.runner import Runner
from earlyvote.support.threads import check_n_jobs

_GUESSED_TYPES = (
    "The dicts became a frame with their cells' own types. If the model was fitted on other types, "
    "pass some of its training rows to accelerate, as example=."
)


class Run(NamedTuple):
    """The result for one group of dicts."""

    group: Group
    form: int
    """The position, among `DictPlan.forms`, of the form that the model accepted."""
    result: Any
    is_as_alone: bool
    """Whether each dict would have been given that form by itself too."""


class DictPlan(Plan):
    def __init__(self, inputs: InputSpec, then: Plan, reference: Plan, runner: Runner) -> None:
        """Both plans take tables. ``runner`` is the reference's, and takes every column."""
        self._inputs, self._model, self._runner = inputs, inputs.model, runner
        self._then, self._reference = then, reference
        self._types = self._model.example_types or dict_forms.recorded_types(self._model)

    def run(self, X: Any, output: Output[Result], n_jobs: int | None) -> Result:
        whole, then = Group.whole(X), self._then
        groups = self.split(whole)
        result: Result
        if output.by_row:
            runs = self.run_groups(groups, then, output, n_jobs)
            result = join_results([run.result for run in runs], places_of(runs))
        elif len(groups) == 1 and (run := self.try_forms(whole, then, output, n_jobs)).is_as_alone:
            result = run.result
        elif self._inputs.has_foreign_steps:
            runs = self.run_groups(groups, self._reference, _CHECKED_FEATURES, 1)
            table = join_tables([run.result for run in runs], places_of(runs))
            result = output.compute(self._runner, table, check_n_jobs(n_jobs))
        else:  # The code is inside the engine, to which this output gives a single table.
            self._check_shared_frame(whole, groups)
            result = self.try_forms(whole, then, output, n_jobs).result
        return result

    def __str__(self) -> str:
        return f"dicts, grouped by type -> {self._then}"

    def split(self, whole: Group) -> list[Group]:
        """Group the dicts so that each gets the dtypes that it would get alone."""
        inputs, model, steps = self._inputs, self._model, self._model.steps
        children_split_them = inputs.hands_rows_on and model.scorer.children
        if len(whole.rows) == 1 or children_split_them or dict_forms.takes_dicts(steps):
            return [whole]
        names = inputs.untyped_names if inputs.has_names else whole.keys
        groups = dict_forms.split_by_types(whole, names, self._types)
        if len(groups) > 1 and inputs.has_names and not inputs.hands_rows_on:
            # An error about a row's keys must number the rows of the whole batch.
            read_requests(Requests(whole.rows, by_name=True), model.columns, respells=False)
        return groups

    def run_groups(
        self, groups: list[Group], plan: Plan, output: Output[Any], n_jobs: int | None
    ) -> list[Run]:
        runs = []
        for group in groups:
            with sampled(group.places):
                run = self.try_forms(group, plan, output, n_jobs)
            if run.is_as_alone:
                runs.append(run)
            else:
                singles = [group.part([place]) for place in range(len(group.rows))]
                runs += self.run_groups(singles, plan, output, n_jobs)
        return runs

    def try_forms(self, group: Group, plan: Plan, output: Output[Any], n_jobs: int | None) -> Run:
        """Run the first of `forms` that the model accepts."""
        if self._model.steps and not dict_forms.holds_columns(group.given):
            output = _expecting(len(group.rows), output)
        errors: list[tuple[Any, Exception]] = []
        for form, depends_on_batch in self.forms(group):
            try:
                result = plan.run(form, output, n_jobs)
            except _wrong_form_errors() as error:
                errors.append((form, error))
            else:
                is_as_alone = len(group.rows) == 1 or not depends_on_batch
                return Run(group, len(errors), result, is_as_alone)
        as_frames = [error for form, error in errors if frame_library(form)]
        if as_frames and as_frames[0] is not errors[0][1]:
            as_frames[0].add_note(f"Given the dicts themselves, it raised {errors[0][1]!r:.300}")
        if as_frames and not (self._model.example_types or isinstance(as_frames[0], CellError)):
            as_frames[0].add_note(_GUESSED_TYPES)
        raise as_frames[0] if as_frames else errors[0][1]

    def forms(self, group: Group) -> Iterator[Form]:
        """Yield the tables that some dicts may stand for, the likeliest first."""
        inputs, model, steps = self._inputs, self._model, self._model.steps
        fitted, holds_columns = model.example_types, dict_forms.holds_columns(group.given)
        picks_columns = bool(steps) and not (steps[0].is_foreign and steps[0].kind != "by_column")
        takes_table = picks_columns or not (steps or inputs.hands_rows_on)
        if not takes_table and (holds_columns or not (steps or self._types)):
            yield Form(group.given)
        elif not (takes_table or inputs.has_names or fitted):
            yield Form(list(group.rows))
        later = {} if takes_table else dict_forms.later_columns(steps, model.scorer.columns)
        if inputs.has_names or takes_table:
            yield from self._frames(group, model.columns, inputs.untyped_names, later)
        elif not (holds_columns or dict_forms.takes_dicts(steps)):
            known = [UNKNOWN._replace(name=name) for name in fitted if name in group.keys]
            for specs in [known] if known else dict_forms.guess_columns(group.keys, later):
                names = [spec.name for spec in specs]
                with contextlib.suppress(ValueError):  # Dicts need not all have the same keys.
                    yield from self._frames(group, specs, names, later)
        if fitted and not (takes_table or inputs.has_names or holds_columns):
            yield Form(list(group.rows))

    def _frames(
        self,
        group: Group,
        specs: Sequence[ColumnSpec],
        names: Sequence[Any],
        later: Mapping[Any, ColumnSpec],
    ) -> Iterator[Form]:
        yield from dict_forms.frames_for(group, specs, names, self._types, later)
        if self._types and not self._model.example_types:
            # A later step may have recorded those dtypes, and an earlier one may fail on them.
            for form in dict_forms.frames_for(group, specs, names, {}, later):
                yield Form(form.rows, depends_on_batch=True)

    def _check_shared_frame(self, whole: Group, groups: list[Group]) -> None:
        """Refuse dicts whose scores in one frame differ from those that they get alone."""
        together = self.try_forms(whole, self._reference, RAW_SCORES, 1).result
        for run in self.run_groups(groups, self._reference, RAW_SCORES, 1):
            if not np.allclose(run.result, together[run.group.places], equal_nan=True):
                raise ValueError(
                    "These dicts must share one frame here, but their cells differ in type, as "
                    "integers do from None, and the model's own code tells the types apart. Pass "
                    "the rows as a data frame, with the types that the model was fitted on."
                )


def places_of(runs: Sequence[Run]) -> list[NDArray[np.intp]]:
    return [run.group.places for run in runs]


def _wrong_form_errors() -> tuple[type[Exception], ...]:
    """The errors that code raises for an unexpected container or dtype. Others end the call."""
    usual: tuple[type[Exception], ...] = ValueError, TypeError, LookupError, AttributeError
    usual += AssertionError, RuntimeError
    usual += (Warning,)  # Where warnings are errors, as for a float set in a column of integers.
    polars = sys.modules.get("polars")
    return (*usual, polars.exceptions.PolarsError) if polars else usual


def _expecting(n_rows: int, output: Output[Result]) -> Output[Result]:
    """Add a check on the number of rows: a step that loops over dicts would loop over a frame's
    column names instead."""

    def check(n_given: int) -> None:
        if n_given != n_rows:
            raise ValueError(f"The pipeline does not give {n_rows} rows for as many dicts.")

    def compute(runner: Runner, rows: Any, n_jobs: int | None) -> Result:
        check(getattr(rows, "n_rows", None) or count_items(rows))
        return output.compute(runner, rows, n_jobs)

    def finish(found: NDArray[Any]) -> Result:
        check(len(found))
        return output.finish(found)  # type: ignore[misc]

    return replace(output, compute=compute, finish=output.finish and finish)


def _checked_features(runner: Runner, rows: Any, n_jobs: int | None) -> Any:
    """Return the rows, unless the engine would refuse their columns."""
    if (schema := runner.model.scorer.schema) is None:
        runner.scores(rows, n_jobs)
    else:
        read_rows(rows, schema)
    return rows


_CHECKED_FEATURES = Output(_checked_features)
