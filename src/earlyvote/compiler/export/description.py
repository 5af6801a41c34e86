"""What an exported library's Python package needs to know about the model, as JSON."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.heads import label_tables
from earlyvote.compiler.export.slots import SlotTable
from earlyvote.model.model import Model
from earlyvote.runtime.library import records

Description: TypeAlias = dict[str, Any]
_TYPES: dict[object, str] = {
    records.AS_DATE: "date",
    records.AS_TEXT: "text",
    records.AS_HASH: "category",
    records.AS_CODE: "category",
    records.AS_DECIMAL: "number",
    records.AS_FLOAT64: "number",
    records.AS_FLOAT32: "number",
}


def describe(model: Model, slots: SlotTable, outputs: list[str]) -> Description:
    head, columns = model.head, []
    for spec, own in zip(slots.specs, slots.by_column, strict=True):
        found = (name for kind, name in _TYPES.items() if any(s["kind"] == kind for s in own))
        declared = "number" if spec.kind == "unknown" else spec.kind
        is_hashed = spec.known_hashes is not None
        columns.append({"name": spec.name, "type": next(found, declared), "is_hashed": is_hashed})
    labels = [] if head.labels is None else head.labels
    tables = list(map(_listed, labels if isinstance(labels, list) else [labels]))
    schemas = [part.scorer.schema for part in model.walk() if part.scorer.schema]
    return {
        "columns": columns,
        "classes": tables if len(tables) > 1 else tables[0] if tables else None,
        "class_names": [str(label) for table in tables for label in table],
        "labels": list(map(_listed, label_tables(head))),
        "outputs": {name: _form(model, name) for name in outputs if name != "decide"},
        "narrows_odd_arrays": any(own.conventions.to_float32.startswith("odd") for own in schemas),
        "takes_texts": bool(model.steps) and model.steps[0].takes_texts,
        "decides": "decide" in outputs,
    }


def _listed(labels: NDArray[Any]) -> list[Any]:
    listed = [own.item() if isinstance(own, np.generic) else own for own in labels.tolist()]
    if labels.dtype.kind in "mM" or not all(isinstance(own, str | int | float) for own in listed):
        what = f"its labels, such as {labels[0]!r}"
        raise refusal(what, "Fit the model on labels that are text or numbers.")
    return listed


def _form(model: Model, method: str) -> Description:
    """Return the dtype of a method's result, and the shape of one row in each of its arrays."""
    with np.errstate(all="ignore"):
        sample = model.head.methods[method](np.ones((1, model.head.n_scores)))
    arrays = sample if isinstance(sample, list) else [sample]
    dtype = "O" if arrays[0].dtype.kind == "T" else arrays[0].dtype.str
    shapes = [list(array.shape[1:]) for array in arrays]
    return {"dtype": dtype, "shapes": shapes, "is_list": isinstance(sample, list)}
