"""Reading the input of steps that work on whole rows of numbers, dense or sparse."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import Cell, locator, refuse_non_finite
from earlyvote.inputs.schema import Schema
from earlyvote.model.steps.base import read_floats, read_matrix
from earlyvote.model.steps.formulas import Code, Formula, Tabled, Trace
from earlyvote.model.steps.operations import NO_INFINITY, NO_NAN, Join, Op, Operation

FINITE = NO_NAN, NO_INFINITY


def read_numbers(X: Any, schema: Schema) -> Any:
    """Return ``X`` as a matrix of numbers, in its own dtype if that is numeric.

    The result may share its memory with ``X``.
    """
    matrix = read_matrix(X, schema)
    if matrix.dtype.kind not in "fiub" or not matrix.dtype.isnative:
        matrix = read_floats(X, schema)
    return matrix


def checked(matrix: Any, schema: Schema) -> Any:
    """Refuse NaN and infinity. Return the matrix, with one entry per cell, in order, if sparse.

    Repeated entries are summed in the matrix's dtype, in which small integers wrap around.
    """
    advice = f"{schema.owner} does not take missing values: impute them first."
    if not is_sparse(matrix):
        refuse_non_finite(matrix, advice, locator(schema.names))
        return matrix
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    if not np.isfinite(matrix.data).all():
        refuse_non_finite(matrix.data[None], advice, lambda _, entry: cell_of(matrix, entry))
    return matrix


def cell_of(matrix: Any, entry: int) -> Cell:
    """Return the cell of an entry of a CSR or CSC matrix."""
    outer, inner = int(matrix.indptr.searchsorted(entry, "right")) - 1, int(matrix.indices[entry])
    return Cell(outer, inner) if matrix.format == "csr" else Cell(inner, outer)


def moderate_sizes(dtype: np.dtype[Any], n_factors: int) -> list[Operation]:
    """Return checks that refuse any value of which ``n_factors`` could overflow or underflow.

    Formulas treat every zero of a sparse matrix as an absent entry, so none may arise by rounding.
    """
    least = 2 * float(np.finfo(dtype).tiny) ** (1 / n_factors)
    return [
        Operation(Op.REFUSE_BETWEEN, 5e-324, least),
        Operation(Op.REFUSE_BETWEEN, -least, -5e-324),
        Operation(Op.REFUSE_BEYOND, 1 / least),
    ]


def computed_once(formula: Formula, trace: Trace) -> Formula:
    """Return the formula in a form that many others can read without repeating its operations."""
    return formula if isinstance(formula, Tabled) else trace.join(Join.COPY, formula)


class Entry(NamedTuple):
    """The formulas for one entry of a sparse row."""

    column: Tabled | float
    value: Formula


def entries_of(columns: Sequence[Formula]) -> Iterator[Entry]:
    """Yield a row's entries in order. A run of one-hot columns makes one entry, however long."""
    code: Code | None = None
    places: NDArray[np.float64] = np.empty(0)
    values = places

    def finish() -> Iterator[Entry]:
        if code is not None:
            every = np.arange(len(values))
            yield Entry(Tabled(code, every, places), Tabled(code, every, values))

    for place, formula in enumerate(columns):
        if not (isinstance(formula, Tabled) and formula.default == 0):
            yield from finish()
            code = None
            yield Entry(float(place), formula)
            continue
        if formula.code is not code or values[formula.codes].any():
            yield from finish()
            code = formula.code
            places, values = np.full(len(code.refused), float(place)), np.zeros(len(code.refused))
        places[formula.codes], values[formula.codes] = place, formula.values
    yield from finish()
