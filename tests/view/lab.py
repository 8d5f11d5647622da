"""Real JupyterLab in Chromium, on a server and a folder of its own."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 180  # Seconds. Nothing waits this long unless it has failed.
WINDOW = {"width": 1180, "height": 1200}
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
}
expect.set_options(timeout=PATIENCE * 1000)


def find_browser():
    return next(filter(None, map(shutil.which, BROWSERS)), None)


@contextmanager
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_browser(), args=FLAGS)


@contextmanager
def server(folder: Path):
    """Yields a function from a notebook's name to its address. The kernel is "Python (arrgpu)"."""
    for plugin, values in SETTINGS.items():
        path = folder / "settings" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token, base = secrets.token_hex(16), f"http://127.0.0.1:{port}"
    private = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "IPYTHONDIR": "ipython",
    }
    environment = os.environ | {name: str(folder / part) for name, part in private.items()}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", f"--port={port}"),
        *("--ip=127.0.0.1", "--ServerApp.port_retries=0", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment | {"JUPYTER_TOKEN": token}, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while not _answers(f"{base}/api"):
            is_hopeful = process.poll() is None and time.monotonic() < deadline
            assert is_hopeful, (folder / "server.log").read_text()
            time.sleep(0.2)
        yield lambda name: f"{base}/lab/tree/{name}?reset&token={token}"
    finally:
        process.terminate()
        process.wait()


def _answers(address):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).close()
    except OSError:
        return False
    return True


def write_notebook(path, cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
    notebook.metadata.kernelspec = {"name": "arrgpu", "display_name": "Python (arrgpu)"}
    nbformat.write(notebook, path)


class Notebook:
    """A notebook that is open in a page. `errors` collects those of the browser's console."""

    def __init__(self, page, address):
        self.page, self.errors = page, []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.goto(address)
        self.cells = page.locator(".jp-Notebook .jp-Cell")
        expect(page.locator("#jp-main-statusbar")).to_contain_text("Python (arrgpu) | Idle")

    def run(self, number):
        """Run a cell, and return its live view, if it gets one."""
        cell = self.cells.nth(number)
        prompt = cell.locator(".jp-InputPrompt")
        before = prompt.inner_text()
        prompt.click()
        self.page.keyboard.press("Control+Enter")
        expect(prompt).not_to_have_text(before)
        expect(prompt).not_to_contain_text("*")
        assert cell.locator("[data-mime-type$='stderr']").all_inner_texts() == []
        return cell.locator(".ak.live")


def open_tab(view, title):
    """The tab's page, once it is built."""
    opener = view.locator(".opener button")
    if "mod-active" not in opener.get_attribute("class"):
        opener.click()
    view.get_by_role("tab", name=title).click()
    page = view.locator(".page:visible")
    expect(page.locator("progress")).to_have_count(0)
    return page
