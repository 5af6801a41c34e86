"""Export drawn models, and compare each library with its predictor on drawn rows.

python -m tests.differential.exports 100000 2000

A library may refuse a model or a row, but whatever it answers must be the predictor's answer.
"""

import contextlib
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from earlyvote.compiler.explainer import why_not_explained
from earlyvote.compiler.export.errors import ExportError
from earlyvote.exporting.verify import tolerance_for
from earlyvote.predictor import explainer_of, model_of
from tests.differential import texts
from tests.differential.cases import CASES_PER_MODEL, draw_model
from tests.differential.columns import draw_new_rows
from tests.differential.models import libraries_raise
from tests.differential.outcomes import make_predictors
from tests.exporting.helpers import exported

METHODS = "predict", "predict_proba", "decision_function", "score_samples", "decide"


def check_model(model_seed, folder):
    """Return how the model fared, and the number of rows compared. Raise for a wrong answer."""
    fitted = draw_model(model_seed)
    if isinstance(fast := make_predictors(fitted)["predictor"], Exception):
        return "not accelerated", 0
    explain = why_not_explained(model_of(fast)) is None and explainer_of(fast).has_cover
    try:
        package = exported(fast, folder / f"model{model_seed}", explain=explain)
    except ExportError as error:
        if "cannot be exported, because of" not in str(error):
            raise
        return re.sub(r"\(.*\)|'.*?'|\. [A-Z].*", "", str(error).partition("because of ")[2]), 0

    rows = _draw_rows(Random(f"export {model_seed}"), fitted, package)
    taken = []
    for row in rows:
        try:
            package.predict([row])
            taken.append(row)
        except ValueError as error:  # Without smoothing, an unseen hash has an infinite weight.
            if fitted.shape == "text" and "too extreme a weight" not in str(error):
                raise
    batches = [[row] for row in taken] + [taken] * bool(taken)
    if taken and isinstance(taken[0], dict):
        with contextlib.suppress(pa.ArrowException, OverflowError, ValueError):
            table = pa.Table.from_pylist(taken)
            package.predict(table), fast.predict(table)
            coded = [
                own.dictionary_encode() if own.type == pa.string() else own for own in table.columns
            ]
            batches.append(table)
            # Encoded text must give the same answers, though the predictor may read it otherwise.
            same = package.predict(pa.table(coded, table.column_names))
            np.testing.assert_array_equal(same, package.predict(table))
    tolerance = tolerance_for(model_of(fast))
    for batch in batches:
        if type(batch) is list and type(batch[0]) is list:
            try:  # Whether lists are taken depends on the dtype that they would have together.
                package.predict(batch), fast.predict(batch)
            except (ValueError, TypeError, pl.exceptions.PolarsError):
                continue
        for method in (name for name in METHODS if hasattr(package, name)):
            found, expected = (getattr(own, method)(batch) for own in (package, fast))
            _compare(found, expected, method, tolerance, f"{method} of {batch!r:.500}")
        if explain:
            found, expected = (own.explain(batch).values for own in (package, fast))
            np.testing.assert_array_equal(found, expected, f"explain of {batch!r:.500}")
    return "exported", len(taken)


def _draw_rows(random, fitted, package):
    if fitted.shape == "text" and fitted.container == "pandas":
        return texts.draw_frame(random, 40).to_dict("records")
    if fitted.shape == "text":
        return texts.draw_texts(random, 40)
    columns = draw_new_rows(random, fitted.columns, 40)
    rows = zip(*(column.objects([None, np.nan]) for column in columns), strict=True)
    if package.columns[0]["name"] is None:
        return list(map(list, rows))
    names = [str(column.name) for column in columns]
    return [dict(zip(names, row, strict=True)) for row in rows]


def _compare(found, expected, method, tolerance, about):
    if method == "decide":
        expected = [expected.labels, expected.n_members]
    elif not isinstance(expected, list):
        found, expected = [found], [expected.toarray() if hasattr(expected, "nnz") else expected]
    for own, wanted in zip(found, expected, strict=True):
        assert np.shape(own) == wanted.shape, about
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(own, wanted, tolerance, tolerance, err_msg=about)
        else:
            assert (
                pd.DataFrame(own).to_numpy().tolist() == pd.DataFrame(wanted).to_numpy().tolist()
            ), about


def main(first_seed, n_cases):
    fates, n_rows = Counter(), 0
    for seed in range(first_seed, first_seed + n_cases, CASES_PER_MODEL):
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(action="ignore"),
            libraries_raise(),
        ):
            try:
                fate, n_compared = check_model(seed // CASES_PER_MODEL, Path(folder))
            except (AssertionError, ValueError, TypeError) as error:
                print(f"seed {seed}: {type(error).__name__}: {error!s:.900}", flush=True)
                fate, n_compared = "WRONG", 0
        fates[fate] += 1
        n_rows += n_compared
    for fate, count in fates.most_common():
        print(f"{count:6}  {fate}")
    print(f"{n_rows} rows were compared.")
    return int("WRONG" in fates or n_rows == 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
