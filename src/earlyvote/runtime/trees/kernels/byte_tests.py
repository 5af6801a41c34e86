"""Compiling the splits of boosted trees to tests of byte columns, and binning for those."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import TreeEnsemble, round_down
from earlyvote.runtime.trees.kernels.binning import (
    MAX_CUTS,
    SEARCH,
    Codings,
    choose_coding,
    pack_codings,
)
from earlyvote.runtime.trees.kernels.category_flags import BY_CATEGORY, NAN_RIGHT, category_tests

CODES = 254
"""The number of thresholds that one byte column can tell apart. The last code is kept for NaN."""

_BYTE_COLUMN = np.dtype([("kind", np.int32), ("base", np.int32)], align=True)
_MAX_BYTE_COLUMNS = 1 << 15
_COLUMN_COST, _SEARCH_COST = 16.0, 60.0  # For binning 64 rows.


class ByteBinning(NamedTuple):
    """How rows become columns of bytes."""

    codings: Codings
    first_columns: NDArray[np.intp]
    """(n_features + 1,) Each feature's first byte column."""
    byte_columns: NDArray[np.void]
    """(n_byte_columns,) Each one's ``kind``, and ``base``: its first code, category or byte."""
    category_floor: float
    tables: NDArray[np.void]
    """This and the next are as in `CategoryTests`."""
    words: NDArray[np.uint64]
    expects_finite: bool

    def cost(self, n_rows: int) -> float:
        n_searches = np.count_nonzero(self.codings.columns["kind"] == SEARCH)
        per_word = _COLUMN_COST * len(self.byte_columns) + _SEARCH_COST * int(n_searches)
        return per_word * -(-n_rows // 64)


class ByteTests(NamedTuple):
    """A row goes right at a split if it passes any of the split's tests."""

    split: NDArray[np.int64]
    """(n_tests,) This and the next three have an entry for each test."""
    column: NDArray[np.intp]
    cut: NDArray[np.int64]
    """A byte passes if it is above this. A code is stored less 128."""
    mask: NDArray[np.int64]
    """The flags of which one must be set, in a column of flags."""
    top_codes: NDArray[np.int64]
    """(n_byte_columns,) This and the next say what each byte column can hold."""
    has_flags: NDArray[np.bool_]
    binning: ByteBinning


def compile_byte_tests(
    trees: TreeEnsemble, splits: NDArray[np.int64], dtype: type, missing: bool
) -> ByteTests | None:
    """Compile the nodes ``splits`` for rows of ``dtype``. A test refers to one by its index there.

    Return None if there are too many thresholds or categories.
    """
    feature, nan_right = trees.feature[splits], trees.missing_right[splits] & missing
    threshold: NDArray[np.floating] = trees.threshold[splits]
    threshold = round_down(threshold) if dtype is np.float32 else threshold.astype(np.float64)

    # Skip infinite thresholds, which no value exceeds. Categorical splits have those too.
    numeric = np.flatnonzero(threshold < np.inf)
    numeric = numeric[np.argsort(feature[numeric], kind="stable")]
    bounds = np.cumsum(np.bincount(feature[numeric], minlength=trees.n_features))
    codings, rank = [], np.full(len(splits), -1, np.int64)
    unused = choose_coding(threshold[:0])
    cuts: NDArray[np.floating]
    for members in np.split(numeric, bounds[:-1]):
        if len(members) == 0:
            codings.append(unused)
            continue
        cuts, places = np.unique(threshold[members], return_inverse=True)
        if len(cuts) > MAX_CUTS:
            return None
        codings.append(choose_coding(cuts, widest_grid=CODES))
        rank[members] = codings[-1].needed[places] - 1

    flags = category_tests(trees, splits)
    # A test is (split, kind, base, cut, mask). A row goes right if any test of the split passes.
    tested = np.flatnonzero(~trees.is_categorical[splits] | nan_right)
    base = np.maximum(rank, 0) // CODES * CODES
    cut = np.where(rank >= 0, rank - base, CODES) - 128
    numbers = np.arange(len(splits), dtype=np.int64)
    tests = np.array([numbers, nan_right, base, cut, np.full_like(cut, 255)], np.int64)
    owner, kind, base, cut, mask = np.hstack([tests[:, tested], flags.tests])

    # Tests share a byte column if they have the same feature, kind and base.
    keys, column = np.unique(
        (feature[owner].astype(np.int64) * 4 + kind << 32) + base, return_inverse=True
    )
    if len(keys) > _MAX_BYTE_COLUMNS:
        return None
    first_columns = np.searchsorted(keys >> 34, np.arange(trees.n_features + 1, dtype=np.int64))
    byte_columns = np.empty(len(keys), _BYTE_COLUMN)
    byte_columns["kind"], byte_columns["base"] = keys >> 32 & 3, keys & 0xFFFFFFFF

    tops = np.array([coding.needed.max(initial=0) for coding in codings])[keys >> 34]
    tops = (tops - byte_columns["base"]).clip(0, CODES)
    tops[byte_columns["kind"] == NAN_RIGHT] = CODES + 1
    packed = pack_codings(codings)
    packed = packed._replace(cuts=packed.cuts.astype(dtype))
    binning = ByteBinning(
        packed, first_columns, byte_columns, trees.category_floor, *flags[1:], not missing
    )
    return ByteTests(owner, column, cut, mask, tops, byte_columns["kind"] >= BY_CATEGORY, binning)
