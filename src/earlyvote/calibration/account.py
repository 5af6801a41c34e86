"""The account that bounds the share of changed answers on any stream of rows.

Each early answer is *checked* against the original with probability p, by a coin that is tossed
after the answer is fixed. A checked row gets the original's answer. A *change* is an early answer
that differs from the original's. It is *caught* if it is checked, and *unseen* otherwise.

Fix θ > 0, and let b = (e^θ - 1)(1 - p) / p be below 1. Multiply a wealth by e^θ for each unseen
change, and by 1 - b for each caught one. The expected factor is 1 whatever the rows are, so by
Ville's inequality, with probability 1 - δ and at all times,

    unseen changes <= ln(1 / δ) / θ + the sum of -ln(1 - b) / θ over the caught changes.

A *ledger* starts in debt by the first term, earns the budget for each row that is answered, and is
charged one term of the sum for each catch. Rows are answered early only while a ledger is not
negative, so the unseen changes never exceed the budget's share of the rows so far.

A large θ has a small debt but needs many checks. So the account has three ledgers that share δ.
Each pays for every catch, and each batch relies on the one that needs the fewest checks.

The wealth is ordered as the coins are tossed, whatever order the checks finish in. So a batch
reserves the most that its checks could cost until they are settled, and keeps that charge if the
original fails. A call's earnings stay on its own `Tab` until its answers are returned.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_THETAS = 0.06, 0.012, 0.003
"""Each ledger's θ. Whatever the budget, they usually check 17%, 4% and 1% of the rows."""
_USUAL_STAKE, _RETIRING_STAKE = 0.3, 0.9  # Values of b.
_LEAST_CHARGE = 5.0  # However low the balance, about one row in six is checked at most.
_CAP_IN_CHARGES = 10  # Savings are capped, which limits the changes that one burst can have.
_BATCH_SHARE = 0.5  # A batch may spend this share of the balance. Other threads get the rest.
_CHARGES_IN_HAND = 3  # Check more rows, for a lower charge, if a batch cannot pay for this many.
_ROUNDING = 1 + 1e-9  # Debts and charges are rounded up by more than their floating-point error.
_FEW_ROWS = 256


class Ledger:
    """The balance for one θ, in units of changed answers."""

    def __init__(self, theta: float, risk: float) -> None:
        self.theta, self._growth = theta, math.expm1(theta)
        self.spent = -math.log(risk) / theta * _ROUNDING
        """The opening debt and all charges so far. It bounds the unseen changes."""
        self.balance, self.reserved = -self.spent, 0.0
        self.usual_charge = -math.log1p(-_USUAL_STAKE) / theta
        self.cap = _CAP_IN_CHARGES * self.usual_charge

    def stake(self, rate: float) -> float:
        """Return b, for rows that are checked with probability ``rate``."""
        return self._growth * (1 - rate) / rate

    def charge(self, rate: float) -> float:
        return -math.log1p(-self.stake(rate)) / self.theta * _ROUNDING

    def rate_for(self, allowance: float) -> float:
        """Return the share of rows to check, in a batch that may spend ``allowance``."""
        charge = min(max(allowance / _CHARGES_IN_HAND, _LEAST_CHARGE), self.usual_charge)
        return self._growth / (self._growth - math.expm1(-self.theta * charge))


@dataclass(slots=True)
class Tab:
    """The rows that one call has settled, but not yet returned. Only that call can spend on it."""

    n_rows: int = 0
    n_early: int = 0


class Toss(NamedTuple):
    """The coins of one batch, whose checks are pending."""

    n_rows: int
    rate: float
    """The probability with which each row was picked."""
    picked: NDArray[np.intp]
    """The ascending positions of the picked rows. Those that have an early answer are checks."""
    allowance: float
    """What the batch may spend beyond its own earnings, in the ledger that it relies on."""
    charge: float
    """The charge for a catch, in that ledger."""
    n_reserved: int
    """The most catches that the batch can be charged for."""
    charges: list[tuple[Ledger, float]]


class Settlement(NamedTuple):
    caught: list[int]
    """The positions of the changes that were charged for."""
    overdrawn: list[tuple[int, int]]
    """Ranges of positions in which the balance was negative, so that no early answer may stand."""


class Account:
    """Decides which early answers may be returned. The caller must hold a lock around each method.

    A call opens a `Tab`. For each of its batches, it fixes the early answers, calls `toss`, asks
    the original about the picked rows, and calls `settle`, or `forfeit` if the original failed. It
    calls `close` only if it returns its answers.
    """

    def __init__(
        self, budget: float, confidence: float, coins: np.random.Generator, least_rate: float = 0.0
    ) -> None:
        self.budget, self._coins, self._least_rate = budget, coins, least_rate
        risk = (1 - confidence) / len(_THETAS)
        self.ledgers = [Ledger(theta, risk) for theta in _THETAS]
        self.n_rows = self.n_early = 0

    def _free(self, ledger: Ledger, tab: Tab) -> float:
        return min(ledger.balance + self.budget * tab.n_rows, ledger.cap) - ledger.reserved

    def is_open(self, tab: Tab) -> bool:
        return any(self._free(ledger, tab) >= 0 for ledger in self.ledgers)

    def toss(self, tab: Tab, n_rows: int, is_early: NDArray[np.bool_] | None = None) -> Toss | None:
        """Pick the rows to check, or return None if every row must go to the original.

        ``is_early`` (n_rows,) marks the rows that have an early answer. None means that all do.
        """
        best: tuple[float, float, Ledger] | None = None
        for ledger in self.ledgers:
            if (allowance := _BATCH_SHARE * self._free(ledger, tab)) >= 0:
                rate = max(ledger.rate_for(allowance), self._least_rate)
                if best is None or rate <= best[0]:
                    best = rate, allowance, ledger
        if best is None:
            return None
        rate, allowance, relied_on = best
        # The inequality needs b < 1 on every row, so a ledger that is dropped never returns.
        self.ledgers = [each for each in self.ledgers if each.stake(rate) < _RETIRING_STAKE]
        picked, charge = self._pick(n_rows, rate), relied_on.charge(rate)
        n_checks = len(picked) if is_early is None else int(np.count_nonzero(is_early[picked]))
        # The last catch that the batch pays for may overdraw it.
        n_reserved = min(n_checks, int((allowance + self.budget * n_rows) * _ROUNDING / charge) + 1)
        charges = [(each, each.charge(rate)) for each in self.ledgers] if n_reserved else []
        for ledger, each in charges:
            ledger.reserved += n_reserved * each
        return Toss(n_rows, rate, picked, allowance, charge, n_reserved, charges)

    def _pick(self, n_rows: int, rate: float) -> NDArray[np.intp]:
        """Toss an independent coin for each row. For many rows, drawing the count is quicker."""
        if n_rows <= _FEW_ROWS:
            return (self._coins.random(n_rows) < rate).nonzero()[0]
        n_picked = self._coins.binomial(n_rows, rate)
        return np.sort(self._coins.choice(n_rows, n_picked, replace=False, shuffle=False))

    def settle(self, toss: Toss, changed: NDArray[np.intp]) -> Settlement:
        """Charge the catches in row order. ``changed`` holds the checks that found a change.

        A row in an overdraft goes to the original whatever its coin says, so it is not charged.
        """
        caught, overdrawn, index = list[int](), list[tuple[int, int]](), 0
        while index < len(changed):
            caught.append(row := int(changed[index]))
            # Row r may be answered early if the earnings of rows 0 to r cover this shortfall.
            shortfall = len(caught) * toss.charge - toss.allowance
            reopens = min(max(math.ceil(shortfall / self.budget) - 1, row + 1), toss.n_rows)
            if reopens > row + 1:
                overdrawn.append((row + 1, reopens))
            index = int(changed.searchsorted(reopens))
        self._pay(toss, len(caught))
        return Settlement(caught, overdrawn)

    def forfeit(self, toss: Toss) -> None:
        """Keep the reserved charges of a batch whose checks will never be known."""
        self._pay(toss, toss.n_reserved)

    @staticmethod
    def _pay(toss: Toss, n_caught: int) -> None:
        for ledger, charge in toss.charges:
            ledger.reserved = max(ledger.reserved - toss.n_reserved * charge, 0.0)
            ledger.balance -= n_caught * charge
            ledger.spent += n_caught * charge

    def close(self, tab: Tab) -> None:
        """Bank the earnings of a call that is about to return its answers."""
        self.n_rows += tab.n_rows
        self.n_early += tab.n_early
        for ledger in self.ledgers:
            ledger.balance = min(ledger.balance + self.budget * tab.n_rows, ledger.cap)

    @property
    def bound(self) -> float:
        """An upper bound on the share of the answers so far that were changed."""
        most = min(self.n_early, *(ledger.spent + ledger.reserved for ledger in self.ledgers))
        return min(most / max(self.n_rows, 1), self.budget)
