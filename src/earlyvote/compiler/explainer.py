"""Explaining a compiled model: what is refused, which score is explained, and the plan's output."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.explained_columns import trace_features
from earlyvote.compiler.fused_trees import FoldedTrees
from earlyvote.compiler.lower import CompiledModel
from earlyvote.inputs.containers import frame_library, is_on_gpu
from earlyvote.inputs.names import stored_by_position
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import Conventions
from earlyvote.model.explanation import Explanation
from earlyvote.model.heads.bands import BandHead
from earlyvote.model.heads.classes import MarginHead, VoteHead
from earlyvote.model.heads.head import Head
from earlyvote.model.heads.links import Link
from earlyvote.model.heads.numbers import IsolationHead, NumberHead
from earlyvote.model.heads.several import FlagsHead, OutputsHead
from earlyvote.model.heads.targets import TargetHead
from earlyvote.model.model import Model
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.trees.ensemble import LEAF, TreeEnsemble
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.explain.engine import Picks, Players, ShapEngine
from earlyvote.runtime.explain.paths import Method
from earlyvote.runtime.outputs import FewRows, Output
from earlyvote.runtime.runner import Runner
from earlyvote.support.aliases import RowsLike

_FEW_ROWS = 16
_EXPLAINED = (
    "explain takes one tree model: a tree, a forest, bagged trees or boosted trees, alone or at "
    "the end of a pipeline."
)
_REFUSALS = {
    "staged": "a learned stage answers for the original, and has no exact SHAP values. Accelerate "
    "the original without max_disagreement or costly_columns, and explain that",
    "combination": "it averages the probabilities of calibrated folds or of a soft vote's models, "
    "which have no exact SHAP values. Accelerate a tree model inside it, and explain that",
    "members": "it is a vote or a bagging of whole models, and not one of trees. Accelerate a tree "
    "model among its estimators_ or members, and explain that",
    "side_by_side": "it is made of several separate models. Accelerate each of its estimators_, "
    "and explain those",
}


def why_not_explained(model: Model) -> str | None:
    """Return why `Explainer` refuses this model, or None if it does not."""
    scorer = model.scorer
    if not isinstance(scorer, TreeScorer):
        cause = _REFUSALS.get(
            scorer.kind, f"it is of the kind {scorer.name!r}, and not one of trees"
        )
    elif scorer.trees.has_slopes:
        cause = "its trees have linear leaves. Fit it without linear_tree"
    elif _link_of(model.head, scorer.n_members) is None:
        cause = "its answer is not a function of one sum of trees"
    else:
        return None
    return f"Cannot explain this model: {cause}. {_EXPLAINED}"


def _link_of(head: Head, n_members: int) -> Link | None:
    """Return the link whose margins are the scores that are explained."""
    if isinstance(head, BandHead | TargetHead):
        return _link_of(head.head, n_members)
    if isinstance(head, MarginHead | NumberHead | FlagsHead):
        return head.link
    is_mean = isinstance(head, VoteHead | IsolationHead | OutputsHead)
    return Link("identity", divisor=n_members) if is_mean else None


class Prepared(NamedTuple):
    """What explains rows against one background, or against the cover."""

    engine: ShapEngine
    method: Method
    output: Output[list[Any]]
    base: NDArray[np.float64]
    """(1,) or (1, n_scores)"""


class Explainer:
    """Explains one model's scores. It may be called from several threads at once.

    Attributes
    ----------
    feature_names : tuple of str
    n_scores : int
        The number of scores that are explained. With more than one, values have a third axis.
    has_classes : bool
        Whether there are several scores, one for each class, and a row is given one class.
    has_cover : bool
        Whether the model can be explained without a background.
    """

    def __init__(self, compiled: CompiledModel, rule: StopRule) -> None:
        model, scorer = compiled.model, compiled.model.scorer
        if refusal := why_not_explained(model):
            raise TypeError(refusal)
        link = _link_of(model.head, scorer.n_members)
        assert isinstance(scorer, TreeScorer)
        assert link is not None
        self._compiled, self._rule, self._link, self._trees = compiled, rule, link, scorer.trees
        # A forest's two probabilities sum to 1, so only that of the second class is explained.
        head = model.head.head if isinstance(model.head, BandHead) else model.head
        is_binary_vote = isinstance(head, VoteHead) and head.n_scores == 2
        self._scores = slice(int(is_binary_vote), None)
        self.n_scores = scorer.n_scores - is_binary_vote
        self.has_classes = self.n_scores > 1 and isinstance(model.head, MarginHead | VoteHead)
        self.has_cover = len(scorer.trees.leaf_cover) > 0
        self._features = trace_features(model)
        self.feature_names = self._features.names
        self._respells = compiled.inputs.respells and "_" in "".join(self.feature_names)

    def explain(self, X: RowsLike, background: RowsLike | None, n_jobs: int | None) -> Explanation:
        if type(X) is not dict:
            _refuse_gpu(X)
        prepared = self.by_cover if background is None else self._against(background, n_jobs)
        output, base = prepared.output, prepared.base
        values, classes = self._compiled.run(X, output, n_jobs)
        values = values if self.n_scores > 1 else values[:, :, 0]
        names = _as_spelled_in(X, self.feature_names) if self._respells else self.feature_names
        return Explanation(values, base.repeat(len(values), axis=0), names, classes)

    @cached_property
    def _outputs(self) -> "_Outputs":
        names, player, shared_by = self._features
        values = self._trees.values[:, self._scores].astype(np.float64) / self._link.raw_unit
        players = Players(np.array(player, np.intp), shared_by, len(names))
        engine = ShapEngine(self._trees, np.ascontiguousarray(values), players)
        return _Outputs(engine, self._rule if self.has_classes else None)

    @cached_property
    def by_cover(self) -> Prepared:
        """What computes the path-dependent values. An exported library is made from it too."""
        if not self.has_cover:
            raise ValueError(
                "This model does not record how much training weight reached each leaf, which "
                "path-dependent SHAP values need. If it was saved by an earlier earlyvote, convert "
                "the original again. Otherwise its library stored no such weights, or negative "
                "ones. Either way, explain(X, background=rows) works without them."
            )
        return self._prepare(None, _mean_by_cover(self._trees))

    def _against(self, background: RowsLike, n_jobs: int | None) -> Prepared:
        _refuse_gpu(background)
        try:
            cells, scores = self._compiled.run(background, Output(self._outputs.cells), n_jobs)
        except (TypeError, ValueError) as error:
            error.add_note("That is about the rows of background=.")
            raise
        if not len(cells):
            raise ValueError("background has no rows. Pass some typical rows, or leave it out.")
        return self._prepare(cells, _sum_in_order(scores.T) / len(scores))

    def _prepare(
        self, background: NDArray[np.float64] | None, mean_scores: NDArray[np.float64]
    ) -> Prepared:
        engine = self._outputs.engine
        method = engine.method(background)
        base = self._link.margins(mean_scores[None])[:, self._scores]
        output = Output(partial(self._outputs.values, method), few_rows=_FEW_ROWS)
        return Prepared(engine, method, output, base if self.n_scores > 1 else base[:, 0])


class _Outputs:
    """What an `Explainer` asks a plan for. Results are lists of arrays, which a plan can join.

    It is a class of its own, since a cycle would keep the trees of a dropped model in memory.
    """

    def __init__(self, engine: ShapEngine, rule: StopRule | None) -> None:
        """With a ``rule``, each row's class is predicted too."""
        self.engine, self._rule = engine, rule
        self._known_picks: WeakKeyDictionary[TreeEnsemble, Picks] = WeakKeyDictionary()

    def cells(self, runner: Runner, X: Any, n_jobs: int | None) -> list[Any]:
        """Return the cells that the trees read, and the raw scores."""
        rows: Any = read_rows(X, _scorer_of(runner).schema)
        return [self.engine.used_cells(rows, self._picks(runner)), runner.scores(rows, n_jobs)]

    def values(self, method: Method, runner: Runner, X: Any, n_jobs: int | None) -> list[Any]:
        """Return the SHAP values, and the class indices or None."""
        schema, picks, rule = _scorer_of(runner).schema, self._picks(runner), self._rule
        if type(X) is FewRows:
            if _refuses(schema.conventions, X.block):
                raise DeclinedError  # The reference raises the error.
            values = self.engine.explain_block(method, X.block, picks)
            return [values, None if rule is None else _few_classes(runner, X.block, rule)]
        rows: Any = read_rows(X, schema)
        values = self.engine.explain(method, rows, picks, n_jobs)
        return [values, None if rule is None else runner.decide(rows, rule, n_jobs).verdicts]

    def _picks(self, runner: Runner) -> Picks:
        trees = _scorer_of(runner).trees
        if (picks := self._known_picks.get(trees)) is None:
            picks = self._known_picks[trees] = find_picks(trees, self.engine.used)
        return picks


def find_picks(trees: TreeEnsemble, used: NDArray[np.intp]) -> Picks:
    """Return where the rows that ``trees`` read hold the original trees' ``used`` columns.

    A fused program may merge one-hot columns. They are taken apart again, since each is a player of
    its own, and the sum of their values is not the value of the merged column.
    """
    if not isinstance(trees, FoldedTrees):
        return Picks(used)
    layout = trees.layout
    merged = np.flatnonzero(layout.category[used])
    cases = np.array([layout.category, layout.on, layout.off])[:, used[merged], None]
    return Picks(layout.place[used].astype(np.intp), merged, cases)


def _as_spelled_in(X: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Restore the spaces that LightGBM stored as underscores, from the names that ``X`` has."""
    given = X[0] if isinstance(X, list | tuple) and X else X
    if not isinstance(given, Mapping):
        if (library := frame_library(X)) not in ("pandas", "polars", "pyarrow"):
            return names
        given = X.column_names if library == "pyarrow" else list(X.columns)
    spaced = {stored_by_position(own): own for own in given if isinstance(own, str) and " " in own}
    if not spaced:
        return names
    present = set(given)
    return tuple(name if name in present else spaced.get(name, name) for name in names)


def _few_classes(runner: Runner, block: NDArray[Any], rule: StopRule) -> NDArray[np.intp]:
    direct = runner.direct_calls[rule] if runner.model.can_stop else None
    if direct and len(block) <= direct.most_rows and (found := direct.run(block)) is not None:
        return found
    return runner.decide(block, rule, None).verdicts


def _mean_by_cover(trees: TreeEnsemble) -> NDArray[np.float64]:
    """Return the mean raw scores, with each leaf weighted by its cover."""
    roots = trees.starts[:-1].repeat(np.diff(trees.leaf_starts))
    shares = trees.cover[trees.feature == LEAF] / trees.cover[roots]
    per_group = trees.n_trees // trees.grouping.n_groups
    terms = np.split(trees.leaf_values().T * shares, trees.leaf_starts[per_group:-1:per_group], 1)
    return np.asarray(trees.intercept + np.concatenate(list(map(_sum_in_order, terms))))


def _refuse_gpu(X: RowsLike) -> None:
    if is_on_gpu(X):
        raise ValueError("explain takes rows on the host. Copy them, with X.cpu() or X.get().")


def _scorer_of(runner: Runner) -> TreeScorer:
    return runner.model.scorer  # type: ignore[return-value]


def _refuses(conventions: Conventions, block: NDArray[Any]) -> bool:
    if conventions.allow_infinity or np.isfinite(block).all():
        return False
    return not conventions.allow_nan or bool(np.isinf(block).any())


def _sum_in_order(terms: NDArray[Any]) -> NDArray[np.float64]:
    """Sum each row. Unlike ``sum``, this rounds the same way on every processor."""
    return np.array([row.cumsum(dtype=np.float64)[-1] for row in terms])
