"""Whether a model can be explained, and what the tools call its features."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from earlyvote.inputs.names import stored_by_position
from earlyvote.predictor import Predictor, compiled_of, explainer_of, model_of

if TYPE_CHECKING:
    from earlyvote.compiler.explainer import Explainer


def why_no_explanations(model: object) -> str | None:
    """Return why ``model.explain(X)`` would fail for any rows, or None. It compiles nothing."""
    if not isinstance(model, Predictor):
        return (
            "Cannot explain a cascade, whose stages are separate models. Accelerate one of its "
            "tree models, and explain that."
        )
    try:
        explainer = explainer_of(model)
    except TypeError as refusal:
        return str(refusal)
    if explainer.has_cover:
        return None
    return (
        "Cannot explain this model: it does not record how much training weight reached each "
        "leaf. If an earlier earlyvote saved it, convert the original again. Otherwise call its "
        "explain(X, background=rows) in Python."
    )


def require_explainer(model: object) -> "Explainer":
    """Return the model's explainer, or raise a TypeError that says why it has none."""
    if cause := why_no_explanations(model):
        raise TypeError(cause)
    assert isinstance(model, Predictor)
    return explainer_of(model)


class FeatureNames:
    """Names an explanation's features as the user's table does."""

    def __init__(self, model: Predictor) -> None:
        columns = model_of(model).columns
        self._names = explainer_of(model).feature_names
        self._n_nameless = len(columns) * all(spec.name is None for spec in columns)
        self._respells = compiled_of(model).inputs.respells

    def in_table(self, columns: Sequence[Hashable]) -> list[str]:
        """Return the names for a table with these columns. With no columns, return the model's."""
        present = list(map(str, columns))
        if len(present) == self._n_nameless > 0:
            return [*present, *self._names[len(present) :]]
        # LightGBM stores a name's spaces as underscores.
        spellings = {stored_by_position(name): name for name in present if self._respells}
        spellings |= {name: name for name in present}
        return [spellings.get(name, name) for name in self._names]


def made_distinct(names: Iterable[str], ignore_case: bool = False) -> list[str]:
    """Add underscores to each name that is empty or repeats an earlier one."""
    key, taken, distinct = str.lower if ignore_case else str, {""}, []
    for name in names:
        candidate = name
        while key(candidate) in taken:
            candidate += "_"
        taken.add(key(candidate))
        distinct.append(candidate)
    return distinct
