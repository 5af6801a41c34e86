"""The student models that can be a first stage, and their estimated cost per row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from earlyvote.importers.sklearn.boosting import IMPORTER
from earlyvote.inputs.schema import Schema
from earlyvote.model.heads.classes import MarginHead, VoteHead
from earlyvote.model.heads.links import Link
from earlyvote.model.model import Model
from earlyvote.model.scorers.networks import Networks, NetworkScorer
from earlyvote.training.distillation.network import BATCH_ROWS, Matrix, Network
from earlyvote.training.distillation.teacher import Targets

# Microseconds per row. They are constants, so that the choice of a stage never depends on a timing.
_ROW, _FEATURE, _PRODUCT, _TREE = 0.05, 0.002, 3e-5, 0.004
_EPOCHS, _LEAST_STEPS, _MOST_STEPS, _MOST_PRODUCTS = 25, 300, 8000, 4e8
_MOST_ROUNDS, _MOST_TREES, _LEAVES, _TREE_CELLS = 200, 480, 63, 1.5e9
_TREE_ROWS = 30_000


class TrainingSet(NamedTuple):
    features: NDArray[np.float32]
    """(n_rows, width)"""
    targets: Targets


class Student(NamedTuple):
    model: Model
    cost: float
    description: str


def network_cost(sizes: list[int]) -> float:
    """Estimate microseconds per row. ``sizes`` counts the features, hidden units and classes."""
    return _ROW + _FEATURE * sizes[0] + _PRODUCT * _count_weights(sizes)


def _count_weights(sizes: list[int]) -> int:
    return int(np.dot(sizes[:-1], sizes[1:]))


def train_network(network: Network, examples: TrainingSet, effort: float = 1.0) -> Student:
    """Continue training a network. ``effort`` is the share of a full training run to spend."""
    sizes = network.sizes
    n_steps = max(_EPOCHS * len(examples.features) / BATCH_ROWS, _LEAST_STEPS)
    n_steps = min(n_steps, _MOST_STEPS, _MOST_PRODUCTS / _count_weights(sizes))
    network.train(*examples, int(effort * n_steps) + 1)
    units, model = " and ".join(map(str, sizes[1:-1])), as_model(network.layers)
    return Student(model, network_cost(sizes), f"a network of {units} hidden units")


def as_model(layers: Sequence[Matrix]) -> Model:
    """Return a copy of some ReLU layers, each with its biases in row 0, as a model."""
    n_inputs, unscaled = len(layers[0]) - 1, np.empty(0)
    stacked = tuple(layer[None].copy() for layer in layers)
    networks = Networks(np.arange(n_inputs)[None], unscaled, unscaled, stacked, "relu", True, False)
    scorer = NetworkScorer(Schema(n_inputs, None, "the first stage"), networks)
    return Model(scorer, VoteHead(np.arange(layers[-1].shape[1]), 1.0))


def for_trees(examples: TrainingSet) -> TrainingSet:
    """Keep the first rows, which are real, and the last, which are hard: trees are slow to fit."""
    if len(examples.features) <= 2 * _TREE_ROWS:
        return examples
    return TrainingSet(*(np.concatenate([a[:_TREE_ROWS], a[-_TREE_ROWS:]]) for a in examples))


def _count_rounds(examples: TrainingSet) -> tuple[int, int]:
    """Return the number of boosting rounds, and the number of trees in each."""
    (n_rows, width), n_classes = examples.features.shape, examples.targets.shape[1]
    n_margins = 1 if n_classes == 2 else n_classes
    n_trees = min(_MOST_TREES, _TREE_CELLS / (n_rows * (width + 20)), n_rows / 50 * n_margins)
    return min(_MOST_ROUNDS, int(n_trees / n_margins)), n_margins


def trees_cost(examples: TrainingSet) -> float:
    """Estimate microseconds per row. Infinite if too few rounds fit in, or a class has no row."""
    (rounds, n_margins), labels = _count_rounds(examples), examples.targets.argmax(axis=1)
    if rounds < 10 or len(np.unique(labels)) < examples.targets.shape[1]:
        return np.inf
    return float(_ROW + _FEATURE * examples.features.shape[1] + _TREE * rounds * n_margins)


def _round_up(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round up to 11 bits, so that a split's threshold cannot reveal one row's exact value.

    Rounding up, and not to the nearest, leaves each row on the same side of such a threshold.
    """
    nearest = table.astype(np.float16)
    above = np.where(nearest < table, np.nextafter(nearest, np.float16(np.inf)), nearest)
    return above.astype(np.float32)


def train_trees(examples: TrainingSet, seed: int) -> Student:
    rounds, n_margins = _count_rounds(examples)
    table, targets = _round_up(examples.features), examples.targets
    settings = {
        "max_iter": rounds,
        "learning_rate": min(max(12 / rounds, 0.1), 0.4),
        "max_leaf_nodes": _LEAVES,
        "l2_regularization": 1.0,
        "early_stopping": False,
        "random_state": seed,
    }
    if n_margins == 1:  # A regressor can learn soft labels. The classes meet at zero.
        fitted = HistGradientBoostingRegressor(**settings).fit(table, 4 * targets[:, 1] - 2)
    else:
        fitted = HistGradientBoostingClassifier(**settings).fit(table, targets.argmax(axis=1))
    link = Link("logistic" if n_margins == 1 else "softmax")
    head = MarginHead(np.arange(targets.shape[1]), link, "margin", n_margins, "float64")
    model = Model(IMPORTER.read(fitted).scorer, head)
    return Student(model, trees_cost(examples), f"{rounds * n_margins} boosted trees")
