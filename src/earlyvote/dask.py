"""Predicting on Dask arrays and frames."""

from typing import Any

from earlyvote.extras import install_command
from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.schema import ColumnSpec
from earlyvote.pickled_model import PickledModel

try:
    import cloudpickle
    import dask
except ImportError:
    raise ImportError(f"earlyvote.dask needs Dask: {install_command('dask')}") from None

__all__ = ["predict"]


def predict(fast: object, data: Any) -> Any:
    """Label the rows of a Dask collection, lazily.

    The model goes to each worker once, and each task predicts on one thread.

    Parameters
    ----------
    fast : Predictor, EarlyVoteClassifier, TwoStageKNNClassifier or CascadeClassifier
        Fitted. It is not changed.
    data : dask.array.Array or dask.dataframe.DataFrame
        With the columns that ``fast.predict`` takes.

    Returns
    -------
    dask.array.Array of shape (n_rows,), or dask.dataframe.Series
        A frame gives a series named "prediction", with the frame's index and partitions.
    """
    is_array = is_instance(data, "dask.array", "Array")
    if not (is_array or is_instance(data, "dask.dataframe", "DataFrame")):
        raise TypeError(
            f"data must be a Dask array or data frame; got {type(data).__name__}. For rows in "
            "memory, call fast.predict(data)."
        )
    if data.ndim < 2:
        raise ValueError(
            f"data must have rows and columns, but its shape is {data.shape}. For one column, "
            "pass data[:, None]."
        )
    pickled = PickledModel(fast, cloudpickle)
    # One key of the graph, which all tasks share. Scattered data would be lost with its worker.
    shared = dask.delayed(pickled, name=f"earlyvote-model-{pickled.digest}", traverse=False)
    if not is_array:
        _check_codes(data, pickled.wanted)
        return data.map_partitions(_label_frame, shared, meta=_label_frame(data._meta, pickled))
    within_rows = list(range(1, data.ndim))
    return data.rechunk(dict.fromkeys(within_rows, -1)).map_blocks(
        _label_block, shared, drop_axis=within_rows, meta=pickled.classes[:0]
    )


def _check_codes(data: Any, wanted: list[ColumnSpec]) -> None:
    """Each partition numbers "unknown" categories anew, and some models read the numbers."""
    by_name = {spec.name: spec for spec in wanted}
    for place, (name, dtype) in enumerate(data.dtypes.items()):
        spec = by_name.get(name) or (wanted[place] if place < len(wanted) else None)
        if spec and spec.own_codes and dtype.name == "category" and not data[name].cat.known:
            raise ValueError(
                f"Column {name!r} has unknown categories, so each partition has codes of its own, "
                "and this model reads the codes. Give the column the categories that it had in "
                "training, with astype(pandas.CategoricalDtype([...]))."
            )


def _label_block(block: Any, pickled: PickledModel) -> Any:
    return pickled.predict(block)


def _label_frame(frame: Any, pickled: PickledModel) -> Any:
    import pandas as pd

    # From the classes, so that an empty partition has the type of the others.
    dtype = pd.Series(pickled.classes).dtype
    return pd.Series(pickled.predict(frame), frame.index, dtype, name="prediction")
