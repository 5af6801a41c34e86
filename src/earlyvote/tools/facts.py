"""The inputs, outputs and description of any predictor or cascade, for the tools that run it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.lower import sort_steps
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.schema import TEXT, ColumnSpec, estimator_columns, most_particular
from earlyvote.model.heads.head import Task
from earlyvote.predictor import Predictor, model_of, provenance_of


class OutputColumn(NamedTuple):
    """One column of the result of ``predict``."""

    name: str
    labels: NDArray[Any] | None
    """Every label that the column can hold, or None if it holds numbers."""


def as_array(answers: Any) -> NDArray[Any]:
    """Convert a method's result to one dense array, with several outputs side by side."""
    if is_sparse(answers):
        return np.asarray(answers.toarray())
    return np.hstack(answers) if isinstance(answers, list) else np.asarray(answers)


def no_answers(model: Any) -> NDArray[Any]:
    """Return the result of ``predict`` for zero rows, which has the right dtype and width."""
    if not isinstance(model, Predictor) or model_of(model).gives_one_class:
        return np.asarray(model.classes_)[:0]
    head = model_of(model).head
    with np.errstate(all="ignore"):
        return as_array(head.answers(np.ones((1, head.n_scores))))[:0]


def outputs_of(model: Any) -> list[OutputColumn]:
    """Return the name and the possible labels of each column that ``predict`` returns."""
    empty, classes = no_answers(model), getattr(model, "classes_", None)
    if empty.ndim == 1:
        is_detector = classes is None and task_of(model) == "outlier detector"
        return [OutputColumn("prediction", np.array([-1, 1]) if is_detector else classes)]
    keys = np.arange(empty.shape[1])
    labels: list[NDArray[Any] | None] = [None] * len(keys)
    if isinstance(classes, list):
        labels = [own.astype(empty.dtype) for own in classes]
    elif classes is not None:  # Multilabel: one column of 0 or 1 for each class.
        keys, labels = probability_labels(model), [np.array([0, 1], empty.dtype)] * len(keys)
    return [OutputColumn(f"prediction_{key}", own) for key, own in zip(keys, labels, strict=True)]


def probability_labels(model: Any) -> NDArray[Any]:
    """Name each column of ``as_array(model.predict_proba(X))``."""
    if isinstance(classes := model.classes_, list):
        return np.array([f"{i}_{label}" for i, own in enumerate(classes) for label in own.tolist()])
    # XGBoost's classes_ are 0 and 1, however many labels a multilabel model has.
    shape = no_answers(model).shape[1:]
    return np.asarray(classes) if shape in ((), (len(classes),)) else np.arange(shape[0])


def task_of(model: object) -> Task:
    return model_of(model).head.task if isinstance(model, Predictor) else "classifier"


def bands_of(model: object) -> tuple[float, ...] | None:
    return model.rule_.bands if isinstance(model, Predictor) else None


def top_k_of(model: object) -> float | None:
    return model.rule_.top_k if isinstance(model, Predictor) else None


def why_no_probabilities(model: object) -> str | None:
    if hasattr(model, "predict_proba"):
        return None
    if bands_of(model):
        return "Bands have a score, and no probabilities."
    if isinstance(model, Predictor):
        return f"This {task_of(model)} gives no probabilities."
    return "This cascade's last stage gives no probabilities."


def wanted_columns(model: object) -> list[ColumnSpec]:
    """Return a spec for each input column, or an empty list if their number is unknown."""
    model = getattr(model, "predictor_", model)
    if isinstance(model, Predictor):
        return model_of(model).columns
    from earlyvote.estimators.knn import TwoStageKNNClassifier, neighbours_of

    if isinstance(model, TwoStageKNNClassifier):
        return neighbours_of(model).scaling.columns
    wanted = estimator_columns(model)
    # In a cascade, each column takes the most specific spec among the stages.
    by_stage = map(wanted_columns, getattr(model, "stages_", ()))
    for place, uses in enumerate(zip(*(c for c in by_stage if len(c) == len(wanted)), strict=True)):
        wanted[place] = most_particular(*uses)._replace(name=wanted[place].name)
    return wanted


def columns_or_text(model: object) -> list[ColumnSpec]:
    """Like `wanted_columns`, but a model that takes a list of strings has one column of text."""
    model = getattr(model, "predictor_", model)
    takes_texts = isinstance(model, Predictor) and model_of(model).takes_texts
    return [TEXT] if takes_texts else wanted_columns(model)


def describe(model: Any) -> dict[str, Any]:
    """Return a summary of the model, as values that JSON can hold."""
    model = getattr(model, "predictor_", model)
    wanted = wanted_columns(model)
    if isinstance(model, Predictor):
        facts = _describe_predictor(model)
    elif not hasattr(model, "stages_"):
        from earlyvote.estimators.knn import neighbours_of

        last = neighbours_of(model).last
        n_rows, k = len(last.rows), last.k
        facts = {"model": "nearest-neighbour cascade", "training_rows": n_rows, "neighbours": k}
        facts["promise"] = model.summary_
    else:
        facts = {
            "model": "cascade",
            "stages": [_name_of(stage) for stage in model.stages_],
            "thresholds": [None if t > 1 else t for t in model.thresholds_.tolist()],
            "accuracy_loss": model.accuracy_loss_,
        }
    return facts | {
        "task": task_of(model),
        **_describe_answers(model),
        "n_columns": len(wanted),
        "columns": [w.name for w in wanted if w.name is not None and w.kind != "unused"],
    }


def _describe_answers(model: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if (classes := getattr(model, "classes_", None)) is not None:
        is_list = isinstance(classes, list)
        facts["classes"] = [own.tolist() for own in classes] if is_list else classes.tolist()
    if no_answers(model).ndim > 1:
        facts["outputs"] = [output.name for output in outputs_of(model)]
    return facts


def _name_of(model: object) -> str:
    if isinstance(model, Predictor):
        return model_of(model).scorer.name
    return type(model).__name__


def _describe_predictor(fast: Predictor) -> dict[str, Any]:
    rule, steps = fast.rule_, model_of(fast).steps
    numbers = ["confidence"] * (rule.kind != "full")
    numbers += "max_disagreement", "disagreement", "bound", "decision_threshold"
    return {
        "model": _name_of(fast),
        "members": rule.n_members,
        "rule": rule.kind,
        **{name: value for name in numbers if (value := getattr(rule, name)) is not None},
        **({} if rule.bands is None else {"bands": list(rule.bands)}),
        **({} if rule.top_k is None else {"top_k": rule.top_k, "largest": rule.largest}),
        "promise": repr(rule)[1:-1],
        "checked": provenance_of(fast).verified,
        "steps": [step.schema.owner for step in steps],
        **{f"{how}_steps": names for how, names in sort_steps(model_of(fast)).items() if names},
    }
