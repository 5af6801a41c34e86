"""The products of a row's values, as ``PolynomialFeatures`` makes them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.schema import NUMBER, ColumnSpec
from earlyvote.model.steps.base import Step, read_floats
from earlyvote.model.steps.formulas import Formula, NotFusableError, Trace, column_types
from earlyvote.model.steps.matrices import FINITE, checked, computed_once, moderate_sizes
from earlyvote.model.steps.operations import ROUND, Join

MOST_DEGREE, MOST_TERMS = 64, 1 << 18
"""Limits on what is converted. Every term gets a spec of its own, even in a sparse matrix."""
_MOST_FUSED_TERMS = 1 << 14


@dataclass(frozen=True, eq=False, repr=False)
class Polynomial(Step):
    """A ``PolynomialFeatures``. Its terms are sorted by degree, and then by their columns.

    The order of multiplying decides the last bit. As in scikit-learn, a dense term is multiplied
    from its last factor to its first, and a sparse term from its first to its last.
    """

    kind = "polynomial"
    least_degree: int
    """At least 1. The constant term depends only on ``has_bias``."""
    most_degree: int
    interaction_only: bool
    has_bias: bool
    order: Literal["C", "F"]

    def fits(self) -> bool:
        return (
            1 <= self.least_degree <= max(self.most_degree, 1) <= MOST_DEGREE
            and self._n_computed <= MOST_TERMS
            and self.width > 0
        )

    def _count(self, degree: int, n_columns: int | None = None) -> int:
        """Return the number of terms of one degree, in all the columns or in ``n_columns``."""
        n_columns = self.schema.n_columns if n_columns is None else n_columns
        return math.comb(n_columns if self.interaction_only else n_columns + degree - 1, degree)

    @property
    def _n_computed(self) -> int:
        """The number of terms, including those of a low degree that only serve as factors."""
        return sum(map(self._count, range(1, self.most_degree + 1)))

    @property
    def _degrees(self) -> range:
        return range(self.least_degree, self.most_degree + 1)

    @cached_property
    def width(self) -> int:
        return self.has_bias + sum(map(self._count, self._degrees))

    def _terms(self) -> Iterator[tuple[int, ...]]:
        """Yield each output column's factors."""
        choose: Any = itertools.combinations_with_replacement
        choose = itertools.combinations if self.interaction_only else choose
        for degree in [0] * self.has_bias + [*self._degrees]:
            yield from choose(range(self.schema.n_columns), degree)

    @cached_property
    def _sources(self) -> list[int | None]:
        return [term[0] if term and term[0] == term[-1] else None for term in self._terms()]

    def source(self, column: int) -> int | None:
        return self._sources[column]

    def lineage(self, names: Sequence[str]) -> list[tuple[Sequence[int], str | None]]:
        """Return each term's columns, and scikit-learn's name for it, such as "age pay^2"."""
        return [
            (list(powers), " ".join(names[c] + f"^{n}" * (n > 1) for c, n in powers.items()) or "1")
            for powers in map(Counter, self._terms())
        ]

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [NUMBER] * self.schema.n_columns

    @np.errstate(all="ignore")  # The next step refuses values that overflow.
    def _transform(self, X: Any) -> Any:
        X = checked(read_floats(X, self.schema), self.schema)
        return self._sparse(X.tocsr()).asformat(X.format) if is_sparse(X) else self._dense(X)

    def _dense(self, X: NDArray[Any]) -> NDArray[Any]:
        n_rows, n_columns = X.shape
        result = np.empty((n_rows, self.width), X.dtype, self.order)
        result[:, : int(self.has_bias)] = 1
        first, lower = int(self.has_bias), X
        for degree in range(1, self.most_degree + 1):
            count = self._count(degree)
            if degree in self._degrees:
                terms, first = result[:, first : first + count], first + count
            else:
                terms = np.empty((n_rows, count), X.dtype, self.order)
            if degree == 1:
                terms[:] = X
                continue
            start = 0
            for column in range(n_columns):
                # A column multiplies the last terms of the degree below: those of later columns.
                if n := self._count(degree - 1, n_columns - column - self.interaction_only):
                    np.multiply(lower[:, -n:], X[:, column, None], out=terms[:, start : start + n])
                    start += n
            lower = terms
        return result

    def _sparse(self, X: Any) -> Any:
        """Multiply only the stored entries of a CSR matrix that has its entries in order."""
        (n_rows, n_columns), skip = X.shape, int(self.interaction_only)
        bias = np.arange(n_rows * self.has_bias)
        parts = [(np.ones(len(bias), X.dtype), bias, np.zeros_like(bias))]
        # For each product: its value, its row, its place among the terms of its degree, and the
        # entry that is its last factor. For each term of the degree: the column of its last factor.
        values, rows = X.data, np.repeat(np.arange(n_rows), np.diff(X.indptr))
        places, last_entries = X.indices.astype(np.intp), np.arange(len(values))
        last_columns, first = np.arange(n_columns), int(self.has_bias)
        for degree in range(1, self.most_degree + 1):
            if degree > 1:
                parents, entries = _ranges(last_entries + skip, X.indptr[rows + 1])
                values, rows = values[parents] * X.data[entries], rows[parents]
                ends = np.cumsum(n_columns - skip - last_columns)
                places = ends[places[parents]] - (n_columns - X.indices[entries])
                last_entries, last_columns = entries, _ranges(last_columns + skip, n_columns)[1]
            if degree in self._degrees:
                # Above degree 3, scikit-learn multiplies whole columns, and SciPy drops the zeros.
                kept = values != 0 if degree > 1 and self.most_degree > 3 else slice(None)
                parts.append((values[kept], rows[kept], places[kept] + first))
                first += self._count(degree)
        values, rows, places = map(np.concatenate, zip(*parts, strict=True))
        return type(X)((values, (rows, places)), (n_rows, self.width))

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        if self._n_computed > _MOST_FUSED_TERMS:
            raise NotFusableError
        dtype, checks = column_types(result)[0], [*FINITE]
        if is_sparse(X) and self.most_degree > 1:
            checks += moderate_sizes(dtype, self.most_degree)
        products: dict[tuple[int, ...], Formula]
        products = {(p,): computed_once(f.then(*checks), trace) for p, f in enumerate(columns)}
        if self.least_degree > 1 or self.most_degree == 0:
            for formula in products.values():
                trace.check(formula)
        products[()] = trace.join(Join.COPY, 1.0)
        rounding, step = [ROUND] * (dtype == np.float32), 1 if is_sparse(X) else -1

        def product_of(factors: tuple[int, ...]) -> Formula:
            if factors not in products:
                operands = product_of(factors[:-1]), products[factors[-1:]]
                products[factors] = trace.join(Join.MULTIPLY, *operands).then(*rounding)
            return products[factors]

        return [product_of(term[::step]) for term in self._terms()]


def _ranges(starts: NDArray[Any], stops: Any) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Join the ranges from ``starts`` to ``stops``. Return each number's range, and the numbers."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(starts)), counts)
    return owners, np.arange(len(owners)) + (stops - np.cumsum(counts))[owners]
