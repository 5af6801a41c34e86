"""Turning measurements into a recommendation, allowing for sampling error."""

from typing import Literal, NamedTuple

from scipy.special import ndtri

from earlyvote.calibration.bounds import upper_bound
from earlyvote.calibration.verdicts import judge_class
from earlyvote.model.rules.rule import class_limit
from earlyvote.tools.report.figures import Figures, TopKFigures
from earlyvote.tools.report.findings import Findings, Result
from earlyvote.tools.report.wording import (
    baseline_phrase,
    duration,
    error,
    percent,
    percent_range,
    points,
    points_range,
    printable,
)

_DEFAULT_TOLERANCE = 0.01
_TAIL = 0.025  # One side of a 95% interval.
_CLEARLY_FASTER = 1.25  # Timings on a busy machine differ by nearly this much.
_CLASSES_NAMED = 3
_KEEP, _CHANGE = "Use this model as it is.", "Use a more cautious setting."
_SLOWER = "This model was slower than the original."
_UNTESTED = "These rows neither confirm nor contradict the model's budget."

Verdict = Literal["keep", "change", "unclear"]


class Advice(NamedTuple):
    verdict: Verdict
    headline: str
    reasons: list[str]

    @property
    def text(self) -> str:
        return " ".join([self.headline, *self.reasons])


class _Criterion:
    """The limit that each setting is tested against.

    An ensemble is judged by its changed labels. A cascade may change labels for the better, so it
    is judged by lost accuracy if there are true labels.
    """

    def __init__(self, findings: Findings) -> None:
        self.by_accuracy = findings.kind == "cascade" and findings.own.loss is not None
        self.tolerance = _DEFAULT_TOLERANCE if findings.budget is None else findings.budget
        size = f"{100 * self.tolerance:g}"
        if findings.kind != "cascade":
            limit = f"{size}% of labels changed"
        else:
            limit = f"{size} point{'' if size == '1' else 's'} of accuracy lost"
        self.limit = f"{'a limit' if findings.budget is None else 'its own budget'} of {limit}"
        is_own = findings.per_class is True
        self.class_limit = self.tolerance if is_own else class_limit(self.tolerance)
        self._n_rivals = max(len(findings.others), 1)

    def interval(self, result: Result) -> tuple[float, float]:
        return result.loss_interval if self.by_accuracy else result.change_interval

    def passes_among_many(self, result: Result) -> bool:
        """Test a setting against the limit, with a Bonferroni correction for the settings tried."""
        confidence = 1 - _TAIL / self._n_rivals
        if result.family == "confidence" and result.worst_class > self.class_limit:
            return False  # Unlike max_disagreement, confidence does not protect rare classes.
        if not self.by_accuracy:
            return upper_bound(*result.changes, confidence) <= self.tolerance
        low, high = result.loss_interval
        widening = float(ndtri(confidence) / ndtri(1 - _TAIL))
        return (low + high + widening * (high - low)) / 2 <= self.tolerance


def advise(findings: Findings | Figures) -> Advice:
    if findings.n_misread:
        answers = "labels" if isinstance(findings, Findings) else "answers"
        reasons = [
            f"Even when it asks every member, {findings.n_misread:,} of {findings.n_rows:,} "
            f"{answers} differ from the original's, so no setting can fix that.",
            "Check that the original is the model that was accelerated. If it is, earlyvote has "
            "misread the model or the rows: audit(X, original=model).misread_rows lists the rows.",
        ]
        return Advice("change", "Do not use this model: it differs from the original.", reasons)
    if isinstance(findings, Findings):
        return _put_slowness_first(_advise_on_settings(findings), findings.over_original)
    verdict, headline, judgement = _judge_search(findings.top_k)
    advice = Advice(verdict, headline, [*judgement, *_describe_figures(findings)])
    return _put_slowness_first(advice, findings.speed_up)


def _put_slowness_first(advice: Advice, over_original: float | None) -> Advice:
    if over_original is None or over_original >= 1:
        return advice
    is_clear = over_original * _CLEARLY_FASTER < 1
    pace = f"It ran at {over_original:.2f} times the original's speed on these rows"
    doubt = "" if is_clear else ", which may be noise in the timing"
    warning = [] if advice.verdict == "keep" else [advice.headline]
    verdict: Verdict = "change" if is_clear or advice.verdict == "change" else "unclear"
    return Advice(verdict, _SLOWER, [f"{pace}{doubt}.", *warning, *advice.reasons])


def _advise_on_settings(findings: Findings) -> Advice:
    criterion = _Criterion(findings)
    verdict, headline, judgement = _judge(findings, criterion)
    reasons = [*_describe_current(findings), *judgement]
    if findings.kind == "cascade":
        far_above_the_rest = max(criterion.tolerance, 2 * findings.own.changes.estimate)
        if classes := _classes_over(findings, far_above_the_rest, with_gains=False):
            reasons.append(f"The changes are concentrated in {classes}.")
    elif classes := _classes_over(findings, criterion.class_limit, findings.per_class is not True):
        over = f"Labels change more often than {100 * criterion.class_limit:g}% in {classes}."
        if findings.per_class:  # The per-class bound has failed, as it may if the data drift.
            verdict, headline = "change", _CHANGE
            way_out = "Calibrate again on rows like these, or use the exact rule."
        else:
            way_out = (
                'To protect each class, use max_disagreement with its default per_class="auto".'
            )
            if verdict == "keep":
                verdict, headline = "unclear", "Check the classes before using this model."
        reasons += [over, way_out]
    return Advice(verdict, headline, reasons)


def _judge_search(search: TopKFigures | None) -> Advice:
    if search is None:
        return Advice("keep", _KEEP, [])
    pace = f"top_k ran at {search['speed_up']:.1f} times the speed of asking every member."
    if (budget := search["max_disagreement"]) is None:
        return Advice("keep", _KEEP, [pace, "The rule is exact, so it can miss no row."])
    low, high = search["disagreement_interval"]
    missed = (
        f"It missed {percent(search['disagreement'])} of the best rows "
        f"(95% interval {percent_range((low, high))})."
    )
    limit = f"its own budget of {100 * budget:g}%"
    if high <= budget:
        return Advice("keep", _KEEP, [pace, missed, f"That is within {limit}."])
    if low > budget:
        reason = f"That is over {limit}. Calibrate again on rows like these, or use the exact rule."
        return Advice("change", _CHANGE, [pace, missed, reason])
    reason = f"There are too few rows to tell whether that is within {limit}."
    return Advice("unclear", _UNTESTED, [pace, missed, reason])


def _describe_figures(figures: Figures) -> list[str]:
    sentences = [f"Its predict is exact, and took {duration(figures.seconds_per_row)} a row."]
    if figures.speed_up is None:
        sentences.append("Give the original model too, to compare predictions and speed with it.")
    else:
        pace = f"ran at {figures.speed_up:.1f} times the original's speed, and "
        same = f"gave the original's answer on all {figures.n_rows:,} rows"
        sentences.append(f"It {pace * (figures.speed_up >= 1)}{same}.")
    if len(figures.errors) == 1:
        (measures,) = figures.errors.values()
        sizes = " and ".join(" is ".join(error(*measure)) for measure in measures.items())
        sentences.append(f"On these rows {sizes}.")
    return sentences


def _judge(findings: Findings, criterion: _Criterion) -> Advice:
    current, limit = findings.own, criterion.limit
    low, high = criterion.interval(current)
    # A risk of changed labels is worth taking only for clearly more speed.
    worthwhile = _CLEARLY_FASTER * max(r.speed_up for r in findings.results if r.is_exact)
    safe = [
        r
        for r in findings.others
        if r.is_exact or (r.speed_up > worthwhile and criterion.passes_among_many(r))
    ]
    if high <= criterion.tolerance:
        reasons = [] if current.is_exact else [f"That is within {limit}, sampling error included."]
        bar = _CLEARLY_FASTER * max(current.speed_up, 1.0)
        if faster := [r for r in safe if r.speed_up > bar and r.work < current.work]:
            within = limit if current.is_exact else "that limit"
            reasons.append(f"For more speed within {within}, use {_quickest(faster, findings)}.")
        elif (
            current.changes.n_changed
            and current.speed_up <= worthwhile
            and findings.kind == "ensemble"
        ):
            reasons.append(
                "But it is little faster than the default exact rule, which changes no label."
            )
        return Advice("keep", _KEEP, reasons)
    if findings.kind == "cascade" and not criterion.by_accuracy:
        reason = "A first stage may change labels for better or for worse."
        return Advice("unclear", "Give true labels to judge this cascade.", [reason])

    quickest = _quickest(safe or [findings.baseline], findings)
    way_out = f"The fastest setting shown to be within that limit is {quickest}."
    if low > criterion.tolerance:
        reason = f"That is over {limit}, by more than sampling error."
        return Advice("change", _CHANGE, [reason, way_out])
    if findings.budget is None:
        headline = "Measure on more rows before relying on this setting."
    else:
        headline = _UNTESTED
    reason = f"There are too few rows to tell whether that is within {limit}."
    return Advice("unclear", headline, [reason, way_out])


def _describe_current(findings: Findings) -> list[str]:
    current = findings.own
    if current.is_exact and findings.kind != "ensemble":
        return ["Only its last stage runs, so there is no early answer to change a label."]
    sentences = [f"With {_setting(current)} it {_pace(current, findings)}."]
    if current.is_exact:
        return [*sentences, "The rule is exact, so no label can change."]
    sentences.append(
        f"It changed {current.changes.n_changed:,} of {current.changes.n_rows:,} labels: "
        f"{percent(current.changes.estimate)} "
        f"(95% interval {percent_range(current.change_interval)})."
    )
    if current.loss is not None:
        accuracy = (
            f"Accuracy moved by {points(current.loss.estimate)} points "
            f"(95% interval {points_range(current.loss_interval)})."
        )
        # Put the figure that the verdict depends on last, just before the verdict.
        sentences.insert(2 if findings.kind == "cascade" else 1, accuracy)
    return sentences


def _setting(result: Result) -> str:
    return "the exact rule (the default)" if result.name == "confidence=1.0" else result.name


def _pace(result: Result, findings: Findings) -> str:
    baseline = baseline_phrase(findings)
    if result.speed_up < _CLEARLY_FASTER:
        return f"was not clearly faster than {baseline} ({result.speed_up:.1f} times the speed)"
    return f"ran {result.speed_up:.1f} times as fast as {baseline}"


def _quickest(choices: list[Result], findings: Findings) -> str:
    best = max(choices, key=lambda result: result.speed_up)
    if best is findings.baseline:
        return baseline_phrase(findings)
    if best.is_exact:
        effect = "cannot change a label"
    elif findings.kind == "cascade" and best.loss is not None:
        effect = f"moved accuracy by {points(best.loss.estimate)} points"
    else:
        effect = f"changed {percent(best.changes.estimate)} of labels"
    return f"{_setting(best)}, which {_pace(best, findings)}, and {effect}"


def _classes_over(findings: Findings, share: float, with_gains: bool) -> str:
    """Name the classes that clearly lose, or gain, more than a share of their rows."""
    over = []
    for label, (n_lost, n_rows), detail in findings.classes:
        n_gained = detail.n_gained if with_gains else None
        if judge_class(n_rows, n_lost, n_gained, share, len(findings.by_class)) == "broken":
            most = max(n_lost, n_gained or 0)
            change = f"{'gains ' * (most > n_lost)}{percent(most / n_rows)} of {n_rows:,} rows"
            over.append(f'"{printable(label, 40)}" ({change})')
    more = f" and {len(over) - _CLASSES_NAMED} more" if len(over) > _CLASSES_NAMED else ""
    return ", ".join(over[:_CLASSES_NAMED]) + more
