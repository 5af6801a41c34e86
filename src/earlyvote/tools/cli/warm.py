"""``earlyvote warm``: compile a model's kernels ahead of its first request."""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.explainer import why_not_explained
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.predictor import Predictor, compiled_of, explainer_of, model_of
from earlyvote.support.aliases import RowsLike
from earlyvote.support.jit.background import waiting_for_kernels
from earlyvote.support.jit.cache import check_saved, writable_folder
from earlyvote.tools.cli.streams import open_saved
from earlyvote.tools.facts import columns_or_text, top_k_of

_MOST_ROWS, _MOST_CELLS = 1 << 15, 1 << 23


@waiting_for_kernels()
def run(given: Namespace) -> None:
    model, folder = open_saved(given)[0], writable_folder()
    wanted = columns_or_text(model)
    if not wanted or any(spec.kind == "unknown" and not spec.is_text for spec in wanted):
        raise ValueError(
            "Cannot generate input for this model, because the types of its columns are unknown. "
            "To fill the cache, run `earlyvote predict` on one row, and on a few thousand."
        )
    with warnings.catch_warnings(action="ignore"):
        try:
            _call_every_method(model, wanted, 0.0)
        except ValueError:  # Some steps, such as a logarithm, refuse zero.
            _call_every_method(model, wanted, 1.0)
    if isinstance(model, Predictor):
        rule = model.rule_.boundary if model_of(model).can_stop else None
        compiled_of(model).runner.engine.warm(rule)
    check_saved()
    print(f"The kernels for {given.model} are in {folder}.")


def _call_every_method(model: Any, wanted: Sequence[ColumnSpec], number: float) -> None:
    """Call every method on synthetic rows of each batch size, dtype and container.

    Each of these may choose a different kernel.
    """
    takes_vote = not isinstance(model, Predictor) or model_of(model).gives_one_class
    names = ["predict", "predict_proba", "decision_function", *["decide"] * takes_vote]
    names += ["top_k"] * (top_k_of(model) is not None)
    methods = [getattr(model, name) for name in names if hasattr(model, name)]
    sizes = 1, max(min(_MOST_ROWS, _MOST_CELLS // len(wanted)), 1)
    for n_rows, dtype in itertools.product(sizes, (np.float32, np.float64)):
        for rows in _synthetic_rows(wanted, np.full((n_rows, len(wanted)), number, dtype)):
            for method in methods:
                method(rows)
    request = {spec.name: _first_category(spec, number) for spec in wanted if spec.name is not None}
    if request and isinstance(model, Predictor):
        for method in methods:
            method(request)
    if isinstance(model, Predictor):
        _explain(model, next(_synthetic_rows(wanted, np.full((1, len(wanted)), number))))


def _explain(model: Predictor, row: RowsLike) -> None:
    """Compile the kernels of `explain`, if the model has it. They are the same for all rows."""
    if why_not_explained(model_of(model)) is None and explainer_of(model).has_cover:
        model.explain(row)
        model.explain(row, background=row)


def _first_category(spec: ColumnSpec, otherwise: float) -> Any:
    """Return a column's first category. CatBoost and vectorizers accept any text."""
    takes_any = spec.is_text or spec.known_hashes is not None
    return "any" if takes_any else (*spec.values, otherwise)[0]


def _synthetic_rows(
    wanted: Sequence[ColumnSpec], numbers: NDArray[np.floating]
) -> Iterator[RowsLike]:
    """Yield ``numbers`` in each container, with categorical columns set to their first value."""
    places = [p for p, spec in enumerate(wanted) if spec.kind == "category" or spec.is_text]
    firsts = {place: _first_category(wanted[place], np.nan) for place in places}
    if not firsts:
        yield from (numbers, np.asfortranarray(numbers))
    elif find_spec("pandas") is None:
        cells = numbers.astype(object)
        for place, value in firsts.items():
            cells[:, place] = 0 if wanted[place].typed else value
        yield cells
    else:
        import pandas

        frame = pandas.DataFrame(numbers, columns=[spec.name or p for p, spec in enumerate(wanted)])
        for place, value in firsts.items():
            known = wanted[place].values or None
            frame.isetitem(place, pandas.Categorical([value], known).repeat(len(numbers)))
        yield frame
        texts = [frame.columns[place] for place, value in firsts.items() if isinstance(value, str)]
        for form in [object] + ["string[pyarrow]"] * bool(find_spec("pyarrow")):
            yield frame.astype(dict.fromkeys(texts, form))
