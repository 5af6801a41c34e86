"""Text in an exported library: measuring it, and finding it in a hash table."""

import numpy as np

from earlyvote.runtime.library.records import TEXT_ENTRY, TEXT_TABLE
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper

NOT_FOUND = -2
_FACTOR, _MASK = 16_777_619, 2**32 - 1  # Those of the 32-bit FNV-1a hash.
_SPACE, _UNDERSCORE = b" _"


def hash_text(text: bytes) -> int:
    """Return the hash that `find_text` computes."""
    mixed = len(text)
    for byte in text:
        mixed = (mixed ^ byte) * _FACTOR & _MASK
    return mixed ^ mixed >> 15


@helper
def find_text(table: int, text: int, length: int, respells: bool) -> int:
    """Return the value of some text in a `TEXT_TABLE`, or `NOT_FOUND`.

    If ``respells``, each space is read as an underscore.
    """
    own, given, mixed = record_at(table, 0, TEXT_TABLE), memory_at(text, np.uint8), length & _MASK
    space = _UNDERSCORE if respells else _SPACE
    for index in range(length):
        mixed = (mixed ^ (space if given[index] == _SPACE else given[index])) * _FACTOR & _MASK
    place = mixed ^ mixed >> 15
    while True:
        entry = record_at(own.entries, place & own.mask, TEXT_ENTRY)
        if entry.length < 0:
            return NOT_FOUND
        if entry.length == length:
            known, index = memory_at(own.image + entry.text, np.uint8), 0
            while index < length and known[index] == (
                space if given[index] == _SPACE else given[index]
            ):
                index += 1
            if index == length:
                return int(entry.value)
        place += 1


@helper
def measure(text: int) -> int:
    """Return the length of text that ends with a zero byte."""
    length = 0
    while memory_at(text, np.uint8)[length]:
        length += 1
    return length


@helper
def are_same(first: int, second: int) -> bool:
    """Compare two texts that end with a zero byte."""
    one, other, index = memory_at(first, np.uint8), memory_at(second, np.uint8), 0
    while one[index] == other[index] and one[index]:
        index += 1
    return bool(one[index] == other[index])
