"""The manual's examples run, its links resolve, and it stays short."""

import re
from urllib.parse import urlsplit

import pytest

from tests.helpers import ROOT

README = ROOT / "README.md"
BENCHMARKS = ROOT / "docs" / "benchmarks"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = [page for page in PAGES if BENCHMARKS not in page.parents]
MAX_WORDS = 18_000
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Their examples need a GPU or a download, or are fragments of earlyvote's own source.
NOT_RUN = {"contributing.md", "format.md", "gpu.md", "kernels.md", "text.md"}
OPTIONAL_PACKAGES = {"clusters.md": "dask", "mlflow.md": "mlflow", "report.md": "matplotlib"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    """Return the page without its code blocks, whose comments would look like headings."""
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def examples(page):
    blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
    return [code for language, code in blocks if language == "python"]


def links(page):
    """Return the target and the anchor of each relative link."""
    found = map(urlsplit, re.findall(r"\]\(([^)]+)\)", prose(page)))
    return [
        ((page.parent / link.path).resolve() if link.path else page, link.fragment)
        for link in found
        if not link.scheme
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_link_has_its_target(page):
    broken = [
        (str(target), anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@pytest.mark.parametrize(
    ("index", "folder"),
    [(README, ROOT / "docs"), (BENCHMARKS / "README.md", BENCHMARKS)],
    ids=["manual", "benchmarks"],
)
def test_the_index_leads_to_every_page(index, folder):
    assert set(folder.glob("*.md")) - {target for target, _ in links(index)} - {index} == set()


def test_the_manual_is_short():
    """Words are counted as by ``wc -w``. The benchmarks' pages do not count."""
    words = {name_of(page): len(page.read_text("utf-8").split()) for page in MANUAL}
    assert sum(words.values()) < MAX_WORDS, words


@pytest.mark.filterwarnings(r"ignore:::mlflow\..*")  # It warns about its own types on import.
@pytest.mark.parametrize(
    "page", [page for page in MANUAL if page.name not in NOT_RUN and examples(page)], ids=name_of
)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order, with no set-up but their own, and raise no warning."""
    if page.name in OPTIONAL_PACKAGES:
        pytest.importorskip(OPTIONAL_PACKAGES[page.name])
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for number, code in enumerate(examples(page), start=1):
        exec(compile(code, f"{name_of(page)}, example {number}", "exec"), namespace)
