"""Turning the original's answers into the soft labels that a student learns from."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from earlyvote.inputs.items import count_items, pick_items
from earlyvote.model.cascade.stages import SCORE_METHODS
from earlyvote.runtime.cascade.intake import StageRows
from earlyvote.runtime.cascade.stage import StageEngine
from earlyvote.support.aliases import RowsLike

Targets: TypeAlias = NDArray[np.float32]
"""(n_rows, n_classes) Probabilities."""

_MOST_MISLABELLED = 0.002
_CHUNK_ROWS = 8192


class Teacher:
    """Queries the original, and counts the queries.

    It uses the original's scores where it can. They show how far a row is from the decision
    boundary, so they teach more than labels do.

    Attributes
    ----------
    original : StageEngine
    n_left : float
        How many more rows the original may be asked about.
    """

    typical_lead = 4.0  # In logits. Much sharper targets would be no better than labels.
    least_probability = 1e-4

    def __init__(
        self,
        original: StageEngine,
        n_jobs: int | None,
        n_left: float,
        report: Callable[[int], object],
    ) -> None:
        self.original, self._n_jobs, self.n_left, self._report = original, n_jobs, n_left, report
        self._n_classes = len(original.stage.classes)
        self._method: str | None = None
        self._are_probabilities, self._shift, self._scale = False, 0.0, 1.0

    def labels(self, X: RowsLike) -> NDArray[np.intp]:
        """Return the original's class indices, (n_rows,)."""

        def winners(chunk: RowsLike) -> NDArray[np.intp]:
            n_rows = count_items(chunk)
            source = StageRows(chunk, n_rows)
            return self.original.answer(source, np.arange(n_rows), self._n_jobs, False)[0]

        return self._ask(winners, X)

    def begin(self, X: RowsLike, labels: NDArray[np.intp]) -> Targets:
        """Return the real rows' targets. If scores agree with ``labels``, use them from now on."""
        last = self.original.stage
        # Prefer margins, which do not saturate. A function or a module may return scores directly.
        method = next((m for m in SCORE_METHODS[::-1] if m in last.methods), "predict")
        if self.n_left < 2 * len(labels) or not self._gives_scores(method, X):
            return self._one_hot(labels)
        return self.targets(labels, self._respond(method, X), method)

    def targets(
        self, labels: NDArray[np.intp], answers: NDArray[Any] | None, method: str = "predict"
    ) -> Targets:
        """Return soft labels from the original's scores, if they agree with its ``labels``."""
        n_classes = self._n_classes
        if answers is None or (scores := _as_scores(answers)).shape[1] != n_classes:
            return self._one_hot(labels)
        is_shares = scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.02)
        self._are_probabilities = bool(is_shares)
        logits = self._logits(scores)
        if n_classes == 2:  # The original may have a threshold of its own.
            self._shift = _best_cut(logits[:, 1] - logits[:, 0], labels)
            logits = self._logits(scores)
        ranked = np.sort(logits, axis=1)
        lead = np.median(ranked[:, -1] - ranked[:, -2])
        if not lead > 0 or np.mean(logits.argmax(axis=1) != labels) > _MOST_MISLABELLED:
            return self._one_hot(labels)
        self._method, self._scale = method, self.typical_lead / lead
        return self._soften(scores)

    def query(self, X: RowsLike) -> NDArray[Any]:
        """Return the original's labels or scores, whichever `begin` chose."""
        return self.labels(X) if self._method is None else self._respond(self._method, X)

    def as_targets(self, answers: NDArray[Any]) -> Targets:
        """Convert the result of `query`."""
        return self._one_hot(answers) if self._method is None else self._soften(_as_scores(answers))

    def _gives_scores(self, method: str, X: RowsLike) -> bool:
        first = pick_items(X, np.arange(2))
        answer = self._ask(lambda rows: self.original.respond(method, rows, 1), first)
        n_classes = self._n_classes
        is_margin = method != "predict" and n_classes == 2 and answer.ndim == 1
        return answer.dtype.kind == "f" and (is_margin or answer.shape[1:] == (n_classes,))

    def _respond(self, method: str, X: RowsLike) -> NDArray[Any]:
        return self._ask(lambda rows: self.original.respond(method, rows, self._n_jobs), X)

    def _logits(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        is_shares = self._are_probabilities
        logits = np.log(scores.clip(0) + self.least_probability) if is_shares else scores.copy()
        logits[:, -1] -= self._shift
        return logits

    def _soften(self, scores: NDArray[np.float64]) -> Targets:
        shares = softmax(self._logits(scores) * self._scale, axis=1)
        return np.asarray(shares.round(9), np.float32)  # Subnormal numbers are very slow.

    def _one_hot(self, labels: NDArray[np.intp]) -> Targets:
        return np.asarray(labels[:, None] == np.arange(self._n_classes), np.float32)

    def _ask(self, ask: Callable[[RowsLike], NDArray[Any]], X: RowsLike) -> NDArray[Any]:
        answers, n_rows = [], count_items(X)
        for start in range(0, n_rows, _CHUNK_ROWS):
            rows = np.arange(start, min(start + _CHUNK_ROWS, n_rows))
            self.n_left -= len(rows)
            answers.append(ask(copy.deepcopy(pick_items(X, rows))))  # Steps may modify their input.
            self._report(len(rows))
        return np.concatenate(answers)


def _as_scores(answers: NDArray[Any]) -> NDArray[np.float64]:
    """Return finite scores, (n_rows, n_classes). A binary margin becomes the second column."""
    scores = np.nan_to_num(answers.astype(np.float64)).clip(-1e30, 1e30)
    is_margin = scores.shape[1:] in ((), (1,))
    return np.column_stack([np.zeros(len(scores)), scores]) if is_margin else scores


def _best_cut(margins: NDArray[np.float64], labels: NDArray[np.intp]) -> float:
    """Return the margin above which the second class wins: zero, unless another fits better."""
    order = np.argsort(margins, kind="stable")
    ranked, is_second = margins[order], labels[order] == 1
    n_wrong = (np.cumsum(is_second) + np.cumsum(~is_second[::-1])[::-1] - ~is_second)[:-1]
    best = int(n_wrong.argmin())
    if n_wrong[best] >= np.count_nonzero((ranked > 0) != is_second):
        return 0.0
    return float(ranked[best : best + 2].mean())
