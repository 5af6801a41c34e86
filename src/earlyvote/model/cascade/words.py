"""Splitting texts into hashed n-grams, or into the pieces of a pretrained vocabulary.

This need not match the original's tokenizer: the stage is learned, and its bound is tested.
Saved stages hold these hashes, so the way of splitting and hashing must never change.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.support.jit.decorators import inlined, kernel

Keys: TypeAlias = NDArray[np.uint32]

_WORD, _PAIR, _LETTERS, _FIRST_PIECE, _LATER_PIECE = range(1, 6)  # Each kind has its own seed.
_FEWEST_LETTERS, _MOST_LETTERS, _LONGEST_PIECE = 3, 5, 32
_KEYS_PER_BYTE = 2 + (_MOST_LETTERS - _FEWEST_LETTERS + 1)
_SPACE = 32
_ACCENTS = re.compile("[\u0300-\u036f]")
_LONE_CHARACTERS = re.compile(r"[^\w\s]|[\u3040-\u9fff]")
"""Punctuation, and scripts that put no space between words. Each such character is a word."""


class Ragged(NamedTuple):
    """A list of values for each text."""

    values: NDArray[Any]
    starts: NDArray[np.int64]
    """(n_texts + 1,) Where each text's values start, and then the number of values."""


def fold(text: str) -> str:
    """Return the text in lower case and without accents."""
    text = text.lower()
    return text if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", text))


def split_words(texts: Sequence[str]) -> Ragged:
    """Return each text's words as UTF-8 bytes, with one space before, between and after them."""
    spaced = (_LONE_CHARACTERS.sub(_between_spaces, fold(text)).split() for text in texts)
    parts = [f" {' '.join(words)} ".encode(errors="replace") if words else b"" for words in spaced]
    starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)
    return Ragged(np.frombuffer(b"".join(parts), np.uint8), starts)


def _between_spaces(match: re.Match[str]) -> str:
    return f" {match[0]} "


def hash_words(words: Ragged) -> Ragged:
    """Return the keys of each text's words. ASCII punctuation is left out."""
    keys = _room_for(words, 1, np.uint32)
    _hash_words(*words, *keys)
    return _trimmed(keys)


def hash_ngrams(words: Ragged) -> Ragged:
    """Return the keys of each text's words, pairs of words, and runs of 3 to 5 bytes."""
    keys = _room_for(words, _KEYS_PER_BYTE, np.uint32)
    _hash_ngrams(*words, *keys)
    return _trimmed(keys)


def hash_pieces(pieces: Sequence[bytes], starts_word: Sequence[bool]) -> Keys:
    """Return the keys by which `find_pieces` finds a vocabulary's pieces."""
    starts = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
    keys, seeds = (
        np.empty(len(pieces), np.uint32),
        np.where(starts_word, _FIRST_PIECE, _LATER_PIECE),
    )
    _hash_each(np.frombuffer(b"".join(pieces), np.uint8), starts, seeds.astype(np.int64), keys)
    return keys


def find_pieces(words: Ragged, known: Keys) -> Ragged:
    """Cut words into the longest known pieces, as WordPiece does. Return positions in ``known``."""
    found = _room_for(words, 1, np.int32)
    _find_pieces(*words, known, *found)
    return _trimmed(found)


def find_keys(keys: Ragged, known: Keys) -> Ragged:
    """Return the positions in ``known``, which is sorted, of those keys that it holds."""
    found = _room_for(keys, 1, np.int32)
    _find_keys(*keys, known, *found)
    return _trimmed(found)


def _room_for(source: Ragged, n_each: int, dtype: type) -> Ragged:
    return Ragged(np.empty(n_each * len(source.values), dtype), np.zeros_like(source.starts))


def _trimmed(filled: Ragged) -> Ragged:
    return Ragged(filled.values[: filled.starts[-1]], filled.starts)


@inlined
def _mix(state: int, value: int) -> int:
    """Return a 32-bit hash, extended by a byte or by another hash."""
    state = ((state ^ value) * 0x45D9F3B + 0x9E3779B9) & 0xFFFFFFFF
    return state ^ (state >> 15)


@inlined
def _hash(data: NDArray[np.uint8], start: int, stop: int, seed: int) -> int:
    state = _mix(0, seed)
    for place in range(start, stop):
        state = _mix(state, np.int64(data[place]))  # type: ignore[arg-type]
    return state


@inlined
def _word_end(data: NDArray[np.uint8], start: int) -> int:
    while data[start] != _SPACE:
        start += 1
    return start


@inlined
def _position(known: Keys, key: int) -> int:
    """Return the key's position by binary search, or -1."""
    low, size = 0, len(known)
    while size > 1:
        half = size >> 1
        low += half * (known[low + half] <= key)
        size -= half
    return low if size and known[low] == key else -1


@kernel
def _hash_each(
    data: NDArray[np.uint8], starts: NDArray[np.int64], seeds: NDArray[np.int64], keys: Keys
) -> None:
    for piece in range(len(keys)):
        keys[piece] = _hash(data, starts[piece], starts[piece + 1], seeds[piece])


@kernel
def _hash_words(
    data: NDArray[np.uint8], starts: NDArray[np.int64], keys: Keys, ends: NDArray[np.int64]
) -> None:
    count = 0
    for text in range(len(starts) - 1):
        start = starts[text] + 1
        while start < starts[text + 1]:
            stop, first = _word_end(data, start), data[start]
            if stop > start + 1 or 48 <= first <= 57 or 97 <= first <= 122:
                keys[count] = _hash(data, start, stop, _WORD)
                count += 1
            start = stop + 1
        ends[text + 1] = count


@kernel
def _hash_ngrams(
    data: NDArray[np.uint8], starts: NDArray[np.int64], keys: Keys, ends: NDArray[np.int64]
) -> None:
    count = 0
    for text in range(len(starts) - 1):
        start, previous = starts[text] + 1, 0
        while start < starts[text + 1]:
            stop = _word_end(data, start)
            word = _hash(data, start, stop, _WORD)
            keys[count], keys[count + 1] = word, _mix(_mix(previous, _PAIR), word)
            count += 2
            for size in range(_FEWEST_LETTERS, _MOST_LETTERS + 1):
                for first in range(start - 1, stop + 2 - size):  # The spaces mark the word's ends.
                    keys[count] = _hash(data, first, first + size, _LETTERS)
                    count += 1
            start, previous = stop + 1, word
        ends[text + 1] = count


@kernel
def _find_pieces(
    data: NDArray[np.uint8],
    starts: NDArray[np.int64],
    known: Keys,
    found: NDArray[np.int32],
    ends: NDArray[np.int64],
) -> None:
    count = 0
    for text in range(len(starts) - 1):
        start = starts[text] + 1
        while start < starts[text + 1]:
            word_end, seed = _word_end(data, start), _FIRST_PIECE
            while start < word_end:
                stop, position = min(word_end, start + _LONGEST_PIECE) + 1, -1
                while position < 0 and stop > start + 1:  # A byte in no piece is skipped.
                    stop -= 1
                    position = _position(known, _hash(data, start, stop, seed))
                if position >= 0:
                    found[count] = position
                    count += 1
                start, seed = stop, _LATER_PIECE
            start = word_end + 1
        ends[text + 1] = count


@kernel
def _find_keys(
    keys: Keys,
    starts: NDArray[np.int64],
    known: Keys,
    found: NDArray[np.int32],
    ends: NDArray[np.int64],
) -> None:
    count = 0
    for text in range(len(starts) - 1):
        for place in range(starts[text], starts[text + 1]):
            position = _position(known, keys[place])
            if position >= 0:
                found[count] = position
                count += 1
        ends[text + 1] = count
