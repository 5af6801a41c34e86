"""Making texts that exercise a vectorizer: its own terms, among awkward characters."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from earlyvote.model.steps.text import CountTerms

_AWKWARD = (
    *("a", "I", "x_1", "42", "don't", "e-mail", "caf\xe9", "CAFE\u0301", "Stra\xdfe", "\u0130z"),
    *("\u039f\u0394\u039f\u03a3", "\ufb01n\u2122", "\u4e2d\u6587", "\u0939\u093f\u0902\u0926"),
    *("\u0661\u0662", "\U0001f600", "\U00010400\U00010401", "a\0b"),
)
_GAPS = " ", " ", " ", " ", "  ", ", ", "\n", "\t ", "\xa0", "\x1f", ""


def made_texts(
    step: CountTerms, wanted: list[int], n_rows: int, random: Generator
) -> NDArray[np.object_]:
    """Return (n_rows,) texts. ``wanted`` lists the columns whose terms should be the commonest."""
    terms, stop_words = step.vocabulary or _AWKWARD, step.analyzer.stop_words or _AWKWARD
    pools = [terms, [terms[c] for c in wanted if c < len(terms)] or terms, stop_words, _AWKWARD]
    texts = np.full(n_rows, "", object)
    for row in range(1, n_rows):
        kinds = random.choice(4, random.integers(1, 16), p=[0.3, 0.5, 0.1, 0.1])
        words = [pools[kind][random.integers(len(pools[kind]))] for kind in kinds]
        words += words[: random.integers(3)]  # So that some counts are above 1.
        words = [word.upper() if random.random() < 0.1 else word for word in words]
        texts[row] = "".join(word + _GAPS[random.integers(len(_GAPS))] for word in words)
    return texts
