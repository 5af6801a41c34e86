"""A predictor takes another rule just as its original would."""

import pickle

import lightgbm
import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, VotingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev
from tests.helpers import ROOT

X, y = make_classification(3000, 6, n_informative=4, random_state=0)
BUDGET = {"max_disagreement": 0.05, "calibration": X[500:2500]}
ROWS = X[2500:]


def fitted(model):
    return model.fit(X[:500], y[:500])


def assert_alike(direct, again):
    assert repr(direct.rule_) == repr(again.rule_)
    for name in ("labels", "n_members"):
        assert np.array_equal(getattr(direct.decide(ROWS), name), getattr(again.decide(ROWS), name))


FOREST = fitted(make_pipeline(StandardScaler(), RandomForestClassifier(21, random_state=0)))
BOOSTED = fitted(lightgbm.LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1))


@pytest.mark.parametrize("model", [FOREST, BOOSTED], ids=["forest", "boosted"])
@pytest.mark.parametrize("kept", [{}, {"decision_threshold": 0.3}, {"bands": [0.3, 0.8]}], ids=str)
def test_a_loaded_predictor_is_calibrated_like_its_original(model, kept, tmp_path):
    ev.accelerate(model, **kept).save(tmp_path / "model.ev")
    again = ev.accelerate(ev.load(tmp_path / "model.ev"), **BUDGET)
    assert again.rule_.kind == "calibrated"
    assert_alike(ev.accelerate(model, **kept, **BUDGET), again)


def test_the_earlier_rule_plays_no_part():
    bold = ev.accelerate(FOREST, confidence=0.6)
    assert_alike(ev.accelerate(FOREST), ev.accelerate(bold))
    assert_alike(ev.accelerate(FOREST, confidence=0.99), ev.accelerate(bold, confidence=0.99))
    assert bold.rule_.confidence == 0.6


def test_a_search_is_kept_unless_another_question_is_asked():
    model = fitted(RandomForestRegressor(8, random_state=0))
    lowest = ev.accelerate(model, top_k=0.1, largest=False)
    again = ev.accelerate(lowest)
    assert (again.rule_.top_k, again.rule_.largest) == (0.1, False)
    assert_alike(ev.accelerate(model, bands=[0.5]), ev.accelerate(lowest, bands=[0.5]))


def test_a_forest_in_bands_has_lost_its_classes():
    with pytest.raises(ValueError, match="Pass the original model"):
        ev.accelerate(ev.accelerate(FOREST, bands=[0.5]), top_k=3)
    for model in (BOOSTED, RandomForestRegressor(5, random_state=0).fit(X[:500], X[:500, 0])):
        again = ev.accelerate(ev.accelerate(model, bands=[0.5]), top_k=3)
        assert np.array_equal(again.predict(ROWS), model.predict(ROWS))


def test_unlike_members_stay_unlike():
    trees = [(str(depth), DecisionTreeClassifier(max_depth=depth)) for depth in (1, 2, 9)]
    fast = pickle.loads(pickle.dumps(ev.accelerate(fitted(VotingClassifier(trees)))))
    with pytest.warns(UserWarning, match="not trained alike"):
        assert ev.accelerate(fast, confidence=0.9).rule_.kind == "exact"


def test_an_earlier_releases_forest_takes_any_rule():
    old = ev.load(ROOT / "tests/fixtures/release-2cf38db/forest.ev")
    assert ev.accelerate(old).rule_.kind == "exact"
    assert ev.accelerate(old, confidence=0.99).rule_.kind == "bayesian"


def test_one_of_our_estimators_stands_for_its_predictor():
    wrapper = fitted(ev.EarlyVoteClassifier(RandomForestClassifier(21, random_state=0)))
    assert_alike(ev.accelerate(wrapper.estimator_, **BUDGET), ev.accelerate(wrapper, **BUDGET))


def test_a_learned_stage_is_learned_again_from_its_original():
    model, options = fitted(SVC()), {"cost": 100, "max_queries": 3000, **BUDGET}
    direct = ev.accelerate(model, **options)
    assert_alike(direct, ev.accelerate(direct, **options))
