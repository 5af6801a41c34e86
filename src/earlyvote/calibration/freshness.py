"""Detect calibration rows that trained the model, and keep the bound valid despite them.

Members agree far more on their training rows than on *fresh* ones, so training rows make an exit
threshold look safer than it is. A model does not record which rows trained it. But a slightly
perturbed row is new to it, so two comparisons with `NearbyRows` reveal what it has memorised:

- The scores have a *spike* at a training row: they stand out from those of its jittered copies. If
  many rows have spikes, the rows are refused. On weaker evidence, each changed label counts more
  than once in the test.
- The vote settles sooner at a training row than at a point halfway to its neighbour. Each changed
  label then counts more, in step with the difference. If the difference is large, the halfway
  points are used for calibration instead.

Neither comparison detects much in a shallow forest, which memorises little. There `leaf_counts`
estimates the share of training rows, and only the remaining share counts as evidence.

Only the spike test can refuse rows. Fresh rows may fail the other tests, which costs only speed.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from earlyvote.calibration.gates import make_gates
from earlyvote.calibration.leaf_counts import BOOTSTRAP_SHARE, estimate_training_share
from earlyvote.calibration.nearby_rows import NearbyRows
from earlyvote.calibration.shaping import base_boundary
from earlyvote.inputs.items import count_items
from earlyvote.model.members.member import MemberError
from earlyvote.model.rules.choose import RuleOptions
from earlyvote.runtime.runner import Runner
from earlyvote.runtime.trees.engine import TreeEngine

_MOST_ROWS, _FEWEST_COSTLY_ROWS = 4000, 1000

_N_COPIES = 7
# Spikes are counted among each of these shares of the rows, taking those whose scores vary most.
_LARGEST_SHARES = 0.02, 0.06, 0.2
# A fresh row should be the outlier only as often as any one of its copies. Each pair below holds
# how many times those odds are tolerated, and the significance level of the test.
_REFUSAL_LEVEL, _SUSPICION_LEVEL = (2.0, 1e-4), (1.25, 3e-3)
_LEAST_TRAINING_RATIO = 10  # Assume at least this many training rows for each sampled row.
_FEW_REPEATS = 10  # Allow for up to this many repeated rows that show no spike by chance.

_STANDARD_ERRORS = 1.5
_RATIOS = np.geomspace(1, 100, 500)
_NATURAL_RATIO = 1.07  # On some data, even fresh rows settle a little later after they are moved.
# Changed labels grow faster than the ratio, since a moved row is still partly memorised.
_RATIO_POWER = 2.5
_RATIO_TO_REPLACE = 1.5
_SUSPECT_WEIGHT, _LIKELY_WEIGHT = 2.0, 3.0
# Caps the weight: if the other comparisons miss training rows, those rows change labels too.
_LEAST_FRESH_SHARE = 0.25


class Checked(NamedTuple):
    """The rows to calibrate on, in the order given, and how much to discount their evidence."""

    rows: Any
    change_weight: float = 1.0
    """How many changed labels on fresh rows one changed label on these rows represents."""
    notes: tuple[str, ...] = ()
    """Sentences for the rule's ``notes``, explaining any adjustment."""


def check_freshness(runner: Runner, X: Any, n_jobs: int | None) -> Checked:
    """Return the rows to calibrate on, or raise if ``X`` clearly trained the model.

    ``X`` is the output of the model's steps. The model must be able to exit early, and have at
    least two members and two classes.
    """
    # A separate seed leaves the caller's generator untouched, so that fresh rows get the same rule
    # as they would without this check.
    random, n_rows, is_costly = (
        np.random.default_rng(0),
        count_items(X),
        runner.model.info.costly_members,
    )
    n_sampled = min(_MOST_ROWS, max(n_rows // 2, _FEWEST_COSTLY_ROWS) if is_costly else n_rows)
    if (nearby := NearbyRows.around(X, random, n_sampled)) is None:
        return Checked(X)
    try:
        real = _settling_times(runner, nearby.rows, n_jobs)
    # Bad input. The caller will raise the same error, with the row's position in X and not in this
    # sample.
    except ValueError:
        return Checked(X)
    weight = 1.0 if is_costly else _weigh_spikes(runner, nearby, n_jobs)
    if isinstance(runner.engine, TreeEngine):
        fresh_share = 1 - estimate_training_share(runner.engine, nearby.rows, n_jobs)
        weight = max(weight, 1 / max(fresh_share, _LEAST_FRESH_SHARE))
    try:
        moved = [
            _settling_times(runner, nearby.halfway(), n_jobs) for _ in range(1 if is_costly else 2)
        ]
    except MemberError:  # A member may reject made-up rows whose values are inconsistent.
        return Checked(X)
    ratio = _least_ratio(np.mean(moved, axis=0), real)
    finding = "The members behave on these rows as on training rows"
    if ratio >= _RATIO_TO_REPLACE:
        note = (
            f"{finding}. So each row was moved halfway to a neighbour, and each changed label was "
            "counted twice. The bound is only an estimate: calibrate on fresh rows for a guarantee."
        )
        return Checked(NearbyRows(X, random).halfway(), _SUSPECT_WEIGHT, (note,))
    if (weight := round(max(weight, (ratio / _NATURAL_RATIO) ** _RATIO_POWER), 1)) == 1:
        return Checked(X)
    return Checked(X, weight, (f"{finding}, so the bound counts each change {weight:g} times.",))


class _Spikes:
    """Finds the rows whose scores stand out from the scores of their jittered ``copies``."""

    def __init__(
        self, runner: Runner, nearby: NearbyRows, copies: list[Any], n_jobs: int | None
    ) -> None:
        scores = np.array([runner.scores(rows, n_jobs) for rows in (nearby.rows, *copies)])
        distances = ((scores - scores.mean(axis=0)) ** 2).sum(axis=2)  # (1 + n_copies, n_rows)
        stands_out = distances[0] > distances[1:].max(axis=0) * (1 + 1e-6)
        largest_first = np.argsort(-distances.max(axis=0), kind="stable")
        self._stands_out = stands_out[largest_first]
        self._is_repeated = nearby.is_repeated[largest_first]

    def are_beyond(self, odds: float, level: float, training_ratio: float) -> bool:
        """Return whether an exact binomial test at ``level`` finds too many spikes.

        If rows repeat within the sample, fresh rows also repeat training rows, and more often the
        larger the training set was. So each repeated row excuses ``training_ratio`` spikes.
        """
        unlucky = min(int(self._is_repeated.sum()), _FEW_REPEATS)
        for share in _LARGEST_SHARES:
            stands_out = self._stands_out[: math.ceil(share * len(self._stands_out))]
            n_repeated = np.count_nonzero(stands_out & self._is_repeated[: len(stands_out)])
            n_honest = int(training_ratio * (n_repeated + share * unlucky))
            n_spikes = max(int(stands_out.sum()) - n_honest, 0)
            chance = bdtrc(n_spikes - 1, len(stands_out), odds / (odds + _N_COPIES))
            if chance < level / len(_LARGEST_SHARES):
                return True
        return False


def _weigh_spikes(runner: Runner, nearby: NearbyRows, n_jobs: int | None) -> float:
    """Return how many times each changed label should count, or raise if spikes are too many."""
    if not (copies := nearby.jittered(_N_COPIES)):
        return 1.0
    if not (spikes := _Spikes(runner, nearby, copies, n_jobs)).are_beyond(*_SUSPICION_LEVEL, 1):
        return 1.0
    # A fresh row may share values with training rows, such as those that describe a customer. Only
    # a spike in columns whose values are unique to each row proves that the model saw the row
    # itself.
    copies = nearby.jittered(_N_COPIES, only_unique_columns=True)
    ratio = max(2 * _guess_training_rows(runner) / len(nearby.is_repeated), _LEAST_TRAINING_RATIO)
    if copies and _Spikes(runner, nearby, copies, n_jobs).are_beyond(*_REFUSAL_LEVEL, ratio):
        raise ValueError(
            "The model was trained on some or all of the calibration rows: its scores on those "
            "rows stand out from its scores on nearly identical rows. Its members agree far more "
            "on training rows than on new ones, so max_disagreement would not hold. Calibrate on "
            "rows that were held out of training; they need no labels. "
            "EarlyVoteClassifier holds some out by itself, if it is given an unfitted model."
        )
    return _LIKELY_WEIGHT if spikes.are_beyond(*_REFUSAL_LEVEL, 1) else _SUSPECT_WEIGHT


def _guess_training_rows(runner: Runner) -> float:
    """Estimate the size of the training set from the smallest leaf, assuming that it has one row.

    That is true of a deep forest. For other models the estimate is too low, or 0. Unlike
    ``rows_per_tree``, it is also available for stored forests that did not record their size.
    """
    reach = runner.engine.trees.reach if isinstance(runner.engine, TreeEngine) else np.empty(0)
    return 1 / float(reach.min(where=reach > 0, initial=np.inf)) / BOOTSTRAP_SHARE


def _settling_times(runner: Runner, X: Any, n_jobs: int | None) -> NDArray[np.float64]:
    """Return how late in the vote each row last leans to a wrong class: (n_rows,), from 0 to 1."""
    info, options = runner.model.info, RuleOptions.checked(1.0)
    order = info.choose_order(options.random)
    gates = make_gates(base_boundary(info, options, order, step=1), info)
    full = runner.decide(X, options.exact_rule(info, order), n_jobs).verdicts
    traces = gates.trace(runner.engine.running_scores(X, gates.base, n_jobs))
    # No row exits on a tied vote, so do not let rounding error count as a lean.
    leans = traces.scores > (gates.origins + 1e-9 * (1 + np.abs(gates.origins)))[:, None]
    is_wrong = leans & (traces.answers != full)
    # The square root keeps a few near ties from dominating the mean.
    return np.asarray(np.sqrt((is_wrong * gates.asked[:, None]).max(axis=0) / info.n_members))


def _least_ratio(moved: NDArray[np.float64], real: NDArray[np.float64]) -> float:
    """Return a lower confidence bound on ``moved.mean() / real.mean()``, or 1 if that is larger."""
    if not moved.any():
        return 1.0
    # Add two pairs that point the other way, so that a few nonzero values against all zeros are not
    # taken as evidence.
    moved, real = np.append(moved, [0, 0]), np.append(real, [moved @ moved / moved.sum()] * 2)
    excess = moved - _RATIOS[:, None] * real
    is_exceeded = excess.mean(axis=1) * math.sqrt(len(real)) > _STANDARD_ERRORS * excess.std(axis=1)
    return float(_RATIOS.max(where=is_exceeded, initial=1.0))
