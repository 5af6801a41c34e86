"""The kinds of stage, as data. The nearest-neighbour stage has a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from earlyvote.inputs.schema import ColumnSpec
from earlyvote.model.cascade.features import Features
from earlyvote.model.cascade.text import TextFeatures
from earlyvote.model.cascade.text_originals import TextAdapter, adapt
from earlyvote.model.heads.classes import Threshold
from earlyvote.model.model import Model
from earlyvote.support.aliases import Record

SCORE_METHODS = "predict_proba", "decision_function"


class Stage(ABC):
    """One classifier in a cascade. Each kind has an engine in `earlyvote.runtime.cascade`."""

    classes: NDArray[Any]
    """One entry for each class of the cascade. The last stage's are the cascade's labels."""

    @property
    @abstractmethod
    def methods(self) -> frozenset[str]:
        """The names in `SCORE_METHODS` that the classifier has."""

    @property
    def decision_threshold(self) -> Threshold | None:
        """The probability that decides between two classes, if it is not one half."""
        return None

    @property
    def children(self) -> list[Model]:
        """The whole models that it is made of, if any."""
        return []

    def repeatable(self) -> AbstractContextManager[object]:
        """As for `Scorer.repeatable`."""
        return nullcontext()

    def record_fields(self) -> Record:
        """Return what it adds to the cascade's record, apart from its `children`."""
        raise TypeError("This cascade belongs to an estimator. Save the estimator.")


class ModelStage(Stage):
    """A stage that is a whole `Model`."""

    model: Model

    @property
    def classes(self) -> NDArray[Any]:  # type: ignore[override]
        return self.model.class_head.classes

    @property
    def methods(self) -> frozenset[str]:
        return self.model.methods.intersection(SCORE_METHODS)

    @property
    def children(self) -> list[Model]:
        return [self.model]


@dataclass(frozen=True, eq=False)
class Distilled(ModelStage):
    """Boosted trees or one network, trained on the original's answers.

    Its confidence in a row is the gap between its two highest probabilities.
    """

    features: Features | None
    """None if the rows are texts, and not a table."""
    model: Model
    texts: Sequence[TextFeatures] = ()
    """The model reads the features of each column of text, after the table's own."""

    @property
    def width(self) -> int:
        return sum(part.width for part in (self.features, *self.texts) if part is not None)

    def __post_init__(self) -> None:
        scorer, n_columns = (
            self.model.scorer,
            self.features.schema.n_columns if self.features else 1,
        )
        if not (
            scorer.kind in ("trees", "networks")
            and scorer.schema is not None
            and scorer.schema.n_columns == self.width
            and all(text.column < n_columns for text in self.texts)
            and self.model.gives_one_class
            and "predict_proba" in self.model.methods
        ):
            raise ValueError("The first stage is damaged: its model does not fit its columns.")

    def record_fields(self) -> Record:
        texts = [text.to_record() for text in self.texts]
        return {"features": self.features and self.features.to_record(), "texts": texts}


@dataclass(frozen=True, eq=False)
class ImportedClassifier(ModelStage):
    """An original that an importer has converted. It runs under the exact rule."""

    model: Model

    def __post_init__(self) -> None:
        if not self.model.gives_one_class:
            raise ValueError("The model is damaged: its last stage has no classes.")

    @property
    def decision_threshold(self) -> Threshold | None:
        return self.model.class_head.threshold

    def repeatable(self) -> AbstractContextManager[object]:
        return self.model.scorer.repeatable()

    def record_fields(self) -> Record:
        return {}


@dataclass(frozen=True, eq=False)
class OpaqueClassifier(Stage):
    """An original that runs its own code: an estimator, a module, a function or a text model."""

    model: Any
    classes: NDArray[Any]
    threshold: Threshold | None
    batch_size: int | None
    learned_columns: Sequence[ColumnSpec] = ()
    """As for `MemberScorer`."""

    def __post_init__(self) -> None:
        if not (self.adapter or hasattr(self.model, "predict") or callable(self.model)):
            raise ValueError(f"The model is damaged: its last stage is a {self.name}.")
        is_binary = "predict_proba" in self.methods and len(self.classes) == 2
        if self.threshold is not None and not is_binary:
            raise ValueError(
                "decision_threshold is for a model with two classes and predict_proba, and this "
                f"{self.name} is not one. Leave it out."
            )

    @cached_property
    def adapter(self) -> TextAdapter | None:
        """What is called in place of a text model that lacks scikit-learn's methods."""
        return adapt(self.model, self.batch_size)

    @property
    def name(self) -> str:
        own = getattr(self.model, "__name__", type(self.model).__name__)
        return self.adapter.name if self.adapter else own

    @cached_property
    def methods(self) -> frozenset[str]:
        return _methods_of(self.adapter or self.model)

    @property
    def decision_threshold(self) -> Threshold | None:
        return self.threshold

    def record_fields(self) -> Record:
        fields = {"model": self.model, "classes": self.classes, "batch_size": self.batch_size}
        return {"foreign": fields}


@dataclass(frozen=True, eq=False)
class FittedEstimator(Stage):
    """A scikit-learn classifier in a `CascadeClassifier`. Its confidence is its top probability."""

    estimator: Any
    classes: NDArray[Any]
    """Sorted. The estimator's own ``classes_`` may lack some of them."""
    learned_columns: Sequence[ColumnSpec] = ()
    """As for `MemberScorer`, if the estimator reads categories only from pandas's dtype."""

    @property
    def methods(self) -> frozenset[str]:
        return _methods_of(self.estimator) & {"predict_proba"}


def _methods_of(classifier: object) -> frozenset[str]:
    return frozenset(name for name in SCORE_METHODS if hasattr(classifier, name))
