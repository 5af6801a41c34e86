"""The engine of a distilled stage."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.frames import split_columns
from earlyvote.inputs.items import pick_items
from earlyvote.inputs.numbers import CellError
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import Schema
from earlyvote.model.cascade.stages import Distilled
from earlyvote.runtime import outputs
from earlyvote.runtime.cascade.intake import Positions, StageRows
from earlyvote.runtime.cascade.stage import Guesses, StageEngine

_BLOCK_CELLS = 1 << 21
_BLOCK_CHARACTERS = 1 << 23  # Each takes about 40 bytes while its n-grams are looked up.
Encoded = tuple[Positions, NDArray[np.float32], NDArray[np.bool_]]


class DistilledEngine(StageEngine):
    """It never answers a row that it cannot read, or that is unlike the rows it was trained on.

    The original then gives that row's label, or its own error.
    """

    stage: Distilled

    def __init__(self, stage: Distilled, compiled: outputs.Compiled) -> None:
        self.stage, self._compiled = stage, compiled
        self._n_classes = len(stage.classes)
        self._block_rows = max(_BLOCK_CELLS // (stage.width + self._n_classes), 1)
        for text in stage.texts:
            self._block_rows = min(self._block_rows, _BLOCK_CHARACTERS // (text.longest + 1) + 1)
        self._probabilities = outputs.response(stage.model, "predict_proba")

    def guess(
        self, source: StageRows, rows: Positions, n_jobs: int | None, with_shares: bool
    ) -> Guesses:
        n_rows, size = len(rows), self._block_rows
        found = Guesses.none(n_rows, self._n_classes)
        if (X := source.cheap(rows)) is not None:
            for start in range(0, n_rows, size):
                if encoded := self.encode(X, np.arange(start, min(start + size, n_rows))):
                    found.put(encoded[0], self.classify(*encoded[1:], n_jobs))
        return found

    def encode(self, X: Any, rows: Positions) -> Encoded | None:
        """Return the readable ``rows``, if any, with their features and which are familiar.

        ``X`` holds the columns that the stage reads, or is a list of texts.
        """
        features, texts = self.stage.features, self.stage.texts
        if features is None:
            parts = [text.encode(pick_items(X, rows)) for text in texts]
        elif readable := self._read(X, rows, features.schema):
            rows, block = readable
            parts = [features.encode(block)]
            columns = split_columns(pick_items(X, rows)) if texts else []
            parts += [text.encode(columns[text.column].cells().tolist()) for text in texts]
        else:
            return None
        if len(parts) == 1:
            return rows, *parts[0]
        tables, are_familiar = zip(*parts, strict=True)
        return rows, np.hstack(tables), np.all(are_familiar, axis=0)

    @staticmethod
    def _read(X: Any, rows: Positions, schema: Schema) -> tuple[Positions, NDArray[Any]] | None:
        """Return those of ``rows`` that can be read, if any, and their values as a block.

        Only the rows with an unreadable cell are left out, since a row's answer must not depend on
        the others in its batch.
        """
        while rows.size:
            part = pick_items(X, rows)
            try:
                return rows, read_rows(part, schema).block(0, rows.size)
            except CellError as error:
                # A cell is refused for its type, as text among numbers is.
                cells = split_columns(part)[error.cell.column].cells()
                refused = type(cells[error.cell.row])
                rows = rows[[type(cell) is not refused for cell in cells]]
            except (TypeError, ValueError):  # A whole column has a dtype such as complex.
                break
        return None

    def guess_block(self, block: NDArray[Any], n_jobs: int | None) -> Guesses:
        """Classify rows that have already been read against the schema of the stage's features."""
        assert self.stage.features is not None
        return self.classify(*self.stage.features.encode(block), n_jobs)

    def classify(
        self, encoded: NDArray[np.float32], is_familiar: NDArray[np.bool_], n_jobs: int | None
    ) -> Guesses:
        shares = self._compiled.run(encoded, self._probabilities, n_jobs)
        rows, leaders, others = np.arange(len(shares)), shares.argmax(axis=1), shares.copy()
        others[rows, leaders] = 0
        gaps = shares[rows, leaders] - others[rows, others.argmax(axis=1)]
        return Guesses(leaders, np.where(is_familiar, gaps, -np.inf), shares)

    def warm(self) -> None:
        if (features := self.stage.features) is not None:
            for dtype in (np.float32, np.float64):
                features.encode(np.zeros((1, features.schema.n_columns), dtype))
        for text in self.stage.texts:
            text.encode(["a"])
        self.classify(np.zeros((1, self.stage.width), np.float32), np.ones(1, bool), None)
        self._compiled.runner.engine.warm(None)
