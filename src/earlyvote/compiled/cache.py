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


def writable_folder() -> Path:
    for folder in cache_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    raise OSError("No folder for compiled kernels can be written. Set NUMBA_CACHE_DIR to one")


class KernelCache:
    """It stands in for a Numba dispatcher's cache. Each file is named after all that made it."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module, self._name = function.__module__, function.__name__

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in cache_folders():
            with contextlib.suppress(OSError):
                content = (folder / self._file_name(signature, context)).read_bytes()
                if content[:4] == zlib.crc32(content[4:]).to_bytes(4):
                    return CompileResult._rebuild(context, *pickle.loads(content[4:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            return
        content = serialize.dumps(result._reduce())
        with contextlib.suppress(OSError):  # With nowhere to write, each process compiles.
            name = self._file_name(signature, result.target_context)
            with replacing(writable_folder() / name) as file:
                file.write(zlib.crc32(content).to_bytes(4) + content)

    def _file_name(self, signature: Any, context: Any) -> str:
        source = _fingerprint(self._module)  # A frozen program has none, and so no cache.
        makers = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        settings = numba.config.BOUNDSCHECK, int(numba.config.OPT), context.codegen().magic_tuple()
        digest = hashlib.sha256(repr((source, makers, settings, signature)).encode()).hexdigest()
        return f"{self._module.removeprefix('earlyvote.')}.{self._name}-{digest[:20]}.kernel"


@functools.cache
def _fingerprint(module: str) -> bytes:
    """Hash a module's source with that of all the modules of ours that it imports from."""
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    imported = (_fingerprint(name.decode()) for name in _IMPORT.findall(source))
    return hashlib.sha256(b"".join([source, *imported])).digest()
