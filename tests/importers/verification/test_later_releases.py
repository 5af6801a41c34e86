"""A library that changes how it predicts is refused, without our knowing what changed."""

import catboost
import lightgbm
import numpy as np
import pytest
import sklearn
import xgboost
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev
from earlyvote.importers.verification.novelties import TABLE, _table
from tests.importers.verification.support import AMOUNTS, FRAME, FRAME_LABELS, X, change, forest, y
from tests.importers.verification.tested_fields import installed_names

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
QUIET = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}


def light(**options):
    return lightgbm.LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1, **options)


CLASSIFIERS = {
    "forest": forest(),
    "gradient": ensemble.GradientBoostingClassifier(n_estimators=8),
    "histogram": ensemble.HistGradientBoostingClassifier(max_iter=8),
    "xgboost": xgboost.XGBClassifier(n_estimators=8, n_jobs=1),
    "lightgbm": light(),
    "catboost": catboost.CatBoostClassifier(8, **QUIET),
    "calibrated": CalibratedClassifierCV(forest(), cv=2),
    "one-vs-rest": OneVsRestClassifier(light()),
    "neighbours": KNeighborsClassifier(),
    "networks": ensemble.BaggingClassifier(MLPClassifier([4], max_iter=20), 3, random_state=0),
    "members": ensemble.BaggingClassifier(LogisticRegression(), 3, random_state=0),
}


@pytest.mark.parametrize("model", CLASSIFIERS.values(), ids=CLASSIFIERS)
def test_another_link_is_refused_by_name_and_release(model, monkeypatch):
    model, kind = model.fit(X, y), type(model)
    assert f"predict_proba of {kind.__name__}" in repr(ev.accelerate(model))
    change(monkeypatch, kind, "predict_proba", lambda shares: shares**1.001)
    with pytest.raises(TypeError, match=rf"{kind.__name__} \(\S+ \d+\.\d+.*predict_proba differs"):
        ev.accelerate(model)


def one_step_up(rows):
    return np.nextafter(np.asarray(rows, np.float32), np.float32(np.inf))


READINGS = {
    "a value on a threshold": one_step_up,
    "the precision": lambda rows: np.asarray(rows, np.float16),
    "missing values": np.nan_to_num,
}


@pytest.mark.parametrize("reading", READINGS.values(), ids=READINGS)
@pytest.mark.parametrize("name", ["forest", "histogram", "xgboost", "lightgbm", "catboost"])
def test_another_reading_of_the_rows_is_refused(name, reading, monkeypatch):
    model = CLASSIFIERS[name].fit(np.where(X < -1, np.nan, X), y)
    change(monkeypatch, type(model), "predict_proba", rows=reading)
    with pytest.raises(TypeError, match="on rows made from the model"):
        ev.accelerate(model)


def test_another_way_of_breaking_ties_is_refused(monkeypatch):
    model = forest().fit(X, y)
    last_wins = lambda self, X: 1 - self.predict_proba(X)[:, ::-1].argmax(axis=1)  # noqa: E731
    monkeypatch.setattr(type(model), "predict", last_wins)
    with pytest.raises(TypeError, match="its predict differs"):
        ev.accelerate(model)


def test_the_inner_part_is_named(monkeypatch):
    inner = ensemble.HistGradientBoostingRegressor(max_iter=4)
    model = make_pipeline(StandardScaler(), TransformedTargetRegressor(inner)).fit(X, AMOUNTS)
    change(monkeypatch, type(inner), "predict", lambda found: found + 1e-6)
    with pytest.raises(TypeError) as refusal:
        ev.accelerate(model)
    assert f"HistGradientBoostingRegressor (scikit-learn {sklearn.__version__})" in str(
        refusal.value
    )


def by_column():
    parts = (StandardScaler(), ["year", "price"]), (OneHotEncoder(), ["town"])
    return make_column_transformer(*parts)


def test_a_wrapper_around_a_pipeline_meets_rows_on_both_sides(monkeypatch):
    model = FixedThresholdClassifier(make_pipeline(by_column(), light()), threshold=0.4)
    model.fit(FRAME, FRAME_LABELS)
    higher = lambda self, X: (self.predict_proba(X)[:, 1] >= 0.5).astype(int)  # noqa: E731
    monkeypatch.setattr(FixedThresholdClassifier, "predict", higher)
    with pytest.raises(TypeError, match="FixedThresholdClassifier.*its predict differs"):
        ev.accelerate(model)


def test_a_list_of_trees_is_checked_against_their_own_code(monkeypatch):
    trees = [DecisionTreeClassifier(max_depth=d).fit(X, y) for d in (2, 3, 4)]
    assert "predict_proba of list of DecisionTreeClassifier" in repr(ev.accelerate(trees))
    change(monkeypatch, DecisionTreeClassifier, "predict", rows=np.negative)
    with pytest.raises(TypeError, match="list of DecisionTreeClassifier"):
        ev.accelerate(trees)


def test_a_step_that_differs_runs_its_own_code_for_ever(monkeypatch, tmp_path):
    model = make_pipeline(by_column(), forest()).fit(FRAME, FRAME_LABELS)
    swapped = {"Basel": "Chur", "Chur": "Basel"}  # Which our own questions cannot notice.
    change(
        monkeypatch,
        OneHotEncoder,
        "transform",
        rows=lambda rows: getattr(rows, "replace", lambda _: rows)(swapped),
    )
    with pytest.warns(UserWarning, match=r"own code.*\n- OneHotEncoder \(scikit-learn \d"):
        fast = ev.accelerate(model)
    assert "uncompiled: OneHotEncoder" in repr(fast)
    assert "the parts StandardScaler" in repr(fast)
    fast.save(tmp_path / "model.ev", allow_skops=True)
    for own in (fast, ev.load(tmp_path / "model.ev", allow_skops=True)):
        assert np.array_equal(own.predict_proba(FRAME), model.predict_proba(FRAME))


def test_a_pipeline_that_differs_is_refused(monkeypatch):
    model = make_pipeline(by_column(), forest()).fit(FRAME, FRAME_LABELS)
    old = model.predict
    monkeypatch.setattr(Pipeline, "predict", lambda self, X: old(X.assign(year=X["year"] + 1)))
    with pytest.raises(TypeError, match="this Pipeline"):
        ev.accelerate(model)


def test_with_a_budget_a_model_that_differs_keeps_its_own_code(monkeypatch):
    model = forest().fit(X, y)
    change(monkeypatch, type(model), "predict", lambda labels: 1 - labels)
    with pytest.warns(UserWarning, match="runs alone"):
        fast = ev.accelerate(model, max_disagreement=0.01, calibration=X + 0.1)
    assert np.array_equal(fast.predict(X), model.predict(X))


@pytest.fixture
def forgotten(monkeypatch):
    """Makes a name new to us, as if no tested release had had it."""

    def forget(kind, name):
        tested = _table()["sklearn"]
        monkeypatch.setitem(tested, "since", "0")
        known = {own for found, names in installed_names() if found is kind for own in names}
        monkeypatch.setitem(tested["classes"], kind.__name__, " ".join(known - {name}))

    return forget


def test_a_new_parameter_is_refused_unless_at_its_default(forgotten):
    forgotten(ensemble.RandomForestClassifier, "ccp_alpha")
    assert "verified" in repr(ev.accelerate(forest().fit(X, y)))
    with pytest.raises(TypeError, match="RandomForestClassifier's parameter ccp_alpha"):
        ev.accelerate(forest().set_params(ccp_alpha=0.01).fit(X, y))


def test_a_new_field_of_a_member_is_refused(forgotten):
    forgotten(DecisionTreeClassifier, "n_outputs_")
    with pytest.raises(TypeError, match="DecisionTreeClassifier's field n_outputs_"):
        ev.accelerate(forest().fit(X, y))


def test_a_step_with_a_new_parameter_runs_its_own_code(forgotten):
    forgotten(StandardScaler, "with_std")
    model = make_pipeline(StandardScaler(with_std=False), forest()).fit(X, y)
    with pytest.warns(UserWarning, match="parameter with_std"):
        assert "uncompiled: StandardScaler" in repr(ev.accelerate(model))


def test_a_users_own_attributes_are_no_novelty():
    model = forest().fit(X, y)
    model.trained_on_, model.metadata = "Monday", {"owner": "risk"}
    assert np.array_equal(ev.accelerate(model).predict(X), model.predict(X))


def test_the_installed_releases_have_nothing_that_is_untested():
    """If this fails, support what is new, and then run `tested_fields`."""
    from earlyvote.importers.verification.novelties import _tested_base

    assert TABLE.is_file()
    for kind, names in installed_names():
        if tested := _tested_base(object.__new__(kind)):  # Older releases are not in the table.
            assert names <= tested[1], kind
