"""The engine for members that run their own code, with one Python call per member and batch.

Each member is asked only about the rows that are still *open*, that is, not yet settled.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.clean import clean_for_estimators
from earlyvote.inputs.items import count_items, pick_items, read_items, read_table
from earlyvote.model.members.member import Ballots, Member, is_module
from earlyvote.model.rules.stop_rule import NEAR_TIE, StopRule
from earlyvote.model.scorers.members import MemberScorer
from earlyvote.runtime.engine import BreakTies, Engine
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.voting import run_vote
from earlyvote.support.aliases import RowsLike
from earlyvote.support.threads import count_threads, run_blocks, split_rows

_BATCH_ROWS = 8192
# A block has several batches, so that the few rows still open at a late check share one call.
_BLOCK_BATCHES = 8
_THREAD_ROWS = 256
_STACK_CELLS = 1 << 22


class MembersEngine(Engine):
    def __init__(self, scorer: MemberScorer) -> None:
        super().__init__(scorer)
        self.ensemble = ensemble = scorer.ensemble
        self.schema, self._learned_columns = scorer.schema, scorer.learned_columns
        self._weights = ensemble.describe().rule_weights
        self._ballots = Ballots(ensemble.labels, ensemble.soft, ensemble.outputs)
        self._batch_size = ensemble.batch_size or _BATCH_ROWS
        self._has_modules = any(is_module(member.model) for member in ensemble.members)

    def decide(
        self,
        X: RowsLike,
        rule: StopRule,
        break_ties: BreakTies,
        n_jobs: int | None,
        with_scores: bool,
    ) -> Outcome:
        X, n_classes = self._read(X), self.n_scores
        outcome = Outcome.empty(count_items(X), n_classes, with_scores)

        def decide_block(start: int, stop: int) -> None:
            block, out = pick_items(X, np.arange(start, stop)), outcome.part(start, stop)
            with self._member_context(block):
                run_vote(
                    partial(self._add_votes, block),
                    n_classes,
                    rule.arrays,
                    rule.refinement(n_classes),
                    out,
                )
                if len(tied := out.rows_with(NEAR_TIE)):
                    full_vote = self._full_vote(block, tied)
                    out.verdicts[tied] = break_ties(full_vote)

        self._run(decide_block, len(outcome.verdicts), n_jobs)
        return outcome

    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        X = self._read(X)
        shares = np.empty((count_items(X), self.n_scores))

        def fill_block(start: int, stop: int) -> None:
            block = pick_items(X, np.arange(start, stop))
            with self._member_context(block):
                shares[start:stop] = self._full_vote(block, np.arange(stop - start))

        self._run(fill_block, len(shares), n_jobs)
        return shares

    def averages_in_float32(self, X: RowsLike) -> bool:
        ensemble, X = self.ensemble, self._read(X)
        if ensemble.bagged or not ensemble.soft or ensemble.weights is not None:
            return False
        first_row = pick_items(X, np.arange(1))
        with self._member_context(first_row):
            return all(self._votes(m, first_row).dtype == np.float32 for m in ensemble.members)

    def mean_decisions(self, X: RowsLike) -> NDArray[Any]:
        X, members = self._read(X), self.ensemble.members
        decisions = (member.ask(X, "decision_function") for member in members)
        return np.asarray(sum(decisions) / len(members))

    def _read(self, X: RowsLike) -> Any:
        if (schema := self.schema) is None:
            return clean_for_estimators(read_items(X), self._learned_columns)
        if self.ensemble.bagged:  # Each member takes some columns of one array.
            return read_table(X, schema, keep_frames=False)
        return read_table(clean_for_estimators(X, self._learned_columns), schema, keep_frames=True)

    def _run(self, work: Callable[[int, int], None], n_rows: int, n_jobs: int | None) -> None:
        n_threads = count_threads(n_jobs, n_rows // _THREAD_ROWS)
        run_blocks(
            work, split_rows(n_rows, _BLOCK_BATCHES * self._batch_size, n_threads), n_threads
        )

    @contextlib.contextmanager
    def _member_context(self, block: RowsLike) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._has_modules:
                from earlyvote.runtime.members.modules import evaluating

                models = (member.model for member in self.ensemble.members)
                stack.enter_context(evaluating(filter(is_module, models)))
            if self.ensemble.plain and _is_finite(block):
                from sklearn import config_context

                # Check for NaN and infinity once here, instead of in every member.
                stack.enter_context(config_context(assume_finite=True))
            yield

    def _votes(self, member: Member, batch: RowsLike) -> NDArray[Any]:
        if self._has_modules and is_module(member.model):
            from earlyvote.runtime.members.modules import ask_on_host

            return self._ballots.read(member, ask_on_host(member, batch), count_items(batch))
        return self._ballots.read(member, member.ask(batch), count_items(batch))

    def _batch(self, block: RowsLike, rows: NDArray[np.intp]) -> RowsLike:
        batch = pick_items(block, rows)
        # scikit-learn's bagging gives its members arrays in column order, which suits many of them.
        is_bagged = self.ensemble.bagged and type(batch) is np.ndarray
        return np.asfortranarray(batch) if is_bagged else batch

    def _add_votes(
        self,
        block: RowsLike,
        members: NDArray[np.int32],
        rows: NDArray[np.intp],
        tallies: NDArray[np.float64],
    ) -> None:
        weights = self._weights
        for start in range(0, len(rows), self._batch_size):
            part = rows[start : start + self._batch_size]
            batch = self._batch(block, part)
            for index in members.tolist():
                votes = self._votes(self.ensemble.members[index], batch)
                weight = 1.0 if weights is None else weights[index]
                if votes.ndim == 1:
                    tallies[part, votes] += weight
                else:
                    tallies[part] += votes * weight

    def _full_vote(self, block: RowsLike, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """Combine all members with the original's arithmetic, so that ties break the same way."""
        ensemble, n_classes = self.ensemble, self.n_scores
        size = min(self._batch_size, max(_STACK_CELLS // (len(ensemble.members) * n_classes), 1))
        scores = np.empty((len(rows), n_classes))
        for start in range(0, len(rows), size):
            batch = self._batch(block, rows[start : start + size])
            votes = (self._votes(member, batch) for member in ensemble.members)
            stack = np.asarray(
                [v[:, None] == np.arange(n_classes) if v.ndim == 1 else v for v in votes],
                np.float64 if ensemble.bagged or not ensemble.soft else None,
            )
            if ensemble.soft:
                scores[start : start + size] = np.average(stack, axis=0, weights=ensemble.weights)
            else:
                weights = 1.0 if ensemble.weights is None else ensemble.weights[:, None, None]
                scores[start : start + size] = (stack * weights).sum(axis=0)
        return scores


def _is_finite(block: object) -> bool:
    """Whether the block is a numeric array whose values stay finite even in float32."""
    if not isinstance(block, np.ndarray) or block.dtype.kind not in "fiub":
        return False
    return bool(-3e38 < float(block.min()) <= float(block.max()) < 3e38)
