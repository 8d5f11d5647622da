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


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    yield lambda source: shell.run_cell(source, store_history=True).raise_error()
    shell.reset()


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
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
