"""Describing, as `SLOT` records, where and how the library writes each of the user's columns.

In Python, a `Coder` works out the code of a cell that it has not seen. A library has no Python, so
the codes of unseen text, unseen numbers and nulls are put in a table here.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.image import Address, Image, Word, routine_for
from earlyvote.compiler.export.letters import spaces_that
from earlyvote.inputs.dates import DateReader
from earlyvote.inputs.hashing import hash_cell
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.inputs.spelled import NumberReader
from earlyvote.model.steps.formulas import REFUSED, Coder
from earlyvote.runtime.library import parsers, records
from earlyvote.runtime.library.decimals import parse_decimal

_DATE_FIELDS = "YmdHMS"
_UNSEEN_TEXTS = "\0unseen", "\0 0"
_ODD_NUMBERS = "", "nan", "NaN", "NAN", "inf", "-inf", "Inf", "-Inf", "NA", "na", "-", "."
_UNSEEN_WHOLE = 7_654_321_987_651, -7_654_321_987_653
_UNSEEN_FRACTIONS = 0.123456789012345, -987_654_321.0123
_WHOLE_NUMBER = re.compile("-?[0-9]{1,15}")


def _code_of_whole(coder: Coder, number: int) -> int:
    """A library cannot tell 1 from 1.0, so it refuses a number whose code depends on that."""
    as_integer, as_float = coder.__missing__(number), coder.__missing__(float(number))
    return as_integer if as_integer == as_float else REFUSED


def _date_format(form: str) -> bytes | None:
    """Return a format as `parse_formatted` takes it, or None unless it has numbers alone."""
    pieces = re.findall("%.?|[ -/:-~]", form)
    fields = [piece[1:] for piece in pieces if piece[0] == "%"]
    if "".join(pieces) != form or sorted(fields) != sorted(_DATE_FIELDS[: max(len(fields), 3)]):
        return None
    # Fields with no separator between them can be told apart only by their full widths.
    short = 0 if re.search("%.%.", form) else parsers.SHORT
    return bytes(short + 1 + _DATE_FIELDS.index(p[1]) if p[0] == "%" else ord(p) for p in pieces)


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
        self._spares: dict[tuple[str, int], NDArray[Any]] = {}

    def spare(self, purpose: str, size: int, dtype: DTypeLike) -> NDArray[Any]:
        """Return working memory that is shared by all who ask for the same purpose and size."""
        if (purpose, size) not in self._spares:
            self._spares[purpose, size] = self._image.buffer(size, dtype)
        return self._spares[purpose, size]

    def label(self, column: int) -> str:
        name = self.specs[column].name
        return str(column) if name is None else repr(name[:60])

    def add(self, column: int, cells: NDArray[Any], kind: int, **fields: Word) -> None:
        """Send a column to ``cells``, which is one column of a buffer."""
        address, row_bytes = self._image.address(cells), cells.strides[0]
        slot = {"kind": kind, "address": address, "row_bytes": row_bytes, **fields}
        spare = self.spare("column", self._image.block_rows, np.int64)
        self.by_column[column].append(slot | {"spare": self._image.address(spare)})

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

    def check_categories(self, column: int, values: Iterable[Any]) -> None:
        for value in values:
            if not (
                isinstance(value, str | int | float | np.number | np.bool_) or is_missing(value)
            ):
                what = f"a {type(value).__name__} among the categories of {self.label(column)}"
                raise refusal(what, "Fit the model on text or numbers there.")

    def add_texts(self, column: int, cells: NDArray[np.int64]) -> None:
        self.add(column, cells, records.AS_TEXT, takes_null=not self.specs[column].knows_none)

    def add_hashes(self, column: int, cells: NDArray[Any], coder: Coder | None = None) -> None:
        """``coder`` gives the unsigned hash of what a pipeline makes of each cell."""
        hashes: dict[str, Word] = {"parser": self._parser(parsers.hash_category)}
        if coder is not None:
            hashes["codes"] = self._codes(column, coder, are_hashes=True)
            hashes["takes_floats"] = self.specs[column].known_hashes is None
        self.add(column, cells, records.AS_HASH, detail=self._image.records(records.HASHES, hashes))

    def add_coded(self, column: int, cells: NDArray[Any], coder: Coder) -> None:
        if isinstance(reader := getattr(coder, "reader", None), DateReader):
            self.add(column, cells, records.AS_DATE, detail=self._dates(column, reader))
        elif isinstance(reader, NumberReader):
            self.add(column, cells, records.AS_DECIMAL, detail=self._decimals(coder, reader))
        elif type(coder) is Coder:
            self.add(column, cells, records.AS_CODE, detail=self._codes(column, coder))
        else:
            raise refusal(f"the way in which its steps read the column {self.label(column)}")

    def _parser(self, kernel: Any) -> Address:
        return self._image.function(routine_for(kernel, 0, 0, 0))

    def _decimals(self, coder: Coder, reader: NumberReader) -> Address:
        image, stand_in = self._image, coder[-1.0]
        codes = {text: coder[text] for text in (*_ODD_NUMBERS, *sorted(reader.nulls))}
        taken = {text: code for text, code in codes.items() if code != REFUSED}
        decimals: dict[str, Word] = {
            "parser": self._parser(parse_decimal),
            "texts": image.text_table({text: index for index, text in enumerate(taken)}),
            "values": image.address(np.array(list(taken.values()), np.float64)),
            "takes_spaces": coder[" 12345.5 "] == 12345.5,
            "coerces": math.isnan(coder[_UNSEEN_TEXTS[0]]),
            "minus_one": image.address(np.array([stand_in], np.float64)),
        }
        return image.records(records.DECIMALS, decimals)

    def _dates(self, column: int, reader: DateReader) -> Address:
        if (form := b"" if reader.format is None else _date_format(reader.format)) is None:
            what = f"the date format {reader.format!r} in the column {self.label(column)}"
            raise refusal(
                what, "A library reads ISO 8601, and formats of %Y, %m, %d, %H, %M and %S."
            )
        dates: dict[str, Word] = {
            "parser": self._parser(parsers.parse_formatted if form else parsers.parse_time),
            "format": self._image.text(form.decode()),
            "takes_local": reader.zones != "required",
            "takes_zoned": reader.zones != "refused",
        }
        return self._image.records(records.DATES, dates)

    def _codes(self, column: int, coder: Coder, are_hashes: bool = False) -> Address:
        def code_of(cell: Any) -> int:
            is_unchanged = are_hashes and coder[cell] == hash_cell(cell) % 2**32
            return records.UNCHANGED if is_unchanged else coder[cell]

        def of_whole(number: int) -> int:
            return code_of(number) if are_hashes else _code_of_whole(coder, number)

        self.check_categories(column, coder)
        texts, numbers = {}, {}
        for value, code in coder.items():
            if isinstance(value, str):
                texts[value] = code
            elif not is_missing(value) and abs(value) < 2**53:  # type: ignore[arg-type]
                number = float(value)  # type: ignore[arg-type]
                numbers[number] = code if are_hashes else coder.__missing__(number)
        for text in filter(_WHOLE_NUMBER.fullmatch, texts):  # A step may turn 7 into "7".
            numbers.setdefault(float(text), of_whole(int(text)))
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
            "text": set(map(code_of, _UNSEEN_TEXTS)),
            "whole": set(map(of_whole, _UNSEEN_WHOLE)),
            "fraction": {coder[probe] for probe in _UNSEEN_FRACTIONS},
        }
        # Some steps take white space for a missing value.
        if spaces := spaces_that(lambda space: code_of(space * 99) not in unseen["text"]):
            codes["spaces"] = image.text_table(spaces)
            unseen["blank"] = {code_of(space * 99) for space in spaces}
        for field, found in unseen.items():
            if len(found) != 1:
                raise refusal(f"the way in which its steps encode the column {self.label(column)}")
            codes[field] = found.pop()
        return image.records(records.CODES, codes)
