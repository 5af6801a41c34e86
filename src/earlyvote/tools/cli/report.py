"""``earlyvote report``: one page on a model's speed and risk, measured on the user's rows."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from earlyvote.inputs.names import stored_by_position
from earlyvote.predictor import Predictor, compiled_of
from earlyvote.tools.cli.convert import MAX_CALIBRATION_ROWS, open_model, original_in
from earlyvote.tools.cli.parser import UsageError
from earlyvote.tools.cli.paths import check_paths
from earlyvote.tools.cli.reading import open_rows, sample_rows
from earlyvote.tools.cli.refusals import ask
from earlyvote.tools.cli.streams import open_saved
from earlyvote.tools.cli.terminal import make_bar, print_facts, print_json, with_progress
from earlyvote.tools.facts import OutputColumn, outputs_of, top_k_of
from earlyvote.tools.report.report import Report
from earlyvote.tools.tables.categories import CategoryReader
from earlyvote.tools.tables.features import FeatureReader
from earlyvote.tools.tables.groups import GroupReader
from earlyvote.tools.tables.training import warn_of_unlabelled

_MAX_ROWS = 20_000


def run(given: Namespace) -> None:
    if given.original is not None:
        check_paths(Namespace(**vars(given) | {"model": given.original}))
    model = open_saved(given, given.jobs)[0]
    outputs = outputs_of(model)
    if len(given.target) not in (0, len(outputs)):
        raise UsageError(
            f"Give --target once for each of the model's outputs, in order. It has {len(outputs)}, "
            f"and got {len(given.target)}."
        )
    original = given.original and original_in(open_model(given.original), given.original)
    has_groups = given.group is not None
    # Only the best few rows count in top_k, so it needs a larger sample.
    limit = _MAX_ROWS if top_k_of(model) is None else MAX_CALIBRATION_ROWS
    with open_rows(given, model, [*given.target, *[given.group] * has_groups]) as reader:
        parts = _with_truth(reader, outputs[: len(given.target)], given.decimal)
        (X, numbers, *y), n_rows = sample_rows(parts, limit, has_groups)
        groups = y.pop() if has_groups else None
        ask(model.predict, X, numbers, reader.names)
    respells = isinstance(model, Predictor) and compiled_of(model).inputs.respells
    if respells and isinstance(X, pd.DataFrame):  # Show the file's spaces, which LightGBM drops.
        X = X.rename(columns={stored_by_position(name): name for name in reader.names})
    source = "standard input" if given.data == "-" else Path(given.data).name
    sampled = f"a sample of the {n_rows:,} rows of " if n_rows > len(X) else ""
    title = f"{Path(given.model).name} on {sampled}{source}"
    with make_bar("Measuring", "reports", 1):
        try:
            report = Report(model, X, *y, groups=groups, title=title, original=original)
        except TypeError as error:  # The library raises this for an unsupported model.
            raise ValueError(str(error)) from error
        report.save(given.output)
    if given.json:
        print_json(report.to_dict() | {"output": given.output})
    else:
        print_facts({"recommendation": report.recommendation, "wrote": given.output})


def _with_truth(
    reader: FeatureReader, outputs: list[OutputColumn], decimal: str | None
) -> Iterator[list[Any]]:
    """Yield the rows, their numbers in the file, any true values, and any groups.

    The reader's carried columns are a target for each of the ``outputs``, and then the groups.
    """
    readers = [
        reader.read_numbers if labels is None else CategoryReader(labels.tolist(), decimal).read
        for _, labels in outputs
    ]
    read_groups, has_warned = GroupReader().read, False
    for X, carried, numbers, _ in with_progress(reader, "Reading"):
        targets, kept = list(zip(readers, carried, strict=False)), np.ones(len(numbers), bool)
        for read, column in targets:
            kept &= (is_given := pd.notna(read(column)))
            if not (is_given.all() or has_warned):
                warn_of_unlabelled(column.name, numbers[~is_given])
                has_warned = True
        if kept.any():  # Read the kept rows again: a missing label turns integers into floats.
            y = [np.asarray(read(column.keep(kept)), object) for read, column in targets]
            groups = [read_groups(column.keep(kept)) for column in carried[len(targets) :]]
            yield [X[kept], numbers[kept], *([np.column_stack(y)] if y else []), *groups]
