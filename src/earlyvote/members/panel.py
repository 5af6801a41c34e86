"""An ensemble as a list of members, and the way in which the original combines them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.columns import Columns
from earlyvote.members.member import Member, Outputs
from earlyvote.rules.rule import Electorate


@dataclass(frozen=True, eq=False)
class Panel:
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
    def voters(self) -> Electorate:
        whole = not self.soft or all(member.method == "predict" for member in self.members)
        return Electorate(
            len(self.members), len(self.labels), whole, self.weights, np.float32, dear=True
        )

    def to_plain(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        columns = self.columns and vars(self.columns)
        return {**plain, "members": [vars(member) for member in self.members], "columns": columns}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Panel":
        members = tuple(Member(**member) for member in plain["members"])
        columns = plain["columns"] and Columns(**plain["columns"])
        return cls(**{**plain, "members": members, "columns": columns})
