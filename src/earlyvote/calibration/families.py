"""Families of boundaries, from cautious to bold. A boundary is the lead needed at each check."""

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.traces import Traces

_LEVELS = 128
_PRICES = 80


def unlearned_family(
    asked: NDArray[np.float64], total: float, unit: float
) -> list[NDArray[np.float64]]:
    """Multiples of the spread of a lead in a tied vote. It needs no rows."""
    spread = np.sqrt(unit * asked * np.maximum(total - asked, 0) / total)
    return [multiple * spread for multiple in np.linspace(4, 0, 41)]


def learned_family(
    traces: Traces, checks: NDArray[np.int32], importance: NDArray[np.float64], budget: float
) -> list[NDArray[np.float64]]:
    """For each price of a changed label, in members, give margins that keep the total cost low.

    Each check's margin is set in turn, from the last, to the best for the rows that reach it. Each
    price starts from the margins of the one before, so the family grows bolder by small steps.
    """
    steps = np.maximum(traces.gaps.max(axis=1, keepdims=True), 1e-9) / _LEVELS
    levels = np.ceil(traces.gaps / steps).clip(0, _LEVELS).astype(np.uint8)
    chosen = np.full(len(levels), _LEVELS)
    family: list[NDArray[np.float64]] = []
    for price in np.geomspace(5 * checks[-1] / budget, 1, _PRICES):
        stops = levels > chosen[:, None]
        first_stop = np.where(stops.any(axis=0), stops.argmax(axis=0), len(levels))
        onward = np.full(levels.shape[1], float(checks[-1]))  # A row's cost if it goes on.
        for check in reversed(range(len(levels))):
            here = checks[check] + price * importance * traces.wrong[check]
            savings = np.bincount(
                levels[check], (onward - here) * (first_stop >= check), _LEVELS + 2
            )
            # By the level to be exceeded, from the highest: among equals, the most cautious.
            chosen[check] = _LEVELS - savings[:0:-1].cumsum().argmax()
            onward = np.where(levels[check] > chosen[check], here, onward)
        # A lead beyond any that was seen is no evidence, so the top level stays out of reach.
        margins = np.where(chosen < _LEVELS, chosen * steps[:, 0], np.inf)
        family = family or [margins]
        # One check changes at a time, so that testing can end close to the budget.
        for check in np.argsort(family[-1] < margins, kind="stable")[::-1]:
            if margins[check] != family[-1][check]:
                family.append(np.where(np.arange(len(margins)) == check, margins, family[-1]))
    return family
