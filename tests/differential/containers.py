"""Ways to hand columns to a model. Each takes columns and a random source, and may raise."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse


def _categories(column, random):
    """Give the categories of a typed column: those in use or all, sorted or not."""
    used = np.unique(column.picks[~column.gaps])
    values = column.values[used] if random.random() < 0.6 else column.values
    values = list(dict.fromkeys(values.tolist()))
    if random.random() < 0.4:
        return random.sample(values, len(values))
    return sorted(values, key=lambda value: (isinstance(value, str), value))


def _arrow_column(column, random, typed=False):
    cells = column.values[np.maximum(column.picks, 0)]
    if typed and column.is_category:
        known = _categories(column, random)
        codes = [None if cell is None else known.index(cell) for cell in column.objects([None])]
        dictionary = pa.array(np.array(known, cells.dtype))
        return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32()), dictionary)
    if cells.dtype.kind == "f" and "nan" in column.blank:  # Arrow tells NaN from null.
        return pa.array(column.array(), mask=(column.picks == -1) & ("None" in column.blank))
    return pa.array(cells, pa.array(column.values).type, mask=column.gaps)


def _pandas_category(column, random):
    known = pd.Index(np.array(_categories(column, random), column.values.dtype).tolist())
    if column.values.dtype.kind in "fiu":
        known = known.astype(column.values.dtype)
    codes = np.append(known.get_indexer(column.values), [-1, -1])[column.picks]
    return pd.Categorical.from_codes(codes, known, ordered=random.random() < 0.2)


def _pandas_nullable(column, random):
    if column.values.dtype.kind not in "fiub":
        return pd.Series(column.objects([None])).convert_dtypes()
    cells = pd.array(column.values[np.maximum(column.picks, 0)])
    cells[column.gaps] = pd.NA
    return cells


PANDAS_BACKENDS = {
    "numpy": lambda column, random: column.array(),
    "object": lambda column, random: pd.Series(column.objects(), dtype=object),
    "nullable": _pandas_nullable,
    "arrow": lambda column, random: pd.arrays.ArrowExtensionArray(_arrow_column(column, random)),
}


def pandas_frame(columns, random, backend=None, typed=False):
    """Without a ``backend``, each column draws its own. ``typed`` makes categories Categorical."""
    cells = {}
    for column in columns:
        make = PANDAS_BACKENDS[backend or random.choice(list(PANDAS_BACKENDS))]
        make = _pandas_category if typed and column.is_category else make
        cells[column.name] = make(column, random)
    frame = pd.DataFrame(cells)
    if random.random() < 0.2:
        frame.index = frame.index[::-1] + 3
    return frame


def polars_frame(columns, random, typed=False):
    series = []
    for column in columns:
        own = pl.Series(str(column.name), _arrow_column(column, random))
        if typed and own.dtype == pl.String:
            # Categories of its own, or the codes would depend on the cases that ran before.
            fresh = pl.Categorical(pl.Categories.random()) if hasattr(pl, "Categories") else None
            enum = pl.Enum(_categories(column, random))
            own = own.cast(random.choice([enum, fresh or pl.Categorical]))
        series.append(own)
    return pl.DataFrame(series)


def arrow_table(columns, random, typed=False):
    table = pa.table({str(c.name): _arrow_column(c, random, typed) for c in columns})
    if random.random() < 0.3 and len(table) > 2:
        return pa.concat_tables([table.slice(0, 2), table.slice(2)])
    return table


def requests(columns, fitted, random):
    """Give dicts, and the frame that they stand for. ``fitted`` is the frame of the training."""
    cells, frame = {}, {}
    for column in columns:
        own = fitted[column.name]
        if column.is_category and column.type_name.startswith("huge"):
            raise ValueError("What a frame makes of these depends on its other cells.")
        # None would be a category of its own if the fit had seen it. NaN never becomes one.
        cells[column.name] = column.objects([np.nan if column.is_category else None])
        frame[column.name] = pd.Series(column.objects([np.nan]), dtype=object)
        if isinstance(own.dtype, pd.CategoricalDtype):
            known = own.cat.categories.tolist()
            known += [value for value in frame[column.name].dropna().unique() if value not in known]
            codes = pd.Index(known, object).get_indexer(frame[column.name])
            frame[column.name] = pd.Categorical.from_codes(codes, known)
        elif not column.is_category or column.values.dtype.kind in "fiub":
            frame[column.name] = frame[column.name].astype(np.float64)
    keys = random.sample(list(cells), len(cells))
    rows = [{key: cells[key][row] for key in keys} for row in range(len(columns[0].picks))]
    return [row | {"extra": "x"} for row in rows], pd.DataFrame(frame)


def _rearranged(make, columns, random):
    return make(random.sample(columns, len(columns)), random)


def _widened(make, columns, random):
    return make([replace(columns[0], name="extra"), *columns], random)


def array(columns, random, dtype=None):
    parts = [column.array() for column in columns]
    if any(part.dtype.kind not in "fiub" for part in parts):
        return object_array(columns, random).astype(dtype or object)
    with np.errstate(all="ignore"):
        return np.column_stack(parts).astype(dtype or np.result_type(*parts))


def object_array(columns, random):
    return np.column_stack([column.objects() for column in columns])


def _numbers(columns, random):
    X = array(columns, random)
    return X.astype(float) if X.dtype == object else X


def _swapped(X):
    return X.astype(X.dtype.newbyteorder())


def _read_only(X):
    X.flags.writeable = False
    return X


LAYOUTS = {
    "Fortran array": np.asfortranarray,
    "strided array": lambda X: np.repeat(np.repeat(X, 2, 0), 2, 1)[::2, ::2],
    "reversed array": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "byte-swapped array": _swapped,
    "read-only array": _read_only,
    "np.matrix": np.asmatrix,
    "masked array": np.ma.masked_array,
    "list of arrays": list,
    "pandas without names": pd.DataFrame,
}


def sparse_matrix(columns, random, format, untidy=False):
    """``untidy`` stores some zeros, repeats some cells, and shuffles each row or column."""
    X = _numbers(columns, random)
    make = getattr(sparse, f"{format}_{random.choice(['matrix', 'array'])}")
    if not untidy:
        return make(X)
    chance = np.random.RandomState(random.getrandbits(32)).random_sample
    X = X.T if format == "csc" else X
    rows, places = np.nonzero((X != 0) | (chance(X.shape) < 0.5))
    values = X[rows, places]
    if random.random() < 0.6:
        again = np.flatnonzero(chance(len(rows)) < 0.3)
        rows, places = np.append(rows, rows[again]), np.append(places, places[again])
        values = np.append(values, X[(rows[again] + 1) % len(X), places[again]])
    order = np.lexsort((chance(len(rows)), rows))
    rows, places, values = rows[order], places[order].astype("i4"), values[order]
    if format == "coo":
        return make((values, (rows.astype("i4"), places)), X.shape)
    starts = np.searchsorted(rows, np.arange(len(X) + 1)).astype("i4")
    return make((values, places, starts), X.shape[:: -1 if format == "csc" else 1])


def sparse_pandas(columns, random):
    frame = pd.DataFrame(_numbers(columns, random), columns=[column.name for column in columns])
    return frame.astype(pd.SparseDtype(float, random.choice([0, np.nan])))


TYPED_FRAMES = {
    "pandas with categories": partial(pandas_frame, backend="numpy", typed=True),
    "mixed pandas with categories": partial(pandas_frame, typed=True),
    "Polars with categories": partial(polars_frame, typed=True),
    "reordered pandas with categories": partial(_rearranged, partial(pandas_frame, typed=True)),
    "Arrow with dictionaries": partial(arrow_table, typed=True),
}
FRAMES = {
    **{f"{name} pandas": partial(pandas_frame, backend=name) for name in PANDAS_BACKENDS},
    "mixed pandas": pandas_frame,
    "pandas with an extra column": partial(_widened, pandas_frame),
    "reordered pandas": partial(_rearranged, partial(pandas_frame, backend="numpy")),
    "Polars": polars_frame,
    "reordered Polars": partial(_rearranged, polars_frame),
    "Arrow": arrow_table,
    "Arrow batch": lambda *given: arrow_table(*given).combine_chunks().to_batches()[0],
}
ARRAYS = {
    "array": array,
    "object array": object_array,
    **{f"{t} array": partial(array, dtype=t) for t in ("float16", "float32", "longdouble", "str")},
    **{name: lambda *given, lay=lay: lay(array(*given)) for name, lay in LAYOUTS.items()},
    "list": lambda *given: object_array(*given).tolist(),
    "tuples": lambda columns, _: list(zip(*(column.array() for column in columns), strict=True)),
}
SPARSE = {
    **{f: partial(sparse_matrix, format=f) for f in ("csr", "csc", "coo", "bsr", "lil", "dok")},
    "dia": partial(sparse_matrix, format="dia"),
    **{f"untidy {f}": partial(sparse_matrix, format=f, untidy=True) for f in ("csr", "csc", "coo")},
    "sparse pandas": sparse_pandas,
}
CONTAINERS = TYPED_FRAMES | FRAMES | ARRAYS | SPARSE
