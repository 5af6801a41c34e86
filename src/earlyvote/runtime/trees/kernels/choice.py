"""The list of kernels, and the choice of the cheapest one for a block of rows."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.stop_rule import OPEN
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.bit_parallel import BitParallel, SortedBits
from earlyvote.runtime.trees.kernels.byte_parallel import ByteParallel
from earlyvote.runtime.trees.kernels.float_walk import FloatWalk
from earlyvote.runtime.trees.kernels.kernel import Job, Kernel
from earlyvote.runtime.trees.kernels.key_walk import KeyWalk
from earlyvote.runtime.trees.kernels.plain import Plain
from earlyvote.runtime.trees.kernels.sorted_bytes import SortedBytes
from earlyvote.runtime.trees.kernels.sweep import Sweep
from earlyvote.runtime.trees.kernels.tree_parallel import TreeParallel
from earlyvote.runtime.trees.kernels.treetops import Treetops
from earlyvote.support.jit.errors import StillCompilingError
from earlyvote.support.threads import split_rows

KERNELS: list[type[Kernel]] = [
    KeyWalk,
    FloatWalk,
    Treetops,
    BitParallel,
    SortedBits,
    ByteParallel,
    SortedBytes,
    TreeParallel,
    Sweep,
    Plain,
]

_DENSE_CELLS = 1 << 21  # Sparse rows are made dense this many cells at a time.
_DENSE_CELL_COST = 0.2
_MOST_REMEMBERED = 256
# A layout takes time and memory to build. Once a kernel beats the walk, another is laid out only if
# it may cost less than this share.
_WORTH_A_LAYOUT = 0.6

Result = TypeVar("Result")
Block = NDArray[Any] | Entries
MakeKernels = Callable[[TreeEnsemble], list[Kernel]]


def cpu_kernels(trees: TreeEnsemble) -> list[Kernel]:
    return [kind(trees) for kind in KERNELS]


class KernelSet:
    """The kernels that one ensemble may run on."""

    def __init__(self, trees: TreeEnsemble, make_kernels: MakeKernels) -> None:
        self.trees, self.kernels = trees, make_kernels(trees)
        self._make_kernels = make_kernels
        self._segments: dict[tuple[int, int], KernelSet] = {}
        self._memory: dict[tuple[Any, ...], Any] = {}

    def _remembered(self, work: Callable[[int, Job], Result], n_rows: int, job: Job) -> Result:
        """Cache ``work`` by rounded row count, as comparing costs takes as long as 100 rows."""
        step = 1 << max(n_rows.bit_length() - 4, 0)
        n_rows += -n_rows % step
        n_members, is_fresh = len(job.arrays.order), job.start is None
        key = work.__name__, n_rows, job.rule, n_members, job.precision, job.values, is_fresh
        if (result := self._memory.get(key)) is None:
            if len(self._memory) > _MOST_REMEMBERED:
                self._memory.clear()
            result = self._memory[key] = work(n_rows, job)
        return result

    def segment(self, first: int, end: int) -> "KernelSet":
        """Return the kernels for members ``first`` to ``end``."""
        if end - first == self.trees.n_members:
            return self
        if (found := self._segments.get((first, end))) is None:
            found = KernelSet(self.trees.segment(first, end), self._make_kernels)
            self._segments[first, end] = found
        return found

    def walk(self, job: Job) -> Kernel:
        """Return the cheapest kernel that always works. On a CPU, that is one of the two walks."""
        walks = [kernel for kernel in self.kernels if kernel.always_works and kernel.supports(job)]
        return min(walks, key=lambda walk: walk.cost(1, job))

    def choose(self, n_rows: int, job: Job) -> Kernel:
        """Return the kernel for a dense block."""
        return self._remembered(self._compare, n_rows, job)

    def _compare(self, n_rows: int, job: Job) -> Kernel:
        best, costs = self.walk(job), self._costs(n_rows, job)
        least = worth_trying = best.cost(n_rows, job)
        for kernel in sorted(costs, key=costs.__getitem__):
            if costs[kernel] >= worth_trying:
                break
            if (total := costs[kernel] + kernel.binning_cost(n_rows, job)) < least:
                best, least, worth_trying = kernel, total, _WORTH_A_LAYOUT * total
        return best

    def _costs(self, n_rows: int, job: Job, entries: Entries | None = None) -> dict[Kernel, float]:
        is_sparse = entries is not None
        usable = (k for k in self.kernels if k.takes_entries == is_sparse and k.supports(job))
        return {kernel: kernel.cost(n_rows, job, entries) for kernel in usable}

    def estimate(self, n_rows: int, job: Job) -> tuple[float, Kernel]:
        """Return the rough cost of ``n_rows`` dense rows and the likely kernel. Build no layout."""
        row_cost, kernel = self._remembered(self._cheapest, n_rows, job)
        return n_rows * row_cost, kernel

    def _cheapest(self, n_rows: int, job: Job) -> tuple[float, Kernel]:
        costs = self._costs(n_rows, job)
        cheapest = min(costs, key=costs.__getitem__)
        return costs[cheapest] / n_rows, cheapest

    def choose_sparse(self, X: Entries, job: Job) -> Kernel | None:
        """Return a kernel for sparse rows, or None if it is faster to make the rows dense."""
        costs = self._costs(len(X), job, X)
        if (kernel := min(costs, key=costs.__getitem__, default=None)) is None:
            return None
        n_rows = min(len(X), max(_DENSE_CELLS // X.width, 1))
        dense = self.estimate(n_rows, job)[0] / n_rows + _DENSE_CELL_COST * X.width
        return kernel if costs[kernel] < len(X) * dense else None

    def run(self, X: Block, job: Job, out: Outcome) -> bool:
        """Find every row's verdict. Return False if X has a value that the job rules out."""
        if isinstance(X, Entries):
            if (kernel := self.choose_sparse(X, job)) is not None:
                with contextlib.suppress(StillCompilingError):
                    return kernel.run(X, job, out)
            return all(
                self.run(X.dense(a, b), job.for_rows(slice(a, b)), out.part(a, b))
                for a, b in split_rows(len(X), max(_DENSE_CELLS // X.width, 1), 1)
            )
        X.flags.writeable = False  # Numba would compile writable arrays separately.
        kernel = self.choose(len(X), job)
        if not self._run_on(kernel, X, job, out):
            return False
        if kernel.always_works or len(left := out.rows_with(OPEN)) == 0:
            return True
        rest, part = X[left], Outcome.empty(len(left), self.trees.n_scores, len(out.scores) > 0)
        rest.flags.writeable = False
        if not self._run_on(self.walk(job), rest, job.for_rows(left), part):
            return False
        out.put(left, part)
        return True

    def _run_on(self, kernel: Kernel, X: NDArray[Any], job: Job, out: Outcome) -> bool:
        try:
            return kernel.run(X, job, out)
        except StillCompilingError:
            return next(plain for plain in self.kernels if not plain.is_compiled).run(X, job, out)

    def warm(self, X: Block, job: Job) -> None:
        """Compile every kernel that might be chosen for this job, by running each on one row."""
        walk, is_sparse = self.walk(job), isinstance(X, Entries)
        for kernel in self.kernels:
            fits = kernel.takes_entries == is_sparse and kernel.supports(job)
            is_wanted = kernel is walk or (kernel.is_compiled and not kernel.always_works)
            if fits and is_wanted and kernel.binning_cost(1, job) < np.inf:
                kernel.run(X, job, Outcome.empty(1, self.trees.n_scores, with_scores=False))
