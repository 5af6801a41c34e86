"""Two problems from Breiman, Friedman, Olshen and Stone, "Classification and Regression Trees"."""

import numpy as np

_SEGMENTS = "1110111 0010010 1011101 1011011 0111010 1101011 1101111 1010010 1111111 1111011"


def led24(n_rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A digit's seven segments, each wrong one time in ten, and 17 random bits."""
    lit = np.array([[segment == "1" for segment in digit] for digit in _SEGMENTS.split()])
    y = random.integers(0, 10, n_rows)
    shown = lit[y] ^ (random.random((n_rows, 7)) < 0.1)
    return np.hstack([shown, random.integers(0, 2, (n_rows, 17))]).astype(float), y


def waveform(n_rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random blend of two of three triangular waves, with noise."""
    waves = np.maximum(6 - np.abs(np.arange(1, 22) - np.array([[7], [15], [11]])), 0)
    y, share = random.integers(0, 3, n_rows), random.random((n_rows, 1))
    first, second = waves[np.take([0, 0, 1], y)], waves[np.take([1, 2, 2], y)]
    return share * first + (1 - share) * second + random.normal(size=(n_rows, 21)), y
