"""The links in the docs, and the pages that the source and the chart name."""

import re

import pytest

from tests.commands import ROOT

PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "examples/*.md", "client/*.md") for page in ROOT.glob(pattern))
SOURCE = ("serve", "cluster", "cli", "helm", "benchmarks", "examples")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """GitHub drops a heading's punctuation, and joins its words with dashes."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in links if "://" not in link and not resolves(link, page)]


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "## vLLM's `cache`\n```\n# Code\n```\n[a](#vllms-cache) [b](a.md#code) [c](b.md) [d](https://example.com)"
    )
    assert broken_links(page) == ["a.md#code", "b.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_every_page_that_the_source_or_the_chart_names_exists():
    suffixes = (".py", ".yaml", ".yml", ".json", ".tpl", ".txt", ".html", ".js")
    files = [file for folder in SOURCE for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    named = {(link, file) for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert named
    assert [(link, file) for link, file in named if not resolves(link, ROOT / "README.md")] == []
