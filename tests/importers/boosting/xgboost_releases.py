"""Have the installed release of XGBoost note its answers on the files that it wrote.

    python tests/importers/boosting/xgboost_releases.py

Run under each release in `FILES`, this wrote tests/fixtures/xgboost-releases. A file that is not in
tests/fixtures/old-libraries is trained first. Like old_libraries.py, it imports nothing of ours.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

FIXTURES = Path(__file__).parents[2] / "fixtures"
FOLDER = FIXTURES / "xgboost-releases"
FILES = {
    "1.0.2": ["wrapper-labels.json"],
    "1.1.1": ["logitraw.json"],
    "1.2.1": ["wrapper-stopped-forest.json"],
    "1.3.3": ["wrapper-missing.json"],
    "1.4.2": ["wrapper-stopped-forest.json"],
    "1.5.2": ["wrapper-forest.json", "extreme.json"],
    "3.0.5": ["extreme.json"],
    "3.2.0": ["new-quantiles.ubj", "new-dart.ubj", "new-towns.ubj", "new-cities.ubj"],
    "3.3.0": ["new-quantiles.ubj", "new-dart.ubj", "new-expectiles.ubj"],
    "3.4.1": ["new-quantiles.ubj", "new-dart.ubj", "new-unsigned.ubj", "new-towns.ubj"],
    "3.5.0": ["new-towns.ubj", "raw-logits.ubj"],
}
TOWNS = ["Basel", "Bern", "Genève", "Köln", "Zürich"]
CATEGORIES = {
    "towns": TOWNS,
    "cities": ["成都", "上海", "深圳", "北京", "广州"],
    "unsigned": np.uint16([1, 2, 40_000, 50_000, 65_535]),
}
SETTINGS = {
    "quantiles": {"objective": "reg:quantileerror", "quantile_alpha": [0.45, 0.5, 0.55]},
    "expectiles": {"objective": "reg:expectileerror", "expectile_alpha": [0.1, 0.5, 0.9]},
    "dart": {"booster": "dart", "rate_drop": 0.5, "one_drop": 1},
}
ASKED = slice(None, None, 7)


def path_of(name):
    old = FIXTURES / "old-libraries" / name
    return old if old.exists() else FOLDER / name


def rows_for(name, X):
    """``X`` is what old_libraries.rows gives. Its last column holds codes."""
    if (categories := CATEGORIES.get(Path(name).stem.rpartition("-")[2])) is None:
        return X
    town = pd.Categorical.from_codes(X[:, 3].astype(int), categories)
    return pd.DataFrame(X, columns=["a", "b", "c", "town"]).assign(town=town)


def main():
    import old_libraries
    import xgboost as xgb

    noted = FOLDER / "answers.json"
    answers = json.loads(noted.read_text()) if noted.exists() else {}
    for suffix in FILES[xgb.__version__]:
        path, kind = path_of(f"xgboost-{xgb.__version__}-{suffix}"), Path(suffix).stem
        X = rows_for(suffix, old_libraries.rows())[ASKED]
        if kind.startswith("new-"):
            train, y = old_libraries.amounts()
            settings = {"max_depth": 2, "enable_categorical": True, **SETTINGS.get(kind[4:], {})}
            model = xgb.XGBRegressor(n_estimators=4, **settings).fit(rows_for(suffix, train), y)
            # Codes give what the trees learned, however the release reads a frame's names.
            found = {"predict": model.predict(old_libraries.rows()[ASKED], validate_features=False)}
        elif kind == "raw-logits":
            train, y = old_libraries.amounts()
            model = xgb.XGBClassifier(n_estimators=4, max_depth=2, objective="binary:logitraw")
            model.fit(train, y > np.median(y))
            found = {"predict": model.predict(X), "predict_proba": model.predict_proba(X)}
        elif kind.startswith("wrapper"):
            model = old_libraries.xgboost_models(xgb)[kind]()
            found = {"predict": model.predict(X), "predict_proba": model.predict_proba(X)}
        else:
            model = old_libraries.xgboost_models(xgb)[kind]()
            second = model.predict(xgb.DMatrix(X))
            found = {"predict_proba": np.c_[1 - second, second]}
        if not path.exists():
            model.save_model(str(path))
        answers[path.name] = {method: values.tolist() for method, values in found.items()}
    noted.write_text(json.dumps(answers, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
