"""Every link in the docs leads to a file and a heading, and the README leads to every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = sorted(ROOT.glob("docs/**/*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Each heading's anchor, as GitHub makes it."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path if path else page).resolve(), anchor


def resolves(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def broken(page):
    return [link for link, path, anchor in links(page) if not resolves(path, anchor)]


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *DOCS], ids=lambda page: page.name)
def test_each_link_resolves(page):
    assert broken(page) == []


def test_a_missing_file_or_heading_is_seen(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# An `a-b`\n\n[1](#an-a-b) [2](gone.md) [3](page.md#code)\n\n```sh\n# code\n```\n")
    assert broken(page) == ["gone.md", "page.md#code"]


def test_the_readme_names_every_page():
    assert {page.resolve() for page in DOCS} - {path for _, path, _ in links(ROOT / "README.md")} == set()
