"""Run notebooks and save their outputs: `python notebooks/tests/refresh.py [NOTEBOOK...]`.

A saved widget is dead without its kernel. So widgets are dropped, and what a slider first drew is
kept as an ordinary output, which is also how nbval sees it.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1]
WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, record_timing=False, store_widget_state=False, coalesce_streams=True
    )
    client.widget_registry = {}
    client.execute(cwd=str(FOLDER))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            for output in cell.outputs:
                if WIDGET in output.get("data", {}):
                    output.data = {"text/plain": ""}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(FOLDER.glob("*.ipynb")):
        refresh(Path(name))
