"""Training a small neural network on soft labels, which scikit-learn's classifiers do not take."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

Matrix = NDArray[np.float32]

BATCH_ROWS = 256
_TOP_RATE, _WARM_UP = 6e-3, 0.05
_MEAN_DECAY, _SQUARE_DECAY, _WEIGHT_DECAY = 0.9, 0.99, 0.02


def rate_share(done: float) -> float:
    """Return the share of the top learning rate to use, once a share of the steps is ``done``."""
    return min(done / _WARM_UP, 1 - done)


class AdamW:
    """Updates an array of weights in place."""

    def __init__(self, weights: Matrix, decay: float = 0.0) -> None:
        self._weights, self._decay = weights, decay
        self._mean, self._square = np.zeros_like(weights), np.zeros_like(weights)

    def step(self, gradient: Matrix, rate: float) -> None:
        weights, mean, square = self._weights, self._mean, self._square
        gradient += 1e-15  # This keeps out subnormal numbers, where a unit has died.
        mean += (1 - _MEAN_DECAY) * (gradient - mean)
        square += (1 - _SQUARE_DECAY) * (gradient * gradient - square)
        weights -= rate * (mean / (np.sqrt(square) + 1e-8) + self._decay * weights)


class Network:
    """A multilayer perceptron with ReLU layers, and one logit for each class.

    Attributes
    ----------
    sizes : list of int
        The number of inputs, then the number of units in each layer.
    layers : list of ndarray of shape (1 + n_inputs, n_outputs)
        Row 0 holds the biases. All layers are views of one vector, so one step updates them all.
    """

    def __init__(self, sizes: Sequence[int], random: np.random.RandomState) -> None:
        self.sizes = list(sizes)
        self._shapes = [(1 + ins, outs) for ins, outs in itertools.pairwise(sizes)]
        self._weights = np.zeros(sum(ins * outs for ins, outs in self._shapes), np.float32)
        self.layers, self._random = self._as_layers(self._weights), random
        for layer in self.layers:
            layer[1:] = random.normal(0, len(layer) ** -0.5, layer[1:].shape)

    def train(self, X: Matrix, targets: Matrix, n_steps: int) -> None:
        """Continue from the current weights, by AdamW on the cross-entropy with a decaying rate.

        ``X`` is (n_rows, n_inputs), and ``targets`` (n_rows, n_classes) are probabilities.
        """
        optimiser, gradient = AdamW(self._weights, _WEIGHT_DECAY), np.zeros_like(self._weights)
        slopes = self._as_layers(gradient)
        for step in range(1, n_steps + 1):
            batch = self._random.randint(len(X), size=BATCH_ROWS)
            *inputs, logits = self._forward(X[batch])
            # The floor keeps out subnormal numbers, which are very slow.
            logits = np.maximum(logits - logits.max(axis=1, keepdims=True), -30)
            error = (softmax(logits, axis=1) - targets[batch]) / BATCH_ROWS
            for depth in reversed(range(len(inputs))):
                slopes[depth][0], slopes[depth][1:] = error.sum(axis=0), inputs[depth].T @ error
                if depth:
                    error = (error @ self.layers[depth][1:].T) * (inputs[depth] > 0)
            optimiser.step(gradient, _TOP_RATE * rate_share(step / n_steps))

    def _forward(self, X: Matrix) -> list[Matrix]:
        """Return each layer's inputs, and then the logits."""
        units = [X]
        for layer in self.layers[:-1]:
            units.append(np.maximum(units[-1] @ layer[1:] + layer[0], 0))
        return [*units, units[-1] @ self.layers[-1][1:] + self.layers[-1][0]]

    def _as_layers(self, vector: Matrix) -> list[Matrix]:
        ends = np.cumsum([ins * outs for ins, outs in self._shapes])
        parts = zip(np.split(vector, ends[:-1]), self._shapes, strict=True)
        return [part.reshape(shape) for part, shape in parts]
