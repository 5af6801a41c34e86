"""The exact rule: a row stops once the members to come cannot change its label."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from earlyvote.rules.ensemble_info import EnsembleInfo, Rounds, Threshold, pick_winners
from earlyvote.rules.pairwise import NEVER
from earlyvote.rules.stop_rule import StopRule


def exact_boundary(
    voters: EnsembleInfo,
    order: NDArray[np.int32],
    check_every: int | None,
    max_voted: int | None,
    threshold: Threshold | None,
) -> StopRule:
    n_members = voters.n_members
    checks = np.arange(1, n_members + 1, dtype=np.int32)
    if check_every is not None:
        checks = checks[(checks % min(check_every, n_members) == 0) | (checks == n_members)]
    elif n_members > 128:
        # The bounds for each check cost time, and a late one saves a small share of the members.
        checks = np.unique(np.geomspace(1, n_members, 256).round().astype(np.int32))
    never, cap = np.full((len(checks), 1), NEVER, np.int32), min(max_voted or NEVER, NEVER)
    blank = StopRule(order, checks, np.full(len(checks), np.inf), never, cap, threshold=threshold)
    if voters.rounds is not None:
        return _bound_rounds(blank, voters.rounds)
    if threshold is not None:
        return with_cuts(blank, voters)

    weights = voters.vote_sizes
    is_whole = voters.whole_votes and (weights == weights.round()).all() and weights.sum() < 2**24
    margins = _to_come(weights[order], checks) + (0.0 if is_whole else voters.rounding)
    margins[-1] = -1.0 if is_whole else voters.rounding
    return replace(blank, margins=margins)


def with_cuts(boundary: StopRule, voters: EnsembleInfo) -> StopRule:
    """State the exact rule for two classes as cuts on the second's votes."""
    threshold, weights = boundary.threshold, voters.vote_sizes
    if voters.whole_votes and voters.weights is None:
        low = high = whole_votes_to_win(voters.n_members, threshold) - 0.5
    else:
        middle = dividing_share(threshold) * weights.sum()
        low, high = middle - voters.rounding, middle + voters.rounding
    to_come = _to_come(weights[boundary.order], boundary.checks)
    return replace(boundary, cuts=np.column_stack([low - to_come, np.full(len(to_come), high)]))


def dividing_share(threshold: Threshold | None) -> float:
    """The second class's share of the votes at which the label changes."""
    if threshold is None:
        return 0.5
    return threshold.value if threshold.place == 1 else 1 - threshold.value


def whole_votes_to_win(n_members: int, threshold: Threshold | None) -> int:
    """What the second class needs, by the original's own division."""
    votes = np.arange(n_members + 1)
    shares = np.column_stack([n_members - votes, votes]) / n_members
    return int(np.count_nonzero(pick_winners(shares, threshold) == 0))


def _bound_rounds(blank: StopRule, rounds: Rounds) -> StopRule:
    lows, highs = _to_come(rounds.lows, blank.checks), _to_come(rounds.highs, blank.checks)
    # The last check sees the original's own sums, so only the earlier ones allow for rounding.
    rounding = np.append(np.full(len(lows) - 1, rounds.rounding), 0.0)
    if (band := rounds.band(blank.threshold)) is not None:
        cuts = band[0] - highs[:, 1] - rounding, band[1] - lows[:, 1] + rounding
        return replace(blank, cuts=np.column_stack(cuts))
    margins = highs.max(axis=1) - lows.min(axis=1) + 2 * rounding + rounds.tie
    return replace(blank, margins=margins)


def _to_come(steps: NDArray[np.float64], checks: NDArray[np.int32]) -> NDArray[np.float64]:
    rest = np.cumsum(steps[::-1], axis=0)[::-1]
    return np.concatenate([rest, np.zeros_like(rest[:1])])[checks]
