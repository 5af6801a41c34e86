"""Tables of what the running Python does to each character, for a library to do the same."""

import functools
import re
import sys
import unicodedata
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler import term_kernel
from earlyvote.compiler.export.errors import refusal
from earlyvote.model.steps.tokens import Analyzer
from earlyvote.runtime.library.terms import CASED, IGNORED, UNCASED, Spelling

_SIGMA, _FINAL_SIGMA = "\u03a3", "\u03c2"
_RUNS_OF_A_SET = re.compile(
    r"(\(\?[aiu]+\))?(\\[dDsSwW]|\[(?:[^\[\]\\]|\\.)+\])(?:\+|\{([1-9]\d?),\})"
)
"""Matches the token patterns that find each run of some set of characters, such as ``[a-z]+``."""


@functools.cache
def _assigned() -> str:
    """Return the characters that may have a case or a decomposition."""
    every = map(chr, range(sys.maxunicode + 1))
    return "".join(own for own in every if unicodedata.category(own) not in ("Cn", "Co", "Cs"))


def spaces_that(is_wanted: Callable[[str], bool]) -> dict[str, int]:
    """Return some of the white-space characters, as the contents of a `TEXT_TABLE`."""
    return {own: 0 for own in map(chr, range(0x3001)) if own.isspace() and is_wanted(own)}


def spelling_of(analyzer: Analyzer) -> Spelling:
    """Only a sigma's lower case depends on its neighbours.

    Normalising a whole text also reorders its combining marks, but all of those are then removed.
    """
    prepare, keeps_others = analyzer.prepare, analyzer.strip_accents != "ascii"
    made = ((own, prepare(own)) for own in _assigned()[0x80:])
    # The final sigma is always listed, since it may stand for a letter that the text does not hold.
    listed = ((own, new) for own, new in made if new != own * keeps_others or own == _FINAL_SIGMA)
    changed = {ord(own): new.encode() for own, new in listed}
    no_runs = np.empty(0, np.int32), np.empty(0, np.uint8)
    return Spelling(
        np.array([ord(prepare(chr(point))) for point in range(0x80)], np.uint8),
        np.array(list(changed), np.int32),
        np.cumsum([0, *map(len, changed.values())], dtype=np.int32),
        np.array(bytearray(b"".join(changed.values())), np.uint8),
        keeps_others,
        *(_runs_of_cases() if analyzer.lowercase else no_runs),
    )


@functools.cache
def _runs_of_cases() -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Python does not publish these properties, so they are read from its lower case of a sigma."""
    cases = np.full(sys.maxunicode + 1, UNCASED, np.uint8)
    for own in _assigned():
        if f"a{_SIGMA}{own}a".lower()[1] != _FINAL_SIGMA:
            cases[ord(own)] = IGNORED if f"a{_SIGMA}{own}".lower()[1] == _FINAL_SIGMA else CASED
    starts = np.append(0, np.flatnonzero(np.diff(cases)) + 1)
    return starts.astype(np.int32), cases[starts]


def words_of_pattern(pattern: str) -> tuple[NDArray[np.uint8], int]:
    """Return the class of each code point, and the fewest characters in a word."""
    if (found := _RUNS_OF_A_SET.fullmatch(pattern)) is None:
        raise refusal(
            f"its token_pattern {pattern!r}",
            r"A library finds runs of one set of characters, as with '\S+' or '[a-z]{2,}'.",
        )
    classes = np.zeros(sys.maxunicode + 1, np.uint8)
    every = np.arange(len(classes), dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    for run in re.finditer(f"{found[1] or ''}{found[2]}+", every):
        classes[run.start() : run.end()] = term_kernel.IS_WORD
    return classes, int(found[3] or 1)
