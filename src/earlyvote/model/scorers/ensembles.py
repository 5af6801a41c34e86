"""Scorers that are made of whole models, each with its own steps, scorer and head."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.schema import ColumnSpec, most_particular
from earlyvote.model.heads.calibrators import Calibrator
from earlyvote.model.heads.classes import ClassHead
from earlyvote.model.members.ensemble import MemberEnsemble
from earlyvote.model.model import Model, ReadModel, Scorer
from earlyvote.model.rules.ensemble_info import EnsembleInfo
from earlyvote.model.scorers.members import MemberScorer
from earlyvote.support.aliases import Record


@dataclass(frozen=True, eq=False)
class Part:
    """One member of a `Combination`: a classifier, and any calibrator of its probabilities."""

    model: Model
    calibrator: Calibrator | None = None

    def __post_init__(self) -> None:
        if not self.model.gives_one_class:
            raise ValueError("The model is damaged: one of its parts has no classes to vote for.")

    @property
    def method(self) -> str:
        """The model's method whose result is calibrated, or else used as it is."""
        prefers_margins = self.calibrator is not None and not self.calibrator.takes_logits
        has_margins = "decision_function" in self.model.methods
        return "decision_function" if prefers_margins and has_margins else "predict_proba"

    @property
    def precision(self) -> type:
        """The dtype of its probabilities."""
        head = self.model.class_head
        if self.calibrator is None:
            return head.precision
        n_classes = len(head.classes)
        even: NDArray[Any] = np.full((1, n_classes), 1 / n_classes, head.precision)
        by_margins = self.method == "decision_function"
        precision: type = self.calibrator.probabilities(even, by_margins).dtype.type
        return precision


class Combination(MemberScorer):
    """A vote among models, or a calibrated classifier's folds. Each member holds a `Part`.

    A stopping rule counts the parts, and a part that is asked runs all of its trees.
    """

    kind = "combination"

    @property
    def name(self) -> str:
        return "combination"

    @property
    def parts(self) -> list[Part]:
        return [member.model for member in self.ensemble.members]

    @property
    def children(self) -> list[Model]:
        return [part.model for part in self.parts]

    @property
    def columns(self) -> list[ColumnSpec]:
        return _joint_columns(self.children)

    @property
    def has_decisions(self) -> bool:
        return self.ensemble.bagged and "decision_function" in self.children[0].methods

    @property
    def calls_estimators(self) -> bool:
        return True

    def with_children(self, change: Callable[[Model], Model]) -> Self:
        members = tuple(
            replace(member, model=replace(part, model=change(part.model)))
            for member, part in zip(self.ensemble.members, self.parts, strict=True)
        )
        return replace(self, ensemble=replace(self.ensemble, members=members))

    def to_record(self) -> Record:
        ensemble = self.ensemble.to_record()
        parts = [
            {**part.model.to_record(), "calibrator": part.calibrator and asdict(part.calibrator)}
            for part in (member.pop("model") for member in ensemble["members"])
        ]
        return {"kind": self.kind, "ensemble": ensemble, "parts": parts}

    @classmethod
    def from_record(cls, record: Record, read_model: ReadModel) -> Self:
        members = []
        for member, part in zip(record["ensemble"]["members"], record["parts"], strict=True):
            calibrator = part["calibrator"] and Calibrator(**part["calibrator"])
            members.append({**member, "model": Part(read_model(part, None), calibrator)})
        ensemble = MemberEnsemble.from_record({**record["ensemble"], "members": members})
        return cls(replace(ensemble, schema=None, plain=False))


@dataclass(frozen=True, eq=False)
class SideBySide(Scorer):
    """Its raw scores are those of its models, concatenated. Every model is always asked."""

    kind, schema = "side_by_side", None
    models: Sequence[Model]

    def __post_init__(self) -> None:
        if not self.models:
            raise ValueError("The model is damaged: it has no parts.")

    @property
    def name(self) -> str:
        return "combination"

    @property
    def n_members(self) -> int:
        return len(self.models)

    @property
    def n_scores(self) -> int:
        return sum(model.scorer.n_scores for model in self.models)

    @property
    def columns(self) -> list[ColumnSpec]:
        return _joint_columns(self.models)

    @property
    def children(self) -> Sequence[Model]:
        return self.models

    def with_children(self, change: Callable[[Model], Model]) -> Self:
        return replace(self, models=[change(model) for model in self.models])

    @property
    def can_stop(self) -> bool:
        return False

    @property
    def calls_estimators(self) -> bool:
        return True

    def describe(self, head: ClassHead) -> EnsembleInfo:
        raise ValueError("The model is damaged: it has a rule for parts that cast no vote.")

    def to_record(self) -> Record:
        return {"kind": self.kind, "parts": [model.to_record() for model in self.models]}

    @classmethod
    def from_record(cls, record: Record, read_model: ReadModel) -> Self:
        return cls([read_model(part, None) for part in record["parts"]])


def _joint_columns(models: Sequence[Model]) -> list[ColumnSpec]:
    """Return what several models, given the same rows, together expect in each column."""
    by_model = [model.columns for model in models]
    by_model = [columns for columns in by_model if len(columns) == max(map(len, by_model))]
    # LightGBM turns spaces in names into underscores, so prefer the names with the fewest.
    named = min(by_model, key=lambda c: sum(str(spec.name or "_").count("_") for spec in c))
    pairs = zip(named, zip(*by_model, strict=True), strict=True)
    return [most_particular(*uses)._replace(name=spec.name) for spec, uses in pairs]
