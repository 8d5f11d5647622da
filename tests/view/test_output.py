"""What a cell leaves in the notebook and in the kernel."""

import gc
import threading
import weakref

import ipywidgets
import pytest
from arrgpu import output, progress
from IPython.utils.capture import capture_output

from tests.view.cells import DATA, KERNELS, MIXED, SOFTMAX, TABS

AWKWARD = "<img src=x onerror='alert(1)'></pre></style></script>\"&amp;"
ELEMENTS = {
    *("div", "span", "p", "b", "i", "pre", "code", "style", "details", "summary", "button"),
    *("table", "tr", "th", "td", "svg", "g", "rect", "text", "path", "circle", "title"),
}


@pytest.fixture(autouse=True)
def data(notebook):
    notebook.python(DATA)


def test_the_plain_text_is_the_same_every_time(notebook):
    texts = {notebook.run(f"%%arrgpu --target cpu --time\n{SOFTMAX}").plain for _ in range(2)}
    assert texts == {"arrgpu: 1 launch on cpu"}


def test_a_terminal_gets_text_with_the_timings(notebook, monkeypatch):
    monkeypatch.delattr(notebook.shell, "kernel")
    (bundle,) = notebook.outputs(f"%%arrgpu --target cpu --time\n{SOFTMAX}")
    assert list(bundle) == ["text/plain"]
    assert "1 launch on cpu\n  lines 1-2: NumPy" in bundle["text/plain"]


def test_the_help_has_every_option(notebook):
    text = notebook.shell.object_inspect_text("%%arrgpu")
    assert "%%arrgpu [--target" in text
    for option in ("target", "out", "keep", "strict", "check", "time", "no-fuse", "quiet", "cuda"):
        assert f"  --{option} " in text


def test_the_saved_form_is_useful_and_needs_nothing(notebook, device_target):
    saved = notebook.run(f"%%arrgpu --target {device_target}\n{SOFTMAX}").saved
    for words in ("1 kernel", "x.max(axis=1", "fold max", "__global__", "fused", "Copy in"):
        assert words in saved.text
    assert {name for name, _ in saved.elements} <= ELEMENTS
    assert "url(" not in saved.markup


@pytest.mark.parametrize(
    "code",
    [
        "\n".join(f"a{n} = v * {n}  # {'<é>' * 200}" for n in range(150)),
        "\n".join(f"a{n} = np.sort(v) * {n}" for n in range(30)),
        "for n in range(12_000):\n    a = v * n\n    str(n)",
        f"a = v * 2\ntext = '{'&' * 200_000}'",
    ],
    ids=["long", "many regions", "many launches", "wide"],
)
def test_the_saved_form_is_bounded(notebook, code):
    view = notebook.run(f"%%arrgpu --target cpu\n{code}")
    assert view.nbytes < 50_000
    assert "v" in view.saved.text and "The whole cell" in view.saved.text


def test_the_users_text_stays_text(notebook, nvrtc):
    notebook.python(f"table = {{{AWKWARD!r}: v}}")
    python = f"%%arrgpu --target sim\ny = table[{AWKWARD!r}] * 2  # {AWKWARD}\nz = np.sort(y)"
    notebook.run(KERNELS.replace("s[t] = v[t * stride];", f"s[t] = v[t * stride];  // {AWKWARD}"))
    for view in (notebook.run(python), notebook.run("scan(v, 1, grid=1, block=32)")):
        pages = [view.saved, *(view.tab(title).page for title in view.titles)]
        pages.append(view.tab("Inside a block").choose("A warp’s addresses").page)
        assert AWKWARD in pages[0].text and AWKWARD in pages[1].text
        for name, attributes in (element for page in pages for element in page.elements):
            assert name in ELEMENTS
            assert "onerror" not in attributes


def test_running_again_leaves_nothing_behind(notebook):
    def run(times):
        for _ in range(times):
            view = notebook.run("%%arrgpu --target cpu\ny = v * 2", cell="a")
            view.tab("Fusion")
        gc.collect()
        return len(ipywidgets.widgets.widget._instances), view.nbytes, len(gc.get_objects())

    (widgets, saved, objects), later = run(10), run(100)
    assert later[0] == widgets
    assert later[1] == pytest.approx(saved, abs=100)
    assert later[2] < objects + 100  # Less than one a run.


def test_old_views_go_back_to_their_saved_form(notebook, monkeypatch):
    monkeypatch.setattr(output, "MOST_LIVE_VIEWS", 3)
    views = [notebook.run("%%arrgpu --target cpu\ny = v * 2", cell=str(n)) for n in range(1, 6)]
    assert [view.live.root.comm is not None for view in views] == [False] * 2 + [True] * 3


def test_a_view_keeps_no_large_array_alive(notebook, nvrtc):
    view = notebook.run(f"%%arrgpu --target cpu\n{SOFTMAX}")
    for title in TABS:
        view.tab(title)
    arrays = [weakref.ref(notebook.names.pop(name)) for name in "xey"]
    gc.collect()
    assert [array() for array in arrays] == [None] * 3


def test_a_cell_that_raises_still_has_its_view(notebook):
    with capture_output() as captured:
        result = notebook.shell.run_cell(f"%%arrgpu --target cpu\n{MIXED}\n1 / 0")
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    assert "3 launches on cpu" in captured.outputs[0].data["text/plain"]


def test_progress_comes_and_goes_with_no_plain_text(notebook, nvrtc, monkeypatch):
    from arrkernel.sim import Simulator

    shown, has_shown = [], threading.Event()

    def publish(data, **details):
        shown.append(data)
        has_shown.set()

    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(notebook.shell.display_pub, "publish", publish)
    simulator = Simulator()
    with progress.Progress(notebook.shell, lambda: True) as line, line.following(simulator):
        has_shown.wait()
        simulator.observer.progress("k<1>", 3, 10)
        while "Simulating k&lt;1&gt;: block 3 of 10" not in shown[-1]["text/html"]:
            has_shown.clear()
            has_shown.wait(0.1)
    assert "Compiling" in shown[0]["text/html"]
    assert shown[-1] == {"text/html": ""}
    assert all(list(bundle) == ["text/html"] for bundle in shown)
    assert simulator.observer.progress is None
