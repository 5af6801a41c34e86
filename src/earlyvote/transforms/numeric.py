"""Scaling and imputing, by scikit-learn's own arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.schema import NUMBER, ColumnSpec
from earlyvote.transforms.base import Step, are_places, read_floats, read_matrix

_OPERATIONS = {"subtract": np.subtract, "divide": np.divide, "multiply": np.multiply, "add": np.add}


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Step):
    kind = "scale"
    operations: tuple[str, ...]
    operands: tuple[NDArray[np.floating], ...]
    narrow: bool
    """Whether operands are first rounded to the rows' precision."""
    clip: tuple[float, float] | None
    sparse: Literal["refused", "csr", "csr or csc"]
    """The formats that it keeps. Others become CSR. Sparse rows are only divided."""

    def fits(self) -> bool:
        return (
            set(self.operations) <= set(_OPERATIONS)
            and [operand.shape for operand in self.operands]
            == [(self.width,)] * len(self.operations)
            and (self.clip is None or len(self.clip) == 2)
        )

    @property
    def width(self) -> int:
        return self.schema.n_columns

    @np.errstate(all="ignore")  # The next step refuses what overflows.
    def _transform(self, X: Any) -> Any:
        X = values = read_floats(X, self.schema)
        operations = dict(zip(self.operations, self.operands, strict=True))
        if not is_sparse(X):
            for name, operand in operations.items():
                _OPERATIONS[name](X, operand.astype(X.dtype) if self.narrow else operand, out=X)
        elif self.sparse == "refused":
            raise TypeError(f"{self.schema.owner} takes no sparse input. Pass X.toarray().")
        else:
            X = X if X.format in self.sparse else X.tocsr()
            values, counts = X.data, np.diff(X.indptr)
            factors = 1 / operations.get("divide", np.ones(self.width))
            values *= factors[X.indices] if X.format == "csr" else np.repeat(factors, counts)
        if self.clip is not None:
            np.clip(values, *np.array(self.clip, X.dtype), out=values)
        return X

    def source(self, column: int) -> int:
        return column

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
    """Whether None among text then becomes NaN. It stands in for an ``output`` in old files."""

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

    def _transform(self, X: Any) -> Any:
        if self.reads == "floats":
            X = read_floats(X, self.schema)
        else:
            X = read_matrix(X, self.schema, object if self.reads == "objects" else None)
            X = X if is_sparse(X) or X.dtype.kind in "fiuO" else X.astype(object)
        if is_sparse(X):
            return self._fill_sparse(X)
        gaps, filled = self._find_gaps(X), X[:, self.kept]
        rows, columns = np.nonzero(gaps[:, self.kept])
        filled[rows, columns] = np.array(self.fills, object)[columns]
        if self.loses_none and filled.dtype == object:
            is_text = np.array([isinstance(fill, str) for fill in self.fills], bool)
            filled[_are_none(filled) & is_text] = np.nan
        return np.hstack([filled, gaps[:, self.flagged]]) if len(self.flagged) else filled

    def _fill_sparse(self, X: Any) -> Any:
        from scipy import sparse

        X = X.tocsc()
        filled, gaps = X[:, self.kept], X[:, self.flagged]
        places = self._find_gaps(filled.data)
        filled.data[places] = np.repeat(self.fills, np.diff(filled.indptr))[places]
        if len(self.flagged) == 0:
            return filled
        gaps.data = self._find_gaps(gaps.data)
        gaps.eliminate_zeros()
        return sparse.hstack([filled, gaps], "csc")

    def _find_gaps(self, X: NDArray[Any]) -> NDArray[np.bool_]:
        if X.dtype == object:
            nulls = np.frompyfunc(is_missing, 1, 1)(X).astype(bool)
            if self.any_null:
                return nulls  # type: ignore[no-any-return]
            # Of the nulls, pandas's NA has no truth value, and counts as NaN.
            X = np.where(nulls & ~_are_none(X), np.nan, X)
        is_nan = self.any_null or self.missing != self.missing
        return np.asarray(X != X if is_nan else self.missing == X, bool)

    def source(self, column: int) -> int:
        return int(np.append(self.kept, self.flagged)[column])

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        wanted = [NUMBER] * self.schema.n_columns
        if self.reads != "floats":
            for place, spec in zip(self.kept, later, strict=False):
                is_none = self.missing is None or (spec.blank_is_none and not self.any_null)
                wanted[place] = spec._replace(typed=False, blank_is_none=is_none)
        return wanted


def _are_none(cells: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.frompyfunc(lambda cell: cell is None, 1, 1)(cells), bool)
