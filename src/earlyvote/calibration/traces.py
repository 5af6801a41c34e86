"""How votes unfold on calibration rows, got from any engine by asking one member at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.rules.boundary import Boundary
from earlyvote.rules.engine import Engine
from earlyvote.rules.pairwise import NEVER


class Traces(NamedTuple):
    """Both of shape (n_checks - 1, n_rows): the last check has nothing to decide."""

    gaps: NDArray[np.float64]
    """The leader's lead, or -1 where the row may not stop."""
    wrong: NDArray[np.bool_]
    """Whether the leader differs from the full vote's winner."""

    def changes(self, margins: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Say which rows would stop on another label."""
        stops = self.gaps > margins[:, None]
        first = stops.argmax(axis=0)[None]
        return np.take_along_axis(stops & self.wrong, first, axis=0).ravel()


def ask_each(
    engine: Engine, X: Any, members: Iterable[int], n_jobs: int | None
) -> Iterator[NDArray[np.float64]]:
    """Yield each member's votes, by a rule that asks it first and then stops every row."""
    n_members = engine.voters.n_members
    checks, never = np.array([1, n_members], np.int32), np.full((2, 1), NEVER, np.int32)
    for member in members:
        order = np.roll(np.arange(n_members, dtype=np.int32), -member)
        boundary = Boundary(order, checks, np.full(2, -1.0), never)
        yield engine.decide(X, boundary, n_jobs, with_votes=True).votes


def trace(votes: Iterable[NDArray[Any]], full: NDArray[np.intp], boundary: Boundary) -> Traces:
    """Add votes up as an engine does, and note how each row stands at each check."""
    gaps, wrong, checks = [], [], set(boundary.checks[:-1].tolist())
    tally: Any = 0.0
    for asked, own in zip(range(1, max(checks) + 1), votes, strict=False):
        tally = tally + own
        if asked in checks:
            second, top = np.partition(tally, -2, axis=1)[:, -2:].T
            may_stop = np.count_nonzero(tally, axis=1) <= boundary.max_voted
            gaps.append(np.where(may_stop, top - second, -1.0))
            wrong.append(tally.argmax(axis=1) != full)
    return Traces(np.array(gaps), np.array(wrong))
