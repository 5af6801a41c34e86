"""``earlyvote warm``: compile a model's kernels ahead of its first request."""

import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from earlyvote.aliases import RowsLike
from earlyvote.compiled.cache import check_saved, writable_folder
from earlyvote.facts import wanted_columns
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.loading import load
from earlyvote.predictor import Predictor, model_of

_MOST_ROWS, _MOST_CELLS = 1 << 15, 1 << 23


def run(given: Namespace) -> None:
    model, folder = load(given.model, allow_skops=given.allow_skops), writable_folder()
    wanted = wanted_columns(model)
    if not wanted or any(spec.kind == "unknown" for spec in wanted):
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
    check_saved()
    print(f"The kernels for {given.model} are in {folder}.")


def _made_up_rows(wanted: Sequence[ColumnSpec]) -> Iterator[RowsLike]:
    """Kernels are chosen by the number of rows and their precision."""
    for n_rows in (1, max(min(_MOST_ROWS, _MOST_CELLS // len(wanted)), 1)):
        for dtype in (np.float32, np.float64):
            yield _make_up(wanted, np.zeros((n_rows, len(wanted)), dtype))


def _make_up(wanted: Sequence[ColumnSpec], zeros: NDArray[np.floating]) -> RowsLike:
    """Put each column of categories' first one in the place of its zeros."""
    firsts = {
        p: (*spec.values, np.nan)[0] for p, spec in enumerate(wanted) if spec.kind == "category"
    }
    if not firsts:
        return zeros
    if find_spec("pandas") is None:
        cells = zeros.astype(object)
        for place, value in firsts.items():
            cells[:, place] = 0 if wanted[place].typed else value
        return cells
    import pandas

    frame = pandas.DataFrame(zeros, columns=[spec.name or p for p, spec in enumerate(wanted)])
    for place, value in firsts.items():
        known = wanted[place].values or None
        frame.isetitem(place, pandas.Categorical([value], known).repeat(len(zeros)))
    return frame  # type: ignore[no-any-return]
