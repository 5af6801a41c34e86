"""A predictor's record, and the checks that its parts fit each other."""

from typing import Any

import numpy as np

from earlyvote.predictor import Predictor, make_engine
from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.pairwise import NEVER, is_affordable
from earlyvote.rules.rule import Rule
from earlyvote.rules.stop_rule import StopRule
from earlyvote.storage import skops_parts
from earlyvote.threads import check_n_jobs
from earlyvote.transforms.step import Step, is_chain, make_step


def write_predictor(fast: Predictor, allow_skops: bool) -> dict[str, Any]:
    engine, steps, skops = fast._engine.to_plain(), fast._transformers, None
    if "panel" in engine:
        engine = _pack_members(engine, allow_skops)
    if not all(isinstance(step, Step) for step in steps):
        from earlyvote.importers.sklearn_transformers import NotPlainError, read_steps

        try:
            steps = [step for transformer in steps for step in read_steps(transformer)]
        except NotPlainError as error:
            # All go together, since the odd one may need the very frames that the others give.
            steps, skops = [], skops_parts.pack(steps, f"the step {error}", allow_skops)
    return {
        "kind": "predictor",
        "engine": engine,
        "rule": fast.rule_.to_plain(),
        "classes": fast.classes_,
        "n_jobs": check_n_jobs(fast.n_jobs),
        "steps": [step.to_plain() for step in steps],
        "skops": skops,
    }


def _pack_members(engine: dict[str, Any], allow_skops: bool) -> dict[str, Any]:
    members = engine["panel"]["members"]
    for member in members:
        if engine["kind"] != "members" or member["method"] == "__call__":
            raise TypeError(
                f"Cannot save member {member['name']}: PyTorch modules and functions are code, "
                "and a saved file holds none. Use pickle, or call accelerate again after loading."
            )
    models = [member["model"] for member in members]
    kinds = ", ".join(dict.fromkeys(type(model).__name__ for model in models))
    skops = skops_parts.pack(models, f"these members ({kinds})", allow_skops)
    members = [{k: v for k, v in member.items() if k != "model"} for member in members]
    return {**engine, "panel": {**engine["panel"], "members": members}, "skops": skops}


def read_predictor(record: dict[str, Any], n_jobs: int | None, allow_skops: bool) -> Predictor:
    plain, steps = record["engine"], list(map(make_step, record["steps"]))
    if plain["kind"] == "members":
        models = skops_parts.unpack(plain["skops"], allow_skops)
        for member, model in zip(plain["panel"]["members"], models, strict=True):
            member["model"] = model
    engine, rule = make_engine(plain), Rule.from_plain(record["rule"])
    if not _rule_fits(rule.boundary, engine.voters):
        raise ValueError("its rule does not fit its members")
    n_columns = getattr(getattr(engine, "columns", None), "count", None)
    if steps and not is_chain(steps, steps[0].columns.count, n_columns):
        raise ValueError("its steps do not give the columns that follow")
    if record["skops"] is not None:
        steps = skops_parts.unpack(record["skops"], allow_skops)
    fast = Predictor.__new__(Predictor)
    fast._set_parts(
        engine, rule, record["classes"], steps, n_jobs or check_n_jobs(record["n_jobs"])
    )
    return fast


def _rule_fits(rule: StopRule, voters: EnsembleInfo) -> bool:
    """Whether every kernel can follow the rule, and all would give the same class."""
    cuts, threshold = rule.cuts, rule.threshold
    counts = voters.whole_votes and voters.weights is None
    if not ((rule.margins >= -1).all() and (rule.enough >= 0).all() and 0 <= rule.budget <= 1):
        return False
    if cuts is not None and (voters.n_classes != 2 or np.isnan(cuts).any()):
        return False
    if threshold is not None and (cuts is None or np.isnan(threshold.value)):
        return False
    if rule.too_few_below is not None and not (
        counts and is_affordable(voters.n_members, voters.n_classes)
    ):
        return False
    if voters.rounds is not None:
        in_order = (np.diff(rule.order) == 1).all()
        return bool(in_order and (rule.enough == NEVER).all() and rule.max_voted == NEVER)
    if counts and not voters.dear:  # Counted votes do not round, so no row is left in doubt.
        return bool(rule.margins[-1] < 0 if cuts is None else np.ceil(cuts[-1, 0]) > cuts[-1, 1])
    return True
