"""Calling an exported model's shared library from Python, with only the standard library."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from operator import itemgetter

TYPE_CHECKING = False  # Importing `typing` would slow the start.
if TYPE_CHECKING:
    from typing import Any

_OUTPUTS = "predict", "predict_proba", "decision_function", "score_samples", "decide", "explain"
_NULL, _NUMBER, _TEXT = range(3)
_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_int64
_FLOATS, _NUMBERS = {float}, {float, int, bool}
_NOT_LISTS = str, bytes, bytearray, set, frozenset
_MOST_RELOADS = 1000
_ONE_ROW = "A dictionary is one row. For several, pass a list of dictionaries or a data frame."


class _Value(ctypes.Structure):
    _fields_ = (
        ("name", _ADDRESS),
        ("type", _COUNT),
        ("number", ctypes.c_double),
        ("text", ctypes.c_char_p),
        ("length", _COUNT),
    )


class _Context:
    """The library's working memory for one thread at a time, and buffers for a single row."""

    def __init__(self, library: Library) -> None:
        self._close, self.address = library.close_context, _ADDRESS(library.open_context())
        if not self.address:
            raise MemoryError("There is no memory for the model's context.")
        self.values = (_Value * len(library.columns))()
        self.cells = list(self.values)
        self.results = (ctypes.c_double * max(library.widths))()

    def close(self) -> None:
        if self.address:
            self._close(self.address)
            self.address.value = None  # As Python exits, the module's own names may be gone.

    __del__ = close


class Library:
    """The model in a folder. Its methods may be called from several threads at once."""

    def __init__(self, folder: str, path: str | None = None) -> None:
        """``path`` names another build of the folder's shared library."""
        with open(os.path.join(folder, "model.json"), encoding="utf-8") as file:
            self.description = about = json.load(file)
        self.columns, self._labels = about["columns"], about["labels"]
        self._names = [column["name"] for column in self.columns]
        self._name = about["name"]
        self._load(path or os.path.join(os.path.abspath(folder), about["library"]))

        self.open_context = self._function("open", _ADDRESS)
        self.close_context = self._function("close", None, _ADDRESS)
        self._message = self._function("message", ctypes.c_char_p, _ADDRESS)
        request = ctypes.c_int, _ADDRESS, ctypes.c_int, _ADDRESS
        self._from_matrix = self._function("from_matrix", *request, _COUNT, _COUNT, _ADDRESS)
        self._from_values = self._function("from_values", *request, _COUNT, _COUNT, _ADDRESS)
        self._from_arrow = self._function("from_arrow", *request, _ADDRESS, _COUNT, _ADDRESS)
        self.widths = list(map(self._function("width", _COUNT, _COUNT), range(len(_OUTPUTS))))

        self.narrows = about["narrows_odd_arrays"]
        self._idle: list[_Context] = []
        self._pack = struct.Struct(f"{len(self.columns)}d").pack
        types = {column["type"] for column in self.columns}
        self._holds_numbers = about["takes_matrix"] and types == {"number"}
        self._has_hashed = any(column["is_hashed"] for column in self.columns)
        self._pick = itemgetter(*self._names, self._names[0])  # Never a lone cell, for one column.

    def _load(self, path: str) -> None:
        """Load the file that is at ``path`` now, even if this process has loaded an earlier one.

        The system hands out the earlier one for as long as the path is spelled the same way.
        """
        folder, file = os.path.split(path)
        for n_dots in range(_MOST_RELOADS):
            self._native = ctypes.CDLL(os.path.join(folder, *"." * n_dots, file))
            if self._function("fingerprint", _COUNT)() == self.description["fingerprint"]:
                return
        raise ImportError(f"{path} and model.json are from different exports. Export it again.")

    def __enter__(self) -> Library:
        return self

    def __exit__(self, *_: object) -> None:
        """Unload the shared library. No call may be running, and none may follow."""
        while self._idle:
            self._idle.pop().close()
        ctypes.CDLL(None).dlclose(_ADDRESS(self._native._handle))

    def _function(self, suffix: str, result: Any, *arguments: Any) -> Any:
        function = self._native[f"{self._name}_{suffix}"]
        function.restype, function.argtypes = result, arguments
        return function

    def methods(self) -> dict[str, Callable[[Any], Any]]:
        """Return ``predict``, and each other method that the model has."""
        methods = {name: self._method(name) for name in self.description["outputs"]}
        if self.description["decides"]:
            methods["decide"] = lambda X: self._decide(X)
            methods["decide"].__doc__ = self._decide.__doc__
        for name, method in methods.items():  # So that pickle finds each in the package.
            method.__name__ = method.__qualname__ = name
            method.__module__ = __name__.rpartition(".")[0]
        return methods

    def _method(self, name: str) -> Callable[[Any], Any]:
        output, form = _OUTPUTS.index(name), self.description["outputs"][name]
        labels = self._labels if name == "predict" else []
        as_lists, as_arrays = _list_maker(form, labels), _array_maker(form, labels)

        def method(X: Any) -> Any:
            found = self._run(output, X)
            return as_lists(found) if type(found) is list else as_arrays(found)

        method.__doc__ = f"Return the model's ``{name}`` for a dict, or for each of many rows."
        return method

    def _decide(self, X: Any) -> tuple[Any, Any]:
        """Return each row's label, and the number of members that it asked."""
        found, classes = self._run(_OUTPUTS.index("decide"), X), self.description["classes"]
        if type(found) is list:
            return [classes[int(index)] for index in found[::2]], list(map(int, found[1::2]))
        indices, n_members = found.astype(int).reshape(-1, 2).T
        return sys.modules["numpy"].array(classes).take(indices), n_members

    def run_each(self, names: Sequence[str], X: Any) -> list[Any]:
        """Return what `_run` returns for each of several outputs. A stream is read only once."""
        outputs = list(map(_OUTPUTS.index, names))
        if not _is_arrow(X):
            return [self._run(output, X) for output in outputs]
        context = self._take_context()
        try:
            return self._from_batches(context, outputs, X)
        finally:
            self._idle.append(context)

    def _take_context(self) -> _Context:
        try:
            return self._idle.pop()
        except IndexError:
            return _Context(self)

    def _run(self, output: int, X: Any) -> Any:
        """Return the results as a flat list or, for arrays and Arrow data, a flat NumPy array."""
        context = self._take_context()
        try:
            if type(X) is dict:
                return self._one_row(context, output, self._cells_of(X, 0))
            return self._many_rows(context, output, X)
        finally:
            self._idle.append(context)

    def _one_row(self, context: _Context, output: int, cells: Sequence[Any]) -> Any:
        address, results = context.address, context.results
        if self._holds_numbers and _NUMBERS.issuperset(map(type, cells)):
            try:
                numbers = self._pack(*cells)
            except struct.error:  # An integer beyond float64. `_fill` names its column.
                pass
            else:
                if not self._from_matrix(address, output, numbers, 1, len(cells), results):
                    return results[: self.widths[output]]
        self._fill(context.cells, cells, 0)
        if self._from_values(address, output, context.values, 1, len(cells), results):
            raise self._error(context, 0)
        return results[: self.widths[output]]

    def _many_rows(self, context: _Context, output: int, X: Any) -> Any:
        if self.description["takes_texts"] and _is_one_column(X):
            texts = X.to_pylist() if hasattr(X, "to_pylist") else X
            found = self._from_rows(context, output, [[text] for text in texts])
            return found if isinstance(X, list | tuple) else _as_array(found)
        if isinstance(X, list | tuple | Mapping):
            rows = [X] if isinstance(X, Mapping) else X
            is_one_of_floats = (
                len(rows) == 1 and type(rows[0]) is list and _FLOATS.issuperset(map(type, rows[0]))
            )
            if self.narrows and rows and not (is_one_of_floats or isinstance(rows[0], Mapping)):
                self._check_lists(rows)
            if len(rows) == 1:
                return self._one_row(context, output, self._cells_of(rows[0], 0))
            return self._from_rows(context, output, rows)
        if _is_pandas(X):
            return _as_array(self._from_pandas(context, output, X))
        if _is_arrow(X):
            return self._from_batches(context, [output], X)[0]
        if hasattr(X, "to_arrow"):  # Polars before 1.3.
            return self._many_rows(context, output, X.to_arrow())
        if hasattr(X, "toarray"):
            raise TypeError(
                "X is a sparse matrix, which an exported model does not take. Pass dense rows, or "
                "use the predictor, with earlyvote."
            )
        if getattr(X, "ndim", None) != 2 or not hasattr(X, "__array_interface__"):
            raise TypeError(
                "X must be a dictionary, a list of rows, a 2-D array, a data frame or Arrow data; "
                f"got a {type(X).__name__}. For a single row, pass [row] or row.reshape(1, -1)."
            )
        if hasattr(X, "mask"):
            raise TypeError("X is a masked array. Fill it, with X.filled(float('nan')).")
        is_odd = not (X.dtype.isnative and X.dtype.char in "fd")
        if self.narrows and is_odd and (X.dtype.kind != "O" or self.description["takes_float32"]):
            _check_fits_float32(
                X.ravel().tolist() if X.dtype.kind not in "iu" else _large_integers(X)
            )
        self._check_precision("X", X.dtype)
        # A matrix does not tell 2.0 from 2, so `_fill` must see floats to refuse them for CatBoost.
        if X.dtype.kind not in ("iub" if self._has_hashed else "fiub"):
            return _as_array(self._from_rows(context, output, X.tolist()))
        numpy = sys.modules["numpy"]
        X, found = numpy.require(X, float, "CA"), numpy.empty(len(X) * self.widths[output])
        if self._from_matrix(context.address, output, X.ctypes.data, *X.shape, found.ctypes.data):
            raise self._error(context, 0)
        return found

    def _from_rows(self, context: _Context, output: int, rows: Sequence[Any]) -> list[float]:
        n_columns, width, found = len(self.columns), self.widths[output], []
        size = max(min(len(rows), 16_384 // n_columns), 1)
        values, results = (_Value * (size * n_columns))(), (ctypes.c_double * (size * width))()
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            for place, row in enumerate(part):
                own = values[place * n_columns : (place + 1) * n_columns]
                self._fill(own, self._cells_of(row, first + place), first + place)
            if self._from_values(context.address, output, values, len(part), n_columns, results):
                raise self._error(context, first)
            found += results[: len(part) * width]
        return found

    def _from_pandas(self, context: _Context, output: int, frame: Any) -> Any:
        """pandas offers Arrow data only if PyArrow is installed, and then only for some columns."""
        if frame.ndim != 2:
            raise TypeError("X is a Series. Pass X.to_dict() for one row, or a data frame.")
        if self._names[0] is not None:
            if not frame.columns.is_unique:
                self._check_repeats(frame.columns[frame.columns.duplicated()])
            places = dict(zip(map(str, frame.columns), range(frame.shape[1]), strict=True))
            frame = frame.iloc[:, [place or 0 for place in self._cells_of(places, 0)]]
        for name, column, dtype in zip(frame.columns, self.columns, frame.dtypes, strict=False):
            if column["type"] != "unused":
                self._check_precision(f"Column {name!r}", dtype)
        if self._holds_numbers and all(_is_numeric(str(dtype)) for dtype in frame.dtypes):
            return self._many_rows(context, output, frame.to_numpy(float, na_value=float("nan")))
        names, rows = self._names, frame.astype(object).to_numpy().tolist()
        named = rows if names[0] is None else [dict(zip(names, row, strict=True)) for row in rows]
        return self._from_rows(context, output, named)

    def _check_repeats(self, repeated: Sequence[Any]) -> None:
        for name in map(str, repeated):
            stored = name.replace(" ", "_") if self.description["respells"] else name
            if name in self._names or stored in self._names:
                raise ValueError(f"Column {name!r} is given twice.")

    def _from_batches(self, context: _Context, outputs: list[int], X: Any) -> list[Any]:
        from .arrow import batches

        found, first_row = [bytearray() for _ in outputs], 0
        for schema, batch, n_rows in batches(X):
            for output, own in zip(outputs, found, strict=True):
                results = (ctypes.c_double * (n_rows * self.widths[output]))()
                if self._from_arrow(context.address, output, schema, batch, n_rows, results):
                    raise self._error(context, first_row)
                own.extend(memoryview(results))
            first_row += n_rows
        return [_as_array(memoryview(own).cast("d")) for own in found]

    def _check_lists(self, rows: Sequence[Any]) -> None:
        """Apply `_check_fits_float32` to lists that NumPy would not turn into floats."""
        cells = [cell for row in rows if hasattr(row, "__iter__") for cell in row]
        if not any(issubclass(kind, float) for kind in set(map(type, cells))) or (
            self.description["takes_float32"] and any(cell is None for cell in cells)
        ):
            _check_fits_float32(cells)

    def _check_precision(self, what: str, dtype: Any) -> None:
        is_narrow = str(dtype).lower().startswith(("float32", "float16", "float[", "halffloat"))
        if is_narrow and not self.description["takes_float32"]:
            raise ValueError(
                f"{what} is {dtype}, for which this pipeline would round differently. Cast it to "
                "float64."
            )

    def _cells_of(self, row: Any, place: int) -> Sequence[Any]:
        """Return a row's cells in the order of the model's columns."""
        if type(row) is list and len(row) == len(self.columns) and self._holds_numbers:
            return row
        if type(row) is dict:
            try:
                return self._pick(row)[:-1]  # type: ignore[no-any-return]
            except KeyError:
                pass
        if not isinstance(row, Mapping):
            return self._check_list(row, place)
        if self._names[0] is None:
            raise ValueError("This model was fitted without column names. Give each row as a list.")
        keys = (
            {str(key).replace(" ", "_"): key for key in row} if self.description["respells"] else {}
        )
        cells = []
        for column in self.columns:
            key = name if (name := column["name"]) in row else keys.get(name, name)
            if key not in row and column["type"] != "unused":
                raise ValueError(
                    f"Row {place}: column {name!r} is absent. Give every column that the model was "
                    "fitted on, with None if it is missing."
                )
            cells.append(None if column["type"] == "unused" else row[key])
        return cells

    def _check_list(self, row: Any, place: int) -> Sequence[Any]:
        if _is_pandas(row) and self._names[0] is not None:  # Its labels would be ignored.
            raise TypeError(
                f"Row {place} is a {type(row).__name__}. Pass a dictionary for each row, such as "
                "series.to_dict(), or one data frame for all rows."
            )
        is_list = hasattr(row, "__len__") and not isinstance(row, _NOT_LISTS)
        if not is_list or len(row) != len(self.columns):
            raise ValueError(
                f"Row {place} must be a dictionary, or a list of {len(self.columns)} values."
            )
        if not (self.description["takes_matrix"] or any(isinstance(cell, str) for cell in row)):
            raise ValueError(
                f"Row {place} holds no text, so its numbers could be either categories or their "
                "codes. Pass a dictionary or a data frame."
            )
        return row  # type: ignore[no-any-return]

    def _fill(self, values: Sequence[_Value], cells: Sequence[Any], row: int) -> None:
        for value, cell, column in zip(values, cells, self.columns):  # noqa: B905
            if (kind := type(cell)) is not float and kind is not str:
                cell = (
                    cell
                    if kind is int and -1e300 < cell < 1e300
                    else self._plain(cell, column, row)
                )
                kind = type(cell)
            if kind is str:
                value.text = text = cell.encode("utf-8", "surrogatepass")
                value.type, value.length = _TEXT, len(text)
            elif cell is None:
                value.type = _NULL
            elif kind is float and column["is_hashed"] and cell == cell:
                raise ValueError(
                    f"Row {row}: column {self._label(column)} holds a float, but CatBoost's "
                    "categories must be text or integers. Convert it as in training."
                )
            else:
                value.type, value.number = _NUMBER, cell

    def _plain(self, cell: Any, column: dict[str, Any], row: int) -> str | float | None:
        """Convert a cell of a less usual type."""
        kind = type(cell).__name__
        if cell is None or column["type"] == "unused" or kind in ("NAType", "NaTType"):
            return None
        if isinstance(cell, str):
            return "".join(cell)  # A plain string, in place of a subclass.
        if column["type"] == "date" and hasattr(cell, "isoformat"):
            return str(cell.isoformat())
        is_number = hasattr(cell, "__float__") and not getattr(cell, "ndim", 0)
        if is_number and not kind.startswith(("datetime", "timedelta", "complex")):
            try:
                number = float(cell)
                is_whole = isinstance(cell, Integral) or kind in ("bool", "bool_")  # NumPy's.
                return int(number) if is_whole else number
            except OverflowError:
                pass
        is_column = hasattr(cell, "__len__") and not isinstance(cell, bytes)
        raise ValueError(
            f"Row {row}: column {self._label(column)} holds a value of type {kind} that the model "
            f"cannot read. Give text, a number or None.{f' {_ONE_ROW}' * is_column}"
        )

    def _label(self, column: dict[str, Any]) -> str:
        place = next(place for place, own in enumerate(self.columns) if own is column)
        return str(place) if column["name"] is None else repr(column["name"])

    def _error(self, context: _Context, first_row: int) -> ValueError:
        message = self._message(context.address).decode(errors="replace")
        if message.startswith("Row "):
            row, _, rest = message[4:].partition(":")
            message = f"Row {first_row + int(row)}:{rest}" if row.isdigit() else message
        return ValueError(message)


def _is_pandas(X: Any) -> bool:
    return hasattr(X, "to_dict") and hasattr(X, "iloc")


def _is_numeric(dtype: str) -> bool:
    return dtype.startswith(("float", "int", "bool")) and not dtype.startswith("interval")


def _is_arrow(X: Any) -> bool:
    offers_arrow = hasattr(X, "__arrow_c_stream__") or hasattr(X, "__arrow_c_array__")
    return offers_arrow and not _is_pandas(X)


def _is_one_column(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return not X or not isinstance(X[0], list | tuple | Mapping)
    return len(getattr(X, "shape", ())) == 1 or (hasattr(X, "null_count") and hasattr(X, "type"))


def _large_integers(integers: Any) -> list[int]:
    """Return the integers that float32 may not hold exactly."""
    return list(integers[abs(integers.astype(float)) > 2**24].tolist())


def _check_fits_float32(cells: Sequence[Any]) -> None:
    """LightGBM rounds to float32 an array or a list that is not all floats. The library cannot."""
    if any(isinstance(cell, str) for cell in cells):  # Rows with text are read as dicts are.
        return
    numbers: list[Any] = [cell for cell in cells if isinstance(cell, Real)]
    numbers = [number for number in numbers if abs(number) < 1e300]
    if array("f", numbers).tolist() != numbers:
        raise ValueError(
            "X is not all floats, so LightGBM would round it to float32, which changes some of its "
            "values. Pass floats, with NaN for a missing value, or pass dictionaries."
        )


def _as_array(found: Any) -> Any:
    try:
        import numpy
    except ImportError:
        return list(found)
    return numpy.asarray(found, float)


def _list_maker(form: dict[str, Any], labels: list[list[Any]]) -> Callable[[list[Any]], Any]:
    """Return the function that turns flat results into what a method returns, as lists."""
    sizes = [shape[0] if shape else 1 for shape in form["shapes"]]
    width, is_whole, is_flat = sum(sizes), form["dtype"][1:2] in "iu", not form["shapes"][0]

    def make(found: list[Any]) -> Any:
        if labels:
            found = [labels[place % width][int(index)] for place, index in enumerate(found)]
        elif is_whole:
            found = list(map(int, found))
        if is_flat or (len(found) == width and not form["is_list"]):
            return found if is_flat else [found]
        parts, start = [], 0
        for size in sizes:
            parts.append([found[at : at + size] for at in range(start, len(found), width)])
            start += size
        return parts if form["is_list"] else parts[0]

    return make


def _array_maker(form: dict[str, Any], labels: list[list[Any]]) -> Callable[[Any], Any]:
    """Like `_list_maker`, for NumPy arrays."""
    sizes = [shape[0] if shape else 1 for shape in form["shapes"]]

    def make(found: Any) -> Any:
        numpy, table = sys.modules["numpy"], found.reshape(-1, sum(sizes))
        if labels:
            pairs = zip(labels, table.astype(int).T, strict=True)
            table = numpy.stack([numpy.array(own, form["dtype"])[at] for own, at in pairs], 1)
        parts = numpy.split(
            table.astype(form["dtype"], copy=False), numpy.cumsum(sizes[:-1], dtype=int), 1
        )
        parts = [
            part if shape else part[:, 0] for part, shape in zip(parts, form["shapes"], strict=True)
        ]
        return parts if form["is_list"] else parts[0]

    return make
