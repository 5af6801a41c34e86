"""The entry point, which runs a command and turns its errors into messages and exit codes."""

import contextlib
import io
import os
import re
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from earlyvote.support.atomic import STANDARD_OUTPUT
from earlyvote.support.extras import PACKAGES, install_command
from earlyvote.support.jit.errors import JitDisabledError
from earlyvote.tools.cli.parser import UsageError, make_parser
from earlyvote.tools.cli.paths import check_paths
from earlyvote.tools.cli.terminal import say

_BAD_CONTENT, _BAD_USAGE, _BAD_ACCESS, _NO_PACKAGE, _BROKEN_PIPE = 1, 2, 3, 4, 141
_EXTRAS = {package: extra for extra in ("cli", "skops") for package in PACKAGES[extra]}
_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_PYTHON_OPTIONS = {  # Python arguments in the library's messages, and their options here.
    r"allow_skops=True( \(--allow-skops\))?": "--allow-skops",
    r"\bconfidence=1\.0\b": "--confidence 1",
    r"\bmax_disagreement\b": "--max-disagreement",
    r"\btop_k=(?=\d)": "--top-k ",
    r"\btop_k\b=?": "--top-k",
    r"\bbands=(\[.*?\])?": "--bands",
    r"\bcalibration_groups\b": "--group",
    r"\bexample=(?: \(.?convert --example.?.*?\))?": "--example",
    r"\bper_class\b": "--per-class",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    given = parser.parse_args(arguments)
    if given.command is None:
        parser.print_help()
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exiting_on_signals():
            _run(given)
    except (UsageError, JitDisabledError, OSError, ImportError, MemoryError, ValueError) as error:
        return _explain(error)
    return 0


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn a signal into SystemExit, so that ``with`` blocks remove any half-written file."""
    with contextlib.ExitStack() as restore:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # Respect `nohup`.
                restore.callback(signal.signal, number, signal.signal(number, _exit))
        yield


def _exit(number: int, _: object) -> None:
    if not isinstance(sys.exception(), SystemExit):  # A second signal must not stop the clean-up.
        sys.exit(128 + number)


def _run(given: Namespace) -> None:
    check_paths(given)
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _show_warning
        _import_command(given.command)(given)
    sys.stdout.flush()


def _import_command(name: str) -> Callable[[Namespace], None]:
    """Import only the command that runs, since some need scikit-learn or the extra ``cli``."""
    match name:
        case "convert":
            from earlyvote.tools.cli.convert import run
        case "demo":
            from earlyvote.tools.cli.demo import run
        case "fit":
            from earlyvote.tools.cli.fit import run
        case "info":
            from earlyvote.tools.cli.info import run
        case "predict":
            from earlyvote.tools.cli.predict import run
        case "report":
            from earlyvote.tools.cli.report import run
        case "export":
            from earlyvote.tools.cli.export import run
        case "warm":
            from earlyvote.tools.cli.warm import run
    return run


def _explain(error: Exception) -> int:
    """Print the error as one message, and return its exit code."""
    if isinstance(error, OSError) and _abandon_unwritable_output():
        error.filename = error.filename or STANDARD_OUTPUT
    if isinstance(error, BrokenPipeError):  # The reader closed the pipe, as `head` does.
        return _BROKEN_PIPE
    if isinstance(error, UsageError | JitDisabledError):
        code, message = _BAD_USAGE, str(error)
    elif isinstance(error, OSError):
        code, message = _BAD_ACCESS, error.strerror or str(error)
        message = f"{error.filename}: {message}." if error.filename else f"{message}."
    elif isinstance(error, ImportError):
        code, message = _NO_PACKAGE, _how_to_install(error)
    elif isinstance(error, MemoryError):
        code, message = _BAD_CONTENT, "There is not enough memory. Use a sample of the rows."
    else:
        code, message = _BAD_CONTENT, str(error)
    say(f"earlyvote: error: {_with_option_names(message)}")
    return code


def _abandon_unwritable_output() -> bool:
    """Return whether standard output fails. If so, discard it, or Python fails again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return True
    return False


def _how_to_install(error: ImportError) -> str:
    package = (error.name or "").partition(".")[0]
    if package in _EXTRAS:
        return f"This needs {package}. Install it with: {install_command(_EXTRAS[package])}"
    return str(error)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"earlyvote: warning: {_with_option_names(str(message))}")


def _with_option_names(message: str) -> str:
    for argument, option in _PYTHON_OPTIONS.items():
        message = re.sub(argument, option, message)
    return message
