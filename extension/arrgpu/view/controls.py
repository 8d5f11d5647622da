"""Core widgets, made so that all of a view's can be closed together."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets

from arrgpu.view.code import linking
from arrgpu.view.markup import Html, join, progress, warning
from arrkernel.errors import CompileError, KernelFault, TargetError

_EXPECTED = (LookupError, TimeoutError, MemoryError, CompileError, KernelFault, TargetError)


class Controls:
    def __init__(self) -> None:
        self._widgets: list[Any] = []
        self._layout = self.make(ipywidgets.Layout)  # Empty: the style sheet does the layout.

    def make(self, kind: Any, *classes: str, **traits: Any) -> Any:
        if issubclass(kind, ipywidgets.DOMWidget):
            traits |= {"layout": self._layout, "_dom_classes": classes}
        self._widgets.append(widget := kind(**traits))
        return widget

    def close(self) -> None:
        """A style is a widget of its own, which its owner does not close."""
        for widget in reversed(self._widgets):
            widget.unobserve_all()
            widget.close()
            if style := getattr(widget, "style", None):
                style.close()
        self._widgets.clear()

    def column(self, *children: Any, kind: str = "column") -> Any:
        return self.make(ipywidgets.VBox, kind, children=[c for c in children if c is not None])

    def row(self, *children: Any) -> Any:
        return self.column(*children, kind="row")

    def html(self, value: str = "") -> Any:
        return self.make(ipywidgets.HTML, value=value)

    def switch(self, labels: Sequence[str], index: int = 0) -> Any:
        return self.make(ipywidgets.ToggleButtons, "switch", options=labels, index=index)

    def menu(self, description: str, labels: Sequence[str]) -> Any:
        """Hidden while there is no choice."""
        menu = self.make(ipywidgets.Dropdown, description=description)
        self.offer(menu, labels)
        return menu

    def offer(self, menu: Any, labels: Sequence[str], index: int = 0) -> None:
        menu.options = [(label, position) for position, label in enumerate(labels)]
        menu.index = index if labels else None
        self.show(menu, len(labels) > 1)

    def show(self, widget: Any, is_shown: bool) -> None:
        (widget.remove_class if is_shown else widget.add_class)("absent")

    def button(self, description: str, action: Callable[[], object]) -> Any:
        """It is disabled while it acts, so that a second click is not queued."""

        def act(button: Any) -> None:
            button.disabled = True
            try:
                action()
            finally:
                button.disabled = False

        button = self.make(ipywidgets.Button, description=description)
        button.on_click(act)
        return button

    def drawn(self, draw: Callable[[], Html], *inputs: Any) -> Any:
        """HTML that is drawn again whenever one of the `inputs` changes."""
        page = self.html()
        on_change(lambda: fill(page, draw), *inputs)
        fill(page, draw)
        return page


def on_change(action: Callable[[], object], *widgets: Any) -> None:
    for widget in widgets:
        widget.observe(lambda change: action(), "value")


def fill(page: Any, draw: Callable[[], Html], waiting: str = "") -> None:
    """Nobody sees an exception in a widget's callback, so it goes on the page."""
    if waiting:
        page.value = progress(waiting)
    try:
        markup = draw()
    except Exception as error:
        markup = failure(error)
    page.value = join(linking(markup), markup)


def failure(error: Exception) -> Html:
    is_expected = isinstance(error, _EXPECTED) and not isinstance(error, KeyError | IndexError)
    cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
    return warning(f"This cannot be shown: {cause}")
