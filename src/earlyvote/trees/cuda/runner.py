"""A predictor's methods on a GPU: blocks of rows, and results where the rows came from."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from earlyvote.rules.engine import Engine
from earlyvote.rules.stop_rule import StopRule
from earlyvote.trees.cuda.count import Counter
from earlyvote.trees.cuda.device import Device, Shape, open_device
from earlyvote.trees.cuda.ensemble import Ensemble
from earlyvote.trees.cuda.moves import divide, take
from earlyvote.trees.cuda.rows import DeviceRows, HostRows, Reading
from earlyvote.trees.cuda.toolkit import require_gpu

# Large, so that the few rows open at a late check still fill the GPU. Cells stay below 2**32.
_BLOCK_BYTES = 1 << 30
_HOST_BLOCK_BYTES = 1 << 27  # Converting a block takes as much again of the host's memory.

Job = Callable[[Device, Counter, Any], list[Any]]
"""Gives a block's part of each result: a view, or an array on the host."""


class DeviceRunner:
    """It may be called from several threads, and for several GPUs."""

    def __init__(self, engine: Engine, boundary: StopRule, classes: NDArray[Any]) -> None:
        require_gpu()
        self._ensemble = Ensemble.from_plain(engine.to_plain())
        self._boundary, self._classes = boundary, classes
        self._counters: dict[tuple[int, type], Counter] = {}
        self._readings: dict[tuple[int, type], Reading] = {}
        kind = classes.dtype
        self._has_numbers = kind.kind in "fiub" and kind.itemsize <= 8 and kind.isnative

    def predict(self, X: Any, device: str | None) -> Any:
        def job(gpu: Device, counter: Counter, block: Any) -> list[Any]:
            return [self._label(gpu, counter.decide(gpu, block).winners)]

        return self._run(X, device, job, [((), self._classes.dtype)], has_labels=True)[0]

    def decide(self, X: Any, device: str | None) -> tuple[Any, ...]:
        """Give the labels, the members asked, the votes and the class indices."""
        link = self._ensemble.link

        def job(gpu: Device, counter: Counter, block: Any) -> list[Any]:
            winners, n_members, tallies, *_ = counter.decide(gpu, block)
            votes = divide(gpu, tallies, 1.0 if link is None else link.divisor)
            return [self._label(gpu, winners), n_members, votes, winners]

        counts, votes = ((), np.int64), ((len(self._classes),), np.float64)
        kinds: list[tuple[Shape, DTypeLike]] = [((), self._classes.dtype), counts, votes, counts]
        return tuple(self._run(X, device, job, kinds, has_labels=True))

    def predict_proba(self, X: Any, device: str | None) -> Any:
        ensemble, link = self._ensemble, self._ensemble.link

        def job(gpu: Device, counter: Counter, block: Any) -> list[Any]:
            sums = counter.sum_all(gpu, block)
            if link is None:
                return [divide(gpu, sums, len(ensemble.members))]
            # The libraries use the C library's exponential, and a GPU's differs in the last bit.
            return [np.ascontiguousarray(link.probabilities(gpu.download(sums)))]

        dtype = np.float64 if link is None else link.probabilities(ensemble.initial[None]).dtype
        return self._run(X, device, job, [((ensemble.n_classes,), dtype)], has_labels=False)[0]

    def _label(self, gpu: Device, winners: Any) -> Any:
        if self._has_numbers:
            return take(gpu, gpu.upload(self._classes), winners)
        return self._classes.take(gpu.download(winners))

    def _run(
        self,
        X: Any,
        name: str | None,
        job: Job,
        kinds: list[tuple[Shape, DTypeLike]],
        has_labels: bool,
    ) -> list[Any]:
        """Fill one result of each kind, which is a row's shape and type. Labels come first."""
        ensemble = self._ensemble
        with open_device(X, name) as (gpu, view):
            rows: HostRows | DeviceRows
            if view is None:
                rows, budget = HostRows(X, ensemble, gpu), _HOST_BLOCK_BYTES
            else:
                rows, budget = DeviceRows(view, ensemble, gpu, self._readings), _BLOCK_BYTES
            if (key := (gpu.number, rows.dtype)) not in self._counters:
                self._counters[key] = Counter(ensemble, self._boundary, rows.dtype, gpu)

            results = []
            for place, (shape, dtype) in enumerate(kinds):
                is_text = has_labels and place == 0 and not self._has_numbers
                allocate: Any = np.empty if view is None or is_text else gpu.allocate
                results.append(allocate((rows.n_rows, *shape), dtype))
            row_bytes = np.dtype(rows.dtype).itemsize * rows.width + 16 * ensemble.n_classes + 32
            step = max(budget // row_bytes, 1)
            for start in range(0, rows.n_rows, step):
                stop = min(start + step, rows.n_rows)
                parts = job(gpu, self._counters[key], rows.block(start, stop))
                for result, part in zip(results, parts, strict=True):
                    _store(gpu, result, start, stop, part)
                gpu.stream.synchronize()  # The parts are about to be freed.
            return results


def _store(gpu: Device, result: Any, start: int, stop: int, part: Any) -> None:
    if isinstance(result, np.ndarray):
        result[start:stop] = part if isinstance(part, np.ndarray) else gpu.download(part)
    else:
        gpu.view(result)[start:stop].copy_to_device(part, stream=gpu.stream)
