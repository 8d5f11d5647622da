"""The magic's options, its refusals of bad input, and how it takes the text of a cell."""

import subprocess
import sys

import numpy as np
import pytest
from IPython.core.error import UsageError

import arrkernel as ark
from arrkernel.runtime import pipeline

SOFTMAX = "e = np.exp(x - x.max(axis=1, keepdims=True))\ny = e / e.sum(axis=1, keepdims=True)\n"


@pytest.fixture
def notebook(notebook):
    notebook.python("x = rng.random((6, 50))")
    return notebook


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def test_softmax_is_one_launch(notebook, target):
    notebook.cell(SOFTMAX, f"--target {target} --strict")
    report = ark.last_run()
    np.testing.assert_allclose(notebook["y"], softmax(notebook["x"]))
    assert [launch.target for launch in report.launches] == [report.target] == [target]
    assert next(iter(report.stages)) == "front end"
    assert all(text.startswith("def cell(") for text in report.stages.values())
    assert (report.source, report.fallbacks) == (SOFTMAX, [])
    assert [(region.first_line, region.last_line) for region in report.regions] == [(1, 2)]


def test_a_second_run_compiles_nothing(notebook, empty_disk_cache):
    notebook.python("gain = 2.0")
    compiled = []
    for _ in range(2):
        notebook.cell("y = np.tanh(x) * gain - 17")
        compiled.append(ark.last_run().compiled)
        notebook.names["gain"] += 1
    assert compiled == [True, False]
    assert ark.last_run().compile_seconds == 0


@pytest.mark.parametrize(
    ("options", "code", "error", "words"),
    [
        ("--fast", "y = x", UsageError, "unrecognized arguments: --fast"),
        ("--target", "y = x", UsageError, "expected one argument"),
        ("--target tpu", "y = x", ark.TargetError, "unknown target 'tpu': choose from auto, cuda"),
        ("", " \n\n", UsageError, "has no code to run"),
        ("", "y = x\nz = (x +\n", SyntaxError, "never closed"),
        ("", "y = x\nreturn y\n", SyntaxError, "'return' outside function"),
        ("--out y,zz", "y = x", UsageError, "--out: the cell does not assign zz"),
        ("--out y[0]", "y = x", UsageError, r"takes names of variables.*'y\[0\]'"),
        ("--cuda --time", "__global__ void k() {}", UsageError, "--time is for Python cells"),
    ],
)
def test_bad_input_changes_nothing(notebook, options, code, error, words):
    before = notebook.variables().keys()
    with pytest.raises(error, match=words):
        notebook.cell(code, options)
    assert notebook.variables().keys() == before


def test_a_refusal_is_shown_without_a_traceback(notebook, capsys):
    notebook.shell.run_cell("%%arrgpu --target tpu\ny = x\n")
    assert capsys.readouterr().out.count("\n") == 1


def test_out_binds_only_its_names(notebook, target):
    notebook.python("e = 'kept'\nw = np.zeros(6)")
    notebook.cell(SOFTMAX + "w += y[:, 0]\nt = y * 2\nprint(t.max())", f"--target {target} --out y")
    assert notebook["e"] == "kept"
    assert "t" not in notebook.names
    np.testing.assert_allclose(notebook["w"], softmax(notebook["x"])[:, 0])
    (region,) = ark.last_run().regions
    *_, program = region.programs.values()
    assert sum(hasattr(result, "shape") for result in program.body.results) == 1


def test_out_still_lets_functions_read_the_cells_variables(notebook):
    notebook.python("def middle():\n    return np.median(t)")
    notebook.cell("t = x * 2\ny = middle() + 1", "--target cpu --out y")
    assert notebook["y"] == np.median(notebook["x"] * 2) + 1
    assert "t" not in notebook.names


def test_keep_leaves_arrays_on_the_device(notebook, device_target):
    notebook.cell("y = x * 2\ns = y.sum()\nz = np.zeros(5)", f"--target {device_target} --keep")
    assert type(notebook["y"]) is type(notebook["z"]) is ark.DeviceArray
    assert type(notebook["s"]) is np.float64
    notebook.cell("y += 1\nm = np.median(y)\nz = y - m", f"--target {device_target}")
    assert not [copy for copy in ark.last_run().copies if copy.nbytes > 100]
    y = notebook["x"] * 2 + 1
    np.testing.assert_array_equal(np.asarray(notebook["z"]), y - np.median(y))
    notebook.cell("y *= 2\nw = y + 1", "--target cpu")
    assert [launch.target for launch in ark.last_run().launches] == ["cpu"]
    np.testing.assert_array_equal(np.asarray(notebook["y"]), y * 2)


def test_no_fuse_launches_more(notebook, device_target):
    notebook.cell(SOFTMAX, f"--target {device_target} --no-fuse")
    assert len(ark.last_run().launches) >= 4
    np.testing.assert_allclose(notebook["y"], softmax(notebook["x"]))


def test_sequential_code_runs_on_the_cpu_on_any_target(notebook, device_target):
    code = (
        "k = 27\nsteps = 0\nwhile k != 1:\n    k = 3 * k + 1 if k % 2 else k // 2\n    steps += 1"
    )
    notebook.cell(code, f"--target {device_target}")
    assert notebook["steps"] == 111
    assert [launch.target for launch in ark.last_run().launches] == ["cpu"]


@pytest.mark.parametrize("option", ["--check", "--time", "--check --time"])
def test_twins_leave_no_trace(notebook, target, option, capsys):
    notebook.python(
        "pool = np.arange(101.0)\nlow, high = pool[:-1], pool[1:]\ntrips = 0\n"
        "class State: pass\nstate = State()\nstate.u = np.ones(100)\nstate.count = 0\n"
        "def advance():\n    state.u = state.u * 2\n    state.count += 1\n"
    )
    code = "low += high\ntrips += 1\nadvance()\nprint('once')\nnoise = rng.random(100) * low"
    notebook.cell(code, f"--target {target} {option}")
    assert capsys.readouterr().out == "once\n"
    assert (notebook["trips"], notebook["state"].count, notebook["state"].u[0]) == (1, 1, 2)
    np.testing.assert_array_equal(notebook["low"], 2 * np.arange(100) + 1)
    for region in ark.last_run().regions:
        assert (region.calls, region.checked) == (1, "check" in option)
        assert region.twin_seconds > 0
        assert (region.median_seconds is not None) == ("time" in option)


def test_check_finds_a_wrong_result(notebook, monkeypatch):
    class Faulty(pipeline.Compiled):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            right = self.run
            self.run = lambda *arguments: tuple(result + 1 for result in right(*arguments))

    monkeypatch.setattr(pipeline, "Compiled", Faulty)
    with pytest.raises(ark.Mismatch, match=r"after lines 1 to 1, `wrong` differs at 300 of 300"):
        notebook.cell("wrong = x * 3", "--target cpu --check")


def test_quiet_shows_nothing_and_the_default_shows_a_summary(notebook, capsys):
    notebook.cell("y = np.sort(x) * 2")
    assert capsys.readouterr() == ("", "")
    notebook.shown("y = np.sort(x) * 2")
    assert "line 1" in capsys.readouterr().out


def test_a_region_can_run_again_elsewhere(notebook, device_target):
    notebook.shown("x *= 2\n" + SOFTMAX)
    x = notebook["x"].copy()
    (region,) = ark.last_run().regions
    assert [launch.target for launch in region.rerun(device_target).launches] == [device_target]
    assert len(region.rerun(device_target, fuse=False).launches) >= 5
    np.testing.assert_array_equal(notebook["x"], x)


def test_a_report_does_not_keep_large_inputs_alive(notebook):
    notebook.python("big = np.ones(100_000)")
    notebook.shown("s = (big * 2).sum()")
    (region,) = ark.last_run().regions
    assert region.rerun().calls == 1
    del notebook.names["big"]
    with pytest.raises(LookupError, match="no longer exists"):
        region.rerun()


def test_a_cuda_cell_defines_its_kernels(notebook, device_target):
    source = "__global__ void twice(double* v) { v[threadIdx.x] *= 2; }\n__global__ void idle() {}"
    notebook.cell(source, f"--cuda --target {device_target}")
    v = np.arange(8.0)
    notebook["twice"](v, grid=1, block=8)
    np.testing.assert_array_equal(v, 2 * np.arange(8))
    assert callable(notebook["idle"])
    with pytest.raises(ark.CompileError, match="line 2"):
        notebook.cell("\n__global__ void bad() { missing(); }", f"--cuda --target {device_target}")


def test_the_last_expression_is_the_cells_value(notebook):
    assert notebook.cell("y = x * 2\ny.sum()") == pytest.approx(2 * notebook["x"].sum())
    assert notebook.cell("x") is notebook["x"]
    assert notebook.cell("'text'") == "text"
    assert notebook.cell("y.sum();  # hidden") is None
    assert notebook.cell("if True:\n    y.sum()") is None
    assert notebook.cell("# only a comment") is None


def test_other_display_modes_are_honoured(notebook, monkeypatch, capsys):
    monkeypatch.setattr(notebook.shell, "ast_node_interactivity", "last_expr_or_assign")
    assert notebook.cell("y = x * 2") is notebook["y"]
    monkeypatch.setattr(notebook.shell, "ast_node_interactivity", "all")
    notebook.shell.run_cell("%%arrgpu --quiet\nx.size + 1\nx.size + 2")
    shown = capsys.readouterr().out
    assert shown.index("301") < shown.index("302")


def test_ipython_syntax_runs_in_order(notebook, capfd):
    notebook.cell("a = x * 2\n%time b = a + 1\nnames = %who_ls ndarray\n!echo {a.size}\nc = b * a")
    assert "Wall time" in (printed := capfd.readouterr().out)
    assert "300" in printed
    assert notebook["names"] == ["a", "b", "x"]
    np.testing.assert_array_equal(notebook["c"], (notebook["x"] * 2 + 1) * notebook["x"] * 2)
    assert len(ark.last_run().regions) == 2


CLEAN = "def twice(v):\n    return v * 2  # */ é\ny = twice(x)\nσ = np.sort(y)\n"
UNCLEAN = {
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace("    ", "\t"),
    "no last newline": CLEAN.rstrip(),
    "indented": "".join("    " + line for line in CLEAN.splitlines(keepends=True)),
    "prompts": ">>> def twice(v):\n...     return v * 2\n>>> y = twice(x)\n>>> σ = np.sort(y)\n",
    "ipython prompts": "In [1]: def twice(v):\n   ...:     return v * 2\nIn [2]: y = twice(x)\n"
    "In [3]: σ = np.sort(y)\n",
}


@pytest.mark.parametrize("text", UNCLEAN.values(), ids=UNCLEAN)
def test_an_unclean_cell_behaves_like_a_clean_one(notebook, text):
    notebook.cell(text)
    np.testing.assert_array_equal(notebook["σ"], np.sort(notebook["x"] * 2))
    assert [fallback.line for fallback in ark.last_run().fallbacks] == [4]
    assert len(ark.last_run().launches) == 1


def test_blank_lines_at_the_top_count(notebook):
    notebook.cell("\n  \n" + CLEAN)
    assert [fallback.line for fallback in ark.last_run().fallbacks] == [6]


def test_help_documents_every_option(notebook):
    text = notebook.shell.find_cell_magic("arrgpu").__doc__
    for option in ("target", "out", "keep", "strict", "check", "time", "no-fuse", "quiet", "cuda"):
        assert f"--{option}" in text


def test_the_extension_can_be_reloaded_and_unloaded(notebook):
    notebook.shell.run_line_magic("reload_ext", "arrkernel")
    assert notebook.cell("(x > 2).sum()") == 0
    notebook.shell.run_line_magic("unload_ext", "arrkernel")
    assert notebook.shell.find_cell_magic("arrgpu") is None


def test_loading_the_extension_imports_no_compiler():
    code = (
        "import sys, IPython\n"
        "IPython.InteractiveShell.instance().run_line_magic('load_ext', 'arrkernel')\n"
        "print(sorted({'numpy', 'llvmlite', 'ipywidgets', 'cuda'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("options", ["--quiet", ""])
def test_a_cell_can_await(notebook, options):
    notebook.python("import asyncio\nx = np.arange(5.0)")
    code = """
y = x * 2
z = await asyncio.sleep(0, y)
for _ in range(2):
    await asyncio.sleep(0)
w = z + y
await asyncio.sleep(0, w.sum())"""
    assert notebook.shell.run_cell(f"%%arrgpu --target cpu {options}{code}").result == 40
    assert len(ark.last_run().launches) == 2
    failing = "%%arrgpu --quiet\ny = x * 3\nawait asyncio.sleep(0, y[9])\ny = None"
    assert isinstance(notebook.shell.run_cell(failing).error_in_exec, IndexError)
    assert notebook["y"][1] == 3
