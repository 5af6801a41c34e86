"""The scorer of a cascade: stages in order, of which the first that is sure of a row answers it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from earlyvote.inputs.schema import ColumnSpec, Schema
from earlyvote.model.cascade.columns import TableLayout
from earlyvote.model.cascade.features import Features
from earlyvote.model.cascade.layout import RowLayout, TextLayout
from earlyvote.model.cascade.stages import Distilled, ImportedClassifier, OpaqueClassifier, Stage
from earlyvote.model.cascade.text import TextFeatures
from earlyvote.model.heads.classes import ClassHead, Threshold
from earlyvote.model.heads.staged import StagedHead
from earlyvote.model.model import Model, ReadModel, Scorer
from earlyvote.model.rules.cascade import CascadeInfo
from earlyvote.support.aliases import Record

AnyLayout = TypeVar("AnyLayout", bound=RowLayout)


@dataclass(frozen=True, eq=False)
class Cascade(Scorer, Generic[AnyLayout]):
    """Its members are its stages, and its raw scores are the last stage's probabilities.

    Each early stage has an `ExitRule`. Like a stopping rule, those come with each call, so that
    thresholds can be tried or moved without building the engine again.
    """

    kind = "staged"
    layout: AnyLayout
    early: Sequence[Stage | None]
    """The cheapest first. None holds the place of a stage that would have saved no time."""
    last: Stage
    """It answers every row that reaches it."""

    def __post_init__(self) -> None:
        if any(len(stage.classes) != self.n_scores for stage in self.stages):
            raise ValueError("The model is damaged: its stages do not fit together.")

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in (*self.early, self.last) if stage is not None]

    @cached_property
    def head(self) -> StagedHead:
        """The only head that suits it."""
        last, has_probabilities = self.last, "predict_proba" in self.last.methods
        return StagedHead(last.classes, has_probabilities, threshold=last.decision_threshold)

    @property
    def schema(self) -> Schema | None:  # type: ignore[override]
        return self.layout.schema

    @property
    def name(self) -> str:
        return "learned stage"

    @property
    def n_members(self) -> int:
        return len(self.early) + 1

    @property
    def n_scores(self) -> int:
        return len(self.last.classes)

    @property
    def columns(self) -> list[ColumnSpec]:
        return self.layout.columns

    @property
    def children(self) -> list[Model]:
        return [model for stage in self.stages for model in stage.children]

    @property
    def has_decisions(self) -> bool:
        return "decision_function" in self.last.methods

    @property
    def calls_estimators(self) -> bool:
        return True

    def repeatable(self) -> AbstractContextManager[object]:
        return self.last.repeatable()

    def describe(self, head: ClassHead) -> CascadeInfo:
        if not (
            isinstance(head, StagedHead)
            and head.threshold == self.head.threshold
            and head.has_probabilities <= self.head.has_probabilities
        ):
            raise ValueError("The model is damaged: its answers do not fit its stages.")
        return CascadeInfo(
            self.n_members, self.n_scores, threshold=head.threshold, costly_members=True
        )

    def to_record(self) -> Record:
        """A record holds one distilled stage, or none, and the original."""
        if len(self.early) != 1:
            raise TypeError(f"A predictor's file holds two stages, but this has {self.n_members}.")
        threshold = self.head.threshold
        record = {
            "kind": self.kind,
            "layout": self.layout.to_record(),
            "features": None,
            "texts": [],
            "parts": [model.to_record() for model in self.children],
            "foreign": None,
            "threshold": threshold and threshold._asdict(),
        }
        for stage in self.stages:
            record |= stage.record_fields()
        return record

    @classmethod
    def from_record(cls, record: Record, read_model: ReadModel) -> "Cascade[Any]":
        parts, features, foreign = record["parts"], record["features"], record["foreign"]
        texts = [TextFeatures.from_record(text) for text in record.get("texts", ())]
        has_stage = features is not None or bool(texts)
        if len(parts) != has_stage + (foreign is None):
            raise ValueError("The model is damaged: it lacks a stage, or has one too many.")
        threshold = record["threshold"] and Threshold(**record["threshold"])
        features = features and Features.from_record(features)
        first = Distilled(features, read_model(parts[0], None), texts) if has_stage else None
        last: Stage
        if foreign is None:
            last = ImportedClassifier(read_model(parts[-1], threshold))
        else:
            last = OpaqueClassifier(**foreign, threshold=threshold)
        is_table = bool(record["layout"]["specs"])
        layout = TableLayout.from_record(record["layout"]) if is_table else TextLayout()
        n_seen = len(layout.seen) if isinstance(layout, TableLayout) else None
        if first and n_seen != (features and features.schema.n_columns):
            raise ValueError("The model is damaged: its stages do not fit together.")
        return Cascade(layout, [first], last)
