"""Every kind of step, by the name that its record has."""

from importlib import import_module

from earlyvote.aliases import Record
from earlyvote.transforms.base import Step

_KINDS = {  # By name, so that a model without steps starts without them.
    "by_column": ("compose", "ByColumn"),
    "impute": ("numeric", "Impute"),
    "lookup": ("encoders", "Lookup"),
    "one_hot": ("encoders", "OneHot"),
    "scale": ("numeric", "Scale"),
}


def step_from_record(record: Record) -> Step:
    fields = {name: value for name, value in record.items() if name != "kind"}
    module, name = _KINDS[record["kind"]]
    kind: type[Step] = getattr(import_module(f"earlyvote.transforms.{module}"), name)
    return kind.from_record(fields, step_from_record)
