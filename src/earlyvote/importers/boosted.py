"""Telling boosted models apart. Their libraries are never imported here."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError

from earlyvote.boosting.engine import BoostedEngine
from earlyvote.importers.lightgbm_models import check_predict_options, read_lightgbm
from earlyvote.importers.sklearn_boosting import SKLEARN_READERS
from earlyvote.importers.wrappers import predicts_like
from earlyvote.importers.xgboost_models import parse_xgboost, read_xgboost
from earlyvote.inputs.rows import is_instance

_WRAPPERS = ("xgboost", "XGBClassifier"), ("lightgbm", "LGBMClassifier")


class ReadBoosted(NamedTuple):
    engine: BoostedEngine
    classes: NDArray[Any] | None = None
    n_jobs: int | None = None
    n_training_rows: int | None = None


def is_boosted(model: Any) -> bool:
    return isinstance(model, tuple(SKLEARN_READERS)) or any(
        is_instance(model, *w) for w in _WRAPPERS
    )


def read_boosted(model: Any) -> ReadBoosted | None:
    """Give None for anything else."""
    name = type(model).__name__
    if isinstance(model, str | os.PathLike):
        return ReadBoosted(_read_file(Path(model)), n_jobs=-1)
    if is_instance(model, "xgboost", "Booster"):
        return ReadBoosted(read_xgboost(parse_xgboost(model.save_raw("ubj")), name), n_jobs=-1)
    if is_instance(model, "lightgbm", "Booster"):
        return ReadBoosted(read_lightgbm(model.model_to_string(), name)[0], n_jobs=-1)
    for kind, read in SKLEARN_READERS.items():
        if predicts_like(model, kind):
            _check_fitted(model, hasattr(model, "classes_"))
            engine, n_rows = read(model)
            # Of the three, only this one predicts on all processors.
            return ReadBoosted(
                engine, model.classes_, -1 if name.startswith("Hist") else None, n_rows
            )
    library = next(
        (
            w[0]
            for w in _WRAPPERS
            if predicts_like(model, getattr(sys.modules.get(w[0]), w[1], Path))
        ),
        None,
    )
    if library is None:
        return None
    _check_fitted(model, model.__sklearn_is_fitted__())
    if library == "xgboost":
        saved = parse_xgboost(model.get_booster().save_raw("ubj"))
        engine, n_rows = read_xgboost(saved, name, model.missing, True, len(model.classes_)), None
    else:
        check_predict_options(model)
        engine, n_rows = read_lightgbm(model.booster_.model_to_string(), name, len(model.classes_))
    return ReadBoosted(engine, model.classes_, model.n_jobs or -1, n_rows)


def is_model_file(start: bytes) -> bool:
    """Whether a file that starts so could be XGBoost's or LightGBM's."""
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"tree"))


def _read_file(path: Path) -> BoostedEngine:
    with path.open("rb") as file:
        if not is_model_file(content := file.read(64)):
            raise ValueError(
                f"{path} is not an XGBoost (JSON or UBJSON) or LightGBM (text) model file. Load a "
                "pickle yourself, or a saved predictor with earlyvote.load. Save a model in "
                "XGBoost's old binary format again, as model.json."
            )
        content = (content + file.read()).lstrip(b"\xef\xbb\xbf \t\r\n")
    with _reading(path):
        if content.startswith(b"tree"):
            return read_lightgbm(content.decode(), "the LightGBM model")[0]
        saved = parse_xgboost(content)
        by_wrapper = "scikit_learn" in saved["learner"]["attributes"]
        return read_xgboost(saved, "the XGBoost model", stop_at_best=by_wrapper)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot use {path}: {error}") from error
    except (
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        MemoryError,
    ) as error:
        raise ValueError(
            f"{path} is damaged, or is not a whole model ({type(error).__name__}: {error}). Write "
            "it with the library's save_model, not dump_model."
        ) from error


def _check_fitted(model: Any, is_fitted: bool) -> None:
    if not is_fitted:
        name = type(model).__name__
        raise NotFittedError(f"This {name} is not fitted yet. Call its fit, then accelerate it.")
