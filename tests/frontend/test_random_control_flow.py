"""Seeded random nests of branches, loops and jumps over values that change type and identity."""

import random

import pytest

from arrkernel import ir
from arrkernel.frontend.interface import Unsupported
from tests.frontend.harness import check_cell, compile_cell, execute, namespace_of

SETUP = """
x, y = np.arange(4.0), np.arange(4, dtype=np.float32)
k = np.array([2, 0, 3, 1])
a, b, n = 1, 0.5, 2
"""
NUMBERS, ARRAYS = "abc", "xyz"


def number(r):
    one, two, array = r.choice(NUMBERS), r.choice(NUMBERS), r.choice(ARRAYS)
    return r.choice(
        [
            *("0", "1.5", "n", "k[n]", one, one, f"{array}[0]", f"{array}.sum()", f"len({array})"),
            *(f"{one} + {two}", f"{one} - 1", f"max({one}, {two})", f"{one} > {two}"),
        ]
    )


def array(r):
    one = r.choice(ARRAYS)
    options = [one, f"{one}[::-1]", f"{one} + 1", f"{one}.copy()", f"{one} * 0.5", "k"]
    return r.choice([*options, f"{one}[len({one}) // 2 :]", f"{one} + {r.choice(NUMBERS)}"])


def condition(r):
    plain = [f"k[n] > {r.randrange(3)}", f"n == {r.randrange(3)}", f"{number(r)} > 1"]
    return r.choice([*plain, f"{r.choice(plain)} and not {r.choice(plain)}"])


def block(r, depth, jumps):
    lines = []
    for _ in range(r.randint(1, 3)):
        kind = r.choice(["simple"] * 3 + ["if", "if", "for", "for", "while"] * (depth < 3))
        lines += simple(r) if kind == "simple" else compound(r, kind, depth, jumps)
    if jumps and depth > 1 and r.random() < 0.3:
        lines.append(r.choice(jumps))
    return lines


def simple(r):
    one, two, first, second = *r.sample(NUMBERS, 2), *r.sample(ARRAYS, 2)
    options = [f"{one} = {number(r)}", f"{one} += {number(r)}", f"{first} = {array(r)}"] * 2
    options += [f"{one}, {two} = {two}, {one}", f"{first}, {second} = {second}, {first}"]
    return [r.choice([*options, f"{first}[-1] += 1", f"{first} += 1"])]


def compound(r, kind, depth, jumps):
    inner = (
        jumps if kind == "if" else [*jumps[:1] * ("return" in "".join(jumps)), "break", "continue"]
    )
    count = r.choice(["n", "k[n] % 3", "2", "20 - 18"])
    head = {
        "if": [f"if {condition(r)}:"],
        "for": [f"for {r.choice(['i', 'j', 'c'])} in {r.choice([f'range({count})', '(1, 2.0)'])}:"],
        "while": [f"w{depth} = 0", f"while w{depth} < {count}:", f"    w{depth} += 1"],
    }[kind]
    lines = head + indented(block(r, depth + 1, inner))
    if r.random() < 0.35:
        lines += ["else:", *indented(block(r, depth + 1, jumps))]
    return lines


def indented(lines):
    return [f"    {line}" for line in lines]


def program(seed):
    """A set-up and a cell. Every other one is the body of a function, which may return early."""
    r = random.Random(seed)
    start = ["c, z = 0, x"] if r.random() < 0.7 else []
    if seed % 2:
        return SETUP, "\n".join(start + block(r, 0, []) + block(r, 0, []))
    jumps = [f"return {r.choice([*NUMBERS, *ARRAYS])}"]
    body = [*start, *block(r, 0, jumps), *block(r, 0, jumps), "return a, b, y"]
    return SETUP + "\n".join(["def f(a, b, x, y):", *indented(body)]), "out = f(a, b, x, y)"


def check(seed):
    setup, cell = program(seed)
    for n in range(4):
        start = f"{setup}\nn = {n}"
        try:
            execute(cell, namespace_of(start))
        except (NameError, TypeError, IndexError, ValueError):
            namespace = namespace_of(start)
            with pytest.raises((ir.CheckFailed, Unsupported)):
                compile_cell(cell)(namespace)
            continue
        try:
            check_cell(start, cell)
        except Unsupported as failure:
            assert "different types" in failure.reason


SHORT = [seed for seed in range(150) if "".join(program(seed)).count("\n") < 45]


@pytest.mark.parametrize("seed", SHORT)
def test_random_program(seed):
    check(seed)
