"""Predicting on Dask arrays and frames."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from earlyvote.extras import install_command
from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.pickled_model import Method, PickledModel

try:
    import cloudpickle
    import dask
except ImportError:
    raise ImportError(f"earlyvote.dask needs Dask: {install_command('dask')}") from None

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["predict", "predict_proba"]

Categories = dict[Hashable, list[Hashable]]


def predict(fast: object, data: Any) -> Any:
    """Give the labels or numbers for the rows of a Dask collection, lazily.

    The model goes to each worker once, and each task predicts on one thread.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, EarlyVoteRegressor or a cascade
        Fitted. It is not changed.
    data : dask.array.Array or dask.dataframe.DataFrame
        With the columns that ``fast.predict`` takes.

    Returns
    -------
    dask.array.Array of shape (n_rows,) or (n_rows, n_outputs), or a Dask series or frame
        A frame gives a series named "prediction", with the frame's index and partitions. For
        several outputs it gives a frame, of "prediction_0" and so on.
    """
    return _apply(fast, data, "predict")


def predict_proba(fast: object, data: Any) -> Any:
    """Give the probabilities for the rows of a Dask collection, lazily, as `predict` gives labels.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, TwoStageKNNClassifier or CascadeClassifier
        Fitted. It is not changed.
    data : dask.array.Array or dask.dataframe.DataFrame
        With the columns that ``fast.predict_proba`` takes.

    Returns
    -------
    dask.array.Array of shape (n_rows, n_classes), or dask.dataframe.DataFrame
        Of float64. A frame gives a frame with its own index, whose columns are ``fast.classes_``.
        Several outputs' probabilities lie side by side, as "0_LABEL", "1_LABEL" and so on.
    """
    return _apply(fast, data, "predict_proba")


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
    # One key of the graph, which all tasks share. Scattered data would be lost with its worker.
    shared = dask.delayed(pickled, name=f"earlyvote-model-{pickled.digest}", traverse=False)
    if not is_array:
        meta = _answer_frame(data._meta, pickled, {})
        return data.map_partitions(_answer_frame, shared, _unify(data, pickled.wanted), meta=meta)
    within_rows, meta = list(range(1, data.ndim)), pickled.no_answers
    whole_rows = data.rechunk(dict.fromkeys(within_rows, -1))
    return whole_rows.map_blocks(
        _answer_block,
        shared,
        drop_axis=within_rows[meta.ndim - 1 :],  # Several answers take the columns' place.
        chunks=(whole_rows.chunks[0], *meta.shape[1:]),
        meta=meta,
    )


def _unify(data: Any, wanted: list[ColumnSpec]) -> Any:
    """Lazily list each column's categories, where they are "unknown" and the model reads codes.

    Each partition numbers such categories anew, and one process would see them all together.
    """
    by_name, names = {spec.name: spec for spec in wanted}, []
    for place, (name, dtype) in enumerate(data.dtypes.items()):
        spec = by_name.get(name) or (wanted[place] if place < len(wanted) else None)
        if spec and spec.own_codes and dtype.name == "category" and not data[name].cat.known:
            names.append(name)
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
    frame: "pd.DataFrame", pickled: PickledModel, categories: Categories
) -> "pd.Series | pd.DataFrame":
    import pandas as pd

    frame = frame.copy(deep=False)
    for name, values in categories.items():
        frame[name] = frame[name].cat.set_categories(values)
    # From all the labels, so that an empty partition has the type of the others.
    dtype = None if pickled.labels is None else pd.Series(pickled.labels).dtype
    if (answers := pickled.answer(frame)).ndim == 2:
        return pd.DataFrame(answers, frame.index, pickled.names, dtype)
    return pd.Series(answers, frame.index, dtype, name="prediction")
