"""An engine and a head together: from rows that need no more steps to a model's answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.model.model import Model
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.runtime.engine import Engine
from earlyvote.runtime.outcome import Outcome
from earlyvote.support.aliases import RowsLike
from earlyvote.support.memo import Memo
from earlyvote.support.pickling import public


@public
@dataclass(frozen=True, eq=False)
class Decision:
    """Labels, with the vote behind each.

    Attributes
    ----------
    labels : ndarray of shape (n_rows,)
        As from `Predictor.predict`.
    n_members : ndarray of shape (n_rows,)
        How many members each row asked.
    votes : ndarray of shape (n_rows, n_classes)
        Each row's tally when it stopped, in the order of ``classes_``. For boosting, its margins so
        far: a binary model's one margin is in the second column, and the first is zero.
    class_indices : ndarray of shape (n_rows,)
        Each label's place in ``classes_``. For rows on a GPU it stays there, whatever the labels.
    stage : ndarray of shape (n_rows,), or None
        With a learned stage: 0 where that answered, and 1 where the original did. ``votes`` are
        then the stage's probabilities, or one vote for the original's label.
    """

    labels: NDArray[Any]
    n_members: NDArray[np.intp]
    votes: NDArray[np.float64]
    class_indices: NDArray[np.intp]
    stage: NDArray[np.intp] | None = None


class Runner:
    """Runs a model's scorer and head. Its steps, if it has any, must have been applied already.

    Attributes
    ----------
    direct_calls : dict
        `Engine.direct_call` by rule. Each is prepared when it is first looked up.
    """

    def __init__(self, model: Model, engine: Engine) -> None:
        self.model, self.engine, self._responses = model, engine, model.head.methods
        self.direct_calls = Memo(engine.direct_call)

    def __str__(self) -> str:
        scorer, head = self.model.scorer, type(self.model.head).__name__
        return f"{scorer.name}, {scorer.n_members} members -> {head}"

    @cached_property
    def single_score(self) -> "Runner | None":
        """The runner of `Model.single_score`."""
        model = self.model.single_score
        engine = model and self.engine.on_last_score()
        return Runner(model, engine) if model and engine else None

    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        """Return the raw scores from every member, (n_rows, n_scores)."""
        return self.engine.scores(X, n_jobs)

    def respond(
        self, method: str, X: RowsLike, n_jobs: int | None, base_margin: ArrayLike | None = None
    ) -> Any:
        """Return what one of `Model.methods` returns, from every member."""
        model, engine = self.model, self.engine
        if base_margin is not None:
            scores = engine.offset_scores(X, base_margin, model.head.raw_unit, n_jobs)
        elif method not in self._responses:
            return engine.mean_decisions(X)
        elif method == "predict" and model.gives_one_class:
            scores = engine.label_scores(X, model.class_head, n_jobs)
        else:
            scores = engine.scores(X, n_jobs)
        return self._responses[method](scores)

    def decide(
        self, X: RowsLike, rule: StopRule, n_jobs: int | None, with_scores: bool = False
    ) -> Outcome:
        """Stop each row by the rule. Its verdict is the index of its class."""
        head = self.model.class_head
        if self.model.can_stop:
            return self.engine.decide(X, rule, head.winners, n_jobs, with_scores)
        scores = self.engine.label_scores(X, head, n_jobs)
        return Outcome.of_every_member(scores, head.winners, self.engine.n_members)

    def labels(self, X: RowsLike, rule: StopRule, n_jobs: int | None) -> Any:
        """Return what `Predictor.predict` returns for a classifier with early exit."""
        verdicts = self.decide(X, rule, n_jobs).verdicts
        return self.model.class_head.answer_table.take(verdicts, axis=0)

    def votes(self, X: RowsLike, rule: StopRule, n_jobs: int | None) -> Decision:
        """Return what `Predictor.decide` returns."""
        head, outcome = self.model.class_head, self.decide(X, rule, n_jobs, with_scores=True)
        labels, votes = head.classes.take(outcome.verdicts), head.votes(outcome.scores)
        stage = outcome.n_members - 1 if self.model.scorer.kind == "staged" else None
        return Decision(labels, outcome.n_members, votes, outcome.verdicts, stage)
