"""What an engine reports for a batch of rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_NO_VOTES = np.empty((0, 0))


class Outcome(NamedTuple):
    winners: NDArray[np.intp]
    """Class indices."""
    n_members: NDArray[np.intp]
    votes: NDArray[np.float64]
    """The tallies at the stop. It has no rows where nobody asked for them."""

    @classmethod
    def empty(cls, n_rows: int, n_classes: int, with_votes: bool) -> "Outcome":
        votes = np.empty((n_rows, n_classes)) if with_votes else _NO_VOTES
        return cls(np.empty(n_rows, np.intp), np.empty(n_rows, np.intp), votes)

    def part(self, start: int, stop: int) -> "Outcome":
        return Outcome(self.winners[start:stop], self.n_members[start:stop], self.votes[start:stop])

    def put(self, rows: NDArray[Any], other: "Outcome") -> None:
        self.winners[rows], self.n_members[rows] = other.winners, other.n_members
        if len(self.votes):
            self.votes[rows] = other.votes
