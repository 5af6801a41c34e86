"""When to refit. Nothing here affects the bound, only how many rows are answered early."""

import math
from typing import Literal

_CHANGES_PER_PERIOD, _LEAST_PERIOD, _LONGEST_PERIOD = 50, 1000, 100_000
_FACTOR, _EVIDENCE = 3.0, 7.0
"""A shift is a change in the rate of catches by this factor, with this log-likelihood ratio."""
_PASSED_FACTOR, _PASSED_MARGIN = 1.3, 0.05
_PERIODS_FOR_A_KEPT_FIT, _MOST_IDLE_PERIODS = 8, 16


class Schedule:
    """Reviews the stream after each `period` of rows. The caller must hold a lock.

    On steady data, it refits after 1, 2, 4, 8 and so on periods, so fitting takes an ever smaller
    share of the time. Two CUSUM tests watch the catches, and a third test watches the share of rows
    that are passed on. If one finds a shift, that sequence starts again.
    """

    def __init__(self, budget: float, aim: float, has_fit: bool) -> None:
        self.period = min(max(round(_CHANGES_PER_PERIOD / budget), _LEAST_PERIOD), _LONGEST_PERIOD)
        self.n_left = self.period
        """The rows until the next review."""
        self._aim, self._age, self._due = aim, 0, _PERIODS_FOR_A_KEPT_FIT if has_fit else 1
        self.expect(None, None)

    def expect(self, disagreement: float | None, passed: float | None) -> None:
        """Start to watch a new fit, which changed and passed on these shares of its test rows."""
        self._expected = disagreement or 0.0
        self._too_many = self._too_few = 0.0
        self._usual_passed = passed
        self._n_picked = self._n_changed = self._n_guessed = self._n_passed = 0

    def observe(self, n_rows: int, n_passed: int, n_picked: int, n_changed: int) -> None:
        """Count a batch that had early answers. ``n_changed`` is among the ``n_picked`` rows."""
        self._n_guessed += n_rows
        self._n_passed += n_passed
        self._n_picked += n_picked
        self._n_changed += n_changed

    def advance(
        self, n_rows: int, has_fit: bool, is_busy: bool
    ) -> Literal["refit", "shift"] | None:
        """Count any batch, and return what is due. Nothing is due while a fit ``is_busy``."""
        self.n_left -= n_rows
        if self.n_left > 0:
            return None
        n_periods, n_beyond = divmod(-self.n_left, self.period)
        self._age, self.n_left = self._age + n_periods + 1, self.period - n_beyond
        if is_busy:
            return None
        if has_fit and self._has_shifted():
            self._age, self._due, self.n_left = 0, 1, self.period
            return "shift"
        if not has_fit:
            self._due = min(self._due, self._age + _MOST_IDLE_PERIODS)
        if self._age < self._due:
            return None
        self._due = 2 * self._age
        return "refit"

    def _has_shifted(self) -> bool:
        caught, n_picked = self._n_changed * math.log(_FACTOR), self._n_picked
        self._too_many = max(self._too_many + caught - (_FACTOR - 1) * self._aim * n_picked, 0)
        self._too_few = max(
            self._too_few - caught + (1 - 1 / _FACTOR) * self._expected * n_picked, 0
        )
        self._n_picked = self._n_changed = 0
        has_moved = False
        if 2 * self._n_guessed >= self.period:
            passed = self._n_passed / self._n_guessed
            self._n_guessed = self._n_passed = 0
            if self._usual_passed is None:
                self._usual_passed = passed
            low, high = sorted((passed, self._usual_passed))
            has_moved = high > _PASSED_FACTOR * low + _PASSED_MARGIN
        return has_moved or max(self._too_many, self._too_few) > _EVIDENCE
