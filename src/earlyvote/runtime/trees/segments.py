"""Running trees a segment at a time: some members on all rows, then the next members on fewer.

Each segment is an ensemble of its own, so it reads and bins only the columns that its trees use.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.read import read_rows
from earlyvote.model.rules.stop_rule import RuleArrays
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.engine import TreeEngine
from earlyvote.runtime.trees.kernels.choice import Block
from earlyvote.support.aliases import RowsLike


class SegmentRows:
    """Rows for an engine with one score, from which blocks are taken."""

    def __init__(self, engine: TreeEngine, X: RowsLike) -> None:
        self.engine, self.rows = engine, read_rows(X, engine.schema)
        self.n_rows, self.kernels = self.rows.n_rows, engine.kernels_for(self.rows)

    def span(self, start: int, stop: int) -> "SegmentBlock":
        return SegmentBlock(self, self.engine.read_block(self.rows, start, stop), start)

    def pick(self, rows: NDArray[np.intp]) -> "SegmentBlock":
        """Return the rows at some positions. Readers take only spans, so all rows are read once."""
        return SegmentBlock(self, _take(self._whole, rows), 0)

    @cached_property
    def _whole(self) -> Block:
        block = self.engine.read_block(self.rows, 0, self.n_rows)
        if isinstance(block, np.ndarray):
            self.rows.check_values(block, 0)
        return block


class SegmentBlock:
    """A block of rows, whose scores are added up a segment at a time.

    Attributes
    ----------
    slack : float
        The most by which the scores from `add_roughly` can differ from the original's, so far.
    """

    def __init__(self, source: SegmentRows, X: Block, first_row: int) -> None:
        self._source, self._X, self._first_row = source, X, first_row
        self._job, self.slack = source.engine.job(None, source.rows.precision), 0.0

    def add(
        self, first: int, end: int, rows: NDArray[np.intp], scores: NDArray[np.float64] | None
    ) -> NDArray[np.float64]:
        """Add members ``first`` to ``end`` to the ``scores`` (n_open,) of ascending ``rows``.

        The first call has every row. Without scores, the sums begin at the intercept.
        """
        return self._run(first, end, rows, None if scores is None else scores.reshape(-1, 1), False)

    def has_rounded_leaves(self, end: int) -> bool:
        """Whether `add_roughly` is quicker than `add` for the members before ``end``."""
        # Rounded leaves take about as long to add as float32 values do.
        is_wide = self._source.engine.trees.values.itemsize == 8
        return is_wide and isinstance(self._X, np.ndarray) and self._slack(0, end, len(self._X)) > 0

    def add_roughly(
        self, first: int, end: int, rows: NDArray[np.intp], scores: NDArray[np.float64] | None
    ) -> NDArray[np.float64]:
        """`add` with rounded leaves, which widens the `slack`. It needs dense rows."""
        engine, own = self._source.engine, self._run(first, end, rows, None, True)
        # Beside the leaves, the segment's own sum rounds, and so does the original's longer one.
        self.slack += self._slack(first, end, len(rows)) + 3 * engine.scorer.sums.rounding
        return own if scores is None else scores + (own - engine.trees.intercept[0])

    def _slack(self, first: int, end: int, n_rows: int) -> float:
        job = self._job._replace(arrays=RuleArrays.asking(0, end - first))
        return self._source.kernels.segment(first, end).choose(n_rows, job).slack(job)

    def _run(
        self,
        first: int,
        end: int,
        rows: NDArray[np.intp],
        start: NDArray[np.float64] | None,
        is_rough: bool,
    ) -> NDArray[np.float64]:
        source, out = self._source, Outcome.empty(len(rows), 1, with_scores=True)
        X = self._X if len(rows) == len(self._X) else _take(self._X, rows)
        job = self._job._replace(
            arrays=RuleArrays.asking(0, end - first), start=start, is_rough=is_rough
        )
        kernels = source.kernels.segment(first, end)
        job = source.engine.run_checked(kernels, source.rows, X, self._first_row, job, out)
        self._job = self._job._replace(values=job.values)
        return out.scores.reshape(-1)


def _take(X: Block, rows: NDArray[np.intp]) -> Block:
    return X.take(rows, axis=0) if isinstance(X, np.ndarray) else X[rows]
