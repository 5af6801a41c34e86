"""Writing results as Markdown and figures."""

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import llvmlite.binding as llvm
import matplotlib
from matplotlib.figure import Figure


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def describe_machine(*packages: str) -> str:
    features = llvm.get_host_cpu_features()
    vectors = next((name for name in ("avx512f", "avx2", "neon") if features.get(name)), "baseline")
    names = "numba", "scikit-learn", *packages
    return (
        f"{os.cpu_count()} cores of {llvm.get_host_cpu_name()} ({vectors}), "
        f"Python {platform.python_version()}, "
        + ", ".join(f"{name} {metadata.version(name)}" for name in names)
    )


def publish(folder: Path, name: str, sections: Iterable[str]) -> None:
    text = "\n\n".join(sections) + "\n"
    print(text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text, "utf-8")


def save_figure(figure: Figure, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"savefig.dpi": 110}):
        figure.savefig(folder / f"{name}.png", metadata={"Software": None})
