"""Reading a command's table for a model."""

import contextlib
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from earlyvote.tools.facts import columns_or_text
from earlyvote.tools.tables.features import FeatureReader, names_in
from earlyvote.tools.tables.source import open_table
from earlyvote.tools.tables.table import ReadOptions, TableError


def read_options(given: Namespace) -> ReadOptions:
    return ReadOptions(given.delimiter, given.decimal, given.encoding, given.header, given.sheet)


@contextlib.contextmanager
def open_rows(given: Namespace, model: Any, carried: Sequence[str] = ()) -> Iterator[FeatureReader]:
    wanted = columns_or_text(model)
    expected = [*names_in(wanted), *carried, *given.ignore]
    with open_table(given.data, read_options(given), expected) as table:
        yield FeatureReader(table, wanted, given.decimal, carried, given.ignore)


def sample_rows(
    parts: Iterable[list[Any]], limit: int, by_group: bool = False
) -> tuple[list[Any], int]:
    """Return a uniform sample of up to ``limit`` rows, and the number of rows read.

    Each part is a list of frames or arrays of equal length, such as rows and their labels. About
    twice ``limit`` rows are held at a time. With ``by_group``, the last array holds a
    `GroupReader`'s numbers, and whole groups are sampled.
    """
    random, n_rows, cut, group_keys = np.random.default_rng(0), 0, 1.0, np.empty(0)
    held: list[list[Any]] = []
    for part in parts:
        n_rows += len(part[0])
        if by_group:
            n_new = max(part[-1].max() + 1 - len(group_keys), 0)
            group_keys = np.append(group_keys, random.random(n_new))
        held.append([*part, group_keys[part[-1]] if by_group else random.random(len(part[0]))])
        if sum(len(kept[-1]) for kept in held) > 2 * limit:
            held[:], cut = _lowest_keys(held, limit, cut)
    if n_rows == 0:
        raise TableError("it has no rows of data.")
    (sample,), _ = _lowest_keys(held, limit, cut)
    return sample[:-1], n_rows


def _lowest_keys(held: list[list[Any]], limit: int, cut: float) -> tuple[list[list[Any]], float]:
    """Keep the rows whose random keys are below ``cut``, lowering it to fit ``limit``.

    At least one group is always kept. Return the rows, and the new cut.
    """
    joined = [join_rows(same) for same in zip(*held, strict=True)]
    if len(keys := joined[-1]) > limit:
        cut = min(cut, max(np.partition(keys, limit)[limit], np.nextafter(keys.min(), 1)))
    return [[getattr(whole, "iloc", whole)[keys < cut] for whole in joined]], cut


def join_rows(parts: Sequence[Any]) -> Any:
    is_frame = hasattr(parts[0], "iloc")
    return pd.concat(parts, ignore_index=True) if is_frame else np.concatenate(parts)
