"""Other implementations of TreeSHAP, on one thread.

Each takes a model and a background or None, and returns a function of rows, or None if it does not
handle that case. The function gives (n_rows, n_features), or (n_rows, n_features, n_scores).
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks.peers.libraries import booster_of, library_of

Explain = Callable[[pd.DataFrame], np.ndarray]


def own_on_ready_rows(model, background: pd.DataFrame | None = None):
    """Return a function that puts rows in the library's own container, and one that explains it."""
    library, booster = library_of(model), booster_of(model)
    if library == "catboost":
        from catboost import Pool

        def pool(X: pd.DataFrame) -> Pool:  # With a background it demands labels, but reads none.
            labels = model.classes_ if len(model.classes_) else [0.0, 1.0]
            return Pool(X, None if background is None else np.resize(labels, len(X)))

        reference = None if background is None else pool(background)
        options = {"thread_count": 1, "reference_data": reference}
        return pool, lambda rows: model.get_feature_importance(rows, "ShapValues", **options)
    if background is not None or library == "sklearn":
        return None
    if library == "xgboost":
        from xgboost import DMatrix

        booster.set_param("nthread", 1)
        return DMatrix, lambda rows: booster.predict(rows, pred_contribs=True)
    return np.asarray, lambda rows: booster.predict(rows, pred_contrib=True, num_threads=1)


def _without_base(contributions: np.ndarray, X: pd.DataFrame) -> np.ndarray:
    by_score = contributions.reshape(len(X), -1, X.shape[1] + 1)
    return by_score[:, :, :-1].swapaxes(1, 2)


def _has_many_classes(model) -> bool:
    return len(getattr(model, "classes_", ())) > 2


def _own(model, background: pd.DataFrame | None) -> Explain | None:
    if (found := own_on_ready_rows(model, background)) is None:
        return None
    prepare, explain = found
    return lambda X: _without_base(explain(prepare(X)), X)


def _shap(model, background: pd.DataFrame | None) -> Explain | None:
    import shap

    if background is None and library_of(model) != "sklearn":
        return None  # It calls the library's own code.
    if library_of(model) == "catboost" and _has_many_classes(model):
        return None  # It misreads such a model, and crashes.
    masker = None if background is None else shap.maskers.Independent(background, len(background))
    explainer = shap.TreeExplainer(model, masker)
    return lambda X: explainer.shap_values(X, check_additivity=False)


def _fasttreeshap(model, background: pd.DataFrame | None) -> Explain | None:
    if background is not None:
        return None
    import fasttreeshap

    explainer = fasttreeshap.TreeExplainer(model, algorithm="auto", n_jobs=1, shortcut=False)

    def explain(X: pd.DataFrame) -> np.ndarray:
        values = explainer.shap_values(X, check_additivity=False)
        return np.dstack(values) if isinstance(values, list) else values

    return explain


def _woodelf(model, background: pd.DataFrame | None) -> Explain | None:
    if _has_many_classes(model):
        return None
    from woodelf import WoodelfExplainer

    explainer = WoodelfExplainer(model, background)
    return lambda X: explainer.shap_values(X, verbose=False)


def _onedal(model, background: pd.DataFrame | None) -> Explain | None:
    if background is not None:
        return None
    import daal4py
    import treelite

    daal4py.daalinit(1)
    is_sklearn = library_of(model) == "sklearn"
    loaded = daal4py.mb.convert_model(
        treelite.sklearn.import_model(model) if is_sklearn else booster_of(model)
    )
    return lambda X: _without_base(loaded.predict(X.to_numpy(), pred_contribs=True), X)


PEERS = {
    "own": _own,
    "shap": _shap,
    "fasttreeshap": _fasttreeshap,
    "woodelf": _woodelf,
    "onedal": _onedal,
}
