"""The disk cache of compiled kernels.

Numba's own cache has four problems: it misses edits to helpers in other files, ignores a read-only
folder, shares one index between racing processes, and imports the whole compiler before it loads
anything. This cache replaces it by using private parts of Numba. If a Numba release changes those
parts, each process compiles its own kernels.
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

import llvmlite
import numba

from earlyvote.support.atomic import replacing
from earlyvote.support.jit.internals import target_processor

_PACKAGE = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from (earlyvote\.[\w.]+) import", re.MULTILINE)
_UNKNOWN_NUMBA = f"earlyvote cannot store the kernels of Numba {numba.__version__}"

_failures: list[str] = []  # The reasons why this process could not save kernels.
unsaved: dict[str, bytes] = {}
"""The contents of the cache files that could not be written, by name, including the child's."""


def cache_folders() -> Iterator[Path]:
    """Yield the cache folders. All of them are read, and the first writable one is written to."""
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


def check_saved() -> None:
    """Raise OSError, with the cause, unless every kernel compiled so far is on disk."""
    if _failures:
        raise OSError(f"The compiled kernels were not saved: {_failures[0]}")


def kernel_file_name(
    dispatcher: "numba.core.dispatcher.Dispatcher", signature: tuple[object, ...]
) -> str:
    """Return the name of the file that holds a kernel's code for ``signature``."""
    return str(dispatcher._cache.file_name(signature, dispatcher.targetctx))


def is_stored(file_name: str) -> bool:
    """Whether a kernel can be loaded without compiling."""
    return file_name in unsaved or any(os.path.exists(f / file_name) for f in cache_folders())


def attach_cache(
    dispatcher: "numba.core.dispatcher.Dispatcher",
    function: Callable[..., object],
    needs_runtime: bool,
) -> None:
    """Make a compiled function load its code from the disk cache, and save it there."""
    try:
        dispatcher._cache = KernelCache(function, needs_runtime, dispatcher._cache)
    except AttributeError:
        _failures.append(_UNKNOWN_NUMBA)


class KernelCache:
    """A replacement for a Numba dispatcher's cache.

    Each file is named by a hash of everything that affects its code.
    """

    def __init__(self, function: Callable[..., object], needs_runtime: bool, idle: object) -> None:
        self._module, self._name = function.__module__, function.__name__
        self._needs_runtime, self._idle = needs_runtime, idle

    def __getattr__(self, name: str) -> object:
        """Delegate everything else to the cache that this one replaced, which stores nothing."""
        return getattr(self._idle, name)

    def load_overload(self, *args: object, **keywords: object) -> object:
        # This calls Numba's private parts. If they have changed, the kernel is compiled instead.
        with contextlib.suppress(Exception):
            return self._load(*args, **keywords)
        return None

    def save_overload(self, *args: object, **keywords: object) -> None:
        try:
            self._save(*args, **keywords)
        except OSError as error:  # If no folder is writable, each process compiles for itself.
            folder = f" in {os.path.dirname(error.filename)}" if error.filename else ""
            _failures.append(f"{error.strerror or error}{folder}")
        # Numba's private parts have changed. `check_saved` reports it.
        except Exception as error:
            _failures.append(f"{_UNKNOWN_NUMBA} ({error!r})")

    def _load(self, signature: object, context: "numba.core.base.BaseContext") -> object:
        from numba.core.compiler import CompileResult

        name = self.file_name(signature, context)
        for folder in cache_folders():
            with contextlib.suppress(OSError):
                content = unsaved.get(name) or (folder / name).read_bytes()
                if content[:4] == zlib.crc32(content[4:]).to_bytes(4):
                    if self._needs_runtime:
                        context.refresh()  # This defines the runtime symbols that the code calls.
                    return CompileResult._rebuild(context, *pickle.loads(content[4:]))
        return None

    def _save(self, signature: object, result: "numba.core.compiler.CompileResult") -> None:
        from numba.core import serialize

        if result.library.has_dynamic_globals:
            raise OSError(f"{self._name} holds memory addresses that only this process can use")
        content = serialize.dumps(result._reduce())
        name = self.file_name(signature, result.target_context)
        unsaved[name] = zlib.crc32(content).to_bytes(4) + content
        with replacing(writable_folder() / name) as file:
            file.write(unsaved[name])
        del unsaved[name]

    def file_name(self, signature: object, context: "numba.core.base.BaseContext") -> str:
        if (processor := target_processor(context)) is None:
            raise LookupError("Numba does not say which processor it compiles for.")
        # This raises in a frozen program, which has no source files and so gets no cache.
        source = fingerprint(self._module)
        makers = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        settings = numba.config.BOUNDSCHECK, int(numba.config.OPT), self._needs_runtime, processor
        digest = hashlib.sha256(repr((source, makers, settings, signature)).encode()).hexdigest()
        return f"{self._module.removeprefix('earlyvote.')}.{self._name}-{digest[:20]}.kernel"


@functools.cache
def fingerprint(module: str) -> bytes:
    """Hash a module's source, and that of every earlyvote module that it imports, recursively."""
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    imported = (fingerprint(name.decode()) for name in _IMPORT.findall(source))
    return hashlib.sha256(b"".join([source, *imported])).digest()
