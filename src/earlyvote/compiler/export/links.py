"""Link functions and calibrators as arithmetic on a `Sheet`.

Each repeats, operation by operation, its namesake in `earlyvote.model.heads`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.sheets import Value, first_largest, in_turn, largest, row_sum
from earlyvote.model.heads.calibrators import Calibrator
from earlyvote.model.heads.links import Link
from earlyvote.runtime.library.calculator import COUNT_EDGES, INTERPOLATE, LOOK_UP

Values = list[Value]
_Kinds = dict[str, Callable[[Values, float], Values]]


def margins(link: Link, scores: Values) -> Values:
    if link.divisor != 1:
        scores = [score / link.divisor for score in scores]
    if link.gain != 1:
        scores = [score * link.gain for score in scores]
    return [s + float(b) for s, b in zip(scores, link.bias, strict=True)] if link.bias else scores


def probabilities(link: Link, scores: Values) -> Values:
    return _apply(_TO_PROBABILITIES, link, scores)


def numbers(link: Link, scores: Values) -> Values:
    return _apply(_TO_NUMBERS, link, scores)


def _apply(kinds: _Kinds, link: Link, scores: Values) -> Values:
    if link.kind not in kinds:
        raise refusal(f"its link function, {link.kind!r}")
    return kinds[link.kind](margins(link, scores), float(link.scale))


def sigmoids(values: Values, scale: float) -> Values:
    return [1 / (1 + (-scale * value).apply("exp")) for value in values]


def _of_two(second: Value) -> Values:
    return [1 - second, second]


def _powers(values: Values) -> Values:
    top = largest(values)
    return [(value - top).apply("exp") for value in values]


def _softmax(values: Values, _: float) -> Values:
    powers = _powers(values)
    total = in_turn([power.astype(np.float64) for power in powers]).astype(values[0].dtype)
    return [power / total for power in powers]


def _numpy_softmax(values: Values) -> Values:
    total = row_sum(powers := _powers(values))
    return [power / total for power in powers]


def _adaboost(values: Values, _: float) -> Values:
    if n_rivals := len(values) - 1:
        return _numpy_softmax([value / n_rivals for value in values])
    return _numpy_softmax([values[0].astype(np.float64) * half for half in (-0.5, 0.5)])


def _sorted(values: Values, _: float) -> Values:
    values = list(values)
    for a, b in itertools.combinations(range(len(values)), 2):
        values[a], values[b] = values[a].minimum(values[b]), values[a].maximum(values[b])
    return values


def _expectiles(values: Values, _: float) -> Values:
    gaps = (x.maximum(0) + (-x.apply("fabs")).apply("exp").apply("log1p") for x in values[1:])
    return list(itertools.accumulate((np.float32(1e-6) + gap for gap in gaps), initial=values[0]))


def _each(function: Callable[[Value], Value]) -> Callable[[Values, float], Values]:
    return lambda values, _: list(map(function, values))


_TO_PROBABILITIES: _Kinds = {
    "logistic": lambda values, scale: _of_two(sigmoids(values, scale)[0]),
    "softmax": _softmax,
    "one_vs_all": sigmoids,
    "adaboost": _adaboost,
    "identity": lambda values, _: _of_two(values[0]),
    "step": lambda values, _: _of_two(values[0] > 0),
    "certain": _each(lambda x: x.sheet.constant(1, x.dtype)),
}
_TO_NUMBERS: _Kinds = {
    "identity": _each(lambda x: x),
    "exp": _each(lambda x: x.apply("exp")),
    "numpy_exp": _each(lambda x: x.apply("exp")),
    "logistic": sigmoids,
    "one_vs_all": sigmoids,
    "softplus": _each(lambda x: x.apply("exp").apply("log1p")),
    "signed_square": _each(lambda x: x * x.apply("fabs")),
    "step": _each(lambda x: x > 0),
    "softmax": _softmax,
    "largest": lambda values, _: [first_largest(values)],
    "mean_and_variance": lambda values, _: [values[0], *((2 * x).apply("exp") for x in values[1:])],
    "sorted": _sorted,
    "expectiles": _expectiles,
}


def calibrated(calibrator: Calibrator, responses: Values, are_margins: bool) -> Values:
    """Repeat `Calibrator.probabilities`."""
    sheet, n_classes = responses[0].sheet, calibrator.n_classes
    responses = responses[-1:] if len(responses) == 2 else responses
    if calibrator.method == "temperature":
        logits = _logits_to_temper(responses, are_margins, calibrator.takes_logits)
        shares = _numpy_softmax([calibrator.curves[0][0, 0] * logit for logit in logits])
        shares = shares if calibrator.takes_logits else [s.astype(np.float64) for s in shares]
        return [share.minimum(1.0) for share in shares]
    shares = [sheet.constant(0)] * n_classes
    for place, x, curve in zip(calibrator.places, responses, calibrator.curves, strict=False):
        if calibrator.method == "isotonic":
            share = _interpolate(x, curve[0], curve[1], calibrator.weighs_knots)
        else:
            x = _logit(_clipped(x)) if calibrator.takes_logits else x
            share = sigmoids([curve[0, 0] * x + curve[1, 0]], -1.0)[0]
        shares[place] = share.astype(np.float64)
    if n_classes == 2:
        shares = _of_two(shares[1])
    else:
        is_zero = (total := row_sum(shares)).equals(0)
        shares = [sheet.where(is_zero, 1 / n_classes, share / total) for share in shares]
    return [share.minimum(1.0) for share in shares]


def _clipped(probability: Value) -> Value:
    eps = np.finfo(probability.dtype).eps
    return probability.clip(eps, 1 - eps)


def _logit(p: Value) -> Value:
    """Near a half, SciPy takes a difference of two logarithms, which is more precise."""
    twice = 2 * (p - 0.5)
    near_half = twice.apply("log1p") - (-twice).apply("log1p")
    return p.sheet.where((p < 0.3) + (p > 0.65), (p / (1 - p)).apply("log"), near_half)


def _logits_to_temper(responses: Values, are_margins: bool, takes_logits: bool) -> Values:
    if takes_logits:
        shares = list(map(_clipped, responses))
        shares = _of_two(shares[0]) if len(shares) == 1 else shares
        mean = (row_sum([share.apply("log") for share in shares]) / len(shares)).apply("exp")
        return [(share / mean).apply("log") for share in shares]
    if len(responses) == 1:
        responses = [-responses[0], responses[0]] if are_margins else _of_two(responses[0])
    return responses if are_margins else [(share + 1e-12).apply("log") for share in responses]


def _interpolate(x: Value, knots: NDArray[Any], values: NDArray[Any], weighs: bool) -> Value:
    sheet, x = x.sheet, x.astype(knots.dtype).clip(knots[0], knots[-1])
    if knots.dtype == np.float64 or len(knots) == 1:
        return sheet.with_table(INTERPOLATE, x, [knots, values], np.float64)
    just_above = np.nextafter(knots.astype(np.float64), np.inf)
    low = sheet.with_table(COUNT_EDGES, x, just_above[1:-1], np.float64)
    tables = knots, knots[1:], values, values[1:]
    x0, x1, y0, y1 = (sheet.with_table(LOOK_UP, low, table, table.dtype) for table in tables)
    span = x1 - x0
    found: Value = (
        (x - x0) / span * y1 + (x1 - x) / span * y0 if weighs else (y1 - y0) / span * (x - x0) + y0
    )
    return found
