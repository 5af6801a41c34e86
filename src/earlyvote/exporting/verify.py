"""Comparing an exported library with its predictor, on rows that are made from the model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from earlyvote.compiler.explainer import Explainer
from earlyvote.compiler.export.errors import ExportError
from earlyvote.compiler.export.package.explanations import explain
from earlyvote.compiler.export.package.library import Library
from earlyvote.compiler.lower import CompiledModel
from earlyvote.importers.verification.cells import any_numbers, each_in_turn, model_cells
from earlyvote.inputs.cell_types import as_python
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.requests import Requests
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.model.model import Model
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.runtime import outputs

_N_ROWS, _MOST_CELLS, _N_AWKWARD = 400, 1 << 17, 60
_REPEATED_ROWS = 2048  # Enough for the kernels that only large batches use.
_MOST_NODE_VISITS = 1 << 25  # Explaining a row visits every node, once for each value of a leaf.
_AWKWARD = None, np.nan, 0.0, -1.0, 0.5, 1e10, np.inf, "unseen", "", " "
_GUESSED_CATEGORIES = [*range(16), *"abcdefABCDEF"]
Row = list[Any]


def tolerance_for(model: Model) -> float:
    """Return how far libm may take a result from NumPy's, relative to 1 + |result|."""
    scorers = (part.scorer for part in model.walk())
    sums = [own.trees.values for own in scorers if isinstance(own, TreeScorer)]
    return 1e-6 if any(values.dtype == np.float32 for values in sums) else 1e-13


def verify_library(
    library: Library, compiled: CompiledModel, rule: StopRule, explainer: Explainer | None
) -> None:
    """Raise `ExportError` unless every output agrees, for single rows and for batches."""
    inputs, model, methods = compiled.inputs, compiled.model, library.methods()
    names = [spec.name for spec in inputs.request_columns]
    made = _made_rows(compiled, [own["type"] for own in library.columns])

    library.narrows = False  # Lists stand for dicts here, whatever their cells' types.

    def named(rows: Sequence[Row]) -> Sequence[Any]:
        return [dict(zip(names, row, strict=True)) for row in rows] if inputs.has_names else rows

    def ask(method: str, rows: Sequence[Row]) -> Any:
        return methods[method](named(rows))

    def expect(output: outputs.Output[Any], rows: Sequence[Row]) -> Any:
        with np.errstate(all="ignore"):
            return compiled.run_reference(inputs.tabulate(Requests(rows, False)), output, 1)

    # The library may refuse a row that only the reference can answer, but not the reverse.
    rows, refusals = [], []
    for row in made:
        try:
            ask("predict", [row])
        except ValueError as error:
            refusals.append(error)
        else:
            rows.append(row)
    if not rows:
        raise _failure(f"it accepts none of the rows that were made to test it ({refusals[0]})")
    n_copies = -(-min(_REPEATED_ROWS, 4 * _MOST_CELLS // len(names)) // len(rows))
    for method in methods:
        try:
            expected = _expected(method, lambda output: expect(output, rows), compiled, rule)
        except (ValueError, TypeError) as error:
            raise _failure(f"it answers a row that the predictor refuses ({error})") from error
        gives_labels = method == "predict" and model.head.task not in ("regressor", "ranker")
        tolerance = 0.0 if gives_labels or method == "decide" else tolerance_for(model)
        few = [[place] for place in range(0, len(rows), 8)] + [list(range(min(len(rows), 7)))]
        complete = [p for p, row in enumerate(rows) if not any(map(is_missing, row))] or [0]
        for places in (*few, complete * n_copies, list(range(len(rows))) * n_copies):
            found = ask(method, [rows[place] for place in places])
            is_several = method == "decide" or library.description["outputs"][method]["is_list"]
            for own, wanted in zip(found if is_several else [found], expected, strict=True):
                if (place := _first_difference(own, wanted[places], tolerance)) is not None:
                    raise _failure(
                        f"its {method} gives {own[place]} where the predictor gives "
                        f"{wanted[places[place]]}, for the row {rows[places[place]]!r:.300}"
                    )
    if explainer is not None:
        rows = _rows_to_explain(rows, model)
        values = expect(explainer.by_cover.output, rows)[0]
        _compare_values(lambda part: explain(library, named(part)).values, rows, values)


def _rows_to_explain(rows: list[Row], model: Model) -> list[Row]:
    """Return rows of every kind: all of them for a small model, and a few for a large one."""
    assert isinstance(model.scorer, TreeScorer)
    n_visits = len(model.scorer.trees.feature) * model.scorer.trees.width
    return rows[:: -(-len(rows) // max(_MOST_NODE_VISITS // n_visits, 4))]


def _compare_values(ask: Callable[[list[Row]], Any], rows: list[Row], expected: Any) -> None:
    """The library runs the predictor's kernels, so its SHAP values must agree to the last bit."""
    for part in (slice(1), slice(None), slice(-1, None)):
        found = np.reshape(ask(rows[part]), expected[part].shape)
        if len(wrong := np.argwhere(found != expected[part])):
            place = tuple(wrong[0])
            raise _failure(
                f"its explain gives {found[place]} where the predictor gives "
                f"{expected[part][place]}, for the row {rows[part][place[0]]!r:.300}"
            )


def _expected(
    method: str, run: Callable[[outputs.Output[Any]], Any], compiled: CompiledModel, rule: StopRule
) -> list[Any]:
    """Return the arrays that the predictor gives for a method."""
    if method == "decide":
        decision = run(outputs.votes(rule))
        return [decision.labels, decision.n_members]
    model = compiled.model
    found = run(
        outputs.predictions(model, rule) if method == "predict" else outputs.response(model, method)
    )
    return (
        found
        if isinstance(found, list)
        else [found.toarray() if hasattr(found, "toarray") else found]
    )


def _first_difference(found: list[Any], expected: Any, tolerance: float) -> int | None:
    if not tolerance or expected.dtype.kind != "f":
        agree = np.array(found, object) == expected.astype(object)
    else:
        agree = np.isclose(found, expected, tolerance, tolerance, equal_nan=True)
    by_row = agree.reshape(len(expected), -1).all(axis=1)
    return None if by_row.all() else int(by_row.argmin())


def _failure(what: str) -> ExportError:
    return ExportError(
        f"The library was not exported, because {what}. Use save and load, which need Python."
    )


def _made_rows(compiled: CompiledModel, types: list[str]) -> list[Row]:
    """Return rows that follow the trees' paths, then plain rows, then rows with an awkward cell."""
    specs, random = compiled.inputs.request_columns, np.random.default_rng(0)
    n_rows = max(min(_N_ROWS, _MOST_CELLS // len(specs)), 8)
    cells = model_cells(compiled.model, n_rows, random)
    columns = [
        _column(spec, types[p], cells.get(p), n_rows, random) for p, spec in enumerate(specs)
    ]
    rows = [list(row) for row in zip(*columns, strict=True)]
    plain = [
        [
            float(random.integers(1, 12)) if kind == "number" else next(own, None)
            for kind, own in zip(types, (_present(c, start) for c in columns), strict=True)
        ]
        for start in range(n_rows // 8)
    ]
    awkward = [list(plain[place % len(plain)]) for place in range(min(_N_AWKWARD, n_rows))]
    for place, row in enumerate(awkward):
        row[random.integers(len(row))] = _AWKWARD[place % len(_AWKWARD)]
    return rows + plain + awkward


def _present(cells: list[Any], start: int) -> Any:
    return (cell for cell in cells[start:] if not is_missing(cell))


def _column(spec: ColumnSpec, kind: str, values: Any, n_rows: int, random: Generator) -> list[Any]:
    is_formatted = values is not None and any(isinstance(cell, str) for cell in values)
    if kind == "date" and not is_formatted:
        times = np.datetime64("2015-01-01") + random.integers(4 * 10**8, size=n_rows).astype(
            "m8[s]"
        )
        return [
            str(time)[:10] if p % 3 == 0 else f"{time}{'Z' * (p % 3 - 1)}".replace("T", " ")
            for p, time in enumerate(times)
        ]
    if values is None or values.dtype != object:
        known = spec.values or _GUESSED_CATEGORIES * (kind == "category")
        values = each_in_turn(known, n_rows, random) if known else values
    values = any_numbers(n_rows, random) if values is None else values
    blank = None if spec.knows_none else np.nan
    return [blank if is_missing(cell) else as_python(cell) for cell in values.tolist()]
