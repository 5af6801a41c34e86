"""What a model expects of its input, worked out once from its steps and its scorer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from earlyvote.inputs.read import reader_for
from earlyvote.inputs.readers.base import Reader
from earlyvote.inputs.readers.requests import ValueListReader
from earlyvote.inputs.requests import Requests, as_pandas, read_requests
from earlyvote.inputs.schema import TEXT, UNKNOWN, ColumnSpec, Schema
from earlyvote.model.model import Model
from earlyvote.model.steps.base import Step, wants_of, with_blanks, with_names_for


class InputSpec:
    """Facts about a model's input, which every plan for that model shares.

    Attributes
    ----------
    has_categories : bool
        Whether the scorer itself looks categories up.
    has_foreign_steps : bool
        Whether some step runs its own code, because it could not be converted.
    hands_rows_on : bool
        Whether the model reads nothing itself, and gives its members the user's rows as they are.
    respells : bool
        Whether the model's library changed the columns' names, as LightGBM does with spaces.
    takes_texts : bool
        Whether its input is a sequence of strings.
    takes_value_lists : bool
        Whether a list of rows may hold either the values of categories or their codes.
    """

    def __init__(self, model: Model) -> None:
        self.model, steps, schema = model, model.steps, model.scorer.schema
        self.has_categories = bool(schema and (schema.categories or schema.ordered_categories))
        self.has_foreign_steps = any(step.is_foreign for step in steps)
        self.hands_rows_on = not steps and schema is None
        self.respells = not steps and schema is not None and schema.respells
        self.takes_texts = bool(steps) and steps[0].takes_texts
        reads_codes = schema is not None and schema.conventions.categories != "by value"
        self.takes_value_lists = not steps and self.has_categories and reads_codes

    @cached_property
    def steps(self) -> Sequence[Step]:
        """The model's steps, each told which spelling of "missing" the later ones learned."""
        if not (steps := self.model.steps):
            return steps
        later = self.model.scorer.columns or [UNKNOWN] * steps[-1].width
        if later[:1] and later[0].name is not None:  # A model of several has names, but no schema.
            reader = Schema(len(later), tuple(str(spec.name) for spec in later), "the model")
            steps = [*steps[:-1], with_names_for(steps[-1], reader)]
        return with_blanks(steps, [TEXT] if self.takes_texts else self.model.columns, later)

    @cached_property
    def columns(self) -> list[ColumnSpec]:
        columns, schema = self.model.columns, self.model.scorer.schema
        if self.takes_value_lists and schema is not None and not schema.categories:
            # LightGBM does not record which columns had ordered categories, so any may hold text.
            return [spec._replace(kind="unknown") for spec in columns]
        return columns

    @cached_property
    def request_columns(self) -> list[ColumnSpec]:
        """The cells of one request. A model that takes texts has no `columns`, but one cell."""
        return [TEXT] if self.takes_texts else self.columns

    @cached_property
    def has_names(self) -> bool:
        return any(spec.name is not None for spec in self.model.columns[:1])

    @cached_property
    def untyped_names(self) -> list[Any]:
        """The columns that the user's own code reads, without saying what dtype it wants."""
        from earlyvote.model.steps.compose import ByColumn  # Most models start without it.

        steps, specs = self.model.steps, self.model.columns
        places = {place for place, spec in enumerate(specs) if spec.kind == "unknown"}
        if steps and isinstance(steps[0], ByColumn):  # A converted step may read the column too.
            for branch in (branch for branch in steps[0].branches if branch.is_foreign):
                wanted = wants_of(branch.steps, [UNKNOWN] * branch.width)
                pairs = zip(branch.places, wanted, strict=False)
                places.update(int(place) for place, spec in pairs if spec.kind == "unknown")
        return [spec.name for place, spec in enumerate(specs) if place in places]

    @cached_property
    def dicts_reach_own_code(self) -> bool:
        """Whether the cells of a dict can reach a step, member or stage that runs its own code."""
        if self.has_foreign_steps or self.hands_rows_on:
            return True
        return self.model.scorer.calls_estimators and self.has_names and bool(self.untyped_names)

    @property
    def signature_bytes(self) -> int:
        """The size of a signature with just the model's own columns."""
        schema = self.model.steps[0].schema if self.model.steps else self.model.scorer.schema
        return 0 if schema is None else len(repr(schema.names)) + 64 * schema.n_columns

    def reader_for(self, X: object) -> Reader:
        if self.takes_texts and self._texts.accepts(X):
            return self._texts
        if self.takes_value_lists and type(X) is not dict and self._value_lists.accepts(X):
            return self._value_lists
        return reader_for(X)

    @cached_property
    def _texts(self) -> Reader:
        from earlyvote.inputs.texts import TEXTS  # Most models start without it.

        return TEXTS

    @cached_property
    def _value_lists(self) -> ValueListReader:
        return ValueListReader(self.columns)

    def tabulate(self, requests: Requests) -> Any:
        """Return the table that requests stand for: `Columns`, or pandas where that is needed."""
        model, table = self.model, read_requests(requests, self.request_columns, self.respells)
        gives_frames = any(part.output for step in model.steps for part in step.parts())
        reads_columns = bool(model.steps) or (
            model.scorer.kind == "linear"
            or (model.scorer.kind == "trees" and model.scorer.can_stop)
        )
        return table if reads_columns and not gives_frames else as_pandas(table, model.columns)
