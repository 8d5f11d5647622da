"""What runs as Python, what still compiles around it, and what the report says."""

import traceback
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest

import arrkernel as ark


@pytest.fixture
def notebook(notebook):
    notebook.python("x = rng.random(5000)")
    return notebook


def fallback_lines():
    return [fallback.line for fallback in ark.last_run().fallbacks]


def calls():
    return [region.calls for region in ark.last_run().regions]


def test_regions_form_around_a_call_in_an_expression(notebook):
    notebook.cell("a = x * 2\nb = np.exp(a) + np.sort(a + 1) * 3\nc = b.sum()")
    (fallback,) = ark.last_run().fallbacks
    assert fallback.line == 2
    assert "sort" in fallback.reason
    assert [(r.first_line, r.last_line) for r in ark.last_run().regions] == [(1, 2), (2, 3)]


def test_what_stands_beside_the_culprit_is_left_whole(notebook):
    notebook.cell("y = np.array([v * v if v > 0.5 else 0.0 for v in x]) + np.sort(x)")
    assert calls() == [1, 1]


def test_reasons_speak_of_the_users_code(notebook):
    notebook.python("m = np.ma.array(x)\nhalves = {'h': x.astype(np.float16)}")
    notebook.cell("a = (m + 1) * 2\nb = halves['h'] * 2")
    assert fallback_lines() == [1, 2]
    assert not [each for each in ark.last_run().python_lines if "tmp." in each.reason]


def test_a_loop_that_prints_has_a_compiled_body(notebook):
    notebook.cell("for i in range(5):\n    x = np.sqrt(x) + 1\n    print(i, x.max())")
    assert (calls(), fallback_lines()) == ([5], [])
    assert [each.line for each in ark.last_run().python_lines] == [1, 3]


def test_trips_between_rare_branches_are_one_call(notebook, target, capsys):
    code = """
frames = []
for n in range(3, 203, 2):
    x[1:-1] = (x[2:] + x[:-2]) / 2
    if n % 50 == 3:
        print(n)
    elif n == 101:
        frames.append(x.copy())
    x[0] = n
else:
    print("done")
"""
    notebook.python("y = x.copy()\n" + code.replace("x", "y").replace("frames", "wanted"))
    expected = capsys.readouterr().out
    notebook.cell(code, f"--target {target} --strict")
    assert capsys.readouterr().out == expected
    np.testing.assert_array_equal(
        [notebook["x"], *notebook["frames"]], [notebook["y"], *notebook["wanted"]]
    )
    assert sum(calls()) < 10


def test_a_function_that_prints_has_a_compiled_body(notebook):
    notebook.python("def step(v):\n    v = np.cos(v) * 2\n    print('.')\n    return np.sort(v)")
    notebook.cell("pass\ny = step(step(x))")
    (fallback,) = ark.last_run().fallbacks
    assert (fallback.line, fallback.span.line, calls()) == (2, 4, [2])
    assert "return np.sort(v)" in fallback.reason


def test_a_functions_dead_locals_are_not_written(notebook):
    notebook.python("def f(v):\n    t = v * 2\n    u = np.exp(t)\n    print('.')\n    return u")
    notebook.cell("y = f(x)")
    (region,) = ark.last_run().regions
    assert len(region.programs["front end"].body.results) == 1


BOOKKEEPING = """\
import math
import collections
def twice(v):
    return 2 * v
class Log:
    def __init__(self, first):
        self.items = [first]
log = Log(x)
y = twice(x)
log.items.append(y * 2)
best = {"y": y, "top": float(y.max())}
label = f"{len(y)} items, {math.sqrt(best['top']):.2f}".upper()
print(label, y[:3], y.shape, y[:2].tolist())
for k in range(3):
    print(k, y[k])
queue = collections.deque([y], maxlen=2)
"""


def test_strict_allows_bookkeeping(notebook):
    notebook.cell(BOOKKEEPING, "--target cpu --strict")
    notebook.cell(BOOKKEEPING)
    assert fallback_lines() == []


@pytest.mark.parametrize(
    "code",
    [
        "y = np.sort(x)",
        "y = 1 + np.median(x)",
        "y = rng.random(10)",
        "y = np.random.permutation(8)",
        "y = x.argsort()",
        "y = masked * 2",
        "masked += 1",
        "masked[:3] = 0",
        "y = sorted(x)",
        "y = [np.sort(x) for _ in range(2)]",
        "y = list(noisy(x))",
        "print(np.sort(x))",
        "y = sourceless(x)",
        "with np.errstate(all='raise'): y = x * 2",
        "for i in range(100): x[i] = rng.random()",
    ],
)
def test_strict_refuses_array_work(notebook, code):
    notebook.python("masked = np.ma.array(x)\ndef noisy(v):\n    yield v * 2")
    exec("def sourceless(v):\n    return v * 2", notebook.names)
    with pytest.raises(ark.CompileError, match="line 2: "):
        notebook.cell(f"a = x + 1\n{code}", "--target cpu --strict")
    assert "y" not in notebook.names
    notebook.cell(f"a = x + 1\n{code}")
    assert fallback_lines() == [2]


def test_a_handler_cannot_swallow_a_strict_refusal(notebook):
    with pytest.raises(ark.CompileError):
        notebook.cell("try:\n    y = np.sort(x)\nexcept Exception:\n    pass", "--strict")


def test_strict_allows_errors_and_replays(notebook, target):
    with pytest.raises(ValueError, match="could not be broadcast together"):
        notebook.cell("y = x + x[1:]", f"--target {target} --strict")
    notebook.python("keys = np.array([1, 5000])\nbefore = x.copy()")
    with pytest.raises(IndexError, match="index 5000 is out of bounds"):
        notebook.cell("x += 1\ny = x[keys]", f"--target {target} --strict")
    np.testing.assert_array_equal(notebook["x"], notebook["before"] + 1)
    assert ([replay.line for replay in ark.last_run().replays], fallback_lines()) == ([2], [])


def test_a_replay_that_succeeds_is_a_fallback(notebook):
    notebook.cell("p = 1\nfor k in range(1, 40):\n    p *= k")
    assert notebook["p"] > 2**64
    assert fallback_lines() == [3]


def test_a_wrong_guess_is_made_once(notebook, target):
    for keys, expected in [([0, 1, 1], [1, 2, 0]), ([4, 1, 1], [0, 2, 0, 0, 1])]:
        notebook.names["keys"] = np.array(keys)
        notebook.cell("n = np.bincount(keys, minlength=3)", f"--target {target} --strict")
        assert notebook["n"].tolist() == expected
        assert (ark.last_run().replays, calls()) == ([], [1])


def frames_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "ipython-input" in frame.filename]
    assert frames[-len(ours) :] == ours, "a frame of arrkernel is showing"
    return [(frame.name, frame.lineno, frame.line) for frame in ours]


def test_a_traceback_has_the_users_frames_alone(notebook):
    notebook.python(
        "def pick(v, k):\n    print(k)\n    with np.printoptions():\n        return v[k]"
    )
    code = "for k in (np.arange(3), np.arange(6000)):\n    try:\n        y = pick(x * 2, k) + 1\n"
    with pytest.raises(IndexError) as caught:
        notebook.cell(code + "    finally:\n        pass")
    assert frames_of(caught.value) == [
        ("<module>", 3, "y = pick(x * 2, k) + 1"),
        ("pick", 4, "return v[k]"),
    ]
    assert caught.value.__context__ is None


def test_a_wrong_call_fails_in_pythons_words(notebook):
    notebook.python("def shout(v):\n    print(v)")
    with pytest.raises(TypeError, match=r"shout\(\) takes 1 positional") as caught:
        notebook.cell("shout(x)\nshout(x, x)")
    assert frames_of(caught.value) == [("<module>", 2, "shout(x, x)")]


def test_compiled_code_gives_no_floating_point_warnings(notebook):
    with warnings.catch_warnings(action="error"):
        notebook.cell("y = np.log(x - 2) + 1 / (x * 0)")
    assert np.isnan(notebook["y"]).all()


def test_seterr_raise_is_honoured_by_cached_code(notebook):
    notebook.cell("y = 1 / (x * 0)")
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        notebook.cell("y = 1 / (x * 0)")


TINY_STEPS = "seen = []\nfor i in range(3000):\n    v = v * 0.5 + 1\n    seen.append(str(i))"


def test_under_auto_tiny_steps_stay_python(notebook):
    notebook.python("v = np.ones(3)")
    notebook.cell(TINY_STEPS, "--target auto")
    assert (calls(), fallback_lines()) == ([], [3])
    assert "too small" in ark.last_run().fallbacks[0].reason
    notebook.python("v = np.ones(400_000)")
    notebook.cell(TINY_STEPS.replace("3000", "20"), "--target auto")
    assert (calls(), fallback_lines()) == ([20], [])


def test_a_chosen_target_runs_even_tiny_steps(notebook):
    notebook.python("v = np.ones(3)")
    notebook.cell(TINY_STEPS)
    assert calls() == [3000]


def test_a_sweep_over_sizes_compiles_a_handful_of_times(notebook):
    specialised = 0
    for size in range(1, 1001):
        notebook.names["v"] = np.ones(size)
        notebook.cell("total = (v * 2).sum()")
        assert notebook["total"] == 2 * size
        specialised += ark.last_run().compile_seconds > 0
    assert specialised <= 6


def test_a_long_cell_that_is_half_python(notebook):
    notebook.python("v = np.zeros(10)\nlog = []")
    notebook.cell("v = v + 1\nlog.append(str(v[0]))\n" * 40)
    assert notebook["log"] == [str(float(count)) for count in range(1, 41)]


def test_deep_nesting_runs_as_python(notebook):
    notebook.cell("y = " + " + ".join(["x"] * 600))
    np.testing.assert_allclose(notebook["y"], 600 * notebook["x"])


def test_a_long_chain_of_elifs_runs_as_python(notebook):
    branches = "".join(f"elif k == {k}:\n    y = x * {k}\n" for k in range(400))
    notebook.cell(f"k = 399\nif k < 0:\n    pass\n{branches}")
    np.testing.assert_array_equal(notebook["y"], 399 * notebook["x"])
    assert fallback_lines() == [2]


def test_a_constructor_is_opened(notebook):
    notebook.python(
        "class Unit:\n    def __init__(self, v):\n        self.v = np.sort(v) / v.max()"
    )
    notebook.cell("unit = Unit(x)")
    assert notebook["unit"].v[-1] == 1
    assert (fallback_lines(), calls()) == ([1], [1])


def test_bookkeeping_is_not_analysed_at_every_run(notebook, monkeypatch):
    code = "log = []\nfor i in range(50):\n    log.append(str(rng.random()) + '!')\nlast = log[-1]"
    for _ in range(3):
        notebook.cell(code)
    monkeypatch.setattr("arrkernel.runtime.regions.specialise_region", None)
    notebook.cell(code)
    assert len(notebook["log"]) == 50


def test_nothing_keeps_arrays_alive(notebook):
    notebook.python("def f(v):\n    print('.')\n    return np.sort(v * 2) + 1")
    with pytest.raises(IndexError):
        notebook.shown("y = f(x) + np.median(x)\nz = y[np.arange(9000)]")
    references = [weakref.ref(notebook.names.pop(name)) for name in ("x", "y")]
    assert [reference() is None for reference in references] == [True, True]


def test_deleting_an_input_frees_it_before_what_follows(notebook):
    notebook.cell("t = x * 2\ns = t.sum()\ndel t\nm = x.max()\ndel x\ny = np.arange(9) * s")
    assert [(r.first_line, r.last_line) for r in ark.last_run().regions] == [(1, 5), (6, 6)]


def test_temporaries_die_as_early_as_pythons(notebook):
    notebook.python("h = np.ones(1_000_000, np.float16)")
    code = "y = h * 2 + 1 + h + h + h"
    notebook.cell(code)
    peaks = []
    for run in (notebook.python, notebook.cell):
        del notebook.names["y"]
        tracemalloc.start()
        run(code)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


def test_a_sweep_over_a_slices_bounds_compiles_at_most_twice(notebook):
    notebook.python("x = np.arange(20.0)")
    programs = set()
    for start, stop in [(k, (k * 7) % 61 - 30) for k in (*range(3, 30), *range(-30, 3))]:
        notebook.names.update(start=start, stop=stop)
        notebook.cell("y = x[start:stop] * 2\nz = x[:stop].sum() + x[start:].sum()")
        x = notebook["x"]
        assert notebook["y"].tolist() == (x[start:stop] * 2).tolist()
        assert notebook["z"] == x[:stop].sum() + x[start:].sum()
        programs.add(ark.last_run().stages.get("front end"))
    assert len(programs) <= 2


def test_a_cell_with_nothing_to_compile_runs_again_as_one_piece(notebook, monkeypatch):
    notebook.python("x = np.ma.ones(5)")
    code = "".join(f"v{k} = x * {k}\n" for k in range(10)) + "v9.sum()"
    notebook.cell(code)
    first = ark.last_run()
    with monkeypatch.context() as patch:
        patch.setattr("arrkernel.runtime.plain.run_block", None)
        assert notebook.cell(code) == 45
    assert ark.last_run().fallbacks == first.fallbacks != []
    notebook.python("x = np.ones(5)")
    assert notebook.cell(code) == 45
    assert (len(ark.last_run().launches), ark.last_run().fallbacks) == (1, [])
