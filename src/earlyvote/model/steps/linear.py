"""Steps that sum over a row: projections and norms.

scikit-learn's own last bits depend here on the batch and its memory order. These steps give each
row one value, which is the original's for most rows of a large batch.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.schema import NUMBER, ColumnSpec
from earlyvote.model.steps.base import Step, read_floats
from earlyvote.model.steps.formulas import (
    Embedded,
    Formula,
    NotFusableError,
    Number,
    Tabled,
    Trace,
    column_types,
)
from earlyvote.model.steps.matrices import (
    FINITE,
    checked,
    computed_once,
    entries_of,
    moderate_sizes,
    read_numbers,
)
from earlyvote.model.steps.operations import ROUND, Floats, Join, Op, Operation
from earlyvote.model.steps.row_sums import NORMS, normalise_sparse, project_sparse, project_table
from earlyvote.model.steps.text import Embedding, whole_table

_MOST_FUSED_COLUMNS = 1024
"""A program holds every value that it reads, so a wider row is left to the sparse matrix."""


@dataclass(frozen=True, eq=False, repr=False)
class RowSum(Step):
    """A step whose last bits may differ from the original's, since it sums in its own order."""

    def source(self, column: int) -> int | None:
        return 0 if self.schema.n_columns == 1 else None

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [NUMBER] * self.schema.n_columns

    @abstractmethod
    def rounding_bound(self, X: Any) -> NDArray[Any]:
        """Return (n_rows, width): how far apart two orders of summing can leave each output."""


def has_row_sums(steps: Iterable[Step]) -> bool:
    return any(isinstance(part, RowSum) for step in steps for part in step.parts())


@dataclass(frozen=True, eq=False, repr=False)
class Projection(RowSum):
    """A ``PCA`` or a ``TruncatedSVD``: ``(X @ weights - offsets) / scales``."""

    kind = "projection"
    weights: NDArray[np.floating]
    """(n_columns, n_components)"""
    offsets: NDArray[np.floating] | None
    scales: NDArray[np.floating] | None
    widens: bool
    """Whether input of any dtype but float32 first becomes float64, as in ``PCA``."""
    narrows: bool = False
    """Whether all input first becomes float32, as in skrub's ``StringEncoder``."""

    def fits(self) -> bool:
        if self.weights.ndim != 2 or len(self.weights) != self.schema.n_columns:
            return False
        vectors = [vector for vector in (self.offsets, self.scales) if vector is not None]
        return (
            self.width > 0
            and all(vector.shape == (self.width,) for vector in vectors)
            and all(np.isfinite(array).all() for array in (self.weights, *vectors))
            and (self.scales is None or bool((self.scales > 0).all()))
        )

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])

    @cached_property
    def _weights_by_dtype(self) -> dict[np.dtype[Any], NDArray[Any]]:
        return {}

    def _weights_as(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return the weights as the kernels take them. They are converted only once."""
        if dtype not in (known := self._weights_by_dtype):
            known[dtype] = np.ascontiguousarray(self.weights, dtype).view()
            known[dtype].flags.writeable = False  # Loaded weights then need no second kernel.
        return known[dtype]

    def _read(self, X: Any) -> tuple[Any, NDArray[Any]]:
        """Return the rows, and the weights in the dtype of the result."""
        X = (read_floats if self.widens and not is_sparse(X) else read_numbers)(X, self.schema)
        given = np.float64 if self.widens and X.dtype != np.float32 else X.dtype
        is_narrow = self.narrows or np.result_type(given, self.weights.dtype) == np.float32
        dtype = np.dtype(np.float32 if is_narrow else np.float64)
        return checked(X.astype(dtype, copy=False), self.schema), self._weights_as(dtype)

    @np.errstate(all="ignore")  # The next step refuses values that overflow.
    def _transform(self, X: Any) -> NDArray[Any]:
        X, weights = self._read(X)
        if is_sparse(X):
            result = project_sparse(X.tocsr(), weights)
        else:
            every = np.arange(len(weights), dtype=np.int32)[None]
            result = project_table(
                np.require(X, weights.dtype, ["C", "A", "W"]), every, weights, True
            )
        if self.offsets is not None:
            result -= self.offsets
        if self.scales is not None:
            result /= self.scales
        return result

    def rounding_bound(self, X: Any) -> NDArray[Any]:
        X, weights = self._read(X)
        sizes = abs(X.astype(np.float64)) @ abs(weights)
        sizes += 0 if self.offsets is None else abs(self.offsets)
        sizes /= 1 if self.scales is None else self.scales
        return np.asarray(sizes * (len(weights) + 4) * np.finfo(weights.dtype).eps)

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        dtype = column_types(result)[0]
        if (table := whole_table(columns, trace)) is not None:
            embedding = Embedding(table, self._weights_as(dtype))
            fused: list[Formula] = [Number(Embedded(embedding, p)) for p in range(self.width)]
        else:
            fused = self._fuse_product(columns, dtype, is_sparse(X), trace)
        for op, vector in ((Op.SUBTRACT, self.offsets), (Op.DIVIDE, self.scales)):
            if vector is not None:
                rounding, pairs = [ROUND] * (dtype == np.float32), zip(fused, vector, strict=True)
                fused = [f.then(Operation(op, float(value)), *rounding) for f, value in pairs]
        return fused

    def _fuse_product(
        self, columns: list[Formula], dtype: np.dtype[Any], is_sparse: bool, trace: Trace
    ) -> list[Formula]:
        entries = list(entries_of(columns))
        if len(entries) > _MOST_FUSED_COLUMNS:
            raise NotFusableError
        operands = [entry.value.then(*FINITE) for entry in entries]
        places: NDArray[np.int32] | None = np.arange(len(entries), dtype=np.int32)[None]
        if len(entries) < len(columns):  # The rows differ in the columns of their entries.
            places = None
            operands += (
                column if isinstance(column, Tabled) else trace.join(Join.COPY, column)
                for column, _ in entries
            )
        project = partial(project_slots, places, self._weights_as(dtype), not is_sparse)
        return trace.call(project, operands, self.width)


def project_slots(
    columns: NDArray[np.int32] | None, weights: NDArray[Any], rounds_once: bool, slots: Floats
) -> NDArray[Any]:
    """``slots`` has the entries' values and then, if ``columns`` is None, their columns."""
    if columns is None:
        half = len(slots) // 2
        slots, columns = slots[:half], slots[half:].T.astype(np.int32, "C")
    return project_table(slots.T.astype(weights.dtype, "C"), columns, weights, rounds_once).T


@dataclass(frozen=True, eq=False, repr=False)
class Normalise(RowSum):
    """A ``Normalizer``."""

    kind = "normalise"
    norm: Literal["l1", "l2", "max"]
    in_order: bool
    """Whether a dense row is summed from left to right, as NumPy sums the rows of a frame.

    Otherwise it is summed as NumPy sums a contiguous row.
    """

    def fits(self) -> bool:
        return self.norm in NORMS

    @property
    def width(self) -> int:
        return self.schema.n_columns

    def lineage(self, names: Sequence[str]) -> list[tuple[Sequence[int], str | None]]:
        """Every output reads the whole row, and keeps the name of its own input column."""
        return [(range(len(names)), name) for name in names]

    @np.errstate(all="ignore")
    def _transform(self, X: Any) -> Any:
        X = read_numbers(X, self.schema)
        dtype = X.dtype if X.dtype.char in "ef" else np.float64
        X = checked(X.astype(dtype, copy=False), self.schema).astype(dtype)  # This is a copy.
        if is_sparse(X):
            X = X.tocsr()
            normalise_sparse(X, self.norm)
            return X
        norms = self._sums(X.dtype, X.T)
        norms = np.sqrt(norms) if self.norm == "l2" else norms
        X /= np.where(norms < _least_norm(X.dtype), X.dtype.type(1), norms)[:, None]
        return X

    def _sums(self, dtype: np.dtype[Any], columns: NDArray[Any]) -> Any:
        """Return each row's norm, or its square for l2. ``columns`` is (n_columns, n_rows)."""
        if self.norm == "max":
            return abs(columns).max(axis=0)
        if self.in_order:
            return np.cumsum(columns * columns if self.norm == "l2" else abs(columns), axis=0)[-1]
        rows = np.ascontiguousarray(columns.T, dtype)
        return np.einsum("ij,ij->i", rows, rows) if self.norm == "l2" else abs(rows).sum(axis=1)

    def rounding_bound(self, X: Any) -> NDArray[Any]:
        result = self._transform(X)
        sizes = abs(result.toarray() if is_sparse(result) else result)
        return np.asarray(sizes * (self.width + 4) * np.finfo(sizes.dtype).eps)

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        if self.width > _MOST_FUSED_COLUMNS:
            raise NotFusableError
        dtype, is_dense = column_types(result)[0], not is_sparse(X)
        checks = [*FINITE, *([] if is_dense else moderate_sizes(dtype, 4))]
        columns = [computed_once(formula.then(*checks), trace) for formula in columns]
        rounding = [ROUND] * (dtype == np.float32)
        sum_rounding = rounding * is_dense  # A sparse row is summed in float64.
        if is_dense and not (self.in_order or self.norm == "max"):
            (norm,) = trace.call(partial(self._sums, dtype), columns, 1)
        else:
            norm, *others = (
                trace.join(Join.MULTIPLY, value, value).then(*rounding)
                if self.norm == "l2"
                else value.then(Operation(Op.ABSOLUTE))
                for _, value in entries_of(columns)
            )
            op = Join.MAXIMUM if self.norm == "max" else Join.ADD
            for term in others:
                norm = trace.join(op, norm, term).then(*sum_rounding)
        if self.norm == "l2":
            norm = norm.then(Operation(Op.SQRT), *sum_rounding)
        is_zero = trace.join(Join.LESS, norm, _least_norm(dtype) if is_dense else 5e-324)
        norm = trace.join(Join.WHERE, is_zero, 1.0, norm)
        return [trace.join(Join.DIVIDE, formula, norm) for formula in columns]


def _least_norm(dtype: np.dtype[Any]) -> float:
    """A dense row with a smaller norm is left as it is."""
    return 10 * float(np.finfo(dtype).eps)
