"""The quick mode. `python -m tests.differential --help` describes the long one."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import earlyvote
from tests.differential import outcomes
from tests.differential.cases import (
    FIRST_EXTENDED,
    FIRST_LINEAR_OR_TEXT,
    FIRST_MORE_STEPS,
    FIRST_NUMBERS,
)
from tests.differential.number_questions import Question, first_difference
from tests.differential.outcomes import CRASHED, MEANINGS, REFUSED, RIGHT, WRONG

# Ten seeds in a row share a model, and further cases on one model find least.
QUICK_SEEDS = [*range(0, 400, 2), *range(FIRST_EXTENDED, FIRST_EXTENDED + 300, 2)]
QUICK_SEEDS += range(FIRST_NUMBERS, FIRST_NUMBERS + 600, 4)
QUICK_SEEDS += range(FIRST_LINEAR_OR_TEXT, FIRST_LINEAR_OR_TEXT + 180, 5)
QUICK_SEEDS += range(FIRST_MORE_STEPS, FIRST_MORE_STEPS + 200, 4)
# Each of these once found a difference.
KEPT_SEEDS = [104875, 108472, 112396, 116366, 200272, 201452, 202140, 203290]
KEPT_SEEDS += [30681, 31186, 32014, 32019, 132185, 132187, 231011, 60743, 60746]
KEPT_SEEDS += [133389, 133610, 133821, 134178, 134190, 134853, 234401, 400168, 400578]
KEPT_SEEDS += [60408, 61520, 360546]
KEPT_SEEDS += [270200, 271016, 470252, 470253, 470303, 470442, 470749, 471134]
KEPT_SEEDS += [271739, 272487, 472228, 472527, 473048]
KEPT_SEEDS += [70779, 71909, 72049, 72465, 72538, 72699, 73575, 170037, 170947, 171740, 171741]
KEPT_SEEDS += [171818, 172829, 173309, 173452]
KEPT_SEEDS += [273078, 273190, 273234, 273262, 273826, 273850, 474625]
KEPT_SEEDS += [601024, 601222, 601969, 603059, 605026, 606769, 701479, 703064, 707620]
# With the source of 7a65708 first on PYTHONPATH, this is written by
#     python -m tests.differential 0 600 --record tests/differential/7a65708.txt
RECORDED = Path(__file__).with_name("7a65708.txt")


@pytest.fixture(scope="module")
def quick():
    return list(outcomes.run(QUICK_SEEDS))


def describe(outcome, check):
    return f"seed {outcome.seed}, {check.who}, {check.how}: {check.detail}"


@pytest.mark.parametrize("verdict", [WRONG, CRASHED], ids=MEANINGS.get)
def test_the_original_s_answer_or_a_refusal_by_name(quick, verdict):
    faults = [describe(outcome, check) for outcome in quick if (check := outcome.first(verdict))]
    assert not faults, "\n".join(faults)


def test_nothing_that_was_answered_rightly_is_refused(quick):
    records = outcomes.read_records(RECORDED)
    n_same = sum((outcome.seed, outcome.fingerprint) in records for outcome in quick)
    # Other releases of the libraries accept other fits, and so change some of the cases.
    assert n_same > len(quick) / 4, f"The seeds now draw other cases. Record {RECORDED.name} again."
    new = [describe(o, check) for o in quick for check in o.new_refusals(records)]
    assert not new, "\n".join(new)


@pytest.mark.parametrize("seed", KEPT_SEEDS)
def test_a_seed_that_once_differed(seed):
    if seed in (72465, 173309) and np.__version__.startswith("1."):
        pytest.skip("Under NumPy 1, the oracle's clean form changes the original's own answer.")
    (outcome,) = outcomes.run([seed])
    assert not (check := outcome.first(WRONG, CRASHED)), describe(outcome, check)


def test_most_cases_are_answered_and_compared(quick):
    assert sum(RIGHT in outcome.verdicts for outcome in quick) > len(quick) / 2


def test_the_judge_tells_faults_from_refusals():
    X = np.eye(4)
    fast = earlyvote.accelerate(RandomForestClassifier(2).fit(X, [0, 1, 0, 1]), confidence=1.0)
    labels, shares = np.array([0, 1]), np.array([[0.6, 0.4], [0.3, 0.7]])
    with pytest.raises(ValueError, match="features") as ours:
        fast.predict(X[:, :3])
    with pytest.raises(ValueError, match="reshape") as numpy_s:
        X.reshape(3, 3)
    differ = partial(outcomes.classes_differ, 1e-9)
    for got, verdict in [
        ([labels, shares + 1e-12], RIGHT),
        ([labels[::-1], shares], WRONG),
        ([labels, shares + 1e-6], WRONG),
        ([labels[:1], shares], WRONG),
        (ours.value, REFUSED),
        (numpy_s.value, CRASHED),
    ]:
        assert outcomes.judge([labels, shares], got, differ)[0] == verdict


def test_the_judge_of_numbers_sees_types_shapes_and_last_places():
    numbers = np.array([1, np.inf, np.nan], np.float32)
    exact, linked = ([Question.of_method("predict", ulps)] for ulps in (0, 4))
    near, far = (numbers * np.float32(1 + n * 2.0**-23) for n in (1, 5))
    assert first_difference(exact, [numbers.copy()], [numbers]) is None
    assert first_difference(linked, [near], [numbers]) is None
    assert "row 0" in first_difference(exact, [near], [numbers])
    assert "row 0" in first_difference(linked, [far], [numbers])
    assert "row 1" in first_difference(linked, [np.nan_to_num(numbers)], [numbers])
    assert "float64" in first_difference(linked, [numbers.astype(float)], [numbers])
    assert "(3, 1)" in first_difference(linked, [numbers[:, None]], [numbers])
    assert "no list" in first_difference(linked, [numbers], [[numbers] * 3])
