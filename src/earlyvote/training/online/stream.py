"""One stream of rows: its account, its buffer and its refits, for any kind of early answer."""

import threading
import warnings
from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.account import Account, Tab, Toss
from earlyvote.calibration.budget import Budget
from earlyvote.calibration.online_status import OnlineStatus, Tally
from earlyvote.inputs.items import count_items, pick_items
from earlyvote.inputs.joining import join_results
from earlyvote.inputs.numbers import sampled
from earlyvote.support.aliases import Random
from earlyvote.training.online.buffer import Buffer, Piece, as_examples
from earlyvote.training.online.learner import PASSED_ON, Answers, Fit, Learner
from earlyvote.training.online.schedule import Schedule

_AIM = 0.75
"""A fit is tested at this share of the budget, since a catch is charged more than it stands for."""
_BUFFER_ROWS, _BUFFER_PERIODS = 60_000, 4
_BATCH_ROWS = 1 << 16  # A larger call is cut into batches, so that a new fit can take over.

Steps: TypeAlias = Generator[Any, Answers, Answers]
"""Yields rows and their positions, is sent the original's answers, and returns a batch's answers.

The same steps thus serve a blocking call and an awaited one.
"""


class Served(NamedTuple):
    answers: Answers
    asked: list[NDArray[np.intp]]
    """The positions of the rows that the original answered."""


@dataclass(slots=True)
class _Call:
    tab: Tab
    tally: Tally
    n_jobs: int | None
    with_details: bool
    asked: list[NDArray[np.intp]]


class Stream:
    """Its methods may be called from several threads at once.

    With ``random``, the coins and the fits are seeded, and a refit happens in the call that reaches
    a fixed count of rows. Without it, the coins are private, and refits run on a background thread.
    """

    def __init__(
        self, learner: Learner, budget: Budget, fit: Fit | None, random: Random | None
    ) -> None:
        self.learner, self.budget, self._is_seeded = learner, budget, random is not None
        self.fit = fit
        """The latest fit. After a shift it is kept, but not used until the next one."""
        self._active = fit
        # ``random`` is a Generator or a RandomState, and both have ``bytes``.
        seed = None if random is None else int.from_bytes(random.bytes(16), "little")
        coins, self._fit_seeds = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(2))
        self._account = Account(budget.disagreement, budget.confidence, coins, learner.least_rate)
        self._aim = budget._replace(disagreement=_AIM * budget.disagreement)
        self._schedule = Schedule(budget.disagreement, self._aim.disagreement, fit is not None)
        self._buffer = Buffer(max(_BUFFER_ROWS, _BUFFER_PERIODS * self._schedule.period))
        self._classes = learner.model.class_head.classes
        self._tally, self._n_fits = Tally(), 0
        self._given = np.zeros(len(self._classes), np.int64)
        self._lock, self._is_fitting, self._has_warned = threading.Lock(), False, False

    def status(self) -> OnlineStatus:
        with self._lock:
            return self._tally.status(self._account, self._classes, self._given, self._n_fits)

    def serve(self, X: Any, n_jobs: int | None, with_details: bool) -> Served:
        """Answer some rows, which `read_items` has read."""
        steps, answers = self._steps(X, n_jobs, with_details), None
        try:
            while not isinstance(step := steps.send(answers), Served):  # type: ignore[arg-type]
                with sampled(step[1]):
                    answers = self.learner.ask(step[0], n_jobs, with_details)
            return step
        finally:
            steps.close()

    async def serve_async(self, X: Any, n_jobs: int | None, with_details: bool) -> Served:
        """Like `serve`. Only the original is awaited, so a cancelled call earns nothing."""
        steps, answers = self._steps(X, n_jobs, with_details), None
        try:
            while not isinstance(step := steps.send(answers), Served):  # type: ignore[arg-type]
                with sampled(step[1]):
                    answers = await self.learner.ask_async(step[0], n_jobs, with_details)
            return step
        finally:
            steps.close()

    def _steps(
        self, X: Any, n_jobs: int | None, with_details: bool
    ) -> Generator[Any, Answers, None]:
        """Yield rows for the original with their positions, and in the end yield `Served`."""
        call, n_rows = _Call(Tab(), Tally(), n_jobs, with_details, []), count_items(X)
        parts, start = [], 0
        while start < n_rows:
            size = self._schedule.n_left if self._is_seeded else _BATCH_ROWS
            stop = min(start + max(size, 1), n_rows)
            batch = X if stop - start == n_rows else pick_items(X, np.arange(start, stop))
            parts.append((yield from self._batch(call, batch, start, stop - start)))
            call.tab.n_rows = stop
            self._review(stop - start)
            start = stop
        answers = join_results(parts) if parts else self._no_answers()
        given = np.bincount(answers[0], minlength=len(self._classes))
        with self._lock:
            self._account.close(call.tab)
            self._tally.add(call.tally)
            self._given += given
        yield Served(answers, call.asked)

    def _no_answers(self) -> Answers:
        return [np.empty(0, np.intp), np.empty(0, np.intp), np.empty((0, len(self._classes)))]

    def _batch(self, call: _Call, X: Any, start: int, n_rows: int) -> Steps:
        with self._lock:
            fit = self._active if self._account.is_open(call.tab) else None
        if fit is not None:
            with sampled(np.arange(start, start + n_rows)) if start else nullcontext():
                answers = fit.guess(X, call.n_jobs, call.with_details)
            is_early = None if self.learner.answers_every_row else answers[0] != PASSED_ON
            with self._lock:  # The early answers are fixed, and only now are the coins tossed.
                toss = self._account.toss(call.tab, n_rows, is_early)
            if toss is not None:
                return (yield from self._check(call, X, start, answers, is_early, toss))
        return (yield from self._ask(call, X, start, np.arange(n_rows), np.ones(n_rows, bool)))

    def _check(
        self,
        call: _Call,
        X: Any,
        start: int,
        answers: Answers,
        is_early: NDArray[np.bool_] | None,
        toss: Toss,
    ) -> Steps:
        """Replace the early answers that were picked, or that the account cannot pay for."""
        picked, n_passed = toss.picked, 0
        try:
            guesses, asked, is_sample = answers[0][picked], picked, np.ones(len(picked), bool)
            if is_early is not None:
                is_picked = np.zeros(toss.n_rows, bool)
                is_picked[picked] = True
                asked = np.flatnonzero(is_picked | ~is_early)
                is_sample, n_passed = is_picked[asked], int(np.count_nonzero(~is_early))
            if len(asked):
                _put(answers, asked, (yield from self._ask(call, X, start, asked, is_sample)))
            is_check = guesses != PASSED_ON
            changed = np.flatnonzero(is_check & (guesses != answers[0][picked]))
        except BaseException:  # The original failed, or the call was cancelled. It is re-raised.
            with self._lock:
                self._account.forfeit(toss)
            raise
        with self._lock:
            caught, overdrawn = self._account.settle(toss, picked[changed])
            self._schedule.observe(toss.n_rows, n_passed, len(picked), len(changed))
        call.tab.n_early += toss.n_rows - len(asked)
        call.tally.n_checks += int(np.count_nonzero(is_check))
        call.tally.n_caught += len(changed)
        for row in caught:
            early = guesses[picked.searchsorted(row)]
            call.tally.estimate(int(answers[0][row]), int(early), toss.rate)
        if overdrawn:
            rows = np.setdiff1d(np.concatenate([np.arange(*each) for each in overdrawn]), asked)
            if len(rows):
                is_sample = np.zeros(len(rows), bool)
                _put(answers, rows, (yield from self._ask(call, X, start, rows, is_sample)))
                call.tab.n_early -= len(rows)
        return answers

    def _ask(
        self, call: _Call, X: Any, start: int, rows: NDArray[np.intp], is_sample: NDArray[np.bool_]
    ) -> Steps:
        """Ask the original about some rows, and keep them to learn from."""
        X, first = pick_items(X, rows), max(len(rows) - self._buffer.room_for(X), 0)
        # The rows are copied first, since the original or the caller may modify them.
        kept = self.learner.copy_to_keep(pick_items(X, np.arange(first, len(rows))) if first else X)
        call.asked.append(positions := start + rows)
        answers = yield X, positions
        with self._lock:
            self._buffer.add(kept, answers[0][first:].copy(), is_sample[first:])
        return answers

    def _review(self, n_rows: int) -> None:
        with self._lock:
            due = self._schedule.advance(n_rows, self._active is not None, self._is_fitting)
            if due == "shift":
                # The original answers one period of rows, which gives the next fit a fresh sample.
                self._active = None
                self._buffer.restart_sample()
            if due != "refit" or not self._buffer.n_rows:
                return
            self._is_fitting = True
            job = *self._buffer.snapshot(), int(self._fit_seeds.integers(2**32))
        if self._is_seeded:
            self._refit(*job)
            return
        try:
            threading.Thread(target=self._refit, args=job, name="earlyvote-refit").start()
        except RuntimeError:  # The interpreter is closing, or may start no more threads.
            self._is_fitting = False

    def _refit(self, pieces: list[Piece], first_ticket: int, seed: int) -> None:
        try:
            examples, random = as_examples(pieces, first_ticket), np.random.RandomState(seed)
            fit = self.learner.fit(examples, self._aim, self.fit, random)
        except (TypeError, ValueError) as error:  # The original took rows that a fit cannot read.
            if not self._has_warned:
                self._has_warned = True
                text = f"No early answers could be learned from the latest rows: {error}"
                warnings.warn(text, stacklevel=1)
        else:
            with self._lock:
                self._n_fits += 1
                if fit is not None:
                    self.fit = self._active = fit
                    self._schedule.expect(fit.rule.disagreement, fit.passed)
        finally:
            self._is_fitting = False


def _put(answers: Answers, rows: NDArray[np.intp], others: Answers) -> None:
    for whole, part in zip(answers, others, strict=True):
        whole[rows] = part
