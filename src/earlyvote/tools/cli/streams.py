"""The command line's use of `online`: ``predict --max-disagreement``, and saved online models."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from earlyvote.loading import load
from earlyvote.predictor import Predictor
from earlyvote.tools.cli.parser import UsageError

if TYPE_CHECKING:
    from earlyvote.online_predictor import OnlinePredictor


def open_saved(given: Namespace, n_jobs: int | None = None) -> tuple[Any, "OnlinePredictor | None"]:
    """Return the saved model. For an online one, return its current predictor, and then itself."""
    model = load(given.model, n_jobs, allow_skops=given.allow_skops)
    if isinstance(model, Predictor):  # The usual file starts without the import below.
        return model, None
    from earlyvote.online_predictor import OnlinePredictor, predictor_of

    return (predictor_of(model), model) if isinstance(model, OnlinePredictor) else (model, None)


def start_stream(
    model: Any, saved: "OnlinePredictor | None", given: Namespace
) -> "OnlinePredictor | None":
    """Return the online predictor that labels the file, or None if the model itself does."""
    if saved is None and given.max_disagreement is None:
        return None
    if given.top_k is not None or given.base_margin:
        what = "--max-disagreement" if saved is None else "An online model"
        raise UsageError(f"{what} cannot be combined with --top-k or --base-margin.")
    if not isinstance(model, Predictor):
        raise UsageError("--max-disagreement is not for a cascade, which has its own thresholds.")
    from earlyvote.online_predictor import budget_of, online

    options: dict[str, Any] = {} if saved is None else budget_of(saved)
    if given.max_disagreement is not None:
        options["max_disagreement"] = given.max_disagreement
    # A file cannot react to the coins. With a seed, the same file always gets the same labels.
    return online(model, random_state=0, **options)
