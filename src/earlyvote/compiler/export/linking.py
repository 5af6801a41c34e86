"""Linking object files into a shared library, with the system's linker or else Zig's.

The library is linked against stand-ins for libc and libm, which only list the functions that it may
call. So the target's own libraries are not needed, and it asks for no version of glibc. A
DLL is linked likewise, against a list of functions in the C runtime that comes with Windows.
"""

import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from earlyvote.compiler.export.errors import ExportError
from earlyvote.compiler.export.machine import compile_assembly
from earlyvote.compiler.export.targets import TARGETS, WINDOWS, host_target
from earlyvote.support.extras import install_command

LIBM = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign"),
    *(
        "cos",
        "cosh",
        "exp",
        "exp2",
        "expm1",
        "fabs",
        "floor",
        "fma",
        "fmax",
        "fmin",
        "fmod",
        "hypot",
    ),
    *("log", "log10", "log1p", "log2", "pow", "rint", "sin", "sinh", "sqrt", "tan", "tanh"),
    "trunc",
)
_LIBRARIES = {
    "libc.so.6": (
        "bcmp",
        "calloc",
        "free",
        "memcmp",
        "memcpy",
        "memmove",
        "memset",
        "strcmp",
        "strlen",
    ),
    "libm.so.6": (*LIBM, *(f"{name}f" for name in LIBM)),
}
_DLLS = {
    "ucrtbase.dll": (*_LIBRARIES["libc.so.6"], *_LIBRARIES["libm.so.6"], "_hypotf"),
    "ntdll.dll": ("__chkstk",),  # A function with a large stack frame calls it.
}
_NOT_IN_DLLS = "bcmp", "fabsf", "hypotf"
# LLVM refers to ``_fltused`` wherever floats are used, as Microsoft's compiler does.
_FOR_WINDOWS = """
@_fltused = constant i32 0
declare float @llvm.fabs.f32(float)
declare float @_hypotf(float, float)
define float @fabsf(float %x) {
  %result = call float @llvm.fabs.f32(float %x)
  ret float %result
}
define float @hypotf(float %x, float %y) {
  %result = call float @_hypotf(float %x, float %y)
  ret float %result
}"""


def find_linker(target: str) -> list[str]:
    """Return the command of a linker for a target."""
    for command in _linkers(target):
        return command
    raise ExportError(
        f"export needs a linker for {target}, and found none. Run: {install_command('export')}"
    )


def _linkers(target: str) -> Iterator[list[str]]:
    lld = "lld-link" if target == WINDOWS else "ld.lld"
    others = [] if target == WINDOWS else [*["ld"] * (target == host_target()), f"{target}-gnu-ld"]
    for name in (*others, lld):
        if path := shutil.which(name):
            yield [path]
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", lld]


def link(
    objects: Sequence[Path], exported: Sequence[str], target: str, work: Path, library: Path
) -> None:
    """Write ``library``, in which only the ``exported`` symbols are visible."""
    if target == WINDOWS:
        _link_dll(objects, exported, work, library)
        return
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


def _link_dll(objects: Sequence[Path], exported: Sequence[str], work: Path, library: Path) -> None:
    """Write the DLL and, beside it, the ``.lib`` file that C programs link with."""
    linker = *find_linker(WINDOWS), "-nologo", "-machine:x64"

    def listing(dll: str, functions: Sequence[str]) -> str:
        lines = f'LIBRARY "{dll}"', "EXPORTS", *functions, ""
        (path := work / f"{dll}.def").write_text("\n".join(lines))
        return f"-def:{path}"

    for dll, functions in _DLLS.items():
        listed = [function for function in functions if function not in _NOT_IN_DLLS]
        _run(*linker, listing(dll, listed), f"-out:{work / dll}.lib")
    (own := work / "windows.o").write_bytes(compile_assembly(_FOR_WINDOWS, TARGETS[WINDOWS][-1]))
    options = "-dll", "-noentry", "-nodefaultlib", "-brepro", listing(library.name, exported)
    naming = f"-out:{library}", f"-implib:{library.with_suffix('.lib')}"
    _run(*linker, *options, *naming, *objects, own, *(work / f"{dll}.lib" for dll in _DLLS))


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        name = "ziglang" if command[0] == sys.executable else command[0]
        raise ExportError(f"The linker {name} failed:\n{done.stderr[-3000:]}")
