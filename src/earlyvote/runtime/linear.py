"""Running a linear model on dense or sparse rows, in the order that `LinearScorer` defines."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.read import read_rows
from earlyvote.inputs.rows import Rows
from earlyvote.inputs.sparse import Compressed, SparseRows
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.scorers.linear import LinearScorer
from earlyvote.runtime.engine import DirectCall, Engine
from earlyvote.support.aliases import RowsLike
from earlyvote.support.jit.decorators import (
    deferrable,
    entry_point,
    fills_few_rows,
    inlined,
    kernel,
)
from earlyvote.support.jit.errors import StillCompilingError
from earlyvote.support.jit.simd import full, load_like, pointer, store
from earlyvote.support.jit.types import Lanes
from earlyvote.support.threads import count_threads, run_blocks, split_rows

Doubles = NDArray[np.float64]
Block = NDArray[np.floating] | Compressed

_BLOCK_ROWS, _BLOCK_CELLS = 4096, 1 << 19
_THREAD_PRODUCTS = 1 << 18  # The work that a thread must have to be worth waking.
_DIRECT_ROWS, _DIRECT_CELLS = 256, 1 << 16


class LinearEngine(Engine):
    """Its `DirectCall` takes `Compressed` rows of float64 as well as dense blocks."""

    def __init__(self, scorer: LinearScorer, has_kernels: bool = True) -> None:
        super().__init__(scorer)
        self.schema, self._has_kernels = scorer.schema, has_kernels
        # A loaded array may be read-only, and Numba would compile the kernels again for that.
        self._weights = np.require(scorer.weights, np.float64, ["C", "A", "W"])
        self._intercepts = np.array(scorer.intercepts, np.float64)
        self._calls: dict[int, Callable[..., bool]] = {}  # By a dense block's item size, or 0.

    def scores(self, X: RowsLike, n_jobs: int | None) -> Doubles:
        rows = read_rows(X, self.schema)
        scores = np.empty((rows.n_rows, self.n_scores))

        def run_block(start: int, stop: int) -> None:
            if isinstance(rows, SparseRows):
                self._fill(rows.in_order(start, stop), scores[start:stop])
            elif not self._fill(block := rows.block(start, stop), scores[start:stop]):
                rows.check_values(block, start)  # NaN or infinity in a row spoils its scores.

        run_blocks(run_block, *self._plan_blocks(rows, n_jobs))
        return scores

    def _plan_blocks(self, rows: Rows, n_jobs: int | None) -> tuple[list[tuple[int, int]], int]:
        width = rows.row_entries if isinstance(rows, SparseRows) else self.schema.n_columns
        n_threads = count_threads(n_jobs, rows.n_rows * width * self.n_scores // _THREAD_PRODUCTS)
        largest = min(max(_BLOCK_CELLS // max(width, 1), 1), _BLOCK_ROWS)
        return split_rows(rows.n_rows, largest, n_threads), n_threads

    def _fill(self, block: Block, out: Doubles) -> bool:
        """Write a block's scores to ``out``. Return whether all of them are finite."""
        if self._has_kernels:
            try:
                return self._by_kernel(block, out)
            except StillCompilingError:
                pass
        columns: NDArray[Any]
        if isinstance(block, Compressed):
            starts, columns, values = block
            owners = np.repeat(np.arange(len(out)), np.diff(starts))
        else:
            owners, columns = np.nonzero(block)
            values = block[owners, columns]
        with np.errstate(all="ignore"):
            for place, weights in enumerate(self._weights.T):  # bincount adds strictly in order.
                out[:, place] = np.bincount(owners, values * weights[columns], len(out))
            out += self._intercepts
        return bool(np.isfinite(out).all())

    def _by_kernel(self, block: Block, out: Doubles) -> bool:
        key, arrays = (0, block) if isinstance(block, Compressed) else (block.itemsize, (block,))
        if (call := self._calls.get(key)) is None:
            views = [array.view() for array in arrays]
            for view in views:
                view.flags.writeable = False  # So that one compiled kernel serves every block.
            function: Callable[..., bool] = score_dense if key else score_sparse
            call = entry_point(function, *views, self._weights, self._intercepts, out)
            self._calls[key] = call
        return call(*arrays, self._weights, self._intercepts, out)

    def direct_call(self, rule: StopRule | None) -> DirectCall | None:
        if rule is not None or not self._has_kernels:
            return None
        most_rows = min(max(_DIRECT_CELLS // self.schema.n_columns, 1), _DIRECT_ROWS)
        return DirectCall(most_rows, self._run_few)

    def _run_few(self, block: Block) -> Doubles | None:
        n_rows = len(block.starts) - 1 if isinstance(block, Compressed) else len(block)
        scores = np.empty((n_rows, self.n_scores))
        try:
            return scores if self._by_kernel(block, scores) else None
        except StillCompilingError:
            return None

    def warm(self, rule: StopRule | None) -> None:
        no_entries = Compressed(np.zeros(2, np.intp), np.empty(0, np.int32), np.empty(0))
        self._fill(no_entries, out := np.empty((1, self.n_scores)))
        for dtype in (np.float32, np.float64):
            self._fill(np.zeros((1, self.schema.n_columns), dtype), out)


@inlined
def _add_intercepts(intercepts: Doubles, out: Doubles) -> bool:
    """Add ``intercepts`` (n_scores,) to each row of ``out``. Return whether all are finite."""
    n_rows, n_scores = out.shape
    own, n_finite = pointer(intercepts, 0), 0
    for row in range(n_rows):
        totals = pointer(out, row * n_scores)
        for score in range(n_scores):
            totals[score] += own[score]
            n_finite += abs(totals[score]) < np.inf
    return bool(n_finite == n_rows * n_scores)


@inlined
def _add_products(value: Any, weights: Doubles, column: Any, out: Doubles, row: int) -> None:
    n_scores = out.shape[1]
    totals, own = pointer(out, row * n_scores), pointer(weights, column * n_scores)
    for score in range(n_scores):
        totals[score] += value * own[score]


@inlined
def _sum_four_rows(
    X: NDArray[np.floating], row: int, weights: Doubles, out: Doubles, zeros: Lanes, n_lanes: int
) -> None:
    """Sum the products of four rows from ``row`` on, for ``n_lanes`` scores at a time.

    Each addition waits for the one before it, so one row alone would leave the processor idle.
    Past the end, the last row and the last scores are summed again.
    """
    (n_rows, width), n_scores = X.shape, out.shape[1]
    second, third, fourth = (
        min(row + 1, n_rows - 1),
        min(row + 2, n_rows - 1),
        min(row + 3, n_rows - 1),
    )
    a, b = pointer(X, row * width), pointer(X, second * width)
    c, d = pointer(X, third * width), pointer(X, fourth * width)
    for step in range(0, n_scores, n_lanes):
        score = min(step, n_scores - n_lanes)
        sum_a = sum_b = sum_c = sum_d = zeros
        for column in range(width):
            weight = load_like(weights, column * n_scores + score, zeros)
            sum_a, sum_b = sum_a + weight * a[column], sum_b + weight * b[column]
            sum_c, sum_d = sum_c + weight * c[column], sum_d + weight * d[column]
        store(out, row * n_scores + score, sum_a)
        store(out, second * n_scores + score, sum_b)
        store(out, third * n_scores + score, sum_c)
        store(out, fourth * n_scores + score, sum_d)


@deferrable(fills_few_rows)
@kernel
def score_dense(
    X: NDArray[np.floating], weights: Doubles, intercepts: Doubles, out: Doubles
) -> bool:
    """Fill ``out`` (n_rows, n_scores) for ``X`` (n_rows, n_columns). Return whether it's finite."""
    (n_rows, width), n_scores = X.shape, out.shape[1]
    # With many scores, the last few rows are quicker alone, where their zeros are skipped.
    n_grouped = n_rows if n_scores < 8 else n_rows & -4
    for row in range(0, n_grouped, 4):
        if n_scores >= 8:
            _sum_four_rows(X, row, weights, out, full(8, 0, np.float64), 8)
        elif n_scores >= 4:
            _sum_four_rows(X, row, weights, out, full(4, 0, np.float64), 4)
        else:
            _sum_four_rows(X, row, weights, out, full(1, 0, np.float64), 1)
    for row in range(n_grouped, n_rows):
        for score in range(n_scores):
            pointer(out, row * n_scores)[score] = 0.0
        values = pointer(X, row * width)
        for column in range(width):
            if values[column] != 0:
                _add_products(values[column], weights, column, out, row)
    return _add_intercepts(intercepts, out)


@deferrable(fills_few_rows)
@kernel
def score_sparse(
    starts: NDArray[np.intp],
    columns: NDArray[np.int32],
    values: Doubles,
    weights: Doubles,
    intercepts: Doubles,
    out: Doubles,
) -> bool:
    """Like `score_dense`, for `Compressed` rows whose columns ascend."""
    n_rows, n_scores = out.shape
    totals, own = pointer(out, 0), pointer(weights, 0)
    places, entries = pointer(columns, 0), pointer(values, 0)
    for row in range(n_rows):
        if n_scores == 1:
            total = 0.0
            for entry in range(starts[row], starts[row + 1]):
                total += entries[entry] * own[places[entry]]
            totals[row] = total
            continue
        for score in range(n_scores):
            totals[row * n_scores + score] = 0.0
        for entry in range(starts[row], starts[row + 1]):
            _add_products(entries[entry], weights, places[entry], out, row)
    return _add_intercepts(intercepts, out)
