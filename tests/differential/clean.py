"""The clean form of a case: the same values, in a container that the original reads rightly.

It is built from the drawn columns and from the training rows, with none of earlyvote's code.
"""

import contextlib
import copy
import datetime
from unittest import mock

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import sklearn
from scipy import sparse
from sklearn.ensemble import VotingClassifier
from sklearn.impute import MissingIndicator, SimpleImputer

from tests.differential.columns import TINY

SPARSE_NAN_GOES_RIGHT = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 10)


class NoAnswerError(ValueError):
    """The fitted model does not show which answer is right."""


def clean_form(X, columns, fitted):
    """``columns`` are those that ``X`` was made from, in the order of the fit."""
    if sparse.issparse(X) or _is_all_sparse(X):
        return _clean_sparse(X, fitted)
    if isinstance(X, np.ndarray):
        X = X.astype(X.dtype.newbyteorder("="), subok=True)
        X = np.ascontiguousarray(X) if X.dtype == np.longdouble else X  # For XGBoost's strides.
    if isinstance(X, np.ma.MaskedArray) and X.dtype == np.float32 and not np.ma.is_masked(X):
        X = np.asarray(X)  # Weights would widen it.
    if isinstance(X, pa.RecordBatch):
        X = pa.table(X)
    if fitted.library.startswith("CatBoost") and fitted.shape in ("no pipeline", "own categories"):
        return X
    names = _names(X)
    if names is None or not {str(column.name) for column in columns} <= set(names):
        places = range(len(columns))
    else:
        places = [names.index(str(column.name)) for column in columns]
    if _reads_typed_columns(fitted) and names is not None:
        return _with_typed_columns(X, places, columns, fitted)
    changed = {}
    for place, (at, column) in enumerate(zip(places, columns, strict=True)):
        if (cells := _as_learned(X, at, place, column, fitted)) is not None:
            changed[at] = cells
    return _with_cells(X, changed)


@contextlib.contextmanager
def lightgbm_reads_as_dense():
    """Outside dense rows, LightGBM takes ``-TINY`` for less than zero. Hand it zero there.

    This happens at the Booster, since a pipeline's steps may make such rows.
    """
    predict = lightgbm.Booster.predict

    def predict_as_dense(booster, data, *arguments, **options):
        return predict(booster, _without_least_zero(data), *arguments, **options)

    with mock.patch.object(lightgbm.Booster, "predict", predict_as_dense):
        yield


def _without_least_zero(X):
    if isinstance(X, pl.DataFrame):
        return X.with_columns(pl.col(pl.Float32, pl.Float64).replace(-TINY, 0.0))
    if isinstance(X, pa.Table):
        for place, column in enumerate(X.columns):
            if column.type in (pa.float32(), pa.float64()):
                zeroed = pc.if_else(pc.equal(column, -TINY), pa.scalar(0, column.type), column)
                X = X.set_column(place, X.field(place), zeroed)
    elif sparse.issparse(X) and (_entries(X) == -TINY).any():
        X = copy.deepcopy(X) if X.format in ("csr", "csc") else X.tocsr()
        X.data[X.data == -TINY] = 0
    return X


def _is_all_sparse(X):
    return isinstance(X, pd.DataFrame) and all(isinstance(d, pd.SparseDtype) for d in X.dtypes)


def _is_compressed(X):
    return sparse.issparse(X) and X.format in ("csr", "csc")


def _clean_sparse(X, fitted):
    has_steps = fitted.shape not in ("no pipeline", "own categories")
    is_scikit_learn = not fitted.library.startswith(("XGBoost", "LightGBM", "CatBoost"))
    values = X.to_numpy(float) if _is_all_sparse(X) else _entries(X)
    if is_scikit_learn and SPARSE_NAN_GOES_RIGHT and (values != values).any():
        if has_steps or not _is_all_sparse(X):
            raise NoAnswerError("This scikit-learn refuses NaN in sparse rows, or sends it right.")
        return X.sparse.to_dense()
    if fitted.library.startswith("XGBoost") and not has_steps and _is_compressed(X):
        X = _last_entries(X, fitted)
    if _is_all_sparse(X) or X.format != "csc":
        return X
    order = np.lexsort((X.indices, np.repeat(np.arange(X.shape[1]), np.diff(X.indptr))))
    return type(X)((X.data[order], X.indices[order], X.indptr), X.shape)


def _last_entries(X, fitted):
    """XGBoost takes a row with as many entries as columns for full, even if some are repeats."""
    model = getattr(fitted.estimator, "regressor_", fitted.estimator)
    if not hasattr(model, "missing"):
        return X
    missing = np.float32(model.missing if fitted.form == "estimator" else np.nan)
    outer, cells = np.repeat(np.arange(len(X.indptr) - 1), np.diff(X.indptr)), {}
    rows, columns = (outer, X.indices) if X.format == "csr" else (X.indices, outer)
    for row, column, value in zip(rows, columns, X.data, strict=True):
        if value == value and np.float32(value) != missing:
            cells[row, column] = value
    places = np.array(list(cells), np.int32).reshape(-1, 2).T
    return type(X)((np.array(list(cells.values()), X.dtype), tuple(places)), X.shape)


def _names(X):
    if isinstance(X, pa.Table):
        return X.column_names
    return list(map(str, X.columns)) if isinstance(X, pd.DataFrame | pl.DataFrame) else None


def _cells(X, place):
    """Give a column's values, each missing one spelled as scikit-learn gets it from there."""
    if isinstance(X, pl.DataFrame | pa.Table | pa.RecordBatch):
        column = X.to_series(place).to_arrow() if isinstance(X, pl.DataFrame) else X.column(place)
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return [np.nan if c is None and is_number else c for c in column.to_pylist()]
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, place].astype(object).tolist()
    if sparse.issparse(X):
        return X.toarray()[:, place].tolist()
    if isinstance(X, np.ndarray):
        return np.asarray(X)[:, place].tolist()
    return [row[place] for row in X]


def _holds_objects(X, place):
    if isinstance(X, pd.DataFrame):
        return X.dtypes.iloc[place] == np.dtype(object)
    return isinstance(X, list) or getattr(X, "dtype", None) == np.dtype(object)


def _parts(estimator):
    return list(estimator.get_params().values())


def _as_learned(X, at, place, column, fitted):
    """Give a column's cells with each spelled as in the fit, or None if it needs no change."""
    given, trained = _cells(X, at), _cells(fitted.X, place)
    imputers = [
        part
        for part in _parts(fitted.estimator)
        if isinstance(part, MissingIndicator)
        or (isinstance(part, SimpleImputer) and part.strategy in ("most_frequent", "constant"))
    ]
    is_blank = [pd.isna(cell) for cell in given]
    blanks = {cell is None for cell in trained if pd.isna(cell)}
    saw_none, saw_nan = True in blanks, False in blanks
    is_arrow = isinstance(fitted.X, pa.Table | pa.RecordBatch)
    if is_arrow and saw_none and pa.types.is_dictionary(fitted.X.schema.types[place]):
        raise NoAnswerError("Arrow gave the fit some category in the place of each null.")
    if any(is_blank) and imputers:
        _check_imputers(X, at, given, column, saw_none, saw_nan, imputers)
    if not column.is_category:
        has_na = any(cell is pd.NA for cell in given) and _holds_objects(X, at)
        return [np.nan if cell is pd.NA else cell for cell in given] if has_na else None

    # skrub spells a float32 and finds a null string only in a column of their own type.
    is_typed = isinstance(X, pl.DataFrame | pa.Table) or column.type_name == "float32"
    if is_typed and "TableVectorizer" in repr(_parts(fitted.estimator)):
        return None
    if column.type_name.startswith("huge"):
        given = _huge_as_learned(given, trained, fitted.X, place)
    days = {_day(cell): cell for cell in trained if _day(cell)}
    days |= _days_of_encoders(fitted.estimator, days)
    cells = []
    for cell, blank in zip(given, is_blank, strict=True):
        if blank:
            is_none = saw_none and (cell is None or not saw_nan)
            cells.append(None if is_none else np.nan)
        else:
            cells.append(days.get(_day(cell), cell))
    # Floats are as the fit saw them. As objects, all the columns would get another precision.
    arrays = X, *(fitted.X if isinstance(fitted.X, list) else [fitted.X])
    are_floats = all(isinstance(own, np.ndarray) and own.dtype.kind == "f" for own in arrays)
    is_narrow = are_floats and np.__version__.startswith("1.") and X.itemsize < 8
    if are_floats and not (is_narrow or column.type_name.startswith("huge")):
        return None
    # The libraries round huge integers, and turn Arrow's dictionaries and times into other values.
    is_frail = column.type_name.startswith(("huge", "date", "decimal")) or any(is_blank)
    # NumPy 1 takes a narrow float for any category that rounds to it.
    is_frail |= np.__version__.startswith("1.") and any(isinstance(c, float) for c in given)
    return cells if is_frail else None


def _days_of_encoders(estimator, days):
    """An encoder that got Polars's dates as an array knows them as NumPy's own."""
    found = {}
    for encoder in _encoders_in(estimator):
        for known in encoder.categories_:
            if known.dtype == np.dtype("datetime64[D]"):
                found |= {_day(value): value for value in known if _day(value) in days}
    return found


def _encoders_in(estimator):
    """Yield the fitted encoders in a pipeline. A ColumnTransformer's parameters are unfitted."""
    if hasattr(estimator, "categories_"):
        yield estimator
    for name in ("_preprocessor", "_categorical_encoder"):  # The trees' own.
        if (part := getattr(estimator, name, None)) is not None:
            yield from _encoders_in(part)
    for member in getattr(estimator, "estimators_", ()):
        if hasattr(member, "steps"):
            yield from _encoders_in(member)
    for name in ("steps", "transformers_"):
        for entry in getattr(estimator, name, ()):
            if isinstance(entry, tuple):  # skrub's are the keys of a dict.
                yield from _encoders_in(entry[1])


def _huge_as_learned(given, trained, X, place):
    """A fit on floats knows a huge integer as the float that it rounds to."""
    present = [cell for cell in trained if not pd.isna(cell)]
    if all(isinstance(cell, float) for cell in present):
        return [cell if pd.isna(cell) else float(cell) for cell in given]
    is_exact = isinstance(X, np.ndarray) or _holds_objects(X, place)
    if (
        isinstance(X, list)
        or not is_exact
        or any(isinstance(cell, float) and cell > 2**53 for cell in given)
    ):
        raise NoAnswerError("The library may have rounded the huge integers, here or in the fit.")
    return given


def _check_imputers(X, at, given, column, saw_none, saw_nan, imputers):
    """An imputer hides what it filled, so its fit may not show which spellings it saw."""
    has_none = any(cell is None for cell in given)
    if not column.is_category and (saw_none or has_none):
        raise NoAnswerError("Nothing shows whether the imputer passed on None among numbers.")
    if any(imputer.missing_values is None for imputer in imputers) and not saw_none:
        raise NoAnswerError("Nothing shows that an imputer of None never saw one.")
    has_nan = any(cell is not None and pd.isna(cell) for cell in given)
    if saw_none and has_nan and (saw_nan or _holds_objects(X, at)):
        is_plain = all(
            cell is None or isinstance(cell, float) or not pd.isna(cell) for cell in given
        )
        if not (saw_nan and is_plain and _holds_objects(X, at)):
            raise NoAnswerError("Nothing shows whether the imputer saw NaN beside None.")


def _day(cell):
    is_time = isinstance(cell, datetime.date | np.datetime64) and not pd.isna(cell)
    return pd.Timestamp(cell) if is_time else None


def _with_cells(X, changed):
    if not changed:
        return X
    if isinstance(X, pd.DataFrame):
        X = X.copy()
        for place, cells in changed.items():
            X.isetitem(place, pd.Series(cells, X.index, object))
        return X
    if isinstance(X, pa.Table | pl.DataFrame):  # Polars rounds the other columns as Arrow does.
        names, series = _names(X), []
        for place, name in enumerate(names):
            if place in changed:
                series.append(pl.Series(name, changed[place], pl.Object))
            else:
                series.append(pl.Series(name, _decoded(X[name])))
        return pl.DataFrame(series)
    if isinstance(X, list):
        rows = enumerate(X)
        return [
            [changed[p][r] if p in changed else c for p, c in enumerate(row)] for r, row in rows
        ]
    X = np.array(X, object)
    for place, cells in changed.items():
        X[:, place] = np.fromiter(cells, object, len(cells))
    return X


def _decoded(column):
    is_coded = isinstance(column, pa.ChunkedArray) and pa.types.is_dictionary(column.type)
    return column.cast(column.type.value_type) if is_coded else column


def _reads_typed_columns(fitted):
    return fitted.library.startswith(("XGBoost", "LightGBM")) and fitted.shape == "own categories"


def _training_categories(X, place):
    if isinstance(X, pd.DataFrame):
        return getattr(X.dtypes.iloc[place], "categories", None)
    if isinstance(X, pl.DataFrame) and X.dtypes[place] in (pl.Enum, pl.Categorical):
        return pd.Index(X.to_series(place).to_arrow().dictionary.to_pylist())
    if isinstance(X, pa.Table) and pa.types.is_dictionary(X.schema.types[place]):
        return pd.Index(X.column(place).combine_chunks().dictionary.to_pylist())
    return None


def _with_typed_columns(X, places, columns, fitted):
    """Give pandas's frame in which each column of categories has the codes of the fit."""
    if not any(column.is_category for column in columns):
        return X
    frame = X.copy() if isinstance(X, pd.DataFrame) else None
    if frame is None:
        frame = pd.DataFrame({name: _cells(X, p) for p, name in enumerate(_names(X))}, dtype=object)
        for at, column in zip(places, columns, strict=True):
            if not column.is_category:
                precision = np.float32 if fitted.library.startswith("XGBoost") else np.float64
                frame.isetitem(at, np.array([_number(c, precision) for c in _cells(X, at)]))
    for place, (at, column) in enumerate(zip(places, columns, strict=True)):
        if not column.is_category:
            continue
        given, known = _cells(X, at), _training_categories(fitted.X, place)
        if fitted.library.startswith("LightGBM") and not isinstance(fitted.X, pd.DataFrame):
            known = None
        if known is None:  # The fit took numbers, so the values are the codes.
            if any(isinstance(cell, str | bytes) or _day(cell) for cell in given):
                raise NoAnswerError("The fit saw no names.")
            if _training_categories(X, at) is not None or not isinstance(X, pd.DataFrame):
                frame.isetitem(at, np.array([_number(cell, np.float64) for cell in given]))
            continue
        if not isinstance(fitted.X, pd.DataFrame) and not all(str(v).isascii() for v in known):
            raise NoAnswerError("XGBoost before 3.4 garbles such names in pandas alone.")
        if known.dtype.kind in "iu" and any(isinstance(c, float) and c > 2**53 for c in given):
            raise NoAnswerError("Such a float may have been rounded from several of the integers.")
        codes = {_day(value) or value: code for code, value in enumerate(known.tolist())}
        found = [-1 if pd.isna(cell) else codes.get(_day(cell) or cell, -2) for cell in given]
        if -2 in found and fitted.library.startswith("XGBoost"):
            raise NoAnswerError("XGBoost has no answer for a category that it never saw.")
        if -2 in found and isinstance(
            fitted.estimator, VotingClassifier
        ):  # Another member may read these by their values.
            pairs = list(zip(given, found, strict=True))
            new = list(dict.fromkeys(cell for cell, code in pairs if code == -2))
            found = [len(known) + new.index(cell) if code == -2 else code for cell, code in pairs]
            known = pd.Index([*known.tolist(), *new])
        frame.isetitem(at, pd.Categorical.from_codes(np.maximum(found, -1), known))
    return frame


def _number(cell, precision):
    if pd.isna(cell):
        return precision(np.nan)
    with np.errstate(all="ignore"):
        return np.array(cell).astype(precision)[()]


def _entries(X):
    return X.data if X.format in ("csr", "csc", "coo") else X.tocoo().data
