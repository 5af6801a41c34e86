"""The short way for a request of a few rows, on which checks and planning would take most time."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import entry_point
from earlyvote.inputs.columns import Columns
from earlyvote.inputs.rows import is_instance

_MOST_ROWS, _MOST_CELLS = 16, 1 << 16


@np.errstate(all="ignore")
def _convert(X: NDArray[Any], dtype: Any) -> NDArray[Any]:
    return X.astype(dtype, "C")


class FewRows:
    """Calls ``kernel(X, winners, *arguments)``, which gives 0 if it has settled every row.

    Anything unusual gives None, and goes the long way, where the errors are.
    """

    def __init__(
        self,
        kernel: Callable[..., int],
        make_arguments: Callable[[int], tuple[Any, ...]],
        columns: Columns,
        dtype: type = np.float32,
        frames: Literal["all", "plain numbers", "none"] = "all",
    ) -> None:
        self._kernel, self._make_arguments, self._dtype = kernel, make_arguments, np.dtype(dtype)
        self._width, self._frames = columns.count, frames
        self._names = columns.names and list(columns.names)
        self._most = min(_MOST_ROWS, max(_MOST_CELLS // columns.count, 1))
        self._idle: list[tuple[Any, ...]] = []  # Working memory, one for each call under way.
        self._call: Any = None

    def winners(self, X: Any) -> NDArray[np.intp] | None:
        if type(X) is not np.ndarray and (X := self._as_array(X)) is None:
            return None
        shape, dtype = X.shape, X.dtype
        if len(shape) != 2 or shape[1] != self._width or not 0 < shape[0] <= self._most:
            return None
        if dtype is self._dtype:
            X = X.copy()  # It is then contiguous and aligned.
        elif dtype.kind == "f" or (dtype.kind in "iub" and self._dtype == np.float32):
            X = _convert(X, self._dtype)
        else:
            return None
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = self._make_arguments(self._most)
        winners = np.empty(shape[0], np.intp)
        if self._call is None:
            X.flags.writeable = (
                False  # As on the long way, so that one compiled kernel serves both.
            )
            self._call = entry_point(self._kernel, X, winners, *arguments)
        unsettled = self._call(X, winners, *arguments)
        self._idle.append(arguments)
        return None if unsettled else winners

    def _as_array(self, X: Any) -> NDArray[Any] | None:
        if type(X) is list and 0 < len(X) <= self._most and type(X[0]) is list:
            try:
                return np.array(X)
            except ValueError:
                return None
        if self._frames == "none" or not is_instance(X, "pandas", "DataFrame"):
            return None
        if len(X.index) > self._most or (self._names and X.columns.tolist() != self._names):
            return None
        # Boosting libraries read a column of categories by its codes, even if it holds numbers.
        if self._frames == "plain numbers" and not all(
            isinstance(dtype, np.dtype) for dtype in X.dtypes.tolist()
        ):
            return None
        return np.asarray(X.values)
