"""Add the installed releases to the table of tested parameters and fields.

Run ``python -m tests.importers.verification.tested_fields`` once a new release's features are
supported.
"""

import json
from pathlib import Path

import lightgbm
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import FunctionTransformer, PowerTransformer
from sklearn.utils import all_estimators

from earlyvote.importers.own_code import package_of
from earlyvote.importers.registry import IMPORTERS
from earlyvote.importers.sklearn import outputs as sklearn_outputs
from earlyvote.importers.sklearn import transformers as sklearn_transformers
from earlyvote.importers.sklearn.text import TEXT_READERS
from earlyvote.importers.verification.novelties import (
    TABLE,
    as_numbers,
    fields_of,
    parameters_of,
    release_of,
)


def installed_names():
    """Yield each class that we read, with its parameters and the fields that it predicts from."""
    public = [
        kind for _, kind in all_estimators()
    ]  # This loads every module that importers ask for.
    read = (
        *(kind for importer in IMPORTERS for kind in importer.classes()),
        *sklearn_outputs.READERS,
        *sklearn_transformers._READERS,
        *TEXT_READERS,
        *(CalibratedClassifierCV, FixedThresholdClassifier, TunedThresholdClassifierCV),
        *(MLPClassifier, FunctionTransformer, PowerTransformer),
    )
    for library, prefix in (xgboost, "XGB"), (lightgbm, "LGBM"):
        public += [getattr(library, name) for name in library.__all__ if name.startswith(prefix)]
    for kind in public:
        if issubclass(kind, read):
            yield kind, {*parameters_of(kind), *filter(str.isidentifier, fields_of(kind))}


if __name__ == "__main__":
    table = json.loads(TABLE.read_bytes())
    for kind, names in installed_names():
        release = release_of(package := package_of(kind))
        tested = table.setdefault(package, {"since": release, "classes": {}})
        tested["since"] = min(tested["since"], release, key=as_numbers)
        names.update(tested["classes"].get(kind.__name__, "").split())
        tested["classes"][kind.__name__] = " ".join(sorted(names))
    Path(str(TABLE)).write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
