"""The base class of pipeline steps, and the containers in which rows pass between steps.

A step accepts and returns the same containers and dtypes as the transformer that it was converted
from. The next step's precision, and what it counts as missing, depend on them.
"""

import importlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import frame_library, is_sparse
from earlyvote.inputs.frames import as_frame, as_one_array, is_all_sparse
from earlyvote.inputs.numbers import Cell, CellError, locator, refuse_non_finite, to_floats
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import ColumnSpec, Schema
from earlyvote.model.steps.formulas import Formula, NotFusableError, Trace, column_types
from earlyvote.model.steps.operations import ROUND
from earlyvote.support.aliases import Record, RowsLike


class OutputFrame(NamedTuple):
    """The library and column names of the frame that a step returns after ``set_output``."""

    library: Literal["pandas", "polars"]
    names: tuple[str, ...]

    def wrap(self, X: Any) -> Any:
        """Return ``X`` as a frame of this library. A new frame gets the default column names."""
        if frame_library(X) == self.library:
            return X
        if importlib.util.find_spec(self.library) is None:
            # Without the library, return an array. Use floats, since LightGBM would round an array
            # of integers to float32.
            X = np.asarray(X)
            return X.astype(np.float64) if X.dtype.kind in "iu" else X
        library = importlib.import_module(self.library)
        if self.library == "pandas":
            return library.DataFrame(X if frame_library(X) is None else np.asarray(X), copy=False)
        return library.DataFrame(X, orient="row")

    def join(self, parts: Sequence[Any], given: Any) -> Any:
        """Join ``parts`` side by side, with the columns ``names`` and the index of ``given``."""
        parts = list(map(self.wrap, parts))
        if frame_library(parts[0]) is None:
            return np.hstack(parts)
        library = importlib.import_module(self.library)
        if self.library == "pandas":
            if len(parts) > 1:
                parts = [library.concat([p.reset_index(drop=True) for p in parts], axis=1)]
            joined = parts[0].set_axis(list(self.names), axis=1)
            return joined.set_axis(given.index) if frame_library(given) == "pandas" else joined
        columns = [column for part in parts for column in part.get_columns()]
        return library.DataFrame([c.alias(n) for c, n in zip(columns, self.names, strict=True)])


@dataclass(frozen=True, eq=False, repr=False)
class Step(ABC):
    """One fitted transformer of a pipeline. ``schema`` describes its input."""

    kind: ClassVar[str]
    schema: Schema
    output: OutputFrame | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not (self.fits() and (self.output is None or len(self.output.names) == self.width)):
            raise ValueError(f"The {self.schema.owner} is damaged: its arrays do not fit together.")

    @abstractmethod
    def fits(self) -> bool:
        """Whether the step's arrays are consistent with each other.

        A damaged file may break that.
        """

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of output columns."""

    @abstractmethod
    def source(self, column: int) -> int | None:
        """Return the input column that an output column is made from, if there is just one."""

    def lineage(self, names: Sequence[str]) -> list[tuple[Sequence[int], str | None]]:
        """Return, for each output column, the input columns that it reads and its name, if known.

        ``names`` has a name for each input column. Explanations use the result. By default, a
        column without one `source` counts as made from every input column.
        """
        sources, every = map(self.source, range(self.width)), range(len(names))
        return [(every if source is None else (source,), None) for source in sources]

    @abstractmethod
    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        """Return a spec for each input column, given the specs ``later`` for the output columns."""

    def with_blanks(self, given: Sequence[ColumnSpec], later: Sequence[ColumnSpec]) -> "Step":
        """Return a copy of this step that knows how the model spells missing values in its input.

        ``given`` are the whole model's specs for this step's input, and ``later`` for its output.
        """
        return self

    @property
    def is_foreign(self) -> bool:
        """Whether this step, or a step inside it, runs the original transformer's own code."""
        return False

    @property
    def takes_texts(self) -> bool:
        """Whether its input is a sequence of strings, and not a table."""
        return False

    def parts(self) -> Iterator["Step"]:
        """Yield this step, and then the steps inside it."""
        yield self

    @abstractmethod
    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        """Return the output's formulas, given the input's ``columns``, or raise `NotFusableError`.

        ``X`` is a few rows of input, and ``result`` is the step's output for them. Both serve to
        show the dtypes.
        """

    @abstractmethod
    def _transform(self, X: Any) -> Any:
        """Return the transformed rows as an array, a sparse matrix or a frame."""

    def transform(self, X: RowsLike) -> Any:
        result = self._transform(X)
        return result if self.output is None or is_sparse(result) else self.output.join([result], X)

    def to_record(self) -> Record:
        stored = (field.name for field in fields(self) if field.metadata.get("stored", True))
        record = {name: getattr(self, name) for name in stored}
        output = self.output and self.output._asdict()
        return {**record, "kind": self.kind, "schema": self.schema.to_record(), "output": output}

    @classmethod
    def from_record(cls, record: Record, read_step: Callable[[Record], "Step"]) -> "Step":
        """Rebuild a step from `to_record`'s result. ``read_step`` rebuilds any nested steps."""
        schema, output = Schema.from_record(record["schema"]), record["output"]
        return cls(**{**record, "schema": schema, "output": output and OutputFrame(**output)})


def split_counters(steps: Sequence[Step]) -> tuple[Sequence[Step], Sequence[Step]]:
    """Split the steps into the pipeline's own and CatBoost's counters, if the model has them.

    The counters come last. They are part of the CatBoost model, and were not converted from a
    scikit-learn transformer.
    """
    n_own = int(len(steps) > 0 and steps[-1].kind == "counters")
    return steps[: len(steps) - n_own], steps[len(steps) - n_own :]


def run_steps(steps: Sequence[Step], X: RowsLike) -> Any:
    """Transform ``X`` with each step in turn. A `CellError` is restated for the column of ``X``."""
    for place, step in enumerate(steps):
        try:
            X = step.transform(X)
        except CellError as error:
            raise traced(error, steps[:place]) from None
    return X


def fuse_steps(
    steps: Sequence[Step], columns: list[Formula], X: Any, trace: Trace
) -> tuple[list[Formula], Any]:
    """Pass formulas and a few rows ``X`` through the steps. Return the final formulas and rows."""
    for step in steps:
        result = step.transform(X)
        columns, X = in_types_of(result, step.fuse(columns, X, result, trace)), result
    return columns, X


def in_types_of(X: Any, columns: list[Formula]) -> list[Formula]:
    """Add rounding to float32 to the formula of each column that is float32 in ``X``."""
    if isinstance(X, list | tuple):
        return columns
    types = column_types(X)
    if len(types) != len(columns) or any(dtype.char in "egFDGmMSV" for dtype in set(types)):
        raise NotFusableError
    pairs = zip(columns, types, strict=True)
    return [formula.then(ROUND) if dtype.char == "f" else formula for formula, dtype in pairs]


def traced(error: CellError, steps: Sequence[Step]) -> CellError:
    """Restate an error about the steps' output for the earliest column that it can be traced to."""
    for step in reversed(steps):
        if error.cell.made_by is None:
            if (source := step.source(error.cell.column)) is None:
                return error.at(Cell(error.cell.row, error.cell.column, made_by=step.schema.owner))
            error = error.at(Cell(error.cell.row, source))
    return error


def with_names_for(step: Step, reader: Schema | None) -> Step:
    """Replace a step's placeholder output names with those that the next ``reader`` expects.

    The output has placeholders (see `numbered`) if the transformer did not report its names.
    """
    output = step.output
    if output and reader and reader.names and output.names == numbered(reader.n_columns):
        return replace(step, output=output._replace(names=reader.names))
    return step


def numbered(n_columns: int) -> tuple[str, ...]:
    return tuple(map(str, range(n_columns)))


def is_chain(steps: Sequence[Step], n_inputs: int, reader: Schema | None = None) -> bool:
    """Whether each step, and then ``reader``, expects as many columns as it receives."""
    given = [n_inputs, *(step.width for step in steps)]
    return all(
        schema is None or schema.n_columns == width or schema.has_spare_columns((0, width))
        for schema, width in zip([*(step.schema for step in steps), reader], given, strict=True)
    )


def wants_of(steps: Sequence[Step], later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
    for step in reversed(steps):
        later = step.wants(later)
    return list(later)


def with_blanks(
    steps: Sequence[Step], given: Sequence[ColumnSpec], later: Sequence[ColumnSpec]
) -> list[Step]:
    """Call `Step.with_blanks` on each step of a chain."""
    wanted = [given, *(wants_of(steps[place + 1 :], later) for place in range(len(steps)))]
    return [step.with_blanks(*wanted[place : place + 2]) for place, step in enumerate(steps)]


def are_places(places: NDArray[np.int64], count: int) -> bool:
    return bool(((places >= 0) & (places < count)).all())


def one_hot(places: NDArray[np.integer], width: int, dtype: Any, sparse: bool) -> Any:
    """Return (n_rows, width) with a 1 at each of ``places`` (n_rows, n_columns) that is not -1."""
    is_set, shape = places >= 0, (len(places), width)
    if sparse:  # Sparsity changes the result: XGBoost reads an absent entry as missing, not as 0.
        from scipy.sparse import csr_matrix

        starts = np.append(0, np.cumsum(is_set.sum(axis=1)))
        return csr_matrix((np.ones(starts[-1], dtype), places[is_set], starts), shape)
    flags = np.zeros(shape, dtype)
    flags[np.nonzero(is_set)[0], places[is_set]] = 1
    return flags


def read_matrix(X: Any, schema: Schema, dtype: type | None = None) -> Any:
    """Check the columns, and return the array or sparse matrix that scikit-learn would work on."""
    rows = read_rows(X, schema)
    if is_sparse(X):
        return X if X.format in ("csr", "csc") else rows.X
    if rows.names is None:
        # A list's cells may have different types.
        is_list = not hasattr(X, "dtype") and rows.n_rows
        return np.asarray(X if is_list else rows.X, dtype) if dtype else rows.X
    return X.sparse.to_coo().tocsr() if is_all_sparse(X) else as_one_array(X, dtype)


def read_floats(X: Any, schema: Schema) -> Any:
    """Return a float copy of ``X`` in the precision that scikit-learn would use.

    It may hold NaN.
    """
    frame = as_frame(X)
    if frame is None:
        given = getattr(X, "dtype", None)
    else:  # scikit-learn sees a frame's dtype only for pandas, and only with NumPy dtypes.
        is_typed = frame.library == "pandas" and frame.plain_types
        given = np.result_type(*frame.dtypes) if is_typed else None
    is_kept = isinstance(given, np.dtype) and given.isnative and given.char in "ef"
    dtype = np.dtype(given if is_kept else np.float64).type
    # Let the frame's library convert only all-numeric frames, so that an error about text can name
    # its cell.
    matrix = read_matrix(X, schema, dtype if frame is not None and frame.holds_numbers else None)
    if not is_sparse(matrix):
        locate = locator(frame.names if frame else None)
        floats = to_floats(matrix, dtype, locate, parses_text=True)  # As scikit-learn's steps do.
        refuse_non_finite(floats, None, locate)
        # Keep the memory order, which decides how a foreign step's matrix products round.
        return floats.copy("F" if matrix.flags.f_contiguous else "C")
    matrix = matrix.astype(np.float32 if matrix.dtype == np.float32 else np.float64)
    if np.isinf(matrix.data).any():
        cells = matrix.tocoo()
        locate_entry = lambda _, entry: Cell(int(cells.row[entry]), int(cells.col[entry]))  # noqa: E731
        refuse_non_finite(cells.data[None], None, locate_entry)
    return matrix
