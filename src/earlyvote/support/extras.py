"""Optional packages: whether they are installed, and how to install them."""

import importlib.util
import sys

PACKAGES = {
    "cli": ("chardet", "matplotlib", "openpyxl", "pandas", "pyarrow"),
    "dask": ("dask[array,dataframe,distributed]",),
    "duckdb": ("duckdb", "pyarrow"),
    "export": ("ziglang",),
    "gpu": ("numba-cuda[cu12]",),
    "hub": ("huggingface-hub",),
    "mlflow": ("mlflow",),
    "plot": ("matplotlib",),
    "polars": ("polars",),
    "skops": ("skops",),
    "spark": ("pandas", "pyarrow", "pyspark"),
    "torch": ("torch",),
}
"""The packages in each extra of pyproject.toml that enables a feature."""


def install_command(extra: str) -> str:
    """Return the command that installs an extra's packages.

    The command lists the packages and not the extra, because earlyvote is not on PyPI, and anyone
    could publish a package there under that name.
    """
    # Some shells would expand bare brackets. Double quotes work in every common shell.
    return "pip install " + " ".join(f'"{p}"' if "[" in p else p for p in PACKAGES[extra])


def has_pandas() -> bool:
    """Whether pandas can be imported."""
    return sys.modules.get("pandas") is not None or importlib.util.find_spec("pandas") is not None
