"""A Hypothesis strategy for whole cells.

Each statement is run in NumPy as soon as it is written, so later ones know the live shapes and
dtypes. Everything is bit-exact by the promise, except the names that start with `near`: they hold
regrouped float sums and math functions, and nothing reads them.
"""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import arrkernel as ark

DTYPES = ["float64", "int64", "float32", "int32", "uint8", "bool", "int8", "int16", "uint16"]
DTYPES += ["uint32", "uint64"]
SIDES = [5, 3, 2, 1, 4, 7, 8, 9, 16, 17, 31, 33, 50, 70]
LENGTHS = [*SIDES, 0, 32, 63, 64, 65, 127, 129, 257, 1023, 1025, 4097]
MOST_ELEMENTS = 6000

PRELUDE = """\
rng = np.random.default_rng({seed})
def make(shape, dtype, special):
    x = rng.integers(-40, 40, shape)
    if np.dtype(dtype).kind == "f":
        x = x / 8
        rare = [np.nan, np.inf, -np.inf, -0.0, 1e-40, 1e30]
    else:
        rare = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = x > 0 if dtype == "bool" else x.astype(dtype)
    picks = rng.choice(np.array(rare, dtype), shape)
    return np.where(rng.random(shape) < 0.05 * special, picks, x)
"""


@dataclass(frozen=True)
class Cell:
    setup: str
    code: str
    is_eager: bool  # Whether the CPU back end should treat it as large work.

    def namespace(self):
        names = {"np": np, "ark": ark}
        exec(self.setup, names)
        del names["make"], names["rng"]
        return names

    def __repr__(self):
        return f"eager={self.is_eager}\n{self.setup}#--\n{self.code}"


@st.composite
def cells(draw):
    return _Writer(draw).cell()


class _Writer:
    def __init__(self, draw):
        self.draw = draw
        self.count = 0
        self.names = {"np": np, "ark": ark}
        self.depth = 0
        self.counters = []

    def pick(self, choices):
        return choices[self.between(0, len(choices) - 1)]

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def chance(self, one_in):
        return self.between(1, one_in) == one_in

    def fresh(self, stem="v"):
        self.count += 1
        return f"{stem}{self.count}"

    def value(self, text):
        with np.errstate(all="ignore"):
            return eval(text, self.names)

    def run(self, text):
        with np.errstate(all="ignore"):
            exec(text, self.names)

    def arrays(self):
        found = self.names.items()
        return [k for k, v in found if k[0] in "xv" and isinstance(v, np.ndarray) and v.ndim]

    def cell(self):
        setup = PRELUDE.format(seed=self.between(0, 99)) + f"k = {self.between(0, 3)}\n"
        rank = self.pick([1, 2, 2, 3])
        shape = tuple(self.pick(LENGTHS if rank == 1 else SIDES) for _ in range(rank))
        while math.prod(shape) > MOST_ELEMENTS:
            shape = shape[1:]
        self.run(setup)
        for _ in range(self.between(1, 3)):
            line = f"{self.fresh('x')} = {self.input(shape)}\n"
            self.run(line)
            setup += line
        code = ""
        for _ in range(self.between(1, 7)):
            try:
                text = self.statement()
            except (TypeError, ValueError, IndexError, ArithmeticError, AttributeError):
                continue  # NumPy refused a part of it.
            try:
                self.run(text)
            except Exception:
                code += text  # The exception, and the state that it leaves, must agree too.
                break
            code += text
        doomed = [name for name in self.arrays() if name[0] == "v" and not self.chance(3)]
        code += "".join(f"del {name}\n" for name in doomed)
        return Cell(setup, code or "pass\n", self.chance(2))

    def input(self, shape):
        if self.arrays() and self.chance(5):
            return self.view(self.pick(self.arrays()))
        rest = f"{self.pick(DTYPES)!r}, {self.chance(3)})"
        return self.pick(
            [
                f"make({shape}, {rest}",
                f"make({shape}, {rest}",
                f"make({shape[::-1]}, {rest}.T",
                f"make({tuple(2 * n for n in shape)}, {rest}[{'::2, ' * len(shape)}]",
                f"make({shape}, {rest}[::-1]",
            ]
        )

    # Expressions

    def view(self, name):
        cuts = ["1:", ":-1", ":", "1:-1", "::-1", "::2", "2:", "k:", "1:-1:2", "2:-1:2"]
        shape = self.names[name].shape
        parts = [self.pick(cuts) for _ in shape]
        if len(shape) > 1 and self.chance(4):
            axis = self.between(0, len(shape) - 1)
            parts[axis] = self.position(shape[axis])
        return f"{name}[{', '.join(parts)}]" + ".T" * self.chance(6)

    def position(self, size):
        choices = ["0", "-1", str(size // 2)]
        return self.pick(choices + [f"{i} % {size}" for i in self.counters if size])

    def window(self, size, wanted):
        if wanted == size and not self.chance(5):
            return ":"
        if 0 < 2 * wanted <= size + 1 and self.chance(2):
            start = self.between(0, min(size + 1 - 2 * wanted, 3))
            return f"{start}:{start + 2 * wanted - 1}:2"
        start = self.between(0, size - wanted)
        if wanted and self.chance(5):
            return f"{start + wanted - 1}:{start - 1 if start else ''}:-1"
        return f"{start}:{start + wanted}"

    def operand(self, shape):
        """Some live array, cut and broadcast to fit a shape."""
        name = self.pick(self.arrays()[::-1])
        have = self.names[name].shape
        if len(have) > 1 and self.chance(6):
            name, have = f"{name}.T", have[::-1]
        if 0 in have:
            return "k"
        parts = [self.position(size) for size in have[: max(len(have) - len(shape), 0)]]
        for size, wanted in zip(have[len(parts) :], shape[len(shape) - len(have) + len(parts) :]):
            parts.append(self.window(size, wanted if wanted <= size and not self.chance(8) else 1))
        return name if set(parts) == {":"} else f"{name}[{', '.join(parts)}]"

    def expression(self, shape, depth=2):
        if depth == 0 or self.chance(4):
            return self.operand(shape)
        a, b = self.expression(shape, depth - 1), self.expression(shape, depth - 1)
        number = self.pick(["2", "k", "0.5", "3", "1", *self.counters])
        whole = self.whole(a)
        forms = [f"({a} {op} {b})" for op in ["+", "*", "-", "/", "<", "==", "//", "%"]]
        forms += [f"({a} {op} {number})" for op in "+*>"]
        forms += [f"(np.maximum({a}, {b}) + 0)", f"np.where({a} > 0, {b}, {number})"]
        forms += [f"np.abs({a})", f"np.sqrt({a} * 1.0)", f"({whole} ^ 5)", f"({whole} >> 1)"]
        forms += [f"{whole}.astype(np.{self.pick(DTYPES)})", f"np.roll({a}, {self.between(-2, 2)})"]
        if np.ndim(self.value(a)):
            axis = self.between(0, np.ndim(self.value(a)) - 1)
            along = f"axis={axis}, keepdims=True"
            forms += [f"{whole}.sum({along})", f"({a}.max({along}) + 0)", f"{whole}.cumsum({axis})"]
            forms += [f"({a}.min() + 0)", f"np.roll({a}, 1, {axis})", f"{a}.argmax({along})"]
            forms += [f"(np.minimum.accumulate({a}, {axis}) + 0)"]
        return self.pick(forms)

    def whole(self, text):
        if np.asarray(self.value(text)).dtype.kind == "f":
            return f"np.where(np.abs({text}) < 1e6, {text}, 0).astype(np.int32)"
        return text if isinstance(self.value(text), np.ndarray) else f"np.int64({text})"

    def like(self, target):
        """An expression that can be stored in the target, with no undefined cast."""
        value = self.value(target)
        text = self.expression(np.shape(value))
        return text if value.dtype.kind in "fb" else self.whole(text)

    def some_array(self):
        name = self.pick(self.arrays()[::-1])
        base = self.view(name) if self.chance(3) else name
        if self.chance(3):
            return base
        return f"({base} {self.pick('+*')} {self.expression(self.value(base).shape)})"

    # Statements

    def statement(self):
        kinds = [self.update, self.update, self.rebind, self.scatter, self.swap]
        if self.depth < 2:
            kinds += [self.loop, self.branch, self.scalar_nest]
        if self.depth == 0:
            kinds = [self.define] * 4 + [self.inexact, self.combinator, *kinds]
        return self.pick(kinds)()

    def define(self):
        a = self.some_array()
        whole, rank = self.whole(a), np.ndim(self.value(a))
        axis = self.between(0, rank - 1)
        keys = f"({whole} % 7).astype(np.int64).ravel()"
        forms = [a, a, a, a, f"{whole}.sum(axis={axis})", f"{a}.max(axis={axis}) + 0"]
        forms += [f"{a}.argmin()", f"{whole}.sum()", f"np.cumsum({whole})", f"{a}.ravel()"]
        forms += [f"{a}[{a} > 1]", f"np.bincount({keys}, minlength={self.pick([7, 3])})"]
        forms += [f"{a}.ravel()[{keys}]", f"np.concatenate([{a}, {a}[::-1]], axis={axis})"]
        forms += [f"{whole}.T @ {whole}", f"np.zeros_like({a})", f"{a}.copy()", f"({a} > 0).any(0)"]
        forms += [f"np.nonzero({a})[0]", f"np.diff({whole}, axis={axis})"]
        text = self.pick(forms)
        fits = np.size(self.value(text)) <= 2 * MOST_ELEMENTS
        return f"{self.fresh()} = {text if fits else a}\n"

    def inexact(self):
        a = self.some_array()
        tame = f"np.where(np.abs({a} * 1.0) < 50, np.abs({a} * 1.0), 1.0)"
        axis = self.between(0, np.ndim(self.value(a)) - 1)
        forms = [f"{tame}.{method}(axis={axis})" for method in ["sum", "mean", "cumsum", "std"]]
        forms += [f"np.{f}({tame})" for f in ["exp", "log1p", "tanh", "sin", "sum"]]
        forms += [f"{tame}.T @ {tame}", f"np.abs(({tame} + 2j) * ({tame} - 1j))"]
        forms += [f"{tame} / (1 + {tame}.sum(axis={axis}, keepdims=True))"]
        text = self.pick(forms)
        fits = np.size(self.value(text)) <= 2 * MOST_ELEMENTS
        return f"{self.fresh('near')} = {text if fits else tame}\n"

    def combinator(self):
        a = f"{self.whole(self.some_array())}.astype(np.int64)"
        flat, size = f"{a}.ravel()", np.size(self.value(a))
        affine = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"
        first = "lambda p, q: p if p != 0 else q"
        cuts = sorted(self.between(0, size) for _ in range(3))
        offsets = f"np.array({[0, *cuts, size]})"
        axis = self.between(0, np.ndim(self.value(a)) - 1)
        forms = [
            f"ark.scan({affine}, ({a} | 1, {a}), axis={axis})[1]",
            f"ark.reduce({affine}, ({a} | 1, {a}), axis={axis})[1]",
            f"ark.reduce({first}, {a} % 3, axis={axis}, initial=0)",
            f"ark.hist(lambda p, q: p ^ q, 0, 6, {flat} % 8 - 1, {flat})",
            f"ark.segmented_reduce({first}, 0, {offsets}, {flat} % 3)",
            f"ark.segmented_scan(lambda p, q: p + q, {offsets}, {flat})",
            f"ark.map(lambda r: np.cumsum(r)[::-1] - np.max(r), {a})",
            f"ark.map(lambda r: r * 2 if np.sum(r) > 0 else r - np.sum(r), {a})",
        ]
        return f"{self.fresh()} = {self.pick(forms)}\n" if size else "pass\n"

    def update(self):
        name = self.pick(self.arrays())
        target = self.view(name).removesuffix(".T") if not self.chance(4) else f"{name}[...]"
        value = self.like(target)
        if self.chance(2):
            # NumPy itself misses the overlap of two 1-D views whose steps differ.
            steps = [np.asarray(self.value(text)).squeeze().strides for text in (target, value)]
            is_missed = len(steps[0]) == len(steps[1]) == 1 and steps[0] != steps[1]
            return f"{target} = {f'np.copy({value})' if is_missed else value}\n"
        cast = f"np.asarray({value}).astype({name}.dtype)"
        return f"{target} {self.pick(['+', '*', '+'])}= {cast}\n"

    def rebind(self):
        name = self.pick(self.arrays())
        return f"{name} = ({name} + {self.like(name)}).astype({name}.dtype)\n"

    def swap(self):
        a, b = self.pick(self.arrays()), self.pick(self.arrays())
        kinds = {(self.names[name].shape, self.names[name].dtype) for name in (a, b)}
        return f"{a}, {b} = {b}, {a}\n" if len(kinds) == 1 else self.update()

    def scatter(self):
        name = self.pick(self.arrays())
        mask = f"{name} > {self.expression(self.names[name].shape, 1)}"
        other = self.pick(self.arrays())
        keys = f"({self.whole(other)}.astype(np.int64) % len({name})).ravel()"
        forms = [f"{name}[{mask}] = 1", f"{name}[{mask}] *= {name}[{mask}]"]
        if self.names[name].ndim == 1 and len(self.names[name]):
            values = f"np.arange({other}.size).astype({name}.dtype)"
            forms += [f"{name}[{keys}] = {values}"]
            if self.names[name].dtype.kind != "f":
                forms += [f"np.add.at({name}, {keys}, {values})"]
        return self.pick(forms) + "\n"

    def block(self):
        self.depth += 1
        try:
            text = "".join(self.statement() for _ in range(self.between(1, 3)))
        finally:
            self.depth -= 1
        return _indented(text)

    def condition(self):
        return f"({self.pick(self.arrays())} > {self.between(0, 3)}).sum() % 2 == 0"

    def loop(self):
        counter = self.fresh("t")
        self.names[counter] = 0
        self.counters.append(counter)
        try:
            body = self.block()
        finally:
            self.counters.pop()
            del self.names[counter]
        if self.chance(4):
            body += f"    if {self.condition()}:\n        break\n"
        trips = self.pick(["3", "4", "k", "k + 3"])
        if self.chance(5):
            return f"{counter} = 0\nwhile {counter} < {trips}:\n{body}    {counter} += 1\n"
        return f"for {counter} in range({trips}):\n{body}"

    def branch(self):
        text = f"if {self.condition()}:\n{self.block()}"
        return text + (f"else:\n{self.block()}" if self.chance(2) else "")

    def scalar_nest(self):
        target = self.pick(self.arrays())
        shape = self.names[target].shape[:2]
        indices = [self.fresh("i") for _ in shape]

        def element(name):
            parts = []
            for axis, size in enumerate(self.names[name].shape):
                i = indices[min(axis, len(indices) - 1)] if not self.chance(6) else indices[0]
                fits = size >= shape[indices.index(i)]
                forms = [i, i, i, f"{i} - 1", f"{i} + 1", "0", f"{size - 1} - {i}", f"{i} // 2"]
                parts.append(self.pick(forms) if fits else f"{i} % {size}")
            return f"{name}[{', '.join(parts)}]"

        is_float = self.names[target].dtype.kind == "f"
        peers = [a for a in self.arrays() if self.names[a].dtype == self.names[target].dtype]
        term = f"{element(self.pick(peers))} {self.pick('+*')} {element(self.pick(peers))}"
        total = self.fresh("s")
        forms = [f"{element(target)} = {term}", f"{total} = max({total}, {term})"]
        forms += [f"{total} = {term}"]
        record = f"{total}, k = {term}, {indices[-1]} % 4"
        forms += [f"if {term} {self.pick(['<', '>', '>='])} {total}: {record}"]
        if not is_float:
            forms += [f"{element(target)} += {term}", f"{total} += {term}"]
        body = ""
        for _ in range(self.between(1, 2)):
            line = self.pick(forms) + "\n"
            body += f"if {element(target)} > 1:\n    {line}" if self.chance(4) else line
        for number in reversed(range(len(shape))):
            stop = str(shape[number] - 1)
            if number and shape[0] <= shape[1] and self.chance(3):
                stop = indices[0]
            span = f"{stop} - 1, 0, -1" if self.chance(6) else f"1, {stop}"
            body = f"for {indices[number]} in range({span}):\n{_indented(body)}"
        return f"{total} = {target}.dtype.type(1)\n{body}"


def _indented(text):
    return "".join(f"    {line}\n" for line in text.splitlines())
