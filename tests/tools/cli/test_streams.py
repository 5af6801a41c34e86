import json

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import earlyvote as ev


def test_a_file_is_labelled_in_one_pass_within_the_budget(run):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(3900, 3)).round(3), columns=list("abc"))
    forest = RandomForestClassifier(15, random_state=0).fit(X[:300], X[:300].sum(axis=1) > 0)
    (fast := ev.accelerate(forest)).save("model.ev")
    ev.online(fast, max_disagreement=0.05).save("live.ev")
    X.to_csv("rows.csv", index=False)

    done = run("predict model.ev rows.csv --max-disagreement 0.05 -o first.csv --json")
    status, labels = json.loads(done.out)["status"], pd.read_csv("first.csv")["prediction"]
    assert status["n_rows"] == 3900
    assert status["early_share"] > 0.1
    assert 0 < np.mean(labels != forest.predict(X)) <= status["bound"] <= 0.05

    assert run("predict live.ev rows.csv -o second.csv").code == 0
    assert pd.read_csv("second.csv")["prediction"].equals(labels)
    assert run("info live.ev").code == 0
    assert "--top-k" in run("predict model.ev rows.csv --max-disagreement 0.05 --top-k 3").err


def test_a_regressor_is_refused_in_terms_of_options(run):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=list("ab"))
    ev.accelerate(RandomForestRegressor(2, random_state=0).fit(X, X["a"])).save("model.ev")
    X.to_csv("rows.csv", index=False)
    done = run("predict model.ev rows.csv --max-disagreement 0.05")
    assert done.code == 1
    assert "pass --bands." in done.err
