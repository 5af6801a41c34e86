"""The scorer of linear models."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.schema import Schema
from earlyvote.model.heads.classes import ClassHead
from earlyvote.model.model import ReadModel, Scorer
from earlyvote.model.rules.ensemble_info import EnsembleInfo
from earlyvote.support.aliases import Record


@dataclass(frozen=True, eq=False, repr=False)
class LinearScorer(Scorer):
    """A raw score is the sum of a row's values times their weights, plus an intercept.

    The products are added in float64, from the first column to the last, and the intercept is added
    after them. A zero changes no sum, so dense and sparse rows get the same score.
    """

    kind = "linear"
    schema: Schema
    weights: NDArray[np.float64]
    """(n_columns, n_scores)"""
    intercepts: NDArray[np.float64]
    """(n_scores,)"""

    def __post_init__(self) -> None:
        fits = self.weights.shape == (self.schema.n_columns, len(self.intercepts))
        is_finite = np.isfinite(self.weights).all() and np.isfinite(self.intercepts).all()
        if not (fits and is_finite and self.weights.size):
            raise ValueError("The linear model is damaged: its weights do not fit its columns.")

    @property
    def name(self) -> str:
        return "linear model"

    @property
    def n_members(self) -> int:
        return 1

    @property
    def n_scores(self) -> int:
        return len(self.intercepts)

    @property
    def can_stop(self) -> bool:
        return False

    def describe(self, head: ClassHead) -> EnsembleInfo:
        raise ValueError("The model is damaged: it has a rule for early exit, but only one member.")

    def to_record(self) -> Record:
        arrays = {"weights": self.weights, "intercepts": self.intercepts}
        return {"kind": self.kind, "schema": self.schema.to_record(), **arrays}

    @classmethod
    def from_record(cls, record: Record, read_model: ReadModel) -> Self:
        return cls(Schema.from_record(record["schema"]), record["weights"], record["intercepts"])
