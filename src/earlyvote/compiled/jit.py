"""The decorators behind all compiled code.

Compiled functions neither allocate nor check bounds. Callers hand them their working memory, and
whatever builds an array checks what the kernel will trust.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.types import unliteral

from earlyvote.compiled.cache import KernelCache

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
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def entry_point(compiled: Any, *arguments: Any) -> Any:
    """Give a kernel for arguments of just these types. Calling it checks none of them."""
    return compiled.compile(tuple(map(numba.typeof, arguments)))
