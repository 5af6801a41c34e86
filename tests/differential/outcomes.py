"""Asking the original and earlyvote the same thing, and judging the answers."""

import contextlib
import copy
import datetime
import dis
import inspect
import itertools
import pickle
import re
import tempfile
import traceback
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import xgboost
from scipy import sparse
from sklearn.base import is_classifier

import earlyvote
from tests import helpers
from tests.differential.cases import (
    CASES_PER_MODEL,
    FIRST_EXTENDED,
    FIRST_LINEAR_OR_TEXT,
    FIRST_MORE_STEPS,
    FIRST_NUMBERS,
    draw_case,
    draw_model,
)
from tests.differential.clean import (
    SPARSE_NAN_GOES_RIGHT,
    NoAnswerError,
    clean_form,
    lightgbm_reads_as_dense,
)
from tests.differential.models import libraries_raise
from tests.differential.more_steps import for_first_step
from tests.differential.number_questions import METHODS, Question, first_difference, questions_for

RIGHT, REFUSED, WRONG, CRASHED, BOTH_RAISE, ONLY_ORIGINAL_RAISES = "=rWC.a"
MEANINGS = {
    RIGHT: "right",
    REFUSED: "refused by name",
    WRONG: "wrong",
    CRASHED: "crashed",
    BOTH_RAISE: "both raise",
    ONLY_ORIGINAL_RAISES: "only the original raises",
}
PACKAGE = Path(earlyvote.__file__).parent
_TAKES_EXAMPLE = "example" in inspect.signature(earlyvote.accelerate).parameters  # Not of old.
_NONLINEAR = re.compile("Binarizer|Normalizer|PolynomialFeatures|QuantileTransformer")
_ROW_SUMS = re.compile("Normalizer|PCA|TruncatedSVD")
_DAY = datetime.datetime(2020, 1, 1)
_DATES_HASH_APART = hash(_DAY) != hash(np.datetime64(_DAY))  # Before NumPy 2.2.


class Check(NamedTuple):
    """One form of the predictor on one input."""

    who: str
    how: str
    verdict: str
    kind: str = ""
    """What groups it with others of the same cause."""
    detail: str = ""


@dataclass
class Outcome:
    seed: int
    fingerprint: str
    description: str
    checks: list

    @property
    def verdicts(self):
        return "".join(check.verdict for check in self.checks)

    def first(self, *verdicts):
        return next((check for check in self.checks if check.verdict in verdicts), None)

    def new_refusals(self, records):
        """Give the checks that refuse what the recorded checkout answered rightly."""
        before = records.get((self.seed, self.fingerprint), "")
        pairs = zip(self.checks, before, strict=False)
        return [check for check, old in pairs if (old, check.verdict) == (RIGHT, REFUSED)]

    def to_record(self):
        return f"{self.seed} {self.fingerprint} {self.verdicts}\n"


def read_records(path):
    lines = map(str.split, Path(path).read_text().splitlines())
    return {(int(seed), fingerprint): verdicts for seed, fingerprint, verdicts in lines}


def run(seeds):
    """Yield the outcome of each seed."""
    for model_seed, own in itertools.groupby(seeds, lambda seed: seed // CASES_PER_MODEL):
        with warnings.catch_warnings(action="ignore"), libraries_raise():
            fitted = draw_model(model_seed)
            predictors = make_predictors(fitted)
            outcomes = [_run_case(seed, fitted, predictors) for seed in own]
        yield from outcomes


def make_predictors(fitted):
    """Give the predictor, its pickle and its saved file. One that cannot be made is its error."""
    with tempfile.TemporaryDirectory() as folder:
        fast = _attempt(_accelerate, fitted, Path(folder))
        if isinstance(fast, Exception):
            return dict.fromkeys(["predictor", "pickle", "file"], fast)
        return {
            "predictor": fast,
            "pickle": _attempt(lambda: pickle.loads(pickle.dumps(fast))),
            "file": _attempt(_save_and_load, fast, Path(folder, "model.ev")),
        }


def _accelerate(fitted, folder):
    options = {"n_jobs": 1}
    if is_classifier(fitted.estimator):
        options["confidence"] = 1.0
    # XGBoost may have lost some names. The others are also verified on their training rows.
    wants_example = fitted.library.startswith("XGBoost") or len(fitted.description) % 2
    if wants_example and _TAKES_EXAMPLE:
        with contextlib.suppress(ValueError):  # We refuse some training rows, such as "7" for 7.
            return _convert(fitted, folder, options | {"example": copy.deepcopy(fitted.X)})
    return _convert(fitted, folder, options)


def _convert(fitted, folder, options):
    original = fitted.original
    if fitted.form == "estimator":
        return earlyvote.accelerate(original, **options)
    if fitted.form == "booster":
        return earlyvote.accelerate(original.booster, **options, **original.options)
    original.save(path := folder / "model.json")  # Only XGBoost goes by the suffix.
    return earlyvote.accelerate(path, **options, **original.options)


def _save_and_load(fast, path):
    fast.save(path)
    return earlyvote.load(path, n_jobs=1)


def _run_case(seed, fitted, predictors):
    case, checks = draw_case(seed, fitted), []
    inputs = [("batch", case.batch), *((f"row {i}", row) for i, row in enumerate(case.single_rows))]
    for place, (how, X) in enumerate(inputs):
        questions, differ = _choose_questions(seed, fitted, how == "batch")
        theirs = case.stand_ins[place] if case.stand_ins else X
        if seed >= FIRST_MORE_STEPS:
            theirs = for_first_step(theirs, X, fitted, predictors["predictor"])
        with _only_in_place(seed >= FIRST_NUMBERS and fitted.library == "XGBoost dart"):
            if fitted.shape != "text":
                theirs = _is_read_otherwise(seed, fitted, X) or _attempt(
                    clean_form, theirs, case.parts[place], fitted
                )
            expected = _ask_original(fitted, theirs, questions)
        for who, predictor in predictors.items():
            got = _ask(predictor, X, [q.ours for q in questions])
            verdict, kind, detail = judge(expected, got, differ)
            if verdict == WRONG and _sums_in_float32(fitted):
                widened = _ask_original(_with_float64_weights(fitted), theirs, questions)
                verdict = RIGHT if judge(widened, got, differ)[0] == RIGHT else WRONG
            if verdict == WRONG:
                kind = f"{who}: {fitted.library.split()[0]}, {fitted.shape}, {case.container}"
            checks.append(Check(who, how, verdict, kind, detail))
        if how == "batch" and checks[0].verdict == RIGHT:
            with _only_in_place(seed >= FIRST_NUMBERS and fitted.library == "XGBoost dart"):
                audited = _ask_as_an_audit(fitted, predictors["predictor"], X, questions)
            if isinstance(audited, Exception):
                checks[0] = Check("the audit", how, CRASHED, "no clean form", f"{audited!r:.400}")
            elif difference := audited and differ(audited, expected):
                kind = f"audit: {fitted.library.split()[0]}, {fitted.shape}, {case.container}"
                checks[0] = Check("the audit's original", how, WRONG, kind, difference)
    return Outcome(seed, case.fingerprint, case.description, checks)


def _ask_as_an_audit(fitted, predictor, X, questions):
    """Give the original's answers on the product's own clean form, or None if it raises.

    Give the error if the product has no such form.
    """
    if isinstance(cleaned := _attempt(lambda X: helpers.clean_form(predictor, X), X), Exception):
        return cleaned
    # No form of the rows decides what a pipeline's steps hand on.
    is_bare = fitted.shape in ("no pipeline", "own categories") and not fitted.is_wrapped
    with contextlib.nullcontext() if is_bare else lightgbm_reads_as_dense():
        answers = _ask(fitted.original, cleaned, [q.theirs for q in questions])
    return None if isinstance(answers, Exception) else answers


def _choose_questions(seed, fitted, is_batch):
    """Give the questions, and a function that says how two lists of answers to them differ."""
    if seed >= FIRST_LINEAR_OR_TEXT:
        methods = [name for name in METHODS[:3] if hasattr(fitted.original, name)]
        if fitted.library.startswith("linear"):
            return list(map(Question.of_method, methods)), partial(
                sums_differ, 1e-4 if _sums_in_float32(fitted) else 1e-9
            )
    elif seed >= FIRST_NUMBERS:
        questions = questions_for(fitted, is_batch)
        return questions, partial(first_difference, questions)
    methods = ["predict", "predict_proba"][: 1 + is_batch]
    if is_batch and seed >= FIRST_EXTENDED and hasattr(fitted.original, "decision_function"):
        methods.append("decision_function")
    tolerance = 1e-5 if fitted.library.startswith("XGBoost") else 1e-9  # It sums in float32.
    return list(map(Question.of_method, methods)), partial(classes_differ, tolerance)


def _only_in_place(is_dart):
    error = ValueError("dart rounds otherwise on rows that it must copy into a DMatrix.")
    patch = mock.patch.object(xgboost.Booster, "predict", side_effect=error)
    return patch if is_dart else contextlib.nullcontext()


def _ask_original(fitted, X, questions):
    if isinstance(X, Exception) and not isinstance(X, NoAnswerError):
        raise X
    if isinstance(X, Exception):
        return X
    with lightgbm_reads_as_dense():
        return _has_no_answer(fitted, X) or _ask(fitted.original, X, [q.theirs for q in questions])


def _has_no_answer(fitted, X):
    """Give an error where the original misreads what its own steps hand on."""
    if _DATES_HASH_APART and fitted.shape == "encoder" and _holds_python_dates(X):
        return ValueError("The encoder takes each of Python's dates for an unknown one.")
    if sparse.issparse(X) and _NONLINEAR.search(repr(fitted.estimator.get_params().values())):
        tidy = X.tocoo(copy=True)
        tidy.sum_duplicates()
        if tidy.nnz < X.nnz:
            return ValueError("These steps treat each of a cell's repeated entries by itself.")
    steps = repr(fitted.estimator.get_params().values())
    if (
        sparse.issparse(X)
        and X.format == "csr"
        and "Polynomial" in steps
        and not X.has_sorted_indices
    ):
        return ValueError("PolynomialFeatures misreads entries that are out of order.")
    is_odd_float = isinstance(X, np.ndarray) and X.dtype in (np.float16, np.longdouble)
    is_lone_float32 = np.shape(X)[:1] == (1,) and "close float32" in fitted.description
    if (is_odd_float or is_lone_float32) and _ROW_SUMS.search(steps):
        return ValueError("These steps round a sum according to the batch and its layout.")
    if "TableVectorizer" in steps and "category mixed numbers" in fitted.description:
        return ValueError("skrub spells such a number according to the others in its batch.")
    first = getattr(fitted.estimator, "steps", [(None, None)])[0][1]
    if (
        type(first).__module__.startswith("category_encoders")
        and "category bool" in fitted.description
        and isinstance(X, np.ndarray)
    ):
        return ValueError("category_encoders takes 0 and 1 for other categories than booleans.")
    is_isolation = fitted.library == "isolation forest" and hasattr(fitted.estimator, "steps")
    if is_isolation and SPARSE_NAN_GOES_RIGHT:
        rows = _attempt(fitted.estimator[:-1].transform, copy.deepcopy(X))
        if sparse.issparse(rows) and np.isnan(rows.tocsr().data).any():
            return ValueError("This isolation forest sends NaN in sparse rows right.")
    is_long = isinstance(X, np.ndarray) and X.dtype == np.longdouble
    if fitted.library.startswith("XGBoost") and is_long and hasattr(fitted.estimator, "steps"):
        X = _attempt(fitted.estimator[:-1].transform, X)
        if isinstance(X, np.ndarray) and X.dtype == np.longdouble and not X.flags.c_contiguous:
            return ValueError("XGBoost mistakes the strides of long doubles.")
    return None


def _holds_python_dates(X):
    if isinstance(X, pd.DataFrame):
        X = X.loc[:, [dtype == np.dtype(object) for dtype in X.dtypes]].to_numpy()
    elif isinstance(X, pl.DataFrame):
        X = X.select(pl.col(pl.Object)).rows()
    if not isinstance(X, list | np.ndarray):
        return False
    cells = np.asarray(X, getattr(X, "dtype", object)).flat
    return any(isinstance(cell, datetime.date) for cell in cells)


def _is_read_otherwise(seed, fitted, X):
    """We read Polars as LightGBM 4.7 does. Numbers show where earlier releases do not."""
    is_older = [int(part) for part in lightgbm.__version__.split(".")[:2]] < [4, 7]
    is_polars = isinstance(X, pl.DataFrame) and fitted.library.startswith("LightGBM")
    if seed >= FIRST_NUMBERS and is_older and is_polars:
        return NoAnswerError("This LightGBM first makes one array of a Polars frame.")
    is_typed = fitted.shape == "own categories" and isinstance(fitted.X, pd.DataFrame)
    if is_typed and isinstance(X, list) and fitted.library.startswith(("XGBoost", "LightGBM")):
        texts = [
            place
            for place, dtype in enumerate(fitted.X.dtypes)
            if any(isinstance(value, str) for value in getattr(dtype, "categories", ()))
        ]
        has_more = sum(column.is_category for column in fitted.columns) > len(texts)
        rows = (row for row in X if not isinstance(row, dict))
        if has_more and any(row[place] is None for row in rows for place in texts):
            return NoAnswerError("We take such a row for values, and the library for codes.")
    return None


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _ask(model, X, questions):
    if isinstance(model, Exception):
        return model
    # SciPy tidies a matrix in place, which would hide its repeated entries from the next model.
    fresh = copy.deepcopy if sparse.issparse(X) else lambda X: X
    return _attempt(lambda: [ask(model, fresh(X)) for ask in questions])


def judge(expected, got, differ):
    """Give a verdict, the kind of error if there is one, and the details."""
    if isinstance(expected, Exception):
        verdict = BOTH_RAISE if isinstance(got, Exception) else ONLY_ORIGINAL_RAISES
        return verdict, "", f"the original: {expected!r:.200}"
    if isinstance(got, Exception):
        frame, line = list(traceback.walk_tb(got.__traceback__))[-1]
        # Without its names and numbers, a message stands for its kind.
        gist = re.sub(r"""\[.*\]|b?'[^']*'|"[^"]*"|-?\d[\d.e+-]*""", "_", str(got))
        verdict = REFUSED if _is_refusal(got) else CRASHED
        place = f"{Path(frame.f_code.co_filename).name}:{line}"
        return verdict, f"{place} {type(got).__name__}: {gist:.36}", f"{got!r:.400}"
    difference = differ(got, expected)
    return (WRONG, "", difference) if difference else (RIGHT, "", "")


def classes_differ(tolerance, got, expected):
    names = "labels", "probabilities", "margins"
    for name, ours, theirs in zip(names, got, map(np.asarray, expected), strict=False):
        if ours.shape != theirs.shape:
            return f"{name} of shape {ours.shape}, not {theirs.shape}"
        if name == "labels":
            same = ours == theirs
        else:
            same = np.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)
            same = same.reshape(len(same), -1).all(axis=1)
        if not same.all():
            rows = np.flatnonzero(~same)
            first = f"row {rows[0]} gives {ours[rows[0]]}, not {theirs[rows[0]]}"
            return f"{name} differ in {len(rows)} of {len(same)} rows: {first}"
    return None


def _linear_models(model):
    """List the fitted linear models inside a model."""
    if isinstance(model, list | tuple):
        return [found for part in model for found in _linear_models(part)]
    fields = getattr(model, "__dict__", {})
    if "coef_" in fields:
        return [model]
    inner = "steps", "estimator", "estimators_", "calibrated_classifiers_"
    return _linear_models([fields[name] for name in inner if name in fields])


def _sums_in_float32(fitted):
    models = _linear_models(fitted.estimator) if fitted.library.startswith("linear") else []
    return any(model.coef_.dtype == np.float32 for model in models)


def _with_float64_weights(fitted):
    """Give the same model, summing in float64 as earlyvote does.

    Where large terms cancel in float32, the original's sum depends on the size of the batch.
    """
    original = copy.deepcopy(fitted.original)
    for model in _linear_models(original):
        model.coef_ = model.coef_.astype(np.float64)
    return replace(fitted, original=original)


def sums_differ(tolerance, got, expected):
    """Compare a linear model's answers, whose last bits depend on the order of summation.

    The labels come first, and the last answer holds the margins or the probabilities behind them.
    """
    if (shapes := [np.shape(ours) for ours in got]) != [np.shape(theirs) for theirs in expected]:
        return f"answers of the shapes {shapes}"
    scores = np.asarray(expected[-1], float).reshape(len(expected[0]), -1)
    scale = 1 + np.abs(scores).max(axis=1, keepdims=True)
    ranked = np.sort(scores if scores.shape[1] > 1 else np.hstack([scores, 0 * scores]))
    is_clear = ranked[:, -1] - ranked[:, -2] > tolerance * scale[:, 0]
    differs = (got[0] != expected[0]) & is_clear
    for ours, theirs in zip(got[1:], expected[1:], strict=True):
        gaps = np.abs(ours - theirs).reshape(len(ours), -1)
        differs |= ~(gaps <= tolerance * scale).all(axis=1) & np.isfinite(scores).all(axis=1)
    if differs.any():
        row = differs.argmax()
        return f"row {row} gives {[a[row] for a in got]}, not {[a[row] for a in expected]}"
    return None


def _is_refusal(error):
    """Whether earlyvote's own `raise` gave this error. Nothing that is drawn here is damaged."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    return (
        isinstance(error, ValueError | TypeError)
        and Path(code.co_filename).is_relative_to(PACKAGE)
        and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        and len(str(error).split()) > 3
        and "damaged" not in str(error)
    )
