import itertools
from functools import partial

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GroupKFold,
    KFold,
    ShuffleSplit,
    cross_val_predict,
)
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import earlyvote as ev
from earlyvote.training.cascades.thresholds import Trials
from tests.helpers import blobs, passed_checks

Cascade = ev.CascadeClassifier
ROWS, LABELS = blobs(1400, noise=0.02)
LABELS = np.array(["c", "a", "b"])[LABELS]
X, y, X_TEST, Y_TEST = ROWS[:700], LABELS[:700], ROWS[700:], LABELS[700:]
STAGES, COSTS = [GaussianNB(), LogisticRegression(), KNeighborsClassifier()], [1, 3, 50]


def follow(shares, thresholds, costs):
    """Take each row through the stages by hand. Return its stage, probabilities and cost."""
    results = []
    for row in np.swapaxes(shares, 0, 1):
        stage = next(s for s, level in enumerate([*thresholds, 0]) if row[s].max() >= level)
        cost = sum(
            c for c, level in zip(costs[: stage + 1], [*thresholds, 0], strict=False) if level <= 1
        )
        results.append((stage, row[stage], cost / costs[-1]))
    return map(np.array, zip(*results, strict=True))


@pytest.mark.parametrize(
    "cascade",
    [
        # Only the first stage refuses NaN, so a timing must not decide whether it runs.
        Cascade([LogisticRegression(), RandomForestClassifier(5, random_state=0)], costs=[1, 10]),
        Cascade([LogisticRegression(C=0.1), LogisticRegression()]),
    ],
    ids=["given costs", "timed costs"],
)
def test_check_estimator(cascade):
    assert passed_checks(cascade) > 45


@pytest.mark.parametrize("thresholds", [[0.95, 0.8], [np.inf, 0.9], [0, 1]])
def test_rows_go_to_the_first_stage_that_is_sure(thresholds):
    model = Cascade(STAGES, thresholds, COSTS).fit(X, y)
    stage, shares, cost = follow(
        [s.predict_proba(X_TEST) for s in model.stages_], thresholds, COSTS
    )
    decision = model.decide(X_TEST)
    assert_array_equal(decision.stage, stage)
    assert_array_equal(decision.labels, model.classes_[shares.argmax(axis=1)])
    assert_allclose(model.predict_proba(X_TEST), shares)
    assert decision.complexity_ratio == pytest.approx(cost.mean())


@pytest.mark.parametrize("options", [{}, {"alpha": 40}, {"max_accuracy_loss": 0.02}], ids=str)
def test_thresholds_come_from_out_of_fold_predictions(options):
    model = Cascade(STAGES, costs=COSTS, cv=KFold(3), **options).fit(X, y)
    unseen = [cross_val_predict(s, X, y, cv=KFold(3), method="predict_proba") for s in STAGES]

    def measure(thresholds):
        _, shares, cost = follow(unseen, thresholds, COSTS)
        return cost.mean(), np.mean(model.classes_[shares.argmax(axis=1)] != y)

    curve = model.curve_
    assert_allclose(
        list(map(measure, curve.threshold[::4])),
        np.c_[curve.complexity_ratio, curve.error_rate][::4],
    )
    ratio, error = measure(model.thresholds_)
    assert model.accuracy_loss_ == pytest.approx(error - measure([2, 2])[1])
    if "max_accuracy_loss" in options:
        assert (model.accuracy_loss_ <= 0.02, ratio < 0.7) == (True, True)
    else:
        assert ev.performance_index(ratio, error, model.alpha) == pytest.approx(
            curve.performance_index.max()
        )
    assert len(ev.TradeOffDisplay.from_estimator(model, ax=Figure().subplots()).lines_) == 3


@pytest.mark.parametrize("n_stages", [2, 3, 4])
@pytest.mark.parametrize("seed", range(3))
def test_the_joint_search_finds_the_brute_force_optimum(n_stages, seed):
    random = np.random.default_rng(seed)
    confidence = random.integers(5, 11, (n_stages - 1, 400)) / 10
    right = random.random((n_stages, 400)) < np.vstack([confidence, np.full(400, 0.97)])
    trials = Trials(confidence, right, 4.0 ** np.arange(n_stages))
    every = itertools.product([*np.arange(5, 11) / 10, np.inf], repeat=n_stages - 1)

    def best_indices(settings):
        points = [
            (ratio, 1 - right[-1].mean() + loss.estimate + 1e-12)
            for ratio, loss in map(trials.measure, settings)
        ]
        return [ev.performance_index(*np.array(points).T, alpha).max() for alpha in (1, 5, 20)]

    assert_allclose(best_indices(trials.frontier()), best_indices(every), atol=0.002)


def test_thresholds_and_stages_can_be_changed_after_the_fit():
    model = Cascade(STAGES, [0.95, 0.8], COSTS).fit(X, y)
    model.thresholds_[0] = 0
    assert_array_equal(model.predict(X_TEST), model.stages_[0].predict(X_TEST))
    model.stages_[0] = tree = DecisionTreeClassifier(max_depth=1).fit(X, y)
    assert_array_equal(model.predict(X_TEST), tree.predict(X_TEST))
    model.thresholds_ = np.full(2, np.inf)
    assert_array_equal(model.predict(X_TEST), model.stages_[2].predict(X_TEST))


def test_an_overfitted_first_stage_is_not_trusted():
    model = Cascade(
        [DecisionTreeClassifier(random_state=0), SVC()], costs=[1, 9], max_accuracy_loss=0.01
    )
    assert model.fit(X, y).thresholds_.tolist() == [np.inf]
    assert model.decide(X_TEST).complexity_ratio == 1
    assert not hasattr(model, "predict_proba")


def test_frozen_stages_are_judged_on_the_rows_given():
    cheap, costly = GaussianNB().fit(X[y != "b"], y[y != "b"]), KNeighborsClassifier().fit(X, y)
    model = Cascade([FrozenEstimator(cheap), FrozenEstimator(costly)], costs=[1, 9]).fit(
        X_TEST, Y_TEST
    )
    assert model.stages_[1].estimator is costly
    assert model.curve_.error_rate[model.curve_.best] == pytest.approx(
        1 - model.score(X_TEST, Y_TEST)
    )
    assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], model.predict(X))


def test_texts_measured_costs_and_rare_classes():
    texts = [" ".join(f"w{i}_{round(v)}".replace("-", "m") for i, v in enumerate(row)) for row in X]
    stages = [make_pipeline(CountVectorizer(), last) for last in (MultinomialNB(), SVC())]
    labels = np.array(["z", *y[1:]])
    model = Cascade(stages, n_jobs=1).fit(texts, labels)
    assert (model.costs_ > 0).all()
    assert model.score(texts, labels) > 0.7
    assert_array_equal(Cascade(stages).fit(texts, labels).thresholds_, model.thresholds_)


def test_one_stage_one_class_and_no_rows():
    assert_array_equal(
        Cascade([GaussianNB()]).fit(X, y).predict(X), GaussianNB().fit(X, y).predict(X)
    )
    model = Cascade([GaussianNB(), KNeighborsClassifier()]).fit(X, ["a"] * 700)
    assert set(model.predict(X)) == {"a"}
    assert model.predict(X[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("stages", "options", "error", "message"),
    [
        ([], {}, ValueError, "stages must"),
        ([SVC(), GaussianNB()], {}, TypeError, r"Stage 0 \(SVC\) has no predict_proba"),
        (
            [GaussianNB(), LinearRegression()],
            {},
            TypeError,
            "Stage 1.*not a scikit-learn classifier",
        ),
        ([FixedThresholdClassifier(GaussianNB()), SVC()], {}, TypeError, "threshold of its own"),
        ([("name", GaussianNB())], {}, TypeError, "Stage 0"),
        (STAGES, {"thresholds": [0.5]}, ValueError, "2 probabilities"),
        (STAGES, {"thresholds": [0.5, 90]}, ValueError, "2 probabilities"),
        (STAGES, {"thresholds": [1, 1], "max_accuracy_loss": 0}, ValueError, "one or the other"),
        (STAGES, {"costs": [1, 2]}, ValueError, "costs must be 3"),
        (STAGES, {"costs": [1, 2, 0]}, ValueError, "costs must be 3"),
        (STAGES, {"cv": 1}, ValueError, "cv must"),
        (STAGES, {"cv": ShuffleSplit(2)}, ValueError, "every row out"),
    ],
)
def test_bad_options(stages, options, error, message):
    with pytest.raises(error, match=message):
        Cascade(stages, **options).fit(X, y)


def test_a_search_reaches_the_stages_and_groups_reach_the_folds():
    model = Cascade([GaussianNB(), KNeighborsClassifier()], costs=[1, 9], cv=GroupKFold(3))
    model = clone(model).set_params(stages__1__n_neighbors=3).fit(X, y, groups=np.arange(700) % 7)
    assert model.get_params()["stages__1__n_neighbors"] == model.stages_[1].n_neighbors == 3
    with pytest.raises(ValueError, match="stages__0__C"):
        model.set_params(stages__5__C=1)


def test_labels_that_no_frozen_stage_knows_warn():
    with pytest.warns(UserWarning, match=r"No stage knows the labels \['z'\]"):
        Cascade([FrozenEstimator(GaussianNB().fit(X, y))]).fit(X, np.where(y == "a", "z", y))


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_a_booster_gets_its_categories_from_any_frame(library):
    pl, module = pytest.importorskip("polars"), pytest.importorskip(library)
    if library == "lightgbm":
        booster = partial(module.LGBMClassifier, verbose=-1, min_data_per_group=5)
    else:
        booster = partial(module.XGBClassifier, enable_categorical=True)
    random = np.random.default_rng(0)
    table = pl.DataFrame({"x": random.normal(size=200), "c": random.choice([*"cab"], 200)})
    frame = table.to_pandas().astype({"c": "category"})
    labels = (frame["x"] + 2 * (frame["c"] == "b") > random.normal(1, size=200)).to_numpy(int)
    stages = [booster(n_estimators=n, learning_rate=0.3, n_jobs=1) for n in (3, 9)]
    cascade = ev.CascadeClassifier(stages, [0.7], [1, 3]).fit(frame, labels)
    assert set(cascade.decide(frame).stage) == {0, 1}
    for rows in (table, table.cast({"c": pl.Categorical}), table.to_arrow()):
        assert_array_equal(cascade.predict_proba(rows), cascade.predict_proba(frame))
        assert_array_equal(cascade.predict(rows), cascade.predict(frame))


def test_a_cascade_with_a_free_stage_can_be_saved(tmp_path):
    stages = [DecisionTreeClassifier(max_depth=depth, random_state=0) for depth in (2, 6)]
    model = Cascade(stages, [0.8], costs=[0, 1]).fit(X, y)
    model.save(tmp_path / "free.ev")
    loaded = ev.load(tmp_path / "free.ev")
    assert_array_equal(loaded.costs_, [0, 1])
    assert_array_equal(loaded.predict(X_TEST), model.predict(X_TEST))
