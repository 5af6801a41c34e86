"""An ensemble as a list of members, and the way in which the original combines them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.columns import Columns
from earlyvote.members.member import Member, Outputs
from earlyvote.rules.ensemble_info import EnsembleInfo, Threshold, pick_winners


@dataclass(frozen=True, eq=False)
class MemberEnsemble:
    members: tuple[Member, ...]
    labels: NDArray[Any]
    """What members call each class: its label, or its index inside scikit-learn's ensembles."""
    soft: bool
    outputs: Outputs = None
    weights: NDArray[np.float64] | None = None
    columns: Columns | None = None
    """Set where every member takes the same table."""
    bagged: bool = False
    """Whether members get arrays, even of a frame, and their votes are summed as float64."""
    plain: bool = False
    """Whether all members are scikit-learn estimators with no steps that could make NaN."""
    batch_size: int | None = None

    @property
    def voters(self) -> EnsembleInfo:
        whole = not self.soft or all(member.method == "predict" for member in self.members)
        return EnsembleInfo(
            len(self.members), len(self.labels), whole, self.weights, np.float32, dear=True
        )

    def shares(self, full_vote: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn all members' mean probabilities, or the sum of their hard votes, into shares."""
        return full_vote if self.soft else full_vote / full_vote.sum(axis=1, keepdims=True)

    def winners(
        self, full_vote: NDArray[np.float64], threshold: Threshold | None
    ) -> NDArray[np.intp]:
        # Dividing could make two hard tallies equal.
        return pick_winners(full_vote if threshold is None else self.shares(full_vote), threshold)

    def to_plain(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        columns = self.columns and vars(self.columns)
        return {**plain, "members": [vars(member) for member in self.members], "columns": columns}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "MemberEnsemble":
        members = tuple(Member(**member) for member in plain["members"])
        columns = plain["columns"] and Columns(**plain["columns"])
        return cls(**{**plain, "members": members, "columns": columns})
