"""The files of an exported folder, and putting that folder in place whole or not at all."""

import contextlib
import hashlib
import json
import keyword
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from string import Template

from earlyvote.compiler.export.description import Description
from earlyvote.compiler.export.targets import library_file

_NAME = re.compile("[A-Za-z][A-Za-z0-9_]{0,63}")
_TAKEN_IN_C = "c", "m", "features", "stdint", "iconv", "mq", "sem", "shm"
"""The library, its header or its ``open`` function would hide one of the system's own."""
_MAKER = "earlyvote"
_COPIED = "library.py", "arrow.py", "explanations.py"
_INIT = '''"""A model that earlyvote exported. It needs only the standard library.

``predict`` takes a dict, a list of dicts or of rows, an array, a data frame or Arrow data.
``columns`` lists the names and types that it expects, and ``classes`` its labels.
"""

import os as _os

from .library import Library as _Library

_library = _Library(_os.path.dirname(__file__))
columns, classes = _library.columns, _library.description["classes"]
_methods = _library.methods()
'''
_EXPLAIN = '''

def explain(X, background=None):
    """Return path-dependent SHAP values, as an `explanations.Explanation`."""
    if background is not None:
        raise ValueError(
            "An exported model takes no background. Leave it out for path-dependent values, or "
            "call explain on the predictor, with earlyvote."
        )
    from .explanations import explain

    return explain(_library, X)
'''
_NO_EXPLAIN = """

def __getattr__(name):
    hint = ". Export the model again, with explain=True" if name == "explain" else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
"""
_PYPROJECT = """[build-system]
requires = []
build-backend = "_build"
backend-path = ["."]
"""


def check_name(folder: Path) -> str:
    """Return the folder's name, which is also the package's and the prefix of the C symbols."""
    name = folder.name
    if not _NAME.fullmatch(name) or keyword.iskeyword(name) or name in sys.stdlib_module_names:
        raise ValueError(
            f"The folder's name, {name!r}, becomes a Python package's and a prefix in C. Use up to "
            "64 ASCII letters, digits and underscores, starting with a letter. Avoid Python's "
            "keywords, and the names of its standard modules."
        )
    if name in _TAKEN_IN_C:
        raise ValueError(
            f"The folder's name, {name!r}, would clash with C's standard library. Choose another, "
            f"such as '{name}_model'."
        )
    return name


def write_files(folder: Path, name: str, target: str, description: Description) -> None:
    """Write everything but the shared library, which must be there already."""
    sources, library = files("earlyvote.compiler.export.package"), library_file(name, target)
    methods = [*description["outputs"], *["decide"] * description["decides"]]
    texts = {own: (sources / own).read_text("utf-8") for own in _COPIED}
    texts["__init__.py"] = _INIT + "".join(f'{own} = _methods["{own}"]\n' for own in methods)
    texts["__init__.py"] += _EXPLAIN if description["explanation"] else _NO_EXPLAIN
    header = Template((sources / "header.h").read_text("utf-8"))
    texts[f"{name}.h"] = header.substitute(name=name, NAME=name.upper())
    installed = [*texts, *sorted(path.name for path in folder.iterdir()), "model.json"]
    texts |= {"pyproject.toml": _PYPROJECT, "_build.py": (sources / "build.py").read_text("utf-8")}
    # pip tells two exports apart by their versions.
    digest = hashlib.sha256((folder / library).read_bytes()).hexdigest()[:12]
    about = {"made_by": _MAKER, "name": name, "target": target, "version": f"1+h{digest}"}
    listing = {"library": library, "installed": installed, "files": sorted({*installed, *texts})}
    texts["model.json"] = json.dumps(about | listing | description, indent=1) + "\n"
    for own, text in texts.items():
        (folder / own).write_text(text, "utf-8")


def check_replaceable(folder: Path) -> None:
    """Raise unless the folder is absent, is empty, or holds nothing but an earlier export."""
    if not folder.exists():
        return
    made: set[str] = set()
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        about = json.loads((folder / "model.json").read_text("utf-8"))
        made = {*about["files"], "__pycache__"} if about["made_by"] == _MAKER else made
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Remove it, or choose another folder.")
    if folder.samefile(os.curdir):
        raise FileExistsError(
            f"{folder} is the current folder, which export would remove and make again. Export "
            "from its parent, or choose another folder."
        )
    if others := sorted({path.name for path in folder.iterdir()} - made):
        raise FileExistsError(
            f"{folder} holds {others[0]!r}, which export did not make. Move it away, or choose "
            "another folder."
        )


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces ``folder`` only if the block ends without an error."""
    check_replaceable(folder)
    if not folder.parent.is_dir():
        raise FileNotFoundError(f"The folder {folder.parent} does not exist. Make it first.")
    token = secrets.token_hex(4)
    draft, old = (folder.with_name(f".{folder.name}.{token}.{end}") for end in ("part", "old"))
    draft.mkdir()
    try:
        yield draft
        check_replaceable(folder)
        try:
            if folder.exists():
                folder.rename(old)
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
