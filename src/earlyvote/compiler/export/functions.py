"""The functions that a fused program leaves to NumPy, as arithmetic on a `Sheet`.

Those that are not exact go to libm, whose result may differ from NumPy's in the last bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from earlyvote.compiler.export.errors import refusal
from earlyvote.compiler.export.linking import LIBM
from earlyvote.compiler.export.sheets import Operand, Value
from earlyvote.model.steps.formulas import NotFusableError
from earlyvote.model.steps.node_formulas import call_on_columns, call_with_constants
from earlyvote.model.steps.nodes import Node
from earlyvote.model.steps.numeric import Power, call_as
from earlyvote.model.steps.operations import Join

_IN_C = {"absolute": "fabs", "power": "pow", "float_power": "pow"}


def _round(x: Value, decimals: int = 0) -> Value:
    scale = 10.0 ** abs(decimals)
    rounded: Value = (
        (x * scale).apply("rint") / scale if decimals >= 0 else (x / scale).apply("rint") * scale
    )
    return rounded


def _clip(x: Value, **limits: float | None) -> Value:
    low, high = (limits.get(f"a_{end}", limits.get(end)) for end in ("min", "max"))
    return x.clip(-math.inf if low is None else low, math.inf if high is None else high)


def _nan_to_num(
    x: Value, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    where, largest = x.sheet.where, float(np.finfo(x.dtype).max)
    found = where(x.equals(math.inf), largest if posinf is None else posinf, x)
    found = where(x.equals(-math.inf), -largest if neginf is None else neginf, found)
    return where(x.equals(x), found, nan)


_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "negative": lambda x: -x,
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: x.sheet.where(x.equals(x), (x > 0) - (x < 0), x),
    "isnan": lambda x: 1 - x.equals(x),
    "isinf": lambda x: x.apply("fabs").equals(math.inf),
    "isfinite": lambda x: x.apply("fabs") < math.inf,
    "logical_not": lambda x: x.equals(0),
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
    **dict.fromkeys(["round", "around"], _round),
    "clip": _clip,
    "nan_to_num": _nan_to_num,
}


def apply_numpy(name: str, *operands: Operand, **keywords: Any) -> Value:
    """Apply the NumPy function of this name. At least one operand is a `Value`."""
    sheet = next(own.sheet for own in operands if isinstance(own, Value))
    if name in _WRITTEN_OUT:
        found: Value = _WRITTEN_OUT[name](*operands, **keywords)
        return found
    if name in ("add", "subtract", "multiply", "divide", "minimum", "maximum"):
        return sheet.join(Join[name.upper()], *operands)
    if (in_c := _IN_C.get(name, name.replace("arc", "a"))) not in LIBM:
        raise refusal(f"its use of the function {name}")
    return sheet.libm(in_c, *operands)


def apply_call(function: Callable[..., Any], columns: Sequence[Value]) -> list[Value]:
    """Return what the function of a program's `Call` returns for these columns.

    Raise `NotFusableError` for a function that has no entry here.
    """
    called, given = (
        (function.func, function.args) if isinstance(function, partial) else (function, ())
    )
    if called is call_as:
        inner, dtype = given
        keywords, inner = (
            (inner.keywords, inner.func) if isinstance(inner, partial) else ({}, inner)
        )
        dtype = np.dtype(np.float64) if inner is np.sign and dtype.kind == "i" else dtype
        if dtype.kind in "iu" and isinstance(inner, np.ufunc):  # As for the logarithm of a count.
            dtype = inner(np.ones(1, dtype)).dtype
        return [apply_numpy(inner.__name__, _cast(x, dtype, inner), **keywords) for x in columns]
    if called is call_with_constants:
        return [_apply_node(given[0], given[1], [x]) for x in columns]
    if called is call_on_columns:
        return [_apply_node(given[0], given[1], columns)]
    step = getattr(called, "__self__", None)
    if isinstance(step, Power):
        return [_power_transform(step.method, given[0], x.astype(given[1])) for x in columns]
    raise NotFusableError


def _cast(x: Value, dtype: np.dtype[Any], function: Any) -> Value:
    if dtype not in (np.float32, np.float64):
        raise refusal(f"its use of the function {function.__name__} on {dtype}")
    return x.astype(dtype)


def _apply_node(node: Node, given: Sequence[Any], columns: Sequence[Value]) -> Value:
    """``given`` has each operand's dtype, or its value if it is a constant."""
    samples = [np.ones(1, own) if isinstance(own, np.dtype) else own for own in given]
    function, waiting = getattr(np, node.op), iter(columns)
    with np.errstate(all="ignore"):
        dtype = function(*samples).dtype
    # Powers of integers are exact up to 2**53, from where the program refuses them.
    is_whole_power = node.op == "power" and dtype.kind == "i" and np.all(samples[1] >= 0)
    is_whole_power = is_whole_power and not isinstance(given[1], np.dtype)
    dtype = np.dtype(np.float64) if is_whole_power else dtype
    operands: list[Operand] = [
        _cast(next(waiting), dtype, function) if isinstance(g, np.dtype) else float(np.ravel(g)[0])
        for g in given
    ]
    return apply_numpy(node.op, *operands, *node.values)


def _power_transform(method: str, exponent: Any, x: Value) -> Value:
    """Repeat the arithmetic of the step for a ``PowerTransformer``."""
    if method == "box-cox":
        logarithm = x.apply("log")
        if abs(exponent) < 1e-19:
            return logarithm
        raised: Value = (exponent * logarithm).apply("expm1") / exponent
        return raised
    by_powers, sides = method != "yeo-johnson", []
    least = np.finfo(np.float64 if by_powers else np.result_type(x.dtype, exponent)).eps
    for sign, power in ((1, exponent), (-1, 2 - exponent)):
        size = sign * x
        if abs(power) < least:
            sides.append(sign * size.apply("log1p"))
        elif by_powers:
            sides.append(sign * (x.sheet.libm("pow", size + 1, power) - 1) / power)
        else:
            sides.append(sign * (power * size.apply("log1p")).apply("expm1") / power)
    return x.sheet.where(x >= 0, *sides)
