"""Foreign steps: transformers that cannot be converted, and so run their own code.

The steps around a foreign step are still converted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from earlyvote.inputs.blanks import Blanks
from earlyvote.inputs.categories import learned_values
from earlyvote.inputs.clean import clean
from earlyvote.inputs.containers import frame_library
from earlyvote.inputs.numbers import CellError, is_missing
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import UNKNOWN, ColumnSpec, with_names
from earlyvote.inputs.texts import as_column, read_texts
from earlyvote.model.steps.base import Step, run_steps
from earlyvote.model.steps.compose import ByColumn
from earlyvote.model.steps.formulas import Formula, NotFusableError, Trace
from earlyvote.support.aliases import RowsLike


@dataclass(frozen=True, eq=False, repr=False)
class _Opaque(Step):
    """A step whose workings are unknown. An unknown number of input or output columns is 0."""

    n_outputs: int

    def fits(self) -> bool:
        return True

    @property
    def width(self) -> int:
        return self.n_outputs

    def source(self, column: int) -> int | None:
        return None

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [UNKNOWN] * self.schema.n_columns


@dataclass(frozen=True, eq=False, repr=False)
class Foreign(_Opaque):
    """Calls the original transformer. It can be pickled, but not saved in an .ev file."""

    kind = "foreign"
    transformer: Any
    is_one_to_one: bool
    """Whether output column i comes from input column i, provided that the widths are equal."""
    takes_series: bool = False
    """Whether the transformer takes its one column as a 1-D vector, as a text vectoriser does."""
    reason: str = field(default="", kw_only=True, metadata={"stored": False})
    """Why it was not converted, if that is more than the lack of an importer."""

    @property
    def is_foreign(self) -> bool:
        return True

    def source(self, column: int) -> int | None:
        keeps_columns = self.is_one_to_one and self.width == self.schema.n_columns
        return 0 if self.schema.n_columns == 1 else column if keeps_columns else None

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        """Use ``categories_`` if the transformer lists them as scikit-learn's encoders do."""
        seen = getattr(self.transformer, "categories_", None)
        is_listed = isinstance(seen, list) and all(isinstance(own, np.ndarray) for own in seen)
        if not (seen is not None and is_listed and len(seen) == self.schema.n_columns):
            return super().wants(later)
        wanted = []
        for values in map(learned_values, seen):
            known = tuple(value for value in values if not is_missing(value))
            wanted.append(ColumnSpec(None, "category", known).with_blanks(Blanks.among(values)))
        return wanted

    @cached_property
    def _columns(self) -> list[ColumnSpec]:
        return with_names(self.wants(()), self.schema.names)

    def _transform(self, X: Any) -> Any:
        if any(spec.tells_blanks for spec in self._columns):
            X = clean(X, self._columns)
        if self.takes_series:
            library = frame_library(X)
            X = X.column(0) if library == "pyarrow" else getattr(X, "iloc", X)[:, 0]
        try:
            return self.transformer.transform(X)
        except AttributeError as error:
            library = frame_library(X) or type(X).__module__.partition(".")[0]
            owner = type(error.obj).__module__.partition(".")[0]
            if library not in ("polars", "pyarrow") or owner != library:
                raise
            raise TypeError(
                f"The step {type(self.transformer).__name__} runs its own code, which failed on "
                f"rows from {library}: {error}. That code may be written for pandas. Pass the kind "
                "of frame that the pipeline was fitted on, such as X.to_pandas()."
            ) from error
        except (TypeError, NotImplementedError) as error:
            if type(error).__module__.startswith("pyarrow"):
                what, way_out = "Arrow's dtypes", "Give the columns the dtypes of the fit."
            elif "NAType" in str(error) or "value of NA" in str(error):
                what, way_out = "pd.NA", "Write a missing value as in the fit, such as NaN."
            else:
                raise
            raise TypeError(
                f"The step {type(self.transformer).__name__} runs its own code, which failed on "
                f"{what}: {error}. {way_out}"
            ) from error
        except ValueError as error:
            # scikit-learn's error does not name the cell, so try to find it.
            is_about_a_value = any(s in str(error) for s in ("NaN", "infinity", "convert string"))
            if is_about_a_value and getattr(X, "shape", ())[1:] == (self.schema.n_columns,):
                schema = self.schema.with_conventions(allow_nan="contains NaN" not in str(error))
                try:
                    (rows := read_rows(X, schema)).checked_block(0, rows.n_rows)
                except CellError as located:
                    raise located from error
            raise

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        raise NotFusableError


@dataclass(frozen=True, eq=False, repr=False)
class _Precomputed(_Opaque):
    """Stands in for steps that have already run, and returns their output."""

    kind = "foreign"
    place: int
    table: Any

    def _transform(self, X: Any) -> Any:
        return self.table

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        return trace.columns_of(self.place)


def inner_estimators(estimator: Any) -> list[Any]:
    """Return the direct parts of a pipeline, a union or a transformer of columns, in order.

    A part may be None or a string, such as "drop". Any other estimator has no parts.
    """
    parts: list[Any] = []
    for name in ("steps", "transformers_", "transformer_list"):
        entries = getattr(estimator, name, None)
        if isinstance(entries, list):
            parts += (entry[1] for entry in entries)
        elif isinstance(entries, dict) and name == "transformers_":  # As in skrub.
            parts += entries.values()
    return parts


def run_foreign(steps: Sequence[Step], X: RowsLike) -> list[Any]:
    """Run the foreign steps and every step before them. Return the tables for `remaining`."""
    if (last := _last_foreign(steps)) is None:
        return [X]
    X, step = run_steps(steps[:last], X), steps[last]
    if not isinstance(step, ByColumn):
        X, following = step.transform(X), steps[last + 1 : last + 2]
        takes_texts = bool(following) and following[0].takes_texts
        return [as_column(read_texts(X, following[0].schema.owner)) if takes_texts else X]
    tables = [X]
    for branch, _, part in step.inputs(X, only_foreign=True):
        tables += run_foreign(branch.steps, part)
    return tables


def remaining(steps: Sequence[Step], tables: Sequence[Any]) -> Sequence[Step]:
    """Return the steps that are left to run after `run_foreign`. Their input is ``tables[0]``."""
    return steps if _last_foreign(steps) is None else _remaining(steps, enumerate(tables))[1:]


def _remaining(steps: Sequence[Step], tables: Iterator[tuple[int, Any]]) -> list[Step]:
    place, table = next(tables)
    last = _last_foreign(steps)
    rest = list(steps if last is None else steps[last + 1 :])
    if last is not None and isinstance(step := steps[last], ByColumn):
        branches = [
            branch._replace(steps=_remaining(branch.steps, tables)) if branch.is_foreign else branch
            for branch in step.branches
        ]
        rest.insert(0, replace(step, branches=branches))
    width = rest[0].schema.n_columns if rest else steps[-1].width
    return [_Precomputed(steps[0].schema, width, place, table), *rest]


def _last_foreign(steps: Sequence[Step]) -> int | None:
    return next((i for i in reversed(range(len(steps))) if steps[i].is_foreign), None)
