"""Describing, as `SLOT` records, where and how the library writes each of the user's columns.

In Python, a `Coder` works out the code of a cell that it has not seen. A library has no Python, so
the codes of unseen text, unseen numbers and nulls are put in a table here.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.image import Address, Image, Word, routine_for
from earlyvote.inputs.dates import DateReader
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.model.steps.formulas import REFUSED, Coder
from earlyvote.runtime.library import parsers, records

_DATE_PARSERS = {
    None: parsers.parse_time,
    "%Y-%m-%d": parsers.parse_day,
    "%Y-%m-%d %H:%M:%S": parsers.parse_second,
}
_UNSEEN_TEXTS = "\0unseen", "\0 0", " " * 99  # Some steps take white space for a missing value.
_UNSEEN_WHOLE = 7_654_321_987_651, -7_654_321_987_653
_UNSEEN_FRACTIONS = 0.123456789012345, -987_654_321.0123
_WHOLE_NUMBER = re.compile("-?[0-9]{1,15}")


def _code_of_whole(coder: Coder, number: int) -> int:
    """A library cannot tell 1 from 1.0, so it refuses a number whose code depends on that."""
    as_integer, as_float = coder.__missing__(number), coder.__missing__(float(number))
    return as_integer if as_integer == as_float else REFUSED


class SlotTable:
    """The slots of each of the user's columns. Every model inside a combination adds its own.

    Attributes
    ----------
    by_column : list of list of dict
        For each column, the fields of its slots.
    """

    def __init__(self, image: Image, specs: Sequence[ColumnSpec]) -> None:
        self._image, self.specs = image, specs
        self.by_column: list[list[dict[str, Word]]] = [[] for _ in specs]

    def label(self, column: int) -> str:
        name = self.specs[column].name
        return str(column) if name is None else repr(name[:60])

    def add(self, column: int, cells: NDArray[Any], kind: int, **fields: Word) -> None:
        """Send a column to ``cells``, which is one column of a buffer."""
        address, row_bytes = self._image.address(cells), cells.strides[0]
        slot = {"kind": kind, "address": address, "row_bytes": row_bytes, **fields}
        self.by_column[column].append(slot)

    def add_numbers(
        self, column: int, cells: NDArray[Any], takes_nan: bool = True, takes_infinity: bool = True
    ) -> None:
        kind = records.AS_FLOAT32 if cells.dtype == np.float32 else records.AS_FLOAT64
        # A step that learned None may tell it from NaN, and a number cannot say which it was.
        takes = {"takes_nan": takes_nan, "takes_infinity": takes_infinity}
        self.add(column, cells, kind, **takes, takes_null=not self.specs[column].knows_none)

    def check_unread_numbers(self) -> None:
        """Give a slot to each column of numbers that has none, so that text in it is refused."""
        discarded = self._image.per_row(np.float64)
        for column, spec in enumerate(self.specs):
            if spec.kind == "number" and not self.by_column[column]:
                self.add_numbers(column, discarded)

    def add_hashes(self, column: int, cells: NDArray[Any]) -> None:
        parser = self._image.function(routine_for(parsers.hash_category, 0, 0, 0))
        self.add(column, cells, records.AS_HASH, detail=parser)

    def add_coded(self, column: int, cells: NDArray[Any], coder: Coder) -> None:
        if isinstance(reader := getattr(coder, "reader", None), DateReader):
            self.add(column, cells, records.AS_DATE, detail=self._dates(column, reader))
        elif type(coder) is Coder:
            self.add(column, cells, records.AS_CODE, detail=self._codes(column, coder))
        else:
            raise refusal(f"the way in which its steps read the column {self.label(column)}")

    def _dates(self, column: int, reader: DateReader) -> Address:
        if reader.format not in _DATE_PARSERS:
            what = f"the date format {reader.format!r} in the column {self.label(column)}"
            raise refusal(what, "A library reads dates in the forms of ISO 8601.")
        dates: dict[str, Word] = {
            "parser": self._image.function(routine_for(_DATE_PARSERS[reader.format], 0, 0)),
            "takes_local": reader.zones != "required",
            "takes_zoned": reader.zones != "refused",
        }
        return self._image.records(records.DATES, dates)

    def _codes(self, column: int, coder: Coder) -> Address:
        texts, numbers = {}, {}
        for value, code in coder.items():
            if isinstance(value, str):
                texts[value] = code
            elif isinstance(value, int | float | np.number | np.bool_) and not is_missing(value):
                if abs(value) < 2**53:  # type: ignore[operator]
                    numbers[float(value)] = coder.__missing__(float(value))
            elif not is_missing(value):
                what = f"a {type(value).__name__} among the categories of {self.label(column)}"
                raise refusal(what, "Fit the model on text or numbers there.")
        for text in filter(_WHOLE_NUMBER.fullmatch, texts):  # A step may turn 7 into "7".
            numbers.setdefault(float(text), _code_of_whole(coder, int(text)))
        known, image = sorted(numbers), self._image
        codes: dict[str, Word] = {
            "texts": image.text_table(texts),
            "numbers": image.address(np.array(known, np.float64)),
            "number_codes": image.address(np.array([numbers[own] for own in known], np.int64)),
            "n_numbers": len(known),
            "null": coder[None if self.specs[column].knows_none else math.nan],
            "nan": coder[math.nan],
        }
        unseen = {
            "text": {coder[probe] for probe in _UNSEEN_TEXTS},
            "whole": {_code_of_whole(coder, probe) for probe in _UNSEEN_WHOLE},
            "fraction": {coder[probe] for probe in _UNSEEN_FRACTIONS},
        }
        for field, found in unseen.items():
            if len(found) != 1:
                raise refusal(f"the way in which its steps encode the column {self.label(column)}")
            codes[field] = found.pop()
        return image.records(records.CODES, codes)
