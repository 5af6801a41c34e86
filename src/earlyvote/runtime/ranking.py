"""Find the best k rows of each group, with early exit for the rows that fall behind."""

import itertools
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.inputs.groups import Groups, read_groups
from earlyvote.model.heads.head import Head
from earlyvote.model.rules.ranking import (
    PIECE_ROWS,
    Drops,
    Ranking,
    count_best,
    drop_rows,
    kth_best,
)
from earlyvote.runtime.runner import Runner
from earlyvote.runtime.trees.engine import TreeEngine
from earlyvote.runtime.trees.segments import SegmentRows
from earlyvote.support.aliases import RowsLike
from earlyvote.support.arguments import is_integer
from earlyvote.support.pickling import public
from earlyvote.support.threads import count_threads, run_blocks

_THREAD_ROWS = 4096
# Rounded leaves must save enough members' time to repay each check, and few rows may be repeated.
_ROUGH_MEMBERS, _MOST_REPEATED = 64, 0.03


@public
@dataclass(frozen=True, eq=False)
class TopK:
    """The best rows of each group.

    Attributes
    ----------
    indices : ndarray of shape (n_best,)
        The best rows' positions in ``X``. Groups come in order of first appearance, and within a
        group the best row comes first. A tie goes to the earlier row.
    scores : ndarray of shape (n_best,)
        The best rows' scores, computed from every member.
    n_members : ndarray of shape (n_rows,)
        How many members each row of ``X`` asked.
    """

    indices: NDArray[np.intp]
    scores: NDArray[Any]
    n_members: NDArray[np.intp]


def check_ranking(name: str, k: object, largest: object) -> Ranking:
    if not isinstance(largest, bool | np.bool_):
        raise ValueError(f"largest must be True or False; got {largest!r}.")
    if is_integer(k) and k >= 1:
        return Ranking(int(k), bool(largest))
    if isinstance(k, float | np.floating) and 0 < k < 1:
        return Ranking(float(k), bool(largest))
    raise ValueError(
        f"{name} must be a whole number of rows, 1 or more, or a share between 0 and 1; got {k!r}."
    )


class _Finishers(NamedTuple):
    """The places and raw scores of rows that asked every member, in no fixed order."""

    places: NDArray[np.intp]
    raw: NDArray[np.float64]

    @classmethod
    def join(cls, parts: list["_Finishers"]) -> "_Finishers":
        return cls(*map(np.concatenate, zip(_NO_FINISHERS, *parts, strict=True)))

    def pick(self, which: NDArray[Any]) -> "_Finishers":
        return _Finishers(self.places[which], self.raw[which])


_NO_FINISHERS = _Finishers(np.empty(0, np.intp), np.empty(0))


def find_best(
    runner: Runner,
    X: RowsLike,
    groups: ArrayLike | None,
    wanted: Ranking,
    calibrated: Ranking | None,
    n_jobs: int | None,
) -> TopK:
    """Return the best rows of each group. ``X`` is the output of the model's steps.

    The ``calibrated`` ranking is used for the groups that it applies to, and the exact rule for the
    others.
    """
    if (ranked := runner.single_score) is None:
        scores = runner.model.head.score(runner.scores(X, n_jobs))
        best = best_by_scores(scores, read_groups(groups, len(scores)), wanted)
        return TopK(best, scores[best], np.full(len(scores), runner.engine.n_members, np.intp))
    assert isinstance(ranked.engine, TreeEngine)
    rows = SegmentRows(ranked.engine, X)
    search = _Search(ranked.model.head, rows, read_groups(groups, rows.n_rows), wanted, n_jobs)
    return search.run(calibrated)


def best_by_scores(scores: NDArray[Any], groups: Groups, wanted: Ranking) -> NDArray[np.intp]:
    """Return `TopK.indices`, given every row's score (n_rows,). NaN ranks last."""
    in_order = scores if groups.order is None else scores[groups.order]
    merits = np.fmax(in_order.astype(np.float64) * (1 if wanted.largest else -1), -np.inf)
    counts = count_best(wanted.k, groups.sizes)
    places = np.flatnonzero(merits >= kth_best(merits, groups.starts, counts).repeat(groups.sizes))
    return groups.rows_at(places[_rank(places, in_order[places], groups, counts, wanted.largest)])


def _rank(
    places: NDArray[np.intp],
    scores: NDArray[Any],
    groups: Groups,
    counts: NDArray[np.intp],
    largest: bool,
) -> NDArray[np.intp]:
    """Return the indices into ``places`` of each group's best rows, in the order of `TopK`."""
    group = groups.starts.searchsorted(places, "right") - 1
    order = np.lexsort((places, -scores if largest else scores, group))
    group = group[order]
    return np.asarray(order[np.arange(len(order)) - group.searchsorted(group) < counts[group]])


class _Search:
    """The state of one ``top_k`` call.

    A row is identified by its *place*: its position once the rows are sorted by group (see
    `Groups`). `Drops` defines a row's *merit*.
    """

    def __init__(
        self, head: Head, rows: SegmentRows, groups: Groups, wanted: Ranking, n_jobs: int | None
    ) -> None:
        self._head, self._rows, self._groups, self._n_jobs = head, rows, groups, n_jobs
        self._largest, self._sign = wanted.largest, 1.0 if wanted.largest else -1.0
        self._counts = count_best(wanted.k, groups.sizes)
        self._n_members = np.empty(rows.n_rows, np.intp)  # Indexed by place.

    def run(self, calibrated: Ranking | None) -> TopK:
        """Try the calibrated rule, then the exact rule, then no early exit.

        Each group keeps the first result that is valid for it.
        """
        groups, counts, found = self._groups, self._counts, []
        is_left = np.ones(len(counts), bool)

        def keep(rows: _Finishers, is_done: NDArray[np.bool_]) -> None:
            found.append(rows.pick(is_done[self._group_of(rows.places)]))
            is_left[is_done] = False

        if calibrated and len(calibrated.drops.checks) and calibrated.largest == self._largest:
            sizes, (fewest, most) = groups.sizes, calibrated.sizes
            fits = (count_best(calibrated.k, sizes) == counts) & (fewest <= sizes) & (sizes <= most)
            rows, _ = self._finish(fits, calibrated.drops, np.inf)
            vouched = rows.places[self._sign * rows.raw >= calibrated.least_merit]
            keep(rows, fits & (np.bincount(self._group_of(vouched), None, len(counts)) >= counts))
        if is_left.any():
            sums = self._rows.engine.scorer.sums
            drops, tie_gap = sums.exact_drops(float(self._head.rounding(np.array(sums.largest))))
            rows, kth = self._finish(is_left, drops, tie_gap)
            keep(rows, is_left & self._beats_the_dropped(kth, tie_gap))
        if is_left.any():
            found.append(self._finish(is_left, Drops(), np.inf)[0])

        best, scores = self._best_of(_Finishers.join(found))
        n_members = self._n_members
        if groups.order is not None:
            n_members = np.empty_like(n_members)
            n_members[groups.order] = self._n_members
        return TopK(groups.rows_at(best.places), scores, n_members)

    def _group_of(self, places: NDArray[np.intp]) -> NDArray[np.intp]:
        return self._groups.starts.searchsorted(places, "right") - 1

    def _score(self, raw: NDArray[np.float64]) -> NDArray[Any]:
        return self._head.score(raw[:, None].copy())

    @np.errstate(all="ignore")
    def _beats_the_dropped(self, kth: NDArray[np.float64], tie_gap: float) -> NDArray[np.bool_]:
        """Mark the groups whose k-th best row scores strictly better than every dropped row.

        Where the link function is flat, a row with a much lower raw score can tie with the k-th
        best. It would win that tie if it came earlier in ``X``.
        """
        behind = self._score(self._sign * (kth - tie_gap / 2))
        return np.asarray((self._score(self._sign * kth) != behind) | np.isinf(kth))

    def _best_of(self, rows: _Finishers) -> tuple[_Finishers, NDArray[Any]]:
        scores = self._score(rows.raw)
        best = _rank(rows.places, scores, self._groups, self._counts, self._largest)
        return rows.pick(best), scores[best]

    def _finish(
        self, is_chosen: NDArray[np.bool_], drops: Drops, tie_gap: float
    ) -> tuple[_Finishers, NDArray[np.float64]]:
        """Return rows that include the chosen groups' best, and a bound for each group.

        The bound is a lower bound on the group's k-th best merit. Rows that finish more than
        ``tie_gap`` below it may be left out.
        """
        starts, chosen = self._groups.starts, np.flatnonzero(is_chosen)
        n_pieces = -((starts[chosen] - starts[chosen + 1]) // PIECE_ROWS)
        owners = chosen.repeat(n_pieces)
        firsts = starts[owners] + PIECE_ROWS * (
            np.arange(len(owners)) - owners.searchsorted(owners)
        )
        ends = np.minimum(firsts + PIECE_ROWS, starts[owners + 1])
        kept: list[_Finishers] = []
        most_kept, lock = 2 * int(self._counts[chosen].sum()) + PIECE_ROWS, threading.Lock()
        n_kept, kth = 0, np.full(len(self._counts), -np.inf)

        def work(first: int, end: int) -> None:
            nonlocal n_kept
            span = slice(first, end)
            part, by_piece = self._run_pieces(
                firsts[span], ends[span], owners[span], drops, tie_gap
            )
            with lock:
                np.maximum.at(kth, owners[span], by_piece)
                kept.append(part)
                if (n_kept := n_kept + len(part.raw)) > most_kept:  # Prune, to keep memory bounded.
                    kept[:] = [self._best_of(_Finishers.join(kept))[0]]
                    n_kept = len(kept[0].raw)

        n_threads = count_threads(self._n_jobs, int((ends - firsts).sum()) // _THREAD_ROWS)
        run_blocks(work, _join_into_blocks(ends - firsts, n_threads), n_threads)
        return _Finishers.join(kept), kth

    def _run_pieces(
        self,
        firsts: NDArray[np.intp],
        ends: NDArray[np.intp],
        owners: NDArray[np.intp],
        drops: Drops,
        tie_gap: float,
    ) -> tuple[_Finishers, NDArray[np.float64]]:
        """Run one block's pieces through the checks.

        Return the rows that finish, and each piece's k-th best merit.
        """
        starts, groups = np.append(0, np.cumsum(ends - firsts)), self._groups
        rows = np.arange(starts[-1])
        is_one_span = ends[-1] - firsts[0] == len(rows)
        places = rows + (firsts[0] if is_one_span else (firsts - starts[:-1]).repeat(ends - firsts))
        if is_one_span and groups.order is None:
            block = self._rows.span(int(firsts[0]), int(ends[-1]))
        else:
            block = self._rows.pick(groups.rows_at(places))
        counts, kth = (
            np.minimum(self._counts[owners], PIECE_ROWS + 1),
            np.full(len(owners), -np.inf),
        )
        heap, n_members = np.empty(counts.max()), np.empty(len(rows), np.intp)
        asked, scores = 0, np.empty(0)
        last = self._rows.engine.n_members, tie_gap, -np.inf
        checks = [*zip(*(part.tolist() for part in drops), strict=True), last]
        # A row that is scored roughly may have to start again, and each group's best rows must.
        is_rough = (
            checks[0][0] >= _ROUGH_MEMBERS * len(checks)
            and min(gap for _, gap, _ in checks) < np.inf
            and (counts + len(checks)).sum() <= _MOST_REPEATED * len(rows)
            and block.has_rounded_leaves(checks[0][0])
        )
        add = block.add_roughly if is_rough else block.add
        for check, gap, floor in checks:
            scores = add(asked, check, rows, scores if asked else None)
            if is_rough:
                test = gap, floor, block.slack, check == last[0]
                unsure = _find_unsure(self._sign * scores, starts, counts, *test)
                if len(unsure):
                    scores[unsure] = block.add(0, check, rows[unsure], None)
            n_members[rows if asked else slice(None)] = asked = check
            n_open = drop_rows(scores, rows, starts, counts, self._sign, gap, floor, kth, heap)
            rows, scores = rows[:n_open], scores[:n_open]
            if n_open == 0:
                break
        self._n_members[slice(firsts[0], ends[-1]) if is_one_span else places] = n_members
        return _Finishers(places[rows], scores.copy()), kth


def _find_unsure(
    merits: NDArray[np.float64],
    starts: NDArray[np.intp],
    counts: NDArray[np.intp],
    gap: float,
    floor: float,
    slack: float,
    is_last: bool,
) -> NDArray[np.intp]:
    """Return the rows that need exact ``merits`` for `drop_rows` to act as it would on exact ones.

    Each merit may be off by ``slack``, and so may the k-th best. The rows near the k-th best fix
    its true value, and with it the cut. After the last member, so does every row that may be kept.
    """
    kth, sizes = kth_best(merits, starts, counts), np.diff(starts)
    above_cut = merits - np.maximum(kth - gap, floor).repeat(sizes)
    is_near = above_cut >= -2 * slack if is_last else abs(above_cut) <= 2 * slack
    return np.flatnonzero(is_near | (abs(merits - kth.repeat(sizes)) <= 2 * slack))


def _join_into_blocks(sizes: NDArray[np.intp], n_threads: int) -> list[tuple[int, int]]:
    """Join pieces into blocks, as large as possible so that kernels stay busy as rows drop out."""
    n_rows = int(sizes.sum())
    n_blocks = max(-(-n_rows // (PIECE_ROWS * n_threads)) * n_threads, 1)
    bounds = np.cumsum(sizes).searchsorted(np.linspace(0, n_rows, n_blocks + 1), "right")
    return list(itertools.pairwise(np.unique(bounds).tolist()))
