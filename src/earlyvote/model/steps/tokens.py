"""Cutting a text into terms, and hashing them, as scikit-learn's vectorizers do."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

_SEVERAL_SPACES = re.compile(r"\s{2,}")
_WHOLE_WORDS = re.compile(r"(?:\(\?u\))?(?:\\b)?((?:\\w)+)(?:\+|\{([1-9]\d?),\})(?:\\b)?")
"""Matches the token patterns that find each run of word characters with some least length."""


@dataclass(frozen=True, eq=False)
class Analyzer:
    """The settings that decide a text's terms. They mean what they do in ``CountVectorizer``."""

    unit: Literal["word", "char", "char_wb"]
    shortest: int
    longest: int
    """A term is an n-gram of ``shortest`` to ``longest`` units."""
    lowercase: bool
    strip_accents: Literal["ascii", "unicode"] | None
    token_pattern: str
    stop_words: Sequence[str]
    encoding: str
    decode_error: Literal["strict", "ignore", "replace"]

    def fits(self) -> bool:
        try:
            b"text".decode(self.encoding, "ignore")
            return 1 <= self.shortest <= self.longest and self.pattern.groups <= 1
        except (re.error, LookupError, UnicodeError, OverflowError, RecursionError):
            return False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.token_pattern)

    @property
    def shortest_word(self) -> int | None:
        """The fewest characters in a word, if words are simply the runs of word characters."""
        if (found := _WHOLE_WORDS.fullmatch(self.token_pattern)) is None:
            return None
        return len(found[1]) // 2 - 1 + int(found[2] or 1)

    @cached_property
    def _stops(self) -> frozenset[str]:
        return frozenset(self.stop_words)

    def prepare(self, text: str) -> str:
        """Change the case, and then remove accents."""
        text = text.lower() if self.lowercase else text
        if self.strip_accents is None or text.isascii():
            return text
        parts = unicodedata.normalize("NFKD", text)
        if self.strip_accents == "ascii":
            return parts.encode("ascii", "ignore").decode()
        return "".join(part for part in parts if unicodedata.combining(part) == 0)

    def terms(self, text: str) -> list[str]:
        text = self.prepare(text)
        if self.unit == "char":
            return self._windows(_SEVERAL_SPACES.sub(" ", text))
        if self.unit == "char_wb":  # A word that is too short for any n-gram counts as one.
            padded = (f" {word} " for word in text.split())
            return [term for word in padded for term in self._windows(word) or [word]]
        words = [word for word in self.pattern.findall(text) if word not in self._stops]
        if self.longest == 1:
            return words
        sizes = range(self.shortest, min(self.longest, len(words)) + 1)
        return [" ".join(words[at : at + n]) for n in sizes for at in range(len(words) - n + 1)]

    def _windows(self, text: str) -> list[str]:
        sizes = range(self.shortest, min(self.longest, len(text)) + 1)
        return [text[at : at + n] for n in sizes for at in range(len(text) - n + 1)]


def murmur_hashes(keys: Sequence[bytes]) -> NDArray[np.int32]:
    """Return each key's MurmurHash3 (Appleby's x86 32-bit form) with the seed 0."""
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    order = np.argsort(-lengths, kind="stable")  # Longest first, so unfinished keys are a prefix.
    lengths, n_words = lengths[order], lengths[order] // 4 + 1
    padded = (keys[place] + bytes(4 - len(keys[place]) % 4) for place in order.tolist())
    words = np.frombuffer(b"".join(padded), "<u4") * np.uint32(0xCC9E2D51)
    words = _rotated(words, 15) * np.uint32(0x1B873593)
    firsts, state = np.cumsum(n_words) - n_words, np.zeros(len(keys), np.uint32)
    for index in range(int(n_words.max(initial=1)) - 1):
        n_open = np.count_nonzero(n_words > index + 1)
        mixed = _rotated(state[:n_open] ^ words[firsts[:n_open] + index], 13)
        state[:n_open] = mixed * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= words[firsts + n_words - 1] ^ lengths.astype(np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> np.uint32(shift)) * np.uint32(factor)
    return state.view(np.int32)[np.argsort(order)]


def _rotated(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    return np.asarray(words << np.uint32(bits) | words >> np.uint32(32 - bits))
