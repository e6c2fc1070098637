"""The manual keeps up with the code."""

import re
import runpy
from pathlib import Path

import pytest

import bcdl

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_api_page_is_what_the_docstrings_say():
    made = runpy.run_path(str(ROOT / "scripts/api_docs.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == made, "Run python scripts/api_docs.py"
    assert all(f"## `bcdl.{name}`" in made for name in bcdl.__all__)


def test_the_changelog_starts_with_this_version():
    assert (
        re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[0]
        == bcdl.__version__
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    lost = [
        f"{path.name}#{anchor}"
        for path, anchor in targets
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not lost


def test_the_recorded_headlines_are_the_documented_ones(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    recorded = runpy.run_path(str(ROOT / "scripts/headlines.py"))["RECORDED"]
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    for figure in recorded.values():
        either = f"{figure.error:.2f}|{100 - figure.error:.2f}"
        assert re.search(rf"{figure.bytes:,}\D+({either})%", manual), figure
