"""Gathering cells into a program's slots: a batch column by column, and a few rows cell by cell."""

import struct
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.tasks import Slots
from earlyvote.compiler.text import TextTable
from earlyvote.inputs.arrow_text import arrow_text
from earlyvote.inputs.column import Column
from earlyvote.inputs.frames import Frame, as_frame
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.requests import picker
from earlyvote.inputs.schema import Schema
from earlyvote.model.steps.formulas import Coder, Source
from earlyvote.model.steps.operations import Floats
from earlyvote.runtime.errors import DeclinedError

Fill = Callable[[int, int, Floats], None]
"""Writes a column's rows, from a start to a stop, into its slot."""
Gather = Callable[[int, int], tuple[Floats, bool]]
"""Returns the rows from a start to a stop, as the two arguments of `Program.run`."""

# pandas converts columns together if there are this many. That costs a copy, so rows are limited.
_FEWEST_TOGETHER, _MOST_TOGETHER = 8, 1 << 14
_PLAIN = {float, int, bool, np.float64, np.int64}
_REQUESTED = _PLAIN | {np.float32, np.int32, np.bool_}


class CellGatherer:
    """Gathers rows that are dicts, lists or tuples of Python's values."""

    def __init__(
        self, slots: Slots, n_slots: int, keys: Sequence[Any], is_request: bool = False
    ) -> None:
        """``keys`` has each column's key in a row."""
        self._numbers = picker([keys[source.column] for source in slots.numbers])
        self._categories = picker([keys[source.column] for source, _ in slots.coded])
        self._coders = [coder for _, coder in slots.coded]
        self._n_slots = n_slots  # Any slots after those that are read are working memory.
        self._pack = struct.Struct(f"{len(slots.numbers) + len(slots.coded)}d").pack_into
        self._types = _REQUESTED if is_request else _PLAIN
        self._is_request = is_request
        self._embedded = [
            (own, keys[own.source.column], struct.Struct(f"{own.width}d").pack_into)
            for own in slots.embedded
        ]
        self._are_floats = [source.kind == "float" for source in slots.numbers]

    def gather(self, rows: Sequence[Any]) -> Floats:
        """Return (n_rows, n_slots), or raise `DeclinedError`."""
        gathered = np.empty((len(rows), self._n_slots))
        memory, size = gathered.data, 8 * self._n_slots
        for place, row in enumerate(rows):
            self.write(row, memory, place * size)
        return gathered

    def write(self, row: Any, memory: memoryview, offset: int) -> None:
        """Write one row's slots as float64, from a byte offset on, or raise `DeclinedError`."""
        try:
            if not self._types.issuperset(map(type, numbers := self._numbers(row))):
                numbers = self._without_nulls(numbers)
            self._pack(memory, offset, *numbers, *map(getitem, self._coders, self._categories(row)))
            for own, key, pack in self._embedded:
                pack(memory, offset + 8 * own.first, *own.embed([row[key]]).tolist()[0])
        except (LookupError, TypeError, OverflowError, struct.error):
            raise DeclinedError from None

    def _without_nulls(self, numbers: Sequence[Any]) -> list[Any]:
        """None is NaN in a request, and in a column of floats. Decline any other odd cell."""
        for cell, is_float in zip(numbers, self._are_floats, strict=True):
            is_nan = cell is None and (is_float or self._is_request)
            if not (is_nan or type(cell) in self._types):
                raise DeclinedError
        return [np.nan if cell is None else cell for cell in numbers]


class ColumnGatherer:
    """Gathers arrays and frames, with no Python for each cell."""

    def __init__(self, slots: Slots, n_slots: int) -> None:
        self._slots, self._n_slots = slots, n_slots

    @cached_property
    def _texts(self) -> list[TextTable | None]:
        return [
            TextTable(coder)
            if source.kind in ("text", "category") and not coder.read_column
            else None
            for source, coder in self._slots.coded
        ]

    def open(self, tables: Sequence[Any]) -> Gather:
        frames = list(map(as_frame, tables))
        if len(tables) == 1 and not (self._slots.coded or self._slots.embedded):
            X, frame = tables[0], frames[0]
            if frame.plain_types if frame else getattr(X, "dtype", "O") != "O":
                return partial(self._gather_whole, read_rows(X, Schema(X.shape[1], None, "")).block)
        pairs = zip(tables, frames, strict=True)
        arrays = [None if f else np.asarray(X, getattr(X, "dtype", object)) for X, f in pairs]

        together = _plain_pandas_slots(self._slots, frames)

        def column_of(source: Source) -> Column:
            if (frame := frames[source.table]) is None:
                return Column(arrays[source.table][:, source.column])  # type: ignore[index]
            place = source.column
            column = Column(frame.native.iloc[:, place]) if together else frame.columns[place]
            return Column(column.cells()) if column.is_numpy and column.kind != "other" else column

        fills: list[Fill | None] = [
            None if slot in together else partial(_fill_numbers, column_of(source))
            for slot, source in enumerate(self._slots.numbers)
        ]
        for place, (source, coder) in enumerate(self._slots.coded):
            column = column_of(source)
            if coder.read_column:
                fills.append(partial(_fill_parsed, column, coder.read_column))
            elif column.has_pandas_codes:
                fills.append(partial(_take_codes, *_code_factors(column, coder)))
            elif (arrow_part := arrow_text(column)) is None:
                fills.append(partial(_fill_codes, column, coder))
            else:
                fills.append(
                    partial(_fill_text, arrow_part, self._texts[place], coder[column.null])
                )
        texts = [column_of(own.source) for own in self._slots.embedded]
        return partial(self._gather_columns, fills, texts, frames[0], together)

    def _gather_whole(
        self, block: Callable[..., Any], start: int, stop: int
    ) -> tuple[Floats, bool]:
        gathered, cells = np.empty((stop - start, self._n_slots)), block(start, stop)
        gathered[:, : len(self._slots.numbers)] = cells[:, self._places]
        return gathered, True

    @cached_property
    def _places(self) -> Any:
        places = [source.column for source in self._slots.numbers]
        return slice(len(places)) if places == list(range(len(places))) else np.array(places)

    def _gather_columns(
        self,
        fills: list[Fill | None],
        texts: list[Column],
        frame: Any,
        together: dict[int, int],
        start: int,
        stop: int,
    ) -> tuple[Floats, bool]:
        gathered = np.empty((self._n_slots, stop - start))
        if together:
            numbers = frame.part(start, stop).take(list(together.values()), axis=1)
            gathered[list(together)] = numbers.to_numpy(np.float64).T
        for fill, slot in zip(fills, gathered, strict=False):
            if fill is not None:
                fill(start, stop, slot)
        for embedder, column in zip(self._slots.embedded, texts, strict=True):
            embedder.fill(column, start, stop, gathered)
        return gathered, False


def _plain_pandas_slots(slots: Slots, frames: Sequence[Frame | None]) -> dict[int, int]:
    """Return the column of each slot that pandas should convert in one call, if there are enough.

    Taking one column out of a frame costs as much as gathering a thousand of its cells.
    """
    if len(frames) > 1 or (frame := frames[0]) is None or frame.library != "pandas":
        return {}
    if len(slots.numbers) < _FEWEST_TOGETHER or len(frame.native) > _MOST_TOGETHER:
        return {}
    are_plain = [isinstance(d, np.dtype) and d.kind in "fiub" and d.isnative for d in frame.dtypes]
    return {slot: s.column for slot, s in enumerate(slots.numbers) if are_plain[s.column]}


def _fill_numbers(column: Column, start: int, stop: int, slot: Floats) -> None:
    part = column.part(start, stop)
    cells = part.numbers(np.float64) if part.is_pandas else np.asarray(part.native)
    if column.kind == "object" and not _PLAIN.issuperset(map(type, cells)):
        raise DeclinedError
    try:
        slot[:] = cells
    except OverflowError:
        raise DeclinedError from None


def _fill_parsed(
    column: Column, read: Callable[[Column], Floats], start: int, stop: int, slot: Floats
) -> None:
    slot[:] = read(column.part(start, stop))


def _code_factors(column: Column, coder: Coder) -> tuple[Floats, NDArray[np.integer]]:
    """Return the code of each distinct value, and each cell's index among those values."""
    try:
        values, index = column.factorise()
    except TypeError:
        raise DeclinedError from None
    return np.fromiter(map(coder.__getitem__, values), np.float64, len(values)), index


def _take_codes(
    codes: Floats, index: NDArray[np.integer], start: int, stop: int, slot: Floats
) -> None:
    codes.take(index[start:stop], out=slot, mode="wrap")


def _fill_codes(column: Column, coder: Coder, start: int, stop: int, slot: Floats) -> None:
    _take_codes(*_code_factors(column.part(start, stop), coder), 0, stop - start, slot)


def _fill_text(
    arrow_part: Callable[[int, int], Any],
    table: Any,
    null: int,
    start: int,
    stop: int,
    slot: Floats,
) -> None:
    if not table.look_up(arrow_part(start, stop), null, slot):
        raise DeclinedError
