"""Timing rivals fairly on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from tqdm import tqdm

Key = TypeVar("Key", bound=Hashable)
# A program to time whole. It takes the module that loads, the file and the number of columns.
FIRST_LABEL = "import {0}; {0}.load('{1}').predict([[0.0] * {2}])"


def median_seconds(
    calls: Mapping[Key, Callable[[], object]],
    rounds: int,
    label: str,
    turn: float = 0.15,
    rest: float = 0.1,
) -> dict[Key, float]:
    """Let the calls take turns, each for ``turn`` seconds or one call. Warm them up beforehand."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for key in tqdm([*calls] * rounds, desc=label, leave=False, disable=None):
        time.sleep(rest)  # The last one's idle threads may still be spinning.
        taken, end = [], time.perf_counter() + turn
        while (began := time.perf_counter()) < end or not taken:
            calls[key]()
            taken.append(time.perf_counter() - began)
        times[key].append(statistics.median(taken))
    return {key: statistics.median(taken) for key, taken in times.items()}
