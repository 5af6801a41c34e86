"""The libraries whose models we read."""

from earlyvote.importers import (
    catboost_models,
    lightgbm_models,
    sklearn_boosting,
    sklearn_ensembles,
    sklearn_isolation,
    sklearn_neighbours,
    sklearn_trees,
    xgboost_models,
)

IMPORTERS = (
    sklearn_trees.IMPORTER,
    sklearn_ensembles.IMPORTER,
    sklearn_boosting.IMPORTER,
    sklearn_isolation.IMPORTER,
    sklearn_neighbours.IMPORTER,
    catboost_models.IMPORTER,  # Before XGBoost, which takes any other JSON file for its own.
    xgboost_models.IMPORTER,
    lightgbm_models.IMPORTER,
)
