"""The byte-parallel kernel: every split of a tree is applied to a tile of 256 rows at once.

A tile keeps a row of bytes for each column, and a row of sums for each score.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, inlined, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import (
    convert,
    full,
    load,
    load_like,
    lowest_bit,
    maximum,
    minimum,
    pointer,
    prefetch,
    select,
    spread,
    store,
    to_bits,
    view,
)
from earlyvote.compiled.types import Lanes, Pointer
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE, SCORED, RuleArrays
from earlyvote.trees.ensemble import TreeEnsemble
from earlyvote.trees.kernels.binning import (
    BinningWork,
    binning_request,
    code_column,
    finite_rows,
    turn_columns,
    whole_rows,
)
from earlyvote.trees.kernels.category_flags import (
    BY_CATEGORY,
    BY_SPLIT,
    NAN_RIGHT,
    find_categories,
    flag_by_category,
    flag_by_split,
)
from earlyvote.trees.kernels.kernel import Job, Kernel, Values
from earlyvote.trees.kernels.lookup import add_leaves
from earlyvote.trees.kernels.oblivious import Levels, find_levels
from earlyvote.trees.kernels.pieces import MAX_LEAVES
from earlyvote.trees.kernels.steps import (
    CODES,
    COLUMN,
    CUT,
    JUMP,
    MASK,
    SHIFT,
    TILE,
    ByteBinning,
    ByteTrees,
    Steps,
    compile_steps,
)
from earlyvote.trees.kernels.work import Request, WorkArrays

_SPLIT_COST, _TREE_COST, _COLUMN_COST, _SEARCH_COST = 2.5, 60.0, 100.0, 500.0  # For a tile.
_NARROW = 64  # A tile with no more rows is run on so many lanes.
_BIN_BYTES = 1 << 21  # For the rows of one call, so that they stay in the cache.


class ByteParallel(Kernel):
    block_rows = range(TILE, 1 << 14, TILE)

    def __init__(self, trees: TreeEnsemble) -> None:
        super().__init__(trees)
        self._steps: dict[tuple[type, bool], Steps | None] = {}

    @cached_property
    def _levels(self) -> Levels | None:
        return find_levels(self.trees)

    @cached_property
    def _member_cost(self) -> float:
        n_leaves = np.diff(self.trees.leaf_starts)
        n_steps, n_pieces = n_leaves, np.ceil(n_leaves / MAX_LEAVES)
        if self._levels is not None:
            n_steps, n_pieces = np.log2(n_leaves), np.ones(len(n_leaves))
        return float((_TREE_COST * n_pieces + _SPLIT_COST * n_steps).sum()) / self.trees.n_members

    def steps(self, job: Job) -> Steps | None:
        key = job.precision, job.values is not Values.FINITE
        if key not in self._steps:
            self._steps[key] = compile_steps(self.trees, *key, self._levels)
        return self._steps[key]

    def supports(self, job: Job) -> bool:
        # It asks members in the original's order, and knows no tests but margins and cuts.
        return not self.trees.are_votes and not self.trees.has_slopes

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        n_tiles = n_rows // TILE + (n_rows % TILE > 0) * (1 if n_rows % TILE > _NARROW else 0.35)
        return n_tiles * job.middle_check * self._member_cost

    def binning_cost(self, n_rows: int, job: Job) -> float:
        if (steps := self.steps(job)) is None:
            return np.inf
        per_tile = _COLUMN_COST * steps.n_byte_columns + _SEARCH_COST * steps.n_searches
        return per_tile * -(-n_rows // 64) * 64 / TILE

    def run(self, X: NDArray[np.floating], job: Job, out: Outcome) -> bool:
        steps = self.steps(job)
        assert steps is not None
        if len(X) > (most_rows := max(_BIN_BYTES // (steps.n_byte_columns or 1) & -TILE, TILE)):
            spans = ((a, min(a + most_rows, len(X))) for a in range(0, len(X), most_rows))
            return all(
                self.run(X[a:b], job.for_rows(slice(a, b)), out.part(a, b)) for a, b in spans
            )
        request = self._request(steps, len(X))
        memory = scratch(*request, *binning_request(X.shape[1], X.dtype.type))
        arguments = steps.binning, steps.trees, job.starting_scores(self.trees), job.arrays
        return self._typed(job, _score_tiles, X, *arguments, out, memory)

    def _request(self, steps: Steps, n_rows: int) -> Request:
        """Size a `_Work`, for whole tiles."""
        n_rows += -n_rows % TILE
        bins, per_row = (n_rows * steps.n_byte_columns, np.int8), (n_rows, np.int32)
        sums = n_rows * self.trees.n_scores, self.trees.values.dtype.type
        return bins, sums, per_row, per_row, per_row, (2 * TILE, np.uint8), (64, np.uint64)


class _Work(NamedTuple):
    """The open rows fill the first *places* of the tiles, in no fixed order."""

    bins: NDArray[np.int8]
    """(n_tiles * n_byte_columns * TILE,)"""
    sums: NDArray[np.floating]
    """(n_tiles * n_scores * TILE,) The scores so far, in the trees' precision."""
    rows: NDArray[np.int32]
    """(n_rows,) The row in each place."""
    stopped: NDArray[np.int32]
    """(n_rows,) The places whose rows stop at this check, ascending."""
    staying: NDArray[np.int32]
    """(n_rows,) Those whose rows go on."""
    leaves: NDArray[np.uint8]
    """(2 * TILE,) Those that a tile's rows reach in one tree: the low bytes, then any high ones."""
    picked: NDArray[np.uint64]
    """(64,) For `flag_by_split`."""


_N_WORK = len(_Work._fields)


@kernel
def _score_tiles(
    X: NDArray[np.floating],
    binning: ByteBinning,
    trees: ByteTrees,
    start: NDArray[np.float64],
    rule: RuleArrays,
    out: Outcome,
    memory: WorkArrays,
) -> bool:
    """Follow the rule for X (n_rows, n_features), filling ``out``.

    Scores begin at ``start``, of shape (n_rows, n_scores) or (1, n_scores). ``memory`` holds a
    `_Work`, then a `BinningWork`. Return False at a value that ``binning`` does not expect.
    """
    work, binning_work = _Work(*memory[:_N_WORK]), BinningWork(*memory[_N_WORK:])
    bins, sums, rows, stopped, staying = work.bins, work.sums, work.rows, work.stopped, work.staying
    n_columns, n_scores = len(binning.byte_columns), trees.grouping.n_groups * trees.grouping.width
    for first in range(0, len(X), 64):
        target_bins, picked = pointer(bins, _offset(first, n_columns)), pointer(work.picked, 0)
        if not _bin_rows(X, first, binning, target_bins, binning_work, picked):
            return False
    for first in range(0, len(X), TILE):
        for score in range(n_scores):
            target, given = pointer(sums, first * n_scores + score * TILE), pointer(start, score)
            for lane in range(TILE):
                target[lane] = given[0]
            for lane in range(min(TILE, len(start) - first) if len(start) > 1 else 0):
                target[lane] = given[(first + lane) * start.shape[1]]
    for row in range(len(X)):
        rows[row] = row

    n_open, asked, checks, first_member = len(X), 0, rule.checks, rule.order[0]
    found = binning_work.codes  # Binning is over, so these are free.
    for check in range(len(checks)):
        n_stopped = n_staying = 0
        for first in range(0, n_open, TILE):
            tile_bins, tile_sums = pointer(bins, first * n_columns), pointer(sums, first * n_scores)
            begin, end = first_member + asked, first_member + checks[check]
            if n_open - first > _NARROW:
                wide = full(64, 0, np.uint32)
                _add_members(trees, begin, end, tile_bins, tile_sums, work.leaves, wide, TILE)
            else:
                narrow, n_rows = full(16, 0, np.uint32), n_open - first + 15 & -16
                _add_members(trees, begin, end, tile_bins, tile_sums, work.leaves, narrow, n_rows)
            if len(rule.margins) == 0:  # Without a rule there is one check, and nothing to test.
                _record(tile_sums, first, min(TILE, n_open - first), checks[check], out)
                continue
            for place in range(first, min(first + TILE, n_open), 32):
                part, listed = pointer(tile_sums, place - first), pointer(rows, place)
                present = (1 << min(32, n_open - place)) - 1
                stops = _settle(part, n_scores, rule, check, present, listed, out, found)
                n_stopped = _list_lanes(stops, place, stopped, n_stopped)
                n_staying = _list_lanes(present & ~stops, place, staying, n_staying)
        # The last open rows fill the first gaps, so each stopped row costs one move at most.
        for move in range(min(n_stopped, n_staying)):
            gap, mover = stopped[move], staying[n_staying - 1 - move]
            if gap > mover:
                break
            rows[gap] = rows[mover]
            _move_row(bins, n_columns, mover, gap)
            _move_row(sums, n_scores, mover, gap)
        n_open, asked = n_staying, checks[check]
    return True


@inlined
def _offset(place: int, n_columns: int) -> int:
    """Give the index of a place's first column in tiles (n_tiles, n_columns, TILE)."""
    return (place & -TILE) * n_columns + (place & TILE - 1)


@inlined
def _move_row(tiles: NDArray[np.int8 | np.floating], n_columns: int, mover: int, gap: int) -> None:
    """Copy the place ``mover`` to the place ``gap`` in ``tiles`` (n_tiles * n_columns * TILE,)."""
    source = pointer(tiles, _offset(mover, n_columns))
    target = pointer(tiles, _offset(gap, n_columns))
    for column in range(0, n_columns * TILE, TILE):
        target[column] = source[column]


@inlined
def _list_lanes(lanes: int, first: int, places: NDArray[np.int32], count: int) -> int:
    """List ``first + lane`` for each set bit, from ``places[count]`` on. Give the new count."""
    while lanes:
        pointer(places, count)[0] = first + lowest_bit(np.uint64(lanes))
        lanes, count = lanes & lanes - 1, count + 1
    return count


@helper
def _bin_rows(
    X: NDArray[np.floating],
    first: int,
    binning: ByteBinning,
    bins: Pointer[np.int8],
    work: BinningWork,
    picked: Pointer[np.uint64],
) -> bool:
    """Fill 64 places of ``bins`` (n_byte_columns, TILE) with the rows of X from ``first`` on.

    Return False at a value that ``binning`` does not expect.
    """
    columns, cells, cuts = binning.codings
    first_columns, byte_columns = binning.first_columns, binning.byte_columns
    padded, turned, codes = work
    rows, width = whole_rows(X, first, padded), X.shape[1]
    for group in range(0, width, 8):
        end = min(group + 8, width)
        for line in range(64 * group, 64 * end, 64 // X.itemsize):
            prefetch(X, (first + 64) * width + line)
        if first_columns[group] == first_columns[end]:
            continue
        turn_columns(rows, width, group, turned)
        for feature in range(group, end):
            values = pointer(turned, 64 * (feature - group))
            begin, has_categories = first_columns[feature], False
            if begin < first_columns[feature + 1]:
                code_column(values, columns[feature], cells, cuts, codes)
            for column in range(begin, first_columns[feature + 1]):  # They are in order of kind.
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


@helper
def _add_members(
    trees: ByteTrees,
    first: int,
    end: int,
    bins: Pointer[np.int8],
    sums: Pointer[np.floating],
    leaves: NDArray[np.uint8],
    words: Lanes,
    n_rows: int,
) -> None:
    """Add the members from ``first`` to ``end`` to a tile's ``sums`` (n_scores, TILE).

    ``bins`` (n_byte_columns, TILE) holds its rows. ``leaves`` (2 * TILE,) is working memory.
    Only the first ``n_rows`` matter. ``words`` is zeros of 32 bits, with a byte for each of those.
    """
    steps, starts, values, leaf_starts = trees.steps, trees.starts, trees.values, trees.leaf_starts
    n_groups, n_members, per_member, width = trees.grouping
    for group in range(n_groups):
        earlier = group * n_members
        begin = trees.first_pieces[(earlier + first) * per_member]
        for tree in range(begin, trees.first_pieces[(earlier + end) * per_member]):
            n_leaves = leaf_starts[tree + 1] - leaf_starts[tree]
            if not trees.are_oblivious:
                store(leaves, 0, _run_splits(steps, starts[tree], starts[tree + 1], bins, words))
            else:
                middle = starts[2 * tree + 1]
                store(leaves, 0, _run_levels(steps, middle, starts[2 * tree + 2], bins, words))
                if n_leaves > MAX_LEAVES:
                    store(leaves, TILE, _run_levels(steps, starts[2 * tree], middle, bins, words))
            for score in range(width):
                target = pointer(sums, (group * width + score) * TILE)
                table = pointer(values, score * values.shape[1] + leaf_starts[tree])
                if n_leaves <= MAX_LEAVES:
                    slices = pointer(
                        trees.slices, score * trees.slices.shape[1] + trees.slice_starts[tree]
                    )
                    n_bytes = n_leaves * values.itemsize
                    add_leaves(target, table, slices, leaves, n_rows, n_leaves, n_bytes)
                    continue
                for lane in range(n_rows):
                    target[lane] += table[np.uint32(leaves[TILE + lane] << 8 | leaves[lane])]


@inlined
def _run_splits(
    steps: NDArray[np.uint32], first: int, end: int, bins: Pointer[np.int8], words: Lanes
) -> Lanes:
    """Give the leaf that each of a tile's rows reaches by ``steps[first:end]``."""
    leaf: Lanes = view(words, np.uint8)
    if steps.shape[1] == 4:
        for index in range(first, end):
            step = pointer(steps, 4 * index)
            leaf = _split(leaf, _codes(bins, step, words), step, words)
    else:
        for index in range(first, end):
            step = pointer(steps, 5 * index)
            flags = _codes(bins, step, words) & view(spread(step[MASK], words), np.int8)
            leaf = _split(leaf, flags, step, words)
    return leaf


@inlined
def _run_levels(
    steps: NDArray[np.uint32], first: int, end: int, bins: Pointer[np.int8], words: Lanes
) -> Lanes:
    """Do as `_run_splits` does, for one byte of an oblivious tree's leaf."""
    leaf: Lanes = view(words, np.uint8)
    for index in range(first, end):
        step = pointer(steps, steps.shape[1] * index)
        codes = _codes(bins, step, words)
        if steps.shape[1] > MASK:
            codes = codes & view(spread(step[MASK], words), np.int8)
        leaf = leaf | _jumps(codes, step, words)
    return leaf


@inlined
def _codes(bins: Pointer[np.int8], step: Pointer[np.uint32], words: Lanes) -> Lanes:
    """Load the column of bytes that a step tests."""
    codes: Lanes = load_like(bins, step[COLUMN], view(words, np.int8))
    return codes


@inlined
def _jumps(codes: Lanes, step: Pointer[np.uint32], words: Lanes) -> Lanes:
    """Give a step's jump for the rows that go right, and 0 for the others."""
    goes_right = codes > view(spread(step[CUT], words), np.int8)
    jumps: Lanes = select(goes_right, view(spread(step[JUMP], words), np.uint8), 0)
    return jumps


@inlined
def _split(leaf: Lanes, codes: Lanes, step: Pointer[np.uint32], words: Lanes) -> Lanes:
    """Give each row's first reachable ``leaf`` after a step, as `steps` explains."""
    moved: Lanes = maximum(leaf, _jumps(codes, step, words))
    shift: Lanes = view(spread(step[SHIFT], words), np.uint8)
    return moved - shift


@helper
def _record(sums: Pointer[np.floating], first: int, n_rows: int, asked: int, out: Outcome) -> None:
    """Give ``n_rows`` from ``first`` on their scores, from a tile's ``sums`` (n_scores, TILE)."""
    verdicts, n_members = pointer(out.verdicts, first), pointer(out.n_members, first)
    for lane in range(n_rows):
        verdicts[lane], n_members[lane] = SCORED, asked
    n_scores = out.scores.shape[1] if len(out.scores) else 0
    for index in range(n_scores):
        scores = pointer(out.scores, first * n_scores + index)
        for lane in range(n_rows):
            scores[lane * n_scores] = sums[index * TILE + lane]


@helper
def _settle(
    sums: Pointer[np.floating],
    n_scores: int,
    rule: RuleArrays,
    check: int,
    present: int,
    rows: Pointer[np.int32],
    out: Outcome,
    found: NDArray[np.int32],
) -> int:
    """Do what `verdict` does for 32 places of ``sums`` (n_scores, TILE).

    Of the ``rows`` (32,) in the mask ``present``, record those that stop, and give their mask.
    ``found`` (32,) is working memory.
    """
    checks, margins, cuts = rule.checks, rule.margins, rule.cuts
    verdicts, n_members, scores = pointer(out.verdicts, 0), pointer(out.n_members, 0), out.scores
    top = convert(load(sums, 0, 32), np.float64)
    leader, second = full(32, 0, np.int32), full(32, -np.inf if n_scores > 1 else 0.0, np.float64)
    for index in range(1, n_scores):
        score = convert(load(sums, index * TILE, 32), np.float64)
        leader = select(score > top, index, leader)
        second, top = maximum(second, minimum(score, top)), maximum(score, top)
    sure = top - second > margins[check]
    if len(cuts):
        score = convert(load(sums, (n_scores - 1) * TILE, 32), np.float64)
        leader = convert(score > cuts[check, 1], np.int32)
        sure = (score > cuts[check, 1]) | (score < cuts[check, 0])
        for low in range(2, cuts.shape[1], 2):
            is_above = score > cuts[check, low + 1]
            leader = leader + convert(is_above, np.int32)
            sure = sure & (is_above | (score < cuts[check, low]))
    store(found, 0, select(sure, leader, NEAR_TIE))
    stops = waiting = present if check == len(checks) - 1 else present & np.int64(to_bits(sure))
    while waiting:
        lane = lowest_bit(np.uint64(waiting))
        waiting &= waiting - 1
        verdicts[rows[lane]], n_members[rows[lane]] = found[lane], checks[check]
        if len(scores):
            for index in range(n_scores):
                scores[rows[lane], index] = sums[index * TILE + lane]
    return int(stops)
