"""The base class of layouts. A layout describes the rows that a cascade takes."""

from earlyvote.inputs.schema import ColumnSpec, Schema
from earlyvote.support.aliases import Record


class RowLayout:
    """Rows of any kind, such as tables, texts or pictures, which the stages get as they come.

    Subclasses describe tables. Each has an intake in `earlyvote.runtime.cascade`, which reads them.
    """

    schema: Schema | None = None

    @property
    def columns(self) -> list[ColumnSpec]:
        """What the cascade expects in each column. Empty if even their number is unknown."""
        return [] if self.schema is None else self.schema.columns

    def to_record(self) -> Record:
        raise TypeError("This cascade belongs to an estimator. Save the estimator.")


class TextLayout(RowLayout):
    """One column of text, as a sequence of strings. Its record is a table's, with no columns."""

    costly, seen = (), (0,)

    def to_record(self) -> Record:
        return {"specs": [], "costly": [], "by_name": False}
