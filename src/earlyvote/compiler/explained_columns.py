"""Tracing the columns that trees read back to the user's own columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from earlyvote.model.model import Model
from earlyvote.model.steps.base import Step, numbered, split_counters
from earlyvote.model.steps.compose import ByColumn
from earlyvote.model.steps.counter_keys import CATEGORY
from earlyvote.model.steps.counters import Counters
from earlyvote.model.steps.encoders import OneHot
from earlyvote.model.steps.foreign import Foreign
from earlyvote.model.steps.text import CountTerms

# scikit-learn's transformers that may run their own code, and whose output column i is known to
# depend on input column i alone. Equal widths do not show that: a Normalizer mixes its columns.
_COLUMNWISE = {"Binarizer", "OrdinalEncoder", "PowerTransformer", "QuantileTransformer"}
_COLUMNWISE |= {"MaxAbsScaler", "MinMaxScaler", "RobustScaler", "StandardScaler", "TargetEncoder"}

_TEXTS = -1
"""Stands for a list of texts. It is not a column, so each of its terms gets an entry."""


class Features(NamedTuple):
    """The entries of an explanation: the user's columns, and then those made from several."""

    names: tuple[str, ...]
    player: list[int]
    """For each of the scorer's columns, its player. Most columns are players of their own."""
    shared_by: list[tuple[int, ...]]
    """For each of the scorer's columns, the features that share its values equally."""


def trace_features(model: Model) -> Features:
    """The model's scorer must have a schema."""
    schema, (pipeline, counters) = model.scorer.schema, split_counters(model.steps)
    assert schema is not None
    tracer = _Tracer([spec.name for spec in model.columns])
    reader = counters[0].schema if counters else schema
    given = [_TEXTS] if model.takes_texts else list(range(len(tracer.names)))
    features = tracer.chain(pipeline, given, reader.names)
    if len(features) < reader.n_columns:
        raise _unknown_width(pipeline[-1])
    names, features = tracer.finish(features)
    reads: list[tuple[int, ...]] = [(column,) for column in range(schema.n_columns)]
    if counters and isinstance(counters[0], Counters):
        reads = _credited_by_catboost(counters[0])
    # As in CatBoost, the counters and flags of the same columns are one player.
    players = {key: player for player, key in enumerate(dict.fromkeys(reads))}
    shared_by = [tuple(features[column] for column in key) for key in reads]
    return Features(names, [players[key] for key in reads], shared_by)


def _unknown_width(step: Step) -> TypeError:
    return TypeError(
        f"Cannot explain this pipeline, since the number of columns after its {step.schema.owner} "
        "is unknown. Accelerate the pipeline's last estimator alone, and explain the transformed "
        "rows."
    )


def _credited_by_catboost(step: Counters) -> list[tuple[int, ...]]:
    """Return the input columns that CatBoost credits for each of the step's output columns.

    For a counter, those are its whole categories. Its tests on numbers and on flags do not count.
    """
    column_of = np.append(step.numbers, step.hashed).tolist()
    slots = [{slot} for slot in range(len(step.numbers))] + [{flag.slot} for flag in step.flags]
    for terms, _, ranks in step.projections:
        slots += [{term.slot for term in terms if term.kind == CATEGORY}] * ranks.shape[1]
    return [tuple(sorted(column_of[slot] for slot in own)) for own in slots]


class _Tracer:
    """Follows each column's feature through the steps, and adds a feature for a mixed column."""

    def __init__(self, names: Sequence[object]) -> None:
        self.names = [f"x{i}" if name is None else str(name) for i, name in enumerate(names)]
        self._n_given, self._makers = len(names), dict[int, str]()

    def chain(
        self, steps: Sequence[Step], features: list[int], last_names: Sequence[object] | None = None
    ) -> list[int]:
        """Return the feature of each output column, given that of each input column."""
        next_names = [*(step.schema.names for step in steps[1:]), last_names]
        for step, known in zip(steps, next_names, strict=False):
            if isinstance(step, ByColumn):
                features = self._branches(step, features)
            elif step.width:  # Otherwise its width is unknown, and the next step is foreign too.
                features = self._step(step, features, step.output.names if step.output else known)
        return features

    def _branches(self, step: ByColumn, features: list[int]) -> list[int]:
        joined = []
        for branch in step.branches:
            if not branch.width:
                raise _unknown_width(branch.steps[-1])
            joined += self.chain(branch.steps, [features[place] for place in branch.places])
        return joined

    def _step(self, step: Step, features: list[int], known: Sequence[object] | None) -> list[int]:
        """``known`` has the names by which the next step knows this one's output, if any."""
        if features == [_TEXTS] and isinstance(step, CountTerms):
            terms = step.vocabulary or (f"hashed{column}" for column in range(step.width))
            return [self._add(term, step) for term in terms]
        lineage = step.lineage([self.names[feature] for feature in features])
        every = range(len(features))
        if isinstance(step, Foreign) and not _is_columnwise(step):
            lineage, known = [(every, None)] * step.width, known or _own_names(step)
        elif isinstance(step, OneHot):  # An output that no category sets is constant.
            lineage = [(reads[:1], name) for reads, name in lineage]
        if not known or len(known) != step.width or tuple(known) == numbered(step.width):
            known = [f"{step.schema.owner.lower()}{column}" for column in range(step.width)]
        of_every, found = set(features), []
        for (reads, name), known_name in zip(lineage, known, strict=True):
            own = of_every if reads == every else {features[column] for column in reads}
            found.append(min(own) if len(own) == 1 else self._add(name or str(known_name), step))
        return found

    def _add(self, name: str, step: Step) -> int:
        self._makers[len(self.names)] = step.schema.owner
        self.names.append(name)
        return len(self.names) - 1

    def finish(self, features: list[int]) -> tuple[tuple[str, ...], list[int]]:
        """Return distinct names, and ``features`` as places among them.

        A mixed column has no entry if it only serves to make other mixed columns.
        """
        names = self.names[: self._n_given]
        taken, places = set(names), dict[int, int]()
        for feature in dict.fromkeys(own for own in features if own in self._makers):
            name, n_tries = self.names[feature], 0
            while name in taken:
                n_tries += 1
                number = f" {n_tries}" * (n_tries > 1)
                name = f"{self.names[feature]} ({self._makers[feature]}{number})"
            places[feature] = len(names)
            names.append(name)
            taken.add(name)
        return tuple(names), [places.get(feature, feature) for feature in features]


def _is_columnwise(step: Foreign) -> bool:
    kind = type(step.transformer)
    return kind.__module__.startswith("sklearn.") and kind.__name__ in _COLUMNWISE


def _own_names(step: Foreign) -> list[object] | None:
    try:
        return list(step.transformer.get_feature_names_out())
    except (AttributeError, TypeError, ValueError):  # It has no such method, or needs input names.
        return None
