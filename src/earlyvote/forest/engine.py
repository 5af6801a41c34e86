"""Running a forest on a user's rows: blocks, threads, missing values and near ties."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.forest.kernels import Kernels
from earlyvote.forest.model import Forest
from earlyvote.inputs.columns import Columns
from earlyvote.inputs.rows import Rows, SparseRows, read_rows
from earlyvote.rules.boundary import NEAR_TIE, Boundary
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.voters import Electorate, pick_winners
from earlyvote.threads import count_threads, run_blocks, split_rows

_BLOCK_ROWS = 1 << 15  # Large, so that the few rows open at a late check still fill tiles.
_BLOCK_BYTES = 1 << 23
_THREAD_WORK = 50_000  # The nodes that a thread must have to visit to be worth waking.


class ForestEngine:
    def __init__(self, forest: Forest, columns: Columns) -> None:
        if columns.count != forest.n_features:
            raise ValueError("The forest is damaged: its number of columns is in doubt.")
        self.forest, self.columns = forest, columns
        self.voters = Electorate(forest.n_trees, forest.n_classes, forest.whole_votes)
        self._dense = Kernels(forest)
        self._every_tree = Boundary.every_member(forest.n_trees)

    @cached_property
    def _sparse(self) -> tuple[Kernels, NDArray[np.int32]]:
        """Kernels for just the columns in use, and those columns."""
        narrow, used = self.forest.on_used_columns()
        return Kernels(narrow), used

    def decide(self, X: Any, boundary: Boundary, n_jobs: int | None, with_votes: bool) -> Outcome:
        rows = read_rows(X, self.columns)
        outcome = Outcome.empty(rows.n_rows, self.voters.n_classes, with_votes)
        kernels = self._sparse[0] if isinstance(rows, SparseRows) else self._dense
        if 0 < rows.n_rows <= 8:  # Single requests skip the planning of blocks and threads.
            self._decide_block(rows, 0, rows.n_rows, kernels, boundary, outcome)
            return outcome

        row_bytes = 4 * kernels.forest.n_features + 8 * self.voters.n_classes
        largest = min(_BLOCK_ROWS, max(_BLOCK_BYTES // row_bytes, 1))
        work = rows.n_rows * (self.forest.mean_depth + 4) * int(boundary.checks[0])
        n_threads = count_threads(n_jobs, int(work // _THREAD_WORK))

        def decide_block(start: int, stop: int) -> None:
            self._decide_block(rows, start, stop, kernels, boundary, outcome.part(start, stop))

        run_blocks(decide_block, split_rows(rows.n_rows, largest, n_threads), n_threads)
        return outcome

    def probabilities(self, X: Any, n_jobs: int | None) -> NDArray[np.float64]:
        votes = self.decide(X, self._every_tree, n_jobs, with_votes=True).votes
        votes /= self.voters.n_members
        return votes

    def _decide_block(
        self, rows: Rows, start: int, stop: int, kernels: Kernels, boundary: Boundary, out: Outcome
    ) -> None:
        if isinstance(rows, SparseRows):
            X = rows.dense_block(start, stop, self._sparse[1])
        else:
            X = rows.block(start, stop)
        missing = not kernels.run(X, boundary, out, missing=False)
        if missing:
            rows.check_values(X, start)
            kernels.run(X, boundary, out, missing=True)

        if not self.voters.whole_votes and len(tied := np.flatnonzero(out.winners == NEAR_TIE)):
            # Rounding decides these, so repeat the original's own sum and division.
            X, again = X[tied], Outcome.empty(len(tied), self.voters.n_classes, with_votes=True)
            X.flags.writeable = False
            kernels.run(X, self._every_tree, again, missing)
            out.winners[tied] = pick_winners(
                again.votes / self.voters.n_members, boundary.threshold
            )

    def to_plain(self) -> dict[str, Any]:
        return {"kind": "forest", "forest": self.forest.to_plain(), "columns": vars(self.columns)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "ForestEngine":
        return cls(Forest(**plain["forest"]), Columns(**plain["columns"]))
