"""Routines: kernels as object code, which is made in a child process and cached on disk.

Every routine is the C function ``int64 routine(int64 *words, int64 n_rows)``. The words are the
kernel's arguments, flattened: one word for a number, and an address and a shape for an array. An
integer or a length that is `N_ROWS` stands for ``n_rows``.
"""

import hashlib
import os
import pickle
import subprocess
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba

from earlyvote.compiler.export.errors import ExportError
from earlyvote.compiler.export.targets import Processor
from earlyvote.support.atomic import replacing
from earlyvote.support.jit.cache import cache_folders, fingerprint, writable_folder
from earlyvote.support.jit.internals import target_processor

N_ROWS = -(2**63)
_EMITTER = "earlyvote.compiler.export.emit"


class Routine(NamedTuple):
    module: str
    name: str
    signature: tuple[Any, ...]
    """Numba's types of the arguments."""
    is_vectorised: bool
    """Whether it gains from SIMD. If not, one version of it serves all of a target's processors."""

    def symbol(self, processor: Processor) -> str:
        """Return a name that changes with everything that affects the object code."""
        makers = numba.__version__, llvmlite.__version__, int(numba.config.OPT)
        sources = fingerprint(self.module), fingerprint(_EMITTER)
        own = None if processor.cpu else target_processor(numba.njit(lambda: 0).targetctx)
        facts = makers, sources, self.name, self.signature, processor, own
        return f"{self.name.strip('_')}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}"


def object_files(wanted: Iterable[tuple[Routine, Processor]], folder: Path) -> list[Path]:
    """Write an object file for each routine into ``folder``, and compile those not in the cache."""
    paths, missing = [], dict[Processor, list[tuple[Routine, str]]]()
    for routine, processor in dict.fromkeys(wanted):
        paths.append(path := folder / f"{routine.symbol(processor)}.o")
        if (code := _read_cached(path.stem)) is not None:
            path.write_bytes(code)
        else:
            missing.setdefault(processor, []).append((routine, path.stem))
    for processor, routines in missing.items():
        _compile(processor, routines, folder)
        for _, symbol in routines:
            _cache(symbol, (folder / f"{symbol}.o").read_bytes())
    return paths


def _read_cached(symbol: str) -> bytes | None:
    for folder in cache_folders():
        try:
            content = (folder / f"{symbol}.routine").read_bytes()
        except OSError:
            continue
        if len(content) > 4 and content[:4] == zlib.crc32(content[4:]).to_bytes(4):
            return content[4:]
    return None


def _cache(symbol: str, code: bytes) -> None:
    try:
        with replacing(writable_folder() / f"{symbol}.routine") as file:
            file.write(zlib.crc32(code).to_bytes(4) + code)
    except OSError:
        pass  # Without a cache, the next export compiles the routine again.


def _compile(processor: Processor, routines: list[tuple[Routine, str]], folder: Path) -> None:
    """Numba fixes its processor when it is imported, so each processor needs its own process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment["NUMBA_BOUNDSCHECK"] = "0"
    if processor.cpu is not None:
        # ARM gets the portable form of each kernel, which `emit` then translates.
        is_x86 = processor.triple.startswith("x86")
        environment["NUMBA_CPU_NAME"] = processor.cpu if is_x86 else "generic"
        environment["NUMBA_CPU_FEATURES"] = processor.features if is_x86 else ""
    done = subprocess.run(
        [sys.executable, "-P", "-m", _EMITTER],
        input=pickle.dumps((processor, routines, folder)),
        capture_output=True,
        env=environment,
    )
    if done.returncode:
        raise ExportError(
            f"The kernels could not be compiled for {processor.name}, with Numba "
            f"{numba.__version__}:\n{done.stderr.decode(errors='replace')[-3000:]}"
        )
