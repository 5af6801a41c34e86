"""CatBoost's counters as hash tables, and the kernel that computes the trees' columns from them.

The counters are the target statistics of Prokhorenkova et al., "CatBoost: unbiased boosting with
categorical features". See `model.steps.counter_keys` for how their keys are made. Each projection
has an open-addressing hash table with linear probing.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.steps.counter_keys import (
    ABOVE_OR_NAN,
    CATEGORY,
    EQUALS,
    FACTOR,
    Projection,
    Term,
)
from earlyvote.support.jit.decorators import entry_point, inlined, kernel
from earlyvote.support.jit.simd import load, pointer, read_at, store
from earlyvote.support.jit.types import Pointer

_TILE = 256
_WORD = 8
_TERM = np.dtype([("kind", "i8"), ("slot", "i8"), ("operand", "f8"), ("weight", "u8")])
_TABLE = np.dtype(
    [
        ("first_term", "i8"),
        ("end_term", "i8"),
        ("first_entry", "i8"),
        ("n_bits", "i8"),
        ("first_byte", "i8"),
        ("record_bytes", "i8"),
        ("n_counters", "i8"),
    ]
)


class _Arrays(NamedTuple):
    terms: NDArray[np.void]
    """The flags' terms, and then the terms of each table."""
    tables: NDArray[np.void]
    entries: NDArray[np.int32]
    """For each table, 2**n_bits record numbers. Record 0 has no key, so 0 marks an empty entry."""
    records: NDArray[np.uint8]
    """Each record is a key followed by its ranks, padded to whole 8-byte words."""


class CounterTables:
    """Computes the trees' columns: the numbers unchanged, then the flags, then the counters."""

    def __init__(
        self, numbers: Sequence[int], flags: Sequence[Term], projections: Sequence[Projection]
    ) -> None:
        """``numbers`` has the slots that are passed on unchanged."""
        self._numbers, self._flags, self._projections = (
            np.array(numbers, np.intp),
            flags,
            projections,
        )
        self.width = len(numbers) + len(flags) + sum(p.ranks.shape[1] for p in projections)
        self._narrower: dict[bytes, CounterTables] = {}
        terms, tables, n_entries, n_bytes = _with_weights(flags), [], 0, 0
        entries, records = [np.empty(0, np.int32)], [np.empty(0, np.uint8)]
        for own_terms, keys, ranks in projections:
            # A collision costs a mispredicted branch, so small tables are made very sparse.
            n_wanted = max(4 * len(keys), min(64 * len(keys), 2047))
            n_bits, n_counters = max(n_wanted.bit_length(), 1), ranks.shape[1]
            record = np.zeros((len(ranks), _WORD + n_counters + -n_counters % _WORD), np.uint8)
            record.view(np.uint64)[1:, 0], record[:, _WORD : _WORD + n_counters] = keys, ranks
            entries.append(np.zeros(1 << n_bits, np.int32))
            _insert(np.array(keys), n_bits, entries[-1])
            records.append(record.ravel())
            span = len(terms), len(terms) + len(own_terms)
            tables.append((*span, n_entries, n_bits, n_bytes, record.shape[1], n_counters))
            terms += _with_weights(own_terms)
            n_entries, n_bytes = n_entries + (1 << n_bits), n_bytes + record.size
        self._arrays = _Arrays(
            np.array(terms, _TERM),
            np.array(tables, _TABLE),
            np.concatenate(entries),
            np.concatenate(records),
        )
        self._fill: Callable[..., None] | None = None

    def on_columns(self, columns: NDArray[np.int32]) -> "CounterTables":
        """Return the tables that compute only some ``columns``, which ascend."""
        if (found := self._narrower.get(columns.tobytes())) is not None:
            return found
        widths = [
            len(self._numbers),
            len(self._flags),
            *(p.ranks.shape[1] for p in self._projections),
        ]
        is_wanted = np.isin(np.arange(self.width), columns)
        numbers, flags, *counters = np.split(is_wanted, np.cumsum(widths)[:-1])
        pairs = zip(self._projections, counters, strict=True)
        found = self._narrower[columns.tobytes()] = CounterTables(
            self._numbers[numbers].tolist(),
            list(itertools.compress(self._flags, flags)),
            [whole._replace(ranks=whole.ranks[:, own]) for whole, own in pairs if own.any()],
        )
        return found

    def run(self, gathered: NDArray[np.float32], start: int, stop: int) -> NDArray[np.float32]:
        """Return (stop - start, width).

        ``gathered`` must be C-contiguous, with every term's slot.
        """
        out = np.empty((stop - start, self.width), np.float32)
        arguments = self.arguments(gathered, start, out, np.empty)
        if (fill := self._fill) is None:
            fill = self._fill = entry_point(fill_columns, *arguments)
        fill(*arguments)
        return out

    def arguments(
        self, gathered: NDArray[Any], start: int, out: NDArray[Any], empty: Callable[..., Any]
    ) -> tuple[Any, ...]:
        """Return the arguments of `fill_columns`. ``empty`` makes its working memory."""
        n_numbers, n_rows = len(self._numbers), min(len(out), _TILE)
        keys = empty(n_rows, np.uint64)
        tile = empty(n_rows * (self.width - n_numbers + _WORD), np.uint8)
        return gathered, start, self._numbers, len(self._flags), *self._arrays, keys, tile, out


def _with_weights(terms: Sequence[Term]) -> list[tuple[Any, ...]]:
    """Append a weight to each term, so that a key is the weighted sum of the terms' values."""
    return [(*t, pow(FACTOR, len(terms) + 1 - place, 2**64)) for place, t in enumerate(terms)]


@inlined
def _home(key: Any, n_bits: Any) -> Any:
    """Return the entry at which probing starts. A key's high bits are already well mixed."""
    return np.int64(key >> np.uint64(64 - n_bits))


@kernel
def _insert(keys: NDArray[np.uint64], n_bits: int, entries: NDArray[np.int32]) -> None:
    """Insert ``keys``, numbered from 1, into ``entries`` (2**n_bits,).

    ``entries`` must be all zero, and longer than ``keys``.
    """
    for index in range(len(keys)):
        entry = _home(keys[index], n_bits)
        while entries[entry]:
            entry = entry + 1 & len(entries) - 1
        entries[entry] = index + 1


@kernel
def fill_columns(
    gathered: NDArray[np.float32],
    start: int,
    numbers: NDArray[np.intp],
    n_flags: int,
    terms: NDArray[np.void],
    tables: NDArray[np.void],
    entries: NDArray[np.int32],
    records: NDArray[np.uint8],
    tile_keys: NDArray[np.uint64],
    tile_bytes: NDArray[np.uint8],
    out: NDArray[np.float32],
) -> None:
    """Fill ``out`` (n_rows, width) from the rows of ``gathered`` that begin at ``start``.

    Rows are processed one tile at a time. For each row, ``tile_keys`` holds a key, and
    ``tile_bytes`` holds a byte for each flag and counter, plus a spare word. Using bytes keeps the
    whole tile in the CPU cache while it is filled.
    """
    (n_rows, width), slot_step, n_numbers = out.shape, gathered.shape[1], len(numbers)
    n_bytes, keys, tile = width - n_numbers, pointer(tile_keys, 0), pointer(tile_bytes, 0)
    pitch = n_bytes + _WORD
    for first in range(0, n_rows, _TILE):
        n, place = min(_TILE, n_rows - first), n_flags
        address = np.int64(gathered.ctypes.data) + 4 * (start + first)
        for flag in range(n_flags):
            cells, wanted = address + 4 * slot_step * terms[flag].slot, terms[flag].operand
            for row in range(n):
                tile[row * pitch + flag] = read_at(cells, row, np.int32) == wanted
        for index in range(len(tables)):
            table = tables[index]
            for row in range(n):
                keys[row] = 0
            for own in range(table.first_term, table.end_term):
                term = terms[own]
                _add_term(term, address + 4 * slot_step * term.slot, keys, n)
            _copy_ranks(table, entries, records, keys, n, pointer(tile, place), pitch)
            place += table.n_counters
        for row in range(n):
            target, source = pointer(out, (first + row) * width), pointer(tile, row * pitch)
            for column in range(n_numbers):
                slot = pointer(numbers, 0)[column]
                target[column] = read_at(address, slot * slot_step + row, np.float32)
            target = pointer(target, n_numbers)
            for column in range(n_bytes):
                target[column] = source[column]


@inlined
def _add_term(term: Any, cells: int, keys: Pointer[np.uint64], n: int) -> None:
    """Add a term's weighted value to ``keys`` (n,). ``cells`` is the rows' address in its slot."""
    weight, operand, nothing = term.weight, term.operand, np.uint64(0)
    if term.kind == CATEGORY:
        for row in range(n):  # CatBoost sign-extends a hash to 64 bits.
            keys[row] += weight * np.uint64(np.int64(read_at(cells, row, np.int32)))
    elif term.kind == EQUALS:
        for row in range(n):
            keys[row] += weight if read_at(cells, row, np.int32) == operand else nothing
    else:
        takes_nan = term.kind == ABOVE_OR_NAN
        for row in range(n):
            x = read_at(cells, row, np.float32)
            keys[row] += weight if (x > operand) | ((x != x) & takes_nan) else nothing


@inlined
def _copy_ranks(
    table: Any,
    all_entries: NDArray[np.int32],
    all_records: NDArray[np.uint8],
    keys: Pointer[np.uint64],
    n: int,
    tile: Pointer[np.uint8],
    pitch: int,
) -> None:
    """Look up ``keys`` (n,), and write each key's ranks to its row of ``tile``, in whole words."""
    entries, n_bits, size = (
        pointer(all_entries, table.first_entry),
        table.n_bits,
        table.record_bytes,
    )
    records = pointer(all_records, table.first_byte)
    address = np.int64(all_records.ctypes.data) + table.first_byte
    for row in range(n):
        key = keys[row]
        entry = _home(key, n_bits)
        at = entries[entry] * size
        # Stop at an empty entry or at the key, in one test. A separate branch on whether the key is
        # known would often be mispredicted.
        while min(np.uint64(at), read_at(address + at, 0, np.uint64) ^ key):
            entry = entry + 1 & (1 << n_bits) - 1
            at = entries[entry] * size
        store(tile, row * pitch, load(records, at + _WORD, 8))
        for done in range(_WORD, size - _WORD, _WORD):
            store(tile, row * pitch + done, load(records, at + _WORD + done, 8))
