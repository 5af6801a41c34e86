"""Writing a file atomically, so that it appears complete or not at all."""

import contextlib
import io
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

STANDARD_OUTPUT = "standard output"


@contextlib.contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Add the file's name to any OSError from the block. A failed write's error has no name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), name) from None


class _Output(io.FileIO):
    """An output file whose errors name it, so that they are not mistaken for an input's errors."""

    def __init__(self, path: Path, mode: str, shown_name: str) -> None:
        self._shown_name = shown_name
        with naming_errors(shown_name):
            super().__init__(path, mode)

    def write(self, content: "ReadableBuffer", /) -> int:
        with naming_errors(self._shown_name):
            return super().write(content)

    def close(self) -> None:
        with naming_errors(self._shown_name):
            super().close()


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that replaces ``path`` only if the block ends without an error.

    Any failure to write it raises an OSError that names ``path``.
    """
    given, name = Path(path), os.fspath(path)
    if given.exists() and not given.is_file():  # A pipe or a device cannot be replaced.
        with io.BufferedWriter(_Output(given, "wb", name)) as file:
            yield file
        return
    target = given.resolve()  # Write through a symbolic link, as `open` does.
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        with io.BufferedWriter(_Output(draft, "xb", name)) as file:
            with contextlib.suppress(OSError):  # At once, or a private file's draft could be read.
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            with naming_errors(name):
                file.flush()
                os.fsync(file.fileno())
        with naming_errors(name):
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
