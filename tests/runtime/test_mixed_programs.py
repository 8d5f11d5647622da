"""Seeded random programs that mix array work with effects, jumps and exceptions, against Python.

The opaque functions log their calls and change variables, so any slip in order or liveness shows.
"""

import random
import textwrap

import pytest

from tests.cases.runner import Case, check_case

SET_UP = """
import contextlib
a, b, c = np.arange(6), np.arange(6)[::-1].copy(), np.ones(6, int)
k, n, log = 2, 0, []
def note(v):
    log.append(repr(v))
    return v
def stir(v):
    global k
    k = (k + len(log)) % 5
    v[k] += 1
    log.append("stir")
    return v
def scale(v):
    return v * k + 1
"""


class Writer:
    def __init__(self, seed, in_function):
        self.random = random.Random(seed)
        self.in_function = in_function

    def pick(self, *templates, depth, in_loop=False):
        """One template, with each hole filled by something new."""
        text = self.random.choice(templates)
        holes = {
            "@A": lambda: self.array(depth - 1),
            "@S": lambda: self.scalar(depth - 1),
            "@V": lambda: self.random.choice("abc"),
            "@N": lambda: self.random.choice("kn"),
            "@B": lambda: textwrap.indent(self.block(depth - 1, in_loop), "    "),
            "@R": lambda: textwrap.indent(self.block(depth - 1, True), " " * 8),
            "@L": lambda: textwrap.indent(self.block(depth - 1, True), "    "),
        }
        while (at := text.find("@")) >= 0:
            text = text[:at] + holes[text[at : at + 2]]() + text[at + 2 :]
        return text

    def array(self, depth):
        if depth <= 0:
            return self.random.choice("abc")
        return self.pick(
            *["@V", "(@A + @A) % 50", "(@A * @S) % 50", "note(@A)", "stir(@V)", "scale(@A)"],
            *["np.sort(@A)", "(@A)[::-1]", "(@A if @S > 2 else @A)", "np.where(@A > 3, @A, @S)"],
            "np.array([note(v + @S) for v in @A])",
            depth=depth,
        )

    def scalar(self, depth):
        if depth <= 0:
            return self.random.choice(["k", "n", "1", "3"])
        return self.pick(
            *["@N", "note(@S)", "int((@A).sum() % 7)", "int((@A)[@S])", "(@S or @S)"],
            *["(@S and @S)", "len(f'{@A}{@S}') % 4", "(@S + @S) % 8", "(6 // @S)"],
            depth=depth,
        )

    def statement(self, depth, in_loop):
        simple = ["@V = @A", "@V = @A", "@V += @A", "@N = @S", "@V[@S] = @S", "@V[@S:] += @S"]
        simple += ["@V, @V = @A, @A", "print(@A, @S)", "note(@A)", "@N += @S"]
        simple += ["if @S > 2: break", "if @S > 1: continue"] * in_loop
        simple += ["if @S > 3: return @A, @S"] * self.in_function
        if depth <= 0 or self.random.random() < 0.6:
            return self.pick(*simple, depth=3)
        return self.pick(
            *["if @S > 1:\n@B\nelse:\n@B", "for n in range(@S):\n@L", "for n in @V[:2]:\n@L"],
            *["for _ in range(2):\n@L\nelse:\n@B", "while len(note(log[:0]) + log) < 30:\n@L"],
            *["try:\n@B\nexcept IndexError:\n@B\nfinally:\n@B"],
            *["with contextlib.suppress(Exception):\n@B"],
            "for n in range(21):\n    @V = (a + b * n) % 50\n    if n % 9 == 4:\n@R\n    c[0] += k",
            "m = 0\nwhile m < 20:\n    m += 1\n    if m % 8:\n        b[1] += m\n    else:\n@R",
            depth=depth,
            in_loop=in_loop,
        )

    def block(self, depth, in_loop):
        return "\n".join(self.statement(depth, in_loop) for _ in range(self.random.randint(1, 3)))


def program(seed):
    writer = Writer(seed, in_function=seed % 2)
    body = "\n".join(writer.block(2, False) for _ in range(2))
    if writer.in_function:
        body = textwrap.indent(f"{body}\nreturn @, n".replace("@", "abc"[seed % 3]), "    ")
        body = f"def run(a, b, n):\n    global k, c\n{body}\nresult = run(a, b, n)"
    return f"{SET_UP}#--\n{body}\n#..\npass\n#--\n{body}\n"


@pytest.mark.parametrize("seed", range(40))
def test_a_mixed_program(seed):
    text = program(seed)
    print(text)
    check_case(Case(f"seed {seed}", (), text), "interpreter")
