"""Exporting in tests, and the rows and models that several test files share."""

import contextlib
import importlib.util
import sys
from unittest import mock

import lightgbm
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from earlyvote.compiler.export.targets import TARGETS, Processor, host_target

ODD_NAME = 'hours "*/ %s\\n é'
"""It would break C, LLVM's IR or a format string, if it were not kept as text."""


@contextlib.contextmanager
def this_processor_only():
    """Make libraries from the kernels that other tests have compiled, which is much quicker."""
    own = Processor("own", TARGETS[host_target()][-1].triple, None)
    with mock.patch.dict(TARGETS, {host_target(): (own,)}):
        yield


def import_folder(folder):
    spec = importlib.util.spec_from_file_location(f"exported_{folder.name}", folder / "__init__.py")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def exported(predictor, folder, **options):
    with this_processor_only():
        predictor.export(folder, **options)
    return import_folder(folder)


def customers(n_rows, seed=0):
    """Return a frame with numbers, gaps, text and whole-number categories, and its labels."""
    random = np.random.default_rng(seed)
    age = random.normal(45, 12, n_rows)
    frame = pd.DataFrame(
        {
            "age": np.where(random.random(n_rows) < 0.1, np.nan, age),
            "job": random.choice(["clerk", "cook", "pâtissier", "a rather long job title"], n_rows),
            "floor": random.integers(1, 5, n_rows),
            ODD_NAME: random.exponential(20, n_rows),
        }
    )
    score = age / 12 + (frame["job"] == "cook") - frame["floor"] / 2 + frame[ODD_NAME] / 20
    return frame, np.where(score + random.normal(size=n_rows) > 3.7, "leaves", "stays")


def churn_pipeline(model=None):
    """Return a fitted pipeline for `customers`. It refuses an unknown floor, but takes any job."""
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age"]),
        (OneHotEncoder(handle_unknown="ignore"), ["job"]),
        (OneHotEncoder(), ["floor"]),
        (FunctionTransformer(np.log1p, validate=True), [ODD_NAME]),
    )
    model = lightgbm.LGBMClassifier(n_estimators=40, verbose=-1) if model is None else model
    return make_pipeline(steps, model).fit(*customers(1000))
