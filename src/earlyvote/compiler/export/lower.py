"""Lowering a model and its rule to an image, and building a shared library from that."""

import hashlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earlyvote.compiler.explainer import Explainer
from earlyvote.compiler.export import interface
from earlyvote.compiler.export.description import Description, describe
from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.explanations import lower_explainer
from earlyvote.compiler.export.features import is_plain
from earlyvote.compiler.export.heads import respond
from earlyvote.compiler.export.image import Address, Image, Word
from earlyvote.compiler.export.linking import link
from earlyvote.compiler.export.machine import compile_assembly
from earlyvote.compiler.export.programs import Shared
from earlyvote.compiler.export.routines import Routine, object_files
from earlyvote.compiler.export.scorers import Lowered, check_exportable, lower_scorer
from earlyvote.compiler.export.sheets import Sheet
from earlyvote.compiler.export.slots import SlotTable
from earlyvote.compiler.export.targets import TARGETS
from earlyvote.compiler.inputs import InputSpec
from earlyvote.model.model import Model
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.model.steps.base import split_counters
from earlyvote.runtime.library import records

_OUTPUTS = "predict", "predict_proba", "decision_function", "score_samples", "decide", "explain"
"""In the order of their codes."""
_MOST_ROWS, _FEWEST_ROWS, _BLOCK_CELLS = 1 << 14, 64, 1 << 19


class LoweredModel(NamedTuple):
    """All that a library needs, for any target."""

    image: bytes
    functions: list[Routine | str]
    facts: dict[str, interface.Fact]
    description: Description


def lower_model(model: Model, rule: StopRule, explainer: Explainer | None) -> LoweredModel:
    """With an ``explainer``, the library computes SHAP values too."""
    check_exportable(model)
    inputs, image = InputSpec(model), Image(_block_rows(model))
    shared = Shared(
        image, SlotTable(image, inputs.request_columns), image.records(records.FAULT, {})
    )
    lowered = lower_scorer(shared, model)
    shared.slots.check_unread_numbers()
    offered = {*model.head.methods, *["decide"] * model.gives_one_class}
    outputs = {name: _lower_output(lowered, name, rule) for name in _OUTPUTS if name in offered}
    description = describe(model, shared.slots, [*outputs]) | {"explanation": None}
    if explainer is not None:
        outputs["explain"], description["explanation"] = lower_explainer(
            image, explainer, lowered.features
        )
    context = _context(model, shared) | {
        "outputs": image.records(records.OUTPUT, *(outputs.get(name, {}) for name in _OUTPUTS))
    }
    has_text = any(
        isinstance(value, str) for spec in inputs.request_columns for value in spec.values
    )
    if not (context["takes_matrix"] or inputs.has_names or has_text):
        what = "its unnamed columns, in which a number could be either a category or its code"
        raise refusal(what, "Fit the model on a frame whose columns have names.")
    description |= {own: context[own] for own in ("respells", "takes_matrix", "takes_float32")}
    facts = _facts(image, description)
    facts["width"] = [outputs[name]["width"] if name in outputs else 0 for name in _OUTPUTS]  # type: ignore[assignment]
    content, functions = image.finish(context), list(image.functions)
    digest = hashlib.sha256(content + ascii((functions, description)).encode()).hexdigest()
    facts["fingerprint"] = description["fingerprint"] = int(digest[:13], 16)  # Exact as a double.
    return LoweredModel(content, functions, facts, description)


def _facts(image: Image, description: Description) -> dict[str, interface.Fact]:
    """Return what each of the C functions that describe the model returns."""
    explanation = description["explanation"] or {"feature_names": [], "base_values": []}
    names, base_values = explanation["feature_names"], np.array(explanation["base_values"], float)
    return {
        "n_columns": len(description["columns"]),
        "column_name": [image.text(own["name"] or "") for own in description["columns"]],
        "column_type": [image.text(own["type"]) for own in description["columns"]],
        "n_classes": len(description["class_names"]),
        "class_name": list(map(image.text, description["class_names"])),
        "n_features": len(names),
        "feature_name": list(map(image.text, names)),
        "n_scores": len(base_values),
        "base_values": image.address(base_values) if len(base_values) else 0,
    }


def _block_rows(model: Model) -> int:
    """Return a power of two at which the buffers of a block stay within the processor's caches."""
    schemas = (part.scorer.schema for part in model.walk())
    widest = max(len(model.columns), *(schema.n_columns for schema in schemas if schema))
    fitting = _BLOCK_CELLS // (widest + model.scorer.n_scores)
    return min(1 << max(fitting, _FEWEST_ROWS).bit_length() - 1, _MOST_ROWS)


def _lower_output(lowered: Lowered, name: str, rule: StopRule) -> dict[str, Word]:
    image, model, sheet = lowered.image, lowered.model, Sheet(lowered.image)
    if name == "decide" or (name == "predict" and model.can_stop):
        calls, values = lowered.decide(rule, sheet)
        values = values if name == "decide" else values[:1]
    else:
        calls, scores = lowered.scores(sheet)
        values = respond(model.head, name, scores, sheet)
    sheet.store(values, results := image.per_row(np.float64, len(values)))
    call = image.in_order(*calls, sheet.call())
    return {"call": call, "results": image.address(results), "width": len(values)}


def _context(model: Model, shared: Shared) -> dict[str, Word]:
    (image, slots, fault), parts = shared, list(map(InputSpec, model.walk()))
    specs, first_slots = slots.specs, list[Address]()
    for own in slots.by_column:
        first_slots.append(image.records(records.SLOT, *own))
    columns: list[dict[str, Word]] = [
        {
            "name": image.text("" if "\0" in (spec.name or "") else spec.name or ""),
            "label": image.text(slots.label(place)),
            "is_needed": spec.kind != "unused",
            "slots": first_slots[place],
            "n_slots": len(slots.by_column[place]),
        }
        for place, spec in enumerate(specs)
    ]
    names = {spec.name: place for place, spec in enumerate(specs) if spec.name is not None}
    return {
        "message": image.address(image.buffer(records.MESSAGE_BYTES, np.uint8)),
        "problems": image.words(map(image.text, records.PROBLEMS)),
        "fault": fault,
        "block_rows": image.block_rows,
        "columns": image.records(records.COLUMN, *columns),
        "n_columns": len(specs),
        "names": image.text_table(names) if names else 0,
        "respells": any(part.respells for part in parts),
        # XGBoost and LightGBM would read a matrix as the codes of categories, not as their values.
        "takes_matrix": not any(
            part.takes_value_lists and not is_plain(part.model) for part in parts
        ),
        "takes_float32": not any(split_counters(part.model.steps)[0] for part in parts),
        "whole_rows": first_slots[0] if is_plain(model) else 0,
        "sources": image.address(image.buffer(len(specs), np.int64)),
        "arguments": image.address(image.buffer(3, np.int64)),
    }


def build_library(lowered: LoweredModel, name: str, target: str, library: Path) -> None:
    """Write the shared library for a target. ``name`` is the prefix of its symbols."""
    processors = TARGETS[target]
    routines = [own for own in lowered.functions if isinstance(own, Routine)]
    wanted = [
        (routine, interface.version_for(routine, processor, processors))
        for routine in (interface.OPEN_CONTEXT, interface.ANSWER, *routines)
        for processor in processors
    ]
    module = interface.write_interface(name, *lowered[:3], processors)
    with tempfile.TemporaryDirectory() as folder:
        objects = object_files(wanted, work := Path(folder))
        (own := work / "model.o").write_bytes(compile_assembly(module, processors[-1]))
        link(
            [own, *objects], interface.exported_symbols(name, lowered.facts), target, work, library
        )
