"""Reading any model that we support, and saying why another is refused."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, is_regressor
from sklearn.calibration import CalibratedClassifierCV

from earlyvote.heads.classes import ClassHead, MarginHead, Threshold
from earlyvote.heads.head import Head
from earlyvote.importers.files import import_file
from earlyvote.importers.importer import SCIKIT_LEARN, Imported, Library
from earlyvote.importers.members import check_classes, kind_of, read_list
from earlyvote.importers.registry import IMPORTERS
from earlyvote.importers.sklearn_combinations import read_calibrated, share_steps, with_tree_members
from earlyvote.importers.sklearn_ensembles import import_members
from earlyvote.importers.sklearn_outputs import READERS
from earlyvote.importers.wrappers import predicts_like, read_threshold, unwrap
from earlyvote.inputs.containers import is_instance
from earlyvote.members.ensemble import EnsembleEngine
from earlyvote.members.member import Outputs
from earlyvote.model import Model
from earlyvote.transforms.base import split_lazy

_RELABELLERS = {"OneVsOneClassifier", "OutputCodeClassifier"}


class ListOptions(NamedTuple):
    """What a list of members cannot say for itself."""

    classes: Sequence[object] | NDArray[Any] | None = None
    voting: str = "hard"
    outputs: Outputs = None
    weights: ArrayLike | None = None


def import_model(
    original: object, options: ListOptions, batch_size: int | None, decision_threshold: float | None
) -> tuple[Model, Imported]:
    """Give the model, and what else its importer learned."""
    transformers: list[BaseEstimator]
    if (members := as_members(original)) is not None:
        imported, transformers, labeller = _import_list(members, options), [], None
        majors, parts = {}, members
    else:
        inner, transformers, labeller = unwrap(original)
        imported, library = _import_estimator(inner)
        imported = _apply_options(imported, options)
        majors = {library: imported.file_major or _installed_major(library)}
        parts = [original]
    if any(type(part).__module__.startswith("sklearn.") for part in parts):
        majors[SCIKIT_LEARN] = _installed_major(SCIKIT_LEARN)
    _warn_of_untested(majors)
    engine, head = imported.engine, imported.head
    if isinstance(engine, EnsembleEngine):
        engine = type(engine)(replace(engine.ensemble, batch_size=batch_size))
    if labeller is not None or decision_threshold is not None:
        head = _with_threshold(head, labeller, decision_threshold)
    model = Model(engine, head, imported.steps, imported.originals)
    return with_transformers(model, transformers), imported


def with_transformers(model: Model, transformers: Sequence[Any]) -> Model:
    """Put a pipeline's transformers in front of a model's own steps."""
    if not transformers:
        return model
    from earlyvote.importers.sklearn_transformers import read_pipeline  # It is slow to import.

    earlier, own = split_lazy(model.steps)
    originals = [*transformers, *(model.originals or earlier)]
    steps = [*read_pipeline(originals, own[0].schema if own else model.engine.schema), *own]
    whole = replace(model, steps=steps, originals=originals)
    return share_steps(whole, lambda part: with_transformers(part, originals))


def import_part(original: object) -> tuple[Model, Imported]:
    """Read a model inside another."""
    model, imported = import_model(original, ListOptions(), None, None)
    if not model.engine.has_exact_scores:
        name = type(unwrap(original)[0]).__name__
        raise TypeError(f"Cannot accelerate a {name} inside a model that reads its probabilities.")
    return model, imported


def _import_for_scores(original: object) -> tuple[Model, Imported]:
    """Read a model whose labels play no part, and so without any threshold."""
    inner, transformers, _ = unwrap(original)
    model, imported = import_part(inner)
    return with_transformers(model, transformers), imported


def as_members(original: Any) -> list[object] | None:
    """Give the members of a list of any kind, or None for one model."""
    is_list = isinstance(original, list | tuple) or is_instance(original, "torch.nn", "ModuleList")
    return list(original) if is_list else None


def _installed_major(library: Library) -> int:
    version = getattr(sys.modules.get(library.module), "__version__", "0")  # A bare checkout's.
    return int(version.partition(".")[0])


def _warn_of_untested(majors: dict[Library, int]) -> None:
    newer = [
        f"{library.name} {major} (tested: up to {library.tested_major})"
        for library, major in majors.items()
        if major > library.tested_major
    ]
    if newer:
        warnings.warn(
            f"This model is from {' and '.join(newer)}, which earlyvote may misread. Check it on "
            "your own rows, with audit(X, original=model) or earlyvote convert --verify FILE.",
            stacklevel=4,
        )


def _import_estimator(model: object) -> tuple[Imported, Library]:
    if isinstance(model, str | os.PathLike):
        return import_file(Path(model))
    if predicts_like(model, CalibratedClassifierCV):
        return read_calibrated(model, _import_for_scores), SCIKIT_LEARN
    for kind, read in READERS.items():
        if predicts_like(model, kind):
            return read(model, import_part), SCIKIT_LEARN
    for importer in IMPORTERS:
        if any(predicts_like(model, kind) for kind in importer.classes()):
            imported = with_tree_members(model, importer.read(model), _import_for_scores)
            return imported, importer.library
    raise TypeError(_why_refused(model))


def _apply_options(imported: Imported, options: ListOptions) -> Imported:
    if options.classes is not None and imported.head.labels is None:
        raise ValueError(f"classes has no meaning for a {imported.head.task}. Leave it out.")
    if not imported.has_labels and options.classes is not None:
        assert isinstance(imported.head, ClassHead)
        head = replace(imported.head, classes=check_classes(options.classes))
        imported, options = imported._replace(head=head), options._replace(classes=None)
    for option, value in options._asdict().items():
        if value is not None and not (option == "voting" and value == "hard"):
            schema = imported.engine.schema
            owner = "VotingClassifier" if imported.unlike or schema is None else schema.owner
            raise ValueError(f"{option} is for a list of members. A {owner} has its own.")
    return imported


def _import_list(models: list[object], options: ListOptions) -> Imported:
    classes, voting, outputs, weights = options
    if voting not in ("hard", "soft"):
        raise ValueError(f'voting must be "hard" or "soft"; got {voting!r}.')
    if outputs not in (None, "logits", "probabilities"):
        raise ValueError(f'outputs must be "logits", "probabilities" or None; got {outputs!r}.')
    ensemble = read_list(models, classes, voting == "soft", outputs, weights)
    unlike = "the members are of different types" if len(set(map(kind_of, models))) > 1 else None
    return import_members(ensemble, ensemble.labels)._replace(unlike=unlike, assumed_alike=True)


def _with_threshold(head: Head, labeller: object, value: float | None) -> ClassHead:
    name, place, on_margin = type(labeller).__name__, 1, False
    name = "decision_threshold" if labeller is None else name
    if not isinstance(head, ClassHead):
        way_out = " To cut its score, use bands=[threshold]." if head.has_score else ""
        raise ValueError(f"{name} is not supported for this {head.task}.{way_out}")
    if len(head.classes) != 2:
        raise ValueError(f"{name} is for two classes, but the model has {len(head.classes)}.")
    if labeller is not None:
        if value is not None:
            raise ValueError(f"A {name} has its own threshold. Leave decision_threshold out.")
        value, place, on_margin = read_threshold(labeller, head.classes.tolist())
        if isinstance(head, MarginHead):  # The wrapper's labels are its own.
            head = replace(head, labels_as_column=False)
    if on_margin and not head.has_lone_margin:
        raise TypeError(
            f'A {name} with response_method="decision_function" is not supported around this '
            'model. Use response_method="predict_proba".'
        )
    # NumPy compares a plain float in the array's precision, and the original leaves it to NumPy.
    precision = np.result_type(head.precision, value)
    return replace(head, threshold=Threshold(float(precision.type(value)), place, on_margin))


def _why_refused(model: object) -> str:
    name = type(model).__name__
    if isinstance(model, type):
        return f"{model.__name__} is a class, not a model. Make one, fit it, and pass that."
    if name in _RELABELLERS:
        return (
            f"{name} changes the labels of the model inside it, so an early vote would not give "
            "its labels. Accelerate the inner model if its own labels will do."
        )
    if any(isinstance(model, (*importer.classes(), *READERS)) for importer in IMPORTERS):
        return (
            f"{name} has its own predict, or another method that its answers go through, which "
            "cannot be reproduced. Pass the library's plain model."
        )
    if name == "RandomTreesEmbedding":
        return f"{name} is a transformer. Pass a Pipeline that ends in a model that predicts."
    if isinstance(model, BaseEstimator) and is_regressor(model):
        return (
            f"{name} is not among the regressors that earlyvote takes: scikit-learn's trees, "
            "forests, bagged trees and gradient boosting, XGBoost, LightGBM and CatBoost."
        )
    return (
        f"Cannot accelerate a {name}. Pass a fitted tree model, BaggingClassifier or "
        "VotingClassifier, alone or inside a Pipeline, a search or a CalibratedClassifierCV, or "
        "a list of members."
    )
