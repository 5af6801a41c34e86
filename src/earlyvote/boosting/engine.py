"""Running boosted trees on a user's rows: blocks, threads, the choice of kernel and near ties."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.boosting.intake import Intake
from earlyvote.boosting.links import Link
from earlyvote.boosting.model import Boosted
from earlyvote.inputs.rows import Rows, SparseRows
from earlyvote.inputs.sparse import UsedColumns
from earlyvote.rules.ensemble_info import EnsembleInfo, Rounds, Threshold
from earlyvote.rules.few_rows import FewRows
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.pairwise import NEVER
from earlyvote.rules.stop_rule import NEAR_TIE, StopRule
from earlyvote.threads import count_threads, run_blocks, split_rows
from earlyvote.trees.kernels.byte_parallel import run_steps
from earlyvote.trees.kernels.float_walk import BoostedWalk, walk_boosted
from earlyvote.trees.kernels.steps import MAX_LEAVES, TILE, Steps, compile_steps

Start = tuple[int, NDArray[np.float64]]
"""The rounds already added, and the sums so far: one row for all, or one for each."""

_BLOCK_ROWS, _BLOCK_BYTES = 1 << 14, 1 << 22
_THREAD_WORK = 100_000  # The trees that a thread must have to ask to be worth waking.
# Rough costs in nanoseconds, for a row or a tile. Only their ratios matter.
_WALK_LEVEL, _TILE_SPLIT, _TILE_TREE, _TILE_COLUMN, _TILE_SEARCH = 4.0, 2.5, 60.0, 100.0, 500.0


class BoostedKernels:
    """One model's layouts, each built when it is first needed."""

    def __init__(self, model: Boosted) -> None:
        self.model = model
        self._steps: dict[tuple[type, bool], Steps | None] = {}
        n_leaves = np.diff(model.leaf_starts)
        self._fits_bytes = n_leaves.max() <= MAX_LEAVES
        self._walk_cost = _WALK_LEVEL * float(np.log2(2 * n_leaves).sum()) / model.n_rounds
        self._tile_cost = float((_TILE_TREE + _TILE_SPLIT * n_leaves).sum()) / model.n_rounds

    @cached_property
    def walk(self) -> BoostedWalk:
        return BoostedWalk(self.model)

    def steps(self, dtype: type, missing: bool) -> Steps | None:
        if self._fits_bytes and (dtype, missing) not in self._steps:
            self._steps[dtype, missing] = compile_steps(self.model, dtype, missing)
        return self._steps.get((dtype, missing))

    def choose_steps(self, X: NDArray[Any], boundary: StopRule, missing: bool) -> Steps | None:
        """Give the byte-parallel kernel's steps if it should beat the walk."""
        n_tiles, rounds = -(-len(X) // TILE), int(boundary.checks[len(boundary.checks) // 2])
        saved = rounds * (len(X) * self._walk_cost - n_tiles * self._tile_cost)
        if saved <= 0 or (steps := self.steps(X.dtype.type, missing)) is None:
            return None
        binning = _TILE_COLUMN * steps.n_byte_columns + _TILE_SEARCH * steps.n_searches
        return steps if saved > binning * -(-len(X) // 64) / 4 else None


class BoostedEngine:
    def __init__(self, model: Boosted, link: Link, intake: Intake) -> None:
        if intake.columns.count != model.n_features:
            raise ValueError("The boosted model is damaged: its number of columns is in doubt.")
        self.model, self.link, self.intake, self.columns = model, link, intake, intake.columns
        n_classes = link.count_classes(len(model.intercept))
        self._precision, self._dense = model.values.dtype.type, BoostedKernels(model)

        def by_class(margins: NDArray[Any]) -> NDArray[np.float64]:
            return np.pad(margins.astype(float), [(0, 0), (n_classes - margins.shape[1], 0)])

        self._start = 0, by_class(model.intercept[None])
        lows, highs = by_class(model.per_round(np.minimum)), by_class(model.per_round(np.maximum))
        sizes = np.maximum.reduceat(np.abs(model.values).max(axis=1), model.leaf_starts[:-1])
        by_group = sizes.astype(float).reshape(model.n_groups, -1).sum(axis=1)
        self._largest = float(np.abs(model.intercept).max() + by_group.max())
        rounding = (
            model.n_trees // model.n_groups * self._largest * float(np.finfo(self._precision).eps)
        )
        tie = link.tie(self._largest, self._precision)
        rounds = Rounds(lows, highs, rounding, tie, self._band, self._precision)
        self.voters = EnsembleInfo(model.n_rounds, n_classes, whole_votes=False, rounds=rounds)

    @property
    def has_lone_margin(self) -> bool:
        return len(self.model.intercept) < self.voters.n_classes

    def _band(self, threshold: Threshold | None) -> tuple[float, float] | None:
        if self.has_lone_margin:
            return self.link.band(self._largest, self._precision, threshold)
        return None if threshold is None else (-np.inf, np.inf)  # Two margins: only the link knows.

    @cached_property
    def _sparse(self) -> tuple[BoostedKernels, UsedColumns]:
        narrow, used = self.model.on_used_columns()
        return BoostedKernels(narrow), UsedColumns(used)

    def decide(self, X: Any, boundary: StopRule, n_jobs: int | None, with_votes: bool) -> Outcome:
        outcome = self._run(X, self._start, boundary, n_jobs, with_votes)
        if with_votes:
            outcome.votes[:] /= self.link.divisor
        return outcome

    def few_rows(self, boundary: StopRule) -> FewRows | None:
        intake = self.intake
        if intake.blank_columns or (intake.dialect == "histogram" and intake.categories):
            return None

        def make_arguments(n_rows: int) -> tuple[Any, ...]:
            refuses_nan = intake.dialect == "sklearn"
            return self._dense.walk.own_arguments(n_rows, self._start, boundary, refuses_nan)

        dtype = np.float32 if intake.dialect in ("sklearn", "xgboost") else np.float64
        return FewRows(
            walk_boosted,
            make_arguments,
            self.columns,
            dtype,
            "none" if intake.categories else "plain numbers",
        )

    def probabilities(self, X: Any, n_jobs: int | None) -> NDArray[Any]:
        sums = self._run(X, self._start, self._to_the_end, n_jobs, with_votes=True).votes
        return self.link.probabilities(sums.astype(self._precision, copy=False))

    def running_margins(
        self, X: Any, checks: NDArray[np.int32], n_jobs: int | None
    ) -> Iterator[NDArray[np.float64]]:
        """Yield the sums that a rule would test at each of ``checks``."""
        start = self._start
        for check in checks.tolist():
            start = check, self._run(X, start, self._stop_at(check), n_jobs, with_votes=True).votes
            yield start[1]

    @cached_property
    def _to_the_end(self) -> StopRule:
        return self._stop_at(self.model.n_rounds)

    def _stop_at(self, n_rounds: int) -> StopRule:
        order = np.arange(n_rounds, dtype=np.int32)
        return StopRule(order, order[-1:] + 1, np.array([-1.0]), np.array([[NEVER]], np.int32))

    def _run(
        self, X: Any, start: Start, boundary: StopRule, n_jobs: int | None, with_votes: bool
    ) -> Outcome:
        rows, dtype = self.intake.read(X)
        outcome = Outcome.empty(rows.n_rows, self.voters.n_classes, with_votes)
        kernels, used = self._sparse if isinstance(rows, SparseRows) else (self._dense, None)

        def decide_block(first: int, stop: int) -> None:
            block, out = (
                self.intake.block(rows, first, stop, dtype, used),
                outcome.part(first, stop),
            )
            own = start if len(start[1]) == 1 else (start[0], start[1][first:stop])
            self._score(rows, first, block, kernels, own, boundary, out)
            if out.winners.min() == NEAR_TIE:  # The link's rounding decides these.
                tied = np.flatnonzero(out.winners == NEAR_TIE)
                block, again = block[tied], Outcome.empty(len(tied), self.voters.n_classes, True)
                block.flags.writeable = False
                self._score(rows, first, block, kernels, self._start, self._to_the_end, again)
                out.winners[tied] = self.link.winners(
                    again.votes.astype(self._precision), boundary.threshold
                )

        if 0 < rows.n_rows <= 8:  # Single requests skip the planning of blocks and threads.
            decide_block(0, rows.n_rows)
            return outcome
        row_bytes = 2 * kernels.model.n_features + 8 * self.voters.n_classes
        largest = min(_BLOCK_ROWS, max(_BLOCK_BYTES // row_bytes // TILE, 1) * TILE)
        share = boundary.checks[len(boundary.checks) // 2] / self.model.n_rounds
        n_threads = count_threads(
            n_jobs, int(rows.n_rows * share * self.model.n_trees // _THREAD_WORK)
        )
        run_blocks(decide_block, split_rows(rows.n_rows, largest, n_threads), n_threads)
        return outcome

    def _score(
        self,
        rows: Rows,
        first: int,
        X: NDArray[Any],
        kernels: BoostedKernels,
        start: Start,
        boundary: StopRule,
        out: Outcome,
    ) -> None:
        steps = kernels.choose_steps(X, boundary, missing=False)
        if steps and run_steps(kernels.model, steps, X, start, boundary, out, missing=False):
            return
        if self.intake.dialect == "sklearn":
            rows.check_values(X, first)
        if steps := steps and kernels.choose_steps(X, boundary, missing=True):
            run_steps(kernels.model, steps, X, start, boundary, out, missing=True)
        else:
            kernels.walk.run(X, start, boundary, out)

    def to_plain(self) -> dict[str, Any]:
        parts = {"link": vars(self.link), "intake": self.intake.to_plain()}
        return {"kind": "boosted", "trees": self.model.to_plain(), **parts}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "BoostedEngine":
        return cls(
            Boosted(**plain["trees"]), Link(**plain["link"]), Intake.from_plain(plain["intake"])
        )
