"""Finding the first stage that makes a row cheapest. The search never sees the testing rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.lower import CompiledModel
from earlyvote.inputs.containers import as_array, is_sparse
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.items import count_items, pick_items
from earlyvote.model.cascade.columns import TableLayout, select
from earlyvote.model.cascade.stages import Distilled
from earlyvote.model.model import Model
from earlyvote.runtime.cascade.distilled import DistilledEngine
from earlyvote.training.distillation.network import Network
from earlyvote.training.distillation.students import (
    Student,
    TrainingSet,
    for_trees,
    network_cost,
    train_network,
    train_trees,
    trees_cost,
)
from earlyvote.training.distillation.synthetic import Synthesiser
from earlyvote.training.distillation.table import fit_features
from earlyvote.training.distillation.teacher import Teacher

SMALL, MEDIUM, LARGE = [24], [126, 66], [252, 126]
"""Sizes of hidden layers, in multiples of six, since the kernel works on six units at a time."""
_JUDGING_SHARE = 1 / 6
_ROUNDS, _SYNTHETIC_PER_REAL, _MOST_SYNTHETIC, _MOST_CELLS = 3, 15, 150_000, 1 << 24
_DRAWN_PER_ASKED = 4
_LARGE_COST = 0.8  # A large network typically lowers a medium one's total cost to this share.
_BUDGET_SHARES = np.linspace(0.4, 1.2, 9)
"""Students are compared at these shares of the budget. The final test needs some room under the
budget, and a mean over several levels is less noisy."""


class Candidate(NamedTuple):
    engine: DistilledEngine
    description: str
    own_cost: float
    """Estimated microseconds per row, for the stage alone."""
    cost: float
    """The same, including the rows that it passes on to the original."""


class Search:
    """``X`` holds the learning rows, and ``cost`` is the original's microseconds per row."""

    def __init__(
        self,
        X: Any,
        labels: NDArray[np.intp],
        layout: TableLayout,
        teacher: Teacher,
        budget: float,
        cost: float,
        random: np.random.RandomState,
    ) -> None:
        self._teacher, self._budget, self._cost, self._random = teacher, budget, cost, random
        table = X if as_frame(X) or is_sparse(X) else as_array(X, len(layout.specs))
        specs = [layout.specs[place] for place in layout.seen]
        self._features, block = fit_features(select(table, layout.seen), specs)
        # Some rows are held out from training, to compare the students on.
        is_judging = random.random(len(labels)) < _JUDGING_SHARE
        self._judging = block[is_judging], labels[is_judging]
        rows = np.flatnonzero(~is_judging)
        X, block = pick_items(X, rows), block[rows]
        self._examples = TrainingSet(
            self._features.encode(block)[0], teacher.begin(X, labels[rows])
        )
        self._real = X, layout.seen, block
        self._n_real = count_items(X)
        self.refusal: Exception | None = None
        """The exception that the original raised for synthetic rows, if any."""

    @cached_property
    def _synthesiser(self) -> Synthesiser:
        """Finding the rows' neighbours is slow, and a teacher without queries needs none."""
        return Synthesiser(*self._real, self._features, self._random)

    def run(self, announce: Callable[[str], object]) -> Candidate:
        """Train several students, and return the one with the lowest total cost.

        Synthetic rows are added in rounds. Later rounds favour rows that the student is unsure of.
        """
        width = self._features.width
        wanted = min(_SYNTHETIC_PER_REAL * self._n_real, _MOST_SYNTHETIC, _MOST_CELLS // width)
        n_asked, guide = int(min(wanted, self._teacher.n_left) // _ROUNDS), None
        network = Network(self._sizes(MEDIUM), self._random)
        for done in range(_ROUNDS if n_asked else 0):
            announce(f"Learning, round {done + 1} of {_ROUNDS}")
            if not self._add_synthetic(n_asked, guide):
                break
            if done < _ROUNDS - 1:
                student = train_network(network, self._examples, effort=0.4)
                guide = self._engine_of(student.model)
        announce("Choosing a stage")
        best = by_medium = self._judge(train_network(network, self._examples))

        # Each other student is trained only if it could be the cheapest.
        medium = network_cost(network.sizes)
        if trees_cost(fewer := for_trees(self._examples)) < best.cost:
            trees = train_trees(fewer, self._random.randint(2**31 - 1))
            best = min(best, self._judge(trees), key=lambda found: found.cost)
        least_for_large = 2 * network_cost(self._sizes(LARGE)) + medium
        for units, may_win in (
            (SMALL, best.cost < 3 * medium),
            (LARGE, best.cost > max(least_for_large, _LARGE_COST * by_medium.cost)),
        ):
            if may_win:
                student = train_network(Network(self._sizes(units), self._random), self._examples)
                best = min(best, self._judge(student), key=lambda found: found.cost)
        return best

    def _sizes(self, hidden: list[int]) -> list[int]:
        return [self._features.width, *hidden, self._examples.targets.shape[1]]

    def _add_synthetic(self, n_rows: int, guide: DistilledEngine | None) -> bool:
        """Add synthetic rows to the training set. Return whether the original accepted them."""
        synthesiser, parts = self._synthesiser, []
        for size in np.diff(np.linspace(0, n_rows, _DRAWN_PER_ASKED + 1).astype(int)).tolist():
            recipes = synthesiser.draw(size if guide is None else size * _DRAWN_PER_ASKED)
            if guide is not None:  # The noise keeps a few rows of which the guide is wrongly sure.
                gaps = guide.guess_block(synthesiser.as_block(recipes), None).confidence
                leads = np.arctanh(np.abs(gaps).clip(0, 1 - 1e-7))
                recipes = recipes.pick(
                    np.argsort(leads * self._random.lognormal(size=len(gaps)))[:size]
                )
            if size == 0:
                continue
            rows = synthesiser.as_rows(recipes)
            try:
                answers = self._teacher.query(rows)
            except MemoryError:
                raise
            # This calls the user's model, which may raise anything if it checks that a row's values
            # belong together. The real rows still train a stage, and the error is reported.
            except Exception as error:
                self.refusal = error
                return False
            encoded, _ = self._features.encode(synthesiser.as_block(recipes))
            parts.append(TrainingSet(encoded, self._teacher.as_targets(answers)))
        self._examples = TrainingSet(*map(np.concatenate, zip(self._examples, *parts, strict=True)))
        return True

    def _engine_of(self, student: Model) -> DistilledEngine:
        return DistilledEngine(Distilled(self._features, student), CompiledModel(student))

    def _judge(self, student: Student) -> Candidate:
        stage, (block, labels) = self._engine_of(student.model), self._judging
        guesses = stage.guess_block(block, None)
        surest_first = np.argsort(-guesses.confidence, kind="stable")
        n_wrong = np.cumsum((guesses.leaders != labels)[surest_first])
        allowed = _BUDGET_SHARES * self._budget * len(labels)
        # Add half a row, since a small sample cannot show that no row would be passed on.
        n_passed = float((n_wrong[:, None] > allowed).sum(axis=0).mean()) + 0.5
        cost = student.cost + self._cost * n_passed / len(labels)
        return Candidate(stage, student.description, student.cost, cost)
