"""Engines for the original as a stage: converted by an importer, or running its own code."""

import inspect
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.clean import clean_for_estimators
from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.inputs.numbers import sampled
from earlyvote.inputs.texts import holds_texts, read_texts
from earlyvote.model.cascade.stages import ImportedClassifier, OpaqueClassifier
from earlyvote.model.members.member import Ballots, Member, is_module
from earlyvote.model.rules.choose import RuleOptions, choose_rule, full_rule
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.runtime import outputs
from earlyvote.runtime.cascade.intake import Positions, StageRows
from earlyvote.runtime.cascade.stage import NO_SHARES, Guesses, StageEngine
from earlyvote.support.aliases import RowsLike
from earlyvote.support.threads import count_threads, run_blocks, split_rows

_BATCH_ROWS, _THREAD_ROWS = 8192, 64


class OriginalEngine(StageEngine):
    """The original is sure of every row. It is asked only for labels, so its shares are one-hot."""

    batch_size: int | None = None
    """The most rows in one call of the original, if the user set a limit that the engine keeps."""

    @abstractmethod
    def winners(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.intp]:
        """Return the class index of the original's label for each row."""

    @abstractmethod
    def respond(self, method: str, X: RowsLike, n_jobs: int | None) -> NDArray[Any]:
        """Return the result of the original's ``predict``, or of one of `Stage.methods`."""

    def guess(
        self, source: StageRows, rows: Positions, n_jobs: int | None, with_shares: bool
    ) -> Guesses:
        whole = source.whole(rows)
        with sampled(rows):
            winners = self.winners(whole, n_jobs)
        shares = NO_SHARES
        if with_shares:
            shares = winners[:, None] == np.arange(len(self.stage.classes))
        return Guesses(winners, np.ones(len(rows)), shares)


class ImportedEngine(OriginalEngine):
    stage: ImportedClassifier

    def __init__(self, stage: ImportedClassifier, compiled: outputs.Compiled) -> None:
        self.stage, self._model, self._compiled = stage, stage.model, compiled

    @cached_property
    def _exact_rule(self) -> StopRule:
        if not self._model.can_stop:
            return full_rule(self._model.scorer.n_members).boundary
        return choose_rule(self._model.info, RuleOptions.checked(1.0)).boundary

    def winners(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.intp]:
        return self._compiled.run(X, outputs.class_indices(self._model, self._exact_rule), n_jobs)

    def respond(self, method: str, X: RowsLike, n_jobs: int | None) -> NDArray[Any]:
        return np.asarray(self._compiled.run(X, outputs.response(self._model, method), n_jobs))

    def warm(self) -> None:
        self._compiled.runner.engine.warm(None)


class OpaqueEngine(OriginalEngine):
    """Calls an estimator with its whole pipeline, a PyTorch module or a function, in batches."""

    stage: OpaqueClassifier

    def __init__(self, stage: OpaqueClassifier) -> None:
        self.stage = stage
        self._model: Any = stage.adapter or stage.model
        # A text adapter cuts its own batches, once it has sorted the texts by length.
        self._cuts_batches = stage.adapter is None
        self.batch_size = stage.batch_size if self._cuts_batches else None
        # A function or a module may return a table of scores. From an estimator's ``predict``, a
        # table would mean several labels for each row, which is refused.
        is_estimator = hasattr(self._model, "classes_") and not callable(self._model)
        name = f"1 (the original, {stage.name})"
        self._member = Member(self._model, name, "predict" if is_estimator else "__call__")
        self._ballots = Ballots(stage.classes, soft=False, outputs=None)

    def winners(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.intp]:
        if (threshold := self.stage.threshold) is not None:
            return threshold.pick(self.respond("predict_proba", X, n_jobs))
        parts = self._in_batches("predict", X, n_jobs)
        return np.concatenate([self.read(*part) for part in parts])

    def read(self, answer: Any, n_rows: int) -> NDArray[np.intp]:
        """Return the class indices for what the original returned: labels, or a table of scores."""
        return self._ballots.read(self._member, answer, n_rows)

    def prepare(self, X: RowsLike) -> Any:
        """Return the rows as the original takes them. A column of text becomes a list."""
        if self.stage.adapter is not None or holds_texts(X):
            return read_texts(X, self.stage.name)
        return clean_for_estimators(read_items(X), self.stage.learned_columns)

    def respond(self, method: str, X: RowsLike, n_jobs: int | None) -> NDArray[Any]:
        return np.concatenate([answer for answer, _ in self._in_batches(method, X, n_jobs)])

    def _in_batches(self, method: str, X: RowsLike, n_jobs: int | None) -> list[tuple[Any, int]]:
        """Return each batch's result, with its number of rows."""
        X, answers = self.prepare(X), {}
        if (n_rows := count_items(X)) == 0:
            return [(self._ask(method, X), 0)]

        def ask_batch(start: int, stop: int) -> None:
            answers[start] = self._ask(method, pick_items(X, np.arange(start, stop))), stop - start

        n_threads = count_threads(n_jobs, n_rows // _THREAD_ROWS) if self._cuts_batches else 1
        batches = split_rows(n_rows, self.batch_size or _BATCH_ROWS, n_threads)
        run_blocks(ask_batch, batches, n_threads)
        return [answers[start] for start in sorted(answers)]

    def _ask(self, method: str, batch: RowsLike) -> Any:
        if not is_module(self._model):
            answer = getattr(self._model, method, self._model)(batch)
            if inspect.iscoroutine(answer):
                answer.close()
                raise TypeError(
                    "The original returned a coroutine. Only `online` can await it, and only if it "
                    "is defined with `async def`, and not as a lambda around such a function."
                )
            return answer
        from earlyvote.runtime.members.modules import ask_on_host, evaluating

        with evaluating([self._model]):
            if holds_texts(batch):  # The module has a tokenizer of its own.
                answer = getattr(self._model, method, self._model)(batch)
                return answer.cpu().numpy() if hasattr(answer, "cpu") else answer
            if method == "predict":
                return ask_on_host(self._member, batch)
            return getattr(self._model, method)(batch)
