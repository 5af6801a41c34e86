"""Building a two-stage cascade, and a calibrated rule, from a classifier and unlabelled rows."""

import copy
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from earlyvote.calibration.bounds import rows_needed
from earlyvote.calibration.budget import Budget
from earlyvote.calibration.calibrate import split_calibration
from earlyvote.calibration.copies import refuse_copies
from earlyvote.calibration.gates import Traces
from earlyvote.calibration.guards import ClassCounts
from earlyvote.calibration.row_test import RowTest, last_to_pass
from earlyvote.compiler.cascades import cascade_engine, stage_engine
from earlyvote.compiler.lower import CompiledModel
from earlyvote.importers.columns import foreign_columns, picks_by_name
from earlyvote.importers.dispatch import ListOptions
from earlyvote.importers.embeddings import named_embeddings, own_embeddings
from earlyvote.importers.foreign import estimate_cost, read_foreign
from earlyvote.inputs.items import count_items, pick_items
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.inputs.texts import holds_texts, read_texts
from earlyvote.model.cascade.columns import TableLayout
from earlyvote.model.cascade.layout import TextLayout
from earlyvote.model.cascade.stages import ImportedClassifier, OpaqueClassifier, Stage
from earlyvote.model.cascade.text import TermTable
from earlyvote.model.cascade.text_originals import find_encoder
from earlyvote.model.model import Model
from earlyvote.model.rules.cascade import GAPS, exit_rules, gap_rule
from earlyvote.model.rules.rule import Rule
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.scorers.cascade import Cascade
from earlyvote.runtime.cascade.original import OriginalEngine
from earlyvote.runtime.cascade.stage import Guesses
from earlyvote.support.aliases import PathLike, Random
from earlyvote.training.distillation.answers import ask_once
from earlyvote.training.distillation.ceilings import (
    ask_nearness,
    choose_ceilings,
    classes_with_ceilings,
)
from earlyvote.training.distillation.search import SMALL, Search
from earlyvote.training.distillation.students import network_cost
from earlyvote.training.distillation.table import read_calibration
from earlyvote.training.distillation.teacher import Targets, Teacher
from earlyvote.training.distillation.text import Layout, TextTeacher, text_columns, train_text_stage

_UNKNOWN_COST, _FETCH_COST, _TEXT_COST = 100.0, 1000.0, 1000.0
"""Microseconds per row, if the user gives no ``cost`` and the model's structure suggests none."""
_LEARNING_SHARE, _FEWEST_LEARNING_ROWS = 0.6, 100
_MOST_LEARNING_ROWS, _MOST_LEARNING_CELLS = 50_000, 1 << 24
_MOST_ROWS, _MOST_PER_NEEDED = 100_000, 50
_LEAST_GAIN = 1.25


Original = ImportedClassifier | OpaqueClassifier


class Wishes(NamedTuple):
    """The arguments of `accelerate` that concern a distilled stage."""

    budget: Budget
    costly_columns: object
    cost: float | None
    max_queries: int | None
    embedding: object
    answers: PathLike | None
    random: Random
    n_jobs: int | None


class TestingRows(NamedTuple):
    """Calibration rows that were held out from distillation, to test the thresholds on."""

    X: Any
    labels: NDArray[np.intp]
    """The original's class indices."""
    nearness: Targets | None
    """The result of `ask_nearness`."""
    guesses: Guesses


class _Texts(NamedTuple):
    places: list[int]
    """The result of `text_columns`. If it is empty, the rows are a plain table."""
    pieces: TermTable | None


class _NoStageError(Exception):
    """Its arguments are sentences that say why the original must run alone."""


def learn_stage(last: Original, X: Any, wishes: Wishes) -> tuple[Model, Rule]:
    """Distil a first stage for the original. If none saves time, warn, and return no stage."""
    X, layout = read_learning_rows(last, X, wishes.costly_columns)
    n_left = np.inf if wishes.max_queries is None else wishes.max_queries
    X = _sample(X, wishes)
    places, pieces = text_columns(X, layout), None
    if places:
        pieces = embeddings_for(last, wishes.embedding)
    elif wishes.embedding is not None or wishes.answers is not None:
        raise ValueError("embedding and answers are for text, and calibration has no column of it.")
    total, kind = (count_items(X), TextTeacher) if places else (None, Teacher)
    # The progress bar shows only on a terminal.
    with tqdm(None, "Asking the original", total, leave=False, unit=" rows", disable=None) as bar:
        teacher = kind(stage_engine(last, CompiledModel), wishes.n_jobs, n_left, bar.update)
        cost = wishes.cost or cost_of(last, layout, bool(places))
        try:
            cascade, rule = _learn(teacher, layout, X, _Texts(places, pieces), cost, wishes, bar)
        except _NoStageError as error:
            fetched = ", and every row is fetched" * bool(layout.costly)
            note = f"The original runs alone{fetched}: {' '.join(error.args)}"
            cascade, rule = Cascade(layout, [None], last), exact_rule(last, note)
    if cascade.early[0] is None:
        warnings.warn(rule.notes[0], stacklevel=4)
    return Model(cascade, cascade.head), rule


def read_learning_rows(last: Original, X: Any, costly: object) -> tuple[Any, Layout]:
    """Return the rows as a list of texts, or as a table of the original's columns."""
    specs, by_name = columns_of(last)
    if specs or not (holds_texts(X) or (isinstance(last, OpaqueClassifier) and last.adapter)):
        return read_calibration(X, specs, by_name, costly)
    if costly is not None:
        raise ValueError("costly_columns is for a table, and calibration is one column of text.")
    return read_texts(X, "The model"), TextLayout()


def embeddings_for(last: Original, named: object) -> TermTable | None:
    """Return the table that the user's ``embedding`` names, or else the original's own, if any."""
    return own_embeddings(last.model) if named is None else named_embeddings(named)


def original_alone(model: object) -> tuple[Model, Rule]:
    """Return a cascade without a first stage, for a classifier that has no importer."""
    last = read_foreign(model, ListOptions(), None, None)
    specs, by_name = foreign_columns(model)
    if not specs:
        raise TypeError(f"This {last.name} does not say how many columns it takes.")
    cascade = Cascade(TableLayout(specs, (), by_name), [None], last)
    return Model(cascade, cascade.head), exact_rule(last)


def columns_of(last: Original) -> tuple[list[ColumnSpec], bool]:
    """Return what is known about the original's columns, and whether it finds them by name."""
    if not isinstance(last, ImportedClassifier):
        return foreign_columns(last.model)
    model = last.model
    schema = model.steps[0].schema if model.steps else model.scorer.schema
    is_any_order = schema is not None and schema.conventions.names.startswith("any order")
    return model.columns, is_any_order or any(map(picks_by_name, model.steps[:1]))


def cost_of(last: Original, layout: Layout, has_texts: bool = False) -> float:
    if layout.costly:
        return _FETCH_COST
    if find_encoder(last.model) is not None or (cost := estimate_cost(last.model)) is None:
        return _TEXT_COST if has_texts else _UNKNOWN_COST
    return cost


def exact_rule(last: Stage, *notes: str) -> Rule:
    return Rule("exact", 1.0, notes, gap_rule(np.inf), threshold=last.decision_threshold)


def _sample(X: Any, wishes: Wishes) -> Any:
    """Return the rows that the original will label."""
    budget, n_rows, limit = wishes.budget, count_items(X), wishes.max_queries
    needed = rows_needed(budget.disagreement, budget.confidence)
    if limit is not None and limit < needed:
        raise ValueError(
            f"max_disagreement={budget.disagreement} needs the original's answers for at least "
            f"{needed:,} rows, but max_queries={limit}. Raise one or the other."
        )
    if limit is None:  # A bound for a rare class may need every row.
        limit = n_rows if budget.is_per_class else max(_MOST_ROWS, _MOST_PER_NEEDED * needed)
    return (
        X if n_rows <= limit else pick_items(X, np.sort(wishes.random.permutation(n_rows)[:limit]))
    )


def most_learning_rows(layout: Layout) -> int:
    return min(_MOST_LEARNING_ROWS, _MOST_LEARNING_CELLS // max(len(layout.columns), 1))


def why_no_stage(
    last: Stage, layout: Layout, cost: float, n_learning: int, n_testing: int
) -> str | None:
    """Return why no stage is worth training, or None if one may be."""
    if len(last.classes) == 1:
        return "it has only one class."
    if cost < _LEAST_GAIN * network_cost([len(layout.seen), *SMALL, len(last.classes)]):
        return f"at about {cost:.2g} µs a row, no stage is quicker. If it is slower, pass cost=."
    if n_learning < _FEWEST_LEARNING_ROWS:
        return (
            f"the test needs {n_testing:,} of the calibration rows, which leaves too few to "
            "learn a stage from. Pass a few thousand rows."
        )
    return None


def _learn(
    teacher: Teacher, layout: Layout, X: Any, texts: _Texts, cost: float, wishes: Wishes, bar: Any
) -> tuple[Cascade[Any], Rule]:
    """``cost`` is the original's microseconds per row."""
    budget, random, last = wishes.budget, wishes.random, teacher.original.stage
    labels, scores = np.empty(0, np.intp), None
    if texts.places:
        # Refuse too few rows before any is paid for. No bound needs fewer than an overall one.
        overall, one_class = budget._replace(per_class=False), np.zeros(count_items(X), np.intp)
        split_calibration(one_class, last.classes, overall, np.random.default_rng(0))
        assert isinstance(teacher.original, OriginalEngine)
        labels, scores = ask_once(teacher.original, X, wishes.answers, wishes.n_jobs, bar.update)
    elif count_items(X):
        labels = teacher.labels(X)
    learning, testing = split_calibration(labels, last.classes, budget, random, _LEARNING_SHARE)
    n_learning = most_learning_rows(layout)
    learning, testing = np.sort(learning[:n_learning]), np.union1d(testing, learning[n_learning:])

    if reason := why_no_stage(last, layout, cost, len(learning), len(testing)):
        raise _NoStageError(reason)
    # ``random`` is a Generator or a RandomState, and both have ``permutation``.
    seeded = np.random.RandomState(random.permutation(1 << 16)[:4])
    rows, testing_rows = pick_items(X, learning), pick_items(X, testing)
    notes = []
    if texts.places:
        bar.set_description("Learning")
        targets, soft = (
            copy.copy(teacher).targets(labels[part], None if scores is None else scores[part])
            for part in (learning, testing)
        )
        nearness: Targets | None = soft
        found = train_text_stage(rows, targets, layout, *texts, seeded)
    else:
        assert isinstance(layout, TableLayout)
        # This comes first, since the search may use up the queries.
        nearness = ask_nearness(teacher, testing_rows, labels[testing], len(last.classes), budget)
        search = Search(rows, labels[learning], layout, teacher, budget.disagreement, cost, seeded)
        found = search.run(bar.set_description)
        if search.refusal is not None:
            kind = type(search.refusal).__name__
            notes = [f"The original raised {kind} at synthetic rows, so fewer were used to train."]

    cascade = Cascade(layout, [found.engine.stage], last)
    engine = cascade_engine(cascade, CompiledModel, reuse=[found.engine, teacher.original])
    leaders, gaps, shares = engine.guess(X, wishes.n_jobs)
    refuse_copies(shares)
    guesses = Guesses(leaders[testing], gaps[testing], shares[testing])
    tested = TestingRows(testing_rows, labels[testing], nearness, guesses)
    rule = calibrate_gap(cascade, tested, budget, len(labels))
    if rule is None:
        raise _NoStageError(
            f"no stage could be shown to keep within max_disagreement={budget.disagreement} on "
            f"{len(testing):,} testing rows. More rows may help.",
            *notes,
        )
    share = float(np.mean(~accepted(rule.boundary, guesses)))
    if cost < _LEAST_GAIN * (found.own_cost + share * cost):
        way_out = "More rows or a larger budget may help."
        if np.isinf(guesses.confidence).mean() > share / 2:
            way_out = "Most of them held a value unseen in training, as keys and times do."
        elif np.mean(guesses.confidence <= rule.boundary.margins[0]) < share / 2:
            way_out = (
                "Most of them could belong to a class that is too rare here to be ruled out. More "
                "rows may help, and per_class=False stops protecting that class."
            )
        raise _NoStageError(
            f"the best stage passed on {share:.0%} of the rows, which does not pay at about "
            f"{cost:.2g} µs a row. {way_out}",
            *notes,
        )
    fate = "will have their costly columns fetched, and " if layout.costly else ""
    summary = (
        f"A first stage, {found.description}, answers where it is sure. About {share:.1%} of rows "
        f"{fate}go on to the original."
    )
    return cascade, replace(rule, notes=(*rule.notes, summary, *notes))


def accepted(rule: StopRule, guesses: Guesses) -> NDArray[np.bool_]:
    """Return which rows the first stage answers under a predictor's rule."""
    return exit_rules(rule)[0].accepts(guesses.confidence, guesses.shares)


def calibrate_gap(
    cascade: Cascade[Any], tested: TestingRows, budget: Budget, n_rows: int
) -> Rule | None:
    """Return the rule with the lowest threshold that passes its test (Learn then Test), if any.

    ``n_rows`` is the number of calibration rows, including those that trained the stage.
    """
    (_, labels, _, guesses), classes = tested, cascade.last.classes
    with_ceilings = classes_with_ceilings(np.bincount(labels, minlength=len(classes)), budget)
    traces = Traces(guesses.confidence[None], guesses.leaders[None].astype(np.int32))
    test = RowTest(traces, labels, classes, budget, exempt=with_ceilings)
    if (limits := last_to_pass(GAPS, test.passes)) is None:
        return None
    gap = float(limits[0])
    boundary = gap_rule(gap, choose_ceilings(cascade, *tested, gap, budget))
    early = np.where(accepted(boundary, guesses), guesses.leaders, labels)
    seen = ClassCounts.between(early, labels, len(classes))
    rule = test.describe(exact_rule(cascade.last), limits, n_rows, seen)
    return replace(rule, boundary=boundary)
