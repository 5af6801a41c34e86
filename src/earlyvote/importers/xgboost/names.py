"""XGBoost's category names: reading them, restoring truncated ones, and verifying with them.

`earlyvote.inputs.cut_names` explains how releases 3.1 to 3.3 truncate names.
"""

import copy
import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from earlyvote.compiler.lower import CompiledModel
from earlyvote.importers.wrappers import loaded_classes, unwrap
from earlyvote.importers.xgboost.saved import model_of, parse, release_of
from earlyvote.inputs.column import Column
from earlyvote.inputs.cut_names import (
    ADVICE,
    are_cut,
    complete_names,
    cut_names,
    is_unsure,
    recover_names,
)
from earlyvote.inputs.frames import as_frame, split_columns
from earlyvote.inputs.names import match_names
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import ColumnSpec, Schema, Values
from earlyvote.model.model import Model
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.support.aliases import Record, RowsLike

_UNSIGNED_TYPES = {12: np.uint16, 14: np.uint32}  # By the "type" of a column's categories.


class LostNamesError(ValueError):
    """Category names were truncated, and the example is absent or does not show all of them."""

    columns: Sequence[ColumnSpec] = ()
    """The model's columns, for reading an example from a file.

    Those with lost names list no values.
    """


def read_categories(saved: Record) -> dict[int, Values | None]:
    """Return `Schema.categories`. Names that XGBoost may have truncated are marked as unsure."""
    categories = _stored_categories(saved["learner"])
    for place, stored in categories.items():
        # A later release keeps the truncated names of a model that it loads, not always visibly.
        if _has_non_ascii(stored) and (release_of(saved) < (3, 4) or are_cut(stored)):
            categories[place] = recover_names(stored)
    return categories


def _stored_categories(learner: Record) -> dict[int, Values | None]:
    """Return the stored names. There are none before 3.1, or unless the fit was on a frame."""
    places = [place for place, kind in enumerate(learner.get("feature_types", ())) if kind == "c"]
    stored = model_of(learner).get("cats", {}).get("enc", ())
    return {place: _read_values(stored[place]) if len(stored) else None for place in places}


def _read_values(stored: Record) -> list[Hashable] | None:
    # From 3.5, text has a key of its own.
    values = np.array(stored["utf8_bytes" if "utf8_bytes" in stored else "values"])
    if "offsets" not in stored:
        if unsigned := _UNSIGNED_TYPES.get(stored.get("type", 0)):
            values = values.astype(unsigned)  # UBJSON has no such types, and holds them as signed.
        return list(values.tolist())
    text = values.astype(np.uint8).tobytes()
    spans = itertools.pairwise(stored["offsets"])
    return [text[start:end].decode(errors="surrogateescape") for start, end in spans] or None


def _has_non_ascii(values: Values | None) -> TypeGuard[Sequence[str]]:
    return any(isinstance(value, str) and not value.isascii() for value in values or ())


def _non_ascii_schemas(model: Model) -> Iterator[Schema]:
    """Yield the schemas of the XGBoost models in ``model`` with non-ASCII category names."""
    for schema in (part.scorer.schema for part in model.walk()):
        is_xgboosts = schema is not None and schema.conventions.categories == "typed"
        if schema and is_xgboosts and any(map(_has_non_ascii, schema.categories.values())):
            yield schema


def with_example_names(model: Model, example: RowsLike | None) -> Model:
    """Complete the names that XGBoost lost, or raise `LostNamesError`."""
    try:
        return _with_names_from(model, example, has_types=as_frame(example) is not None)
    except LostNamesError as error:
        error.columns = _without_unsure_names(model).columns
        raise


def _without_unsure_names(model: Model) -> Model:
    if (scorer := model.scorer).children:
        return replace(model, scorer=scorer.with_children(_without_unsure_names))
    if not isinstance(scorer, TreeScorer):
        return model
    categories = scorer.schema.categories
    unsure = [place for place, names in categories.items() if any(map(is_unsure, names or ()))]
    return _with_categories(model, {**categories, **dict.fromkeys(unsure, ())})


def _with_categories(model: Model, categories: dict[int, Values | None]) -> Model:
    scorer = model.scorer
    assert isinstance(scorer, TreeScorer)
    schema = replace(scorer.schema, categories=categories)
    return replace(model, scorer=replace(scorer, schema=schema))


def _with_names_from(model: Model, example: RowsLike | None, has_types: bool) -> Model:
    """Complete the names from an example.

    ``has_types`` is False if the example was not a frame. Any categorical dtype is then one that we
    created, and the order of its categories means nothing.
    """
    if not any(_non_ascii_schemas(model)):
        return model
    scorer, rows = model.scorer, None if example is None else CompiledModel(model).features(example)
    if scorer.children:
        complete = partial(_with_names_from, example=rows, has_types=has_types)
        return replace(model, scorer=scorer.with_children(complete))
    assert isinstance(scorer, TreeScorer)
    schema = scorer.schema
    columns, categories = _model_columns(rows, schema), dict(schema.categories)
    for place, names in schema.categories.items():
        if not _has_non_ascii(names):
            continue
        values, listed = _names_in(columns[place], has_types) if columns else ([], [])
        if not any(map(is_unsure, names)):
            if cut_names(listed) == list(names):  # They were truncated, then saved again by 3.4.
                categories[place] = listed
        elif (completed := complete_names(names, values, listed)) is not None:
            categories[place] = completed
        else:
            column = repr(schema.names[place]) if schema.names else place
            source = "the model" if example is None else "the model and the example"
            raise LostNamesError(
                f"The categories of the column {column} cannot be told from {source}. {ADVICE}"
            )
    return _with_categories(model, categories)


def _model_columns(rows: RowsLike | None, schema: Schema) -> list[Column]:
    """Return the example's columns in the model's order, or none if it is not such a table."""
    if (frame := as_frame(rows)) is not None:
        places = match_names(frame.names, schema, frame.library) or range(len(frame.names))
        columns = [frame.columns[place] for place in places]
    else:
        columns = split_columns(rows) if isinstance(rows, np.ndarray) and rows.ndim == 2 else []
    return columns if len(columns) == schema.n_columns else []


def _names_in(column: Column, has_types: bool) -> tuple[list[str], list[str]]:
    """Return the names in a column, and the same list again if its dtype defines their order."""
    names = [value for value in column.factorise().values if isinstance(value, str)]
    # Polars's Categorical, unlike its Enum, has no list of its own.
    is_unlisted = type(column.native).__module__.startswith("polars") and column.type_name != "enum"
    return names, names if has_types and column.kind == "category" and not is_unlisted else []


def reading_true_names(original: object, ours: Model) -> object:
    """Return the original, or a stand-in that passes its XGBoost models codes instead of a frame.

    XGBoost confuses or refuses non-ASCII names, unless both its release and the frame's library are
    the ones used in training. It always reads codes correctly.
    """
    if not (schemas := list(_non_ascii_schemas(ours))):
        return original
    inner, transformers, _ = unwrap(original)
    if isinstance(inner, str | os.PathLike):
        steps = *transformers, FunctionTransformer(partial(_as_codes, schemas[0])), inner
        return Pipeline([(str(place), step) for place, step in enumerate(steps)])
    stand_ins = {id(booster): _taking_codes(booster, schemas) for booster in _boosters_in(original)}
    return copy.deepcopy(original, memo=stand_ins)


def _boosters_in(holder: object) -> Iterator[Any]:
    if isinstance(holder, loaded_classes("xgboost", "Booster")):
        yield holder
    elif isinstance(holder, list | tuple):
        for item in holder:
            yield from _boosters_in(item)
    elif isinstance(holder, BaseEstimator) or hasattr(holder, "predict_proba"):
        yield from _boosters_in(list(vars(holder).values()))


def _taking_codes(booster: Any, schemas: Sequence[Schema]) -> Any:
    """Return a copy that encodes frames first, or the Booster itself if no schema matches it."""
    stored = _stored_categories(parse(booster.save_raw("ubj"))["learner"])
    schema = next((schema for schema in schemas if _is_stored_as(schema, stored)), None)
    if schema is None:
        return booster
    stand_in = booster.copy()
    stand_in.inplace_predict = lambda data, **options: booster.inplace_predict(
        _as_codes(schema, data), **options
    )
    return stand_in


def _is_stored_as(schema: Schema, stored: dict[int, Values | None]) -> bool:
    def agree(names: Values | None, pieces: Values | None) -> bool:
        if not (_has_non_ascii(names) and _has_non_ascii(pieces)):
            return list(names or ()) == list(pieces or ())
        return list(names) in (pieces, recover_names(pieces)) or cut_names(names) == pieces

    ours = schema.categories
    return ours.keys() == stored.keys() and all(agree(ours[p], stored[p]) for p in stored)


def _as_codes(schema: Schema, X: RowsLike) -> RowsLike:
    if as_frame(X) is None:
        return X
    rows = read_rows(X, schema)
    return rows.block(0, rows.n_rows)
