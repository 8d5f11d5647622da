"""Forward against reverse mode, and both against finite differences, on seeded random programs."""

import importlib.util
import random
import re
from functools import partial

import numpy as np
import pytest

import arrkernel as ark
from arrkernel.runtime.testing import interpreted
from tests.autodiff.harness import assert_both_modes_right, unoptimised

# V and W are vectors of 6, M a matrix of 6 by 6, S a number and I an index. Lower case is a name.
EXPRESSIONS = {
    "V": """v|v|v|np.sin(V)|np.tanh(V * V)|(V + V) / 2|V * S|(V - V)|V[::-1]|V[keys]|m[I]|m[:, I]
        |np.roll(V, 2)|np.cumsum(V) / 3|np.cumprod(np.cos(V))|np.where(mask, V, V)|m @ V / 4
        |V @ m / 4|m.max(axis=0)|np.diag(m)|np.concatenate([V[4:], V[:4]])
        |np.convolve(V, V[:3], "same") / 2|np.bincount(keys, V, 6) / 2
        |ark.map(lambda row: np.sin(row * V).sum() / 3, m)
        |ark.scan(lambda p, q: p + q - p * q, np.tanh(V) / 2)|np.repeat(V[1::2], 2)""",
    "M": """np.sin(m)|m.T * V|np.outer(V, V)|m @ m / 6|m[::-1] * S|m[keys]
        |m.reshape(4, 9).T.reshape(6, 6)""",
    "S": """s|s|0.7|V[I]|m[I, I]|V.mean()|V.max()|np.cos(S * S)|(V @ V / 4)|V[mask].sum()
        |np.cos(V).prod()""",
}
STATEMENTS = """v = np.sin(V)|v = v|v, w = w, v|v[...] = +V|v *= np.cos(V)|v[1:] = +V[:-1]
    |v[1:-1] += V[2:] / 2|v[I] = S|v[I] *= np.cos(S)|v[keys] = +V|v[mask] = S
    |np.add.at(v, keys, V / 3)|v[::2] = +V[1::2]|v[I:] *= np.cos(S)|s = np.sin(S)|s += np.sin(S)
    |m[I] = +V|m[:, I] += np.sin(V)|m = np.tanh(M)|m[1:, 1:] = np.sin(M[:-1, :-1])|m[I, I] = S
    |v = v if S > 0.1 else w|v = m[I]"""
BLOCKS = ["for {k} in range(3):", "for {k} in range(I, 6, 2):", "if S > 0.1:", "while"]
HEADER = """import numpy as np
import arrkernel as ark
keys, mask = np.array([4, 0, 4, 1, 5, 0]), np.array([1, 0, 1, 1, 0, 0], bool)
def f(x, y, matrix, s):
    a, b, c, m = x.copy(), x * y, np.sin(y), matrix.copy()
"""
FOOTER = (
    "    return np.sin(a + 2 * b + 3 * c + np.arange(6)).sum() + np.sin(m * matrix).sum() + s\n"
)


def expand(rng, text, indices, depth=0):
    names = dict(zip("vw", rng.sample("abc", 2)))

    def part(match):
        kind = match[0]
        if kind in names or kind == "I":
            return names.get(kind) or rng.choice([*indices, *indices, "1", "4"])
        choices = [each.strip() for each in EXPRESSIONS[kind].split("|")]
        chosen = rng.choice(choices[: 1 if depth > 1 else None])
        return f"({expand(rng, chosen, indices, depth + 1)})"

    return re.sub(r"\b[VMSIvw]\b", part, text)


def block(rng, count, indices, indent):
    for _ in range(count):
        if len(indent) > 8 or rng.random() < 0.7:
            yield indent + expand(rng, rng.choice(STATEMENTS.split("|")).strip(), indices)
            continue
        head, k = rng.choice(BLOCKS), f"k{len(indent)}"
        if head == "while":
            yield f"{indent}{k} = -1"
            yield indent + expand(rng, f"while {k} < 2 and S < 0.9:", indices)
            yield f"{indent}    {k} += 1"
        else:
            yield indent + expand(rng, head.format(k=k), indices)
        inner = indices if head.startswith("if") else [*indices, k]
        yield from block(rng, rng.randint(1, 3), inner, indent + "    ")


def random_function(seed, folder):
    path = folder / f"program_{seed}.py"
    path.write_text(HEADER + "\n".join(block(random.Random(seed), 4, [], "    ")) + "\n" + FOOTER)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.f


def check(seed, folder, run):
    rng = np.random.default_rng(seed)
    xs, directions = ([rng.uniform(-1, 1, shape)[()] for shape in (6, 6, (6, 6), ())] for _ in "xd")
    assert_both_modes_right(run, random_function(seed, folder), xs, directions)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program(seed, tmp_path):
    native = partial(ark.jit, target="cpu", strict=True)
    check(seed, tmp_path, (unoptimised, interpreted, unoptimised, unoptimised, native)[seed % 5])
