"""A predictor's own rule beside the others that its members allow."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.bounds import rows_needed
from earlyvote.calibration.calibrate import Budget, calibrate
from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.predictor import Predictor, _transform
from earlyvote.report.comparison import Comparison, Family, Trial
from earlyvote.rules.rule import Rule, RuleOptions, choose_rule, why_not_exchangeable
from earlyvote.threads import check_n_jobs

_CONFIDENCES = 0.9, 0.95, 0.99, 0.999
_BUDGETS, _CALIBRATION_CONFIDENCE = (0.01, 0.005, 0.001), 0.95
_SPARE = 2  # With only the fewest rows that a budget needs, its rule is nearly the exact one.
_TRAINED_ALIKE = "RandomForestClassifier", "ExtraTreesClassifier", "BaggingClassifier"
_EVERY_ROW = slice(None)
_FULL_VOTE: tuple[str, Family] = "every member", "baseline"


def compare_ensemble(model: Predictor, X: Any) -> Comparison:
    own, voters, n_jobs = model._rule, model._engine.voters, check_n_jobs(model.n_jobs)

    def attempt(rule: Rule, fair_rows: NDArray[np.intp] | slice, is_full: bool = False) -> Trial:
        def predict() -> Any:
            return model._engine.decide(
                _transform(model._transformers, X), rule.boundary, n_jobs, False
            )

        name, family = _FULL_VOTE if is_full else _name(rule)
        winners, asked, _ = predict()
        work = float(asked[fair_rows].mean() / voters.n_members)
        return Trial(name, family, predict, winners, asked, work, fair_rows)

    baseline = attempt(choose_rule(voters, _options(own, 1.0, voters.n_members)), _EVERY_ROW, True)
    doubt = _why_no_confidence(model)
    confidences = (1.0,) if doubt else (1.0, *_CONFIDENCES[::-1])
    rules = [choose_rule(voters, _options(own, confidence)) for confidence in confidences]
    others = [attempt(rule, _EVERY_ROW) for rule in rules if _name(rule) != _name(own)]
    calibrated, unused_rows, notes = _calibrate_on_half(model, X, is_alike=doubt is None)
    others += [attempt(rule, unused_rows) for rule in calibrated]
    return Comparison(
        kind="ensemble",
        promise=_sentence(repr(own).removeprefix("<").removesuffix(">")),
        classes=model.classes_,
        n_steps=voters.n_members,
        baseline=baseline,
        own=attempt(own, _EVERY_ROW),
        others=others,
        budget=own.max_disagreement,
        notes=[f"No confidence below 1 was tried: {doubt}.", *notes] if doubt else notes,
    )


def _options(own: Rule, confidence: Any, check_every: Any = "auto") -> RuleOptions:
    """Those of `accelerate` by default, so that a user can make each setting again."""
    options = RuleOptions.checked(confidence, check_every, None, 0)
    return options._replace(threshold=own.boundary.threshold)


def _name(rule: Rule) -> tuple[str, Family]:
    if rule.kind == "calibrated":
        return f"max_disagreement={rule.max_disagreement}", "calibrated"
    return f"confidence={rule.confidence}", "exact" if rule.kind == "exact" else "confidence"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _why_no_confidence(model: Predictor) -> str | None:
    """A predictor does not record whether its members are alike, so look for what shows it."""
    engine, rule = model._engine, model._rule
    if rule.kind == "bayesian":
        return None
    if why_not_exchangeable(engine.voters, _options(rule, "auto"), None):
        cause = "boosted rounds" if engine.voters.rounds is not None else "weighted members"
        return f"it needs members that are alike, and {cause} are not"
    columns = getattr(getattr(engine, "panel", engine), "columns", None)
    was_refused = any("needs exchangeable" in note for note in rule.notes)
    if was_refused or getattr(columns, "owner", None) not in _TRAINED_ALIKE:
        return "it needs members that were trained alike, and these are not known to be"
    return None


def _calibrate_on_half(
    model: Predictor, X: Any, is_alike: bool
) -> tuple[list[Rule], NDArray[np.intp], list[str]]:
    """Give the rules, the rows that did not calibrate them, and notes for the reader."""
    n_rows, own = count_items(X), model._rule
    shuffled = np.random.default_rng(0).permutation(n_rows)
    used, unused = map(np.sort, np.split(shuffled, [n_rows // 2]))
    rules, notes = [], []
    for share in (share for share in _BUDGETS if share != own.max_disagreement):
        needed = _SPARE * rows_needed(share, _CALIBRATION_CONFIDENCE)
        if len(used) < needed:
            notes.append(f"Trying max_disagreement={share} takes {2 * needed:,} rows or more.")
            break
        rows = read_items(_transform(model._transformers, pick_items(X, used)))
        budget, options = Budget(share, _CALIBRATION_CONFIDENCE, False), _options(own, "auto")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No boundary could be shown")  # It becomes a note.
            rule = calibrate(
                model._engine, rows, model.classes_, budget, options, is_alike, model.n_jobs
            )
        if rule.kind == "calibrated":
            rules.append(rule)
        else:
            notes.append(
                f"For max_disagreement={share}, nothing bolder than the exact rule passed."
            )
    if rules:
        notes.append(
            f"The budgets tried here were calibrated on {len(used):,} of the rows, "
            f"and judged on the remaining {len(unused):,}."
        )
    return rules, unused, notes
