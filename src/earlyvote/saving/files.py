"""`save` and `load`."""

import os
from typing import Any

from earlyvote.predictor import Predictor
from earlyvote.saving.predictors import read_predictor, write_predictor
from earlyvote.storage.archive import open_archive, write_archive
from earlyvote.storage.fields import Arrays
from earlyvote.storage.layout import MODEL
from earlyvote.threads import check_n_jobs


def save(model: Any, path: str | os.PathLike[str], allow_skops: bool) -> None:
    written, arrays = _write(model, allow_skops)
    _read_back(written, arrays, allow_skops)  # Better to hear now than when the original is gone.
    write_archive(path, written, arrays)


def as_saved(model: Any) -> Any:
    """Give the model that saving and then loading would, without a file."""
    return _read_back(*_write(model, allow_skops=False), allow_skops=False)


def _write(model: Any, allow_skops: bool) -> tuple[Any, Arrays]:
    if isinstance(model, Predictor):
        record = write_predictor(model, allow_skops)
    else:
        from earlyvote.saving.cascades import write_cascade

        record = write_cascade(model, allow_skops)
    arrays: Arrays = []
    return MODEL.write(record, arrays), arrays


def _read_back(written: Any, arrays: Arrays, allow_skops: bool) -> Any:
    try:
        return _read(MODEL.read(written, arrays.__getitem__), None, allow_skops)
    except ValueError as error:
        raise ValueError(f"Cannot save this model, as it would not load: {error}") from error


def load(
    path: str | os.PathLike[str], n_jobs: int | None = None, *, allow_skops: bool = False
) -> Any:
    """Open a file that a model's ``save`` wrote. It is checked, and no code from it is run.

    Parameters
    ----------
    path : str or path
    n_jobs : int, optional
        The number of threads. By default, the saved model's own.
    allow_skops : bool, default=False
        Whether to open the parts that were saved through skops. Those are not checked.

    Returns
    -------
    Predictor, TwoStageKNNClassifier or CascadeClassifier

    Raises
    ------
    ValueError
        If the file is damaged, newer than this release, or not ours.
    """
    n_jobs = check_n_jobs(n_jobs)
    with open_archive(path) as archive:
        return _read(MODEL.read(archive.model, archive.array), n_jobs, allow_skops)


def _read(record: dict[str, Any], n_jobs: int | None, allow_skops: bool) -> Any:
    if record["kind"] == "predictor":
        return read_predictor(record, n_jobs, allow_skops)
    from earlyvote.saving.cascades import read_cascade  # It imports scikit-learn.

    return read_cascade(record, n_jobs, allow_skops)
