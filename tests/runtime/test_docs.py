"""The examples of the README and the manual. Those of one page run in order, as a notebook's cells.

A block marked `python` is an example. Mark code that is only for reading as `py` or `text`.
"""

import re
from pathlib import Path

import pytest

from tests.conftest import require

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _, example in EXAMPLE.findall(page.read_text("utf-8")):
        if re.search(r"\bsim\b|--cuda|cuda_kernel", example):
            require("sim")
        notebook.shell.run_cell(example).raise_error()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose):
        assert (page.parent / link).exists(), link
