"""The engine for a fitted nearest-neighbour classifier.

The engine answers each row whose result cannot depend on ties or on rounding. The other rows are
*open*, and go to scikit-learn. Far fewer rows are open for labels than for probabilities.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.read import read_rows
from earlyvote.model.heads.classes import ClassHead, VoteHead
from earlyvote.model.scorers.neighbours import (
    LARGEST_SQUARE,
    NeighbourScorer,
)
from earlyvote.runtime.engine import Engine
from earlyvote.runtime.neighbours.measured import MeasuredSearch, Shortlist
from earlyvote.runtime.neighbours.tally import Rounding, Tally, count_votes
from earlyvote.support.aliases import RowsLike
from earlyvote.support.threads import count_threads, run_blocks, split_rows

TOLERANCE = 1e-6
"""With distance weights, the most by which a probability may differ from the original's.

With uniform weights, the probabilities are equal.
"""

_BLOCK_ROWS, _BLOCK_CELLS, _ROWS_PER_THREAD = 1 << 14, 1 << 21, 128
_FindOpen = Callable[[Tally], NDArray[np.bool_]]
"""Marks the queries for which the original model might give a different answer."""


class NeighbourEngine(Engine):
    def __init__(self, scorer: NeighbourScorer) -> None:
        super().__init__(scorer)
        self.schema, self.fitted, k = scorer.schema, scorer.fitted, scorer.fitted.k
        # A longer shortlist costs more, so only the queries that a tie leaves open get one.
        self._lengths = k + 2, 2 * k + 8, 4 * k + 128

    @cached_property
    def _search(self) -> MeasuredSearch:
        return MeasuredSearch(self.fitted.X, self._lengths[0])

    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        tolerance = TOLERANCE if self.fitted.power else 0.0
        return self._vote(X, lambda tally: tally.doubts > tolerance, n_jobs)[0]

    def label_scores(self, X: RowsLike, head: ClassHead, n_jobs: int | None) -> NDArray[np.float64]:
        scores, asked = self._vote(X, partial(_could_change, head), n_jobs)
        takes_most = isinstance(head, VoteHead) and head.threshold is None
        if self.fitted.power and takes_most and len(asked):
            # scikit-learn's predict sums the weights in another order than its predict_proba, so it
            # may break a tie differently.
            shares = scores[asked]
            is_close = shares >= shares.max(axis=1, keepdims=True) - TOLERANCE
            if len(tied := asked[is_close.sum(axis=1) != 1]):
                winners = self.fitted.ask("predict", X, tied)
                scores[tied] = np.nan_to_num(scores[tied])
                scores[tied, winners] = np.nextafter(scores[tied].max(axis=1), np.inf)
        return scores

    def _vote(
        self, X: RowsLike, find_open: _FindOpen, n_jobs: int | None
    ) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return (n_rows, n_classes) scores, and the rows whose scores came from scikit-learn."""
        rows, fitted = read_rows(X, self.schema), self.fitted
        scores, is_open = np.empty((rows.n_rows, self.n_scores)), np.ones(rows.n_rows, bool)
        rounding = Rounding(*fitted.rounding(rows.precision))
        search = self._search if fitted.longest_square < LARGEST_SQUARE else None

        def work(start: int, stop: int) -> None:
            queries = rows.checked_block(start, stop).astype(np.float64)
            if search is not None:
                span = slice(start, stop)
                self._vote_block(search, queries, rounding, find_open, scores[span], is_open[span])

        n_threads = count_threads(n_jobs, rows.n_rows // _ROWS_PER_THREAD)
        widest = max(self.schema.n_columns, self.n_scores, self._lengths[-1])
        largest = min(_BLOCK_ROWS, max(_BLOCK_CELLS // widest, 1))
        run_blocks(work, split_rows(rows.n_rows, largest, n_threads), n_threads)
        if len(asked := np.flatnonzero(is_open)):
            scores[asked] = fitted.ask("predict_proba", X, asked)
        return scores, asked

    def _vote_block(
        self,
        search: MeasuredSearch,
        queries: NDArray[np.float64],
        rounding: Rounding,
        find_open: _FindOpen,
        scores: NDArray[np.float64],
        is_open: NDArray[np.bool_],
    ) -> None:
        """Fill ``scores`` and ``is_open``. Queries that stay open retry with a longer shortlist."""
        fitted, places = self.fitted, np.arange(len(queries))
        voters, counts = (fitted.labels, fitted.k, fitted.power), np.empty(self.n_scores, np.int64)

        def count(queries: NDArray[np.float64], found: Shortlist) -> Tally:
            tally = Tally.empty(len(queries), self.n_scores)
            count_votes(queries, found, *voters, rounding, tally, counts)
            return tally

        for length in self._lengths:
            tally = count(queries, found := search.shortlist(queries, length))
            scores[places], is_open[places] = tally.votes, find_open(tally)
            if len(again := np.flatnonzero(is_open[places] & tally.is_cut_short)):
                # If the listed rows alone leave a query open, listing more will not settle it.
                alone = Shortlist(
                    found.rows[again], found.squares[again], np.full(len(again), np.inf)
                )
                again = again[~find_open(count(queries[again], alone))]
            if len(again) == 0:
                break
            queries, places = queries[again], places[again]


class NumpyNeighbourEngine(NeighbourEngine):
    """Runs in plain NumPy, so that verifying a conversion never waits for a kernel to compile."""

    @np.errstate(all="ignore")
    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        """Return the scores, with NaN for a row that a tie or rounding could decide.

        The compiled engine asks scikit-learn about such rows, so there is nothing to verify.
        """
        rows, fitted = read_rows(X, self.schema), self.fitted
        queries, k = rows.checked_block(0, rows.n_rows).astype(np.float64), fitted.k
        stored = fitted.X.astype(np.float64, copy=False)
        lengths = np.einsum("ij,ij->i", stored, stored)
        precision = np.float32 if fitted.X.dtype == rows.precision == np.float32 else np.float64
        scores = np.full((len(queries), self.n_scores), np.nan)
        for row, query in enumerate(queries):
            squares = np.append(lengths - 2 * (stored @ query) + query @ query, np.inf)
            nearest = np.argpartition(squares, k)
            near, error = squares[nearest[:k]], 64 * np.finfo(precision).eps * (query @ query)
            error += 64 * np.finfo(precision).eps * near.max()
            if squares[nearest[k]] - near.max() > error and (
                not fitted.power or near.min() > 1e6 * error
            ):
                weights = np.abs(near) ** (-fitted.power / 2)
                votes = np.bincount(fitted.labels[nearest[:k]], weights, self.n_scores)
                scores[row] = votes / votes.sum()
        return scores


def _could_change(head: ClassHead, tally: Tally) -> NDArray[np.bool_]:
    """Mark the queries whose label differs between the leader's worst and best possible vote.

    Every vote that the original model could count lies between those two.
    """
    is_open, doubtful = np.isinf(tally.doubts), np.flatnonzero(tally.doubts)
    is_open[doubtful] |= head.winners(tally.worst[doubtful]) != head.winners(tally.best[doubtful])
    return is_open
