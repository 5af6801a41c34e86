"""Reading a command's table for a model."""

import contextlib
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from earlyvote.facts import wanted_columns
from earlyvote.tables.features import FeatureReader, names_in
from earlyvote.tables.source import open_table
from earlyvote.tables.table import ReadOptions, TableError


def read_options(given: Namespace) -> ReadOptions:
    return ReadOptions(given.delimiter, given.decimal, given.encoding, given.header, given.sheet)


@contextlib.contextmanager
def open_rows(given: Namespace, model: Any, carried: Sequence[str] = ()) -> Iterator[FeatureReader]:
    wanted = wanted_columns(model)
    expected = [*names_in(wanted), *carried, *given.ignore]
    with open_table(given.data, read_options(given), expected) as table:
        yield FeatureReader(table, wanted, given.decimal, carried, given.ignore)


def sample_rows(parts: Iterable[list[Any]], limit: int) -> tuple[list[Any], int]:
    """Draw evenly from all the rows, holding few more than ``limit``. Give their number too.

    Each part is a list of frames or arrays of one length, such as some rows and their labels.
    """
    random, n_rows = np.random.default_rng(0), 0
    held: list[list[Any]] = []
    for part in parts:
        n_rows += len(part[0])
        held.append([*part, random.random(len(part[0]))])
        if sum(len(kept[-1]) for kept in held) > 2 * limit:
            held = [_lowest_keys(held, limit)]
    if n_rows == 0:
        raise TableError("it has no rows of data.")
    return _lowest_keys(held, limit)[:-1], n_rows


def _lowest_keys(held: list[list[Any]], limit: int) -> list[Any]:
    joined = [
        pd.concat(same, ignore_index=True) if hasattr(same[0], "iloc") else np.concatenate(same)
        for same in zip(*held, strict=True)
    ]
    kept = np.sort(np.argsort(joined[-1])[:limit])
    return [getattr(whole, "iloc", whole)[kept] for whole in joined]
