"""The features that a distilled stage makes of a text, and its test of whether one is *familiar*.

The stage passes on every text that is empty, much longer than those that it learned from, or made
mostly of words that they lacked, as a text in another language is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.cascade import words
from earlyvote.model.cascade.words import Keys, Ragged
from earlyvote.support.aliases import Record
from earlyvote.support.jit.decorators import kernel

LONGEST_TEXT = 1 << 14
"""No stage answers a text of more characters than this."""
_DAMAGED = "The first stage is damaged: its tables of terms do not fit together."
_LARGEST = 1e12  # So that the sums stay finite in float32.


@dataclass(frozen=True, eq=False, repr=False)
class TermTable:
    """A vector for each *term*: a piece of a word, or an n-gram."""

    keys: Keys
    """(n_terms,) The terms' hashes, ascending."""
    codes: NDArray[np.int8]
    scales: NDArray[np.float32]
    """A term's vector is its row of ``codes`` (n_terms, width) times its scale (n_terms,)."""
    weights: NDArray[np.float32]
    """(n_terms,) A text's sum of vectors is divided by the Euclidean norm of its terms' weights."""

    def __post_init__(self) -> None:
        n_terms = len(self.keys)
        if not (
            len(self.codes) == len(self.scales) == len(self.weights) == n_terms
            and (self.keys[1:] > self.keys[:-1]).all()
            and (np.abs([self.scales, self.weights]) < _LARGEST).all()
        ):
            raise ValueError(_DAMAGED)

    @classmethod
    def quantised(cls, keys: Keys, vectors: NDArray[Any], weights: NDArray[Any]) -> Self:
        """Round ``vectors`` (n_terms, width) to 8 bits."""
        scales = (np.abs(vectors).max(axis=1, initial=0) / 127).astype(np.float32)
        codes = np.rint(vectors / np.maximum(scales, 1 / _LARGEST)[:, None])
        return cls(keys, np.ascontiguousarray(codes, np.int8), scales, weights.astype(np.float32))

    @property
    def width(self) -> int:
        return int(self.codes.shape[1])

    def embed(self, terms: Ragged) -> NDArray[np.float32]:
        """Return (n_texts, width), for terms that were found among `keys`."""
        sums = np.zeros((len(terms.starts) - 1, self.width), np.float32)
        _add_vectors(*terms, self.codes, self.scales, self.weights, sums)
        return sums


@dataclass(frozen=True, eq=False, repr=False)
class TextFeatures:
    """For one column of text: the pooled vectors of its pieces, and then those of its n-grams."""

    column: int
    """Its position among the columns that the stage reads."""
    pieces: TermTable | None
    """Pretrained embeddings, if there are any."""
    ngrams: TermTable
    """Learned vectors, for the n-grams that several of the learning texts had."""
    longest: int
    """The most characters in a familiar text."""
    least_known: float
    """The lowest share of a familiar text's words that are among `ngrams`."""
    takes_blanks: bool
    """Whether a missing text, or one without words, is familiar. Only in a table can it be."""

    @property
    def width(self) -> int:
        return self.ngrams.width + (self.pieces.width if self.pieces else 0)

    def encode(self, cells: Sequence[Any]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the features (n_rows, width) of some cells, and which of them are familiar."""
        is_read = np.array([isinstance(c, str) and len(c) <= self.longest for c in cells], bool)
        split = words.split_words([c if r else "" for c, r in zip(cells, is_read, strict=True)])
        parts = [self.ngrams.embed(words.find_keys(words.hash_ngrams(split), self.ngrams.keys))]
        if self.pieces is not None:
            parts.insert(0, self.pieces.embed(words.find_pieces(split, self.pieces.keys)))
        known = known_shares(split, self.ngrams.keys)
        is_familiar = known >= self.least_known
        if self.takes_blanks:  # The table's own features judge a missing value.
            is_familiar |= np.isnan(known) & (is_read | [not isinstance(c, str) for c in cells])
        return np.hstack(parts), is_familiar

    def to_record(self) -> Record:
        pieces = self.pieces and dict(vars(self.pieces))
        return {**vars(self), "pieces": pieces, "ngrams": dict(vars(self.ngrams))}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        pieces = record["pieces"] and TermTable(**record["pieces"])
        return cls(**{**record, "pieces": pieces, "ngrams": TermTable(**record["ngrams"])})


def known_shares(split: Ragged, known: Keys) -> NDArray[np.float64]:
    """Return the share of each text's words that are ``known``, or NaN if it has no word."""
    keys = words.hash_words(split)
    with np.errstate(invalid="ignore"):
        return np.diff(words.find_keys(keys, known).starts) / np.diff(keys.starts)


@kernel
def _add_vectors(
    terms: NDArray[np.int32],
    starts: NDArray[np.int64],
    codes: NDArray[np.int8],
    scales: NDArray[np.float32],
    weights: NDArray[np.float32],
    sums: NDArray[np.float32],
) -> None:
    """Fill ``sums`` (n_texts, width), which starts as zeros."""
    for text in range(len(sums)):
        squares = 1e-12
        for place in range(starts[text], starts[text + 1]):
            squares += weights[terms[place]] ** 2
        for place in range(starts[text], starts[text + 1]):
            term = terms[place]
            factor = np.float32(scales[term] / np.sqrt(squares))
            for column in range(sums.shape[1]):
                sums[text, column] += factor * np.float32(codes[term, column])
