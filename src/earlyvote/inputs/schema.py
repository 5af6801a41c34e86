"""A model's input columns, and the conventions by which its library reads them, as data."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from earlyvote.inputs.blanks import Blanks, spelling_of
from earlyvote.inputs.categories import Categories
from earlyvote.inputs.cut_names import is_unsure, recover_names, unsure_codes
from earlyvote.inputs.numbers import is_missing, is_nat
from earlyvote.support.aliases import Record

Values = Sequence[Hashable]


@dataclass(frozen=True)
class Conventions:
    """How a library turns rows into numbers. The defaults are those of scikit-learn's estimators.

    Attributes
    ----------
    to_float32 : {"nothing", "everything", "odd arrays", "odd and object arrays"}
        Which input is rounded to float32 before the model sees it. An array or a list is *odd* if
        its dtype is neither float32 nor float64 in native byte order.
    allow_nan, allow_infinity : bool
    names : {"exact", "any order", "as text", "any order, as text", "by position"}
        How a frame's names are matched. "any order" also ignores other columns. "as text" compares
        ``str(name)``. "by position" takes any names, with underscores for spaces.
    ignored_name : str or None
        A frame's column of this name is dropped, as XGBoost's ranker drops "qid".
    takes_more_columns : bool
        Whether a table that is read by position may have extra columns after the model's. A trimmed
        CatBoost model does not record how many it was fitted on.
    frames : {"as one array", "as one array, then cast", "by column"}
        How a frame or a list is converted to floats. That decides how very large integers round.
    absent : {"zero", "missing", "refused"}
        The meaning of a cell for which a sparse matrix has no entry.
    repeats : {"sum", "last", "by format"}
        How a sparse matrix's duplicate entries for one cell combine. "sum" adds them up unless they
        are float32. "by format" takes the first in a ``csc_matrix``, and otherwise the last.
    dense_zero : float
        A value of this magnitude or less counts as zero. The importer has already moved the
        thresholds for that. The library itself misreads ``-dense_zero`` outside dense rows, so the
        clean form avoids that value.
    categories : {"by value", "typed", "typed in order"}
        "by value" looks up the cells of any container. The other two look up only a frame's
        columns of dtype "category", and read plain numbers as codes. With "typed" the model knows
        those columns' positions. With "typed in order" it may know only their order.
    unknown_category : float or None
        The code of a value that is not among the categories. None refuses it.
    missing_category : float
        The code of a missing cell, unless the model learned that as a category.
    """

    to_float32: Literal["nothing", "everything", "odd arrays", "odd and object arrays"] = "nothing"
    allow_nan: bool = True
    allow_infinity: bool = False
    names: Literal["exact", "any order", "as text", "any order, as text", "by position"] = "exact"
    frames: Literal["as one array", "as one array, then cast", "by column"] = "as one array"
    absent: Literal["zero", "missing", "refused"] = "zero"
    repeats: Literal["sum", "last", "by format"] = "sum"
    dense_zero: float = 0.0
    categories: Literal["by value", "typed", "typed in order"] = "by value"
    unknown_category: float | None = np.nan
    missing_category: float = np.nan
    ignored_name: str | None = None
    takes_more_columns: bool = False

    @property
    def joins_columns(self) -> bool:
        return self.frames != "by column"


class ColumnSpec(NamedTuple):
    """What a model expects in one column, so that a file or cluster need not guess its dtype."""

    name: str | None
    """None for a model that was fitted without names, and so reads by position."""
    kind: Literal["number", "category", "unused", "unknown"]
    """A foreign step may accept anything, so its columns are "unknown"."""
    values: tuple[Hashable, ...] = ()
    """The categories that the model knows, in its order."""
    typed: bool = False
    """Whether a frame's column must have the dtype "category", as for XGBoost and LightGBM."""
    blank_is_none: bool = False
    """Whether a missing cell becomes None instead of NaN, as for an encoder fitted on Polars."""
    own_codes: bool = False
    """Whether the model reads a frame's own codes, so all batches must list the same categories."""
    knows_none: bool = False
    """Whether training saw None, with or without NaN."""
    known_hashes: frozenset[int] | None = None
    """For CatBoost, which accepts any string or integer: the hashes of some learned categories."""
    knows_nan: bool = False
    """Whether training may have seen NaN, with or without None."""
    has_all_hashes: bool = False
    """Whether ``known_hashes`` is complete. For a one-hot column, CatBoost stores only some."""
    knows_nat: bool = False
    """Whether training saw pandas's NaT as a category."""
    is_text: bool = False
    """Whether a vectorizer reads the column as free text. Its kind is then "unknown"."""

    @property
    def blanks(self) -> Blanks:
        return Blanks(self.knows_none, self.knows_nan, self.blank_is_none, self.knows_nat)

    @property
    def tells_blanks(self) -> bool:
        """Whether `blanks` is known for this column. If not, None should be left as it is."""
        return self.kind == "category" or any(self.blanks)

    def with_blanks(self, blanks: Blanks) -> "ColumnSpec":
        return self._replace(**blanks._asdict())


NUMBER, UNUSED, UNKNOWN = (ColumnSpec(None, kind) for kind in ("number", "unused", "unknown"))
TEXT = UNKNOWN._replace(is_text=True)


def most_particular(*uses: ColumnSpec) -> ColumnSpec:
    """Combine the specs of one column that several parts of a model read. The strictest wins."""
    spec = min(uses, key=lambda use: ("category", "number", "unknown", "unused").index(use.kind))
    if not any(use.knows_none or use.knows_nan or use.knows_nat for use in uses):
        return spec
    return spec.with_blanks(_shared_blanks(uses))


def _shared_blanks(uses: Sequence[ColumnSpec]) -> Blanks:
    """Combine the spellings of "missing".

    All parts saw the same cells, so one's evidence serves all.
    """
    for use in uses:
        if use.knows_nat:
            return use.blanks
    for use in uses:
        if use.knows_none and (use.blank_is_none != use.knows_nan):
            return use.blanks
    return max(use.blanks for use in uses)


def with_names(columns: Sequence[ColumnSpec], names: Sequence[str] | None) -> list[ColumnSpec]:
    if names is None:
        return list(columns)
    return [spec._replace(name=str(name)) for spec, name in zip(columns, names, strict=True)]


def estimator_columns(estimator: object) -> list[ColumnSpec]:
    """Describe an estimator that runs its own code.

    Only its columns' number and names are known.
    """
    columns = [UNKNOWN] * getattr(estimator, "n_features_in_", 0)
    return with_names(columns, getattr(estimator, "feature_names_in_", None))


@dataclass(frozen=True, eq=False)
class Schema:
    """The columns that a model was fitted on. `read.read_rows` reads any container against them.

    Only the columns that are not plain numbers are listed, since a model may have millions.

    Attributes
    ----------
    n_columns : int
    names : tuple of str, or None
    owner : str
        The model's name in error messages.
    conventions : Conventions
    categories : dict
        For each categorical column, the values that its codes stand for. None if the model did not
        store them, and so reads a frame's own codes.
    ordered_categories : list or None
        For "typed in order": the values of the first categorical column, the second and so on. None
        if the model was not fitted on a frame, and so reads a frame's own codes.
    missing_columns : list of int
    missing_range : (float, float)
        In ``missing_columns``, values in this range count as missing.
    optional_columns : list of int
        For "any order, as text": the columns that a frame may lack, since nothing reads them. If
        the model did not store such a column's name, the name is empty.
    saw_none, saw_nan : list of int, or None
        The categorical columns that held None, and NaN, in training. None if that was not recorded.
    may_hold_codes : list of int, or None
        For "typed in order": columns outside ``categories`` whose training values lay in the range
        of category codes. ``categories`` has only the columns that were split as categories, and
        ``fit`` may have been told to split other columns than the frame's categorical ones. None if
        this was not recorded.
    """

    n_columns: int
    names: tuple[str, ...] | None
    owner: str
    conventions: Conventions = field(default_factory=Conventions)
    categories: Mapping[int, Values | None] = field(default_factory=dict)
    ordered_categories: Sequence[Values] | None = ()
    missing_columns: Sequence[int] = ()
    missing_range: tuple[float, float] = (0.0, 0.0)
    optional_columns: Sequence[int] = ()
    saw_none: Sequence[int] | None = None
    saw_nan: Sequence[int] | None = None
    may_hold_codes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.names is not None and len(self.names) != self.n_columns:
            raise ValueError("The model is damaged: its names do not match its number of columns.")
        listed = *self.categories, *self.missing_columns, *self.optional_columns
        if not all(0 <= column < self.n_columns for column in listed):
            raise ValueError("The model is damaged: it reads columns that do not exist.")

    def with_conventions(self, **changes: Any) -> "Schema":
        return replace(self, conventions=replace(self.conventions, **changes))

    def with_blanks(self, fitted: Mapping[int, Iterable[object]]) -> "Schema":
        """Record the spellings of "missing". ``fitted`` has each column's training values."""
        found = {column: Blanks.among(values) for column, values in fitted.items()}
        saw_none = [column for column, blanks in found.items() if blanks.knows_none]
        saw_nan = [column for column, blanks in found.items() if blanks.knows_nan]
        return replace(self, saw_none=saw_none, saw_nan=saw_nan)

    def with_categories(self, fitted: Mapping[int, Values]) -> "Schema":
        """Set the categories from each column's training values. All but NaN are categories."""
        categories = {
            column: [
                value for value in values if not is_missing(value) or spelling_of(value) != "NaN"
            ]
            for column, values in fitted.items()
        }
        return replace(self.with_blanks(fitted), categories=categories)

    def blanks_of(self, column: int) -> Blanks:
        values = self.categories.get(column) or ()
        if self.saw_none is not None and self.saw_nan is not None:
            saw_nat = any(is_nat(value) for value in values if type(value) is not str)
            return Blanks.learned(column in self.saw_none, column in self.saw_nan, saw_nat)
        return Blanks.learned(any(value is None for value in values), None)

    @property
    def columns(self) -> list[ColumnSpec]:
        coded = NUMBER._replace(own_codes=True)  # Without stored values, numbers are the codes.
        columns = [coded if self.ordered_categories is None else NUMBER] * self.n_columns
        typed = self.conventions.categories != "by value"
        for place, values in self.categories.items():
            known = tuple(value for value in _readable(values or ()) if not is_missing(value))
            columns[place] = coded
            if values is not None:
                spec = ColumnSpec(None, "category", known, typed)
                columns[place] = spec.with_blanks(self.blanks_of(place))
        for place in self.optional_columns:
            if self.names and not self.names[place]:
                columns[place] = UNUSED
        return with_names(columns, self.names)

    @property
    def respells(self) -> bool:
        """Whether the library may have changed the column names when it stored them."""
        return self.conventions.names in ("as text", "by position")

    @cached_property
    def lookups(self) -> dict[int, Categories | None]:
        """``categories``, ready for looking values up."""
        return {
            column: None if values is None else Categories(values, self.blanks_of(column))
            for column, values in self.categories.items()
        }

    @cached_property
    def ordered_lookups(self) -> list[Categories]:
        return [Categories(values) for values in self.ordered_categories or ()]

    @cached_property
    def has_missing_range(self) -> np.ndarray[Any, np.dtype[np.bool_]]:
        """For each column, whether it is one of ``missing_columns``."""
        return np.isin(np.arange(self.n_columns), self.missing_columns)

    def precision_of(self, dtype: np.dtype[Any], is_array: bool = True) -> type:
        """Return the float type in which the model receives an array, or a list, of this dtype."""
        narrowed = self.conventions.to_float32
        if narrowed == "everything" or dtype == np.float32:
            return np.float32
        keeps_objects = narrowed == "odd arrays" and is_array and dtype.kind == "O"
        is_kept = narrowed == "nothing" or dtype == np.float64 or keeps_objects
        return np.float64 if is_kept else np.float32

    def has_spare_columns(self, shape: tuple[int, ...]) -> bool:
        """Whether a table of this shape has extra columns at its end that the model ignores."""
        is_wider = len(shape) == 2 and shape[1] > self.n_columns
        return is_wider and self.conventions.takes_more_columns

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2:
            way_out = (
                " Reshape your data: for a single row, pass [row] or row.reshape(1, -1)."
                if len(shape) == 1
                else ""
            )
            raise ValueError(f"X must be 2-D (rows by columns), but its shape is {shape}.{way_out}")
        if shape[1] != self.n_columns:
            raise ValueError(
                f"X has {shape[1]} features, but {self.owner} is expecting {self.n_columns} "
                "features as input. Pass the columns that it was fitted on."
            )

    def to_record(self) -> Record:
        return {
            "n_columns": self.n_columns,
            "names": self.names,
            "owner": self.owner,
            "conventions": asdict(self.conventions),
            "categories": [{"column": c, "values": v} for c, v in self.categories.items()],
            "ordered_categories": self.ordered_categories,
            "missing_columns": self.missing_columns,
            "missing_range": self.missing_range,
            "optional_columns": self.optional_columns,
            "saw_none": self.saw_none,
            "saw_nan": self.saw_nan,
            "may_hold_codes": self.may_hold_codes,
        }

    @classmethod
    def from_record(cls, record: Record) -> "Schema":
        categories = {entry["column"]: entry["values"] for entry in record["categories"]}
        conventions = dict(record["conventions"])
        # Earlier releases stored flags for two of XGBoost's misreadings. Every file and pickle is
        # loaded through this method, so they are handled here.
        conventions.pop("ignores_byte_order", None)
        if conventions.pop("cuts_names", False):
            categories = {column: _recovered(values) for column, values in categories.items()}
        return cls(
            **{**record, "conventions": Conventions(**conventions), "categories": categories}
        )


def _recovered(values: Any) -> Values | None:
    are_names = values is not None and all(isinstance(value, str) for value in values)
    return recover_names(values) if are_names else values


def _readable(values: Values) -> Values:
    """Replace each unsure XGBoost name (see `cut_names`) with valid text."""
    spellings = {code: name for name, code in reversed(unsure_codes(values).items())}
    return [
        spellings.get(code, value).encode(errors="replace").decode() if is_unsure(value) else value
        for code, value in enumerate(values)
    ]
