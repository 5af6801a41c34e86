"""What an importer is, and what it gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError

from earlyvote.heads.classes import ClassHead, MarginHead
from earlyvote.heads.links import Link
from earlyvote.inputs.schema import Conventions, Schema
from earlyvote.rules.engine import Engine
from earlyvote.trees.engine import TreeEngine
from earlyvote.trees.ensemble import TreeEnsemble


class Imported(NamedTuple):
    engine: Engine
    head: ClassHead
    n_jobs: int | None = None
    n_training_rows: int | None = None
    has_labels: bool = True
    """False for a Booster or a file, whose classes are only numbered."""
    unlike: str | None = None
    """Why the members do not look exchangeable, if they do not."""
    assumed_alike: bool = False
    """Whether nothing shows how they were trained."""


class Importer(NamedTuple):
    """One library's models. The library itself is imported only if the user has done so."""

    classes: Callable[[], tuple[type, ...]]
    """Those that it reads. A subclass must have kept its base's way of predicting."""
    read: Callable[[Any], Imported]
    file_starts: tuple[bytes, ...] = ()
    """How the library's own files begin."""
    read_file: Callable[[bytes], Imported] | None = None


def import_margins(
    schema: Schema, trees: TreeEnsemble, link: Link, label_by: Any, classes: NDArray[Any] | None
) -> Imported:
    """Put a boosted model's parts together. Without ``classes``, they are numbered."""
    labels = np.arange(link.count_classes(trees.n_scores)) if classes is None else np.array(classes)
    dtype: Any = trees.values.dtype.name
    head = MarginHead(labels, link, label_by, trees.n_scores, dtype)
    return Imported(TreeEngine(schema, trees), head, has_labels=classes is not None)


def read_schema(estimator: Any, conventions: Conventions | None = None) -> Schema:
    """Give a scikit-learn estimator's columns."""
    names = getattr(estimator, "feature_names_in_", None)
    names = None if names is None else tuple(map(str, names))
    owner = type(estimator).__name__
    return Schema(int(estimator.n_features_in_), names, owner, conventions or Conventions())


def check_fitted(model: object, is_fitted: bool) -> None:
    if not is_fitted:
        name = type(model).__name__
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
