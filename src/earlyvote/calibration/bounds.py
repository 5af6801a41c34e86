"""Exact (Clopper-Pearson) bounds on a rate."""

import math

from scipy.special import betaincinv


def upper_bound(n_seen: int, n_rows: int, confidence: float) -> float:
    return 1.0 if n_seen == n_rows else float(betaincinv(n_seen + 1, n_rows - n_seen, confidence))


def interval(n_seen: int, n_rows: int) -> tuple[float, float]:
    """Two-sided, at 95%."""
    return 1 - upper_bound(n_rows - n_seen, n_rows, 0.975), upper_bound(n_seen, n_rows, 0.975)


def rows_needed(budget: float, confidence: float) -> int:
    """The fewest rows that can show a rate to be within ``budget``, by having no case at all."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-budget))
