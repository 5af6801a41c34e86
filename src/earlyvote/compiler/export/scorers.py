"""Lowering each kind of scorer, with its steps. A new kind is one entry in `_KINDS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.features import Features, lower_steps
from earlyvote.compiler.export.heads import respond
from earlyvote.compiler.export.image import Address, Image, PerRow
from earlyvote.compiler.export.links import Values, calibrated
from earlyvote.compiler.export.sheets import Sheet, in_turn
from earlyvote.compiler.export.slots import SlotTable
from earlyvote.compiler.export.trees import TreeCalls, own_refinement
from earlyvote.model.model import Model
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.scorers.ensembles import Combination
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.runtime.library.votes import replay_vote


class Shared(NamedTuple):
    """What all the models in one library write to."""

    image: Image
    slots: SlotTable
    fault: Address


class Lowered(ABC):
    """The calls that take one model from its slots to its raw scores."""

    features: Features
    """What the trees read. Only a model that is one set of trees has it."""

    def __init__(self, shared: Shared, model: Model) -> None:
        self.image, self.model = shared.image, model

    @abstractmethod
    def scores(self, sheet: Sheet) -> tuple[list[Address], Values]:
        """Return the calls that ask every member, and the raw scores that they leave."""

    def decide(self, rule: StopRule, sheet: Sheet) -> tuple[list[Address], Values]:
        """Return calls, and each row's class index and number of members under the rule."""
        calls, scores = self.scores(sheet)
        winners = respond(self.model.head, "winners", scores, sheet)
        return calls, [*winners, sheet.constant(self.model.scorer.n_members)]


class _Trees(Lowered):
    def __init__(self, shared: Shared, model: Model) -> None:
        super().__init__(shared, model)
        self._steps, X, trees = self.features = lower_steps(*shared, model)
        conventions = cast(TreeScorer, model.scorer).schema.conventions
        self._calls = TreeCalls(self.image, trees, X, conventions)

    def scores(self, sheet: Sheet) -> tuple[list[Address], Values]:
        return [*self._steps, self._calls.scores], sheet.load(self._calls.block.scores)

    def decide(self, rule: StopRule, sheet: Sheet) -> tuple[list[Address], Values]:
        if not self.model.can_stop:
            return super().decide(rule, sheet)

        def winners(scores: PerRow, verdicts: PerRow) -> Address:
            own = Sheet(self.image)
            own.store(respond(self.model.head, "winners", own.load(scores), own), verdicts)
            return own.call()

        block, call = self._calls.block, self._calls.decide(rule, winners)  # type: ignore[arg-type]
        return [*self._steps, call], [*sheet.load(block.verdicts), *sheet.load(block.n_members)]


class _SideBySide(Lowered):
    def __init__(self, shared: Shared, model: Model) -> None:
        super().__init__(shared, model)
        self._children = [lower_scorer(shared, child) for child in model.scorer.children]

    def scores(self, sheet: Sheet) -> tuple[list[Address], Values]:
        found = [child.scores(sheet) for child in self._children]
        return [c for calls, _ in found for c in calls], [s for _, scores in found for s in scores]


class _Combination(_SideBySide):
    """Every part is asked. The rule then gives the answer, and the count, that Python gives."""

    def __init__(self, shared: Shared, model: Model) -> None:
        self._scorer = cast(Combination, model.scorer)
        ensemble = self._scorer.ensemble
        if not ensemble.soft or any(member.features is not None for member in ensemble.members):
            raise refusal("its hard vote among models, or their subsets of columns")
        super().__init__(shared, model)

    def _ballots(self, sheet: Sheet) -> tuple[list[Address], list[Values]]:
        calls, ballots = [], []
        for member, child in zip(self._scorer.ensemble.members, self._children, strict=True):
            part, (own_calls, scores) = member.model, child.scores(sheet)
            shares = respond(part.model.head, part.method, scores, sheet)
            if part.calibrator is not None:
                shares = calibrated(part.calibrator, shares, part.method == "decision_function")
            if member.places is not None:
                placed = dict(zip(member.places.tolist(), shares, strict=False))
                zero = sheet.constant(0, shares[0].dtype)
                shares = [placed.get(place, zero) for place in range(self._scorer.n_scores)]
            calls += own_calls
            ballots.append(shares)
        return calls, ballots

    def _full_vote(self, ballots: list[Values]) -> Values:
        """Repeat ``numpy.average`` over the parts."""
        ensemble, means = self._scorer.ensemble, []
        dtype = np.result_type(*(b[0].dtype for b in ballots), *[np.float64] * ensemble.bagged)
        for given in zip(*ballots, strict=True):
            shares = [share.astype(dtype) for share in given]
            if (weights := ensemble.weights) is None:
                means.append(in_turn(shares) / len(shares))
            else:
                weighted = [share * weight for share, weight in zip(shares, weights, strict=True)]
                means.append(in_turn(weighted) / weights.sum())
        return [mean.astype(np.float64) for mean in means]

    def scores(self, sheet: Sheet) -> tuple[list[Address], Values]:
        calls, ballots = self._ballots(sheet)
        return calls, self._full_vote(ballots)

    def decide(self, rule: StopRule, sheet: Sheet) -> tuple[list[Address], Values]:
        if not self.model.can_stop:
            return super().decide(rule, sheet)
        image, own, n_classes = self.image, Sheet(self.image), self._scorer.n_scores
        (calls, ballots), weights = (
            self._ballots(own),
            self._scorer.ensemble.describe().rule_weights,
        )
        tally, at_checks = [own.constant(0)] * n_classes, []
        for n_asked, member in enumerate(rule.order.tolist(), 1):
            weight = 1.0 if weights is None else weights[member]
            tally = [a + b * weight for a, b in zip(tally, ballots[member], strict=True)]
            at_checks += tally if n_asked in rule.checks else []
        tallies = image.per_row(np.float64, len(at_checks))
        verdicts, n_members = image.per_row(np.intp), image.per_row(np.intp)
        own.store(at_checks, tallies)
        own.store(respond(self.model.head, "winners", self._full_vote(ballots), own), verdicts)
        refinement = (found := rule.refinement(n_classes)) and own_refinement(image, found)
        vote = image.call(replay_vote, tallies, rule.arrays, refinement, verdicts, n_members)
        return [*calls, own.call(), vote], [*sheet.load(verdicts), *sheet.load(n_members)]


_KINDS: dict[str, Callable[[Shared, Model], Lowered]] = {
    "trees": _Trees,
    "side_by_side": _SideBySide,
    "combination": _Combination,
}


def check_exportable(model: Model) -> None:
    """Refuse, by name, a model that has a part without a lowering."""
    for part in model.walk():
        if part.scorer.kind not in _KINDS:
            raise refusal(f"its {part.scorer.name}: only trees are exported")
        for step in (inner for outer in part.steps for inner in outer.parts()):
            if step.kind == "foreign":
                raise refusal(f"its step {step.schema.owner}, which runs its own code")
        if part.steps and part.scorer.children:
            raise refusal(
                "its pipeline in front of several models", "Put the steps inside each model."
            )
        if len(part.columns) != len(model.columns):
            raise refusal("its parts' different numbers of columns")


def lower_scorer(shared: Shared, model: Model) -> Lowered:
    return _KINDS[model.scorer.kind](shared, model)
