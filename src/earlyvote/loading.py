"""`load`, which opens a saved model."""

from functools import partial
from typing import Any

from earlyvote.predictor import read_predictor
from earlyvote.storage.files import read_file
from earlyvote.storage.records import put_original
from earlyvote.support.aliases import PathLike, Record
from earlyvote.support.threads import check_n_jobs


def load(
    path: PathLike, n_jobs: int | None = None, *, allow_skops: bool = False, original: object = None
) -> Any:
    """Open a file that a model's ``save`` wrote. The file is checked, and runs no code.

    Parameters
    ----------
    path : str or path
        The file, from this release or any earlier one.
    n_jobs : int, optional
        The number of threads. By default, the number that the model was saved with.
    allow_skops : bool, default=False
        Whether to open the parts that were saved through skops. earlyvote cannot check those.
    original : object, optional
        For a first stage for text, whose file leaves the original out: the same model, with the
        same weights, that was accelerated. The bound holds for no other.

    Returns
    -------
    Predictor, OnlinePredictor, TwoStageKNNClassifier or CascadeClassifier

    Raises
    ------
    ValueError
        If the file is damaged, newer than this release, or not a saved earlyvote model.
    """
    return read_file(path, partial(_build, check_n_jobs(n_jobs), allow_skops, original))


def _build(n_jobs: int | None, allow_skops: bool, original: object, record: Record) -> Any:
    put_original(record.get("predictor", record), original)
    if record["kind"] == "predictor":
        return read_predictor(record, n_jobs, allow_skops)
    if record["kind"] == "online":
        from earlyvote.online_predictor import read_online

        return read_online(record, n_jobs, allow_skops)
    from earlyvote.estimators.cascade import read_cascade  # It imports scikit-learn.

    return read_cascade(record, n_jobs, allow_skops)
