"""Eq. 2 for a decision threshold: the beta-binomial chance that a class gets the votes it needs.

With ``a`` votes of ``t``, the chance of ending with ``k`` or more of ``n`` equals the chance that
``t + 1`` draws from ``n + 1`` balls, of which ``k`` are marked, hold at most ``a`` marked ones.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from earlyvote.rules.ensemble_info import EnsembleInfo
from earlyvote.rules.exact import dividing_share, whole_votes_to_win
from earlyvote.rules.stop_rule import StopRule


def add_tail(boundary: StopRule, voters: EnsembleInfo, budget: float) -> StopRule:
    """Tighten the exact rule's cuts to where the risk of another label is within ``budget``."""
    n, cuts = voters.n_members, np.array(boundary.cuts)
    if voters.whole_votes and voters.weights is None:
        fewest = most = whole_votes_to_win(n, boundary.threshold)
    else:  # Fractional votes can end between two counts, so each side takes the harder one.
        middle = dividing_share(boundary.threshold) * n
        fewest, most = math.floor(middle), math.ceil(middle)
    log_factorials = np.array([math.lgamma(count + 1) for count in range(n + 2)])
    for check, asked in enumerate(boundary.checks[:-1].tolist()):
        to_win = np.cumsum(_marked_draws(log_factorials, fewest, asked + 1))[:-1]
        to_lose = np.cumsum(_marked_draws(log_factorials, most, asked + 1)[::-1])[::-1][1:]
        if n_lost := np.count_nonzero(to_win <= budget):
            cuts[check, 0] = max(cuts[check, 0], n_lost - 1 + 1e-9)
        if n_won := np.count_nonzero(to_lose <= budget):
            cuts[check, 1] = min(cuts[check, 1], asked + 1 - n_won - 1e-9)
    return replace(boundary, cuts=cuts)


def _marked_draws(
    log_factorials: NDArray[np.float64], marked: int, draws: int
) -> NDArray[np.float64]:
    """The hypergeometric law, from none marked to all."""

    def log_ways(among: int, chosen: NDArray[np.intp] | int) -> NDArray[np.float64]:
        logs = log_factorials[among] - log_factorials[chosen] - log_factorials[among - chosen]
        return np.asarray(logs)

    balls, chances = len(log_factorials) - 1, np.zeros(draws + 1)
    hits = np.arange(max(draws - (balls - marked), 0), min(marked, draws) + 1)
    logs = log_ways(marked, hits) + log_ways(balls - marked, draws - hits) - log_ways(balls, draws)
    chances[hits] = np.exp(np.maximum(logs, -700))
    return chances
