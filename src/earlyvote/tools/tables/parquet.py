"""Parquet files, whose columns keep their types."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from earlyvote.tools.tables.table import (
    CHUNK_CELLS,
    FileChunk,
    FileColumn,
    TableError,
    TableFile,
    check_width,
)

# A batch of dictionaries ends with its row group, so small groups would make small batches.
_FEWEST_GROUP_ROWS = 1 << 14
# Text that is stored plainly takes at least 4 bytes a cell. Arrow would have to hash it, and would
# hold a row group's distinct texts in memory.
_MOST_CODE_BYTES = 3


class ParquetTable(TableFile):
    has_nulls = True

    def __init__(self, file: BinaryIO) -> None:
        # Buffered reading keeps memory flat, however large the file's row groups are.
        self._open = partial(
            pyarrow.parquet.ParquetFile, file, buffer_size=1 << 16, pre_buffer=False
        )
        self._encoded: list[str] = []
        with _reading():
            self._file = self._open()
            self._fields = self._file.schema_arrow.names
        check_width(len(self._fields))
        self.names = ["" if n.startswith("__index_level_") else n.strip() for n in self._fields]

    def keep_encoded(self, places: Collection[int]) -> None:
        metadata, types = self._file.metadata, self._file.schema_arrow.types
        if metadata.num_rows < _FEWEST_GROUP_ROWS * metadata.num_row_groups:
            return
        texts = {self._fields[place] for place in places if _holds_text(types[place])}
        with _reading():
            leaves = [self._file.schema.column(leaf).path for leaf in range(metadata.num_columns)]
            self._encoded = [
                name
                for leaf, name in enumerate(leaves)
                if name in texts and leaves.count(name) == 1 and _stores_codes(metadata, leaf)
            ]
            self._file = self._open(metadata=metadata, read_dictionary=self._encoded)

    def chunks(self, places: Sequence[int]) -> Iterator[FileChunk]:
        fields, n_read = list(dict.fromkeys(self._fields[place] for place in places)), 0
        size = min(max(CHUNK_CELLS // max(len(fields), 1), 256), 1 << 17)
        with _reading():
            for batch in self._file.iter_batches(size, columns=fields, use_threads=False):
                batch.validate(full=True)  # The reader does not check that text is UTF-8.
                rows = np.arange(n_read + 1, n_read + 1 + len(batch))
                n_read += len(batch)
                cells = {
                    field: batch[field] if field in self._encoded else _simplify_type(batch[field])
                    for field in fields
                }
                columns = [FileColumn(self.names[p], cells[self._fields[p]], rows) for p in places]
                yield FileChunk(columns, rows, n_read / max(self._file.metadata.num_rows, 1))


def _holds_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _stores_codes(metadata: pyarrow.parquet.FileMetaData, leaf: int) -> bool:
    """Whether a column is stored as a dictionary and its codes, and not as plain text."""
    parts = [metadata.row_group(group).column(leaf) for group in range(metadata.num_row_groups)]
    encodings = {encoding for part in parts for encoding in part.encodings}
    is_small = sum(p.total_uncompressed_size for p in parts) <= _MOST_CODE_BYTES * metadata.num_rows
    return is_small and not any(encoding.startswith("DELTA") for encoding in encodings)


def _simplify_type(cells: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    is_text = pa.types.is_string_view(cells.type) or pa.types.is_null(cells.type)
    return cells.cast(pa.string()) if is_text else cells


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise TableError(f"it is cut short, or is damaged Parquet ({error}).") from None
