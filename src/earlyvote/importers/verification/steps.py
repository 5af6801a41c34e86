"""Verifying a pipeline's steps. A step that differs from its transformer is replaced by it."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.frozen import FrozenEstimator

from earlyvote.importers.own_code import keep_own_code
from earlyvote.importers.sklearn.transformers import read_pipeline
from earlyvote.importers.verification.cells import input_cells
from earlyvote.importers.verification.made_rows import MOST_DENSE_COLUMNS, made_tables
from earlyvote.importers.verification.novelties import find_novelty
from earlyvote.importers.verification.record import (
    Findings,
    RefusedRowsError,
    asking_original,
    name_with_release,
    quietly,
)
from earlyvote.inputs.containers import frame_library, is_sparse
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.schema import NUMBER, with_names
from earlyvote.model.steps.base import Step, run_steps, wants_of
from earlyvote.model.steps.foreign import inner_estimators
from earlyvote.model.steps.linear import RowSum, has_row_sums

_ROWS, _MOST_CELLS = 64, 1 << 18
_MOST_CATEGORIES = 256


def verified_steps(transformer: Any, findings: Findings) -> Sequence[Step]:
    """Convert and verify one transformer. Pass a copy, since this may mark the transformer."""
    if isinstance(transformer, Step):
        return [transformer]
    _set_aside_novelties(transformer, findings)
    steps = read_pipeline([transformer], None)
    if all(step.kind == "foreign" for step in steps):
        return steps
    if (is_same := _compare(transformer, steps, findings)) is True:
        return steps
    if inner := _inner_transformers(transformer):  # Just one of them may be at fault.
        for part in inner:
            verified_steps(part, findings)
        steps = read_pipeline([transformer], None)
        is_same = is_same if is_same is None else _compare(transformer, steps, findings)
    if is_same is False:
        _set_aside(transformer, "differs from earlyvote's version of it", findings)
        return read_pipeline([transformer], None)
    return steps


def _inner_transformers(transformer: Any) -> list[Any]:
    return [part for part in inner_estimators(transformer) if hasattr(part, "transform")]


def _set_aside_novelties(transformer: Any, findings: Findings) -> None:
    if novelty := find_novelty(transformer):
        _set_aside(transformer, f"uses {novelty}, which earlyvote does not know", findings)
    for part in _inner_transformers(transformer):
        _set_aside_novelties(part, findings)


def _set_aside(transformer: Any, cause: str, findings: Findings) -> None:
    finding = f"{name_with_release(transformer)} {cause}"
    keep_own_code(transformer, finding)
    findings.note(f"{finding}, so it runs its own code")


def _compare(transformer: Any, steps: Sequence[Step], findings: Findings) -> bool | None:
    """Return whether both give identical output on made rows, or None if that cannot be tested."""
    schema, width, random = steps[0].schema, steps[-1].width, np.random.default_rng(0)
    if not (schema.n_columns and all(step.width for step in steps)):
        return None
    specs = with_names(wants_of(steps, [NUMBER] * width), schema.names)
    n_rows = min(max(_ROWS, *(len(spec.values) + 2 for spec in specs)), _MOST_CATEGORIES)
    n_rows = max(min(n_rows, _MOST_CELLS // schema.n_columns), 2)
    later = {}
    if schema.n_columns > MOST_DENSE_COLUMNS:  # Test only a sample of the columns.
        later = {
            int(column): random.normal(size=n_rows) for column in random.integers(width, size=256)
        }
    with quietly():
        cells = input_cells(steps, later, n_rows, random)
        if has_row_sums(steps) and _inner_transformers(transformer):
            # A later step may magnify a sum's last bits. So verify each sum by itself, and the
            # rest bit for bit with the original's sums.
            if not _mark_row_sums(marked := copy.deepcopy(transformer), findings):
                return False
            steps = read_pipeline([marked], None)
        forms = made_tables(specs, cells, n_rows, random, has_steps=True)
        for tables in [[cells[0].tolist()]] if steps[0].takes_texts else forms:
            for X in tables:
                try:
                    with asking_original():  # Our steps may hold parts of the original too.
                        theirs = transformer.transform(copy.deepcopy(X))  # It may modify X.
                        ours = run_steps(steps, X)
                except RefusedRowsError:  # The next table has plainer values.
                    continue
                if len(steps) == 1 and isinstance(steps[0], RowSum):
                    is_same = _are_close(transformer, steps[0], X)
                else:
                    is_same = _are_same(ours, theirs)
                if is_same:
                    parts = (part for step in steps for part in step.parts())
                    names = (part.schema.owner for part in parts if part.kind != "foreign")
                    findings.parts |= dict.fromkeys(names)
                    return True
                # A difference proves nothing if the transformer's own output varies between calls.
                return False if _are_same(transformer.transform(X), theirs) else None
    return None


def _mark_row_sums(transformer: Any, findings: Findings) -> bool:
    """Verify each `RowSum` inside a transformer, and then mark it to run its own code."""
    for part in _inner_transformers(transformer):
        if _inner_transformers(part):
            if not _mark_row_sums(part, findings):
                return False
        elif has_row_sums(steps := read_pipeline([part], None)):
            if _compare(part, steps, findings) is False:
                return False
            keep_own_code(part.estimator if isinstance(part, FrozenEstimator) else part, "verified")
    return True


def _are_close(transformer: Any, step: RowSum, X: Any) -> bool:
    """Whether both differ only as another order of summing can, on ``X`` and on a sparse copy."""
    for rows in (X, X if is_sparse(X) else csr_matrix(np.asarray(X, np.float64))):
        try:
            with asking_original():
                theirs = transformer.transform(copy.deepcopy(rows))
        except RefusedRowsError:  # With set_output, a sparse result is refused.
            continue
        ours = step.transform(rows)
        if is_sparse(ours) != is_sparse(theirs) or ours.shape != theirs.shape:
            return False
        ours, theirs = (Y.toarray() if is_sparse(Y) else np.asarray(Y) for Y in (ours, theirs))
        if (
            ours.dtype != theirs.dtype
            or not (abs(ours - theirs) <= step.rounding_bound(rows)).all()
        ):
            return False
    return True


def _are_same(ours: Any, theirs: Any) -> bool:
    """Compare bit for bit, since a value next to a threshold could otherwise change branches."""
    if is_sparse(ours) != is_sparse(theirs) or ours.shape != theirs.shape:
        return False
    if is_sparse(ours):
        ours, theirs = ours.tocsr().sorted_indices(), theirs.tocsr().sorted_indices()
        in_place = np.array_equal(ours.indptr, theirs.indptr) and np.array_equal(
            ours.indices, theirs.indices
        )
        return in_place and are_equal(ours.data, theirs.data)
    return are_equal(_as_array(ours), _as_array(theirs))


def _as_array(table: Any) -> NDArray[Any]:
    """Polars cannot put dates and numbers into one array by itself."""
    return np.array(table.rows(), object) if frame_library(table) == "polars" else np.asarray(table)


def are_equal(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if object not in (ours.dtype, theirs.dtype):
        return bool(np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f"))
    pairs = zip(ours.ravel().tolist(), theirs.ravel().tolist(), strict=True)
    return all(is_missing(b) if is_missing(a) else not is_missing(b) and a == b for a, b in pairs)
