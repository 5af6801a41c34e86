"""``earlyvote convert``: another library's trained model, saved as ours."""

import re
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import joblib

from earlyvote.cli.parser import UsageError
from earlyvote.cli.terminal import make_bar, print_facts, print_json, with_progress
from earlyvote.facts import describe
from earlyvote.importers.files import is_model_file
from earlyvote.predictor import accelerate
from earlyvote.storage.skops_parts import load_skops

MAX_CALIBRATION_ROWS = 1_000_000
# A pickle, new or old, or one in any of joblib's compressions.
_PICKLE = re.compile(rb'\x80|ccopy_reg|x[\x01^\x9c\xda]|ZF0x|\x1f\x8b|BZh|\xfd7z|]\0|\x04"M')


def run(given: Namespace) -> None:
    if (given.max_disagreement is None) != (given.data is None):
        raise UsageError("--max-disagreement and --calibration go together: give both, or neither.")
    if given.max_disagreement == 1:
        raise UsageError("--max-disagreement must be below 1. Write 1% as 0.01.")
    try:
        fast = _make_fast(_open_model(given.model), given)
        fast.save(given.output, allow_skops=given.allow_skops)
    except TypeError as error:  # That is how the library refuses a kind of model.
        raise ValueError(str(error)) from error
    facts = describe(fast)
    if given.json:
        print_json(facts | {"output": given.output})
    else:
        shown = {name: facts[name] for name in ("model", "classes", "promise") if name in facts}
        print_facts(shown | {"wrote": given.output})


def _make_fast(model: Any, given: Namespace) -> Any:
    if type(model).__module__ == "earlyvote" and hasattr(model, "save"):
        if given.confidence or given.max_disagreement:
            raise ValueError(
                f"{given.model} holds a {type(model).__name__}, which has its rule already. To "
                "choose another, convert the original model."
            )
        return model
    if given.data is None:
        return accelerate(model, confidence=given.confidence or "auto", n_jobs=given.jobs)
    # Only this needs the extra.
    from earlyvote.cli.reading import open_rows, sample_rows
    from earlyvote.cli.refusals import ask

    exact = accelerate(model, confidence=1.0, n_jobs=given.jobs)
    with open_rows(given, exact) as reader:
        parts = ([batch.X, batch.rows] for batch in with_progress(reader, "Reading"))
        (X, numbers), _ = sample_rows(parts, MAX_CALIBRATION_ROWS)
        ask(exact.predict, X, numbers, reader.names)
    with make_bar("Calibrating", "rules", 1):
        budget = given.max_disagreement
        return accelerate(model, max_disagreement=budget, calibration=X, n_jobs=given.jobs)


def _open_model(path: str) -> Any:
    """Give the model, or the path of a file that `accelerate` reads itself."""
    with open(path, "rb") as file:
        start = file.read(64)
    if is_model_file(start):
        return path
    is_zip = start.startswith(b"PK")
    if not (is_zip or _PICKLE.match(start)):
        raise ValueError(
            f"{path} is not a joblib, pickle or skops file, or a model file of XGBoost (JSON or "
            "UBJSON) or LightGBM. To train on a table, use `earlyvote fit`."
        )
    try:
        return _open_skops(path) if is_zip else joblib.load(path)
    except ImportError as error:
        if is_zip:
            raise
        raise ImportError(
            f"Opening {path} needs code that is not installed ({error}). Convert it in the "
            "environment that saved it."
        ) from error
    except Exception as error:  # Unpickling can raise anything.
        raise ValueError(
            f"Cannot open {path}: {str(error).rstrip('.') or type(error).__name__}."
            + ("" if is_zip else " It is damaged, or needs the code and versions that saved it.")
        ) from error


def _open_skops(path: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        if "schema.json" not in archive.namelist():
            raise ValueError(
                "it is a zip archive, but not skops's. An earlyvote model needs no converting"
            )
    return load_skops(Path(path).read_bytes())
