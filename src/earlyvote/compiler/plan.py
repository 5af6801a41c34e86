"""Plans: what runs for one input signature. Print one to see its route."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from earlyvote.inputs.readers.base import Reader, ReadFew
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.outputs import FewRows, Output, Result
from earlyvote.runtime.runner import Runner
from earlyvote.support.jit.errors import StillCompilingError
from earlyvote.support.threads import check_n_jobs


class Plan(ABC):
    """Its methods may be called from several threads at once."""

    @abstractmethod
    def run(self, X: Any, output: Output[Result], n_jobs: int | None) -> Result:
        """Compute an output for rows of the signature that the plan was made for."""

    @abstractmethod
    def __str__(self) -> str:
        """Describe what it does, in order, with arrows between the parts."""


class Feed(ABC):
    """The first half of a `KernelPlan`: it gets a container's rows to an engine.

    Both of its ways to read may raise `DeclinedError` or `StillCompilingError`.
    """

    name: str
    runner: Runner
    """Its engine takes the columns that this feed produces."""

    @abstractmethod
    def few_reader(self) -> ReadFew | None:
        """Return a function that reads a small request as one block, for a `DirectCall`."""

    @abstractmethod
    def rows(self, X: Any) -> Any:
        """Return what the engine's other methods take. A batch is read a block at a time."""


class PlainFeed(Feed):
    """For a model without steps, whose engine reads the container against its own schema."""

    def __init__(self, reader: Reader, runner: Runner) -> None:
        self.name, self.runner, self._reader = reader.name, runner, reader

    def few_reader(self) -> ReadFew | None:
        schema = self.runner.model.scorer.schema
        return None if schema is None else self._reader.few_numbers(schema)

    def rows(self, X: Any) -> Any:
        return X


class KernelPlan(Plan):
    """The usual plan: a feed, an engine and a head.

    A compiled program produces no error messages. It declines anything unusual, and the reference
    then gives the answer or the error.
    """

    def __init__(self, feed: Feed, reference: Plan) -> None:
        self._feed, self._reference = feed, reference
        self._few, self._direct_calls = feed.few_reader(), feed.runner.direct_calls

    def run(self, X: Any, output: Output[Result], n_jobs: int | None) -> Result:
        try:
            if self._few and output.finish and (direct := self._direct_calls[output.rule]):
                block: NDArray[Any] | None = self._few(X, direct.most_rows)
                if block is not None and (found := direct.run(block)) is not None:
                    return output.finish(found)
            if (most := output.few_rows) and self._few and (few := self._few(X, most)) is not None:
                return output.compute(self._feed.runner, FewRows(few, len(few)), None)
            return output.compute(self._feed.runner, self._feed.rows(X), check_n_jobs(n_jobs))
        except (DeclinedError, StillCompilingError):
            pass  # The reference runs outside the handler, so that its errors stand alone.
        return self._reference.run(X, output, n_jobs)

    def __str__(self) -> str:
        return f"{self._feed.name} -> {self._feed.runner}"


class Converting(Plan):
    """Turns the container into another, and goes on with a plan for that."""

    def __init__(self, name: str, convert: Callable[[Any], Any], then: Plan) -> None:
        self._name, self._convert, self._then = name, convert, then

    def run(self, X: Any, output: Output[Result], n_jobs: int | None) -> Result:
        return self._then.run(self._convert(X), output, n_jobs)

    def __str__(self) -> str:
        return f"{self._name} -> {self._then}"


class Scoring(Plan):
    """A runner alone, for rows that have been through every step. The reference ends in one."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, X: Any, output: Output[Result], n_jobs: int | None) -> Result:
        return output.compute(self._runner, X, check_n_jobs(n_jobs))

    def __str__(self) -> str:
        return str(self._runner)
