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
from earlyvote.compiler.export.sheets import Operand, Value, in_turn, row_sum
from earlyvote.model.steps.formulas import NotFusableError
from earlyvote.model.steps.linear import Normalise
from earlyvote.model.steps.node_formulas import call_on_columns, call_with_constants
from earlyvote.model.steps.nodes import Node
from earlyvote.model.steps.numeric import Power, call_as
from earlyvote.model.steps.operations import Join

_IN_C = {"absolute": "fabs", "power": "pow", "float_power": "pow"}
_ON_FLAGS = {
    **dict.fromkeys(["add", "maximum", "fmax"], "maximum"),
    **dict.fromkeys(["multiply", "minimum", "fmin"], "minimum"),
    "logical_xor": "logical_xor",
}
"""What a function of two columns comes to, if its result is boolean."""
# The rational approximations of the normal quantile in Moshier's Cephes library, which SciPy uses.
_TAIL = 0.13533528323661269189
_MIDDLE = (
    (
        *(-5.99633501014107895267e1, 9.80010754185999661536e1, -5.66762857469070293439e1),
        *(1.39312609387279679503e1, -1.23916583867381258016),
    ),
    (
        *(1.0, 1.95448858338141759834, 4.67627912898881538453, 8.63602421390890590575e1),
        *(-2.25462687854119370527e2, 2.00260212380060660359e2, -8.20372256168333339912e1),
        *(1.59056225126211695515e1, -1.18331621121330003142),
    ),
)
_TAILS = (
    (
        *(4.05544892305962419923, 3.15251094599893866154e1, 5.71628192246421288162e1),
        *(4.40805073893200834700e1, 1.46849561928858024014e1, 2.18663306850790267539),
        *(-1.40256079171354495875e-1, -3.50424626827848203418e-2, -8.57456785154685413611e-4),
    ),
    (
        *(1.0, 1.57799883256466749731e1, 4.53907635128879210584e1, 4.13172038254672030440e1),
        *(1.50425385692907503408e1, 2.50464946208309415979, -1.42182922854787788574e-1),
        *(-3.80806407691578277194e-2, -9.33259480895457427372e-4),
    ),
)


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


def _floor_divide(x: Value, y: Value) -> Value:
    """A program leaves this to NumPy for float32, where each intermediate result is rounded."""
    sheet, signed = x.sheet, x.sheet.libm("fmod", x, y)
    is_moved = (1 - signed.equals(0)) * (1 - (signed < 0).equals(y < 0))
    whole = (quotient := (x - signed) / y - is_moved).apply("floor")
    whole = sheet.where(quotient.equals(0), 0 * (x / y), whole + (quotient - whole > 0.5))
    return sheet.where(y.equals(0), x / y, whole)


def _log_add_exp(x: Value, y: Value) -> Value:
    gap = (x - y).apply("fabs")
    return x.sheet.where(
        x.equals(y), x + math.log(2), x.maximum(y) + (-gap).apply("exp").apply("log1p")
    )


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Use Horner's rule. The coefficient of the highest power comes first."""
    total: Value = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _normal_quantile(level: Value) -> Value:
    """Return SciPy's ``ndtri``, as far into the tails as a ``QuantileTransformer`` goes."""
    where, share = level.sheet.where, level.astype(np.float64).clip(1e-12, 1 - 1e-12)
    is_upper = share > 1 - _TAIL
    share = where(is_upper, 1 - share, share)
    square = (offset := share - 0.5) * offset
    ratio = square * _polynomial(square, _MIDDLE[0]) / _polynomial(square, _MIDDLE[1])
    middle = (offset + offset * ratio) * 2.50662827463100050242  # The square root of 2 pi.
    inverse = 1 / (root := (-2 * share.apply("log")).apply("sqrt"))
    ratio = inverse * _polynomial(inverse, _TAILS[0]) / _polynomial(inverse, _TAILS[1])
    tail = root - root.apply("log") / root - ratio
    return where(share > _TAIL, middle, where(is_upper, tail, -tail)).astype(level.dtype)


def _norm(kind: str, values: Sequence[Value]) -> Value:
    """Repeat the sums of a ``Normalizer``, in the order in which NumPy adds a contiguous row."""
    if kind == "l1":
        return row_sum([value.apply("fabs") for value in values])
    # einsum has 16 bytes of lanes. It takes four vectors at a time, and adds the last one first.
    squares, n_lanes = [value * value for value in values], 16 // values[0].dtype.itemsize
    n_whole, lanes = len(values) - len(values) % (4 * n_lanes), []
    for lane in range(min(n_lanes, len(values))):
        starts = range(lane, n_whole, 4 * n_lanes)
        order = [start + n * n_lanes for start in starts for n in (3, 2, 1, 0)]
        lanes.append(in_turn([*(squares[at] for at in order), *squares[n_whole + lane :: n_lanes]]))
    return in_turn([in_turn(lanes[at : at + 2]) for at in range(0, len(lanes), 2)])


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
    "conjugate": lambda x: x,
    "signbit": lambda x: x.sheet.libm("copysign", 1.0, x) < 0,
    "logical_xor": lambda x, y: 1 - x.equals(0).equals(y.equals(0)),
    "heaviside": lambda x, y: x.sheet.where(x.equals(0), y, x.sheet.where(x.equals(x), x > 0, x)),
    "logaddexp": _log_add_exp,
    "ndtri": _normal_quantile,
    "nan_to_num": _nan_to_num,
}


def apply_numpy(name: str, *operands: Operand, **keywords: Any) -> Value:
    """Apply the NumPy function of this name. At least one operand is a `Value`."""
    sheet = next(own.sheet for own in operands if isinstance(own, Value))
    if name in _WRITTEN_OUT:
        if name in ("logical_xor", "heaviside", "logaddexp"):
            operands = tuple(sheet.in_one_dtype(operands))
        found: Value = _WRITTEN_OUT[name](*operands, **keywords)
        return found
    if name in ("floor_divide", "remainder"):
        x, y = sheet.in_one_dtype(operands)
        return sheet.join(Join.REMAINDER, x, y) if name == "remainder" else _floor_divide(x, y)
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
    if isinstance(called, np.ufunc):
        return [apply_numpy(called.__name__, x) for x in columns]
    if called is call_with_constants:
        return [_apply_node(given[0], given[1], [x]) for x in columns]
    if called is call_on_columns:
        return [_apply_node(given[0], given[1], columns)]
    step = getattr(called, "__self__", None)
    if isinstance(step, Power):
        return [_power_transform(step.method, given[0], x.astype(given[1])) for x in columns]
    if isinstance(step, Normalise):
        return [_norm(step.norm, [x.astype(given[0]) for x in columns])]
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
    is_on_flags = dtype.kind == "b" and node.op in _ON_FLAGS
    dtype = np.dtype(np.float64) if is_whole_power or is_on_flags else dtype
    operands: list[Operand] = [
        _cast(next(waiting), dtype, function) if isinstance(g, np.dtype) else float(np.ravel(g)[0])
        for g in given
    ]
    return apply_numpy(_ON_FLAGS[node.op] if is_on_flags else node.op, *operands, *node.values)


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
