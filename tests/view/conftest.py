import json
import os
from html.parser import HTMLParser

import ipywidgets
import pytest
from arrgpu import output
from IPython.utils.capture import capture_output

from tests.cases.runner import fresh_shell, run_python
from tests.conftest import require


class Page(HTMLParser):
    """Markup, as a browser would take it apart."""

    def __init__(self, markup):
        super().__init__()
        self.markup, self.text, self.elements, self._is_style = markup, "", [], False
        self.feed(markup)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self._is_style = name == "style"

    def handle_endtag(self, name):
        self._is_style = False

    def handle_data(self, text):
        self.text += "" if self._is_style else text

    def count(self, kind):
        return sum(kind in found.get("class", "").split() for _, found in self.elements)


class Tab:
    """A built tab, worked through its widgets as a front end would."""

    def __init__(self, root):
        self.root = root

    def widgets(self, kind, root=None):
        root = root or self.root
        if "absent" not in root._dom_classes:
            yield from [root] * isinstance(root, kind)
            for child in getattr(root, "children", ()):
                yield from self.widgets(kind, child)

    @property
    def page(self):
        return Page("".join(each.value for each in self.widgets(ipywidgets.HTML)))

    @property
    def text(self):
        return self.page.text

    def choose(self, label):
        (switch,) = (s for s in self.widgets(ipywidgets.ToggleButtons) if label in s.options)
        switch.value = label
        return self

    def control(self, description):
        (found,) = (
            each
            for each in self.widgets(ipywidgets.Widget)
            if getattr(each, "description", "").startswith(description)
        )
        return found


class View:
    def __init__(self, bundles):
        saved, self.widget = bundles[-2:]
        self.bundles, self.plain = bundles, saved["text/plain"]
        self.saved = Page(saved["text/html"])
        self.live = output._live[-1].view

    @property
    def nbytes(self):
        """About as a notebook file has it: a string a line, indented."""
        lines = self.saved.markup.splitlines(keepends=True)
        return len(
            json.dumps([lines, self.plain, self.widget], indent=7, ensure_ascii=False).encode()
        )

    @property
    def titles(self):
        self.live.root._view_count = 1
        self.live.opener.value = True
        return self.live.tabs.titles

    def tab(self, title):
        position = self.titles.index(title)
        self.live.tabs.selected_index = position
        return Tab(self.live.tabs.children[position])


class Notebook:
    """IPython that takes itself for a kernel, with `np`, `ark` and `rng` defined."""

    def __init__(self, shell):
        self.shell, self.names, self.requests = shell, shell.user_ns, 0

    def python(self, code):
        run_python(self.shell, code)

    def outputs(self, code, cell=None):
        self.requests += 1
        self.shell.parent_header = {
            "header": {"msg_id": str(self.requests)},
            "metadata": {"cellId": cell},
            "content": {"code": code},
        }
        with capture_output() as captured:
            self.shell.run_cell(code).raise_error()
        self.printed = captured.stdout
        return [each.data for each in captured.outputs]

    def run(self, code, cell=None):
        return View(self.outputs(code, cell))


@pytest.fixture
def notebook(monkeypatch):
    shell = fresh_shell()
    monkeypatch.setattr(shell, "kernel", None, raising=False)
    monkeypatch.setattr(shell, "parent_header", None, raising=False)
    yield Notebook(shell)
    shell.run_line_magic("reload_ext", "arrkernel")


@pytest.fixture
def nvrtc():
    require("sim")


@pytest.fixture(scope="session")
def chromium():
    from tests.view import lab

    if not lab.find_browser() and os.environ.get("CI") != "true":
        pytest.skip("no Chromium on PATH")
    with lab.browser() as browser:
        yield browser
