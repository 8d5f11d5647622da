"""The view as widgets, which take the saved form's place while a kernel and a browser are there.

A cell pays only for an empty box. When a front end reports that it shows the box, the summary line
goes in, with a style that hides the saved form; a tab is built when it is first opened. So wherever
widgets do not work, and once the box is closed, the saved form is what one sees.
"""

from typing import Any

import ipywidgets

from arrgpu.view.controls import Controls, failure
from arrgpu.view.markup import Html, join, progress
from arrgpu.view.model import CellRun
from arrgpu.view.saved import style_sheet
from arrgpu.view.summary import summary


class LiveView:
    def __init__(self, run: CellRun, key: str) -> None:
        self.run, self._key, self._ui = run, key, Controls()
        self.root = self._ui.make(ipywidgets.VBox, _view_count=0)
        self.root.observe(self._appear, "_view_count")
        self.tabs: Any = None

    def close(self) -> None:
        self._ui.close()

    def _appear(self, change: Any) -> None:
        if self.root.children:
            return
        ui, saved = self._ui, f".{self._key}"
        hiding = Html(f"<style>{saved},.jp-OutputArea-child:has({saved}){{display:none}}</style>")
        line = join(style_sheet("style.css"), style_sheet("live.css"), hiding, summary(self.run))
        self.opener = ui.make(ipywidgets.ToggleButton, description="Show or hide the details")
        self.opener.observe(self._toggle, "value")
        self.root.children = [ui.column(self.opener, ui.html(line), kind="opener")]
        self.root._dom_classes = ("ak", "live")

    def _toggle(self, change: Any) -> None:
        from arrgpu.view.tabs import tabs_of

        if self.tabs is None:
            ui, builders = self._ui, tabs_of(self.run)
            waiting = ui.html(progress("Preparing…"))
            pages = [ui.column(waiting, kind="page") for _ in builders]
            self._unbuilt = dict(enumerate(builders.values()))
            self.tabs = ui.make(ipywidgets.Tab, children=pages, titles=list(builders))
            self.tabs.observe(self._build, "selected_index")
            self._build()
            self.root.children += (self.tabs,)
        self._ui.show(self.tabs, change["new"])

    def _build(self, change: Any = None) -> None:
        position = self.tabs.selected_index
        if build := self._unbuilt.pop(position, None):
            try:
                content = build(self.run, self._ui)
            except Exception as error:
                content = self._ui.html(failure(error))
            self.tabs.children[position].children = [content]
