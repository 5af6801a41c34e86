"""A fitted ``KNeighborsClassifier`` as data.

The data is enough to bound scikit-learn's rounding errors, and to rebuild the classifier for the
rows whose answer depends on rounding or on ties.
"""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from functools import cache, cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.schema import Schema
from earlyvote.model.heads.classes import ClassHead
from earlyvote.model.model import ReadModel, Scorer
from earlyvote.model.rules.ensemble_info import EnsembleInfo
from earlyvote.support.aliases import Record, RowsLike

LARGEST_SQUARE = 1e300
_ROUNDING_32, _ROUNDING_64 = 2.0**-24, 2.0**-53
_TILE_ROWS = 32


@dataclass(frozen=True, eq=False)
class FittedNeighbours:
    """Everything that determines the original model's answers, including how it breaks ties."""

    X: NDArray[Any]
    """(n_rows, n_features) The training rows, in their original dtype."""
    labels: NDArray[np.int32]
    """(n_rows,) The class index of each training row."""
    k: int
    weights: Literal["uniform", "distance"]
    metric: Literal["euclidean", "l2", "sqeuclidean"]
    """scikit-learn computes each of these with different arithmetic."""
    algorithm: Literal["brute", "kd_tree", "ball_tree"]
    leaf_size: int

    def __post_init__(self) -> None:
        X, labels = self.X, self.labels
        if not (X.ndim == 2 and X.size and labels.shape == X.shape[:1] and 1 <= self.k <= len(X)):
            raise ValueError("The neighbours are damaged: their arrays do not fit together.")
        if not np.array_equal(classes := np.unique(labels), np.arange(len(classes))):
            raise ValueError("The neighbours are damaged: their labels do not count from 0.")
        if not np.isfinite(X).all():
            raise ValueError("The neighbours are damaged: they hold NaN or infinity.")
        if self.metric == "sqeuclidean" and self.algorithm != "brute":
            raise ValueError("The neighbours are damaged: their tree does not fit their metric.")

    @property
    def power(self) -> int:
        """A neighbour's weight is ``1 / distance**power``."""
        return 0 if self.weights == "uniform" else 2 if self.metric == "sqeuclidean" else 1

    @cached_property
    def longest_square(self) -> float:
        """The largest squared norm of a training row."""
        return _longest_square(self.X)

    def rounding(self, precision: type) -> tuple[float, float, float, float]:
        """Bound the rounding errors for queries of this precision. Return `Rounding`'s fields."""
        of_sum = 2 * (self.X.shape[1] + self.k + 8) * _ROUNDING_64
        of_square, of_length, least, largest = 2 * of_sum, 0.0, 1e-200, LARGEST_SQUARE
        if self.algorithm == "ball_tree":
            # A ball tree prunes a ball by the difference of two large distances. An error e in a
            # distance d changes its square by at most d² / c + e² (c + 1), for any c.
            of_square += 2.0**-26 + 8 * of_sum
            least += 2.0**27 * (8 * of_sum) ** 2 * self._diagonal_square
        elif self.algorithm == "brute":
            # The error of |q|² - 2 q.x + |x|² is a fraction of (|q| + |x|)², which is under 8 |q|²
            # + 2 d².
            of_square, of_length = of_square + of_sum, 4 * of_sum
            # scikit-learn sums in float64, and then rounds to float32.
            if self.X.dtype == precision == np.float32:
                of_square, least, largest = of_square + 8 * _ROUNDING_32, 1e-37, 1e37
        return of_square, of_length, least, largest

    @cached_property
    def _diagonal_square(self) -> float:
        return _longest_square(self.X.max(axis=0)[None].astype(float) - self.X.min(axis=0))

    def ask(self, method: str, X: RowsLike, rows: NDArray[np.intp]) -> NDArray[Any]:
        """Call a method of the rebuilt classifier on some ``rows`` of ``X``, on one thread.

        That classifier's labels are class indices.
        """
        from sklearn.utils import check_array

        # Convert as scikit-learn does, since the rows' dtype decides how it computes distances.
        queries: Any = X
        if not (type(X) is np.ndarray and X.dtype in (np.float32, np.float64)):
            queries = check_array(X, accept_sparse="csr", ensure_all_finite=False)
        if queries.dtype == object:
            # scikit-learn leaves a frame of categories as objects, and then takes the route for a
            # dtype unlike the training rows'. It would convert an array of objects to plain
            # float64, but byte-swapped float64 keeps it on that route.
            queries = queries.astype(np.dtype(np.float64).newbyteorder())
        asked, places = rows, np.arange(len(rows))
        if self.algorithm == "brute" and not self._products_are_exact(queries[rows]):
            # The last bit of a matrix product depends on the matrices' sizes. So pass a small batch
            # whole, and pad rows from a large batch to whole tiles, as in the full batch.
            if (n_queries := queries.shape[0]) <= _TILE_ROWS:
                asked, places = np.arange(n_queries), rows
            else:
                asked = np.resize(rows, len(rows) + -len(rows) % _TILE_ROWS)
        elif len(rows) > _TILE_ROWS and not is_sparse(queries):
            # Where ties are common, so are equal rows. Each is asked about once.
            cells = np.ascontiguousarray(queries[rows])
            whole_rows = cells.view(f"V{cells[0].nbytes}").ravel()
            _, firsts, places = np.unique(whole_rows, return_index=True, return_inverse=True)
            asked = rows[firsts]
        if (self.weights, method) == ("uniform", "predict_proba") and self.algorithm != "brute":
            return np.asarray(self._count_votes(queries[asked])[places])
        model = self._model
        with one_thread():
            return np.asarray(getattr(model, method)(queries[asked])[places])

    def _count_votes(self, queries: Any) -> NDArray[np.float64]:
        """Ask the classifier's tree alone, since the classifier's checks take far longer."""
        votes = np.zeros((len(queries), self.n_classes))
        nearest = self._tree.query(queries, self.k, return_distance=False)
        np.add.at(votes, (np.arange(len(queries))[:, None], self.labels[nearest]), 1)
        return votes / self.k

    @cached_property
    def n_classes(self) -> int:
        return int(self.labels.max()) + 1

    @cached_property
    def _tree(self) -> Any:
        from sklearn.neighbors import BallTree, KDTree

        kind = KDTree if self.algorithm == "kd_tree" else BallTree
        return kind(self.X, self.leaf_size, metric=self.metric)

    def _products_are_exact(self, queries: Any) -> bool:
        """Whether all products are of whole numbers, and small enough to be exact."""
        if is_sparse(queries) or not (self._is_whole and (queries % 1 == 0).all()):
            return False
        return 2 * (self.longest_square + _longest_square(queries)) < 2.0**53

    @cached_property
    def _is_whole(self) -> bool:
        return bool((self.X % 1 == 0).all())

    @cached_property
    def _model(self) -> Any:
        from sklearn.neighbors import KNeighborsClassifier  # Most requests never need it.

        settings = {"algorithm": self.algorithm, "leaf_size": self.leaf_size, "metric": self.metric}
        model = KNeighborsClassifier(self.k, weights=self.weights, n_jobs=1, **settings)
        with warnings.catch_warnings(action="ignore"):  # The user saw them at the original fit.
            return model.fit(self.X, self.labels)


@dataclass(frozen=True, eq=False)
class NeighbourScorer(Scorer):
    """The scores are each class's share of the neighbours' votes."""

    kind = "neighbours"
    schema: Schema
    fitted: FittedNeighbours

    def __post_init__(self) -> None:
        conventions = self.schema.conventions
        if self.schema.n_columns != self.fitted.X.shape[1]:
            raise ValueError("The neighbours are damaged: they have other columns than the rows.")
        # The search kernels assume finite values.
        if conventions.allow_nan or conventions.allow_infinity:
            raise ValueError("The neighbours are damaged: they take values that have no distance.")

    @property
    def name(self) -> str:
        return "nearest neighbours"

    @property
    def n_members(self) -> int:
        return 1

    @property
    def n_scores(self) -> int:
        return self.fitted.n_classes

    @property
    def can_stop(self) -> bool:
        return False

    @property
    def has_exact_scores(self) -> bool:
        return False

    def repeatable(self) -> AbstractContextManager[object]:
        return one_thread()

    def describe(self, head: ClassHead) -> EnsembleInfo:
        raise ValueError(
            "Nearest neighbours have no members to stop early, and so no rules to compare. "
            "Check them with audit(X, original=model)."
        )

    def to_record(self) -> Record:
        fitted = {field.name: getattr(self.fitted, field.name) for field in fields(self.fitted)}
        return {"kind": self.kind, "schema": self.schema.to_record(), "fitted": fitted}

    @classmethod
    def from_record(cls, record: Record, read_model: ReadModel) -> Self:
        return cls(Schema.from_record(record["schema"]), FittedNeighbours(**record["fitted"]))


def _longest_square(X: NDArray[Any]) -> float:
    with np.errstate(over="ignore"):
        return float(np.einsum("ij,ij->i", X, X, dtype=np.float64, casting="unsafe").max())


def one_thread() -> AbstractContextManager[object]:
    """Limit scikit-learn's brute-force search to one thread, since its ties depend on threading."""
    return _openmp().limit(limits=1)  # type: ignore[no-any-return]


@cache
def _openmp() -> Any:
    import sklearn.neighbors  # noqa: F401  # threadpoolctl finds only libraries that are loaded.
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    return ThreadpoolController().select(user_api="openmp")
