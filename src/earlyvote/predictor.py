"""`accelerate`, and the predictor that it gives."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.forest.engine import ForestEngine
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.rule import Rule, RuleOptions, choose_rule
from earlyvote.threads import check_n_jobs

_PICKLE_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Decision:
    """Labels, with the vote behind each.

    Attributes
    ----------
    labels : ndarray of shape (n_rows,)
    n_members : ndarray of shape (n_rows,)
        How many members each row asked.
    votes : ndarray of shape (n_rows, n_classes)
        Each row's tally when it stopped, in the order of ``classes_``.
    """

    labels: NDArray[Any]
    n_members: NDArray[np.intp]
    votes: NDArray[np.float64]


class Predictor:
    """A fitted model that stops each row's vote early. `accelerate` makes one.

    Its methods take what the original's take, and may be called from several threads at once.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    rule_ : Rule
        When a row stops. Print it to read the promise.
    n_jobs : int or None
        The number of threads, as in scikit-learn. It may be changed.
    """

    classes_: NDArray[Any]
    n_jobs: int | None
    _engine: ForestEngine
    _rule: Rule
    _transformers: list[Any]

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("A Predictor is made by earlyvote.accelerate(model).")

    @property
    def rule_(self) -> Rule:
        return self._rule

    def predict(self, X: Any) -> NDArray[Any]:
        """Give each row's label, asking only as many members as the rule needs."""
        return self.classes_.take(self._vote(X, with_votes=False).winners)

    def decide(self, X: Any) -> Decision:
        """Give the labels of `predict`, with the members asked and their votes."""
        winners, n_members, votes = self._vote(X, with_votes=True)
        return Decision(self.classes_.take(winners), n_members, votes)

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Give the original's probabilities, of shape (n_rows, n_classes), from every member."""
        return self._engine.probabilities(self._transform(X), check_n_jobs(self.n_jobs))

    def _vote(self, X: Any, with_votes: bool) -> Outcome:
        n_jobs = check_n_jobs(self.n_jobs)
        return self._engine.decide(self._transform(X), self._rule.boundary, n_jobs, with_votes)

    def _transform(self, X: Any) -> Any:
        for transformer in self._transformers:
            X = transformer.transform(X)
        return X

    def _set_parts(
        self,
        engine: ForestEngine,
        rule: Rule,
        classes: NDArray[Any],
        transformers: list[Any],
        n_jobs: int | None,
    ) -> None:
        # Kernels trust that the rule's members exist.
        if (rule.n_members, len(classes)) != (engine.voters.n_members, engine.voters.n_classes):
            raise ValueError("The predictor is damaged: its rule does not fit its members.")
        self._engine, self._rule, self._transformers = engine, rule, transformers
        self.classes_, self.n_jobs = classes, n_jobs

    def __repr__(self) -> str:
        rule = self._rule
        return (
            f"<earlyvote.Predictor: {rule.n_members} members, {len(self.classes_)} classes, "
            f"{rule.kind} rule, confidence {rule.confidence}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that a pickle outlives changes to our private classes.
        return {
            "format": _PICKLE_FORMAT,
            "engine": self._engine.to_plain(),
            "rule": self._rule.to_plain(),
            "classes": self.classes_,
            "transformers": self._transformers,
            "n_jobs": self.n_jobs,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError("This pickle is from a newer earlyvote. Upgrade earlyvote to load it.")
        engine, rule = ForestEngine.from_plain(state["engine"]), Rule.from_plain(state["rule"])
        self._set_parts(engine, rule, state["classes"], state["transformers"], state["n_jobs"])


def accelerate(
    model: Any,
    *,
    confidence: float | Literal["auto"] = "auto",
    check_every: int | Literal["auto"] = "auto",
    max_voted_classes: int | None = None,
    n_jobs: int | None = None,
    random_state: int | np.random.RandomState | np.random.Generator | None = 0,
) -> Predictor:
    """Make a fitted ensemble predict faster, by stopping each row's vote once it is settled.

    Parameters
    ----------
    model : estimator
        A fitted RandomForestClassifier or ExtraTreesClassifier, alone or inside a Pipeline, a
        search such as GridSearchCV, or a FrozenEstimator. It is not changed.
    confidence : float or "auto", default="auto"
        A row stops once its label has this probability of being the whole ensemble's. "auto" is
        0.99. With 1.0, every label equals the original's.
    check_every : int or "auto", default="auto"
        The number of members between tests of the rule. 1 asks the fewest; "auto" is quicker.
    max_voted_classes : int, optional
        Rows with votes in more classes than this ask every member.
    n_jobs : int, optional
        The number of threads; -1 is one per processor. By default, the model's own.
    random_state : int, NumPy generator or None, default=0
        Seeds the order in which members are asked.

    Returns
    -------
    Predictor

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> fast = accelerate(RandomForestClassifier(random_state=0).fit(X, y))
    >>> fast.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """
    from earlyvote.importers.dispatch import import_model  # Predicting needs no scikit-learn.

    options = RuleOptions.checked(confidence, check_every, max_voted_classes, random_state)
    n_jobs = check_n_jobs(n_jobs)
    engine, classes, transformers, own_jobs = import_model(model)
    predictor = Predictor.__new__(Predictor)
    rule = choose_rule(engine.voters, options)
    predictor._set_parts(engine, rule, classes, transformers, n_jobs or own_jobs)
    return predictor
