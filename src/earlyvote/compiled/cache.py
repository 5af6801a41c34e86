"""Compiled kernels on disk.

Numba's own cache misses edits to helpers in other files, ignores a folder that it cannot write to,
shares an index between racing processes, and imports its whole compiler before it loads anything.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult

from earlyvote.atomic import replacing

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from (earlyvote\.[\w.]+) import", re.MULTILINE)


def cache_folders() -> Iterator[Path]:
    """All are read, and the first that can be is written."""
    if chosen := numba.config.CACHE_DIR:
        yield Path(chosen, "earlyvote")
        return
    yield _PACKAGE / "__pycache__"
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "earlyvote")


class KernelCache:
    """It stands in for a Numba dispatcher's cache. Each file is named after all that made it."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module, self._name = function.__module__, function.__name__

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in self._paths(signature, context):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                if content[:4] == zlib.crc32(content[4:]).to_bytes(4):
                    return CompileResult._rebuild(context, *pickle.loads(content[4:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            return
        content = serialize.dumps(result._reduce())
        for path in self._paths(signature, result.target_context):
            with contextlib.suppress(OSError):  # With nowhere to write, each process compiles.
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as file:
                    file.write(zlib.crc32(content).to_bytes(4) + content)
                return

    def _paths(self, signature: Any, context: Any) -> list[Path]:
        try:
            source = _fingerprint(self._module)
        except OSError:  # A frozen program has no source to tell its releases apart by.
            return []
        makers = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        settings = numba.config.BOUNDSCHECK, int(numba.config.OPT), context.codegen().magic_tuple()
        digest = hashlib.sha256(repr((source, makers, settings, signature)).encode()).hexdigest()
        name = f"{self._module.removeprefix('earlyvote.')}.{self._name}-{digest[:20]}.kernel"
        return [folder / name for folder in cache_folders()]


@functools.cache
def _fingerprint(module: str) -> bytes:
    """Hash a module's source with that of all the modules of ours that it imports from."""
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    imported = (_fingerprint(name.decode()) for name in _IMPORT.findall(source))
    return hashlib.sha256(b"".join([source, *imported])).digest()
