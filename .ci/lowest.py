"""Print pip's requirements for the core's tests, at the lowest versions in pyproject.toml."""

import re
import tomllib
from pathlib import Path

# Besides our dependencies, the libraries whose tables and models we read.
ALSO_LOWEST = {
    "catboost",
    "category-encoders",
    "chardet",
    "duckdb",
    "feature-engine",
    "lightgbm",
    "pandas",
    "polars",
    "pyarrow",
    "skops",
    "xgboost",
    "xgboost-cpu",
}
# XGBoost 3.1.0 crashes in its own predict on categories, so its last bug-fix release is taken.
LAST_FIX = {"xgboost", "xgboost-cpu"}
NEWEST = {
    "hypothesis",
    "imbalanced-learn",
    "matplotlib",
    "openpyxl",
    "pytest",
    "pytest-xdist",
    "skrebate",
}


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def lowest(requirement: str) -> str:
    fix = ".*" if name_of(requirement) in LAST_FIX else ""
    pinned, n_floors = re.subn(r"^([\w.-]+)>=([\d.]+)", rf"\1==\2{fix}", requirement)
    if n_floors != 1:
        raise SystemExit(f"In pyproject.toml, {requirement!r} needs a lowest version.")
    return pinned


def main() -> None:
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    project = tomllib.loads(text)["project"]
    extras = sorted({line for extra in project["optional-dependencies"].values() for line in extra})
    pinned = [*project["dependencies"], *(line for line in extras if name_of(line) in ALSO_LOWEST)]
    print(*map(lowest, pinned), *(line for line in extras if name_of(line) in NEWEST), sep="\n")


if __name__ == "__main__":
    main()
