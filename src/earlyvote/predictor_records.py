"""A predictor's parts as the record that a file holds, and the checks that they fit each other."""

from dataclasses import replace

import numpy as np

from earlyvote.aliases import Record
from earlyvote.model import Model
from earlyvote.pipelines import plain_steps
from earlyvote.rules.rule import Rule
from earlyvote.storage import skops_parts
from earlyvote.transforms.base import NotPlainError, is_chain


def write_parts(model: Model, rule: Rule, n_jobs: int | None, allow_skops: bool) -> Record:
    skops = None
    try:
        steps = plain_steps(model)
    except NotPlainError as error:
        # All go together, since the odd one may need the very frames that the others give.
        name = f"the step {error}"
        steps, skops = [], skops_parts.pack(list(model.transformers), name, allow_skops)
    record = replace(model, transformers=steps).to_record()
    if "ensemble" in record["engine"]:
        _pack_members(record["engine"], allow_skops)
    return {
        "kind": "predictor",
        **record,
        "rule": rule.to_plain(),
        "n_jobs": n_jobs,
        "skops": skops,
    }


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


def read_parts(record: Record, allow_skops: bool) -> tuple[Model, Rule]:
    engine, rule = record["engine"], Rule.from_plain(record["rule"])
    if engine["kind"] == "members":
        models = skops_parts.unpack(engine["skops"], allow_skops)
        for member, estimator in zip(engine["ensemble"]["members"], models, strict=True):
            member["model"] = estimator
    model = Model.from_record(record, rule.threshold)
    if not _rule_fits(rule, model):
        raise ValueError("its rule does not fit its members")
    steps, schema = model.transformers, model.engine.schema
    if steps and not is_chain(
        steps, steps[0].schema.n_columns, schema.n_columns if schema else None
    ):
        raise ValueError("its steps do not give the columns that follow")
    if record["skops"] is not None:
        model = replace(model, transformers=skops_parts.unpack(record["skops"], allow_skops))
    return model, rule


def _rule_fits(rule: Rule, model: Model) -> bool:
    """Whether every kernel can follow the rule, and all would give the same class."""
    stop, threshold = rule.boundary, rule.threshold
    if not ((stop.margins >= -1).all() and (stop.enough >= 0).all() and 0 <= stop.budget <= 1):
        return False
    if stop.cuts is None:
        is_sound = threshold is None and not model.head.has_lone_margin
    else:
        is_sound = len(model.head.classes) == 2 and not np.isnan(stop.cuts).any()
    if threshold is not None and threshold.on_margin and not model.head.has_lone_margin:
        return False
    return (
        is_sound and not (threshold and np.isnan(threshold.value)) and model.info.can_follow(stop)
    )
