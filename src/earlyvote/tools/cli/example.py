"""Reading the table that ``earlyvote convert`` passes as ``example=``."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import pyarrow
import pyarrow.parquet

from earlyvote.inputs.schema import ColumnSpec
from earlyvote.tools.cli.reading import read_options, sample_rows
from earlyvote.tools.cli.terminal import with_progress
from earlyvote.tools.tables.features import FeatureReader, names_in
from earlyvote.tools.tables.parquet import ParquetTable
from earlyvote.tools.tables.source import open_table


def read_example(
    path: str, wanted: Sequence[ColumnSpec], ignored: Sequence[str], given: Namespace, limit: int
) -> Any:
    """Return up to ``limit`` rows.

    If the model has lost a column's category names, the column comes back as objects, or with the
    categories that a Parquet file stores.
    """
    with open_table(path, read_options(given), [*names_in(wanted), *ignored]) as table:
        reader = FeatureReader(table, wanted, given.decimal, ignored=ignored, keeps_types=True)
        (X,), _ = sample_rows(([batch.X] for batch in with_progress(reader, "Reading")), limit)
    for place, spec in enumerate(wanted):
        if spec.typed and spec.kind == "category" and not spec.values:
            # The reader has sorted the names, which need not have been their order in training.
            column = X.iloc[:, place].astype(object)
            if isinstance(table, ParquetTable) and path != "-":
                column = _with_stored_order(column, path, reader.names[place])
            X.isetitem(place, column)
    return X


def _with_stored_order(column: Any, path: str, name: str) -> Any:
    """Give the column the categories that the Parquet file stores for it, if there are any."""
    with pyarrow.parquet.ParquetFile(path) as file:
        field = next(field for field in file.schema_arrow if field.name.strip() == name)
        if not pyarrow.types.is_dictionary(field.type):
            return column
        stored = file.read([field.name]).column(0).combine_chunks()
    return column.astype("category").cat.set_categories(stored.dictionary.to_pylist())
