"""Comparing two sets of answers, allowing for rounding."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.model.heads.head import Head

ByMethod: TypeAlias = dict[str, Any]
"""The result of each of a model's methods, by the method's name."""

_NUDGES = 32


class Difference(NamedTuple):
    method: str
    n_differing: int
    n_rows: int
    row: int
    """The first row that differs."""
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return (
            f"its {self.method} differs on {self.n_differing} of {self.n_rows} rows (in row "
            f"{self.row} it gives {_short(self.theirs)}, and earlyvote {_short(self.ours)})"
        )


def find_difference(
    head: Head,
    scores: NDArray[np.float64],
    ours: ByMethod,
    theirs: ByMethod,
    tolerance: float,
    slack: NDArray[np.float64] | None = None,
) -> Difference | None:
    """Return the first difference between ``ours`` and ``theirs``, or None.

    ``ours`` was computed from the raw ``scores`` (n_rows, n_scores). Rows whose scores hold NaN are
    ignored. ``tolerance`` is relative to a number's own size plus the typical size for its method.
    ``slack`` (n_rows, n_scores) bounds how far another order of summation could move each score.
    """
    has_labels = head.task in ("classifier", "outlier detector")
    is_judged = ~np.isnan(scores).any(axis=1)
    is_rounded = np.zeros(len(scores), bool)  # Rows with a number that is close, but not equal.
    for method in sorted(theirs, key="predict".__eq__):  # Labels go last.
        own, other = _as_table(ours[method]), _as_table(theirs[method])
        if own.shape != other.shape:
            differs = is_judged
        elif method == "predict" and has_labels:
            differs = (own != other).any(axis=1) & is_judged
            if len(doubtful := np.flatnonzero(differs & is_rounded)):
                reach = tolerance * (np.abs(scores) + 1) + (0 if slack is None else slack)
                for nudged in _nudged(scores[doubtful], reach[doubtful]):
                    differs[doubtful] &= (_as_table(head.answers(nudged)) != other[doubtful]).any(1)
        else:
            is_rounded |= (own != other).any(axis=1)
            is_close = _are_close(own, other, tolerance)
            if slack is not None:
                is_close |= np.abs(own - other) <= _spread(head, method, scores, slack)
            differs = ~is_close.all(axis=1) & is_judged
        if differs.any():
            row, counts = int(differs.argmax()), (int(differs.sum()), int(is_judged.sum()))
            return Difference(method, *counts, row, own[row], other[row % len(other)])
    return None


def _as_table(answers: Any) -> NDArray[Any]:
    """Return (n_rows, width), with several outputs side by side."""
    if isinstance(answers, list) and np.ndim(answers[0]) == 2:
        answers = np.hstack(answers)
    table = np.asarray(answers.toarray() if is_sparse(answers) else answers)
    return table.reshape(len(table), -1)


def _are_close(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> NDArray[np.bool_]:
    if theirs.dtype.kind not in "fiub":
        return np.asarray(ours == theirs)
    sizes = np.abs(theirs[np.isfinite(theirs)].astype(np.float64))
    usual = float(np.quantile(sizes, 0.75)) if len(sizes) else 0.0
    return np.asarray(np.isclose(ours, theirs, tolerance, tolerance * usual, equal_nan=True))


def _spread(
    head: Head, method: str, scores: NDArray[np.float64], slack: NDArray[np.float64]
) -> NDArray[Any]:
    """Bound how far a method's numbers move if each raw score moves by up to its ``slack``."""
    if method == "predict_proba":  # A probability moves more slowly than the margins do.
        return np.asarray(slack.max(axis=1, keepdims=True))
    low, high = (_as_table(head.methods[method](scores + way * slack)) for way in (-1, 1))
    return np.asarray(np.abs(high - low))


def _nudged(
    scores: NDArray[np.float64], reach: NDArray[np.float64]
) -> Iterator[NDArray[np.float64]]:
    """Yield the scores as other rounding might have left them, so that near ties fall both ways."""
    random = np.random.default_rng(0)
    for _ in range(_NUDGES):
        yield scores + reach * random.uniform(-1, 1, scores.shape)


def _short(values: NDArray[Any]) -> str:
    shown = ", ".join(map(str, values[:4])) + ", ..." * (len(values) > 4)
    return shown if len(values) == 1 else f"[{shown}]"
