"""A transformer that has no plain form, as a step. It cannot be saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from earlyvote.inputs.numbers import CellError
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import UNKNOWN, ColumnSpec
from earlyvote.transforms.base import Step


@dataclass(frozen=True, eq=False, repr=False)
class Foreign(Step):
    kind = "foreign"
    transformer: Any
    n_outputs: int
    keeps_columns: bool
    """Whether each output column is made from the input column at its place."""

    def fits(self) -> bool:
        return True

    @property
    def width(self) -> int:
        return self.n_outputs

    def source(self, column: int) -> int | None:
        return 0 if self.schema.n_columns == 1 else column if self.keeps_columns else None

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [UNKNOWN] * self.schema.n_columns

    def _transform(self, X: Any) -> Any:
        try:
            return self.transformer.transform(X)
        except ValueError as error:
            # scikit-learn says what it refuses, but not where.
            if any(cause in str(error) for cause in ("NaN", "infinity", "convert string")):
                schema = self.schema.with_conventions(allow_nan="contains NaN" not in str(error))
                try:
                    (rows := read_rows(X, schema)).checked_block(0, rows.n_rows)
                except CellError as located:
                    raise located from error
            raise
