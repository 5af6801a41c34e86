"""Preparing texts and arguments for the kernel that counts terms."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler import term_kernel
from earlyvote.compiler.text import StringTable
from earlyvote.inputs.cell_types import is_blank
from earlyvote.inputs.numbers import CellError
from earlyvote.inputs.sparse import Compressed
from earlyvote.model.steps.formulas import NotFusableError
from earlyvote.model.steps.text import CountTerms, Fills, TfIdf
from earlyvote.runtime.errors import DeclinedError
from earlyvote.support.jit.decorators import entry_point

_USUAL_BYTES = 4096  # Working memory for texts of up to this size is kept between calls.
_SLOTS_PER_TERM = 3
_NO_NUMBERS = np.empty(0)
_TOKEN_END = bytes([term_kernel.TOKEN_END])
_vocabularies: WeakKeyDictionary[CountTerms, StringTable] = WeakKeyDictionary()
"""The plans for all signatures share a step's hash table, which may be large."""


class TermUse(NamedTuple):
    """What later steps and the scorer do with the terms of one table."""

    places: NDArray[np.int32]
    """(n_terms,) Each term's output column, or -1 if it is unused. The columns ascend."""
    factors: NDArray[np.float64] = _NO_NUMBERS
    """(n_terms,) What each weight is multiplied by. Empty if all are 1."""
    rounds: bool = False
    """Whether the product is rounded to float32."""
    takes_zero: bool = True
    """False if an entry of 0 may mean something other than an absent one does."""


class CounterParts(NamedTuple):
    """What a `TermCounter` gives its kernel, for an exported library to give it too."""

    counting: CountTerms
    as_text: Callable[[Any], str]
    """Fills a missing cell, or raises `CellError`."""
    tables: tuple[StringTable, StringTable]
    """The vocabulary and the stop words."""
    constants: tuple[NDArray[Any], ...]
    """The arguments from ``settings`` to ``factors``."""
    memory: tuple[NDArray[Any], ...]
    """The arguments ``logarithms``, ``counts``, ``marks`` and ``groups``."""


class TermCounter:
    """Turns a list of texts into sparse rows. It may be called from several threads at once."""

    def __init__(
        self, counting: CountTerms, weighting: TfIdf | None, use: TermUse, fills: Fills = ()
    ) -> None:
        self._fills = fills
        analyzer, is_hashed = counting.analyzer, counting.vocabulary is None
        self._counting, self._is_sublinear = counting, bool(weighting and weighting.sublinear)
        if self._is_sublinear and counting.norm is not None:  # Only NumPy matches its logarithms.
            raise NotFusableError
        cutting = {"char": term_kernel.CHARACTERS, "char_wb": term_kernel.PADDED_WORDS}.get(
            analyzer.unit, term_kernel.WORDS if analyzer.shortest_word else term_kernel.TOKENS
        )
        self._uses_pattern = cutting == term_kernel.TOKENS
        # scikit-learn cannot hash a lone surrogate, so that is left to the reference.
        self._errors = "strict" if is_hashed else "surrogatepass"
        self._n_sizes = analyzer.longest - analyzer.shortest + 1
        options = (
            cutting,
            analyzer.shortest_word or 0,
            analyzer.shortest,
            analyzer.longest,
            counting.width * is_hashed,
            counting.is_signed,
            counting.binary,
            term_kernel.NORMS.index(counting.norm),
            term_kernel.NORMS.index(weighting and weighting.norm),
            counting.dtype == "float32",
            use.rounds,
            use.takes_zero,
        )
        if (vocabulary := _vocabularies.get(counting)) is None:
            vocabulary = _vocabularies[counting] = _numbered(counting.vocabulary or ())
        stop_words = _numbered(analyzer.stop_words)
        # The tables own the characters that their entries point to, so they must be kept.
        self._tables = vocabulary, stop_words
        idf = _NO_NUMBERS if weighting is None or weighting.idf is None else weighting.idf
        self._constants = (
            np.array([options], term_kernel.OPTIONS),
            vocabulary.entries,
            stop_words.entries[: None if analyzer.stop_words else 0],
            np.array(idf, np.float64),
            use.places,
            use.factors,
        )
        self._usual_logarithms = self._logarithms(_USUAL_BYTES)
        self._idle: list[tuple[NDArray[Any], ...]] = []  # One for each concurrent thread.
        self._run: Callable[..., int] | None = None

    def count(self, texts: Sequence[Any]) -> Compressed:
        """Return a row of float64 for each of one or more texts, or raise `DeclinedError`."""
        try:
            try:
                data, ends, longest = self._encode(texts)
            except TypeError:  # Some cell is not a string, but it may be bytes, or get filled.
                data, ends, longest = self._encode(list(map(self._as_text, texts)))
        except (CellError, UnicodeError):
            raise DeclinedError from None
        try:
            memory = kept = self._idle.pop()
        except IndexError:
            memory = kept = (self._usual_logarithms, *_new_line(_USUAL_BYTES), *self._new_tally())
        if longest > _USUAL_BYTES:
            memory = (self._logarithms(longest), *_new_line(longest), *kept[3:])
        # Even padded, a text has at most twice as many units as bytes, and one more.
        n_rows = len(ends)
        size = min((2 * len(data) + n_rows) * self._n_sizes, n_rows * self._counting.n_outputs)
        starts = np.empty(n_rows + 1, np.intp)
        columns, values = np.empty(size, np.int32), np.empty(size)
        classes = classes_below(0x80 if data.isascii() else sys.maxunicode + 1)
        text = np.frombuffer(data, np.uint8)
        arguments: tuple[Any, ...]
        arguments = ends, text, classes, *memory, *self._constants, starts, columns, values
        if (run := self._run) is None:
            run = self._run = entry_point(term_kernel.count_terms, *arguments)
        n_entries = run(*arguments)
        self._idle.append(kept)
        if n_entries < 0:
            raise DeclinedError
        return Compressed(starts, columns[:n_entries], values[:n_entries])

    def parts(self) -> CounterParts:
        constants, memory = self._constants, (self._usual_logarithms, *self._new_tally())
        return CounterParts(self._counting, self._as_text, self._tables, constants, memory)

    def _as_text(self, cell: Any) -> str:
        if type(cell) is str:
            return cell
        for fill in self._fills:
            cell = fill(cell) if is_blank(cell) else cell
        return self._counting.as_text(cell, 0)

    def _encode(self, texts: Sequence[str]) -> tuple[bytes, NDArray[np.int64], int]:
        """Return the prepared texts as one run of UTF-8, where each ends, and the largest size."""
        analyzer, errors, joined = self._counting.analyzer, self._errors, "".join(texts)
        sized: Sequence[str] | Sequence[bytes] = texts
        if self._uses_pattern:
            data = b"".join(sized := [self._cut_by_pattern(text) for text in texts])
        elif len(texts) == 1 or joined.isascii():
            data = analyzer.prepare(joined).encode("utf-8", errors)
        else:
            return self._encode_mixed(texts)
        if len(texts) == 1:
            return data, np.array([len(data)], np.int64), len(data)
        lengths = np.fromiter(map(len, sized), np.int64, len(sized))
        return data, lengths.cumsum(), int(lengths.max())

    def _encode_mixed(self, texts: Sequence[str]) -> tuple[bytes, NDArray[np.int64], int]:
        """Like `_encode`. Runs of ASCII texts are prepared together, and any other text alone.

        Beyond ASCII, a letter's lower case may differ in length, and depend on its neighbours.
        """
        prepare, parts, first = self._counting.analyzer.prepare, [], 0
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        for place in np.flatnonzero(~np.fromiter(map(str.isascii, texts), bool)).tolist():
            if first < place:
                parts.append(prepare("".join(texts[first:place])).encode())
            parts.append(prepare(texts[place]).encode("utf-8", self._errors))
            lengths[place], first = len(parts[-1]), place + 1
        parts.append(prepare("".join(texts[first:])).encode())
        return b"".join(parts), lengths.cumsum(), int(lengths.max())

    def _cut_by_pattern(self, text: str) -> bytes:
        analyzer = self._counting.analyzer
        words = [*analyzer.pattern.findall(analyzer.prepare(text)), ""]
        if "\0" in text:
            return _TOKEN_END.join(word.encode("utf-8", self._errors) for word in words)
        return "\0".join(words).encode("utf-8", self._errors).replace(b"\0", _TOKEN_END)

    @np.errstate(divide="ignore")
    def _logarithms(self, longest: int) -> NDArray[np.float64]:
        """Return the sublinear weight of each count that a text of this size may have."""
        if not self._is_sublinear:
            return _NO_NUMBERS
        dtype = np.float32 if self._counting.dtype == "float32" else np.float64
        return np.asarray(np.log(np.arange(2 * longest + 2, dtype=dtype)) + dtype(1), np.float64)

    def _new_tally(self) -> tuple[NDArray[Any], ...]:
        n_terms = self._counting.width
        bitmaps = (np.zeros((n_terms >> shift) + 1, np.uint64) for shift in (6, 12))
        return np.zeros(n_terms, np.int64), *bitmaps


def _new_line(longest: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    size = longest + term_kernel.SPARE
    return np.empty(size, np.uint8), np.empty(size, np.int64)


def _numbered(texts: Sequence[str]) -> StringTable:
    return StringTable(texts, range(len(texts)), _SLOTS_PER_TERM)


@functools.cache
def classes_below(end: int) -> NDArray[np.uint8]:
    """Return the class of each code point, as the running Python's regular expressions see it."""
    every = np.arange(end, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    classes = np.zeros(end, np.uint8)
    for pattern, kind in ((r"\w+", term_kernel.IS_WORD), (r"\s+", term_kernel.IS_SPACE)):
        for run in re.finditer(pattern, every):
            classes[run.start() : run.end()] = kind
    return classes
