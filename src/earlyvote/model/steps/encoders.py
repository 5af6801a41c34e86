"""Encoders, stored as tables of the original encoder's output for each category."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.frames import split_columns
from earlyvote.inputs.numbers import Cell, CellError, is_nat
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import ColumnSpec, Schema
from earlyvote.model.steps.base import Step, one_hot
from earlyvote.model.steps.formulas import Formula, Indexed, Trace, column_kinds
from earlyvote.support.aliases import RowsLike

N_SPECIAL = 3
"""The special values that follow a column's categories in its table: NaN, None and "unknown"."""


@dataclass(frozen=True, eq=False, repr=False)
class _Encoder(Step):
    categories: list[list[Any]]
    """For each column, the learned categories. They may include NaT, but not None or NaN."""
    allowed: NDArray[np.bool_]
    """(n_columns, N_SPECIAL) Which of the special values are accepted without an error."""
    tables: tuple[NDArray[Any], ...]
    """For each column, a table with one row for each category and special value."""

    def fits(self) -> bool:
        return self.allowed.shape == (self.schema.n_columns, N_SPECIAL) == (
            len(self.categories),
            N_SPECIAL,
        ) and [len(t) - N_SPECIAL for t in self.tables] == list(map(len, self.categories))

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted = []
        for place, known in enumerate(self.categories):
            blanks = self._coding.blanks_of(place)
            values = itertools.filterfalse(is_nat, known) if blanks.knows_nat else known
            wanted.append(ColumnSpec(None, "category", tuple(values)).with_blanks(blanks))
        return wanted

    def _with_blanks(self) -> Schema:
        """Return the schema with the training spellings of "missing", inferred if not recorded.

        NaN or None counts as seen if the encoder accepts it and treats it differently from
        "unknown".
        """
        if self.schema.saw_none is not None:
            return self.schema
        fitted = {}
        for place, (table, allowed) in enumerate(zip(self.tables, self.allowed, strict=True)):
            knows = allowed[:2] & (~allowed[2] | (table[-3:-1] != table[-1]).reshape(2, -1).any(1))
            fitted[place] = itertools.compress((np.nan, None), knows)
        return self.schema.with_blanks(fitted)

    @cached_property
    def _coding(self) -> Schema:
        """A schema whose codes are table rows. An unknown value gets -1, which is the last row."""
        categories = {place: [*known, np.nan, None] for place, known in enumerate(self.categories)}
        return replace(self._with_blanks(), categories=categories).with_conventions(
            absent="refused", unknown_category=-1.0, missing_category=-1.0
        )

    @cached_property
    def _is_accepted(self) -> list[NDArray[np.bool_]]:
        """For each column, which rows of its table are accepted without an error."""
        pairs = zip(self.categories, self.allowed, strict=True)
        return [np.append(np.ones(len(known), bool), allowed) for known, allowed in pairs]

    def _indices(
        self, columns: list[Formula], X: Any, trace: Trace
    ) -> Iterator[tuple[Indexed, Any]]:
        """Yield each column's index, and the table that it indexes."""
        for place, (formula, kind) in enumerate(zip(columns, column_kinds(X), strict=True)):
            # `categorise` needs an entry for "missing". No cell uses it, since NaN and None have
            # their own rows, so the last row is repeated.
            is_accepted, categories = self._is_accepted[place].tolist(), self._coding.lookups[place]
            assert categories is not None
            indexed = trace.categorise(formula, categories, kind, [*is_accepted, is_accepted[-1]])
            yield indexed, np.concatenate([self.tables[place], self.tables[place][-1:]])

    def _look_up(self, X: RowsLike) -> Iterator[NDArray[Any]]:
        rows = read_rows(X, self._coding)
        for place, codes in enumerate(rows.block(0, rows.n_rows).T.astype(np.intp)):
            if not (accepted := self._is_accepted[place][codes]).all():
                row = int(accepted.argmin())
                value = split_columns(rows.X)[place].part(row, row + 1).cells().tolist()[0]
                raise CellError(
                    "In X,",
                    Cell(row, place, rows.names[place] if rows.names else None),
                    f" holds the category {value!r}, which {self.schema.owner} does not know. "
                    "Correct it, or refit the encoder with handle_unknown set to accept it.",
                )
            yield self.tables[place][codes]


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(_Encoder):
    """An encoder whose table for each input column holds that column's output values."""

    kind = "lookup"

    def fits(self) -> bool:
        return super().fits() and all(table.ndim == 2 for table in self.tables)

    @property
    def width(self) -> int:
        return sum(table.shape[1] for table in self.tables)

    def source(self, column: int) -> int:
        ends = np.cumsum([table.shape[1] for table in self.tables])
        return int(np.searchsorted(ends, column, "right"))

    def _transform(self, X: RowsLike) -> NDArray[Any]:
        return np.hstack(list(self._look_up(X)))

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        pairs = self._indices(columns, X, trace)
        return [indexed.look_up(output) for indexed, table in pairs for output in table.T]


@dataclass(frozen=True, eq=False, repr=False)
class OneHot(_Encoder):
    """A one-hot encoder. Each table holds the output column that becomes 1, or -1 for none."""

    kind = "one_hot"
    n_outputs: int
    dtype: str
    sparse: bool

    def fits(self) -> bool:
        return (
            super().fits()
            and self.n_outputs <= sum(map(len, self.tables))
            and all(t.ndim == 1 and -1 <= t.min() <= t.max() < self.n_outputs for t in self.tables)
        )

    @property
    def width(self) -> int:
        return self.n_outputs

    def source(self, column: int) -> int | None:
        return next((place for place, table in enumerate(self.tables) if column in table), None)

    def _transform(self, X: RowsLike) -> Any:
        places = np.column_stack(list(self._look_up(X)))
        return one_hot(places, self.n_outputs, self.dtype, self.sparse)

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        # An output that no category sets is always zero, so input column 0 can produce it.
        owners = np.zeros(self.n_outputs, np.intp)
        fused: dict[int, Formula] = {}
        for place, table in enumerate(self.tables):
            owners[table[table >= 0]] = place
        for place, (indexed, table) in enumerate(self._indices(columns, X, trace)):
            outputs = np.flatnonzero(owners == place).tolist()
            fused |= dict(zip(outputs, indexed.one_hot(table, outputs), strict=True))
        return [fused[output] for output in range(self.n_outputs)]
