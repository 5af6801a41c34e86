"""A model in our own terms. Rows go through its parts in one direction:

user's rows --transformers--> --schema--> numbers --members--> raw scores --head--> answers
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from earlyvote.aliases import Record, RowsLike
from earlyvote.heads.classes import ClassHead, Threshold, head_from_record
from earlyvote.rules.engine import Engine
from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import StopRule
from earlyvote.transforms.base import Step
from earlyvote.transforms.kinds import step_from_record

_ENGINES = {  # By name, so that a stored model imports only the libraries that it needs.
    "trees": ("trees.engine", "TreeEngine"),
    "members": ("members.engine", "MembersEngine"),
    "networks": ("members.networks", "NetworkEngine"),
    "torch": ("members.torch_engine", "TorchEngine"),
}


@dataclass(frozen=True, eq=False)
class Model:
    """Its methods but `transform` take rows that have been transformed."""

    engine: Engine
    """The schema and the members."""
    head: ClassHead
    transformers: Sequence[Any] = ()
    """A pipeline's steps: ours, or the original's own."""

    def __post_init__(self) -> None:
        if self.head.n_scores != self.engine.n_scores:
            raise ValueError("The model is damaged: its classes do not fit its members.")

    @cached_property
    def info(self) -> EnsembleInfo:
        return self.engine.describe(self.head)

    def transform(self, X: RowsLike) -> RowsLike:
        for transformer in self.transformers:
            X = transformer.transform(X)
        return X

    def answers(self, X: RowsLike, n_jobs: int | None) -> NDArray[Any]:
        """Give what the original's ``predict`` gives, from every member and with no rule."""
        return self.head.answers(self.engine.scores(X, n_jobs))

    def probabilities(self, X: RowsLike, n_jobs: int | None) -> NDArray[Any]:
        return self.head.probabilities(self.engine.scores(X, n_jobs))

    def decide(
        self, X: RowsLike, rule: StopRule, n_jobs: int | None, with_scores: bool = False
    ) -> Outcome:
        """Stop each row by the rule. Its verdict is its class's index."""
        return self.engine.decide(X, rule, self.head.winners, n_jobs, with_scores)

    def to_record(self) -> Record:
        """Members and steps that are not ours stay in it as they are."""
        steps = [s.to_record() if isinstance(s, Step) else s for s in self.transformers]
        return {"engine": self.engine.to_record(), "head": self.head.to_record(), "steps": steps}

    @classmethod
    def from_record(cls, record: Record, threshold: Threshold | None) -> "Model":
        module, name = _ENGINES[record["engine"]["kind"]]
        engine = getattr(import_module(f"earlyvote.{module}"), name).from_record(record["engine"])
        steps = [step_from_record(s) if type(s) is dict else s for s in record["steps"]]
        return cls(engine, head_from_record(record["head"], threshold), steps)
