"""Bringing rows to the voting kernels: contiguous floats of the used columns, NaN if missing."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from earlyvote.boosting.intake import Intake
from earlyvote.inputs.categories import is_missing
from earlyvote.inputs.numbers import to_floats
from earlyvote.inputs.rows import SparseRows
from earlyvote.inputs.sparse import UsedColumns
from earlyvote.trees.cuda.device import Device
from earlyvote.trees.cuda.ensemble import Ensemble
from earlyvote.trees.cuda.indexing import find, split_cell

_NONE_REFUSED = np.iinfo(np.int64).max


class HostRows:
    """Rows in host memory. They are read as for the CPU, and uploaded a block at a time."""

    def __init__(self, X: Any, ensemble: Ensemble, device: Device) -> None:
        self._intake, self._used, self._device = ensemble.intake, ensemble.used, device
        self._rows, self.dtype = self._intake.read(X)
        self.n_rows, self._is_sparse = self._rows.n_rows, isinstance(self._rows, SparseRows)
        self.width = len(self._used) if self._is_sparse else self._intake.columns.count

    def block(self, start: int, stop: int) -> Any:
        used = UsedColumns(self._used) if self._is_sparse else None
        block = self._intake.block(self._rows, start, stop, self.dtype, used)
        if self._intake.dialect == "sklearn":
            self._rows.check_values(block, start)
        if block.shape[1] > len(self._used):
            block = block.take(self._used, axis=1)
        return self._device.upload(block)


class Reading(NamedTuple):
    """What `Intake` does to an array, column by column."""

    places: Any
    """Each column's place among the used ones, or -1."""
    blank_ranges: Any
    """The least and the greatest value that count as missing. NaN where none does."""
    known_starts: Any
    known: Any
    """A column of categories has its values here, ascending, and then NaN."""
    codes: Any
    refuses_infinity: bool
    refuses_nan: bool


class DeviceRows:
    """Rows that are on the device already, and stay there."""

    def __init__(
        self, X: Any, ensemble: Ensemble, device: Device, readings: dict[Any, Reading]
    ) -> None:
        """``readings`` keeps the tables that earlier calls have uploaded."""
        intake, self._X, self._device = ensemble.intake, X, device
        intake.columns.check_shape(tuple(X.shape))
        if X.dtype.kind not in "fiub":
            to_floats(np.empty((0, 0), X.dtype), np.float32, "{}, {}".format)  # The host's errors.
            raise ValueError(
                f"X must hold real numbers, but its type is {X.dtype}. Convert it to floats."
            )
        # The reader for the host chooses the precision, and words the errors.
        self._no_rows, self.dtype = intake.read(np.empty((0, X.shape[1]), X.dtype))
        (self.n_rows, self.width), self._n_used = X.shape, len(ensemble.used)
        if (key := (device.number, self.dtype)) not in readings:
            readings[key] = _plan_reading(ensemble, self.dtype, device)
        self._reading = readings[key]

    def block(self, start: int, stop: int) -> Any:
        device, n_rows = self._device, stop - start
        block = device.empty((n_rows, self._n_used), self.dtype)
        refused = device.upload(np.array([_NONE_REFUSED]))
        device.launch(_convert, n_rows * self.width, self._X, start, self._reading, block, refused)
        if (first := int(device.download(refused)[0])) != _NONE_REFUSED:
            row, column = divmod(first // 2, self.width)
            cells: Any = np.zeros((1, self.width), self.dtype)
            cells[0, column] = np.nan if first % 2 else np.inf
            self._no_rows.check_values(cells, start + row)
        return block


def _plan_reading(ensemble: Ensemble, dtype: type, device: Device) -> Reading:
    intake, is_checked = ensemble.intake, ensemble.intake.dialect == "sklearn"
    places = np.full(intake.columns.count, -1, np.int32)
    places[ensemble.used] = np.arange(len(ensemble.used))
    blank_ranges: Any = np.full((len(places), 2), np.nan, dtype)
    blank_ranges[intake.blank_columns] = intake.blank_range
    counts, pairs = np.zeros(len(places) + 1, np.int64), []
    for column, own in sorted(_list_codes(intake).items()):
        counts[column + 1] = len(own)
        pairs += own
    known, codes = np.array(pairs, np.float64).reshape(-1, 2).T
    tables = map(device.keep, (places, blank_ranges, np.cumsum(counts), known, codes))
    return Reading(*tables, is_checked, is_checked and not intake.columns.allow_nan)  # type: ignore[call-arg]


def _list_codes(intake: Intake) -> dict[int, list[tuple[float, float]]]:
    """Only histogram boosting looks an array's values up. Other libraries take them for codes."""
    listed = {}
    for column, known in intake.placed_categories.items() if intake.dialect == "histogram" else ():
        pairs = [(value, code) for code, value in enumerate(known or ()) if not is_missing(value)]
        for value, _ in pairs:
            # Beyond 2**53, different whole numbers become the same float.
            if not (isinstance(value, Real) and abs(float(value)) < 2**53):
                raise ValueError(
                    f"Column {column} was fitted on categories such as {value!r}, which rows on a "
                    'GPU cannot be matched with. Pass the rows on the host, with device="cuda".'
                )
        listed[column] = [*sorted(pairs), (np.nan, np.nan)]
    return listed


@cuda.jit
def _convert(X: Any, start: int, reading: Reading, block: Any, refused: Any) -> None:
    """Fill ``block``. ``refused`` gets twice the first cell to refuse, plus one if that is NaN."""
    for cell in range(cuda.grid(1), len(block) * X.shape[1], cuda.gridsize(1)):
        row, column = split_cell(cell, X.shape[1])
        value = block.dtype.type(X[start + row, column])
        if reading.refuses_infinity and math.isinf(value):
            cuda.atomic.min(refused, 0, 2 * cell)
        if reading.refuses_nan and math.isnan(value):
            cuda.atomic.min(refused, 0, 2 * cell + 1)
        place = reading.places[column]  # Numba cannot type this as a walrus.
        if place < 0:
            continue
        first, end = reading.known_starts[column], reading.known_starts[column + 1]
        if first < end:
            found = find(reading.known, first, end, value)
            value = block.dtype.type(reading.codes[found if found >= 0 else end - 1])
        low, high = reading.blank_ranges[column, 0], reading.blank_ranges[column, 1]
        block[row, place] = block.dtype.type(math.nan) if low <= value <= high else value
