"""A block of sparse rows, over just the columns that a model reads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class UsedColumns:
    def __init__(self, used: NDArray[np.int32]) -> None:
        self.used = used
        self._places = np.full(used[-1] + 2, -1, np.int32)
        self._places[used] = np.arange(len(used))

    def select(
        self, starts: NDArray[Any], columns: NDArray[Any], values: NDArray[Any]
    ) -> "Entries":
        places = self._places.take(columns, mode="clip")
        kept = np.flatnonzero(places >= 0)
        return Entries(np.searchsorted(kept, starts), places[kept], values[kept], len(self.used))


class Entries:
    """Compressed rows. Where a cell has several entries, the last counts."""

    def __init__(
        self, starts: NDArray[np.intp], columns: NDArray[np.int32], values: NDArray[Any], width: int
    ) -> None:
        self.starts, self.columns, self.values, self.width = starts, columns, values, width
        self.arrays = starts, columns, values

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: NDArray[np.intp]) -> "Entries":
        counts = self.starts[rows + 1] - self.starts[rows]
        starts = np.append(0, np.cumsum(counts))
        picks = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], counts)
        return Entries(starts, self.columns[picks], self.values[picks], self.width)

    def dense(self, start: int, stop: int, absent: float = 0.0) -> NDArray[Any]:
        starts = self.starts[start : stop + 1]
        own, block = (
            slice(starts[0], starts[-1]),
            np.empty((stop - start, self.width), self.values.dtype),
        )
        block.fill(absent)
        cells = np.repeat(np.arange(0, block.size, self.width), np.diff(starts)) + self.columns[own]
        block.reshape(-1)[cells] = self.values[own]
        block.flags.writeable = False
        return block
