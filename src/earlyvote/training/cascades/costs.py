"""What each stage of a cascade costs per row."""

import contextlib
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.items import count_items, pick_items
from earlyvote.support.aliases import RowsLike
from earlyvote.support.jit.background import waiting_for_kernels

_ROWS, _REPEATS, _ENOUGH_SECONDS = 2000, 5, 0.5
_REMEMBERED = 64
_measured: dict[Hashable, NDArray[np.float64]] = {}


def are_valid_costs(costs: NDArray[np.float64]) -> bool:
    """An early stage may be free. The last may not, since costs are given as shares of it."""
    return bool(((costs >= 0) & (costs < np.inf)).all() and costs[-1] > 0)


def check_costs(costs: object, n_stages: int) -> NDArray[np.float64]:
    checked = np.empty(0)
    with contextlib.suppress(TypeError, ValueError):
        checked = np.array(costs, np.float64)
    if checked.shape != (n_stages,) or not are_valid_costs(checked):
        raise ValueError(
            f"costs must be {n_stages} numbers, one for each stage, in any one unit: none "
            f"negative, and the last above zero; got {costs!r}."
        )
    return checked


def measure_costs(
    calls: Sequence[Callable[[RowsLike], object]], X: RowsLike, key: Hashable
) -> NDArray[np.float64]:
    """Return the seconds per row of each call.

    Timings vary, so they are cached by ``key``. A repeated fit then chooses the same thresholds.
    """
    if (costs := _measured.get(key)) is None:
        n_rows = count_items(X)
        sample = pick_items(X, np.arange(0, n_rows, -(-n_rows // _ROWS)))
        costs = np.array([_seconds(call, sample) for call in calls]) / count_items(sample)
        if len(_measured) >= _REMEMBERED:
            _measured.clear()
        _measured[key] = costs
    return costs.copy()


@waiting_for_kernels()
def _seconds(call: Callable[[RowsLike], object], sample: RowsLike) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS):
        began = time.perf_counter()
        call(sample)
        times.append(time.perf_counter() - began)
    return max(float(np.median(times[1:])), 1e-9)  # The first call is a warm-up.
