import pytest

from tests.cases.runner import fresh_shell, run_python


class Notebook:
    """IPython with the extension loaded, and `np`, `ark` and `rng` defined."""

    def __init__(self):
        self.shell = fresh_shell()
        self.names = self.shell.user_ns

    def python(self, code):
        run_python(self.shell, code)

    def cell(self, code, options="--target cpu"):
        return self.shell.run_cell_magic("arrgpu", f"--quiet {options}", code)

    def shown(self, code, options="--target cpu"):
        return self.shell.run_cell_magic("arrgpu", options, code)

    def variables(self):
        hidden = self.shell.user_ns_hidden
        return {name: value for name, value in self.names.items() if name not in hidden}

    def __getitem__(self, name):
        return self.names[name]


@pytest.fixture
def notebook():
    return Notebook()


@pytest.fixture
def empty_disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ARRKERNEL_CACHE", str(tmp_path))
