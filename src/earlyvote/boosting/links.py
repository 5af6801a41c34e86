"""From margins to probabilities and labels, by each library's own arithmetic."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import kernel
from earlyvote.rules.ensemble_info import Threshold, pick_winners

_KINDS = ("logistic", "softmax", "one_vs_all", "adaboost", "identity", "step", "certain")
_LABELS = ("probability", "margin", "margin_from_zero")


@dataclass(frozen=True)
class Link:
    """Its methods take sums with a column per class. A lone margin is the second class's."""

    kind: str
    label_by: str
    """The label is that of the first largest one. "margin_from_zero" gives a lone 0 the second."""
    scale: float = 1.0
    divisor: float = 1.0
    """A margin is its sum over this."""

    def __post_init__(self) -> None:
        numbers_fit = 1e-30 < self.scale < 1e30 and 1e-30 < self.divisor < 1e30
        if not (self.kind in _KINDS and self.label_by in _LABELS and numbers_fit):
            raise ValueError("The boosted model is damaged: its link to probabilities is unknown.")

    def count_classes(self, n_margins: int) -> int:
        n_classes = 1 if self.kind == "certain" else max(n_margins, 2)
        is_lone = self.kind not in ("softmax", "one_vs_all")
        if self.kind != "adaboost" and is_lone != (n_margins == 1):
            raise ValueError("The boosted model is damaged: its link does not fit its margins.")
        return n_classes

    def probabilities(self, sums: NDArray[Any]) -> NDArray[Any]:
        margins = sums / self.divisor
        if self.kind == "certain":
            return np.ones(margins.shape, margins.dtype)
        if self.kind == "one_vs_all":
            return self._logistic(margins)
        if self.kind == "adaboost":
            n_rivals = margins.shape[1] - 1
            scores = margins / n_rivals if n_rivals > 1 else margins[:, 1:] * [-0.5, 0.5]
            powers = np.exp(scores - scores.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
        if self.kind == "softmax":
            powers = _apply(_exp, margins - margins.max(axis=1, keepdims=True))
            powers /= powers.cumsum(axis=1, dtype=np.float64)[:, -1:].astype(sums.dtype)
            return np.asarray(powers)
        second = margins[:, 1]
        if self.kind != "identity":
            second = self._logistic(second) if self.kind == "logistic" else second > 0
        return np.column_stack([1 - second, second]).astype(sums.dtype, copy=False)

    def winners(self, sums: NDArray[Any], threshold: Threshold | None) -> NDArray[np.intp]:
        if threshold is not None and threshold.on_margin:
            return threshold.pick(sums[:, 1:] / self.divisor * [-1, 1])
        if threshold is not None or self.label_by == "probability":
            return pick_winners(self.probabilities(sums), threshold)
        if self.label_by == "margin_from_zero" and sums.shape[1] == 2:
            return (sums[:, 1] >= 0).astype(np.intp)
        return pick_winners(sums / self.divisor, None)

    def tie(self, largest: float, precision: type) -> float:
        """The lead that may round away, among sums no larger than ``largest``."""
        unit, error = self.divisor / self.scale, 16 * float(np.finfo(precision).eps)
        if self.kind == "one_vs_all":  # Large margins all give a probability of 1.
            return unit * float(np.logaddexp(0, largest / unit + math.log(error))) + error * largest
        return error * (unit + largest)

    def band(
        self, largest: float, precision: type, threshold: Threshold | None
    ) -> tuple[float, float]:
        """Bracket the lone sum at which the label changes."""
        low, high = -2 * largest - 1, 2 * largest + 1
        for _ in range(16):
            sums: NDArray[Any] = np.zeros((63, 2), precision)
            sums[:, 1] = (points := np.linspace(low, high, 65))[1:-1]
            n_below = np.count_nonzero(self.winners(sums, threshold) == 0)
            low, high = float(points[n_below]), float(points[n_below + 1])
        return low - self.tie(abs(low), precision), high + self.tie(abs(high), precision)

    def _logistic(self, margins: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(1 / (1 + _apply(_exp, -self.scale * margins)))


def log_odds(probabilities: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(-_apply(_log, 1 / probabilities - 1))


def _apply(function: Any, values: NDArray[Any]) -> NDArray[Any]:
    result = np.array(values, order="C")
    function(result.reshape(-1))
    return result


# The libraries call the C library's functions. NumPy's own differ from those in the last bit.


@kernel
def _exp(values: Any) -> None:
    for index in range(len(values)):
        values[index] = math.exp(values[index])


@kernel
def _log(values: Any) -> None:
    for index in range(len(values)):
        values[index] = math.log(values[index])
