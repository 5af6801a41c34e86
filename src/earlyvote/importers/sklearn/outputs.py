"""scikit-learn's meta-estimators that join or transform the predictions of the models inside."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csc_matrix, issparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.multiclass import OneVsRestClassifier, _ConstantPredictor
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
)

from earlyvote.importers.importer import Imported, check_fitted
from earlyvote.model.heads.head import Head
from earlyvote.model.heads.links import Floats, Link
from earlyvote.model.heads.numbers import NumberHead
from earlyvote.model.heads.several import ConstantHead, MeanHead, OneVsRestHead, OutputsHead
from earlyvote.model.heads.targets import FUNCTIONS, TargetHead
from earlyvote.model.model import Model, Scorer
from earlyvote.model.scorers.ensembles import SideBySide
from earlyvote.model.scorers.linear import LinearScorer

ReadModel: TypeAlias = Callable[[Any], tuple[Model, Imported]]
_Operations: TypeAlias = list[tuple[str, Floats]]
_NO_OPERAND = np.empty(0)


def _read_part(outer: object, inner: object, read_model: ReadModel) -> tuple[Model, Imported]:
    try:
        return read_model(inner)
    except TypeError as error:
        raise TypeError(f"Cannot use the model in this {type(outer).__name__}. {error}") from error


def _join(model: Any, read_model: ReadModel, make: Callable[[tuple[Head, ...]], Head]) -> Imported:
    check_fitted(model, hasattr(model, "estimators_"))
    heads: list[Head] = []
    parts, n_jobs = [], None
    for estimator in model.estimators_:
        if isinstance(estimator, _ConstantPredictor):
            heads.append(ConstantHead(int(estimator.y_[0])))
            continue
        part, imported = _read_part(model, estimator, read_model)
        is_unread = part.scorer.has_decisions or part.head.task == "outlier detector"
        if isinstance(model, OneVsRestClassifier) and is_unread:
            raise TypeError(
                "This OneVsRestClassifier reads the decision_function of a "
                f"{type(estimator).__name__}, which cannot be reproduced."
            )
        if part.head.answers(np.ones((1, part.head.n_scores))).shape != (1,):
            raise TypeError(
                f"This {type(model).__name__} holds a {type(estimator).__name__} that gives each "
                "row several answers, which is not supported. Accelerate each of its estimators_."
            )
        heads.append(part.head)
        # The joint head needs each part's raw scores, so give the part an identity head.
        parts.append(replace(part, head=NumberHead(Link("identity"), part.scorer.n_scores)))
        n_jobs = n_jobs or imported.n_jobs
    if not parts:
        raise ValueError(f"This {type(model).__name__} saw only one label, so it holds no model.")
    return Imported(_side_by_side(parts), make(tuple(heads)), n_jobs or model.n_jobs)


def _side_by_side(parts: list[Model]) -> Scorer:
    """Linear models on the same columns become one, which reads each row only once."""
    linear = [p.scorer for p in parts if isinstance(p.scorer, LinearScorer) and not p.steps]
    if len(linear) < len(parts) or len({(s.schema.n_columns, s.schema.names) for s in linear}) > 1:
        return SideBySide(parts)
    weights, intercepts = [s.weights for s in linear], [s.intercepts for s in linear]
    return LinearScorer(linear[0].schema, np.hstack(weights), np.concatenate(intercepts))


def _read_outputs(model: MultiOutputRegressor, read_model: ReadModel) -> Imported:
    return _join(model, read_model, OutputsHead)


def _read_mean(model: VotingRegressor, read_model: ReadModel) -> Imported:
    weights = model._weights_not_none
    given = None if weights is None else np.array(weights)
    if given is not None and given.dtype != np.float32:  # float32 weights keep a float32 mean.
        given = given.astype(float)
    return _join(model, read_model, lambda heads: MeanHead(heads, given))


def _read_one_vs_rest(model: OneVsRestClassifier, read_model: ReadModel) -> Imported:
    def make(heads: tuple[Head, ...]) -> Head:
        gives: Any = _type_of_flags(model) if model.multilabel_ else "label"
        return OneVsRestHead(heads, np.array(model.classes_), gives, _last_wins_ties())

    return _join(model, read_model, make)


def _type_of_flags(model: OneVsRestClassifier) -> str:
    """Return the name of the type of multilabel predictions, which differs between releases."""
    flags = model.label_binarizer_.inverse_transform(
        csc_matrix((1, len(model.classes_)), dtype=int)
    )
    return type(flags).__name__ if issparse(flags) else "flags"


def _last_wins_ties() -> bool:
    """Whether the installed scikit-learn breaks a tie in favour of the last class."""
    from sklearn.dummy import DummyClassifier

    rows = np.zeros((3, 1))
    return bool(OneVsRestClassifier(DummyClassifier()).fit(rows, [0, 1, 2]).predict(rows)[0])


def _read_target(model: TransformedTargetRegressor, read_model: ReadModel) -> Imported:
    check_fitted(model, hasattr(model, "regressor_"))
    inner, imported = _read_part(model, model.regressor_, read_model)
    if inner.head.task not in ("regressor", "ranker"):
        raise TypeError(f"This TransformedTargetRegressor holds a {inner.head.task}.")
    head = _undo_target(inner.head, model.transformer_, model._training_dim == 1)
    return imported._replace(
        scorer=inner.scorer, head=head, steps=inner.steps, originals=inner.originals
    )


def _undo_target(inner: Head, transformer: Any, is_flat: bool) -> TargetHead:
    """Invert the target's transform by plain operations if they are exact, or by its own code."""
    own = TargetHead(inner, (), (), is_flat, copy.deepcopy(transformer))
    sample = inner.answers(np.zeros((1, inner.n_scores))).reshape(1, -1)
    probe = np.linspace(0.1, 7, 64, dtype=sample.dtype)[:, None].repeat(sample.size, axis=1)
    operations = _inverse_operations(transformer)
    # Releases differ in whether they first round the operands to the predictions' dtype.
    for dtype in () if operations is None else (sample.dtype, np.dtype(np.float64)):
        names = tuple(name for name, _ in operations or ())
        operands = tuple(np.array(operand, dtype) for _, operand in operations or ())
        # One target may have several outputs, such as quantiles, which share its scale.
        operands = tuple(own.repeat(sample.size) if own.size == 1 else own for own in operands)
        plain = TargetHead(inner, names, operands, is_flat)
        ours, theirs = plain.undo(probe.copy()), own.undo(probe.copy())
        if ours.dtype == theirs.dtype and np.array_equal(ours, theirs):
            return plain
    return own


def _inverse_operations(step: Any) -> _Operations | None:
    found: Sequence[tuple[str, Floats | None]]
    if type(step) is FunctionTransformer and not step.inv_kw_args:
        if step.inverse_func is None:
            return []
        found = [(n, _NO_OPERAND) for n in FUNCTIONS if step.inverse_func is getattr(np, n)]
    elif type(step) is StandardScaler:
        found = [("multiply", step.scale_), ("add", step.mean_ if step.with_mean else None)]
    elif type(step) is RobustScaler:
        found = [("multiply", step.scale_), ("add", step.center_)]
    elif type(step) is MinMaxScaler:
        found = [("subtract", step.min_), ("divide", step.scale_)]
    elif type(step) is MaxAbsScaler:
        found = [("multiply", step.scale_)]
    else:
        return None
    return [(name, operand) for name, operand in found if operand is not None] if found else None


READERS: dict[type, Callable[[Any, ReadModel], Imported]] = {
    MultiOutputRegressor: _read_outputs,
    MultiOutputClassifier: _read_outputs,
    VotingRegressor: _read_mean,
    OneVsRestClassifier: _read_one_vs_rest,
    TransformedTargetRegressor: _read_target,
}
