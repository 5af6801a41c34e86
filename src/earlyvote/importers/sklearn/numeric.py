"""Converting scikit-learn's polynomials, quantiles, thresholds, norms and projections to steps."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.preprocessing import Binarizer, Normalizer, PolynomialFeatures, QuantileTransformer

from earlyvote.importers.importer import read_schema
from earlyvote.model.steps.base import Step
from earlyvote.model.steps.linear import Normalise, Projection
from earlyvote.model.steps.missing import Impute
from earlyvote.model.steps.numeric import Binarise, Elementwise, Power, Quantiles, Scale
from earlyvote.model.steps.operations import LARGEST_WHOLE
from earlyvote.model.steps.polynomial import MOST_TERMS, Polynomial
from earlyvote.support.jit.background import without_kernels

Compares = TypeVar("Compares", Binarise, Quantiles)

_KEEP_MEMORY_ORDER = Elementwise, Impute, Power, Quantiles, Scale
_PROBE_ROWS, _PROBED_COMPONENTS = 192, 8
_MOST_PROBED_COLUMNS = 1024
"""Wider input is nearly always sparse, and sparse products are reproduced exactly."""
_SAMPLING_ERROR = 0.1
"""The allowance for chance when two shares of a few hundred values are compared."""


class NotReproducibleError(ValueError):
    """A transformer must run its own code. The message gives the user the reason."""


def _read_polynomial(transformer: PolynomialFeatures) -> Step:
    if transformer._n_out_full > MOST_TERMS:
        raise NotReproducibleError(f"it has more than {MOST_TERMS:,} terms")
    return Polynomial(
        read_schema(transformer),
        max(int(transformer._min_degree), 1),
        int(transformer._max_degree),
        bool(transformer.interaction_only),
        bool(transformer.include_bias),
        transformer.order,
    )


def _read_binarizer(binarizer: Binarizer) -> Step:
    if not abs(threshold := float(binarizer.threshold)) < LARGEST_WHOLE:
        raise NotReproducibleError("its threshold is too large to compare integers with exactly")
    step = Binarise(read_schema(binarizer), threshold, False)
    return _with_its_rounding(binarizer, step, np.full((1, step.width), threshold))


def _read_quantiles(transformer: QuantileTransformer) -> Step:
    if np.isnan(transformer.quantiles_).any():
        raise NotReproducibleError("one of its columns had only missing values in training")
    step = Quantiles(
        read_schema(transformer),
        np.array(transformer.quantiles_.T, np.float64, order="C"),
        np.array(transformer.references_, np.float64),
        normal=transformer.output_distribution == "normal",
        narrow=False,
        takes_negative_entries=bool(transformer.ignore_implicit_zeros),
    )
    # Probe one made column, since the fitted quantiles may not reveal rounding to float32.
    probed, points = copy.copy(transformer), np.array([[100.1, 100.1, 100.3, 200.7, 200.7]])
    probed.quantiles_ = points.T.astype(transformer.quantiles_.dtype)
    probed.references_, probed.n_features_in_ = np.linspace(0, 1, points.size), 1
    vars(probed).pop("feature_names_in_", None)
    probe = replace(
        step,
        schema=read_schema(probed),
        quantiles=probed.quantiles_.T.astype(np.float64),
        levels=probed.references_,
    )
    rows = np.append(points, np.linspace(99, 202, 64))[:, None]
    return replace(step, narrow=_with_its_rounding(probed, probe, rows).narrow)


def _with_its_rounding(transformer: Any, step: Compares, rows: NDArray[Any]) -> Compares:
    """Set ``narrow``. Whether float32 input is compared in float32 depends on the releases."""
    with np.errstate(over="ignore"):
        tables: list[NDArray[Any]]
        tables = [rows.astype(np.float32), rows.clip(-6e4, 6e4).astype(np.float16)]
    for candidate in step, replace(step, narrow=True):
        if all(np.array_equal(candidate.transform(X), _ask(transformer, X)) for X in tables):
            return candidate
    raise NotReproducibleError("this release of it rounds in a way that earlyvote does not know")


def _read_normalizer(normalizer: Normalizer) -> Step:
    return Normalise(read_schema(normalizer), normalizer.norm, in_order=False)


def with_order_of_fit(step: Step, earlier: Sequence[Step]) -> Step:
    """Make a normalizer sum from left to right if it was fitted on a frame's columns.

    NumPy sums them in that order, also after ``earlier`` steps that keep the memory order.
    """
    if not isinstance(step, Normalise):
        return step
    keeping = takewhile(lambda own: isinstance(own, _KEEP_MEMORY_ORDER), reversed(earlier))
    has_names = any(own.schema.names for own in (step, *keeping))
    return replace(step, in_order=True) if has_names else step


def _read_pca(pca: PCA) -> Step:
    offsets, scales = (pca.mean_[None] @ pca.components_.T)[0], None
    if pca.whiten:
        scales = np.sqrt(pca.explained_variance_)
        scales = scales.clip(np.finfo(scales.dtype).eps)
    step = Projection(read_schema(pca), _weights_of(pca), offsets, scales, widens=True)
    return _if_as_steady(pca, step)


def _read_svd(svd: TruncatedSVD) -> Step:
    return _if_as_steady(svd, Projection(read_schema(svd), _weights_of(svd), None, None, False))


def _weights_of(transformer: PCA | TruncatedSVD) -> NDArray[Any]:
    if not (isinstance(found := transformer.components_, np.ndarray) and found.dtype.char in "fd"):
        raise NotReproducibleError("its components are not a NumPy array of float32 or float64")
    return np.array(found.T, order="C")


def _if_as_steady(transformer: PCA | TruncatedSVD, step: Projection) -> Step:
    """Return the step, unless its last bits could change too many of the original's answers.

    On a batch, the step must match the original about as often as the original's own results for
    single rows do. A component without variance holds nothing but rounding errors, on which trees
    do split. If there is one, the step must match nearly always. So must a single component, which
    BLAS computes by another routine, and float32, whose last bit often decides a split.
    """
    if step.schema.n_columns > _MOST_PROBED_COLUMNS:
        return step
    weights = transformer.components_.T
    X = np.random.default_rng(0).normal(size=(_PROBE_ROWS, len(weights))).astype(weights.dtype)
    # Only the product matters. A sample of the components keeps the step's NumPy version quick.
    some = np.unique(np.linspace(0, step.width - 1, _PROBED_COMPONENTS).astype(np.intp))
    batch, singly = X @ weights, np.vstack([row[None] @ weights for row in X])
    with without_kernels():
        ours = Projection(step.schema, step.weights[:, some], None, None, False).transform(X)
    our_share, own_share = np.mean(ours == batch[:, some]), np.mean((singly == batch)[:, some])
    energies = np.square(transformer.singular_values_, dtype=np.float64)
    has_noise = energies.min() <= energies.max() * 16 * np.finfo(weights.dtype).eps
    is_delicate = has_noise or step.width == 1 or weights.dtype == np.float32
    if our_share < (0.95 if is_delicate else own_share - _SAMPLING_ERROR):
        cause = "has only one component" if step.width == 1 else "was fitted on float32"
        cause = "has a component without variance" if has_noise else cause
        raise NotReproducibleError(
            f"it {cause}, and " * is_delicate + "earlyvote cannot match its rounding"
        )
    return step


def _ask(transformer: Any, X: NDArray[Any]) -> NDArray[Any]:
    with warnings.catch_warnings(action="ignore"):  # The probe has no names.
        return np.asarray(transformer.transform(X.copy()))


READERS: dict[type, Callable[[Any], Step]] = {
    Binarizer: _read_binarizer,
    Normalizer: _read_normalizer,
    PCA: _read_pca,
    PolynomialFeatures: _read_polynomial,
    QuantileTransformer: _read_quantiles,
    TruncatedSVD: _read_svd,
}
