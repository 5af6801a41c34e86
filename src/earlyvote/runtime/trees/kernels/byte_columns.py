"""The base of the byte-parallel and tree-parallel kernels, and their binning of rows to bytes.

A value's byte is its rank among its column's thresholds. A column that has more than 254
thresholds, or has categories, needs several *byte columns*.
"""

from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.trees.kernels.binning import (
    BinningWork,
    code_column,
    code_value,
    finite_rows,
    turn_columns,
)
from earlyvote.runtime.trees.kernels.byte_tests import CODES, ByteBinning
from earlyvote.runtime.trees.kernels.category_flags import (
    BY_CATEGORY,
    BY_SPLIT,
    NAN_RIGHT,
    find_categories,
    flag_by_category,
    flag_by_split,
    flags_of,
)
from earlyvote.runtime.trees.kernels.kernel import Job, OneCall
from earlyvote.runtime.trees.kernels.oblivious import Levels, find_levels
from earlyvote.runtime.trees.kernels.pieces import MAX_LEAVES
from earlyvote.runtime.trees.kernels.steps import TILE, Steps, compile_steps
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import (
    convert,
    load,
    maximum,
    minimum,
    pointer,
    prefetch,
    select,
    store,
)
from earlyvote.support.jit.types import Pointer

_STEPS: WeakKeyDictionary[TreeEnsemble, dict[tuple[type, bool], Steps | None]] = WeakKeyDictionary()


class MemberSize(NamedTuple):
    """The mean size of a member."""

    n_pieces: float
    n_steps: float


class OnBytes(OneCall):
    """A kernel that runs the layout from `steps` on byte columns."""

    @cached_property
    def _levels(self) -> Levels | None:
        return find_levels(self.trees)

    @cached_property
    def member_size(self) -> MemberSize:
        n_leaves = np.diff(self.trees.leaf_starts)
        n_steps, n_pieces = n_leaves, np.ceil(n_leaves / MAX_LEAVES)
        if self._levels is not None:
            n_steps, n_pieces = np.log2(n_leaves), np.ones(len(n_leaves))
        return MemberSize(*(float(n.sum()) / self.trees.n_members for n in (n_pieces, n_steps)))

    def steps(self, job: Job) -> Steps | None:
        made = _STEPS.setdefault(self.trees, {})
        if (key := job.binning_key) not in made:
            made.setdefault(key, compile_steps(self.trees, *key, self._levels))
        return made[key]

    def supports(self, job: Job) -> bool:
        return runs_on_bytes(self.trees)


def runs_on_bytes(trees: TreeEnsemble) -> bool:
    """These kernels evaluate members in the original order, and test only margins and cuts."""
    return not (trees.are_votes or trees.has_slopes or len(trees.hash_seeds))


@helper
def bin_rows(
    rows: Pointer[np.floating],
    binning: ByteBinning,
    bins: Pointer[np.int8],
    work: BinningWork,
    picked: Pointer[np.uint64],
) -> bool:
    """Bin ``rows`` (64, n_features) into ``bins`` (n_byte_columns, TILE).

    Return False if ``binning`` expects finite values and a row has NaN or infinity.
    """
    columns, cells, cuts = binning.codings
    first_columns, byte_columns = binning.first_columns, binning.byte_columns
    (_, turned, codes), width = work, len(columns)
    for group in range(0, width, 8):
        end = min(group + 8, width)
        for line in range(64 * group, 64 * end, 64 // turned.itemsize):
            prefetch(rows, 64 * width + line)
        if first_columns[group] == first_columns[end]:
            continue
        turn_columns(rows, width, group, turned)
        for feature in range(group, end):
            values = pointer(turned, 64 * (feature - group))
            begin, has_categories = first_columns[feature], False
            if begin < first_columns[feature + 1]:
                code_column(values, columns[feature], cells, cuts, codes)
            for column in range(begin, first_columns[feature + 1]):  # They are sorted by kind.
                kind, base = byte_columns[column].kind, byte_columns[column].base
                flags = pointer(bins, column * TILE)
                if kind >= BY_CATEGORY and not has_categories:
                    find_categories(values, binning.category_floor, codes)
                    has_categories = True
                if kind == BY_SPLIT:
                    table, n_columns = binning.tables[feature], first_columns[feature + 1] - column
                    flag_by_split(codes, table, binning.words, n_columns, flags, TILE, picked)
                    break
                if kind == BY_CATEGORY:
                    flag_by_category(codes, base, flags)
                    continue
                code = minimum(maximum(load(codes, 0, 64) - base, 0), CODES)
                if kind == NAN_RIGHT:
                    code = select(load(values, 0, 64) == load(values, 0, 64), code, CODES + 1)
                store(bins, column * TILE, convert(code - 128, np.int8))
    return not (binning.expects_finite and ~finite_rows(rows, width))


@inlined
def bin_row(row: Pointer[np.floating], binning: ByteBinning, bins: Pointer[np.int8]) -> bool:
    """`bin_rows` for one ``row`` (n_features,), whose ``bins`` (n_byte_columns,) are adjacent."""
    columns, cells, cuts = binning.codings
    first_columns, byte_columns = pointer(binning.first_columns, 0), binning.byte_columns
    is_finite = True
    for feature in range(len(columns)):
        value, begin, end = row[feature], first_columns[feature], first_columns[feature + 1]
        is_finite &= abs(value) < np.inf
        if begin == end:
            continue
        code = code_value(pointer(row, feature), columns[feature], cells, cuts)
        for column in range(begin, end):
            kind, base = byte_columns[column].kind, byte_columns[column].base
            if kind >= BY_CATEGORY:
                table, floor = binning.tables[feature], binning.category_floor
                bins[column] = flags_of(value, floor, kind, base, table, binning.words)
            elif kind == NAN_RIGHT and value != value:
                bins[column] = CODES + 1 - 128
            else:
                bins[column] = min(max(code - base, 0), CODES) - 128
    return is_finite or not binning.expects_finite
