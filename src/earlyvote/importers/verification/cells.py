"""Making input values that exercise a model, from the model's own parameters.

The scorer proposes values for its columns. Then each step, from the last to the first, works out an
input that would produce those values.
"""

import datetime
import itertools
from collections.abc import Sequence
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from earlyvote.importers.verification.made_texts import made_texts
from earlyvote.importers.verification.tree_paths import along_paths
from earlyvote.inputs.dates import DateReader
from earlyvote.model.model import Model, Scorer
from earlyvote.model.scorers.ensembles import Combination, SideBySide
from earlyvote.model.scorers.linear import LinearScorer
from earlyvote.model.scorers.neighbours import NeighbourScorer
from earlyvote.model.scorers.networks import NetworkScorer
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import Step
from earlyvote.model.steps.cases import ByCase
from earlyvote.model.steps.compose import ByColumn
from earlyvote.model.steps.encoders import Lookup, OneHot
from earlyvote.model.steps.expressions import Expressions
from earlyvote.model.steps.foreign import Foreign
from earlyvote.model.steps.linear import RowSum
from earlyvote.model.steps.missing import Flags, Impute
from earlyvote.model.steps.nodes import CELL_READERS, Node
from earlyvote.model.steps.numeric import Binarise, Bins, Elementwise, Power, Quantiles, Scale
from earlyvote.model.steps.polynomial import Polynomial
from earlyvote.model.steps.text import CountTerms, TfIdf

Cells: TypeAlias = dict[int, NDArray[Any]]
"""For some columns, (n_rows,) values: floats, or objects for categories. NaN is missing."""

_MISSING_SHARE = 0.1
_MOST_FILLED_COLUMNS = 256
_MOST_LINEAR_COLUMNS = 4096
_INVERSES = {"subtract": np.add, "add": np.subtract, "divide": np.multiply, "multiply": np.divide}


def model_cells(model: Model, n_rows: int, random: Generator) -> Cells:
    return input_cells(model.steps, _scorer_cells(model.scorer, n_rows, random), n_rows, random)


def input_cells(steps: Sequence[Step], later: Cells, n_rows: int, random: Generator) -> Cells:
    """Return input for the steps, chosen so that their output is close to ``later``."""
    for step in reversed(steps):
        later = _step_cells(step, later, n_rows, random)
    return later


def any_numbers(n_rows: int, random: Generator) -> NDArray[np.float64]:
    """Return numbers of many magnitudes, including zeros and other whole numbers."""
    numbers = random.normal(size=n_rows) * 10.0 ** random.choice([-1, 0, 0, 1, 3], n_rows)
    return np.asarray(np.where(random.random(n_rows) < 0.2, numbers.round(), numbers))


def each_in_turn(values: Sequence[Any], n_rows: int, random: Generator) -> NDArray[np.object_]:
    """Return (n_rows,) shuffled values that include each one, if there are enough rows."""
    places = np.resize(random.permutation(len(values)), n_rows)
    return np.fromiter((values[place] for place in random.permutation(places)), object, n_rows)


@singledispatch
def _scorer_cells(scorer: Scorer, n_rows: int, random: Generator) -> Cells:
    return {}


@_scorer_cells.register
def _for_trees(scorer: TreeScorer, n_rows: int, random: Generator) -> Cells:
    schema = scorer.schema
    columns, table = along_paths(scorer.trees, n_rows, random)
    if zero := schema.conventions.dense_zero:  # After some steps, LightGBM misreads this value.
        table[np.isclose(table, -zero, rtol=1e-6, atol=0)] = -2 * zero
    # Most rows get no missing value, since one would take the row off its path.
    gaps = (random.random(table.shape) < 0.4) & (random.random((n_rows, 1)) < 2 * _MISSING_SHARE)
    if len(schema.missing_columns):
        is_marked = gaps & schema.has_missing_range[columns] & (random.random(table.shape) < 0.5)
        table[is_marked], gaps = np.mean(schema.missing_range), gaps & ~is_marked
    if schema.conventions.allow_nan:
        table[gaps] = np.nan
    cells: Cells = dict(zip(columns.tolist(), table.T, strict=True))
    for column, values in schema.categories.items():
        if values is not None and len(values):
            named, codes = each_in_turn(values, n_rows, random), cells.get(column, np.zeros(n_rows))
            # The first half of the rows keep their paths. The others cover more of the categories.
            for row, code in enumerate(codes[: n_rows // 2].tolist()):
                if code != code or 0 <= code < len(values):
                    named[row] = np.nan if code != code else values[int(code)]
            cells[column] = named
    return cells


@_scorer_cells.register
def _for_parts(scorer: Combination | SideBySide, n_rows: int, random: Generator) -> Cells:
    """Divide the rows among the first few parts."""
    first, *others = (model_cells(part, n_rows, random) for part in scorer.children[:3])
    for place, other in enumerate(others, 1):
        rows = slice(place, None, len(others) + 1)
        for column, values in other.items():
            own = first.setdefault(column, values)
            if own.dtype == values.dtype == np.float64:  # Parts may know different categories.
                own[rows] = values[rows]
    return first


@_scorer_cells.register
def _for_linear(scorer: LinearScorer, n_rows: int, random: Generator) -> Cells:
    """Keep the sums small, since a link function hides differences between large ones."""
    sizes = np.abs(scorer.weights).max(axis=1)
    used = np.flatnonzero(sizes)
    columns = np.sort(random.permutation(used)[:_MOST_LINEAR_COLUMNS]) if len(used) else [0]
    scales = 2 / np.sqrt(len(columns)) / sizes[columns].clip(1e-3, None)
    table = random.normal(size=(len(columns), n_rows)) * scales[:, None]
    return dict(zip(map(int, columns), table, strict=True))


@_scorer_cells.register
def _for_networks(scorer: NetworkScorer, n_rows: int, random: Generator) -> Cells:
    networks = scorer.networks
    inputs = random.normal(size=(n_rows, networks.features.shape[1]))
    if networks.means.size:
        inputs = inputs * networks.scales[0] + networks.means[0]
    return dict(zip(networks.features[0].tolist(), inputs.T, strict=True))


@_scorer_cells.register
def _for_neighbours(scorer: NeighbourScorer, n_rows: int, random: Generator) -> Cells:
    """Rows between two training rows often have neighbours of several classes."""
    stored = scorer.fitted.X
    first, second = stored[random.integers(len(stored), size=(2, n_rows))].astype(np.float64)
    return dict(enumerate((first + random.random(first.shape) * (second - first)).T))


@singledispatch
def _step_cells(step: Step, later: Cells, n_rows: int, random: Generator) -> Cells:
    """By default, pass each output column's values back to the input column that it comes from."""
    sources = ((step.source(column), values) for column, values in later.items())
    return {source: values for source, values in sources if source is not None}


@_step_cells.register
def _for_branches(step: ByColumn, later: Cells, n_rows: int, random: Generator) -> Cells:
    cells: Cells = {}
    first = 0
    for branch in step.branches:
        own = {c - first: v for c, v in later.items() if first <= c < first + branch.width}
        for column, values in input_cells(branch.steps, own, n_rows, random).items():
            place = int(branch.places[column])
            if place not in cells or values.dtype == object:  # An encoder needs its categories.
                cells[place] = values
        first += branch.width
    return cells


def _numbers_in(later: Cells, step: Step, n_rows: int, random: Generator) -> NDArray[np.float64]:
    """Return (n_rows, n_columns) for a numeric step: ``later``, with random numbers in the gaps."""
    table = any_numbers(n_rows * step.width, random).reshape(n_rows, step.width)
    for column, values in later.items():
        if values.dtype != object:
            table[:, column] = values
    return table


@_step_cells.register
def _for_scale(step: Scale, later: Cells, n_rows: int, random: Generator) -> Cells:
    if step.width > len(later) > 0 and step.sparse != "refused":  # It may have a million columns.
        columns = sorted(column for column, values in later.items() if values.dtype != object)
        table = np.array([later[column] for column in columns]).reshape(-1, n_rows).T
    else:
        columns, table = list(range(step.width)), _numbers_in(later, step, n_rows, random)
    for name, operand in reversed(list(zip(step.operations, step.operands, strict=True))):
        table = _INVERSES[name](table, operand[columns])
    return dict(zip(columns, table.T, strict=True))


@_step_cells.register
def _for_function(step: Power | Elementwise, later: Cells, n_rows: int, random: Generator) -> Cells:
    """Most functions take positive numbers of a moderate size."""
    table = _numbers_in(later, step, n_rows, random).clip(-30, 30)
    if not (isinstance(step, Power) and step.method.startswith("yeo-johnson")):
        table = np.abs(table) + 0.01
    return dict(enumerate(table.T))


@_step_cells.register
def _for_bins(step: Bins, later: Cells, n_rows: int, random: Generator) -> Cells:
    cells: Cells = {}
    for column, edges in enumerate(step.edges):
        on_edges = random.choice(edges, n_rows) if len(edges) else any_numbers(n_rows, random)
        cells[column] = np.nextafter(on_edges, on_edges + random.integers(-1, 2, n_rows))
    return cells


def _some_columns(step: Step, random: Generator) -> list[int]:
    """Return all the input columns, or a sample if the input is wide, and so probably sparse."""
    n_columns = step.schema.n_columns
    return sorted(random.choice(n_columns, min(n_columns, _MOST_FILLED_COLUMNS), False).tolist())


@_step_cells.register
def _for_products(step: RowSum | Polynomial, later: Cells, n_rows: int, random: Generator) -> Cells:
    """These steps cannot be inverted, and refuse missing values."""
    return {column: any_numbers(n_rows, random) for column in _some_columns(step, random)}


@_step_cells.register
def _for_threshold(step: Binarise, later: Cells, n_rows: int, random: Generator) -> Cells:
    near = np.nextafter(step.threshold, [-np.inf, step.threshold, np.inf])
    values = [*near, step.threshold - 1, step.threshold + 1]
    return {
        column: random.choice(values, n_rows) for column in later or _some_columns(step, random)
    }


@_step_cells.register
def _for_quantiles(step: Quantiles, later: Cells, n_rows: int, random: Generator) -> Cells:
    """Put values on quantiles, between them and beyond them. Missing values stay missing."""
    cells: Cells = {}
    for column in later or _some_columns(step, random):
        known = step.quantiles[column]
        first, second = random.choice([*known, known[0] - 1, known[-1] + 1], (2, n_rows))
        values = first + (second - first) * random.random(n_rows) * random.integers(2, size=n_rows)
        values[:2] = known[0], known[-1]
        if column in later:
            values[later[column] != later[column]] = np.nan
        cells[column] = values
    return cells


@_step_cells.register
def _for_gaps(step: Impute | Flags, later: Cells, n_rows: int, random: Generator) -> Cells:
    fills = dict(zip(step.kept.tolist(), step.fills, strict=True)) if type(step) is Impute else {}
    cells = {place: later[column] for column, place in enumerate(fills) if column in later}
    missing = np.nan if step.any_null else step.missing
    for place in sorted({*fills, *step.flagged.tolist()}):
        if (values := cells.get(place)) is None:
            is_text = isinstance(fills.get(place), str)
            values = np.full(n_rows, fills[place], object) if is_text else None
            values = any_numbers(n_rows, random) if values is None else values
        values = values.astype(values.dtype if isinstance(missing, int | float) else object)
        # An imputer may refuse NaN if its missing value is something else.
        values[(random.random(n_rows) < _MISSING_SHARE) | (values != values)] = missing
        cells[place] = values
    return cells


@_step_cells.register
def _for_encoder(step: Lookup | OneHot, later: Cells, n_rows: int, random: Generator) -> Cells:
    cells: Cells = {}
    for column, known in enumerate(step.categories):
        takes_nan, _, takes_unknown = step.allowed[column]
        is_text = all(isinstance(value, str) for value in known)
        others = [np.nan] * int(takes_nan) + ["(unknown)"] * int(takes_unknown and is_text)
        cells[column] = each_in_turn([*known, *others] or [None], n_rows, random)
    return cells


@_step_cells.register
def _for_expressions(step: Expressions, later: Cells, n_rows: int, random: Generator) -> Cells:
    """Pass ``later`` back, but make dates and text for the columns that are read as those."""
    cells = _step_cells.dispatch(Step)(step, later, n_rows, random)
    for node in step.nodes:
        if node.op in CELL_READERS:
            values = _spelled_cells(node, cells.get(node.values[0]), n_rows, random)
            values[random.random(n_rows) < _MISSING_SHARE] = np.nan
            cells[node.values[0]] = values
    return cells


@_step_cells.register
def _for_foreign(step: Foreign, later: Cells, n_rows: int, random: Generator) -> Cells:
    """If a skrub column of dates refused its cells, the columns beside it would go unverified."""
    if step.schema.owner != "ToDatetime":
        return _step_cells.dispatch(Step)(step, later, n_rows, random)
    reader = Node("date", values=(0, *DateReader()))
    return {0: _spelled_cells(reader, None, n_rows, random)}


def _spelled_cells(
    node: Node, later: NDArray[Any] | None, n_rows: int, random: Generator
) -> NDArray[Any]:
    """Return (n_rows,) objects for one of `CELL_READERS`. Some are text that means missing."""
    cells: list[Any]
    if node.op == "date":
        _, form, zones, coerces = node.values
        zone = datetime.UTC if zones == "required" or "%z" in (form or "") else None
        start, nulls = datetime.datetime(1970, 1, 1, tzinfo=zone), ["?"] * bool(coerces and form)
        counts = random.integers(-(10**11), 2 * 10**12, n_rows).tolist()
        times = [start + datetime.timedelta(milliseconds=count) for count in counts]
        cells = [time.strftime(form) for time in times] if form else times
    elif node.op == "parse":
        numbers = any_numbers(n_rows, random) if later is None or later.dtype == object else later
        cells, nulls = list(map(repr, numbers.tolist())), list(node.values[4:])
    else:
        has_labels = later is not None and later.dtype == object
        cells = list(later if has_labels else each_in_turn("abc", n_rows, random))  # type: ignore[arg-type]
        nulls = [*node.values[3:], " "] if node.values[3:] else []
    values = np.fromiter(cells, object, n_rows)
    if nulls:
        is_null = random.random(n_rows) < _MISSING_SHARE
        values[is_null] = each_in_turn(nulls, n_rows, random)[is_null]
    return values


@_step_cells.register
def _for_terms(step: CountTerms, later: Cells, n_rows: int, random: Generator) -> Cells:
    return {0: made_texts(step, sorted(later), n_rows, random)}


@_step_cells.register
def _for_counts(step: TfIdf, later: Cells, n_rows: int, random: Generator) -> Cells:
    columns = later or range(min(step.width, _MOST_LINEAR_COLUMNS))
    counts = random.geometric(0.5, (len(columns), n_rows)).astype(np.float64)
    return dict(zip(columns, counts, strict=True))


@_step_cells.register
def _for_cases(step: ByCase, later: Cells, n_rows: int, random: Generator) -> Cells:
    """Cover the accepted cases. A column that is passed on keeps most of its ``later`` values."""
    passed = {
        o.source: later[c] for c, o in enumerate(step.outcomes) if c in later and o.kept.any()
    }
    labels = {outcome.source: outcome.labels for outcome in step.outcomes if outcome.labels}
    changed = {outcome.source for outcome in step.outcomes if not outcome.passes_all}
    cells = dict(passed)
    for column in changed:
        cases, own = step.cases[column], passed.get(column)
        if cases.categories:
            is_text = all(isinstance(value, str) for value in cases.categories)
            others = ["(unknown)"] * int(cases.accepted[-2] and is_text)
            values = [*itertools.compress(cases.categories, cases.accepted), *others]
            own = each_in_turn(values, n_rows, random)
        elif cases.edges is not None:
            numbers = any_numbers(n_rows, random) if own is None or own.dtype == object else own
            edges = cases.edges[abs(cases.edges) < 1e30]
            if len(edges):
                near = random.choice(edges, n_rows) + random.choice([-0.1, 0, 0, 0.1], n_rows)
                numbers = np.where(
                    random.random(n_rows) < (0.8 if own is None else 0.2), near, numbers
                )
            if own is None or own.dtype != object:
                is_accepted = cases.accepted[cases.of_numbers(numbers)]
                own = np.resize(numbers[is_accepted], n_rows) if not is_accepted.all() else numbers
        elif own is None:
            has_labels = column in labels
            own = each_in_turn(labels[column], n_rows, random) if has_labels else None
        if own is not None:
            is_gap = (random.random(n_rows) < _MISSING_SHARE) & cases.accepted[-1]
            cells[column] = np.where(is_gap, np.nan, own)
    return cells
