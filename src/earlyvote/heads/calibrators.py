"""From a model's responses to calibrated probabilities, by scikit-learn's own arithmetic."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.heads.links import Floats, sigmoid


@dataclass(frozen=True, eq=False)
class Calibrator:
    method: Literal["sigmoid", "isotonic", "temperature"]
    n_classes: int
    places: NDArray[np.int64]
    """The class that each curve is for."""
    curves: tuple[Floats, ...]
    """Each has two rows: a slope and an offset, the knots and their values, or beta twice."""

    def __post_init__(self) -> None:
        is_sound = len(self.curves) == len(self.places) > 0 and all(
            0 <= place < self.n_classes and len(curve) == 2 and curve.size
            for place, curve in zip(self.places, self.curves, strict=True)
        )
        if not (is_sound and all(np.isfinite(curve).all() for curve in self.curves)):
            raise ValueError("The model is damaged: its calibration does not fit its classes.")

    def probabilities(self, responses: Floats, are_margins: bool) -> Floats:
        """Give (n_rows, n_classes) from a decision function's values, or from probabilities."""
        if responses.ndim == 1 or responses.shape[1] == 2:
            responses = responses.reshape(len(responses), -1)[:, -1:]
        if self.method == "temperature":
            shares = self._tempered(responses, are_margins).astype(np.float64)
        else:
            shares = np.zeros((len(responses), self.n_classes))
            for place, x, curve in zip(self.places, responses.T, self.curves, strict=False):
                is_sigmoid = self.method == "sigmoid"
                line = curve[0, 0] * x + curve[1, 0] if is_sigmoid else x
                shares[:, place] = sigmoid(line, -1.0) if is_sigmoid else _interpolate(x, *curve)
            if self.n_classes == 2:
                shares[:, 0] = 1.0 - shares[:, 1]
            else:
                total, even = shares.sum(axis=1)[:, None], np.full_like(shares, 1 / self.n_classes)
                shares = np.divide(shares, total, out=even, where=total != 0)
        return np.minimum(shares, 1.0, out=shares)

    def _tempered(self, responses: Floats, are_margins: bool) -> Floats:
        if responses.shape[1] == 1:
            responses = np.hstack([-responses if are_margins else 1 - responses, responses])
        scaled = self.curves[0][0, 0] * (responses if are_margins else np.log(responses + 1e-12))
        powers = np.exp(scaled - scaled.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _interpolate(x: Floats, knots: Floats, values: Floats) -> Floats:
    x = x.astype(knots.dtype).clip(knots[0], knots[-1])
    if knots.dtype == np.float64 or len(knots) == 1:
        return np.asarray(np.interp(x, knots, values))
    high = knots.searchsorted(x).clip(1, len(knots) - 1)  # NumPy's own would widen to float64.
    slope = (values[high] - values[high - 1]) / (knots[high] - knots[high - 1])
    return np.asarray(slope * (x - knots[high - 1]) + values[high - 1])
