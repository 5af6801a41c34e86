"""``earlyvote predict``: a label for each row, and its probabilities, a chunk at a time."""

from argparse import Namespace
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from earlyvote.cli.parser import UsageError
from earlyvote.cli.reading import open_rows
from earlyvote.cli.refusals import ask
from earlyvote.cli.terminal import print_json, with_progress
from earlyvote.loading import load
from earlyvote.predictor import Predictor
from earlyvote.tables.features import Batch
from earlyvote.tables.writing import open_output, why_unwritable


def run(given: Namespace) -> None:
    output = None if given.output == "-" else given.output
    if given.json and output is None:
        raise UsageError("--json prints a summary, so the predictions need a file: add -o FILE.")
    if output and (cause := why_unwritable(output)):
        raise UsageError(cause)
    model = load(given.model, given.jobs, allow_skops=given.allow_skops)
    if given.proba and not hasattr(model, "predict_proba"):
        raise UsageError("This cascade's last stage gives no probabilities. Leave --proba out.")
    shares = [f"probability_{label}" for label in model.classes_.tolist()] * given.proba
    work_name = ["members" if isinstance(model, Predictor) else "stage"] * given.members
    classes, counts = _as_arrow(model.classes_), np.zeros(len(model.classes_), np.int64)
    with open_rows(given, model, list(dict.fromkeys(given.id))) as reader:
        names = [*reader.carried_names, "prediction", *shares, *work_name]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise UsageError(f"With that --id, the output would have {repeated[0]!r} twice.")
        with open_output(output, names, given.raw) as write:
            for batch in with_progress(reader, "Predicting"):
                winners, work = _decide(model, batch, reader.names)
                counts += np.bincount(winners, minlength=len(counts))
                ids = [
                    column.text() if column.is_text else column.cells for column in batch.carried
                ]
                labels = pa.DictionaryArray.from_arrays(winners, classes)
                by_class = _probabilities(model, batch, reader.names) if given.proba else []
                write([*ids, labels, *by_class, pa.array(work, pa.int64())][: len(names)])
            if not counts.any():  # A table without rows still has its header.
                ids = [pa.array([], pa.string())] * len(reader.carried_names)
                by_class = [pa.array([], pa.float64())] * len(shares)
                write([*ids, classes[:0], *by_class, pa.array([], pa.int64())][: len(names)])
    if given.json:
        by_label = dict(zip(map(str, model.classes_.tolist()), counts.tolist(), strict=True))
        print_json({"rows": int(counts.sum()), "predictions": by_label, "output": output})


def _decide(model: Any, batch: Batch, names: list[str]) -> tuple[Any, Any]:
    """Give each row's class index, and the members that it asked or the stage that answered."""
    decision = ask(model.decide, batch.X, batch.rows, names)
    if isinstance(model, Predictor):
        return decision.class_indices, decision.n_members
    return np.searchsorted(model.classes_, decision.labels), decision.stage


def _probabilities(model: Any, batch: Batch, names: list[str]) -> list[Any]:
    """Give an Arrow array of float64 for each class."""
    shares = ask(model.predict_proba, batch.X, batch.rows, names)
    return [pa.array(column) for column in np.array(shares.T, np.float64, order="C")]


def _as_arrow(classes: Any) -> Any:
    try:
        return pa.array(classes.tolist())
    except (pa.ArrowException, OverflowError):  # Labels of mixed types.
        return pa.array(list(map(str, classes.tolist())))
