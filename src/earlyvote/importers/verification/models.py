"""Verifying a model, or a part of one, against its original."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.engines import NUMPY
from earlyvote.compiler.lower import CompiledModel
from earlyvote.importers.clean_form import for_original, with_original_steps
from earlyvote.importers.verification.cells import model_cells
from earlyvote.importers.verification.comparison import ByMethod, find_difference
from earlyvote.importers.verification.made_rows import made_tables
from earlyvote.importers.verification.record import (
    ConversionError,
    Findings,
    RefusedRowsError,
    asking_original,
    quietly,
)
from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.inputs.numbers import sampled
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.requests import as_dicts
from earlyvote.inputs.sparse import SparseRows
from earlyvote.model.model import Model, Scorer
from earlyvote.model.scorers.linear import LinearScorer
from earlyvote.model.scorers.neighbours import NeighbourScorer
from earlyvote.model.scorers.networks import NetworkScorer
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import split_counters
from earlyvote.runtime import outputs
from earlyvote.support.aliases import RowsLike

FEWEST_ROWS, MOST_ROWS = 32, 400
_WORK = 1_000_000
"""The total number of splits that all made rows may visit. Each takes NumPy about 20 ns."""
_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 2e-5, 1e-9
"""Relative. They allow for differences in the last bits of a link function."""
_WAY_OUT = (
    "earlyvote does not reproduce it, and so refuses it. If it is a subclass, or has been patched, "
    "pass the library's plain model. Otherwise upgrade earlyvote, or install an earlier release of "
    "that library."
)


class Conversion(NamedTuple):
    name: str
    """The original's name, with its library's version."""
    model: Model
    ask: Callable[[RowsLike], ByMethod]
    """Calls the original's own methods."""
    is_bitwise: bool = False
    """Whether our numbers must equal the original's bit for bit."""


class Example(NamedTuple):
    rows: RowsLike
    is_given: bool
    """False for calibration rows, which need not be in a form that the original takes."""


class _Agreed(NamedTuple):
    n_rows: int
    methods: list[str]


class _NondeterministicError(Exception):
    """The original's answers to the same rows vary between calls, so they cannot be compared."""


def verify(conversion: Conversion, example: Example | None) -> Findings:
    """Raise `ConversionError` unless the answers agree, on synthetic rows and any example."""
    name, model = conversion.name, conversion.model
    n_rows = int(np.clip(_WORK // _work_of(model), FEWEST_ROWS, MOST_ROWS))
    try:
        with quietly(), model.scorer.repeatable():
            made = _compare_on_made_rows(conversion, n_rows)
            real = example and _compare_on_example(conversion, example, n_rows)
    except _NondeterministicError:
        return Findings(notes=[f"not verified: {name}, which answers differently each time"])
    if not (first := made or real):
        cause = "as a whole, since no rows could be made for it (pass example=)"
        return Findings(notes=[f"not verified: {name} {cause}"])
    counts = [
        f"{own.n_rows} {kind} rows" for own, kind in ((made, "made"), (real, "example")) if own
    ]
    found = Findings(f"{', '.join(first.methods)} of {name}, on {' and '.join(counts)}")
    if not real and any(split_counters(part.steps)[1] for part in model.walk()):
        found.note(
            "not verified: CatBoost's known categories, whose names it lacks (pass example=)"
        )
    return found


def refuse(name: str, cause: str) -> ConversionError:
    return ConversionError(f"Cannot accelerate this {name}: {cause}. {_WAY_OUT}")


@contextlib.contextmanager
def example_rows(model: Model, example: Example, most_rows: int) -> Iterator[Any]:
    """Yield evenly spaced rows of the example, in a container that the original reads well."""
    requests = as_dicts(example.rows)
    rows = read_items(requests.rows if requests and model.columns else example.rows)
    if (count := count_items(rows)) == 0:
        raise ValueError("it has no rows.")
    places = np.linspace(0, count - 1, min(count, most_rows)).round().astype(np.intp)
    with sampled(places):
        yield for_original(CompiledModel(model, NUMPY), pick_items(rows, places))


def _compare_on_example(conversion: Conversion, example: Example, n_rows: int) -> _Agreed | None:
    try:
        wanted = MOST_ROWS if example.is_given else n_rows
        with example_rows(conversion.model, example, wanted) as X:
            return _compare(conversion, X, "the example")
    except ConversionError:
        raise
    except (RefusedRowsError, ValueError, TypeError) as error:
        if not example.is_given:  # Calibration reports any problem with its own rows.
            return None
        who = "the original refuses it: " * isinstance(error, RefusedRowsError)
        raise ValueError(
            f"Cannot use the example, which must be rows as the model was fitted on: {who}{error}"
        ) from error


def _compare_on_made_rows(conversion: Conversion, n_rows: int) -> _Agreed | None:
    """Compare on rows made from the model. Return None if the original accepted none of them."""
    model, random = conversion.model, np.random.default_rng(0)
    specs, takes_texts = model.columns, model.takes_texts
    if not (specs or takes_texts):
        return None
    cells, compiled = model_cells(model, n_rows, random), CompiledModel(model, NUMPY)
    forms = made_tables(specs, cells, n_rows, random, bool(model.steps))
    # Before CatBoost, making the clean form runs foreign steps, which may raise anything.
    is_foreign = any(step.is_foreign for part in model.walk() for step in part.steps)
    has_counters = any(split_counters(part.steps)[1] for part in model.walk())
    cleaning = asking_original if is_foreign and has_counters else contextlib.nullcontext
    for tables in [[cells[0].tolist()]] if takes_texts else forms:
        unread = None
        for X in tables:
            try:
                with cleaning():
                    rows = for_original(compiled, X)
                return _compare(conversion, rows, "rows made from the model")
            except RefusedRowsError:
                continue
            except ConversionError:
                raise
            except (ValueError, TypeError) as error:
                unread = error
        # Do not go on to an array: it holds codes, and so would hide category names that we
        # misread.
        if unread is not None and any(spec.typed for spec in specs):
            cause = f"it takes rows of its own categories that earlyvote refuses ({unread})"
            raise refuse(conversion.name, cause) from unread
    return None


def _compare(conversion: Conversion, X: RowsLike, source: str) -> _Agreed:
    model, theirs = conversion.model, _ask(conversion, X)
    reference = CompiledModel(with_original_steps(model), NUMPY).reference
    scores = reference.run(copy.deepcopy(X), outputs.RAW_SCORES, 1)
    whole = np.nan_to_num(scores, nan=1.0, posinf=np.inf, neginf=-np.inf)
    ours = {name: respond(whole.copy()) for name, respond in model.head.methods.items()}
    if model.scorer.has_decisions:
        decisions = outputs.response(model, "decision_function")
        ours["decision_function"] = reference.run(X, decisions, 1)
    theirs = {method: answers for method, answers in theirs.items() if method in ours}
    tolerance = 0.0 if conversion.is_bitwise else _tolerance_of(model)
    slack = None
    if isinstance(model.scorer, LinearScorer):
        features = reference.run(copy.deepcopy(X), outputs.FEATURES, 1)
        slack, tolerance = _rounding_of(model.scorer, features, theirs)
    difference = find_difference(model.head, scores, ours, theirs, tolerance, slack)
    if difference is None:
        return _Agreed(len(scores), sorted(theirs))
    if any(step.is_foreign for part in model.walk() for step in part.steps):
        again = _ask(conversion, X)
        if find_difference(model.head, scores, again, theirs, tolerance) is not None:
            raise _NondeterministicError
    raise refuse(conversion.name, f"on {source}, {difference}")


def _rounding_of(
    scorer: LinearScorer, features: RowsLike, theirs: ByMethod
) -> tuple[NDArray[np.float64], float]:
    """Return how far two orders of summation can differ, (n_rows, n_scores), and the tolerance.

    Large weights of opposite signs cancel, so the error follows the size of the terms and not that
    of their sum. A sum of n terms is off by at most n * eps / 2 times the sum of their magnitudes
    (Higham, Accuracy and Stability of Numerical Algorithms, section 3.1).
    """
    rows = read_rows(features, scorer.schema)
    values = abs(rows.X if isinstance(rows, SparseRows) else rows.block(0, rows.n_rows))
    sizes = values.astype(np.float64) @ np.abs(scorer.weights) + np.abs(scorer.intercepts)
    n_terms = np.asarray((values != 0).sum(axis=1)).reshape(-1, 1) + 2
    # With float32 weights and rows, the original sums in float32.
    is_narrow = any(getattr(answers, "dtype", None) == np.float32 for answers in theirs.values())
    has_narrow_weights = np.array_equal(scorer.weights, scorer.weights.astype(np.float32))
    is_narrow |= rows.precision is np.float32 and has_narrow_weights
    eps = float(np.finfo(np.float32 if is_narrow else np.float64).eps)
    return n_terms * eps * sizes, _FLOAT32_TOLERANCE if is_narrow else _FLOAT64_TOLERANCE


def _ask(conversion: Conversion, X: RowsLike) -> ByMethod:
    with asking_original():
        return conversion.ask(X)


def _tolerance_of(model: Model) -> float:
    """Only trees that sum in float64 get the tight tolerance.

    The rounding of matrix products, distances and members' own code is not under our control.
    """
    scorers = (part.scorer for part in model.walk() if not part.scorer.children)
    is_precise = all(isinstance(s, TreeScorer) and s.trees.values.itemsize == 8 for s in scorers)
    return _FLOAT64_TOLERANCE if is_precise else _FLOAT32_TOLERANCE


def _work_of(model: Model) -> float:
    """Return the cost of verifying one row, in units of one split visited."""
    steps = sum(step.width for step in model.steps[-1:]) / 8
    return 1.0 + steps + sum(_scorer_work(part.scorer) for part in model.walk())


@singledispatch
def _scorer_work(scorer: Scorer) -> float:
    """Children are counted separately. Members that run their own code may take any time."""
    return 0.0 if scorer.children else np.inf


@_scorer_work.register
def _tree_work(scorer: TreeScorer) -> float:
    trees = scorer.trees
    walking = trees.n_trees * (trees.mean_depth + trees.width / 4)
    return walking + 4 * min(trees.n_features, len(trees.feature))


@_scorer_work.register
def _neighbour_work(scorer: NeighbourScorer) -> float:
    return len(scorer.fitted.X) * (1 + scorer.schema.n_columns / 16)


@_scorer_work.register
def _network_work(scorer: NetworkScorer) -> float:
    return sum(layer.size for layer in scorer.networks.layers) / 32


@_scorer_work.register
def _linear_work(scorer: LinearScorer) -> float:
    return scorer.weights.size / 8
