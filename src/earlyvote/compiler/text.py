"""Looking up the category codes of Arrow text directly in its buffers.

The known categories are in an open-addressing hash table, with Fibonacci hashing and linear
probing. Each entry holds its text's first and last eight bytes, so that a string of up to 16 bytes
is compared without reading any other memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.arrow_text import Chunk, each_chunk, find_text, is_null_at
from earlyvote.inputs.distinct import SPREAD
from earlyvote.model.steps.formulas import Coder
from earlyvote.model.steps.operations import Floats
from earlyvote.support.jit.decorators import deferrable, fills_few_rows, inlined, kernel
from earlyvote.support.jit.simd import pointer, read_at

_ENTRY = np.dtype(
    [("head", "u8"), ("tail", "u8"), ("offset", "i8"), ("length", "i4"), ("code", "i4")]
)
"""A text's characters are ``offset`` bytes after the table's first entry."""


class StringTable:
    """A hash table for `find_code`. Its ``entries`` are valid only while this object lives."""

    def __init__(self, texts: Sequence[str], codes: Sequence[int], slots_per_text: int) -> None:
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        self._characters = np.frombuffer(b"".join(encoded) + bytes(8), np.uint8)
        self.entries = np.zeros(1 << (slots_per_text * len(texts) + 1).bit_length(), _ENTRY)
        self.entries["length"] = -1
        lengths = np.array(list(map(len, encoded)), np.int64)
        _insert(self._characters.ctypes.data, lengths, np.array(codes, np.int64), self.entries)

    def to_bytes(self) -> bytes:
        """Return the entries followed by their characters, which are valid at any address."""
        moved, start = self.entries.copy(), self._characters.ctypes.data - self.entries.ctypes.data
        moved["offset"][moved["length"] >= 0] += moved.nbytes - start
        return moved.tobytes() + self._characters.tobytes()


class TextTable(StringTable):
    def __init__(self, coder: Coder) -> None:
        known = [text for text in coder if isinstance(text, str)]
        super().__init__(known, [coder[text] for text in known], 8)
        # The code of unknown text. This string is longer than any known one, so it is unknown.
        self._other = coder[max(known, key=len, default="") + "?"]

    def look_up(self, chunks: Any, null_code: int, out: Floats) -> bool:
        """Fill ``out`` (n_rows,) with a chunked array's codes. Return False if it is damaged."""
        return all(
            _look_up(chunk, self.entries, self._other, null_code, out[rows])
            for chunk, rows in each_chunk(chunks)
        )


@inlined
def _fingerprint(address: Any, length: Any, end: Any) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Return a string's first and last eight bytes, and its hash. Memory is readable to ``end``."""
    if address + 8 <= end:
        # Shift twice, since one shift by 64 bits is undefined.
        unused = np.uint64(4 * max(8 - length, 0))
        mask = ~np.uint64(0) >> unused >> unused
        head = read_at(address, 0, np.uint64) & mask
        tail = read_at(address + max(length - 8, 0), 0, np.uint64) & mask
    else:
        head = np.uint64(0)
        for index in range(length):
            head |= np.uint64(read_at(address + index, 0, np.uint8)) << np.uint64(8 * index)
        tail = head
    mixed = (head + np.uint64(length)) * SPREAD
    for index in range(8, length - 8, 8):
        mixed = (mixed >> np.uint64(32) ^ mixed ^ read_at(address + index, 0, np.uint64)) * SPREAD
    return head, tail, (mixed >> np.uint64(32) ^ mixed ^ tail) * SPREAD >> np.uint64(33)


@inlined
def find_code(entries: NDArray[np.void], address: Any, length: Any, end: Any, other: int) -> Any:
    """Return a string's code, or ``other`` if it is unknown. Memory is readable to ``end``."""
    head, tail, hashed = _fingerprint(address, length, end)
    slot = np.int64(hashed) * len(entries) >> 31
    while entries[np.uint64(slot)].length >= 0:
        entry = entries[np.uint64(slot)]
        differing = entry.head ^ head | entry.tail ^ tail | np.uint64(entry.length ^ length)
        for at in range(8, length - 8 if differing == 0 else 0, 8):
            known = read_at(np.int64(entries.ctypes.data) + entry.offset + at, 0, np.uint64)
            differing |= read_at(address + at, 0, np.uint64) ^ known
        if differing == 0:
            return np.int64(entry.code)
        slot = slot + 1 & len(entries) - 1
    return other


@deferrable(lambda *_: True)
@kernel
def _insert(
    address: int, lengths: NDArray[np.int64], codes: NDArray[np.int64], entries: NDArray[np.void]
) -> None:
    """Insert the strings that lie end to end from ``address`` into ``entries`` (2**n,)."""
    for index in range(len(lengths)):
        head, tail, hashed = _fingerprint(address, lengths[index], address + lengths[index] + 8)
        slot = np.int64(hashed) * len(entries) >> 31
        while entries[slot].length >= 0:
            slot = slot + 1 & len(entries) - 1
        entry = entries[slot]
        entry.head, entry.tail, entry.offset = head, tail, address - np.int64(entries.ctypes.data)
        entry.length, entry.code = lengths[index], codes[index]
        address += lengths[index]


@deferrable(fills_few_rows)
@kernel
def _look_up(
    chunk: Chunk, entries: NDArray[np.void], other_code: int, null_code: int, out: Floats
) -> bool:
    """Fill ``out`` (n_rows,) with the codes. Return False if a cell lies outside its buffer."""
    codes = pointer(out, 0)
    for row in range(len(out)):
        if is_null_at(chunk, row):
            codes[row] = null_code
            continue
        address, length, end = find_text(chunk, row)
        if length < 0:
            return False
        codes[row] = find_code(entries, address, length, end, other_code)
    return True
