"""What steps do to each column, written as formulas that can be fused into one program.

A formula is either a `Number`, which is computed for each row, or `Tabled`, which is looked up by a
category's code. Operations after an encoder are applied once to its table, so they cost nothing per
row. A number starts from an input column, or from a `Joint`, which combines several formulas.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.categories import WRONG_TYPE, Categories
from earlyvote.inputs.column import NUMBER_KINDS, Column, Kind
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.numbers import is_null
from earlyvote.model.steps.operations import (
    LARGEST_WHOLE,
    NO_INFINITY,
    NOT_HUGE,
    Floats,
    Join,
    Op,
    Operation,
)

REFUSED = -1
"""The code of a value that the fused program declines, and leaves to the reference route."""


class NotFusableError(Exception):
    """These steps cannot be written as formulas for input of these dtypes."""


class Source(NamedTuple):
    """An input column of the program. Table 0 is the user's rows. Foreign steps make the others."""

    table: int
    column: int
    kind: Kind


@dataclass(frozen=True, eq=False)
class Joint:
    """Values that are computed from several formulas or constants. `Trace.join` makes one."""

    op: Join | Callable[[Floats], Any]
    """A function takes (n_operands, n_rows), and returns (n_outputs, n_rows)."""
    operands: tuple["Formula | float", ...]
    n_outputs: int = 1


class Computed(NamedTuple):
    """One output of a `Joint`."""

    joint: Joint
    place: int = 0
    kind: Kind = "float"


class Parsed(NamedTuple):
    """An input column whose cells ``parser`` turns into numbers, as for dates."""

    column: Source
    parser: "Coder"
    kind: Kind = "float"


class Embedded(NamedTuple):
    """One of the numbers to which a text column is projected."""

    embedding: Any
    """A `text.Embedding`."""
    place: int
    kind: Kind = "float"


class Labels(NamedTuple):
    """Text that a step makes. The program cannot hold text, so only an encoder can read it."""

    encode: Callable[[Callable[[Any], int], list[Hashable], int], "Indexed"]
    """Takes the last three arguments of `Trace.encode`, and does what that does."""
    kind: Kind = "text"
    fills: "tuple[Formula, Callable[[Any], Any]] | None" = None
    """If the step only fills gaps: its input, and what it makes of a missing cell."""
    reads: "tuple[Formula, Callable[[Any], Any]] | None" = None
    """If the step reads each cell as a label: its input, and the function that does so."""


@dataclass(frozen=True)
class Number:
    """A formula that applies ``operations`` in order to a source column."""

    source: Source | Computed | Parsed | Embedded | Labels
    operations: tuple[Operation, ...] = ()

    def then(self, *operations: Operation) -> "Number":
        return Number(self.source, self.operations + operations)


class Coder(dict[Hashable, int]):
    """Maps a cell to its code, or to `REFUSED`. A known value costs one dict look-up."""

    read_column: Callable[[Column], Floats] | None = None
    """A quicker way to map all of a column's cells, if most of them are distinct."""

    def __init__(self, code_of: Callable[[Any], int], known: Iterable[Hashable]) -> None:
        self._code_of, self._takes_nulls = code_of, True
        self.update({value: self.__missing__(value) for value in known})

    def refuse_nulls(self) -> None:
        """Refuse None and pandas's NA, so that the reference route handles them."""
        self._takes_nulls = False
        self.update({value: REFUSED for value in self if is_null(value)})

    def __missing__(self, value: Hashable) -> int:
        is_plain = isinstance(value, str) or (self._takes_nulls and is_null(value))
        if isinstance(value, int | float):
            is_plain = not abs(value) >= LARGEST_WHOLE
        return self._code_of(value) if is_plain else REFUSED


@dataclass(frozen=True, eq=False)
class Code:
    """An integer in ``range(len(refused))`` for each row.

    It is the value of ``number``, or, if there is a ``coder``, the code of the cell in the number's
    source column. ``refused`` marks the codes that the program must decline.
    """

    number: Number
    refused: NDArray[np.bool_]
    coder: Coder | None = None


@dataclass(frozen=True, eq=False)
class Tabled:
    """A formula that looks up a `Code`: ``codes[i]`` gives ``values[i]``, any other ``default``."""

    code: Code
    codes: NDArray[np.intp]
    values: Floats
    default: float = 0.0

    def then(self, *operations: Operation) -> "Tabled":
        values = np.append(self.values, self.default)
        for operation in operations:
            if not operation.is_check:
                values = operation.apply(values)
            elif (refused := operation.refuses(values)).any():
                self.code.refused[self._spread(refused)] = True
        return replace(self, values=values[:-1], default=float(values[-1]))

    def _spread(self, values: NDArray[Any]) -> NDArray[Any]:
        by_code = np.full(len(self.code.refused), values[-1])
        by_code[self.codes] = values[:-1]
        return by_code

    def by_code(self) -> Floats:
        return self._spread(np.append(self.values, self.default))


Formula: TypeAlias = Number | Tabled


class Indexed(NamedTuple):
    """A column as an index into a step's table. Its table row is ``rows[code]``."""

    code: Code
    rows: NDArray[np.intp]

    def look_up(self, table: NDArray[Any]) -> Tabled:
        values = table[self.rows].astype(np.float64)
        return Tabled(self.code, np.arange(len(values)), values)

    def one_hot(self, columns: NDArray[np.integer], outputs: Iterable[int]) -> list[Tabled]:
        """Return a flag for each of ``outputs``, set where ``columns[rows[code]]`` equals it."""
        chosen = columns[self.rows]
        order = np.argsort(chosen, kind="stable")
        ranked = chosen[order]
        groups = (order[slice(*ranked.searchsorted([j, j + 1]))] for j in outputs)
        return [Tabled(self.code, codes, np.ones(len(codes))) for codes in groups]


@dataclass
class Trace:
    """Collects what the program needs besides the output formulas, while steps are fused."""

    sources: Sequence[Sequence[Source]]
    """The columns of each input table."""
    codes: list[Code] = field(default_factory=list)
    checked: list[Number] = field(default_factory=list)
    """Columns that no output uses, but whose values may still have to be refused."""
    joints: list[Joint] = field(default_factory=list)
    """Each comes after the joints that it reads."""
    term_tables: dict[int, Any] = field(default_factory=dict)
    """Each `text.TermTable` by its number. Those numbers follow the input tables'."""

    def columns_of(self, table: int) -> list[Formula]:
        return [
            Number(source, () if source.kind == "float" else (NOT_HUGE,))
            for source in self.sources[table]
        ]

    def check(self, formula: Formula) -> None:
        if isinstance(formula, Number):
            self.checked.append(formula)

    def join(self, op: Join, *operands: Formula | float) -> Number:
        """Return the formula that combines ``operands``, in float64."""
        self.joints.append(joint := Joint(op, operands))
        return Number(Computed(joint))

    def call(
        self, function: Callable[[Floats], Any], operands: Sequence[Formula], n_outputs: int
    ) -> list[Formula]:
        """Return a formula for each output of a NumPy function of several columns (see `Joint`).

        The function's result for a row must not depend on the other rows, or on the memory order.
        """
        self.joints.append(joint := Joint(function, tuple(operands), n_outputs))
        return [Number(Computed(joint, place)) for place in range(n_outputs)]

    def count(self, formula: Formula, size: int) -> Indexed:
        """Use a formula as an index. Its values must be whole numbers in ``range(size)``."""
        if isinstance(formula, Tabled):
            return Indexed(formula.code, formula.by_code().astype(np.intp))
        return self._indexed(Code(formula, np.zeros(size, bool)))

    def encode(
        self, formula: Formula, index_of: Callable[[Any], int], known: Iterable[Hashable], size: int
    ) -> Indexed:
        """Index a column by ``index_of``, which maps a cell to ``range(size)`` or `REFUSED`.

        ``index_of`` must treat alike all numbers that are not among the ``known`` values.
        """
        if isinstance(formula, Tabled):
            index = np.array(list(map(index_of, formula.by_code().tolist())), np.intp)
            formula.code.refused[index == REFUSED] = True
            return Indexed(formula.code, index)
        source, operations = formula.source, formula.operations
        if isinstance(source, Computed | Parsed | Embedded):
            return self.encode(self._among(formula, known), index_of, (), size)
        filled = [o.detail.missing for o in operations if o.op is Op.FILL]

        def code_of(cell: Any) -> int:
            cell = _pass_cell(cell, operations)
            return REFUSED if cell is _DECLINED else index_of(cell)

        if isinstance(source, Labels):
            return source.encode(code_of, [*known, *filled], size)
        coder = Coder(code_of, [*known, *filled, None, np.nan])
        return self._indexed(Code(Number(source), np.zeros(size, bool), coder))

    def _among(self, number: Number, known: Iterable[Hashable]) -> Tabled:
        """Replace a number with a stand-in from a table, unless it is one of ``known`` or NaN."""
        values = np.array([v for v in known if isinstance(v, int | float | np.number)], float)
        values = np.unique(np.append(values[np.isfinite(values)], 0.0))
        # Each known value gets a bin to itself. The last bin, from infinity on, is for NaN.
        edges = np.unique([*values, *np.nextafter(values, np.inf), np.inf])
        stand_ins = np.array([np.nextafter(edges[0], -np.inf), *edges[:-1], np.nan])
        to_bin = NO_INFINITY, Operation(Op.FILL, np.nan, np.inf), Operation(Op.BIN, detail=edges)
        return self.count(number.then(*to_bin), len(stand_ins)).look_up(stand_ins)

    def categorise(
        self, formula: Formula, categories: Categories, kind: Kind, is_accepted: Sequence[bool]
    ) -> Indexed:
        """Index a column by category. "missing" and then "unknown" follow the known categories.

        ``kind`` is the kind of the column in which the cells arrive.
        """
        size = len(categories.values) + 2

        def index_of(cell: Any) -> int:
            code = categories.code_of(cell, kind)  # MISSING and UNKNOWN count from the end.
            return code % size if code != WRONG_TYPE and is_accepted[code] else REFUSED

        return self.encode(formula, index_of, categories.values, size)

    def _indexed(self, code: Code) -> Indexed:
        self.codes.append(code)
        return Indexed(code, np.arange(len(code.refused)))


_DECLINED = object()


def _pass_cell(cell: Any, operations: Sequence[Operation]) -> Any:
    """Apply the operations that come before an encoder to one cell of any type."""
    for operation in operations:
        if operation.op is Op.FILL:
            cell = operation.detail(cell)
        elif operation is NOT_HUGE:  # `Coder` has already refused huge integers.
            continue
        elif not isinstance(cell, int | float):
            if not operation.is_check:
                return _DECLINED
        elif not operation.is_check:
            cell = operation.apply(np.array([cell], np.float64)).item()
        elif operation.refuses(np.array([cell], np.float64)):
            return _DECLINED
    return cell


def holds_numbers(formula: Formula) -> bool:
    return isinstance(formula, Tabled) or formula.source.kind in NUMBER_KINDS


def column_types(X: Any) -> list[np.dtype[Any]]:
    """Return the dtype of each column of a step's output, with object for a non-NumPy dtype."""
    if (frame := as_frame(X)) is None:
        return [X.dtype] * X.shape[1]
    if frame.library == "pandas":
        return [d if isinstance(d, np.dtype) else np.dtype(object) for d in frame.dtypes]
    return [np.dtype(c.type_name if c.kind in ("float", "integer") else "O") for c in frame.columns]


def column_kinds(X: Any) -> list[Kind]:
    if (frame := as_frame(X)) is not None:
        return [column.kind for column in frame.columns]
    if isinstance(X, list | tuple):
        return ["object"] * len(X[0])
    return [Column(np.empty(0, X.dtype)).kind] * X.shape[1]


def rounded(value: float, dtype: np.dtype[Any]) -> float:
    """Round a Python number as NumPy does when it combines it with a float array of this dtype."""
    with np.errstate(all="ignore"):
        return float(np.float32(value) if dtype == np.float32 else value)
