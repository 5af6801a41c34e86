"""Scaling and imputing, by scikit-learn's own arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import NUMBER, ColumnSpec
from earlyvote.transforms.base import Step, are_places, as_matrix, read_floats

_OPERATIONS = {"subtract": np.subtract, "divide": np.divide, "multiply": np.multiply, "add": np.add}


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Step):
    kind = "scale"
    operations: tuple[str, ...]
    operands: tuple[NDArray[np.floating], ...]
    narrow: bool
    """Whether operands are first rounded to the rows' precision."""
    clip: tuple[float, float] | None

    def fits(self) -> bool:
        return (
            set(self.operations) <= set(_OPERATIONS)
            and [own.shape for own in self.operands] == [(self.width,)] * len(self.operations)
            and (self.clip is None or len(self.clip) == 2)
        )

    @property
    def width(self) -> int:
        return self.schema.n_columns

    @np.errstate(all="ignore")  # The next step refuses what overflows.
    def transform(self, X: Any) -> Any:
        X = read_floats(X, self.schema)
        values = X.data if is_sparse(X) else X
        for name, operand in zip(self.operations, self.operands, strict=True):
            if not is_sparse(X):
                _OPERATIONS[name](X, operand.astype(X.dtype) if self.narrow else operand, out=X)
            elif name == "divide":
                values *= (1 / operand)[X.indices]
            else:
                raise TypeError(f"{self.schema.owner} takes no sparse input. Pass X.toarray().")
        if self.clip is not None:
            np.clip(values, *np.array(self.clip, X.dtype), out=values)
        return X

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [NUMBER] * self.width


@dataclass(frozen=True, eq=False, repr=False)
class Impute(Step):
    kind = "impute"
    reads: str
    """Rows become "floats" or "objects", or are taken as "given"."""
    any_null: bool
    """Whether NaN, None and pandas's NA are all missing. Otherwise ``missing`` alone is."""
    missing: Any
    kept: NDArray[np.int64]
    fills: list[Any]
    """One for each kept column."""
    flagged: NDArray[np.int64]
    """After the kept columns comes a flag for each of these."""
    loses_none: bool
    """Whether None among text then becomes NaN, as it does in a frame that pandas makes."""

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

    def transform(self, X: Any) -> Any:
        if self.reads == "floats":
            X = read_floats(X, self.schema)
        else:
            X = as_matrix(read_rows(X, self.schema).X)
            X = X.astype(object) if self.reads == "objects" or X.dtype.kind not in "fiu" else X
        if is_sparse(X):
            return self._fill_sparse(X)
        gaps, filled = self._find_gaps(X), X[:, self.kept]
        rows, columns = np.nonzero(gaps[:, self.kept])
        filled[rows, columns] = np.array(self.fills, object)[columns]
        if self.loses_none and filled.dtype == object:
            is_text = np.array([isinstance(fill, str) for fill in self.fills], bool)
            filled[_are_none(filled) & is_text] = np.nan
        return np.hstack([filled, gaps[:, self.flagged]])

    def _fill_sparse(self, X: Any) -> Any:
        from scipy import sparse

        filled, gaps = X[:, self.kept], X[:, self.flagged]
        places = self._find_gaps(filled.data)
        filled.data[places] = np.array(self.fills)[filled.indices[places]]
        gaps.data = self._find_gaps(gaps.data)
        gaps.eliminate_zeros()
        return sparse.hstack([filled, gaps], "csr")

    def _find_gaps(self, X: NDArray[Any]) -> NDArray[np.bool_]:
        if X.dtype == object:
            nulls = np.frompyfunc(is_missing, 1, 1)(X).astype(bool)
            if self.any_null:
                return nulls  # type: ignore[no-any-return]
            # Of the nulls, pandas's NA has no truth value, and counts as NaN.
            X = np.where(nulls & ~_are_none(X), np.nan, X)
        is_nan = self.any_null or self.missing != self.missing
        return np.asarray(X != X if is_nan else self.missing == X, bool)

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted = [NUMBER] * self.schema.n_columns
        if self.reads != "floats":
            for place, own in zip(self.kept, later, strict=False):
                is_none = self.missing is None or (own.blank_is_none and not self.any_null)
                wanted[place] = own._replace(typed=False, blank_is_none=is_none)
        return wanted


def _are_none(cells: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.frompyfunc(lambda cell: cell is None, 1, 1)(cells), bool)
