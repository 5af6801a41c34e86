"""What an estimator that runs its own code expects in each column, read from its first steps."""

from earlyvote.importers.wrappers import unwrap
from earlyvote.inputs.schema import UNKNOWN, ColumnSpec, estimator_columns, with_names
from earlyvote.model.steps.base import Step, wants_of
from earlyvote.model.steps.compose import ByColumn


def read_steps(model: object) -> list[Step]:
    from earlyvote.importers.sklearn.transformers import read_pipeline  # It is slow to import.

    return read_pipeline(unwrap(model)[1], None)


def foreign_columns(model: object) -> tuple[list[ColumnSpec], bool]:
    """Return what is known of a model's columns, and whether it finds a frame's columns by name."""
    if not (steps := read_steps(model)):
        return estimator_columns(model), False
    schema, specs = steps[0].schema, estimator_columns(model)
    if all(step.width for step in steps) and not steps[0].takes_texts:
        specs = with_names(wants_of(steps, [UNKNOWN] * steps[-1].width), schema.names)
    return specs, picks_by_name(steps[0])


def picks_by_name(step: Step) -> bool:
    """Whether the step is a ColumnTransformer that takes a frame's columns in any order."""
    return isinstance(step, ByColumn) and not step.selects and step.schema.names is not None
