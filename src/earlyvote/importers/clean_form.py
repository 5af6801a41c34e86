"""The clean form of rows: the same values, in a container that the original model reads correctly.

Verification and audits give it to the original, so that its misreading of a container is not
counted as a difference.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiler.dict_forms import Group
from earlyvote.compiler.dicts import DictPlan, places_of
from earlyvote.compiler.inputs import InputSpec
from earlyvote.compiler.lower import CompiledModel
from earlyvote.compiler.reference import readable
from earlyvote.importers.first_steps import for_first_steps
from earlyvote.importers.wrappers import apply_transformers
from earlyvote.inputs.cell_types import FLOAT, make_column, type_of, types_in
from earlyvote.inputs.clean import clean, clean_for_boosters, clean_for_estimators
from earlyvote.inputs.containers import Columns, frame_library
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.joining import join_results
from earlyvote.inputs.originals import for_library
from earlyvote.inputs.read import converted
from earlyvote.inputs.readers.requests import RequestReader
from earlyvote.inputs.requests import Requests, as_dicts, as_pandas, read_requests
from earlyvote.inputs.schema import Conventions
from earlyvote.model.model import Model
from earlyvote.model.scorers.members import MemberScorer
from earlyvote.model.steps.base import Step, run_steps, split_counters
from earlyvote.model.steps.compose import ByColumn
from earlyvote.model.steps.counters import Counters
from earlyvote.model.steps.foreign import Foreign
from earlyvote.model.steps.linear import has_row_sums
from earlyvote.model.steps.numeric import Binarise, Elementwise
from earlyvote.runtime.outputs import RAW_SCORES
from earlyvote.support.aliases import RowsLike


def for_original(compiled: CompiledModel, X: RowsLike) -> Any:
    """Return the clean form. Requests become the frame they stand for. ``X`` is not changed."""
    model, inputs, X = compiled.model, compiled.inputs, converted(X)
    if (booster := _shared_booster(model)) is not None:
        return for_original(CompiledModel(booster, compiled.target), X)
    if isinstance(reader := inputs.reader_for(X), RequestReader):
        X = _as_table(compiled, X, reader.requests(X))
    if model.steps:
        X = _with_float32_kept(clean(X, inputs.columns), X, model.steps)
    elif model.scorer.schema is None and (boosters := _booster_conventions(model)):
        X = clean_for_boosters(X, inputs.columns, max(c.dense_zero for c in boosters))
    else:
        given, X = X, for_library(X, inputs.columns, model.scorer.schema)
        if isinstance(model.scorer, MemberScorer):
            X = clean_for_estimators(X, model.scorer.learned_columns)
        if _are_alike(children := model.scorer.children):
            X = _with_float32_kept(X, given, children[0].steps)
    X = for_first_steps(model, X)
    _refuse_crashes(model, X)
    return X


def ask_original(
    compiled: CompiledModel, X: RowsLike, ask: Callable[[Any], NDArray[Any]]
) -> NDArray[Any]:
    """Call ``ask`` on the clean form. Dicts go in the same groups that foreign steps get."""
    models = compiled.model.scorer.children if compiled.inputs.hands_rows_on else [compiled.model]
    owner = next((model for model in models if InputSpec(model).has_foreign_steps), None)
    if owner is None or (requests := as_dicts(X)) is None or len(requests.rows) == 1:
        return ask(for_original(compiled, X))
    owned = compiled if owner is compiled.model else CompiledModel(owner, compiled.target)
    # A pipeline may work in place, so it gets copies, and the forms that it took are made again.
    plan, copies = _dict_plan(owned), copy.deepcopy(list(requests.rows))
    runs = plan.run_groups(plan.split(Group.whole(copies)), owned.reference, RAW_SCORES, 1)
    answers = []
    for run in runs:
        rows = [requests.rows[place] for place in run.group.places]
        form = _form_at(plan, run.group._replace(given=rows, rows=rows), run.form)
        answers.append(ask(for_original(compiled, form)))
    return join_results(answers, places_of(runs))  # type: ignore[no-any-return]


def with_example_types(model: Model, example: RowsLike | None, replaces: bool = True) -> Model:
    """Record the example's dtypes, wherever dicts can reach code that is not ours."""
    if example is None:
        return model
    inputs = InputSpec(model)
    if inputs.hands_rows_on and model.scorer.children:
        scorer = model.scorer.with_children(lambda c: with_example_types(c, example, replaces))
        return replace(model, scorer=scorer)
    if not inputs.dicts_reach_own_code or (model.example_types and not replaces):
        return model
    return replace(model, example_types=types_in(example) or model.example_types)


def with_original_steps(model: Model) -> Model:
    """Return the model with the original's own transformers, in any pipeline with a foreign step.

    Nothing is known of the columns in front of a foreign step, so the rows cannot be given a clean
    form. The original may then misread a missing value that our steps read correctly. Those steps
    are verified one by one, so a comparison of the whole model can do without them.

    The same goes for a pipeline with a `RowSum`, whose last bit may cross a tree's threshold.
    """
    model = replace(model, scorer=model.scorer.with_children(with_original_steps))
    pipeline, counters = split_counters(model.steps)
    if not (any(step.is_foreign for step in pipeline) or has_row_sums(pipeline)):
        return model
    whole = Foreign(pipeline[0].schema, pipeline[-1].width, _InTurn(model.originals), False)
    return replace(model, steps=[whole, *counters])


class _InTurn(NamedTuple):
    transformers: Sequence[Any]

    def transform(self, X: Any) -> Any:
        return apply_transformers(self.transformers, X)


def _as_table(compiled: CompiledModel, X: RowsLike, requests: Requests) -> Any:
    inputs, model = compiled.inputs, compiled.model
    if not (requests.by_name and inputs.dicts_reach_own_code):
        return as_pandas(read_requests(requests, inputs.columns, inputs.respells), inputs.columns)
    if inputs.hands_rows_on and (children := model.scorer.children):
        # Our child models take dicts, but the original's may not.
        if inputs.has_names:
            table = read_requests(requests, model.columns, respells=True)
            return as_pandas(_with_example_floats(table, children), model.columns)
        return _as_table(CompiledModel(children[0], compiled.target), X, requests)
    # A pipeline may work in place, so it gets a copy, and the form that it took is made again.
    plan = _dict_plan(compiled)
    run = plan.try_forms(Group.whole(copy.deepcopy(X)), compiled.reference, RAW_SCORES, 1)
    return _form_at(plan, Group.whole(X), run.form)


def _with_example_floats(table: Columns, children: Sequence[Model]) -> Columns:
    """Turn huge integers, which are kept as objects, into floats where the example had those."""
    types = {name: dtype for child in children for name, dtype in child.example_types.items()}
    columns = [
        make_column(list(cells), FLOAT)
        if types.get(str(name)) == FLOAT and all(type_of(cell, FLOAT) == FLOAT for cell in cells)
        else cells
        for name, cells in zip(table.column_names, table.columns, strict=True)
    ]
    return Columns(table.column_names, columns)


def _dict_plan(compiled: CompiledModel) -> DictPlan:
    return DictPlan(compiled.inputs, compiled.reference, compiled.reference, compiled.runner)


def _form_at(plan: DictPlan, group: Group, place: int) -> Any:
    return next(islice(plan.forms(group), place, None)).rows


def _refuse_crashes(model: Model, X: RowsLike) -> None:
    """Raise for rows on which CatBoost, anywhere inside the original, would crash the process."""
    if not any(split_counters(part.steps)[1] for part in model.walk()):
        return
    inputs = InputSpec(model)
    pipeline, counters = split_counters(inputs.steps)
    rows = run_steps(pipeline, readable(copy.deepcopy(X), inputs)) if pipeline else X
    for step in counters:
        assert isinstance(step, Counters)
        step.check_for_original(rows)
    for child in model.scorer.children:
        _refuse_crashes(child, rows)


def _with_float32_kept(cleaned: Any, X: RowsLike, steps: Sequence[Step]) -> Any:
    """Undo the widening of float32 on the way to pandas, where only NumPy's functions read it.

    They compute in float32 whatever the container. Of scikit-learn's steps, so does ``Binarizer``.
    """
    if frame_library(cleaned) != "pandas" or frame_library(X) not in ("polars", "pyarrow"):
        return cleaned
    frame, names = as_frame(X), steps[0].schema.names
    assert frame is not None
    if names and set(names) <= set(frame.names):
        places = [frame.names.index(name) for name in names]
    elif len(frame.names) == steps[0].schema.n_columns:
        places = list(range(len(frame.names)))
    else:
        return cleaned
    narrow = {p for p in places if frame.columns[p].type_name == "float32"}
    kept: set[int] = set()
    widened: set[int] = set()
    for step, read in _first_readers(steps, places):
        is_kept = isinstance(step, Elementwise | Binarise) and narrow.issuperset(read)
        (kept if is_kept else widened).update(read)
    for place in kept - widened:
        if (column := cleaned.iloc[:, place]).dtype == np.float64:
            cleaned.isetitem(place, column.astype(np.float32))
    return cleaned


def _are_alike(children: Sequence[Model]) -> bool:
    """Whether all are pipelines of the same kinds of steps, as the clones in a wrapper are."""
    kinds = {tuple(type(part) for step in own.steps for part in step.parts()) for own in children}
    return len(kinds) == 1 and kinds != {()}


def _first_readers(steps: Sequence[Step], places: list[int]) -> Iterator[tuple[Step, list[int]]]:
    """Yield each step that gets the user's columns at ``places``, with those that it gets."""
    if steps and isinstance(first := steps[0], ByColumn) and not first.selects:
        for branch in first.branches:
            yield from _first_readers(branch.steps, [places[p] for p in branch.places])
    elif steps:
        yield steps[0], places


def _booster_conventions(model: Model) -> list[Conventions]:
    """Return the conventions of XGBoost's and LightGBM's models among those that share the rows."""
    found = []
    for child in model.scorer.children:
        if child.steps:
            continue
        if (schema := child.scorer.schema) and schema.conventions.categories != "by value":
            found.append(schema.conventions)
        found += _booster_conventions(child)
    return found


def _shared_booster(model: Model) -> Model | None:
    """Return the first child, if all are one boosting library's models and get the same rows."""
    children: Sequence[Model] = model.scorer.children
    if model.steps or not children or any(child.steps for child in children):
        return None
    schemas = [child.scorer.schema for child in children]
    rules = {schema.conventions.categories if schema else "by value" for schema in schemas}
    return children[0] if len(rules) == 1 and rules != {"by value"} else None
