"""Early answers from exit thresholds on an ensemble's own members."""

from dataclasses import replace
from typing import Any

import numpy as np

from earlyvote.calibration.bounds import rows_needed
from earlyvote.calibration.budget import Budget
from earlyvote.calibration.calibrate import fit_and_test, gates_to_calibrate
from earlyvote.compiler.lower import CompiledModel
from earlyvote.model.model import Model
from earlyvote.model.rules.choose import RuleOptions, choose_rule, why_not_exchangeable
from earlyvote.model.rules.rule import Rule
from earlyvote.runtime import outputs
from earlyvote.runtime.runner import Runner
from earlyvote.training.online.buffer import Examples, pick_examples
from earlyvote.training.online.learner import Answer, Answers, Fit, Learner

_LEARNING_SHARE, _MOST_LEARNING_ROWS, _MOST_PER_NEEDED = 0.25, 5000, 60


class ThresholdLearner(Learner):
    """For labels and bands. The exact rule stands for the original."""

    answers_every_row = True

    def __init__(self, model: Model, bands: tuple[float, ...] | None, unlike: str | None) -> None:
        self.model, self._compiled = model, CompiledModel(model)
        options = RuleOptions.checked(1.0)
        self.rule = replace(choose_rule(model.info, options), bands=bands)
        self._is_exchangeable = why_not_exchangeable(model.info, options, unlike) is None
        self._exact = self._answer_by(self.rule)

    def _answer_by(self, rule: Rule) -> Answer:
        run, indices = self._compiled.run, outputs.class_indices(self.model, rule.boundary)
        votes = outputs.votes(rule.boundary)

        def answer(X: Any, n_jobs: int | None, with_details: bool) -> Answers:
            if not with_details:
                return [run(X, indices, n_jobs).astype(np.intp, copy=False)]
            found = run(X, votes, n_jobs)
            return [found.class_indices, found.n_members, found.votes]

        return answer

    def ask(self, X: Any, n_jobs: int | None, with_details: bool) -> Answers:
        return self._exact(X, n_jobs, with_details)

    def adopt(self, model: Model, rule: Rule) -> Fit | None:
        return None if rule.kind == "exact" else Fit(self.model, rule, self._answer_by(rule))

    def fit(
        self, examples: Examples, budget: Budget, current: Fit | None, random: np.random.RandomState
    ) -> Fit | None:
        options = RuleOptions.checked("auto", random_state=random)
        gates = gates_to_calibrate(self.model.info, options, self.rule)
        needed = rows_needed(budget.disagreement, budget.confidence)
        sample = np.flatnonzero(~np.isnan(examples.lots))[-_MOST_PER_NEEDED * needed :]
        n_learning = min(int(_LEARNING_SHARE * len(sample)), _MOST_LEARNING_ROWS)
        if gates is None or len(sample) - n_learning < needed:
            return None
        X, labels = pick_examples(examples, sample)
        order = random.permutation(len(sample))
        split = order[:n_learning], np.sort(order[n_learning:])

        def calibrate_on(runner: Runner, rows: Any, n_jobs: int | None) -> Rule | None:
            settings = budget, options, self._is_exchangeable, n_jobs
            return fit_and_test(runner, rows, labels, split, gates, self.rule, *settings)[0]

        rule = self._compiled.run_reference(X, outputs.Output(calibrate_on, by_row=False), 1)
        return None if rule is None else self.adopt(self.model, rule)
