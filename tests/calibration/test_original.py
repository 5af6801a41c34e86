"""``audit(X, original=...)``. Each kind is audited against itself, and against another model."""

import sys

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev

RANDOM = np.random.default_rng(0)
TRAIN, X = 3 * RANDOM.normal(size=(2, 300, 4)) + 1
NOISE = RANDOM.normal(size=300)
Y, OTHER_Y = (TRAIN[:, 0] + 3 * NOISE > 0).astype(int), (TRAIN[:, 1] > 0).astype(int)
WORDS = np.array(["no", "yes"])


def forest(n_trees=15):
    return RandomForestClassifier(n_trees, random_state=0)


def xgboost(y, **settings):
    return xgb.train({"objective": "binary:logistic", **settings}, xgb.DMatrix(TRAIN, y), 4)


def lightgbm(y):
    return lgb.train({"objective": "binary", "verbose": -1}, lgb.Dataset(TRAIN, y), 9)


def members(y, make):
    return [make(seed).fit(TRAIN[seed::5], y[seed::5]) for seed in range(5)]


def tree(seed):
    return DecisionTreeClassifier(max_depth=2, random_state=seed)


def network(seed):
    return MLPClassifier([3], solver="lbfgs", max_iter=20, random_state=seed)


def modules(y):
    torch = pytest.importorskip("torch")
    torch.manual_seed(int(y.sum()))
    return torch.nn.ModuleList(torch.nn.Linear(4, 2).double() for _ in range(5))


def saved(booster, path):
    booster.save_model(path)
    return path


def fitted(model):
    return lambda y, _: model().fit(TRAIN, WORDS[y])


RELABELLED, LOW = {"classes": [1, 0]}, {"decision_threshold": 0.35}
KINDS = {
    "forest": (fitted(forest), {}),
    "threshold": (fitted(forest), LOW),
    "wrapper": (fitted(lambda: FixedThresholdClassifier(forest(), threshold=0.3)), {}),
    "in place": (fitted(lambda: make_pipeline(StandardScaler(copy=False), forest())), {}),
    "search": (fitted(lambda: GridSearchCV(forest(5), {"max_depth": [2]}, cv=2)), LOW),
    "voting": (fitted(lambda: VotingClassifier([("a", tree(0)), ("b", forest(3))])), {}),
    "XGBClassifier": (lambda y, _: xgb.XGBClassifier(n_estimators=4).fit(TRAIN, y), LOW),
    "XGBoost": (lambda y, _: xgboost(y), RELABELLED),
    "softmax": (lambda y, _: xgboost(y, objective="multi:softmax", num_class=2), LOW),
    "LightGBM": (lambda y, _: lightgbm(y), LOW),
    "XGBoost file": (lambda y, path: saved(xgboost(y), f"{path}.ubj"), LOW | RELABELLED),
    "LightGBM file": (lambda y, path: saved(lightgbm(y), path), {"classes": WORDS}),
    "hard trees": (lambda y, _: members(y, tree), {}),
    "soft trees": (lambda y, _: members(y, tree), {"voting": "soft", **LOW}),
    "soft networks": (lambda y, _: members(y, network), {"voting": "soft"}),
    "weights": (lambda y, _: members(y, tree), {"weights": [9, 1, 1, 1, 1]}),
    "modules": (lambda y, _: modules(y), {"classes": WORDS}),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_the_rows_that_differ_are_found(kind, tmp_path):
    (make, options), before = KINDS[kind], TRAIN.copy()
    model = make(Y, tmp_path / "one")
    TRAIN[:] = before
    other = make(OTHER_Y, tmp_path / "other")
    TRAIN[:] = before
    fast, fast_other = (ev.accelerate(m, confidence=1.0, **options) for m in (model, other))
    same = fast.audit(X.copy(), original=model)
    assert (same.disagreement, same.misread_rows, same.n_rows) == (0, (), 300)
    differing = np.flatnonzero(fast.predict(X.copy()) != fast_other.predict(X.copy()))
    audit = fast.audit(X.copy(), original=other)
    assert audit.misread_rows == tuple(differing) != ()
    assert audit.disagreement == len(differing) / 300


def test_stopping_early_is_told_from_misreading():
    model = ev.EarlyVoteClassifier(forest(51), confidence=0.6).fit(TRAIN, Y)
    audit = model.audit(X, original=model.estimator_)
    assert audit.disagreement == np.mean(model.predict(X) != model.estimator_.predict(X)) > 0
    assert (audit.misread_rows, model.audit(X, 50, 1).misread_rows) == ((), None)


@pytest.mark.parametrize("container", [np.array, np.ndarray.tolist, sparse.coo_matrix])
def test_a_samples_rows_are_named_by_their_places_in_X(container):
    model, other = forest().fit(TRAIN, Y), forest().fit(TRAIN, OTHER_Y)
    differing = set(np.flatnonzero(model.predict(X) != other.predict(X)).tolist())
    fast = ev.accelerate(model)
    assert set(fast.audit(container(X), original=other).misread_rows) == differing
    sample = fast.audit(container(X), 100, original=other)
    assert sample.n_rows == 100
    assert set() < set(sample.misread_rows) < differing


def test_a_relabelled_file_beside_its_wrapper(tmp_path):
    model = xgb.XGBClassifier(n_estimators=3).fit(TRAIN, Y)
    fast = ev.accelerate(saved(model, tmp_path / "model.json"), classes=WORDS)
    audit = fast.audit(X, original=model)
    assert (audit.misread_rows, set(audit.by_class)) == ((), {"no", "yes"})


def test_what_cannot_be_compared_says_why(tmp_path, monkeypatch):
    fast = ev.accelerate(path := saved(lightgbm(Y), tmp_path / "model.txt"))
    three = xgboost(Y + OTHER_Y, objective="multi:softprob", num_class=3)
    named = LogisticRegression().fit(pd.DataFrame(TRAIN[:, :2]), Y)
    for original, error, message in [
        (3, TypeError, "got a int"),
        (members(Y, tree), ValueError, "list of 5"),
        (three, ValueError, "3 classes"),
        (forest().fit(TRAIN, WORDS[Y]), ValueError, "label '(no|yes)'"),
        (named, ValueError, "Cannot compare with the original: X has 4 features"),
    ]:
        with pytest.raises(error, match=message):
            fast.audit(X, original=original)
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(ImportError, match="needs LightGBM itself"):
        fast.audit(X, original=path)


def test_a_report_says_first_that_the_original_differs(tmp_path):
    model, other = forest().fit(TRAIN, Y), forest().fit(TRAIN, OTHER_Y)
    fast, n_differing = ev.accelerate(model), np.sum(model.predict(X) != other.predict(X))
    assert ev.Report(fast, X).to_dict()["n_misread"] is None
    assert ev.Report(fast, X, original=model).to_dict()["n_misread"] == 0
    report = ev.Report(fast, X, original=other)
    assert (report.to_dict()["n_misread"], report.to_dict()["verdict"]) == (n_differing, "change")
    assert report.recommendation.startswith("Do not use this model: it differs from the original.")
    report.save(tmp_path / "page.html")
    assert f"label on {300 - n_differing} of 300 rows" in (tmp_path / "page.html").read_text()


def test_a_report_takes_an_estimators_own_original():
    model = ev.EarlyVoteClassifier(forest()).fit(TRAIN, Y)
    assert ev.Report(model, X).to_dict()["n_misread"] == 0
    model.estimator_ = forest().fit(TRAIN, OTHER_Y)
    assert ev.Report(model, X).to_dict()["n_misread"] > 0
    model.estimator_ = forest().fit(TRAIN[:, :2], Y)
    plain = ev.Report(model, X).to_dict()
    assert (plain["n_misread"], "original refused" in plain["notes"][0]) == (None, True)
    cascade = ev.TwoStageKNNClassifier(3, None).fit(TRAIN, Y)
    with pytest.raises(TypeError, match="A cascade has none"):
        ev.Report(cascade, X, original=model)
