"""A line that says what is taking so long. It appears after a moment, and goes when the cell ends.

The compiler and the simulator spend their time in native calls, so a thread draws the line. In a
notebook it has no plain-text form: whether it appears depends on the machine.
"""

import contextvars
import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from IPython.display import DisplayHandle

from arrgpu.output import is_notebook
from arrgpu.view.markup import progress

DELAY_SECONDS = 0.8
_INTERVAL_SECONDS = 0.25


def _is_interactive(shell: Any) -> bool:
    """Programs that run whole notebooks, such as nbconvert and nbval, allow no input."""
    return (shell.parent_header or {}).get("content", {}).get("allow_stdin", True)


class Progress:
    """A context manager."""

    def __init__(self, shell: Any, is_compiling: Callable[[], bool] = lambda: False) -> None:
        self._is_notebook, self._is_compiling = is_notebook(shell), is_compiling
        self._is_watched = _is_interactive(shell) if self._is_notebook else sys.stderr.isatty()
        self._launch: tuple[str, int, int] | None = None
        self._handle: DisplayHandle | None = None
        self._text = ""
        self._done = threading.Event()
        self._drawing = threading.Lock()

    def __enter__(self) -> "Progress":
        if self._is_watched:
            context = contextvars.copy_context()  # It tells ipykernel whose output this is.
            threading.Thread(target=context.run, args=(self._watch,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        with self._drawing:
            self._draw("")

    @contextmanager
    def following(self, simulator: Any) -> Iterator[None]:
        """Unlike `observing`, this leaves the simulator free for the cell's other threads."""
        outer = simulator.observer
        simulator.observer = dataclasses.replace(outer, progress=outer.progress or self._simulating)
        try:
            yield
        finally:
            simulator.observer = outer

    def _simulating(self, name: str, done: int, blocks: int) -> None:
        self._launch = (name, done, blocks) if done < blocks else None

    def _watch(self) -> None:
        start, pause = time.monotonic(), DELAY_SECONDS
        while not self._done.wait(pause):
            pause = _INTERVAL_SECONDS
            with self._drawing:
                if self._done.is_set():
                    return
                if launch := self._launch:
                    name, done, blocks = launch
                    self._draw(f"Simulating {name}: block {done:,} of {blocks:,}", done, blocks)
                elif self._is_compiling():
                    self._draw(f"Compiling… {time.monotonic() - start:.0f} s into the cell")
                else:
                    self._draw("")

    def _draw(self, text: str, done: int | None = None, total: int = 1) -> None:
        if text == self._text:
            return
        if self._is_notebook:
            bundle = {"text/html": str(progress(text, done, total)) if text else ""}
            if self._handle is None:
                self._handle = DisplayHandle()
                self._handle.display(bundle, raw=True)
            else:
                self._handle.update(bundle, raw=True)
        else:
            print(f"\r{text:{len(self._text)}}\r", end="", file=sys.stderr, flush=True)
        self._text = text
