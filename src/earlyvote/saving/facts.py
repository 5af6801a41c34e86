"""What a model expects and what it is, for the command line."""

from typing import Any

from earlyvote.inputs.wanted import ColumnSpec, most_particular
from earlyvote.predictor import Predictor
from earlyvote.transforms.step import NUMBER, UNUSED, Step, wants_of

_UNKNOWN = ColumnSpec(None, "unknown")
_KINDS = {"ForestEngine": "forest", "BoostedEngine": "boosted trees", "NetworkEngine": "networks"}


def wanted_columns(model: Any) -> list[ColumnSpec]:
    """Give one entry for each input column, or none where even their number is unknown."""
    model = getattr(model, "predictor_", model)
    if isinstance(model, Predictor):
        return _wanted_by_predictor(model)
    if hasattr(model, "_schema"):
        return _named(*_with_categories(model._schema.columns, model._schema.categories, False))
    wanted = _wanted_by_estimator(model)
    if hasattr(model, "stages_"):  # Each column is what the most particular stage needs.
        by_stage = [own for own in map(wanted_columns, model.stages_) if len(own) == len(wanted)]
        for place, own in enumerate(zip(*by_stage, strict=True)):
            wanted[place] = most_particular(*own)._replace(name=wanted[place].name)
    return wanted


def _wanted_by_estimator(estimator: Any) -> list[ColumnSpec]:
    wanted = [_UNKNOWN] * getattr(estimator, "n_features_in_", 0)
    return _named(wanted, getattr(estimator, "feature_names_in_", None))


def _wanted_by_predictor(fast: Predictor) -> list[ColumnSpec]:
    engine: Any = fast._engine
    steps = fast._transformers
    if not all(isinstance(step, Step) for step in steps):
        from earlyvote.importers.sklearn_transformers import NotPlainError, read_steps

        try:
            steps = [step for transformer in steps for step in read_steps(transformer)]
        except NotPlainError:
            return _wanted_by_estimator(steps[0])
    if hasattr(engine, "intake"):
        wanted, names = _wanted_by_boosting(engine)
    elif hasattr(engine, "columns"):
        wanted, names = _with_categories(engine.columns, {}, False)
    elif steps:
        wanted, names = [_UNKNOWN] * steps[-1].width, None
    elif (columns := engine.panel.columns) is None:
        return _wanted_by_estimator(engine.panel.members[0].model)
    else:
        wanted, names = [NUMBER if engine.panel.plain else _UNKNOWN] * columns.count, columns.names
    return _named(wants_of(steps, wanted), steps[0].columns.names if steps else names)


def _wanted_by_boosting(engine: Any) -> tuple[list[ColumnSpec], Any]:
    intake = engine.intake
    # Where no values are stored, a column's numbers are its codes.
    known = {c: own for c, own in intake.placed_categories.items() if own is not None}
    return _with_categories(intake.columns, known, intake.dialect != "histogram")


def _with_categories(columns: Any, known: Any, typed: bool) -> tuple[list[ColumnSpec], Any]:
    wanted = [NUMBER] * columns.count
    for place, values in known.items():
        wanted[place] = ColumnSpec(None, "category", tuple(values), typed)
    return wanted, columns.names


def _named(wanted: list[ColumnSpec], names: Any) -> list[ColumnSpec]:
    if names is None:
        return wanted
    return [own._replace(name=str(name)) for own, name in zip(wanted, names, strict=True)]


def describe(model: Any) -> dict[str, Any]:
    """Give facts that JSON can hold."""
    model = getattr(model, "predictor_", model)
    wanted = wanted_columns(model)
    if isinstance(model, Predictor):
        facts = _describe_predictor(model)
    elif hasattr(model, "_schema"):
        n_rows, k = len(model._last.index.X), model._last.index.k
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
        "columns": [w.name for w in wanted if w.name is not None and w.kind != UNUSED.kind],
    }


def _name_of(model: Any) -> str:
    if isinstance(model, Predictor):
        return _KINDS.get(type(model._engine).__name__, "members")
    return type(model).__name__


def _describe_predictor(fast: Predictor) -> dict[str, Any]:
    rule, steps = fast.rule_, fast._transformers
    numbers = "confidence", "max_disagreement", "disagreement", "bound", "decision_threshold"
    return {
        "model": _name_of(fast),
        "members": rule.n_members,
        "rule": rule.kind,
        **{name: value for name in numbers if (value := getattr(rule, name)) is not None},
        "promise": repr(rule)[1:-1],
        "steps": [s.columns.owner if isinstance(s, Step) else type(s).__name__ for s in steps],
    }
