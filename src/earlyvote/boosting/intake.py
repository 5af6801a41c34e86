"""Reading rows as each boosting library does: precision, names, categories and missing values."""

import itertools
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import CodedRows, find_codes, kinds_of_columns
from earlyvote.inputs.columns import Columns
from earlyvote.inputs.rows import Rows, SparseRows, is_frame, is_sparse, names_of, read_rows
from earlyvote.inputs.sparse import UsedColumns

LIGHTGBM_ZERO = float(np.float32(1e-35))
"""LightGBM takes any dense value of this size or less for zero."""

_DIALECTS = ("sklearn", "histogram", "xgboost", "lightgbm")


@dataclass(frozen=True, eq=False)
class Intake:
    columns: Columns
    dialect: str
    categories: list[list[Any] | None] = field(default_factory=list)
    """The values behind the codes of each column of categories. None keeps a frame's own codes."""
    category_columns: list[int] | None = None
    """Their places, where those are known. LightGBM only counts a frame's columns of categories."""
    blank_columns: list[int] = field(default_factory=list)
    blank_range: tuple[float, float] = (0.0, 0.0)
    """In those columns, values in this range are missing."""

    def __post_init__(self) -> None:
        places = self.category_columns
        if not (
            self.dialect in _DIALECTS
            and (places is None or len(places) == len(set(places)) == len(self.categories))
            and all(0 <= c < self.columns.count for c in (*(places or ()), *self.blank_columns))
        ):
            raise ValueError("The boosted model is damaged: it reads columns that do not exist.")

    def read(self, X: Any) -> tuple[Rows, type]:
        """Give the rows, and the precision in which their values meet thresholds."""
        if type(X) is np.ndarray and not (self.dialect == "histogram" and self.categories):
            rows = Rows(X, self.columns)
        elif is_frame(X):
            rows = self._read_frame(X)
        elif self.dialect == "histogram" and is_sparse(X):
            raise TypeError(f"{self.columns.owner} takes no sparse input. Pass X.toarray().")
        else:
            rows = read_rows(X, self.columns)
            if self.dialect == "histogram" and self.categories:
                rows = self._coded(rows, self.placed_categories)
        if self.dialect in ("sklearn", "xgboost"):
            return rows, np.float32
        if self.dialect == "lightgbm" and rows.names is None and rows.X.dtype.kind in "iub":
            return rows, np.float32
        return rows, rows.float_type

    def block(
        self, rows: Rows, start: int, stop: int, dtype: type, used: UsedColumns | None
    ) -> NDArray[Any]:
        """Give dense rows with NaN for all that is missing: if sparse, of the ``used`` columns."""
        if used is not None and isinstance(rows, SparseRows):
            absent = np.nan if self.dialect == "xgboost" else 0.0
            entries = rows.entries(start, stop, used, dtype, finite=self.dialect == "sklearn")
            X = entries.dense(0, stop - start, absent)
        else:
            X = rows.block(start, stop, dtype)
        if self.blank_columns:
            low, high = self.blank_range
            blank = self._has_blanks if used is None else self._has_blanks[used.used]
            X = np.where((low <= X) & (high >= X) & blank, dtype(np.nan), X)
        if used is not None and self.dialect == "lightgbm":
            # Thresholds were moved for dense rows, and this is the one value that they misplace.
            X = np.where(X == -LIGHTGBM_ZERO, np.nextafter(X, dtype(-1)), X)
        X.flags.writeable = False
        return X

    @cached_property
    def _has_blanks(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.columns.count), self.blank_columns)

    def _read_frame(self, X: Any) -> Rows:
        names, columns = names_of(X), self.columns
        if self.dialect == "histogram" and self.categories and columns.names:
            if names != list(columns.names) and set(names) >= set(columns.names):
                X = X.select(columns.names) if hasattr(X, "schema") else X[list(columns.names)]
        elif self.dialect == "xgboost" and columns.names:
            columns.check_names(
                [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in names]
            )
            columns = replace(columns, names=None)
        elif self.dialect == "lightgbm" and columns.names:
            # LightGBM reads by position, whatever the names. A known one out of place is a mistake.
            given, fitted = [re.sub(r"\s", "_", str(name)) for name in names], set(columns.names)
            if any(a != b and a in fitted for a, b in zip(given, columns.names, strict=False)):
                columns.check_names(given)
            columns = replace(columns, names=None)
        rows = read_rows(X, columns)
        known = self._find_categories(X, names)
        return self._coded(rows, known) if known else rows

    def _find_categories(self, frame: Any, names: list[Any]) -> dict[int, list[Any] | None]:
        if self.dialect in ("sklearn", "histogram"):
            return self.placed_categories
        kinds = kinds_of_columns(frame)
        found = [place for place, kind in enumerate(kinds) if kind != "number"]
        if self.dialect == "lightgbm" and len(found) == len(self.categories):
            return dict(zip(found, self.categories, strict=True))
        # Where no values are stored for a column, its numbers are the codes.
        known = {
            place: values
            for place, values in self.placed_categories.items()
            if values is not None or kinds[place] == "category"
        }
        typed = {place for place, kind in enumerate(kinds) if kind == "category"}
        if not typed <= set(known) <= set(found) or (
            self.categories and self.category_columns is None
        ):
            raise ValueError(
                f"X has categories in the columns {[names[place] for place in found]}, which are "
                f"not the {len(self.categories)} that had them when {self.columns.owner} was "
                "fitted. Give each column the type that it had then."
            )
        return known

    @property
    def placed_categories(self) -> dict[int, list[Any] | None]:
        return dict(zip(self.category_columns or (), self.categories, strict=False))

    def _coded(self, rows: Rows, known: dict[int, list[Any] | None]) -> Rows:
        names = rows.names or range(self.columns.count)
        return CodedRows(rows, {c: partial(self._code, own, names[c]) for c, own in known.items()})

    def _code(self, known: list[Any] | None, place: Any, values: list[Any], picks: Any) -> Any:
        if known is None:
            return np.append(np.arange(len(values) - 1), np.nan)
        codes = find_codes(values, known, place, np.nan if self.dialect != "xgboost" else -1.0)
        if self.dialect == "xgboost" and self.blank_columns:
            self._refuse_recoding(codes[:-1], place)
        if self.dialect == "xgboost" and (codes == -1).any():
            if not ((garbled := find_codes(_garble(values), known, place, -1.0)) == -1).any():
                return garbled
            if len(unseen := np.flatnonzero(codes[picks] == -1)):
                raise ValueError(
                    f"Column {place!r} holds the category {values[picks[unseen[0]]]!r}, which "
                    f"{self.columns.owner} does not know. Give the column the categories that it "
                    "had in training, so that others become missing."
                )
        return codes

    def _refuse_recoding(self, codes: NDArray[np.float64], place: Any) -> None:
        """XGBoost looks for its ``missing`` among a frame's own codes, and only then recodes."""
        blank, own = self.blank_range[0], np.arange(len(codes))
        if ((own == blank) != (codes == blank)).any():
            raise ValueError(
                f"{self.columns.owner} has missing={blank:g}, which is also a category's code. "
                f"Give column {place!r} the categories that it had in training, in their order."
            )

    def to_plain(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {**plain, "columns": vars(self.columns)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Intake":
        return cls(**{**plain, "columns": Columns(**plain["columns"])})


def _garble(values: list[Any]) -> list[Any]:
    """XGBoost 3.2 joins names as UTF-8, but cuts them apart by their numbers of characters."""
    names = values[:-1]
    if not all(isinstance(name, str) for name in names):
        return values
    joined, ends = "".join(names).encode(), itertools.accumulate(map(len, names), initial=0)
    cut = (joined[a:b].decode(errors="surrogateescape") for a, b in itertools.pairwise(ends))
    return [*cut, None]
