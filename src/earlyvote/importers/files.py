"""Model files of other libraries, which need not be installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from earlyvote.importers.importer import Imported
from earlyvote.importers.registry import IMPORTERS

_BEFORE_CONTENT = b"\xef\xbb\xbf \t\r\n"


def is_model_file(start: bytes) -> bool:
    """Whether a file that starts so could be a library's own."""
    return _find_reader(start) is not None


def _find_reader(start: bytes) -> Callable[[bytes], Imported] | None:
    start = start.lstrip(_BEFORE_CONTENT)
    return next((i.read_file for i in IMPORTERS if start.startswith(i.file_starts)), None)


def import_file(path: Path) -> Imported:
    with path.open("rb") as file:
        if (read := _find_reader(content := file.read(64))) is None:
            raise ValueError(
                f"{path} is not an XGBoost (JSON or UBJSON) or LightGBM (text) model file. Load a "
                "pickle yourself, or a saved predictor with earlyvote.load. Save a model in "
                "XGBoost's old binary format again, as model.json."
            )
        content = (content + file.read()).lstrip(_BEFORE_CONTENT)
    with _reading(path):
        return read(content)._replace(n_jobs=-1)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot use {path}: {error}") from error
    except (
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        MemoryError,
    ) as error:
        raise ValueError(
            f"{path} is damaged, or is not a whole model ({type(error).__name__}: {error}). Write "
            "it with the library's save_model, not dump_model."
        ) from error
