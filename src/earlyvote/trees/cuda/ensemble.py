"""A forest or a boosted model as one thing: trees whose leaves add to a tally."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.boosting.intake import Intake
from earlyvote.boosting.links import Link
from earlyvote.boosting.model import Boosted
from earlyvote.forest.model import LEAF, Forest, Trees
from earlyvote.inputs.columns import Columns


@dataclass(frozen=True, eq=False)
class Ensemble:
    trees: Trees
    """Over the ``used`` columns alone."""
    used: NDArray[np.int32]
    intake: Intake
    leaf_rows: NDArray[np.integer]
    """Each leaf's row of ``values``, in the order of the nodes."""
    values: NDArray[np.floating]
    n_whole: int
    """A row below this is one vote for the class of that number."""
    initial: NDArray[np.floating]
    """The tally before any tree, in the precision of the sums."""
    members: NDArray[np.intp]
    """The trees of each member, as a row, in the order in which they add."""
    first_classes: NDArray[np.intp]
    """Where in the tally each column of ``members`` starts to add."""
    link: Link | None
    """None for a forest."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Ensemble":
        """Take what an engine's ``to_plain`` gives."""
        return _read_forest(plain) if plain["kind"] == "forest" else _read_boosted(plain)

    @property
    def n_classes(self) -> int:
        return len(self.initial)


def _read_forest(plain: dict[str, Any]) -> Ensemble:
    forest, used = Forest(**plain["forest"]).on_used_columns()
    # Whole votes are exact in float32, which takes half the room and is quicker on a GPU.
    precision = np.float32 if forest.whole_votes and forest.n_trees <= 2**24 else np.float64
    return Ensemble(
        forest,
        used,
        Intake(Columns(**plain["columns"]), "sklearn"),
        leaf_rows=forest.value[forest.feature == LEAF],
        values=forest.values.astype(precision),
        n_whole=forest.n_classes,
        initial=np.zeros(forest.n_classes, precision),
        members=np.arange(forest.n_trees)[:, None],
        first_classes=np.zeros(1, np.intp),
        link=None,
    )


def _read_boosted(plain: dict[str, Any]) -> Ensemble:
    (model, used), link = Boosted(**plain["trees"]).on_used_columns(), Link(**plain["link"])
    n_groups, n_rounds, per_round, width = model.sizes
    n_idle = link.count_classes(len(model.intercept)) - len(model.intercept)
    trees = np.arange(model.n_trees).reshape(n_groups, n_rounds, per_round)
    return Ensemble(
        model,
        used,
        Intake.from_plain(plain["intake"]),
        leaf_rows=np.arange(len(model.values)),
        values=model.values,
        n_whole=0,
        initial=np.pad(model.intercept, (n_idle, 0)),
        members=trees.swapaxes(0, 1).reshape(n_rounds, -1),
        first_classes=n_idle + width * np.repeat(np.arange(n_groups), per_round),
        link=link,
    )
