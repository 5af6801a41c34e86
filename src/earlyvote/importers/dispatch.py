"""Choosing the importer for a model, and explaining why an unsupported model is refused."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, is_regressor
from sklearn.calibration import CalibratedClassifierCV

from earlyvote.importers.columns import foreign_columns
from earlyvote.importers.files import import_file
from earlyvote.importers.foreign_steps import has_foreign_steps
from earlyvote.importers.importer import Imported
from earlyvote.importers.members import check_classes, kind_of, read_list
from earlyvote.importers.own_code import overrides_of, predicts_like
from earlyvote.importers.registry import IMPORTERS
from earlyvote.importers.sklearn.combinations import (
    read_calibrated,
    share_steps,
    with_converted_members,
)
from earlyvote.importers.sklearn.ensembles import import_members
from earlyvote.importers.sklearn.outputs import READERS
from earlyvote.importers.sklearn.shortened import with_first_tree_only
from earlyvote.importers.verification.checks import (
    refuse_novelties,
    verify_members,
    verify_original,
)
from earlyvote.importers.verification.models import Example
from earlyvote.importers.verification.record import Findings, name_with_release
from earlyvote.importers.wrappers import WRAPPERS, as_members, read_threshold, unwrap
from earlyvote.importers.xgboost.names import with_example_names
from earlyvote.inputs.schema import ColumnSpec, most_particular
from earlyvote.model.heads.classes import ClassHead, MarginHead, Threshold
from earlyvote.model.heads.head import Head
from earlyvote.model.members.member import Outputs
from earlyvote.model.model import Model
from earlyvote.model.provenance import Provenance
from earlyvote.model.scorers.members import MemberScorer
from earlyvote.model.steps.base import Step, split_counters
from earlyvote.support.jit.background import without_kernels

_RELABELLERS = {"OneVsOneClassifier", "OutputCodeClassifier"}


class ListOptions(NamedTuple):
    """The options of `accelerate` that describe a plain list of members."""

    classes: Sequence[object] | NDArray[Any] | None = None
    voting: str = "hard"
    outputs: Outputs = None
    weights: ArrayLike | None = None


class Converted(NamedTuple):
    model: Model
    provenance: Provenance
    n_jobs: int | None
    """The original model's ``n_jobs``."""


def import_model(original: object, options: ListOptions, example: Example | None) -> Converted:
    """Convert a model and verify it. Raise `TypeError` for one that cannot be reproduced."""
    reader = _Reader()
    with without_kernels():  # Importers run some parts on a row or two, which needs no kernel.
        if (members := as_members(original)) is not None:
            model, imported = reader.read_list(members, options, example)
        else:
            model, imported = reader.read_whole(original, example)
            model = replace(model, head=_apply_options(model.head, imported, options))
    provenance = Provenance(reader.findings.summary(), imported.unlike, imported.assumed_alike)
    return Converted(model, provenance, imported.n_jobs)


def learned_columns(estimators: Sequence[object]) -> list[ColumnSpec]:
    """Return the columns expected by estimators that run their own code on the same rows.

    The list is empty if they disagree on the number of columns, or if none of them records it.
    """
    by_model = [columns for columns in map(_columns_of, estimators) if columns]
    if len(set(map(len, by_model))) != 1:
        return []
    named = next((columns for columns in by_model if columns[0].name), by_model[0])
    pairs = zip(named, zip(*by_model, strict=True), strict=True)
    return [most_particular(*uses)._replace(name=spec.name) for spec, uses in pairs]


def _columns_of(estimator: object) -> list[ColumnSpec]:
    """Return as much as can be read of its columns. Its own code runs even if nothing can."""
    columns: list[ColumnSpec] = []
    try:
        with warnings.catch_warnings(action="ignore"), without_kernels():
            if hasattr(estimator, "fit"):
                columns = foreign_columns(estimator)[0]
                if not columns or any(spec.kind == "unknown" for spec in columns):
                    columns = _ColumnReader().read(estimator)[0].columns
    except (TypeError, ValueError):  # No importer accepts it.
        pass
    except Exception as error:  # The user's properties and the library's code may raise anything.
        warnings.warn(
            f"Cannot read which columns this {type(estimator).__name__} expects ({error!r}), so "
            "it gets missing values and categories as you pass them. Pass them as in its fit.",
            stacklevel=2,
        )
    return columns


def _model_of(imported: Imported) -> Model:
    scorer = imported.scorer
    if type(scorer) is MemberScorer and scorer.calls_estimators:
        members = [member.model for member in scorer.ensemble.members]
        scorer = replace(scorer, learned_columns=learned_columns(members))
    return Model(scorer, imported.head, imported.steps, imported.originals)


def with_transformers(model: Model, transformers: Sequence[Any], findings: Findings) -> Model:
    """Put a pipeline's transformers in front of a model's own steps, and verify each."""
    if not transformers:
        return model
    from earlyvote.importers.verification.steps import verified_steps  # It is slow to import.

    originals = copy.deepcopy(list(transformers))  # Refitting must not change our model.
    steps = [step for original in originals for step in verified_steps(original, findings)]
    return _with_steps(model, steps, originals)


def _with_steps(model: Model, steps: Sequence[Step], originals: Sequence[Any]) -> Model:
    from earlyvote.importers.sklearn.transformers import read_pipeline  # It is slow to import.

    later, own = split_counters(model.steps)
    steps = read_pipeline([*steps, *later], own[0].schema if own else model.scorer.schema)
    originals = [*originals, *(model.originals or later)]
    whole = replace(model, steps=[*steps, *own], originals=originals)
    return share_steps(whole, lambda part: _with_steps(part, steps, originals))


def _with_pipeline(model: Model, steps: Sequence[Step]) -> Model:
    """Return the model with ``steps`` in place of its pipeline's."""
    bare = replace(model, steps=split_counters(model.steps)[1], originals=())
    return _with_steps(bare, steps, model.originals)


class _Reader:
    """Converts one model and the models inside it, and keeps what verification needs."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._inner: dict[type, tuple[object, Model, Imported]] = {}
        """The first estimator of each type, innermost first. Each is also verified on its own."""

    def read_whole(self, original: object, example: Example | None) -> tuple[Model, Imported]:
        model, imported = self.read(original)
        whole = with_example_names(model, example and example.rows)
        # If the example supplied category names, skip the inner models, which still lack them.
        for inner, part, its_import in self._inner.values() if whole is model else ():
            if inner is not original and verify_original(inner, part, its_import, None).whole:
                self.findings.parts[name_with_release(inner)] = None
        model, found = whole, verify_original(original, whole, imported, example)
        self.findings.whole = found.whole
        self.findings.note(*found.notes)
        if example and has_foreign_steps(model):
            from earlyvote.importers.tracing.pipelines import with_tracing  # Few models need it.

            model = with_tracing(model, example, self.findings, _with_pipeline)
        return model, imported

    def read_list(
        self, members: list[object], options: ListOptions, example: Example | None
    ) -> tuple[Model, Imported]:
        classes, voting, outputs, weights = options
        if voting not in ("hard", "soft"):
            raise ValueError(f'voting must be "hard" or "soft"; got {voting!r}.')
        if outputs not in (None, "logits", "probabilities"):
            raise ValueError(f'outputs must be "logits", "probabilities" or None; got {outputs!r}.')
        ensemble = read_list(members, classes, voting == "soft", outputs, weights)
        imported = import_members(ensemble, ensemble.labels)
        model = _model_of(imported)
        self.findings = verify_members(ensemble, model, example)
        are_alike = len(set(map(kind_of, members))) == 1
        unlike = None if are_alike else "the members are of different types"
        return model, imported._replace(unlike=unlike, assumed_alike=True)

    def read(self, original: object, with_threshold: bool = True) -> tuple[Model, Imported]:
        inner, transformers, labeller = unwrap(original)
        imported = self._import_estimator(inner)
        refuse_novelties(inner, labeller)
        model = _model_of(imported)
        self._inner.setdefault(type(inner), (inner, model, imported))
        if labeller is not None and with_threshold:
            model = replace(model, head=_with_threshold(model.head, labeller, None))
        return with_transformers(model, transformers, self.findings), imported

    def _read_part(self, original: object, with_threshold: bool = True) -> tuple[Model, Imported]:
        """Convert a model whose scores another model reads."""
        model, imported = self.read(original, with_threshold)
        if not model.scorer.has_exact_scores:
            name = type(unwrap(original)[0]).__name__
            raise TypeError(
                f"Cannot accelerate a {name} inside a model that reads its probabilities."
            )
        return model, imported

    def _import_estimator(self, model: object) -> Imported:
        for_scores = partial(self._read_part, with_threshold=False)  # It ignores labels.
        if isinstance(model, str | os.PathLike):
            imported, library = import_file(Path(model))
            return imported._replace(library=library)
        if predicts_like(model, CalibratedClassifierCV):
            return read_calibrated(model, for_scores)
        for kind, read in READERS.items():
            if predicts_like(model, kind):
                return read(model, self._read_part)
        for importer in IMPORTERS:
            if any(predicts_like(model, kind) for kind in importer.classes()):
                before, plain = dict(self._inner), importer.read(model)
                imported = with_converted_members(model, plain, self._read_part, _has_importer)
                if imported is plain:
                    self._inner = before  # The members run their own code, so skip them.
                return imported
        raise TypeError(_why_refused(model))


class _ColumnReader(_Reader):
    """Reads a model only for its ``columns``. It verifies nothing, and skips most of a forest."""

    def read(self, original: object, with_threshold: bool = True) -> tuple[Model, Imported]:
        inner, transformers, _ = unwrap(original)
        refuse_novelties(inner)
        model = _model_of(imported := self._import_estimator(with_first_tree_only(inner)))
        return _with_steps(model, transformers, transformers) if transformers else model, imported


def _has_importer(model: object) -> bool:
    kinds = (kind for importer in IMPORTERS for kind in importer.classes())
    return isinstance(unwrap(model)[0], (CalibratedClassifierCV, *kinds))


def _apply_options(head: Head, imported: Imported, options: ListOptions) -> Head:
    if options.classes is not None and head.labels is None:
        raise ValueError(f"classes has no meaning for a {head.task}. Leave it out.")
    if not imported.has_labels and options.classes is not None:
        assert isinstance(head, ClassHead)
        head = replace(head, classes=check_classes(options.classes))
        options = options._replace(classes=None)
    schema = imported.scorer.schema
    refuse_list_options(
        options, "VotingClassifier" if imported.unlike or schema is None else schema.owner
    )
    return head


def refuse_list_options(options: ListOptions, owner: str) -> None:
    for option, value in options._asdict().items():
        if value is not None and not (option == "voting" and value == "hard"):
            raise ValueError(f"{option} is for a list of members. A {owner} has its own.")


def with_options(
    model: Model, original: object, batch_size: int | None, decision_threshold: float | None
) -> Model:
    """Apply the options of `accelerate` that every kind of model accepts."""
    scorer, head = model.scorer, model.head
    if batch_size is not None and isinstance(scorer, MemberScorer):
        scorer = replace(scorer, ensemble=replace(scorer.ensemble, batch_size=batch_size))
    if decision_threshold is not None:
        head = _with_threshold(head, unwrap(original)[2], decision_threshold)
    return replace(model, scorer=scorer, head=head)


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
        if isinstance(head, MarginHead):  # The wrapper returns labels as a flat array.
            head = replace(head, labels_as_column=False)
    if on_margin and not head.has_lone_margin:
        raise TypeError(
            f'A {name} with response_method="decision_function" is not supported around this '
            'model. Use response_method="predict_proba".'
        )
    # Round the threshold as the original does: NumPy compares a Python float in the array's dtype.
    precision = np.result_type(head.precision, value)
    return replace(head, threshold=Threshold(float(precision.type(value)), place, on_margin))


def _why_refused(model: object) -> str:
    name = type(model).__name__
    if isinstance(model, type):
        return f"{model.__name__} is a class, not a model. Make one, fit it, and pass that."
    if name in _RELABELLERS:
        return (
            f"{name} changes the labels of the model inside it, so early exit would not give "
            "its labels. Accelerate the inner model if that model's labels are enough."
        )
    known = {kind for importer in IMPORTERS for kind in importer.classes()}
    known |= {*READERS, *WRAPPERS, CalibratedClassifierCV}
    if base := next((kind for kind in type(model).__mro__ if kind in known), None):
        return (
            f"{name} has its own prediction code, which cannot be reproduced: its own "
            f"{' and '.join(sorted(overrides_of(model, base)))}. Pass the library's plain model."
        )
    if name == "RandomTreesEmbedding":
        return f"{name} is a transformer. Pass a Pipeline that ends in a model that predicts."
    if isinstance(model, BaseEstimator) and is_regressor(model):
        return (
            f"{name} is not among the regressors that earlyvote takes: scikit-learn's trees, "
            "forests, bagged trees, gradient boosting and linear models, XGBoost, LightGBM and "
            "CatBoost."
        )
    return (
        f"Cannot accelerate a {name}. Pass a fitted tree model, linear model, BaggingClassifier or "
        "VotingClassifier, alone or inside a Pipeline, a search or a CalibratedClassifierCV, or "
        "a list of members."
    )
