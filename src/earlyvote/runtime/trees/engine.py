"""Running trees on a user's rows: blocks, threads, missing values and near ties."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.inputs.read import read_rows
from earlyvote.inputs.rows import ComputedRows, Rows
from earlyvote.inputs.sparse import Compressed, Entries, SparseRows, UsedColumns
from earlyvote.model.rules.stop_rule import NEAR_TIE, RuleArrays, StopRule
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.runtime.engine import BreakTies, DirectCall, Engine
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.direct import PreparedCalls
from earlyvote.runtime.trees.kernels.choice import Block, KernelSet, MakeKernels, cpu_kernels
from earlyvote.runtime.trees.kernels.kernel import Job, OneCall, Values
from earlyvote.runtime.trees.offsets import read_offsets
from earlyvote.runtime.trees.prefixes import FEWEST_ROWS, choose_prefixes
from earlyvote.support.aliases import RowsLike
from earlyvote.support.memo import Memo
from earlyvote.support.threads import count_threads, run_blocks, split_rows

_THREAD_NANOSECONDS = 100_000  # The work that a thread must have to be worth waking.
# Below this, a direct call on one thread beats splitting the rows between two threads.
_DIRECT_NANOSECONDS = 4 * _THREAD_NANOSECONDS
_UNPLANNED_ROWS = 8
_DIRECT_ROWS = range(16, 1025)  # The range in which `DirectCall.most_rows` is chosen.
_DIRECT_CELLS = 1 << 16
_PREFIX_ROWS = 1 << 15  # A block is large, so that the rows which a prefix leaves still fill tiles.


class TreeEngine(Engine):
    """Runs forests and boosted trees alike. It deals in scores and class indices, not labels."""

    scorer: TreeScorer

    def __init__(self, scorer: TreeScorer, make_kernels: MakeKernels = cpu_kernels) -> None:
        super().__init__(scorer)
        self.schema, self.trees, self._make_kernels = scorer.schema, scorer.trees, make_kernels
        self.kernels = KernelSet(self.trees, make_kernels)
        self._every_member = RuleArrays.asking(0, self.n_members)
        self._prefixes = Memo(partial(choose_prefixes, self.kernels, make_kernels))

    @cached_property
    def _sparse(self) -> tuple[KernelSet, UsedColumns]:
        """Sparse rows are read over just the columns that the trees use."""
        narrow, used = self.trees.on_used_columns()
        return KernelSet(narrow, self._make_kernels), UsedColumns(used)

    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        rows = read_rows(X, self.schema)
        return self._run(rows, self.job(None, rows.precision), None, n_jobs, True).scores

    def offset_scores(
        self, X: RowsLike, base_margin: ArrayLike, unit: float, n_jobs: int | None
    ) -> NDArray[np.float64]:
        if self.trees.are_alike:
            return super().offset_scores(X, base_margin, unit, n_jobs)
        if self.trees.offsets == "refused":
            raise ValueError(
                f"With dart, {self.schema.owner} adds base_margin again for every tree, which is "
                "not reproduced. Accelerate its get_booster(), which adds it once."
            )
        rows = read_rows(X, self.schema)
        offsets = read_offsets(base_margin, rows.n_rows, self.n_scores, self.trees.values.dtype)
        job = self.job(None, rows.precision)
        if self.trees.offsets == "replace the intercept":
            return self._run(rows, job._replace(start=offsets), None, n_jobs, True).scores
        return self._run(rows, job, None, n_jobs, True).scores + offsets * unit

    def decide(
        self,
        X: RowsLike,
        rule: StopRule,
        break_ties: BreakTies,
        n_jobs: int | None,
        with_scores: bool,
    ) -> Outcome:
        rows = read_rows(X, self.schema)
        job = self.job(rule, rows.precision)
        is_large = rows.n_rows >= FEWEST_ROWS
        if not (isinstance(rows, ComputedRows) and is_large and (prefixes := self._prefixes[rule])):
            return self._run(rows, job, break_ties, n_jobs, with_scores)
        outcome = Outcome.empty(rows.n_rows, self.n_scores, with_scores)

        def run_block(start: int, stop: int) -> None:
            held, out = rows.take(slice(start, stop)), outcome.part(start, stop)
            left = np.arange(stop - start)
            for kernels, own_rule, columns in prefixes:
                read, own_job = held.on_columns(columns), self.job(own_rule, rows.precision)
                out.put(left, found := self._run(read, own_job, None, 1, with_scores, kernels))
                if len(still_open := found.rows_with(NEAR_TIE)) == 0:
                    return
                held, left = held.take(still_open), left[still_open]
            out.put(left, self._run(held, job, break_ties, 1, with_scores))

        n_threads = count_threads(n_jobs, rows.n_rows // FEWEST_ROWS)
        run_blocks(run_block, split_rows(rows.n_rows, _PREFIX_ROWS, n_threads), n_threads)
        return outcome

    def job(self, rule: StopRule | None, precision: type) -> Job:
        return Job(self._every_member if rule is None else rule.arrays, rule, precision)

    def _run(
        self,
        rows: Rows,
        job: Job,
        break_ties: BreakTies | None,
        n_jobs: int | None,
        with_scores: bool,
        prefix: KernelSet | None = None,
    ) -> Outcome:
        outcome = Outcome.empty(rows.n_rows, self.n_scores, with_scores)
        kernels = prefix or self.kernels_for(rows)

        def run_block(start: int, stop: int) -> None:
            part, out = job.for_rows(slice(start, stop)), outcome.part(start, stop)
            X = self.read_block(rows, start, stop)
            part = self.run_checked(kernels, rows, X, start, part, out)
            if break_ties is not None and len(tied := out.rows_with(NEAR_TIE)):
                # Rounding decides these, so repeat the original's own sums and its last steps.
                again = Outcome.empty(len(tied), self.n_scores, with_scores=True)
                full = part.for_rows(tied)._replace(arrays=self._every_member, rule=None)
                kernels.run(X[tied], full, again)
                out.verdicts[tied] = break_ties(again.scores)

        if rows.n_rows > _UNPLANNED_ROWS:
            run_blocks(run_block, *self._plan_blocks(rows, job, kernels, n_jobs))
        elif rows.n_rows:
            run_block(0, rows.n_rows)
        return outcome

    def kernels_for(self, rows: Rows) -> KernelSet:
        return self._sparse[0] if isinstance(rows, SparseRows) else self.kernels

    def read_block(self, rows: Rows, start: int, stop: int) -> Block:
        if isinstance(rows, SparseRows):
            return rows.entries(start, stop, self._sparse[1])
        return rows.block(start, stop)

    @staticmethod
    def run_checked(
        kernels: KernelSet, rows: Rows, X: Block, start: int, job: Job, out: Outcome
    ) -> Job:
        """Fill ``out`` for a block that begins at row ``start``.

        Return the job that was run, which allows for NaN if the block turned out to hold any.
        """
        if not kernels.run(X, job, out):  # The kernel met NaN or infinity, so check the values.
            if not isinstance(X, Entries):
                rows.check_values(X, start)
            job = job._replace(values=Values.ANY if rows.may_hold_infinity else Values.NAN)
            kernels.run(X, job, out)
        return job

    def _plan_blocks(
        self, rows: Rows, job: Job, kernels: KernelSet, n_jobs: int | None
    ) -> tuple[list[tuple[int, int]], int]:
        """Return the blocks, and the number of threads that should share them."""
        cost, cheapest = kernels.estimate(rows.n_rows, job)
        sizes, row_bytes = cheapest.block_rows, 4 * rows.schema.n_columns
        if isinstance(rows, SparseRows):
            row_bytes = 8 * rows.row_entries
        fitting = rows.block_bytes // (row_bytes + 8 * self.n_scores) // sizes.step * sizes.step
        n_threads = count_threads(n_jobs, int(cost // _THREAD_NANOSECONDS))
        largest = min(max(fitting, sizes.start), sizes.stop)
        return split_rows(rows.n_rows, largest, n_threads), n_threads

    def direct_call(self, rule: StopRule | None) -> DirectCall | None:
        job, conventions = self.job(rule, np.float32), self.schema.conventions
        if conventions.allow_nan and conventions.allow_infinity:  # No value is refused.
            job = job._replace(values=Values.ANY)
        if not isinstance(self.kernels.walk(job), OneCall):  # As on a GPU.
            return None
        most_rows = _DIRECT_ROWS.start
        while 2 * most_rows in _DIRECT_ROWS:  # Until a batch kernel or a thread is quicker.
            cost, cheapest = self.kernels.estimate(2 * most_rows, job)
            if cost > _DIRECT_NANOSECONDS or not isinstance(cheapest, OneCall):
                break
            most_rows *= 2
        most_rows = min(most_rows, max(_DIRECT_CELLS // self.schema.n_columns, 1))
        return DirectCall(most_rows, PreparedCalls(self.kernels, job, most_rows).run)

    def running_scores(
        self, X: RowsLike, rule: StopRule, n_jobs: int | None
    ) -> Iterator[NDArray[np.float64]]:
        if self.trees.are_votes:
            return super().running_scores(X, rule, n_jobs)
        return self.partial_sums(X, rule.checks[:-1], n_jobs)

    def partial_sums(
        self, X: RowsLike, checks: NDArray[np.int32], n_jobs: int | None
    ) -> Iterator[NDArray[np.float64]]:
        """Yield the raw scores at each check. Each continues the last, so it rounds the same."""
        rows, asked, scores = read_rows(X, self.schema), 0, None
        for check in checks.tolist():
            job = Job(RuleArrays.asking(asked, check), None, rows.precision, start=scores)
            asked, scores = check, self._run(rows, job, None, n_jobs, True).scores
            yield scores

    def warm(self, rule: StopRule | None) -> None:
        (sparse, used), schema = self._sparse, self.schema
        for precision in {schema.precision_of(np.dtype(given)) for given in ("f4", "f8")}:
            row: NDArray[Any] = np.zeros((1, schema.n_columns), precision)
            row.flags.writeable = False
            no_entries = Compressed(np.zeros(2, np.intp), np.empty(0, np.int32), row[0, :0].copy())
            for job in (self.job(rule, precision), self.job(None, precision)):
                self.kernels.warm(row, job)
                sparse.warm(Entries(no_entries, np.zeros(len(used.used), precision)), job)

    def on_last_score(self) -> "TreeEngine | None":
        if (scorer := self.scorer.on_last_score()) is None:
            return None
        return self if scorer is self.scorer else TreeEngine(scorer, self._make_kernels)
