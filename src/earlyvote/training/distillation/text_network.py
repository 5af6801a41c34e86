"""Training a network with one hidden layer, whose inputs are partly dense and partly sparse."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import softmax

from earlyvote.training.distillation.network import AdamW, Matrix, rate_share

HIDDEN_UNITS = 252
_BATCH_ROWS, _EPOCHS, _LEAST_STEPS, _MOST_STEPS, _MOST_TERMS = 128, 20, 150, 3000, 3e8
_TERM_RATE, _INPUT_RATE, _OUTPUT_RATE = 0.2, 1.5e-2, 3e-3


class Dropout(NamedTuple):
    """The shares of the terms, dense inputs and hidden units that each training step ignores."""

    terms: float
    inputs: float
    units: float


FOR_SCORES, FOR_LABELS = Dropout(0.2, 0.0, 0.0), Dropout(0.6, 0.2, 0.3)
"""Labels alone are easily learned by heart, so they need much more dropout than scores do."""


class TextNetwork(NamedTuple):
    """The hidden units are the ReLU of the sum of the two first parts' products."""

    by_term: Matrix
    """(n_terms, n_units)"""
    by_input: Matrix
    """(1 + n_inputs, n_units), with the biases in row 0."""
    output: Matrix
    """(1 + n_units, n_classes), with the biases in row 0."""


def train_text_network(
    terms: Any, inputs: Matrix, targets: Matrix, dropout: Dropout, random: np.random.Generator
) -> TextNetwork:
    """Minimise the cross-entropy. ``terms`` is a CSR matrix, and ``inputs`` has rows of norm 1.

    A step changes only the vectors of its batch's terms, by Adagrad with one rate for each term.
    """
    n_rows, n_classes = targets.shape
    by_term = np.zeros((terms.shape[1], HIDDEN_UNITS), np.float32)
    by_input = 0.5 * random.standard_normal((1 + inputs.shape[1], HIDDEN_UNITS), np.float32)
    output = random.standard_normal((1 + HIDDEN_UNITS, n_classes), np.float32) / HIDDEN_UNITS**0.5
    by_input[0], output[0] = 0.1, 0
    first, second, squares = AdamW(by_input), AdamW(output), np.zeros(len(by_term), np.float32)

    def mask(shape: Any, share: float) -> NDArray[np.float32]:
        return np.asarray((random.random(shape, np.float32) >= share) / np.float32(1 - share))

    n_steps = min(_EPOCHS * n_rows, _MOST_TERMS * n_rows / max(terms.nnz, 1)) / _BATCH_ROWS
    n_steps = int(np.clip(n_steps, _LEAST_STEPS, _MOST_STEPS))
    for step in range(1, n_steps + 1):
        rows = random.integers(n_rows, size=_BATCH_ROWS)
        batch, dense = (
            terms[rows],
            inputs[rows] * mask((len(rows), inputs.shape[1]), dropout.inputs),
        )
        batch.data *= mask(batch.nnz, dropout.terms)
        batch.eliminate_zeros()
        used, places = np.unique(batch.indices, return_inverse=True)
        batch = sparse.csr_array((batch.data, places, batch.indptr), (len(rows), len(used)))
        vectors = by_term[used]
        sums = batch @ vectors + dense @ by_input[1:] + by_input[0]
        gates = (sums > 0) * mask(sums.shape, dropout.units)
        units = sums * gates
        logits = units @ output[1:] + output[0]
        logits = np.maximum(logits - logits.max(axis=1, keepdims=True), -30)  # As in `Network`.
        error = (softmax(logits, axis=1) - targets[rows]) / _BATCH_ROWS
        inner, share = (error @ output[1:].T) * gates, rate_share(step / n_steps)

        slopes = batch.T @ inner
        squares[used] += np.einsum("ij,ij->i", slopes, slopes) / HIDDEN_UNITS
        # The mean keeps a rare term's first steps small.
        norms = np.sqrt(squares[used] + squares.sum() / max(len(squares), 1)) + 1e-12
        by_term[used] = vectors - slopes * (_TERM_RATE * share / norms)[:, None]
        first.step(np.vstack([inner.sum(axis=0), dense.T @ inner]), _INPUT_RATE * share)
        second.step(np.vstack([error.sum(axis=0), units.T @ error]), _OUTPUT_RATE * share)
    return TextNetwork(by_term, by_input, output)
