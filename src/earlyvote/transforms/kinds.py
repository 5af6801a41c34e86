"""Every kind of step, by the name that its record has."""

from earlyvote.aliases import Record
from earlyvote.transforms.base import Step
from earlyvote.transforms.compose import ByColumn
from earlyvote.transforms.encoders import Lookup, OneHot
from earlyvote.transforms.numeric import Impute, Scale

_KINDS: dict[str, type[Step]] = {c.kind: c for c in (ByColumn, Impute, Lookup, OneHot, Scale)}


def step_from_record(record: Record) -> Step:
    fields = {name: value for name, value in record.items() if name != "kind"}
    return _KINDS[record["kind"]].from_record(fields, step_from_record)
