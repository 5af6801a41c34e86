"""Checking a command's files before any slow work begins."""

import errno
import os
import stat
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from earlyvote.importers.mlflow_folders import is_mlflow_folder
from earlyvote.tools.cli.parser import UsageError


def check_paths(given: Namespace) -> None:
    model, data, output = (getattr(given, name, None) for name in ("model", "data", "output"))
    if model == "-":
        raise UsageError("A model must be a file. Only a table can come from standard input.")
    if output == "-" and given.command != "predict":
        raise UsageError(f"{given.command} writes a file, not standard output. Give -o a name.")
    if data == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("- stands for standard input, but nothing is piped in.")
    written = _identity(sys.stdout if output in (None, "-") else output)
    for path in (model, data):
        if path is None:
            continue
        may_be_folder = path is model and given.command == "convert" and is_mlflow_folder(path)
        if path != "-" and stat.S_ISDIR(os.stat(path).st_mode) and not may_be_folder:
            raise _os_error(errno.EISDIR, path)
        if written and written == _identity(sys.stdin if path == "-" else path):
            raise UsageError(f"The output would overwrite the input {path}. Write another file.")
    if output not in (None, "-") and given.command != "export":  # Export checks its own folder.
        _check_writable(str(output))


def _identity(file: Any) -> tuple[int, int] | None:
    """Return a regular file's device and inode, which are the same under any name or link."""
    try:
        status = os.stat(file if isinstance(file, str) else file.fileno())
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _check_writable(output: str) -> None:
    path = Path(os.path.realpath(output))
    if path.is_dir() or output.endswith(("/", os.sep)):
        raise _os_error(errno.EISDIR, output)
    if os.path.exists(output) and not os.path.isfile(output):  # A pipe or a device.
        return
    if not path.parent.is_dir():
        raise OSError(errno.ENOENT, "Its folder does not exist", output)
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise _os_error(errno.EACCES, output)


def _os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
