"""`accelerate`: convert a fitted model, choose its early-exit rule, and return a predictor."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from numpy.typing import ArrayLike, NDArray

from earlyvote.compiler.lower import CompiledModel
from earlyvote.inputs.items import read_items
from earlyvote.inputs.texts import holds_texts
from earlyvote.model.cascade.stages import ImportedClassifier, OpaqueClassifier
from earlyvote.model.heads.bands import BandHead, check_edges
from earlyvote.model.model import Model
from earlyvote.model.rules.choose import RuleOptions, choose_rule, full_rule, why_not_exchangeable
from earlyvote.model.rules.ranking import Ranking
from earlyvote.model.rules.rule import Rule
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.trees.ensemble import are_shares
from earlyvote.predictor import NO_SCORE, Predictor, model_of, provenance_of
from earlyvote.runtime.outputs import Output
from earlyvote.runtime.ranking import check_ranking
from earlyvote.runtime.runner import Runner
from earlyvote.support.aliases import PathLike, RowsLike, Seed
from earlyvote.support.arguments import (
    check_batch_size,
    check_decision_threshold,
    check_integer,
    check_positive,
    is_auto,
)
from earlyvote.support.threads import check_n_jobs

if TYPE_CHECKING:
    from earlyvote.calibration.budget import Budget
    from earlyvote.importers.dispatch import Converted, ListOptions
    from earlyvote.importers.verification.models import Example

LEARNING_CALL = "accelerate(model, max_disagreement=0.01, calibration=X_unlabelled)"

NO_TEXT_STAGE = (
    "embedding and answers are for a first stage for text, which needs max_disagreement and a "
    "single classifier with code of its own. Leave them out."
)
_NO_EFFECT = "This model cannot stop early, so every member is asked and {} has no effect."


class _StageOptions(NamedTuple):
    costly_columns: object
    cost: float | None
    max_queries: int | None
    embedding: object
    answers: PathLike | None

    @classmethod
    def checked(
        cls,
        costly_columns: object,
        cost: object,
        max_queries: object,
        embedding: object,
        answers: object,
    ) -> Self:
        if not (answers is None or isinstance(answers, str | os.PathLike)):
            raise TypeError(f"answers must be a file's path; got a {type(answers).__name__}.")
        return cls(
            costly_columns,
            None if cost is None else check_positive("cost", cost),
            None if max_queries is None else check_integer("max_queries", max_queries, 1, "None"),
            embedding,
            answers,
        )


class _Reading(NamedTuple):
    """The options that say how to import the model, as opposed to when it may exit early."""

    lists: "ListOptions"
    batch_size: int | None
    decision_threshold: float | None
    example: "Example | None"
    wants_text_stage: bool = False
    """Whether the user asked for a first stage for text, so that the original is not converted."""


def accelerate(
    model: object,
    *,
    example: RowsLike | None = None,
    confidence: float | Literal["auto"] = "auto",
    max_disagreement: float | None = None,
    calibration: RowsLike | None = None,
    calibration_confidence: float = 0.95,
    per_class: bool | Literal["auto"] = "auto",
    decision_threshold: float | None = None,
    check_every: int | Literal["auto"] = "auto",
    max_voted_classes: int | None = None,
    n_jobs: int | None = None,
    random_state: Seed = 0,
    exchangeable: bool | Literal["auto"] = "auto",
    batch_size: int | None = None,
    classes: Sequence[Any] | NDArray[Any] | None = None,
    voting: Literal["hard", "soft"] = "hard",
    outputs: Literal["logits", "probabilities"] | None = None,
    weights: Sequence[float] | NDArray[Any] | None = None,
    bands: ArrayLike | None = None,
    top_k: float | None = None,
    largest: bool = True,
    calibration_groups: ArrayLike | None = None,
    costly_columns: Sequence[str | int] | None = None,
    cost: float | None = None,
    max_queries: int | None = None,
    embedding: object = None,
    answers: PathLike | None = None,
) -> Predictor:
    """Make a fitted model predict faster, with early exit for rows whose answer is settled.

    A *member* is one part of an ensemble, such as a tree or a boosting round. The *original* is
    ``model`` itself, which is not changed. By default, every answer equals the original's.

    Parameters
    ----------
    model : estimator, path or list
        One of the following:

        - A fitted tree model from scikit-learn, XGBoost, LightGBM or CatBoost, a linear model, a
          BaggingClassifier or a VotingClassifier. It may be inside a Pipeline, a search such as
          GridSearchCV, or another wrapper that the manual lists.
        - The path of a model file from one of those libraries.
        - A list of members: fitted estimators, PyTorch modules or callables.
        - With ``max_disagreement``, any other classifier of tabular data. A fast first stage is
          distilled from its answers, and passes uncertain rows on to the original.
        - With ``max_disagreement``, a classifier of texts, which gets such a stage too: a Hugging
          Face text-classification pipeline, a pair ``(encoder, head)``, a Pipeline, or a function
          from a list of strings to labels.
        - A `Predictor`, to give its model a different rule.
    example : rows, optional
        Some real rows, in the form that the model was fitted on. Every conversion is verified
        against the original on rows generated from the model, and on up to 400 of these. They also
        supply category names that the model has lost, and the column dtypes to use when a dict is
        passed to your own transformers. Nothing else from them is stored. By default,
        ``calibration`` is used.
    confidence : float or "auto", default="auto"
        A row stops once its label has this probability of matching the whole ensemble's. "auto"
        means 1.0, the exact rule, under which every label equals the original's. A lower value,
        such as 0.99, is faster and changes a few labels. It needs ``exchangeable`` members.
    max_disagreement : float, optional
        An alternative to ``confidence``: the largest share of labels that may differ from the
        original's, on data like ``calibration``. This *budget* is enforced by Learn then Test.
    calibration : rows, optional
        Unlabelled rows on which to fit and test the exit thresholds. They must be independent, and
        held out of the model's training.
    calibration_confidence : float, default=0.95
        The probability that the ``max_disagreement`` bound holds.
    per_class : bool or "auto", default="auto"
        With "auto", the bound holds overall, and no class may lose or gain over 5% of its rows (or
        ``max_disagreement``, if that is larger). With True, the bound holds within each class that
        the original predicts. With False it holds only overall, so a rare class can vanish.
    decision_threshold : float, optional
        For two classes: predict the second class where the original has
        ``predict_proba(X)[:, 1] >= decision_threshold``.
    check_every : int or "auto", default="auto"
        The number of members between checks for an early exit. 1 asks the fewest members, but
        "auto" is faster.
    max_voted_classes : int, optional
        A row with votes for more classes than this asks every member.
    n_jobs : int, optional
        The number of threads; -1 is one per processor. By default, the model's own ``n_jobs``.
    random_state : int, NumPy generator or None, default=0
        Seeds the order in which members are asked. It also seeds the training of a distilled first
        stage.
    exchangeable : bool or "auto", default="auto"
        Whether the members were trained in the same way and independently, as a ``confidence``
        below 1 assumes. "auto" means False for a VotingClassifier and for members of different
        types.
    batch_size : int, optional
        The most rows to pass to a member in one call.
    classes : list, optional
        For a list of members: the labels, in the order of the members' scores. A tie goes to the
        earlier label. The default is the estimators' sorted ``classes_``. For a Booster or a model
        file: the labels to return in place of 0, 1 and so on. For a single module or function: its
        labels, in the order of its scores if it returns scores.
    voting : {"hard", "soft"}, default="hard"
        For a list of members: whether to take the majority of their labels, or the mean of their
        probabilities.
    outputs : {"logits", "probabilities"}, optional
        For soft voting: what modules and callables return. By default their rows must sum to 1.
    weights : list of float, optional
        For a list of members: each member's weight.
    bands : list of float, optional
        Ascending edges that cut the model's score into bands. ``predict`` then returns
        ``np.digitize(score, bands)``, and ``decision_function`` returns the score.
        `Predictor.top_k` says what the score is for each kind of model.
    top_k : int or float, optional
        The default k of `Predictor.top_k`: a number of rows in each group or, if below 1, a share
        of one large group. ``max_disagreement`` then bounds the share of the best rows that the
        search misses.
    largest : bool, default=True
        For ``top_k``: whether the highest scores are the best.
    calibration_groups : array of shape (n_rows,), optional
        If ``top_k`` is an integer: the group of each calibration row.
    costly_columns : list of str or int, optional
        With ``max_disagreement``, for any classifier: the names or positions of columns that are
        expensive to obtain. A first stage is distilled on the other columns, and
        `Predictor.predict` fetches the costly ones only for the rows that the stage passes on.
        ``calibration`` must include them.
    cost : float, optional
        For a distilled first stage: the original's time per row in microseconds, including any
        fetch. It determines how large a stage is worthwhile. By default it is estimated, never
        timed.
    max_queries : int, optional
        For a distilled first stage: the most rows, real and synthetic, that the original is asked
        about. By default it is asked about up to 100,000 calibration rows (more for a small budget,
        and all with ``per_class=True``), the learning rows again for their scores, and up to
        150,000 synthetic rows. For text, each row is asked about once, and none is synthetic.
    embedding : str, path or model, optional
        For text: pretrained token embeddings for the stage to read, as a name on the Hugging Face
        hub, a folder, a pipeline or a SentenceTransformer. By default, the original's own, if any.
    answers : str or path, optional
        For text: a file that keeps the original's answers for the calibration rows as they arrive,
        so that another run does not ask again. Use a new file whenever the original changes.

    Returns
    -------
    Predictor
        The accelerated model. Print it to see what was verified.

    Raises
    ------
    TypeError
        If the model is not supported, or if the converted model's answers differ from the
        original's.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> fast = accelerate(RandomForestClassifier(random_state=0).fit(X, y))
    >>> fast.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """
    # Imported here, so that a saved forest can load and predict without scikit-learn.
    from earlyvote.calibration.calibrate import calibrate
    from earlyvote.importers.clean_form import with_example_types
    from earlyvote.importers.dispatch import ListOptions
    from earlyvote.importers.mlflow_folders import opened
    from earlyvote.importers.verification.models import Example

    model = opened(model)
    if isinstance(earlier := _predictor_in(model), Predictor):
        model = earlier
        if bands is None and top_k is None:  # Keep the earlier predictor's bands or top_k.
            bands, top_k, largest = (
                earlier.rule_.bands,
                earlier.rule_.top_k,
                largest and earlier.rule_.largest,
            )
        scorer = model_of(earlier).scorer
        if isinstance(scorer, Cascade) and costly_columns is None and calibration is not None:
            costly_columns = list(scorer.layout.costly) or None
    options = RuleOptions.checked(
        confidence, check_every, max_voted_classes, random_state, exchangeable
    )
    n_jobs = check_n_jobs(n_jobs)
    budget = _check_budget(
        max_disagreement, calibration, calibration_confidence, per_class, options
    )
    check_decision_threshold(decision_threshold)
    edges = None if bands is None else check_edges(bands)
    ranking = _check_search(top_k, largest, calibration_groups, budget is not None, per_class)
    if score_option := _check_score_option(edges, ranking, decision_threshold, options):
        options = options._replace(confidence=1.0)
    stage = _StageOptions.checked(costly_columns, cost, max_queries, embedding, answers)
    rows = calibration if example is None else example
    reading = _Reading(
        ListOptions(classes, voting, outputs, weights),
        check_batch_size(batch_size),
        decision_threshold,
        None if rows is None else Example(rows, is_given=example is not None),
        embedding is not None
        or answers is not None
        or (holds_texts(calibration) and (cost, max_queries) != (None, None)),
    )
    converted = _convert(model, reading, may_learn=not score_option, has_budget=budget is not None)
    if not isinstance(converted, tuple):
        staged, rule = _learn(converted, calibration, budget, options, stage, n_jobs)
        return Predictor(with_example_types(staged, rows), rule, n_jobs)
    parts = with_example_types(converted.model, rows, replaces=example is not None)
    provenance, n_jobs = converted.provenance, n_jobs or converted.n_jobs
    if score_option and not parts.head.has_score:
        raise ValueError(NO_SCORE.format(score_option))
    if edges is not None:
        parts = parts.in_bands(edges)
    elif isinstance(model, Predictor) and model.rule_.bands is not None:
        _refuse_lost_classes(parts)

    def finish(rule: Rule, whole: Model = parts) -> Predictor:
        rule = replace(rule, bands=None if edges is None else tuple(edges.tolist()))
        return Predictor(whole, rule, n_jobs, provenance)

    is_distilled = budget is not None and not score_option and _is_linear_on_a_table(parts)
    if stage.costly_columns is not None or (is_distilled and parts.gives_one_class):
        if ranking is not None or not parts.gives_one_class:
            raise ValueError(
                "costly_columns is for a model that gives each row one class, or for bands. It "
                "cannot be combined with top_k, regression or several outputs."
            )
        last = ImportedClassifier(parts)
        staged, rule = _learn(last, calibration, budget, options, stage, n_jobs)
        return finish(rule, with_example_types(staged, rows))
    if stage.cost is not None or stage.max_queries is not None:
        raise ValueError(
            "cost and max_queries are for a distilled first stage, which this model gets only "
            "with costly_columns. Leave them out."
        )
    if reading.wants_text_stage:
        raise ValueError(NO_TEXT_STAGE)

    can_hurry = parts.can_stop if ranking is None else parts.single_score is not None
    if ranking is None and not can_hurry:
        _check_without_stops(parts, options, budget is not None)
    elif budget is not None and not can_hurry:
        warnings.warn(_NO_EFFECT.format("max_disagreement"), stacklevel=2)
    if not parts.can_stop:
        rule = full_rule(parts.scorer.n_members, getattr(parts.head, "threshold", None))
    elif budget is None or ranking is not None:
        rule = choose_rule(parts.info, options, provenance.unlike, provenance.assumed_alike)
    if ranking is not None:
        rule = replace(rule, kind="exact", ranking=ranking)
    if budget is None or not can_hurry:
        return finish(rule)

    def calibrate_on(runner: Runner, rows: RowsLike, n_jobs: int | None) -> Rule:
        if ranking is None:
            alike = why_not_exchangeable(parts.info, options, provenance.unlike) is None
            return calibrate(runner, rows, budget, options, alike, n_jobs)
        from earlyvote.calibration.best_rows import calibrate_ranking

        assert runner.single_score is not None
        arguments = calibration_groups, rule, budget, options.random, n_jobs
        return calibrate_ranking(runner.single_score, rows, *arguments)

    output = Output(calibrate_on, by_row=False)
    return finish(CompiledModel(parts).run_reference(read_items(calibration), output, n_jobs))


def import_original(
    model: object,
    example: RowsLike | None,
    lists: tuple[Any, Any, Any, Any],
    batch_size: int | None,
    decision_threshold: float | None,
    bands: ArrayLike | None,
    wants_text_stage: bool = False,
) -> Predictor | OpaqueClassifier:
    """Read a model as `accelerate` does, but fit nothing. ``lists`` holds the `ListOptions`.

    A predictor is returned with its own rule, unless an option changes how it is read. Any other
    converted model gets the exact rule.
    """
    from earlyvote.importers.clean_form import with_example_types
    from earlyvote.importers.dispatch import ListOptions, refuse_list_options
    from earlyvote.importers.mlflow_folders import opened
    from earlyvote.importers.verification.models import Example

    model, options = opened(model), ListOptions(*lists)
    if isinstance(earlier := _predictor_in(model), Predictor):
        if all(option is None for option in (example, batch_size, decision_threshold, bands)):
            refuse_list_options(options, "Predictor")
            return earlier
        model, bands = earlier, earlier.rule_.bands if bands is None else bands
    check_decision_threshold(decision_threshold)
    edges, exact = None if bands is None else check_edges(bands), RuleOptions.checked(1.0)
    _check_score_option(edges, None, decision_threshold, exact)
    rows = None if example is None else Example(example, is_given=True)
    reading = _Reading(
        options, check_batch_size(batch_size), decision_threshold, rows, wants_text_stage
    )
    converted = _convert(model, reading, may_learn=edges is None, has_budget=True)
    if not isinstance(converted, tuple):
        return converted
    parts = with_example_types(converted.model, example, replaces=example is not None)
    if edges is not None:
        if not parts.head.has_score:
            raise ValueError(NO_SCORE.format("bands"))
        parts = parts.in_bands(edges)
    rule = full_rule(parts.scorer.n_members, getattr(parts.head, "threshold", None))
    if parts.can_stop:
        rule = choose_rule(parts.info, exact)
    rule = replace(rule, bands=None if edges is None else tuple(edges.tolist()))
    return Predictor(parts, rule, converted.n_jobs, converted.provenance)


def _predictor_in(model: object) -> object:
    """Return the ``predictor_`` of a fitted earlyvote estimator, or any other model unchanged."""
    is_ours = type(model).__module__ == "earlyvote"
    return getattr(model, "predictor_", model) if is_ours else model


def _convert(
    model: object, reading: _Reading, may_learn: bool, has_budget: bool
) -> "Converted | OpaqueClassifier":
    """Return the converted model, or wrap an unsupported classifier as a cascade's last stage."""
    from earlyvote.importers.dispatch import import_model, with_options
    from earlyvote.importers.foreign import holds_transformer, may_classify, read_foreign
    from earlyvote.importers.foreign_steps import describe_foreign_steps
    from earlyvote.importers.verification.record import ConversionError
    from earlyvote.model.cascade.text_originals import adapt

    lists, batch_size, threshold, example, wants_text_stage = reading
    if isinstance(model, Predictor):
        return _reopen(model, reading, may_learn, has_budget)
    if may_learn and has_budget:
        if holds_transformer(model) or (wants_text_stage and may_classify(model)):
            return read_foreign(model, lists, batch_size, threshold)
    elif adapt(model) is not None:
        raise TypeError(
            "A transformer is sped up by a first stage, for labels. Pass a budget and some "
            "unlabelled texts: accelerate(model, max_disagreement=0.02, calibration=texts)."
        )
    try:
        converted = import_model(model, lists, example)
    except TypeError as refusal:
        if not (may_learn and may_classify(model)):
            raise
        if not has_budget:
            raise (ConversionError if isinstance(refusal, ValueError) else TypeError)(
                f"{refusal} Or distil a first stage for it from unlabelled rows: {LEARNING_CALL}."
            ) from None
    else:
        parts = converted.model
        # A cascade ends in one vote for a class, which one-versus-rest gives only by its own code.
        is_distilled = has_budget and may_learn and _is_linear_on_a_table(parts)
        if parts.gives_one_class or not (is_distilled and may_classify(model)):
            if text := describe_foreign_steps(parts):
                warnings.warn(text, stacklevel=3)
            return converted._replace(model=with_options(parts, model, batch_size, threshold))
    # Outside the handler, so that an error from the original is not chained to the refusal.
    return read_foreign(model, lists, batch_size, threshold)


def _is_linear_on_a_table(model: Model) -> bool:
    """Whether only a distilled stage could spend a budget on this model, as it has no vote to stop.

    That holds for a linear model, even if it is calibrated or one of several side by side.
    """
    scorer = model.scorer
    if model.takes_texts:  # A converted vectorizer is quicker than a stage for text.
        return False
    is_calibrated = any(part.calibrator for part in getattr(scorer, "parts", ()))
    if is_calibrated or scorer.kind == "side_by_side":
        return any(map(_is_linear_on_a_table, scorer.children))
    return scorer.kind == "linear"


def _reopen(
    fast: Predictor, reading: _Reading, may_learn: bool, has_budget: bool
) -> "Converted | OpaqueClassifier":
    """Return what `_convert` returned for a predictor's original, before any rule was added."""
    from earlyvote.importers.dispatch import Converted, refuse_list_options, with_options

    refuse_list_options(reading.lists, "Predictor")
    model = model_of(fast)
    if isinstance(model.scorer, Cascade):
        if isinstance(last := model.scorer.last, OpaqueClassifier):
            own = _Reading(
                reading.lists._replace(
                    classes=None
                    if hasattr(last.adapter or last.model, "classes_")
                    else last.classes
                ),
                reading.batch_size or last.batch_size,
                fast.rule_.decision_threshold
                if reading.decision_threshold is None
                else reading.decision_threshold,
                reading.example,
                reading.wants_text_stage or not model.columns,
            )
            return _convert(last.model, own, may_learn, has_budget)
        (model,) = last.children
    if isinstance(model.head, BandHead):
        model = replace(model, head=model.head.head)
    model = with_options(model, fast, reading.batch_size, reading.decision_threshold)
    return Converted(model, provenance_of(fast), fast.n_jobs)


def _refuse_lost_classes(unbanded: Model) -> None:
    """A forest in bands keeps only its score, so a classifier's would predict probabilities."""
    scorer = unbanded.scorer
    if not (isinstance(scorer, TreeScorer) and unbanded.head.task == "regressor"):
        return
    if scorer.trees.are_alike and are_shares(scorer.trees.values):
        raise ValueError(
            "This predictor has bands, so it keeps only its forest's score, and not any classes "
            "that the forest had. Pass the original model with top_k."
        )


def _learn(
    last: ImportedClassifier | OpaqueClassifier,
    calibration: RowsLike | None,
    budget: "Budget | None",
    options: RuleOptions,
    stage: _StageOptions,
    n_jobs: int | None,
) -> tuple[Model, Rule]:
    """Distil a first stage for ``last``, and return the cascade and its calibrated rule."""
    from earlyvote.training.distillation.learn import Wishes, learn_stage

    if budget is None:
        raise ValueError(
            "costly_columns needs max_disagreement, and calibration rows that hold every column."
        )
    for name in ("check_every", "max_voted_classes", "exchangeable"):
        if getattr(options, name) is not None:
            raise ValueError(
                f"{name} is about a vote, and a distilled stage has none. Leave it out."
            )
    return learn_stage(last, calibration, Wishes(budget, *stage, options.random, n_jobs))


def _check_budget(
    max_disagreement: float | None,
    calibration: RowsLike | None,
    confidence: float,
    per_class: object,
    options: RuleOptions,
) -> "Budget | None":
    from earlyvote.calibration.budget import Budget

    budget = None
    if max_disagreement is not None:
        budget = Budget.checked(max_disagreement, confidence, per_class, options)
    if (budget is None) != (calibration is None) or (
        _is_within_classes(per_class) and budget is None
    ):
        raise ValueError(
            "A calibrated rule needs both max_disagreement and calibration, some unlabelled rows "
            "that the model was not trained on."
        )
    return budget


def _is_within_classes(per_class: object) -> bool:
    return not is_auto(per_class) and bool(per_class)


def _check_score_option(
    edges: NDArray[Any] | None,
    ranking: Ranking | None,
    decision_threshold: float | None,
    options: RuleOptions,
) -> str | None:
    """Return "bands" or "top_k" if either was given, and reject options that conflict with it."""
    if edges is None and ranking is None:
        return None
    if edges is not None and (ranking is not None or decision_threshold is not None):
        other = "decision_threshold" if ranking is None else "top_k"
        raise ValueError(f"bands cannot go with {other}. Make a predictor for each.")
    name = "top_k" if edges is None else "bands"
    if (options.confidence or 1) < 1:
        raise ValueError(
            f"confidence is about a vote for a class. With {name}, leave it out for exact "
            "results, or pass max_disagreement and calibration."
        )
    return name


def _check_search(
    top_k: object, largest: object, groups: object, has_budget: bool, per_class: object
) -> Ranking | None:
    """Validate the options for ``top_k``, and return the search that they describe, if any."""
    if top_k is None:
        if groups is not None or largest is not True:
            raise ValueError("largest and calibration_groups are for top_k. Pass that too.")
        return None
    ranking = check_ranking("top_k", top_k, largest)
    if _is_within_classes(per_class):
        raise ValueError("per_class is for labels and bands. Leave it out with top_k.")
    if groups is not None and not (has_budget and isinstance(ranking.k, int)):
        raise ValueError(
            "calibration_groups goes with max_disagreement, calibration and a whole number for "
            "top_k. If top_k is a share, all the rows form one group, so leave it out."
        )
    if groups is None and has_budget and isinstance(ranking.k, int):
        raise ValueError(
            f"top_k={top_k} is calibrated on groups: pass calibration_groups. For one big group, "
            "give the share of its rows instead, such as top_k=0.001."
        )
    return ranking


def _check_without_stops(model: Model, options: RuleOptions, has_budget: bool) -> None:
    """Reject, or warn about, early-exit options given for a model that cannot exit early."""
    given = {
        "confidence": options.confidence is not None,
        "max_disagreement": has_budget,
        "check_every": options.check_every is not None,
        "max_voted_classes": options.max_voted_classes is not None,
        "exchangeable": options.exchangeable is not None,
    }
    option, head = next((name for name in given if given[name]), None), model.head
    if option and head.labels is None:
        way_out = ", or stop early with bands= or top_k= and max_disagreement" * head.has_score
        raise ValueError(
            f"{option} is about a vote for a class, and this {head.task} needs every member to "
            f"compute its output. Leave it out{way_out}."
        )
    if has_budget or (options.confidence or 1) < 1:
        unused = "max_disagreement" if has_budget else "confidence"
        warnings.warn(_NO_EFFECT.format(unused), stacklevel=3)
