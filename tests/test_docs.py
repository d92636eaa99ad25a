"""The manual's Python examples run, and its links resolve."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.conftest import require

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def extract_script(page):
    """Return the runnable examples at their line numbers in the page, for tracebacks."""
    lines = []
    for token in parse_tokens(page):
        if (
            token.type == "fence"
            and token.info.strip() == "python"
            and not token.content.startswith("# needs:")
        ):
            lines += [""] * (token.map[0] + 1 - len(lines)) + token.content.splitlines()
    return "\n".join(lines)


def list_anchors(page):
    names = []
    for opening, heading in pairwise(parse_tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            names.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {*names, *(f"{name}-{n}" for name in names for n in range(1, names.count(name)))}


def find_broken_links(page):
    broken = []
    for child in (child for token in parse_tokens(page) for child in token.children or ()):
        link = child.attrGet("href") or child.attrGet("src")
        if link and not (parts := urlsplit(link)).scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            has_anchor = parts.fragment and target.suffix == ".md"
            if not target.exists() or (has_anchor and unquote(parts.fragment) not in list_anchors(target)):
                broken.append(link)
    return broken


@pytest.mark.parametrize("page", [page for page in PAGES if extract_script(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    if "import torch" in extract_script(page):
        require(find_spec("torch"), "PyTorch")
    (program := tmp_path / f"{page.name}.py").write_text(extract_script(page), encoding="utf-8")
    (working_directory := tmp_path / "empty").mkdir()
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        [sys.executable, program], cwd=working_directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_the_checks_see_examples_and_broken_links(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `k` rule\n```python\nx = f[0](1)\n```\n```python\n# needs: a GPU\ny = 2\n```\n"
        "[a](#the-k-rule) [b](page.md#other) ![c](gone.png) [d](https://example.org/x.md)\n"
    )
    assert extract_script(page) == "\n\nx = f[0](1)"
    assert find_broken_links(page) == ["page.md#other", "gone.png"]
