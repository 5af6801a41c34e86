"""Running a forest on a user's rows: blocks, threads, missing values and near ties."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.forest.kernels import Kernels, SparseKernels
from earlyvote.forest.model import Forest
from earlyvote.inputs.columns import Columns
from earlyvote.inputs.rows import Rows, SparseRows, read_rows
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.ensemble_info import EnsembleInfo, pick_winners
from earlyvote.rules.few_rows import FewRows
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE, StopRule
from earlyvote.threads import count_threads, run_blocks, split_rows
from earlyvote.trees.kernels.key_walk import walk_forest

_BLOCK_ROWS = 1 << 15  # Large, so that the few rows open at a late check still fill tiles.
_BLOCK_BYTES = 1 << 23
_THREAD_WORK = 50_000  # The nodes that a thread must have to visit to be worth waking.


class ForestEngine:
    def __init__(self, forest: Forest, columns: Columns) -> None:
        if columns.count != forest.n_features:
            raise ValueError("The forest is damaged: its number of columns is in doubt.")
        self.forest, self.columns = forest, columns
        self.voters = EnsembleInfo(forest.n_trees, forest.n_classes, forest.whole_votes)
        self._dense = Kernels(forest)
        self._every_tree = StopRule.every_member(forest.n_trees)

    @cached_property
    def _sparse(self) -> SparseKernels:
        return SparseKernels(self.forest)

    def few_rows(self, boundary: StopRule) -> FewRows:
        def make_arguments(n_rows: int) -> tuple[Any, ...]:
            return self._dense.walk.own_arguments(n_rows, boundary)

        return FewRows(walk_forest, make_arguments, self.columns)

    def decide(self, X: Any, boundary: StopRule, n_jobs: int | None, with_votes: bool) -> Outcome:
        rows = read_rows(X, self.columns)
        outcome = Outcome.empty(rows.n_rows, self.voters.n_classes, with_votes)
        if 0 < rows.n_rows <= 8:  # Single requests skip the planning of blocks and threads.
            self._decide_block(rows, 0, rows.n_rows, boundary, outcome)
            return outcome

        is_sparse = isinstance(rows, SparseRows)
        row_bytes = 8 * rows.X.nnz // (rows.n_rows or 1) if is_sparse else 4 * self.columns.count
        largest = min(_BLOCK_ROWS, max(_BLOCK_BYTES // (row_bytes + 8 * self.voters.n_classes), 1))
        work = rows.n_rows * (self.forest.mean_depth + 4) * int(boundary.checks[0])
        n_threads = count_threads(n_jobs, int(work // _THREAD_WORK))

        def decide_block(start: int, stop: int) -> None:
            self._decide_block(rows, start, stop, boundary, outcome.part(start, stop))

        run_blocks(decide_block, split_rows(rows.n_rows, largest, n_threads), n_threads)
        return outcome

    def warm(self, boundary: StopRule) -> None:
        """Compile every kernel that some batch might choose."""
        entries = Entries(np.zeros(2, np.intp), np.empty(0, np.int32), np.empty(0, np.float32), 1)
        for own in (boundary, self._every_tree):
            self._dense.warm(own)
            self._sparse.sweep.run(entries, own, Outcome.empty(1, self.voters.n_classes, False))

    def probabilities(self, X: Any, n_jobs: int | None) -> NDArray[np.float64]:
        votes = self.decide(X, self._every_tree, n_jobs, with_votes=True).votes
        votes /= self.voters.n_members
        return votes

    def _decide_block(
        self, rows: Rows, start: int, stop: int, boundary: StopRule, out: Outcome
    ) -> None:
        X: Any
        run: Callable[[Any, StopRule, Outcome], object]
        if isinstance(rows, SparseRows):
            X, run = rows.entries(start, stop, self._sparse.columns), self._sparse.run
            run(X, boundary, out)
        elif not (run := self._dense.run)(X := rows.block(start, stop), boundary, out):
            rows.check_values(X, start)
            run = partial(self._dense.run, missing=True)
            run(X, boundary, out)

        if not self.voters.whole_votes and len(tied := np.flatnonzero(out.winners == NEAR_TIE)):
            # Rounding decides these, so repeat the original's own sum and division.
            again = Outcome.empty(len(tied), self.voters.n_classes, with_votes=True)
            run(X[tied], self._every_tree, again)
            out.winners[tied] = pick_winners(
                again.votes / self.voters.n_members, boundary.threshold
            )

    def to_plain(self) -> dict[str, Any]:
        return {"kind": "forest", "forest": self.forest.to_plain(), "columns": vars(self.columns)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "ForestEngine":
        return cls(Forest(**plain["forest"]), Columns(**plain["columns"]))
