"""Linking object files into a shared library, with the system's linker or else Zig's.

The library is linked against stand-ins for libc and libm, which only list the functions that it may
call. So the target's own libraries are not needed, and it asks for no version of glibc.
"""

import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from earlyvote.compiler.export.errors import ExportError
from earlyvote.compiler.export.machine import compile_assembly
from earlyvote.compiler.export.targets import TARGETS, host_target
from earlyvote.support.extras import install_command

LIBM = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign"),
    *("cos", "cosh", "exp", "exp2", "expm1", "fabs", "floor", "fmax", "fmin", "fmod", "hypot"),
    *("log", "log10", "log1p", "log2", "pow", "rint", "sin", "sinh", "sqrt", "tan", "tanh"),
    "trunc",
)
_LIBRARIES = {
    "libc.so.6": ("bcmp", "calloc", "free", "memcmp", "memcpy", "memmove", "memset", "strlen"),
    "libm.so.6": (*LIBM, *(f"{name}f" for name in LIBM)),
}


def find_linker(target: str) -> list[str]:
    """Return the command of a linker for a target."""
    for command in _linkers(target):
        return command
    raise ExportError(
        f"export needs a linker for {target}, and found none. Run: {install_command('export')}"
    )


def _linkers(target: str) -> Iterator[list[str]]:
    own = ["ld"] * (target == host_target())
    for name in (*own, f"{target}-gnu-ld", "ld.lld"):
        if path := shutil.which(name):
            yield [path]
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "ld.lld"]


def link(
    objects: Sequence[Path], exported: Sequence[str], target: str, work: Path, library: Path
) -> None:
    """Write ``library``, in which only the ``exported`` symbols are visible."""
    linker, stand_ins = find_linker(target), []
    for name, functions in _LIBRARIES.items():
        text = "\n".join(f"define void @{function}() {{ ret void }}" for function in functions)
        (code := work / f"{name}.o").write_bytes(compile_assembly(text, TARGETS[target][-1]))
        _run(*linker, "-shared", "-soname", name, "-o", work / name, code)
        stand_ins.append(work / name)
    (script := work / "symbols.txt").write_text(f"{{ global: {'; '.join(exported)}; local: *; }};")
    options = "-shared", "-s", "--no-undefined", "-z", "noexecstack", "-z", "relro", "-z", "now"
    naming = "-soname", library.name, "--version-script", script, "-o", library
    _run(*linker, *options, *naming, *objects, *stand_ins)


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ExportError(f"The linker {command[0]} failed:\n{done.stderr[-3000:]}")
