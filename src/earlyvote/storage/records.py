"""Turns a predictor's model and rule into a file's record and back, and checks that they fit."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.schema import Schema
from earlyvote.model.model import Model
from earlyvote.model.provenance import Provenance
from earlyvote.model.rules.rule import Rule, rule_from_record, rule_to_record
from earlyvote.model.steps.base import is_chain
from earlyvote.storage import skops_parts
from earlyvote.storage.archive import UnreadableError
from earlyvote.storage.migrations import migrate
from earlyvote.storage.rebuild import model_from_record
from earlyvote.support.aliases import Record
from earlyvote.support.pickling import split_version


def write_parts(model: Model, rule: Rule, n_jobs: int | None, allow_skops: bool) -> Record:
    """Return the record to save. Objects that run their own code are packed with skops."""
    record = model.to_record()
    for part in _models_in(record):
        originals, part["skops"] = part.pop("originals"), None
        if foreign := next(_foreign_steps(part["steps"]), None):
            # Pack all the transformers, since loading converts the pipeline again as a whole.
            # Only CatBoost's counters stay a step: no transformer stands behind them.
            name = f"the step {foreign['schema']['owner']}"
            part["steps"] = [step for step in part["steps"] if step["kind"] == "counters"]
            part["skops"] = skops_parts.pack(originals, name, allow_skops)
        if part["engine"]["kind"] in ("members", "torch"):
            _pack_members(part["engine"], allow_skops)
        if original := part["engine"].get("foreign"):
            is_left_out, own = _is_left_out(part["engine"], allow_skops), original["model"]
            original["model"] = None if is_left_out else _pack_original(own, allow_skops)
        for head in _foreign_heads(part["head"]):
            name = f"the target's {type(head['transformer']).__name__}"
            head["transformer"] = skops_parts.pack([head["transformer"]], name, allow_skops)
    return {"kind": "predictor", **record, "rule": rule_to_record(rule), "n_jobs": n_jobs}


def _models_in(record: Record) -> Iterator[Record]:
    """Yield a model's record, and then those of the models inside it."""
    yield record
    for part in record["engine"].get("parts", ()):
        yield from _models_in(part)


def _foreign_steps(steps: Sequence[Record]) -> Iterator[Record]:
    for step in steps:
        if step["kind"] == "foreign":
            yield step
        for branch in step.get("branches", ()):
            yield from _foreign_steps(branch["steps"])


def _foreign_heads(head: Record) -> Iterator[Record]:
    if head.get("transformer") is not None:
        yield head
    for inner in [head["head"]] if "head" in head else head.get("heads", ()):
        yield from _foreign_heads(inner)


def _pack_members(engine: Record, allow_skops: bool) -> None:
    members = engine["ensemble"]["members"]
    for member in members:
        if engine["kind"] != "members" or member["method"] == "__call__":
            raise TypeError(
                f"Cannot save member {member['name']}: PyTorch modules and functions are code, "
                "and a saved file holds none. Use pickle, or call accelerate again after loading."
            )
    models = [member.pop("model") for member in members]
    kinds = ", ".join(dict.fromkeys(type(model).__name__ for model in models))
    engine["skops"] = skops_parts.pack(models, f"these members ({kinds})", allow_skops)


def _is_left_out(cascade: Record, allow_skops: bool) -> bool:
    """Whether the original is a text model that the file does not hold, so that `load` needs it."""
    from earlyvote.model.cascade.text_originals import find_encoder  # Trees load without it.

    model, specs = cascade["foreign"]["model"], cascade["layout"]["specs"]
    if specs and not cascade["texts"]:
        return False
    is_code = callable(model) or isinstance(model, tuple) or find_encoder(model) is not None
    return is_code or not (specs or allow_skops)


def needs_original(model: Model, allow_skops: bool) -> bool:
    """Whether the model's file would leave its original out."""
    record = model.scorer.to_record() if model.scorer.kind == "staged" else {}
    return bool(record.get("foreign")) and _is_left_out(record, allow_skops)


def put_original(predictor: Record, original: object) -> None:
    """Put the user's ``original`` in a predictor's record, if the file left it out."""
    foreign = predictor.get("engine", {}).get("foreign")
    if foreign is None or foreign["model"] is not None:
        if original is not None:
            raise UnreadableError("the file holds its whole model. Leave original out.")
        return
    if original is None:
        raise UnreadableError(
            "it holds only a first stage for text. Pass the model that was accelerated, as in "
            "load(path, original=model)."
        )
    from earlyvote.model.cascade.text_originals import adapt

    model = adapt(original) or original
    if isinstance(model, type) or not (hasattr(model, "predict") or callable(model)):
        name = type(original).__name__
        raise UnreadableError(f"original must be the model that was accelerated; got a {name}.")
    own = getattr(model, "classes_", None)
    if own is not None and np.asarray(own).tolist() != foreign["classes"].tolist():
        raise UnreadableError("original has other classes than the model that was accelerated.")
    if predictor["engine"]["threshold"] and not hasattr(model, "predict_proba"):
        raise UnreadableError("original lacks predict_proba, which decision_threshold needs.")
    foreign["model"] = _Given(original)


class _Given(NamedTuple):
    """An original that comes from the user, and not from the file."""

    model: object


class _Absent:
    """Stands for an original that was left out, while `save` checks that its file would load."""

    def predict(self, X: object) -> NoReturn:
        raise RuntimeError("The original was left out of this record.")

    predict_proba = predict


def _unpack_original(packed: Any, allow_skops: bool) -> object:
    if packed is None:
        return _Absent()
    if isinstance(packed, _Given):
        return packed.model
    (model,) = skops_parts.unpack(packed, allow_skops)
    return model


def _pack_original(model: object, allow_skops: bool) -> NDArray[np.uint8]:
    if callable(model):
        raise TypeError(
            "Cannot save the original: PyTorch modules and functions are code, and a saved file "
            "holds none. Use pickle."
        )
    return skops_parts.pack([model], f"the original ({type(model).__name__})", allow_skops)


def read_parts(record: Record, allow_skops: bool) -> tuple[Model, Rule]:
    """Undo `write_parts`, and check that the model and the rule fit each other."""
    rule = rule_from_record(record["rule"])
    for part in _models_in(record):
        engine, part["originals"] = part["engine"], []
        if engine["kind"] == "members":
            models = skops_parts.unpack(engine["skops"], allow_skops)
            for member, estimator in zip(engine["ensemble"]["members"], models, strict=True):
                member["model"] = estimator
        if original := engine.get("foreign"):
            original["model"] = _unpack_original(original["model"], allow_skops)
        for head in _foreign_heads(part["head"]):
            (head["transformer"],) = skops_parts.unpack(head["transformer"], allow_skops)
        if part["skops"] is not None:
            originals, counters = skops_parts.unpack(part["skops"], allow_skops), part["steps"]
            part |= _convert_transformers(originals, counters[0] if counters else engine)
            part["steps"] += counters
    model = _build_model(record, rule)
    if not _rule_fits(rule, model):
        raise ValueError("its rule does not fit its members")
    _check_steps(model)
    return model, rule


def read_pickled_parts(state: Record) -> tuple[Model, Rule, Record]:
    """Return a pickled predictor's model and rule, and its record after any migrations."""
    version, record = split_version(state)
    if version == 1:
        record["steps"] = record.pop("transformers")
    # Up to version 2, ``steps`` may hold scikit-learn's transformers, and ``originals`` be absent.
    record = migrate({"originals": [], **record, "kind": "predictor"}, version)
    if not all(type(step) is dict for step in record["steps"]):
        record |= _convert_transformers(record["steps"], record["engine"])
    rule = rule_from_record(record["rule"])
    return _build_model(record, rule), rule, record


def _build_model(record: Record, rule: Rule) -> Model:
    """Rebuild the model. First ask estimators that run their own code what columns they expect."""
    for scorer in (part["engine"] for part in _models_in(record)):
        members = scorer["ensemble"]["members"] if scorer["kind"] == "members" else []
        if members and scorer["ensemble"]["bagged"]:  # Bagging passes them a plain array.
            continue
        if scorer["kind"] == "staged" and not scorer["layout"]["specs"]:  # Texts have no columns.
            continue
        if owner := scorer if members else scorer.get("foreign"):
            from earlyvote.importers.dispatch import learned_columns  # It imports scikit-learn.

            models = [member["model"] for member in members or [owner]]
            owner["learned_columns"] = learned_columns(models)
    return model_from_record(record, rule.threshold)


def _convert_transformers(transformers: Sequence[Any], following: Record) -> Record:
    """Return the fields ``steps`` and ``originals``. ``following`` is the next scorer or step."""
    from earlyvote.importers.sklearn.transformers import read_pipeline  # It imports scikit-learn.

    schema = following.get("ensemble", following).get("schema")
    steps = read_pipeline(transformers, schema and Schema.from_record(schema))
    return {"steps": [step.to_record() for step in steps], "originals": transformers}


def _check_steps(model: Model) -> None:
    steps, schema = model.steps, model.scorer.schema
    if steps and not model.originals and not is_chain(steps, steps[0].schema.n_columns, schema):
        raise ValueError("a step does not return the columns that the next part takes")
    for part in model.scorer.children:
        _check_steps(part)


def _rule_fits(rule: Rule, model: Model) -> bool:
    """Whether every kernel can follow the rule, and all kernels would return the same class."""
    stop, threshold = rule.boundary, rule.threshold
    if rule.ranking is not None:
        checks = rule.ranking.drops.checks
        if not model.head.has_score or (checks >= rule.n_members).any():
            return False
    if stop.max_deficits is not None:
        info = model.info if model.can_stop else None
        if not (info and info.can_drop_classes and stop.max_deficits.shape[1] == info.n_classes):
            return False
    if not model.can_stop and threshold is None:  # No kernel will read the rule.
        return len(stop.checks) == 1
    head = model.class_head
    if not ((stop.margins >= -1).all() and (stop.enough >= 0).all() and 0 <= stop.budget <= 1):
        return False
    if not model.can_stop:
        is_sound = len(stop.checks) == 1 and len(head.classes) == 2
    elif stop.cuts is None:
        is_sound = threshold is None and not head.has_lone_margin
    else:
        n_edges = len(head.classes) - 1 if model.info.has_bands else 1
        is_sound = (
            stop.n_edges == n_edges == len(head.classes) - 1 and not np.isnan(stop.cuts).any()
        )
    if threshold is not None and threshold.on_margin and not head.has_lone_margin:
        return False
    if not is_sound or (threshold and np.isnan(threshold.value)):
        return False
    return not model.can_stop or model.info.can_follow(stop)


def read_provenance(predictor: Record) -> Provenance:
    """Read the provenance from a predictor's record, or infer it for versions before 5."""
    if (stored := predictor.get("provenance")) is not None:
        return Provenance(**stored)
    engine = predictor["engine"]
    # Assume exchangeable members only for trees, networks, or a rule that relied on that.
    is_alike = engine["kind"] in ("trees", "networks") or predictor["rule"]["kind"] == "bayesian"
    if (engine.get("schema") or {}).get("owner") == "VotingClassifier":
        is_alike = False
    unlike = None if is_alike else "the stored predictor does not say how they were trained"
    return Provenance("not verified: it was converted by an earlier release of earlyvote", unlike)
