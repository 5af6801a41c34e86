"""One small model of each kind that can be stored, and its answers, through the public API alone.

To keep what a release writes, run this with that release installed, and never again for it:
``python -m tests.storage.releases.models tests/fixtures/release-COMMIT``.
"""

import contextlib
import json
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import earlyvote as ev

N_TRAINING = 150


def numbers(n_classes):
    """Rows from whole-number arithmetic, so that no library's generator can change them."""
    X = (np.arange(1, 601)[:, None] ** 2 * [3, 7, 11, 19, 29, 43] % 1009) / 100 - 5
    return X, np.digitize(X[:, 0] + X[:, 1] + X[:, 2] / 2, [0] if n_classes == 2 else [-2, 2])


def table():
    X, y = numbers(3)
    frame = pd.DataFrame(
        {
            "size": np.where(X[:, 5] > 4.5, np.nan, X[:, 0]),
            "weight": X[:, 1],
            "shape": pd.Categorical(np.take(["flat", "round"], X[:, 3] > 0)),
            "colour": pd.Categorical(
                np.take(["red", "blue", "green"], (y + X[:, 4]).astype(int) % 3)
            ),
        }
    )
    return frame, (y + (frame["colour"] == "red")).to_numpy() % 3


def texts():
    frame, y = table()
    return [f"A {row.shape} {row.colour} thing" for row in frame.itertuples()], y


def sentences():
    X, y = numbers(3)
    words = np.take(["tiny", "small", "fair", "big", "huge"], (X[:, :4] + 5).astype(int) // 2 % 5)
    return [f"A {a} Café, a {b}-ish cup and {c}er {d} plates!" for a, b, c, d in words], y


ROWS = {"two": lambda: numbers(2), "three": lambda: numbers(3), "table": table, "texts": texts}
ROWS["sentences"] = sentences


def make_models():
    """Yield each model with its name and the name of its rows."""
    import torch
    from lightgbm import LGBMClassifier
    from sklearn import ensemble, preprocessing
    from sklearn.base import clone
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.compose import make_column_transformer
    from sklearn.decomposition import IncrementalPCA
    from sklearn.impute import MissingIndicator, SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import GaussianNB
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.tree import DecisionTreeClassifier
    from xgboost import XGBClassifier

    def forest(n_trees=9, **options):
        return ensemble.RandomForestClassifier(n_trees, random_state=0, **options)

    def lightgbm(**options):
        return LGBMClassifier(n_estimators=8, min_data_per_group=5, verbose=-1, n_jobs=1, **options)

    def xgboost(**options):
        return XGBClassifier(n_estimators=4, enable_categorical=True, n_jobs=1, **options)

    by_column = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), preprocessing.StandardScaler()), [0, 1]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["colour"]),
        (preprocessing.OrdinalEncoder(), ["shape"]),
    )
    network = MLPClassifier([5], solver="lbfgs", max_iter=20)
    voters = [("bayes", GaussianNB()), ("linear", LogisticRegression()), ("forest", forest(3))]
    tree = DecisionTreeClassifier(max_depth=2, random_state=0)
    edges = preprocessing.KBinsDiscretizer(3, strategy="uniform")
    union = make_union(edges, preprocessing.PowerTransformer(), MissingIndicator(features="all"))
    later_steps = make_pipeline(preprocessing.FunctionTransformer(np.tanh), union, forest())
    soft = [("forest", forest(3)), ("lightgbm", lightgbm())]
    budget = {"max_disagreement": 0.05}
    accelerated = {
        "forest": ("three", forest(15), {"check_every": 1, "confidence": 0.9}),
        "soft-forest": ("two", forest(15, max_depth=3), {"decision_threshold": 0.3}),
        "calibrated-forest": ("two", forest(21), budget),
        "xgboost": ("table", xgboost(), {}),
        "binary-xgboost": ("two", xgboost(missing=-4.97), {"decision_threshold": 0.4}),
        "lightgbm": ("table", lightgbm(), {}),
        "calibrated-lightgbm": ("two", lightgbm(zero_as_missing=True), budget),
        "histogram": ("table", ensemble.HistGradientBoostingClassifier(max_iter=4), {}),
        "gradient": ("two", ensemble.GradientBoostingClassifier(n_estimators=5), {}),
        "adaboost": ("three", ensemble.AdaBoostClassifier(n_estimators=6), {}),
        "pipeline": ("table", make_pipeline(by_column, forest()), {}),
        "other-pipeline": ("three", make_pipeline(IncrementalPCA(3), forest()), {}),
        "networks": ("three", ensemble.BaggingClassifier(network, 5, random_state=0), {}),
        "bagging": ("three", ensemble.BaggingClassifier(GaussianNB(), 9, max_features=4), {}),
        "voting": ("three", ensemble.VotingClassifier(voters, weights=[1, 2, 2]), {}),
        "later-steps": ("three", later_steps, {}),
        "soft-voting": ("three", ensemble.VotingClassifier(soft, voting="soft"), {}),
        "folds": ("table", CalibratedClassifierCV(make_pipeline(by_column, forest(3)), cv=2), {}),
    }
    for name, (rows, model, options) in accelerated.items():
        X, y = ROWS[rows]()
        extra = {"calibration": X[N_TRAINING:]} if options is budget else {}
        yield (
            name,
            rows,
            ev.accelerate(model.fit(X[:N_TRAINING], y[:N_TRAINING]), **options, **extra),
        )

    torch.manual_seed(0)
    yield (
        "torch",
        "three",
        ev.accelerate([torch.nn.Linear(6, 3) for _ in range(5)], classes=[0, 1, 2]),
    )

    knn = ev.TwoStageKNNClassifier(3, ev.Relief(2), threshold=1.0)
    fitted = {
        "estimator": ("three", ev.EarlyVoteClassifier(forest())),
        "knn": ("table", knn),
        "searched-knn": ("three", ev.TwoStageKNNClassifier(3, "auto")),
        "cascade": ("three", ev.CascadeClassifier([tree, forest(5), knn], [0.9, 0.9], [1, 5, 50])),
        "searched-cascade": ("three", ev.CascadeClassifier([tree, forest(5)], costs=[1, 5])),
        "relief": ("table", ev.Relief(2)),
        "info-fuzzy-network": ("table", ev.InfoFuzzyNetwork()),
        "ifn-relief": ("table", ev.IFNRelief()),
    }
    for name, (rows, model) in fitted.items():
        X, y = ROWS[rows]()
        yield name, rows, clone(model).fit(X[:N_TRAINING], y[:N_TRAINING])
    yield from make_later_models()
    yield from make_models_of_more_steps()
    yield from make_text_and_online_models()


def make_later_models():
    """The kinds that came with format version 3."""
    from catboost import CatBoostClassifier
    from lightgbm import LGBMRegressor
    from sklearn import ensemble
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC
    from xgboost import XGBClassifier, XGBRegressor

    X, y = numbers(3)
    amounts, flags = np.abs(X[:, 0] + X[:, 1] / 2), (X[:, :3] > 0).astype(int)
    forest = ensemble.RandomForestRegressor(8, max_depth=3, random_state=0)
    boosted = XGBRegressor(n_estimators=16, max_depth=2, objective="count:poisson", n_jobs=1)
    linear = LGBMRegressor(n_estimators=3, linear_tree=True, verbose=-1, n_jobs=1)
    budget = {"max_disagreement": 0.1, "calibration": X[N_TRAINING:]}
    in_groups = {"top_k": 2, "calibration_groups": np.arange(450) // 10}
    by_name = {
        "regressor": (forest, np.c_[amounts, y], {}),
        "linear-trees": (linear, amounts, {}),
        "isolation": (ensemble.IsolationForest(n_estimators=4, max_samples=16), y, {}),
        "target": (
            TransformedTargetRegressor(boosted, transformer=StandardScaler(with_mean=False)),
            amounts,
            {},
        ),
        "mean": (
            ensemble.VotingRegressor([("a", forest), ("b", boosted)], weights=[1, 2]),
            amounts,
            {},
        ),
        "outputs": (ensemble.RandomForestClassifier(2, max_depth=2), flags, {}),
        "flags": (XGBClassifier(n_estimators=2, max_depth=2, n_jobs=1), flags, {}),
        "one-vs-rest": (OneVsRestClassifier(XGBClassifier(n_estimators=2, n_jobs=1)), y, {}),
        "bands": (boosted, amounts, {"bands": [2, 4], **budget}),
        "best-of-groups": (boosted, amounts, in_groups | budget),
        "best-share": (forest, amounts, {"top_k": 0.1, "largest": False, **budget}),
        "neighbours": (KNeighborsClassifier(weights="distance"), y, {}),
        "learned": (SVC(), y, {"cost": 100, "max_queries": 3000, **budget}),
        "costly": (
            ensemble.RandomForestClassifier(3),
            y,
            {"costly_columns": [5], "cost": 5, **budget},
        ),
    }
    for name, (model, target, options) in by_name.items():
        model.fit(X[:N_TRAINING], target[:N_TRAINING])
        yield name, "three", ev.accelerate(model, **options)
    yield "regressor-estimator", "three", ev.EarlyVoteRegressor(forest).fit(X, amounts)
    frame, y = table()
    options = {"cat_features": ["shape", "colour"], "allow_writing_files": False, "verbose": 0}
    yield (
        "catboost",
        "table",
        ev.accelerate(CatBoostClassifier(6, depth=3, **options).fit(frame, y)),
    )


def with_ratio(X):
    is_red = X["colour"] == "red"
    return X[["size"]].fillna(0).assign(ratio=np.tanh(X["size"] / X["weight"]), is_red=is_red)


def make_models_of_more_steps():
    """The kinds that came with format version 5."""
    from sklearn import decomposition, ensemble, preprocessing
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    numeric = make_union(
        preprocessing.PolynomialFeatures(),
        preprocessing.QuantileTransformer(n_quantiles=9),
        preprocessing.Binarizer(),
        preprocessing.Normalizer(),
        decomposition.PCA(3),
    )
    forest = ensemble.RandomForestClassifier(3, max_depth=4, random_state=0)
    by_name = {
        "traced": ("table", preprocessing.FunctionTransformer(with_ratio), forest),
        "numeric-steps": ("three", numeric, LogisticRegression()),
        "text": ("texts", TfidfVectorizer(), LogisticRegression()),
    }
    for name, (rows, step, last) in by_name.items():
        X, y = (part[:N_TRAINING] for part in ROWS[rows]())
        yield name, rows, ev.accelerate(make_pipeline(step, last).fit(X, y), example=X)


def make_text_and_online_models():
    """More kinds that came with format version 5."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    texts = sentences()[0]
    model = make_pipeline(CountVectorizer(ngram_range=(2, 2)), MultinomialNB())
    model.fit(texts, [len(text.split()[1]) for text in texts])
    with tempfile.TemporaryDirectory() as folder:
        tokens = ["a", "tiny", "small", "fair", "big", "hug", "##e", "##er", "cafe", "!"]
        write_embedding(Path(folder), tokens, numbers(2)[0][: len(tokens)])
        options = {"calibration": texts, "embedding": folder, "cost": 1000}
        yield "text-stage", "sentences", ev.accelerate(model, max_disagreement=0.05, **options)

    X, y = numbers(2)
    forest = RandomForestClassifier(21, random_state=0).fit(X[:N_TRAINING], y[:N_TRAINING])
    live = ev.online(forest, max_disagreement=0.05, random_state=0)
    for _ in range(4):
        live.predict(X)
    yield "online", "two", pickle.loads(pickle.dumps(live))  # A stored one has a new account.


def write_embedding(folder, tokens, vectors):
    """Write a static embedding in Model2Vec's layout."""
    data = np.asarray(vectors, "<f4").tobytes()
    entry = {"dtype": "F32", "shape": np.shape(vectors), "data_offsets": [0, len(data)]}
    header = json.dumps({"embeddings": entry}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    vocabulary = {token: row for row, token in enumerate(tokens)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))


def answers_of(model, rows):
    """Give all that a model says about 60 rows that it has not seen, as plain values."""
    X, answers = ROWS[rows]()[0][-60:], {}
    if hasattr(model, "decide"):
        with contextlib.suppress(TypeError):  # Numbers have no vote to tell of.
            answers |= vars(model.decide(X))
    if getattr(getattr(model, "rule_", None), "top_k", None):
        best = model.top_k(X, groups=np.arange(60) // 10 if model.rule_.top_k == 2 else None)
        answers |= {f"best {name}": value for name, value in vars(best).items()}
    for method in ("predict", "predict_proba", "decision_function", "score_samples"):
        if hasattr(model, method):
            answers[method] = getattr(model, method)(X)
    for name in ("selected_features_", "feature_importances_", "thresholds_"):
        if getattr(model, name, None) is not None:
            answers[name] = getattr(model, name)
    if hasattr(model, "rule_"):
        answers["rule_"] = repr(model.rule_)
    return {name: np.asarray(value).tolist() for name, value in answers.items()}


def make_results():
    """What methods give back, which users may have pickled too."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    X, y = numbers(3)
    fast = ev.accelerate(
        RandomForestClassifier(9, random_state=0).fit(X[:150], y[:150]), confidence=0.99
    )
    knn = ev.TwoStageKNNClassifier(3, ev.Relief(2), threshold=1.0).fit(X[:150], y[:150])
    return {
        "decision": fast.decide(X[:5]),
        "rule": fast.rule_,
        "audit": fast.audit(X),
        "cascade-decision": knn.decide(X[:5]),
        "curve": knn.curve_,
        "poll": ev.poll(lambda: "42"),
        "table": ev.StoppingTable(21, 3),
        "report": ev.Report(fast, X[150:], y[150:]),
        "best": ev.accelerate(RandomForestRegressor(2).fit(X[:50], y[:50])).top_k(X, 3),
    }


def write(folder):
    folder.mkdir()
    index = {}
    for name, rows, model in make_models():
        stored = {f"{name}.pkl": model}
        if hasattr(model, "save"):
            with contextlib.suppress(TypeError):  # PyTorch modules cannot be saved.
                model.save(folder / f"{name}.ev", allow_skops=True)
                stored[f"{name}.ev"] = loaded = ev.load(folder / f"{name}.ev", allow_skops=True)
                if "pipeline" in name or name in ("knn", "cascade"):
                    stored[f"{name}-loaded.pkl"] = loaded
        for file, own in stored.items():
            if file.endswith(".pkl"):
                (folder / file).write_bytes(pickle.dumps(own))
            index[file] = {"rows": rows, "answers": answers_of(own, rows)}
    (folder / "answers.json").write_text(json.dumps(index))
    (folder / "results.pickle").write_bytes(pickle.dumps(make_results()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(Path(sys.argv[1]))
