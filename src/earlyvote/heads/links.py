"""From margins to probabilities, by each library's own arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import kernel

Floats = NDArray[Any]
"""Of float32 or float64. A link keeps the precision that it is given."""


@dataclass(frozen=True)
class Link:
    """A margin is a raw score over ``divisor``. ``scale`` multiplies it inside a logistic."""

    kind: str
    scale: float = 1.0
    divisor: float = 1.0

    def __post_init__(self) -> None:
        if not (self.kind in _LINKS and 1e-30 < self.scale < 1e30 and 1e-30 < self.divisor < 1e30):
            raise ValueError("The boosted model is damaged: its link to probabilities is unknown.")

    def count_classes(self, n_scores: int) -> int:
        is_lone = self.kind not in ("softmax", "one_vs_all")
        if is_lone != (n_scores == 1) and not (self.kind == "adaboost" and n_scores > 2):
            raise ValueError("The boosted model is damaged: its link does not fit its margins.")
        return 1 if self.kind == "certain" else max(n_scores, 2)

    def probabilities(self, scores: Floats) -> Floats:
        """Turn (n_rows, n_scores) into (n_rows, n_classes)."""
        return _LINKS[self.kind](scores if self.divisor == 1 else scores / self.divisor, self.scale)


def sigmoid(margins: Floats, scale: float) -> Floats:
    return np.asarray(1 / (1 + _apply(_exp, -scale * margins)))


def _logistic(margins: Floats, scale: float) -> Floats:
    shares = np.empty((len(margins), 2), margins.dtype)
    _fill_logistic(np.ascontiguousarray(margins), -scale, shares)
    return shares


def _of_two(second: Floats) -> Floats:
    return np.hstack([1 - second, second])


def _softmax(margins: Floats, _: float) -> Floats:
    powers = _apply(_exp, margins - margins.max(axis=1, keepdims=True))
    powers /= powers.cumsum(axis=1, dtype=np.float64)[:, -1:].astype(margins.dtype)
    return powers


def _adaboost(margins: Floats, _: float) -> Floats:
    n_rivals = margins.shape[1] - 1
    scores = margins / n_rivals if n_rivals else margins * [-0.5, 0.5]
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


_LINKS: dict[str, Callable[[Floats, float], Floats]] = {
    "logistic": _logistic,
    "softmax": _softmax,
    "one_vs_all": sigmoid,
    "adaboost": _adaboost,
    "identity": lambda margins, _: _of_two(margins),
    "step": lambda margins, _: _of_two((margins > 0).astype(margins.dtype)),
    "certain": lambda margins, _: np.ones_like(margins),
}


def log_odds(probabilities: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(-_apply(_log, 1 / probabilities - 1))


def _apply(function: Callable[[Floats], None], values: Floats) -> Floats:
    result = np.array(values, order="C")
    function(result.reshape(-1))
    return result


# The libraries call the C library's functions. NumPy's own differ from those in the last bit.


@kernel
def _fill_logistic(margins: Floats, factor: float, shares: Floats) -> None:
    """Fill ``shares`` (n_rows, 2) from ``margins`` (n_rows, 1), each step in their type."""
    one, narrow_factor = shares.dtype.type(1), shares.dtype.type(factor)
    for row in range(len(margins)):
        second = one / (one + math.exp(narrow_factor * margins[row, 0]))
        shares[row, 0], shares[row, 1] = one - second, second


@kernel
def _exp(values: Floats) -> None:
    """Replace each of ``values`` (n_values,) by its exponential."""
    for index in range(len(values)):
        values[index] = math.exp(values[index])


@kernel
def _log(values: Floats) -> None:
    """Replace each of ``values`` (n_values,) by its natural logarithm."""
    for index in range(len(values)):
        values[index] = math.log(values[index])
