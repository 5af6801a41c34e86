"""Running a copy of a user's function in which every outside name is replaced by a stand-in.

That serves two ends. Functions such as ``pandas.cut`` do not look for overrides, so they must be
replaced to accept symbols. And only what is known to be pure gets a working stand-in: the clock,
random numbers, files and the environment are refused, since they are not on the list.

Nothing global is patched, so other threads are not disturbed. This is no defence against hostile
code, which has already run in the step's ``fit``.
"""

import builtins
import contextlib
import datetime
import functools
import math
import operator
import pickle
import re
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from sklearn.utils import validation

from earlyvote.importers.graphs.graph import Graph
from earlyvote.importers.tracing.functions import ColumnStacker, find_graph, symbolic_functions
from earlyvote.importers.tracing.symbols import Symbol

_BUILTINS = """abs all any bool dict enumerate filter float frozenset getattr hasattr int isinstance
    list map max min object pow range reversed round set slice sorted str sum tuple zip"""
_NUMPY = "arange dtype errstate finfo iinfo issubdtype linspace ndarray timedelta64 unique"
_PANDAS = "CategoricalDtype Index Timedelta to_timedelta"
_SCALARS = type(None), int, float, str, bytes, range, slice, np.generic, np.dtype, np.ufunc
_TIMES = datetime.date, datetime.timedelta, datetime.timezone
_LIBRARIES = {"numpy", "pandas", "polars", "scipy", "sklearn", *sys.stdlib_module_names} - {
    "__main__"
}
_YEAR = re.compile(r"\d{4}")


class Sandbox:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._symbolic = graph, symbolic_functions()
        self._made: dict[int, tuple[object, Any]] = {}
        self._state: list[Callable[[], bool]] = []
        """Each says whether something that outlives the call has been changed."""
        self._names: set[str] = set()
        """The attributes and globals that the traced functions name."""
        pure = [getattr(builtins, name) for name in _BUILTINS.split()]
        pure += (getattr(np, name) for name in _NUMPY.split())
        pure += (*vars(math).values(), functools.partial, functools.reduce, operator.itemgetter)
        self._times = [datetime.date, datetime.datetime, datetime.timedelta, np.datetime64]
        self._data: tuple[type, ...] = (np.ndarray,)
        self._constants: tuple[type, ...] = (*_SCALARS, *_TIMES)
        if (pandas := sys.modules.get("pandas")) is not None:
            pure += (getattr(pandas, name) for name in _PANDAS.split())
            self._times.append(pandas.Timestamp)
            self._data += pandas.Series, pandas.DataFrame
            self._constants += pandas.Index, pandas.api.extensions.ExtensionDtype, type(pandas.NA)
        self._pure = set(map(id, pure))

    def check_state(self) -> None:
        if any(has_changed() for has_changed in self._state):
            self.graph.refuse("keeps state from one call to the next")
        # A date is handed over as it is, and it has these methods too.
        if names := self._names & {"now", "today", "utcnow"}:
            self.graph.refuse(f"uses the name {min(names)!r}, and so may read the clock")

    def stand_in(self, value: Any) -> Any:
        """Return what the traced code sees in place of ``value``."""
        if isinstance(value, (Symbol, _Guarded, *self._constants)) or id(value) in self._pure:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value, self._make(value)  # Keeping the value keeps its id.
        return self._made[id(value)][1]

    def _make(self, value: Any) -> Any:
        if type(value) in (tuple, frozenset):
            return type(value)(map(self.stand_in, value))
        if type(value) in (list, set, dict):
            return self._copy_container(value)
        if isinstance(value, self._data):
            copy: Any = value.copy()  # type: ignore[attr-defined]
            before = _contents(copy)
            self._state.append(lambda: _contents(copy) != before)
            return copy
        if value is np.c_:
            return ColumnStacker()
        if value is validation.check_is_fitted:
            return lambda *_, **__: None
        if any(value is own for own in (*self._symbolic, *self._times)):
            return _Guarded(value, self, functools.partial(self._call, value))
        if isinstance(value, type) and issubclass(value, np.generic | BaseException):
            return value
        if isinstance(value, functools.partial):
            function, arguments = self.stand_in(value.func), self.stand_in(value.args)
            return functools.partial(function, *arguments, **self.stand_in(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(self.stand_in(value.__func__), self.stand_in(value.__self__))
        if isinstance(value, FunctionType):
            package = value.__globals__.get("__name__", "").partition(".")[0]
            if package not in _LIBRARIES:
                return self._copy_function(value)
            if value.__module__.startswith("pandas.core.dtypes.common"):  # Such as is_bool_dtype.
                return value
        return _Guarded(value, self, None)

    def _copy_container(self, value: Any) -> Any:
        def parts(own: Any) -> list[Any]:
            return [*own, *own.values()] if type(own) is dict else list(own)

        if type(value) is dict:
            copy: Any = {key: self.stand_in(own) for key, own in value.items()}
        else:
            copy = type(value)(map(self.stand_in, value))
        before = parts(copy)
        self._state.append(lambda: list(map(id, parts(copy))) != list(map(id, before)))
        return copy

    def _copy_function(self, function: FunctionType) -> FunctionType:
        names, originals = _Globals(self, function.__globals__), function.__closure__ or ()
        self._names |= _names_in(function.__code__)
        cells = tuple(CellType() for _ in originals)
        defaults = self.stand_in(function.__defaults__)
        copy = FunctionType(function.__code__, names, function.__name__, defaults, cells)
        self._made[id(function)] = function, copy  # The function may refer to itself.
        copy.__kwdefaults__ = self.stand_in(function.__kwdefaults__)
        filled = []
        for cell, original in zip(cells, originals, strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                cell.cell_contents = self.stand_in(original.cell_contents)
                filled.append((cell, cell.cell_contents))
        self._state.append(lambda: any(cell.cell_contents is not old for cell, old in filled))
        self._state.append(lambda: len(names) > 1)
        return copy

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        if function in self._symbolic and find_graph((arguments, options)):
            return self._symbolic[function](self.graph, *arguments, **options)
        if function in self._times or function.__name__ == "to_datetime":
            given = (np.asarray(own, object).flat for own in (*arguments[:1], *options.values()))
            texts = (cell for cells in given for cell in cells if isinstance(cell, str))
            if not all(_YEAR.search(text) or "%" in text or text == "UTC" for text in texts):
                self.graph.refuse("reads the clock")  # As "today" and "12:00" do.
        elif function.__name__ == "DataFrame" and not (arguments or options):
            return self._symbolic[function](self.graph)  # It is about to be filled with symbols.
        return function(*arguments, **options)


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(own) for own in code.co_consts if isinstance(own, CodeType))
    return set(code.co_names).union(*nested)


def _contents(data: Any) -> bytes:
    return pickle.dumps(np.asarray(data).tolist())


class _Globals(dict[str, Any]):
    """A function's globals. Names are looked up each time, so any new entry is an assignment."""

    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        def guarded_import(name: str, _: Any = None, __: Any = None, *rest: Any) -> Any:
            return sandbox.stand_in(__import__(name, real, None, *rest))

        super().__init__(__builtins__={"__import__": guarded_import})
        self._sandbox, self._real = sandbox, real

    def __missing__(self, name: str) -> Any:
        names = self._real if name in self._real else vars(builtins)
        return self._sandbox.stand_in(names[name])


class _Guarded:
    """Stands in for a module, a class or any other object. Its attributes can only be read."""

    def __init__(self, real: Any, sandbox: Sandbox, call: Callable[..., Any] | None) -> None:
        vars(self).update(_real=real, _sandbox=sandbox, _call=call)

    def __getattr__(self, name: str) -> Any:
        real, sandbox = self._real, self._sandbox
        found = getattr(type(real), name, None)
        if isinstance(found, property) and not isinstance(real, type | ModuleType):
            return sandbox.stand_in(found.fget)(self)
        if hasattr(found, "__get__") and not isinstance(
            found, FunctionType | functools.cached_property
        ):
            is_slot = type(found).__name__ in ("member_descriptor", "_tuplegetter")
            if not is_slot:
                self._refuse(name)
        return sandbox.stand_in(getattr(real, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._sandbox.graph.refuse("keeps state from one call to the next")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._call is not None:
            return self._call(*arguments, **options)
        if isinstance(method := type(self._real).__call__, FunctionType):
            return self._sandbox.stand_in(method)(self, *arguments, **options)
        return self._refuse()

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._real)

    def __bool__(self) -> bool:
        has_own = hasattr(type(self._real), "__bool__") or hasattr(type(self._real), "__len__")
        return self._refuse() if has_own else True

    def _refuse(self, attribute: str = "") -> Any:
        real = self._real
        owner = real if hasattr(real, "__qualname__") else type(real)
        name = f"{owner.__module__ or ''}.{owner.__qualname__}".removeprefix("builtins.").strip(
            "._"
        )
        suffix = f".{attribute}" if attribute else ""
        self._sandbox.graph.refuse(f"uses {name}{suffix}")

    def _refuse_use(self, *_: object) -> Any:
        return self._refuse()

    __eq__ = __ne__ = __hash__ = __iter__ = __getitem__ = __contains__ = __repr__ = _refuse_use
