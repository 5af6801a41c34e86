"""What a stream needs from each kind of early answer."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.budget import Budget
from earlyvote.model.model import Model
from earlyvote.model.rules.rule import Rule
from earlyvote.training.online.buffer import Examples

PASSED_ON = -1
"""The class index of a row that has no early answer."""
Answers: TypeAlias = list[NDArray[Any]]
"""The rows' class indices. With details, also the ``n_members`` and ``votes`` of a `Decision`."""
Answer: TypeAlias = Callable[[Any, int | None, bool], Answers]
"""Takes rows, ``n_jobs`` and whether details are wanted. It returns new, writable arrays."""


class Fit(NamedTuple):
    """What has been learned. It holds no rows, and never changes."""

    model: Model
    rule: Rule
    guess: Answer
    passed: float | None = None
    """The share of its test rows that it passed on, if known."""


class Learner(ABC):
    """Asks one original, and fits early answers to it. It holds nothing about any one stream.

    Attributes
    ----------
    model, rule
        The original alone, as a predictor holds it.
    """

    model: Model
    rule: Rule
    least_rate: ClassVar[float] = 0.0
    """The lowest share of rows to check. The checks are also the sample that tests a new fit."""
    answers_every_row: ClassVar[bool] = False
    """Whether `Fit.guess` never returns `PASSED_ON`."""
    is_async = False
    """Whether the original must be awaited, so that `ask` cannot be used."""

    @abstractmethod
    def ask(self, X: Any, n_jobs: int | None, with_details: bool) -> Answers:
        """Return the original's answers."""

    async def ask_async(self, X: Any, n_jobs: int | None, with_details: bool) -> Answers:
        import asyncio

        return await asyncio.to_thread(self.ask, X, n_jobs, with_details)

    def expect_texts(self) -> None:  # noqa: B027
        """Note that the rows are a sequence of texts, which a function cannot say beforehand."""

    def copy_to_keep(self, X: Any) -> Any:
        """Return a copy of some rows, with all that a fit needs of them."""
        return copy.deepcopy(X)

    @abstractmethod
    def adopt(self, model: Model, rule: Rule) -> Fit | None:
        """Return the early answers that a predictor for this original has, if any."""

    @abstractmethod
    def fit(
        self, examples: Examples, budget: Budget, current: Fit | None, random: np.random.RandomState
    ) -> Fit | None:
        """Return early answers that keep within the budget on the examples, or None.

        It runs on one thread, beside requests. It makes no queries that cost the user anything.
        """
