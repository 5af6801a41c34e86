"""Steps from numbers to numbers. They repeat scikit-learn's arithmetic, so they round alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.frames import Frame, as_frame
from earlyvote.inputs.numbers import Cell, CellError, locator, to_floats
from earlyvote.inputs.schema import NUMBER, ColumnSpec
from earlyvote.model.steps.base import Step, one_hot, read_floats, read_matrix
from earlyvote.model.steps.formulas import (
    Formula,
    NotFusableError,
    Tabled,
    Trace,
    column_types,
    rounded,
)
from earlyvote.model.steps.matrices import FINITE, cell_of, checked, read_numbers
from earlyvote.model.steps.operations import (
    NO_INFINITY,
    NO_NAN,
    NOT_HUGE,
    ROUND,
    Join,
    Op,
    Operation,
)

_OPERATIONS = {"subtract": np.subtract, "divide": np.divide, "multiply": np.multiply, "add": np.add}
_KEYWORDS = {
    "around": {"decimals"},
    "round": {"decimals"},
    "clip": {"a_min", "a_max", "min", "max"},
    "nan_to_num": {"nan", "posinf", "neginf"},
}
"""The supported elementwise NumPy functions that are not ufuncs, with their allowed keywords."""
_MARGIN = 1e-7
"""For normal output, a value this close to an outer quantile counts as beyond it."""


@dataclass(frozen=True, eq=False, repr=False)
class _Columnwise(Step):
    """A step that transforms each numeric column independently."""

    @property
    def width(self) -> int:
        return self.schema.n_columns

    def source(self, column: int) -> int:
        return column

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [NUMBER] * self.schema.n_columns

    def _refuse_sparse(self, X: object) -> None:
        if is_sparse(X):
            raise TypeError(f"{self.schema.owner} takes no sparse input. Pass X.toarray().")


@dataclass(frozen=True, eq=False, repr=False)
class Scale(_Columnwise):
    """A scaler: arithmetic operations with one operand per column, and optional clipping."""

    kind = "scale"
    operations: tuple[str, ...]
    operands: tuple[NDArray[np.floating], ...]
    narrow: bool
    """Whether the operands are first rounded to the input's precision."""
    clip: tuple[float, float] | None
    sparse: Literal["refused", "csr", "csr or csc"]
    """The sparse formats that are kept. Others become CSR. Only "divide" applies to sparse rows."""

    def fits(self) -> bool:
        return (
            set(self.operations) <= set(_OPERATIONS)
            and [operand.shape for operand in self.operands]
            == [(self.width,)] * len(self.operations)
            and (self.clip is None or len(self.clip) == 2)
        )

    @property
    def _sparse_factors(self) -> NDArray[Any]:
        operands = dict(zip(self.operations, self.operands, strict=True))
        return 1 / operands.get("divide", np.ones(self.width))

    @np.errstate(all="ignore")  # The next step refuses values that overflow.
    def _transform(self, X: Any) -> Any:
        X = values = read_floats(X, self.schema)
        if self.sparse == "refused":
            self._refuse_sparse(X)
        if not is_sparse(X):
            for name, operand in zip(self.operations, self.operands, strict=True):
                _OPERATIONS[name](X, operand.astype(X.dtype) if self.narrow else operand, out=X)
        else:
            X = X if X.format in self.sparse else X.tocsr()
            values, counts, factors = X.data, np.diff(X.indptr), self._sparse_factors
            values *= factors[X.indices] if X.format == "csr" else np.repeat(factors, counts)
        if self.clip is not None:
            np.clip(values, *np.array(self.clip, X.dtype), out=values)
        return X

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        dtype = column_types(result)[0]
        rounding, last = [ROUND] * (dtype == np.float32), []
        if self.clip is not None:
            last.append(Operation(Op.CLIP, *(rounded(limit, dtype) for limit in self.clip)))
        factors = self._sparse_factors if is_sparse(X) else None

        def fuse_column(place: int, formula: Formula) -> Formula:
            operations = [NO_INFINITY]
            if factors is not None:
                operations += multiply_entries(float(factors[place]), dtype)
            else:
                for name, operand in zip(self.operations, self.operands, strict=True):
                    value = rounded(operand[place], dtype) if self.narrow else float(operand[place])
                    operations += [Operation(Op[name.upper()], value), *rounding]
            return formula.then(*operations, *last)

        return [fuse_column(place, formula) for place, formula in enumerate(columns)]


def multiply_entries(factor: float, dtype: np.dtype[Any]) -> list[Operation]:
    """Return the operations that multiply the entries of a sparse column by ``factor``.

    Formulas treat every zero of a sparse matrix as an absent entry. So these operations refuse
    values that could underflow to zero.
    """
    if not 0 < abs(factor) < np.inf:
        raise NotFusableError
    least, tiny = 5e-324, float(np.finfo(dtype).tiny) / abs(factor)
    checks = Operation(Op.REFUSE_BETWEEN, least, tiny), Operation(Op.REFUSE_BETWEEN, -tiny, -least)
    return [*checks, Operation(Op.MULTIPLY, factor)]


@dataclass(frozen=True, eq=False, repr=False)
class Power(_Columnwise):
    """A ``PowerTransformer``, without its standardisation."""

    kind = "power"
    method: Literal["box-cox", "yeo-johnson", "yeo-johnson by powers"]
    """Older releases compute the Yeo-Johnson transform with ``power`` instead of ``expm1``."""
    lambdas: NDArray[np.floating]

    def fits(self) -> bool:
        return self.lambdas.shape == (self.width,)

    @np.errstate(all="ignore")
    def _transform(self, X: Any) -> NDArray[Any]:
        self._refuse_sparse(X)
        values: NDArray[Any] = read_floats(X, self.schema)
        if self.method == "box-cox" and len(places := np.argwhere(values <= 0)):
            row, column = places[0].tolist()
            raise CellError(
                "In X,",
                Cell(row, column, self.schema.names[column] if self.schema.names else None),
                f" is {values[row, column]} for the Box-Cox transformation, which takes only "
                "positive numbers. Correct it, or fit with Yeo and Johnson's method.",
            )
        for place, exponent in enumerate(self.lambdas):
            values[:, place] = self._raise_to(exponent, values.dtype, values[:, place])
        return values

    def _raise_to(self, exponent: Any, dtype: np.dtype[Any], column: NDArray[Any]) -> NDArray[Any]:
        x = column.astype(dtype, copy=False)
        if self.method == "box-cox":
            from scipy.special import boxcox

            return np.asarray(boxcox(x, exponent))
        by_powers, is_positive = self.method != "yeo-johnson", x >= 0
        result = np.empty(x.shape, x.dtype if by_powers else np.result_type(x, exponent))
        least = np.finfo(np.float64 if by_powers else result.dtype).eps
        for side, sign, power in ((is_positive, 1, exponent), (~is_positive, -1, 2 - exponent)):
            if len(sizes := sign * x[side]) == 0:
                continue
            if abs(power) < least:
                result[side] = sign * np.log1p(sizes)
            elif by_powers:
                result[side] = sign * (np.power(sizes + 1, power) - 1) / power
            else:
                result[side] = sign * np.expm1(power * np.log1p(sizes)) / power
        return result

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        dtype, checks = column_types(result)[0], [NO_INFINITY]
        if self.method == "box-cox":
            checks.append(Operation(Op.REFUSE_BETWEEN, -np.inf, 0.0))
        calls = (partial(self._raise_to, exponent, dtype) for exponent in self.lambdas)
        pairs = zip(columns, calls, strict=True)
        return [formula.then(*checks, Operation(Op.CALL, detail=call)) for formula, call in pairs]


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(_Columnwise):
    """An elementwise NumPy function, called on the same container as in the original pipeline."""

    kind = "elementwise"
    function: str
    keywords: tuple[str, ...]
    arguments: tuple[float | None, ...]
    validates: bool
    """Whether the rows are first converted to an array and checked for NaN and infinity."""

    def fits(self) -> bool:
        found = vars(np).get(self.function)
        is_ufunc = isinstance(found, np.ufunc) and (found.nin, found.nout) == (1, 1)
        return (
            (is_ufunc or self.function in _KEYWORDS)
            and set(self.keywords) <= _KEYWORDS.get(self.function, set())
            and len(self.keywords) == len(self.arguments)
        )

    @property
    def _call(self) -> Callable[[Any], Any]:
        arguments = dict(zip(self.keywords, self.arguments, strict=True))
        return partial(getattr(np, self.function), **arguments)

    @np.errstate(all="ignore")
    def _transform(self, X: Any) -> Any:
        if self.validates:
            self._refuse_sparse(X)
            X = read_matrix(X, self.schema)
            X = X if X.dtype.kind in "fiub" else read_floats(X, self.schema)
            checked(X, self.schema)
        elif self.function == "negative" and (frame := as_frame(X)):
            self._refuse_booleans(frame)
        try:
            return self._call(X)
        except TypeError:  # NumPy's functions refuse the object dtype, even if it holds numbers.
            self._refuse_sparse(X)
            locate = locator(frame.names if (frame := as_frame(X)) else None)
            return self._call(to_floats(np.asarray(X, object), np.float64, locate))

    def _refuse_booleans(self, frame: Frame) -> None:
        for name, column in zip(frame.names, frame.columns, strict=True):
            if column.kind == "boolean":
                raise TypeError(
                    f"{self.schema.owner} applies np.negative to the Boolean column {name!r}. "
                    "pandas turns True into False there, but other containers turn it into -1. "
                    "Convert the column to numbers, and fit the model again."
                )

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        if is_sparse(X):
            raise NotFusableError
        call, calls, fused = self._call, {}, []
        given = column_types(np.asarray(X) if isinstance(X, list | tuple) else X)
        for formula, before, after in zip(columns, given, column_types(result), strict=True):
            # What a non-ufunc does to integers depends on the values and the container.
            if after.kind == "O" or (self.function in _KEYWORDS and before.kind != "f"):
                raise NotFusableError
            dtype = np.dtype(np.float64) if after.kind == "b" else after
            if dtype not in calls:
                calls[dtype] = Operation(Op.CALL, detail=partial(call_as, call, dtype))
            checks = [NO_NAN, NO_INFINITY] * self.validates
            fused.append(formula.then(*checks, calls[dtype], *[NOT_HUGE] * (dtype.kind != "f")))
        return fused


def call_as(function: Callable[[Any], Any], dtype: np.dtype[Any], values: NDArray[Any]) -> Any:
    return function(np.ascontiguousarray(values, dtype))


@dataclass(frozen=True, eq=False, repr=False)
class Bins(_Columnwise):
    """A ``KBinsDiscretizer``."""

    kind = "bins"
    edges: tuple[NDArray[np.float64], ...]
    """For each column, the inner edges of its bins."""
    encode: Literal["ordinal", "onehot", "onehot-dense"]
    dtype: Literal["float32", "float64"] | None
    """The dtype to which the input is first converted.

    None keeps float32 and float64 as they are.
    """

    def fits(self) -> bool:
        are_sorted = all((np.diff(edges) >= 0).all() for edges in self.edges)
        return len(self.edges) == self.schema.n_columns and are_sorted

    @property
    def _starts(self) -> NDArray[np.intp]:
        """The first output column for each input column, followed by the number of outputs."""
        is_one_hot = self.encode != "ordinal"
        return np.cumsum([0, *(1 + is_one_hot * len(edges) for edges in self.edges)])

    @property
    def width(self) -> int:
        return int(self._starts[-1])

    def source(self, column: int) -> int:
        return int(self._starts.searchsorted(column, "right")) - 1

    @np.errstate(all="ignore")
    def _transform(self, X: Any) -> Any:
        self._refuse_sparse(X)
        values = read_floats(X, self.schema)
        values = values.astype(self.dtype or ("f4" if values.dtype == np.float32 else "f8"))
        checked(values, self.schema)
        pairs = zip(self.edges, values.T, strict=True)
        bins = np.column_stack([edges.searchsorted(column, "right") for edges, column in pairs])
        if self.encode == "ordinal":
            return bins.astype(values.dtype)
        places, is_sparse = bins + self._starts[:-1], self.encode == "onehot"
        return one_hot(places, self.width, values.dtype, is_sparse)

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        first, fused = [ROUND] * (self.dtype == "float32") + [NO_NAN, NO_INFINITY], []
        for formula, edges in zip(columns, self.edges, strict=True):
            binned, size = formula.then(*first, Operation(Op.BIN, detail=edges)), len(edges) + 1
            if self.encode == "ordinal":
                fused.append(binned)
            else:
                fused += trace.count(binned, size).one_hot(np.arange(size), range(size))
        return fused


@dataclass(frozen=True, eq=False, repr=False)
class Binarise(_Columnwise):
    """A ``Binarizer``. Its output has the dtype of its input."""

    kind = "binarise"
    threshold: float
    narrow: bool
    """Whether the threshold is first rounded to the input's precision."""

    def fits(self) -> bool:
        return bool(np.isfinite(self.threshold))

    def _threshold_for(self, dtype: np.dtype[Any]) -> float:
        return _in_precision(self.threshold, dtype) if self.narrow else self.threshold

    def _transform(self, X: Any) -> Any:
        X = checked(read_numbers(X, self.schema), self.schema)
        threshold = self._threshold_for(X.dtype)
        if not is_sparse(X):
            return (X.astype(np.float64, copy=False) > threshold).astype(X.dtype)
        if self.threshold < 0:
            raise ValueError(
                f"{self.schema.owner} takes no sparse input with a threshold below 0, which would "
                "turn every absent entry into 1. Pass X.toarray()."
            )
        X = X.copy()
        X.data[:] = X.data.astype(np.float64, copy=False) > threshold
        X.eliminate_zeros()
        return X

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        threshold = self._threshold_for(column_types(result)[0])
        is_above = Operation(Op.BIN, detail=np.array([np.nextafter(threshold, np.inf)]))
        return [formula.then(*FINITE, is_above) for formula in columns]


@np.errstate(all="ignore")
def _in_precision(value: float, dtype: np.dtype[Any]) -> float:
    return float(dtype.type(value)) if dtype.kind == "f" else value


@dataclass(frozen=True, eq=False, repr=False)
class Quantiles(_Columnwise):
    """A ``QuantileTransformer``."""

    kind = "quantiles"
    quantiles: NDArray[np.float64]
    """(n_columns, n_quantiles), ascending in each row."""
    levels: NDArray[np.float64]
    """(n_quantiles,): the share of the training values that lie below each quantile."""
    normal: bool
    """Whether the output has a normal distribution, and not a uniform one."""
    narrow: bool
    """Whether the outer quantiles are rounded to the input's precision for comparisons."""
    takes_negative_entries: bool
    """Whether sparse input may be negative, as with ``ignore_implicit_zeros``."""

    def fits(self) -> bool:
        return (
            self.levels.ndim == 1
            and len(self.levels) > 0
            and self.quantiles.shape == (self.width, len(self.levels))
            and all(
                np.isfinite(points).all() and (points[..., 1:] >= points[..., :-1]).all()
                for points in (self.quantiles, self.levels)
            )
        )

    @np.errstate(all="ignore")
    def _transform(self, X: Any) -> Any:
        X = read_floats(X, self.schema)
        if not is_sparse(X):
            for place in range(self.width):
                X[:, place] = self._level_of(place, X.dtype, X[:, place])
            return self._to_normal(X.dtype, X) if self.normal else X
        X = X.tocsc()
        X.sum_duplicates()
        if not self.takes_negative_entries and len(entries := np.flatnonzero(X.data < 0)):
            raise CellError(
                "In X,",
                cell_of(X, int(entries[0])),
                f" is negative, but {self.schema.owner} takes only non-negative sparse matrices. "
                "Pass X.toarray(), or fit with ignore_implicit_zeros=True.",
            )
        for place in np.flatnonzero(np.diff(X.indptr)).tolist():
            values = X.data[X.indptr[place] : X.indptr[place + 1]]
            values[:] = self._level_of(place, X.dtype, values)
        if self.normal:
            X.data = self._to_normal(X.dtype, X.data)
        return X

    def _bounds(self, place: int, dtype: np.dtype[Any]) -> list[float]:
        bounds: list[float] = self.quantiles[place, [0, -1]].tolist()
        return [_in_precision(bound, dtype) for bound in bounds] if self.narrow else bounds

    def _points(self, place: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the (2, n_quantiles) points to interpolate between, and their mirror image.

        On a repeated quantile, the first give the highest level and the second the lowest.
        """
        points = np.stack([self.quantiles[place], self.levels])
        return points, -points[:, ::-1]

    def _level_of(self, place: int, dtype: np.dtype[Any], column: NDArray[Any]) -> NDArray[Any]:
        """Return a column's uniform output."""
        x, (low, high) = column.astype(np.float64), self._bounds(place, dtype)
        points, mirrored = self._points(place)
        levels = 0.5 * (np.interp(x, *points) - np.interp(-x, *mirrored))
        if self.normal:
            given, margin = column.astype(dtype, copy=False), dtype.type(_MARGIN)
            is_low = (given - margin).astype(np.float64) < low
            is_high = (given + margin).astype(np.float64) > high
        else:
            is_low, is_high = x == low, x == high
        levels[is_high], levels[is_low], levels[x != x] = 1, 0, np.nan
        return np.asarray(levels, dtype)

    @cached_property
    def _normal_limits(self) -> tuple[float, float]:
        from scipy.special import ndtri

        least = _MARGIN - np.spacing(1)
        return float(ndtri(least)), float(ndtri(1 - least))

    def _to_normal(self, dtype: np.dtype[Any], levels: NDArray[Any]) -> NDArray[Any]:
        limited = _normal_quantile(dtype)(levels).astype(np.float64).clip(*self._normal_limits)
        return np.asarray(limited, dtype)

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        # A sparse entry can become a stored zero, which a formula cannot tell from an absent one.
        if is_sparse(X) or len(self.levels) == 1:
            raise NotFusableError
        dtype, last = column_types(result)[0], []
        if self.normal:  # The columns share one operation, and so one call.
            last.append(Operation(Op.CALL, detail=_normal_quantile(dtype)))
            last.append(Operation(Op.CLIP, *self._normal_limits))
        return [
            self._fuse_level(place, formula.then(NO_INFINITY), dtype, trace).then(*last)
            for place, formula in enumerate(columns)
        ]

    def _fuse_level(self, place: int, x: Formula, dtype: np.dtype[Any], trace: Trace) -> Formula:
        if isinstance(x, Tabled):
            return x.then(Operation(Op.CALL, detail=partial(self._level_of, place, dtype)))
        x, rounding = trace.join(Join.COPY, x), [ROUND] * (dtype == np.float32)
        (low, high), (points, mirrored) = self._bounds(place, dtype), self._points(place)
        upper = x.then(Operation(Op.INTERPOLATE, detail=points))
        lower = x.then(Operation(Op.MULTIPLY, -1.0), Operation(Op.INTERPOLATE, detail=mirrored))
        level = trace.join(Join.SUBTRACT, upper, lower).then(Operation(Op.MULTIPLY, 0.5), *rounding)
        if self.normal:
            below, above = (
                x.then(Operation(op, rounded(_MARGIN, dtype)), *rounding)
                for op in (Op.SUBTRACT, Op.ADD)
            )
            is_low, is_high = trace.join(Join.LESS, below, low), trace.join(Join.LESS, high, above)
        else:
            is_low, is_high = x.then(Operation(Op.FLAG, low)), x.then(Operation(Op.FLAG, high))
        return trace.join(Join.WHERE, is_low, 0.0, trace.join(Join.WHERE, is_high, 1.0, level))


def _normal_quantile(dtype: np.dtype[Any]) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Return the normal distribution's quantile function, for levels that came in this dtype."""
    from scipy.special import ndtri

    return ndtri if dtype == np.float64 else partial(call_as, ndtri, dtype)
