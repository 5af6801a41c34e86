"""Timing rivals fairly on a machine whose speed drifts."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from tqdm import tqdm

from earlyvote.support.jit.background import waiting_for_kernels

Key = TypeVar("Key", bound=Hashable)
_FAR_BEHIND = 2
# A program to time from its start. Fill in the loading module, the file and the column count.
FIRST_LABEL = "import {0}; {0}.load('{1}').predict([[0.0] * {2}])"


def one_by_one(predict: Callable, batches: Iterable) -> Callable[[], object]:
    """Return a call that predicts a different batch each time, so that its nodes are not cached."""
    waiting = itertools.cycle(batches)
    return lambda: predict(next(waiting))


@waiting_for_kernels()
def median_seconds(
    calls: Mapping[Key, Callable[[], object]],
    rounds: int,
    label: str,
    turn: float = 0.15,
    rest: float = 0.1,
    peers: Collection[Key] = (),
) -> dict[Key, float]:
    """Return each call's median seconds. Warm the calls up beforehand.

    The calls take turns, each for ``turn`` seconds or at least one call. Zero rounds return NaN,
    for a run that only fits and compiles. Any of the ``peers`` that is far behind the fastest of
    them gets no more turns.
    """
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for key in tqdm([*calls] * rounds, desc=label, leave=False, disable=None):
        fastest = min((min(times[peer]) for peer in peers if times.get(peer)), default=math.inf)
        if key in peers and times[key] and min(times[key]) > _FAR_BEHIND * fastest:
            continue
        time.sleep(rest)  # The previous call's idle threads may still be spinning.
        taken, end = [], time.perf_counter() + turn
        while (began := time.perf_counter()) < end or not taken:
            calls[key]()
            taken.append(time.perf_counter() - began)
        times[key].append(statistics.median(taken))
    return {key: statistics.median(taken or [math.nan]) for key, taken in times.items()}
