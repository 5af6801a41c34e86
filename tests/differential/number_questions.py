"""What is asked of a model that predicts numbers, and how its own library answers that.

A question is a function of a model and rows. Beside the model's methods, a boosted one is asked for
its raw scores, and for its answers with a ``base_margin``.
"""

from functools import partial
from typing import NamedTuple

import catboost
import numpy as np
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.base import is_classifier

from earlyvote.predictor import compiled_of
from earlyvote.runtime import outputs

METHODS = "predict", "predict_proba", "decision_function", "score_samples"
BOOSTED = "gradient boosting", "histogram", "XGBoost", "LightGBM", "CatBoost"
LINK_ULPS = 4
_EXPONENTIAL = "Poisson", "Tweedie", "RMSEWithUncertainty"


class Question(NamedTuple):
    name: str
    theirs: object
    ours: object
    ulps: float = 0
    """How many units in the last place may differ."""
    floor: float = 0
    """Those units are of a number of at least this size. 1 - p is no finer than p."""
    grows: bool = False
    """Whether the error grows with the exponent, as that of CatBoost's fast ``exp`` does."""

    @classmethod
    def of_method(cls, name, ulps=0):
        def call(model, X):
            return getattr(model, name)(X)

        return cls(name, call, call, ulps, floor=name == "predict_proba")


class NumberBooster:
    """A wrapper's Booster, answering by its own code with the wrapper's arguments."""

    def __init__(self, wrapper, stops_at_best):
        self.is_xgboost = hasattr(wrapper, "get_booster")
        self.booster = wrapper.get_booster() if self.is_xgboost else wrapper.booster_
        saver = wrapper if self.is_xgboost and stops_at_best else self.booster
        self.options, self.save = {}, saver.save_model
        self.rounds = 0, (getattr(wrapper, "best_iteration", -1) + 1) * stops_at_best

    def predict(self, X, output_margin=False, raw_score=False, base_margin=None):
        if not self.is_xgboost:
            return self.booster.predict(X, raw_score=raw_score, num_threads=1)
        kind = "margin" if output_margin else "value"
        return self.booster.inplace_predict(X, self.rounds, kind, base_margin=base_margin)


class CatBoostFile:
    """A model that answers for its file. CatBoost's own reader of JSON loses the last bits."""

    def __init__(self, model, format):
        self.model, self.options, self.save = model, {}, partial(model.save_model, format=format)

    def __getattr__(self, name):
        return getattr(self.model, name)


def questions_for(fitted, is_batch):
    original, is_boosted = fitted.original, fitted.library.startswith(BOOSTED)
    inner = fitted.estimator[-1] if hasattr(fitted.estimator, "steps") else fitted.estimator
    ulps = LINK_ULPS * is_boosted
    names = [name for name in METHODS[: None if is_batch else 1] if hasattr(original, name)]
    found = [Question.of_method(name, ulps) for name in names]
    if is_boosted and not fitted.is_wrapped:
        library = _Library(fitted, inner)
        found.append(Question("raw scores", library.raw_scores, library.our_raw_scores))
        if library.takes_offsets:
            found.append(
                Question("offsets", library.with_offsets, library.ours_with_offsets, ulps, 1)
            )
    loss = str(inner.get_params().get("loss_function")) if not fitted.is_wrapped else ""
    if fitted.library.startswith("CatBoost") and loss.startswith(_EXPONENTIAL):
        found = [question._replace(grows=question.ulps > 0) for question in found]
    return found


class _Library:
    """The library's own raw scores, and what follows from them."""

    def __init__(self, fitted, inner):
        self.name, self.inner = fitted.library.split()[0], inner
        self.method = "predict_proba" if is_classifier(inner) else "predict"
        self.n_margins = None  # The original is asked first, and its raw scores say.
        # XGBoost adds an offset again for each tree of dart.
        self.takes_offsets = fitted.library != "XGBoost dart"

    def raw_scores(self, model, X):
        if self.name == "XGBoost":
            scores = model.predict(X, output_margin=True)
        elif self.name == "LightGBM":
            scores = model.predict(X, raw_score=True)
        elif self.name == "CatBoost":
            scores = catboost.CatBoost.predict(*_last_step(model, X), "RawFormulaVal")
        else:
            scores = _sklearn_margins(*_last_step(model, X))
        scores = np.array(scores, np.float64).reshape(len(scores), -1)
        self.n_margins = scores.shape[1]
        return scores

    def our_raw_scores(self, fast, X):
        compiled = compiled_of(fast)
        scores = compiled.run(X, outputs.RAW_SCORES, 1)  # CatBoost's own have its scale and bias.
        return compiled.model.head.link.margins(scores) if self.name == "CatBoost" else scores

    def _offsets(self, X):
        n_rows = 1 if isinstance(X, dict) else X.shape[0] if sparse.issparse(X) else len(X)
        # CatBoost rounds them to float32, as XGBoost does.
        offsets = np.sin(np.arange(1, n_rows * self.n_margins + 1), dtype=np.float32)
        offsets = offsets.astype(float).reshape(n_rows, -1)
        return offsets[:, 0] if self.n_margins == 1 else offsets

    def ours_with_offsets(self, fast, X):
        return getattr(fast, self.method)(X, base_margin=self._offsets(X))

    def with_offsets(self, model, X):
        if self.name == "XGBoost":
            return getattr(model, self.method)(X, base_margin=self._offsets(X))
        if self.name == "CatBoost":
            last, rows = _last_step(model, X)
            places = last.get_cat_feature_indices()
            pool = catboost.Pool(rows, cat_features=places, baseline=self._offsets(X))
            return getattr(last, self.method)(pool)
        margins = self.raw_scores(model, X)
        if getattr(self.inner, "boosting_type", None) == "rf":
            margins /= self.inner.booster_.current_iteration()
        margins = margins + self._offsets(X).reshape(margins.shape)
        margins = margins[:, 0] if self.n_margins == 1 else margins
        if self.name != "LightGBM":
            loss = self.inner._loss
            return (loss.predict_proba if is_classifier(self.inner) else loss.link.inverse)(margins)
        numbers = _lightgbm_link(self.inner, margins)
        is_lone = is_classifier(self.inner) and numbers.ndim == 1
        return np.c_[1 - numbers, numbers] if is_lone else numbers


def _last_step(model, X):
    model = model.model if isinstance(model, CatBoostFile) else model
    return (model[-1], model[:-1].transform(X)) if hasattr(model, "steps") else (model, X)


def _sklearn_margins(model, X):
    if is_classifier(model):
        return model.decision_function(X)
    return model._raw_predict(X) if hasattr(model, "_predictors") else model.predict(X)


def _lightgbm_link(model, margins):
    """LightGBM's ``predict`` takes no offset, so this follows its documentation."""
    objective = model.booster_.dump_model(1).get("objective", "custom").split()
    if "sqrt" in objective:
        return np.sign(margins) * margins**2
    if objective[0] in ("binary", "multiclassova"):
        return expit(model.sigmoid * margins)
    links = {
        **dict.fromkeys(("poisson", "gamma", "tweedie"), np.exp),
        "cross_entropy": expit,
        "cross_entropy_lambda": lambda margins: np.log1p(np.exp(margins)),
        "multiclass": lambda margins: softmax(margins, axis=1),
    }
    return links.get(objective[0], np.asarray)(margins)


def first_difference(questions, got, expected):
    return next(filter(None, map(_difference, questions, got, expected)), None)


@np.errstate(invalid="ignore")
def _difference(question, ours, theirs):
    """Say how two answers differ, in type, shape or value. Give None if they do not."""
    if isinstance(theirs, list):
        if not isinstance(ours, list) or len(ours) != len(theirs):
            return f"{question.name} is no list of {len(theirs)}"
        return first_difference([question] * len(theirs), ours, theirs)
    forms = [f"{type(each).__name__} of {each.dtype} {each.shape}" for each in (ours, theirs)]
    if forms[0] != forms[1]:
        return f"{question.name} gives {forms[0]}, not {forms[1]}"
    same = ours == theirs
    if theirs.dtype.kind == "f":
        unit = np.finfo(theirs.dtype).eps * np.maximum(abs(theirs), question.floor)
        ulps = question.ulps + (abs(np.log(abs(theirs) + 1e-308)) if question.grows else 0)
        same |= (abs(ours - theirs) <= ulps * unit) & np.isfinite(theirs)
        same |= np.isnan(ours) & np.isnan(theirs)
        if question.name == "predict_proba":  # scikit-learn 1.6's one-versus-rest divides 0 by 0.
            same |= np.isnan(theirs) & (ours == 0)
    rows = np.flatnonzero(~same.reshape(len(same), -1).all(axis=1))
    if len(rows) == 0:
        return None
    first = f"row {rows[0]} gives {ours[rows[0]].tolist()}, not {theirs[rows[0]].tolist()}"
    return f"{question.name} differs in {len(rows)} of {len(same)} rows: {first}"
