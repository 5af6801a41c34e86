"""Sums over each row in one fixed order: matrix products, and the norms of sparse rows.

BLAS rounds a row differently according to the batch around it and the number of threads. These sums
add a row's terms from left to right, whatever the batch. With fused multiply-adds, that is also
what OpenBLAS does for most rows of a large batch. Each sum has a kernel, and a NumPy version with
the same bits that answers while the kernel compiles.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic
from numpy.typing import NDArray

from earlyvote.support.jit.background import waiting_for_kernels
from earlyvote.support.jit.decorators import deferrable, fills_few_rows, helper, inlined, kernel
from earlyvote.support.jit.errors import StillCompilingError
from earlyvote.support.jit.simd import Definition, pointer
from earlyvote.support.jit.types import Pointer

NORMS = "l1", "l2", "max"
_L1, _L2 = range(2)
_MODERATE = 2.0**450
"""NumPy's multiply-add is exact for factors between this size and its reciprocal."""


def project_table(
    values: NDArray[Any], columns: NDArray[np.int32], weights: NDArray[Any], rounds_once: bool
) -> NDArray[Any]:
    """Return (n_rows, n_outputs): the sum of each value times its column's row of ``weights``.

    ``values`` is (n_rows, n_entries), with the dtype of ``weights`` (n_columns, n_outputs).
    ``columns`` has the same shape, or one row for all. All three are C-contiguous. ``rounds_once``
    says whether each product is added with a fused multiply-add.
    """
    out = np.zeros((len(values), weights.shape[1]), weights.dtype)
    try:
        add_table_products(values, columns, weights, rounds_once, out)
    except StillCompilingError:
        if rounds_once and not (_is_moderate(values) and _is_moderate(weights)):
            with waiting_for_kernels(True):
                return project_table(values, columns, weights, rounds_once)
        with np.errstate(all="ignore"):
            for value, column in zip(values.T[:, :, None], columns.T, strict=True):
                own = weights[column]
                out = _exact_multiply_add(value, own, out) if rounds_once else out + value * own
    return out


def project_sparse(X: Any, weights: NDArray[Any]) -> NDArray[Any]:
    """Return ``X @ weights`` for a valid CSR matrix. Like SciPy, it rounds every product."""
    return project_entries(X.data, np.ascontiguousarray(X.indices), X.indptr, weights)


def project_entries(
    values: NDArray[Any], columns: NDArray[Any], starts: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """Like `project_sparse`, for the three arrays of a CSR matrix."""
    out = np.zeros((len(starts) - 1, weights.shape[1]), weights.dtype)
    values = np.ascontiguousarray(values, weights.dtype)
    try:
        add_sparse_products(values, columns, starts, weights, out)
    except StillCompilingError:
        counts = np.diff(starts)
        with np.errstate(all="ignore"):
            for place in range(counts.max(initial=0)):
                entries = starts[rows := np.flatnonzero(counts > place)] + place
                out[rows] += values[entries, None] * weights[columns[entries]]
    return out


def normalise_sparse(X: Any, norm: str) -> None:
    """Divide each row of a valid CSR matrix of floats by its norm, in place. Sum in float64."""
    try:
        _normalise_sparse(X.data, NORMS.index(norm), X.indptr)
    except StillCompilingError:
        rows, norms = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr)), np.zeros(X.shape[0])
        with np.errstate(all="ignore"):
            sizes = X.data * X.data if norm == "l2" else abs(X.data)
            (np.maximum if norm == "max" else np.add).at(norms, rows, sizes)
            norms = np.sqrt(norms) if norm == "l2" else norms
            X.data /= np.where(norms == 0, 1, norms)[rows]


def _is_moderate(values: NDArray[Any]) -> bool:
    sizes = abs(values[values != 0].astype(np.float64))
    return bool(((sizes > 1 / _MODERATE) & (sizes < _MODERATE)).all())


def _exact_multiply_add(a: NDArray[Any], b: NDArray[Any], c: NDArray[Any]) -> NDArray[Any]:
    """Return ``a * b + c`` rounded once, by Boldo and Melquiond's rounding to odd."""
    if c.dtype == np.float32:  # The product is exact in float64.
        return _add_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, also_lost = _add_exactly(c, product)
    return np.asarray(total + _add_to_odd(also_lost, lost))


def _halves(x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Split float64 values into two parts of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _add_exactly(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the rounded sum, and what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _add_to_odd(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Return the sum, rounded to the neighbour with an odd last bit if it is not exact."""
    total, lost = _add_exactly(a, b)
    must_move = (abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    total[must_move] = np.nextafter(total[must_move], lost[must_move] * np.inf)
    return total


@intrinsic
def _fused_multiply_add(_: Context, a: types.Float, b: types.Float, c: types.Float) -> Definition:
    """Return ``a * b + c`` rounded once. A processor without the instruction calls C's ``fma``."""
    return c(c, c, c), lambda context, builder, signature, values: builder.fma(*values)


@inlined
def _multiply_add(a: float, b: float, c: float, rounds_once: bool) -> float:
    return _fused_multiply_add(a, b, c) if rounds_once else a * b + c


@inlined
def _project_row(
    values: Pointer[Any],
    columns: Pointer[Any],
    n_entries: int,
    weights: Pointer[Any],
    rounds_once: bool,
    sums: Pointer[Any],
    width: int,
) -> None:
    """Add one row's products to ``sums`` (width,). Four entries share each pass over the sums."""
    n_whole = n_entries - n_entries % 4
    for at in range(0, n_whole, 4):
        a, b, c, d = values[at], values[at + 1], values[at + 2], values[at + 3]
        for_a = pointer(weights, columns[at] * width)
        for_b = pointer(weights, columns[at + 1] * width)
        for_c = pointer(weights, columns[at + 2] * width)
        for_d = pointer(weights, columns[at + 3] * width)
        for place in range(width):
            total = _multiply_add(a, for_a[place], sums[place], rounds_once)
            total = _multiply_add(b, for_b[place], total, rounds_once)
            total = _multiply_add(c, for_c[place], total, rounds_once)
            sums[place] = _multiply_add(d, for_d[place], total, rounds_once)
    for at in range(n_whole, n_entries):
        a, for_a = values[at], pointer(weights, columns[at] * width)
        for place in range(width):
            sums[place] = _multiply_add(a, for_a[place], sums[place], rounds_once)


@deferrable(fills_few_rows)
@kernel
def add_table_products(
    values: NDArray[Any],
    columns: NDArray[np.int32],
    weights: NDArray[Any],
    rounds_once: bool,
    out: NDArray[Any],
) -> None:
    n_entries, width, table = values.shape[1], out.shape[1], pointer(weights, 0)
    step = n_entries if len(columns) > 1 else 0
    for row in range(len(out)):
        own, places = pointer(values, row * n_entries), pointer(columns, row * step)
        if rounds_once:  # As a constant, the flag leaves the inner loops, which then vectorise.
            _project_row(own, places, n_entries, table, True, pointer(out, row * width), width)
        else:
            _project_row(own, places, n_entries, table, False, pointer(out, row * width), width)


@deferrable(fills_few_rows)
@kernel
def add_sparse_products(
    values: NDArray[Any],
    columns: NDArray[np.integer],
    starts: NDArray[np.integer],
    weights: NDArray[Any],
    out: NDArray[Any],
) -> None:
    width, table = out.shape[1], pointer(weights, 0)
    for row in range(len(out)):
        first, count = starts[row], starts[row + 1] - starts[row]
        own, places = pointer(values, first), pointer(columns, first)
        _project_row(own, places, count, table, False, pointer(out, row * width), width)


@helper
def _norm_of(values: Pointer[Any], count: int, norm: int) -> float:
    total = 0.0
    for at in range(count):
        if norm == _L2:
            total += values[at] * values[at]
        elif norm == _L1:
            total += abs(values[at])
        else:
            total = max(total, abs(values[at]))
    return float(np.sqrt(total)) if norm == _L2 else total


@deferrable(fills_few_rows)
@kernel
def _normalise_sparse(values: NDArray[Any], norm: int, starts: NDArray[np.integer]) -> None:
    for row in range(len(starts) - 1):
        own, count = pointer(values, starts[row]), starts[row + 1] - starts[row]
        size = _norm_of(own, count, norm)
        if size != 0:
            for at in range(count):
                own[at] = own[at] / size
