"""Predicting on Dask arrays and frames."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.support.extras import install_command
from earlyvote.tools.batch_method import Method
from earlyvote.tools.explaining import made_distinct
from earlyvote.tools.pickled_model import PickledModel, blank_for, with_blank

try:
    import cloudpickle
    import dask
except ImportError:
    raise ImportError(f"earlyvote.dask needs Dask: {install_command('dask')}") from None

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["explain", "predict", "predict_proba"]

Categories = dict[Hashable, list[Hashable]]
_CONVERTED = r"True|False|-?[0-9][0-9.e+-]*(?: [0-9:.+-]+)?"  # Booleans, numbers and dates.
_KEEP_OBJECTS = (
    "Dask turns a column of objects into text, unless the frame is made and computed under "
    'dask.config.set({"dataframe.convert-string": False}). Do that, or give the column a type of '
    'its own, such as "category", before Dask gets it.'
)


class _TextColumn(NamedTuple):
    """A string column, which may have held other objects before Dask converted it."""

    place: int
    spec: ColumnSpec
    blanks: tuple[Any, ...]
    """The original column's missing value, None or NaN. Empty if that is not known."""
    is_doubtful: bool
    """Whether the original objects are not in memory, and the model does not list its values."""


def predict(fast: object, data: Any) -> Any:
    """Lazily predict labels or numbers for the rows of a Dask array or frame.

    The model goes to each worker once, and each task predicts on one thread.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, EarlyVoteRegressor or a cascade
        The fitted model, which is not changed.
    data : dask.array.Array or dask.dataframe.DataFrame
        The rows, with the columns that ``fast.predict`` takes.

    Returns
    -------
    dask.array.Array of shape (n_rows,) or (n_rows, n_outputs), or a Dask series or frame
        A frame gives a series named "prediction", with the frame's index and partitions. For
        several outputs it gives a frame, of "prediction_0" and so on.
    """
    return _apply(fast, data, "predict")


def predict_proba(fast: object, data: Any) -> Any:
    """Lazily predict class probabilities for the rows of a Dask array or frame.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, TwoStageKNNClassifier or CascadeClassifier
        The fitted model, which is not changed.
    data : dask.array.Array or dask.dataframe.DataFrame
        The rows, with the columns that ``fast.predict_proba`` takes.

    Returns
    -------
    dask.array.Array of shape (n_rows, n_classes), or dask.dataframe.DataFrame
        The probabilities, as float64. A frame gives a frame with the same index, whose columns are
        ``fast.classes_``. For several outputs the columns are "0_LABEL", "1_LABEL" and so on.
    """
    return _apply(fast, data, "predict_proba")


def explain(fast: object, data: Any) -> Any:
    """Lazily compute SHAP values for the rows of a Dask array or frame.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier or EarlyVoteRegressor
        A tree model, as for `earlyvote.Predictor.explain`.
    data : dask.array.Array or dask.dataframe.DataFrame
        The rows, with the columns that ``fast.explain`` takes.

    Returns
    -------
    dask.array.Array of shape (n_rows, n_features + 1), or dask.dataframe.DataFrame
        A column for each feature, and then "base_value". With several scores, an array has a third
        axis, and a frame's columns are "FEATURE_LABEL" for classes or "FEATURE_0" for outputs.
    """
    return _apply(fast, data, "explain")


def _apply(fast: object, data: Any, method: Method) -> Any:
    is_array = is_instance(data, "dask.array", "Array")
    if not (is_array or is_instance(data, "dask.dataframe", "DataFrame")):
        raise TypeError(
            f"data must be a Dask array or data frame; got {type(data).__name__}. For rows in "
            f"memory, call fast.{method}(data)."
        )
    if data.ndim < 2:
        raise ValueError(
            f"data must have rows and columns, but its shape is {data.shape}. For one column, "
            "pass data[:, None]."
        )
    pickled = PickledModel(fast, cloudpickle, method)
    # All tasks share one key in the graph. A scattered model would be lost if its worker died.
    shared = dask.delayed(pickled, name=f"earlyvote-model-{pickled.digest}", traverse=False)
    if not is_array:
        specs = pickled.specs_of(list(data.columns))
        texts, names = _find_texts(data, specs), _result_names(pickled, list(data.columns))
        meta = _answer_frame(data._meta, pickled, {}, [], names)
        hidden = [dask.delayed(part, traverse=False) for part in (texts, names)]
        return data.map_partitions(
            _answer_frame, shared, _collect_categories(data, specs), *hidden, meta=meta
        )
    within_rows, meta = list(range(1, data.ndim)), pickled.no_answers
    whole_rows = data.rechunk(dict.fromkeys(within_rows, -1))
    return whole_rows.map_blocks(
        _answer_block,
        shared,
        drop_axis=within_rows[meta.ndim - 1 :],  # A 2-D result keeps one axis for its columns.
        new_axis=list(range(data.ndim, meta.ndim)) or None,
        chunks=(whole_rows.chunks[0], *meta.shape[1:]),
        meta=meta,
    )


def _result_names(pickled: PickledModel, columns: list[Hashable]) -> Any:
    """Name the result's columns, for a frame with these input columns."""
    if pickled.method != "explain":
        return pickled.names
    fields = pickled.field_names(columns)
    if pickled.no_answers.ndim == 2:
        return fields
    return made_distinct(f"{field}_{score}" for field in fields for score in pickled.names.tolist())


def _find_texts(data: Any, specs: list[ColumnSpec]) -> list[_TextColumn]:
    """List the string columns that the model reads. Refuse any whose values Dask changed."""
    from pandas.api.types import infer_dtype

    found, sources = [], _source_objects(data)
    for place, ((name, dtype), spec) in enumerate(zip(data.dtypes.items(), specs, strict=True)):
        if spec.kind == "unused" or dtype.name not in ("string", "str", "string[pyarrow]"):
            continue
        if others := [v for v in spec.values if not (isinstance(v, str) or is_missing(v))]:
            raise ValueError(
                f"Column {name!r} holds text, but the model was fitted on values such as "
                f"{others[0]!r}. {_KEEP_OBJECTS}"
            )
        takes_any = spec.kind == "unknown" or spec.known_hashes is not None
        if (objects := sources.get(name)) is None:
            found.append(_TextColumn(place, spec, (), takes_any and name in sources))
            continue
        # CatBoost converts an integer to its digits, just as Dask does.
        harmless = ["string", "empty"] + ["integer"] * (spec.known_hashes is not None)
        if takes_any and (held := infer_dtype(objects.dropna())) not in harmless:
            raise ValueError(
                f"Column {name!r} held {held} values, and is now text. {_KEEP_OBJECTS}"
            )
        are_none = {cell is None for cell in objects[objects.isna()]}
        if len(are_none) > 1 and spec.kind != "number" and not spec.typed:
            raise ValueError(
                f"Column {name!r} held both None and NaN, which the model tells apart. "
                + _KEEP_OBJECTS
            )
        blanks = tuple(None if is_none else np.nan for is_none in are_none)
        found.append(_TextColumn(place, spec, blanks, False))
    return found


def _source_objects(data: Any) -> "dict[Hashable, pd.Series | None]":
    """Return the object columns that a frame was made from, or None for any not in memory."""
    found: dict[Hashable, pd.Series | None] = {}
    for step in data.expr.walk():
        if (kind := type(step).__name__) in ("FromPandas", "ArrowStringConversion"):
            source = step.frame if kind == "FromPandas" else step.frame._meta
            for name, dtype in source.dtypes.items() if source.ndim == 2 else ():
                if dtype.name == "object":
                    found[name] = source.get(name) if kind == "FromPandas" else None
    return found


def _restore_missing(column: "pd.Series", text: _TextColumn) -> "pd.Series":
    """Replace nulls with the original column's missing value, or else with the model's."""
    if text.is_doubtful and text.spec.known_hashes is None:
        is_suspect = column.str.fullmatch(_CONVERTED)
    else:
        is_suspect = column.isin(["True", "False"] * text.is_doubtful)
    if len(suspects := column[is_suspect.fillna(False)]):
        raise ValueError(
            f"Column {column.name!r} holds {suspects.iloc[0]!r}, which may not have been text. "
            + _KEEP_OBJECTS
        )
    if not column.hasnans:
        return column
    return with_blank(column, text.blanks[0] if text.blanks else blank_for(text.spec, column))


def _collect_categories(data: Any, specs: list[ColumnSpec]) -> Any:
    """Lazily collect the categories of columns whose categories are "unknown" to Dask.

    Each partition numbers such categories on its own. A model that reads the codes needs the
    numbering that a single process would give.
    """
    names = [
        name
        for (name, dtype), spec in zip(data.dtypes.items(), specs, strict=True)
        if (spec.own_codes or spec.kind == "unknown" or (spec.typed and not spec.values))
        and dtype.name == "category"
        and not data[name].cat.known
    ]
    if not names:
        return {}
    parts = [dask.delayed(_list_categories)(part) for part in data[names].to_delayed()]
    return dask.delayed(_merge_categories)(parts)


def _list_categories(frame: "pd.DataFrame") -> Categories:
    return {name: column.cat.categories.tolist() for name, column in frame.items()}


def _merge_categories(parts: list[Categories]) -> Categories:
    return {name: list(dict.fromkeys(v for part in parts for v in part[name])) for name in parts[0]}


def _answer_block(block: Any, pickled: PickledModel) -> Any:
    return pickled.answer(block)


def _answer_frame(
    frame: "pd.DataFrame",
    pickled: PickledModel,
    categories: Categories,
    texts: list[_TextColumn],
    names: Any,
) -> "pd.Series | pd.DataFrame":
    import pandas as pd

    frame = frame.copy(deep=False)
    for name, values in categories.items():
        frame[name] = frame[name].cat.set_categories(values)
    for text in texts:
        frame.isetitem(text.place, _restore_missing(frame.iloc[:, text.place], text))
    # Take the dtype from all the labels, so that an empty partition matches the others.
    dtype = None if pickled.labels is None else pd.Series(pickled.labels).dtype
    if (answers := pickled.answer(frame)).ndim > 1:
        return pd.DataFrame(answers.reshape(len(frame), len(names)), frame.index, names, dtype)
    return pd.Series(answers, frame.index, dtype, name="prediction")
