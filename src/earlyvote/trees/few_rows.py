"""The short path for a request of a few rows, on which checks and planning would take most time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import entry_point
from earlyvote.inputs.read import PlainRows
from earlyvote.inputs.schema import Schema
from earlyvote.rules.outcome import Outcome
from earlyvote.trees.kernels.choice import KernelSet
from earlyvote.trees.kernels.kernel import Job, Walk

_MOST_CELLS = 1 << 16


class FewRows:
    """Calls a walk directly, with arguments that were prepared once.

    Anything unusual, such as a near tie, gives None and goes the long way, where the errors are.
    """

    def __init__(self, schema: Schema, kernels: KernelSet, job: Job, most_rows: int) -> None:
        self._kernels, self._job, self._n_scores = kernels, job, kernels.trees.n_scores
        self._has_rule = job.rule is not None
        self._most_rows = min(most_rows, max(_MOST_CELLS // schema.n_columns, 1))
        self._reader = PlainRows(schema, self._most_rows)
        # By the size of a float: a prepared call for each thread that has been here at once.
        self._idle: dict[int, list[tuple[Any, Outcome, tuple[Any, ...]]]] = {4: [], 8: []}

    def answer(self, X: object) -> NDArray[Any] | None:
        """Give the verdicts (n_rows,) or, if the job has no rule, the scores (n_rows, n_scores)."""
        if (block := self._reader.read(X)) is None:
            return None
        idle = self._idle[block.itemsize]
        try:
            call = idle.pop()
        except IndexError:
            call = self._prepare(block)
        walk, (verdicts, n_members, scores), arguments = call
        result: NDArray[Any]
        if self._has_rule:
            result = verdicts = np.empty(len(block), np.intp)
        else:
            result = scores = np.empty((len(block), self._n_scores))
        unsettled = walk(block, verdicts, n_members, scores, *arguments)
        idle.append(call)
        return None if unsettled else result

    def _prepare(self, block: NDArray[Any]) -> tuple[Any, Outcome, tuple[Any, ...]]:
        job = self._job._replace(precision=block.dtype.type)
        walk = self._kernels.walk(job)
        assert isinstance(walk, Walk)
        function, arguments = walk.prepare_call(self._most_rows, job)
        spare = Outcome.empty(self._most_rows, 0, with_scores=False)
        block = block.view()
        block.flags.writeable = False  # As on the long way, so that one compiled kernel serves.
        return entry_point(function, block, *spare, *arguments), spare, arguments
