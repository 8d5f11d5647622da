"""Installed outside the checkout, from a wheel or from a git URL, the package runs the tour."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tour_runs_outside_the_checkout(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pytest.importorskip("hatchling")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")

    home = tmp_path / "environment"
    venv.create(home)
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "arrkernel" not in entry.name and entry.name != "arrgpu":  # Only the dependencies.
            Path(paths["purelib"], entry.name).symlink_to(entry)
    python = Path(paths["scripts"], "python")
    run(python, "-m", "pip", "install", *OFFLINE, package, cwd=tmp_path)
    where = "import arrgpu, arrkernel; print(*arrgpu.__path__, *arrkernel.__path__, sep='\\n')"
    folders = [*map(Path, run(python, "-c", where, cwd=tmp_path).splitlines())]
    assert [folder.is_relative_to(home) for folder in folders] == [True, True]
    assert (folders[1] / "py.typed").exists()

    (tour,) = ROOT.glob("notebooks/*tour.ipynb")
    for file in (tour, tour.with_name("course.py")):
        shutil.copy(file, tmp_path)
    convert = ["nbconvert", "--execute", "--to", "notebook", "--stdout", tour.name]
    cells = json.loads(run(python, "-m", *convert, cwd=tmp_path))["cells"]
    shown = [kind for c in cells for out in c.get("outputs", ()) for kind in out.get("data", ())]
    assert "application/vnd.jupyter.widget-view+json" in shown
