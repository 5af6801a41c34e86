"""Measuring how often a rule changes labels."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.bounds import interval
from earlyvote.pickling import public


@public
@dataclass(frozen=True)
class Audit:
    """A predictor's labels beside the full model's, or the original's, on the same rows.

    Attributes
    ----------
    disagreement : float
        The share of rows whose labels differ.
    interval : tuple of float
        An exact 95% interval for it.
    n_rows : int
        The rows that were compared.
    by_class : dict
        An `Audit` for each label that the full model gave, over the rows that it gave it to.
    misread_rows : tuple of int, or None
        The positions in ``X`` where even the exact rule differs from the original. Stopping early
        explains none of them, so there should be none. None if no original was given.
    """

    disagreement: float
    interval: tuple[float, float]
    n_rows: int
    by_class: dict[Hashable, "Audit"] = field(default_factory=dict)
    misread_rows: tuple[int, ...] | None = None


def compare(early: NDArray[np.intp], full: NDArray[np.intp], classes: NDArray[Any]) -> Audit:
    def summarise(changed: NDArray[np.bool_]) -> tuple[float, tuple[float, float], int]:
        return float(changed.mean()), interval(int(changed.sum()), len(changed)), len(changed)

    changed, labels = early != full, classes.tolist()
    by_class = {
        labels[index]: Audit(*summarise(changed[full == index])) for index in np.unique(full)
    }
    return Audit(*summarise(changed), by_class)
