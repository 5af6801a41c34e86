"""A model as plain data. Rows pass through its parts in one direction:

user's rows --steps--> features --scorer--> raw scores --head--> answers

Nothing here runs a model. `earlyvote.compiler` lowers one to a plan, which does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.schema import UNKNOWN, ColumnSpec, Schema, with_names
from earlyvote.model.heads.bands import BandHead
from earlyvote.model.heads.classes import ClassHead, Threshold
from earlyvote.model.heads.head import Head
from earlyvote.model.rules.ensemble_info import EnsembleInfo
from earlyvote.model.steps.base import Step, wants_of
from earlyvote.support.aliases import Record

ReadModel = Callable[[Record, Threshold | None], "Model"]
"""Rebuilds a child model from its record, with its decision threshold if it has one."""


class Scorer(ABC):
    """The part of a model that turns a row of features into raw scores, such as a set of trees.

    A scorer holds data only. Each kind has an engine in `earlyvote.runtime`, which runs it.
    """

    kind: ClassVar[str]
    """Identifies it in files, and selects its engine."""
    schema: Schema | None
    """The columns that it takes. None if it takes rows of any kind, such as texts or pictures."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages and ``earlyvote info`` call it. No code may depend on this."""

    @property
    @abstractmethod
    def n_members(self) -> int:
        """The number of units that a stopping rule counts: trees, rounds, networks or stages."""

    @property
    @abstractmethod
    def n_scores(self) -> int:
        """The number of raw scores for each row."""

    @property
    def columns(self) -> list[ColumnSpec]:
        """What it expects in each column. Empty if even their number is unknown."""
        return [] if self.schema is None else self.schema.columns

    @property
    def children(self) -> Sequence["Model"]:
        """The whole models that it is made of, if any."""
        return ()

    def with_children(self, change: Callable[["Model"], "Model"]) -> Self:
        """Return a copy in which ``change`` has been applied to each of its `children`."""
        return self

    @property
    def can_stop(self) -> bool:
        """Whether a rule could settle a row before every member has been asked."""
        return True

    @property
    def has_exact_scores(self) -> bool:
        """Whether its scores equal the original's. If not, no other model may be built on them."""
        return True

    @property
    def has_decisions(self) -> bool:
        """Whether ``decision_function`` comes from its members' own, and not from the head."""
        return False

    @property
    def calls_estimators(self) -> bool:
        """Whether the user's container is handed on as it is, to estimators or to child models."""
        return False

    def on_last_score(self) -> "Scorer | None":
        """Return trees that compute only the last raw score, a segment at a time, or None."""
        return None

    def repeatable(self) -> AbstractContextManager[object]:
        """Return a context in which the original's own code gives the answers that we reproduce."""
        return nullcontext()

    @abstractmethod
    def describe(self, head: ClassHead) -> EnsembleInfo:
        """Return what a stopping rule needs to know. Raise if the head does not suit the scorer."""

    @abstractmethod
    def to_record(self) -> Record:
        """Return its fields, with a ``kind``."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record, read_model: ReadModel) -> Self:
        """Undo `to_record`."""


@dataclass(frozen=True, eq=False)
class Model:
    scorer: Scorer
    head: Head
    steps: Sequence[Step] = ()
    """A pipeline's transformers, converted."""
    originals: Sequence[Any] = ()
    """The same steps as scikit-learn's own objects, which skops saves if some are not converted."""
    example_types: Mapping[str, str] = field(default_factory=dict)
    """The dtype of each column of ``example=``, in order, if dicts can reach the user's code."""

    def __post_init__(self) -> None:
        if self.head.n_scores != self.scorer.n_scores:
            raise ValueError("The model is damaged: its answers do not fit its members.")

    @property
    def gives_one_class(self) -> bool:
        return isinstance(self.head, ClassHead)

    @property
    def class_head(self) -> ClassHead:
        """The head, for code that applies only if the model `gives_one_class` for each row."""
        if not isinstance(self.head, ClassHead):
            raise TypeError(f"This {self.head.task} does not give each row one class by a vote.")
        return self.head

    @cached_property
    def can_stop(self) -> bool:
        """Whether early exit is possible. If not, the model has no `info`."""
        return self.gives_one_class and self.class_head.can_stop and self.scorer.can_stop

    @cached_property
    def info(self) -> EnsembleInfo:
        return self.scorer.describe(self.class_head)

    @cached_property
    def single_score(self) -> "Model | None":
        """A model without steps whose one raw score orders rows as this model's score does.

        Bands and ``top_k`` need it in order to exit early. None if there is no such model.
        """
        head = self.head.rising_head
        scorer = head and self.scorer.on_last_score()
        return Model(scorer, head) if head and scorer else None

    def in_bands(self, edges: NDArray[np.float64]) -> "Model":
        """Return a classifier whose classes are the bands of this model's score."""
        ranked = self.single_score or self
        head = BandHead(np.arange(len(edges) + 1), ranked.head, edges)
        return replace(self, scorer=ranked.scorer, head=head)

    @property
    def takes_texts(self) -> bool:
        """Whether its input is a sequence of strings, which a converted vectorizer reads."""
        if self.steps:
            return self.steps[0].takes_texts
        return bool(children := self.scorer.children) and all(c.takes_texts for c in children)

    @cached_property
    def columns(self) -> list[ColumnSpec]:
        """One entry for each of the user's columns, or none if even their number is unknown."""
        if not self.steps:
            return self.scorer.columns
        if self.steps[0].takes_texts:  # A sequence of strings is not a table.
            return []
        later = self.scorer.columns or [UNKNOWN] * self.steps[-1].width
        # Unnamed columns are not copied: a HashingVectorizer may give a million.
        unnamed = (
            later if later and later[0].name is None else [s._replace(name=None) for s in later]
        )
        return with_names(wants_of(self.steps, unnamed), self.steps[0].schema.names)

    @cached_property
    def methods(self) -> frozenset[str]:
        """The names of the original's prediction methods, such as "predict_proba"."""
        return frozenset([*self.head.methods, *["decision_function"] * self.scorer.has_decisions])

    def walk(self) -> Iterator["Model"]:
        """Yield this model, and then every model inside it."""
        yield self
        for child in self.scorer.children:
            yield from child.walk()

    def to_record(self) -> Record:
        """Estimators and transformers that run their own code stay in the record as they are."""
        return {
            "engine": self.scorer.to_record(),
            "head": self.head.to_record(),
            "steps": [step.to_record() for step in self.steps],
            # They would bring a traced step's code, and scikit-learn, into a pickle.
            "originals": list(self.originals) if any(s.is_foreign for s in self.steps) else [],
            "example_types": [{"name": n, "type": t} for n, t in self.example_types.items()],
        }
