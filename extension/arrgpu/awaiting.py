"""Top-level `await`. IPython cannot await a magic, so such a cell is rewritten to await us."""

import ast
from typing import Any

_MAGIC_CALL = "get_ipython().run_cell_magic('arrgpu', "
_AWAITED_CALL = "await get_ipython().magics_manager.registry['ArrgpuMagics'].run_awaiting("


class Awaiting:
    """An input transformer, for after IPython's own."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        if len(lines) != 1 or not lines[0].startswith(_MAGIC_CALL):
            return lines
        call = lines[0]
        if "await" not in call and "async" not in call:
            return lines
        try:
            _, text = ast.literal_eval(f"({call.removeprefix(_MAGIC_CALL)}")
            source = self._shell.transform_cell(text)
        except (SyntaxError, ValueError):  # Written by hand, or for the magic to complain of.
            return lines
        awaits = self._shell.should_run_async(text, transformed_cell=source)
        return [_AWAITED_CALL + call.removeprefix(_MAGIC_CALL)] if awaits else lines
