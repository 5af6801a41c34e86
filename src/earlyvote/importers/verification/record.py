"""The findings and errors of verification, and the context in which it runs."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from joblib import parallel_config

from earlyvote.importers.own_code import package_of
from earlyvote.importers.registry import IMPORTERS
from earlyvote.importers.verification.novelties import release_of
from earlyvote.support.jit.background import without_kernels

_LIBRARY_NAMES = {importer.library.module: importer.library.name for importer in IMPORTERS}
_LIBRARY_NAMES |= {"category_encoders": "category_encoders", "feature_engine": "feature-engine"}
_LIBRARY_NAMES |= {"skrub": "skrub"}


class ConversionError(TypeError, ValueError):
    """A model was converted, but the result cannot be trusted."""


class RefusedRowsError(Exception):
    """The original model raised an error on some rows."""


@contextlib.contextmanager
def asking_original() -> Iterator[None]:
    """Wrap any error from the original's code in a `RefusedRowsError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each library has its own kinds of error.
        raise RefusedRowsError(str(error).partition("\nStack trace")[0]) from error


@dataclass
class Findings:
    """What agreed with its original, and what could not be compared."""

    whole: str | None = None
    """If the whole model agreed, a description of the methods, the model and the rows compared."""
    parts: dict[str, None] = field(default_factory=dict)
    """The names of the steps and inner models that were verified separately, in order."""
    notes: list[str] = field(default_factory=list)
    """What could not be verified, or was found to differ and runs its own code."""

    def note(self, *texts: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *texts]))

    def summary(self) -> str:
        parts = self.parts and f"the part{'s' * (len(self.parts) > 1)} {', '.join(self.parts)}"
        agreed = [f"verified: {text}" for text in (self.whole, parts) if text]
        return "; ".join([*agreed, *self.notes])


def library_of(package: str) -> str:
    return f"{_LIBRARY_NAMES.get(package, package)} {release_of(package)}"


def name_with_release(estimator: object) -> str:
    """Return a name such as "MyForest (scikit-learn 1.9.1)"."""
    packages = map(package_of, type(estimator).__mro__)
    package = next((own for own in packages if own in _LIBRARY_NAMES), None)
    return type(estimator).__name__ + (f" ({library_of(package)})" if package else "")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Start no compiler and no workers, and hide the warnings that made rows cause.

    With one job, scikit-learn also sums its members in a fixed order.
    """
    with (
        without_kernels(),
        parallel_config(backend="sequential"),
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.resetwarnings()  # scikit-learn copies every filter for each member that it calls.
        warnings.simplefilter("ignore")
        yield
