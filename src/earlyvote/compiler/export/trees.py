"""Lowering trees to calls that do what `TreeEngine` does: choose a kernel, and retry for NaN."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.export.image import Address, Image, PerRow, Word
from earlyvote.compiler.export.routines import N_ROWS
from earlyvote.inputs.schema import Conventions
from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, Refinement, RuleArrays, StopRule
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.library.control import CHOICE, COPY, run_again, run_by_size
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.choice import KernelSet, cpu_kernels
from earlyvote.runtime.trees.kernels.kernel import Job, Kernel, OneCall, Values

Winners = Callable[[NDArray[np.float64], NDArray[np.intp]], Address]
"""Returns a call that reads one buffer's full scores, and writes class indices to another."""


class _Block(NamedTuple):
    """The buffers that a kernel reads and fills."""

    X: NDArray[Any]
    verdicts: NDArray[np.intp]
    n_members: NDArray[np.intp]
    scores: NDArray[np.float64]


def own_refinement(image: Image, refinement: Refinement) -> Refinement:
    """Return a `Refinement` whose working memory is in the context."""
    fields = "memo", "ranked", "workspace"
    arrays = {name: getattr(refinement, name) for name in fields}
    own: Any = {name: image.buffer(array.shape, array.dtype) for name, array in arrays.items()}
    return refinement._replace(**own)


class TreeCalls:
    """Makes the calls that run some trees on the buffer ``X``. Their results go to ``block``."""

    def __init__(
        self, image: Image, trees: TreeEnsemble, X: PerRow, conventions: Conventions
    ) -> None:
        self._image, self._trees, self._kernels = image, trees, KernelSet(trees, cpu_kernels)
        self.block = self._new_block(X)
        self._every_member = Job(RuleArrays.asking(0, trees.n_members), None, X.dtype.type)
        self._unusual = Values.ANY if conventions.allow_infinity else Values.NAN
        self._memory: dict[object, tuple[NDArray[Any], ...]] = {}

    def _new_block(self, X: PerRow) -> _Block:
        per_row = self._image.per_row
        scores = per_row(np.float64, self._trees.n_scores)
        return _Block(X, per_row(np.intp), per_row(np.intp), scores)

    @cached_property
    def _spare(self) -> _Block:
        """The buffers for the rows that are run a second time."""
        return self._new_block(self._image.per_row(self.block.X.dtype, self.block.X.shape[1]))

    @cached_property
    def scores(self) -> Address:
        """The call that fills ``block.scores`` from every member."""
        return self._by_size(self._every_member, self.block)

    def decide(self, rule: StopRule, winners: Winners) -> Address:
        """Return the call that fills ``block.verdicts`` and ``block.n_members`` under a rule."""
        image, spare = self._image, self._spare
        stopping = self._by_size(
            self._every_member._replace(arrays=rule.arrays, rule=rule), self.block
        )
        # Rounding decides near ties, so they repeat the original's own sums and its last steps.
        in_full = self._by_size(self._every_member, spare), winners(spare.scores, spare.verdicts)
        ties = self._again(NEAR_TIE, image.in_order(*in_full), ["verdicts"])
        return image.in_order(stopping, ties)

    def _by_size(self, job: Job, block: _Block) -> Address:
        """Return the call that picks, for each number of rows, the kernel that Python would."""
        image, retrying = self._image, job._replace(values=self._unusual)
        sizes = sorted({min(n, image.block_rows) for k in range(16) for n in (2**k, 3 * 2**k)})
        chosen: list[tuple[int, tuple[Kernel, Kernel]]] = []
        for n_rows in sizes:
            first = self._kernels.choose(n_rows, job)
            if block is not self.block and not isinstance(first, OneCall):
                first = self._kernels.walk(job)
            if not isinstance(retry := self._kernels.choose(n_rows, retrying), OneCall):
                retry = self._kernels.walk(retrying)
            if chosen and chosen[-1][1] == (first, retry):
                chosen.pop()
            chosen.append((n_rows, (first, retry)))

        choices: list[dict[str, Word]] = []
        for n_rows, (first, retry) in chosen:
            call = self._bound(first, job, block, n_rows)
            if not isinstance(first, OneCall):  # It leaves some rows open, such as those with NaN.
                results = ["scores"] if job.rule is None else ["verdicts", "n_members"]
                rest = self._again(OPEN, self._by_size(job, self._spare), results)
                call = image.in_order(call, rest)
            again = self._bound(retry, retrying, block, n_rows)
            choices.append({"most_rows": n_rows, "call": call, "retry": again})
        return image.call(run_by_size, image.records(CHOICE, *choices), N_ROWS)

    def _bound(self, kernel: Kernel, job: Job, block: _Block, most_rows: int) -> Address:
        X = block.X[:most_rows]
        X.flags.writeable = False  # As in `KernelSet.run`, so that both share one compilation.
        scores = block.scores if job.rule is None else np.empty((0, 0))
        out = Outcome(block.verdicts, block.n_members, scores)
        function, arguments = kernel.bind(X, job, out, self._reserve)
        own = (own_refinement(self._image, a) if type(a) is Refinement else a for a in arguments)
        return self._image.call(function, *own, is_vectorised=True)

    def _reserve(self, *request: tuple[int, type]) -> tuple[NDArray[Any], ...]:
        """Only one kernel runs at a time, so those with the same request share their memory."""
        if request not in self._memory:
            self._memory[request] = tuple(self._image.buffer(*entry) for entry in request)
        return self._memory[request]

    def _again(self, verdict: int, call: Address, results: list[str]) -> Address:
        """Return a call that copies the rows with some verdict to the spare buffers, and back."""
        image, copies = self._image, []
        for name in ("X", *results):
            whole, part = getattr(self.block, name), getattr(self._spare, name)
            addresses = {"whole": image.address(whole), "part": image.address(part)}
            copies.append({**addresses, "row_words": whole[0].nbytes // 4})
        rows, listed = image.per_row(np.intp), image.records(COPY, *copies)
        return image.call(run_again, self.block.verdicts, verdict, rows, call, listed, len(copies))
