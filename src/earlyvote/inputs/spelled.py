"""Reading cells that are spelled as text: numbers, and labels in which some text means missing."""

import datetime
import functools
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import NUMBER_KINDS, Column, Factors
from earlyvote.inputs.numbers import CellError, Locate, is_missing

_DECIMAL = r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?"
_NUMBERS = {
    "pandas": re.compile(rf"\s*{_DECIMAL}\s*|[+-]?(inf|infinity|nan)", re.A | re.I),
    "polars": re.compile(rf"{_DECIMAL}|[+-]?(inf|infinity|nan)", re.A | re.I),
}
_SEPARATORS = frozenset("\x1c\x1d\x1e\x1f")
"""Python counts these characters as white space, and Polars does not."""
LIBRARIES = "pandas", "polars"


class NumberReader:
    """Reads numbers, and text that spells them, as float64. Missing cells become NaN.

    Parameters
    ----------
    library : {"pandas", "polars", "python"}
        Whose spellings are accepted: those of ``to_numeric``, of ``cast`` or of ``float``.
    coerces : bool
        Whether any other text is a missing value, and not an error.
    narrows : bool
        Whether the numbers will be rounded to float32.
    *nulls : str
        Text that is a missing value, even if it spells a number.
    """

    def __init__(self, library: str, coerces: bool, narrows: bool, *nulls: str) -> None:
        self._library, self._coerces, self._narrows = library, coerces, narrows
        self._pattern, self.nulls = _NUMBERS.get(library), frozenset(nulls)

    def read_cell(self, cell: Any) -> float:
        """Raise `ValueError`, with the end of a sentence about the cell, if it cannot be read."""
        if isinstance(cell, str):
            return np.nan if cell in self.nulls else self._parse(cell)
        if isinstance(cell, np.timedelta64) or not isinstance(cell, _NUMBER_TYPES):
            if np.ndim(cell) == 0 and is_missing(cell):
                return np.nan
            raise ValueError(_NO_NUMBER)
        if isinstance(cell, int) and abs(cell) >= 2**53:
            return self._parse(str(cell))
        return float(cell)

    def read_column(self, column: Column, locate: Locate) -> NDArray[np.float64]:
        """Raise `CellError` for the first cell that cannot be read."""
        if column.kind in NUMBER_KINDS:
            return np.asarray(column.numbers(np.float64), np.float64)
        return read_distinct(column.factorise(), self.read_cell, locate, np.float64)

    def _parse(self, text: str) -> float:
        try:
            if self._pattern is not None and not self._pattern.fullmatch(text):
                raise ValueError
            number = float(text)
        except ValueError:
            if self._coerces:
                return np.nan
            raise ValueError(_NO_NUMBER) from None
        if self._library == "polars":
            return _for_float32(number, text)
        if self._library == "pandas":
            self._check_for_pandas(number, text.strip())
        return number

    def _check_for_pandas(self, number: float, text: str) -> None:
        """Refuse the text for which pandas may give another number than the nearest float."""
        if not self._narrows and abs(number) >= 2**53 and text.lstrip("+-").isdigit():
            raise ValueError("which has too many digits for a float. Pass at most 15.")
        # After a plus sign, pandas reads only 17 digits, and may be off in the last bits.
        if text[0] == "+" and (len(text) > 16 or "e" in text.lower()):
            is_near_tie = abs(math.frexp(number)[0] * 2**24 % 1 - 0.5) < 1e-6
            if len(text) > 18 or is_near_tie or not self._narrows:
                raise ValueError("which pandas reads inexactly. Remove its plus sign.")


@functools.cache
def pandas_reads_numbers_exactly() -> bool:
    """Whether ``to_numeric`` gives the nearest float to each text. pandas 2 often misses it."""
    import pandas

    texts = ["0.00000000000000000001", "1e400", *(repr(n / 7e-9) for n in range(1, 100))]
    found = pandas.to_numeric(pandas.Series(texts, dtype=object), errors="coerce")
    return bool(found.tolist() == list(map(float, texts)))


def _for_float32(number: float, text: str) -> float:
    """Polars rounds text to float32 in one step. Break a tie that only ``float`` has made."""
    if number == 0 or not (math.frexp(number)[0] * 2**25).is_integer():
        return number
    direction = int(Decimal(text).compare(Decimal.from_float(number)))
    return math.nextafter(number, direction * math.inf) if direction else number


class LabelReader:
    """Reads labels as objects. Missing cells become NaN.

    Parameters
    ----------
    library : {"pandas", "polars"}
        The library whose rules are followed.
    spells : bool
        Whether a cell that is not text becomes text, as 1 becomes "1". Otherwise it is kept.
    *nulls : str
        Text that is a missing value. If there is any, then so is text of white space alone.
    """

    def __init__(self, library: str, spells: bool, *nulls: str) -> None:
        self.is_polars, self._spells, self.nulls = library == "polars", spells, frozenset(nulls)

    def read_cell(self, cell: Any) -> Any:
        """Raise `ValueError`, with the end of a sentence about the cell, if it cannot be read."""
        if isinstance(cell, str):
            is_blank = cell.isspace() and not (self.is_polars and _SEPARATORS.intersection(cell))
            return np.nan if cell in self.nulls or (is_blank and self.nulls) else cell
        if is_missing(cell):
            return np.nan
        if not self._spells:
            return cell
        # pandas spells a time by the other times in its batch. Polars has its own for floats.
        if isinstance(cell, _TIMES) or (self.is_polars and not isinstance(cell, int)):
            raise ValueError("but the model was fitted on text there. Pass text.")
        return str(cell).lower() if self.is_polars else str(cell)

    def read_column(self, column: Column, locate: Locate) -> NDArray[np.object_]:
        """Raise `CellError` for the first cell that cannot be read."""
        return read_distinct(typed_factors(column), self.read_cell, locate, object)


def typed_factors(column: Column) -> Factors:
    """Like `Column.factorise`, but 1, 1.0 and True stay distinct, since their spellings differ."""
    factors = column.factorise()
    if column.has_pandas_codes and (known := column.native.array.categories).dtype == np.float32:
        return factors._replace(values=[*known.to_numpy(), np.nan])
    if column.kind == "category" or all(type(v) is str or is_missing(v) for v in factors.values):
        return factors
    is_narrow = column.type_name == "float32"
    cells = column.numbers(np.float32).astype(np.float32) if is_narrow else column.cells()
    # Only NumPy's own float32 is spelled with the few digits of a float32.
    values = list(cells) if cells.dtype.char in "efmM" else cells.tolist()
    return Factors(values, np.arange(len(values)))


def read_distinct(
    factors: Factors, read_cell: Callable[[Any], Any], locate: Locate, dtype: type
) -> NDArray[Any]:
    """Read each distinct value once. Raise `CellError` for the first cell that cannot be read."""
    values, index = factors
    found: NDArray[Any] = np.empty(len(values), dtype)
    errors = {}
    for place, value in enumerate(values):
        try:
            found[place] = read_cell(value)
        except ValueError as error:
            errors[place] = error
    if errors and (is_bad := np.isin(index, list(errors))).any():
        place = int(index[row := int(is_bad.argmax())])
        raise CellError("In X,", locate(row, 0), f" holds {values[place]!r:.60}, {errors[place]}")
    return found.take(index)


_NUMBER_TYPES = int, float, Decimal, np.integer, np.floating, np.bool_
_TIMES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64
_NO_NUMBER = "which is not a number. Correct it, or pass None for a missing value."
