"""Choosing the intake of a cascade, and the engine of each of its stages."""

from collections.abc import Callable, Iterable
from typing import Any

from earlyvote.model.cascade.columns import TableLayout
from earlyvote.model.cascade.layout import RowLayout, TextLayout
from earlyvote.model.cascade.neighbours import NeighbourVote, Scaling
from earlyvote.model.cascade.stages import (
    Distilled,
    FittedEstimator,
    ImportedClassifier,
    OpaqueClassifier,
    Stage,
)
from earlyvote.model.model import Model
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.runtime.cascade.distilled import DistilledEngine
from earlyvote.runtime.cascade.engine import CascadeEngine
from earlyvote.runtime.cascade.estimator import EstimatorEngine
from earlyvote.runtime.cascade.intake import Intake, TableIntake, TextIntake
from earlyvote.runtime.cascade.original import ImportedEngine, OpaqueEngine
from earlyvote.runtime.cascade.stage import StageEngine
from earlyvote.runtime.outputs import Compiled


def cascade_engine(
    scorer: Cascade[Any],
    compile_child: Callable[[Model], Compiled],
    reuse: Iterable[StageEngine | None] = (),
) -> CascadeEngine:
    """``reuse`` holds engines that some stages already have, such as from training."""
    ready = {engine.stage: engine for engine in reuse if engine is not None}

    def engine_of(stage: Stage) -> StageEngine:
        return ready.get(stage) or stage_engine(stage, compile_child)

    early = [None if stage is None else engine_of(stage) for stage in scorer.early]
    return CascadeEngine(scorer, _intake(scorer.layout), early, engine_of(scorer.last))


def stage_engine(stage: Stage, compile_child: Callable[[Model], Compiled]) -> StageEngine:
    match stage:
        case Distilled():
            return DistilledEngine(stage, compile_child(stage.model))
        case ImportedClassifier():
            return ImportedEngine(stage, compile_child(stage.model))
        case OpaqueClassifier():
            return OpaqueEngine(stage)
        case FittedEstimator():
            return EstimatorEngine(stage)
        case NeighbourVote():
            from earlyvote.runtime.cascade.neighbours import VoteEngine  # It loads many kernels.

            return VoteEngine(stage)
    raise TypeError(f"No engine runs a stage of the kind {type(stage).__name__}.")


def _intake(layout: RowLayout) -> Intake:
    match layout:
        case TableLayout():
            return TableIntake(layout)
        case TextLayout():
            return TextIntake()
        case Scaling():
            from earlyvote.runtime.cascade.neighbours import ScalingIntake

            return ScalingIntake(layout)
    return Intake()
