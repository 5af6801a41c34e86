"""Heads as arithmetic on a `Sheet`. Each repeats its namesake in `earlyvote.model.heads`.

Where ``predict`` returns a label, the library returns the label's index: see `label_tables`.
"""

from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.export import links
from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.functions import apply_numpy
from earlyvote.compiler.export.links import Values
from earlyvote.compiler.export.sheets import Sheet, Value, first_largest, in_turn, row_sum
from earlyvote.model.heads.bands import BandHead
from earlyvote.model.heads.classes import ClassHead, MarginHead, Threshold, VoteHead
from earlyvote.model.heads.decisions import DecisionHead
from earlyvote.model.heads.head import Head
from earlyvote.model.heads.numbers import IsolationHead, NumberHead
from earlyvote.model.heads.several import (
    ConstantHead,
    FlagsHead,
    MeanHead,
    OneVsRestHead,
    OutputsHead,
)
from earlyvote.model.heads.targets import ARITHMETIC, TargetHead
from earlyvote.runtime.library.calculator import COUNT_EDGES


def label_tables(head: Head) -> list[NDArray[Any]]:
    """Return the labels for each column of ``predict``, or nothing if it returns numbers."""
    if isinstance(head, OutputsHead):
        return head.labels or []
    if isinstance(head, OneVsRestHead):
        return [head.classes] if head.gives == "label" else []
    return [head.classes] if isinstance(head, ClassHead) and not _gives_flags(head) else []


def _gives_flags(head: Head) -> bool:
    return isinstance(head, MarginHead) and not head.can_stop


@singledispatch
def respond(head: Head, method: str, scores: Values, sheet: Sheet) -> Values:
    """Return the columns of one of the head's methods, or of "winners" or "score"."""
    raise refusal(f"its head, a {type(head).__name__}")


def _winner(shares: Values, threshold: Threshold | None) -> Values:
    if threshold is None:
        return [first_largest(shares)]
    reached = shares[threshold.place].astype(np.float64) >= float(threshold.value)
    return [reached if threshold.place else 1 - reached]


def _as(dtype: Any, scores: Values) -> Values:
    return [score.astype(dtype) for score in scores]


@respond.register
def _for_votes(head: VoteHead, method: str, scores: Values, sheet: Sheet) -> Values:
    is_label = method in ("predict", "winners")
    if method == "decision_function":
        return [score / head.decision_divisor for score in scores]
    if is_label and head.total is None and head.threshold is None:
        return _winner(scores, None)
    total = row_sum(scores) if head.total is None else float(head.total)
    shares = _as(head.dtype, [score / total for score in scores])
    return _winner(shares, head.threshold) if is_label else shares[method == "score" :]


@respond.register
def _for_margins(head: MarginHead, method: str, scores: Values, sheet: Sheet) -> Values:
    if method == "decision_function":
        return [score / head.decision_divisor for score in scores]
    link, threshold, scores = head.link, head.threshold, _as(head.dtype, scores)
    if method in ("predict_proba", "score"):
        return links.probabilities(link, scores)[method == "score" :]
    if method == "predict" and _gives_flags(head):
        return [share > 0.5 for share in links.probabilities(link, scores)]
    if threshold is not None and threshold.on_margin:
        margins = links.margins(link, scores)
        return _winner([-margins[0], margins[-1]], threshold)
    if threshold is not None or head.label_by == "probability":
        return _winner(links.probabilities(link, scores), threshold)
    if not head.has_lone_margin:
        return _winner(links.margins(link, scores), None)
    if head.label_by == "margin_from_zero":
        return [scores[0] >= 0]
    return [links.margins(link, scores)[0] > head.cut]


@respond.register
def _for_decisions(head: DecisionHead, method: str, scores: Values, sheet: Sheet) -> Values:
    if method == "decision_function":
        return scores
    if method in ("predict", "winners"):
        if (threshold := head.threshold) is None:
            return [scores[0] > 0] if head.has_lone_margin else _winner(scores, None)
        if threshold.on_margin:
            return _winner([-scores[0], scores[-1]], threshold)
        return _winner(respond(head, "predict_proba", scores, sheet), threshold)
    if head.curve is None:
        raise refusal("its use of the probabilities of a linear classifier that has none")
    is_logistic = head.curve == "logistic"
    shares = (
        links.sigmoids(scores, 1.0) if is_logistic else [(s.clip(-1, 1) + 1) / 2 for s in scores]
    )
    if head.has_lone_margin:
        return [1 - shares[0], shares[0]][method == "score" :]
    is_unclaimed = (total := in_turn(shares)).equals(0)
    return [sheet.where(is_unclaimed, 1 / len(shares), share / total) for share in shares]


@respond.register
def _for_bands(head: BandHead, method: str, scores: Values, sheet: Sheet) -> Values:
    score = respond(head.head, "score", scores, sheet)
    if method in ("decision_function", "score"):
        return score
    return [sheet.with_table(COUNT_EDGES, score[0], head.edges, np.float64)]


@respond.register
def _for_numbers(head: NumberHead, method: str, scores: Values, sheet: Sheet) -> Values:
    return links.numbers(head.link, _as(head.dtype, scores))


@respond.register
def _for_isolation(head: IsolationHead, method: str, scores: Values, sheet: Sheet) -> Values:
    share = scores[0] / head.usual_depth if head.usual_depth else sheet.constant(1)
    strangeness = -sheet.libm("pow", 2.0, -share)
    if method == "score_samples":
        return [strangeness]
    score = strangeness - head.offset
    return [sheet.where(score < 0, -1.0, 1.0) if method == "predict" else score]


@respond.register
def _for_target(head: TargetHead, method: str, scores: Values, sheet: Sheet) -> Values:
    if head.transformer is not None:
        raise refusal(f"its target's {type(head.transformer).__name__}, which runs its own code")
    numbers = respond(head.head, "predict", scores, sheet)
    for name, operands in zip(head.operations, head.operands, strict=True):
        numbers = [
            apply_numpy(name, x, *([operands[place]] if name in ARITHMETIC else [])).astype(x.dtype)
            for place, x in enumerate(numbers)
        ]
    return numbers


@respond.register
def _for_flags(head: FlagsHead, method: str, scores: Values, sheet: Sheet) -> Values:
    if method == "predict" and head.cut is not None:
        return [margin > head.cut for margin in links.margins(head.link, scores)]
    shares = links.numbers(head.link, _as(head.dtype, scores))
    return [share > 0.5 for share in shares] if method == "predict" else shares


@respond.register
def _for_constant(head: ConstantHead, method: str, scores: Values, sheet: Sheet) -> Values:
    flags = (1 - head.flag, head.flag) if method == "predict_proba" else (head.flag,)
    return list(map(sheet.constant, flags))


def _split(heads: tuple[Head, ...], scores: Values) -> list[tuple[Head, Values]]:
    ends = np.cumsum([head.n_scores for head in heads]).tolist()
    return [(h, scores[end - h.n_scores : end]) for h, end in zip(heads, ends, strict=True)]


def _in_one_dtype(values: Values) -> Values:
    return _as(np.result_type(*(value.dtype for value in values)), values)


@respond.register
def _for_outputs(head: OutputsHead, method: str, scores: Values, sheet: Sheet) -> Values:
    if head.labels is None and any(own.labels is not None for own in head.heads):
        raise refusal("its mix of labels and numbers among the outputs")
    parts = _split(head.heads, scores)
    return [value for own, part in parts for value in respond(own, method, part, sheet)]


@respond.register
def _for_mean(head: MeanHead, method: str, scores: Values, sheet: Sheet) -> Values:
    parts = _split(head.heads, scores)
    numbers = _in_one_dtype([respond(own, "predict", part, sheet)[0] for own, part in parts])
    if (weights := head.weights) is None:
        return [in_turn(numbers) / len(numbers)]
    return [in_turn([x * w for x, w in zip(numbers, weights, strict=True)]) / weights.sum()]


@respond.register
def _for_one_vs_rest(head: OneVsRestHead, method: str, scores: Values, sheet: Sheet) -> Values:
    def ask(own: Head, part: Values) -> Value:
        if method != "predict":
            return respond(own, "predict_proba" if method == "score" else method, part, sheet)[-1]
        has_margins = "decision_function" in own.methods
        by = "decision_function" if has_margins else "predict_proba"
        return respond(own, "predict" if own.labels is None else by, part, sheet)[-1]

    found = _in_one_dtype([ask(own, part) for own, part in _split(head.heads, scores)])
    if method == "decision_function":
        return found
    if method != "predict":
        shares = [1 - found[0], found[0]] if len(found) == 1 else found
        if head.gives == "label":
            is_zero = (total := in_turn(shares)).equals(0)
            shares = [sheet.where(is_zero, share, share / total) for share in shares]
        return shares[method == "score" :]
    if head.gives == "label" and len(found) > 1:
        return [
            len(found) - 1 - first_largest(found[::-1]) if head.last_wins else first_largest(found)
        ]
    first = head.heads[0]
    by_margin = first.labels is not None and "decision_function" in first.methods
    flags = [score > (0.0 if by_margin else 0.5) for score in found]
    return [flags[0].minimum(len(head.classes) - 1)] if head.gives == "label" else flags
