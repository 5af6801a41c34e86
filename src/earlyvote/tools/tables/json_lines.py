"""JSON Lines files: one object on each line. A key that a line lacks is a missing value."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from earlyvote.tools.tables.table import FileChunk, FileColumn, TableError, TableFile, check_width

ObjectsByLine = dict[int, dict[str, Any]]


class JsonLinesTable(TableFile):
    """A JSON Lines file. Its columns are the keys in the first piece of text, of a few MB."""

    has_nulls = True

    def __init__(self, pieces: Iterator[str], share_read: Callable[[], float | None]) -> None:
        self._pieces, self._share_read = _parse(pieces), share_read
        self._first = next(self._pieces)
        self._keys = list(dict.fromkeys(itertools.chain.from_iterable(self._first.values())))
        check_width(len(self._keys))
        self.names = [key.strip() for key in self._keys]

    def chunks(self, places: Sequence[int]) -> Iterator[FileChunk]:
        for objects in itertools.chain([self._first], self._pieces):
            rows, columns = np.array(list(objects), np.int64), []
            if not self.late_names:
                self.late_names = sorted(set().union(*objects.values()).difference(self._keys))
            for place in places:
                cells = [found.get(self._keys[place]) for found in objects.values()]
                columns.append(FileColumn(self.names[place], _as_arrow(cells), rows))
            yield FileChunk(columns, rows, self._share_read())


def _parse(pieces: Iterator[str]) -> Iterator[ObjectsByLine]:
    numbers = itertools.count(1)
    for piece in pieces:
        lines = zip(piece[:-1].split("\n"), numbers, strict=False)
        yield {number: _parse_line(line, number) for line, number in lines if line.strip()}


def _parse_line(line: str, number: int) -> dict[str, Any]:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON ({getattr(error, 'msg', error)})"
    else:
        if isinstance(found, dict):
            return found
        cause = "is not an object"
    raise TableError(f"line {number} {cause}. JSON Lines has one whole object on each line.")


def _as_arrow(cells: list[Any]) -> pa.Array:
    """Return numbers or booleans with their own type, and any other column as text, as in CSV."""
    types = set(map(type, cells)) - {type(None)}
    try:
        if types in ({int}, {float}, {int, float}, {bool}):
            return pa.array(cells)
    except (OverflowError, pa.ArrowInvalid):
        pass  # An integer is too large for Arrow. As text, it keeps all its digits.
    return pa.array(list(map(_as_text, cells)), pa.string())


def _as_text(cell: Any) -> bytes | None:
    """A null stays one, as in Parquet: a model may treat it differently from an empty text."""
    if cell is None or cell != cell:
        return None
    return (cell if isinstance(cell, str) else json.dumps(cell)).encode(errors="replace")
