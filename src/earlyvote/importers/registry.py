"""The libraries whose models we read."""

from earlyvote.importers import (
    lightgbm_models,
    sklearn_boosting,
    sklearn_ensembles,
    sklearn_isolation,
    sklearn_trees,
    xgboost_models,
)

IMPORTERS = (
    sklearn_trees.IMPORTER,
    sklearn_ensembles.IMPORTER,
    sklearn_boosting.IMPORTER,
    sklearn_isolation.IMPORTER,
    xgboost_models.IMPORTER,
    lightgbm_models.IMPORTER,
)
