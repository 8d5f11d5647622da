"""Every snippet compiles whole and agrees with NumPy: as first emitted, and on each target."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import arrkernel as ark
from arrkernel import ir
from arrkernel.frontend.interface import Unsupported
from arrkernel.frontend.layouts import Layouts
from arrkernel.library import combinators
from arrkernel.runtime.testing import run_cell
from tests.frontend.harness import compile_cell, execute
from tests.library.support import as_cell, assert_same, namespace

LINES = Path(__file__).with_name("snippets.txt").read_text().splitlines()
SNIPPETS = {f"line{k}": line for k, line in enumerate(LINES, 1) if line and line[0] != "#"}


def in_python(source):
    """The variables that Python leaves, and what it raises."""
    variables = namespace(combinators)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            execute(source, variables)
    except Exception as error:
        return variables, error
    return variables, None


def assert_same_variables(ours, theirs):
    for name in theirs.keys() - {"__builtins__", "__warningregistry__", "ark"}:
        assert_same(ours[name], theirs[name])


@pytest.mark.parametrize("sizes_vary", [False, True], ids=["fixed", "varying"])
@pytest.mark.parametrize("name", SNIPPETS)
def test_as_emitted(name, sizes_vary, monkeypatch):
    monkeypatch.setattr(Layouts, "_changes", lambda *_: sizes_vary)
    source, ours = as_cell(SNIPPETS[name]), namespace(ark)
    theirs, error = in_python(source)
    if error is None:
        compile_cell(source)(ours)
        assert_same_variables(ours, theirs)
        return
    with pytest.raises((ir.CheckFailed, Unsupported)) as failure:
        compile_cell(source)(ours)
    assert getattr(failure.value, "raises", True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", SNIPPETS)
def test_compiled(name, target):
    source, ours = as_cell(SNIPPETS[name]), namespace(ark)
    theirs, error = in_python(source)
    if error is None:
        run_cell(source, ours, target=target, strict=True)
    else:
        with pytest.raises(type(error)):
            run_cell(source, ours, target=target, strict=True)
    assert_same_variables(ours, theirs)


@pytest.mark.parametrize(
    "expression",
    [
        "fm * 2",
        "fm + m",
        "fm + w[:, None]",
        "np.exp(t.transpose(2, 0, 1))",
        "t.T.sum(1)",
        "t.T.cumsum(0)",
        "t.T.astype(float)",
        "t.T.copy()",
        "np.copy(t.T)",
        "np.zeros_like(t.transpose(1, 0, 2))",
        "np.where(fm > 0, fm, 0)",
        "np.roll(fm, 1, 0)",
        "np.concatenate([fm, fm])",
        "np.pad(fm, 1)",
        "m[::-1, ::-2] + 1",
        "m[:, idx]",
        "t.T[idx]",
        "t.T[up > 0]",
        "t.T.argmax(1)",
        "fm.imag",
    ],
)
def test_results_lie_in_memory_as_numpys_do(expression):
    ours, (theirs, _) = namespace(ark), in_python(as_cell(expression))
    compile_cell(as_cell(expression))(ours)
    assert ours["result"].strides == theirs["result"].strides
    np.testing.assert_allclose(ours["result"], theirs["result"], rtol=1e-6)
