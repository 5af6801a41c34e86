"""Telling the user which steps of a pipeline still run their own code, why, and what to do."""

from typing import Any

from earlyvote.importers.own_code import cause_of_keeping, package_of
from earlyvote.model.model import Model

_LIBRARIES = "sklearn", "category_encoders", "feature_engine", "skrub", "imblearn"
_MOST_LISTED = 5


def has_foreign_steps(model: Model) -> bool:
    return any(step.is_foreign for part in model.walk() for step in part.steps)


def is_users_own(transformer: Any) -> bool:
    """Whether this is a user's function or class, which may be traced."""
    has_function = getattr(transformer, "func", None) is not None
    return has_function or package_of(type(transformer)) not in _LIBRARIES


def describe_foreign_steps(model: Model) -> str | None:
    """Return the text of the warning about a model's foreign steps, if it has any."""
    parts = (part for own in model.walk() for step in own.steps for part in step.parts())
    if not (lines := list(dict.fromkeys(_describe(p) for p in parts if p.kind == "foreign"))):
        return None
    more = [f"There are {len(lines) - _MOST_LISTED} more."] * (len(lines) > _MOST_LISTED)
    start = "Part of this pipeline runs its own code, so it is slower, and saving it needs skops."
    return "\n- ".join([start, *lines[:_MOST_LISTED], *more])


def _describe(step: Any) -> str:
    transformer, name = step.transformer, step.schema.owner
    if function := getattr(getattr(transformer, "func", None), "__name__", None):
        name += f"({function})"
    if cause_of_keeping(transformer):
        return f"{step.reason}. Upgrade earlyvote."
    if not is_users_own(transformer):
        reason = step.reason or "earlyvote has no version of it with these options"
        return f"{name}: {reason}. Use a step that docs/pipelines.md lists, or apply it beforehand."
    if not step.reason:
        return f"{name}: tracing it needs some training rows. Pass them as example=."
    return f"{name}: {step.reason}. Keep to the operations that docs/pipelines.md lists."
