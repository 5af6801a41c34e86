"""Steps that fill in and flag missing values: ``SimpleImputer`` and ``MissingIndicator``.

A *gap* is a cell that matches the step's ``missing_values``, which may be an ordinary value such as
-1. For the spellings of a missing cell, see `inputs.blanks`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.blanks import ALL_NAN, Blanks
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import Cell, CellError, is_missing, is_null
from earlyvote.inputs.schema import NUMBER, UNKNOWN, ColumnSpec
from earlyvote.model.steps.base import Step, are_places, read_floats, read_matrix
from earlyvote.model.steps.formulas import (
    REFUSED,
    Formula,
    NotFusableError,
    Tabled,
    Trace,
    column_kinds,
    column_types,
    holds_numbers,
    rounded,
)
from earlyvote.model.steps.operations import NO_INFINITY, NO_NAN, Op, Operation


class _Spell(NamedTuple):
    """Converts a missing cell, in a column of this ``kind``, to the spelling that training saw."""

    blanks: Blanks | None
    """None leaves each spelling as it is."""
    kind: str
    missing: None = None

    def __call__(self, cell: Any) -> Any:
        if self.blanks is None or not is_missing(cell):
            return cell
        return self.blanks.spell(cell, self.kind)

    @property
    def makes_none(self) -> bool:
        return self.blanks is not None and self.blanks.blank_is_none

    def guard(self, formula: Formula) -> Formula:
        """Make the fused program decline NaN if it would become None, which a float cannot hold."""
        to_infinity = Operation(Op.FILL, np.nan, np.inf, self)
        return formula.then(to_infinity, NO_INFINITY) if self.makes_none else formula


class _Fill(NamedTuple):
    """Fills in one cell of any type, if it is a gap."""

    any_null: bool
    missing: Hashable
    value: Hashable
    spell: "_Spell"

    def is_gap(self, cell: Any) -> bool:
        cell = self.spell(cell)
        if self.any_null:
            return is_missing(cell)
        cell = np.nan if is_null(cell) and cell is not None else cell
        return bool(cell != cell if self.missing != self.missing else self.missing == cell)

    def __call__(self, cell: Any) -> Any:
        return self.value if self.is_gap(cell) else self.spell(cell)


@dataclass(frozen=True, eq=False, repr=False)
class _FindsGaps(Step):
    any_null: bool
    """Whether NaN, None and pandas's NA are all gaps. Otherwise only the value ``missing`` is."""
    missing: Any
    flagged: NDArray[np.int64]
    """The input columns that get a flag column in the output."""
    blanks: Sequence[Blanks | None] = field(default=(), kw_only=True, metadata={"stored": False})
    """Each column's spelling of "missing". Empty until `with_blanks` sets it."""

    def with_blanks(self, given: Sequence[ColumnSpec], later: Sequence[ColumnSpec]) -> Step:
        return replace(self, blanks=[spec.blanks if spec.tells_blanks else None for spec in given])

    def _spellings(self, X: Any) -> list[_Spell]:
        blanks = self.blanks or [None] * self.schema.n_columns
        return list(map(_Spell, blanks, column_kinds(X)))

    def _respelled(self, matrix: Any, X: Any) -> Any:
        """Return the ``matrix`` read from ``X``, with missing cells spelled as in training."""
        if is_sparse(matrix) or matrix.size == 0 or not self.blanks:
            return matrix
        if matrix.dtype != object and not any(b and b.blank_is_none for b in self.blanks):
            return matrix
        rows, columns = np.nonzero(_are_missing(matrix))
        if len(rows):
            matrix, spellings = matrix.astype(object), self._spellings(X)
            for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
                matrix[row, column] = spellings[column](matrix[row, column])
        return matrix

    def _find_gaps(self, X: NDArray[Any]) -> NDArray[np.bool_]:
        if X.dtype == object:
            nulls = _are_missing(X)
            if self.any_null:
                return nulls
            # Comparing pandas's NA gives no truth value, so count it as NaN.
            X = np.where(nulls & ~_are_none(X), np.nan, X)
        is_nan = self.any_null or self.missing != self.missing
        return np.asarray(X != X if is_nan else self.missing == X, bool)

    def _checked(self, columns: list[Formula], dtype: np.dtype[Any]) -> tuple[list[Formula], float]:
        """Add the input checks for a matrix of this dtype. Also return ``missing`` as a number."""
        if not isinstance(self.missing, int | float):  # No number equals None or text.
            return [formula.then(NO_INFINITY) for formula in columns], np.inf
        checks = [NO_INFINITY] + [NO_NAN] * (self.missing == self.missing)
        return [formula.then(*checks) for formula in columns], rounded(self.missing, dtype)

    def _flag(
        self, formula: Formula, spell: _Spell, missing: float, trace: Trace, allowed: bool = True
    ) -> Formula:
        if holds_numbers(formula):
            checks = [] if allowed else [Operation(Op.REFUSE_BETWEEN, 1.0, 1.0)]
            return formula.then(Operation(Op.FLAG, missing), *checks)
        is_gap, flags = (
            _Fill(self.any_null, self.missing, None, spell).is_gap,
            (0, 1 if allowed else REFUSED),
        )
        indexed = trace.encode(formula, lambda cell: flags[is_gap(cell)], [self.missing], 2)
        return indexed.look_up(np.arange(2))


@dataclass(frozen=True, eq=False, repr=False)
class Impute(_FindsGaps):
    """An imputer. It outputs the kept columns with their gaps filled, and then the flags."""

    kind = "impute"
    reads: str
    """Whether the input is converted to "floats" or "objects", or is used as "given"."""
    kept: NDArray[np.int64]
    fills: list[Any]
    """The fill value for each kept column."""
    loses_none: bool
    """Whether None in a text column becomes NaN after filling.

    Only old files set it. It stands for the pandas frame that newer ones record in ``output``.
    """

    def fits(self) -> bool:
        return (
            self.reads in ("floats", "objects", "given")
            and are_places(np.append(self.kept, self.flagged), self.schema.n_columns)
            and len(self.fills) == len(self.kept)
            and (self.reads == "objects" or all(isinstance(f, int | float) for f in self.fills))
        )

    @property
    def width(self) -> int:
        return len(self.kept) + len(self.flagged)

    def _read(self, X: Any) -> Any:
        if self.reads == "floats":
            return read_floats(X, self.schema)
        matrix = read_matrix(X, self.schema, object if self.reads == "objects" else None)
        X = self._respelled(matrix, X)
        return X if is_sparse(X) or X.dtype.kind in "fiuO" else X.astype(object)

    def _transform(self, X: Any) -> Any:
        if is_sparse(X := self._read(X)):
            return self._fill_sparse(X)
        gaps, filled = self._find_gaps(X), X[:, self.kept]
        rows, columns = np.nonzero(gaps[:, self.kept])
        if len(entries := self._find_overflows(columns, filled.dtype)):
            raise self._overflow_error(rows[entries[0]], columns[entries[0]], filled.dtype)
        filled[rows, columns] = np.array(self.fills, object)[columns]
        if self.loses_none and filled.dtype == object:
            is_text = np.array([isinstance(fill, str) for fill in self.fills], bool)
            filled[_are_none(filled) & is_text] = np.nan
        return np.hstack([filled, gaps[:, self.flagged]]) if len(self.flagged) else filled

    def _find_overflows(self, columns: NDArray[np.intp], dtype: np.dtype[Any]) -> NDArray[np.intp]:
        """Given each gap's column, return the gaps whose fill is beyond an integer dtype."""
        if dtype.kind not in "iu" or not len(columns):
            return np.empty(0, np.intp)
        limits = np.iinfo(dtype)
        fits = np.array([limits.min - 1 < fill < limits.max + 1 for fill in self.fills])
        return np.flatnonzero(~fits[columns])

    def _overflow_error(self, row: int, column: int, dtype: np.dtype[Any]) -> CellError:
        """scikit-learn's result there depends on the dtype and the processor."""
        place, names = int(self.kept[column]), self.schema.names
        return CellError(
            "In X,",
            Cell(int(row), place, names[place] if names else None),
            f" is missing, and {self.schema.owner} fills it with {self.fills[column]}, which "
            f"{dtype} cannot hold. Convert the column to floats.",
        )

    def _fill_sparse(self, X: Any) -> Any:
        from scipy import sparse

        X = X.tocsc()
        filled, gaps = X[:, self.kept], X[:, self.flagged]
        places = self._find_gaps(filled.data)
        columns = np.repeat(np.arange(len(self.kept)), np.diff(filled.indptr))[places]
        if len(entries := self._find_overflows(columns, filled.dtype)):
            row = filled.indices[places][entries[0]]
            raise self._overflow_error(row, columns[entries[0]], filled.dtype)
        filled.data[places] = np.array(self.fills)[columns]
        if len(self.flagged) == 0:
            return filled
        gaps.data = self._find_gaps(gaps.data)
        gaps.eliminate_zeros()
        return sparse.hstack([filled, gaps], "csc")

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        if is_sparse(X) or self.loses_none:
            raise NotFusableError
        dtype, spellings = self._read(X).dtype, self._spellings(X)
        if len(self._find_overflows(np.arange(len(self.fills)), dtype)):
            raise NotFusableError  # The reference refuses the rows that need such a fill.
        if self.reads == "floats":  # Nulls become NaN, and text is left to the reference.
            columns = [f if holds_numbers(f) else f.then(Operation(Op.ADD)) for f in columns]
            spellings = [_Spell(ALL_NAN, "float")] * len(columns)
        columns = list(map(_Spell.guard, spellings, columns))
        (columns, missing), fused = self._checked(columns, dtype), []
        gap = missing if dtype.kind == "f" and isinstance(self.missing, float) else self.missing
        for place, value in zip(self.kept.tolist(), self.fills, strict=True):
            value = value if dtype.kind == "O" else _as_cell(value, dtype)
            fill = _Fill(self.any_null, gap, value, spellings[place])
            is_number = isinstance(value, int | float)
            if not is_number and isinstance(columns[place], Tabled):
                raise NotFusableError
            operation = Operation(Op.FILL, missing, float(value) if is_number else np.inf, fill)
            fused.append(columns[place].then(operation, NO_INFINITY))
        for place in set(range(len(columns))) - set(self.kept.tolist()):
            trace.check(columns[place])
        return fused + [self._flag(columns[p], spellings[p], missing, trace) for p in self.flagged]

    def source(self, column: int) -> int:
        return int(np.append(self.kept, self.flagged)[column])

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted = [NUMBER] * self.schema.n_columns
        if self.reads != "floats":
            for place, fill, spec in zip(self.kept.tolist(), self.fills, later, strict=False):
                blanks = self._blanks_before(spec, fill, place)
                wanted[place] = spec._replace(typed=False).with_blanks(blanks)
        return wanted

    def _blanks_before(self, later: ColumnSpec, fill: Hashable, place: int) -> Blanks:
        """Infer which spellings a column held in training, from its output's spec ``later``."""
        saw_gaps = True if place in self.flagged else False if len(self.flagged) else None
        if later.kind == "category" and not (is_missing(fill) or fill in later.values):
            saw_gaps = False
        if self.any_null or (self.reads == "given" and self.missing is not None):
            return Blanks.learned(saw_none=False, saw_nan=True)
        # It was set up to fill None, so assume that it saw None by default.
        if self.missing is None:
            passed_nan = later.knows_nan and not later.blank_is_none
            return Blanks.learned(saw_gaps is not False or not passed_nan, passed_nan)
        if self.missing == self.missing:
            return later.blanks
        if later.knows_none:
            return Blanks.learned(True, saw_gaps)
        # Only flags or a later encoder can show that training saw no None.
        return Blanks(knows_nan=bool(saw_gaps) or later.tells_blanks)


@dataclass(frozen=True, eq=False, repr=False)
class Flags(_FindsGaps):
    """A ``MissingIndicator``."""

    kind = "flags"
    refuses_others: bool
    """Whether a gap in a column that has no flag is an error."""
    sparse: bool | None
    """Whether the output is sparse. None means the same as the input."""

    def fits(self) -> bool:
        return are_places(self.flagged, self.schema.n_columns)

    @property
    def width(self) -> int:
        return len(self.flagged)

    def _transform(self, X: Any) -> Any:
        if is_sparse(X := self._respelled(read_matrix(X, self.schema), X)):
            gaps = X.tocsc(copy=True)
            gaps.data = self._find_gaps(gaps.data)
            gaps.eliminate_zeros()
        else:
            gaps = self._find_gaps(X)
        rows, columns = gaps.nonzero()
        if self.refuses_others and (is_new := ~np.isin(columns, self.flagged)).any():
            row, column, names = int(rows[is_new][0]), int(columns[is_new][0]), self.schema.names
            raise CellError(
                "X has a missing value at",
                Cell(row, column, names[column] if names else None),
                f", where {self.schema.owner} saw none. Fill it, or fit with error_on_new=False.",
            )
        flags = gaps[:, self.flagged]
        if self.sparse in (None, is_sparse(flags)):
            return flags
        from scipy.sparse import csc_matrix

        return csc_matrix(flags) if self.sparse else flags.toarray()

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        if is_sparse(X):
            raise NotFusableError
        spellings = self._spellings(X)
        columns = list(map(_Spell.guard, spellings, columns))
        columns, missing = self._checked(columns, column_types(read_matrix(X, self.schema))[0])
        for place in set(range(len(columns))) - set(self.flagged.tolist()):
            allowed = not self.refuses_others
            trace.check(self._flag(columns[place], spellings[place], missing, trace, allowed))
        return [self._flag(columns[p], spellings[p], missing, trace) for p in self.flagged]

    def source(self, column: int) -> int:
        return int(self.flagged[column])

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted, is_none = [UNKNOWN] * self.schema.n_columns, self.missing is None
        if is_none or self.missing != self.missing:
            for place in self.flagged:
                wanted[place] = UNKNOWN.with_blanks(Blanks.learned(is_none, not is_none))
        return wanted


def _as_cell(value: float, dtype: np.dtype[Any]) -> float:
    """Return the value as it would be after assignment to an array of this dtype."""
    cell = np.empty(1, dtype)
    try:
        with np.errstate(all="ignore"):
            cell[:] = np.array([value], object)
    except (ValueError, OverflowError):
        raise NotFusableError from None
    return float(cell[0])


# Python 3.14 sets the floating-point "invalid" flag when it compares NaN.
@np.errstate(invalid="ignore")
def _are_missing(cells: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.frompyfunc(is_missing, 1, 1)(cells), bool)


def _are_none(cells: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.frompyfunc(lambda cell: cell is None, 1, 1)(cells), bool)
