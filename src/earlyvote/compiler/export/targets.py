"""The systems that a library can be made for, and the processors that each has code for."""

import platform
import sys
from typing import NamedTuple

from earlyvote.compiler.export.errors import ExportError


class Processor(NamedTuple):
    name: str
    """What the library calls it."""
    triple: str
    cpu: str | None
    """LLVM's name for it. None stands for whatever Numba compiles for in this process."""
    features: str = ""
    cpuid_bits: tuple[int, int, int, int] = (0, 0, 0, 0)
    """What an x86 must have: in ECX of leaf 1, in EBX and ECX of leaf 7, and in XCR0."""


def _bits(*places: int) -> int:
    return sum(1 << place for place in places)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512dq,+avx512cd,+avx512bw,+avx512vl,+avx512vbmi"
_LEAF_1, _LEAF_7 = _bits(0, 9, 12, 19, 20, 23, 27, 28, 29), _bits(3, 5, 8)

_X86_PROCESSORS = (
    Processor(
        "avx512",
        _X86,
        "x86-64",
        _AVX512,
        (_LEAF_1, _LEAF_7 | _bits(16, 17, 28, 30, 31), _bits(1), _bits(1, 2, 5, 6, 7)),
    ),
    Processor("avx2", _X86, "x86-64", _AVX2, (_LEAF_1, _LEAF_7, 0, _bits(1, 2))),
    Processor("plain", _X86, "x86-64"),
)

WINDOWS = "x86_64-windows"
TARGETS = {
    "x86_64-linux": _X86_PROCESSORS,
    "aarch64-linux": (Processor("neon", _ARM, "generic", "+neon"),),
    WINDOWS: tuple(own._replace(triple="x86_64-pc-windows-msvc") for own in _X86_PROCESSORS),
}
"""Each target's processors, the fastest first. The last one's code runs on all of them."""
_TARGETS_BY_HOST = {"x86_64-linux": tuple(TARGETS), "aarch64-linux": ("aarch64-linux",)}


def library_file(name: str, target: str) -> str:
    """Return the name of the shared library's file."""
    return f"{name}.dll" if target == WINDOWS else f"lib{name}.so"


def host_target() -> str:
    """Return this machine's target. Every export needs one, since the library is tested here."""
    if (target := f"{platform.machine()}-{sys.platform}") not in _TARGETS_BY_HOST:
        raise ExportError(
            f"export runs on {' and '.join(_TARGETS_BY_HOST)}, and this machine is {target}. "
            "Save the predictor, and export it in a Linux container."
        )
    return target


def check_target(target: str | None) -> str:
    host = host_target()
    allowed = _TARGETS_BY_HOST[host]
    if target is not None and not (isinstance(target, str) and target in allowed):
        raise ValueError(
            f"On this machine, target must be {' or '.join(map(repr, allowed))}; got {target!r}."
        )
    return target or host
