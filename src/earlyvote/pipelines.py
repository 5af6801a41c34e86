"""A model's transformers as our own steps, for whatever must see inside them."""

from collections.abc import Sequence
from typing import Any

from earlyvote.inputs.schema import UNKNOWN, ColumnSpec, estimator_columns, with_names
from earlyvote.model import Model
from earlyvote.transforms.base import NotPlainError, Step, wants_of


def plain_steps(transformers: Sequence[Any]) -> list[Step]:
    """Raise `NotPlainError` if one has no plain form."""
    if all(isinstance(step, Step) for step in transformers):
        return list(transformers)
    from earlyvote.importers.sklearn_transformers import read_steps  # It imports scikit-learn.

    return [step for transformer in transformers for step in read_steps(transformer)]


def input_columns(model: Model) -> list[ColumnSpec]:
    """Give one entry for each of the user's columns, or none if even their number is unknown."""
    try:
        steps = plain_steps(model.transformers)
    except NotPlainError:
        return estimator_columns(model.transformers[0])
    if not steps:
        return model.engine.columns
    later = model.engine.columns or [UNKNOWN] * steps[-1].width
    unnamed = [spec._replace(name=None) for spec in later]
    return with_names(wants_of(steps, unnamed), steps[0].schema.names)
