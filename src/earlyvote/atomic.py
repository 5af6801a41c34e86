"""Writing a file so that it appears whole, or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Give a file that takes the place of ``path`` only if the block ends without an error."""
    given = Path(path)
    if given.exists() and not given.is_file():  # A pipe or a device cannot be replaced.
        with given.open("wb") as file:
            yield file
        return
    target = given.resolve()  # Write through a link, as `open` does.
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        try:
            file = draft.open("xb")
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
