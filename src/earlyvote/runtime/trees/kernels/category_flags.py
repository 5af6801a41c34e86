"""Categorical splits, compiled to tests of flag bits in byte columns.

A column uses whichever of two encodings costs less. With few categories, each flag says that a row
has one category, and a split may have to test several bytes. With many categories, each flag says
that a row goes right at one split. Those flags come from a table with one row per category.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import MAX_CATEGORY, TreeEnsemble
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import convert, full, load, pointer, select, store
from earlyvote.support.jit.types import Pointer

FLAGS = 7
"""The number of flags in one byte. The sign bit is not used."""
NAN_LEFT, NAN_RIGHT, BY_CATEGORY, BY_SPLIT = range(4)
"""The kinds of byte column."""
TABLE = np.dtype([("start", np.int64), ("n_words", np.int64), ("n_categories", np.int64)])
"""The location of a column's table: ``n_words`` for each category, and for "any other" last."""

_MOST_TABLE_BYTES = 1 << 27
_BYTE_COLUMN_TESTS = 8  # Filling a byte column takes as long as this many tests.


class CategoryTests(NamedTuple):
    tests: NDArray[np.int64]
    """(5, n_tests) Each test's split, kind, base, cut and mask."""
    tables: NDArray[np.void]
    """(n_features,) Records of dtype `TABLE`."""
    words: NDArray[np.uint64]
    """The tables' rows, eight bytes of flags to a word."""


def category_tests(trees: TreeEnsemble, splits: NDArray[np.intp]) -> CategoryTests:
    """Compile the categorical splits among ``splits``. A test refers to one by its index there.

    All the fields are int64, because they are later shifted by 32 bits.
    """
    tables, tests, words = np.zeros(trees.n_features, TABLE), [np.empty((5, 0), np.int64)], []
    if len(trees.categories) == 0:
        return CategoryTests(tests[0], tables, np.empty(0, np.uint64))
    counts, is_used = np.diff(trees.category_starts), np.zeros(len(trees.feature), bool)
    owners, is_used[splits] = np.arange(len(splits), dtype=np.int64).repeat(counts[splits]), True
    listed, features = trees.categories[is_used.repeat(counts)], trees.feature[splits][owners]
    n_words = 0
    for feature in np.flatnonzero(np.bincount(features)):
        owner, category = owners[features == feature], listed[features == feature].astype(np.int64)
        byte, bit = np.divmod(category, FLAGS)
        is_new_split = np.diff(owner, prepend=-1) != 0  # Splits and bytes are both ascending.
        is_new_test = is_new_split | (np.diff(byte, prepend=-1) != 0)
        n_splits, n_rows = int(is_new_split.sum()), int(category.max()) + 2
        width = -(-n_splits // (8 * FLAGS))
        by_category = is_new_test.sum() + _BYTE_COLUMN_TESTS * len(np.unique(byte))
        is_cheaper = n_splits + _BYTE_COLUMN_TESTS * 8 * width < by_category
        if is_cheaper and 8 * (n_words + n_rows * width) <= _MOST_TABLE_BYTES:
            number, table = np.cumsum(is_new_split) - 1, np.zeros((n_rows, 8 * width), np.uint8)
            for flag in range(FLAGS):
                has_flag = number % FLAGS == flag
                table[category[has_flag], number[has_flag] // FLAGS] |= 1 << flag
            words.append(table.view("<u8").ravel())
            tables[feature], n_words = (n_words, width, n_rows - 1), n_words + n_rows * width
            base, bit = np.divmod(np.arange(n_splits, dtype=np.int64), FLAGS)
            owner, kind, mask = owner[is_new_split], BY_SPLIT, 1 << bit
        else:
            mask = np.add.reduceat(1 << bit, np.flatnonzero(is_new_test))
            owner, kind, base = owner[is_new_test], BY_CATEGORY, byte[is_new_test] * FLAGS
        tests.append(np.array([owner, np.full_like(owner, kind), base, 0 * owner, mask]))
    return CategoryTests(np.hstack(tests), tables, np.concatenate([np.empty(0, np.uint64), *words]))


@helper
def find_categories(values: Pointer[np.floating], floor: float, found: NDArray[np.int32]) -> None:
    """Fill ``found`` (64,) with the category of each of ``values`` (64,), or -1 if it has none."""
    for row in range(0, 64, 16):
        value = convert(load(values, row, 16), np.float64)
        is_category = (value > floor) & (value < MAX_CATEGORY + 1)
        store(found, row, convert(select(is_category, value, -1), np.int32))


@helper
def flag_by_category(categories: NDArray[np.int32], base: int, flags: Pointer[np.int8]) -> None:
    """Fill ``flags`` (64,): bit ``k`` says that the row's category is ``base + k``."""
    for row in range(0, 64, 16):
        bit = load(categories, row, 16) - base
        flag = full(16, 1, np.int32) << (bit & 7)
        store(flags, row, convert(select((bit >= 0) & (bit < FLAGS), flag, 0), np.int8))


@helper
def flag_by_split(
    categories: NDArray[np.int32],
    table: np.record,
    words: NDArray[np.uint64],
    n_columns: int,
    flags: Pointer[np.int8],
    stride: int,
    picked: Pointer[np.uint64],
) -> None:
    """Fill 64 places of ``flags`` (n_columns, stride) from a table, for ``categories`` (64,).

    ``categories`` is overwritten. ``picked`` (64,) is working memory.
    """
    starts = pointer(categories, 0)
    for row in range(64):
        is_listed = 0 <= starts[row] < table.n_categories
        starts[row] = (starts[row] if is_listed else table.n_categories) * table.n_words
    for word in range(table.n_words):
        source = pointer(words, table.start + word)
        for row in range(64):
            picked[row] = source[starts[row]]
        for column in range(8 * word, min(8 * word + 8, n_columns)):
            store(flags, column * stride, convert(load(picked, 0, 64) >> 8 * (column & 7), np.int8))


@inlined
def flags_of(
    value: float, floor: float, kind: int, base: int, table: np.record, words: NDArray[np.uint64]
) -> int:
    """Return one row's byte of flags, for a byte column of either kind."""
    category = np.int64(value) if floor < np.float64(value) < MAX_CATEGORY + 1 else -1
    if kind == BY_CATEGORY:
        return 1 << int(category - base) if 0 <= category - base < FLAGS else 0
    row = category if 0 <= category < table.n_categories else table.n_categories
    word = pointer(words, table.start + row * table.n_words)[base >> 3]
    return int(np.int64(word) >> 8 * (base & 7) & 255)
