"""Every exercise is unsolved as it is handed out, and its folded solution solves it.

An exercise is three cells: the one to edit, one tagged `check`, and the solution. It may use only
what cells tagged `setup` define, so the lesson around it need not run again.
"""

import re
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

FOLDER = Path(__file__).resolve().parents[1]
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    yield lambda source: shell.run_cell(source, store_history=True).raise_error()
    shell.reset()


@each_notebook
def test_solutions(path, run, capsys):
    cells = nbformat.read(path, as_version=4).cells
    solved = 0
    for cell, following in pairwise(cells):
        tags = cell.metadata.get("tags", [])
        if "setup" in tags:
            run(cell.source)
        elif "check" in tags:
            assert ": not solved yet" in cell.outputs[0].text
            run(re.search(r"(?s)```\w*\n(.*?)```", following.source)[1])
            run(cell.source)
            printed = capsys.readouterr().out
            assert ": solved\n" in printed, printed
            solved += 1
    assert solved


@each_notebook
def test_saved_form_is_fit_to_read(path):
    """It has no error or warning, which would quote its author's paths, and no broken link."""
    for cell in nbformat.read(path, as_version=4).cells:
        for output in cell.get("outputs", []):
            assert output.output_type != "error" and output.get("name") != "stderr", cell.source
        if cell.cell_type == "markdown":
            for target in re.findall(r"\]\(([\w./-]+)\)", cell.source):
                assert (FOLDER / target).exists()
