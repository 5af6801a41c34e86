"""``earlyvote report``: one page on a model's speed and risk, measured on the user's rows."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from earlyvote.cli.reading import open_rows, sample_rows
from earlyvote.cli.refusals import ask
from earlyvote.cli.terminal import make_bar, print_facts, print_json, with_progress
from earlyvote.loading import load
from earlyvote.report.report import Report
from earlyvote.tables.categories import CategoryReader
from earlyvote.tables.features import Batch
from earlyvote.tables.training import warn_of_unlabelled

_MAX_ROWS = 20_000


def run(given: Namespace) -> None:
    model = load(given.model, given.jobs, allow_skops=given.allow_skops)
    with open_rows(given, model, [] if given.target is None else [given.target]) as reader:
        parts = _with_labels(with_progress(reader, "Reading"), model, given.decimal)
        (X, numbers, *y), n_rows = sample_rows(parts, _MAX_ROWS)
        ask(model.predict, X, numbers, reader.names)
    source = "standard input" if given.data == "-" else Path(given.data).name
    sampled = f"a sample of the {n_rows:,} rows of " if n_rows > len(X) else ""
    with make_bar("Measuring", "reports", 1):
        report = Report(model, X, *y, title=f"{Path(given.model).name} on {sampled}{source}")
        report.save(given.output)
    if given.json:
        print_json(report.to_dict() | {"output": given.output})
    else:
        print_facts({"recommendation": report.recommendation, "wrote": given.output})


def _with_labels(batches: Iterable[Batch], model: Any, decimal: str | None) -> Iterator[list[Any]]:
    """Give rows, their numbers in the file and, if there is a target, their labels."""
    labels, has_warned = CategoryReader(model.classes_.tolist(), decimal), False
    for X, carried, numbers, _ in batches:
        if not carried:
            yield [X, numbers]
            continue
        kept = pd.notna(labels.read(carried[0]))
        if not (kept.all() or has_warned):
            warn_of_unlabelled(carried[0].name, numbers[~kept])
            has_warned = True
        if kept.any():  # Read again, since a missing one turns whole numbers to floats.
            yield [X[kept], numbers[kept], np.asarray(labels.read(carried[0].keep(kept)))]
