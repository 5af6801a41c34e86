"""What a model expects and what it is, for the command line."""

from typing import Any

from earlyvote.inputs.schema import ColumnSpec, estimator_columns, most_particular
from earlyvote.predictor import Predictor, model_of
from earlyvote.routes import sort_steps


def wanted_columns(model: object) -> list[ColumnSpec]:
    """Give one entry for each input column, or none where even their number is unknown."""
    model = getattr(model, "predictor_", model)
    if isinstance(model, Predictor):
        return model_of(model).columns
    from earlyvote.cascade.knn import TwoStageKNNClassifier, neighbours_of

    if isinstance(model, TwoStageKNNClassifier):
        return neighbours_of(model).schema.columns
    wanted = estimator_columns(model)
    # In a cascade, each column is what the most particular stage needs.
    by_stage = map(wanted_columns, getattr(model, "stages_", ()))
    for place, uses in enumerate(zip(*(c for c in by_stage if len(c) == len(wanted)), strict=True)):
        wanted[place] = most_particular(*uses)._replace(name=wanted[place].name)
    return wanted


def describe(model: Any) -> dict[str, Any]:
    """Give facts that JSON can hold."""
    model = getattr(model, "predictor_", model)
    wanted = wanted_columns(model)
    if isinstance(model, Predictor):
        facts = _describe_predictor(model)
    elif not hasattr(model, "stages_"):
        from earlyvote.cascade.knn import neighbours_of

        index = neighbours_of(model).last.index
        n_rows, k = len(index.X), index.k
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
        "classes": model.classes_.tolist(),
        "n_columns": len(wanted),
        "columns": [w.name for w in wanted if w.name is not None and w.kind != "unused"],
    }


def _name_of(model: object) -> str:
    if isinstance(model, Predictor):
        return model_of(model).engine.name
    return type(model).__name__


def _describe_predictor(fast: Predictor) -> dict[str, Any]:
    rule, steps = fast.rule_, model_of(fast).steps
    numbers = "confidence", "max_disagreement", "disagreement", "bound", "decision_threshold"
    return {
        "model": _name_of(fast),
        "members": rule.n_members,
        "rule": rule.kind,
        **{name: value for name in numbers if (value := getattr(rule, name)) is not None},
        "promise": repr(rule)[1:-1],
        "steps": [step.schema.owner for step in steps],
        **{f"{how}_steps": names for how, names in sort_steps(model_of(fast)).items() if names},
    }
