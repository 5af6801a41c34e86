"""Reading dates and times as numbers: microseconds since the start of 1970, in float64."""

import datetime
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import Column
from earlyvote.inputs.numbers import CellError, Locate, is_missing

DAY = 86_400e6
_START = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
# Python reads more forms than these, such as week dates, but pandas does not read them alike.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:?\d\d)?)?", re.A)


class DateReader(NamedTuple):
    """Reads dates, times, and text that spells them. Missing cells become NaN."""

    format: str | None = None
    """How text is written, as for ``strptime``. None stands for ISO 8601."""
    zones: str = "refused"
    """Whether a time with a zone is "refused", or is converted to UTC. In that case, a time
    without one is refused if zones are "required", and is taken for UTC if they are "optional"."""
    coerces: bool = False
    """Whether text that does not match ``format`` is a missing value, and not an error."""

    def read_cell(self, cell: Any) -> float:
        """Raise `ValueError`, with the end of a sentence about the cell, if it cannot be read."""
        if isinstance(cell, str):
            cell = self._parse(cell)
        if isinstance(cell, np.datetime64):
            return float(self._read_array(np.array([cell]), has_zone=False)[0])
        if not isinstance(cell, datetime.date) or cell != cell:
            if np.ndim(cell) == 0 and is_missing(cell):
                return np.nan
            raise ValueError("which is not a date. Pass a date, or text such as '2024-01-31'.")
        if not isinstance(cell, datetime.datetime):
            cell = datetime.datetime(cell.year, cell.month, cell.day)
        has_zone = cell.tzinfo is not None
        self._check_zone(has_zone)
        start = _START.replace(tzinfo=datetime.UTC) if has_zone else _START
        # pandas's own subtraction is slow, and overflows for distant dates.
        count = datetime.datetime.__sub__(cell, start) // _MICROSECOND
        if float(count) != count or getattr(cell, "nanosecond", 0) != 0:
            raise ValueError(_TOO_FINE)
        return float(count)

    def read_column(self, column: Column, locate: Locate) -> NDArray[np.float64]:
        """Raise `CellError` for the first cell that cannot be read."""
        if column.type_name in ("datetime", "datetime64", "date"):
            try:
                return self._read_array(*column.times())
            except ValueError:
                pass  # The cell is found below.
        values, index = column.factorise()
        counts, errors = np.empty(len(values)), {}
        for place, value in enumerate(values):
            try:
                counts[place] = self.read_cell(value)
            except ValueError as error:
                errors[place] = error
        if errors and (is_bad := np.isin(index, list(errors))).any():
            place = int(index[row := int(is_bad.argmax())])
            what = f" holds {values[place]!r:.60}, {errors[place]}"
            raise CellError("In X,", locate(row, 0), what)
        return counts.take(index)

    def _parse(self, text: str) -> datetime.datetime | None:
        try:
            if self.format is not None:
                return datetime.datetime.strptime(text, self.format)
            if _ISO.fullmatch(text):
                return datetime.datetime.fromisoformat(text)
        except ValueError:
            pass
        if not text or (self.coerces and self.format is not None):
            return None
        form = self.format or "2024-01-31 23:59:00"
        raise ValueError(f"which is not a date of the form {form!r}. Correct it, or pass a date.")

    def _read_array(self, times: NDArray[np.datetime64], has_zone: bool) -> NDArray[np.float64]:
        is_known = ~np.isnat(times)
        if is_known.any():
            self._check_zone(has_zone)
        counts = times.astype("M8[us]").view(np.int64).astype(np.float64)
        if (
            counts[is_known].astype(np.int64).astype("M8[us]").astype(times.dtype)
            != times[is_known]
        ).any():
            raise ValueError(_TOO_FINE)
        return np.where(is_known, counts, np.nan)

    def _check_zone(self, has_zone: bool) -> None:
        if self.zones == ("refused" if has_zone else "required"):
            has, example, way_out = (
                ("has a", "had none", "Convert it to the training rows' zone, and remove the zone")
                if has_zone
                else ("has no", "had one", "Add its zone")
            )
            raise ValueError(f"which {has} time zone, while the example's {example}. {way_out}.")


_TOO_FINE = "which is too precise. Round it to microseconds, or to seconds if it is after 2250."
