"""The account alone, against exact fractions and against sequences that are chosen to break it."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from earlyvote.calibration.account import Account, Ledger, Tab, Toss

BUDGETS = st.sampled_from([0.001, 0.01, 0.05, 0.3])


def account_after(n_rows, budget=0.01, confidence=0.95, seed=0):
    account = Account(budget, confidence, np.random.default_rng(seed))
    account.close(Tab(n_rows))
    return account


def unseen_in(toss, settlement, is_wrong):
    """Mark the wrong early answers that a caller would return."""
    is_unseen = is_wrong.copy()
    is_unseen[toss.picked] = False
    for start, stop in settlement.overdrawn:
        is_unseen[start:stop] = False
    return is_unseen


def serve(account, is_wrong):
    tab, is_unseen = Tab(), np.zeros_like(is_wrong)
    if toss := account.toss(tab, len(is_wrong)):
        settlement = account.settle(toss, toss.picked[is_wrong[toss.picked]])
        is_unseen = unseen_in(toss, settlement, is_wrong)
    account.close(Tab(len(is_wrong)))
    return is_unseen


@given(st.floats(1e-5, 0.12), st.floats(0, 1e4))
def test_the_wealth_cannot_grow_in_expectation(theta, allowance):
    ledger = Ledger(theta, 0.01)
    rate = ledger.rate_for(allowance)
    factor = (1 - rate) * math.exp(theta) + rate * math.exp(-theta * ledger.charge(rate))
    assert 1 - 1e-9 < factor <= 1 + 1e-15


def test_the_figures_of_the_method():
    ledger = Ledger(0.01, 0.05)
    assert (round(ledger.balance), round(ledger.charge(0.02))) == (-300, 68)


@pytest.mark.parametrize("budget", [0.0001, 0.01, 0.1])
def test_the_opening_rows_are_in_inverse_proportion_to_the_budget(budget):
    account = account_after(0, budget)
    assert [account.is_open(Tab(int(changes / budget))) for changes in (68, 69)] == [False, True]


@given(BUDGETS, st.floats(0.5, 0.999))
def test_the_ledgers_share_the_risk(budget, confidence):
    ledgers = account_after(0, budget, confidence).ledgers
    risk = sum(math.exp(each.theta * each.balance) for each in ledgers)
    assert risk == pytest.approx(1 - confidence)
    assert risk <= 1 - confidence


@given(st.integers(0, 400), st.integers(1, 200), st.sets(st.integers(0, 299)))
def test_a_batch_settles_as_exact_fractions_do_row_by_row(eighths, charge_eighths, changed):
    budget, allowance, charge = Fraction(1, 16), Fraction(eighths, 8), Fraction(charge_eighths, 8)
    balance, caught, blocked = allowance, [], []
    for row in range(300):
        balance += budget
        if balance < 0:
            blocked.append(row)
        elif row in changed:
            balance -= charge
            caught.append(row)
    rows = np.array(sorted(changed), np.intp)
    toss = Toss(300, 0.5, rows, float(allowance), float(charge), 0, [])
    found = account_after(0, float(budget)).settle(toss, rows)
    assert found.caught == caught
    assert [row for span in found.overdrawn for row in range(*span)] == blocked


@pytest.mark.parametrize("n_rows", [1, 200, 5000])
def test_each_row_has_its_own_fair_coin(n_rows):
    account, counts, sizes = account_after(10_000), np.zeros(n_rows), []
    for _ in range(2000):
        toss = account.toss(Tab(), n_rows)
        account.settle(toss, toss.picked[:0])
        counts[toss.picked] += 1
        sizes.append(len(toss.picked))
    low, high = binom.interval(1 - 1e-3 / n_rows, 2000, toss.rate)
    assert low <= counts.min() <= counts.max() <= high
    assert np.var(sizes) == pytest.approx(n_rows * toss.rate * (1 - toss.rate), rel=0.2)


def test_a_pending_check_cannot_be_spent_by_another_call():
    account, pending = account_after(8000), []
    while toss := account.toss(Tab(), 50):
        pending.append(toss)
        assert len(pending) < 10
    for toss in pending:
        account.settle(toss, toss.picked[:0])
    assert account.ledgers[0].balance == account_after(8000).ledgers[0].balance
    assert account.is_open(Tab())


def test_only_its_own_call_can_spend_what_is_not_yet_returned():
    account = account_after(0)
    assert account.is_open(Tab(7000))
    assert not account.is_open(Tab())
    assert not account.is_open(Tab(6800))


@given(BUDGETS, st.integers(0, 2**32 - 1))
def test_no_order_of_calls_returns_an_answer_that_the_proof_does_not_cover(budget, seed):
    """Calls overlap, fail and finish in any order. The sums here follow the order of the tosses."""
    random, account = np.random.default_rng(seed), account_after(0, budget, seed=seed)
    debts = {ledger: Fraction(-ledger.balance) for ledger in account.ledgers}
    tosses, pending, n_returned, n_covered = [], [], 0, 0
    for _ in range(120):
        n_rows = int(random.choice([1, 3 / budget, 40 / budget]))
        if random.random() < 0.55:
            if (toss := account.toss(Tab(), n_rows)) is None:
                account.close(Tab(n_rows))
                n_returned += n_rows
                continue
            changed = toss.picked[random.random(len(toss.picked)) < random.choice([0, budget, 1])]
            caught = account_after(0, budget).settle(toss._replace(charges=[]), changed).caught
            assert len(caught) <= toss.n_reserved
            tosses.append((toss, changed, caught, list(account.ledgers)))
            pending.append(len(tosses) - 1)
        elif pending:
            toss, changed, caught, live = tosses[
                place := pending.pop(random.integers(len(pending)))
            ]
            if random.random() < 0.2:
                account.forfeit(toss)
                continue
            is_early = unseen_in(toss, account.settle(toss, changed), np.ones(toss.n_rows, bool))
            for row in np.flatnonzero(is_early)[[0, -1]].tolist() if is_early.any() else ():
                counts = [(t.rate, len(c)) for t, _, c, _ in tosses[:place]]
                counts.append((toss.rate, sum(each < row for each in caught)))
                bound = min(
                    debts[each] + sum(n * Fraction(each.charge(p)) for p, n in counts if n)
                    for each in live
                )
                assert bound <= Fraction(budget) * (n_returned + row + 1)
                n_covered += 1
            account.close(Tab(toss.n_rows))
            n_returned += toss.n_rows
    assert n_covered


@pytest.mark.parametrize("batch_rows", [40, 1000])
def test_wrong_answers_whenever_the_account_allows(batch_rows):
    """At a confidence of one half, the budget is broken often enough to count."""
    n_broken, spent = 0, []
    for seed in range(100):
        account = account_after(0, 0.05, 0.5, seed)
        batches = [serve(account, np.ones(batch_rows, bool)) for _ in range(8000 // batch_rows)]
        shares = np.concatenate(batches).cumsum() / np.arange(1, 8001)
        n_broken += shares.max() > 0.05
        spent.append(shares[-1])
    assert 0 < n_broken <= 50
    assert np.mean(spent) > 0.03


def test_savings_are_capped():
    account = account_after(10**9)
    assert serve(account, np.ones(10**5, bool)).sum() < 3000
