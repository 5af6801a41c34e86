"""The kernel that cuts UTF-8 texts into terms, counts them, and weights the counts.

It copies a text's units (words or characters) to a *line*, and notes where each one starts. Every
n-gram is then a span of that line, which is looked up or hashed without making a string. A bitmap
of two levels marks the columns that were counted, so they come out in order without a sort.

The case and the accents must have been changed already. The bytes must be what Python's encoder
produces, in which a lone surrogate may stand as three bytes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.text import find_code
from earlyvote.support.jit.decorators import deferrable, helper, inlined, kernel
from earlyvote.support.jit.simd import lowest_bit, pointer, read_at
from earlyvote.support.jit.types import Pointer

WORDS, TOKENS, CHARACTERS, PADDED_WORDS = range(4)
"""The ways to cut a text. With `TOKENS` it is already cut, and `TOKEN_END` follows each word."""
TOKEN_END = 0xFF  # UTF-8 never has this byte.
IS_WORD, IS_SPACE = 1, 2
"""The classes of characters. Any other character has the class 0."""
NORMS = None, "l1", "l2"
SMALLEST, LARGEST = 1e-20, 1e20
"""The kernel declines a weight whose magnitude is outside this range, before its factor."""
SPARE = 16
"""A line and its cuts must be this much longer than the longest text."""
OPTIONS = np.dtype(
    [
        ("cutting", "i8"),
        ("shortest_word", "i8"),
        ("shortest", "i8"),
        ("longest", "i8"),
        ("n_hashed", "i8"),  # The number of columns if terms are hashed, and otherwise 0.
        ("is_signed", "i8"),
        ("binary", "i8"),
        ("count_norm", "i8"),  # An index into NORMS: the norm that comes before TF-IDF.
        ("norm", "i8"),
        ("is_narrow", "i8"),  # Whether the counts and weights are float32.
        ("rounds", "i8"),  # Whether a weight is rounded to float32 after its factor.
        ("takes_zero", "i8"),  # Whether an entry may be 0, as where signed hashes cancel.
    ]
)
_SPACE, _MOST_COUNTED = 32, 1 << 24  # Beyond that, float32 does not count exactly.

Bytes = Pointer[np.uint8]
Doubles = NDArray[np.float64]


@inlined
def _read_character(text: Bytes, at: int, classes: Bytes) -> tuple[int, int]:
    """Return the size in bytes and the class of the character that starts at ``at``."""
    point: Any = np.int64(text[at])
    size = 1
    if point >= 0x80:
        size = 2 + (point >= 0xE0) + (point >= 0xF0)
        point &= 0x7F >> size
        for later in range(1, size):
            point = point << 6 | text[at + later] & 0x3F
    return size, classes[point]


@inlined
def _rotated(word: Any, bits: int) -> Any:
    word = np.uint32(word)
    return np.uint32(word << np.uint32(bits) | word >> np.uint32(32 - bits))


@inlined
def _murmur(address: Any, length: Any) -> Any:
    """Return the hash that `murmur_hashes` does. Memory is readable 4 bytes past the end."""
    state, n_words = np.uint32(0), length >> 2
    for index in range(n_words + 1):
        word = read_at(address, index, np.uint32)
        if index == n_words:
            word = np.uint32(word & (1 << 8 * (length & 3)) - 1)
        mixed = _rotated(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        state = np.uint32(state ^ mixed)
        if index < n_words:
            state = np.uint32(_rotated(state, 13) * np.uint32(5) + np.uint32(0xE6546B64))
    state = np.uint32(state ^ np.uint32(length))
    state = np.uint32((state ^ state >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    state = np.uint32((state ^ state >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.int64(np.int32(state ^ state >> np.uint32(16)))


@helper
def _cut_words(
    text: Bytes,
    at: int,
    end: int,
    classes: Bytes,
    options: Any,
    stop_words: NDArray[np.void],
    line: NDArray[np.uint8],
    cuts: Pointer[np.int64],
) -> int:
    """Copy the words to ``line``, each followed by a space. Return their number."""
    copy, address, is_cut = pointer(line, 0), np.int64(line.ctypes.data), options.cutting == TOKENS
    n_words = filled = 0
    while at < end:
        first, n_characters = filled, 0
        while at < end:
            # Most characters are ASCII letters, which need no decoding.
            while not is_cut and at < end and text[at] < 0x80 and classes[text[at]] == IS_WORD:
                copy[filled] = text[at]
                at, filled, n_characters = at + 1, filled + 1, n_characters + 1
            if at == end:
                break
            if is_cut:
                size, is_inside = 1, text[at] != TOKEN_END
            else:
                size, kind = _read_character(text, at, classes)
                is_inside = kind == IS_WORD
            at += size
            if not is_inside:
                break
            copy[filled] = text[at - size]
            for later in range(1, size):
                copy[filled + later] = text[at - size + later]
            filled, n_characters = filled + size, n_characters + 1
        is_kept = n_characters >= options.shortest_word
        if is_kept and len(stop_words):
            start, length = address + first, filled - first
            is_kept = find_code(stop_words, start, length, address + len(line), -1) < 0
        if is_kept:
            copy[filled], cuts[n_words] = _SPACE, first
            n_words, filled = n_words + 1, filled + 1
        else:
            filled = first
    cuts[n_words] = filled
    return n_words


@helper
def _cut_characters(
    text: Bytes, at: int, end: int, classes: Bytes, pads: bool, copy: Bytes, cuts: Pointer[np.int64]
) -> tuple[int, int]:
    """Copy characters to the line. Return their number, and where the next call should go on.

    With ``pads``, copy up to the next whitespace, and add a space on both sides. Otherwise copy the
    whole text, with one space in place of each run of two or more whitespace characters.
    """
    copy[0], cuts[0] = _SPACE, 0
    n_units = filled = 1 if pads else 0
    follows_space = False
    while at < end:
        size, kind = _read_character(text, at, classes)
        at += size
        if kind == IS_SPACE and pads:
            break
        if kind == IS_SPACE and follows_space:
            filled = cuts[n_units - 1] + 1
            copy[filled - 1] = _SPACE
            continue
        for later in range(size):
            copy[filled + later] = text[at - size + later]
        cuts[n_units], follows_space = filled, kind == IS_SPACE
        n_units, filled = n_units + 1, filled + size
    if pads:
        copy[filled], cuts[n_units] = _SPACE, filled
        n_units, filled = n_units + 1 if n_units > 1 else 0, filled + 1
    cuts[n_units] = filled
    return n_units, at


@helper
def _count_ngrams(
    line: NDArray[np.uint8],
    cuts: Pointer[np.int64],
    n_units: int,
    options: Any,
    vocabulary: NDArray[np.void],
    counts: Pointer[np.int64],
    marks: Pointer[np.uint64],
    groups: Pointer[np.uint64],
) -> None:
    """Count the line's n-grams. Mark their columns in ``marks``, and those words in ``groups``."""
    address, shortest, n_hashed = np.int64(line.ctypes.data), options.shortest, options.n_hashed
    gap = 1 if options.cutting <= TOKENS else 0  # The space after the last word is left out.
    if options.cutting == PADDED_WORDS:  # A word that is too short for any n-gram counts as one.
        shortest = max(min(shortest, n_units), 1)
    for n in range(shortest, min(options.longest, n_units) + 1):
        for first in range(n_units - n + 1):
            start, length, sign = address + cuts[first], cuts[first + n] - cuts[first] - gap, 1
            if n_hashed:
                hashed = _murmur(start, length)
                column = np.int64(np.uint32(abs(hashed)) % np.uint32(n_hashed))
                sign -= 2 * (options.is_signed and hashed < 0)
            else:
                column = find_code(vocabulary, start, length, address + len(line), -1)
                if column < 0:
                    continue
            counts[column] += sign
            marks[column >> 6] |= np.uint64(1) << np.uint64(column & 63)
            groups[column >> 12] |= np.uint64(1) << np.uint64(column >> 6 & 63)


@helper
def _collect(
    counts: Pointer[np.int64],
    marks: Pointer[np.uint64],
    groups: NDArray[np.uint64],
    columns: Pointer[np.int32],
    values: Pointer[np.float64],
) -> int:
    """Move the counts to a list of entries, and clear them. Return the number of entries."""
    n_entries, own = 0, pointer(groups, 0)
    for index in range(len(groups)):
        while own[index]:
            word = index << 6 | lowest_bit(own[index])
            own[index] &= own[index] - np.uint64(1)
            left, marks[word] = marks[word], 0
            while left:
                column = word << 6 | lowest_bit(left)
                left &= left - np.uint64(1)
                columns[n_entries], values[n_entries] = column, counts[column]
                counts[column] = 0
                n_entries += 1
    return n_entries


@inlined
def _rounded(value: float, is_narrow: int) -> Any:
    return np.float64(np.float32(value)) if is_narrow else value


@helper
def _normalise(values: Pointer[np.float64], n: int, norm: int, is_narrow: int) -> None:
    total = 0.0
    for index in range(n if norm else 0):
        value = values[index]
        total += abs(value) if norm == 1 else _rounded(value * value, is_narrow)
    size = total if norm == 1 else math.sqrt(total)
    for index in range(n if total != 0 else 0):
        values[index] = _rounded(values[index] / size, is_narrow)


@deferrable()
@kernel
def count_terms(
    ends: NDArray[np.int64],
    data: NDArray[np.uint8],
    classes: NDArray[np.uint8],
    logarithms: Doubles,
    line: NDArray[np.uint8],
    cuts: NDArray[np.int64],
    counts: NDArray[np.int64],
    marks: NDArray[np.uint64],
    groups: NDArray[np.uint64],
    settings: NDArray[np.void],
    vocabulary: NDArray[np.void],
    stop_words: NDArray[np.void],
    idf: Doubles,
    places: NDArray[np.int32],
    factors: Doubles,
    starts: NDArray[np.intp],
    columns: NDArray[np.int32],
    values: Doubles,
) -> int:
    """Fill the sparse rows ``starts``, ``columns`` and ``values``, and return the entries' number.

    Return -1 to decline. Text i is ``data`` up to ``ends[i]``, from where the one before it ends.

    ``classes`` has an entry for each code point. ``logarithms`` has the sublinear weight of each
    count. ``idf``, ``places`` and ``factors`` have an entry for each term: ``places`` its output
    column, or -1 to leave it out. ``logarithms``, ``stop_words``, ``idf`` and ``factors`` may be
    empty. ``counts``, ``marks`` and ``groups`` must be zeros, and are zeros again afterwards.
    """
    options, text, kinds, at = settings[0], pointer(data, 0), pointer(classes, 0), 0
    tally, marked, cut_at = pointer(counts, 0), pointer(marks, 0), pointer(cuts, 0)
    is_narrow, pads = options.is_narrow, options.cutting == PADDED_WORDS
    starts[0] = n_written = 0
    for row in range(len(ends)):
        end = ends[row]
        while at < end:
            if options.cutting <= TOKENS:
                n_units = _cut_words(text, at, end, kinds, options, stop_words, line, cut_at)
                at = end
            else:
                n_units, at = _cut_characters(text, at, end, kinds, pads, pointer(line, 0), cut_at)
            grouped = pointer(groups, 0)
            _count_ngrams(line, cut_at, n_units, options, vocabulary, tally, marked, grouped)

        terms, weights = pointer(columns, n_written), pointer(values, n_written)
        n_entries = _collect(tally, marked, groups, terms, weights)
        for entry in range(n_entries):
            count = 1.0 if options.binary else weights[entry]
            if abs(count) >= _MOST_COUNTED or (len(logarithms) and not 0 < count < len(logarithms)):
                return -1
            weights[entry] = pointer(logarithms, 0)[int(count)] if len(logarithms) else count
        if options.count_norm:
            _normalise(weights, n_entries, options.count_norm, is_narrow)
        for entry in range(n_entries if len(idf) else 0):
            weights[entry] = _rounded(weights[entry] * pointer(idf, 0)[terms[entry]], is_narrow)
        _normalise(weights, n_entries, options.norm, is_narrow)

        n_kept = 0
        for entry in range(n_entries):
            term, weight = terms[entry], weights[entry]
            place = pointer(places, 0)[term]
            is_plain_zero = weight == 0 and (options.takes_zero != 0 or place < 0)
            if not (SMALLEST < abs(weight) < LARGEST or is_plain_zero):
                return -1
            weight *= pointer(factors, 0)[term] if len(factors) else 1.0
            terms[n_kept], weights[n_kept] = place, _rounded(weight, options.rounds)
            n_kept += place >= 0
        starts[row + 1] = n_written = n_written + n_kept
    return n_written
