"""The engines of scorers that are made of whole models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_on_gpu
from earlyvote.inputs.items import read_items, read_table
from earlyvote.inputs.requests import as_dicts
from earlyvote.inputs.sparse import check_compressed
from earlyvote.model.members.member import MemberError
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.scorers.ensembles import Combination, Part, SideBySide
from earlyvote.runtime import outputs
from earlyvote.runtime.engine import BreakTies, Engine
from earlyvote.runtime.members.engine import MembersEngine
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.runner import Runner
from earlyvote.support.aliases import RowsLike

_BATCH_ROWS = 1 << 16  # A part splits its rows into blocks itself, so it can take many.


class _RunningPart:
    """Makes a `Part` look like an estimator, which is what a `MembersEngine` calls."""

    def __init__(self, part: Part, compiled: outputs.Compiled) -> None:
        self._calibrator, self._method, self._compiled = part.calibrator, part.method, compiled
        self._output = outputs.response(part.model, part.method)
        self._labels: outputs.Output[NDArray[Any]] = outputs.response(part.model, "predict")
        self._margins: outputs.Output[NDArray[Any]] = outputs.response(
            part.model, "decision_function"
        )
        if part.calibrator is not None and part.calibrator.takes_logits:
            self._output = replace(self._output, compute=self._in_original_dtype)

    def predict(self, X: RowsLike) -> NDArray[Any]:
        return self._compiled.run(X, self._labels, 1)

    def decision_function(self, X: RowsLike) -> NDArray[Any]:
        return self._compiled.run(X, self._margins, 1)

    def predict_proba(self, X: RowsLike) -> NDArray[Any]:
        responses: NDArray[Any] = self._compiled.run(X, self._output, 1)
        if self._calibrator is None:
            return responses
        return self._calibrator.probabilities(responses, self._method == "decision_function")

    def _in_original_dtype(self, runner: Runner, rows: Any, n_jobs: int | None) -> NDArray[Any]:
        """The calibrator clips probabilities by their dtype's precision before it takes logits."""
        responses: NDArray[Any] = runner.respond(self._method, rows, n_jobs)
        if responses.dtype == np.float64 and runner.engine.averages_in_float32(rows):
            return responses.astype(np.float32)
        return responses


class CombinationEngine(MembersEngine):
    def __init__(self, scorer: Combination, children: Sequence[outputs.Compiled]) -> None:
        super().__init__(scorer)
        ensemble, self._children = scorer.ensemble, children
        members = tuple(
            replace(member, model=_RunningPart(member.model, child))
            for member, child in zip(ensemble.members, children, strict=True)
        )
        self.ensemble = replace(ensemble, members=members)
        self._batch_size = ensemble.batch_size or _BATCH_ROWS

    def decide(
        self,
        X: RowsLike,
        rule: StopRule,
        break_ties: BreakTies,
        n_jobs: int | None,
        with_scores: bool,
    ) -> Outcome:
        try:
            return super().decide(X, rule, break_ties, n_jobs, with_scores)
        except MemberError:
            self._raise_for_all_rows(X)
            raise

    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        try:
            return super().scores(X, n_jobs)
        except MemberError:
            self._raise_for_all_rows(X)
            raise

    def _raise_for_all_rows(self, X: RowsLike) -> None:
        """Repeat a part's error on the whole batch, so that its row number is the user's."""
        for member in self.ensemble.members:
            member.ask(self._read(X))

    def _read(self, X: RowsLike) -> Any:
        if (requests := as_dicts(X)) is not None:
            return requests.rows
        first = self._children[0].model
        if self.ensemble.bagged and first.scorer.schema and not first.steps:
            return read_table(X, first.scorer.schema, keep_frames=False)  # Once for all members.
        if hasattr(X, "__array__") and not hasattr(X, "shape"):
            return np.asarray(X)
        if type(X).__name__ != "csc_matrix":
            return read_items(X)
        check_compressed(X)  # It stays CSC, which LightGBM reads differently from CSR.
        return X

    def warm(self, rule: StopRule | None) -> None:
        for child in self._children:
            child.runner.engine.warm(None)


class SideBySideEngine(Engine):
    def __init__(self, scorer: SideBySide, children: Sequence[outputs.Compiled]) -> None:
        super().__init__(scorer)
        self._children = children

    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        if is_on_gpu(X):
            raise ValueError(
                "A model made of several models runs on the CPU. Copy the rows to the host, with "
                "X.cpu() or X.get()."
            )
        return np.hstack([child.run(X, outputs.RAW_SCORES, n_jobs) for child in self._children])

    def warm(self, rule: StopRule | None) -> None:
        for child in self._children:
            child.runner.engine.warm(None)
