"""`accelerate`, and the predictor that it gives."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from earlyvote.arguments import check_batch_size, check_decision_threshold, check_integer
from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.inputs.rows import is_on_gpu
from earlyvote.rules.engine import Engine
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.rule import Rule, RuleOptions, choose_rule, why_not_exchangeable
from earlyvote.threads import check_n_jobs

if TYPE_CHECKING:
    from earlyvote.calibration.audit import Audit

_PICKLE_FORMAT = 2
_ENGINES = {  # By name, so that a pickle imports only the libraries that it needs.
    "boosted": ("boosting.engine", "BoostedEngine"),
    "forest": ("forest.engine", "ForestEngine"),
    "members": ("members.engine", "MembersEngine"),
    "networks": ("members.networks", "NetworkEngine"),
    "torch": ("members.torch_engine", "TorchEngine"),
}


@dataclass(frozen=True, eq=False)
class Decision:
    """Labels, with the vote behind each.

    Attributes
    ----------
    labels : ndarray of shape (n_rows,)
    n_members : ndarray of shape (n_rows,)
        How many members each row asked.
    votes : ndarray of shape (n_rows, n_classes)
        Each row's tally when it stopped, in the order of ``classes_``. For boosting, its margins so
        far: a binary model's one margin is in the second column, and the first is zero.
    class_indices : ndarray of shape (n_rows,)
        Each label's place in ``classes_``. For rows on a GPU it stays there, whatever the labels.
    """

    labels: NDArray[Any]
    n_members: NDArray[np.intp]
    votes: NDArray[np.float64]
    class_indices: NDArray[np.intp]


class Predictor:
    """A fitted model that stops each row's vote early. `accelerate` makes one.

    Its methods take what the original's take, and may be called from several threads at once. A
    tree model runs on the GPU that holds the rows, or on the one that ``device="cuda"`` names.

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
    _engine: Engine
    _rule: Rule
    _transformers: list[Any]
    _runner: Any
    _few: Any

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("A Predictor is made by earlyvote.accelerate(model).")

    @property
    def rule_(self) -> Rule:
        return self._rule

    def predict(self, X: Any, *, device: str | None = None) -> NDArray[Any]:
        """Give each row's label, asking only as many members as the rule needs."""
        if self._transformers:
            X = _transform(self._transformers, X)
        if self._few and device is None and (winners := self._few.winners(X)) is not None:
            return self.classes_[winners]  # type: ignore[no-any-return]
        if runner := self._on_device(X, device):
            return runner.predict(X, device)  # type: ignore[no-any-return]
        return self.classes_.take(self._vote(X, with_votes=False).winners)

    def decide(self, X: Any, *, device: str | None = None) -> Decision:
        """Give the labels of `predict`, with the members asked and their votes."""
        X = _transform(self._transformers, X)
        if runner := self._on_device(X, device):
            return Decision(*runner.decide(X, device))
        winners, n_members, votes = self._vote(X, with_votes=True)
        return Decision(self.classes_.take(winners), n_members, votes, winners)

    def predict_proba(self, X: Any, *, device: str | None = None) -> NDArray[np.float64]:
        """Give the original's probabilities, of shape (n_rows, n_classes), from every member."""
        X = _transform(self._transformers, X)
        if runner := self._on_device(X, device):
            return runner.predict_proba(X, device)  # type: ignore[no-any-return]
        return self._engine.probabilities(X, check_n_jobs(self.n_jobs))

    def audit(self, X: Any, max_rows: int | None = 10_000, random_state: Any = 0) -> "Audit":
        """Compare the labels with the full model's, to watch for drift. It needs no true labels.

        Parameters
        ----------
        X : rows, as for `predict`
        max_rows : int or None, default=10_000
            From more rows than this, a random sample is taken.
        random_state : int, NumPy generator or None, default=0
            Seeds that sample.

        Returns
        -------
        Audit
            With ``disagreement``, its 95% ``interval``, ``n_rows``, and the same ``by_class``.
        """
        from earlyvote.calibration.audit import compare  # SciPy's functions are slow to import.

        self._refuse_gpu_rows(X, "audit")
        X, options = read_items(X), RuleOptions.checked(1.0, "auto", None, random_state)
        if (n_rows := count_items(X)) == 0:
            raise ValueError("X has no rows, so there is nothing to audit.")
        if max_rows is not None and check_integer("max_rows", max_rows, 1, "None") < n_rows:
            X = pick_items(X, np.sort(options.random.permutation(n_rows)[:max_rows]))
        X, n_jobs = _transform(self._transformers, X), check_n_jobs(self.n_jobs)
        options = options._replace(threshold=self._rule.boundary.threshold)
        rules = self._rule, choose_rule(self._engine.voters, options)
        early, full = (self._engine.decide(X, r.boundary, n_jobs, False).winners for r in rules)
        return compare(early, full, self.classes_)

    def save(self, path: str | os.PathLike[str], *, allow_skops: bool = False) -> None:
        """Write one file for `earlyvote.load`. A failure leaves any earlier file whole.

        ``allow_skops`` lets scikit-learn parts that have no plain form go through skops.
        """
        from earlyvote.saving.files import save

        save(self, path, allow_skops)

    def _vote(self, X: Any, with_votes: bool) -> Outcome:
        return self._engine.decide(X, self._rule.boundary, check_n_jobs(self.n_jobs), with_votes)

    def _on_device(self, X: Any, device: str | None) -> Any:
        """Give what runs the model on a GPU, if that is where these rows go."""
        if device is None and not is_on_gpu(X):
            return None
        if device == "cpu":
            self._refuse_gpu_rows(X, 'device="cpu"')
            return None
        if self._runner is None:
            if not self._has_trees:
                if device is None:
                    return None
                raise ValueError(
                    "device is for forests and boosted trees. PyTorch members run where their "
                    "weights are, and other members on the CPU."
                )
            from earlyvote.trees.cuda.runner import DeviceRunner

            self._runner = DeviceRunner(self._engine, self._rule.boundary, self.classes_)
        return self._runner

    @property
    def _has_trees(self) -> bool:
        return hasattr(self._engine, "few_rows")

    def _refuse_gpu_rows(self, X: Any, what: str) -> None:
        if self._has_trees and is_on_gpu(X):  # Other members may take rows wherever they are.
            raise ValueError(f"{what} takes rows on the host. Copy them, with X.cpu() or X.get().")

    def _set_parts(
        self,
        engine: Engine,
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
        self._runner = None
        self._few = cast(Any, engine).few_rows(rule.boundary) if self._has_trees else None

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
        engine, rule = make_engine(state["engine"]), Rule.from_plain(state["rule"])
        self._set_parts(engine, rule, state["classes"], state["transformers"], state["n_jobs"])


def make_engine(plain: dict[str, Any]) -> Engine:
    module, name = _ENGINES[plain["kind"]]
    engine: Engine = getattr(import_module(f"earlyvote.{module}"), name).from_plain(plain)
    return engine


def _transform(transformers: list[Any], X: Any) -> Any:
    for transformer in transformers:
        X = transformer.transform(X)
    return X


def accelerate(
    model: Any,
    *,
    confidence: float | Literal["auto"] = "auto",
    max_disagreement: float | None = None,
    calibration: Any = None,
    calibration_confidence: float = 0.95,
    per_class: bool = False,
    decision_threshold: float | None = None,
    check_every: int | Literal["auto"] = "auto",
    max_voted_classes: int | None = None,
    n_jobs: int | None = None,
    random_state: int | np.random.RandomState | np.random.Generator | None = 0,
    exchangeable: bool | Literal["auto"] = "auto",
    batch_size: int | None = None,
    classes: Sequence[Any] | NDArray[Any] | None = None,
    voting: Literal["hard", "soft"] = "hard",
    outputs: Literal["logits", "probabilities"] | None = None,
    weights: Sequence[float] | NDArray[Any] | None = None,
) -> Predictor:
    """Make a fitted ensemble predict faster, by stopping each row's vote once it is settled.

    Parameters
    ----------
    model : estimator, path or list
        A fitted random forest, extra trees, boosted trees (XGBoost, LightGBM or scikit-learn's),
        BaggingClassifier or VotingClassifier, alone or inside a Pipeline, a search such as
        GridSearchCV, a FrozenEstimator or a threshold classifier. Or the path of an XGBoost or
        LightGBM model file. Or a list of members: fitted estimators, PyTorch modules or callables.
        It is not changed.
    confidence : float or "auto", default="auto"
        A row stops once its label has this probability of being the whole ensemble's. "auto" is
        0.99 where the members are exchangeable, and otherwise 1.0, with which every label equals
        the original's.
    max_disagreement : float, optional
        In place of ``confidence``: a tested bound on the share of labels that differ from the
        original's, on data like ``calibration``.
    calibration : rows, optional
        Unlabelled rows for that test: independent, and not among those that trained the model.
    calibration_confidence : float, default=0.95
        The probability with which the bound holds.
    per_class : bool, default=False
        Whether it must hold within each class of the original's labels.
    decision_threshold : float, optional
        For two classes: the original's label becomes the second where
        ``predict_proba(X)[:, 1] >= decision_threshold``.
    check_every : int or "auto", default="auto"
        The number of members between tests of the rule. 1 asks the fewest; "auto" is quicker.
    max_voted_classes : int, optional
        Rows with votes in more classes than this ask every member.
    n_jobs : int, optional
        The number of threads; -1 is one per processor. By default, the model's own.
    random_state : int, NumPy generator or None, default=0
        Seeds the order in which members are asked.
    exchangeable : bool or "auto", default="auto"
        Whether the members were trained alike and independently, as the statistical rule needs.
        "auto" says no for a VotingClassifier, and for members of different types.
    batch_size : int, optional
        The most rows that a member is given in one call.
    classes : list, optional
        For a list: the labels, in the order of the members' scores. A tie goes to the earlier. By
        default, the sorted ``classes_`` of the estimators. For a Booster or a model file: the
        labels to give in place of 0, 1 and so on.
    voting : {"hard", "soft"}, default="hard"
        For a list: the majority of the members' labels, or the mean of their probabilities.
    outputs : {"logits", "probabilities"}, optional
        For soft voting: what modules and callables return. By default their rows must sum to 1.
    weights : list of float, optional
        For a list: each member's weight.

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
    # Imported here, since a forest predicts without scikit-learn.
    from earlyvote.calibration.calibrate import Budget, calibrate
    from earlyvote.importers.dispatch import ListOptions, import_model

    options = RuleOptions.checked(
        confidence, check_every, max_voted_classes, random_state, exchangeable
    )
    n_jobs, budget = check_n_jobs(n_jobs), None
    if max_disagreement is not None:
        budget = Budget.checked(max_disagreement, calibration_confidence, per_class, options)
    if (budget is None) != (calibration is None) or (per_class and budget is None):
        raise ValueError(
            "A calibrated rule needs both max_disagreement and calibration, some unlabelled rows "
            "that the model was not trained on."
        )
    check_decision_threshold(decision_threshold)
    list_options = ListOptions(classes, voting, outputs, weights)
    read = import_model(model, list_options, check_batch_size(batch_size), decision_threshold)
    options, transformers = options._replace(threshold=read.threshold), list(read.transformers)
    predictor = Predictor.__new__(Predictor)
    voters, n_jobs = read.engine.voters, n_jobs or read.n_jobs
    if budget is None:
        rule = choose_rule(voters, options, read.unlike, read.assumed_alike)
    else:
        rows = _transform(transformers, read_items(calibration))
        if count_items(rows) == read.n_training_rows:
            warnings.warn(
                "There are as many calibration rows as training rows. If they are the same, the "
                "bound does not hold: a model's members agree far more on rows that trained them.",
                stacklevel=2,
            )
        alike = why_not_exchangeable(voters, options, read.unlike) is None
        rule = calibrate(read.engine, rows, read.classes, budget, options, alike, n_jobs)
    predictor._set_parts(read.engine, rule, read.classes, transformers, n_jobs)
    return predictor
