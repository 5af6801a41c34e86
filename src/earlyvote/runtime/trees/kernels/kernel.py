"""The interface of a kernel, and the `Job` that tells a kernel what to compute."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.stop_rule import Refinement, RuleArrays, StopRule
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.work import Request, WorkArrays
from earlyvote.support.jit.decorators import entry_point
from earlyvote.support.jit.scratch import scratch

_NO_START = np.empty((0, 0))

Reserve = Callable[..., WorkArrays]
"""Takes the entries of a `Request`, and returns its arrays, as `scratch` does."""
BoundCall = tuple[Callable[..., Any], tuple[Any, ...]]
"""A compiled function and its arguments."""


class Values(IntEnum):
    """Which values the rows may contain. Some kernels are faster when they can assume more."""

    FINITE = 0
    """The rows are assumed to be finite. The kernel gives up if it meets NaN or infinity."""
    NAN = 1
    """The rows have been validated. They may contain NaN, but not infinity."""
    ANY = 2


class Job(NamedTuple):
    """What to compute for a block of rows."""

    arrays: RuleArrays
    """The members to evaluate and, if there is an early-exit rule, its tests."""
    rule: StopRule | None
    precision: type
    """The dtype of the rows."""
    values: Values = Values.FINITE
    start: NDArray[np.float64] | None = None
    """(n_rows, n_scores) Scores to continue from, in place of the intercept."""
    is_rough: bool = False
    """Whether scores may be off by the kernel's `Kernel.slack`. It needs no rule and no start."""

    def refinement(self, n_scores: int) -> Refinement | None:
        return None if self.rule is None else self.rule.refinement(n_scores)

    def for_rows(self, rows: slice | NDArray[np.intp]) -> "Job":
        return self if self.start is None else self._replace(start=self.start[rows])

    def starting_scores(self, trees: TreeEnsemble) -> NDArray[np.float64]:
        """Return the initial scores: (n_rows, n_scores), or (1, n_scores) if rows share them."""
        return trees.intercept.astype(np.float64)[None] if self.start is None else self.start

    @property
    def binning_key(self) -> tuple[type, bool]:
        """All that binning depends on: the rows' dtype, and whether they may hold NaN."""
        return self.precision, self.values is not Values.FINITE

    @property
    def starting_tallies(self) -> NDArray[np.float64]:
        """A forest's initial tallies: (n_rows, n_scores), or an empty array if they are zero."""
        return _NO_START if self.start is None else self.start

    @property
    def middle_check(self) -> int:
        """An estimate of how many boosting rounds a row needs."""
        return int(self.arrays.checks[len(self.arrays.checks) // 2])

    @property
    def typical_members(self) -> float:
        """An estimate of how many of a forest's trees a row needs."""
        first = int(self.arrays.checks[0])
        return min(2.5 * first, 0.85 * first + 0.15 * len(self.arrays.order))

    @property
    def typical_checks(self) -> int:
        return int(self.arrays.checks.searchsorted(self.typical_members)) + 1


class Kernel(ABC):
    """One way to run trees. All kernels return the same results, and differ only in speed.

    Costs are rough estimates in nanoseconds. A kernel builds its layout when that is first needed.
    """

    always_works: ClassVar[bool] = False
    """Whether the kernel finishes every row, and can lay out any trees that it supports.

    Other kernels may leave some rows `OPEN`. The cheapest kernel that always works finishes them.
    """
    is_compiled: ClassVar[bool] = True
    """If true, `run` may raise `StillCompilingError`. An uncompiled kernel then takes the block."""
    takes_entries: ClassVar[bool] = False
    """Whether the kernel takes sparse `Entries` in place of dense arrays."""
    block_rows = range(1, 1 << 15)
    """The block sizes that suit the kernel. Large blocks keep tiles full at late checks."""

    def __init__(self, trees: TreeEnsemble) -> None:
        self.trees = trees

    @abstractmethod
    def supports(self, job: Job) -> bool:
        """Whether the kernel can do this job on these trees."""

    @abstractmethod
    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        """Estimate the running time, without building the layout."""

    def binning_cost(self, n_rows: int, job: Job) -> float:
        """Build the layout, and return the cost that `cost` left out.

        Return infinity if the trees do not fit the layout.
        """
        return 0.0

    def slack(self, job: Job) -> float:
        """Return the most by which the kernel's rounded leaves can move a score of a rough job."""
        return 0.0

    @abstractmethod
    def run(self, X: Any, job: Job, out: Outcome) -> bool:
        """Fill ``out`` for X, a read-only (n_rows, n_features) array or `Entries`.

        Return False, with ``out`` unfinished, if X has a value that ``job.values`` rules out.
        """

    def bind(self, X: Any, job: Job, out: Outcome, reserve: Reserve) -> BoundCall:
        """Return the compiled call that `run` makes, with its working memory from ``reserve``.

        The call also suits fewer rows than X has. An exported library is made of such calls.
        """
        raise NotImplementedError(f"{type(self).__name__} is not one compiled call.")


class OneCall(Kernel):
    """A kernel that finishes every row in one compiled call. Small requests call it directly."""

    def __init__(self, trees: TreeEnsemble) -> None:
        super().__init__(trees)
        self._entry_points: dict[tuple[object, ...], Callable[..., int]] = {}

    @property
    @abstractmethod
    def function(self) -> Callable[..., int]:
        """The compiled ``function(X, verdicts, n_members, scores, *arguments, memory)``.

        It returns the number of near ties, or -1 if X has a value that the job rules out.
        """

    @abstractmethod
    def arguments(self, job: Job) -> tuple[object, ...]:
        """Return the arguments of `function` that depend only on the job."""

    @abstractmethod
    def request(self, n_rows: int, job: Job) -> Request:
        """Return the sizes of the working memory for up to ``n_rows``."""

    def bind(self, X: Any, job: Job, out: Outcome, reserve: Reserve) -> BoundCall:
        return self.function, (X, *out, *self.arguments(job), reserve(*self.request(len(X), job)))

    def run(self, X: NDArray[np.floating], job: Job, out: Outcome) -> bool:
        arguments = X, *out, *self.arguments(job), scratch(*self.request(len(X), job))
        # Numba's check of the argument types takes as long as ten rows, so it is done once per key.
        # The types must therefore depend on nothing but this key.
        key = job.precision, job.values, job.rule is None or job.rule.too_few_below is None
        if (call := self._entry_points.get(key)) is None:
            call = self._entry_points[key] = entry_point(self.function, *arguments)
        return call(*arguments) >= 0
