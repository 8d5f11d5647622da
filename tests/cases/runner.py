"""Runs notebook code twice, as plain Python and under `%%arrgpu`, and compares all that is left.

A `.txt` file in this folder holds cases, and `test_cases.py` finds them all:

    #== NAME [compiled | partly] [exact | rtol=1e-3]
    set-up, run as plain Python, with np, rng and ark defined
    #--
    a cell, run under the magic
    #..
    more plain Python; further #-- and #.. parts may follow

After each part, the variables, the printed text, the type of any exception and NumPy's global
random state must agree. `compiled` cells run with --strict. In a `partly` case, array work may fall
back, but some kernel must run on the target. `exact` compares floats bit for bit.
"""

import contextlib
import io
import re
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from IPython.core.interactiveshell import InteractiveShell

import arrkernel as ark
from arrkernel.library import combinators

COMBINATORS = ("map", "reduce", "scan", "hist", "segmented_reduce", "segmented_scan")


@dataclass(frozen=True)
class Case:
    name: str
    flags: tuple[str, ...]
    text: str

    @property
    def parts(self):
        """Each part's code, and whether it goes under the magic."""
        pieces = ["#..", *re.split(r"^(#--|#\.\.)[ \t]*\n", self.text, flags=re.MULTILINE)]
        return [(code, marker == "#--") for marker, code in zip(pieces[::2], pieces[1::2])]

    @property
    def tolerance(self):
        """Zero for bit for bit, and None for the default of each dtype."""
        given = [float(flag.removeprefix("rtol=")) for flag in self.flags if "=" in flag]
        return 0 if "exact" in self.flags else next(iter(given), None)


def cases_in(path: Path):
    for text in re.split(r"^#== ", path.read_text("utf-8"), flags=re.MULTILINE)[1:]:
        header, _, body = text.partition("\n")
        name, *flags = header.split()
        yield Case(name, tuple(flags), body)


def finite_difference_gradient(function, argnums=0):
    def slopes(args, which):
        point = np.array(args[which], dtype=np.float64)

        def value_at(moved):
            return function(*args[:which], np.array(moved)[()], *args[which + 1 :])

        steps = 1e-5 * np.eye(point.size).reshape(point.size, *point.shape)
        rises = [value_at(point + step) - value_at(point - step) for step in steps]
        return (np.reshape(rises, point.shape) / 2e-5)[()]

    if isinstance(argnums, int):
        return lambda *args: slopes(args, argnums)
    return lambda *args: tuple(slopes(args, which) for which in argnums)


PLAIN_ARK = types.SimpleNamespace(
    **{name: getattr(combinators, name) for name in COMBINATORS},
    grad=finite_difference_gradient,
    value_and_grad=lambda function, argnums=0: (
        lambda *args: (function(*args), finite_difference_gradient(function, argnums)(*args))
    ),
)


def fresh_shell():
    """IPython's one shell, with the extension loaded and an empty namespace."""
    shell = InteractiveShell.instance()
    shell.extension_manager.load_extension("arrkernel")
    for name in set(shell.user_ns) - set(shell.user_ns_hidden):
        del shell.user_ns[name]
    shell.user_ns.update(__name__="__main__", np=np, ark=ark, rng=np.random.default_rng(0))
    return shell


def run_python(shell, code):
    exec(shell.compile(code, shell.compile.cache(code), "exec"), shell.user_ns)


def check_case(case: Case, target: str, options: str = ""):
    shell = fresh_shell()
    plain = {"__name__": "__main__", "np": np, "ark": PLAIN_ARK, "rng": np.random.default_rng(0)}
    line = f"--quiet --target {target} {options}" + " --strict" * ("compiled" in case.flags)
    ran_a_kernel = False
    for number, (code, is_cell) in enumerate(case.parts):
        where = f"part {number} of {case.name}"
        random_state = np.random.get_state()
        printed, raised = _outcome(exec, code, plain)
        plain_random_state = np.random.get_state()
        np.random.set_state(random_state)
        if is_cell:
            our_printed, our_raised = _outcome(shell.run_cell_magic, "arrgpu", line, code)
        else:
            our_printed, our_raised = _outcome(run_python, shell, code)
        if not isinstance(our_raised, type(raised)):
            raise AssertionError(f"{where} raised {our_raised!r}, not {raised!r}") from our_raised
        assert our_printed == printed, where
        assert_same(np.random.get_state(), plain_random_state, 0, f"{where}: np.random")
        ours, theirs = _variables(shell.user_ns, shell), _variables(plain, shell)
        assert ours.keys() == theirs.keys(), where
        for name, value in theirs.items():
            assert_same(ours[name], value, case.tolerance, f"{where}: {name}")
        if is_cell:
            ran_a_kernel |= any(each.target == target for each in ark.last_run().launches)
    assert ran_a_kernel or "partly" not in case.flags, f"no kernel ran in {case.name}"


def _outcome(function, *args):
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            function(*args)
    except Exception as error:
        return printed.getvalue(), error
    return printed.getvalue(), None


def _variables(namespace, shell):
    ignored = {"ark", *shell.user_ns_hidden}
    return {k: v for k, v in namespace.items() if k not in ignored and not k.startswith("__")}


def assert_same(got, want, tolerance=None, what="the value"):
    """The same types, and the same values, to a tolerance relative to the largest of each array."""
    if callable(want) or isinstance(want, types.ModuleType):
        assert callable(got) == callable(want), what
        return
    kinds = [f"{type(value).__module__}.{type(value).__qualname__}" for value in (got, want)]
    assert kinds[0] == kinds[1], f"{what} is a {kinds[0]}, not a {kinds[1]}"
    if isinstance(want, np.random.Generator):
        assert got.bit_generator.state == want.bit_generator.state, f"{what} is in another state"
    elif isinstance(want, np.ma.MaskedArray):
        parts = [(np.ma.getmaskarray(x), np.asarray(x.filled(0))) for x in (got, want)]
        assert_same(*parts, tolerance, what)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), tolerance, what)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{what} has {len(got)} items, not {len(want)}"
        for position, pair in enumerate(zip(got, want)):
            assert_same(*pair, tolerance, f"{what}[{position}]")
    elif isinstance(want, int | str | bytes | set | slice | range | None):
        assert got == want, f"{what} is {got!r}, not {want!r}"
    elif isinstance(want, float | complex) or hasattr(want, "__array__"):
        _assert_same_elements(np.asarray(got), np.asarray(want), tolerance, what)
    elif type(want).__module__ == "__main__":
        assert_same(getattr(got, "__dict__", {}), getattr(want, "__dict__", {}), tolerance, what)


def _assert_same_elements(got, want, tolerance, what):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{what} has another dtype or shape"
    if want.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want, what)
    elif tolerance == 0:
        np.testing.assert_array_equal(got, want, what)
        bits = [np.where(np.isnan(x), np.nan, x).tobytes() for x in (got, want)]
        assert bits[0] == bits[1], f"{what} has zeros of another sign"
    else:
        relative = tolerance or {2: 1e-2, 4: 1e-4}.get(want.real.itemsize, 1e-9)
        scale = float(np.abs(want[np.isfinite(want)].astype(np.complex128)).max(initial=0))
        assert np.allclose(got, want, 0, relative * scale, True), f"{what} is {got}, not {want}"
