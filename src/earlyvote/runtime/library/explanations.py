"""Explaining a block of rows in an exported library, with the kernels in `runtime.explain`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.explain.engine import Picks, add_to_features
from earlyvote.runtime.library.control import run_call
from earlyvote.runtime.library.records import CONTEXT
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import kernel


@kernel
def explain_rows(
    X: NDArray[Any],
    picks: Picks,
    columns: NDArray[np.float64],
    call: int,
    totals: NDArray[np.float64],
    payees: NDArray[np.int64],
    n_features: int,
    context: int,
) -> None:
    """Write (n_rows, n_features, n_scores) SHAP values to the `CONTEXT`'s ``target``.

    ``call`` is a method's kernel, which reads ``columns`` (n_used, stride) and fills ``totals``
    (n_scores, n_accounts, stride). It is given up to ``stride`` rows at a time.
    """
    target, (n_scores, _, stride) = record_at(context, 0, CONTEXT).target, totals.shape
    for first in range(0, len(X), stride):
        n = min(stride, len(X) - first)
        for column in range(len(picks.places)):
            for row in range(n):
                columns[column, row] = X[first + row, picks.places[column]]
        for index in range(len(picks.merged)):
            column, code = picks.merged[index], picks.cases[0, index, 0]
            for row in range(n):
                case = 1 if columns[column, row] == code else 2
                columns[column, row] = picks.cases[case, index, 0]
        run_call(call, n)
        values = memory_at(target + 8 * first * n_features * n_scores, np.float64)
        for index in range(n * n_features * n_scores):
            values[index] = 0
        add_to_features(totals, payees, n, n_features, values)
