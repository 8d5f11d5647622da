"""What each tab says, through its widgets and with no browser."""

import json
import re
import sys
import types

import numpy as np
import pytest
from arrgpu.view import kernels, sweep, timing
from arrgpu.view.model import CellRun

import arrkernel as ark
from arrkernel.cuda.device import Limits
from arrkernel.lower.executable import Copy, Launch
from arrkernel.runtime.report import Report
from tests.view.cells import DATA, KERNELS, MIXED, SCAN, SOFTMAX, TABS

FAILURE = "cannot be shown"


@pytest.fixture(autouse=True)
def data(notebook, nvrtc):
    notebook.python(DATA)


def new_cells(tab):
    (arguments,) = (
        found.get("data-commandlinker-args")
        for name, found in tab.page.elements
        if name == "button"
    )
    first = json.loads(arguments)["args"]
    return first["text"], first["args"]["text"]


def test_every_tab_opens_and_changes_nothing(notebook, target):
    view = notebook.run(f"%%arrgpu --target {target}\nx *= 2\n{SOFTMAX}")
    report, x = ark.last_run(), notebook.names["x"].copy()
    assert view.titles == TABS
    for title in TABS:
        assert FAILURE not in view.tab(title).text
    assert ark.last_run() is report
    np.testing.assert_array_equal(notebook.names["x"], x)


def test_a_tab_is_built_when_it_is_first_opened(notebook):
    view = notebook.run(f"%%arrgpu\n{SOFTMAX}")
    assert view.live.root.children == ()
    view.tab("Fusion")
    pages = view.live.tabs.children
    built = [title for title, page in zip(TABS, pages) if page.children != pages[-1].children]
    assert built == ["Source", "Fusion"]


def test_source_marks_each_line(notebook):
    notebook.python("def double(a):\n    return a * 2")
    view = notebook.run(f"%%arrgpu --target cpu\n{MIXED}\nz = double(top)")
    lines = view.tab("Source").text.splitlines()
    assert re.match(r"3 K1 ▲ Py .*np.random.random\(\) does not compile", lines[2])
    assert re.match(r"4 K1 Py ", lines[3])  # Its only compiled work is a fold.
    assert re.match(r"5 .*▲ Py .*np.sort\(\)", lines[4])
    assert re.match(r"6 Py .*printing", lines[5])
    assert all(re.match(r"\d (K\d|Py|▲|–)", line) for line in lines[:7])
    assert re.search(r"Inlined.*2 K\d +return a \* 2", lines[7])
    assert "2 lines ran as Python" in view.saved.text


def test_stages_step_through_the_passes(notebook):
    tab = notebook.run(f"%%arrgpu --target cpu\n{SOFTMAX}").tab("Stages")
    assert "5 outer sweeps" in tab.choose("front end").text
    assert tab.page.count("added") == 0
    assert "→ 1 outer sweep" in tab.choose("fuse").text
    assert tab.page.count("added") > tab.page.count("removed") == 0
    assert re.search(r'a GPU would runK1a \w+\d+ extern "C" __global__', tab.text)
    assert "before fuse" in tab.choose("Before and after").text
    assert tab.page.count("removed") > tab.page.count("added") > 0


def test_fusion_counts_kernels_and_bytes(notebook, target):
    tab = notebook.run(f"%%arrgpu --target {target} --out y\n{SOFTMAX}").tab("Fusion")
    assert "5 → 1" in tab.text
    assert "9.6 MB → 2.4 MB" in tab.text  # Eight trips of 1.2 MB, and then two.
    assert (tab.page.count("box"), tab.page.count("array")) == (1, 2)
    page = tab.choose("Fusion off").page
    assert (page.count("box"), page.count("array")) == (5, 6)  # x, e, y and three temporaries.


def test_fusion_gives_the_reason_for_a_refusal(notebook):
    tab = notebook.run("%%arrgpu --target cpu\ny = x * 2\nz = y / y.sum()").tab("Fusion")
    (region,) = ark.last_run().regions
    refusals = [each.reason for each in region.decisions if not each.fused]
    assert refusals[-1] in tab.text
    assert tab.page.count("box") == 2


def test_fusion_names_the_lines_of_an_inlined_function(notebook):
    notebook.python("def share(a):\n    b = a * 2\n    return b / b.sum()")
    assert "line 1 › 3" in notebook.run("%%arrgpu\ny = share(x)").tab("Fusion").text


def test_traffic_follows_the_sizes_of_this_run(notebook):
    for rows in (100, 110, 125):
        notebook.python(f"w = np.ones(({rows}, 1000))")
        view = notebook.run("%%arrgpu --target cpu\nz = w * 2 + 1")
    assert "4 MB → 2 MB" in view.tab("Fusion").text


def test_kernels_has_every_language(notebook, target):
    tab = notebook.run(f"%%arrgpu --target {target}\n{SOFTMAX}").tab("Kernels")
    assert re.search(r"Registers a thread \d+.*Occupancy \d+%", tab.text)
    for language, word in (("PTX", "ld.global"), ("CPU: LLVM", "define"), ("CPU: assembly", "ret")):
        assert word in tab.choose(language).text


@pytest.mark.parametrize(
    ("block", "registers", "shared", "expected"),
    [
        (256, 32, 0, (8, "its number of threads")),
        (32, 16, 0, (32, "its number of block slots")),
        (256, 72, 0, (3, "its registers")),
        (128, 32, 48 * 1024, (4, "its shared memory")),
    ],
)
def test_occupancy(block, registers, shared, expected):
    assert kernels.resident_blocks(Limits(), block, registers, shared) == expected


@pytest.mark.parametrize(
    ("code", "result"),
    [(SOFTMAX, "y"), ("c = np.cumsum(x.ravel() * k)", "c"), ("t = xt * k", "t"), ("x += k", "x")],
)
def test_the_editable_cells_compute_the_same(notebook, code, result):
    notebook.python("k, xt = np.float32(1.5), np.asfortranarray(x)")
    cuda, call = new_cells(notebook.run(f"%%arrgpu --target cpu\n{code}").tab("Kernels"))
    assert "__device__" not in cuda  # The primitives are included, not spelled out.
    before = notebook.names[result].copy()
    notebook.run(cuda)
    notebook.run(call)
    computed = notebook.names["arguments"][result]
    np.testing.assert_allclose(computed, before + 1.5 * (result == "x"), rtol=1e-3)
    np.testing.assert_array_equal(notebook.names[result], before)


def test_a_kernel_that_ran_can_be_edited(notebook, device_target):
    tab = notebook.run(f"%%arrgpu --target {device_target}\n{SOFTMAX}").tab("Kernels")
    views = [notebook.run(cell) for cell in new_cells(tab)]
    assert views[1].plain == f"arrgpu: 1 launch on {device_target}"
    assert all(FAILURE not in view.tab(title).text for view in views for title in view.titles)
    np.testing.assert_allclose(notebook.names["arguments"]["y"], notebook.names["y"], rtol=1e-5)


def test_the_simulators_time_is_never_a_speed(notebook):
    view = notebook.run("%%arrgpu --target sim --time\ny = v * 2")
    for text in (view.saved.text, view.tab("Timing").text):
        assert "They say nothing about a GPU" in text
        assert "GB/s" not in text
        assert "NumPy’s speed" not in text


@pytest.mark.parametrize(("copying", "is_said"), [(3e-3, True), (1e-4, False)])
def test_timing_says_when_copies_dominate(copying, is_said):
    events = [Copy("x", True, 4000, copying), Launch("k", "cuda", "", 1e-3)]
    markup = timing.timeline(CellRun(Report("cuda", events=events, seconds=1), {}))
    assert ("Copies dominate: 75%" in markup) == is_said


def test_timing_again_repeats_no_effect(notebook, target, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "_MOST_BYTES", 40_000)
    notebook.python("w, log = np.ones(500), []\ndef bump():\n    w[:] += 1")
    code = "bump()\nprint(1)\nlog.append(1)\nz = w.sum()"
    view = notebook.run(f"%%arrgpu --target {target}\n{code}")
    report, tab = ark.last_run(), view.tab("Timing")
    assert target == "sim" or f"GB/s on this {timing.NAMES[target]}" in tab.text
    tab.control("Time beside").click()
    tab.control("Sweep").click()
    assert FAILURE not in tab.text
    assert "NumPy’s speed" in tab.text
    assert tab.page.count("series") == 2
    assert (notebook.names["log"], set(notebook.names["w"])) == ([1], {2})
    assert (capsys.readouterr().out, ark.last_run()) == ("", report)


def test_timing_again_compiles_the_users_functions(notebook, target):
    notebook.python("def loss(w):\n    return (w * w).sum()")
    tab = notebook.run(f"%%arrgpu --target {target}\ng = ark.grad(loss)(x[0])").tab("Timing")
    tab.control("Time beside").click()
    assert "NumPy’s speed" in tab.text


def test_timing_again_refuses_to_update_a_modules_array(notebook, monkeypatch):
    model = types.ModuleType("model")
    model.table = np.ones(5000)
    monkeypatch.setitem(sys.modules, "model", model)
    notebook.python("import model")
    tab = notebook.run("%%arrgpu --target cpu\nmodel.table[:] += 1").tab("Timing")
    tab.control("Time beside").click()
    assert "uses the module `model`" in tab.text
    assert set(model.table) == {2}


def test_the_crossover_is_where_the_curves_last_meet():
    points = [sweep.Point(10, 1, 10), sweep.Point(1000, 100, 10), sweep.Point(10**4, 900, 20)]
    assert timing.crossover(points) == pytest.approx(100)
    assert "from about 100 elements" in timing.sweep_chart(points, "cuda")
    assert timing.crossover(points[1:]) is None


def test_counters_stand_beside_the_kernels_own_lines(notebook, target):
    code = "c = np.cumsum(x, axis=1)\ntop = c.max()"
    tab = notebook.run(f"%%arrgpu --target {target}\n{code}").tab("Inside a block")
    assert "Read 1.2 MB" in tab.text
    lines = tab.text.splitlines()
    assert 'extern "C"' in lines[1]
    assert any("1.2 MB" in line and "&x[" in line for line in lines[1:])
    tab.control("Hide arithmetic").value = True
    assert "&x[" in tab.text and 'extern "C"' not in tab.text


def test_a_large_input_that_is_gone_is_made_up(notebook, target):
    notebook.python("x = x[::-1]")
    tab = notebook.run(f"%%arrgpu --target {target}\nx = x * 2").tab("Inside a block")
    assert "no longer exists" in tab.text
    assert "Read 1.2 MB" in tab.text


def test_a_long_loop_is_simulated_only_as_far_as_the_kernel(notebook):
    notebook.python("u = np.ones((200, 100))")
    code = "for step in range(30_000):\n    u[1:-1] = (u[2:] + u[:-2]) / 2"
    assert "Barriers" in notebook.run(f"%%arrgpu --target cpu\n{code}").tab("Inside a block").text


def test_bank_conflicts_of_a_handwritten_kernel(notebook, device_target):
    defined = notebook.run(KERNELS.replace("sim", device_target, 1))
    assert (defined.plain, defined.titles) == (
        "arrgpu: defined transpose, scan",
        ("Source", "Kernels"),
    )
    assert "Shared memory 4.1 kB" in defined.tab("Kernels").text
    notebook.python("a = rng.random((32, 32), dtype=np.float32); b = np.empty_like(a)")
    view = notebook.run("transpose(a, b, grid=1, block=(32, 32))")
    assert view.plain == f"arrgpu: 1 launch on {device_target}"
    np.testing.assert_array_equal(notebook.names["b"], notebook.names["a"].T)
    assert re.search(r"Occupancy \d+%", view.tab("Kernels").text)
    assert ("GB/s on this GPU" in view.tab("Timing").text) == (device_target == "cuda")
    tab = view.tab("Inside a block")
    assert any("▲992" in line and "= tile[" in line for line in tab.text.splitlines())
    assert "31 more turns" in tab.choose("A warp’s addresses").text


def test_a_scan_can_be_watched_from_its_own_inputs(notebook, device_target):
    notebook.run(KERNELS.replace("sim", device_target, 1))
    tab = notebook.run(SCAN).tab("Inside a block")
    assert "32-byte sectors 16" in tab.choose("A warp’s addresses").text
    tab.choose("Barrier by barrier")
    for step, width in ((1, 1), (3, 2), (5, 4), (11, 32)):
        tab.control("Step").value = step
        assert "[0]" + "".join(str(min(n, width)) for n in range(1, 33)) + "Threads" in tab.text
    assert "32 of 32 touched memory" in tab.text
    np.testing.assert_array_equal(notebook.names["ones"][::4], np.arange(1, 33))


def test_a_handwritten_kernel_in_a_compiled_cell_joins_its_view(notebook):
    notebook.run(KERNELS)
    outputs = notebook.outputs("%%arrgpu --target sim\nw = v * 2\nscan(w, 1, grid=1, block=32)")
    assert [each["text/plain"].partition("\n")[0] for each in outputs] == [
        "arrgpu: 2 launches on sim",
        "",
    ]


@pytest.mark.parametrize(
    ("call", "error"), [("v, 0, grid=2", ark.KernelFault), ("x, 1, grid=1", TypeError)]
)
def test_a_failed_launch_shows_only_the_users_frames(notebook, call, error):
    notebook.run(KERNELS)
    with pytest.raises(error) as raised:
        notebook.run(f"scan({call}, block=32)")
    assert raised.traceback[-1].name == "<module>"


def test_a_large_shared_array_shows_the_rows_in_use(notebook):
    kernel = "__global__ void far() { volatile __shared__ int s[9000]; s[8000 + threadIdx.x] = 7; }"
    notebook.run(f"%%arrgpu --cuda --target sim\n{kernel}")
    tab = notebook.run("far(grid=1, block=32)").tab("Inside a block")
    assert f"unwritten[8000]{'7' * 32}Threads" in tab.choose("Barrier by barrier").text


def test_quiet_kernels_show_nothing(notebook):
    assert notebook.outputs(KERNELS.replace("--cuda", "--cuda --quiet")) == []
    assert notebook.outputs(SCAN) == []
