"""A predictor's methods for rows that are on a GPU, whose results stay there."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from earlyvote.heads.classes import ClassHead
from earlyvote.rules.stop_rule import StopRule
from earlyvote.trees.cuda.device import Device, Shape, find_device, open_device
from earlyvote.trees.cuda.kernel import CudaKernel
from earlyvote.trees.cuda.moves import divide, put, take, take_rows
from earlyvote.trees.cuda.rows import DeviceRows, DeviceSchema
from earlyvote.trees.cuda.stage import Standing
from earlyvote.trees.cuda.toolkit import require_gpu
from earlyvote.trees.engine import TreeEngine

# Large, so that the few rows open at a late check still fill the GPU. Cells stay below 2**32.
_BLOCK_BYTES = 1 << 30


class _Result(NamedTuple):
    """One array to fill. ``of_block`` gives a block's part: a view, or an array on the host."""

    row_shape: Shape
    dtype: DTypeLike
    of_block: Callable[[Device, Standing], Any]
    on_host: bool = False


class DeviceRunner:
    """It may be called from several threads, and for several GPUs."""

    def __init__(self, engine: TreeEngine, head: ClassHead) -> None:
        require_gpu()
        self._engine, self._head = engine, head
        self._kernels: dict[int, CudaKernel] = {}
        self._host_engines: dict[int, TreeEngine] = {}
        self._schemas: dict[tuple[int, type], DeviceSchema] = {}

    def engine_for(self, name: str) -> TreeEngine:
        """Give the engine for rows on the host: the usual one, with the GPU as its one kernel."""
        if (number := find_device(name)) not in self._host_engines:
            schema, trees = self._engine.schema, self._engine.trees
            self._host_engines[number] = TreeEngine(
                schema, trees, lambda t: [CudaKernel(t, number)]
            )
        return self._host_engines[number]

    def predict(self, X: Any, rule: StopRule, name: str | None) -> Any:
        return self._run(X, rule, name, [self._labels()])[0]

    def decide(self, X: Any, rule: StopRule, name: str | None) -> list[Any]:
        """Give the labels, the members asked, the votes and the class indices."""
        n_classes, divisor = len(self._head.classes), self._head.vote_divisor
        results = [
            self._labels(),
            _Result((), np.int64, lambda _, standing: standing.n_members),
            _Result((n_classes,), float, lambda gpu, s: divide(gpu, s.tallies, divisor, n_classes)),
            _Result((), np.int64, lambda _, standing: standing.verdicts),
        ]
        return self._run(X, rule, name, results)

    def predict_proba(self, X: Any, name: str | None) -> Any:
        head, trees = self._head, self._engine.trees

        def of_block(gpu: Device, standing: Standing) -> Any:
            if trees.are_votes:
                return divide(gpu, standing.tallies, trees.n_members, trees.n_scores)
            # The libraries use the C library's exponential, and a GPU's differs in the last bit.
            return np.ascontiguousarray(head.probabilities(gpu.download(standing.tallies)))

        result = _Result((len(head.classes),), head.precision, of_block)
        return self._run(X, None, name, [result])[0]

    def _labels(self) -> _Result:
        classes = self._head.classes
        if classes.dtype.kind in "fiub" and classes.itemsize <= 8 and classes.dtype.isnative:
            return _Result(
                (), classes.dtype, lambda gpu, s: take(gpu, gpu.upload(classes), s.verdicts)
            )
        return _Result(
            (), classes.dtype, lambda gpu, s: classes.take(gpu.download(s.verdicts)), True
        )

    def _run(
        self, X: Any, rule: StopRule | None, name: str | None, results: Sequence[_Result]
    ) -> list[Any]:
        engine = self._engine
        with open_device(X, name) as (gpu, view):
            if gpu.number not in self._kernels:
                self._kernels[gpu.number] = CudaKernel(engine.trees, gpu.number)
            kernel = self._kernels[gpu.number]
            rows = DeviceRows(view, engine.schema, kernel.used, gpu, self._schemas)
            arrays = [
                (np.empty if r.on_host else gpu.allocate)((rows.n_rows, *r.row_shape), r.dtype)
                for r in results
            ]
            row_bytes = np.dtype(rows.precision).itemsize * rows.width + 16 * engine.n_scores + 48
            step = max(_BLOCK_BYTES // row_bytes, 1)
            for start in range(0, rows.n_rows, step):
                stop = min(start + step, rows.n_rows)
                block = rows.block(start, stop)
                standing, tied = kernel.count(gpu, block, engine.job(rule, rows.precision))
                if len(tied):  # As the engine does, but without a copy of all rows to the host.
                    no_rule = engine.job(None, rows.precision)
                    full = kernel.count(gpu, take_rows(gpu, block, tied), no_rule)[0].tallies
                    winners = self._head.winners(gpu.download(full)).astype(np.int64)
                    put(gpu, standing.verdicts, tied, gpu.upload(winners))
                parts = [result.of_block(gpu, standing) for result in results]
                for array, part in zip(arrays, parts, strict=True):
                    if isinstance(array, np.ndarray):
                        array[start:stop] = part
                    else:
                        gpu.view(array)[start:stop].copy_to_device(part, stream=gpu.stream)
                gpu.stream.synchronize()  # The parts are about to be freed.
            return arrays
