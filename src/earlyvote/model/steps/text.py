"""Steps for text: counting its terms, and weighting the counts by TF-IDF.

When these steps are fused, a text column becomes a new table of the `Trace`, with one column for
each term. A `TermTable` says how to compute it.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.numbers import Cell, CellError, locator, refuse_non_finite
from earlyvote.inputs.schema import NUMBER, TEXT, ColumnSpec
from earlyvote.inputs.texts import read_texts
from earlyvote.model.steps.base import Step, read_floats
from earlyvote.model.steps.formulas import Formula, Labels, NotFusableError, Number, Source, Trace
from earlyvote.model.steps.operations import NO_INFINITY, NOT_HUGE, ROUND, Op
from earlyvote.model.steps.tokens import Analyzer, murmur_hashes
from earlyvote.support.aliases import Record

Norm: TypeAlias = Literal["l1", "l2"] | None
Fills: TypeAlias = Sequence[Callable[[Any], Any]]
"""What earlier steps do to a missing cell, in order."""
COUNT_TYPES = "int64", "int32", "float64", "float32"
_BLOCK_TEXTS = 4096  # The terms of this many texts are kept as Python strings at once.


@dataclass(frozen=True, eq=False, repr=False)
class CountTerms(Step):
    """A ``CountVectorizer``, a ``HashingVectorizer``, or the first half of a ``TfidfVectorizer``.

    Its input is one column of text, and its output a sparse matrix.
    """

    kind = "count_terms"
    analyzer: Analyzer
    vocabulary: Sequence[str] | None
    """The term of each output column. If None, a term's hash chooses its column."""
    n_outputs: int
    is_signed: bool
    """Whether a term with a negative hash counts as -1."""
    binary: bool
    norm: Norm
    dtype: str

    def fits(self) -> bool:
        terms = self.vocabulary
        is_listed = terms is None or len(set(terms)) == len(terms) == self.n_outputs
        is_sound = self.schema.n_columns == 1 and self.n_outputs > 0 and self.dtype in COUNT_TYPES
        return is_listed and is_sound and self.analyzer.fits()

    @property
    def width(self) -> int:
        return self.n_outputs

    @property
    def takes_texts(self) -> bool:
        return True

    def source(self, column: int) -> int:
        return 0

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [TEXT]

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {term: column for column, term in enumerate(self.vocabulary or ())}

    def _transform(self, X: Any) -> Any:
        from scipy.sparse import csr_matrix, vstack

        cells, blocks = read_texts(X, self.schema.owner), []
        for first in range(0, len(cells) or 1, _BLOCK_TEXTS):
            own = enumerate(cells[first : first + _BLOCK_TEXTS], first)
            by_text = [self.analyzer.terms(self.as_text(cell, row)) for row, cell in own]
            columns, signs = self._find_columns(by_text, first)
            starts = np.cumsum([0, *map(len, by_text)])
            kept = np.flatnonzero(columns >= 0)
            arrays = signs[kept].astype(self.dtype), columns[kept], kept.searchsorted(starts)
            blocks.append(csr_matrix(arrays, (len(by_text), self.width)))
            blocks[-1].sum_duplicates()  # Signs that cancel leave an entry of 0.
        counts = vstack(blocks, "csr") if len(blocks) > 1 else blocks[0]
        if self.binary:
            counts.data[:] = 1
        if self.norm is not None:
            counts.data = counts.data.astype("float32" if self.dtype == "float32" else "float64")
        return _normalise(counts, self.norm)

    def as_text(self, cell: object, row: int) -> str:
        """Return a cell as a string, or raise `CellError`."""
        if isinstance(cell, str):
            return cell
        encoding, before = self.analyzer.encoding, f"{self.schema.owner} takes text, but"
        if not isinstance(cell, bytes):
            advice = "Write a missing text as an empty string."
            raise CellError(before, Cell(row, 0), f" holds {repr(cell)[:60]}. {advice}")
        try:
            return cell.decode(encoding, self.analyzer.decode_error)
        except UnicodeError:
            advice = "Decode them first."
            after = f" holds bytes that are not {encoding}. {advice}"
            raise CellError(before, Cell(row, 0), after) from None

    def _find_columns(
        self, by_text: list[list[str]], first_row: int
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """Return the column of each term, or -1 if it has none, and what the term adds there."""
        terms = list(chain.from_iterable(by_text))
        if self.vocabulary is not None:
            found = np.fromiter(map(self._columns.get, terms, repeat(-1)), np.int64, len(terms))
            return found, np.ones(len(terms), np.int8)
        distinct = {term: place for place, term in enumerate(dict.fromkeys(terms))}
        try:
            hashes = murmur_hashes([term.encode() for term in distinct]).astype(np.int64)
        except UnicodeEncodeError as error:
            row = next(row for row, own in enumerate(by_text, first_row) if error.object in own)
            raise CellError(
                f"{self.schema.owner} cannot hash the text at",
                Cell(row, 0),
                ": it holds a lone surrogate, which is not valid Unicode. Remove it.",
            ) from None
        hashes = hashes[np.fromiter(map(distinct.__getitem__, terms), np.intp, len(terms))]
        return np.abs(hashes) % self.width, np.where((hashes < 0) & self.is_signed, -1, 1)

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        text, reader, fills = _find_text(columns[0])
        return TermTable(text, fills, self, reader=reader).add_to(trace)

    def to_record(self) -> Record:
        return {**super().to_record(), "analyzer": asdict(self.analyzer)}

    @classmethod
    def from_record(cls, record: Record, read_step: Callable[[Record], Step]) -> Step:
        analyzer = Analyzer(**record["analyzer"])
        return super().from_record({**record, "analyzer": analyzer}, read_step)


@dataclass(frozen=True, eq=False, repr=False)
class TfIdf(Step):
    """A ``TfidfTransformer``, or the second half of a ``TfidfVectorizer``."""

    kind = "tf_idf"
    sublinear: bool
    """Whether a count c first becomes log(c) + 1."""
    idf: NDArray[np.floating] | None
    norm: Norm

    def fits(self) -> bool:
        idf = self.idf
        return idf is None or (idf.shape == (self.width,) and not np.isnan(idf).any())

    @property
    def width(self) -> int:
        return self.schema.n_columns

    def source(self, column: int) -> int:
        return column

    def wants(self, later: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [NUMBER] * self.width

    @np.errstate(all="ignore")
    def _transform(self, X: Any) -> Any:
        from scipy.sparse import csr_matrix

        values = read_floats(X, self.schema)
        if not is_sparse(values) and values.dtype == np.float16:
            values = values.astype(np.float64)
        counts = csr_matrix(values)
        counts.sum_duplicates()  # A row's norm is summed in the order of its columns.
        self._refuse_non_finite(counts, "Counts cannot be missing.")
        if self.sublinear:
            counts.data = np.log(counts.data) + counts.dtype.type(1)
        if self.idf is not None:
            counts.data *= self.idf[counts.indices]
        if self.norm is not None:
            self._refuse_non_finite(counts, "With sublinear_tf, counts must be positive.")
        return _normalise(counts, self.norm)

    def _refuse_non_finite(self, counts: Any, advice: str) -> None:
        if not np.isfinite(counts.data).all():
            cells, locate = counts.tocoo(), locator(self.schema.names)
            refuse_non_finite(
                cells.data[None],
                advice,
                lambda _, entry: locate(int(cells.row[entry]), int(cells.col[entry])),
            )

    def fuse(self, columns: list[Formula], X: Any, result: Any, trace: Trace) -> list[Formula]:
        if (table := whole_table(columns, trace)) is None or table.weighting is not None:
            raise NotFusableError
        return table._replace(weighting=self).add_to(trace)


class TermTable(NamedTuple):
    """How a fused program computes a table with a column for each term of a text column."""

    text: Source
    fills: Fills
    counting: CountTerms
    weighting: TfIdf | None = None
    reader: Callable[[Any], Any] | None = None
    """What an earlier step makes of every cell, before the ``fills``."""

    def add_to(self, trace: Trace) -> list[Formula]:
        """Give this table a number in the trace, and return a formula for each of its columns."""
        number = len(trace.sources) + len(trace.term_tables)
        trace.term_tables[number] = self
        return [Number(Source(number, term, "float")) for term in range(self.counting.width)]


@dataclass(frozen=True, eq=False)
class Embedding:
    """The product of a table of terms and ``weights`` (n_terms, n_outputs), in their dtype."""

    table: TermTable
    weights: NDArray[Any]


def whole_table(columns: Sequence[Formula], trace: Trace) -> TermTable | None:
    """Return the table of terms of which ``columns`` are all the columns, unchanged, or None."""
    number = getattr(getattr(columns[0], "source", None), "table", -1)
    table: TermTable | None = trace.term_tables.get(number)
    if table is None or table.counting.width != len(columns):
        return None
    rounding = (ROUND,) * (table.counting.dtype == "float32")
    for place, formula in enumerate(columns):
        is_term = isinstance(formula, Number) and formula.source[:2] == (number, place)
        if not (is_term and formula.operations == rounding):  # type: ignore[union-attr]
            return None
    return table


def _find_text(formula: Formula) -> tuple[Source, Callable[[Any], Any] | None, Fills]:
    """Return the input column that a formula passes on, and a `TermTable`'s reader and fills."""
    if not isinstance(formula, Number):
        raise NotFusableError
    source, reader, fills = formula.source, None, list[Callable[[Any], Any]]()
    if isinstance(source, Labels) and source.fills is not None:
        earlier, last = source.fills
        source, reader, before = _find_text(earlier)
        fills += [*before, last]
    elif isinstance(source, Labels) and source.reads is not None:
        earlier, reader = source.reads
        source, *changes = _find_text(earlier)
        if any(changes):
            raise NotFusableError
    for operation in formula.operations:
        if operation.op is Op.FILL and not isinstance(operation.detail.missing, str | bytes):
            fills.append(operation.detail)
        elif not (operation is NOT_HUGE or operation is NO_INFINITY):  # Any text passes those.
            raise NotFusableError
    # What becomes of a null among categories depends on the other columns.
    has_doubtful_nulls = fills and reader is None and source.kind in ("category", "other")
    if not isinstance(source, Source) or has_doubtful_nulls:
        raise NotFusableError
    return source, reader, fills


@np.errstate(all="ignore")
def _normalise(matrix: Any, norm: Norm) -> Any:
    """Divide each row of a CSR matrix by its norm, in place. The sums are always in float64."""
    if norm is not None:
        values, n_rows = matrix.data, matrix.shape[0]
        owners = np.repeat(np.arange(n_rows), np.diff(matrix.indptr))
        # bincount adds strictly in order.
        sums = np.bincount(owners, np.abs(values) if norm == "l1" else values * values, n_rows)
        values /= np.where(sums == 0, 1.0, sums if norm == "l1" else np.sqrt(sums))[owners]
    return matrix
