"""``earlyvote warm``: compile a model's kernels ahead of its first request."""

import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from earlyvote.compiled.cache import writable_folder
from earlyvote.facts import wanted_columns
from earlyvote.inputs.frames import Column, Frame
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.loading import load
from earlyvote.predictor import Predictor, model_of

_MOST_ROWS, _MOST_CELLS = 1 << 15, 1 << 23


def run(given: Namespace) -> None:
    model, folder = load(given.model, allow_skops=given.allow_skops), writable_folder()
    wanted = wanted_columns(model)
    if not wanted or any(own.kind == "unknown" for own in wanted):
        raise ValueError(
            "This model has steps whose input we cannot make up. To fill the cache, run "
            "`earlyvote predict` on one row, and on some thousands."
        )
    with warnings.catch_warnings(action="ignore"):
        for rows in _made_up_rows(wanted):
            model.decide(rows)
            model.predict_proba(rows)
    if isinstance(model, Predictor):
        model_of(model).engine.warm(model.rule_.boundary)
    print(f"The kernels for {given.model} are in {folder}.")


def _made_up_rows(wanted: Sequence[ColumnSpec]) -> Iterator[Any]:
    """Kernels are chosen by the number of rows and their precision."""
    names = [place if own.name is None else own.name for place, own in enumerate(wanted)]
    for n_rows in (1, max(min(_MOST_ROWS, _MOST_CELLS // len(wanted)), 1)):
        for dtype in (np.float32, np.float64):
            if all(own.kind != "category" for own in wanted):
                yield np.zeros((n_rows, len(wanted)), dtype)
            else:
                yield Frame(
                    [Column(_column(own, n_rows, dtype)) for own in wanted], names, n_rows, "pandas"
                )


def _column(wanted: ColumnSpec, n_rows: int, dtype: type) -> Any:
    if wanted.kind != "category":
        return np.zeros(n_rows, dtype)
    return np.full(n_rows, wanted.values[0] if wanted.values else np.nan, object)
