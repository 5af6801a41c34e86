"""Looking up Arrow's text where it lies, in a hash table of the known categories."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import inlined, kernel
from earlyvote.compiled.simd import pointer, read_at
from earlyvote.inputs.distinct import SPREAD
from earlyvote.transforms.formulas import Coder, Floats

_ENTRY = np.dtype(
    [("head", "u8"), ("tail", "u8"), ("address", "i8"), ("length", "i4"), ("code", "i4")]
)
_VIEW_BYTES, _MOST_INLINE = 16, 12
LAYOUTS = {"string": 4, "large_string": 8, "string_view": _VIEW_BYTES}
"""Arrow's types of text, with the bytes that each takes to say where a cell is."""


class _Chunk(NamedTuple):
    """One Arrow array. Addresses are plain integers."""

    layout: int
    first: int
    """The array's offset into its buffers."""
    validity: int
    """The address of its bitmap, or 0 if it has no nulls."""
    cells: int
    """That of its offsets or views."""
    buffers: NDArray[np.int64]
    """(n_buffers, 2) The address and the size of each buffer of characters."""


class TextTable:
    def __init__(self, coder: Coder) -> None:
        known = [text for text in coder if isinstance(text, str)]
        encoded = [text.encode(errors="surrogatepass") for text in known]
        self._characters = np.frombuffer(b"".join(encoded) + bytes(8), np.uint8)
        self._other = coder[max(known, key=len, default="") + "?"]  # No known text is so long.
        self._entries = np.zeros(1 << (8 * len(known) + 1).bit_length(), _ENTRY)
        self._entries["length"] = -1
        lengths = np.array(list(map(len, encoded)), np.int64)
        codes = np.array([coder[text] for text in known], np.int64)
        _insert(self._characters.ctypes.data, lengths, codes, self._entries)

    def look_up(self, chunks: Any, null_code: int, out: Floats) -> bool:
        """Fill ``out`` (n_rows,) for a chunked array. Return False if its buffers are damaged."""
        done = 0
        for array in chunks.chunks:
            if len(array) == 0:
                continue
            validity, cells, *texts = array.buffers()
            buffers = [(0, 0) if text is None else (text.address, text.size) for text in texts]
            chunk = _Chunk(
                LAYOUTS[str(array.type)],
                array.offset,
                0 if validity is None else validity.address,
                cells.address,
                np.array(buffers, np.int64).reshape(-1, 2),
            )
            part, done = out[done : done + len(array)], done + len(array)
            if not _look_up(chunk, self._entries, self._other, null_code, part):
                return False
        return True


@inlined
def _fingerprint(address: Any, length: Any, end: Any) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Give a text's first and last eight bytes, and its hash. Memory can be read up to ``end``."""
    if address + 8 <= end:
        unused = np.uint64(4 * max(8 - length, 0))  # One shift by all 64 bits would be undefined.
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


@kernel
def _insert(
    address: int, lengths: NDArray[np.int64], codes: NDArray[np.int64], entries: NDArray[np.void]
) -> None:
    """Put the texts that follow each other from ``address`` on into ``entries`` (2**n,)."""
    for index in range(len(lengths)):
        head, tail, hashed = _fingerprint(address, lengths[index], address + lengths[index] + 8)
        slot = np.int64(hashed) * len(entries) >> 31
        while entries[slot].length >= 0:
            slot = slot + 1 & len(entries) - 1
        entry = entries[slot]
        entry.head, entry.tail, entry.address = head, tail, address
        entry.length, entry.code = lengths[index], codes[index]
        address += lengths[index]


@kernel
def _look_up(
    chunk: _Chunk, entries: NDArray[np.void], other_code: int, null_code: int, out: Floats
) -> bool:
    """Fill ``out`` (n_rows,) with the codes. Return False at a cell that leaves its buffer."""
    layout, buffers, codes = chunk.layout, pointer(chunk.buffers, 0), pointer(out, 0)
    for row in range(len(out)):
        index = chunk.first + row
        if (
            chunk.validity
            and not read_at(chunk.validity + (index >> 3), 0, np.uint8) >> (index & 7) & 1
        ):
            codes[row] = null_code
            continue
        cell, buffer = chunk.cells + index * layout, np.int64(0)
        if layout == _VIEW_BYTES:
            length, start = (
                np.int64(read_at(cell, 0, np.int32)),
                np.int64(read_at(cell + 12, 0, np.int32)),
            )
            buffer = np.int64(read_at(cell + 8, 0, np.int32))
        elif layout == 8:
            start = read_at(cell, 0, np.int64)
            length = read_at(cell + 8, 0, np.int64) - start
        else:
            start = np.int64(read_at(cell, 0, np.int32))
            length = read_at(cell + 4, 0, np.int32) - start
        if layout == _VIEW_BYTES and 0 <= length <= _MOST_INLINE:
            address, end = cell + 4, cell + _VIEW_BYTES
        elif 0 <= buffer < len(chunk.buffers) and 0 <= start <= buffers[2 * buffer + 1] - length:
            address, end = (
                buffers[2 * buffer] + start,
                buffers[2 * buffer] + buffers[2 * buffer + 1],
            )
        else:
            return False
        if length < 0:
            return False

        head, tail, hashed = _fingerprint(address, length, end)
        slot, code = np.int64(hashed) * len(entries) >> 31, other_code
        while entries[np.uint64(slot)].length >= 0:
            entry = entries[np.uint64(slot)]
            differing = entry.head ^ head | entry.tail ^ tail | np.uint64(entry.length ^ length)
            for at in range(8, length - 8 if differing == 0 else 0, 8):
                known = read_at(entry.address + at, 0, np.uint64)
                differing |= read_at(address + at, 0, np.uint64) ^ known
            if differing == 0:
                code = entry.code
                break
            slot = slot + 1 & len(entries) - 1
        codes[row] = code
    return True
