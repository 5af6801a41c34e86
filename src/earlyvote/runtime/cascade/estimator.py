"""The engine of a scikit-learn classifier in a `CascadeClassifier`."""

from typing import Any

import numpy as np

from earlyvote.inputs.clean import clean_for_estimators
from earlyvote.inputs.containers import frame_library
from earlyvote.model.cascade.stages import FittedEstimator
from earlyvote.runtime.cascade.intake import Positions, StageRows
from earlyvote.runtime.cascade.stage import NO_SHARES, Answers, Guesses, StageEngine


class EstimatorEngine(StageEngine):
    """It ignores ``n_jobs``, since an estimator has its own setting."""

    stage: FittedEstimator

    def __init__(self, stage: FittedEstimator) -> None:
        self.stage = stage

    def _read(self, source: StageRows, rows: Positions) -> Any:
        X, learned = source.whole(rows), self.stage.learned_columns
        return clean_for_estimators(X, learned) if learned and frame_library(X) else X

    def guess(
        self, source: StageRows, rows: Positions, n_jobs: int | None, with_shares: bool
    ) -> Guesses:
        estimator, classes = self.stage.estimator, self.stage.classes
        own = np.asarray(estimator.predict_proba(self._read(source, rows)), np.float64)
        if not np.isfinite(own).all():
            name = type(estimator).__name__
            raise ValueError(f"The stage {name} gave NaN or infinite probabilities.")
        top, columns = own.argmax(axis=1), classes.searchsorted(estimator.classes_)
        shares = NO_SHARES
        if with_shares:  # The estimator may know only some of the cascade's classes.
            shares = np.zeros((len(own), len(classes)))
            shares[:, columns] = own
        return Guesses(columns[top], own[np.arange(len(top)), top], shares)

    def answer(
        self, source: StageRows, rows: Positions, n_jobs: int | None, with_shares: bool
    ) -> Answers:
        """Labels come from the estimator's own ``predict``, so it needs no probabilities."""
        if with_shares:
            return super().answer(source, rows, n_jobs, with_shares)
        labels = self.stage.estimator.predict(self._read(source, rows))
        return self.stage.classes.searchsorted(labels), NO_SHARES
