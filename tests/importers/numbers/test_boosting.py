"""XGBoost's and LightGBM's regressors and rankers, and offsets for any boosted model."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import earlyvote as ev
from tests.helpers import engine_of
from tests.importers.numbers.support import GAPPY, X, Y, assert_same, check, y

XGB, LGB = {"n_estimators": 8, "n_jobs": 1}, {"n_estimators": 8, "n_jobs": 1, "verbose": -1}
SHARES, GRADES, QUERIES = y / y.max(), (y * 2).astype(int).clip(0, 4), np.arange(len(y)) // 50
OFFSETS = np.log(np.random.default_rng(0).uniform(0.1, 2, len(y)))


def raw_scores(fast, rows):
    return engine_of(fast).scores(rows, 1).squeeze()


@pytest.mark.parametrize(
    ("options", "target"),
    [
        *(
            ({"objective": f"reg:{name}"}, y)
            for name in ("squarederror", "squaredlogerror", "pseudohubererror", "absoluteerror")
        ),
        *(
            ({"objective": o}, y)
            for o in ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox")
        ),
        *(
            ({"objective": o}, SHARES)
            for o in ("reg:logistic", "binary:logistic", "binary:logitraw")
        ),
        ({"objective": "binary:hinge"}, y > 1.5),
        *(({"objective": o, "num_class": 5}, GRADES) for o in ("multi:softprob", "multi:softmax")),
        ({"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.5, 0.9]}, y),
        ({}, Y),
        ({"multi_strategy": "multi_output_tree"}, Y),
        ({"multi_strategy": "multi_output_tree", "grow_policy": "lossguide", "max_leaves": 9}, Y),
        ({"num_parallel_tree": 3, "subsample": 0.5}, Y),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_xgboosts_regressors(options, target):
    model = xgb.XGBRegressor(**XGB, **options).fit(GAPPY, target)
    fast = check(model, GAPPY, ulps=2)
    margins = model.predict(GAPPY, output_margin=True)
    assert_array_equal(raw_scores(fast, GAPPY), margins)
    offsets = np.resize(OFFSETS, margins.shape)
    for rows in (slice(None), slice(1)):
        given = {"X": GAPPY[rows], "base_margin": offsets[rows]}
        assert_same(fast.predict(**given), model.predict(**given), ulps=2)


@pytest.mark.filterwarnings("ignore:(?s).*deprecated")
def test_dart_takes_an_offset_once_or_refuses_it():
    model = xgb.XGBRegressor(**XGB, booster="dart", rate_drop=0.3, objective="count:poisson")
    fast = check(model.fit(X, y), ulps=2)
    if xgb.__version__.startswith(("3.1.", "3.2.")):
        with pytest.raises(ValueError, match=r"With dart.*get_booster\(\)"):
            fast.predict(X, base_margin=OFFSETS)
    else:
        assert_same(fast.predict(X, base_margin=OFFSETS), model.predict(X, base_margin=OFFSETS), 2)
    found = ev.accelerate(booster := model.get_booster()).predict(X, base_margin=OFFSETS)
    assert_same(found, booster.predict(xgb.DMatrix(X, base_margin=OFFSETS)), ulps=8)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_a_survival_booster_and_its_file(suffix, tmp_path):
    data = xgb.DMatrix(X, label_lower_bound=y, label_upper_bound=np.where(y > 2, np.inf, y))
    booster = xgb.train({"objective": "survival:aft", "nthread": 1}, data, 8)
    booster.save_model(path := tmp_path / f"model.{suffix}")
    for original in (booster, path):
        fast = ev.accelerate(original)
        assert_same(fast.predict(X), booster.predict(data), ulps=2)
        assert fast.audit(X, original=original).misread_rows == ()


@pytest.mark.parametrize(
    ("kind", "options", "target"),
    [
        (xgb.XGBRegressor, {}, y),
        (xgb.XGBRegressor, {"multi_strategy": "multi_output_tree"}, Y),
        (xgb.XGBRegressor, {"objective": "reg:logistic"}, SHARES),
        (xgb.XGBRegressor, {"objective": "multi:softmax", "num_class": 5}, GRADES),
        (xgb.XGBClassifier, {}, Y > 1),
    ],
    ids=["plain", "vectors", "shares", "grades", "flags"],
)
def test_a_wrappers_file_answers_as_the_wrapper_does(kind, options, target, tmp_path):
    model = kind(**XGB, **options, early_stopping_rounds=1)
    model.fit(X, target, eval_set=[(X, target[::-1])], verbose=False)
    model.save_model(path := tmp_path / "model.json")
    fast = ev.accelerate(path)
    assert fast.rule_.n_members == model.best_iteration + 1 < 8
    assert_same(fast.predict(X), model.predict(X), ulps=2)
    assert hasattr(fast, "predict_proba") == hasattr(model, "predict_proba")
    assert fast.audit(X, original=path).misread_rows == ()


@pytest.mark.parametrize("objective", ["count:poisson", "reg:gamma", "reg:tweedie", "survival:cox"])
def test_a_tiny_base_score_before_a_logarithm(objective):
    check(xgb.XGBRegressor(**XGB, objective=objective, base_score=1e-9).fit(X, y), ulps=2)


def test_an_objective_with_a_new_link_is_refused_by_name():
    pytest.importorskip("xgboost", "3.5")
    model = xgb.XGBRegressor(**XGB, objective="reg:squaredlog1perror").fit(X, y)
    with pytest.raises(ValueError, match="'reg:squaredlog1perror' is not one that earlyvote knows"):
        ev.accelerate(model)


def test_counts_that_are_all_zero():
    check(xgb.XGBRegressor(**XGB, objective="count:poisson").fit(X, 0 * y))


@pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")
def test_lightgbms_own_early_stop_acts_on_rankers_and_not_on_regressors(tmp_path):
    options = {"pred_early_stop": True, "pred_early_stop_freq": 1, "pred_early_stop_margin": 0.01}
    model = lgb.LGBMRegressor(**LGB | {"learning_rate": 1}, **options)
    model.fit(X, y, eval_set=[(X, y[::-1])], callbacks=[lgb.early_stopping(2, verbose=False)])
    model.booster_.save_model(path := tmp_path / "model.txt")
    assert check(model).rule_.n_members == model.best_iteration_ < 8
    assert_same(ev.accelerate(path).predict(X), model.predict(X))
    with pytest.raises(ValueError, match="LGBMRanker has pred_early_stop on"):
        ev.accelerate(lgb.LGBMRanker(**LGB, **options).fit(X, GRADES, group=np.bincount(QUERIES)))


@pytest.mark.parametrize("objective", ["rank:ndcg", "rank:pairwise", "rank:map"])
def test_xgboosts_rankers(objective):
    model = xgb.XGBRanker(**XGB, objective=objective).fit(X, GRADES > 2, qid=QUERIES)
    assert "ranker" in repr(check(model))


def test_xgboosts_ranker_leaves_out_a_column_of_queries():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    frame.insert(2, "qid", QUERIES)
    model = xgb.XGBRanker(**XGB).fit(frame, GRADES)
    fast = check(model, frame)
    check(model, frame.drop(columns="qid"))
    assert_same(fast.predict(frame.iloc[7].to_dict()), model.predict(frame[7:8]))


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_xgboosts_classifiers_with_several_labels_or_vector_leaves(strategy):
    check(xgb.XGBClassifier(**XGB, multi_strategy=strategy).fit(X, Y > 1), ulps=2)
    check(xgb.XGBClassifier(**XGB, multi_strategy=strategy).fit(X, GRADES), ulps=4)


@pytest.mark.parametrize(
    "options",
    [
        *({"objective": o} for o in ("l2", "l1", "huber", "fair", "quantile", "mape")),
        *({"objective": o} for o in ("poisson", "gamma", "tweedie")),
        *({"objective": o} for o in ("cross_entropy", "cross_entropy_lambda")),
        {"objective": lambda truth, guess: (guess - truth, np.ones(len(truth)))},
        {"reg_sqrt": True},
        {"objective": "poisson", "boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1},
        {"linear_tree": True},
        {"linear_tree": True, "objective": "poisson"},
    ],
    ids=lambda options: " ".join(v if isinstance(v, str) else k for k, v in options.items()),
)
def test_lightgbms_regressors(options):
    model = lgb.LGBMRegressor(**LGB, **options).fit(GAPPY, SHARES)
    fast = check(model, GAPPY, ulps=2)
    for rows in (GAPPY, GAPPY.astype(np.float32), csr_matrix(GAPPY * [0, 1, 1, 1, 1, 1])):
        assert_array_equal(raw_scores(fast, rows), model.predict(rows, raw_score=True))


@pytest.mark.parametrize("objective", ["lambdarank", "rank_xendcg"])
def test_lightgbms_rankers_and_their_files(objective, tmp_path):
    model = lgb.LGBMRanker(**LGB, objective=objective).fit(X, GRADES, group=np.bincount(QUERIES))
    assert "ranker" in repr(check(model))
    model.booster_.save_model(path := tmp_path / "model.txt")
    assert_same(ev.accelerate(path).predict(X), model.predict(X))
    assert ev.accelerate(path).audit(X, original=path).misread_rows == ()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("labels", [y > 1.5, GRADES], ids=["two", "five"])
def test_a_classifier_of_linear_trees_asks_every_member(labels):
    model = make_pipeline(StandardScaler(), lgb.LGBMClassifier(**LGB, linear_tree=True))
    fast = check(model.fit(GAPPY, labels), GAPPY, ulps=4)
    assert set(fast.decide(GAPPY).n_members) == {8}
    with pytest.warns(UserWarning, match="cannot stop early.*max_disagreement has no effect"):
        ev.accelerate(model, max_disagreement=0.01, calibration=GAPPY)


def test_an_offset_is_added_to_other_libraries_margins():
    model = lgb.LGBMRegressor(**LGB, objective="tweedie").fit(X, y, init_score=OFFSETS)
    found = ev.accelerate(model).predict(X, base_margin=pd.Series(OFFSETS))
    assert_same(found, np.exp(model.predict(X, raw_score=True) + OFFSETS), ulps=2)
    model = make_pipeline(StandardScaler(), HistGradientBoostingRegressor("poisson", max_iter=5))
    found = ev.accelerate(model.fit(X, y)).predict(X, base_margin=OFFSETS.tolist())
    assert_allclose(found, model.predict(X) * np.exp(OFFSETS), rtol=1e-14)


def test_a_classifiers_labels_and_probabilities_take_the_offset():
    model = xgb.XGBClassifier(**XGB).fit(X, y > 1.5)
    fast = ev.accelerate(model)
    for method in ("predict", "predict_proba"):
        ours, theirs = (getattr(m, method)(X, base_margin=3 * OFFSETS) for m in (fast, model))
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (OFFSETS[1:], r"the shape \(1500,\); got \(1499,\)"),
        (np.where(np.arange(len(y)) == 9, np.nan, 0), "missing in row 9"),
        (["a"] * len(y), "must hold numbers"),
    ],
)
def test_bad_offsets_are_refused(offsets, message):
    with pytest.raises(ValueError, match=message):
        ev.accelerate(xgb.XGBRegressor(**XGB).fit(X, y)).predict(X, base_margin=offsets)


def test_a_forest_takes_no_offset():
    with pytest.raises(ValueError, match="base_margin is for boosted trees.*'forest'"):
        ev.accelerate(RandomForestRegressor(2).fit(X, y)).predict(X, base_margin=OFFSETS)
