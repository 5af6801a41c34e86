"""Lowering each kind of scorer, with its steps. A new kind is one entry in `_KINDS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.export.counters import lower_counters
from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.features import (
    Features,
    TermRow,
    is_plain,
    lower_for_trees,
    lower_steps,
)
from earlyvote.compiler.export.heads import respond
from earlyvote.compiler.export.image import Address, PerRow
from earlyvote.compiler.export.links import Values, calibrated
from earlyvote.compiler.export.programs import Shared
from earlyvote.compiler.export.sheets import Sheet, in_turn
from earlyvote.compiler.export.trees import TreeCalls, own_refinement
from earlyvote.compiler.fusion import uses_of
from earlyvote.model.model import Model
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.scorers.ensembles import Combination
from earlyvote.model.scorers.linear import LinearScorer
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import split_counters
from earlyvote.runtime.library.tables import refuse_overflow
from earlyvote.runtime.library.votes import replay_vote
from earlyvote.runtime.linear import score_dense, score_sparse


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
        lower = lower_counters if split_counters(model.steps)[1] else lower_for_trees
        self._steps, X, trees = self.features = lower(shared, model)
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


class _Linear(Lowered):
    def __init__(
        self, shared: Shared, model: Model, calls: list[Address], own: NDArray[Any]
    ) -> None:
        super().__init__(shared, model)
        self._calls, self._scores = calls, own

    def scores(self, sheet: Sheet) -> tuple[list[Address], Values]:
        return list(self._calls), sheet.load(self._scores)


def _lower_linear(shared: Shared, *models: Model) -> list[Lowered]:
    """Lower linear models that have the same steps, so that those run only once."""
    image, parts = shared.image, [cast(LinearScorer, model.scorer) for model in models]
    weights = np.hstack([own.weights for own in parts])
    scorer = LinearScorer(parts[0].schema, weights, np.hstack([own.intercepts for own in parts]))
    calls, X, layout = lower_steps(shared, models[0], scorer)
    scores = image.per_row(np.float64, scorer.n_scores)
    arrays = weights if layout is None else weights[uses_of(scorer)[0]], scorer.intercepts
    if isinstance(X, TermRow):
        X.each.add(score_sparse, *X.entries, *arrays, X.each.result(scores))
        calls.append(X.each.call())
    else:
        calls.append(image.call(score_dense, X, *arrays, scores))
    calls.append(image.call(refuse_overflow, scores, shared.fault))
    columns = np.split(scores, np.cumsum([own.n_scores for own in parts])[:-1], axis=1)
    return [_Linear(shared, model, calls, own) for model, own in zip(models, columns, strict=True)]


class _SideBySide(Lowered):
    """Each part runs the model's steps for itself, except that linear parts share them."""

    def __init__(self, shared: Shared, model: Model) -> None:
        super().__init__(shared, model)
        children = model.scorer.children
        parts = [replace(own, steps=(*model.steps, *own.steps)) for own in children]
        if all(own.scorer.kind == "linear" and is_plain(own) for own in children):
            self._children = _lower_linear(shared, *parts)
        else:
            self._children = [lower_scorer(shared, part) for part in parts]

    def scores(self, sheet: Sheet) -> tuple[list[Address], Values]:
        found = [child.scores(sheet) for child in self._children]
        calls = dict.fromkeys(call for own, _ in found for call in own)
        return list(calls), [score for _, scores in found for score in scores]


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
        return list(dict.fromkeys(calls)), ballots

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
        calls, ballots = self._ballots(own)
        weights = self._scorer.ensemble.describe().rule_weights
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
    "linear": lambda shared, model: _lower_linear(shared, model)[0],
    "side_by_side": _SideBySide,
    "combination": _Combination,
}


def check_exportable(model: Model) -> None:
    """Refuse, by name, a model that has a part without a lowering."""
    for part in model.walk():
        if part.scorer.kind not in _KINDS:
            raise refusal(f"its {part.scorer.name}: only trees and linear models are exported")
        for step in (inner for outer in part.steps for inner in outer.parts()):
            if step.kind == "foreign":
                raise refusal(f"its step {step.schema.owner}, which runs its own code")
        width = part.steps[-1].width if part.steps else len(part.columns)
        if any(len(child.columns) != width for child in part.scorer.children):
            raise refusal("its parts' different numbers of columns")


def lower_scorer(shared: Shared, model: Model) -> Lowered:
    return _KINDS[model.scorer.kind](shared, model)
