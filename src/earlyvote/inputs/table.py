"""Columns picked from frames and arrays, which keep their own types."""

from typing import Any


class Table:
    """It reads as an Arrow table does, and needs no library."""

    def __init__(self, columns: list[Any], names: list[Any], n_rows: int) -> None:
        self.columns, self.column_names, self.shape = columns, names, (n_rows, len(columns))

    @property
    def dtypes(self) -> list[Any]:
        return [c.dtype if hasattr(c, "dtype") else c.type for c in self.columns]
