"""Text in an exported library: measuring it, and finding it in a hash table."""

from typing import Any

import numpy as np
from numba import types

from earlyvote.runtime.library.records import TEXT_ENTRY, TEXT_TABLE
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import read_at

NOT_FOUND = -2
_FACTOR, _WORD = 0x9E37_79B9_7F4A_7C15, 2**64  # The factor of Fibonacci hashing.
_SPREAD, _ALL_BITS = np.uint64(_FACTOR), np.uint64(_WORD - 1)
_compare = types.ExternalFunction("strcmp", types.int32(types.int64, types.int64))


def hash_text(text: bytes) -> int:
    """Return the hash that `find_text` computes."""
    mixed = (int.from_bytes(text[:8], "little") + len(text)) * _FACTOR % _WORD
    for word in (*(text[at : at + 8] for at in range(8, len(text) - 8, 8)), text[-8:]):
        mixed = (mixed >> 32 ^ mixed ^ int.from_bytes(word, "little")) * _FACTOR % _WORD
    return mixed >> 33


@inlined
def _short_word(text: int, length: int) -> Any:
    """Return a text of fewer than eight bytes as one word, without reading beyond it."""
    if length >= 4:
        last = np.uint64(read_at(text + length - 4, 0, np.uint32)) << np.uint64(8 * (length - 4))
        return np.uint64(read_at(text, 0, np.uint32)) | last
    word = np.uint64(0)
    for index in range(3):
        if index < length:
            word |= np.uint64(read_at(text, index, np.uint8)) << np.uint64(8 * index)
    return word


@inlined
def find_text_inline(table: Any, text: int, length: int, n_readable: int) -> int:
    """Like `find_text`, given the record, and how many bytes may be read from ``text`` on.

    Text of up to 16 bytes is hashed and compared by its first and last eight, without a loop.
    """
    unused, last = np.uint64(4 * max(8 - length, 0)), max(length - 8, 0)
    mask = _ALL_BITS >> unused >> unused  # One shift by 64 bits would be undefined.
    if n_readable >= 8:
        head, tail = read_at(text, 0, np.uint64) & mask, read_at(text + last, 0, np.uint64) & mask
    else:
        head = tail = _short_word(text, length)
    mixed, at = (head + np.uint64(length)) * _SPREAD, 8
    while at < last:
        word = read_at(text + at, 0, np.uint64)
        mixed, at = (mixed >> np.uint64(32) ^ mixed ^ word) * _SPREAD, at + 8
    place = np.int64((mixed >> np.uint64(32) ^ mixed ^ tail) * _SPREAD >> np.uint64(33))
    while True:
        entry = record_at(table.entries, place & table.mask, TEXT_ENTRY)
        if entry.length == length:
            known, at = table.image + entry.text, 8  # The image goes on after its last text.
            unlike = (
                read_at(known, 0, np.uint64) ^ head | read_at(known + last, 0, np.uint64) ^ tail
            )
            while at < last and unlike == 0:
                unlike = read_at(known + at, 0, np.uint64) ^ read_at(text + at, 0, np.uint64)
                at += 8
            if unlike & mask == 0:
                return int(entry.value)
        elif entry.length < 0:
            return NOT_FOUND
        place += 1


@helper
def find_text(table: int, text: int, length: int) -> int:
    """Return the value of some text in a `TEXT_TABLE`, or `NOT_FOUND`."""
    return find_text_inline(record_at(table, 0, TEXT_TABLE), text, length, length)


@helper
def is_made_of(table: int, text: int, length: int) -> bool:
    """Whether some text is not empty, and has only characters that are in a `TEXT_TABLE`."""
    at = 0
    while at < length:
        lead = read_at(text, at, np.uint8)
        size = 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
        if at + size > length or find_text(table, text + at, size) == NOT_FOUND:
            return False
        at += size
    return length > 0


@helper
def measure(text: int) -> int:
    """Return the length of text that ends with a zero byte."""
    length = 0
    while memory_at(text, np.uint8)[length]:
        length += 1
    return length


@inlined
def are_same(first: int, second: int) -> bool:
    """Compare two texts that end with a zero byte."""
    return bool(_compare(first, second) == 0)
