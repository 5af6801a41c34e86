"""`online`, and the predictor that it returns."""

import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.acceleration import import_original
from earlyvote.calibration.budget import Budget
from earlyvote.calibration.online_status import OnlineStatus
from earlyvote.inputs.containers import is_on_gpu
from earlyvote.inputs.items import read_items
from earlyvote.inputs.requests import as_dicts
from earlyvote.inputs.texts import holds_texts, read_texts
from earlyvote.model.cascade.layout import TextLayout
from earlyvote.model.cascade.stages import ImportedClassifier, OpaqueClassifier
from earlyvote.model.provenance import NOT_CONVERTED
from earlyvote.model.rules.choose import RuleOptions
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.predictor import Predictor, model_of, provenance_of, read_predictor, write_predictor
from earlyvote.runtime.runner import Decision
from earlyvote.storage.files import write_file
from earlyvote.support.aliases import PathLike, Random, Record, RowsLike, Seed
from earlyvote.support.arguments import check_positive, check_random_state
from earlyvote.support.pickling import public, split_version, versioned
from earlyvote.support.threads import check_n_jobs
from earlyvote.training.online.learner import Learner
from earlyvote.training.online.stream import Served, Stream


def online(
    model: object,
    *,
    max_disagreement: float,
    calibration_confidence: float = 0.95,
    per_class: Literal["auto", False] = "auto",
    example: RowsLike | None = None,
    classes: Sequence[Any] | NDArray[Any] | None = None,
    cost: float | None = None,
    embedding: object = None,
    bands: ArrayLike | None = None,
    decision_threshold: float | None = None,
    voting: Literal["hard", "soft"] = "hard",
    outputs: Literal["logits", "probabilities"] | None = None,
    weights: Sequence[float] | NDArray[Any] | None = None,
    batch_size: int | None = None,
    n_jobs: int | None = None,
    random_state: Seed = None,
) -> "OnlinePredictor":
    """Make a predictor that learns early answers as it runs, with a bound for any stream of rows.

    It needs no calibration rows. It starts as the original, learns from the original's answers, and
    checks a random share of its early answers. With probability ``calibration_confidence``, the
    share of all answers so far that differ from the original's is within ``max_disagreement`` at
    every moment, for any rows in any order.

    Parameters
    ----------
    model : estimator, function, path or list
        Any classifier that `accelerate` takes, or an ``async`` function. From a `Predictor` or an
        `OnlinePredictor`, the rule or first stage is kept as a start, unless an option below
        changes how the model is read.
    max_disagreement : float
        The largest share of answers that may differ from the original's.
    calibration_confidence : float, default=0.95
        The probability that the bound holds for the whole stream.
    per_class : "auto" or False, default="auto"
        With "auto", each refit guards rare classes as `accelerate` does, on the latest rows. The
        bound for any stream is only the overall one.
    example, classes, cost, embedding, bands, decision_threshold
        As for `accelerate`.
    voting, outputs, weights, batch_size, n_jobs
        As for `accelerate`.
    random_state : int, NumPy generator or None, default=None
        By default, nobody can predict which rows are checked, and refits run on a background
        thread. A seed makes the same calls give the same answers: refits then happen inside a call,
        at fixed counts of rows. The bound assumes that the rows do not depend on the seed.

    Returns
    -------
    OnlinePredictor

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> live = online(RandomForestClassifier(random_state=0).fit(X, y), max_disagreement=0.01)
    >>> live.predict(X[[0, 50, 100]]).tolist(), live.status.n_rows
    ([0, 1, 2], 3)
    """
    settings = _check_settings(max_disagreement, calibration_confidence, per_class, cost)
    random = None if random_state is None else check_random_state(random_state)
    if isinstance(model, OnlinePredictor):
        model = predictor_of(model)
    lists = classes, voting, outputs, weights
    reading = example, lists, batch_size, decision_threshold, bands
    original = import_original(model, *reading, wants_text_stage=embedding is not None)
    live = OnlinePredictor.__new__(OnlinePredictor)
    live._start(original, *settings, random, embedding)
    live.n_jobs = check_n_jobs(n_jobs) or live.n_jobs
    return live


def _check_settings(
    max_disagreement: object, confidence: object, per_class: object, cost: object
) -> tuple[Budget, float | None]:
    budget = Budget.checked(max_disagreement, confidence, per_class, RuleOptions.checked("auto"))
    if budget.is_per_class:
        raise ValueError(
            "per_class=True is not for online, whose bound is on all the rows together. Leave it "
            "out, and rare classes are still guarded."
        )
    return budget, None if cost is None else check_positive("cost", cost)


def _choose_learner(
    original: Predictor | OpaqueClassifier, cost: float | None, embedding: object
) -> Learner:
    """Return the learner for the kind of early answer that suits the original."""
    last: Any = original
    bands = None
    if isinstance(original, Predictor):
        model, bands = model_of(original), original.rule_.bands
        if not model.gives_one_class or original.rule_.ranking is not None:
            raise ValueError(
                "online is for a model that gives each row one class. It is not for top_k or "
                "several outputs. For a number or a score, pass bands=[...]."
            )
        if isinstance(model.scorer, Cascade):
            if model.scorer.layout.costly:
                raise ValueError("online does not fetch costly_columns. Pass the original model.")
            last = model.scorer.last
        elif model.can_stop:
            from earlyvote.training.online.thresholds import ThresholdLearner

            if embedding is not None:
                raise ValueError("embedding is for a first stage for text. Leave it out.")
            if cost is not None:
                raise ValueError(
                    "cost is for a distilled first stage, and this model exits early without one. "
                    "Leave it out."
                )
            return ThresholdLearner(model, bands, provenance_of(original).unlike)
        else:
            last = ImportedClassifier(model)
    from earlyvote.training.online.stages import StageLearner  # It imports scikit-learn.

    return StageLearner(last, bands, cost, embedding)


@public
class OnlinePredictor:
    """A classifier that gets cheaper as it runs, within a bound. `online` and `load` make one.

    Threads and tasks share one account. A fork, a pickle or a loaded file keeps what was learned,
    but starts a new account with private coins, and holds none of the rows. If the original raises
    an error, the error passes through, and the call returns no answers.

    Attributes
    ----------
    n_jobs : int or None
        The number of threads for a request, as in scikit-learn. It may be changed.
    """

    def __init__(self) -> None:
        raise TypeError("An OnlinePredictor is made by earlyvote.online(model, ...).")

    def _start(
        self,
        original: Predictor | OpaqueClassifier,
        budget: Budget,
        cost: float | None,
        random: Random | None,
        embedding: object = None,
    ) -> None:
        learner, fit = _choose_learner(original, cost, embedding), None
        self._cost, self._provenance = cost, NOT_CONVERTED
        self.n_jobs: int | None = None
        if isinstance(original, Predictor):
            if isinstance(getattr(model_of(original).scorer, "layout", None), TextLayout):
                learner.expect_texts()
            fit = learner.adopt(model_of(original), original.rule_)
            self._provenance, self.n_jobs = provenance_of(original), original.n_jobs
        self._stream, self._head = Stream(learner, budget, fit, random), learner.model.class_head
        self._has_names = any(spec.name is not None for spec in learner.model.columns[:1])
        _LIVE.add(self)

    @property
    def classes_(self) -> NDArray[Any]:
        """The labels, of shape (n_classes,)."""
        return self._head.classes

    @property
    def status(self) -> OnlineStatus:
        """The counts and the bound for the answers so far."""
        return self._stream.status()

    def predict(self, X: RowsLike) -> NDArray[Any]:
        """Return each row's label or band.

        Parameters
        ----------
        X : rows
            As for `Predictor.predict`, on the host.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self._labels(self._blocking().serve(self._read(X), self.n_jobs, False))

    def decide(self, X: RowsLike) -> Decision:
        """Like `predict`, with details. ``stage`` is 0 for an early answer, and 1 otherwise.

        Parameters
        ----------
        X : rows
            As for `predict`.

        Returns
        -------
        Decision
        """
        return self._decision(self._blocking().serve(self._read(X), self.n_jobs, True))

    async def apredict(self, X: RowsLike) -> NDArray[Any]:
        """Like `predict`, but await the original. One that is not ``async`` runs on a thread.

        Parameters
        ----------
        X : rows
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self._labels(await self._stream.serve_async(self._read(X), self.n_jobs, False))

    async def adecide(self, X: RowsLike) -> Decision:
        """Like `decide`, but await the original.

        Parameters
        ----------
        X : rows
            As for `predict`.

        Returns
        -------
        Decision
        """
        return self._decision(await self._stream.serve_async(self._read(X), self.n_jobs, True))

    def _blocking(self) -> Stream:
        if self._stream.learner.is_async:
            raise TypeError("The original is async. Use `await live.apredict(X)`, or adecide.")
        return self._stream

    def _read(self, X: RowsLike) -> Any:
        if type(X) is np.ndarray and X.ndim == 2:
            return X
        if holds_texts(X):
            self._stream.learner.expect_texts()
            return read_texts(X, "The model")
        if self._has_names and (requests := as_dicts(X)) is not None:
            return list(requests.rows)
        if is_on_gpu(X):
            raise ValueError("online takes rows on the host. Copy them, with X.cpu() or X.get().")
        return read_items(X)

    def _labels(self, served: Served) -> NDArray[Any]:
        labels: NDArray[Any] = self._head.answer_table.take(served.answers[0], axis=0)
        return labels

    def _decision(self, served: Served) -> Decision:
        indices, n_members, votes = served.answers
        stage = np.zeros(len(indices), np.intp)
        for rows in served.asked:
            stage[rows] = 1
        return Decision(self.classes_.take(indices), n_members, votes, indices, stage)

    def save(self, path: PathLike, *, allow_skops: bool = False) -> None:
        """Write the model and what was learned, for `earlyvote.load`. No rows are written.

        Parameters
        ----------
        path, allow_skops
            As for `Predictor.save`.
        """
        predictor = write_predictor(predictor_of(self), allow_skops)
        record = {"kind": "online", "predictor": predictor, **self._settings()}
        write_file(path, record, partial(read_online, n_jobs=None, allow_skops=allow_skops))

    def _settings(self) -> Record:
        budget = self._stream.budget
        return {
            "max_disagreement": budget.disagreement,
            "confidence": budget.confidence,
            "guards_classes": budget.guards_classes,
            "cost": self._cost,
        }

    def _restore(self, predictor: Predictor, record: Record) -> None:
        per_class = "auto" if record["guards_classes"] else False
        settings = record["max_disagreement"], record["confidence"], per_class, record["cost"]
        self._start(predictor, *_check_settings(*settings), None)

    def __getstate__(self) -> Record:
        return versioned({"predictor": predictor_of(self), **self._settings()})

    def __setstate__(self, state: Record) -> None:
        record = split_version(state)[1]
        self._restore(record["predictor"], record)

    def __repr__(self) -> str:
        status, budget = self.status, self._stream.budget
        return (
            f"<earlyvote.OnlinePredictor: with probability {budget.confidence}, at most "
            f"{100 * budget.disagreement:g}% of the answers so far differ from the original's; "
            f"{status.n_rows:,} rows, {status.early_share:.1%} answered early>"
        )


def predictor_of(live: OnlinePredictor) -> Predictor:
    """Return the original with what has been learned so far, and no account."""
    learned = live._stream.fit or live._stream.learner
    return Predictor(learned.model, learned.rule, live.n_jobs, live._provenance)


def budget_of(live: OnlinePredictor) -> Record:
    """Return the arguments of `online` that make the same promise."""
    names = "max_disagreement", "calibration_confidence", "per_class"
    return dict(zip(names, live._stream.budget, strict=True)) | {"cost": live._cost}


def read_online(record: Record, n_jobs: int | None, allow_skops: bool) -> OnlinePredictor:
    if record["predictor"]["kind"] != "predictor":
        raise ValueError("it holds no predictor")
    live = OnlinePredictor.__new__(OnlinePredictor)
    live._restore(read_predictor(record["predictor"], n_jobs, allow_skops), record)
    return live


def _open_new_accounts() -> None:
    """Run in a forked child, which must not spend its parent's balance or repeat its coins."""
    for live in _LIVE:
        old = live._stream
        live._stream = Stream(old.learner, old.budget, old.fit, None)


_LIVE: weakref.WeakSet[OnlinePredictor] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_new_accounts)
