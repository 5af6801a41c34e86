"""Reading dates and times as numbers: microseconds since the start of 1970, in float64."""

import datetime
import functools
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import Column
from earlyvote.inputs.numbers import Locate, is_missing
from earlyvote.inputs.spelled import read_distinct

DAY = 86_400e6
_START = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
# Python reads more forms than these, such as week dates, but pandas does not read them alike.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:?\d\d)?)?", re.A)
_NUMERIC = {"Y": r"(?P<Y>\d{4})", **{name: rf"(?P<{name}>\d\d?)" for name in "mdHMS"}}
_STRICT = _NUMERIC | {"f": r"\d{1,6}", "y": r"\d\d", "z": r"(Z|[+-]\d\d:?\d\d)"}
_LOOSE = dict.fromkeys("YmdHMSIy", r"[+-]?\d+") | {"f": r"\d*"}


class _Format:
    """A format of ``strptime``, as regular expressions."""

    def __init__(self, form: str) -> None:
        self._form, pieces = form, re.findall("%.|.", form, re.S)
        names = [piece[1] for piece in pieces if len(piece) == 2 and piece != "%%"]
        if len(set(names)) < len(names):
            raise ValueError(f"The date format {form!r} has a part twice.")
        self._fields = "YmdHMS"[: len(names)]
        self._is_numeric = len(names) >= 3 and set(names) == set(self._fields)
        strict = (_STRICT.get(p[1], ".+") if len(p) == 2 else re.escape(p) for p in pieces)
        # Where two numbers touch, only their widths tell them apart.
        width = r"\d\d" if re.search("%[YmdHMSy]%[YmdHMSy]", form) else r"\d\d?"
        self._strict = re.compile("".join(strict).replace(r"\d\d?", width), re.A)
        loose = (_LOOSE.get(p[1], ".*") if len(p) == 2 else _loosely(p) for p in pieces)
        self._loose = re.compile("".join(loose), re.I)

    def read(self, text: str, is_strict: bool) -> datetime.datetime | None:
        """Return None or raise `ValueError` if the text does not match.

        ``is_strict`` rules out the odd spaces and digits that only Python accepts.
        """
        found = self._strict.fullmatch(text)
        if found and self._is_numeric:  # This takes a fraction of the time of strptime.
            return datetime.datetime(*map(int, found.group(*self._fields)))  # type: ignore[arg-type]
        return datetime.datetime.strptime(text, self._form) if found or not is_strict else None

    def may_fit(self, text: str) -> bool:
        """Whether pandas or Polars might read a date in text that `read` does not match."""
        found = self._strict.fullmatch(text)
        if found is None or not {"Y", "m", "d"} <= found.groupdict().keys():
            text = "".join(text.split())
            is_short = len(text) <= len(self._form) + 24  # Longer text would take long to match.
            return text in ("now", "today") or (is_short and bool(self._loose.fullmatch(text)))
        year, month, day = map(int, found.group(*"Ymd"))
        try:
            datetime.date(year or 2000, month, day)
        except ValueError:
            return False
        return True


def _loosely(character: str) -> str:
    return "" if character.isspace() else re.escape(character) + "?" * (character == ".")


_format_of = functools.lru_cache(256)(_Format)


class DateReader(NamedTuple):
    """Reads dates, times, and text that spells them. Missing cells become NaN."""

    format: str | None = None
    """How text is written, as for ``strptime``. None stands for ISO 8601."""
    zones: str = "refused"
    """Whether a time with a zone is "refused", or is converted to UTC. In that case, a time
    without one is refused if zones are "required", and is taken for UTC if they are "optional"."""
    coerces: bool = False
    """Whether text that does not match ``format`` is a missing value, and not an error.

    Text that almost matches is an error even so, since libraries differ on whether it is a date.
    """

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
        return read_distinct(column.factorise(), self.read_cell, locate, np.float64)

    def _parse(self, text: str) -> datetime.datetime | None:
        try:
            if self.format is None:
                if _ISO.fullmatch(text):
                    return datetime.datetime.fromisoformat(text)
            elif (time := _format_of(self.format).read(text, is_strict=self.coerces)) is not None:
                return time
        except ValueError:
            pass
        if not text:
            return None
        if self.coerces and self.format is not None and not _format_of(self.format).may_fit(text):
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
