"""The list of importers."""

from earlyvote.importers import lightgbm
from earlyvote.importers.catboost import models as catboost
from earlyvote.importers.sklearn import boosting, ensembles, isolation, linear, neighbours, trees
from earlyvote.importers.xgboost import models as xgboost

IMPORTERS = (
    trees.IMPORTER,
    ensembles.IMPORTER,
    boosting.IMPORTER,
    isolation.IMPORTER,
    neighbours.IMPORTER,
    linear.IMPORTER,
    catboost.IMPORTER,  # It precedes XGBoost's, which claims every remaining JSON file.
    xgboost.IMPORTER,
    lightgbm.IMPORTER,
)
