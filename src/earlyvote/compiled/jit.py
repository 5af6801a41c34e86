"""The decorators behind all compiled code.

Compiled functions neither allocate nor check bounds. Callers hand them their working memory, and
whatever builds an array checks what the kernel will trust.
"""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.types import unliteral

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime there is no reference counting, which would cost more than small helpers.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def helper(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return _compile_helper(function, forceinline=False)


def inlined(function: Function) -> Function:
    """Compile a helper that runs for every row, where passing its arrays would cost too much."""
    return _compile_helper(function, forceinline=True)


def _compile_helper(function: Function, forceinline: bool) -> Function:
    compiled = numba.njit(no_cpython_wrapper=True, forceinline=forceinline, **_OPTIONS)(function)
    # Numba would compile it again for each constant that it is called with.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda args, kws: resolve(tuple(map(unliteral, args)), kws)
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compile a function on its first call from Python, and keep the result on disk."""
    # Numba names the cache file after the function, and notices edits to its own file alone.
    function.__qualname__ += f"_{_fingerprint(function.__module__):08x}"
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # Nowhere to write: compile once per process.
        compiled.enable_caching()
    return cast(Function, compiled)


@functools.cache
def _fingerprint(module_name: str) -> int:
    """Hash a module of this package with all those that it draws on."""
    module = sys.modules[module_name]
    homes = {
        value.__name__ if isinstance(value, type(sys)) else getattr(value, "__module__", None)
        for value in vars(module).values()
    }
    fingerprint = 0
    with contextlib.suppress(OSError):  # A frozen program has no source, nor edits to it.
        fingerprint = zlib.crc32(Path(module.__file__ or "").read_bytes())
    for home in sorted(home for home in homes - {module_name} if isinstance(home, str)):
        if home.startswith("earlyvote."):
            fingerprint = zlib.crc32(_fingerprint(home).to_bytes(4), fingerprint)
    return fingerprint
