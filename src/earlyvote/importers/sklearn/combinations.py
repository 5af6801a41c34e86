"""Calibrated classifiers, voting and bagging, in which each part is a whole converted model."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.calibration import CalibratedClassifierCV
from sklearn.isotonic import IsotonicRegression
from sklearn.utils.fixes import parse_version

from earlyvote.importers.importer import Imported, check_fitted
from earlyvote.importers.own_code import refuse_own_code
from earlyvote.importers.sklearn import linear
from earlyvote.importers.wrappers import bare, unwrap
from earlyvote.model.heads.calibrators import Calibrator
from earlyvote.model.heads.classes import VoteHead
from earlyvote.model.members.ensemble import MemberEnsemble
from earlyvote.model.members.member import Member
from earlyvote.model.model import Model
from earlyvote.model.scorers.ensembles import Combination, Part, SideBySide
from earlyvote.model.scorers.linear import LinearScorer
from earlyvote.model.scorers.members import MemberScorer
from earlyvote.model.scorers.trees import TreeScorer

_MOST_SHARING_TEXT = 10

ReadModel = Callable[[Any], tuple[Model, Imported]]
ReadPart = Callable[[Any, bool], tuple[Model, Imported]]
"""Its second argument says whether to keep the model's decision threshold."""


def read_calibrated(model: CalibratedClassifierCV, read_model: ReadModel) -> Imported:
    check_fitted(model, hasattr(model, "calibrated_classifiers_"))
    classes, members, n_jobs = np.array(model.classes_), [], None
    for place, fold in enumerate(model.calibrated_classifiers_):
        for piece in (fold, *fold.calibrators):
            refuse_own_code(model, piece, "sklearn")
        inner, imported = read_model(fold.estimator)
        part = Part(inner, _read_calibrator(fold, inner, classes))
        members.append(Member(part, f"{place} (a fold)", "predict_proba"))
        n_jobs = imported.n_jobs
    ensemble = MemberEnsemble(tuple(members), np.arange(len(classes)), soft=True)
    unlike = "a CalibratedClassifierCV's folds share their training rows"
    return Imported(Combination(ensemble), _mean_head(ensemble, classes), n_jobs, unlike=unlike)


def _read_calibrator(fold: Any, inner: Model, classes: NDArray[Any]) -> Calibrator:
    name = type(bare(fold.estimator)).__name__
    if not inner.gives_one_class:
        raise TypeError(f"CalibratedClassifierCV is not supported around a {name}.")
    # A fitted estimator does not record its release, and behaves as the installed one dictates.
    takes_logits = parse_version(sklearn.__version__).release >= (1, 10)
    takes_logits &= hasattr(fold.estimator, "predict_proba")
    has_margins = hasattr(fold.estimator, "decision_function")
    if not takes_logits and ("decision_function" in inner.methods) != has_margins:
        raise TypeError(
            f"This CalibratedClassifierCV reads the decision_function of a {name}, which cannot "
            "be reproduced."
        )
    curves = tuple(_read_curve(fold.method, calibrator) for calibrator in fold.calibrators)
    if fold.method == "temperature" or len(classes) == 2:  # One curve serves all classes.
        places = np.array([len(classes) == 2], np.int64)
    else:  # A fold may have seen only some of the classes.
        places = np.searchsorted(classes, fold.estimator.classes_)[: len(curves)]
    return Calibrator(fold.method, len(classes), places, curves, takes_logits, _weighs_knots())


@functools.cache
def _weighs_knots() -> bool:
    """Whether the installed SciPy interpolates by weighting two knots, and not by a slope.

    Only a slope keeps a flat curve exactly flat, so this tests a flat curve.
    """
    x = np.linspace(0, 1, 64, dtype=np.float32)
    flat = IsotonicRegression().fit(x[[0, -1]], np.full(2, 0.7, np.float32))
    return len(np.unique(flat.predict(x))) > 1


def _mean_head(ensemble: MemberEnsemble, classes: NDArray[Any]) -> VoteHead:
    """Return the head that averages the parts. An unweighted mean of float32 parts is float32."""
    head = ensemble.make_head(classes)
    are_narrow = all(member.model.precision is np.float32 for member in ensemble.members)
    return replace(head, dtype="float32") if are_narrow and ensemble.weights is None else head


def _read_curve(method: str, calibrator: Any) -> Any:
    if method == "sigmoid":
        return np.array([[calibrator.a_], [calibrator.b_]])
    if method == "isotonic":
        return np.array([calibrator.X_thresholds_, calibrator.y_thresholds_])
    if method == "temperature":
        return np.full((2, 1), calibrator.beta_)
    raise TypeError(f"CalibratedClassifierCV's method {method!r} is not supported.")


def with_converted_members(
    model: Any, imported: Imported, read_model: ReadPart, has_importer: Callable[[Any], bool]
) -> Imported:
    """Convert the members of an ensemble, if all of them are tree models or linear models.

    That covers soft voting, hard voting with a linear member, and bagged linear models.
    """
    scorer = imported.scorer
    if type(scorer) is not MemberScorer:
        return imported
    ensemble, originals = scorer.ensemble, [member.model for member in scorer.ensemble.members]
    is_linear = [linear.is_linear(unwrap(original)[0]) for original in originals]
    # Look at every member first, so that no forest is converted in vain.
    if ensemble.bagged:
        is_wanted = all(map(linear.is_linear, originals))
    else:
        is_wanted = (ensemble.soft or any(is_linear)) and all(map(has_importer, originals))
    if not is_wanted:
        return imported
    try:
        # A member's threshold matters only if its labels are its vote.
        read = [read_model(member.model, member.method == "predict") for member in ensemble.members]
    except (TypeError, ValueError):  # A member is refused, so all of them run their own code.
        return imported
    if not all(_can_vote(part) for part, _ in read):
        return imported
    members = tuple(
        replace(member, model=Part(_on_all_columns(part, member, ensemble)), features=None)
        for member, (part, _) in zip(ensemble.members, read, strict=True)
    )
    ensemble = replace(ensemble, members=members, schema=None, plain=False)
    n_jobs = imported.n_jobs or next((own.n_jobs for _, own in read if own.n_jobs), None)
    head = _mean_head(ensemble, np.array(model.classes_)) if ensemble.soft else imported.head
    return imported._replace(scorer=Combination(ensemble), head=head, n_jobs=n_jobs)


def _can_vote(model: Model) -> bool:
    """A part's decision threshold cannot be stored, so a member with one is not converted."""
    is_converted = isinstance(model.scorer, TreeScorer | LinearScorer | Combination)
    if not (is_converted and model.gives_one_class):
        return False
    return model.class_head.threshold is None and model.class_head.answer_table.ndim == 1


def _on_all_columns(part: Model, member: Member, ensemble: MemberEnsemble) -> Model:
    """Give a bagged linear model the ensemble's columns, with weights of 0 for those it lacks."""
    scorer, schema = part.scorer, ensemble.schema
    if not (ensemble.bagged and schema and isinstance(scorer, LinearScorer)):
        return part
    weights = np.zeros((schema.n_columns, scorer.n_scores))
    drawn = np.arange(schema.n_columns) if member.features is None else member.features
    np.add.at(weights, drawn, scorer.weights)  # A column may have been drawn more than once.
    schema = schema.with_conventions(allow_nan=False)
    return replace(part, scorer=LinearScorer(schema, weights, scorer.intercepts))


def share_steps(model: Model, prepend: Callable[[Model], Model]) -> Model:
    """Move a combination's converted steps into its parts, so that each part can fuse them."""
    scorer, has_foreign = model.scorer, any(step.is_foreign for step in model.steps)
    if not isinstance(scorer, Combination | SideBySide) or has_foreign:
        return model
    are_fusable = all(isinstance(c.scorer, TreeScorer | LinearScorer) for c in scorer.children)
    if not (model.steps and are_fusable):
        return model
    # Each part would tokenise every text again, and a file would repeat the vocabulary for each.
    has_text = any(part.takes_texts for step in model.steps for part in step.parts())
    if has_text and len(scorer.children) > _MOST_SHARING_TEXT:
        return model
    return Model(scorer.with_children(prepend), model.head)
