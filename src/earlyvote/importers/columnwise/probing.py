"""Learning what a transformer does to each column, by calling it on made rows.

Each made row, or *probe*, changes one cell of a base row. The output columns that change with it
come from that input column, and the probes that raise an error are the cases that it refuses.
"""

import itertools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.cell_types import as_python
from earlyvote.inputs.numbers import is_missing
from earlyvote.model.steps.cases import LARGEST, Cases, Outcome
from earlyvote.support.aliases import NUMBER_TYPES

_MOST_CELLS = 1 << 25
_N_PARTS = 16


class NotColumnwiseError(TypeError):
    """A transformer's answers cannot be written as cases of single columns."""


class Questions(NamedTuple):
    """The cells to try in one column. ``cases`` has the case of each, and the first is the base."""

    categories: list[Any]
    edges: NDArray[np.float64] | None
    cells: list[Any]
    cases: NDArray[np.intp]
    holds_labels: bool = False
    """Whether the column may be of any dtype that holds categories."""
    may_be_typed: bool = False
    """Whether training may have had the dtype "category" here."""
    listed: Sequence[Any] = ()
    """Categories that such a dtype must list, though no cell holds them."""


def about_others() -> Questions:
    """Return the questions for a column that should be passed on or dropped, whatever it holds."""
    return Questions([], None, [0.25, -7.5, np.nan], np.array([0, 0, 1]))


def about_categories(known: Sequence[Any], may_be_typed: bool, is_text: bool = True) -> Questions:
    """Ask for each category, two unknown values, NaN and None.

    The unknown values are text if the first category is or, without categories, if ``is_text``.
    """
    categories = _distinct(known)
    is_text = isinstance(categories[0], str) if categories else is_text
    listed, counts = set(categories), itertools.count(1_000_003)
    fresh = (f"(unknown {count})" if is_text else count for count in counts)
    unknown = itertools.islice((value for value in fresh if value not in listed), 2)
    size = len(categories)
    cases = np.array([*range(size), size, size, size + 1, size + 1])
    return Questions(
        categories, None, [*categories, *unknown, np.nan, None], cases, True, may_be_typed
    )


def about_numbers(points: Sequence[float]) -> Questions:
    """Give each point and infinity its own range. Ask at the ends and middle of every range."""
    finite = np.array([point for point in map(float, points) if abs(point) < LARGEST])
    edges = np.unique([-LARGEST, *finite, *np.nextafter(finite, np.inf), np.inf])
    lows, highs = edges[:-1], np.nextafter(edges[1:], -np.inf)
    middles = (lows / 2 + highs / 2).clip(lows, highs)
    numbers = np.unique([-np.inf, *lows, *middles, *highs, np.inf])
    base = float(np.median(finite)) if len(finite) else 0.25
    cases = np.append(edges.searchsorted([base, *numbers], "right"), len(edges) + 1)
    return Questions([], edges, [base, *numbers.tolist(), np.nan], cases)


class _Prober:
    """Calls a transformer on probes. A probe is an index into all columns' cells, end to end."""

    def __init__(
        self, transformer: Any, names: Sequence[Hashable], questions: Sequence[Questions]
    ) -> None:
        self._transformer, self._names, self._questions = transformer, names, questions
        sizes = [len(own.cells) for own in questions]
        self.columns = np.repeat(np.arange(len(sizes)), sizes)
        self.cases = np.concatenate([own.cases for own in questions])
        self.cells = np.array([cell for own in questions for cell in own.cells], object)

    def ask(self, probes: NDArray[np.intp], dtype: str | None = None) -> Any:
        """Return the output for the base row and then the probes.

        The columns that may have the ``dtype`` get it. For the others, pandas infers one.
        """
        import pandas

        series = {}
        for place, (name, own) in enumerate(zip(self._names, self._questions, strict=True)):
            cells = np.full(len(probes) + 1, own.cells[0], object if own.holds_labels else float)
            is_own = self.columns[probes] == place
            cells[1:][is_own] = self.cells[probes[is_own]]
            if own.edges is not None and dtype == "float32":
                limited = np.where(np.isinf(cells), cells, cells.clip(-3e38, 3e38))
                series[name] = pandas.Series(limited.astype(np.float32))
            elif own.may_be_typed and dtype == "category":
                series[name] = (
                    pandas.Series(cells.tolist()).astype("category").cat.add_categories(own.listed)
                )
            elif own.holds_labels and dtype == "object":
                series[name] = pandas.Series(cells, dtype=object)
            else:
                series[name] = cells.tolist() if own.holds_labels else cells
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            answer = self._transformer.transform(pandas.DataFrame(series))
        if not isinstance(answer, pandas.DataFrame) or len(answer) != len(probes) + 1:
            raise NotColumnwiseError
        return answer

    def ask_each(self, probes: NDArray[np.intp]) -> list[tuple[NDArray[np.intp], Any]]:
        """Return groups of the accepted probes with their output, by splitting a refused group."""
        try:
            return [(probes, self.ask(probes))]
        except ValueError:
            parts = np.array_split(probes, min(len(probes), _N_PARTS)) if len(probes) > 1 else []
        return [group for part in parts for group in self.ask_each(part)]


def learn(
    transformer: Any, names: Sequence[Hashable], questions: Sequence[Questions]
) -> tuple[list[Cases], list[Outcome]]:
    """Return the cases of each input column, and each output column's outcome in them."""
    prober = _Prober(transformer, names, questions)
    base = prober.ask(np.empty(0, np.intp))
    too_large = len(prober.cells) * max(len(names), base.shape[1]) > _MOST_CELLS
    if too_large or not base.columns.is_unique:
        raise NotColumnwiseError
    # Ask for cells of one sort together, since a transformer mostly refuses all or none of them.
    sorts = np.concatenate([_sorts_of(own) for own in questions])
    groups = [
        g for sort in np.unique(sorts) for g in prober.ask_each(np.flatnonzero(sorts == sort))
    ]
    probes = np.concatenate([own for own, _ in groups])
    if not all(answer.columns.equals(base.columns) for _, answer in groups):
        raise NotColumnwiseError
    cases = [
        _find_cases(own, np.isin(np.flatnonzero(prober.columns == place), probes))
        for place, own in enumerate(questions)
    ]

    # The answers must be the same in one batch, and for labels in any dtype.
    others = [prober.ask(probes)]
    if any(own.holds_labels for own in questions):
        others.append(prober.ask(probes, "object"))
    if any(own.may_be_typed for own in questions):
        others.append(prober.ask(probes, "category"))
    # A constant column may as well come from any input column that has to be read anyway.
    first_read = next(
        (place for place, own in enumerate(questions) if own.holds_labels or own.edges is not None),
        0,
    )
    outcomes = []
    for name in base.columns.tolist():
        answers = np.concatenate([_cells_of(answer[name])[1:] for _, answer in groups])
        changes = ~_same(answers, _cells_of(base[name]))
        source, *more = np.unique(prober.columns[probes[changes]]).tolist() or [first_read]
        if more or not all(_same(_cells_of(other[name])[1:], answers).all() for other in others):
            raise NotColumnwiseError
        is_own = prober.columns[probes] == source
        asked = probes[is_own]
        kept, constants = _by_case(
            cases[source], prober.cases[asked], prober.cells[asked], answers[is_own]
        )
        outcome = Outcome(name, source, kept, constants, None, base[name].dtype.name, False)
        is_typed = others[-1][name].dtype.name == "category"
        outcomes.append(_with_type(outcome, questions[source].holds_labels, is_typed))
    return cases, _with_precision(outcomes, prober, probes)


def _sorts_of(questions: Questions) -> NDArray[np.intp]:
    """Return 2 for each missing cell, 1 for an infinite or unknown one, and 0 for any other."""
    is_odd = questions.cases >= len(questions.categories)
    if questions.edges is not None:
        is_odd = np.isinf(questions.cells)
    return np.asarray(np.where(questions.cases == questions.cases[-1], 2, is_odd), np.intp)


def _find_cases(questions: Questions, is_accepted: NDArray[np.bool_]) -> Cases:
    accepted = np.zeros(questions.cases.max() + 1, bool)
    accepted[questions.cases] = is_accepted
    if (accepted[questions.cases] != is_accepted).any():
        raise NotColumnwiseError
    return Cases(questions.categories, questions.edges, accepted)


def _by_case(
    cases: Cases, asked: NDArray[np.intp], cells: NDArray[Any], answers: NDArray[Any]
) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """Return which cases keep their cell, and the others' constants. ``asked`` has the cases."""
    size = len(cases.accepted)
    constants = np.full(size, np.nan, answers.dtype)
    constants[asked] = answers
    varies = np.bincount(asked, ~_same(answers, constants[asked]), size) > 0
    kept = cases.accepted & (np.bincount(asked, ~_same(answers, cells), size) == 0)
    if (varies & ~kept).any():
        raise NotColumnwiseError
    kept &= varies.any()  # A constant may equal its cell by chance, as the code 1 does for 1.
    constants[kept] = np.nan
    return kept, constants


def _with_type(outcome: Outcome, reads_labels: bool, is_typed: bool) -> Outcome:
    """Set an outcome's dtype and labels. ``is_typed`` says that it keeps the dtype "category"."""
    if outcome.dtype in NUMBER_TYPES and not (reads_labels and outcome.kept.any()):
        if is_typed:  # A model would read these numbers as categories, but only in some batches.
            raise NotColumnwiseError
        dtype = None if outcome.kept.any() else outcome.dtype
        return replace(outcome, values=outcome.values.astype(np.float64), dtype=dtype)
    labels = _distinct(outcome.values.tolist())
    places = {label: place for place, label in enumerate(labels)}
    values = np.array([places.get(value, np.nan) for value in outcome.values], np.float64)
    return replace(outcome, values=values, labels=labels, dtype=None if is_typed else "object")


def _with_precision(
    outcomes: list[Outcome], prober: _Prober, probes: NDArray[np.intp]
) -> list[Outcome]:
    """Find the filled or capped columns that stay float32. It depends on the release of pandas."""
    if not any(o.kept.any() and not o.passes_all and o.labels is None for o in outcomes):
        return outcomes
    dtypes = prober.ask(probes, "float32").dtypes.tolist()
    return [replace(o, narrow=d == np.float32) for o, d in zip(outcomes, dtypes, strict=True)]


def _distinct(values: Sequence[Any]) -> list[Any]:
    """Return the distinct values that are not missing. Dates and other objects are refused."""
    distinct = list(
        dict.fromkeys(value for value in map(as_python, values) if not is_missing(value))
    )
    if not {type(value) for value in distinct} <= {str, int, float, bool}:
        raise NotColumnwiseError
    return distinct


def _cells_of(series: Any) -> NDArray[Any]:
    if series.dtype.name in NUMBER_TYPES:
        return np.asarray(series, np.float64)
    cells = np.array(series.astype(object), object)
    cells[np.asarray(series.isna())] = np.nan
    return cells


@np.errstate(invalid="ignore")
def _same(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Compare cell by cell. All missing cells are equal."""
    import pandas

    return np.asarray((first == second) | (pandas.isna(first) & pandas.isna(second)), bool)
