"""Early answers from a first stage that is distilled on the rows that the original has labelled."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.calibration.bounds import rows_needed
from earlyvote.calibration.budget import Budget
from earlyvote.compiler.cascades import cascade_engine, stage_engine
from earlyvote.compiler.lower import CompiledModel
from earlyvote.inputs.items import count_items, pick_items
from earlyvote.inputs.schema import UNKNOWN
from earlyvote.inputs.texts import holds_texts
from earlyvote.model.cascade.columns import TableLayout
from earlyvote.model.cascade.layout import TextLayout
from earlyvote.model.cascade.stages import Distilled, OpaqueClassifier
from earlyvote.model.cascade.text import LONGEST_TEXT, TermTable
from earlyvote.model.members.member import Ballots, Member
from earlyvote.model.model import Model
from earlyvote.model.rules.rule import Rule
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.runtime import outputs
from earlyvote.runtime.cascade.engine import CascadeEngine
from earlyvote.runtime.cascade.original import OriginalEngine
from earlyvote.runtime.runner import Runner
from earlyvote.support.threads import split_rows
from earlyvote.training.distillation import learn
from earlyvote.training.distillation.ceilings import ask_nearness
from earlyvote.training.distillation.search import Search
from earlyvote.training.distillation.teacher import Teacher
from earlyvote.training.distillation.text import text_columns, train_text_stage
from earlyvote.training.online.buffer import Examples, pick_examples
from earlyvote.training.online.learner import PASSED_ON, Answers, Fit, Learner

_TESTING_SHARE = 0.5


class StageLearner(Learner):
    """For any classifier of tables or texts. ``cost`` and ``embedding`` are those of `online`."""

    least_rate = 0.025

    def __init__(
        self,
        last: learn.Original,
        bands: tuple[float, ...] | None,
        cost: float | None,
        embedding: object = None,
    ) -> None:
        self._last, self._cost = last, cost
        self._pieces = learn.embeddings_for(last, embedding)
        specs, by_name = learn.columns_of(last)
        self._knows_columns = bool(specs)
        # A layout needs a column. If the original does not list its own, each fit finds them.
        alone = Cascade(TableLayout(specs or [UNKNOWN], (), by_name), [None], last)
        self.model, self._bands = Model(alone, alone.head), bands
        self.rule = replace(learn.exact_rule(last), bands=bands)
        engine = stage_engine(last, CompiledModel)
        assert isinstance(engine, OriginalEngine)
        self._original = engine
        # An original that knows its columns' names needs a plan, which turns dicts into a frame.
        is_named = isinstance(last, OpaqueClassifier) and alone.layout.names is not None
        self._compiled = CompiledModel(self.model) if is_named else None
        self._indices = outputs.class_indices(self.model, self.rule.boundary)
        self.is_async = isinstance(last, OpaqueClassifier) and _is_async(last.model)
        if self.is_async and last.decision_threshold is not None:
            raise ValueError(
                "decision_threshold is not for an async original. Apply the threshold inside it."
            )
        if isinstance(last, OpaqueClassifier) and last.adapter:
            self.expect_texts()

    def expect_texts(self) -> None:
        if self.model.columns and not self._knows_columns:
            alone = Cascade(TextLayout(), [None], self._last)
            self.model = Model(alone, alone.head)

    def copy_to_keep(self, X: Any) -> Any:
        if not holds_texts(X):
            return super().copy_to_keep(X)
        # This bounds the buffer's memory. A text that was cut is still too long to be answered.
        return [text[: LONGEST_TEXT + 1] if isinstance(text, str) else text for text in X]

    def ask(self, X: Any, n_jobs: int | None, with_details: bool) -> Answers:
        if self._compiled is None:
            return self._as_answers(self._original.winners(X, n_jobs), with_details)
        return self._as_answers(self._compiled.run(X, self._indices, n_jobs), with_details)

    async def ask_async(self, X: Any, n_jobs: int | None, with_details: bool) -> Answers:
        if not self.is_async:
            return await super().ask_async(X, n_jobs, with_details)
        last, n_rows, winners = self._last, count_items(X), []
        assert isinstance(last, OpaqueClassifier)
        member = Member(last.model, f"1 (the original, {last.name})", "__call__")
        ballots = Ballots(last.classes, soft=False, outputs=None)
        for start, stop in split_rows(n_rows, last.batch_size or n_rows, 1):
            batch = pick_items(X, np.arange(start, stop))
            answer = await getattr(last.model, "predict", last.model)(batch)
            winners.append(ballots.read(member, answer, stop - start))
        return self._as_answers(np.concatenate(winners), with_details)

    def _as_answers(self, winners: NDArray[np.intp], with_details: bool) -> Answers:
        winners = winners.astype(np.intp)
        if not with_details:
            return [winners]
        votes = winners[:, None] == np.arange(len(self._last.classes))
        return [winners, np.full(len(winners), 2, np.intp), votes.astype(np.float64)]

    def adopt(self, model: Model, rule: Rule) -> Fit | None:
        if not isinstance(model.scorer, Cascade) or model.scorer.early[0] is None:
            return None
        compiled = CompiledModel(model)

        def guess(X: Any, n_jobs: int | None, with_details: bool) -> Answers:
            def compute(runner: Runner, rows: Any, n_jobs: int | None) -> Answers:
                assert isinstance(runner.engine, CascadeEngine)
                found = runner.engine.guess(rows, n_jobs)
                indices = np.where(learn.accepted(rule.boundary, found), found.leaders, PASSED_ON)
                return [indices, np.ones_like(indices), found.shares] if with_details else [indices]

            return compiled.run(X, outputs.Output(compute), n_jobs)

        return Fit(model, rule, guess)

    def fit(
        self, examples: Examples, budget: Budget, current: Fit | None, random: np.random.RandomState
    ) -> Fit | None:
        X, layout = learn.read_learning_rows(self._last, examples.X, None)
        places = text_columns(X, layout)
        cost = self._cost or learn.cost_of(self._last, layout, bool(places))
        examples, is_testing = examples._replace(X=X), examples.lots < _TESTING_SHARE
        learning = np.flatnonzero(~is_testing)[-learn.most_learning_rows(layout) :]
        if learn.why_no_stage(
            self._last, layout, cost, len(learning), 0
        ) is not None or is_testing.sum() < rows_needed(budget.disagreement, budget.confidence):
            return None
        # With no queries left, the teacher uses only the labels that were already paid for.
        teacher = Teacher(self._original, 1, 0, lambda n_asked: None)
        rows, labels = pick_examples(examples, learning)
        if places:
            pieces, targets = self._pieces or _pieces_of(current), teacher.targets(labels, None)
            found = train_text_stage(rows, targets, layout, places, pieces, random)
        else:
            assert isinstance(layout, TableLayout)
            search = Search(rows, labels, layout, teacher, budget.disagreement, cost, random)
            found = search.run(lambda step: None)
        rows, labels = pick_examples(examples, np.flatnonzero(is_testing))
        nearness = ask_nearness(teacher, rows, labels, len(self._last.classes), budget)

        # The current stage competes, with a new threshold. It may have learned from more rows.
        cascades: list[Any] = [Cascade(layout, [found.engine.stage], self._last)]
        cascades += [current.model.scorer] if current else []
        best, least_passed = None, 1.0
        for cascade in cascades:
            engine = cascade_engine(cascade, CompiledModel, reuse=[found.engine, self._original])
            tested = learn.TestingRows(rows, labels, nearness, engine.guess(rows, 1))
            if np.isinf(tested.guesses.confidence).all():  # It cannot read these rows.
                continue
            if rule := learn.calibrate_gap(cascade, tested, budget, count_items(X)):
                passed = 1 - float(learn.accepted(rule.boundary, tested.guesses).mean())
                if passed < least_passed:
                    best, least_passed = (cascade, rule), passed
        if best is None or cost < found.own_cost + least_passed * cost:
            return None
        fit = self.adopt(Model(best[0], best[0].head), replace(best[1], bands=self._bands))
        return fit and fit._replace(passed=least_passed)


def _pieces_of(fit: Fit | None) -> TermTable | None:
    """Return a stage's pretrained embeddings. A loaded predictor has them nowhere else."""
    first = fit.model.scorer.early[0] if fit and isinstance(fit.model.scorer, Cascade) else None
    return first.texts[0].pieces if isinstance(first, Distilled) and first.texts else None


def _is_async(model: Any) -> bool:
    function = getattr(model, "predict", model)
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
