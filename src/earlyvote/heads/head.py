"""What every head is."""

from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from earlyvote.aliases import Record


class Head(ABC):
    """The last part of a model: it turns the members' summed scores into answers."""

    @property
    @abstractmethod
    def n_scores(self) -> int:
        """How many raw scores it takes for each row."""

    @abstractmethod
    def answers(self, scores: NDArray[Any]) -> NDArray[Any]:
        """Give what the original's ``predict`` gives, from all members' (n_rows, n_scores)."""

    @abstractmethod
    def to_record(self) -> Record:
        """Give its fields, with a ``kind``."""
