"""A model's method inside a query of Polars or DuckDB, which runs in the user's own process."""

import copy
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import frame_library
from earlyvote.inputs.frames import as_one_array, split_columns
from earlyvote.inputs.numbers import CellError
from earlyvote.model.model import Model
from earlyvote.predictor import Predictor, compiled_of, model_of
from earlyvote.tools.batch_method import (
    BatchMethod,
    Method,
    choose_columns,
    list_columns,
    unwrapped,
)

_WRONG_FORM = AttributeError, LookupError, TypeError, ValueError
"""What code raises for a frame of another library than it was written for."""
_NAME_THE_TEXT = "If it takes one column of text, name that with columns=[...]."


class QueryMethod(BatchMethod):
    """Chooses a batch's columns and answers it. Several threads may call it at once.

    Attributes
    ----------
    needed : list of str, or None
        The names of the columns that the model reads. None means all that a table has, in order.
    respells : bool
        Whether an underscore in those names may stand for a space, as in LightGBM's.
    runs_own_code : bool
        Whether some step, member or stage was not converted, and so may see the table itself.
    cells : ndarray
        Values of the type that the result's cells have, from which a system can take its own type.
    """

    def __init__(self, model: Any, method: Method, columns: object) -> None:
        super().__init__(model, method)
        model = unwrapped(model)
        is_predictor = isinstance(model, Predictor)
        # Fitting a cascade again replaces its attributes, and must not change a lazy result.
        self._model = model if is_predictor else copy.copy(model)
        self.respells = is_predictor and compiled_of(model).inputs.respells
        self._takes_texts = is_predictor and model_of(model).takes_texts
        self.cells = self.no_answers.ravel() if self.labels is None else _typed(self.labels)
        self._given = None if columns is None else list_columns(columns)
        has_names = any(spec.name is not None for spec in self.wanted)
        names = [spec.name for spec in self.wanted if spec.name is not None]
        if self._given is not None:
            names = choose_columns(self.wanted, self._given, self._given)
            if len(set(names)) < len(names):
                raise ValueError(f"columns names a column twice: {names}. Name each one once.")
        self.needed = [name for name, is_read in self._mark(names) if is_read] if names else None
        has_unknown = any(spec.kind == "unknown" for spec in self.wanted)
        # scikit-learn warns if it is given names that it was not fitted with.
        self._takes_array = has_unknown and not has_names
        runs_own_code = has_unknown or (is_predictor and _runs_own_code(model_of(model)))
        self.runs_own_code = runs_own_code or not is_predictor
        self._may_want_pandas = runs_own_code and all(map(find_spec, ("pandas", "pyarrow")))

    @property
    def fields(self) -> list[str]:
        """The fields of ``explain``'s struct, which a query needs before it has seen a table."""
        return self.field_names(self._given or ())

    def _mark(self, names: list[str]) -> list[tuple[str, bool]]:
        is_read = [spec.kind != "unused" for spec in self.wanted] or [True] * len(names)
        # CatBoost may not store an unused column's name, and then does without the column.
        return [pair for pair in zip(names, is_read, strict=True) if pair[0] or pair[1]]

    def choose(self, present: list[str]) -> list[tuple[str, bool]]:
        """Return each column of the table for `answer`: its name, and whether the model reads it.

        A column that is not read may hold anything, and need not be among ``present``.
        """
        given = self._given
        if given is not None:  # The unused columns may have been left out of the query.
            unused = [name for name, is_read in self._mark(given) if not is_read]
            present = [*present, *unused]
        return self._mark(choose_columns(self.wanted, present, given, "The row"))

    def answer(self, table: Any, names: list[str]) -> NDArray[Any]:
        """Answer a Polars or Arrow table, whose columns are ``names``, in the declared dtype."""
        if not (n_rows := table.shape[0]):  # scikit-learn's transformers refuse an empty table.
            return self.no_answers.astype(self.cells.dtype)
        if self._takes_texts and len(names) > 1:
            raise ValueError(f"The model got the columns {names[:5]}. {_NAME_THE_TEXT}")
        if not self.wanted and n_rows == len(names) > 1:
            # A model of texts would answer for each column's name, and the count would seem right.
            parts = table.slice(0, 1), table.slice(1)
            return np.concatenate([self.answer(part, names) for part in parts])
        # A query engine cuts and reorders batches, so a row's number in one would only mislead.
        try:
            answers = self._call_in_some_form(table, names)
        except CellError as error:
            raise ValueError(_without_row(error, names)) from error.__cause__
        except ValueError as error:
            if not re.search(r"\b[Rr]ow \d", str(error)):
                raise
            raise ValueError(f"{error} (Rows are counted within one batch of the query.)") from None
        if len(answers) != n_rows:
            raise ValueError(
                f"The model returned {len(answers)} answers for {n_rows} rows of the columns "
                f"{names[:5]}. {_NAME_THE_TEXT}"
            )
        return answers.astype(self.cells.dtype, copy=False)

    def _call_in_some_form(self, table: Any, names: list[str]) -> NDArray[Any]:
        """Offer each of `_forms` in turn, since a model does not record its training container."""
        errors: list[Exception] = []
        for form in self._forms(table, names):
            try:
                return self.call(self._model, form)
            except CellError:
                raise
            except _WRONG_FORM as error:
                errors.append(error)
        for other in errors[1:]:
            errors[0].add_note(f"Given another library's frame, the model raised {other!r:.300}")
        if not self.wanted:
            errors[0].add_note(f"The model got the columns {names[:5]}. {_NAME_THE_TEXT}")
        raise errors[0]

    def _forms(self, table: Any, names: list[str]) -> Iterator[Any]:
        """Yield the rows in the containers that the model may expect, the likeliest first."""
        if self._takes_array:
            yield as_one_array(table)
        elif not self.wanted and len(names) == 1 and _holds_text(split_columns(table)[0]):
            (column,) = split_columns(table)
            if column.has_nulls:
                raise ValueError(
                    f"Column {names[0]!r} has a null, but the model takes only text. Fill the "
                    "nulls, for example with an empty string."
                )
            yield column.cells().tolist()
        elif not self._may_want_pandas:
            yield table
        elif frame_library(table) == "polars":
            yield table
            yield table.to_pandas()
        else:  # Few models are fitted on Arrow tables, and scikit-learn reads them poorly.
            yield table.to_pandas()
            yield table


def refuse_nested(name: str, kind: object) -> TypeError:
    """Return the error for a column of lists or structs."""
    return TypeError(
        f"Column {name!r} has the type {str(kind)[:60]}, but a model reads one value from each "
        "column. Give each of its entries a column of its own."
    )


def _holds_text(column: Column) -> bool:
    return column.kind == "text" or (column.kind == "category" and not column.holds_numbers)


def _runs_own_code(model: Model) -> bool:
    """Whether some step, member or stage was not converted, and so gets the rows as they come."""
    return any(
        part.scorer.calls_estimators or any(step.is_foreign for step in part.steps)
        for part in model.walk()
    )


def _typed(labels: NDArray[Any]) -> NDArray[Any]:
    """Return the labels in a dtype that Polars and Arrow both read. Text stays as it is."""
    if labels.dtype.kind in "mM" and np.datetime_data(labels.dtype)[0] in ("h", "m", "s"):
        return labels.astype(f"{labels.dtype.kind}8[us]")
    if labels.dtype != object:
        return labels
    kinds = {type(label.item() if isinstance(label, np.generic) else label) for label in labels}
    if len(kinds) > 1:
        raise TypeError(
            f"A column holds one type, but the model's labels have several: {labels[:5]!r}. Train "
            "it on labels of one type."
        )
    kind = kinds.pop()
    return labels.astype(kind) if kind in (bool, int, float) else labels


def _without_row(error: CellError, names: list[str]) -> str:
    cell = error.cell
    if cell.made_by is not None:
        column = f"{cell.column if cell.name is None else cell.name!r} of the output of "
        column += cell.made_by
    else:
        column = repr(cell.name if cell.name in names else names[cell.column])
    return f"{error.before} column {column}{error.after}"
